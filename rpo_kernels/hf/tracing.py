"""Instruments the start-up check's passes, to find the module in which a packed row goes wrong."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from . import compat
from .mixers import kernels, unpacked
from .mixers.unpacked import iterate_leaves


class ModuleCall(NamedTuple):
    stack: tuple[str, ...]  # the paths of the running modules that take tokens, ending in this one
    inputs: Tensor  # [tensors, N] a checksum of each token in each tensor
    outputs: Tensor


class ModuleTracer:
    """Records the calls of those `modules` whose arguments have a token axis of size `token_count`."""

    def __init__(self, modules: Mapping[str, nn.Module], token_count: int) -> None:
        self._modules, self._token_count = modules, token_count
        self._running: list[tuple[str, Tensor | None]] = []

    @property
    def stack(self) -> tuple[str, ...]:
        """Return the running modules that take tokens. After an exception, these are the ones that it left."""
        return tuple(path for path, checksums in self._running if checksums is not None)

    @contextmanager
    def trace(self) -> Iterator[list[ModuleCall]]:
        """Yield a list that receives the calls, in the order in which they return."""
        calls: list[ModuleCall] = []
        self._running = []
        with ExitStack() as stack:
            for path, module in self._modules.items():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(self._exit, calls)))
            yield calls

    def _enter(self, path: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running.append((path, self._compute_checksums([*args, *kwargs.values()])))

    def _exit(self, calls: list[ModuleCall], _: nn.Module, _args: object, output: Any) -> None:
        stack = self.stack
        _path, inputs = self._running.pop()
        if inputs is not None and (outputs := self._compute_checksums([output])) is not None:
            calls.append(ModuleCall(stack, inputs, outputs))

    def _compute_checksums(self, values: list[Any]) -> Tensor | None:
        with torch.DisableTorchFunction():
            tensors = [
                (leaf.int() if leaf.dtype == torch.bool else leaf).reshape(self._token_count, -1)
                for leaf in iterate_leaves(values)
                if type(leaf) is Tensor and leaf.shape[:2] in ((1, self._token_count), (self._token_count,))
            ]
            return torch.stack([tensor.abs().float().sum(1).cpu() for tensor in tensors]) if tensors else None


def find_leak(
    calls: Iterable[ModuleCall], other_calls: Iterable[ModuleCall], tokens: Tensor, tolerance: float
) -> tuple[str, ...] | None:
    """Return the stack of the first call whose outputs at `tokens` are NaN or differ, although its inputs do not."""

    def is_unchanged(first: Tensor, second: Tensor) -> bool:
        return first.shape == second.shape and torch.allclose(first[:, tokens], second[:, tokens], tolerance, 0)

    for call, other in zip(calls, other_calls, strict=False):
        if is_unchanged(call.inputs, other.inputs) and not is_unchanged(call.outputs, other.outputs):
            return call.stack
    return None


class OperationMonitor(TorchFunctionMode):
    """Detects any value of under 32 bits, and indices along the packed row that reach a floating-point value.

    The weights' dtype would not tell the former: autocast, FSDP's mixed precision and quantized layers all round.
    """

    def __init__(self, tracer: ModuleTracer, token_count: int, reports_slices: bool) -> None:
        """With `reports_slices`, the first `token_count` entries of a longer table count as such indices too."""
        super().__init__()
        self.is_low_precision = False
        self.counting_stack: tuple[str, ...] | None = None  # where such indices first reached a value
        self._tracer, self._token_count, self._reports_slices = tracer, token_count, reports_slices
        self._row_indices = WeakIdKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and (result.dtype.is_floating_point or result.dtype == torch.int8):
            self.is_low_precision |= result.dtype.itemsize < 4
        operands = [leaf for leaf in iterate_leaves([*args, *(kwargs or {}).values()]) if isinstance(leaf, Tensor)]
        if any(each in self._row_indices for each in operands) or self._counts_tokens(function, operands, result):
            for value in iterate_leaves(args[0] if function is Tensor.__setitem__ else result):
                if isinstance(value, Tensor) and not value.is_floating_point():
                    self._row_indices[value] = True
                elif isinstance(value, Tensor) and self.counting_stack is None:
                    self.counting_stack = self._tracer.stack
        return result

    def _counts_tokens(self, function: Any, operands: list[Tensor], result: Any) -> bool:
        if not isinstance(result, Tensor) or self._token_count not in result.shape:
            return False
        is_slice = function is Tensor.__getitem__ and all(self._token_count not in each.shape for each in operands)
        is_count = (
            function is torch.arange
            or (function in (torch.cumsum, Tensor.cumsum) and result.shape == (1, self._token_count))
            or (self._reports_slices and is_slice and len(operands) == 1)
        )
        # Experts number their routed tokens, and inside a mixer's route a size of `token_count` is a coincidence.
        return is_count and not _is_called_from(compat.EXPERTS_MODULE, kernels.__name__, unpacked.__name__)


def _is_called_from(*module_names: str) -> bool:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") not in module_names:
        frame = frame.f_back
    return frame is not None

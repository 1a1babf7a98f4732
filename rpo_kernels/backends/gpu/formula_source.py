"""Writes the Triton source of a formula on pairs, from the torch operations that it and its gradient run.

Such a formula takes [2B] tensors, the chosen half and then the rejected. It works elementwise on these or on their
halves, and may sum them. So one program holds all of it, with each half as one vector, in float64.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...torch_compat import TorchDispatchMode

# Each torch operation as a Triton expression, in the order of its arguments. Comparisons keep a NaN, as torch does.
_ELEMENTWISE: dict[str, Callable[..., str]] = {
    "add": lambda x, y, alpha=1: f"{x} + {y} * {alpha}",
    "sub": lambda x, y, alpha=1: f"{x} - {y} * {alpha}",
    "rsub": lambda x, y, alpha=1: f"{y} - {x} * {alpha}",
    "mul": lambda x, y: f"{x} * {y}",
    "div": lambda x, y: f"{x} / {y}",
    "neg": lambda x: f"-{x}",
    "reciprocal": lambda x: f"1 / {x}",
    "pow": lambda x, power: {"0.5": f"tl.sqrt({x})", "1.0": x, "2.0": f"{x} * {x}"}[power],
    "exp": lambda x: f"tl.exp({x})",
    "log": lambda x: f"tl.log({x})",
    "log1p": lambda x: f"log1p({x})",
    "ones_like": lambda _, **__: "zero + 1",
    "scalar_tensor": lambda x, **_: f"zero + {x}",
    "ge": lambda x, y: f"{x} >= {y}",
    "gt": lambda x, y: f"{x} > {y}",
    "where": lambda condition, x, y: f"tl.where({condition}, {x}, {y})",
    "clamp": lambda x, least: f"tl.where({x} < {least}, {least}, {x})",
    "relu": lambda x: f"tl.where({x} < 0, 0, {x})",
    "threshold_backward": lambda grad, x, threshold: f"tl.where({x} <= {threshold}, 0, {grad})",
    "sigmoid": lambda x: f"sigmoid({x})",
    "sigmoid_backward": lambda grad, y: f"{grad} * {y} * (1 - {y})",
    "softplus": lambda x, beta=1, _=None: f"softplus({x} * {beta}) / {beta}",
    "softplus_backward": lambda grad, x, beta, _: f"{grad} * sigmoid({x} * {beta})",
    "log_sigmoid_forward": lambda x: f"-softplus(-{x})",
    "log_sigmoid_backward": lambda grad, x, _: f"{grad} * sigmoid(-{x})",
}


class NotFusable(Exception):
    """The formula does something that the kernel cannot."""


def kernel_source(function: Callable[..., Sequence[Tensor]], tensors: int, numbers: int) -> tuple[str, list[int]]:
    """The kernel of `function(*tensors, *numbers)`, and how many halves each output has: 0 for a scalar.

    The last output is added: the gradient of the first, with respect to the first tensor.
    """
    # The number of pairs reaches the operations as a plain number. A second size shows that no other use of it does.
    first, second = (_Recorder(pairs).record(function, tensors, numbers) for pairs in (11, 13))
    if first != second:
        raise NotFusable("it depends on the number of pairs")
    return first


class _Recorder(TorchDispatchMode):
    """Knows each scalar and each half by its address, so that a view needs no rule."""

    def __init__(self, pairs: int) -> None:
        super().__init__()
        self.pairs = pairs
        self.lines = ["pairs = tl.arange(0, BLOCK)", "is_pair = pairs < pair_count", "zero = tl.zeros((), tl.float64)"]
        self.names: dict[tuple[int, bool], str] = {}
        self.alive: list[Tensor] = []  # so that no address is used twice

    def record(self, function: Callable[..., Sequence[Tensor]], tensors: int, numbers: int) -> tuple[str, list[int]]:
        parameters = [f"tensor_{index}" for index in range(tensors)] + [f"number_{index}" for index in range(numbers)]
        shapes = [(2 * self.pairs,)] * tensors + [()] * numbers
        inputs = [torch.ones(shape, dtype=torch.float64, device="cpu") for shape in shapes]
        for name, value in zip(parameters, inputs, strict=True):
            loads = [f"tl.load({address}, is_pair, 0).to(tl.float64)" for address in _format_addresses(name, 2)]
            self._define(value, loads if value.ndim else [f"zero + {name}"])
        inputs[0].requires_grad_()
        try:
            with self:
                outputs = list(function(*inputs))
                outputs += torch.autograd.grad(outputs[0], inputs[0])
            results = [self._read(output) for output in outputs]
        except (KeyError, TypeError, ValueError) as error:  # an operation, or a form of one, that has no rule
            raise NotFusable(repr(error)) from error
        halves = [output.numel() // self.pairs for output in outputs]
        for index, (names, count) in enumerate(zip(results, halves, strict=True)):
            parameters.append(f"output_{index}")
            for address, name in zip(_format_addresses(parameters[-1], count), names, strict=True):
                self.lines.append(f"tl.store({address}, {name}, {'is_pair' if count else None})")
        header = f"def formula_kernel({', '.join(parameters)}, pair_count, BLOCK: tl.constexpr):"
        return "\n    ".join([header, *self.lines]) + "\n", halves

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if name not in _ELEMENTWISE and name not in ("sum", "mean", "cat", "slice_backward"):
            raise NotFusable(f"{name} has no rule")
        result = func(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        expressions = self._translate(name, args, kwargs, outputs[0])
        for output in outputs:
            self._define(output, expressions)
        return result

    def _translate(self, name: str, args: Any, kwargs: dict[str, Any], output: Tensor) -> list[str]:
        if name == "cat":
            return [half for part in args[0] for half in self._read(part)]
        if name == "slice_backward":
            (half,) = self._read(args[0])
            return {0: [half, "zero"], self.pairs: ["zero", half]}[args[3]]
        if name in ("sum", "mean"):
            if not args[0].ndim:
                return self._read(args[0])
            total = " + ".join(f"tl.sum(tl.where(is_pair, {half}, 0.0))" for half in self._read(args[0]))
            return [total if name == "sum" else f"({total}) / {self._read(args[0].numel())[0]}"]
        operands = [self._read(argument) for argument in args]
        return [
            _ELEMENTWISE[name](*(halves[index % len(halves)] for halves in operands), **kwargs)
            for index in range(len(self._keys(output)))
        ]

    def _read(self, value: Tensor | float) -> list[str]:
        if isinstance(value, Tensor):
            return [self.names[key] for key in self._keys(value)]
        counts: dict[float, str] = {self.pairs: "pair_count", 2 * self.pairs: "(2 * pair_count)"}
        return [counts.get(value, repr(float(value)))]

    def _define(self, tensor: Tensor, expressions: list[str]) -> None:
        self.alive.append(tensor)
        for key, expression in zip(self._keys(tensor), expressions, strict=True):
            self.names[key] = f"value_{len(self.lines)}"
            self.lines.append(f"{self.names[key]} = {expression}")

    def _keys(self, tensor: Tensor) -> list[tuple[int, bool]]:
        """The address of a scalar or of each half, and whether it varies from pair to pair."""
        if not tensor.ndim:
            return [(tensor.data_ptr(), False)]
        if tensor.shape not in ((self.pairs,), (2 * self.pairs,)) or tensor.stride(0) > 1:
            raise NotFusable("it has a value that is neither a scalar nor made of halves")
        step = self.pairs * tensor.stride(0) * tensor.itemsize
        return [(tensor.data_ptr() + half * step, step > 0) for half in range(len(tensor) // self.pairs)]


def _format_addresses(pointer: str, halves: int) -> list[str]:
    return [f"{pointer} + pairs", f"{pointer} + pair_count + pairs"][:halves] or [pointer]

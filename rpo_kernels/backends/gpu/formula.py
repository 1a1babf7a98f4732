"""Runs a formula on pairs, and its gradient, in one launch. Torch's two dozen take longer than a small head."""

from __future__ import annotations

import copy
import functools
import linecache
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...checks import unwrap_tensor
from ...torch_compat import run_untraced
from ..contract import PairFormula
from . import common
from .formula_source import NotFusable, kernel_source

MAX_PAIRS = 256
WARPS = 8  # A thread for each pair. With two pairs each, ORPO spills registers.


class _Fused(NamedTuple):
    kernel: Any
    halves: list[int]  # of each output, the gradient last


_FUSED: dict[object, _Fused | None] = {}


def evaluate(launch: Callable[..., None], formula: PairFormula, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """See `Backend.evaluate`. The formula's numbers are arguments of its kernel, so a new value compiles nothing."""
    fields = vars(formula)
    numbers = {name: float(value) for name, value in fields.items() if isinstance(value, float | Real)}
    choices = {name: value for name, value in fields.items() if name not in numbers}
    # A field that is a function, say, may do something else in each call.
    if tensors[0].shape[0] > 2 * MAX_PAIRS or not all(isinstance(choice, str | None) for choice in choices.values()):
        return formula(*tensors)
    key = (type(formula), len(tensors), *choices.items())
    if key not in _FUSED:
        _FUSED[key] = run_untraced(_fuse, formula, len(tensors), list(numbers))
    if (fused := _FUSED[key]) is None:
        return formula(*tensors)
    first, rest = _Evaluate.apply(tensors[0], tensors[1:], numbers.values(), fused, launch)
    return first, *rest


class _Evaluate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        variable: Tensor,
        constants: Sequence[Tensor],
        numbers: Sequence[float],
        fused: _Fused,
        launch: Callable[..., None],
    ) -> tuple[Tensor, list[Tensor]]:
        pairs = variable.shape[0] // 2
        constants = [unwrap_tensor("each input of the loss", tensor).contiguous() for tensor in constants]
        outputs = [variable.new_empty(halves * pairs if halves else ()) for halves in fused.halves]
        values = (variable, *constants, *numbers, *outputs, pairs, MAX_PAIRS)
        launch(fused.kernel, 1, num_warps=WARPS, **dict(zip(fused.kernel.arg_names, values, strict=True)))
        ctx.save_for_backward(outputs[-1])
        return outputs[0], outputs[1:-1]

    @staticmethod
    def backward(ctx: Any, grad_first: Tensor, _: None) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad_first, None, None, None, None


def _fuse(formula: PairFormula, tensors: int, numbers: list[str]) -> _Fused | None:
    def with_numbers_as_tensors(*inputs: Tensor) -> Sequence[Tensor]:
        traced = copy.copy(formula)
        vars(traced).update(zip(numbers, inputs[tensors:], strict=True))
        return traced(*inputs[:tensors])

    try:
        source, halves = kernel_source(with_numbers_as_tensors, tensors, len(numbers))
    except NotFusable:
        return None
    return _Fused(_define(source), halves)


@functools.cache
def _define(source: str) -> Any:
    # Triton reads a kernel's source back through `inspect`, which looks here for a file that does not exist.
    filename = f"<rpo_kernels formula {len(_FUSED)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {"__name__": __name__, "tl": tl, "log1p": log1p, "sigmoid": sigmoid, "softplus": softplus}
    exec(compile(source, filename, "exec"), namespace)
    return common.kernel(triton.jit)(namespace["formula_kernel"])  # type: ignore[arg-type]


@triton.jit
def log1p(x):  # type: ignore[no-untyped-def]
    return tl.where(tl.abs(x) < 1e-8, x, tl.log(1 + x))


@triton.jit
def softplus(x):  # type: ignore[no-untyped-def]
    return tl.where(x < 0, 0, x) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def sigmoid(x):  # type: ignore[no-untyped-def]
    odds = tl.exp(-tl.abs(x))  # of the less likely outcome
    return tl.where(x > 0, 1, odds) / (1 + odds)

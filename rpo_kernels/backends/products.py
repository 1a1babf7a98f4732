"""Matmuls in plain torch that accumulate in at least float32."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from ..torch_compat import run_untraced
from .contract import accumulator_dtype

# A temporary covers at most this many entries of a product's side.
_SIDE = 1024


@functools.cache
def multiplies_natively(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether torch gives the accumulator of such a product without rounding it."""
    if dtype.itemsize > 2:
        return True
    # That depends on the card, the BLAS library and the version of torch, so ask.
    return device.type != "cpu" and run_untraced(_has_float32_output, dtype, device)


def _has_float32_output(dtype: torch.dtype, device: torch.device) -> bool:
    square = torch.zeros(8, 8, dtype=dtype, device=device)
    try:
        with _accumulating_in_float32(dtype):
            torch.mm(square, square, out_dtype=torch.float32)
    except RuntimeError:
        return False
    return True


def widen_operand(operand: Tensor) -> Tensor:
    """`operand` in a dtype that multiplies natively."""
    return operand if multiplies_natively(operand.dtype, operand.device) else operand.float()


def accumulate(left: Tensor, right: Tensor, out: Tensor, *, add: bool = False) -> Tensor:
    """Write or add `left @ right` to `out`, which has the accumulator's dtype."""
    if left.dtype == right.dtype == out.dtype:
        return out.addmm_(left, right, beta=int(add))
    if _is_native(left, right):
        with _accumulating_in_float32(left.dtype):
            return torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)
    for step, (columns, rows) in enumerate(zip(left.split(_SIDE, dim=1), right.split(_SIDE), strict=True)):
        out.addmm_(columns.to(out.dtype), rows.to(out.dtype), beta=int(add or step > 0))
    return out


def multiply(left: Tensor, right: Tensor, out: Tensor, add: bool, scale: Tensor | None) -> None:
    """See `Backend.multiply`."""
    dtype, is_native = accumulator_dtype(left.dtype), _is_native(left, right)
    if scale is None and out.dtype == dtype and (is_native or left.dtype == dtype):
        accumulate(left, right, out, add=add)
        return
    if scale is None and out.dtype == left.dtype and is_native:
        # By default cuBLAS may add the parts of a long bfloat16 product in bfloat16.
        with _disable_matmul_flag("allow_bf16_reduced_precision_reduction"):
            torch.addmm(out, left, right, beta=int(add), out=out)
        return
    # Where the operands need no widening, the unrounded product may be as large as `right`.
    step = max(len(right), 2 * _SIDE) if is_native else _SIDE
    for rows, block in zip(left.split(step), out.split(step), strict=True):
        product = block if out.dtype == dtype else block.new_empty(block.shape, dtype=dtype)
        accumulate(rows, right, product, add=add)
        if scale is not None:
            torch.mul(product, scale, out=block)
        elif product is not block:
            block.copy_(product)


def dot_rows(left: Tensor, right: Tensor, group: int) -> Tensor:
    """[N] the dot products of matching rows, from the diagonals of matmuls on `group` rows each."""
    dtype = accumulator_dtype(left.dtype)
    left, right = (widen_operand(side).unflatten(0, (-1, min(group, len(side)))) for side in (left, right))
    with _accumulating_in_float32(left.dtype):
        squares = torch.bmm(left, right.mT) if left.dtype == dtype else torch.bmm(left, right.mT, out_dtype=dtype)
    return squares.diagonal(dim1=1, dim2=2).clone().flatten()


def _is_native(left: Tensor, right: Tensor) -> bool:
    return left.dtype == right.dtype and multiplies_natively(left.dtype, left.device)


def _accumulating_in_float32(dtype: torch.dtype) -> contextlib.AbstractContextManager[None]:
    """While float16 accumulation is allowed, which can start at any time, torch refuses a float32 output."""
    return _disable_matmul_flag("allow_fp16_accumulation") if dtype == torch.float16 else contextlib.nullcontext()


@contextlib.contextmanager
def _disable_matmul_flag(flag: str) -> Iterator[None]:
    flags = torch.backends.cuda.matmul
    if not getattr(flags, flag):
        yield
        return
    setattr(flags, flag, False)
    try:
        yield
    finally:
        setattr(flags, flag, True)

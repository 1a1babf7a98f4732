"""The CPU backend: the kernels in csrc/. Importing this raises ImportError where they were not built."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _native
from .contract import ExponentOffsetRule, Head, Tokens, Transform, field_count
from .plain import Backend

# In the order of `Dtype` in csrc/variants.h.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def variants() -> tuple[str, ...]:
    """The instruction sets that this machine can run the kernels with, best first."""
    return _native.variants()


class CpuBackend(Backend):
    """Takes bfloat16, float16 and float32 operands with any strides."""

    name = "cpu"
    reads_addresses = True

    def __init__(self, variant: str | None = None) -> None:
        if variant is not None and variant not in variants():
            raise ValueError(f"variant must be one of {variants()} on this machine, got {variant!r}")
        self.variant = variant or variants()[0]

    def tile_width(self, hidden: Tensor, transform: Transform) -> int:
        return _native.TILE_WIDTH

    def storage_dtype(self, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        return dtype if dtype == torch.bfloat16 and self.variant == "avx512_bf16" else torch.float32

    def project(
        self,
        tokens: Tokens,
        head: Head,
        transform: Transform,
        *,
        out: Tensor | None = None,
        floor: Tensor | None = None,
        stats: bool = False,
        tilt: Tensor | None = None,
    ) -> Tensor:
        hidden = tokens.hidden
        (count, channels), entries = hidden.shape, len(head.weight)
        rule = ExponentOffsetRule.for_storage(self.storage_dtype(hidden.dtype, hidden.device))
        tiles = -(-entries // _native.TILE_WIDTH)
        sums = hidden.new_empty((field_count(stats), tiles, count), dtype=torch.float32)
        # Named, so that any copies outlive the call that reads them.
        bias = None if head.bias is None else _dense("bias", head.bias, torch.float32, entries)
        targets = _dense("targets", tokens.targets, torch.int64, count)
        target_activations = _dense("target_activations", tokens.target_activations, torch.float32, count)
        floors = sums.new_full((count,), rule.floor) if floor is None else _dense("floor", floor, torch.float32, count)
        tilt = None if tilt is None else _dense("tilt", tilt, torch.float32, 2, count)
        _native.project(
            variant=self.variant,
            threads=torch.get_num_threads(),
            weight=_matrix("weight", head.weight, (entries, channels)),
            hidden=_matrix("hidden", hidden, (count, channels)),
            out=(0, 0, entries, count, 0, 0) if out is None else _output(out, (entries, count)),
            bias=0 if bias is None else bias.data_ptr(),
            targets=targets.data_ptr(),
            target_activations=target_activations.data_ptr(),
            floors=floors.data_ptr(),
            sums=sums.data_ptr(),
            start=head.start,
            squash=transform.squash,
            bits_gain=transform.bits_gain,
            headroom=rule.headroom,
            stats=stats,
            **({} if tilt is None else {"tilt": tilt.data_ptr()}),
        )
        return sums

    def multiply(
        self, left: Tensor, right: Tensor, out: Tensor, *, add: bool = False, scale: Tensor | None = None
    ) -> None:
        if scale is not None:
            raise ValueError("scale must be None: it comes with float16 storage, which this backend never uses")
        (rows, depth), columns = left.shape, right.shape[1]
        _native.multiply(
            variant=self.variant,
            threads=torch.get_num_threads(),
            left=_matrix("left", left, (rows, depth)),
            right=_matrix("right", right, (depth, columns)),
            out=_output(out, (rows, columns)),
            add=add,
        )


def _check(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    """The kernels get bare addresses, so this is what keeps them in bounds."""
    if not tensor.is_cpu or tensor.shape != shape:
        raise ValueError(f"{name} must be {list(shape)} on the CPU, got {list(tensor.shape)} on {tensor.device}")


def _dense(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    _check(name, tensor, shape)
    return tensor.to(dtype).contiguous()


def _matrix(name: str, tensor: Tensor, shape: tuple[int, int]) -> tuple[int, ...]:
    _check(name, tensor, shape)
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"{name} must have one of the dtypes {_DTYPES}, got {tensor.dtype}")
    return (tensor.data_ptr(), _DTYPES.index(tensor.dtype), *shape, *tensor.stride())


def _output(tensor: Tensor, shape: tuple[int, int]) -> tuple[int, ...]:
    matrix = _matrix("out", tensor, shape)
    if tensor.numel() and shape[1] > 1 and tensor.stride(1) != 1:
        raise ValueError(f"out must have dense rows, got strides {tensor.stride()}")
    return matrix

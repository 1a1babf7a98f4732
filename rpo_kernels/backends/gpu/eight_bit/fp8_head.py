"""The centred head in fp8, for the hidden gradient. It is kept between calls, for as long as the head lives.

A write through `.data` leaves no trace in torch, so nothing but the head's contents says whether the copy is current.
Every call compares checksums on the device, and rewrites the blocks that differ.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import kernel, stagger
from ..project import load_rows

BLOCK_CHANNELS = 64
_FP8_MAX = tl.constexpr(448.0)


class Fp8Head(NamedTuple):
    values: Tensor  # [H, V padded to whole blocks], since an 8-bit matmul needs both operands dense along its depth
    checksums: Tensor  # [blocks of entries, blocks of channels] of what each block was made from; 0 if it is not made
    stream: torch.cuda.Stream | None  # the only one that may use it


# By storage, because `detach()` and `.data` give a new tensor each time.
_KEPT: weakref.WeakKeyDictionary[torch.UntypedStorage, Fp8Head] = weakref.WeakKeyDictionary()


def get_fp8_head(weight: Tensor, block_entries: int) -> Fp8Head:
    """What the last call left for `weight`, or room for it. `refresh_kernel` brings it up to date."""
    (entries, channels), storage = weight.shape, weight.untyped_storage()
    blocks = triton.cdiv(entries, block_entries), triton.cdiv(channels, BLOCK_CHANNELS)
    shape = channels, blocks[0] * block_entries
    stream = torch.cuda.current_stream(weight.device) if weight.is_cuda else None
    kept = _KEPT.get(storage)
    if kept is None or (kept.values.shape, kept.checksums.shape, kept.stream) != (shape, blocks, stream):
        values = weight.new_empty(shape, dtype=torch.float8_e4m3fn)
        kept = _KEPT[storage] = Fp8Head(values, weight.new_zeros(blocks, dtype=torch.int64), stream)
    return kept


@kernel(triton.jit, aligned=("weight", "values"))
def refresh_kernel(
    weight,  # [W, H] a slice of the head
    values,  # [H, W] its part of an `Fp8Head`
    checksums,  # likewise
    row_checksums,  # [W] of `quantize_kernel`
    centre,  # [H]
    fp8_scale,  # what 1 in `values` stands for
    squares,  # [W] becomes inf for a row that does not fit
    entry_count,
    block_count,  # in the whole head
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_H: tl.constexpr,
):
    blocks = tl.cdiv(entry_count, BLOCK_V)
    block, channel_block = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    entries, channels = block * BLOCK_V + tl.arange(0, BLOCK_V), channel_block * BLOCK_H + tl.arange(0, BLOCK_H)
    is_entry, is_channel = entries < entry_count, channels < CHANNELS
    mean_row, scale = tl.load(centre + channels, is_channel, 0.0), tl.load(fp8_scale)
    checksum = _weighted_sum(tl.load(row_checksums + entries, is_entry, 0)) + _weighted_sum(mean_row)
    checksum = (checksum + scale.to(tl.int32, bitcast=True)) * 2 + 1
    place = checksums + block * tl.cdiv(CHANNELS, BLOCK_H) + channel_block
    if tl.load(place) != checksum:
        rows = load_rows(weight, entries, is_entry, channel_block * BLOCK_H, CHANNELS, STRIDE, 1, BLOCK_H)
        factors = tl.where(is_entry, 1 / (scale * stagger(entries)), 0.0)
        rows = (rows.to(tl.float32) - mean_row[None, :]) * factors[:, None]
        is_too_large = tl.max(tl.abs(rows), 1) > _FP8_MAX
        tl.store(squares + entries, float("inf"), is_too_large)
        places = values + channels.to(tl.int64)[None, :] * block_count * BLOCK_V + entries[:, None]
        tl.store(places, rows.to(values.dtype.element_ty), is_channel[None, :])
        tl.debug_barrier()  # All threads have read the old checksum.
        # A block that does not fit has to say so in the next call too.
        tl.store(place, tl.where(tl.max(is_too_large.to(tl.int32)) > 0, 0, checksum))


@triton.jit
def _weighted_sum(words):
    """Of 32-bit values, so that their order counts."""
    return tl.sum(words.to(tl.int32, bitcast=True).to(tl.int64) * (tl.arange(0, words.shape[0]) * 2 + 1))

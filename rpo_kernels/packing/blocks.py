"""Packed attention by a kernel that takes padded batches. Segments of like size are stacked into blocks for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..torch_compat import to_device
from .segments import Segments, gather_copies
from .tree import ranges

# A call costs more than the attention of a segment this short, so those within one step of each other share a call.
_SHORT, _STEP = 256, 16

Attention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""From queries, keys and values [G, heads, length, D] and an additive mask to [G, queries, heads, D]."""


class _Block(NamedTuple):
    """G segments. A shorter one repeats its last query and its last key, and nothing sees the repeats."""

    ranks: Tensor  # [G, queries] each query's place among its segment's keys
    key_count: int
    is_square: bool  # Every key is a query too, so plain causal attention needs no mask.


@dataclass
class _Blocks:
    blocks: list[_Block]
    query_index: Tensor  # the blocks' queries in turn, as indices into the row
    key_index: Tensor
    output_index: Tensor  # [N] each token's place among those queries
    masks: dict[object, Tensor] = field(default_factory=dict)


# All layers of a pass share its blocks and masks, which live as long as its segments do.
_PLANNED = WeakIdKeyDictionary()


def attend_in_blocks(
    attention: Attention, query: Tensor, key: Tensor, value: Tensor, segments: Segments, window: int | None
) -> Tensor:
    """From [N, heads, D] each to [N, heads, D]. A mask of None asks `attention` to be causal."""
    plan = _one_block(segments, len(query)) if torch.compiler.is_compiling() else _plan_blocks(segments)
    shapes = [(*block.ranks.shape, block.key_count) for block in plan.blocks]
    queries = query.index_select(0, plan.query_index).split([size * length for size, length, _ in shapes])
    key_sizes = [size * length for size, _, length in shapes]
    keys, values = (gather_copies(part, plan.key_index).split(key_sizes) for part in (key, value))
    outputs = []
    for index, block in enumerate(plan.blocks):
        mask = None
        if not block.is_square or (window is not None and window < block.key_count):
            name = (index, window, query.dtype)
            if name not in plan.masks:
                plan.masks[name] = causal_mask(block.ranks, block.key_count, window, query.dtype)
            mask = plan.masks[name]
        parts = [part[index].unflatten(0, (len(block.ranks), -1)).transpose(1, 2) for part in (queries, keys, values)]
        outputs.append(attention(parts[0], parts[1], parts[2], mask).flatten(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, plan.output_index)


def causal_mask(ranks: Tensor, key_count: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """[G, 1, queries, keys], additive."""
    keys, ranks = torch.arange(key_count, device=ranks.device), ranks[:, None, :, None]
    hidden = keys > ranks if window is None else (keys > ranks) | (keys <= ranks - window)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


def _plan_blocks(segments: Segments) -> _Blocks:
    offsets = segments.host_cu_seqlens.cpu().numpy()
    name = (offsets.tobytes(), segments.key_index.device)
    known = _PLANNED.get(segments.host_cu_seqlens)
    if known is None or known[0] != name:
        known = _PLANNED[segments.host_cu_seqlens] = name, _group(offsets.astype(np.int64), segments.key_index.device)
    plan = known[1]
    # `_group` knows the lengths alone, and so counts along the segments' keys.
    query_index, key_index = (segments.key_index[index] for index in (plan.query_index, plan.key_index))
    return _Blocks(plan.blocks, query_index, key_index, plan.output_index, plan.masks)


def _group(offsets: np.ndarray, device: torch.device) -> _Blocks:
    def send(array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), device)

    query_lengths, key_lengths = np.diff(offsets)
    # Attending from a short prefix again is less work than a mask.
    squares = (key_lengths < 2 * query_lengths) | (key_lengths < _STEP)
    groups = np.where(key_lengths <= _SHORT, key_lengths // _STEP, _SHORT + np.arange(len(key_lengths))) * 2 + squares
    blocks, query_index, key_index = [], [], []
    first_outputs, outputs = np.zeros_like(query_lengths), 0
    for group in np.unique(groups[query_lengths > 0]):
        (members,) = ((groups == group) & (query_lengths > 0)).nonzero()
        starts, lengths, own = (part[members, None] for part in (offsets[1], key_lengths, query_lengths))
        is_square = bool(squares[members[0]])
        first_rank = np.zeros_like(own) if is_square else lengths - own
        ranks = np.minimum(first_rank + np.arange((lengths - first_rank).max()), lengths - 1)
        blocks.append(_Block(send(ranks), int(lengths.max()), is_square))
        query_index.append((starts + ranks).ravel())
        key_index.append((starts + np.minimum(np.arange(lengths.max()), lengths - 1)).ravel())
        first_outputs[members] = outputs + np.arange(len(members)) * ranks.shape[1] + (lengths - own - first_rank)[:, 0]
        outputs += ranks.size
    output_index = ranges(first_outputs, query_lengths)
    return _Blocks(blocks, send(np.concatenate(query_index)), send(np.concatenate(key_index)), send(output_index))


def _one_block(segments: Segments, length: int) -> _Blocks:
    """All segments at the size of the longest. That takes no value from the host, and so can be traced."""
    query_starts, key_starts = segments.cu_seqlens_q.long(), segments.cu_seqlens_k.long()
    own, lengths = query_starts.diff()[:, None], key_starts.diff()[:, None]
    ranks = torch.minimum(lengths - own + segments.query_steps, lengths - 1).clamp(min=0)
    key_ranks = torch.minimum(segments.key_steps, lengths - 1).clamp(min=0)
    last = len(segments.key_index) - 1  # An empty segment may start past it.
    query_index, key_index = (
        segments.key_index[(key_starts[:-1, None] + steps).clamp(max=last).flatten()] for steps in (ranks, key_ranks)
    )
    tokens = torch.arange(length, device=ranks.device)
    owners = (tokens[:, None] >= query_starts[1:]).sum(1)
    output_index = owners * ranks.shape[1] + tokens - query_starts[owners]
    return _Blocks([_Block(ranks, key_ranks.shape[1], False)], query_index, key_index, output_index)

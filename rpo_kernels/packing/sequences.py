"""Unpacks a packed row into whole sequences, for operations that are causal along a sequence.

Each segment's keys are one whole sequence. An operation runs on those, and each token takes its result from the
segment in which it is a query. Only that operation sees a shared prompt more than once.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..torch_compat import to_device
from .segments import gather_copies
from .tree import ranges

# A block may have this share of padding, plus a number of positions that cost less than one more call.
_MAX_PADDING_RATIO, _FREE_PADDING = 0.25, 256


class SequenceBlocks(NamedTuple):
    """Batches of whole sequences. Each row is padded on the right with the packed row's last token."""

    token_indices: list[Tensor]  # [G, L] for each block, into the packed row
    output_index: Tensor  # [N] into the positions of all blocks, end to end

    @staticmethod
    def from_segments(key_index: Tensor, host_cu_seqlens: Tensor, width: int | None = None) -> SequenceBlocks:
        """Group sequences of similar length, or all in one block of `width`.

        The last segment is filler, and gets another token's result.
        """
        blocks = _group_by_length(host_cu_seqlens.numpy().tobytes(), width, key_index.device)
        return blocks._replace(token_indices=[key_index[index] for index in blocks.token_indices])

    def pack(self, outputs: Sequence[Tensor]) -> Tensor:
        """Map each block's [G, L, ...] to [1, N, ...]."""
        flattened = [output.flatten(0, 1) for output in outputs]
        positions = torch.cat(flattened) if len(flattened) > 1 else flattened[0]
        return positions.index_select(0, self.output_index.to(positions.device))[None]


class ConcatenatedSequences(NamedTuple):
    """All whole sequences end to end, as `key_index` lists them, for kernels that take `cu_seqlens`."""

    cu_seqlens: Tensor  # [S + 1] int64
    host_cu_seqlens: Tensor
    output_index: Tensor  # [N] into the concatenated positions

    @staticmethod
    def from_segments(host_cu_seqlens: Tensor, device: torch.device) -> ConcatenatedSequences:
        return _concatenate(host_cu_seqlens.numpy().tobytes(), device)


def unpack_tokens(tokens: Tensor, token_index: Tensor) -> Tensor:
    """Map [1, N, ...] to [*token_index.shape, ...]."""
    return gather_copies(tokens.squeeze(0), token_index.flatten().to(tokens.device)).unflatten(0, token_index.shape)


def convolve_packed(tokens: Tensor, weight: Tensor, depths: Tensor, dilation: int = 1) -> Tensor:
    """Apply a causal depthwise convolution `weight` [C, K] to `tokens` [N, C], in float32 at least.

    Each tap reads an ancestor in the prefix tree, so no token is repeated and every shape depends on N alone. In
    depth-first order, a token's ancestor at some depth is the last earlier token of that depth.
    """
    dtype, token_count = torch.promote_types(tokens.dtype, torch.float32), len(tokens)
    tokens, weight, depths = tokens.to(dtype), weight.to(dtype), depths.to(tokens.device, torch.int64)
    keys = depths * token_count + torch.arange(token_count, device=tokens.device)
    sorted_keys, order = keys.sort()
    output = tokens * weight[:, -1]
    for tap in range(1, weight.shape[1]):
        distance = tap * dilation
        ancestors = order[(torch.searchsorted(sorted_keys, keys - distance * token_count) - 1).clamp(min=0)]
        values = torch.where((depths >= distance)[:, None], tokens.index_select(0, ancestors), 0)
        output = output + values * weight[:, -1 - tap]
    return output


def _decode_offsets(offset_bytes: bytes) -> np.ndarray:
    return np.frombuffer(offset_bytes, np.int32).reshape(2, -1).astype(np.int64)


# All layers of a pass ask for the same layout. A cached tensor may serve a later call that needs gradients.
@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)
def _group_by_length(offset_bytes: bytes, width: int | None, device: torch.device) -> SequenceBlocks:
    """Build blocks whose `token_indices` count along `key_index`."""
    offsets = _decode_offsets(offset_bytes)
    query_lengths, key_lengths = np.diff(offsets)
    sequence_count = max(len(key_lengths) - 1, 1)
    groups: list[list[int]] = []
    real_count = 0
    for sequence in np.argsort(-key_lengths[:sequence_count], kind="stable"):
        real_count += key_lengths[sequence]
        padded_count = (len(groups[-1]) + 1) * key_lengths[groups[-1][0]] if groups else 0
        if groups and (width or padded_count <= (1 + _MAX_PADDING_RATIO) * real_count + _FREE_PADDING):
            groups[-1].append(sequence)
        else:
            groups.append([sequence])
            real_count = key_lengths[sequence]

    indices, row_starts, position_count = [], np.zeros(sequence_count, np.int64), 0
    for group in groups:
        # The extra column holds the filler token, whose position selects the frequencies of dynamic RoPE.
        columns = np.arange(max(width or key_lengths[group[0]] + 1, key_lengths[group[0]]))
        is_real = columns < key_lengths[group, None]
        indices.append(np.where(is_real, offsets[1, group][:, None] + columns, offsets[1, -1] - 1))
        row_starts[group] = position_count + np.arange(len(group)) * len(columns)
        position_count += is_real.size
    own = ranges(row_starts + (key_lengths - query_lengths)[:sequence_count], query_lengths[:sequence_count])
    output_index = np.pad(own, (0, offsets[0, -1] - len(own)), constant_values=own[0])
    *token_indices, output = (to_device(torch.from_numpy(array), device) for array in (*indices, output_index))
    return SequenceBlocks(token_indices, output)


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)
def _concatenate(offset_bytes: bytes, device: torch.device) -> ConcatenatedSequences:
    query_offsets, key_offsets = _decode_offsets(offset_bytes)
    query_lengths, host_cu_seqlens = np.diff(query_offsets), torch.from_numpy(key_offsets)
    output_index = torch.from_numpy(ranges(key_offsets[1:] - query_lengths, query_lengths))
    return ConcatenatedSequences(to_device(host_cu_seqlens, device), host_cu_seqlens, to_device(output_index, device))

"""A packed row's attention layout. It is all tensors, so that a layer compiles once for any batch."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..torch_compat import to_device
from .tree import PrefixTree, ranges

_MIN_BUCKET_STEP = 128  # tokens; the row size of a matmul tile
_BUCKETS_PER_OCTAVE = 16


class Segments(NamedTuple):
    """S runs of queries that tile a row of N tokens. Each attends causally to its keys, of which it is the last.

    The first two fields describe the same mask token by token. Only their shapes depend on N alone.
    """

    subtree_ends: Tensor  # [N] int32; token j is visible to the tokens from j up to `subtree_ends[j]`, exclusive
    depths: Tensor  # [N] int32; each token's index in its sequence
    key_index: Tensor  # [K] each segment's keys in turn, as indices into the row
    cu_seqlens_q: Tensor  # [S + 1] int32
    cu_seqlens_k: Tensor  # [S + 1] int32
    query_steps: Tensor  # 0, 1, ... for as many queries as a segment may have
    key_steps: Tensor  # the same for keys
    host_cu_seqlens: Tensor  # [2, S + 1] both offsets again, for kernels that are launched segment by segment

    @staticmethod
    def of(key_index: np.ndarray, query_lengths: np.ndarray, key_lengths: np.ndarray, device: torch.device) -> Segments:
        offsets = np.zeros((2, len(query_lengths) + 1), np.int32)
        offsets[:, 1:] = np.cumsum([query_lengths, key_lengths], axis=1)
        subtree_ends = np.zeros(offsets[0, -1], np.int32)
        np.maximum.at(subtree_ends, key_index, offsets[0, 1:].repeat(key_lengths))
        depths = ranges(key_lengths - query_lengths, query_lengths).astype(np.int32)
        # torch.compile would compile a length of 1 apart.
        steps = (np.arange(lengths.max(initial=2)) for lengths in (query_lengths, key_lengths))
        arrays = (subtree_ends, depths, key_index, *offsets, *steps)
        tensors = (to_device(torch.tensor(array, device="cpu"), device) for array in arrays)
        return Segments._make([*tensors, torch.from_numpy(offsets)])

    @classmethod
    def from_tree(cls, tree: PrefixTree, filler_count: int, device: torch.device) -> Segments:
        """Build the segments of the tree's row, followed by `filler_count` tokens in a segment of their own."""
        key_index = np.append(tree.key_index, len(tree.origins) + np.arange(filler_count))
        query_lengths, key_lengths = (np.append(each, filler_count) for each in (tree.query_lengths, tree.key_lengths))
        return cls._make(Segments.of(key_index, query_lengths, key_lengths, device))

    @staticmethod
    def from_depths(depths: Tensor) -> Segments:
        """Rebuild the segments from their `depths`. This synchronizes with the device."""
        return _rebuild_segments(depths.cpu().numpy().tobytes(), depths.device)

    def to(self, device: torch.device) -> Segments:
        """For a model whose layers are spread over several devices."""
        if self.key_index.device == device:
            return self
        return type(self)._make([*(part.to(device) for part in self[:-1]), self.host_cu_seqlens])


class BucketedSegments(Segments):
    """The segments of a row that a CUDA graph may replay, so that attention has to read only the first two fields."""


def gather_copies(tokens: Tensor, index: Tensor) -> Tensor:
    """`tokens[index]`, whose backward pass is `sum_copies`."""
    needs_care = tokens.requires_grad and tokens.dtype.itemsize < 4
    return _Copies.apply(tokens, index) if needs_care else tokens.index_select(0, index)


def sum_copies(gradient: Tensor, index: Tensor, length: int) -> Tensor:
    """In float32. A GPU would round to 16 bits after each of the many rows that share a token."""
    total = gradient.new_zeros((length, *gradient.shape[1:]), dtype=torch.float32)
    return total.index_add_(0, index, gradient.float()).to(gradient.dtype)


class _Copies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.length = tokens.shape[0]
        return tokens.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        return sum_copies(gradient, index, ctx.length), None


def compute_bucket_size(token_count: int) -> int:
    """Round `token_count` up to a size that a CUDA graph is captured for."""
    step = max((1 << token_count.bit_length() - 1) // _BUCKETS_PER_OCTAVE, _MIN_BUCKET_STEP)
    return -(-token_count // step) * step


@functools.lru_cache(maxsize=1)  # All layers of a forward or backward pass ask for the same row.
def _rebuild_segments(depth_bytes: bytes, device: torch.device) -> Segments:
    depths = np.frombuffer(depth_bytes, np.int32).astype(np.int64)
    bounds = np.array([0, *np.flatnonzero(np.diff(depths) != 1) + 1, len(depths)])
    keys = [np.arange(0)]
    for start, stop in itertools.pairwise(bounds):
        keys.append(np.append(keys[-1][: depths[start]], np.arange(start, stop)))
    return Segments.of(np.concatenate(keys), np.diff(bounds), depths[bounds[1:] - 1] + 1, device)

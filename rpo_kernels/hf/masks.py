"""Parses transformers' mask functions. No short probe would reach the edge of a window or of a chunk."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..packing import Segments
from ..packing.sequences import unpack_tokens
from ..torch_compat import mark_dynamic, to_device
from . import compat
from .errors import NotPackableError


class MaskPattern(NamedTuple):
    """An expression tree. Its leaves are of the kinds "causal", "window", "chunk", "block" and "unknown"."""

    kind: str
    parameter: Any = None  # the operands of "and" and "or", a window's size, or the block ids [1, N]

    @staticmethod
    def parse(mask_function: Callable[..., Any]) -> MaskPattern:
        kind, variable = compat.identify_mask_function(mask_function)
        parameter: Any = inspect.getclosurevars(mask_function).nonlocals[variable] if variable else None
        return MaskPattern(kind, list(map(MaskPattern.parse, parameter)) if kind in ("and", "or") else parameter)

    def find_parameters(self, kind: str) -> Iterator[Any]:
        if self.kind == kind:
            yield self.parameter
        for operand in self.parameter if self.kind in ("and", "or") else ():
            yield from operand.find_parameters(kind)

    def evaluate(self, **leaves: Any) -> Any:
        """Combine the values of the leaves, which are booleans or boolean arrays, given by kind."""
        if self.kind not in ("and", "or"):
            return leaves[self.kind]
        combine = operator.and_ if self.kind == "and" else operator.or_
        return functools.reduce(combine, (operand.evaluate(**leaves) for operand in self.parameter))

    def is_causal_outside_blocks(self) -> bool:
        """Return whether the mask, apart from blocks, is the conjunction of causality and its window or chunk."""
        windows, chunks, blocks, unknown = (
            list(self.find_parameters(kind)) for kind in ("window", "chunk", "block", "unknown")
        )
        if unknown or len(windows) + len(chunks) > 1 or len(blocks) > 1 or (chunks and blocks):
            return False
        return all(
            self.evaluate(causal=is_earlier, window=is_near, chunk=is_near, block=False)
            == (is_earlier and (is_near or not (windows or chunks)))
            for is_earlier, is_near in itertools.product((False, True), repeat=2)
        )


class BidirectionalBlocks(NamedTuple):
    """G runs of tokens, such as Gemma's images, that also attend to later tokens of their own run."""

    query_index: Tensor  # [G, Q] into the packed row; a shorter block repeats its last token
    key_index: Tensor  # [G, K] each block's sequence, up to the block's end
    is_visible: Tensor  # [G, 1, Q, K]
    output_index: Tensor  # [N] into the G x Q queries, or -1 for a token in no block

    @staticmethod
    def from_pattern(pattern: MaskPattern, segments: Segments) -> BidirectionalBlocks | None:
        """Return None if no token is in a block. This synchronizes with the device."""
        query_offsets, key_offsets = segments.host_cu_seqlens.numpy()
        block_ids = next(pattern.find_parameters("block")).flatten().cpu().numpy()[: query_offsets[-2]]
        if not (block_ids >= 0).any():
            return None
        key_index = segments.key_index.cpu().numpy()
        sequences = []
        for block_id in np.unique(block_ids[block_ids >= 0]):
            (tokens,) = (block_ids == block_id).nonzero()
            segment = query_offsets.searchsorted(tokens[0], "right") - 1
            keys = key_index[key_offsets[segment] : key_offsets[segment + 1]]
            sequences.append((tokens, keys[keys <= tokens[-1]]))
            if not _is_shared_whole(tokens, key_index, key_offsets, block_ids):
                raise NotPackableError("its attention has a bidirectional block that sequences share only in part")

        query_counts, key_counts = np.array([list(map(len, sequence)) for sequence in sequences]).T[:, :, None]
        query_ranks = key_counts - query_counts + np.minimum(np.arange(query_counts.max()), query_counts - 1)
        key_ranks = np.arange(key_counts.max())
        keys = np.stack([each[np.minimum(key_ranks, len(each) - 1)] for _, each in sequences])
        output_index = np.full(query_offsets[-1], -1)
        for index, (tokens, _) in enumerate(sequences):
            output_index[tokens] = index * query_ranks.shape[1] + np.arange(len(tokens))
        distances = query_ranks[:, :, None] - key_ranks
        is_visible = (key_ranks < key_counts)[:, None] & pattern.evaluate(
            causal=distances >= 0,
            window=distances < next(pattern.find_parameters("window"), 0),
            block=(key_ranks >= key_counts - query_counts)[:, None],
        )
        arrays = (np.take_along_axis(keys, query_ranks, 1), keys, is_visible[:, None], output_index)
        blocks = BidirectionalBlocks._make(to_device(torch.tensor(each), segments.key_index.device) for each in arrays)
        for tensor in blocks:
            for axis in range(tensor.ndim):
                mark_dynamic(tensor, axis)
        return blocks

    def attend(self, output: Tensor, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Replace the blocks' rows of the causal `output`. Each tensor is [N, heads, D], and `options` go to SDPA."""
        queries = unpack_tokens(query[None], self.query_index)
        keys, values = (
            unpack_tokens(each[None], self.key_index).repeat_interleave(query.shape[1] // each.shape[1], 2)
            for each in (key, value)
        )
        queries, keys, values = (each.to(output.dtype).transpose(1, 2) for each in (queries, keys, values))
        is_visible, output_index = self.is_visible.to(output.device), self.output_index.to(output.device)
        attended = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, is_visible, **options)
        attended = attended.transpose(1, 2).flatten(0, 1).index_select(0, output_index.clamp(min=0))
        return torch.where((output_index >= 0)[:, None, None], attended, output)


def _is_shared_whole(tokens: np.ndarray, key_index: np.ndarray, key_offsets: np.ndarray, block_ids: np.ndarray) -> bool:
    """Return whether each sequence that has the block's first token has all `tokens`, and no block directly after."""
    starts = np.flatnonzero(key_index == tokens[0])
    ends = key_offsets[key_offsets.searchsorted(starts, "right")]
    return all(
        np.array_equal(key_index[start:end][: len(tokens)], tokens)
        and (block_ids[key_index[start:end][len(tokens) :][:1]] < 0).all()
        for start, end in zip(starts, ends, strict=True)
    )

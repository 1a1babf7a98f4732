"""The general route: a module gets whole, right-padded sequences, and its outputs are packed again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...packing import Segments
from ...packing.sequences import SequenceBlocks, unpack_tokens
from ..attention import PackedMask
from ..patches import check_recomputation_is_patched
from ..wrappers import Forward


@dataclass
class UnpackedRoute:
    """The start-up check fills in the fields from the first call, whose token count is no other size of the model."""

    # Positions and names of the arguments without a token axis. Another batch's token count may equal their size.
    constant_arguments: set[int | str] | None = None
    reads_mask: bool = False
    # Whether it runs as one block of the padded batch's width. Sparse attention breaks ties between keys by the
    # row's length, and further outputs may have a size that depends on it.
    needs_padded_width: bool = False
    counts_positions: bool = False


class DroppedOutput:
    """Stands for an output without a token axis, such as a final state. Unlike None, it fails if the model uses it."""


@torch.compiler.disable
def run_unpacked(
    forward: Forward,
    route: UnpackedRoute,
    segments: Segments,
    padded_width: int,
    is_sharded: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    check_recomputation_is_patched()
    token_count = len(segments.depths)
    arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
    is_first_call = route.constant_arguments is None
    if route.constant_arguments is None:
        route.constant_arguments = {name for name, value in arguments.items() if _is_constant(value, token_count)}
        leaves = list(iterate_leaves(arguments))
        route.needs_padded_width = any(_is_cumulative_mask(leaf, token_count) for leaf in leaves)
        route.reads_mask = route.needs_padded_width or any(isinstance(leaf, PackedMask) for leaf in leaves)
    # Each call of a sharded module is a collective, so all ranks have to make the same number of calls.
    width = padded_width if is_sharded or route.needs_padded_width else None
    blocks = SequenceBlocks.from_segments(segments.key_index, segments.host_cu_seqlens, width)
    outputs = []
    for token_index in blocks.token_indices:
        unpacked = {
            name: value if name in route.constant_arguments else _unpack(value, token_index, token_count)
            for name, value in arguments.items()
        }
        outputs.append(forward(*map(unpacked.get, range(len(args))), **{name: unpacked[name] for name in kwargs}))
    output = _pack(outputs, blocks)
    if is_first_call:
        route.needs_padded_width |= sum(isinstance(leaf, Tensor) for leaf in iterate_leaves(output)) > 1
    return output


def iterate_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list) or type(value) is dict:
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_leaves(item)
    else:
        yield value


def _is_constant(value: Any, token_count: int) -> bool:
    tensors = [leaf for leaf in iterate_leaves(value) if isinstance(leaf, Tensor)]
    has_token_axis = (token_count in each.shape or _is_cumulative_mask(each, token_count) for each in tensors)
    return bool(tensors) and not any(has_token_axis)


def _unpack(value: Any, token_index: Tensor, token_count: int) -> Any:
    """Map the token axis of `value` to the [G, L] of `token_index`."""
    if isinstance(value, PackedMask):
        return value.build_unpacked(*token_index.shape)
    if type(value) in (tuple, list):
        return type(value)(_unpack(item, token_index, token_count) for item in value)
    if type(value) is dict:
        return {name: _unpack(item, token_index, token_count) for name, item in value.items()}
    if not isinstance(value, Tensor):
        return value
    if value.shape[:2] == (1, token_count):
        return unpack_tokens(value, token_index)
    if value.shape[1:3] == (1, token_count):  # positions with several axes
        return unpack_tokens(value.movedim(0, 2), token_index).movedim(2, 0)
    if value.shape == (token_count,) and not value.is_floating_point():  # column indices, common to all rows
        return torch.arange(token_index.shape[1], dtype=value.dtype, device=value.device)
    if _is_cumulative_mask(value, token_count):
        row_count, length = token_index.shape
        return torch.arange(length + 1, dtype=value.dtype, device=value.device).repeat(row_count, 1)
    return value


def _is_cumulative_mask(value: Any, token_count: int) -> bool:
    """Return whether `value` is the mask of sparse attention, which counts the real tokens before each column."""
    return isinstance(value, Tensor) and value.shape == (1, token_count + 1) and not value.is_floating_point()


def _pack(outputs: list[Any], blocks: SequenceBlocks) -> Any:
    """Merge the blocks' outputs."""
    first = outputs[0]
    if type(first) in (tuple, list):
        return type(first)(_pack(list(items), blocks) for items in zip(*outputs, strict=True))
    if not isinstance(first, Tensor) or isinstance(first, torch.nn.Parameter):
        return first
    expanded = []
    for output, token_index in zip(outputs, blocks.token_indices, strict=True):
        row_count, length = token_index.shape
        output = output[None] if output.ndim == 2 and output.is_floating_point() else output  # position embeddings
        if output.shape[:2] not in ((row_count, length), (1, length)):
            return DroppedOutput()
        expanded.append(output.expand(row_count, *output.shape[1:]))
    return blocks.pack(expanded) if len({output.shape[2:] for output in expanded}) == 1 else DroppedOutput()

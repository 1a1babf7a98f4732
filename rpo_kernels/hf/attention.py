"""Replaces a transformers model's attention with that of a packed row.

The model builds its masks as usual, but gets a `PackedMask` for each. That brings the segments and the layer's own
window to the attention function, and does so again when checkpointing repeats a layer. Any other mask passes through.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..packing import Segments, attend_in_blocks, packed_attention
from ..packing.blocks import causal_mask
from . import compat
from .errors import NotPackableError, NotTokenwiseError
from .masks import BidirectionalBlocks, MaskPattern
from .wrappers import patch_attribute

_SCORE_ARGUMENTS = ("softcap", "s_aux", "sinks")


@dataclass(frozen=True)
class AttentionOptions:
    may_have_blocks: bool = False  # whether a mask's block ids are read, which synchronizes with the device
    replaces_eager: bool = False  # whether `packed_attention` replaces an eager function that has a soft cap or sinks
    # The start-up check collects here, for each such eager call, whether `packed_attention` computes the same.
    eager_comparisons: list[bool] | None = field(default=None, compare=False)


class PackedMask:
    """Neither a tensor nor a container: wrappers pass it on untouched, and a model that reads it fails."""

    def __init__(self, segments: Segments, options: AttentionOptions, build_own: Callable[..., Any]) -> None:
        self.segments = segments
        self.options = options
        self.window: int | None = None
        self.blocks: BidirectionalBlocks | None = None
        self.is_causal = True
        self.is_chunked = False
        self._build_own = build_own

    def __getitem__(self, index: Any) -> PackedMask:
        """Accept only a slice of everything, which Gemma 4 takes before its layers with shared keys."""
        for each in index if isinstance(index, tuple) else [index]:
            if not (isinstance(each, slice) and not each.start and each.stop is None and each.step is None):
                raise TypeError("a PackedMask cannot be indexed")
        return self

    def build_unpacked(self, row_count: int, length: int) -> Any:
        """Build the model's own mask for `row_count` whole sequences that are padded on the right to `length`."""
        if self.blocks is not None or not self.is_causal:
            raise NotPackableError("its attention is not causal")
        mask = self._build_own(q_length=length, kv_length=length, attention_mask=None)
        return mask.expand(row_count, *mask.shape[1:]) if isinstance(mask, Tensor) else mask


@contextmanager
def use_packed_masks(
    configs: list[PreTrainedConfig], segments: Segments, options: AttentionOptions | None = None
) -> Iterator[None]:
    """Make the masks that are built from `configs` `PackedMask`s."""
    compat.intercept_attention(_attend, _build_mask)
    with ExitStack() as stack:
        for config in configs:
            stack.enter_context(patch_attribute(config, "_packed_row", (segments, options or AttentionOptions())))
        yield


def skip_recurrent_mask(own_function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return None for a packed row. transformers would synchronize with the device to find that it has no padding."""
    return None if hasattr(kwargs.get("config"), "_packed_row") else own_function(*args, **kwargs)


def _build_mask(own_function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    packed_row = getattr(kwargs.get("config"), "_packed_row", None)
    if packed_row is None:
        return own_function(*args, **kwargs)
    segments, options = packed_row
    mask = PackedMask(segments, options, partial(own_function, *args, **kwargs))
    if not compat.is_plain_causal_mask(kwargs["mask_function"]):
        _read_pattern(mask, kwargs["mask_function"])
    return mask


@torch.compiler.disable
def _read_pattern(mask: PackedMask, mask_function: Callable[..., Any]) -> None:
    pattern = MaskPattern.parse(mask_function)
    mask.is_causal = pattern.is_causal_outside_blocks()
    mask.window = next(pattern.find_parameters("window"), None)
    mask.is_chunked = any(True for _ in pattern.find_parameters("chunk"))
    if mask.is_causal and mask.options.may_have_blocks and any(True for _ in pattern.find_parameters("block")):
        mask.blocks = BidirectionalBlocks.from_pattern(pattern, mask.segments)


def _attend(implementation: str, own_function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(args[4] if len(args) > 4 else kwargs.get("attention_mask"), PackedMask):
        return _attend_packed(implementation, own_function, *args, **kwargs), None
    return own_function(*args, **kwargs)


def _attend_packed(
    implementation: str,
    own_function: Callable[..., Any],
    /,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: PackedMask,
    **kwargs: Any,
) -> Tensor:
    """Map [1, heads, N, D] each to [1, N, heads, D]."""
    mask = attention_mask
    kwargs.pop("position_ids", None)  # Only flash attention reads these, to find boundaries.
    _check_reproducible(implementation, module, query, key, mask, kwargs)
    segments, scale, dropout = mask.segments.to(query.device), kwargs.get("scaling"), kwargs.get("dropout", 0.0)
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    # SDPA ignores a soft cap and sinks, so they are not in its padded result either.
    softcap, sinks = (None, None) if implementation == "sdpa" else _get_score_arguments(kwargs)
    modifies_scores = softcap is not None or sinks is not None
    if implementation == "eager" and modifies_scores and mask.options.eager_comparisons is not None:
        mask.options.eager_comparisons.append(_matches_eager(own_function, module, query, key, value, kwargs))

    if implementation == "eager" and not (modifies_scores and mask.options.replaces_eager):
        output = _attend_eagerly(own_function, module, query, key, value, segments, mask.window, kwargs)
    else:
        output = packed_attention(
            query, key, value, segments, window=mask.window, scale=scale, dropout=dropout, softcap=softcap, sinks=sinks
        )
    if mask.blocks is not None:
        if modifies_scores:
            raise NotPackableError("its attention has bidirectional blocks together with a soft cap or sinks")
        output = mask.blocks.attend(output, query, key, value, scale=scale, dropout_p=dropout)
    return output[None]


def _get_score_arguments(kwargs: dict[str, Any]) -> tuple[float | None, Tensor | None]:
    return kwargs.get("softcap"), kwargs.get("sinks") if kwargs.get("s_aux") is None else kwargs["s_aux"]


def _attend_eagerly(
    own_function: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    window: int | None,
    kwargs: dict[str, Any],
) -> Tensor:
    """Run the model's own function, so that whatever it does to the scores is kept."""

    def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            length = keys.shape[2]
            mask = causal_mask(torch.arange(length, device=keys.device)[None], length, None, queries.dtype)
        return own_function(module, queries, keys, values, mask, **kwargs)[0]

    return attend_in_blocks(attend, query, key, value, segments, window)


def _matches_eager(
    own_function: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kwargs: dict[str, Any],
) -> bool:
    """Compare `packed_attention` with the eager function in float64, on scores from 0.1 to 100 in magnitude."""
    length, generator = 16, torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(length, *each.shape[1:], generator=generator, dtype=torch.float64, device="cpu").to(each.device)
        for each in (query, key, value)
    )
    query = query * torch.logspace(2, -1, length, device=query.device)[:, None, None]
    segments = Segments.of(np.arange(length), np.array([length]), np.array([length]), query.device)
    softcap, sinks = _get_score_arguments(kwargs)
    expected = _attend_eagerly(own_function, module, query, key, value, segments, None, kwargs)
    actual = packed_attention(query, key, value, segments, scale=kwargs.get("scaling"), softcap=softcap, sinks=sinks)
    return torch.allclose(actual, expected, rtol=0, atol=1e-3)


def _check_reproducible(
    implementation: str, module: nn.Module, query: Tensor, key: Tensor, mask: PackedMask, kwargs: dict[str, Any]
) -> None:
    if not mask.is_causal:
        raise NotPackableError("its attention mask is not causal")
    if not (getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]):
        raise NotTokenwiseError("is not marked as causal")
    if mask.is_chunked:
        raise NotTokenwiseError("attends within chunks")
    if len(query) != 1 or query.shape[2] != key.shape[2]:
        raise NotTokenwiseError("does not have one query and one key for each token")
    if "flash" in implementation and kwargs.get("sliding_window") != mask.window:
        raise NotTokenwiseError("has different windows in its mask and in flash attention")
    for name, value in kwargs.items():
        if name not in _SCORE_ARGUMENTS and not (value is None or isinstance(value, (int, float, str))):
            raise NotTokenwiseError(f"passes {name} to its attention function")

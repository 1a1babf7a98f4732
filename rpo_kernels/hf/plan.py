"""One plan for a batch, made on the host: what the model is given, and where the scored tokens will be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ..head.selection import gather_rows
from ..packing import BucketedSegments, PrefixTree, Segments, Spans, compute_bucket_size, prefix_tree
from ..torch_compat import to_device
from .attention import AttentionOptions, use_packed_masks
from .batch import HostBatch
from .errors import NotPackableError, UnsupportedModelError
from .patches import ForwardPatches
from .routers import RouterLoss, RouterRecorder
from .wrappers import Forward, is_dtensor

# A collator that packs rows may spell out for flash attention what their position ids say.
BOUNDARY_HINTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


@dataclass(frozen=True)
class BatchPlan:
    inputs: dict[str, Any]
    shape: tuple[int, ...]  # [rows, positions] of the hidden states
    sources: Tensor  # [N] each scored token's index among them
    targets: Tensor  # [N]
    segments: Segments | None = None  # of a packed row
    configs: list[PreTrainedConfig] = field(default_factory=list)
    capture_unsupported_reason: str | None = None  # set if the decoder reads other tensors of this batch
    attention: AttentionOptions = field(default_factory=AttentionOptions)
    patches: tuple[ForwardPatches, ...] = ()
    unpacked_modules: tuple[str, ...] = ()  # the paths of those that run on whole sequences, and cannot be compiled
    router_recorder: RouterRecorder | None = None
    router_loss: RouterLoss | None = None

    def run(self, forward: Forward) -> Any:
        with ExitStack() as stack:
            records = stack.enter_context(self.router_recorder.record()) if self.router_recorder else []
            if self.segments is not None:
                stack.enter_context(use_packed_masks(self.configs, self.segments, self.attention))
            for patches in self.patches:
                stack.enter_context(patches.apply())
            outputs = forward(**self.inputs)
        if self.router_loss is not None:
            self.router_loss.add_to_outputs(outputs, [each for record in records for each in record], self.shape[1])
        return outputs

    @torch.compiler.disable
    def gather_scored_rows(self, hidden: Any) -> tuple[Tensor, Tensor]:
        """Return the scored hidden states [N, H] and their targets [N]."""
        if hidden.shape[:-1] != self.shape:
            raise UnsupportedModelError(
                f"the lm-head is given hidden states of shape {list(hidden.shape)}, but labels of shape "
                f"{list(self.shape)} need one for each position: give labels the shape of input_ids, "
                "and leave out logits_to_keep"
            )
        hidden = hidden.full_tensor() if is_dtensor(hidden) else hidden
        sources, targets = self.sources.to(hidden.device), self.targets.to(hidden.device)
        return gather_rows(hidden, sources), targets


def plan_padded(batch: HostBatch, inputs: dict[str, Any], device: torch.device) -> BatchPlan:
    """Plan the batch as it is, except that sequences which share a row each get a row of their own."""
    inputs = dict(inputs)
    if "input_ids" in inputs and inputs["input_ids"].device != device:
        inputs |= {name: to_device(value, device) for name, value in inputs.items() if isinstance(value, Tensor)}
    if batch.cu_seqlens is None:
        sources, targets = send_arrays(device, batch.sources, batch.targets)
        return BatchPlan(inputs, batch.shape, sources, targets)
    offsets = np.unique(batch.cu_seqlens)
    starts, lengths = offsets[:-1, None], np.diff(offsets)[:, None]
    steps = np.arange(lengths.max())
    rows = offsets.searchsorted(batch.sources, "right") - 1
    indices = rows * len(steps) + batch.sources - offsets[rows]
    columns, is_real, sources, targets = send_arrays(
        device, starts + np.minimum(steps, lengths - 1), steps < lengths, indices, batch.targets
    )
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.shape[:2] == batch.shape:
            inputs[name] = value.flatten(0, 1)[columns]
        elif isinstance(value, Tensor) and value.shape[1:] == batch.shape:  # positions with several axes
            inputs[name] = value.flatten(1, 2)[:, columns]
    mask = inputs.get("attention_mask", is_real)
    if getattr(mask, "shape", None) != is_real.shape:
        raise ValueError(
            "with several sequences in one row, attention_mask must have the shape of labels, or be left out"
        )
    inputs = {name: value for name, value in inputs.items() if name not in BOUNDARY_HINTS}
    return BatchPlan(inputs | {"attention_mask": mask * is_real}, tuple(columns.shape), sources, targets)


@dataclass(frozen=True)
class PackedRow:
    """A batch as one row, still on the host."""

    tree: PrefixTree
    input_ids: np.ndarray
    position_ids: np.ndarray
    largest_position: int  # of the padded batch
    is_plain_batch: bool  # whether the batch had no padding and one sequence in each row, and so needed no mask
    has_left_padding: bool

    def plan(
        self,
        batch: HostBatch,
        keywords: dict[str, Any],
        configs: list[PreTrainedConfig],
        device: torch.device,
        is_bucketed: bool = False,
    ) -> BatchPlan:
        """Plan the row, followed by filler tokens that attend only to each other.

        They have the padded batch's largest position, by which dynamic and long RoPE choose their frequencies.
        """
        tree, length = self.tree, len(self.input_ids)
        filler = compute_bucket_size(length + 1) - length if is_bucketed else 1
        segments = (BucketedSegments if is_bucketed else Segments).from_tree(tree, filler, device)
        input_ids, position_ids, sources, targets = send_arrays(
            device,
            np.append(self.input_ids, [self.input_ids[0] if length else batch.tokens["input_ids"][0]] * filler)[None],
            np.append(self.position_ids, [self.largest_position] * filler)[None],
            tree.places[batch.sources],
            batch.targets,
        )
        # Without a mask, transformers would read its own kind of packing into the positions.
        tokens = {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": torch.ones_like(input_ids)}
        inputs = {**tokens, **keywords, "use_cache": False, "return_dict": True}
        return BatchPlan(inputs, tuple(input_ids.shape), sources, targets, segments, configs)


PositionRule = Callable[[np.ndarray], np.ndarray]
"""From a flat attention mask to a count along it, from which a model's default positions follow."""


def count_columns(mask: np.ndarray) -> np.ndarray:
    return np.arange(len(mask) + 1)


def count_real_tokens(mask: np.ndarray) -> np.ndarray:
    return np.append(0, mask.cumsum())


def compute_default_positions(rule: PositionRule, mask: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    counts = rule(mask)
    return np.maximum(counts[1:] - 1 - counts[offsets[:-1]].repeat(np.diff(offsets)), 0)


def pack(
    batch: HostBatch, rule: PositionRule, token_classes: Sequence[np.ndarray] = (), keeps_all_tokens: bool = False
) -> PackedRow:
    """Raise `NotPackableError` where the padded batch has to run.

    Args:
        token_classes: flat arrays in which two tokens must also agree to be shared.
        keeps_all_tokens: also pack the real tokens on which no scored token depends.
    """
    input_ids = batch.tokens["input_ids"]
    mask = batch.tokens.get("attention_mask", np.ones_like(input_ids))
    if not input_ids.size or mask.min() < 0 or mask.max() > 1:
        raise NotPackableError("the batch is empty, or its attention_mask has other values than 0 and 1")
    offsets = _get_sequence_offsets(batch, mask)
    positions = batch.tokens.get("position_ids")
    if positions is None:
        positions = compute_default_positions(rule, mask, offsets)
    identities = input_ids
    for classes in token_classes:
        identities = np.unique(identities << 32 | classes.astype(np.uint32), return_inverse=True)[1]
    spans = _find_spans(batch.sources, mask, offsets, keeps_all_tokens)
    tree = prefix_tree(identities, positions, spans)
    is_plain = bool(mask.all()) and len(offsets) == batch.shape[0] + 1
    has_left_padding = not np.isin(spans.starts, offsets).all()
    origins = tree.origins
    return PackedRow(tree, input_ids[origins], positions[origins], int(positions.max()), is_plain, has_left_padding)


def _get_sequence_offsets(batch: HostBatch, mask: np.ndarray) -> np.ndarray:
    """Return where each sequence starts, and then the end."""
    if batch.cu_seqlens is not None:
        return batch.cu_seqlens
    row_starts = np.arange(batch.shape[0] + 1) * batch.shape[1]
    positions = batch.tokens.get("position_ids")
    if positions is not None and mask.all() and (np.diff(positions.reshape(batch.shape)) != 1).any():
        raise NotPackableError("position_ids jump within a row, which each kind of attention reads in its own way")
    return row_starts


def _find_spans(sources: np.ndarray, mask: np.ndarray, offsets: np.ndarray, keeps_all_tokens: bool) -> Spans:
    """Span each sequence from its first real token to its last, or to the last one that predicts a scored token."""
    real_before = np.append(0, mask.cumsum())
    starts = real_before.searchsorted(real_before[offsets[:-1]], "right") - 1
    edges = sources.searchsorted(offsets)
    is_scored = np.diff(edges) > 0
    ends = real_before.searchsorted(real_before[offsets[1:]]) if keeps_all_tokens else np.zeros_like(starts)
    ends[is_scored] = np.maximum(ends[is_scored], sources[edges[1:][is_scored] - 1] + 1)
    prompt_ends = ends.copy()
    prompt_ends[is_scored] = sources[edges[:-1][is_scored]] + 1
    spans = Spans._make(each[is_scored | (ends > starts)] for each in (starts, prompt_ends, ends))
    has_gap = real_before[spans.ends] - real_before[spans.starts] != spans.ends - spans.starts
    if (spans.prompt_ends <= spans.starts).any() or has_gap.any():
        raise NotPackableError("attention_mask has padding inside a row, or just before a scored token")
    return spans


def send_arrays(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Copy `arrays` to `device` in one transfer, which the host does not wait for."""
    joined = to_device(torch.from_numpy(np.concatenate(arrays, axis=None, dtype=np.int64)), device)
    parts = joined.split([array.size for array in arrays])
    # Of a view, torch.compile would watch the size of the base too.
    return [part.view(array.shape).detach() for part, array in zip(parts, arrays, strict=True)]

"""Completes a packed row's plan with what the model and the batch need: mixers, routers, token types and images."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from .attention import AttentionOptions
from .batch import TOKEN_INPUTS, TOKEN_TYPE_INPUTS, HostBatch
from .errors import NotPackableError, is_out_of_memory
from .images import IMAGE_INPUTS, BatchImages
from .mixers import Mixers
from .patches import ForwardPatches
from .plan import BOUNDARY_HINTS, BatchPlan, PackedRow, PositionRule, count_columns, pack, plan_padded, send_arrays
from .probing import compute_distance, compute_head_input
from .routers import RouterLoss, RouterRecorder, requests_router_loss
from .structure import Structure
from .wrappers import Forward, is_sharded

# These describe the padded positions, and a config can turn them on.
_EXTRA_OUTPUTS = ("output_router_logits", "output_hidden_states", "output_attentions")
# The ranks of a sharded model may not all have images, and so cannot verify a batch together. Tests cover these types.
_TESTED_MULTIMODAL_TYPES = ("gemma3", "gemma4", "llava", "qwen2_vl", "qwen3_5", "qwen3_vl", "smolvlm")


@dataclass(frozen=True)
class PackingVerdict:
    """The result of the start-up check."""

    positions: PositionRule = count_columns  # the model's default
    obstacle: str | None = None
    passes_positions: bool = True  # False if the model's default positions follow no `PositionRule`
    supports_left_padding: bool = True  # whether the model's own result is the same without that padding
    mixers: Mixers = field(default_factory=lambda: Mixers({}))
    attention: AttentionOptions = field(default_factory=AttentionOptions)
    tolerance: float = 0.0  # between packed and padded hidden states
    # For each set of image and token type inputs that a batch has had, why it is not packed, or None.
    multimodal_reasons: dict[frozenset[str], str | None] = field(default_factory=dict)


class PackedBatch:
    """One call's batch as a packed row. Raises `NotPackableError` if the padded batch has to run."""

    def __init__(
        self,
        model: PreTrainedModel,
        structure: Structure,
        verdict: PackingVerdict,
        batch: HostBatch,
        inputs: dict[str, Any],
    ) -> None:
        self._model, self._structure, self._verdict = model, structure, verdict
        self._batch, self._inputs = batch, inputs
        self._keywords = _select_keywords(batch, inputs, model.config.get_text_config(), structure.routers is not None)
        self._images = None
        if inputs.keys() & IMAGE_INPUTS:
            if structure.encoder_unsupported_reason:
                raise NotPackableError(structure.encoder_unsupported_reason)
            self._images = BatchImages.from_batch(model, batch, inputs)
        self._token_types = {name: batch.tokens[name] for name in TOKEN_TYPE_INPUTS if name in batch.tokens}
        if not self._images and not self._token_types.get("mm_token_type_ids", np.ones(1)).any():  # 0 is text
            del self._token_types["mm_token_type_ids"]
        classes = [*self._token_types.values(), *([self._images.get_token_classes()] if self._images else [])]
        # A router loss counts unscored tokens too. A call without it gets the same row, so that both round alike.
        self.row: PackedRow = pack(batch, verdict.positions, classes, bool(classes or structure.routers))
        if self.row.has_left_padding and not verdict.supports_left_padding:
            raise NotPackableError("the batch is padded on the left, and the model's result depends on that padding")

    def build_plan(self, forward: Forward, device: torch.device, is_compiled: bool, is_bucketed: bool) -> BatchPlan:
        # A router loss also rules out a graph, but its row has to equal that of a reference's call without one.
        is_bucketed &= not (self._images or self._token_types or self._verdict.mixers.capture_unsupported_reason)
        plan = self.row.plan(self._batch, self._keywords, self._structure.configs, device, is_bucketed)
        plan = add_mixers(self._model, plan, self._verdict, self._batch)
        if self._images or self._token_types:
            plan = self._add_multimodal_inputs(plan, device)
            self._check_multimodal(forward, plan, device)
        if not self._structure.routers:
            return plan
        if not requests_router_loss(self._inputs, self._model.config.get_text_config()):
            # A reference model has to run the same compiled code as a policy whose routers are recorded.
            return add_routers(self._model, plan, self._structure.routers, None) if is_compiled else plan
        host_mask = self._batch.tokens.get("attention_mask", np.ones(self._batch.shape, np.int64))
        mask, token_index = send_arrays(device, host_mask.reshape(self._batch.shape), self.row.tree.places.clip(min=0))
        loss = RouterLoss(self._model.config.get_text_config(), mask, token_index)
        plan = add_routers(self._model, plan, self._structure.routers, loss)
        return replace(plan, capture_unsupported_reason="its router loss reads the logits inside the layers")

    def _add_multimodal_inputs(self, plan: BatchPlan, device: torch.device) -> BatchPlan:
        origins = self.row.tree.origins
        filler_count = plan.shape[1] - len(origins)
        arrays = {name: np.pad(values[origins], (0, filler_count))[None] for name, values in self._token_types.items()}
        inputs = dict(plan.inputs)
        if self._images:
            inputs |= self._images.select_inputs(origins, device)
            filler_id = int(self._model.config.image_token_id == 0)  # any token but an image token
            arrays["input_ids"] = np.pad(self.row.input_ids, (0, filler_count), constant_values=filler_id)[None]
            if (positions := self._images.compute_positions(self._model, self._batch)) is not None:
                padding = ((0, 0), (0, filler_count))
                arrays["position_ids"] = np.pad(positions[:, origins], padding, constant_values=positions.max())[
                    :, None
                ]
        inputs |= zip(arrays, send_arrays(device, *arrays.values()), strict=True)
        return replace(
            plan,
            inputs=inputs,
            attention=replace(plan.attention, may_have_blocks=True),
            capture_unsupported_reason="the batch has images or token types",
        )

    def _check_multimodal(self, forward: Forward, plan: BatchPlan, device: torch.device) -> None:
        """Verify the first batch with these inputs against the padded one, since no probe can make up images."""
        names = frozenset([*self._token_types, *(self._images.tensors if self._images else ())])
        reasons = self._verdict.multimodal_reasons
        if is_sharded(self._model):
            is_tested = self._model.config.model_type in _TESTED_MULTIMODAL_TYPES
            reason = None if is_tested else "a sharded model of this type cannot be verified"
        elif names in reasons:
            reason = reasons[names]
        else:
            reason = reasons[names] = self._find_difference(forward, plan, device)
        if reason:
            raise NotPackableError(f"with {', '.join(sorted(names))}, {reason}")

    def _find_difference(self, forward: Forward, plan: BatchPlan, device: torch.device) -> str | None:
        token_index = torch.from_numpy(self.row.tree.places)
        is_real = token_index >= 0
        padded = plan_padded(self._batch, self._inputs | self._keywords, device)
        expected, expected_positions = self._run_probe(forward, padded)
        try:
            actual, positions = self._run_probe(forward, plan)
            if positions is not None and expected_positions is not None:
                expected_positions = expected_positions.expand(-1, *self._batch.shape).flatten(1)[:, is_real]
                if not (positions.flatten(1)[:, token_index[is_real]] == expected_positions).all():
                    return "the model's positions follow a rule that is not known"
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return str(error) if isinstance(error, NotPackableError) else f"a packed row raises {error!r}"
        if compute_distance(actual[token_index[is_real]], expected[is_real], typical=True) < self._verdict.tolerance:
            return None
        return "a packed row does not reproduce the padded result"

    def _run_probe(self, forward: Forward, plan: BatchPlan) -> tuple[Tensor, Tensor | None]:
        """Return the hidden states, and the positions [axes, rows, T] that the text decoder is given, if any."""
        given: list[Tensor | None] = [None]

        def record_positions(_: nn.Module, _args: object, kwargs: dict[str, Any]) -> None:
            given.append(kwargs.get("position_ids"))

        with self._model.get_decoder().register_forward_pre_hook(record_positions, with_kwargs=True):
            hidden = compute_head_input(self._model, forward, plan)
        # A fourth axis in front repeats the text positions.
        return hidden, None if given[-1] is None else given[-1].reshape(-1, *given[-1].shape[-2:])[-3:].cpu()


def add_mixers(model: PreTrainedModel, plan: BatchPlan, verdict: PackingVerdict, batch: HostBatch) -> BatchPlan:
    """Apply the start-up check's routes."""
    assert plan.segments is not None
    inputs = plan.inputs
    if not (verdict.passes_positions or "position_ids" in batch.tokens):
        inputs = {name: value for name, value in inputs.items() if name != "position_ids"}
    wrappers = verdict.mixers.build_wrappers(model, plan.segments, batch.padded_width)
    return replace(
        plan,
        inputs=inputs,
        attention=verdict.attention,
        patches=(ForwardPatches(model, wrappers),) if wrappers else (),
        unpacked_modules=tuple(verdict.mixers.unpacked_paths),
        capture_unsupported_reason=verdict.mixers.capture_unsupported_reason,
    )


def add_routers(model: PreTrainedModel, plan: BatchPlan, routers: dict[str, int], loss: RouterLoss | None) -> BatchPlan:
    """Record the logits of `routers` in place of the model, and compute `loss` from them."""
    recorder = RouterRecorder(routers, keeps_logits=loss is not None)
    return replace(
        plan,
        inputs=plan.inputs | {"output_router_logits": False},
        patches=(*plan.patches, ForwardPatches(model, recorder.build_wrappers())),
        router_recorder=recorder,
        router_loss=loss,
    )


def _select_keywords(
    batch: HostBatch, inputs: dict[str, Any], config: PreTrainedConfig, records_routers: bool
) -> dict[str, bool]:
    """Return what a packed row keeps of a call's keywords. Raise `NotPackableError` if the call needs any other."""
    requested = {*inputs, *(name for name in _EXTRA_OUTPUTS if getattr(config, name, False))}
    disabled = {name: False for name in _EXTRA_OUTPUTS if inputs.get(name) is False}
    if records_routers and "output_router_logits" in requested:
        disabled["output_router_logits"] = False
    token_inputs = {*TOKEN_INPUTS, *TOKEN_TYPE_INPUTS}
    supported = {*token_inputs, *IMAGE_INPUTS, *disabled, "use_cache", "return_dict"}
    if batch.cu_seqlens is not None or ("position_ids" in inputs and "attention_mask" not in inputs):
        supported.update(BOUNDARY_HINTS)
    if unsupported := requested - supported:
        raise NotPackableError(f"the call has {', '.join(sorted(unsupported))}")
    if misshapen := ({"input_ids"} | (inputs.keys() & token_inputs)) - batch.tokens.keys():
        raise NotPackableError(f"the call has no {', '.join(sorted(misshapen))} of the shape of labels")
    return disabled

"""The entry points: plan a batch on the host, run the model once, and score its tokens inside the head's call."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..head.selection import ScoredTokens
from ..head.statistics import TokenLogprobs
from . import compat
from .batch import HostBatch, fetch_batch, select_candidates
from .errors import NotPackableError, UnsupportedModelError
from .head.candidates import Candidates
from .head.guard import LogitsAccessError
from .head.module import find_head, plain_linears
from .head.routes import (
    HeadPlan,
    StalePlanError,
    add_autograd_dependencies,
    run_with_logits,
    score_batch,
    score_full_logits,
)
from .head.transform import LogitTransform
from .keywords import select_model_inputs
from .model_state import Route, get_model_state
from .packed_plan import PackedBatch, add_routers
from .plan import BatchPlan, plan_padded
from .request import Request, split_keywords
from .routers import RouterLoss, requests_router_loss
from .structure import Structure, find_untrusted_output_code, is_wrapped_by_known_code
from .wrappers import Forward, add_autograd_dependency, is_sharded, iterate_wrappers, patch_attribute, unwrap_model

# Packed attention costs a few percent, which a row that keeps more of the positions than this cannot repay.
_MAX_KEPT_RATIO = 0.98
# Models whose untrusted code has accessed the guarded logits. A change to a model gives it a new `Structure`.
_structures_accessing_logits: WeakSet[Structure] = WeakSet()


class ModelLogprobs(TokenLogprobs):
    """`TokenLogprobs`, with a mixture of experts' load-balancing loss if the call asks for router logits."""

    aux_loss: Tensor | None = None
    score_logprobs: Tensor | None = None  # [rows, T, K], of the call's `score_ids`


def model_logprobs(model: nn.Module, **keywords: Any) -> ModelLogprobs:
    """Compute what `token_logprobs` returns, for a transformers causal or vision-language model.

    Args:
        model: the object that you would call, with its PEFT, DDP, FSDP or DeepSpeed wrappers.
        labels: [rows, T], aligned with `input_ids`, and `ignore_index` on prompt and padding.
        shift_labels: in their place, [rows, T] the token that each position predicts. Results are aligned with these.
        cu_seqlens: [sequences + 1] offsets of several sequences in one row, which then do not see each other.
        share_prompts: where that is exact, run one row without padding, in which the unscored tokens that several
            rows start with stand once. True by default.
        support_ids: [rows, T, K] for each label, the tokens that it was sampled from, filled up with -1. The
            log-probabilities are normalized over them, and the statistics are not.
        score_ids: [rows, T, K] in the same form, more tokens to score. The result has them as `score_logprobs`.
        float32_head: run the lm-head in float32, also under autocast.
        shift, ignore_index, temperature, stats, workspace_bytes, backend, eight_bit: as in `token_logprobs`.
        input_ids, attention_mask, ...: whatever the model takes. Any other keyword is refused.
    """
    bare = unwrap_model(model)
    request, model_keywords = split_keywords(keywords)
    if model_keywords.get("adapter_names") is not None and compat.adapter_state(find_head(bare)):
        raise UnsupportedModelError(
            "adapter_names picks an adapter for each row, which is not supported with an adapter on the lm-head: "
            "call model_logprobs once for each adapter"
        )
    own_forward, untrusted_code = bare.forward, find_untrusted_output_code(bare, model)
    # The results go around the wrappers, which may round what the model returns. Each takes their final output.
    results: list[Callable[[Any], ModelLogprobs]] = []

    def forward(input_ids: Tensor | None = None, *, labels: Tensor, **kwargs: Any) -> Any:
        arguments = bare, own_forward, replace(request, labels=labels), {"input_ids": input_ids} | kwargs
        if untrusted_code:
            outputs, score = _run_for_untrusted_code(*arguments, untrusted_code)
            results.append(score)
            return outputs
        tokens, outputs = _score(*arguments)
        results.append(partial(_attach_to_outputs, model, tokens, outputs.logits.detach()))
        outputs.logits = add_autograd_dependency(outputs.logits.detach(), tokens.logprobs)
        return outputs

    with ExitStack() as stack:
        # Some wrappers, such as PEFT's adaption prompt, took the model's forward as their own when they were made.
        for module in (*(each for each in iterate_wrappers(bare, model) if each.forward == own_forward), bare):
            stack.enter_context(patch_attribute(module, "forward", forward))
        outputs = model(labels=request.labels, **model_keywords)
    if len(results) != 1:
        raise UnsupportedModelError(
            f"{type(model).__name__} calls the forward of its {type(bare).__name__} {len(results)} times, "
            "and exactly one call is needed"
        )
    tokens = results[0](outputs)
    virtual_count = tokens.logprobs.shape[1] - request.labels.shape[1]  # Prompt tuning puts virtual tokens in front.
    result = ModelLogprobs._make(None if value is None else value[:, virtual_count:] for value in tokens)
    result.aux_loss, result.score_logprobs = tokens.aux_loss, tokens.score_logprobs
    return result


def _attach_to_outputs(model: nn.Module, tokens: ModelLogprobs, placeholder: Tensor, outputs: Any) -> ModelLogprobs:
    """Make the backward pass of `tokens` go through the wrappers' `outputs`, where engines have their hooks."""
    _check_logits_untouched(model, unwrap_model(model), outputs, placeholder)
    result = ModelLogprobs._make(add_autograd_dependencies(tokens, outputs.logits))
    result.aux_loss = tokens.aux_loss
    if tokens.score_logprobs is not None:
        result.score_logprobs = add_autograd_dependency(tokens.score_logprobs, outputs.logits)
    return result


def _run_for_untrusted_code(
    model: PreTrainedModel, forward: Forward, request: Request, keywords: dict[str, Any], code_name: str
) -> tuple[Any, Callable[[Any], ModelLogprobs]]:
    """Return the outputs with the real logits, and a function that scores what `code_name` has made of them."""
    reason = f"{code_name} receives its logits, and is not trusted (see rpo_kernels.hf.trust)"
    head, plan, scored, candidates = _plan(model, forward, request, keywords, reason, needs_logits=True)

    def score(outputs: Any) -> ModelLogprobs:
        result = _scatter_to_labels(score_full_logits(outputs, head, plan, request.options, candidates), scored)
        result.aux_loss = _get_router_loss(model, keywords, plan, own_outputs, result.logprobs)
        return result

    own_outputs = run_with_logits(model, forward, head, plan)
    return own_outputs, score


def forward_logprobs(model: PreTrainedModel, forward: Forward, /, **keywords: Any) -> tuple[ModelLogprobs, Any]:
    """Run `model_logprobs` for code that has replaced a bare model's `forward` and so runs inside its wrappers.

    `forward` is the one that was replaced. Also returns the model's outputs, with a placeholder for the logits.
    """
    return _score(model, forward, *split_keywords(keywords))


def _score(
    model: PreTrainedModel, forward: Forward, request: Request, keywords: dict[str, Any]
) -> tuple[ModelLogprobs, Any]:
    if get_model_state(model).active_compiler() and torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():  # Compiled layers always run as in training.
            return _score(model, forward, request, keywords)
    try:
        return _attempt(model, forward, request, keywords)
    except LogitsAccessError:
        _structures_accessing_logits.add(get_model_state(model).structure)
        retry = _score
    except StalePlanError:
        get_model_state(model).forget_head()
        retry = _attempt
    except NotPackableError as error:  # The model has changed since the start-up check, or this mask differs.
        if is_sharded(model):  # Starting again would put this rank out of step with the others.
            raise UnsupportedModelError(f"this sharded model can no longer be packed: {error}") from error
        retry = partial(_attempt, padded_reason=str(error))
    # Only here has the error released the first attempt's activations, and the hooks of an interrupted checkpoint.
    return retry(model, forward, request, keywords)


def _attempt(
    model: PreTrainedModel,
    forward: Forward,
    request: Request,
    keywords: dict[str, Any],
    padded_reason: str | None = None,
) -> tuple[ModelLogprobs, Any]:
    state = get_model_state(model)
    head, plan, scored, candidates = _plan(model, forward, request, keywords, padded_reason)
    if compiler := state.active_compiler():
        forward = compiler.accelerate(forward, plan, state.structure, state.get_snapshot(model))
    tokens, outputs = score_batch(model, forward, head, plan, request.options, candidates, verifies=state.verifies_head)
    result = _scatter_to_labels(tokens, scored)
    result.aux_loss = _get_router_loss(model, keywords, plan, outputs, result.logprobs)
    return result, outputs


@torch.compiler.disable  # torch.compile is for the backbone. The work around it has other shapes in every batch.
def _plan(
    model: PreTrainedModel,
    forward: Forward,
    request: Request,
    keywords: dict[str, Any],
    padded_reason: str | None,
    needs_logits: bool = False,
) -> tuple[HeadPlan, BatchPlan, ScoredTokens, Candidates]:
    """Plan the call on the host. The scored tokens are on the device of the results."""
    state = get_model_state(model)
    state.refresh(model, forward)
    inputs = select_model_inputs(model, forward, keywords)
    device = inputs.get("input_ids", inputs.get("inputs_embeds", request.labels)).device
    result_device = request.labels.device
    if "input_ids" in inputs and device.type == "cpu":  # A batch on the host needs no wait at all.
        device = result_device = compat.get_execution_device(model.get_input_embeddings())
    head = state.head(model, forward, inputs, device)
    batch = fetch_batch(request, inputs, head.vocab_size)
    candidates = select_candidates(request, batch.scored)
    head = head.adapt_to_call(candidates, request.float32_head)
    if needs_logits or state.structure.has_untrusted_global_hook or not state.structure.is_head_trusted:
        head = _adapt_to_untrusted_code(model, head, needs_logits)
    if needs_logits and request.share_prompts:
        state.packing(model, forward, device)  # The other ranks of a sharded model may be in the start-up check.
    plan, reason = None, padded_reason or "share_prompts is off"
    if request.share_prompts and padded_reason is None:
        try:
            plan, reason = _plan_packed(model, forward, batch, inputs, device), ""
        except NotPackableError as error:
            reason = str(error)
    if request.share_prompts and reason:
        state.warn_once(f"{type(model).__name__} runs on padded batches, without sharing prompts: {reason}")
    plan = plan or _plan_padded(model, state.structure, batch, inputs, device)
    state.route = Route(head.route, not reason, reason or None, plan.shape[0] * plan.shape[1], request.labels.numel())
    return head, plan, batch.scored.to(result_device), candidates


def _adapt_to_untrusted_code(model: PreTrainedModel, head: HeadPlan, needs_logits: bool) -> HeadPlan:
    """Give untrusted code the real logits, unless a guard can show in each call that it does not touch them."""
    state = get_model_state(model)
    is_identity = head.transform == LogitTransform(head.probe.shape[-1], 1.0, None)
    can_guard = head.route in ("fused", "chunked") and is_identity and plain_linears(find_head(model))
    if can_guard and not (needs_logits or state.structure in _structures_accessing_logits or is_sharded(model)):
        return replace(head, is_guarded=True)
    state.warn_once(
        f"{type(model).__name__} computes its full logits, because untrusted code computes, reads or edits them. "
        "If that code treats each token by itself, see rpo_kernels.hf.trust."
    )
    return replace(head, route="full")


def _plan_padded(
    model: PreTrainedModel, structure: Structure, batch: HostBatch, inputs: dict[str, Any], device: torch.device
) -> BatchPlan:
    plan, config = plan_padded(batch, inputs, device), model.config.get_text_config()
    if structure.routers is None or not requests_router_loss(inputs, config):
        return plan
    return add_routers(model, plan, structure.routers, RouterLoss(config, plan.inputs.get("attention_mask")))


def _plan_packed(
    model: PreTrainedModel, forward: Forward, batch: HostBatch, inputs: dict[str, Any], device: torch.device
) -> BatchPlan:
    state = get_model_state(model)
    # Checked whatever this batch holds, because another rank's batch may need it.
    verdict = state.packing(model, forward, device)
    if verdict.obstacle:
        raise NotPackableError(verdict.obstacle)
    packed = PackedBatch(model, state.structure, verdict, batch, inputs)
    if compiler := state.active_compiler():
        compiler.check(model, state.structure, device)
        return packed.build_plan(forward, device, is_compiled=True, is_bucketed=compiler.uses_graphs)
    if packed.row.is_plain_batch and len(packed.row.input_ids) > _MAX_KEPT_RATIO * batch.shape[0] * batch.shape[1]:
        raise NotPackableError("a batch has no padding and next to nothing to share, so it is faster as it is")
    return packed.build_plan(forward, device, is_compiled=False, is_bucketed=False)


@torch.compiler.disable
def _scatter_to_labels(tokens: TokenLogprobs, scored: ScoredTokens) -> ModelLogprobs:
    """Scatter [N] values to their labels' positions, with 0 where nothing is scored."""
    others = None
    if tokens.logprobs.ndim == 2:  # each target's, and then those of its `score_ids`
        tokens, others = tokens._replace(logprobs=tokens.logprobs[:, 0]), tokens.logprobs[:, 1:].to(scored.device)
    result = ModelLogprobs._make(
        None if values is None else scored.scatter(values.to(scored.device)) for values in tokens
    )
    if others is not None:
        flat = others.new_zeros(result.logprobs.numel(), others.shape[1]).index_copy(0, scored.positions, others)
        result.score_logprobs = flat.unflatten(0, scored.shape)
    return result


def _get_router_loss(
    model: PreTrainedModel, keywords: dict[str, Any], plan: BatchPlan, outputs: Any, logprobs: Tensor
) -> Tensor | None:
    """Return the requested load-balancing loss, which is 0 without experts. Some models return only router logits."""
    config, inputs = model.config.get_text_config(), plan.inputs
    if not requests_router_loss(keywords, config):
        return None
    loss = getattr(outputs, "aux_loss", None)
    if loss is None and (router_logits := getattr(outputs, "router_logits", None)):
        loss = compat.compute_router_loss(router_logits, config.num_experts_per_tok, inputs.get("attention_mask"))
    return loss.to(logprobs.device) if isinstance(loss, Tensor) else logprobs.new_zeros(())


@torch.compiler.disable
def _check_logits_untouched(wrapper: nn.Module, model: PreTrainedModel, outputs: Any, placeholder: Tensor) -> None:
    if is_wrapped_by_known_code(model, wrapper):
        return
    logits = getattr(outputs, "logits", None)
    if not (isinstance(logits, Tensor) and torch.equal(logits, placeholder.to(logits))):
        raise UnsupportedModelError(
            f"a hook or a wrapper changes the logits after {type(model).__name__} has returned them, where "
            "model_logprobs cannot follow it: make that change in the model's forward, or in a hook on its lm-head"
        )

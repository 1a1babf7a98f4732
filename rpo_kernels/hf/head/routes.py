"""One forward pass in which the head gives log-probabilities in place of logits.

There are four routes:

    fused      the kernels read the weight of a plain linear head
    chunked    the head's own forward runs on a few tokens at a time, and the learned transform follows
    replayed   for a transform of unknown form: the model runs on one token while its head is handed a chunk
    full       for untrusted code that reads or edits the logits: the model computes them all

The first two work inside the head's call, where every engine has made the weights usable. The head then
returns the small probe logits. These carry the backward pass through the hooks of the head and the model,
and where the model has code of the user's, they show in each call that the transform is still the learned one.
Where that code is untrusted, the head returns `GuardedLogits` in their place.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...head.options import HeadOptions
from ...head.statistics import TokenLogprobs
from ...torch_compat import get_parameters
from ..errors import UnsupportedModelError
from ..plan import BatchPlan
from ..probing import probe_ids
from ..wrappers import Forward, add_autograd_dependency, is_dtensor
from .candidates import NO_CANDIDATES, Candidates
from .guard import GuardedLogits, LogitsAccessError
from .module import (
    call_in_float32,
    find_head,
    get_only_call,
    patch_forward,
    patch_head_input,
    patch_head_output,
    plain_linears,
    promote_to_float32,
)
from .scoring import score_chunked, score_fused
from .transform import LogitTransform, are_logits_close

HeadRoute = Literal["fused", "chunked", "replayed", "full"]


class StalePlanError(UnsupportedModelError):
    """The model no longer behaves as was learned."""


@dataclass(frozen=True)
class HeadPlan:
    route: HeadRoute
    vocab_size: int  # of the model's logits
    probe: Tensor  # [1, 4, the head's width]
    transform: LogitTransform | None
    tensor_parallel: bool  # the head's own forward was seen to work on a DTensor weight
    in_float32: bool = False  # whatever the dtype of the model or of autocast
    is_guarded: bool = False  # whether untrusted code receives the head's output

    def adapt_to_call(self, candidates: Candidates, in_float32: bool) -> HeadPlan:
        """Return the plan for one call. The kernels score one token in each row, so candidates take the next route."""
        route = self.route
        if route == "fused" and candidates.are_given:
            route = "replayed" if self.tensor_parallel else "chunked"
        return replace(self, route=route, in_float32=in_float32)


def score_batch(
    model: PreTrainedModel,
    forward: Forward,
    plan: HeadPlan,
    batch: BatchPlan,
    options: HeadOptions,
    candidates: Candidates = NO_CANDIDATES,
    *,
    verifies: bool,
) -> tuple[TokenLogprobs, Any]:
    """Return the scored tokens' values, each [N], and the model's outputs.

    `verifies` checks that the transform is still the learned one, for which the host waits on the device.
    """
    if plan.route == "full":
        outputs = run_with_logits(model, forward, plan, batch)
        return score_full_logits(outputs, plan, batch, options, candidates), outputs
    if plan.transform is None or plan.route == "replayed":
        return _replay(model, forward, plan, batch, options, candidates)
    head, transform = find_head(model), plan.transform
    results: list[tuple[TokenLogprobs, Tensor]] = []
    guards: list[GuardedLogits] = []

    @torch.compiler.disable
    def run_head(module: nn.Module, own_forward: Forward, hidden: Any, *args: Any, **kwargs: Any) -> Tensor:
        def compute_logits(chunk: Tensor) -> Tensor:
            call = partial(call_in_float32, module, own_forward) if plan.in_float32 else own_forward
            return transform(promote_to_float32(call(chunk, *args, **kwargs)))

        if is_dtensor(get_parameters(module).get("weight")) != plan.tensor_parallel:
            # An FSDP shard that nothing gathered looks just like a tensor-parallel one.
            raise StalePlanError("the lm-head's weight is sharded in some calls and not in others")
        rows, targets = batch.gather_scored_rows(hidden)
        if plan.route == "fused":
            tokens = score_fused(module, transform, rows, targets, options, plan.in_float32)
        else:
            tokens = score_chunked(compute_logits, module, plan.probe.shape[-1], rows, targets, options, candidates)
        probe = add_autograd_dependency(plan.probe.to(hidden.device), tokens.logprobs)
        results.append((tokens, probe))
        if plan.is_guarded:
            guards.append(GuardedLogits.create((*hidden.shape[:-1], plan.vocab_size), hidden.device))
            return guards[-1]
        return match_dtensor(hidden, probe.clone() if verifies else probe)  # The model may work on it in place.

    with patch_forward(plain_linears(head) if plan.route == "fused" else [head], run_head), patch_head_output(head):
        outputs = batch.run(forward)
    tokens, probe = get_only_call(results)
    if plan.is_guarded:
        if outputs.logits is not guards[0] or guards[0].was_accessed:
            raise LogitsAccessError
        outputs.logits = probe
    elif verifies and not _is_transformed_probe(outputs.logits, probe, transform):
        raise StalePlanError("the model treats its head's output differently from one call to the next")
    return add_autograd_dependencies(tokens, outputs.logits), outputs


def run_with_logits(model: PreTrainedModel, forward: Forward, plan: HeadPlan, batch: BatchPlan) -> Any:
    with patch_forward([find_head(model)] if plan.in_float32 else [], call_in_float32):
        return batch.run(forward)


@torch.compiler.disable
def score_full_logits(
    outputs: Any, plan: HeadPlan, batch: BatchPlan, options: HeadOptions, candidates: Candidates
) -> TokenLogprobs:
    logits = getattr(outputs, "logits", None)
    if not isinstance(logits, Tensor) or logits.shape[-1] != plan.vocab_size:
        raise UnsupportedModelError(f"the model's output needs `logits` with {plan.vocab_size} values for each token")
    rows, targets = batch.gather_scored_rows(logits)
    return score_chunked(promote_to_float32, nn.Identity(), plan.vocab_size, rows, targets, options, candidates)


@torch.compiler.disable  # In torch 2.11 it rebuilds the named tuple without its fields.
def add_autograd_dependencies(tokens: TokenLogprobs, dependency: Tensor) -> TokenLogprobs:
    """Apply `add_autograd_dependency` to the log-probabilities, and to an entropy that has a gradient."""
    tokens = tokens._replace(logprobs=add_autograd_dependency(tokens.logprobs, dependency))
    if tokens.entropy is None or not tokens.entropy.requires_grad:
        return tokens
    return tokens._replace(entropy=add_autograd_dependency(tokens.entropy, dependency))


@torch.compiler.disable
def _is_transformed_probe(logits: Tensor, probe: Tensor, transform: LogitTransform) -> bool:
    """Return whether `logits` are the transformed probe. A trainable term that is still 0 shows in their graph."""
    nodes = [logits.grad_fn] if logits.grad_fn else []
    for node in nodes:
        if node is not probe.grad_fn:
            if not node.next_functions:
                return False
            nodes += (earlier for earlier, _ in node.next_functions if earlier and earlier not in nodes)
    return are_logits_close(logits.detach(), transform(probe.detach()))


def match_dtensor(hidden: Any, logits: Tensor) -> Tensor:
    """Return `logits` as a DTensor if `hidden` is one, as the head's hooks then expect."""
    return type(hidden).from_local(logits, hidden.device_mesh) if is_dtensor(hidden) else logits


def _replay(
    model: PreTrainedModel,
    forward: Forward,
    plan: HeadPlan,
    batch: BatchPlan,
    options: HeadOptions,
    candidates: Candidates,
) -> tuple[TokenLogprobs, Any]:
    head = find_head(model)
    with patch_head_input(head, lambda hidden: hidden[:1, :1].detach()) as given:
        outputs = batch.run(forward)
    outputs.logits = outputs.logits.clone()  # awaits a tensor-parallel head's collective
    hidden, targets = batch.gather_scored_rows(get_only_call(given))
    if outputs.logits.shape[:-1] != (1, 1):
        raise UnsupportedModelError("the model's logits depend on its hidden states by another way than its lm-head")
    token = probe_ids(model, 1, 1).to(hidden.device)

    def compute_logits(chunk: Tensor) -> Tensor:
        is_grad_enabled = torch.is_grad_enabled()

        def substitute_chunk(_: Tensor) -> Tensor:
            torch.set_grad_enabled(is_grad_enabled)  # only what follows the backbone is differentiated
            return chunk

        in_float32 = patch_forward([head] if plan.in_float32 else [], call_in_float32)
        with torch.no_grad(), patch_head_input(head, substitute_chunk), in_float32, patch_head_output(head):
            return forward(input_ids=token, use_cache=False, return_dict=True).logits

    tokens = score_chunked(compute_logits, model, plan.probe.shape[-1], hidden, targets, options, candidates)
    if tokens.entropy is not None and tokens.entropy.requires_grad:
        # Checkpointing frees a chunk's logits once all that saved them has run, even for a loss on the entropy alone.
        tokens = tokens._replace(entropy=add_autograd_dependency(tokens.entropy, tokens.logprobs))
    return tokens, outputs

"""The head in an eager call. It goes round the registered op, whose dispatch costs more than a small head's work."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import gradients
from .gradients import Operands, Upstream
from .options import Settings
from .passes import NeedsInputGrad, SavedActivations, Scored
from .plan import NOTHING_KEPT
from .selection import Selection


def compute_eager_results(
    operands: Operands, selection: Selection, settings: Settings, scored: Scored | None = None
) -> list[Tensor]:
    """The log-probabilities in the selection's slots, and then the statistics. `scored` replaces the forward pass."""
    operands, needs = operands.make_readable(settings.backend), operands.needs()
    if any(needs):
        *differentiable, statistics = _Logprobs.apply(*operands, selection, settings, scored)
        return differentiable + statistics
    return gradients.results(
        scored or gradients.forward(operands, selection, settings, needs), selection, settings, operands.weight
    )


class _Logprobs(torch.autograd.Function):
    """Large tensors all go through `save_for_backward`, so that checkpointing and offloading see them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        selection: Selection,
        settings: Settings,
        scored: Scored | None,
    ) -> tuple[Tensor | list[Tensor], ...]:
        """The results that have a gradient, and then a list of the others, which autograd does not look into."""
        ctx.needs = NeedsInputGrad(*ctx.needs_input_grad[:3])
        scored = scored or gradients.forward(Operands(hidden, weight, bias), selection, settings, ctx.needs)
        ctx.selection, ctx.settings, ctx.hidden_layout = selection, settings, (hidden.shape, hidden.dtype)
        ctx.per_token = scored.softmax, scored.targets, scored.target_activations
        ctx.plan, *kept = scored.kept or (None,)
        saved_hidden = hidden if gradients.saves_hidden(settings, ctx.needs) else None
        # Saved like this, autograd notices if `ScoredTokens.copy_` refills them before the backward pass.
        indices = (part.clone() if part.is_inference() else part for part in (selection.sources, selection.slots))
        ctx.save_for_backward(saved_hidden, weight, bias, scored.unscaled_grad, *indices, *kept)
        ctx.set_materialize_grads(False)
        results, differentiable = gradients.results(scored, selection, settings, weight), 1 + settings.has_entropy
        return *results[:differentiable], results[differentiable:]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients.refuse_second_order()
        hidden, weight, bias, unscaled_grad, sources, slots, *kept_tensors = ctx.saved_tensors
        selection = ctx.selection._replace(sources=sources, slots=slots)
        kept = None
        if kept_tensors:
            rows, grad_weight, workspace = kept_tensors
            # E is about to be overwritten. `data` hides that from autograd, and a second backward pass
            # finds a plan that kept nothing.
            kept = SavedActivations(ctx.plan, rows, grad_weight.data if ctx.plan.borrowed else None, workspace.data)
            ctx.plan = NOTHING_KEPT
        scored = Scored._make((*ctx.per_token, unscaled_grad, kept))
        upstream = Upstream(*grads[:-1])
        found = gradients.backward(
            upstream, scored, hidden, weight, bias, selection, ctx.settings, ctx.needs, ctx.hidden_layout
        )
        return *found, None, None, None

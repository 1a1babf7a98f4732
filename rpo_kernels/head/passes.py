"""The passes over the vocabulary. With the target's entry of E set to minus the sum of the others,

    d logp[t] / d z[v, t] = -prob_scale[t] * E[v, t]

so both gradients are plain matmuls on E as it was stored, with the factors applied to N x H matrices.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.contract import Field, Head, Softmax, Tokens
from .plan import (
    FROZEN_SHARE,
    NOTHING_KEPT,
    TOKEN_CHUNK,
    KeepPlan,
    WorkspaceBudget,
    borrowed_steps,
    get_max_width,
    plan_keeping,
    round_up,
)
from .scorer import Scorer
from .selection import Selection


class NeedsInputGrad(NamedTuple):
    """Which operands get a gradient."""

    hidden: bool = False
    weight: bool = False
    bias: bool = False

    @property
    def head(self) -> bool:
        return self.weight or self.bias


class SavedActivations(NamedTuple):
    """What a trainable head leaves for the backward pass: the tokens' hidden states, and E where the plan has it."""

    plan: KeepPlan
    hidden: Tensor  # [N, H]
    grad_weight: Tensor | None  # [V, H] the future gradient, which holds the borrowed rows of E
    workspace: Tensor  # [kept - borrowed or more, padded N]


class Scored(NamedTuple):
    """A forward pass. N includes the rows that the backend appended."""

    softmax: Softmax
    targets: Tensor
    target_activations: Tensor
    unscaled_grad: Tensor | None = None  # [N, H] E.T @ weight, from a frozen head
    kept: SavedActivations | None = None  # from a trainable one


def score_frozen(scorer: Scorer, hidden: Tensor, selection: Selection, needs_grad: bool) -> Scored:
    """The head gets no gradient, so the tokens go in chunks, and the backward pass will need no matmul."""
    unscaled_grad = new_unscaled_grad(scorer, hidden, selection) if needs_grad else None
    chunks = []
    for chunk, rows in token_chunks(selection, unscaled_grad, TOKEN_CHUNK):
        tokens = scorer.tokens(hidden, chunk)
        softmax = _sum_only(scorer, tokens) if rows is None else _sum_with_gradient(scorer, tokens, rows)
        chunks.append(Scored(softmax, tokens.targets, tokens.target_activations))
        del tokens  # before the next are gathered
    return concatenate_chunks(chunks, unscaled_grad)


def new_unscaled_grad(scorer: Scorer, hidden: Tensor, selection: Selection) -> Tensor:
    count = round_up(selection.targets.shape[0], scorer.backend.token_granule(hidden))
    return hidden.new_empty((count, scorer.channels), dtype=scorer.accumulator)


def token_chunks(
    selection: Selection, unscaled_grad: Tensor | None, step: int
) -> list[tuple[Selection, Tensor | None]]:
    """Each chunk of `step` tokens, with its rows of `unscaled_grad`."""
    count = selection.targets.shape[0]
    if count <= step:
        return [(selection, unscaled_grad)]
    parts = (slice(start, start + step) for start in range(0, count, step))
    return [(selection.part(part), None if unscaled_grad is None else unscaled_grad[part]) for part in parts]


def concatenate_chunks(chunks: list[Scored], unscaled_grad: Tensor | None) -> Scored:
    if len(chunks) == 1:
        return Scored(chunks[0].softmax, chunks[0].targets, chunks[0].target_activations, unscaled_grad)
    columns = zip(*((*chunk.softmax, chunk.targets, chunk.target_activations) for chunk in chunks), strict=True)
    *fields, targets, activations = (torch.cat(parts, -1) for parts in columns)
    return Scored(Softmax(*fields), targets, activations, unscaled_grad)


def _sum_only(scorer: Scorer, tokens: Tokens) -> Softmax:
    """E is never written."""
    softmax = None
    for entries in scorer.budget(tokens.hidden).slices(0, scorer.vocab_size, stored=False):
        softmax = scorer.update_online_softmax(tokens, scorer.head(entries), softmax)
    assert softmax is not None
    return scorer.merge_other_ranks(tokens, softmax)


def _sum_with_gradient(scorer: Scorer, tokens: Tokens, unscaled_grad: Tensor) -> Softmax:
    budget = scorer.budget(tokens.hidden)
    slices = replace(budget, workspace=int(budget.workspace * FROZEN_SHARE)).slices(0, scorer.vocab_size, stored=True)
    workspace = scorer.new_block(get_max_width(slices), tokens)[:, : unscaled_grad.shape[0]]
    softmax = None
    for entries in slices:
        head, adds = scorer.head(entries), softmax is not None
        block = workspace[: head.weight.shape[0]]
        softmax = scorer.update_online_softmax(
            tokens, head, softmax, out=block, unscaled_grad=unscaled_grad if adds else None
        )
        scorer.backend.multiply(block.T, head.weight, unscaled_grad, add=adds)
        del head  # It may be a copy, and only one is budgeted.
    assert softmax is not None
    return scorer.merge_other_ranks(tokens, softmax, unscaled_grad=unscaled_grad)


def build_keep_plan(
    scorer: Scorer, rows: Tensor, budget: WorkspaceBudget, trains_weight: bool, kept_rows: int | None
) -> KeepPlan:
    gradient_row = _gradient_row(scorer) if trains_weight else 0
    plan = plan_keeping(budget, scorer.vocab_size, gradient_row, kept_rows or budget.width(stored=True))
    # What is not kept goes first, while the workspace is free. In float64, and on MPS, that order would show
    # in the last bit and so tell the policy from an equal reference. There all of it goes that way.
    if plan.kept < scorer.vocab_size and scorer.backend.sums_dtype(rows) == scorer.accumulator:
        return NOTHING_KEPT
    return plan


def score_and_keep(scorer: Scorer, tokens: Tokens, trains_weight: bool, kept_rows: int | None = None) -> Scored:
    """A trainable head: keep as much of E as the plan finds room for.

    A traced call has promised its buffers' shapes, and gives the workspace's `kept_rows`. Its buffers are results
    of an op, so all of them exist, and are 0 where the plan leaves them unused.
    """
    budget, count, is_traced = scorer.budget(tokens.hidden), tokens.targets.shape[0], kept_rows is not None
    plan = build_keep_plan(scorer, tokens.hidden, budget, trains_weight, kept_rows)
    softmax = None
    for entries in budget.slices(plan.kept, scorer.vocab_size, stored=False):
        softmax = scorer.update_online_softmax(tokens, scorer.head(entries), softmax)
    grad_weight = borrowed = None
    if is_traced and trains_weight:
        grad_weight = _new_weight_gradient(scorer).zero_()
    if plan.borrowed:
        grad_weight = _new_weight_gradient(scorer) if grad_weight is None else grad_weight
        borrowed = _borrowed_block(scorer, grad_weight, plan, budget)[:, :count]
        for entries in budget.slices(0, plan.borrowed, stored=False):
            earlier = borrowed[: entries.start] if entries.start else None
            softmax = scorer.update_online_softmax(
                tokens, scorer.head(entries), softmax, out=borrowed[entries], block=earlier
            )
    workspace = scorer.new_block(kept_rows or plan.kept - plan.borrowed, tokens)
    if is_traced:
        workspace.zero_()
    block = workspace[: plan.kept - plan.borrowed, :count]
    if plan.kept:
        head = scorer.head(slice(plan.borrowed, plan.kept))
        softmax = scorer.update_online_softmax(tokens, head, softmax, out=block, block=borrowed)
    assert softmax is not None
    blocks = [part for part in (borrowed, block) if part is not None and part.numel()]
    softmax = scorer.merge_other_ranks(tokens, softmax, blocks)
    return Scored(
        softmax,
        tokens.targets,
        tokens.target_activations,
        kept=SavedActivations(plan, tokens.hidden, grad_weight, workspace),
    )


def build_empty_activations(scorer: Scorer, hidden: Tensor, selection: Selection) -> SavedActivations:
    """For a frozen head that has to iterate over the vocabulary again."""
    tokens = scorer.local_tokens(hidden, selection)
    return SavedActivations(NOTHING_KEPT, tokens.hidden, None, scorer.new_block(0, tokens))


def head_gradients(
    scorer: Scorer, scored: Scored, coefficients: Tensor, needs: NeedsInputGrad, tilt: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """`E.T @ weight` [N, H] and the gradients of weight and bias, each if it is needed. Overwrites `scored.kept`.

    With a `tilt`, all of E is recomputed.
    """
    assert scored.kept is not None
    plan, hidden, grad_weight, workspace = scored.kept
    plan = plan if tilt is None else NOTHING_KEPT
    # Offloading hooks may hand a tensor back in another layout.
    tokens, softmax = Tokens(scorer.readable(hidden), scored.targets, scored.target_activations), scored.softmax
    backend, budget, count = scorer.backend, scorer.budget(tokens.hidden), tokens.targets.shape[0]
    unscaled_grad = hidden.new_empty(hidden.shape, dtype=scorer.accumulator) if needs.hidden else None
    bias_parts = None
    products = []
    if needs.weight:
        grad_weight = _new_weight_gradient(scorer) if grad_weight is None else grad_weight
        products.append((grad_weight, *_scaled(scorer, tokens.hidden, coefficients)))
    if needs.bias:
        # cuBLAS wants 8 columns. The second holds what rounding took from the first.
        bias_parts = coefficients.new_empty(scorer.vocab_size, 8)
        factor, scale = _scaled(scorer, coefficients.new_ones(count, 8), coefficients)
        used = factor[: len(coefficients)]
        used[:, 1] = (coefficients if scale is None else coefficients / scale) - used[:, 0]
        products.append((bias_parts, factor, scale))

    def add_to_hidden_gradient(block: Tensor, head: Head) -> None:
        if unscaled_grad is not None:
            backend.multiply(block.T, head.weight, unscaled_grad, add=head.start > scorer.whole.start)

    def write_gradients(block: Tensor, entries: slice) -> None:
        backend.place_targets(block, scorer.whole.start + entries.start, tokens.targets, softmax.target_entries)
        for gradient, factor, scale in products:
            backend.multiply(block, factor, gradient[entries], scale=scale)

    if grad_weight is not None and plan.borrowed:
        block = _borrowed_block(scorer, grad_weight, plan, budget)[:, :count]
        # The workspace is occupied, so copies of the weight get only their share of it.
        for entries in budget.slices(0, plan.borrowed, stored=scorer.copies_weight):
            add_to_hidden_gradient(block[entries], scorer.head(entries))
        for entries in borrowed_steps(plan, budget, _gradient_row(scorer)):
            write_gradients(block[entries], entries)
    recomputed = budget.slices(plan.kept, scorer.vocab_size, stored=True, held=workspace.shape[0])
    if workspace.shape[0] < get_max_width(recomputed):
        workspace = scorer.new_block(get_max_width(recomputed), tokens)
    for entries in [slice(plan.borrowed, plan.kept), *recomputed] if plan.kept else recomputed:
        head = scorer.head(entries)
        block = workspace[: head.weight.shape[0], :count]
        if entries.start >= plan.kept:
            floor = softmax.sums[Field.LIFT]
            backend.project(tokens, head, scorer.settings.transform, out=block, floor=floor, tilt=tilt)
        add_to_hidden_gradient(block, head)
        write_gradients(block, entries)
        del head  # It may be a copy, and only one is budgeted.
    return unscaled_grad, grad_weight, None if bias_parts is None else bias_parts[:, :2].sum(1)


def _gradient_row(scorer: Scorer) -> int:
    return scorer.channels * scorer.whole.weight.itemsize


def _new_weight_gradient(scorer: Scorer) -> Tensor:
    return scorer.whole.weight.new_empty(scorer.vocab_size, scorer.channels)


def _borrowed_block(scorer: Scorer, grad_weight: Tensor, plan: KeepPlan, budget: WorkspaceBudget) -> Tensor:
    raw = grad_weight.view(-1).view(torch.uint8)[plan.offset : plan.offset + plan.borrowed * budget.stored]
    return raw.view(scorer.storage).view(plan.borrowed, -1)


def _scaled(scorer: Scorer, rows: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor | None]:
    """`rows` times their coefficients in the storage dtype, and the factor that was taken out to fit its range."""
    scale = None
    if scorer.storage == torch.float16:
        peak = (rows[: len(coefficients)].abs().amax(1) * coefficients).abs().amax()
        scale = (peak * 2.0**-14).clamp_(min=torch.finfo(peak.dtype).tiny)
        coefficients = coefficients / scale
    return scorer.backend.scale_rows(rows, coefficients, scorer.storage), scale

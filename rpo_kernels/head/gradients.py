"""The head's forward and backward pass, apart from any way of telling autograd about them."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import Backend
from ..backends.contract import Softmax, UnscaledGradient, accumulator_dtype, field_count
from ..checks import is_autocasting, unwrap_tensor
from . import entropy, passes
from .options import Settings
from .passes import NeedsInputGrad, Scored
from .scorer import Scorer
from .selection import Selection
from .statistics import SummedLogits, statistic


class Operands(NamedTuple):
    """One model's tensors."""

    hidden: Tensor  # [..., H]
    weight: Tensor  # [V, H]
    bias: Tensor | None  # [V]

    def needs(self) -> NeedsInputGrad:
        if not torch.is_grad_enabled():
            return NeedsInputGrad()
        hidden, weight, bias = self
        return NeedsInputGrad(hidden.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad)

    def detached(self) -> Operands:
        return Operands._make(part.detach() if part is not None and part.requires_grad else part for part in self)

    def make_readable(self, backend: Backend) -> Operands:
        if not backend.reads_addresses:
            return self
        bias = None if self.bias is None else unwrap_tensor("bias", self.bias)
        return Operands(unwrap_tensor("hidden", self.hidden), unwrap_tensor("weight", self.weight), bias)


class Upstream(NamedTuple):
    """The gradients of the results, in the selection's slots. A result that nobody used has none."""

    logprobs: Tensor | None
    entropy: Tensor | None = None


def saves_hidden(settings: Settings, needs: NeedsInputGrad) -> bool:
    """Whether `backward` may want the hidden states. A trainable head keeps its own copy of their scored rows."""
    return settings.has_entropy and not needs.head


def forward(
    operands: Operands, selection: Selection, settings: Settings, needs: NeedsInputGrad, kept_rows: int | None = None
) -> Scored:
    """Autograd must not be recording the operands. `kept_rows` is that of `passes.score_and_keep`."""
    hidden, weight, bias = operands
    if not selection.targets.shape[0]:
        empty = hidden.new_empty(0, dtype=accumulator_dtype(settings.dtype))
        softmax = Softmax(empty.view(field_count(bool(settings.stats)), 0), empty, empty, empty)
        return Scored(softmax, selection.targets, empty)
    with without_autocast(hidden.device):
        scorer = Scorer(weight, bias, settings)
        if needs.head:
            return passes.score_and_keep(scorer, scorer.tokens(hidden, selection), needs.weight, kept_rows)
        return passes.score_frozen(scorer, hidden, selection, needs.hidden)


def results(scored: Scored, selection: Selection, settings: Settings, weight: Tensor) -> list[Tensor]:
    """The log-probabilities and then the statistics of `settings.stats`, in the selection's slots."""
    logprobs = scored.softmax.logprobs
    if selection.bounds is not None and logprobs.shape[0]:
        return [settings.backend.sum_runs(logprobs, selection.bounds)]
    values = [logprobs]
    if settings.stats:
        vocab_size = settings.shard.vocab_size if settings.shard else weight.shape[0]
        logits = SummedLogits(scored.softmax, scored.target_activations * settings.transform.gain, vocab_size)
        values += [statistic(name, logits, logprobs.dtype) for name in settings.stats]
    return [selection.scatter(value) for value in values]


def backward(
    upstream: Upstream,
    scored: Scored,
    hidden: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    selection: Selection,
    settings: Settings,
    needs: NeedsInputGrad,
    hidden_layout: tuple[tuple[int, ...], torch.dtype],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of hidden, weight and bias, each if it `needs` one. Overwrites `scored.kept`.

    `hidden` is given if the forward pass `saves_hidden`.
    """
    (shape, dtype), count = hidden_layout, selection.targets.shape[0]
    if not count:
        return (
            weight.new_zeros(shape, dtype=dtype) if needs.hidden else None,
            weight.new_zeros(weight.shape) if needs.weight else None,
            torch.zeros_like(bias) if bias is not None and needs.bias else None,
        )
    scorer, softmax, tilt = Scorer(weight, bias, settings), scored.softmax, None
    if upstream.logprobs is None:
        coefficients = softmax.prob_scale.new_zeros(count)
    else:
        coefficients = selection.token_gradients(upstream.logprobs)
    if upstream.entropy is not None and entropy.may_be_nonzero(upstream.entropy):
        grad_entropy = selection.token_gradients(upstream.entropy)
        coefficients, target_entries, tilt = entropy.tilted(softmax, coefficients, grad_entropy)
        softmax = softmax._replace(target_entries=target_entries)
        scored = scored._replace(softmax=softmax)
    coefficients.mul_(softmax.prob_scale[:count]).mul_(-settings.transform.slope)
    unscaled_grad, grad_hidden, grad_weight, grad_bias = scored.unscaled_grad, None, None, None
    if needs.head or tilt is not None:
        with without_autocast(weight.device):
            if hidden is not None:
                scored = scored._replace(kept=passes.build_empty_activations(scorer, hidden, selection))
            unscaled_grad, grad_weight, grad_bias = passes.head_gradients(scorer, scored, coefficients, needs, tilt)
    if unscaled_grad is not None:
        # The ranks' shares cancel against each other, so they are added before they are rounded.
        grad_hidden = unscaled_grad.new_zeros(shape, dtype=unscaled_grad.dtype if settings.shard else dtype)
        settings.backend.write_hidden_gradient(
            grad_hidden.view(-1, shape[-1]),
            selection.sources,
            coefficients,
            UnscaledGradient(unscaled_grad, scored.targets, softmax.target_entries),
            scorer.whole,
            settings.dtype,
            has_filler=selection.has_filler,
        )
        if settings.shard:
            grad_hidden = settings.shard.sum_(grad_hidden).to(dtype)
    return grad_hidden, grad_weight, grad_bias


def refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("rpo_kernels has no second-order gradient: call backward without create_graph=True")


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else contextlib.nullcontext()

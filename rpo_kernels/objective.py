"""The RPO loss on sequence log-probabilities (Liu et al., 2024, arXiv 2405.16436)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import FLOATS, INTEGERS, check_choice, check_number, check_shape, check_tensor
from .loss_types import DISCOPOP_TAU, LOSS_TYPES, LossType, Pairs, average_per_token

PairLoss = Callable[[Tensor, Tensor], Tensor]
"""From the chosen and the rejected log-ratios, [B] each, to each pair's loss, [B]."""

SFT_REDUCTIONS = ("sum", "mean", "token_mean")


class RPOOutput(NamedTuple):
    """`loss = preference_loss + sft_loss`. The other fields are detached, and the last four are [B]."""

    loss: Tensor
    preference_loss: Tensor
    sft_loss: Tensor
    chosen_logps: Tensor
    rejected_logps: Tensor
    chosen_rewards: Tensor
    rejected_rewards: Tensor


@dataclass(frozen=True, eq=False)  # torch.compile in 2.11 cannot hash the fields of one that it traces.
class Objective:
    """A preference loss from `loss_types.py` plus the SFT term. It is a backend's `PairFormula`."""

    beta: float
    eta: float
    sft_reduction: str
    loss_type: str | PairLoss
    label_smoothing: float | None
    gamma: float
    discopop_tau: float

    @staticmethod
    def of(
        beta: float,
        eta: float | None,
        sft_reduction: str | None,
        loss_type: str | PairLoss,
        label_smoothing: float,
        gamma: float | None,
        discopop_tau: float = DISCOPOP_TAU,
    ) -> Objective:
        """Validate a caller's arguments. None stands for the loss type's default."""
        if not callable(loss_type):
            check_choice("loss_type", loss_type, LOSS_TYPES)
        definition = _get_definition(loss_type)
        eta = definition.eta if eta is None else eta
        sft_reduction = definition.sft_reduction if sft_reduction is None else sft_reduction
        gamma = definition.gamma if gamma is None else gamma
        check_number("beta", beta)
        check_sft(eta, sft_reduction)
        _check_option("gamma", gamma, definition)
        _check_option("label_smoothing", label_smoothing, definition)
        check_number("discopop_tau", discopop_tau)
        if label_smoothing >= 0.5:
            raise ValueError(f"label_smoothing must be below 0.5, not {label_smoothing}")
        if loss_type == "exo_pair" and label_smoothing == 0:
            raise ValueError("label_smoothing must be positive if loss_type is 'exo_pair'. Its paper uses 1e-3.")
        smoothing = label_smoothing if label_smoothing > 0 else None
        return Objective(beta, eta, sft_reduction, loss_type, smoothing, gamma, discopop_tau)

    @property
    def uses_reference(self) -> bool:
        return _get_definition(self.loss_type).uses_reference

    def __call__(self, logps: Tensor, token_counts: Tensor, ref_logps: Tensor | None = None) -> RPOOutput:
        """`ref_logps` is given if, and only if, the loss `uses_reference`."""
        definition, pairs = _get_definition(self.loss_type), logps.shape[0] // 2
        scores = definition.compute_scores(logps, ref_logps, token_counts)
        chosen, rejected = scores.chunk(2)
        if callable(self.loss_type):
            losses = self.loss_type(chosen, rejected)
            check_tensor("the result of loss_type", losses, FLOATS)
            check_shape("the result of loss_type", losses, chosen.shape, "one loss for each pair")
        else:
            settings = (self.beta, self.gamma, self.discopop_tau, self.label_smoothing)
            losses = definition.formula(Pairs(chosen, rejected, token_counts, logps, ref_logps, *settings))
        preference = losses.mean()
        sft = sft_loss(
            logps[:pairs], token_counts[:pairs], beta=self.beta, eta=self.eta, sft_reduction=self.sft_reduction
        )
        logged = (*logps.detach().chunk(2), *(scores.detach() * self.beta).chunk(2))
        return RPOOutput(preference + sft, preference.detach(), sft.detach(), *logged)


def _get_definition(loss_type: str | PairLoss) -> LossType:
    """Look up a loss type. A caller's own function takes DPO's scores and defaults, and no option."""
    return LossType(LOSS_TYPES["sigmoid"].formula) if callable(loss_type) else LOSS_TYPES[loss_type]


def _check_option(name: str, value: float, definition: LossType) -> None:
    check_number(name, value, allow_zero=True)
    if name not in definition.options and value > 0:
        readers = [repr(loss_type) for loss_type, other in LOSS_TYPES.items() if name in other.options]
        raise ValueError(f"{name} must be 0 unless loss_type is {' or '.join(readers)}, not {value}")


def check_sft(eta: float, sft_reduction: str) -> None:
    check_number("eta", eta, allow_zero=True)
    check_choice("sft_reduction", sft_reduction, SFT_REDUCTIONS)


def sft_loss(
    chosen_logps: Tensor,
    chosen_counts: Tensor,
    *,
    beta: float,
    eta: float,
    sft_reduction: str,
    mean_count: Tensor | float | None = None,
) -> Tensor:
    """The imitation term, from the chosen responses' log-probabilities [B] and token counts [B].

    For "token_mean", `mean_count` replaces this batch's own mean count. Give the mean over a whole
    accumulated batch, and the mean of its parts' terms is the term of the whole.
    """
    if sft_reduction == "sum":
        return chosen_logps.mean() * (-eta * beta)
    if sft_reduction == "mean":
        return average_per_token(chosen_logps, chosen_counts).mean() * -eta
    # Without a single token the log-probabilities are 0, and any divisor will do.
    if mean_count is None:
        return chosen_logps.sum() / chosen_counts.sum().clamp(min=1) * -eta
    return chosen_logps.mean() / (mean_count + (mean_count == 0)) * -eta


def check_pair_count(name: str, responses: int) -> None:
    if responses < 2 or responses % 2:
        raise ValueError(
            f"{name} must hold an even number of responses, the chosen ones and then the rejected, not {responses}"
        )


def check_ref_logps(ref_logps: Tensor, responses: int, device: torch.device) -> None:
    check_tensor("ref_logps", ref_logps, FLOATS, device)
    check_shape("ref_logps", ref_logps, (responses,), "one sum for each response")


def rpo_loss(
    logps: Tensor,
    ref_logps: Tensor | None = None,
    token_counts: Tensor | None = None,
    *,
    beta: float = 0.1,
    eta: float | None = None,
    sft_reduction: str | None = None,
    loss_type: str | PairLoss = "sigmoid",
    label_smoothing: float = 0.0,
    gamma: float | None = None,
    discopop_tau: float = DISCOPOP_TAU,
) -> RPOOutput:
    """The loss of `fused_rpo_loss`, for log-probabilities that you already have.

    Args:
        logps: [2B] summed token log-probabilities of the B chosen, then the B rejected responses.
        ref_logps: [2B] the same under the reference model. It gets no gradient. A reference-free loss
            does not read it.
        token_counts: [2B] scored tokens in each response. It is always required.
    """
    objective = Objective.of(beta, eta, sft_reduction, loss_type, label_smoothing, gamma, discopop_tau)
    check_tensor("logps", logps, FLOATS)
    check_shape("logps", logps, (logps.numel(),), "one sum for each response")
    check_pair_count("logps", len(logps))
    if token_counts is None:
        raise TypeError("give token_counts: as the third argument, or by name where there is no ref_logps")
    check_tensor("token_counts", token_counts, INTEGERS + FLOATS, logps.device)
    check_shape("token_counts", token_counts, logps.shape, "one count for each response")
    dtype = torch.promote_types(logps.dtype, torch.float32)
    logps, token_counts = logps.to(dtype), token_counts.to(dtype)
    if not objective.uses_reference:
        return objective(logps, token_counts)
    if ref_logps is None:
        raise ValueError(f"give ref_logps: loss_type {loss_type!r} needs a reference")
    check_ref_logps(ref_logps, len(logps), logps.device)
    return objective(logps, token_counts, ref_logps.to(dtype))

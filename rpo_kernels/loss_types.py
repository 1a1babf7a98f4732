"""Each named loss's formula, and what it needs. A new loss is one function and one entry of `LOSS_TYPES`.

The Triton backend makes one kernel of a formula by recording it, with scalar tensors in place of the numbers in
`Pairs`. A formula that branches on their values, or needs more than elementwise steps and sums, runs in torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

# ORPO's odds are infinite at a log-probability of 0. This bound keeps them, and their scaled gradient, within float32.
MIN_NLL = 1e-30
DISCOPOP_TAU = 0.05


class Pairs(NamedTuple):
    """What a formula reads. A score is a response's reward without the factor `beta`."""

    chosen: Tensor  # [B] scores
    rejected: Tensor  # [B] scores
    token_counts: Tensor  # [2B]
    logps: Tensor  # [2B] under the policy
    ref_logps: Tensor | None  # [2B]
    beta: float
    gamma: float
    discopop_tau: float
    label_smoothing: float | None  # None for 0, which would make NaN of an infinite margin

    def compute_negative_margins(self) -> Tensor:
        """Compute the rejected rewards minus the chosen ones."""
        return (self.rejected - self.chosen) * self.beta


class LossType(NamedTuple):
    formula: Callable[[Pairs], Tensor]  # each pair's loss, [B]
    uses_reference: bool = True  # A score is a log-ratio. Otherwise it is a log-probability.
    per_token: bool = False  # A score is divided by its response's length.
    options: tuple[str, ...] = ()  # which of "label_smoothing" and "gamma" it reads
    is_separable: bool = True  # A pair's loss does not depend on the rest of the batch.
    # The defaults of these arguments:
    eta: float = 0.005
    sft_reduction: str = "sum"
    gamma: float = 0.0

    def compute_scores(self, logps: Tensor, ref_logps: Tensor | None, token_counts: Tensor) -> Tensor:
        """Compute the [2B] scores. `ref_logps` is read only if the loss `uses_reference`."""
        scores = logps - ref_logps.detach() if self.uses_reference and ref_logps is not None else logps
        return average_per_token(scores, token_counts) if self.per_token else scores


def average_per_token(sums: Tensor, token_counts: Tensor) -> Tensor:
    """Divide each sum by its token count. A response without a token has the sum 0, and so the mean 0."""
    return sums / token_counts.clamp(min=1)


def _dpo(pairs: Pairs) -> Tensor:
    """DPO (arXiv 2305.18290), and with smoothing conservative DPO. Without a reference it is CPO (arXiv 2401.08417)."""
    return _logistic_loss(pairs.compute_negative_margins(), pairs.label_smoothing)


def _robust(pairs: Pairs) -> Tensor:
    """Robust DPO (arXiv 2403.00409), whose unbiased estimate amounts to smoothing by a negative share."""
    share = pairs.label_smoothing
    return _logistic_loss(pairs.compute_negative_margins(), None if share is None else share / (2 * share - 1))


def _hinge(pairs: Pairs) -> Tensor:
    return (1 + pairs.compute_negative_margins()).relu()


def _ipo(pairs: Pairs) -> Tensor:
    """IPO (arXiv 2310.12036). Its loss is per token, though its rewards are not."""
    return (_compute_per_token_difference(pairs) - 0.5 / pairs.beta).square()


def _sigmoid_norm(pairs: Pairs) -> Tensor:
    """Length-normalized DPO (arXiv 2411.15124). As in IPO, the rewards stay sums."""
    return _softplus(_compute_per_token_difference(pairs) * -pairs.beta)


def _exo_pair(pairs: Pairs) -> Tensor:
    """EXO (arXiv 2402.00856): the KL divergence of the predicted preference from the smoothed label."""
    assert pairs.label_smoothing is not None
    negative_margins, flipped_share = pairs.compute_negative_margins(), pairs.label_smoothing
    log_win, log_loss = -_softplus(negative_margins), -_softplus(-negative_margins)
    return log_win.exp() * (log_win - _log(1 - flipped_share)) + log_loss.exp() * (log_loss - _log(flipped_share))


def _udpo(pairs: Pairs) -> Tensor:
    """Unbiased DPO: a scaled `-log(sigmoid(margin) + a * sigmoid(-margin))`, where `a` is the odds of a flip."""
    if pairs.label_smoothing is None:
        return _dpo(pairs)
    negative_margins, odds = pairs.compute_negative_margins(), pairs.label_smoothing / (1 - pairs.label_smoothing)
    # The probability is `1 - (1 - a) * sigmoid(-margin)`. Each form is accurate on one side of a margin of 0.
    is_misranked = negative_margins > 0
    smaller_share = _sigmoid(torch.where(is_misranked, -negative_margins, negative_margins)) * (1 - odds)
    log_probability = torch.where(is_misranked, (smaller_share + odds).log(), (-smaller_share).log1p())
    return log_probability * ((odds**0.5 + 1) / (odds**0.5 - 1))


def _discopop(pairs: Pairs) -> Tensor:
    """DiscoPOP (arXiv 2406.08414), a gated blend of the logistic and the exponential loss."""
    negative_margins = pairs.compute_negative_margins()
    gate = negative_margins / pairs.discopop_tau
    # The exponential is gated in log space, where it cannot overflow before the gate closes.
    return _softplus(negative_margins) * _sigmoid(gate) + (negative_margins - _softplus(gate)).exp()


def _bco_pair(pairs: Pairs) -> Tensor:
    """Binary classifier optimization (arXiv 2404.04656), without the reward shift."""
    return _softplus(pairs.chosen * -pairs.beta) + _softplus(pairs.rejected * pairs.beta)


def _aot(pairs: Pairs) -> Tensor:
    """Alignment by optimal transport (arXiv 2406.05882), on the quantiles of each model's preferences."""
    assert pairs.ref_logps is not None
    reference = torch.sub(*pairs.ref_logps.detach().chunk(2))
    policy = pairs.chosen - pairs.rejected + reference
    return _dpo(pairs._replace(chosen=policy.sort().values, rejected=reference.sort().values))


def _aot_unpaired(pairs: Pairs) -> Tensor:
    """From the same paper, on the quantiles of the chosen and of the rejected scores."""
    return _dpo(pairs._replace(chosen=pairs.chosen.sort().values, rejected=pairs.rejected.sort().values))


def _sft(pairs: Pairs) -> Tensor:
    """The negative log-likelihood per token of all the chosen responses, as every pair's loss."""
    pair_count = len(pairs.chosen)
    mean = average_per_token(pairs.logps[:pair_count].sum(), pairs.token_counts[:pair_count].sum())
    return -mean.expand_as(pairs.chosen)


def _apo_zero(pairs: Pairs) -> Tensor:
    """Anchored preference optimization (arXiv 2408.06266): the chosen reward rises, and the rejected one falls."""
    return _sigmoid(pairs.chosen * -pairs.beta) + _sigmoid(pairs.rejected * pairs.beta)


def _apo_down(pairs: Pairs) -> Tensor:
    """From the same paper: the chosen reward falls, and the rejected one falls further."""
    return _sigmoid(pairs.chosen * pairs.beta) + _sigmoid(pairs.compute_negative_margins())


def _sppo_hard(pairs: Pairs) -> Tensor:
    """Self-play preference optimization (arXiv 2405.00675), where the chosen response always wins."""
    target = 0.5 / pairs.beta
    return (pairs.chosen - target).square() + (pairs.rejected + target).square()


def _nca_pair(pairs: Pairs) -> Tensor:
    """Noise contrastive alignment (arXiv 2402.05369), for two responses."""
    chosen, rejected = pairs.chosen * pairs.beta, pairs.rejected * pairs.beta
    return _softplus(-chosen) + (_softplus(chosen) + _softplus(rejected)) * 0.5


def _simpo(pairs: Pairs) -> Tensor:
    """SimPO (arXiv 2405.14734)."""
    return _logistic_loss(pairs.compute_negative_margins() + pairs.gamma, pairs.label_smoothing)


def _orpo(pairs: Pairs) -> Tensor:
    """The odds-ratio term of ORPO (arXiv 2403.07691), whose weight lambda is `beta`."""
    return _softplus(_log_odds(pairs.rejected) - _log_odds(pairs.chosen)) * pairs.beta


LOSS_TYPES = {
    "sigmoid": LossType(_dpo, options=("label_smoothing",)),
    "hinge": LossType(_hinge),
    "robust": LossType(_robust, options=("label_smoothing",)),
    "ipo": LossType(_ipo),
    "apo_zero": LossType(_apo_zero),
    "apo_down": LossType(_apo_down),
    "sppo_hard": LossType(_sppo_hard),
    "nca_pair": LossType(_nca_pair),
    "bco_pair": LossType(_bco_pair),
    "sigmoid_norm": LossType(_sigmoid_norm),
    "exo_pair": LossType(_exo_pair, options=("label_smoothing",)),
    "udpo": LossType(_udpo, options=("label_smoothing",)),
    "discopop": LossType(_discopop),
    "aot": LossType(_aot, options=("label_smoothing",), is_separable=False),
    "aot_unpaired": LossType(_aot_unpaired, options=("label_smoothing",), is_separable=False),
    "sft": LossType(_sft, is_separable=False),
    "simpo": LossType(
        _simpo,
        uses_reference=False,
        per_token=True,
        options=("label_smoothing", "gamma"),
        eta=0.0,
        sft_reduction="token_mean",
        gamma=0.5,
    ),
    "cpo": LossType(_dpo, uses_reference=False, options=("label_smoothing",), eta=1.0, sft_reduction="token_mean"),
    "orpo": LossType(_orpo, uses_reference=False, per_token=True, eta=1.0, sft_reduction="token_mean"),
}


def _compute_per_token_difference(pairs: Pairs) -> Tensor:
    chosen_counts, rejected_counts = pairs.token_counts.chunk(2)
    return average_per_token(pairs.chosen, chosen_counts) - average_per_token(pairs.rejected, rejected_counts)


def _log(number: float | Tensor) -> float | Tensor:
    """Take the logarithm of a setting, which is a scalar tensor while the formula is recorded."""
    return number.log() if isinstance(number, Tensor) else math.log(number)


def _softplus(x: Tensor) -> Tensor:
    """`-logsigmoid(-x)`. At torch's own threshold it would be off by 2e-9, which float64 shows."""
    return softplus(x, threshold=40)


def _sigmoid(x: Tensor) -> Tensor:
    """The gradient of torch's own is 0 as soon as its value rounds to 1."""
    return (-_softplus(-x)).exp()


def _logistic_loss(negative_margins: Tensor, flipped_share: float | None) -> Tensor:
    losses = _softplus(negative_margins)
    # A flipped pair's loss is `losses - negative_margins`.
    return losses if flipped_share is None else losses - negative_margins * flipped_share


def _log_odds(logps: Tensor) -> Tensor:
    """`log(p / (1 - p))`, which is `-log(expm1(nll))`.

    A series serves near 0, because Triton has no `expm1`, and Inductor 2.11 makes it `exp(x) - 1`. Each branch gets
    a harmless input where the other is taken, since an overflow there would still reach the gradient.
    """
    nll = (-logps).clamp(min=MIN_NLL)
    is_large = nll > 0.1
    large, small = torch.where(is_large, nll, 1.0), torch.where(is_large, 1.0, nll)
    square = small * small
    series = small.log() + small / 2 + square * (1 / 24 - square * (1 / 2880 - square / 181440))
    return -torch.where(is_large, large + (-(-large).exp()).log1p(), series)

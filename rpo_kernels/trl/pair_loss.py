"""A config's preference loss on a batch of pairs: the formulas of `loss_types.py` with TRL's modifiers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from ..loss_types import LOSS_TYPES, Pairs, average_per_token
from .config import RPOConfig
from .pairs.batches import count_scored_tokens

_MAX_EXPONENT = 80.0  # of the alpha-divergence, to stay finite in float32


class Responses(NamedTuple):
    """What the preference losses read of the B chosen and then the B rejected responses."""

    completion_mask: Tensor  # [2B, T]
    log_probs: Tensor  # [2B, T - 1]
    log_sum_sq_probs: Tensor | None  # [2B, T - 1], for `use_weighting`
    ref_logps: Tensor | None  # [2B], unless the loss is reference-free

    def move_to_host(self) -> "Responses":
        return Responses._make(None if field is None else field.cpu() for field in self)


def concatenate_responses(batches: Sequence[Responses]) -> Responses:
    """Join several batches into one."""

    def concatenate(parts: Sequence[Tensor]) -> Tensor:
        if parts[0].ndim == 2:
            width = max(part.shape[1] for part in parts)
            parts = [pad(part, (0, width - part.shape[1])) for part in parts]
        return torch.cat([part.chunk(2)[side] for side in (0, 1) for part in parts])

    return Responses._make(None if parts[0] is None else concatenate(parts) for parts in zip(*batches, strict=True))


def sum_logprobs(log_probs: Tensor, completion_mask: Tensor, ld_alpha: float | None) -> Tensor:
    """Sum [2B, T - 1] to [2B]. `ld_alpha` weights the tokens past the length of the pair's shorter response."""
    if ld_alpha is None:
        return log_probs.sum(dim=1)
    shorter = count_scored_tokens(completion_mask).view(2, -1).amin(dim=0).repeat(2)
    in_tail = completion_mask[:, 1:].cumsum(dim=1) > shorter[:, None]
    return torch.where(in_tail, ld_alpha * log_probs, log_probs).sum(dim=1)


class PreferenceLoss:
    """The weighted sum of the loss types."""

    def __init__(self, config: RPOConfig, names: Sequence[str], weights: Sequence[float], beta: float) -> None:
        self._config, self._names, self._weights, self._beta = config, names, weights, beta

    def compute_rewards(self, logps: Tensor, ref_logps: Tensor | None, token_counts: Tensor) -> Tensor:
        """Compute [2B] rewards: from the log-ratios, or without a reference as the first loss type defines them."""
        loss_type = LOSS_TYPES[self._names[0] if ref_logps is None else "sigmoid"]
        return self._beta * loss_type.compute_scores(logps, ref_logps, token_counts)

    def compute_mean(self, responses: Responses) -> Tensor:
        """Compute the mean loss over the pairs."""
        config, mask = self._config, responses.completion_mask
        logps, token_counts = sum_logprobs(responses.log_probs, mask, config.ld_alpha), count_scored_tokens(mask)
        plain_logps = logps if config.ld_alpha is None else responses.log_probs.sum(dim=1)
        pair_weights = self._compute_pair_weights(responses, token_counts)
        terms = []
        for name, weight in zip(self._names, self._weights, strict=True):
            loss_type = LOSS_TYPES[name]
            chosen, rejected = self._apply_divergence(
                loss_type.compute_scores(logps, responses.ref_logps, token_counts)
            ).chunk(2)
            # For these two, TRL counts a row's first token if it belongs to the response, although it is not scored.
            counts = mask.sum(dim=1) if name in ("ipo", "sigmoid_norm") else token_counts
            settings = (self._beta, config.get_gamma(), config.discopop_tau, config.get_label_smoothing(name))
            losses = loss_type.formula(Pairs(chosen, rejected, counts, plain_logps, responses.ref_logps, *settings))
            mean = (losses if pair_weights is None else losses * pair_weights).mean()
            terms.append(mean if weight == 1 else mean * weight)
        return sum(terms[1:], terms[0])

    def _compute_pair_weights(self, responses: Responses, token_counts: Tensor) -> Tensor | None:
        """Compute the [B] weights of WPO (arXiv 2406.11827), which get no gradient."""
        if responses.log_sum_sq_probs is None:
            return None
        aligned = (responses.log_probs - responses.log_sum_sq_probs).detach().sum(dim=1)
        return average_per_token(aligned, token_counts).view(2, -1).sum(dim=0).exp()

    def _apply_divergence(self, log_ratios: Tensor) -> Tensor:
        """Apply the derivative of f-DPO's divergence (arXiv 2309.16240) to the probability ratios."""
        exponent = self._config.f_alpha_divergence_coef - 1
        match self._config.f_divergence_type:
            case "forward_kl":
                return -(-log_ratios).expm1()
            case "js_divergence":
                return logsigmoid(log_ratios) + math.log(2)
            case "alpha_divergence" if abs(exponent) >= 1e-6:
                return (log_ratios * exponent).clamp(max=_MAX_EXPONENT).expm1() / exponent
        return log_ratios

"""What is reported of each token's softmax. A new statistic is a field of `TokenLogprobs` and a row of `_FORMULAS`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.contract import Field, Softmax
from .entropy import with_entropy

_LN2 = math.log(2)


class TokenLogprobs(NamedTuple):
    """Each has the shape of the labels, with 0 where nothing is scored. Only the first two have a gradient."""

    logprobs: Tensor
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None


STATS = TokenLogprobs._fields[1:]


class SummedLogits(NamedTuple):
    """What the kernels leave of N tokens' logits. `backends/contract.py` defines the sums."""

    softmax: Softmax
    target_logits: Tensor
    vocab_size: int

    def entropy(self) -> Tensor:
        return self.softmax.sums[Field.WEIGHTED_GAPS] * self.softmax.prob_scale * -_LN2 - self.softmax.logprobs

    def mean_logit(self) -> Tensor:
        return self.softmax.sums[Field.GAPS] * (_LN2 / self.vocab_size) + self.target_logits

    def best_rival_gap(self) -> Tensor:
        return self.softmax.sums[Field.PEAK]

    def log_sum_sq_probs(self) -> Tensor:
        sums, logprobs, prob_scale, _ = self.softmax
        return torch.logaddexp(2 * logprobs, sums[Field.SQUARES].log() + 2 * prob_scale.log())


class FullLogits(NamedTuple):
    """Answers the same questions from logits that exist."""

    logits: Tensor  # [N, V]
    log_probs: Tensor  # [N, V]
    targets: Tensor  # [N, 1]
    entropies: Tensor | None  # [N] if they are requested, with their gradient

    def entropy(self) -> Tensor:
        assert self.entropies is not None
        return self.entropies

    def mean_logit(self) -> Tensor:
        return self.logits.mean(1)

    def best_rival_gap(self) -> Tensor:
        return self.logits.scatter(1, self.targets, -math.inf).amax(1) - self.logits.gather(1, self.targets)[:, 0]

    def log_sum_sq_probs(self) -> Tensor:
        return (2 * self.log_probs).logsumexp(1)


_FORMULAS: dict[str, Callable[[SummedLogits | FullLogits], Tensor]] = {
    "entropy": lambda logits: logits.entropy(),
    "mean_logits": lambda logits: logits.mean_logit(),
    "is_top1": lambda logits: logits.best_rival_gap() < 0,  # so a tie is not
    "log_sum_sq_probs": lambda logits: logits.log_sum_sq_probs(),
}


def statistic(name: str, logits: SummedLogits | FullLogits, dtype: torch.dtype) -> Tensor:
    """[N], beside log-probabilities of `dtype`."""
    return _FORMULAS[name](logits).to(statistic_dtype(name, dtype))


def statistic_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    return torch.bool if name == "is_top1" else dtype


def from_logits(logits: Tensor, targets: Tensor, stats: Collection[str] = ()) -> TokenLogprobs:
    """[N] results from the final `logits` [N, V]. A row of finite logits with a negative target gets 0."""
    return from_logits_with_log_probs(logits, targets, stats)[0]


def from_logits_with_log_probs(logits: Tensor, targets: Tensor, stats: Collection[str]) -> tuple[TokenLogprobs, Tensor]:
    """`from_logits`, and the log-softmax [N, V]. Other results with a gradient must start from that."""
    is_filler, entries = targets < 0, targets.clamp(min=0)[:, None]
    log_probs, entropies = logits.log_softmax(1), None
    if "entropy" in stats:
        log_probs, entropies = with_entropy(log_probs)
    full = FullLogits(logits.detach(), log_probs.detach(), entries, entropies)
    values = {name: statistic(name, full, logits.dtype) for name in stats}
    values["logprobs"] = log_probs.gather(1, entries)[:, 0]
    return TokenLogprobs(**{name: value.masked_fill(is_filler, 0) for name, value in values.items()}), log_probs

"""The other tokens that a call may name beside each target. They are read from a chunk's logits."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from ...head.statistics import TokenLogprobs, from_logits, from_logits_with_log_probs


class Candidates(NamedTuple):
    """Each is [N, K] token ids, filled up with -1."""

    support_ids: Tensor | None = None  # the log-probabilities are normalized over these
    score_ids: Tensor | None = None  # their log-probabilities are requested too

    @property
    def are_given(self) -> bool:
        return any(ids is not None for ids in self)

    def map(self, change: Callable[[Tensor], Tensor]) -> Candidates:
        return Candidates._make(None if ids is None else change(ids) for ids in self)


NO_CANDIDATES = Candidates()


def score_logits(logits: Tensor, targets: Tensor, stats: Collection[str], candidates: Candidates) -> TokenLogprobs:
    """Call `from_logits`, whose statistics stay those of the whole vocabulary.

    With `score_ids`, `logprobs` is [N, 1 + K]: the target's, and then theirs. A token outside the support gets -inf.
    """
    if not candidates.are_given:
        return from_logits(logits, targets, stats)
    tokens, log_probs = from_logits_with_log_probs(logits, targets, stats)
    support_ids, score_ids = candidates.map(lambda ids: ids.to(logits.device))
    requested_ids = targets[:, None] if score_ids is None else torch.cat([targets[:, None], score_ids], dim=1)
    is_requested = (requested_ids >= 0) & (targets >= 0)[:, None]
    if support_ids is not None:
        # The ids that fill up a row go to a column past the vocabulary.
        width = logits.shape[1]
        is_outside = logits.new_ones((len(logits), width + 1), dtype=torch.bool)
        is_outside.scatter_(1, support_ids.masked_fill(support_ids < 0, width), False)
        log_probs = log_probs.masked_fill(is_outside[:, :width] & is_requested[:, :1], -math.inf).log_softmax(1)
    logprobs = log_probs.gather(1, requested_ids.clamp(min=0)).masked_fill(~is_requested, 0)
    return tokens._replace(logprobs=logprobs[:, 0] if score_ids is None else logprobs)

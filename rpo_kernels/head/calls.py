"""The head's two steps, selecting tokens and scoring them, for callers that may be eager or traced."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import check_head, check_labels, operand_dtype
from ..torch_compat import disable_partial_tracing, is_traced
from . import eight_bit
from .autograd import compute_eager_results
from .gradients import Operands
from .op import compute_traced_results, select_traced_tokens
from .options import HeadOptions
from .selection import ScoredTokens, Selection, find_tokens
from .shards import VocabShard
from .statistics import TokenLogprobs


class Labels(NamedTuple):
    """The arguments that say which tokens a call scores."""

    labels: Tensor | ScoredTokens
    cu_seqlens: Tensor | None
    shift: bool
    ignore_index: int

    def check(self) -> None:
        if not isinstance(self.labels, ScoredTokens):
            check_labels(self.labels, self.cu_seqlens, self.shift, self.ignore_index)
        elif self.cu_seqlens is not None or self.shift is not True or self.ignore_index != -100:
            raise ValueError("with ScoredTokens as labels, give cu_seqlens, shift and ignore_index to select_tokens")

    def check_model(self, operands: Operands, prefix: str = "") -> None:
        check_head(*operands, self.labels.shape, self.labels.device, prefix)

    def may_wait(self) -> bool:
        """Whether the call is eager, and waits for the device anyway."""
        return not isinstance(self.labels, ScoredTokens) and not is_traced(self.labels)

    def select(self, vocab_size: int) -> ScoredTokens:
        labels, cu_seqlens, shift, ignore_index = self
        if not isinstance(labels, ScoredTokens):
            if is_traced(labels):
                return select_traced_tokens(labels, cu_seqlens, vocab_size, shift, ignore_index)
            return find_tokens(labels, cu_seqlens, vocab_size, shift, ignore_index, 1, labels.device)
        if labels.vocab_size > vocab_size:
            raise ValueError(
                f"labels were selected for a vocabulary of {labels.vocab_size}, but the head has {vocab_size} rows"
            )
        return labels


def score(
    operands: Operands, selection: Selection, options: HeadOptions, shard: VocabShard | None = None
) -> TokenLogprobs:
    """The results in the selection's slots."""
    if is_traced(operands.hidden):
        logprobs, *stats = compute_traced_results(operands, selection, options, shard)
    else:
        settings = options.settings(operands.hidden.device, operand_dtype(operands.hidden), shard)
        logprobs, *stats = compute_eager_results(operands, selection, settings)
    return TokenLogprobs(logprobs, **dict(zip(options.ordered_stats(), stats, strict=True)))


@disable_partial_tracing
def score_rows(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    options: HeadOptions,
    shard: VocabShard | None = None,
) -> TokenLogprobs:
    """[N] results for rows that are already gathered. No target is checked, and only `eight_bit` synchronizes.

    Args:
        hidden: [N, H]
        targets: [N] int64, below the vocabulary's size. A row with a negative one gets the value 0 and the gradient 0.
    """
    check_head(hidden, weight, bias, targets.shape, targets.device)
    count = targets.shape[0]
    rows = torch.arange(count, device=targets.device)
    selection = Selection(rows, targets.contiguous(), rows.masked_fill(targets < 0, count), None, (count,), True)
    operands = Operands(hidden, weight, bias)
    tries_eight_bit = options.eight_bit and shard is None and not is_traced(hidden)
    if tries_eight_bit and (results := eight_bit.try_logprobs([operands], selection, options)):
        return TokenLogprobs(results[0])
    return score(operands, selection, options, shard)

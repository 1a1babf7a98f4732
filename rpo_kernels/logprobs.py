"""`token_logprobs`, and the statistics that come from the same pass."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from .backends import Backend
from .checks import check_type
from .head import eight_bit as eight_bit_path
from .head.calls import Labels, score
from .head.gradients import Operands
from .head.options import HeadOptions
from .head.plan import DEFAULT_WORKSPACE_BYTES
from .head.selection import ScoredTokens
from .head.shards import VocabShard
from .head.statistics import STATS, TokenLogprobs
from .torch_compat import disable_partial_tracing

__all__ = ["STATS", "TokenLogprobs", "token_logprobs"]


@disable_partial_tracing
def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor | ScoredTokens,
    *,
    bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    shift: bool = True,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    stats: Collection[str] = (),
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
    backend: str | Backend = "auto",
    vocab_group: torch.distributed.ProcessGroup | None = None,
    eight_bit: bool = False,
) -> TokenLogprobs:
    """Each label's log-probability under the softmax of `hidden @ weight.T + bias`, without those logits.

    Results are float32, or float64 for float64 input, and stand at their label's position.

    Args:
        hidden: [..., T, H]
        weight: [V, H]
        labels: [..., T] token ids, and `ignore_index` where nothing is scored. Or the result of
            `select_tokens`, which has then taken `cu_seqlens`, `shift` and `ignore_index`.
        bias: [V]
        cu_seqlens: the offsets of the sequences in packed input, [T, H] or [1, T, H]. A shift never crosses one.
        shift: `hidden[t]` predicts `labels[t + 1]`. False for labels that are already shifted.
        logit_scale: multiplies the logits.
        softcap: then maps them to `softcap * tanh(logits / softcap)`.
        temperature: then divides them.
        stats: any of "entropy", "mean_logits", "is_top1" (a tie is not) and "log_sum_sq_probs". Only the entropy
            has a gradient, which costs matmuls only in a backward pass that reaches it.
        workspace_bytes: bounds all memory that would grow with tokens x vocabulary.
        backend: "auto", "triton", "cpu" or "torch".
        vocab_group: ranks that hold the same tokens. `weight` and `bias` are then this rank's part of
            the vocabulary, the parts being in rank order.
        eight_bit: allows a large frozen bfloat16 head on Hopper to score each token's unlikely entries in 8 bits,
            where that is faster and seems accurate enough. It does not apply with `stats`, `vocab_group` or
            `ScoredTokens`, nor under `torch.compile`.
    """
    options = HeadOptions(temperature, stats, workspace_bytes, backend, logit_scale, softcap)
    operands, given = Operands(hidden, weight, bias), Labels(labels, cu_seqlens, shift, ignore_index)
    given.check()
    given.check_model(operands)
    check_type("eight_bit", eight_bit, bool)
    shard = None if vocab_group is None else VocabShard.of(weight, vocab_group)
    selection = given.select(shard.vocab_size if shard else weight.shape[0]).by_position()
    tries_eight_bit = eight_bit and shard is None and given.may_wait()
    if tries_eight_bit and (found := eight_bit_path.try_logprobs([operands], selection, options)):
        return TokenLogprobs(*found)
    return score(operands, selection, options, shard)

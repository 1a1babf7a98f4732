"""Hidden states [N, H] and targets [N] to log-probabilities: by the kernels, or by a module on bounded chunks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...head.calls import score_rows
from ...head.options import HeadOptions
from ...head.shards import VocabShard
from ...head.statistics import TokenLogprobs
from ..compat import adapter_state
from ..wrappers import all_reduce_max_if_sharded, is_dtensor
from .candidates import Candidates, score_logits
from .transform import LogitTransform

# Logits, their transform, the log-softmax and a gradient, in float32.
_CHUNK_BYTES_PER_LOGIT = 16


def score_fused(
    linear: Any, transform: LogitTransform, hidden: Tensor, targets: Tensor, options: HeadOptions, in_float32: bool
) -> TokenLogprobs:
    """Call this inside the linear's own call.

    There FSDP has gathered its shards into a plain tensor, so a weight that is still a DTensor is tensor-parallel.
    """
    weight, bias, shard, kept = linear.weight, linear.bias, None, transform.vocab_size
    if is_dtensor(weight):
        group = weight.device_mesh.get_group()
        start = min(group.rank() * -(-len(weight) // group.size()), kept)
        shard = VocabShard(group, start, kept) if group.size() > 1 else None
        weight, bias, kept = weight.to_local(), None if bias is None else bias.to_local(), kept - start
    if kept < len(weight):
        weight, bias = weight[:kept], None if bias is None else bias[:kept]
    options = replace(options, logit_scale=transform.logit_scale, softcap=transform.softcap)
    if not in_float32:
        return score_rows(hidden, weight, bias, targets, options, shard)
    with torch.autocast(hidden.device.type, enabled=False):
        bias = None if bias is None else bias.float()
        return score_rows(hidden.float(), weight.float(), bias, targets, options, shard)


@torch.compiler.disable
def score_chunked(
    compute_logits: Callable[[Tensor], Tensor],
    called: nn.Module,
    width: int,
    hidden: Tensor,
    targets: Tensor,
    options: HeadOptions,
    candidates: Candidates,
) -> TokenLogprobs:
    """Score chunks by `compute_logits`, which calls `called` to map [1, n, H] to at most [1, n, width].

    The backward pass calls it again.
    """
    count = len(targets)
    chunk_size = max(options.workspace_bytes // (width * _CHUNK_BYTES_PER_LOGIT), 1)
    # Each call of a sharded module is a collective, so every rank makes as many calls as the busiest.
    chunks = all_reduce_max_if_sharded(max(-(-count // chunk_size), 1), called, hidden.device)
    if count < chunks:
        hidden = nn.functional.pad(hidden, (0, 0, 0, chunks - count))
        targets = nn.functional.pad(targets, (0, chunks - count), value=-1)
        candidates = candidates.map(lambda ids: nn.functional.pad(ids, (0, 0, 0, chunks - count)))

    adapters = adapter_state(called)

    def score(rows: Tensor, indices: Tensor) -> TokenLogprobs:
        if adapter_state(called) != adapters:
            raise RuntimeError(
                "the lm-head's adapter changed between model_logprobs and the backward pass, which runs it again: "
                "call backward before you switch, merge or scale adapters"
            )
        logits = compute_logits(rows[None])[0]
        own = candidates.map(lambda ids: ids[indices.to(ids.device)])
        return score_logits(logits / options.temperature, targets[indices].to(logits.device), options.stats, own)

    chunk_indices = torch.arange(len(targets), device=targets.device).tensor_split(chunks)
    parts = [
        checkpoint(score, rows, indices, use_reentrant=False) if torch.is_grad_enabled() else score(rows, indices)
        for rows, indices in zip(hidden.split(list(map(len, chunk_indices))), chunk_indices, strict=True)
    ]
    fields: Any = (None if field[0] is None else torch.cat(field)[:count] for field in zip(*parts, strict=True))
    return TokenLogprobs(*fields)

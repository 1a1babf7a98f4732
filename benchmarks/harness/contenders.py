"""The step that every contender is asked for, and this library's ways of taking it. `peers.py` has the others'."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rpo_kernels import ScoredTokens, fused_rpo_loss, select_tokens, token_logprobs
from rpo_kernels.backends import choose_backend
from rpo_kernels.head.eight_bit import select_quantized_forwards
from rpo_kernels.head.gradients import Operands
from rpo_kernels.head.options import HeadOptions
from rpo_kernels.objective import Objective

from .batches import IGNORED, Batch

OURS = "rpo_kernels"
EIGHT_BIT = "rpo_kernels, 8-bit"
LARGE_WORKSPACE = "rpo_kernels, large workspace"
PLAIN = "rpo_kernels, plain backend"
BARE = "bare matmuls"
FLOAT16_LOSS_SCALE = 4096
# Liger's SFT term is a mean over tokens, so that is the recipe that all can express.
RECIPE: dict[str, Any] = {"beta": 0.1, "eta": 0.2, "sft_reduction": "token_mean"}

Logprobs = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From hidden states [N, H], the weight and labels [N] to log-probabilities [N]."""


class Unsupported(Exception):
    """The peer cannot run this case."""


class Contender(NamedTuple):
    loss: Callable[[], Tensor]
    preselected_loss: Callable[[], Tensor]  # with the scored tokens found beforehand, as a CUDA graph needs
    logprobs: Callable[[], Tensor] | None  # the policy's, in the shape of the labels


def step(loss: Callable[[], Tensor], batch: Batch) -> tuple[Tensor, ...]:
    """The gradient of the hidden states, and of a trainable head. In float16 they are scaled."""
    value, leaves = loss(), [part for part in (batch.hidden, batch.weight) if part.requires_grad]
    return torch.autograd.grad(value * FLOAT16_LOSS_SCALE if batch.hidden.dtype == torch.float16 else value, leaves)


def from_logprobs(batch: Batch, logprobs: Logprobs, *, compact: bool = True) -> Contender:
    """The loss on a peer's log-probabilities. From their sums on, it is the very code that `fused_rpo_loss` runs.

    `compact` drops the unscored tokens for the peer, once for both models.
    """
    labels, counts = batch.labels.view(-1), (batch.labels != IGNORED).sum(1)
    dtype = batch.hidden.dtype
    backend = choose_backend("torch" if dtype == torch.float64 else "auto", batch.hidden.device, dtype)
    objective = Objective.of(**RECIPE, loss_type="sigmoid", label_smoothing=0.0, gamma=None)

    def select() -> tuple[Tensor | None, Tensor]:
        if not compact:
            return None, labels
        places = (labels != IGNORED).nonzero()[:, 0]
        return places, labels[places]

    def score(hidden: Tensor, weight: Tensor, places: Tensor | None, targets: Tensor) -> Tensor:
        rows = hidden.flatten(0, 1)
        values = logprobs(rows if places is None else rows.index_select(0, places), weight, targets)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        if places is not None:
            values = values.new_zeros(len(labels)).index_copy(0, places, values)
        return values.view_as(batch.labels)

    def loss(places: Tensor | None, targets: Tensor) -> Tensor:
        with torch.no_grad():
            ref_logps = score(batch.ref_hidden, batch.ref_weight, places, targets).sum(1)
        logps = score(batch.hidden, batch.weight, places, targets).sum(1)
        return backend.evaluate(objective, logps, counts, ref_logps)[0]

    return Contender(
        lambda: loss(*select()),
        functools.partial(loss, *select()),
        lambda: score(batch.hidden, batch.weight, *select()),
    )


def eager_logprobs(hidden: Tensor, weight: Tensor, labels: Tensor, softcap: float | None) -> Tensor:
    logits = hidden @ weight.T
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    return -F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels, reduction="none")


def ours(batch: Batch, **options: Any) -> Contender:
    hidden, weight, labels = batch.hidden, batch.weight, batch.labels
    options |= {"softcap": batch.softcap}
    reference: dict[str, Any] = {"ref_hidden": batch.ref_hidden, "ref_weight": batch.ref_weight}

    def loss(labels: Tensor | ScoredTokens, **more: Any) -> Tensor:
        return fused_rpo_loss(hidden, weight, labels, **reference, **RECIPE, **options, **more).loss

    return Contender(
        functools.partial(loss, labels, shift=False),
        functools.partial(loss, select_tokens(labels, len(weight), shift=False).to(hidden.device)),
        lambda: token_logprobs(hidden, weight, labels, shift=False, **options).logprobs,
    )


def tries_eight_bit(batch: Batch, workspace_bytes: int) -> bool:
    """Whether `eight_bit=True` starts on the 8-bit path."""
    options = HeadOptions(workspace_bytes=workspace_bytes, softcap=batch.softcap)
    count = int((batch.labels != IGNORED).sum())
    return select_quantized_forwards([Operands(batch.hidden, batch.weight, None)], count, options) is not None


def planned_matmuls(batch: Batch, workspace_bytes: int) -> float:
    """Products of N x H x V in our plan, the reference's included. Recomputed entries add a fraction."""
    if not batch.weight.requires_grad:
        return 3
    node: Any = token_logprobs(
        batch.hidden, batch.weight, batch.labels, shift=False, softcap=batch.softcap, workspace_bytes=workspace_bytes
    ).logprobs.grad_fn
    return 5 - node.plan.kept / len(batch.weight)


def bare_matmuls(batch: Batch) -> Callable[[], None]:
    """The products that no exact method avoids, at sizes rounded up to what cuBLAS is fast on."""

    def rounded(rows: Tensor) -> Tensor:
        return torch.cat([rows, rows[: -len(rows) % 16]]) if rows.is_cuda and len(rows) % 16 else rows

    scored = batch.labels != IGNORED
    hidden, ref_hidden = rounded(batch.hidden.detach()[scored]), rounded(batch.ref_hidden.detach()[scored])
    weight, ref_weight = rounded(batch.weight.detach()), rounded(batch.ref_weight.detach())
    # A CPU would be timed on faulting fresh pages in. A GPU's allocator is free, and the peers need the room.
    buffer = hidden.new_empty(len(hidden), len(weight)) if hidden.is_cpu else None

    def run() -> None:
        logits = torch.mm(ref_hidden, ref_weight.T, out=buffer)
        torch.mm(hidden, weight.T, out=logits)
        if batch.hidden.requires_grad:
            torch.mm(logits, weight)
        if batch.weight.requires_grad:
            torch.mm(logits.T, hidden)

    return run

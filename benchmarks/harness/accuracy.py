"""Errors against the same computation in float64."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .batches import IGNORED, Batch
from .contenders import eager_logprobs, from_logprobs


class Outcome(NamedTuple):
    logprobs: Tensor | None
    grad_hidden: Tensor
    grad_weight: Tensor | None


def float64_logprobs(hidden: Tensor, weight: Tensor, labels: Tensor, softcap: float | None) -> Tensor:
    """In chunks, so that the logits fit."""
    rows = max(2**27 // len(weight), 1)
    chunks = zip(hidden.split(rows), labels.split(rows), strict=True)
    return torch.cat([checkpoint(eager_logprobs, h, weight, y, softcap, use_reentrant=False) for h, y in chunks])


def float64_outcome(batch: Batch) -> Outcome:
    hidden, weight = (part.detach().double().requires_grad_() for part in (batch.hidden, batch.weight))
    exact = Batch(hidden, weight, batch.ref_hidden.double(), batch.ref_weight.double(), batch.labels, batch.softcap)
    contender = from_logprobs(exact, functools.partial(float64_logprobs, softcap=batch.softcap))
    grad_hidden, grad_weight = torch.autograd.grad(contender.loss(), (hidden, weight))
    assert contender.logprobs is not None
    with torch.no_grad():
        return Outcome(contender.logprobs(), grad_hidden.float(), grad_weight.float())


def errors(outcome: Outcome, exact: Outcome, labels: Tensor) -> dict[str, float]:
    """Absolute for log-probabilities, and relative in norm for gradients."""
    result = {"grad_hidden_error": _relative(outcome.grad_hidden, exact.grad_hidden)}
    if outcome.grad_weight is not None and exact.grad_weight is not None:
        result["grad_weight_error"] = _relative(outcome.grad_weight, exact.grad_weight)
    if outcome.logprobs is not None and exact.logprobs is not None:
        differences = (outcome.logprobs - exact.logprobs)[labels != IGNORED]
        result["logp_rms_error"] = differences.square().mean().sqrt().item()
        result["logp_max_error"] = differences.abs().max().item()
    return result


def _relative(actual: Tensor, exact: Tensor) -> float:
    return ((actual - exact).norm(dim=-1).norm() / exact.norm(dim=-1).norm()).item()

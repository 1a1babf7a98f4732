"""The 8-bit path of a large frozen head: every entry is scored in int8, and each token's likely ones again exactly.

This module decides whether it is tried and whether its results stand. `backends/gpu/eight_bit/` has the steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..backends.contract import MAX_GRANULE, Softmax
from ..checks import operand_dtype
from . import passes
from .autograd import compute_eager_results
from .gradients import Operands, without_autocast
from .options import HeadOptions, Settings
from .passes import NeedsInputGrad, Scored
from .plan import FROZEN_SHARE, TOKEN_CHUNK, WorkspaceBudget, compute_even_step
from .scorer import Scorer
from .selection import Selection

if TYPE_CHECKING:
    from ..backends.gpu.eight_bit.forward import QuantizedForward


class _QuantizationToleranceError(Exception):
    """8 bits are not accurate enough for this input."""


def select_quantized_forwards(models: Sequence[Operands], count: int, options: HeadOptions) -> list[Any] | None:
    """Return each model's `QuantizedForward` class, or None unless 8 bits are faster on `count` tokens for all."""
    forwards = []
    for model in models:
        dtype = operand_dtype(model.hidden)
        if dtype != torch.bfloat16 or options.stats or model.needs().head:
            return None
        backend, _, transform, workspace_bytes, *_ = options.settings(model.hidden.device, dtype)
        forwards.append(
            backend.select_quantized_forward(count, model.make_readable(backend).weight, transform, workspace_bytes)
        )
    return forwards if all(forwards) else None


def try_logprobs(models: Sequence[Operands], selection: Selection, options: HeadOptions) -> list[Tensor] | None:
    """Each model's log-probabilities in the selection's slots, or None if the exact path has to take over.

    What counts as likely depends on the slices, so a policy and its reference both take this path or neither does.
    """
    forwards = select_quantized_forwards(models, selection.targets.shape[0], options)
    if forwards is None:
        return None
    device = selection.targets.device
    settings, attempt = options.settings(device, torch.bfloat16), _Attempt()
    models = [model.make_readable(settings.backend) for model in models]
    needs = [model.needs() for model in models]
    try:
        with torch.no_grad(), without_autocast(device):
            scored = [attempt.score(*each, selection, settings) for each in zip(forwards, models, needs, strict=True)]
        logprobs = [
            compute_eager_results(model, selection, settings, result)[0]
            for result, model in zip(scored, models, strict=True)
        ]
        attempt.check()
    except _QuantizationToleranceError:
        return None
    return logprobs


class _Attempt:
    """Run one call's 8-bit passes, and collect the device's accuracy checks."""

    def __init__(self) -> None:
        self._slices_done = 0
        self._verdicts: list[Tensor] = []  # on their way to the host
        self._arrival: torch.cuda.Event | None = None

    def score(
        self, forward_type: Any, model: Operands, needs: NeedsInputGrad, selection: Selection, settings: Settings
    ) -> Scored:
        scorer = Scorer(model.weight, model.bias, settings)
        unscaled_grad = passes.new_unscaled_grad(scorer, model.hidden, selection) if needs.hidden else None
        # The head is rounded to int8 again for each chunk, which a short last one would not repay.
        step = compute_even_step(selection.targets.shape[0], TOKEN_CHUNK, MAX_GRANULE)
        chunks = []
        for chunk, rows in passes.token_chunks(selection, unscaled_grad, step):
            tokens, count = scorer.tokens(model.hidden, chunk), chunk.targets.shape[0]
            forward = forward_type(settings.backend, tokens, count, scorer.whole, settings.transform, rows)
            chunks.append(
                Scored(self._run(forward, settings.workspace_bytes), tokens.targets, tokens.target_activations)
            )
            del tokens, forward  # before the next are gathered
        return passes.concatenate_chunks(chunks, unscaled_grad)

    def check(self) -> None:
        if self._arrival:
            self._arrival.synchronize()
        if not all(self._verdicts):
            raise _QuantizationToleranceError

    def _run(self, forward: QuantizedForward, workspace_bytes: int) -> Softmax:
        tile, tile_bytes = forward.config.entries, forward.bytes_per_tile()
        workspace = min(int(workspace_bytes * FROZEN_SHARE), forward.max_entries // tile * tile_bytes)
        slices = WorkspaceBudget(workspace, 0, tile_bytes, tile).slices(0, forward.vocab_size, stored=False)
        for entries in slices:
            forward.update_online_softmax(entries)
            self._slices_done += 1
            # A flat softmax shows in the call's first slice, before much time is lost on it.
            if self._slices_done == 1 or entries is slices[-1]:
                self._send(forward.verdict(entries.stop))
            forward.multiply()
            if self._slices_done == 2:  # A slice later, the device has work while the host waits.
                self.check()
        return forward.finish()

    def _send(self, verdict: Tensor) -> None:
        self._verdicts.append(verdict.to("cpu", non_blocking=True))
        if verdict.is_cuda:
            # Waiting for this event alone leaves the device with the last matmul to work on.
            self._arrival = torch.cuda.current_stream(verdict.device).record_event()

"""Keeps the metrics of TRL's SFT, GRPO and RLOO losses unchanged by regrouping.

Those losses compute their metrics inline, batch by batch. So each runs on a microbatch for the gradients, with its
metrics discarded, and then on the recorded log-probabilities of each original batch, which needs no model.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import Trainer

from .splitters.recorded import RecordedRows


def copy_without_metrics[T: Trainer](trainer: T) -> T:
    """Return a shallow copy of `trainer` that discards metrics, and neither synchronizes nor communicates for them."""
    copied = copy.copy(trainer)
    accelerator = _NoCollectiveAccelerator(trainer.accelerator)
    vars(copied).update(accelerator=accelerator, _metrics=defaultdict(lambda: defaultdict(list)))
    return copied


@torch.no_grad()
def compute_batch_losses(
    compute_loss: Callable[..., Any], rows: RecordedRows, accelerator: Accelerator, num_items: Any
) -> Tensor:
    """Return each original batch's loss, and let `compute_loss` log its metrics."""
    # One process needs no collectives, so its batches may stay on the host.
    results = rows.take_results(accelerator.device if accelerator.num_processes > 1 else None)
    ends_update, losses = accelerator.sync_gradients, []
    for index, (batch, outputs) in enumerate(results):
        accelerator.sync_gradients = ends_update and index == len(results) - 1  # GRPO then adapts its entropy bonus
        losses.append(compute_loss(lambda outputs=outputs, **_: outputs, batch, num_items_in_batch=num_items))
    return torch.stack(losses)


class _NoCollectiveAccelerator:
    """An accelerator whose collectives return zeros on the host."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, values: Tensor, **_: Any) -> Tensor:
        return torch.zeros_like(values, device="cpu")

    gather_for_metrics = reduce = gather

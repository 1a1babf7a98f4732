"""What the distributed engine allows, and the collectives that regrouped updates need."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from transformers.integrations.fsdp import is_fsdp_managed_module

from ...hf.wrappers import is_sharded
from ...torch_compat import call_ddp_with
from .splitters.rows import Rows


@dataclass(frozen=True)
class DistributedCapabilities:
    is_sharded: bool
    bypasses_ddp: bool  # Microbatches call the model inside it, and gradients are reduced once all have succeeded.
    is_lockstep: bool  # A microbatch has collectives, so all ranks run the same number, with the same checkpointing.

    @classmethod
    def detect(cls, trainer: Trainer, model: nn.Module, rows: Rows | None) -> "DistributedCapabilities":
        """Inspect `model`, which has its wrappers."""
        sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or is_sharded(model)
        bypasses_ddp = isinstance(model, DistributedDataParallel) and rows is not None and not sharded
        is_independent = bypasses_ddp and rows is not None and not rows.loss_has_collectives
        return cls(sharded, bypasses_ddp, trainer.accelerator.num_processes > 1 and not is_independent)

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return each value's maximum over the ranks in lockstep. It is reduced on the host, without a sync."""
        if not self.is_lockstep:
            return list(values)
        shared = torch.tensor(values, device="cpu")
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=_get_host_group(dist.group.WORLD))
        return shared.tolist()


@cache
def _get_host_group(world: Any) -> Any:
    return world if "gloo" in dist.get_backend(world) else dist.new_group(backend="gloo")


@contextmanager
def accumulate_gradients(trainer: Trainer, model: nn.Module, *, defers_reduction: bool) -> Iterator[None]:
    """Run a microbatch that is not the last. DeepSpeed would step the optimizer if `sync_gradients` were set."""
    accelerator = trainer.accelerator
    was_set, accelerator.sync_gradients = accelerator.sync_gradients, False
    try:
        with _defer_reduction(trainer, model) if defers_reduction else nullcontext():
            yield
    finally:
        accelerator.sync_gradients = was_set


def _defer_reduction(trainer: Trainer, model: nn.Module) -> AbstractContextManager[object]:
    """Return the context that transformers' loop enters for a batch that is not the last."""
    if trainer.is_deepspeed_enabled or trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False):
        return nullcontext()
    if getattr(trainer, "is_distributed_loading_by_transformers", False) and is_fsdp_managed_module(model):
        return trainer._defer_fsdp_gradient_reduction()
    return trainer.accelerator.no_sync(model)


def reduce_gradients(model: DistributedDataParallel) -> None:
    """Make DDP reduce the gradients of microbatches that bypassed it, in a backward pass that adds zeros."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    call_ddp_with(model, lambda: _ZeroGradients.apply(*weights)).backward()


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.weights = weights
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        # A user's hook on a gradient expects a tensor. A weight that no microbatch has used stays without one.
        return tuple(None if each.grad is None else each.new_zeros(()).expand_as(each) for each in ctx.weights)

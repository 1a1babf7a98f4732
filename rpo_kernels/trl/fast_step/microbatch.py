"""One forward and backward pass, through the trainer's own `training_step`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer

from ...hf import last_route
from ...hf.compiling import Compiler
from ...hf.compiling.graphs import MAX_TOKEN_COUNT
from ...hf.wrappers import patch_attribute
from .checkpointing import CheckpointingController
from .distributed import DistributedCapabilities
from .memory import SavedTensors
from .offloading import offload_activations
from .planner import ActivationPlan, MemoryPlanner
from .rollback import LossRollback
from .splitters.rows import Batch

type TrainingStep = Callable[[nn.Module, Any, Any], Tensor]


@dataclass
class Microbatch:
    batch: Any
    is_prepared: bool = False  # or it still has to go through `_prepare_inputs`, in which some trainers generate
    token_count: int = 0  # 0 until it is known
    can_split: bool = False
    plan: ActivationPlan | None = None  # set when its forward pass begins
    rng_states: tuple[Tensor, ...] = ()  # at the first attempt, for dropout to draw the same masks in a retry


@dataclass
class MicrobatchRunner:
    trainer: Trainer
    models: Sequence[PreTrainedModel]  # the policy, and then any reference
    planner: MemoryPlanner
    checkpointing: CheckpointingController
    distributed: DistributedCapabilities
    can_hook_saved_tensors: bool  # Ours would take the place of the user's hooks.
    compiler: Compiler | None = None

    def run(
        self, step: TrainingStep, model: nn.Module, microbatch: Microbatch, num_items: Any, rollback: LossRollback
    ) -> Tensor:
        trainer = self.trainer
        with ExitStack() as stack:
            compute_loss = partial(self._compute_loss, trainer.compute_loss, microbatch, rollback, stack)
            stack.enter_context(patch_attribute(trainer, "compute_loss", compute_loss))
            stack.enter_context(patch_attribute(model, "train", partial(_set_mode, model, model.train)))
            if microbatch.is_prepared:
                stack.enter_context(patch_attribute(trainer, "_prepare_inputs", dict))
            return step(model, microbatch.batch, num_items)

    def _compute_loss(
        self,
        compute_loss: Callable[..., Any],
        microbatch: Microbatch,
        rollback: LossRollback,
        until_backward_ends: ExitStack,
        model: nn.Module,
        inputs: Batch,
        **options: Any,
    ) -> Any:
        """Plan the activations here, where a generated batch first has a size."""
        microbatch.batch, microbatch.is_prepared = dict(inputs), True
        token_count = microbatch.token_count = microbatch.token_count or count_positions(inputs)
        plan = microbatch.plan = self._plan_activations(token_count, inputs)
        microbatch.rng_states = _synchronize_rng(microbatch.rng_states, self.trainer.args.device)
        is_measured = self.can_hook_saved_tensors and self.planner.needs_measurement(token_count, plan)
        if self.compiler and (graphs := self.compiler.graphs):
            until_backward_ends.callback(graphs.gradients.mark_written)
            is_replayed = not (is_measured or plan.checkpointed_layers) and token_count < MAX_TOKEN_COUNT
            if (
                not is_replayed
                and graphs.pool_bytes
                and not self.planner.fits_beside(graphs.pool_bytes, token_count, plan)
            ):
                graphs.release()
        if plan.offloads:
            # A router's loss would see each slice as a layer of its own.
            slices = not getattr(self.trainer, "aux_loss_enabled", False)
            until_backward_ends.enter_context(offload_activations(self.models, slices=slices))
            if self.compiler:
                until_backward_ends.enter_context(self.compiler.suspend())
        with self.checkpointing.checkpoint_first(plan.checkpointed_layers), rollback.record_loss():
            if not is_measured:
                return compute_loss(model, inputs, **options)
            with (saved := SavedTensors()).record():
                loss = compute_loss(model, inputs, **options)
        route, saved_bytes = last_route(self.models[0]), saved.count_bytes(self.models[0])
        positions = route.positions if route else token_count
        self.planner.record_measurement(token_count, plan, positions=positions, saved_bytes=saved_bytes)
        return loss

    def _plan_activations(self, token_count: int, inputs: Batch) -> ActivationPlan:
        plan = self.planner.plan_activations(token_count)
        if any("pixel_values" in name for name in inputs):  # An image's memory does not follow from the tokens.
            plan = plan._replace(checkpointed_layers=self.planner.max_checkpointed)
        checkpointed_layers, offloads = self.distributed.all_reduce_max(*plan)
        return ActivationPlan(checkpointed_layers, bool(offloads))


def count_positions(batch: Any) -> int:
    """Count tokens and padding, which only the device could tell apart. Before generation there may be none."""
    items = batch.items() if hasattr(batch, "items") else ()
    names = ("input_ids", "prompt_ids", "completion_ids")
    # KTO's rows for its KL term run without gradient.
    tensors = (value for name, value in items if name.endswith(names) and not name.startswith("KL_"))
    return sum(tensor.numel() for tensor in tensors if isinstance(tensor, Tensor)) or 1


def _synchronize_rng(states: tuple[Tensor, ...], device: torch.device) -> tuple[Tensor, ...]:
    """Restore the host's and the device's generator `states`, or return the current ones if there are none."""
    modules: list[Any] = [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
    for module, state in zip(modules, states, strict=False):
        module.set_rng_state(state)
    return states or tuple(module.get_rng_state() for module in modules)


def _set_mode(model: nn.Module, train: Callable[[bool], nn.Module], mode: bool = True) -> nn.Module:
    """Skip the traversal that transformers makes with `train()` before every microbatch."""
    return model if model.training == mode else train(mode)

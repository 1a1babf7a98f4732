"""Runs the updates of one training run: plans each one's microbatches, and retries one that runs out of memory."""

import gc
import logging
import os
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel, Trainer

from ...hf import compile_model
from ...hf.compat import CHECKPOINT_FLAG
from ...hf.compiling import Compiler
from ...hf.compiling.graphs import GraphCache
from ...hf.errors import is_out_of_memory
from ...hf.model_state import get_model_state
from ...hf.snapshot import ModelSnapshot
from ...hf.structure import is_wrapped_by_known_code
from ...hf.wrappers import unwrap_model
from ...torch_compat import has_gradient_hooks
from ..compat import generates
from . import memory
from .checkpointing import CheckpointingController
from .compilation import repays_compiling
from .distributed import DistributedCapabilities, accumulate_gradients, reduce_gradients
from .eligibility import ModelEligibility, check_models, check_settings, steps_in_backward
from .microbatch import Microbatch, MicrobatchRunner, TrainingStep, count_positions
from .overrides import BATCH_METHODS, find_override, has_substep_callback
from .partition import partition_evenly, partition_within
from .planner import MemoryPlanner
from .rollback import LossRollback
from .settings import Settings
from .splitters.rows import Batch, Rows

if TYPE_CHECKING:
    from .mixin import FastStepMixin

logger = logging.getLogger("rpo_kernels.trl")


@dataclass
class _Update:
    rollback: LossRollback
    can_retry: bool
    completed: list[Microbatch] = field(default_factory=list)


class StepExecutor:
    distributed: DistributedCapabilities
    planner: MemoryPlanner

    def __init__(self, trainer: "FastStepMixin", settings: Settings, *, checkpoints_as_needed: bool) -> None:
        self.trainer, self.settings, self.device = trainer, settings, trainer.args.device
        grouping = check_settings(trainer) or trainer._grouping()
        self.rows: Rows | None = None if isinstance(grouping, str) else grouping
        self.fallback_reason = grouping if isinstance(grouping, str) else None  # why the latest batches ran unchanged
        self.compiler: Compiler | None = None
        self.update_count = 0  # of those that are complete
        self.model_version: object = None
        self._checkpointing = CheckpointingController(is_automatic=checkpoints_as_needed)
        self._eager_reason = (
            "torch_compile is set" if trainer.args.torch_compile else settings.get_eager_reason(self.device)
        )
        self._models: list[PreTrainedModel] = []  # the policy, and then any reference
        self._eligibility = ModelEligibility()
        self._update: _Update | None = None
        self._queued: list[Batch] = []
        self._batch_count = 0  # of this update
        self._carries_gradients = False
        self._is_disabled = False  # the last resort, when nothing smaller fits
        self._unreported: list[Microbatch] | None = []

    @property
    def _graphs(self) -> GraphCache | None:
        return self.compiler.graphs if self.compiler else None

    def run_batch(self, step: TrainingStep, model: nn.Module, batch: Batch, num_items: Any) -> Tensor:
        """Take the place of `step`. Batches that can be regrouped are queued until the update's last one."""
        trainer = self.trainer
        self._queued.append(batch)
        self._batch_count += 1
        is_last = trainer.accelerator.sync_gradients or self._batch_count >= trainer.current_gradient_accumulation_steps
        if self.rows is not None and not is_last:
            return torch.zeros((), device=self.device)
        batches, self._queued = self._queued, []
        if self._update is None:
            self._update = self._begin_update(model)
        elif has_substep_callback(trainer):
            self._check_models(model)
        loss = self._run_batches(step, model, batches, num_items, self._update)
        if is_last:
            self._end_update(self._update)
        return loss

    def close(self) -> None:
        """Leave the models as they would be without the fast step."""
        self._unpin_models()
        self._report()
        self._checkpointing.restore()
        if self.compiler is not None:
            self.compiler.remove()

    def _initialize(self, model: nn.Module) -> None:
        """Run this in the first update, since the model has its wrappers only once training has begun."""
        trainer, args = self.trainer, self.trainer.args
        self._models = [
            unwrap_model(each) for each in (trainer.model, trainer._get_reference_model()) if each is not None
        ]
        self.distributed = distributed = DistributedCapabilities.detect(trainer, model, self.rows)
        has_own_step = find_override(trainer, "training_step") is not None  # It may add gradients of its own.
        self._can_retry = not (
            distributed.is_lockstep or distributed.is_sharded or has_own_step or steps_in_backward(args)
        )
        self._runs_user_code = find_override(trainer, *BATCH_METHODS) is not None
        config = self._models[0].config.get_text_config()
        self.planner = MemoryPlanner(
            getattr(config, "num_hidden_layers", 1),
            getattr(config, "hidden_size", 4096),
            value_bytes=4 if self.device.type == "cpu" else self._models[0].dtype.itemsize,
            offloads_on_estimate=not self._expects_errors() or self.settings.max_memory_gib is not None,
        )
        can_hook = not (has_own_step or getattr(args, "activation_offloading", False))
        self._runner = MicrobatchRunner(trainer, self._models, self.planner, self._checkpointing, distributed, can_hook)

    def _expects_errors(self) -> bool:
        """Return whether running out of memory gives an error and a retry. On a host it usually kills the process."""
        return self._can_retry and self.device.type != "cpu"

    def _begin_update(self, model: nn.Module) -> _Update:
        if self.update_count == 0:
            self._initialize(model)
        self._check_models(model)
        rollback = LossRollback(self.trainer, self.trainer._snapshot_metrics())
        return _Update(rollback, self._can_retry and not self._carries_gradients)

    def _end_update(self, update: _Update) -> None:
        self._update, self._batch_count = None, 0
        self.update_count += 1
        self._carries_gradients = not self.trainer.accelerator.sync_gradients  # transformers 5.8, when a stream ends
        self._unpin_models()
        if self._unreported is not None:
            self._unreported = update.completed
            if self.update_count > 1 or not self.planner.uses_graphs:  # Graphs are captured from the second update on.
                self._report()

    def _check_models(self, model: nn.Module) -> None:
        """Pin each model's state, which is the update's one check for changes, and react to any change."""
        trainer, planner, policy = self.trainer, self.planner, self._models[0]
        self._snapshot: ModelSnapshot = [get_model_state(each).pin(each) for each in self._models][0]  # noqa: RUF015
        if not (model.training and all(map(attrgetter("training"), self._snapshot.modules))):
            model.train()
        has_allowed_wrappers = trainer.model is policy or is_wrapped_by_known_code(policy, trainer.model)
        version = (
            has_allowed_wrappers,
            *((get_model_state(each).version, id(vars(each).get("forward"))) for each in self._models),
        )
        if has_changed := self.distributed.all_reduce_max(version != self.model_version)[0]:
            self.model_version = version
            planner.reset_measurement()
            if self.rows is not None:
                with self.compiler.suspend() if self.compiler else nullcontext():
                    self._eligibility = check_models(
                        self._models,
                        trainer._probe,
                        self.distributed,
                        self.device,
                        has_allowed_wrappers=has_allowed_wrappers,
                        pads_left=generates(trainer),
                    )
        flagged = self._snapshot.get_modules_with(CHECKPOINT_FLAG)
        planner.min_checkpointed, planner.max_checkpointed = self._checkpointing.refresh(flagged)
        planner.layer_count = len(self._checkpointing.layers) or planner.layer_count
        self._prepare_graphs(model)
        if has_changed or self.update_count == 1:  # By then, the optimizer has made its state.
            self._update_memory_budget()
        if self._runs_user_code:  # It may change a model at any time, so every call checks.
            self._unpin_models(detaches=False)

    def _unpin_models(self, *, detaches: bool = True) -> None:
        for model in self._models:
            get_model_state(model).unpin()
        if detaches and self.compiler and self._graphs:
            self._graphs.gradients.detach()
            self.compiler.caller_retries = False

    def _prepare_graphs(self, model: nn.Module) -> None:
        """Let replays accumulate directly into `.grad`, unless something expects the gradients from autograd."""
        graphs = self._graphs
        self.planner.uses_graphs = graphs is not None
        if self.compiler is None or graphs is None:
            return
        graphs.may_capture = self.update_count > 0  # The first update shows how much memory the pools may take.
        self.compiler.caller_retries = self._can_retry
        calls_ddp = isinstance(model, DistributedDataParallel) and not self.distributed.bypasses_ddp
        has_hooks = any(has_gradient_hooks(weight) for _, _, weight in self._snapshot.trained)
        if calls_ddp or has_hooks or self._runs_user_code:
            graphs.gradients.detach()
        else:
            graphs.gradients.attach()

    def _update_memory_budget(self) -> None:
        trainer, graphs = self.trainer, self._graphs
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        free = memory.get_free_bytes(self.device, self.settings.max_memory_gib, local_ranks)
        get_optimizer_bytes = (lambda _: 0) if self.update_count else trainer._get_optimizer_bytes
        gradient_copies = 3 if graphs and not graphs.gradients.is_attached else 1
        free -= memory.estimate_pending_bytes(trainer.model, get_optimizer_bytes, gradient_copies)
        # The pools keep their memory during a generation, which is not retried.
        share = 0.8 if self._expects_errors() and not (graphs and generates(trainer)) else 0.5
        self.planner.available_bytes = 0 if self._is_disabled else max(free, 0) * share

    def _start_compiler(self, microbatches: list[Microbatch], batch_count: int) -> None:
        """Decide once, from the first microbatches. A resumed run counts its earlier updates."""
        trainer, policy = self.trainer, self._models[0]
        repeats = trainer.state.max_steps * trainer.current_gradient_accumulation_steps / batch_count
        token_count = repeats * sum(each.token_count or count_positions(each.batch) for each in microbatches)
        layer_calls = repeats * len(microbatches) * self.planner.layer_count
        repays = repays_compiling(self.device, policy.num_parameters(exclude_embeddings=True), token_count, layer_calls)
        if not self.distributed.all_reduce_max(repays)[0]:
            self._eager_reason = "the run is too short to repay compiling"
            return
        # A sleeping vLLM takes its memory back between updates.
        uses_graphs = self.settings.allows_graphs(self.device) and not getattr(
            trainer.args, "vllm_enable_sleep_mode", False
        )
        reference = self._models[1] if len(self._models) > 1 else None
        self.compiler = self._runner.compiler = compile_model(policy, reference=reference, cuda_graphs=uses_graphs)
        self.compiler.stop_capturing()
        self.planner.uses_graphs = self.compiler.uses_graphs

    def _run_batches(
        self, step: TrainingStep, model: Any, batches: list[Batch], num_items: Any, update: _Update
    ) -> Tensor:
        trainer, inner = self.trainer, model.module if self.distributed.bypasses_ddp else model
        original = [Microbatch(batch) for batch in batches]
        repeated: list[Microbatch] = []
        while True:
            microbatches = original if self.rows is None else self._regroup(self.rows, batches, num_items)
            if self.compiler is None and self._eager_reason is None:
                self._start_compiler(microbatches, len(batches))
            # Repeated ones run beneath TRL's `training_step`, which may count its calls.
            repeat: TrainingStep = partial(Trainer.training_step, trainer)
            attempt = [(repeat, each) for each in repeated] + [(step, each) for each in microbatches]
            try:
                losses = []
                for function, microbatch in attempt:
                    # FSDP holds whole gradients while it defers their reduction, so it does only if it would anyway.
                    accumulate = accumulate_gradients(trainer, inner, defers_reduction=len(batches) > 1)
                    with nullcontext() if microbatch is microbatches[-1] else accumulate:
                        losses.append(self._runner.run(function, inner, microbatch, num_items, update.rollback))
                break
            except Exception as error:
                begun = [microbatch for _, microbatch in attempt if microbatch.plan is not None]
                # If none has begun, as in generation, a smaller one would not help.
                if not (is_out_of_memory(error) and self._may_retry(update) and begun and self._shrink(begun[-1])):
                    raise
            # Only here has the error released the failed microbatch's tensors.
            self._roll_back(update, [microbatch for _, microbatch in attempt])
            repeated = update.completed
        # Before the reduction, as on a rank that has kept its batches, so that their collectives are in one order.
        loss = trainer._finish_microbatches(sum(losses[len(repeated) + 1 :], losses[len(repeated)]), num_items)
        if self.distributed.bypasses_ddp and trainer.accelerator.sync_gradients:
            reduce_gradients(model)
        update.completed += microbatches
        return loss

    def _regroup(self, rows: Rows, batches: list[Batch], num_items: Any) -> list[Microbatch]:
        reason = (
            "the loss is not weighted over the whole update" if num_items is None else rows.get_fallback_reason(batches)
        )
        reason = reason or self._eligibility.get_fallback_reason(max(map(rows.get_width, batches)))
        reason = reason or ("nothing smaller has fitted in memory" if self._is_disabled else None)
        token_limit, max_token_count = (
            self._get_token_limit(),
            self.planner.get_token_limit(self.planner.max_checkpointed),
        )
        max_token_count = min(max_token_count, self.settings.tokens_per_pass or sys.maxsize)
        pieces = [] if reason else rows.split_update(batches, token_limit, max_token_count)
        sizes = [piece.token_count for piece in pieces]
        groups = partition_within(sizes, token_limit)
        group_count, negated_piece_count = self.distributed.all_reduce_max(len(groups), -len(pieces))
        if not negated_piece_count:
            self.fallback_reason = reason or "another rank's batches cannot be regrouped"
            return [Microbatch(batch) for batch in batches]
        self.fallback_reason = None
        if (group_count := min(group_count, -negated_piece_count)) != len(groups):
            groups = partition_evenly(sizes, group_count)
        return [
            Microbatch(
                rows.join([pieces[index] for index in group]),
                is_prepared=rows.stays_on_host,
                token_count=sum(sizes[index] for index in group),
                can_split=len(group) > 1,
            )
            for group in groups
        ]

    def _get_token_limit(self) -> int:
        return min(self.settings.get_token_limit(self.device, self.planner.hidden_size), self.planner.get_token_limit())

    def _may_retry(self, update: _Update) -> bool:
        """One rank alone cannot retry batches whose collectives have already met the other ranks."""
        has_collectives = self.fallback_reason and self.rows is not None and self.rows.original_batches_have_collectives
        return update.can_retry and not (has_collectives and self.distributed.bypasses_ddp)

    def _shrink(self, failed: Microbatch) -> bool:
        """Make the next attempt leaner, or return False. The last attempt is the update without the fast step."""
        assert failed.plan is not None
        planner, token_count = self.planner, failed.token_count
        planner.record_failure(token_count, failed.plan)
        if self._graphs:
            self._graphs.release()
        if failed.can_split:
            remedy = f"with token_limit={self._get_token_limit()}"
        elif failed.plan.checkpointed_layers < planner.max_checkpointed:
            remedy = f"with checkpointed_layers={planner.plan_activations(token_count).checkpointed_layers}"
        elif planner.can_offload and not failed.plan.offloads:
            planner.offload_from(token_count)
            remedy = "with layer inputs on the host and the MLP in slices"
        elif not self._is_disabled and (self.fallback_reason is None or (self.compiler and self.compiler.is_on)):
            self._is_disabled, planner.available_bytes, remedy = True, 0, "with the original batches and eager layers"
            if self.compiler:
                self.compiler.remove()
        else:
            return False
        logger.warning("Out of memory on a %s-token microbatch; retrying %s.", f"{token_count:,}", remedy)
        return True

    def _roll_back(self, update: _Update, attempt: list[Microbatch]) -> None:
        """Drop all gradients, since a backward pass that fails has already added some of its own."""
        self.trainer.model.zero_grad()
        update.rollback.restore()
        for microbatch in attempt:
            microbatch.plan = None
        gc.collect()
        clear_device_cache()

    def _report(self) -> None:
        """Log once what has really run."""
        microbatches, self._unreported = self._unreported, None
        if not (microbatches and self.trainer.is_world_process_zero()):
            return
        planner, grouping = self.planner, f"microbatches of up to {self._get_token_limit():,} tokens"
        if self.fallback_reason:
            grouping = f"batches as they are, because {self.fallback_reason}"
        elif self._get_token_limit() == 1:
            grouping = "the smallest possible microbatches"
        plan = max(microbatch.plan for microbatch in microbatches if microbatch.plan)
        offloading = " and offloaded" if plan.offloads else ""
        cause = (
            f"for {planner.available_bytes / 2**30:.1f} GiB available" if self._checkpointing.is_automatic else "as set"
        )
        layers = self.compiler.description if self.compiler else f"eager layers, because {self._eager_reason}"
        counts = f"{plan.checkpointed_layers} of {planner.layer_count}"
        logger.warning("Fast step: %s; %s layers checkpointed%s, %s; %s.", grouping, counts, offloading, cause, layers)

"""Puts the fast step into transformers' training loop, which goes on seeing the batches that its loader made."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from accelerate.data_loader import DataLoaderShard
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer

from ...hf.compat import is_checkpointed
from ...hf.wrappers import patch_attribute, unwrap_model
from ..compat import generates, is_a
from .eligibility import select_splitter
from .executor import StepExecutor
from .memory import count_weight_bytes
from .metrics import compute_batch_losses, copy_without_metrics
from .settings import Settings
from .splitters.recorded import ROW_INDEX, RecordedRows
from .splitters.rows import Batch, Rows

if TYPE_CHECKING:
    Base = Trainer
else:
    Base = object

_ENABLED_BY_TRAINER = "_checkpointed_by_a_trainer"


class FastStepMixin(Base):
    """Goes before TRL's trainer among a class's bases. A setting that `args` lacks is read from these attributes."""

    args: Any
    model: Any
    _metrics: Any
    _step: int  # GRPO's and RLOO's count of batches, by which they know when to generate

    fast_step: bool | None = None
    max_memory_gib: float | None = None
    tokens_per_pass: int | None = None
    recompute_as_needed: bool = True  # TRL's own configs do not record whether checkpointing was asked for

    _fast_step: StepExecutor | None = None  # during `train`
    _was_checkpointed_by_user = False
    _flops_per_token: tuple[object, int] | None = None
    _update_seconds = 0.0

    def _grouping(self) -> Rows | str:
        """Return the splitter for this trainer's batches, or why they may not be regrouped."""
        return select_splitter(self)

    def _probe(self, **inputs: Tensor) -> None:
        """Call the policy in the way that the loss does."""
        with self.accelerator.autocast():
            self.model(**inputs, use_cache=False, fused_lm_head=True)

    def _snapshot_metrics(self) -> Callable[[], None]:
        """Return a callback that restores what the loss records outside `_metrics`, for an update that is retried."""
        return lambda: None

    def _get_reference_model(self) -> nn.Module | None:
        """Return the reference if it is a separate model."""
        return getattr(self, "ref_model", None)

    def _get_optimizer_bytes(self, parameter: nn.Parameter) -> int:
        """Return the size of the optimizer's state for one trained parameter: by default, Adam's two moments."""
        return 2 * count_weight_bytes(parameter)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # transformers is about to enable checkpointing and leaves it on, which a later run must not take for a setting.
        policy = unwrap_model(self.model)
        is_enabled = any(map(is_checkpointed, policy.modules()))
        self._was_checkpointed_by_user = is_enabled and not vars(policy).get(_ENABLED_BY_TRAINER)
        vars(policy)[_ENABLED_BY_TRAINER] = self.args.gradient_checkpointing and not self._was_checkpointed_by_user
        return super().train(*args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        settings = Settings.read(self.args, self)
        if settings.fast_step is False:
            return super()._inner_training_loop(*args, **kwargs)
        is_explicit = self._was_checkpointed_by_user or getattr(self.args, "activation_offloading", False)
        as_needed = settings.recompute_as_needed and self.args.gradient_checkpointing and not is_explicit
        self._fast_step = StepExecutor(self, settings, checkpoints_as_needed=bool(as_needed))
        try:
            with ExitStack() as self._until_loss_is_added:
                return super()._inner_training_loop(*args, **kwargs)
        finally:
            self._fast_step.close()
            self._fast_step = self._flops_per_token = None

    def get_train_dataloader(self) -> DataLoader:
        loader = super().get_train_dataloader()
        if self._fast_step is not None and self._fast_step.rows is not None and isinstance(loader, DataLoaderShard):
            loader.device = None  # The batches are regrouped and planned on the host.
        return loader

    @property
    def _recorded_rows(self) -> RecordedRows | None:
        rows = self._fast_step and self._fast_step.rows
        return rows if isinstance(rows, RecordedRows) else None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        executor = self._fast_step
        if executor is None:
            return super().training_step(model, inputs, num_items_in_batch)
        if self._recorded_rows is not None and generates(self):
            loss = self._generate_and_step(executor, model, inputs)
        else:
            loss = executor.run_batch(super().training_step, model, inputs, num_items_in_batch)
        return loss if executor.rows is None else self._filter_on_device(loss)

    def _filter_on_device(self, loss: Tensor) -> Tensor:
        """Apply `logging_nan_inf_filter` here. In transformers' loop it would synchronize after every batch."""
        if not self.args.logging_nan_inf_filter:
            return loss
        self._until_loss_is_added.enter_context(patch_attribute(self.args, "logging_nan_inf_filter", False))
        mean = self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged)
        return torch.where(loss.isfinite(), loss, mean)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        # The loop calls this once it has added the loss, and before any callback.
        if self._fast_step is not None:
            self._until_loss_is_added.close()
        super()._track_num_input_tokens(inputs)

    def floating_point_ops(self, inputs: Any) -> int:
        """Count the model's weights once, where transformers counts them for every batch."""
        if self._fast_step is None or "input_ids" not in inputs:
            return super().floating_point_ops(inputs)
        if self._flops_per_token is None or self._flops_per_token[0] != self._fast_step.model_version:
            flops = super().floating_point_ops({"input_ids": torch.empty(1)})
            self._flops_per_token = self._fast_step.model_version, flops
        return self._flops_per_token[1] * inputs["input_ids"].numel()

    def _generate_and_step(self, executor: StepExecutor, model: nn.Module, prompts: Any) -> Tensor:
        """Generate first, since planning needs the responses. TRL would count and time each microbatch as a batch."""
        start, metrics = time.perf_counter(), self._metrics["train"]
        if not self.model.training:  # after an evaluation
            model.train()
        getattr(self.optimizer, "train", lambda: None)()
        batch = self._prepare_inputs(prompts)
        step, times = self._step, metrics.pop("step_time", [])
        with patch_attribute(self, "_prepare_inputs", dict):
            # The losses ignore the count. That there is one tells the executor that rows keep their weights.
            loss = executor.run_batch(super().training_step, model, batch, 1)
        self._step = step + 1
        self._update_seconds += time.perf_counter() - start
        if self.accelerator.sync_gradients:
            times, self._update_seconds = [*times, self._update_seconds], 0.0
        metrics.pop("step_time", None)
        metrics.update({"step_time": times} if times else {})
        return loss

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        rows = self._recorded_rows
        if rows is None or ROW_INDEX not in inputs:
            if rows is not None:
                rows.results = {}  # of microbatches that ran out of memory, so that the batches now run as they are
            return super().compute_loss(model, inputs, *args, **kwargs)
        batch = dict(inputs)
        indices = batch.pop(ROW_INDEX)

        def call_and_record(**inputs: Any) -> Any:
            return rows.record(batch, indices, model(**inputs))

        compute_loss: Any = super(FastStepMixin, copy_without_metrics(self)).compute_loss
        return compute_loss(call_and_record, batch, *args, **kwargs)

    def _finish_microbatches(self, loss: Tensor, num_items: Any) -> Tensor:
        """Return the loss that is logged for microbatches that have all succeeded."""
        rows = self._recorded_rows
        if rows is None or not rows.results:
            return loss
        losses = compute_batch_losses(super().compute_loss, rows, self.accelerator, num_items).to(self.args.device)
        return losses.mean() if is_a(self, "RLOOTrainer") else losses.sum()  # The others divide by the batch count.

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Raise `batch_size` to what fits, where TRL scores generated responses in order and without gradients."""
        executor = self._fast_step
        is_regrouped = executor is not None and executor.update_count and executor.fallback_reason is None
        if batch_size and executor and is_regrouped and not executor.distributed.is_sharded:
            row_limit = executor.planner.get_token_limit(executor.planner.layer_count) // input_ids.shape[1]
            batch_size = max(batch_size, min(row_limit, self.args.num_generations))
        compute_logps = super()._get_per_token_logps_and_entropies  # type: ignore[misc]
        return compute_logps(model, input_ids, attention_mask, logits_to_keep, batch_size, **kwargs)

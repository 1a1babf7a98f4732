"""Adds this package's head, reference, optimizer and fast step to any of TRL's five main trainers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from accelerate.utils import is_peft_available
from datasets import Dataset
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel, Trainer, TrainerState, TrainingArguments
from transformers.integrations.liger import apply_liger_kernel
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from ...checks import check_choice, check_type
from ...head.statistics import STATS
from ...hf.wrappers import patch_attribute, unwrap_model
from .. import compat, optimizer
from ..compat import generates, is_a
from ..fast_step import FastStepMixin
from ..fast_step.settings import Settings
from ..pairs.batches import REFERENCE_COLUMNS
from ..reference import ReferenceCheckpointer, ReferencePolicy, ReferenceView
from ..reference.adapters import TRL_REFERENCE, delete_trl_reference, preserve_adapters
from ..reference.checkpoints import Fallback
from ..reference.policy import ReferenceOptions
from ..reference.precompute import add_trl_columns
from ..scoring import reshard_parameters, use_eval_mode
from . import checkpoints, kto
from .dropout import Rates, disable_dropout, zero_rates
from .forward import FusedHead, add_fused_forward

_OWN_KEYWORDS = {"share_prompts", "master_weights", *(each.name for each in fields(Settings))}


class FusedMixin(FastStepMixin):
    """Goes before a TRL trainer among a class's bases: `class MyTrainer(FusedMixin, trl.GRPOTrainer)`.

    The constructor takes that trainer's arguments, and:

    Args:
        share_prompts: where that is exact, run each batch as one row without padding, each prompt once. The default.
        master_weights, fast_step, max_memory_gib, tokens_per_pass: as in `RPOConfig`.
        recompute_as_needed: with False, the config's activation checkpointing recomputes every layer.
    """

    args: Any
    model: Any
    ref_model: Any
    train_dataset: Any
    eval_dataset: Any
    data_collator: Any
    _metrics: Any
    _total_train_tokens: Any
    _head: FusedHead
    _reference: ReferencePolicy

    share_prompts = True
    master_weights = True
    _passes_head = False  # in every call, so that the model's default head may stay with an earlier trainer
    _format_2_fallback: Fallback = "policy"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__[1 : cls.__mro__.index(FusedMixin)]:
            if compat.is_trl_class(base) and issubclass(base, Trainer):
                raise TypeError(f"FusedMixin must come before {base.__name__} among the bases of {cls.__name__}.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not is_a(self, *compat.SUPPORTED_TRAINERS):
            names = ", ".join(compat.SUPPORTED_TRAINERS)
            raise TypeError(f"FusedMixin supports TRL's {names}, and {type(self).__name__} is none of them.")
        config = next((each for each in (*args, *kwargs.values()) if isinstance(each, TrainingArguments)), None)
        for name in kwargs.keys() & _OWN_KEYWORDS:
            if hasattr(config, name):
                raise TypeError(f"{name} is a setting of the {type(config).__name__}, so set it there.")
            setattr(self, name, kwargs.pop(name))
        check_type("share_prompts", self.share_prompts, bool)
        check_type("master_weights", self.master_weights, bool)
        Settings.read(self)  # which validates them
        self._fused_models: list[tuple[PreTrainedModel, FusedHead]] = []
        self._config_dropout: Rates = []
        self._column_summary: list[float] | None = None
        self._datasets_before_precompute: WeakKeyDictionary[Dataset, Dataset] = WeakKeyDictionary()
        model = args[0] if args else kwargs.get("model")
        self._had_trl_adapter = TRL_REFERENCE in getattr(model, "peft_config", ())
        # TRL's cast of the head to float32 would bypass an adapter there.
        allows_head_adapter = is_peft_available() and not getattr(config, "cast_lm_head_to_fp32", False)
        patches = compat.build_constructor_patches(
            self, self._set_up_model, self._load_model, allows_head_adapter=allows_head_adapter
        )
        with compat.patch_trl_globals(self, patches, strict=True):
            super().__init__(*args, **kwargs)
        if len(self._fused_models) < 1 + (getattr(self, "ref_model", None) is not None):
            raise compat.build_unused_name_error(self, "add_fused_lm_head")
        if self._reference.model is not None and self.ref_model is None:  # TRL's precomputation under FSDP
            self._reference.release_model()
        self._checkpointer = ReferenceCheckpointer(self._reference, self.args, self._column_summary)
        self._expose_reference()
        self.data_collator = kto.fix_image_collator(self.data_collator, self.train_dataset)

    # Construction

    def _load_model(self, load: Callable[..., PreTrainedModel], path: str, **kwargs: Any) -> nn.Module | None:
        """Replace TRL's loading of the reference from the policy's path, which would miss any change in memory."""
        if "model" not in vars(self) or path != self.model.config._name_or_path:  # the policy, or a third model
            return load(path, **kwargs)
        self._reference = self._create_reference(None, needs_model=True)
        return self._reference.model

    def _set_up_model(
        self,
        model: nn.Module,
        temperature: float = 1.0,
        cast_lm_head_to_fp32: bool = False,
        outputs: Sequence[str] = ("log_probs",),
    ) -> None:
        """Replace TRL's `add_fused_lm_head`, which it calls on the policy and then on any reference model."""
        model = unwrap_model(model)
        for name in outputs:
            check_choice("each of the head's outputs", name, ("log_probs", *STATS))
        if cast_lm_head_to_fp32 and hasattr(model.get_output_embeddings(), "base_layer"):
            raise ValueError("cast_lm_head_to_fp32 would bypass the adapter on the lm-head. Leave out one of the two.")
        stats = tuple(name for name in outputs if name != "log_probs")
        compat.keep_training_layout(model)
        for each in (model,) if self._fused_models else (model, self.model):  # PEFT's wrapper too
            compat.reset_accelerate_state(each, self.accelerator)
        if self.args.use_liger_kernel:  # transformers would apply it to the policy alone, and only in `train`
            apply_liger_kernel(model, (self.args.liger_kernel_config or {}) | {"fused_linear_cross_entropy": False})
        if self._fused_models:
            head = self._head._replace(stats=stats, temperature=temperature, float32_head=cast_lm_head_to_fp32)
            model.eval()
        else:
            share_prompts = getattr(self.args, "share_prompts", self.share_prompts)
            self._head = FusedHead(stats, share_prompts, temperature, cast_lm_head_to_fp32, generates(self))
            self._set_up_policy()
            head = self._head
        self._fused_models.append((model, head))
        add_fused_forward(model, head, keeps_default=self._passes_head)

    def _set_up_policy(self) -> None:
        """Disable dropout and create the reference, before the policy gets its forward and TRL wraps `ref_model`."""
        if self._disables_dropout():
            self._config_dropout = disable_dropout(self.model)
        if "_reference" not in vars(self):
            needs_model = not getattr(self.args, "precompute_ref_log_probs", False)
            self._reference = self._create_reference(getattr(self, "ref_model", None), needs_model=needs_model)
        if not is_a(self, "SFTTrainer"):
            self.ref_model = self._reference.model

    def _disables_dropout(self) -> bool:
        """GRPO and RLOO divide probabilities from two passes, so dropout would move an on-policy ratio from 1."""
        return generates(self) or getattr(self.args, "disable_dropout", False)

    def _uses_reference(self) -> bool:
        return self.args.beta != 0 if generates(self) else not is_a(self, "SFTTrainer")

    def _create_reference(self, ref_model: nn.Module | None, *, needs_model: bool) -> ReferencePolicy:
        if not self._had_trl_adapter:  # TRL adds one for initializations such as PiSSA.
            delete_trl_reference(self.model)
        options = ReferenceOptions(
            is_needed=self._uses_reference(),
            needs_model=needs_model,
            is_synced=getattr(self.args, "sync_ref_model", False),
            policy_has_noise=self.args.neftune_noise_alpha is not None or not self._disables_dropout(),
            is_tensor_parallel=self.get_tp_size() > 1,
            checkpointing_options=self.args.gradient_checkpointing_kwargs,
        )
        return ReferencePolicy(self._get_policy, ref_model, self.accelerator, options)

    def _get_policy(self) -> nn.Module:
        return self.model

    def _get_reference_model(self) -> nn.Module | None:
        return None if self._reference.shares_policy else super()._get_reference_model()

    def _expose_reference(self) -> None:
        """Make `ref_model` callable wherever disabling the adapters would not give the reference."""
        if self._reference.shares_policy:
            self.ref_model = ReferenceView(self._reference) if self._reference.start_weights else None
        self._own_ref_model = getattr(self, "ref_model", None)

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, *others: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_dataset(dataset, processing_class, args, *others, **kwargs)  # type: ignore[misc]
        if not is_a(self, "KTOTrainer"):
            return prepared
        return self._arrange_kto_rows(prepared, args, others[0] if others else kwargs["dataset_name"])

    def _arrange_kto_rows(self, dataset: Any, args: TrainingArguments, name: str) -> Any:
        batch_size, needs_kl = args.per_device_train_batch_size, vars(self)["calculate_KL"]
        return kto.arrange_rows(dataset, name, batch_size=batch_size, seed=args.seed, needs_kl=needs_kl)

    # Precomputed reference columns

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        if self._reference.model is None:
            compat.prepare_policy(self)
        with_columns = self._add_reference_columns(dataset, name, batch_size)
        if with_columns is not dataset:
            self._datasets_before_precompute[with_columns] = dataset
        return with_columns

    def _add_reference_columns(self, dataset: Any, name: str, batch_size: int) -> Any:
        precompute = super()._precompute_ref_logps  # type: ignore[misc]
        if not isinstance(dataset, Dataset):
            return precompute(dataset, name, batch_size)  # which raises

        def compute(cache_key: str) -> Dataset:
            with (
                self._run_scope(),
                patch_attribute(self, "_precompute_model_hash", cache_key),
                use_eval_mode(self.model),
            ):
                with patch_attribute(self, "ref_model", self._get_precompute_model()):
                    scored = precompute(dataset, name, batch_size)
                reshard_parameters(self.model)
                return scored

        names = list(REFERENCE_COLUMNS)
        if is_a(self, "KTOTrainer"):
            names = ["ref_logps", *["ref_KL_logps"] * vars(self)["calculate_KL"]]
        settings = [getattr(self.args, each, None) for each in ("max_length", "truncation_mode", "ld_alpha")]
        return add_trl_columns(self._reference, dataset, names, settings, compute)

    def _get_precompute_model(self) -> nn.Module:
        """Prefer the untrained policy to its overrides. FSDP2 records in its first call which weights are trainable."""
        if self._reference.model is not None:
            return self.ref_model
        # Under TRL's own precomputation, or the constructor's, no other trainer can have trained it yet.
        is_initial = self._reference.is_policy_untrained and "_checkpointer" not in vars(self)
        return self.model if is_initial else ReferenceView(self._reference)

    def _map_datasets(self, transform: Callable[[Any, str, int], Any]) -> None:
        """Replace each data set with `transform(dataset, name, precompute_batch_size)`."""
        size = getattr(self.args, "precompute_ref_batch_size", None)
        eval_size = size or self.args.per_device_eval_batch_size
        self.train_dataset = transform(self.train_dataset, "train", size or self.args.per_device_train_batch_size)
        if isinstance(self.eval_dataset, dict):
            self.eval_dataset = {name: transform(each, name, eval_size) for name, each in self.eval_dataset.items()}
        elif self.eval_dataset is not None:
            self.eval_dataset = transform(self.eval_dataset, "eval", eval_size)

    def _refresh_reference_columns(self, dataset: Any, name: str, batch_size: int) -> Any:
        original = self._datasets_before_precompute.get(dataset) if isinstance(dataset, Dataset) else None
        return dataset if original is None else self._precompute_ref_logps(original, name, batch_size)

    # Training and evaluation

    @contextmanager
    def _run_scope(self) -> Iterator[None]:
        """Set up the models and TRL's module for a run. Another trainer may have used the models in between."""
        for model, head in self._fused_models:
            add_fused_forward(model, head, keeps_default=self._passes_head)
        with ExitStack() as stack:
            stack.enter_context(compat.patch_trl_globals(self, compat.build_runtime_patches(self.model), strict=False))
            if self._reference.shares_policy and self.ref_model is None:  # TRL would switch the adapters itself.
                stack.enter_context(patch_attribute(self, "ref_model", ReferenceView(self._reference)))
            yield

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = checkpoints.find_latest_checkpoint(Path(self.args.output_dir))
        self._prepare_reference(Path(checkpoint) if checkpoint else None)
        with self._run_scope(), ExitStack() as stack:
            if self._config_dropout:
                step = zero_rates(self._config_dropout)(self.training_step)
                stack.enter_context(patch_attribute(self, "training_step", step))
            return super().train(str(checkpoint) if checkpoint else None, *args, **kwargs)

    def _prepare_reference(self, checkpoint: Path | None) -> None:
        """Restore the reference from any checkpoint, while the policy still has the weights that it came with."""
        reference, ref_model = self._reference, getattr(self, "ref_model", None)
        if ref_model is not None and ref_model is not self._own_ref_model:  # assigned after construction
            reference.use_given_model(unwrap_model(ref_model))
            self._checkpointer = ReferenceCheckpointer(reference, self.args, self._column_summary)
        self._checkpointer.begin_run()
        if checkpoint is not None and (checkpoint / TRAINER_STATE_NAME).exists():  # transformers refuses any other
            has_token_count = (checkpoint / checkpoints.TOKEN_COUNT_FILE).exists()  # from format 2 on
            self._checkpointer.restore(checkpoint, self._format_2_fallback if has_token_count else "name_or_path")
            self._map_datasets(self._refresh_reference_columns)
        reference.is_policy_untrained = False
        reference.refresh()
        reference.invalidate()
        self._expose_reference()

    def _track_num_input_tokens(self, inputs: Any) -> None:
        # The loop calls this between the backward pass and the optimizer step. An update may have no reference pass.
        if self.accelerator.sync_gradients:
            self._reference.refresh()
        super()._track_num_input_tokens(inputs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._run_scope():
            if not self._passes_head and self._lacks_mixed_precision():  # Such a trainer has its own autocast.
                self.accelerator.prepare_model(self.model, evaluation_mode=True)
            return super().evaluation_loop(*args, **kwargs)

    def _lacks_mixed_precision(self) -> bool:
        """Before `train`, transformers prepares the policy for an evaluation only if there is no reference model."""
        has_reference = any(compat.has_autocast_forward(model) for model, _ in self._fused_models[1:])
        return has_reference and not self._reference.has_engine and not compat.has_autocast_forward(self.model)

    # The optimizer

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        parameters = self.model.parameters() if getattr(self.args, "master_weights", self.master_weights) else ()
        if not any(optimizer.needs_master_weights(parameter, self.accelerator) for parameter in parameters):
            return super().create_optimizer(*args, **kwargs)
        is_new = self.optimizer is None
        if is_new and self.optimizer_cls_and_kwargs is None:
            optimizer.check_optimizer_name(getattr(self.args.optim, "value", self.args.optim))
        created, allows_triton = (
            super().create_optimizer(*args, **kwargs),
            Settings.read(self.args, self).fast_step is True,
        )
        self.optimizer = optimizer.add_master_weights(created, is_replaceable=is_new, allows_triton=allows_triton)
        return self.optimizer

    def _get_optimizer_bytes(self, parameter: nn.Parameter) -> int:
        byte_count = optimizer.count_state_bytes(parameter, self.optimizer)
        return super()._get_optimizer_bytes(parameter) if byte_count is None else byte_count

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with optimizer.allow_missing_residuals(self.optimizer if checkpoint else None, Path(checkpoint or "")):
            super()._load_optimizer_and_scheduler(checkpoint)

    # Checkpoints

    def _count_tokens(self) -> int:
        """Count the tokens trained on so far. This may be a collective."""
        return self._total_train_tokens

    def _clear_unlogged_metrics(self) -> None:
        """Clear what is left of a run that was interrupted, or that failed under `auto_find_batch_size`."""
        self._metrics["train"].clear()
        self.current_flos = 0

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        # First, because transformers goes on to upload the checkpoint, and to delete the older ones that it links to.
        checkpoint = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        token_count = self._count_tokens()
        if self.args.should_save:
            checkpoints.begin_checkpoint(checkpoint, token_count)
        self._checkpointer.save(checkpoint)
        super()._save_checkpoint(model, trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self.is_fsdp_enabled:  # It has a format of its own.
            return super()._load_from_checkpoint(resume_from_checkpoint, model)
        with preserve_adapters(self.model, Path(resume_from_checkpoint)):
            return super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _init_training_state(
        self, max_steps: int, updates_per_epoch: int, epoch_count: int, checkpoint: str | None, *args: Any
    ) -> tuple[int, int]:
        """Return the number of finished epochs, and of the next one's consumed batches."""
        position = super()._init_training_state(max_steps, updates_per_epoch, epoch_count, checkpoint, *args)
        self._clear_unlogged_metrics()
        if checkpoint is None:
            return position
        state = TrainerState.load_from_json(str(Path(checkpoint, TRAINER_STATE_NAME)))
        self._total_train_tokens = checkpoints.load_token_count(Path(checkpoint), state)
        if has_length(self.train_dataset):
            return position
        return checkpoints.compute_stream_position(state, self.args) or position

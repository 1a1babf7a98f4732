"""`DPOTrainer` with the fused head, the SFT term, and a loss and metrics that are sums over pairs."""

import logging
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset, IterableDataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel
from transformers.trainer_utils import EvalLoopOutput, has_length
from trl import DPOTrainer

from ..checks import check_positive_int
from ..hf.wrappers import patch_attribute, unwrap_model
from ..loss_types import LOSS_TYPES
from ..objective import sft_loss
from ..torch_compat import to_device
from .compat import prepare_policy
from .config import RPOConfig
from .data import Preprocessor, extend_signature_columns, make_collator_property, materialize_stream
from .fast_step import Rows
from .fast_step.splitters.pairs import Pairs
from .fused.mixin import FusedMixin
from .metrics import MetricsAccumulator, compute_response_ratios, list_metric_names
from .pair_loss import PreferenceLoss, Responses, concatenate_responses, sum_logprobs
from .pairs.batches import (
    IS_REPEAT,
    REFERENCE_COLUMNS,
    Batch,
    MarkingCollator,
    PaddedStream,
    UpdateSize,
    count_pairs,
    count_scored_tokens,
    gather_rows,
    get_model_inputs,
    mark_repeats,
    measure_update,
    pad_sharded_stream,
    select_first_pairs,
)
from .reference import ReferencePolicy, ReferenceView
from .reference.cache import ReferenceLogprobCache
from .reference.columns import ColumnValidator, has_reference_columns, summarize_columns
from .reference.precompute import PairPrecomputer
from .scoring import DatasetRunner, add_score_columns, hash_pairs

if TYPE_CHECKING:
    from peft import PeftModel

logger = logging.getLogger(__name__)

UPDATE_SIZE = "update_size"  # carries `num_items_in_batch` through TRL's `compute_loss`, which drops it


class RPOTrainer(FusedMixin, DPOTrainer):
    """Takes the arguments of `trl.DPOTrainer`, with an `RPOConfig` as `args`."""

    args: RPOConfig
    model: Any

    data_collator = make_collator_property()
    _passes_head = True
    _format_2_fallback = "none"
    _name = "RPO"
    _tag_names = [*DPOTrainer._tag_names, "rpo"]  # noqa: RUF012
    _paper = {  # noqa: RUF012
        "title": "Provably Mitigating Overoptimization in RLHF: Your SFT Loss is Implicitly an Adversarial Regularizer",
        "id": "2405.16436",
        "citation": textwrap.dedent("""\
            @inproceedings{liu2024provably,
                title     = {{Provably Mitigating Overoptimization in RLHF:
                              Your SFT Loss is Implicitly an Adversarial Regularizer}},
                author    = {Zhihan Liu and Miao Lu and Shenao Zhang and Boyi Liu and Hongyi Guo and
                             Yingxiang Yang and Jose Blanchet and Zhaoran Wang},
                booktitle = {Advances in Neural Information Processing Systems},
                year      = 2024,
            }"""),
    }

    def __init__(
        self,
        model: "str | PreTrainedModel | PeftModel",
        ref_model: PreTrainedModel | None = None,
        args: RPOConfig | None = None,
        *more_args: Any,
        **kwargs: Any,
    ) -> None:
        if args is None:
            path = model if isinstance(model, str) else model.name_or_path
            args = RPOConfig(f"{str(path).split('/')[-1]}-RPO")
        if not isinstance(args, RPOConfig):
            raise TypeError(f"args must be an RPOConfig, not a {type(args).__name__}. It takes the same settings.")
        if ref_model is model:
            raise ValueError("model and ref_model are the same object. Leave ref_model out to train against a copy.")
        if ref_model is not None and not args.uses_reference():
            raise ValueError(f"loss_type={args.loss_type} uses no reference. Leave out ref_model.")
        self._given_ref_model = ref_model
        self._preprocessor = Preprocessor(args.as_chat)
        self._cache: ReferenceLogprobCache | None = None
        self._eval_responses: list[Responses] | None = None
        # The empty module keeps TRL from creating a reference of its own.
        super().__init__(model, ref_model or nn.Module(), args, *more_args, **kwargs)
        if self._reference.kind == "columns":
            self._map_datasets(self._precompute_ref_logps)
        self.precompute_ref_logps = False  # From here on, each batch shows whether it has the columns.
        if args.label_smoothing and not any(map(args.get_label_smoothing, args.loss_type)):
            self._warn(f"label_smoothing={args.label_smoothing} has no effect on loss_type={args.loss_type}.")
        names = list_metric_names(has_aux_loss=self.aux_loss_enabled, has_head_stats=not self._head.eight_bit)
        self._accumulators = {mode: MetricsAccumulator(self.accelerator, names) for mode in ("train", "eval")}
        self._unlogged_tokens = torch.zeros((), dtype=torch.long, device=self.accelerator.device)

    def _warn(self, message: str) -> None:
        if self.is_world_process_zero():
            logger.warning(message)

    def _set_up_policy(self) -> None:
        self._preprocessor.validate_images(self.train_dataset, self.eval_dataset)  # before any column is validated
        if self.args.eight_bit:
            # The reference must take the same path as the policy, or equal weights would give nonzero rewards.
            if self.use_weighting or any(
                each.requires_grad for each in self.model.get_output_embeddings().parameters()
            ):
                self._warn("eight_bit=True has no effect with a trainable lm-head or with use_weighting=True.")
            else:
                self._head = self._head._replace(stats=(), eight_bit=True)  # That path computes no statistics.
        super()._set_up_policy()

    # The reference

    def _uses_reference(self) -> bool:
        return self.args.uses_reference()

    def _create_reference(self, ref_model: nn.Module | None, *, needs_model: bool) -> ReferencePolicy:
        ref_model, has_columns, has_stream_without_columns = vars(self).pop("_given_ref_model"), {}, False

        def validate(dataset: Any, name: str, _: int) -> Any:
            nonlocal has_stream_without_columns
            has_columns[id(dataset)] = is_scored = has_reference_columns(dataset)
            has_stream_without_columns |= not is_scored and not isinstance(dataset, Dataset)
            return self._validate_columns(dataset, name, ref_model is not None) if is_scored else dataset

        if self._uses_reference():
            train_dataset = self.train_dataset
            self._map_datasets(validate)
            if has_columns[id(train_dataset)]:
                self._column_summary, needs_model = summarize_columns(train_dataset), False
        return super()._create_reference(ref_model, needs_model=needs_model or has_stream_without_columns)

    def _validate_columns(self, dataset: Any, name: str, has_ref_model: bool) -> Any:
        if has_ref_model or self.args.sync_ref_model:
            conflict = "ref_model would be ignored in favor of" if has_ref_model else "sync_ref_model cannot change"
            raise ValueError(
                f"{conflict} the reference columns of the {name} data set. "
                f"Leave it out, or remove {' and '.join(REFERENCE_COLUMNS)}."
            )
        return ColumnValidator(self.data_collator, self.ld_alpha, name).validate(dataset)

    def _complete_columns(self, dataset: Any, name: str) -> Any:
        """Validate the reference columns of a data set that is passed after construction, or add precomputed ones."""
        if not self._uses_reference():
            return dataset
        has_columns = has_reference_columns(dataset)
        if has_columns and not self._reference.is_model_given:
            return self._validate_columns(dataset, name, False)
        known = PairPrecomputer(self._reference, self._build_runner(), self.ld_alpha).look_up_columns(dataset)
        if has_columns and (known is None or summarize_columns(known) != summarize_columns(dataset)):
            return self._validate_columns(dataset, name, True)  # which raises
        return dataset if known is None else known

    def _add_reference_columns(self, dataset: Any, name: str, batch_size: int) -> Any:
        if has_reference_columns(dataset):
            return dataset
        if not isinstance(dataset, Dataset):
            raise ValueError(f"precompute_ref_log_probs needs a Dataset, and the {name} data set is a stream.")
        precomputer = PairPrecomputer(self._reference, self._build_runner(), self.ld_alpha)
        return precomputer.add_columns(
            dataset, name, batch_size, partial(self._compute_logps, self._get_precompute_model())
        )

    def _get_reference_logps(self, batch: Batch) -> Tensor | None:
        """Return [2B] log-probabilities from the batch's columns, the cache or a pass, or None without a reference."""
        if self._reference.kind == "none":
            return None
        if REFERENCE_COLUMNS[0] in batch:
            return to_device(torch.cat([batch[name] for name in REFERENCE_COLUMNS]), self.accelerator.device)
        cache = self._get_active_cache()
        return self._run_reference(batch) if cache is None else cache.get(batch, self._run_reference)

    def _run_reference(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            return self._compute_logps(self.ref_model or ReferenceView(self._reference), batch)

    def compute_ref_log_probs(self, model: nn.Module, inputs: Batch) -> tuple[Tensor, ...]:
        """Implement TRL's method. The trainer knows its reference, so `model` is not used."""
        if (logps := self._get_reference_logps(inputs)) is None:
            raise ValueError(f"loss_type={self.loss_types} uses no reference.")
        return logps.chunk(2)

    def _should_cache_reference(self) -> bool:
        """Decide alike on every rank.

        A pair's sum rounds differently in another microbatch. That shows below float32, or if the policy stays still.
        """
        args, step, reference = self.args, self._fast_step, self._reference
        if step is None or step.rows is None or args.sync_ref_model or not args.learning_rate:
            return False
        if (
            reference.kind in ("none", "columns")
            or self.state.num_train_epochs < 2
            or not has_length(self.train_dataset)
        ):
            return False
        dtypes = {unwrap_model(model).dtype for model in (self.model, reference.model) if model is not None}
        is_precise = self.accelerator.mixed_precision == "no" and dtypes <= {torch.float32, torch.float64}
        return bool(is_precise or args.fast_step)

    def _get_active_cache(self) -> ReferenceLogprobCache | None:
        """Return the cache for a regrouped training batch. A sharded reference needs every rank to run it."""
        step = self._fast_step
        if self._cache is None or step is None or not self.model.training:
            return None
        return None if step.fallback_reason or step.distributed.is_sharded else self._cache

    # Scoring

    def prepare_pairs(
        self, dataset: Dataset | IterableDataset, name: str, keep_all: bool = False
    ) -> Dataset | IterableDataset:
        """Add the token columns. With `keep_all`, keep the pairs whose prompt fills `max_length`."""
        return self._preprocessor.prepare_pairs(dataset, self.processing_class, self.args, name, keep_all)

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        return self._preprocessor.prepare_pairs(dataset, processing_class, args, dataset_name)

    def score(self, dataset: Dataset | IterableDataset, batch_size: int | None = None) -> Dataset:
        """Return the data set, whole and in order, with more columns. On several processes, all must call it.

        The columns are `chosen_logps`, `ref_chosen_logps`, `chosen_rewards` and `chosen_tokens`, the same four for
        `rejected`, `token_hash`, and `ld_alpha` if that is set. A trainer that is given the result uses its two `ref_`
        columns as the reference. A reference-free loss leaves those two out.

        Args:
            dataset: pairs in any form that the trainer takes.
            batch_size: pairs in a forward pass on each process. By default, `per_device_eval_batch_size`.
        """
        batch_size = self.args.per_device_eval_batch_size if batch_size is None else batch_size
        check_positive_int("batch_size", batch_size)
        if isinstance(dataset, IterableDataset):
            dataset = materialize_stream(dataset)
        if not isinstance(dataset, Dataset):
            raise TypeError(f"score takes one Dataset or IterableDataset, not a {type(dataset).__name__}")
        pairs = dataset if self._is_vision_dataset else self.prepare_pairs(dataset, "scored", keep_all=True)
        pairs = self._complete_columns(pairs, "scored")
        prepare_policy(self)
        runner = self._build_runner()
        with self._run_scope():
            scores = runner.map_batches(pairs, batch_size, self._score_batch, "Scoring")
        hashes = [token_hash for batch in runner.iterate_batches(pairs) for token_hash in hash_pairs(batch)]
        return add_score_columns(dataset, scores, hashes, self.ld_alpha)

    def _score_batch(self, batch: Batch) -> Tensor:
        logps, ref_logps = self._compute_logps(self.model, batch), self._get_reference_logps(batch)
        token_counts = count_scored_tokens(batch["completion_mask"])
        rewards = self._build_preference_loss().compute_rewards(logps, ref_logps, token_counts)
        return torch.cat([token_counts, logps, rewards, *([] if ref_logps is None else [ref_logps])])

    def _build_runner(self) -> DatasetRunner:
        return DatasetRunner(
            self.accelerator,
            self.args,
            self.model,
            MarkingCollator(self.data_collator),
            self._remove_unused_columns,
            self._prepare_inputs,
            self._tp_size,
        )

    def _compute_logps(self, model: nn.Module, batch: Batch) -> Tensor:
        """Compute each response's log-probability, [2B]."""
        with self.accelerator.autocast():  # Before `train`, nothing else gives the policy its mixed precision.
            outputs = model(**_build_model_inputs(batch), fused_lm_head=self._head._replace(stats=()))
        log_probs = _drop_virtual_tokens(outputs.log_probs, batch)
        return sum_logprobs(log_probs, to_device(batch["completion_mask"], log_probs.device), self.ld_alpha)

    # The fast step's hooks

    def _grouping(self) -> Rows | str:
        if coupled := self._list_coupled_losses():
            return f"the {coupled[0]} loss couples a batch's pairs"
        if self.aux_loss_enabled:
            return "a router loss couples a batch's pairs"
        return Pairs() if self.args.disable_dropout else "dropout would draw other numbers"

    def _probe(self, **inputs: Tensor) -> None:
        with self.accelerator.autocast():
            self.model(**inputs, use_cache=False, fused_lm_head=self._head)

    def _snapshot_metrics(self) -> Callable[[], None]:
        restore_others = super()._snapshot_metrics()
        sums, token_count = self._accumulators["train"].sums.clone(), self._unlogged_tokens.clone()

        def restore() -> None:
            restore_others()
            self._accumulators["train"].sums.copy_(sums)
            self._unlogged_tokens.copy_(token_count)

        return restore

    # The loss

    def _list_coupled_losses(self) -> list[str]:
        return sorted(name for name in self.loss_types if not LOSS_TYPES[name].is_separable)

    def _build_preference_loss(self) -> PreferenceLoss:
        """Read the trainer's current attributes, which a callback may schedule."""
        return PreferenceLoss(self.args, self.loss_types, self.loss_weights, self.beta)

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor | tuple[Tensor, Any]:
        """Compute the batch's mean loss, times its pair count over that of the update's mean batch, if one is given.

        transformers averages over an update's batches and ranks, and that then gives every pair the same weight.
        """
        update = num_items_in_batch if isinstance(num_items_in_batch, UpdateSize) else None
        return super().compute_loss(model, {**inputs, UPDATE_SIZE: update}, return_outputs)

    def _compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool) -> Tensor | tuple[Tensor, Any]:
        batch = dict(inputs)
        update: UpdateSize | None = batch.pop(UPDATE_SIZE, None)
        if REFERENCE_COLUMNS[0] not in batch and (cache := self._get_active_cache()) is not None:
            cache.check_reference(self.model if self._reference.shares_policy else self.ref_model)
        router_options = {"output_router_logits": True} if self.aux_loss_enabled else {}
        with self.accelerator.autocast():
            outputs = model(**_build_model_inputs(batch), **router_options, fused_lm_head=self._head)
        ref_logps = self._get_reference_logps(batch)

        # A batch of repeats keeps one pair, at a weight of 0, because its backward pass must run too.
        pair_count = count_pairs(batch)
        select = partial(select_first_pairs, pairs=max(pair_count, 1))
        names = ("log_probs", *self._head.stats)
        tokens = {name: select(_drop_virtual_tokens(getattr(outputs, name), batch)) for name in names}
        mask = to_device(select(batch["completion_mask"]), tokens["log_probs"].device)
        ref_logps = None if ref_logps is None else select(ref_logps)
        responses = Responses(mask, tokens["log_probs"], tokens.get("log_sum_sq_probs"), ref_logps)

        terms = self._compute_terms(responses, update)
        if self.aux_loss_enabled:
            terms["aux_loss"] = outputs.aux_loss
        if pair_count:
            self._record_metrics(batch, responses, tokens, terms, update)
        loss = self._sum_terms(terms)
        if update is not None:
            loss = loss * (pair_count * update.batch_count / update.pair_count)
        if not return_outputs:
            return loss
        with torch.no_grad(), self.accelerator.autocast():  # The fused head built no logits.
            return loss, model(**get_model_inputs(batch))

    def _compute_terms(self, responses: Responses, update: UpdateSize | None) -> dict[str, Tensor]:
        imitation = sft_loss(
            responses.log_probs.chunk(2)[0].sum(dim=1),
            count_scored_tokens(responses.completion_mask).chunk(2)[0],
            beta=self.beta,
            eta=self.args.eta,
            sft_reduction=self.args.sft_reduction,
            mean_count=None if update is None else update.chosen_token_count / update.pair_count,
        )
        return {"preference_loss": self._build_preference_loss().compute_mean(responses), "sft_loss": imitation}

    def _sum_terms(self, terms: dict[str, Any]) -> Any:
        loss = terms["preference_loss"] + terms["sft_loss"]
        return loss + self.router_aux_loss_coef * terms["aux_loss"] if self.aux_loss_enabled else loss

    # Metrics

    @torch.no_grad()
    def _record_metrics(
        self,
        batch: Batch,
        responses: Responses,
        stats: dict[str, Tensor],
        terms: dict[str, Tensor],
        update: UpdateSize | None,
    ) -> None:
        mask = responses.completion_mask
        logps = sum_logprobs(responses.log_probs, mask, self.ld_alpha)
        rewards = self._build_preference_loss().compute_rewards(logps, responses.ref_logps, count_scored_tokens(mask))
        ratios = compute_response_ratios(responses, logps, rewards, stats)
        (_, pair_count), (_, chosen_token_count) = ratios["logps/chosen"], ratios["nll_loss"]
        # Updates count equally in the terms, as they do in the `loss` that transformers logs.
        weights = dict.fromkeys(terms, pair_count if update is None else pair_count / update.pair_count)
        if update is None and self.args.sft_reduction == "token_mean":
            weights["sft_loss"] = chosen_token_count
        ratios |= {name: (term * weights[name], weights[name]) for name, term in terms.items()}
        self._accumulators["train" if self.model.training else "eval"].add(ratios)
        if self.model.training:
            self._unlogged_tokens += select_first_pairs(batch["attention_mask"], count_pairs(batch)).sum()
        elif self._eval_responses is not None:
            self._eval_responses.append(responses.move_to_host())

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # Only transformers' own entries, which every rank logs. A callback may log from one rank alone.
        if logs.keys() >= {"loss", "learning_rate"} or logs.keys() >= {"train_loss", "train_runtime"}:
            logs.update(self._flush_metrics("train"))
        super().log(logs, start_time)

    def _flush_metrics(self, mode: str) -> dict[str, float]:
        metrics = self._accumulators[mode].flush()
        return metrics and metrics | {"num_tokens": float(self._count_tokens())}

    def _count_tokens(self) -> int:
        self._total_train_tokens += int(self.accelerator.gather(self._unlogged_tokens).sum()) // self._tp_size
        self._unlogged_tokens.zero_()
        return self._total_train_tokens

    def _clear_unlogged_metrics(self) -> None:
        super()._clear_unlogged_metrics()
        self._accumulators["train"].clear()
        self._unlogged_tokens.zero_()
        self._cache = None  # It belongs to one run too.

    # Data loaders

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        columns = [*self._signature_columns, *REFERENCE_COLUMNS, IS_REPEAT]
        self._signature_columns: Any = extend_signature_columns(columns, self._is_vision_dataset)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> DataLoader:
        # Dispatching slices one rank's batch by rows, which would separate a pair's responses.
        self.accelerator.dataloader_config.dispatch_batches = False
        if (
            isinstance(dataset, torch.utils.data.IterableDataset)
            and not is_training
            and self.accelerator.num_processes > 1
        ):
            dataset = PaddedStream(dataset)  # Split by files, the ranks would have different numbers of batches.
        collator, self.data_collator = self.data_collator, MarkingCollator(self.data_collator)
        try:
            with patch_attribute(self.args, "dataloader_drop_last", self.args.dataloader_drop_last and is_training):
                loader = super()._get_dataloader(
                    dataset, description, batch_size, sampler_fn, is_training, dataloader_key
                )
        finally:
            self.data_collator = collator
        pad_sharded_stream(loader)
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        if eval_dataset is None or eval_dataset is self.eval_dataset or isinstance(eval_dataset, str):
            return super().get_eval_dataloader(eval_dataset)
        # With persistent workers, transformers would return the loader of the first data set that it evaluated.
        pairs = self._complete_columns(eval_dataset, "eval")
        return self._get_dataloader(pairs, "Evaluation", self.args.eval_batch_size, self._get_eval_sampler)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        pairs = test_dataset if self._is_vision_dataset else self.prepare_pairs(test_dataset, "test")
        return super().get_test_dataloader(self._complete_columns(pairs, "test"))

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """Return one update's batches and, as their `num_items_in_batch`, its `UpdateSize`."""
        epoch = int(self.state.epoch or 0)
        if self._cache is not None:
            self._cache.begin_update(epoch)
        elif self._should_cache_reference():
            self._cache = ReferenceLogprobCache(self._reference, len(self.train_dataset), epoch)
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        if not batches:
            return batches, None
        batches[-1] = mark_repeats(batches[-1], self.accelerator)
        return batches, measure_update(batches, self.accelerator)

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        # Under DeepSpeed, transformers rounds all floats to the model's dtype.
        exact = {name: inputs[name].to(self.args.device) for name in REFERENCE_COLUMNS if name in inputs}
        return {**super()._prepare_inputs(inputs), **exact}

    # Evaluation

    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        batch = mark_repeats(inputs, self.accelerator)
        self.gather_function = partial(gather_rows, self.accelerator, batch)
        return super().prediction_step(model, batch, *args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Evaluate, with the metrics of the whole data set as one batch."""
        self._accumulators["eval"].clear()
        self._metrics["eval"].clear()  # a subclass's own
        if self.is_fsdp_enabled:
            prepare_policy(self)
        responses: list[Responses] | None = [] if self._list_coupled_losses() else None
        with patch_attribute(self, "_eval_responses", responses):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        if metrics := self._flush_metrics("eval"):
            if responses is not None:
                all_responses = concatenate_responses(gather_object(responses))
                metrics["preference_loss"] = self._build_preference_loss().compute_mean(all_responses).item()
            metrics["loss"] = self._sum_terms(metrics)
        prefixed = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        return output._replace(metrics={**(output.metrics or {}), **prefixed})


def _build_model_inputs(batch: Batch) -> Batch:
    return get_model_inputs(batch) | {"labels": batch["input_ids"].masked_fill(batch["completion_mask"] == 0, -100)}


def _drop_virtual_tokens(values: Tensor, batch: Batch) -> Tensor:
    """Slice per-token results to [2B, T - 1]. Prompt tuning prepends virtual tokens."""
    return values[:, values.shape[1] + 1 - batch["input_ids"].shape[1] :]

"""TRL's trainers with `FusedMixin`. They take TRL's arguments and TRL's configs."""

from typing import Any

import trl

from .data import (
    Preprocessor,
    PromptTokenizer,
    convert_sharegpt_arguments,
    extend_signature_columns,
    make_collator_property,
)
from .fused.kto import fix_image_collator
from .fused.mixin import FusedMixin


class SFTTrainer(FusedMixin, trl.SFTTrainer):
    """`trl.SFTTrainer`, without padding and without logits."""

    data_collator = make_collator_property()

    def __init__(self, *args: Any, as_chat: bool | None = None, **kwargs: Any) -> None:
        self._preprocessor = Preprocessor(as_chat)
        args, kwargs = convert_sharegpt_arguments(args, kwargs)
        super().__init__(*args, **kwargs)
        self._preprocessor.validate_images(self.train_dataset, self.eval_dataset)

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, formatting_func: Any, dataset_name: str
    ) -> Any:
        if formatting_func is None:
            settings = self.chat_template, self.completion_only_loss
            dataset = self._preprocessor.tokenize_sft(dataset, processing_class, args, dataset_name, *settings)
        return super()._prepare_dataset(dataset, processing_class, args, packing, formatting_func, dataset_name)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: Any = extend_signature_columns(self._signature_columns, self._is_vision_dataset)


class KTOTrainer(FusedMixin, trl.KTOTrainer):
    """`trl.KTOTrainer`, without padding and without logits."""

    data_collator = make_collator_property()

    def __init__(self, *args: Any, as_chat: bool | None = None, **kwargs: Any) -> None:
        self._preprocessor = Preprocessor(as_chat)
        super().__init__(*args, **kwargs)
        self._preprocessor.validate_images(self.train_dataset, self.eval_dataset)
        if (vision := self._preprocessor.vision_collator) is not None:
            vision.collator = fix_image_collator(vision.collator, map(vision.convert_row, self.train_dataset))

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        prepared = self._preprocessor.prepare_kto(dataset, processing_class, args, dataset_name)
        return self._arrange_kto_rows(prepared, args, dataset_name)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: Any = extend_signature_columns(self._signature_columns, self._is_vision_dataset)


class GRPOTrainer(FusedMixin, trl.GRPOTrainer):
    """`trl.GRPOTrainer`, which runs a prompt once for all its responses. Generation is TRL's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        args, kwargs = convert_sharegpt_arguments(args, kwargs)
        super().__init__(*args, **kwargs)
        self._prompt_tokenizer = PromptTokenizer(
            self.processing_class,
            self.args,
            self.train_dataset,
            self.eval_dataset,
            self.chat_template,
            bool(self.tools),
        )

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        inputs = self._prompt_tokenizer.normalize_batch(inputs, self.model.training)
        return super()._generate_and_score_completions(inputs)

    def _tokenize_prompts(self, prompts: list) -> Any:
        return self._prompt_tokenizer.tokenize_prompts(prompts, super()._tokenize_prompts)


class RLOOTrainer(FusedMixin, trl.RLOOTrainer):
    """`trl.RLOOTrainer`, which runs a prompt once for all its responses. Generation is TRL's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        args, kwargs = convert_sharegpt_arguments(args, kwargs)
        super().__init__(*args, **kwargs)
        self._prompt_tokenizer = PromptTokenizer(
            self.processing_class, self.args, self.train_dataset, self.eval_dataset
        )

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        inputs = self._prompt_tokenizer.normalize_batch(inputs, self.model.training)
        return super()._generate_and_score_completions(inputs)

    def _tokenize_prompts(self, prompts: list) -> Any:
        return self._prompt_tokenizer.tokenize_prompts(prompts, super()._tokenize_prompts)

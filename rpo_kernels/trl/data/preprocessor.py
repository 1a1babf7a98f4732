"""Connect a trainer to this package through one object that the trainer owns."""

from typing import Any

from datasets import Dataset
from transformers import Trainer
from trl import DPOConfig, KTOConfig, SFTConfig
from trl.trainer.dpo_trainer import DataCollatorForPreference, DataCollatorForVisionPreference
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference, DataCollatorForVisionUnpairedPreference
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling
from trl.trainer.utils import global_then_local_main_first

from . import kto
from .collator import PairCollator, UnpairedCollator
from .columns import AnyDataset
from .loading import validate_as_chat
from .mapping import CONTEXT_COLUMNS, TEXT_FIELDS, DatasetTokenizer, NoticeLog, resolve_as_chat
from .preparation import prepare_pairs
from .sft import tokenize_sft_dataset
from .truncation import Truncation
from .validation import validate_datasets
from .vision import VisionCollator

TEXT_COLLATORS = {DataCollatorForPreference: PairCollator, DataCollatorForUnpairedPreference: UnpairedCollator}
VISION_COLLATORS = (
    DataCollatorForVisionPreference,
    DataCollatorForVisionUnpairedPreference,
    DataCollatorForVisionLanguageModeling,
)


class Preprocessor:
    """Prepare a trainer's data sets and collator. Each notice is logged once, on the main process."""

    def __init__(self, as_chat: bool | None = None, *, is_quiet: bool = False) -> None:
        validate_as_chat(as_chat)
        self.as_chat, self.is_quiet, self.notice_log = as_chat, is_quiet, NoticeLog()
        self.vision_collator: VisionCollator | None = None

    def prepare_pairs(
        self, dataset: AnyDataset, processing_class: Any, args: DPOConfig, name: str, keep_all: bool = False
    ) -> AnyDataset:
        self.notice_log.is_enabled = args.process_index == 0 and not self.is_quiet
        with global_then_local_main_first():
            prepared, report = prepare_pairs(
                dataset,
                processing_class,
                Truncation(args.max_length, args.truncation_mode),
                name=name,
                as_chat=self.as_chat,
                keep_all=keep_all,
                num_proc=args.dataset_num_proc,
                notice_log=self.notice_log,
            )
        self.notice_log.log_once(report)
        return prepared

    def tokenize_sft(
        self,
        dataset: AnyDataset,
        processing_class: Any,
        args: SFTConfig,
        name: str,
        chat_template: str | None,
        completion_only: bool,
    ) -> AnyDataset:
        """Add `input_ids` and `labels`, after which `trl.SFTTrainer._prepare_dataset` skips its tokenization."""
        tokenizer = self.build_tokenizer(processing_class, args, name, chat_template)
        with global_then_local_main_first():
            return tokenize_sft_dataset(
                dataset, tokenizer, args.dataset_text_field, completion_only, args.assistant_only_loss
            )

    def prepare_kto(self, dataset: AnyDataset, processing_class: Any, args: KTOConfig, name: str) -> AnyDataset:
        """Replace `trl.KTOTrainer._prepare_dataset`, except for the KL columns."""
        with global_then_local_main_first():
            dataset = kto.tokenize_kto_dataset(dataset, self.build_tokenizer(processing_class, args, name))
            dataset = kto.drop_long_prompts(dataset, args.max_length)
            if name == "train" and isinstance(dataset, Dataset):
                dataset = dataset.shuffle(seed=args.seed)
                weights = args.desirable_weight, args.undesirable_weight
                self.notice_log.log_once(kto.describe_label_imbalance(dataset, *weights))
            return dataset

    def build_tokenizer(
        self, processing_class: Any, args: SFTConfig | KTOConfig, name: str, chat_template: str | None = None
    ) -> DatasetTokenizer:
        self.notice_log.is_enabled = args.process_index == 0 and not self.is_quiet
        return DatasetTokenizer(
            processing_class, name, self.as_chat, chat_template, args.dataset_num_proc, self.notice_log
        )

    def validate_images(self, train_dataset: AnyDataset, eval_dataset: Any) -> None:
        """Validate data sets with images now. Their collator would otherwise raise an error during training."""
        if (collator := self.vision_collator) is not None:
            collator.set_as_chat(resolve_as_chat(self.as_chat, train_dataset))
            validate_datasets(lambda row, _: collator.convert_row(row), train_dataset, eval_dataset)

    def replace_collator(self, collator: Any) -> Any:
        """Return this package's replacement for one of TRL's collators. Any other collator is returned unchanged."""
        if type(collator) in VISION_COLLATORS:
            self.vision_collator = VisionCollator(collator, self.as_chat, self.notice_log)
            return self.vision_collator
        return TEXT_COLLATORS[type(collator)](**vars(collator)) if type(collator) in TEXT_COLLATORS else collator


def make_collator_property() -> Any:
    """Make `data_collator` for a trainer with a `_preprocessor`. TRL's constructors create and use it with no hook."""

    def set_collator(trainer: Trainer, collator: Any) -> None:
        vars(trainer)["_data_collator"] = vars(trainer)["_preprocessor"].replace_collator(collator)

    return property(lambda trainer: trainer._data_collator, set_collator)


def extend_signature_columns(columns: list[str], is_vision: bool) -> list[str]:
    """Add the columns that this package's collators read, so that `remove_unused_columns` keeps them."""
    extra = sorted(TEXT_FIELDS) if is_vision else [*CONTEXT_COLUMNS, "KL_completion_context"]
    return list(dict.fromkeys([*columns, *extra]))

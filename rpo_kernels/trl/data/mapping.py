"""Map a tokenization over the rows of a data set or a stream."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset, Features, IterableDataset, List, Value

from .caching import compute_fingerprint
from .columns import (
    BATCH_SIZE,
    AnyDataset,
    get_features,
    has_transform,
    join_columns,
    restore_row,
    select_input_columns,
    split_batch,
)
from .errors import DataError, locate_errors
from .layouts import ID_COLUMNS, KNOWN_FIELDS, canonicalize_fields
from .loading import PLAIN_TEXT_DESCRIPTION
from .messages import Row
from .tokens import ExampleTokenizer, RenderedExample, TokenizedExample

logger = logging.getLogger(__name__)

IDS_FEATURE, SPANS_FEATURE = List(Value("int32")), List(List(Value("int32")))
CONTEXT_COLUMNS = ("chosen_context", "rejected_context", "completion_context")
NOTICES_COLUMN = "tokenization_notices"
TEXT_FIELDS = frozenset((*KNOWN_FIELDS, "completion"))
INPUT_FIELDS = frozenset((*TEXT_FIELDS, *ID_COLUMNS, *CONTEXT_COLUMNS, "completion_ids"))


@dataclass
class NoticeLog:
    """Log each message once, and only if `is_enabled`."""

    is_enabled: bool = True
    messages: set[str] = field(default_factory=set)

    def log_once(self, *messages: str | None) -> None:
        for message in messages:
            if message and message not in self.messages and self.is_enabled:
                self.messages.add(message)
                logger.warning(message)


@dataclass(frozen=True)
class RowFormat:
    """Describe how one trainer's rows are tokenized.

    Attributes:
        unit: the name of a row in error messages.
        features: the columns that `build_columns` returns.
        render_row: returns the examples in a row, which are none if it is tokenized already.
        build_columns: returns a row's new columns, given its tokenized examples.
    """

    unit: str
    features: Features
    render_row: Callable[[ExampleTokenizer, Row], list[RenderedExample]]
    build_columns: Callable[[Row, list[TokenizedExample]], dict[str, Any]]


@dataclass(frozen=True)
class BatchTokenizer:
    tokenizer: ExampleTokenizer
    row_format: RowFormat
    source: str
    input_features: Features | None
    notice_log: NoticeLog | None  # If None, the notices are returned as a column, which is cached with the tokens.

    def __call__(self, batch: Mapping[str, list], indices: list[int]) -> dict[str, list]:
        rows, examples = [], []
        for row, index in zip(split_batch(batch), indices, strict=True):
            with locate_errors(self.source, index, self.row_format.unit):
                rows.append(canonicalize_fields(restore_row(row, self.input_features, TEXT_FIELDS)))
                examples.append(self.row_format.render_row(self.tokenizer, rows[-1]))
        tokenized = iter(self.tokenizer.tokenize_examples([example for group in examples for example in group]))
        groups = [[next(tokenized) for _ in group] for group in examples]
        outputs = [self.row_format.build_columns(row, group) for row, group in zip(rows, groups, strict=True)]
        columns = {name: [output[name] for output in outputs] for name in self.row_format.features}
        notices = [[notice for example in group for notice in example.notices] for group in groups]
        if self.notice_log is None:
            return columns | {NOTICES_COLUMN: notices}
        self.notice_log.log_once(*(notice for group in notices for notice in group))
        return columns


@dataclass(frozen=True)
class DatasetTokenizer:
    """Add token columns to a data set, given a tokenizer or processor and no model."""

    processing_class: Any
    name: str
    as_chat: bool | None = None
    chat_template: str | None = None
    num_proc: int | None = None
    notice_log: NoticeLog = field(default_factory=NoticeLog)

    def add_columns(self, dataset: AnyDataset, row_format: RowFormat) -> AnyDataset:
        """Add the columns of `row_format`, and leave the others unchanged."""
        source, as_chat = f"{self.name} data set", resolve_as_chat(self.as_chat, dataset)
        if not has_transform(dataset):
            dataset = dataset.with_format(None)
        tokenizer = ExampleTokenizer(self.processing_class, as_chat, self.chat_template)
        options = {"with_indices": True, "batched": True, "batch_size": BATCH_SIZE}
        if isinstance(dataset, IterableDataset):
            return dataset.map(
                BatchTokenizer(tokenizer, row_format, source, dataset.features, self.notice_log), **options
            )
        inputs = select_input_columns(dataset, INPUT_FIELDS)
        settings = (self.processing_class, as_chat, self.chat_template, row_format)
        columns = inputs.map(
            BatchTokenizer(tokenizer, row_format, source, get_features(dataset), None),
            remove_columns=inputs.column_names,
            features=Features(row_format.features | {NOTICES_COLUMN: List(Value("string"))}),
            num_proc=self.num_proc,
            new_fingerprint=compute_fingerprint(inputs._fingerprint, settings),
            desc=f"Tokenizing the {source}",
            **options,
        ).with_format(None)
        self.notice_log.log_once(*collect_notices(columns))
        return join_columns(dataset, columns.remove_columns(NOTICES_COLUMN))

    def get_first_row(self, dataset: AnyDataset) -> Row:
        if isinstance(dataset, dict):
            raise DataError(f"The {self.name} data set has the splits {list(dataset)}. Pass one of them.")
        row = next(iter(dataset if has_transform(dataset) else dataset.with_format(None)), None)
        if row is None:
            raise DataError(f"The {self.name} data set has no rows.")
        return row


def resolve_as_chat(as_chat: bool | None, dataset: AnyDataset) -> bool | None:
    return False if as_chat is None and PLAIN_TEXT_DESCRIPTION in (dataset.info.description or "") else as_chat


def collect_notices(columns: Dataset) -> list[str]:
    return list(
        dict.fromkeys(notice for row in columns.select_columns(NOTICES_COLUMN)[:][NOTICES_COLUMN] for notice in row)
    )

"""Add the token columns to preference pairs, and drop the pairs whose prompt fills `max_length`."""

from collections import Counter
from functools import partial
from itertools import islice
from typing import Any

from datasets import Features, IterableDataset, Value

from .columns import AnyDataset
from .examples import Example
from .layouts import ID_COLUMNS, is_tokenized
from .mapping import IDS_FEATURE, SPANS_FEATURE, DatasetTokenizer, NoticeLog, RowFormat
from .messages import Row
from .tokens import ExampleTokenizer, RenderedExample, TokenizedExample
from .truncation import Truncation, TruncationResult

TOKEN_COLUMNS = (*ID_COLUMNS, "chosen_context", "rejected_context")
RESULT_COLUMN = "truncation_result"
FEATURES = Features(
    {name: IDS_FEATURE if name in ID_COLUMNS else SPANS_FEATURE for name in TOKEN_COLUMNS}
    | {RESULT_COLUMN: Value("int8")}
)
STREAM_SAMPLE_SIZE = 1000


def prepare_pairs(
    dataset: AnyDataset,
    processing_class: Any,
    truncation: Truncation,
    *,
    name: str,
    as_chat: bool | None = None,
    keep_all: bool = False,
    num_proc: int | None = None,
    notice_log: NoticeLog | None = None,
) -> tuple[AnyDataset, str | None]:
    """Return the pairs with `TOKEN_COLUMNS`, and a report on what `max_length` does to them, if anything.

    Args:
        name: the data set's name in messages, such as "train".
        keep_all: keep the pairs whose prompt fills `max_length`.
        notice_log: the log that reports the use of a training variant of the chat template.
    """
    tokenizer = DatasetTokenizer(processing_class, name, as_chat, None, num_proc, notice_log or NoticeLog())
    tokenizer.get_first_row(dataset)
    prepared = tokenizer.add_columns(
        dataset, RowFormat("pair", FEATURES, render_pair, partial(build_columns, truncation))
    )
    if isinstance(prepared, IterableDataset):
        counts = Counter(row[RESULT_COLUMN] for row in islice(prepared, STREAM_SAMPLE_SIZE))
        description = f"the {'first ' * (counts.total() == STREAM_SAMPLE_SIZE)}{counts.total():,} {name} pairs"
        prepared = prepared if keep_all else prepared.filter(has_response_tokens)
        return prepared.remove_columns(RESULT_COLUMN), truncation.format_report(counts, description, keep_all)

    results = prepared.select_columns(RESULT_COLUMN)[:][RESULT_COLUMN]
    report = truncation.format_report(Counter(results), f"the {len(prepared):,} {name} pairs", keep_all)
    prepared = prepared.remove_columns(RESULT_COLUMN)
    if not keep_all and (too_long := TruncationResult.PROMPT_TOO_LONG) in results:
        prepared = prepared.select([index for index, result in enumerate(results) if result != too_long])
    return prepared, report


def read_pair_example(tokenizer: ExampleTokenizer, row: Row) -> Example:
    pair = tokenizer.reader.read_pair(row)
    prompt, *responses = pair.extract_prompt()
    if pair.prompt is not None:  # The text of an implicit prompt was joined by the user.
        tokenizer.validate_separator(Example(prompt, responses))
    return Example(prompt, responses)


def render_pair(tokenizer: ExampleTokenizer, row: Row) -> list[RenderedExample]:
    return [] if is_tokenized(row) else [tokenizer.render_example(read_pair_example(tokenizer, row), row)]


def build_columns(truncation: Truncation, row: Row, examples: list[TokenizedExample]) -> dict[str, Any]:
    values: list[Any] = [row.get(name) or [] for name in TOKEN_COLUMNS]
    for example in examples:
        values = [example.prompt_ids, *example.response_ids, *example.contexts]
    return dict(zip(TOKEN_COLUMNS, values, strict=True)) | {RESULT_COLUMN: int(truncation.classify_pair(*values[:3]))}


def has_response_tokens(row: Row) -> bool:
    return row[RESULT_COLUMN] != TruncationResult.PROMPT_TOO_LONG

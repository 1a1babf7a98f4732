"""Add `input_ids` and `labels` to the rows of SFT. TRL then truncates, packs and shuffles them."""

from functools import partial
from typing import Any

from datasets import Features

from .chat import Scoring
from .columns import AnyDataset, has_transform
from .errors import DataError
from .examples import CONVERSATION_FIELDS, Example, read_example
from .mapping import IDS_FEATURE, DatasetTokenizer, RowFormat
from .messages import Row, has_role
from .sharegpt import uses_text_field
from .tokens import ExampleTokenizer, RenderedExample, TokenizedExample

FEATURES = Features({"input_ids": IDS_FEATURE, "labels": IDS_FEATURE})
IGNORE_INDEX = -100


def tokenize_sft_dataset(
    dataset: AnyDataset, tokenizer: DatasetTokenizer, text_field: str, completion_only: bool, assistant_only: bool
) -> AnyDataset:
    """Tokenize conversations and prompt-completion rows. Any other data set is returned unchanged."""
    row = tokenizer.get_first_row(dataset)
    is_conversation = any(isinstance(row.get(name), list) for name in CONVERSATION_FIELDS)
    if has_transform(dataset) or "input_ids" in row or not (is_conversation or row.keys() >= {"prompt", "completion"}):
        return dataset
    if uses_text_field(row, text_field):
        return dataset
    render = partial(render_row, completion_only, assistant_only)
    build = partial(build_columns, completion_only, assistant_only)
    return tokenizer.add_columns(dataset, RowFormat("row", FEATURES, render, build))


def render_row(
    completion_only: bool, assistant_only: bool, tokenizer: ExampleTokenizer, row: Row
) -> list[RenderedExample]:
    example = read_example(row, tokenizer.reader)
    tokenizer.validate_separator(example)
    if isinstance(example.prompt, list) and not completion_only:
        example = Example([], [example.prompt + example.responses[0]])
    if isinstance(example.prompt, list) and assistant_only and not has_role(example.responses[0], "assistant"):
        raise DataError("assistant_only_loss=True, and the row has no assistant message to score.")
    return [tokenizer.render_example(example, row, Scoring.GENERATION_TAGS if assistant_only else Scoring.ALL_ROLES)]


def build_columns(
    completion_only: bool, assistant_only: bool, row: Row, examples: list[TokenizedExample]
) -> dict[str, Any]:
    ((prompt_ids, (response_ids,), (context,), _),) = examples
    if not (completion_only or assistant_only):
        return dict.fromkeys(FEATURES, prompt_ids + response_ids)
    labels = list(response_ids)
    for start, end in context:
        labels[start:end] = [IGNORE_INDEX] * (end - start)
    return {"input_ids": prompt_ids + response_ids, "labels": [IGNORE_INDEX] * len(prompt_ids) + labels}

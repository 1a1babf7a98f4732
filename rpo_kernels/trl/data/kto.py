"""Prepare the rows of KTO, which has no entry point in TRL for rows that are tokenized already."""

from collections.abc import Mapping
from itertools import batched
from typing import Any

from datasets import Dataset, Features, IterableDataset, List, Value

from .columns import AnyDataset, join_columns
from .errors import DataError
from .examples import Example, read_labeled_example
from .layouts import RESPONSE_FIELDS, has_response_fields
from .mapping import IDS_FEATURE, SPANS_FEATURE, DatasetTokenizer, RowFormat
from .messages import Row, has_role, normalize_name
from .preparation import read_pair_example
from .tokens import ExampleTokenizer, RenderedExample, TokenizedExample

FEATURES = Features({"prompt_ids": IDS_FEATURE, "completion_ids": IDS_FEATURE, "completion_context": SPANS_FEATURE})
# TRL emits the chosen and then the rejected rows of each batch of this many pairs.
UNPAIR_BATCH_SIZE = 1000


def tokenize_kto_dataset(dataset: AnyDataset, tokenizer: DatasetTokenizer) -> AnyDataset:
    """Add the columns `FEATURES`. Each pair becomes two rows with a `label`."""
    row = tokenizer.get_first_row(dataset)
    if not has_response_fields(row):
        return tokenizer.add_columns(dataset, RowFormat("row", FEATURES, render_row, build_columns))
    features = Features({name: List(feature) for name, feature in FEATURES.items()})
    pairs = tokenizer.add_columns(dataset, RowFormat("pair", features, render_pair, build_pair_columns))
    responses = [name for name in row if has_response_field(name)]
    if isinstance(pairs, IterableDataset):
        return pairs.map(unpair_batch, batched=True, batch_size=UNPAIR_BATCH_SIZE, remove_columns=responses)
    tokens = pairs.select_columns(list(FEATURES)).map(
        unpair_batch, batched=True, batch_size=UNPAIR_BATCH_SIZE, features=Features(FEATURES | {"label": Value("bool")})
    )
    indices = [index for batch in batched(range(len(pairs)), UNPAIR_BATCH_SIZE) for index in batch * 2]
    return join_columns(pairs.remove_columns(responses).select(indices), tokens)


def has_response_field(name: str) -> bool:
    return any(normalize_name(name) in names for names in RESPONSE_FIELDS)


def render_row(tokenizer: ExampleTokenizer, row: Row) -> list[RenderedExample]:
    if row.get("completion") is None and row.get("completion_ids") is not None:
        return []
    example = read_labeled_example(row, tokenizer.reader)
    tokenizer.validate_separator(example)
    if isinstance(example.prompt, list) and not has_role(example.responses[0], "assistant"):
        raise DataError("'completion' has no message with the role 'assistant'.")
    return [tokenizer.render_example(example, row)]


def render_pair(tokenizer: ExampleTokenizer, row: Row) -> list[RenderedExample]:
    prompt, responses = read_pair_example(tokenizer, row)
    return [tokenizer.render_example(Example(prompt, [response]), row) for response in responses]


def build_columns(row: Row, examples: list[TokenizedExample]) -> dict[str, Any]:
    if not examples:
        return {name: row.get(name) or [] for name in FEATURES}
    ((prompt_ids, (completion_ids,), (context,), _),) = examples
    return dict(zip(FEATURES, (prompt_ids, completion_ids, context), strict=True))


def build_pair_columns(row: Row, examples: list[TokenizedExample]) -> dict[str, Any]:
    sides = [build_columns(row, [example]) for example in examples]
    return {name: [side[name] for side in sides] for name in FEATURES}


def unpair_batch(batch: Mapping[str, list]) -> dict[str, list]:
    columns = {name: values * 2 for name, values in batch.items() if not has_response_field(name)}
    columns |= {name: [sides[index] for index in (0, 1) for sides in batch[name]] for name in FEATURES}
    return columns | {"label": [label for label in (True, False) for _ in batch["prompt_ids"]]}


def drop_long_prompts(dataset: AnyDataset, max_length: int | None) -> AnyDataset:
    if max_length is None:
        return dataset
    return dataset.filter(lambda prompt_ids: len(prompt_ids) < max_length, input_columns="prompt_ids")


def describe_label_imbalance(dataset: Dataset, desirable_weight: float, undesirable_weight: float) -> str | None:
    """Return a warning if the weighted ratio of the labels is outside the KTO paper's range of 1 to 4/3."""
    desirable_count = sum(dataset.select_columns("label")[:]["label"])
    counts = max(desirable_count, 1), max(len(dataset) - desirable_count, 1)
    ratio = desirable_weight * counts[0] / (undesirable_weight * counts[1] or 1e-12)
    if counts[0] == counts[1] or 0.99 <= ratio <= 1.34:
        return None
    return (
        f"The train data set has {desirable_count:,} desirable and {len(dataset) - desirable_count:,} undesirable "
        f"rows, so their weighted ratio is {ratio:.2f}. Set desirable_weight or undesirable_weight so that it is "
        "between 1 and 1.33."
    )

"""Load preference pairs, validate them, and convert them to TRL's layout with an explicit prompt."""

import math
import os
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from datasets import Dataset, Features, IterableDataset

from .caching import compute_fingerprint
from .columns import AnyDataset, FeatureInferrer, can_store, encode_row, protect_numbers, protect_tool_calls
from .errors import DataError, convert_read_errors, locate_errors
from .examples import CONVERSATION_FIELDS
from .json_values import validate_value
from .layouts import (
    LAYOUT_FIELDS,
    REFERENCE_FIELDS,
    Pair,
    PairReader,
    get_canonical_names,
    has_response_fields,
    is_tokenized,
)
from .messages import TEMPLATE_FIELDS, Row, get_tools, read_messages, read_template_options
from .prompts import QUESTION_FIELDS
from .sources import Selection, select_rows

Source = str | os.PathLike[str]

CONVERTED_FIELDS = frozenset((*LAYOUT_FIELDS, *REFERENCE_FIELDS, *TEMPLATE_FIELDS))
STREAM_VALIDATION_ROWS = 100
REMOTE_SCHEMA_ROWS = 1000
# The description of a data set carries `as_chat=False` to the trainer without adding a column.
PLAIN_TEXT_DESCRIPTION = "Loaded with as_chat=False."


def load_pairs(
    source: Source | Sequence[Source],
    split: str,
    *,
    config: str | None = None,
    revision: str | None = None,
    streaming: bool = False,
    as_chat: bool | None = None,
) -> AnyDataset:
    """Load preference pairs with the columns `prompt`, `chosen` and `rejected`, and any other columns of the source.

    Args:
        source: A JSON, JSON Lines, CSV or Parquet file, a directory, a data set on the Hub, or a list of these.
        split: A split, which may be sliced and joined as in `"train[:80%]+test"`. A file is one split, of any name.
        config: The subset of a data set that has several.
        revision: The branch, tag or commit of a data set on the Hub.
        streaming: Return an `IterableDataset`. Its first pairs are validated now, and the rest as they are read.
        as_chat: True converts plain text to messages, False keeps it, and None leaves the choice to the trainer.

    Raises:
        DataError: A `ValueError` that names the pair and the cause, if the data is invalid or ambiguous.
    """
    validate_as_chat(as_chat)
    sources = [os.fspath(item) for item in ([source] if isinstance(source, str | os.PathLike) else source)]
    description = ", ".join(sources) or "The list of sources"
    selections = select_rows(sources, split, config, revision, streaming)
    return build_dataset(selections, RowConverter(PairReader(as_chat)), description, split, streaming)


def load_rows(
    source: str, split: str, *, config: str | None = None, streaming: bool = False, as_chat: bool | None = None
) -> AnyDataset:
    """Load pairs as `load_pairs` does, and the rows of SFT or KTO as they were written."""
    selections = select_rows([source], split, config, None, streaming)
    first_rows = islice(chain.from_iterable(selection.iterate_rows() for selection in selections), 1)
    has_pairs = any(has_response_fields(row) for _, _, row, _ in first_rows)
    converter = (RowConverter if has_pairs else UnpairedRowConverter)(PairReader(as_chat))
    return build_dataset(selections, converter, source, split, streaming)


def build_dataset(
    selections: list[Selection], converter: "RowConverter", description: str, split: str, streaming: bool
) -> AnyDataset:
    as_chat = converter.reader.as_chat
    features = converter.infer_features(selections, streaming)
    if not features:
        raise DataError(f"{description} is empty for split={split!r}.")
    # `datasets` shards a stream by the list among these arguments.
    arguments = {"selections": selections, "converter": converter, "features": features}
    if streaming:
        pairs = IterableDataset.from_generator(generate_rows, features, arguments)
    else:
        digests = [([shard.compute_digest() for shard in item.shards], item.start, item.stop) for item in selections]
        fingerprint = compute_fingerprint(digests, (as_chat, type(converter).__name__))
        with convert_read_errors(description):
            pairs = Dataset.from_generator(generate_rows, features, gen_kwargs=arguments, fingerprint=fingerprint)
    pairs.info.description = PLAIN_TEXT_DESCRIPTION if as_chat is False else ""
    return pairs


def validate_as_chat(as_chat: object) -> None:
    if not isinstance(as_chat, bool | None):
        raise TypeError(f"as_chat must be None, True or False, not {as_chat!r}.")


def generate_rows(selections: list[Selection], converter: "RowConverter", features: Features) -> Iterator[Row]:
    for name, index, row, _ in chain.from_iterable(selection.iterate_rows() for selection in selections):
        with locate_errors(name, index):
            converted = converter.convert_row(row)
            if "prompt" not in features and "prompt" in converted:
                prompt = converted.pop("prompt") or ""
                converted |= {side: prompt + converted[side] for side in ("chosen", "rejected")}
            elif converted.get("prompt", "") is None:
                converted |= Pair(None, converted["chosen"], converted["rejected"]).extract_prompt()._asdict()
            if converter.is_schema_partial:
                validate_schema(converted, features)
            encoded = encode_row(converted, features)
        yield encoded


def validate_schema(row: Row, features: Features) -> None:
    for name, value in row.items():
        if value is not None and not (name in features and can_store(features[name], value)):
            raise DataError(
                f"{name!r} is absent or has another type in the first rows, from which the columns of this "
                "stream were inferred. Pass streaming=False."
            )


@dataclass
class RowConverter:
    """Convert rows one at a time. The state from earlier rows is used only to reject inconsistent data."""

    reader: PairReader
    is_chat: bool | None = None
    has_explicit_prompts: bool = False
    has_unmarked_prompts: bool = False
    reference_fields: tuple[str, ...] | None = None
    is_schema_partial: bool = False

    def infer_features(self, selections: list[Selection], streaming: bool) -> Features:
        """Validate the rows and infer their features. A stream defers errors after its first rows to the reader."""
        inferrer, row_count = FeatureInferrer(), 0
        is_remote = any(shard.is_remote for selection in selections for shard in selection.shards)
        rows = chain.from_iterable(selection.iterate_rows() for selection in selections)
        try:
            for name, index, row, declared in islice(rows, REMOTE_SCHEMA_ROWS if is_remote else None):
                with locate_errors(name, index):
                    converted = self.convert_row(row)
                unchanged = [key for key in declared or () if key not in CONVERTED_FIELDS]
                inferrer.add_row(converted, {key: declared[key] for key in unchanged} if declared else None)
                row_count += 1
        except DataError:
            if not streaming or row_count < STREAM_VALIDATION_ROWS:
                raise
            self.is_schema_partial = True
        self.is_schema_partial |= is_remote
        features = inferrer.get_features()
        if self.has_unmarked_prompts:  # The trainer extracts these, because it knows the model's markers.
            del features["prompt"]
        return features

    def convert_row(self, source_row: Row) -> dict[str, Any]:
        validate_value(source_row)
        renamed = get_canonical_names(tuple(source_row))
        row = {renamed.get(name, name): value for name, value in source_row.items()}
        others = {name: value for name, value in source_row.items() if renamed.get(name, name) not in CONVERTED_FIELDS}
        others |= {name: row[name] for name in TEMPLATE_FIELDS if name in row}
        if self.reference_fields is None:
            self.reference_fields = tuple(name for name in REFERENCE_FIELDS if name in row)
        for name in REFERENCE_FIELDS:
            if name in self.reference_fields:
                others[name] = read_log_probability(row.get(name), name)
            elif name in row:
                raise DataError(f"it has {name!r}, and the first pair does not.")
        if is_tokenized(row):
            return others
        pair = self.reader.read_pair(row)
        self.validate_pair(pair, row)
        if pair.is_chat:
            read_template_options(row)
            pair = Pair(*map(protect_tool_calls, pair))
        if tools := get_tools(row):
            others["tools"] = list(map(protect_numbers, tools)) if isinstance(tools, list) else tools
        return pair._asdict() | others

    def validate_pair(self, pair: Pair, row: Row) -> None:
        self.is_chat = pair.is_chat if self.is_chat is None else self.is_chat
        if pair.is_chat != self.is_chat:
            remedy = "Templated text stays text." if self.reader.as_chat else "Pass as_chat=True."
            raise DataError(f"plain text and messages are mixed, here and in the first pair. {remedy}")
        if not pair.is_chat:
            self.has_unmarked_prompts |= pair.prompt is None
            self.has_explicit_prompts |= any(row.get(name) for name in (*QUESTION_FIELDS, "input"))
            if self.has_unmarked_prompts and self.has_explicit_prompts:
                raise DataError(
                    "its prompt is missing or null."
                    if pair.prompt is None
                    else "it has a prompt, and the prompt of an earlier pair is missing or null."
                )


class UnpairedRowConverter(RowConverter):
    """Normalize only the messages of a row. The trainer validates the rest when it tokenizes it."""

    def convert_row(self, source_row: Row) -> dict[str, Any]:
        validate_value(source_row)
        row = {name: value for name, value in source_row.items() if value is not None}
        for name in (*CONVERSATION_FIELDS, "prompt", "completion"):
            if isinstance(row.get(name), list):
                row[name] = protect_tool_calls(read_messages(row[name], name))
        if isinstance(row.get("tools"), list):
            row["tools"] = list(map(protect_numbers, row["tools"]))
        return row


def read_log_probability(value: Any, field: str) -> float:
    """Read a number or, as in a CSV file, its text."""
    with suppress(TypeError, ValueError):
        if math.isfinite(float(value)):
            return float(value)
    raise DataError(f"{field!r} must be a finite number such as -12.5, not {reprlib.repr(value)}.")

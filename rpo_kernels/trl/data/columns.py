"""Convert rows to and from Arrow without changing their values."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features, IterableDataset, Json, List, Value, concatenate_datasets

from .errors import DataError
from .json_values import parse_json, validate_value
from .messages import Row, normalize_name

type AnyDataset = Dataset | IterableDataset

BATCH_SIZE = 256
SIMPLE_FEATURES = {
    frozenset(): Value("string"),
    frozenset({"str"}): Value("string"),
    frozenset({"bool"}): Value("bool"),
    frozenset({"int"}): Value("int64"),
    frozenset({"float"}): Value("float64"),
    frozenset({"int", "float"}): Value("float64"),
    frozenset({"messages"}): List({"role": Value("string"), "content": Value("string")}),
}


def split_batch(batch: Mapping[str, list]) -> list[dict[str, Any]]:
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def restore_value(value: Any, feature: Any, is_decoded: bool = True) -> Any:
    """Return a value as it was written, given its `feature`, or None if that is unknown.

    An Arrow struct has the keys of all rows, with nulls for those of other rows, so nulls are removed. A `Json` value
    keeps its nulls, and is a string unless `is_decoded`.
    """
    if isinstance(feature, Json):
        return round_floats(value) if is_decoded and feature.decode else parse_json(value, "a Json column")
    if isinstance(value, dict):
        fields = feature if isinstance(feature, dict) else {}
        return {
            key: restore_value(item, fields.get(key), is_decoded) for key, item in value.items() if item is not None
        }
    if isinstance(value, list):
        return [restore_value(item, getattr(feature, "feature", None), is_decoded) for item in value]
    return round_floats(value) if feature is None and is_decoded else value


def round_floats(value: Any) -> Any:
    """Undo the error of the JSON parser in `datasets`, which reads 0.3 as 0.30000000000000004."""
    if isinstance(value, dict):
        return {key: round_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [round_floats(item) for item in value]
    is_short = isinstance(value, float) and float(f"{value:.15g}") == float(f"{value:.12g}")
    return float(f"{value:.12g}") if is_short else value


def restore_row(row: Row, features: Features | None, names: Collection[str]) -> dict[str, Any]:
    """Validate and restore the nested values of the fields `names`, in a row that `datasets` has decoded."""
    restored = dict(row)
    for name, value in row.items():
        if isinstance(value, list | dict) and normalize_name(name) in names:
            validate_value(value)
            restored[name] = restore_value(value, (features or {}).get(name))
    return restored


def iterate_tables(tables: Iterable[pa.Table | pa.RecordBatch], features: Features) -> Iterator[dict[str, Any]]:
    """Yield the rows of `tables` as they were written. Images stay encoded."""
    for table in tables:
        for row in table.to_pylist():
            yield {name: restore_value(value, features[name], is_decoded=False) for name, value in row.items()}


def get_features(dataset: AnyDataset) -> Features | None:
    """Return the features of the rows that `dataset` yields, which are unknown if it has a transform."""
    return None if has_transform(dataset) else dataset.features


def has_transform(dataset: AnyDataset) -> bool:
    return isinstance(dataset, Dataset) and dataset.format["type"] == "custom"


def select_input_columns(dataset: Dataset, names: Collection[str]) -> Dataset:
    """Select the fields `names`, and other strings, which may be a prompt under an unknown name."""
    if has_transform(dataset):
        return dataset
    strings = (Value("string"), Value("large_string"))
    selected = [
        name for name, feature in dataset.features.items() if normalize_name(name) in names or feature in strings
    ]
    return dataset.select_columns(selected) if selected else dataset


def join_columns(dataset: Dataset, columns: Dataset) -> Dataset:
    """Add or replace `columns`. The other columns are not encoded again, so they stay exactly as they are."""
    replaced = [name for name in columns.column_names if name in dataset.column_names]
    if len(replaced) == len(dataset.column_names):
        return columns
    return concatenate_datasets([dataset.with_format(None).remove_columns(replaced), columns], axis=1)


class FeatureInferrer:
    """Infer features that store every row unchanged. Nested values become `Json`, since a struct would add nulls."""

    def __init__(self) -> None:
        self.types: dict[str, set[str]] = defaultdict(set)
        self.declared: dict[str, list[Any]] = defaultdict(list)

    def add_row(self, row: Row, declared: Mapping[str, Any] | None = None) -> None:
        """Record the types in `row`. A column keeps its `declared` feature if all rows with a value agree on it."""
        for name, value in row.items():
            types, feature = self.types[name], (declared or {}).get(name)
            if value is not None:
                types.add(get_type_name(value))
            if (value is not None or feature is not None) and feature not in self.declared[name]:
                self.declared[name].append(feature)

    def get_features(self) -> Features:
        features = Features()
        for name, types in self.types.items():
            inferred = SIMPLE_FEATURES.get(frozenset(types), List(Json()) if types <= {"messages", "list"} else Json())
            declared = self.declared[name]
            features[name] = declared[0] if len(declared) == 1 and declared[0] is not None else inferred
        return features


def can_store(feature: Any, value: Any) -> bool:
    """Return whether a column with the inferred `feature` stores `value` unchanged."""
    type_sets = [types for types, simple in SIMPLE_FEATURES.items() if simple == feature]
    if type_sets:
        return any(get_type_name(value) in types for types in type_sets)
    return isinstance(value, list) or feature != List(Json())


def get_type_name(value: Any) -> str:
    if isinstance(value, list) and value and all(map(is_simple_message, value)):
        return "messages"
    return "wide int" if isinstance(value, int) and abs(value) >= 2**63 else type(value).__name__


def is_simple_message(value: Any) -> bool:
    is_message = isinstance(value, dict) and value.keys() == {"role", "content"}
    return is_message and all(isinstance(item, str) for item in value.values())


def encode_row(row: Row, features: Features) -> dict[str, Any]:
    return {name: encode_value(row.get(name), feature) for name, feature in features.items()}


def encode_value(value: Any, feature: Any) -> Any:
    """Serialize each `Json` value, because `datasets` treats a string such as "42" as serialized already."""
    if value is None or isinstance(feature, Value):
        return value
    if isinstance(feature, Json):
        try:
            return json.dumps(value)
        except TypeError as error:
            raise DataError(f"a column has different types in different rows: {error}.") from None
    if isinstance(feature, dict):
        return {key: encode_value(value.get(key), item) for key, item in feature.items()}
    return [encode_value(item, feature.feature) for item in value] if hasattr(feature, "feature") else value


def protect_numbers(value: Any) -> Any:
    """Return `value`, or its JSON string if a `Json` column would change a number in it."""
    text = json.dumps(value, ensure_ascii=False)
    try:
        return value if round_floats(Json().decode_example(text)) == value else text
    except ValueError:  # An integer exceeds 64 bits.
        return text


def protect_tool_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    def protect_call(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": protect_numbers(call["function"]["arguments"])}}

    return [
        message | {"tool_calls": list(map(protect_call, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def materialize_stream(stream: IterableDataset) -> Dataset:
    """Read `stream` into a `Dataset` that has every column of every row."""
    rows, inferrer = list(stream.with_format(None)), FeatureInferrer()
    for row in rows:
        inferrer.add_row(row, stream.features)
    features = inferrer.get_features()
    if stream.features is None:  # `datasets` infers the columns that JSON cannot hold, such as images.
        rows = [restore_row(row, None, list(map(normalize_name, row))) for row in rows]
        for name in features:
            if not is_json(values := [row.get(name) for row in rows]):
                features[name] = Dataset.from_dict({name: values}).features[name]
    info = DatasetInfo(description=stream.info.description, features=features)
    return Dataset.from_list([encode_row(row, features) for row in rows], features=features, info=info)


def is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True

"""Make ShareGPT data sets pass the checks in TRL's constructors, which recognize only `role` and `content`."""

from functools import partial
from typing import Any

from datasets import Dataset, Features, IterableDataset, Json, List
from trl import SFTConfig
from trl.data_utils import is_conversational, is_conversational_from_value

from .columns import encode_row, has_transform, join_columns, restore_row
from .messages import SHAREGPT_KEYS, Row

TARGET_COLUMNS = {"conversations": "messages", "messages": "messages", "prompt": "prompt", "completion": "completion"}


def convert_sharegpt_arguments(args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Apply `add_role_keys` to the data sets among a trainer's arguments, unless a function formats them."""
    if kwargs.get("formatting_func"):
        return args, kwargs
    config = next((value for value in (*args, *kwargs.values()) if isinstance(value, SFTConfig)), SFTConfig)
    convert = partial(add_role_keys, text_field=config.dataset_text_field)
    return tuple(map(convert, args)), {name: convert(value) for name, value in kwargs.items()}


def uses_text_field(row: Row, text_field: str) -> bool:
    """Return whether TRL trains on the formatted text of `row`, and not on the conversation beside it."""
    is_conversation = is_conversational(dict(row)) or is_conversational_from_value(dict(row))
    return text_field in row and "prompt" not in row and not is_conversation


def add_role_keys(dataset: Any, text_field: str) -> Any:
    """Copy `from` and `value` to `role` and `content`, and `conversations` to `messages`."""
    if not isinstance(dataset, Dataset | IterableDataset) or has_transform(dataset):
        return dataset
    row: dict[str, Any] = next(iter(dataset), {})
    names = [name for name in TARGET_COLUMNS if isinstance(row.get(name), list)]
    if not (names and all(row[name] and isinstance(row[name][0], dict) for name in names)):
        return dataset
    if is_conversational(row) or uses_text_field(row, text_field):
        return dataset
    if isinstance(dataset, IterableDataset):
        return dataset.map(convert_row, fn_kwargs={"names": names, "features": dataset.features})
    inputs = dataset.with_format(None).select_columns(names)
    features = Features({TARGET_COLUMNS[name]: List(Json()) for name in names})
    columns = inputs.map(
        lambda row: encode_row(convert_row(row, names, inputs.features), features),
        remove_columns=names,
        features=features,
    )
    return join_columns(dataset, columns)


def convert_row(row: Row, names: list[str], features: Features | None) -> dict[str, Any]:
    restored = restore_row(row, features, names)
    return {TARGET_COLUMNS[name]: list(map(convert_message, restored[name] or ())) for name in names}


def convert_message(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    return message | {new: message[old] for old, new in SHAREGPT_KEYS.items() if old in message}

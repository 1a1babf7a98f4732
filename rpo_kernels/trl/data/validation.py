"""Validate the data sets that a trainer tokenizes batch by batch, so that an error names its row before training."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from datasets import Dataset, Features

from .columns import BATCH_SIZE, AnyDataset, get_features, has_transform, iterate_tables, select_input_columns
from .errors import locate_errors
from .loading import STREAM_VALIDATION_ROWS
from .mapping import TEXT_FIELDS
from .messages import Row


def validate_datasets(
    validate_row: Callable[[Row, Features | None], object], train_dataset: AnyDataset, eval_dataset: Any
) -> None:
    """Call `validate_row` on every row of a `Dataset`, without decoding images, and on the first rows of a stream."""
    datasets = {"train": train_dataset} | (eval_dataset if isinstance(eval_dataset, dict) else {"eval": eval_dataset})
    for name, dataset in datasets.items():
        if dataset is None:
            continue
        if isinstance(dataset, Dataset) and not has_transform(dataset):
            inputs = select_input_columns(dataset, {*TEXT_FIELDS, "image", "images"})
            rows = iterate_tables(inputs.with_format("arrow").iter(BATCH_SIZE), inputs.features)
        else:
            rows = islice(dataset, STREAM_VALIDATION_ROWS)
        features = get_features(dataset)
        for index, row in enumerate(rows):
            with locate_errors(f"{name} data set", index, "row"):
                validate_row(row, features)

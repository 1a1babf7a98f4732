"""Validates the reference columns that a data set of pairs brings along."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from datasets import Dataset, IterableDataset

from ..pairs.batches import REFERENCE_COLUMNS, Collator, count_scored_tokens
from ..scoring import COLLATION_BATCH_SIZE, COUNT_COLUMNS, HASH_COLUMN, hash_pairs

_STREAM_SAMPLE_SIZE = 1000
_REMEDY = f"Remove the columns {' and '.join(REFERENCE_COLUMNS)}, or score the data set again without them."


def has_reference_columns(dataset: Any) -> bool:
    names = getattr(dataset, "column_names", None) or next(iter(dataset), ())
    present = [name for name in REFERENCE_COLUMNS if name in names]
    if len(present) == 1:
        raise ValueError(f"A data set has only the column {present[0]}. It needs {' and '.join(REFERENCE_COLUMNS)}.")
    return bool(present)


def summarize_columns(dataset: Any) -> list[float]:
    """Return the row count and the sum of the reference columns, or [] for a stream."""
    if not isinstance(dataset, Dataset):
        return []
    return [
        len(dataset),
        math.fsum(value for name in REFERENCE_COLUMNS for value in dataset.with_format(None)[name][:]),
    ]


@dataclass(frozen=True)
class ColumnValidator:
    """Checks each row's reference columns against what `score` recorded beside them."""

    collate: Collator
    ld_alpha: float | None
    dataset_name: str

    def validate(self, dataset: Any) -> Any:
        """Check a tokenized data set, and return it. A stream is checked at its start now, and then as it is read."""
        if isinstance(dataset, IterableDataset):
            dataset = dataset.map(self._check_batch, with_indices=True, batched=True, batch_size=COLLATION_BATCH_SIZE)
            for _ in islice(dataset, _STREAM_SAMPLE_SIZE):
                pass
        elif isinstance(dataset, Dataset):
            for index, batch in enumerate(dataset.with_format(None).iter(COLLATION_BATCH_SIZE)):
                start = index * COLLATION_BATCH_SIZE
                self._check_batch(batch, range(start, start + COLLATION_BATCH_SIZE))
        return dataset

    def _check_batch(self, batch: Mapping[str, list], indices: Any) -> dict[str, list]:
        rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        for index, row in zip(indices, rows, strict=False):
            for column in REFERENCE_COLUMNS:
                if not (isinstance(value := row.get(column), float | int) and -math.inf < value <= 0):
                    raise ValueError(f"{self._name_row(index)} holds {value!r} in {column}, not a log-probability.")
        if HASH_COLUMN not in batch and not batch.keys() >= set(COUNT_COLUMNS):
            return {}  # `score` did not write these columns.
        collated = self.collate(rows)
        counts = count_scored_tokens(collated["completion_mask"]).view(2, -1).T.tolist()
        for index, row, token_hash, token_counts in zip(indices, rows, hash_pairs(collated), counts, strict=False):
            saved_counts = [_parse_number(row.get(column)) for column in COUNT_COLUMNS]
            if not row.get(HASH_COLUMN) and None in saved_counts:
                continue
            # Earlier releases of `score` wrote only the counts.
            if row[HASH_COLUMN] != token_hash if row.get(HASH_COLUMN) else saved_counts != token_counts:
                raise ValueError(
                    f"{self._name_row(index)} was scored on other tokens: its text, max_length, the tokenizer or the "
                    f"chat template has changed. {_REMEDY}"
                )
            saved_alpha = _parse_number(row.get("ld_alpha"))
            if (saved_alpha is None) != (self.ld_alpha is None) or abs(
                (saved_alpha or 0) - (self.ld_alpha or 0)
            ) > 1e-7:
                raise ValueError(
                    f"{self._name_row(index)} was scored with another ld_alpha: {saved_alpha}, not {self.ld_alpha}. "
                    + _REMEDY
                )
        return {}

    def _name_row(self, index: int) -> str:
        return f"In the {self.dataset_name} data set, row {index} (from 0, among the pairs that max_length keeps)"


def _parse_number(value: Any) -> float | None:
    """Parse a cell that may have passed through CSV. Return None if it is empty or no number."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return None if math.isnan(number) else number

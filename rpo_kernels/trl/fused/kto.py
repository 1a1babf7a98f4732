"""Orders KTO's rows, and gives each the mismatched completion from which the KL term is estimated."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from datasets import Dataset, Features, IterableDataset, concatenate_datasets
from trl.trainer.utils import global_then_local_main_first

# TRL unpairs a stream into blocks of 1,000 chosen and 1,000 rejected rows, so a window of this size is balanced.
_WINDOW_SIZE = 2000
_SEARCH_LENGTH = 64
_SPARE_ROW_COUNT = 8
_ROW_COLUMNS = ("prompt_ids", "completion_ids", "completion_context")  # TRL's tokenization writes only the first two.

Row = Mapping[str, Any]


def arrange_rows(
    dataset: Dataset | IterableDataset, name: str, *, batch_size: int, seed: int, needs_kl: bool
) -> Dataset | IterableDataset:
    """Shuffle a tokenized training stream within windows, as TRL shuffles a `Dataset`, and set the `KL_` columns."""
    is_stream = isinstance(dataset, IterableDataset)
    is_shuffled = is_stream and name == "train"
    if not needs_kl and not is_shuffled:
        return dataset
    first_rows = islice(dataset.with_format(None), _SPARE_ROW_COUNT)
    spare_rows = [{column: row[column] for column in _ROW_COLUMNS if column in row} for row in first_rows]
    if needs_kl and len(spare_rows) == 1:
        raise ValueError(
            f"The {name} data set has 1 row, and KTO's KL term needs another row's completion. "
            "Add rows, or set loss_type='apo_zero_unpaired'."
        )
    arrange = _WindowArranger(batch_size, seed if is_shuffled else None, spare_rows if needs_kl else None, is_stream)
    window_size = -(-_WINDOW_SIZE // batch_size) * batch_size
    dataset, options = dataset.with_format(None), {"with_indices": True, "batched": True, "batch_size": window_size}
    if is_stream:
        return dataset.map(arrange, **options)
    inputs = dataset.select_columns([column for column in _ROW_COLUMNS if column in dataset.column_names])
    features = Features(
        {f"KL_{column}": inputs.features[column] for column in inputs.column_names if column != "prompt_ids"}
    )
    with global_then_local_main_first():
        kl_columns = inputs.map(arrange, remove_columns=inputs.column_names, features=features, **options)
        outdated = [column for column in features if column in dataset.column_names]
        return concatenate_datasets([dataset.remove_columns(outdated), kl_columns], axis=1)


@dataclass(frozen=True)
class _WindowArranger:
    batch_size: int
    seed: int | None  # None keeps the order.
    spare_rows: Sequence[Row] | None  # for a window without a suitable row; None without a KL term
    needs_other_prompt: bool

    def __call__(self, window: Mapping[str, list], indices: list[int]) -> dict[str, list]:
        order, columns = list(range(len(indices))), {}
        if self.seed is not None:
            random.Random(f"{self.seed}-{indices[0]}").shuffle(order)
            columns = {name: [window[name][index] for index in order] for name in window}
        if self.spare_rows is not None:
            names = [name for name in _ROW_COLUMNS if name in window]
            rows = [{name: window[name][index] for name in names} for index in order]
            sources = [self._select_source(rows, index) for index in range(len(rows))]
            columns |= {f"KL_{name}": [source[name] for source in sources] for name in names[1:]}
        return columns

    def _select_source(self, rows: Sequence[Row], index: int) -> Row:
        """Take the previous row of the batch, cyclically, as TRL does, or else the nearest suitable one."""

        def list_matches(other: Row) -> list[bool]:
            return [other[name] == rows[index][name] for name in ("completion_ids", "prompt_ids")]

        previous = rows[index - 1 if index % self.batch_size else min(index + self.batch_size, len(rows)) - 1]
        is_same_completion, is_same_prompt = list_matches(previous)
        if not is_same_completion and not (is_same_prompt and self.needs_other_prompt):
            return previous
        nearby = (rows[index - distance] for distance in range(1, min(_SEARCH_LENGTH, len(rows))))
        return min(chain(nearby, self.spare_rows or ()), key=list_matches)


def fix_image_collator(collator: Any, rows: Iterable[Row]) -> Any:
    """Wrap TRL's image collator for KTO, if it builds KL rows. Return any other collator unchanged."""
    if not getattr(collator, "calculate_kl", False):
        return collator
    return MismatchingCollator(collator, [row["completion"] for row in islice(rows, _SPARE_ROW_COUNT)])


@dataclass(frozen=True)
class MismatchingCollator:
    """Wraps TRL's image collator, which rotates the completions of a batch and so pairs a single row with itself."""

    collate: Callable[[list[dict[str, Any]]], dict[str, Any]]
    spare_completions: list[Any]

    def __call__(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        if len(examples) > 1:
            return self.collate(examples)
        (example,) = examples
        completion = min(self.spare_completions, key=lambda each: each == example["completion"])
        mismatched = self.collate([example | {"completion": completion}])
        return self.collate([example]) | {name: value for name, value in mismatched.items() if name.startswith("KL_")}

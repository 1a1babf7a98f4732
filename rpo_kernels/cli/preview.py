"""`rpo-kernels preview`."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from datasets import IterableDataset

from ..trl.data import PairCollator, materialize_stream
from ..trl.data.collator import UnpairedCollator
from ..trl.data.sft import IGNORE_INDEX
from .arguments import DataArguments, parse_arguments
from .models import resolve_policy
from .rows import get_deferred_reason, load_split, tokenize_rows
from .usage import UsageError, convert_input_errors

STREAM_ROW_COUNT = 1000
PERCENTILES = (50, 90, 99, 100)
SCORED_FORMAT = "[[{}]]"


def run_command(flags: list[str]) -> None:
    with convert_input_errors():
        arguments = parse_arguments("preview", flags, row_count=int)
        rows: Any = load_split(arguments, arguments.build_dataclass(DataArguments))
        if isinstance(rows, IterableDataset):
            rows = materialize_stream(rows.take(STREAM_ROW_COUNT))
        args = arguments.build_trainer_config()
        if reason := get_deferred_reason(rows, args):
            raise UsageError(f"These rows cannot be previewed, because {reason}.")
        processing_class = resolve_policy(arguments.build_model_config(), args).processing_class
        max_length, args.max_length = args.max_length, None  # so that no row is dropped
        rows = tokenize_rows(arguments, rows, processing_class, args, "preview")
    if arguments.trainer == "sft" and "input_ids" not in rows.column_names:
        raise UsageError("These rows cannot be previewed, because TRL tokenizes plain text. All of it is scored.")

    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    keeps_end = getattr(args, "truncation_mode", None) == "keep_end"
    kept = slice(-max_length, None) if keeps_end and max_length else slice(max_length)
    print(f"Scored tokens are shown as {SCORED_FORMAT.format('this')}.")
    for index in range(min(arguments.given.get("row_count", 3), len(rows))):
        for label, ids, mask in iterate_sequences(arguments.trainer, rows[index]):
            cut_note = f", of which max_length cuts {count:,}" if (count := len(ids) - len(ids[kept])) else ""
            print(f"\n--- Row {index + 1}, {label}: {len(ids):,} tokens{cut_note}")
            print(mark_scored_tokens(tokenizer, ids[kept], mask[kept]))
    print_lengths(rows, max_length, keeps_end)


def iterate_sequences(trainer: str, row: dict[str, Any]) -> Iterator[tuple[str, list[int], list[bool]]]:
    """Yield the label, the ids and the mask of scored tokens of each of a row's sequences, before truncation."""
    if trainer == "sft":
        yield "sequence", row["input_ids"], [label != IGNORE_INDEX for label in row.get("labels", row["input_ids"])]
        return
    collator = (PairCollator if trainer == "rpo" else UnpairedCollator)(pad_token_id=0)
    batch = collator([row])
    labels = ("chosen", "rejected") if trainer == "rpo" else ("desirable" if row["label"] else "undesirable",)
    for index, label in enumerate(labels):
        is_token = batch["attention_mask"][index].bool()
        yield label, batch["input_ids"][index, is_token].tolist(), batch["completion_mask"][index, is_token].tolist()


def mark_scored_tokens(tokenizer: Any, ids: list[int], mask: list[bool]) -> str:
    """Decode `ids`. The first token has no predecessor, so it is never scored."""
    parts = []
    for is_scored, group in groupby(zip(ids, [False, *mask[1:]], strict=False), key=itemgetter(1)):
        text = tokenizer.decode([token for token, _ in group])
        parts.append(SCORED_FORMAT.format(text) if is_scored else text)
    return "".join(parts)


def print_lengths(rows: Any, max_length: int | None, keeps_end: bool) -> None:
    names = ("prompt", "chosen", "rejected", "completion") if "prompt_ids" in rows.column_names else ("input",)
    table = rows.with_format("arrow")
    lengths = {
        name: table[:][f"{name}_ids"].combine_chunks().value_lengths().to_numpy()
        for name in names
        if f"{name}_ids" in rows.column_names
    }
    prompts = lengths.get("prompt", np.zeros(len(rows), dtype=int))
    totals = lengths["longest"] = prompts + np.max([lengths[name] for name in lengths if name != "prompt"], axis=0)
    print(f"\nTokens in {len(rows):,} rows:\n{'':<12}" + "".join(f"{each:>8}%" for each in PERCENTILES))
    for name, values in lengths.items():
        print(f"{name:<12}" + "".join(f"{each:>9,}" for each in np.percentile(values, PERCENTILES, method="higher")))
    if max_length is not None:
        is_dropped = (prompts >= max_length) & (not keeps_end)
        cut_count = np.sum((totals > max_length) & ~is_dropped)
        print(f"max_length={max_length} cuts {cut_count:,} rows, and drops {is_dropped.sum():,} whose prompt fills it.")

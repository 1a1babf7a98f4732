"""Which pairs a batch really holds, and what an update's batches add up to.

A batch has its B chosen rows and then its B rejected rows. On several ranks, accelerate fills the last batches of a
data set with repeats. They run to keep the ranks' collectives matched, and have a weight of 0.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ...torch_compat import to_device

Batch = dict[str, Any]
Collator = Callable[[list[dict[str, Any]]], Batch]

REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")
IS_REPEAT = "_is_repeat"  # on an example
REPEATS = "repeats"  # on a batch: how many of its last pairs are repeats


def count_pairs(batch: Batch) -> int:
    return len(batch["input_ids"]) // 2 - batch.get(REPEATS, 0)


def select_first_pairs(rows: Tensor, pairs: int) -> Tensor:
    """Slice [2B, ...] to [2 * pairs, ...]."""
    return rows if 2 * pairs == len(rows) else torch.cat([half[:pairs] for half in rows.chunk(2)])


def count_scored_tokens(completion_mask: Tensor) -> Tensor:
    """Reduce [2B, T] to [2B]. Nothing predicts a row's first token."""
    return completion_mask[:, 1:].sum(dim=1)


def get_model_inputs(batch: Batch) -> Batch:
    loss_inputs = ("completion_mask", REPEATS, *REFERENCE_COLUMNS)
    return {name: value for name, value in batch.items() if name not in loss_inputs} | {"use_cache": False}


class UpdateSize(NamedTuple):
    """The size of one optimizer step: this rank's batches, and the mean rank's pairs and chosen tokens."""

    batch_count: int
    pair_count: Tensor
    chosen_token_count: Tensor


def measure_update(batches: list[Batch], accelerator: Accelerator) -> UpdateSize:
    counts = [count_scored_tokens(batch["completion_mask"])[: count_pairs(batch)] for batch in batches]
    tokens = to_device(torch.cat(counts), accelerator.device)
    totals = torch.stack([torch.ones_like(tokens), tokens]).sum(dim=1)
    return UpdateSize(len(batches), *accelerator.gather(totals[None]).float().mean(dim=0))


def mark_repeats(batch: Batch, accelerator: Accelerator) -> Batch:
    """Count the repeats in the batch that a loader has just drawn from a data set with a length."""
    state = accelerator.gradient_state
    sampler = state.active_dataloader if state.end_of_dataloader and state.remainder > 0 else None
    while sampler is not None and not isinstance(sampler, BatchSamplerShard):
        sampler = getattr(sampler, "batch_sampler", None)
    if sampler is None:
        return batch
    size = len(batch["input_ids"]) // 2
    repeats = min((sampler.process_index + 1) * size - state.remainder, size)
    return {**batch, REPEATS: repeats} if repeats > 0 else batch


class PaddedStream(IterableDataset):
    """A stream that ends in marked repeats, up to a multiple, so that accelerate has no unmarked ones to add."""

    def __init__(self, examples: Iterable[dict[str, Any]], multiple: int = 1) -> None:
        self.examples, self.multiple = examples, multiple

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.examples, "set_epoch"):
            self.examples.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        count = 0
        for example in self.examples:
            count += 1
            yield example
        for _ in range(-count % self.multiple):
            yield {**example, IS_REPEAT: True}


def pad_sharded_stream(loader: DataLoader) -> None:
    """Make a prepared loader's stream end in marked repeats, up to a full batch on every rank."""
    if isinstance(shard := loader.dataset, IterableDatasetShard) and not shard.drop_last:
        shard.dataset = PaddedStream(
            shard.dataset, shard.batch_size * (1 if shard.split_batches else shard.num_processes)
        )


@dataclass
class MarkingCollator:
    """Runs any collator, and keeps the reference columns and the marks on repeats, which it may not know."""

    collate: Collator

    def __call__(self, examples: list[dict[str, Any]]) -> Batch:
        columns = {name: [example[name] for example in examples] for name in REFERENCE_COLUMNS if name in examples[0]}
        repeats = sum(IS_REPEAT in example for example in examples)
        batch = dict(self.collate(examples))
        batch |= {name: torch.tensor(values, dtype=torch.float32) for name, values in columns.items()}
        return batch | {REPEATS: repeats} if repeats else batch


def gather_rows(accelerator: Accelerator, batch: Batch, values: Any) -> Any:
    """Gather every rank's logits or labels without the repeats. accelerate's own trimming takes a row for a pair."""
    rows = len(batch["input_ids"])
    is_real = accelerator.gather(torch.arange(rows, device=accelerator.device) % (rows // 2) < count_pairs(batch))

    def gather(value: Tensor) -> Tensor:
        return accelerator.gather(value)[is_real] if len(value) == rows else accelerator.gather_for_metrics(value)

    return recursively_apply(gather, values)

"""Runs a function over a data set of pairs, in order and on any number of ranks, and builds `score`'s columns."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import TrainingArguments

from .pairs.batches import REFERENCE_COLUMNS, Batch, Collator

COUNT_COLUMNS = ("chosen_tokens", "rejected_tokens")
HASH_COLUMN = "token_hash"
COLLATION_BATCH_SIZE = 64


@dataclass(frozen=True)
class DatasetRunner:
    """The parts of a trainer that a pass over a data set needs."""

    accelerator: Accelerator
    args: TrainingArguments
    policy: nn.Module
    collate: Collator
    select_columns: Callable[[Dataset], Dataset]
    prepare_inputs: Callable[[Batch], Batch]
    tensor_parallel_size: int

    def iterate_batches(self, dataset: Dataset) -> Iterator[Batch]:
        """Collate the whole data set on this rank."""
        return iter(self._build_loader(dataset, _split_indices(len(dataset), COLLATION_BATCH_SIZE)))

    def map_batches(
        self, dataset: Dataset, batch_size: int, compute: Callable[[Batch], Tensor], description: str | None
    ) -> Tensor:
        """Return [pairs, K] on the host of every rank. `compute` concatenates a batch's K columns, [K * B]."""
        accelerator, batches = self.accelerator, _split_indices(len(dataset), batch_size)
        # The ranks of a tensor-parallel group take the same batch, and every rank takes the same number of batches.
        rank = accelerator.process_index // self.tensor_parallel_size
        rank_count = accelerator.num_processes // self.tensor_parallel_size
        local_batches = [batches[min(first + rank, len(batches) - 1)] for first in range(0, len(batches), rank_count)]
        is_quiet = description is None or self.args.disable_tqdm or not accelerator.is_local_main_process
        with torch.no_grad(), use_eval_mode(self.policy):
            loader = tqdm(self._build_loader(dataset, local_batches), desc=description, disable=is_quiet)
            results = [compute(self.prepare_inputs(batch)) for batch in loader]
        reshard_parameters(self.policy)
        parts = dict(gather_object([(rows, part.cpu()) for rows, part in zip(local_batches, results, strict=True)]))
        return torch.cat([parts[rows].view(-1, len(rows)).T for rows in batches])

    def _build_loader(self, dataset: Dataset, batches: list[range]) -> DataLoader:
        return DataLoader(
            self.select_columns(dataset),  # type: ignore[arg-type]
            batch_sampler=[list(rows) for rows in batches],
            collate_fn=self.collate,
            num_workers=self.args.dataloader_num_workers,
            generator=torch.Generator(),  # or it would advance the global generator
        )


def _split_indices(count: int, batch_size: int) -> list[range]:
    return [range(count)[start : start + batch_size] for start in range(0, count, batch_size)]


def reshard_parameters(model: nn.Module) -> None:
    """Reshard what FSDP2 leaves gathered after a forward pass. A new optimizer would otherwise miss the shards."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def hash_pairs(batch: Batch) -> list[str]:
    """Hash each pair's token ids and completion mask, without padding.

    The prefix keeps a CSV or JSON reader from parsing a hash as a number.
    """
    tokens = torch.stack([batch["input_ids"], batch["completion_mask"]], dim=2).numpy().astype("<i4")
    rows = [
        row[is_token].tobytes() for row, is_token in zip(tokens, batch["attention_mask"].bool().numpy(), strict=True)
    ]
    return [
        "h" + hashlib.blake2b(len(chosen).to_bytes(8) + chosen + rejected, digest_size=8).hexdigest()
        for chosen, rejected in zip(rows[: len(rows) // 2], rows[len(rows) // 2 :], strict=True)
    ]


def add_score_columns(dataset: Dataset, scores: Tensor, hashes: list[str], ld_alpha: float | None) -> Dataset:
    """Add `score`'s columns, in place of any earlier ones.

    Args:
        scores: [pairs, 6 or 8], both sides' token counts, log-probabilities, rewards and any reference's columns.
    """
    names = ("chosen_logps", "rejected_logps", "chosen_rewards", "rejected_rewards", *REFERENCE_COLUMNS)
    values = dict(zip(names, scores.T[2:].tolist(), strict=False))
    columns = {name: values[name] for name in (*names[:2], *REFERENCE_COLUMNS, *names[2:4]) if name in values}
    columns |= dict(zip(COUNT_COLUMNS, scores.T[:2].long().tolist(), strict=True))
    columns[HASH_COLUMN] = hashes
    if ld_alpha is not None or "ld_alpha" in dataset.column_names:
        columns["ld_alpha"] = [ld_alpha] * len(dataset)
    # Without a reference, earlier reference columns would stay beside a hash that does not describe them.
    return set_columns(dataset.remove_columns(list(set(REFERENCE_COLUMNS) & set(dataset.column_names))), columns)


def set_columns(dataset: Dataset, columns: Mapping[str, Sequence]) -> Dataset:
    """Add or replace columns."""
    dataset = dataset.remove_columns([name for name in columns if name in dataset.column_names])
    for name, values in columns.items():
        dataset = dataset.add_column(name, values)
    return dataset

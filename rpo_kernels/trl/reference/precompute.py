"""Precomputes the reference's log-probabilities of a data set of pairs, with a cache beside the data set's files."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import torch
from accelerate.utils import broadcast_object_list
from datasets import Dataset
from datasets.fingerprint import Hasher
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...hf.wrappers import unwrap_model
from ..pairs.batches import REFERENCE_COLUMNS, Batch, count_scored_tokens
from ..scoring import DatasetRunner, set_columns
from .fingerprints import hash_tensors
from .policy import ReferencePolicy


@dataclass(frozen=True)
class PairPrecomputer:
    """Reads and fills `reference.precomputed`, whose entries leave out the pairs without a scored token."""

    reference: ReferencePolicy
    runner: DatasetRunner
    ld_alpha: float | None

    def add_columns(self, dataset: Dataset, name: str, batch_size: int, compute: Callable[[Batch], Tensor]) -> Dataset:
        """Add the reference columns, and compute them unless they are known."""
        key, is_scored = self._identify_pairs(dataset)
        if key not in self.reference.precomputed:
            logps = self._load_or_compute(dataset, (key, is_scored.tolist()), name, batch_size, compute)
            self.reference.precomputed[key] = logps[is_scored]
        return self._set_known_columns(dataset, key, is_scored)

    def look_up_columns(self, dataset: object) -> Dataset | None:
        """Return the data set with its reference columns if they have been precomputed, and otherwise None."""
        if not self.reference.precomputed or not isinstance(dataset, Dataset):
            return None
        key, is_scored = self._identify_pairs(dataset)
        return self._set_known_columns(dataset, key, is_scored) if key in self.reference.precomputed else None

    def _set_known_columns(self, dataset: Dataset, key: str, is_scored: Tensor) -> Dataset:
        logps = torch.zeros(len(dataset), 2)
        logps[is_scored] = self.reference.precomputed[key]
        return set_columns(dataset, dict(zip(REFERENCE_COLUMNS, logps.T.tolist(), strict=True)))

    def _identify_pairs(self, dataset: Dataset) -> tuple[str, Tensor]:
        """Hash the pairs that have a scored token, and return a [pairs] mask of them.

        The hash is the same whether the other pairs are dropped or not. Saved checkpoints depend on its definition.
        """
        hashed, is_scored = hashlib.sha256(repr(self.ld_alpha).encode()), []
        for batch in self.runner.iterate_batches(dataset):
            ids, is_token, completion = (batch.pop(name) for name in ("input_ids", "attention_mask", "completion_mask"))
            is_scored.append(count_scored_tokens(completion).view(2, -1).any(dim=0))
            rows = torch.arange(len(ids)).view(2, -1).T[is_scored[-1]].flatten()
            tokens = torch.stack([ids, completion, is_token.cumsum(dim=1)], dim=2)[rows][is_token[rows].bool()]
            hashed.update(tokens.numpy().tobytes())
            if images := [
                value for name, value in batch.items() if torch.is_tensor(value) and name not in REFERENCE_COLUMNS
            ]:
                hashed.update(hash_tensors(images).encode())
        return hashed.hexdigest(), torch.cat(is_scored)

    def _load_or_compute(
        self, dataset: Dataset, pairs_key: object, name: str, batch_size: int, compute: Callable[[Batch], Tensor]
    ) -> Tensor:
        reference, runner = self.reference, self.runner
        description = f"Computing reference log-probabilities of the {name} data set"
        if not broadcast_object_list([bool(dataset.cache_files)])[0]:
            return runner.map_batches(dataset, batch_size, compute, description)
        # No list of settings is complete, so the exact result for the first batch is part of the cache key.
        sample = runner.map_batches(dataset.select(range(min(len(dataset), batch_size))), batch_size, compute, None)
        config = unwrap_model(reference.model or reference.get_policy()).config.to_json_string(use_diff=False)
        key = Hasher.hash((pairs_key, reference.fingerprint, config, sample.tolist()))
        file = Path(dataset.cache_files[0]["filename"]).with_name(f"cache-reference-{key}.safetensors")
        is_main = runner.accelerator.is_main_process
        (cached,) = broadcast_object_list([load_file(file)["logps"].tolist() if is_main and file.exists() else None])
        if cached is not None:
            return torch.tensor(cached)
        logps = runner.map_batches(dataset, batch_size, compute, description)
        if is_main:
            with suppress(OSError, SafetensorError):  # A read-only directory has no cache.
                save_file({"logps": logps.contiguous()}, temporary_file := file.with_suffix(f".{uuid4().hex}"))
                temporary_file.replace(file)
        return logps


def add_trl_columns(
    reference: ReferencePolicy, dataset: Dataset, names: list[str], settings: object, compute: Callable[[str], Dataset]
) -> Dataset:
    """Add the columns that one of TRL's trainers precomputes, and keep them in `reference.precomputed`.

    Args:
        settings: whatever else the result depends on, besides the token ids and the reference.
        compute: runs TRL's precomputation, with a key for its cache.
    """
    hashed = hashlib.sha256(repr((names, settings)).encode())
    token_columns = sorted(name for name in dataset.column_names if name.endswith("_ids"))
    for batch in dataset.with_format(None).select_columns(token_columns).iter(1000):
        hashed.update(repr(batch).encode())
    if (key := hashed.hexdigest()) not in reference.precomputed:
        scored = compute(f"{reference.fingerprint}-{key}").with_format(None)
        reference.precomputed[key] = torch.tensor([scored[name][:] for name in names]).T
    return set_columns(dataset, dict(zip(names, reference.precomputed[key].T.tolist(), strict=True)))

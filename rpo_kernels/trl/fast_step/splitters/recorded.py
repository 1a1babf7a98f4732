"""A splitter that records each row's results, from which TRL's loss computes the metrics of the original batches."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ....torch_compat import to_device
from .rows import Batch, Piece, Rows

ROW_INDEX = "index_in_update"


class RecordedRows(Rows):
    """For SFT, whose loss has the same weights in any microbatch. Only its metrics depend on the batches."""

    columns = frozenset({ROW_INDEX})
    loss_has_collectives = False
    original_batches_have_collectives = True
    fields: tuple[str, ...] = ("log_probs", "entropy", "is_top1", "label_mask")  # that the loss reads

    def __init__(self) -> None:
        self.batches: Sequence[Batch] = ()
        self.results: dict[str, Tensor] = {}  # [the update's rows, the most scored columns of a batch]

    def split_update(self, batches: Sequence[Batch], token_limit: int, max_token_count: int) -> list[Piece]:
        self.batches, self.results = batches, {}
        indexed = [
            batch | {ROW_INDEX: indices} for batch, indices in zip(batches, self._get_row_indices(), strict=True)
        ]
        return super().split_update(indexed, token_limit, max_token_count)

    def _get_row_indices(self) -> Sequence[Tensor]:
        """Return the indices of each batch's rows in the update."""
        sizes = [len(self.get_scored_ids(batch)) for batch in self.batches]
        return torch.arange(sum(sizes), device="cpu").split(sizes)

    def get_scored_ids(self, batch: Batch) -> Tensor:
        """Return the columns for which the loss reads the model's results. They are the batch's last ones."""
        return batch["input_ids"][:, 1:]

    def record(self, batch: Batch, indices: Tensor, outputs: Any) -> SimpleNamespace:
        """Store a microbatch's results, and return them as its loss has to see them."""
        fields = {name: getattr(outputs, name) for name in self.fields}
        device, width = fields["log_probs"].device, self.get_scored_ids(batch).shape[1]
        indices = to_device(indices, device)
        for name, values in fields.items():
            if name not in self.results:
                rows, widths = zip(*(self.get_scored_ids(each).shape for each in self.batches), strict=True)
                self.results[name] = torch.zeros(sum(rows), max(widths), dtype=values.dtype, device=device)
            self.results[name][indices, :width] = to_device(values.detach()[:, -width:], device)
        return SimpleNamespace(**fields)

    def take_results(self, device: torch.device | None) -> list[tuple[Batch, SimpleNamespace]]:
        """Return each batch with what the model would have returned for it, on `device` or else where the batch is."""
        batches, results, self.results = self.batches, self.results, {}
        device = device or self.get_scored_ids(batches[0]).device
        sizes = [len(indices) for indices in self._get_row_indices()]
        parts = {name: values.to(device).split(sizes) for name, values in results.items()}
        return [
            (
                {name: value.to(device) for name, value in batch.items()},
                SimpleNamespace(
                    **{name: parts[name][index][:, : self.get_scored_ids(batch).shape[1]] for name in parts}
                ),
            )
            for index, batch in enumerate(batches)
        ]

"""The base splitter, for batches of padded rows."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Batch = dict[str, Any]


class Piece(NamedTuple):
    """The rows that have to share a microbatch."""

    rows: dict[str, Tensor]  # [sides, T] without the padding at the end, or [1] for a column
    token_count: int  # that they add to a packed row, at most


class Rows:
    """Splits batches for a loss that is a sum over rows, with weights that `num_items_in_batch` fixes for the update.

    A batch is `sides` blocks of B rows, and piece i is the ith row of each block.
    """

    sides = 1
    padding: ClassVar[Mapping[str, int]] = {"input_ids": 0, "attention_mask": 0, "labels": -100}  # [sides * B, T] each
    columns: ClassVar[frozenset[str]] = frozenset()  # [B] each, and optional
    loss_has_collectives = True
    original_batches_have_collectives = False  # if the loss has them only for a batch that is not regrouped
    stays_on_host = False  # whether `compute_loss` takes a microbatch from there, so that planning it waits for nothing

    def get_fallback_reason(self, batches: Sequence[Batch]) -> str | None:
        """Return why these batches cannot be regrouped, or None."""
        names = set(batches[0])
        if unknown := names - self.padding.keys() - self.columns:
            return f"a batch has {', '.join(sorted(unknown))}"
        if missing := self.padding.keys() - names:
            return f"a batch has no {', '.join(sorted(missing))}"
        if any(set(batch) != names or not self._has_plain_shapes(batch) for batch in batches):
            return "the batches have another layout than TRL's collator gives them"
        return None

    def _has_plain_shapes(self, batch: Batch) -> bool:
        if not all(isinstance(value, Tensor) for value in batch.values()) or batch["input_ids"].ndim != 2:
            return False
        shape = batch["input_ids"].shape
        expected = {name: shape if name in self.padding else (shape[0] / self.sides,) for name in batch}
        return shape.numel() > 0 and all(value.shape == expected[name] for name, value in batch.items())

    def get_width(self, batch: Batch) -> int:
        return batch["input_ids"].shape[1]

    def split_update(self, batches: Sequence[Batch], token_limit: int, max_token_count: int) -> list[Piece]:
        """Split all batches. A microbatch has up to `token_limit` tokens, or `max_token_count` with checkpointing."""
        return [piece for batch in batches for piece in self.split(batch)]

    def split(self, batch: Batch) -> list[Piece]:
        """Split one batch. A token keeps its column, and so its position."""
        batch = {name: value.cpu() for name, value in batch.items()}
        blocks = {name: batch[name].unflatten(0, (self.sides, -1)) for name in self.padding}
        is_used = torch.stack([blocks[name] != self.padding[name] for name in blocks if name != "input_ids"])
        ends = (is_used.flatten(0, 1).any(dim=0) * torch.arange(1, is_used.shape[-1] + 1)).amax(dim=1).clamp(min=2)
        return [
            Piece(
                {name: block[:, index, :end] for name, block in blocks.items()}
                | {name: batch[name][index : index + 1] for name in self.columns & batch.keys()},
                max(tokens, 1),
            )
            for index, (end, tokens) in enumerate(zip(ends.tolist(), self._count_tokens(blocks).tolist(), strict=True))
        ]

    def _count_tokens(self, blocks: dict[str, Tensor]) -> Tensor:
        """Return each piece's token count [B], from [sides, B, T]."""
        return blocks["attention_mask"].count_nonzero(dim=(0, 2))

    def join(self, pieces: Sequence[Piece]) -> Batch:
        batch = {}
        for name in pieces[0].rows:
            parts = [piece.rows[name] for piece in pieces]
            if name in self.padding:
                rows = [part[side] for side in range(self.sides) for part in parts]
                batch[name] = pad_sequence(rows, batch_first=True, padding_value=self.padding[name])
            else:
                batch[name] = torch.cat(parts)
        return batch

"""The splitter for batches of preference pairs."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ...pairs.batches import IS_REPEAT, REFERENCE_COLUMNS, REPEATS, Batch, count_pairs
from .rows import Piece, Rows


class Pairs(Rows):
    """A piece is a pair's two rows. Repeats are an update's last pairs, and so stay last in their microbatch."""

    sides = 2
    padding: ClassVar[Mapping[str, int]] = {"input_ids": 0, "attention_mask": 0, "completion_mask": 0}
    columns = frozenset({*REFERENCE_COLUMNS, IS_REPEAT})
    loss_has_collectives = False
    stays_on_host = True

    def get_fallback_reason(self, batches: Sequence[Batch]) -> str | None:
        return super().get_fallback_reason([_drop_repeat_count(batch) for batch in batches])

    def split(self, batch: Batch) -> list[Piece]:
        is_repeat = torch.arange(len(batch["input_ids"]) // 2) >= count_pairs(batch)
        return super().split(_drop_repeat_count(batch) | {IS_REPEAT: is_repeat})

    def _count_tokens(self, blocks: dict[str, Tensor]) -> Tensor:
        ids, is_token, is_scored = (blocks[name] for name in self.padding)
        is_shared = (ids[0] == ids[1]) & is_token.all(dim=0).bool() & ~is_scored.any(dim=0).bool()
        return super()._count_tokens(blocks) - is_shared.cumprod(dim=1).sum(dim=1)

    def join(self, pieces: Sequence[Piece]) -> Batch:
        batch = super().join(pieces)
        repeats = int(batch.pop(IS_REPEAT).sum())
        return batch | {REPEATS: repeats} if repeats else batch


def _drop_repeat_count(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name != REPEATS}

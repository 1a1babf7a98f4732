"""The memory plan: how the vocabulary is sliced, and where E waits for the backward pass.

E is the [V, N] matrix of exponentials, one row for each vocabulary entry. A trainable head keeps as many
rows as fit in memory that it needs anyway, and recomputes the rest:

    entries   0 ........... borrowed ........... kept ........... V
    E is      in the weight gradient | in the workspace | recomputed

The borrowed rows sit at the end of the gradient's buffer. The backward pass fills that buffer from the
front, in steps that stop short of the first row of E that is still needed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

DEFAULT_WORKSPACE_BYTES = 256 * 2**20
MIN_WORKSPACE_BYTES = 2**17  # one tile: 128 x 256 in float32

# Without a weight gradient tokens are independent, and taking this many at a time keeps slices wide.
TOKEN_CHUNK = 8192
# A frozen head recomputes nothing, so it can leave part of the workspace unused for the price of a few launches.
FROZEN_SHARE = 3 / 4
# Each step over borrowed rows covers at least this fraction of the vocabulary, so there are few steps.
_MIN_STEP = 1 / 12


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def padded(tokens: int) -> int:
    """The length of a row of E, such that each starts on a cache line."""
    return round_up(tokens, 64)


@dataclass(frozen=True)
class WorkspaceBudget:
    """What the vocabulary's entries cost, in bytes, and how many there are to spend. A trace's are symbols."""

    workspace: int
    stored: int  # one entry's row of E
    passing: int  # one tile's sums, its share of the backend's logits, and a copy of its weights where one is needed
    tile: int

    def width(self, *, stored: bool) -> int:
        """The widest slice. One tile is always allowed: its size does not grow with V."""
        tiles = self.workspace // (self.passing + (self.stored * self.tile if stored else 0))
        return (max(tiles, 1) if isinstance(tiles, int) else torch.sym_max(tiles, 1)) * self.tile

    def slices(self, start: int, stop: int, *, stored: bool, held: int = 0) -> list[slice]:
        """The fewest slices that cover the range, as even as whole tiles allow.

        With `held` rows of E allocated already, a slice fits in those, or in what they leave of the workspace.
        """
        if start >= stop:
            return []
        most = self.width(stored=stored)
        if 0 < held < min(most, stop - start):
            most = max(max(held, most - held) // self.tile, 1) * self.tile
        step = compute_even_step(stop - start, most, self.tile)
        return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def compute_even_step(length: int, most: int, tile: int) -> int:
    """The least multiple of `tile` that covers `length` in as few steps as `most`, a multiple too, does."""
    return -(-length // (-(-length // most) * tile)) * tile


def get_max_width(slices: list[slice]) -> int:
    return max((part.stop - part.start for part in slices), default=0)


@dataclass(frozen=True)
class KeepPlan:
    borrowed: int  # entries below this one are kept in the weight gradient
    kept: int  # entries from there to this one are kept in the workspace
    offset: int  # the byte of the weight gradient at which E starts


NOTHING_KEPT = KeepPlan(0, 0, 0)


def plan_keeping(budget: WorkspaceBudget, vocab_size: int, gradient_row: int, in_workspace: int) -> KeepPlan:
    """`gradient_row` is the size in bytes of one row of the weight gradient, or 0 if there is none.

    The workspace has room for `in_workspace` rows of E.
    """
    min_step = max(int(vocab_size * _MIN_STEP), 2 * budget.tile)
    # The first step needs free bytes in front of E, and the last one needs them behind its rows.
    spare_rows = vocab_size - min_step
    borrowed = min(spare_rows * gradient_row // budget.stored, spare_rows) // budget.tile * budget.tile
    if in_workspace >= vocab_size or borrowed <= 0:
        return KeepPlan(0, min(in_workspace, vocab_size), 0)
    offset = (vocab_size * gradient_row - borrowed * budget.stored) // 128 * 128
    return KeepPlan(borrowed, min(borrowed + in_workspace, vocab_size), offset)


def borrowed_steps(plan: KeepPlan, budget: WorkspaceBudget, gradient_row: int) -> Iterator[slice]:
    """Slices of the borrowed entries whose gradient rows, written in turn, overwrite only E that is spent."""
    start = 0
    while start < plan.borrowed:
        reach = (plan.offset + start * budget.stored) // gradient_row
        stop = min(reach // budget.tile * budget.tile, plan.borrowed)
        yield slice(start, stop)
        start = stop

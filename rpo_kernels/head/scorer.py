"""One head and one backend, applied a slice of the vocabulary at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.contract import Head, Softmax, Tokens, accumulator_dtype, field_count
from .options import Settings
from .plan import WorkspaceBudget, padded
from .selection import Selection, gather_rows


def build_budget(settings: Settings, rows: Tensor, count: int, copies_weight: bool) -> WorkspaceBudget:
    """For `count` tokens whose hidden states have the dtype, the device and the H of `rows`."""
    backend, dtype = settings.backend, settings.dtype
    tile = backend.tile_width(rows, settings.transform)
    stored = padded(count) * backend.storage_dtype(dtype, rows.device).itemsize
    sums = backend.copies_of_sums * field_count(bool(settings.stats)) * count * accumulator_dtype(dtype).itemsize
    logits = int(backend.share_of_logits(rows) * tile) * count * accumulator_dtype(dtype).itemsize
    copy = tile * rows.shape[1] * dtype.itemsize if copies_weight else 0
    return WorkspaceBudget(settings.workspace_bytes, stored, sums + logits + copy, tile)


class Scorer:
    """Slices count entries from this rank's first one."""

    def __init__(self, weight: Tensor, bias: Tensor | None, settings: Settings) -> None:
        self.settings = settings
        self.backend = settings.backend
        self.has_stats = bool(settings.stats)
        self.accumulator = accumulator_dtype(settings.dtype)
        self.storage = self.backend.storage_dtype(settings.dtype, weight.device)
        self.vocab_size, self.channels = weight.shape
        self.copies_weight = not self._is_readable(weight)
        bias = None if bias is None else bias.to(self.accumulator).contiguous()
        self.whole = Head(weight, bias, settings.shard.start if settings.shard else 0)

    def tokens(self, hidden: Tensor, selection: Selection) -> Tokens:
        tokens = self.local_tokens(hidden, selection)
        if self.settings.shard:
            self.settings.shard.sum_(tokens.target_activations)
        return tokens

    def local_tokens(self, hidden: Tensor, selection: Selection) -> Tokens:
        """A target on another rank has the activation 0."""
        sources, settings = selection.sources, self.settings
        if not hidden.is_contiguous():
            hidden = gather_rows(hidden, sources).contiguous()
            sources = torch.arange(len(sources), device=sources.device)
        return self.backend.prepare(
            hidden.view(-1, self.channels),
            sources,
            selection.targets,
            self.whole,
            settings.transform,
            settings.dtype,
            has_filler=selection.has_filler,
        )

    def budget(self, rows: Tensor) -> WorkspaceBudget:
        """For the tokens that have these hidden states."""
        return build_budget(self.settings, rows, rows.shape[0], self.copies_weight)

    def head(self, entries: slice) -> Head:
        head = self.whole.part(entries) if entries.stop - entries.start < self.vocab_size else self.whole
        return head._replace(weight=self.readable(head.weight)) if self.copies_weight else head

    def update_online_softmax(
        self,
        tokens: Tokens,
        head: Head,
        earlier: Softmax | None,
        *,
        out: Tensor | None = None,
        **carried: Tensor | None,
    ) -> Softmax:
        """Extend the softmax over `head`. Afterwards its E in `out`, and what `merge` carries, are at the new lift."""
        sums = self.backend.project(tokens, head, self.settings.transform, out=out, stats=self.has_stats)
        return self.backend.merge(tokens, sums, earlier, self.settings.transform, stored=out, **carried)

    def merge_other_ranks(
        self, tokens: Tokens, local: Softmax, blocks: Sequence[Tensor] = (), unscaled_grad: Tensor | None = None
    ) -> Softmax:
        if not self.settings.shard:
            return local
        sums = self.settings.shard.gather_other_ranks(local.sums)
        for block in blocks or (None,):
            merged = self.backend.merge(
                tokens, sums, local, self.settings.transform, block=block, unscaled_grad=unscaled_grad
            )
        return merged

    def new_block(self, entries: int, tokens: Tokens) -> Tensor:
        """Room for `entries` rows of E, with their padding."""
        return tokens.hidden.new_empty((entries, padded(tokens.targets.shape[0])), dtype=self.storage)

    def readable(self, matrix: Tensor) -> Tensor:
        """`matrix` in the operands' dtype and in a layout that the backend reads; a copy only if need be."""
        if self._is_readable(matrix):
            return matrix
        rows = matrix.new_empty((len(matrix), -(-self.channels // 16) * 16), dtype=self.settings.dtype)
        return rows[:, : self.channels].copy_(matrix)

    def _is_readable(self, matrix: Tensor) -> bool:
        return matrix.dtype == self.settings.dtype and self.backend.reads(matrix)

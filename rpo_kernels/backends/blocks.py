"""The plain backend's projection. One buffer holds a block of logits, and every step works on it in place.

A BLAS library picks its kernel by shape, and torch its order of summation. So that the memory plan does not show
in a tile's total, each tile has a matmul of its own, and totals are taken over *groups* of tiles whose shape the
slicing does not change. The other steps round alike in any shape, so on an accelerator a block holds several groups.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .contract import Field, Head, Tokens, Transform, accumulator_dtype
from .products import accumulate, widen_operand


class Blocking(NamedTuple):
    """How a kind of device takes its work."""

    tile: int  # entries in a tile
    tokens: int  # the most in a block. It divides `plan.TOKEN_CHUNK`, so chunks do not move a block's edges
    tiles: int  # the most in a group, which takes several only as far as it has fewer tokens
    share: float  # of a slice's logits that may be held at once, beyond one group. It counts towards the workspace
    granule: int  # tokens are padded to a multiple of it
    is_queued: bool  # whether each call is a launch, and looking at a value a synchronisation


# A CPU's exp2 rounds differently at the end of a thread's share, so there a block's shape never varies.
CPU = Blocking(tile=512, tokens=2048, tiles=1, share=0, granule=1, is_queued=False)
# A group is 16 MiB in float32. To sum over a wider tile, CUDA takes twice that again as scratch.
# cuBLAS is several times slower on odd sizes.
ACCELERATOR = Blocking(tile=512, tokens=8192, tiles=32, share=1 / 8, granule=32, is_queued=True)


class BlockShape(NamedTuple):
    groups: int
    tiles: int  # in a group
    width: int  # entries in a tile


class Projector:
    """Projects one block's worth of tokens on one head, a block of entries at a time."""

    def __init__(
        self,
        tokens: Tokens,
        transform: Transform,
        shape: BlockShape,
        headroom: int,
        floor: Tensor | int,
        tilt: Tensor | None,
    ) -> None:
        tiles, width = shape.groups * shape.tiles, shape.width
        self.tokens, self.transform, self.width, self.group = tokens, transform, width, shape.tiles
        self.headroom, self.most_shift, self.tilt = headroom, -floor, tilt
        self.columns = widen_operand(tokens.hidden).T
        # The first and last rows take the writes for targets that lie outside the block.
        self.buffer = tokens.hidden.new_empty(
            (tiles * width + 2, len(tokens.hidden)), dtype=accumulator_dtype(tokens.hidden.dtype)
        )
        self.room = self.buffer[1:-1].unflatten(0, (tiles, width))

    def project(self, head: Head, sums: Tensor, out: Tensor | None, stats: bool) -> None:
        """Fill `sums` [fields, tiles, N] and `out`, as `Backend.project` describes them."""
        weights = head.weight.split(self.width)
        stop = head.start + len(head.weight)
        starts = torch.arange(head.start - 1, stop - 1, self.width, device=sums.device)
        target_rows = (self.tokens.targets - starts[:, None, None]).clamp_(0, len(self.buffer) - 1).unbind()
        blocks = []
        for first, room, block in self._blocks(len(head.weight)):
            for tile, logits in enumerate(block.unbind(), first):
                accumulate(weights[tile], self.columns, logits)
            entries = slice(first * self.width, first * self.width + block.shape[0] * block.shape[1])
            if head.bias is not None:
                block += head.bias[entries].view(len(block), -1, 1)
            stored = None if out is None else out[entries].view(block.shape)
            blocks.append(self._exponentiate(room, block, target_rows[first], stored, stats))
        for field, parts in zip(sums, zip(*blocks, strict=True), strict=True):
            field.copy_(torch.cat(parts).squeeze(1))
        sums[Field.LIFT].neg_()

    def _blocks(self, entries: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each block's first tile, the whole groups that it lies in, and the part of those which it fills."""
        whole, rest = divmod(entries, self.width)
        for first in range(0, whole, len(self.room)):
            if (left := whole - first) >= len(self.room):
                yield first, self.room, self.room
            else:
                yield first, self.room[: left + -left % self.group], self.room[:left]
        if rest:
            partial = self.room[:1, :rest]
            yield whole, partial, partial

    def _exponentiate(
        self, room: Tensor, block: Tensor, target_rows: Tensor, stored: Tensor | None, stats: bool
    ) -> list[Tensor]:
        """From the projections in `block` [tiles, width, N] to its fields, [tiles, 1, N] each, with minus the lift."""
        transform, gain = self.transform, abs(self.transform.bits_gain)
        activate_(block, transform)
        squares = block.square() if transform.softcap and stored is not None else None
        # Times `gain`, these are the gaps.
        block -= self.tokens.target_activations
        if transform.bits_gain < 0:
            block.neg_()
        if stats:
            self.buffer.scatter_(0, target_rows, 0)
            gaps = block.sum(1, keepdim=True).mul_(gain)
        self.buffer.scatter_(0, target_rows, -math.inf)
        peak = block.amax(1, keepdim=True)
        shift = torch.rsub(peak, self.headroom, alpha=gain).floor_().clamp_(max=self.most_shift)
        factors = None
        if self.tilt is not None:  # A gap of -inf has a power of 0, and must not make that NaN.
            factors = block.clamp(min=-1e9).mul_(self.tilt[0] * gain).add_(self.tilt[1])
        powers = torch.add(shift, block, alpha=gain, out=block).exp2_()
        total = self._totals(room, len(block))
        tilted = powers if factors is None else factors.mul_(powers)
        if squares is not None:
            torch.addcmul(tilted, tilted, squares, value=-1, out=stored)
        elif stored is not None:
            stored.copy_(tilted)
        if not stats:
            return [shift, total]
        norms = torch.linalg.vector_norm(powers, dim=1, keepdim=True)
        # The gaps were overwritten, but each is log2(E) - shift.
        torch.special.entr(powers, out=powers)
        weighted_gaps = powers.sum(1, keepdim=True).mul_(-math.log2(math.e)).addcmul_(shift, total, value=-1)
        return [shift, total, peak.mul_(gain), gaps, weighted_gaps, norms.square_()]

    def _totals(self, room: Tensor, tiles: int) -> Tensor:
        if len(room) <= self.group:
            totals = room.sum(1, keepdim=True)
        else:
            totals = torch.cat([group.sum(1, keepdim=True) for group in room.split(self.group)])
        return totals if len(totals) == tiles else totals[:tiles]


def activate_(projections: Tensor, transform: Transform) -> Tensor:
    return projections.mul_(transform.squash).tanh_() if transform.softcap else projections

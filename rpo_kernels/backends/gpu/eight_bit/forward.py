"""One model's forward pass over the vocabulary in 8 bits. For each slice:

quantize  the head's rows to int8, centred and with balanced channels
project   the fused kernel on int8, which stores E in fp8
refine    redo the entries that hold over `LIKELY` of all but the target, and add their share of the hidden gradient
multiply  the rest of E by the centred head, both in fp8
"""

from __future__ import annotations

import torch
from torch import Tensor

from ....torch_compat import HAS_SCALED_MM, scaled_mm
from ...contract import Field, Head, Softmax, Tokens, Transform
from ..backend import TritonBackend
from .fp8_head import BLOCK_CHANNELS, get_fp8_head, refresh_kernel
from .quantize import (
    CENTRE,
    CHANNEL_STATS,
    HEAD_SPREAD,
    OFFSET,
    ROW_STATS,
    SQUARED_NORM,
    balance_kernel,
    quantize_kernel,
)
from .refine import RUNNING_SUMS, refine_kernel
from .risk import risk_kernel

LIKELY = 1 / 128
# The small kernels hold a whole row, and `refine_kernel` all the tiles of a slice.
MAX_CHANNELS = 2**13
MAX_ENTRIES = 2**15
_MAX_CAP = 1000  # A cap multiplies the error of the cheaper tanh.


class QuantizedForward:
    max_entries = MAX_ENTRIES

    def __init__(
        self,
        backend: TritonBackend,
        tokens: Tokens,
        count: int,
        head: Head,
        transform: Transform,
        unscaled_grad: Tensor | None,
    ) -> None:
        assert backend.architecture.eight_bit is not None
        self.backend, self.config, self.transform = backend, backend.architecture.eight_bit.tile, transform
        self.tokens, self.count, self.head, self.unscaled_grad = tokens, count, head, unscaled_grad
        hidden, (self.vocab_size, self.channels) = tokens.hidden, head.weight.shape
        block = 1 << (self.channels - 1).bit_length()
        self.row_options = {"CHANNELS": self.channels, "BLOCK_H": block, "num_warps": max(block // 1024, 1)}
        self.channel_stats = self._balance()
        self.head_centre = self.channel_stats[CENTRE.value + 1]
        self.token_stats = self.channel_stats.new_empty((ROW_STATS, hidden.shape[0]))
        self.int8_tokens = tokens._replace(hidden=self._quantize(hidden, None, self.token_stats, side=0))
        self.entry_stats = self.channel_stats.new_zeros((ROW_STATS, self._padded(self.vocab_size)))
        self.sums = hidden.new_empty((RUNNING_SUMS, hidden.shape[0]), dtype=torch.float64)
        self.operands: tuple[Tensor, Tensor] | None = None
        if unscaled_grad is not None:
            # An fp8 matmul cannot add to its output, so each slice's product waits here for the next `refine`.
            self.pending = torch.empty_like(hidden)
            self.one, self.fp8_scale = self.channel_stats.new_ones(()), self.channel_stats[HEAD_SPREAD.value].mean()
            self.fp8_head = get_fp8_head(head.weight, self.config.entries)

    @staticmethod
    def is_faster(backend: TritonBackend, count: int, weight: Tensor, transform: Transform, workspace: int) -> bool:
        """Whether it can take this head at all, and beats the exact path on it."""
        config, (entries, channels) = backend.architecture.eight_bit, weight.shape
        if config is None or not HAS_SCALED_MM or not config.is_faster(count, entries, channels, workspace):
            return False
        fits = weight.dtype == torch.bfloat16 and backend.reads(weight) and channels % 16 == 0
        return fits and channels <= MAX_CHANNELS and not (transform.softcap and transform.gain > _MAX_CAP)

    def bytes_per_tile(self) -> int:
        """Of `config.entries` entries of a slice: their E, their rows of the head in int8, and their sums."""
        count = self.tokens.hidden.shape[0]
        sums = (16 if self.transform.softcap else 12) * count * self.config.parts
        return (count + self.channels) * self.config.entries + sums

    def update_online_softmax(self, entries: slice) -> None:
        """Extend the sums over the next slice."""
        head, stats = self.head.part(entries), self.entry_stats[:, entries.start :]
        checksums = None if self.unscaled_grad is None else stats.new_empty(len(head.weight), dtype=torch.int32)
        int8_weight = self._quantize(head.weight, head.bias, stats, side=1, checksums=checksums)
        int8_head = Head(int8_weight, stats[OFFSET.value], head.start)
        shape = (self.tokens.hidden.shape[0], self._padded(entries.stop - entries.start))
        stored = stats.new_empty(shape, dtype=torch.float8_e5m2)
        floor = self.sums[Field.LIFT] if entries.start else None
        tile_sums = self.backend.launch_project(
            self.config, self.int8_tokens, int8_head, self.transform, stored, floor, scales=(stats, self.token_stats)
        )
        self._refine(head, int8_head, stats, stored, tile_sums, has_earlier=entries.start > 0)
        if checksums is not None:
            self.operands = stored, self._fp8_rows(entries, checksums, stats[SQUARED_NORM.value])

    def multiply(self) -> None:
        """The hidden gradient of what the last slice left in 8 bits."""
        if self.operands:
            scaled_mm(*self.operands, self.one, self.fp8_scale, out=self.pending)
            self.operands = None  # Only one slice is budgeted.

    def verdict(self, entries: int) -> Tensor:
        """Whether the sums over the first `entries` are accurate enough."""
        verdict = self.sums.new_empty((), dtype=torch.int32)
        self.backend.launch(
            risk_kernel,
            1,
            sums=self.sums,
            token_stats=self.token_stats,
            entry_scales=self.entry_stats,
            entry_squares=self.entry_stats[SQUARED_NORM.value],
            target_activations=self.tokens.target_activations,
            verdict=verdict,
            token_count=self.count,
            stride=self.sums.shape[1],
            entry_count=entries,
            is_complete=int(entries == self.vocab_size),
            slope=self.transform.slope,
            gain=self.transform.gain,
            BLOCK=4096,
            num_warps=16,
        )
        return verdict

    def finish(self) -> Softmax:
        if self.unscaled_grad is not None:
            self.unscaled_grad += self.pending
        return self.backend.merge(self.tokens, self.sums[: Field.PEAK, None], None, self.transform)

    def _padded(self, entries: int) -> int:
        """What the fused kernel reads of its vectors, and writes of a row of E."""
        return entries + -entries % self.config.entries

    def _balance(self) -> Tensor:
        hidden, weight = self.tokens.hidden, self.head.weight
        channel_stats = hidden.new_empty((CHANNEL_STATS, self.channels), dtype=torch.float32)
        self.backend.launch(
            balance_kernel,
            -(-self.channels // 32),
            hidden=hidden,
            weight=weight,
            channel_stats=channel_stats,
            token_count=self.count,
            entry_count=self.vocab_size,
            CHANNELS=self.channels,
            WEIGHT_STRIDE=weight.stride(0),
            SAMPLE=512,
            BLOCK_H=32,
            num_warps=8,
        )
        return channel_stats

    def _quantize(
        self, matrix: Tensor, bias: Tensor | None, stats: Tensor, side: int, checksums: Tensor | None = None
    ) -> Tensor:
        count, out = matrix.shape[0], matrix.new_empty(matrix.shape, dtype=torch.int8)
        rows = max(2048 // self.row_options["BLOCK_H"], 1)  # at a time
        self.backend.launch(
            quantize_kernel,
            min(-(-count // rows), self.backend.multiprocessors * 12),
            rows=matrix,
            out=out,
            channel_stats=self.channel_stats,
            bias=stats if bias is None else bias,
            row_stats=stats,
            checksums=stats if checksums is None else checksums,
            row_count=count,
            stride=stats.stride(0),
            STRIDE=matrix.stride(0),
            SIDE=side,
            BIASED=bias is not None,
            CHECKSUMS=checksums is not None,
            ROWS=rows,
            STAGES=4,
            maxnreg=168,  # Three programs of four warps then share a multiprocessor.
            **self.row_options,
        )
        return out

    def _refine(
        self, head: Head, int8_head: Head, stats: Tensor, stored: Tensor, tile_sums: Tensor, *, has_earlier: bool
    ) -> None:
        hidden, transform, config = self.tokens.hidden, self.transform, self.config
        count, blocks = hidden.shape[0], stored.shape[1] // config.entries
        # It waits on memory, so it gets the fewest registers that do not spill, for more tokens at once.
        registers = 128 if self.unscaled_grad is not None else 80 if transform.softcap else 72
        self.backend.launch(
            refine_kernel,
            count,
            hidden=hidden,
            weight=head.weight,
            int8_hidden=self.int8_tokens.hidden,
            int8_weight=int8_head.weight,
            stored=stored,
            unscaled_grad=hidden if self.unscaled_grad is None else self.unscaled_grad,
            pending=hidden if self.unscaled_grad is None else self.pending,
            centre=self.head_centre,
            bias=stats if head.bias is None else head.bias,
            token_scales=self.token_stats,
            entry_scales=stats,
            entry_offsets=int8_head.bias,
            target_activations=self.tokens.target_activations,
            tile_sums=tile_sums,
            sums=self.sums,
            token_count=count,
            tile_count=tile_sums.shape[1],
            block_count=blocks,
            has_earlier=int(has_earlier),
            squash=transform.squash,
            bits_gain=transform.bits_gain,
            WEIGHT_STRIDE=head.weight.stride(0),
            BIASED=head.bias is not None,
            CAPPED=transform.softcap is not None,
            WITH_GRAD=self.unscaled_grad is not None,
            LIKELY=LIKELY,
            WIDTH=config.width,
            TILES=MAX_ENTRIES // config.width,
            BLOCK_V=config.entries,
            maxnreg=registers + (0 if head.bias is None else 32),
            **self.row_options,
        )

    def _fp8_rows(self, entries: slice, row_checksums: Tensor, squares: Tensor) -> Tensor:
        """[padded entries, H] of the kept head, brought up to date."""
        weight, block = self.head.weight[entries], self.config.entries
        values = self.fp8_head.values[:, entries.start : self._padded(entries.stop)]
        block_count, channel_blocks = self.fp8_head.checksums.shape
        self.backend.launch(
            refresh_kernel,
            values.shape[1] // block * channel_blocks,
            weight=weight,
            values=values,
            checksums=self.fp8_head.checksums[entries.start // block :],
            row_checksums=row_checksums,
            centre=self.head_centre,
            fp8_scale=self.fp8_scale,
            squares=squares,
            entry_count=weight.shape[0],
            block_count=block_count,
            CHANNELS=self.channels,
            STRIDE=weight.stride(0),
            BLOCK_V=block,
            BLOCK_H=BLOCK_CHANNELS,
            num_warps=8,
        )
        return values.T

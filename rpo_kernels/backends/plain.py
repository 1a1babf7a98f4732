"""The backend contract, written in plain torch. Faster backends override the steps that they fuse."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from . import products
from .blocks import ACCELERATOR, CPU, Blocking, BlockShape, Projector, activate_
from .contract import (
    ExponentOffsetRule,
    Field,
    Head,
    PairFormula,
    Softmax,
    Tokens,
    Transform,
    UnscaledGradient,
    accumulator_dtype,
    field_count,
)

# A registered op cannot take an object, so it takes a backend's key.
BY_KEY: weakref.WeakValueDictionary[str, Backend] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


class Backend:
    """Runs on any device and dtype. Shapes: N tokens, H channels, W vocabulary entries."""

    name = "torch"
    # What `merge` holds at its peak, as a multiple of the tile sums that it is given.
    copies_of_sums = 8
    # Whether its kernels take a tensor's address, and so cannot see through a wrapper.
    reads_addresses = False
    key: str

    def __new__(cls, *_: Any, **__: Any) -> Any:
        backend = super().__new__(cls)
        backend.key = f"{cls.__qualname__} {next(_serial_numbers)}"
        BY_KEY[backend.key] = backend
        return backend

    def blocking(self, tensor: Tensor) -> Blocking:
        """How the steps below divide their work on this tensor's device."""
        return CPU if tensor.is_cpu else ACCELERATOR

    def token_granule(self, hidden: Tensor) -> int:
        """`prepare` pads the tokens to a multiple of it."""
        return self.blocking(hidden).granule

    def tile_width(self, hidden: Tensor, transform: Transform) -> int:
        """Entries that share a lift. Slices of the vocabulary start at multiples of it."""
        return self.blocking(hidden).tile

    def share_of_logits(self, hidden: Tensor) -> float:
        """How much of a slice's logits `project` holds at once, in the accumulator's dtype."""
        return self.blocking(hidden).share

    def storage_dtype(self, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        """The dtype of E for operands of `dtype`."""
        return dtype if products.multiplies_natively(dtype, device) else torch.float32

    def sums_dtype(self, hidden: Tensor) -> torch.dtype:
        """The dtype of merged sums."""
        return torch.float32 if hidden.device.type == "mps" else torch.float64

    def reads(self, matrix: Tensor) -> bool:
        """Whether `project` takes this layout. Rows that are dense and 16-byte aligned must do."""
        return self.reads_strides(matrix)

    def reads_strides(self, matrix: Tensor) -> bool:
        """The part of `reads` that needs no address, and so can be asked in a trace."""
        return True

    def select_quantized_forward(self, count: int, weight: Tensor, transform: Transform, workspace_bytes: int) -> Any:
        """The class that scores `count` tokens on this frozen head in 8 bits, or None unless that is faster."""
        return None

    def prepare(
        self,
        hidden: Tensor,
        sources: Tensor,
        targets: Tensor,
        head: Head,
        transform: Transform,
        dtype: torch.dtype,
        *,
        has_filler: bool = False,
    ) -> Tokens:
        """Gather rows `sources` [N] of the contiguous `hidden` [any, H] in `dtype`, with their targets' activations.

        An activation is 0 where the target lies outside `head`, and NaN where it is not finite.
        `head.weight` may have any float dtype and strides. With `has_filler`, a negative target's row becomes 0.
        """
        blocking = self.blocking(hidden)
        hidden = hidden.index_select(0, sources).to(dtype)
        if has_filler:
            hidden.masked_fill_((targets < 0)[:, None], 0)
        if missing := -len(hidden) % blocking.granule:
            hidden, targets = pad(hidden, (0, 0, 0, missing)), pad(targets, (0, missing), value=-1)
        entries, is_inside = _nearest(targets - head.start, len(head.weight))
        # Tensor cores round towards zero. Taking these from a matmul too lets that bias cancel in the gaps.
        step, group = (blocking.tokens, blocking.granule) if blocking.is_queued else (128, 128)
        parts = zip(entries.split(step), hidden.split(step), strict=True)
        projections = torch.cat([products.dot_rows(head.weight[ids].to(dtype), rows, group) for ids, rows in parts])
        if head.bias is not None:
            projections += head.bias[entries]
        return Tokens(hidden, targets, (projections * 0).add_(activate_(projections, transform)).where(is_inside, 0))

    def project(
        self,
        tokens: Tokens,
        head: Head,
        transform: Transform,
        *,
        out: Tensor | None = None,
        floor: Tensor | None = None,
        stats: bool = False,
        tilt: Tensor | None = None,
    ) -> Tensor:
        """Project, exponentiate and sum each tile. Returns the sums, [fields, tiles, N].

        A tile's lift and total depend on its own entries only, and not on `out`, `stats` or `tilt`.

        Args:
            tokens: `hidden` has the dtype of `head.weight`.
            head: its bias is contiguous and in the accumulator's dtype.
            out: [W, N] with dense, 16-byte aligned rows. Receives E at its tile's lift, times the
                cap's factor `1 - activation ** 2`.
            floor: [N] float64, in place of the lift rule's floor.
            tilt: [2, N] slopes and intercepts, contiguous and in the accumulator's dtype. What `out` receives is
                multiplied by `slope * gap + intercept`.
        """
        hidden = tokens.hidden
        dtype = accumulator_dtype(hidden.dtype)
        rule = ExponentOffsetRule.for_storage(self.storage_dtype(hidden.dtype, hidden.device))
        blocking, width = self.blocking(hidden), self.tile_width(hidden, transform)
        sums = hidden.new_empty((field_count(stats), -(-len(head.weight) // width), len(hidden)), dtype=dtype)
        # A cap's factor takes as much room again as the block.
        step = blocking.tokens // 2 if transform.softcap else blocking.tokens
        buffers = 1 + bool(transform.softcap) + (tilt is not None)
        # What a block may hold, in tiles times tokens.
        allowance = blocking.share * sums.shape[1] * len(hidden) / buffers
        for first in range(0, len(hidden), step):
            rows = slice(first, first + step)
            some = Tokens(*(part[rows] for part in tokens))
            tiles = min(step // len(some.hidden), blocking.tiles)
            groups = math.ceil(min(allowance / len(some.hidden), sums.shape[1]) / tiles)
            shape = BlockShape(max(groups, 1), tiles, width)
            least = rule.floor if floor is None else floor[rows].to(dtype)
            own_tilt = None if tilt is None else tilt[:, rows]
            Projector(some, transform, shape, rule.headroom, least, own_tilt).project(
                head, sums[:, :, rows], None if out is None else out[:, rows], stats
            )
        return sums

    def merge(
        self,
        tokens: Tokens,
        tile_sums: Tensor,
        earlier: Softmax | None,
        transform: Transform,
        *,
        stored: Tensor | None = None,
        block: Tensor | None = None,
        unscaled_grad: Tensor | None = None,
    ) -> Softmax:
        """Add `tile_sums` [fields, tiles, N] to the `earlier` softmax, at one lift for each token.

        Three things are brought to the new lift in place: the E that was `stored` [W, N] at these tiles' lifts,
        and from the earlier lift a `block` [any, N] of E and `unscaled_grad` [N, H].
        """
        hidden = tokens.hidden
        rule = ExponentOffsetRule.for_storage(self.storage_dtype(hidden.dtype, hidden.device))
        parts = tile_sums.to(self.sums_dtype(hidden))
        if earlier is not None:
            parts = torch.cat([earlier.sums[:, None], parts], dim=1)
        lifts = parts[Field.LIFT]
        lift = lifts.amax(0)
        total = ((lifts - lift).exp2_() * parts[Field.TOTAL]).sum(0)
        # The total is stored too, as the target's entry.
        lift += (total.log2().ceil_() - rule.headroom).clamp_(min=0)
        factors = (lifts - lift).exp2_()
        # A running sum adds in one order, however the tiles were grouped into slices.
        total = (factors * parts[Field.TOTAL]).cumsum_(0)[-1]
        sums = [lift, total]
        if len(parts) > Field.PEAK:
            sums += [
                parts[Field.PEAK].amax(0),
                parts[Field.GAPS].sum(0),
                (factors * parts[Field.WEIGHTED_GAPS]).sum(0),
                (factors.square() * parts[Field.SQUARES]).sum(0),
            ]
        dtype = accumulator_dtype(hidden.dtype)
        for carried in (block, None if unscaled_grad is None else unscaled_grad.T):
            if carried is not None:
                self._rescale_(carried, factors[:1].to(dtype), len(carried))
        if stored is not None:
            self._rescale_(stored, factors[-tile_sums.shape[1] :].to(dtype), self.tile_width(hidden, transform))
        logprobs = logsigmoid((total.log2() + lift) * -math.log(2))
        prob_scale = (total + (-lift).exp2()).reciprocal()
        entries = total * (tokens.target_activations.square() - 1) if transform.softcap else -total
        return Softmax(torch.stack(sums), logprobs.to(dtype), prob_scale.to(dtype), entries.to(dtype))

    def sum_runs(self, values: Tensor, bounds: Tensor) -> Tensor:
        """[S] the sums of `values` between neighbouring `bounds` [S + 1], in a fixed order."""
        if values.is_cuda:
            return torch.segment_reduce(values, "sum", offsets=bounds, unsafe=True)
        if values.is_cpu:  # Here it adds from left to right, which in float32 loses digits in a long response.
            return torch.segment_reduce(values.double(), "sum", offsets=bounds, unsafe=True).to(values.dtype)
        # Other devices have no segment_reduce.
        tokens = torch.arange(len(values), device=values.device)
        groups = zip(bounds[:-1, None].split(64), bounds[1:, None].split(64), strict=True)
        return torch.cat([values.where((starts <= tokens) & (tokens < stops), 0).sum(1) for starts, stops in groups])

    def place_targets(self, block: Tensor, start: int, targets: Tensor, target_entries: Tensor) -> None:
        """Write the targets' entries into `block` [W, N], the rows of E from `start` on."""
        rows, is_inside = _nearest(targets - start, len(block))
        places = (rows, torch.arange(len(rows), device=rows.device))
        block[places] = target_entries.to(block.dtype).where(is_inside, block[places])

    def scale_rows(self, rows: Tensor, coefficients: Tensor, dtype: torch.dtype) -> Tensor:
        """`rows` [N, H] times `coefficients`, rounded once to `dtype`. Appended rows have none, and come out 0."""
        out, count = rows.new_empty(rows.shape, dtype=dtype), len(coefficients)
        torch.mul(rows[:count], coefficients[:, None], out=out[:count])
        out[count:] = 0
        return out

    def write_hidden_gradient(
        self,
        out: Tensor,
        sources: Tensor,
        coefficients: Tensor,
        gradient: UnscaledGradient,
        head: Head,
        dtype: torch.dtype,
        *,
        has_filler: bool = False,
    ) -> None:
        """Complete `gradient` with `head`'s rows in `dtype`, scale it, and write it to the zeros in `out[sources]`."""
        non_target, targets, target_entries = (part[: len(sources)] for part in gradient)
        entries, is_inside = _nearest(targets - head.start, len(head.weight))
        factors = target_entries.where(is_inside, 0)[:, None]
        rows = head.weight[entries].to(dtype).to(factors.dtype).mul_(factors).add_(non_target)
        rows = rows.mul_(coefficients[:, None]).to(out.dtype)
        if has_filler:  # A filler's source may be a real token's too.
            out.index_add_(0, sources, rows.masked_fill_((targets < 0)[:, None], 0))
        else:
            out.index_copy_(0, sources, rows)

    def multiply(
        self, left: Tensor, right: Tensor, out: Tensor, *, add: bool = False, scale: Tensor | None = None
    ) -> None:
        """Write `left @ right` to `out`, accumulating in at least float32 and rounding once.

        Args:
            left: [M, K] in the storage dtype: a block of E or its transpose.
            right: [K, H] in the storage dtype or the operands'.
            out: [M, H], contiguous, in any float dtype.
            add: add to `out`, which then has the accumulator's dtype.
            scale: a scalar applied before rounding. Comes with float16 storage only, and without `add`.
        """
        # An odd vocabulary would put the whole product on a slow cuBLAS kernel, so its last few entries go apart.
        (rows, depth), is_queued = left.shape, self.blocking(left).is_queued
        if is_queued and 0 < (whole := rows // 8 * 8) < rows:
            products.multiply(left[:whole], right, out[:whole], add, scale)
            products.multiply(left[whole:], right, out[whole:], add, scale)
        elif is_queued and 0 < (whole := depth // 8 * 8) < depth and out.dtype == torch.float32 and scale is None:
            products.multiply(left[:, :whole], right[:whole], out, add, None)
            products.multiply(left[:, whole:], right[whole:], out, True, None)
        else:
            products.multiply(left, right, out, add, scale)

    def evaluate(self, formula: PairFormula, *tensors: Tensor) -> Sequence[Tensor]:
        """`formula(*tensors)`, in fewer launches if the backend can."""
        return formula(*tensors)

    def _rescale_(self, matrix: Tensor, factors: Tensor, width: int) -> None:
        """Multiply each run of `width` rows of `matrix` by its row of `factors`."""
        if self.blocking(matrix).is_queued:
            whole = len(matrix) // width
            matrix[: whole * width].unflatten(0, (whole, width)).mul_(factors[:whole, None])
            if whole < len(factors):
                matrix[whole * width :].mul_(factors[whole])
            return
        # Few runs need it, and here looking costs no synchronisation.
        for run in (factors != 1).any(1).nonzero().flatten().tolist():
            matrix[run * width : (run + 1) * width].mul_(factors[run])


def _nearest(entries: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """`entries` moved into 0 to `width`, and which were there already. Dropping the rest would synchronise."""
    nearest = entries.clamp(0, width - 1)
    return nearest, nearest == entries

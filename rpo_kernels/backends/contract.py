"""What a backend is given and what it returns.

Every logit is measured against its token's target logit, in bits:

    gap[v, t] = (z[v, t] - z[y[t], t]) * log2(e)
    E[v, t]   = 2 ** (gap[v, t] - lift[t]),   and 0 where v is the target
    logp[t]   = -log(1 + 2 ** lift[t] * sum over v of E[v, t])

The lift is a whole number that keeps E inside its dtype's range. In bfloat16 it is 0 unless the target
is very unlikely. A kernel picks it for each tile of the vocabulary alone, so tiles do not wait for each
other. Merging then rescales the rare tile that disagrees with its token, by an exact power of two.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Transform:
    """From a projection `x` to the logit `gain * activation`, where activation is x or tanh(squash * x)."""

    logit_scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    @property
    def squash(self) -> float:
        """0 when there is no cap."""
        return float(self.logit_scale) / float(self.softcap) if self.softcap else 0.0

    @property
    def gain(self) -> float:
        return float(self.softcap or self.logit_scale) / float(self.temperature)

    @property
    def bits_gain(self) -> float:
        return self.gain * math.log2(math.e)

    @property
    def slope(self) -> float:
        """d logit / d x, without the cap's factor `1 - activation ** 2`."""
        return float(self.logit_scale) / float(self.temperature)


class Head(NamedTuple):
    """The vocabulary entries from `start` on."""

    weight: Tensor  # [W, H]
    bias: Tensor | None  # [W]
    start: int = 0

    def part(self, entries: slice) -> Head:
        return Head(self.weight[entries], None if self.bias is None else self.bias[entries], self.start + entries.start)


MAX_GRANULE = 128  # What a backend pads N to a multiple of divides this.


class Tokens(NamedTuple):
    """Scored tokens, ready for a kernel. A filler, or a row that the backend appends, is 0 and has the target -1."""

    hidden: Tensor  # [N, H]
    targets: Tensor  # [N] int64 ids in the whole vocabulary; they may lie outside a `Head`
    target_activations: Tensor  # [N]


class Field(enum.IntEnum):
    """The first axis of a tensor of sums. Each runs over the entries that are not the target."""

    LIFT = 0
    TOTAL = 1  # sum of E
    # The rest are present only when statistics are asked for.
    PEAK = 2  # largest gap, -inf if there is no entry
    GAPS = 3  # sum of gap
    WEIGHTED_GAPS = 4  # sum of E * gap, where E = 0 contributes 0 whatever the gap
    SQUARES = 5  # sum of E * E


_ALL_FIELDS, _FIELDS_WITHOUT_STATS = len(Field), Field.PEAK.value  # An enum is slow to ask in every launch.


def field_count(stats: bool) -> int:
    return _ALL_FIELDS if stats else _FIELDS_WITHOUT_STATS


class Softmax(NamedTuple):
    """Each token's softmax over the entries merged so far."""

    sums: Tensor  # [fields, N], float64 so that the slicing of the vocabulary does not show in the result
    logprobs: Tensor  # [N]
    prob_scale: Tensor  # [N] an entry's probability is its E times this
    target_entries: Tensor  # [N] minus the total, times the cap's factor: the target's place in the gradient


class UnscaledGradient(NamedTuple):
    """Each token's hidden gradient before its coefficient: `non_target + target_entries * weight[targets]`."""

    non_target: Tensor  # [N, H] E.T @ weight, in the accumulator's dtype
    targets: Tensor
    target_entries: Tensor


PairFormula = Callable[..., Sequence[Tensor]]
"""An object whose fields are its settings, and which is called on [2B] tensors: the chosen half, then the rejected.

Its first output is a scalar, and is the only one with a gradient. Only the first tensor gets one.
"""


class ExponentOffsetRule(NamedTuple):
    """A tile's lift is `max(ceil(largest gap) - headroom, floor)`."""

    headroom: int
    floor: int

    @staticmethod
    def for_storage(dtype: torch.dtype) -> ExponentOffsetRule:
        # float16 and fp8 have so little range that every token is moved to the top of it.
        # 48 leaves room in float32 for the sum of squares.
        return (
            ExponentOffsetRule(14, -100) if dtype in (torch.float16, torch.float8_e5m2) else ExponentOffsetRule(48, 0)
        )


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32

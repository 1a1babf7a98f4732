"""The options of a call: as the user gives them, and as they apply to one model's tensors."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..backends import Backend, check_backend, choose_backend
from ..backends.contract import Transform
from ..checks import check_choice, check_number, check_positive_int, check_type
from .plan import DEFAULT_WORKSPACE_BYTES, MIN_WORKSPACE_BYTES
from .shards import VocabShard
from .statistics import STATS


class Settings(NamedTuple):
    """`HeadOptions` with the backend chosen."""

    backend: Backend
    dtype: torch.dtype  # of the matmuls' operands
    transform: Transform
    workspace_bytes: int
    stats: tuple[str, ...] = ()
    shard: VocabShard | None = None

    @property
    def has_entropy(self) -> bool:
        """It is then the first of `stats`."""
        return "entropy" in self.stats


@dataclass(frozen=True, eq=False)  # torch.compile in 2.11 cannot hash the fields of one that it traces.
class HeadOptions:
    """The arguments of `token_logprobs` that say how tokens are scored. It checks them when it is made."""

    temperature: float = 1.0
    stats: Collection[str] = ()
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES
    backend: str | Backend = "auto"
    logit_scale: float = 1.0
    softcap: float | None = None
    eight_bit: bool = False  # read by `score_rows`

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature)
        if isinstance(self.stats, str) or not isinstance(self.stats, (tuple, Collection)):
            raise TypeError(f"stats must be a collection of names, such as ('entropy',), not {self.stats!r}")
        for name in self.stats:
            check_choice("each of stats", name, STATS)
        check_positive_int("workspace_bytes", self.workspace_bytes)
        check_backend(self.backend)
        check_type("eight_bit", self.eight_bit, bool)
        check_number("logit_scale", self.logit_scale)
        if self.softcap is not None:
            check_number("softcap", self.softcap)

    def ordered_stats(self) -> tuple[str, ...]:
        """Each once, in the order of `STATS`."""
        return tuple(name for name in STATS if name in self.stats) if self.stats else ()

    def settings(self, device: torch.device, dtype: torch.dtype, shard: VocabShard | None = None) -> Settings:
        """For the kernels, on operands of `dtype`."""
        if self.workspace_bytes < MIN_WORKSPACE_BYTES:
            raise ValueError(
                f"workspace_bytes must hold one tile, {MIN_WORKSPACE_BYTES} bytes, not {self.workspace_bytes}"
            )
        backend = choose_backend(self.backend, device, dtype)
        transform = Transform(self.logit_scale, self.softcap, self.temperature)
        return Settings(backend, dtype, transform, self.workspace_bytes, self.ordered_stats(), shard)

"""What the user asked for, and what each kind of device gets without asking."""

from dataclasses import dataclass, fields
from typing import Any

import torch

from ...checks import check_number, check_positive_int, check_type


@dataclass(frozen=True)
class Settings:
    fast_step: bool | None
    max_memory_gib: float | None
    tokens_per_pass: int | None
    recompute_as_needed: bool

    def __post_init__(self) -> None:
        if self.fast_step is not None:
            check_type("fast_step", self.fast_step, bool)
        if self.max_memory_gib is not None:
            check_number("max_memory_gib", self.max_memory_gib)
        if self.tokens_per_pass is not None:
            check_positive_int("tokens_per_pass", self.tokens_per_pass)

    @classmethod
    def read(cls, *owners: Any) -> "Settings":
        """Read each setting from the first of `owners` that has it."""
        names = [field.name for field in fields(cls)]
        return cls(*(next(getattr(owner, name) for owner in owners if hasattr(owner, name)) for name in names))

    def get_eager_reason(self, device: torch.device) -> str | None:
        return "compiling gains nothing on a CPU" if self.fast_step is None and device.type == "cpu" else None

    def allows_graphs(self, device: torch.device) -> bool:
        """Graphs have not run on a GPU, so they need `fast_step=True`."""
        return device.type == "cuda" and bool(self.fast_step)

    def get_token_limit(self, device: torch.device, hidden_size: int) -> int:
        """Return a token count at which a microbatch's fixed cost is a small part of its time."""
        return self.tokens_per_pass or (2048 if device.type == "cpu" else 8192 if hidden_size <= 2048 else 4096)

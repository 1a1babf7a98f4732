"""What a model does to its head's output. It is learned from probe logits, never from the config."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

# Powers of two, so that no cast on the way rounds them.
_TINY, _HUGE = 2.0**-14, 2.0**15


def build_probe_logits(width: int, device: torch.device) -> Tensor:
    """Return [1, 4, width]: a row that shows the slope at 0, one that saturates a cap, and two that span +-100."""
    spread = torch.randint(-200, 201, (width,), generator=torch.Generator().manual_seed(0), device="cpu") / 2
    rows = (torch.full_like(spread, _TINY), torch.full_like(spread, _HUGE), spread, -spread)
    return torch.stack(rows)[None].to(device, torch.float32)


@dataclass(frozen=True)
class LogitTransform:
    """Keeps the first `vocab_size` logits, scales them and caps them."""

    vocab_size: int
    logit_scale: float
    softcap: float | None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits[..., : self.vocab_size] * self.logit_scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)

    @staticmethod
    def fit(probe: Tensor, transformed: Tensor) -> LogitTransform | None:
        """Return the transform that turns `probe` into `transformed`, or None if no transform of this form does."""
        if transformed.shape[:-1] != probe.shape[:-1] or transformed.shape[-1] > probe.shape[-1]:
            return None
        scale, top = float(transformed[0, 0, 0]) / _TINY, float(transformed[0, 1, 0])
        if not (scale > 0 and top > 0):
            return None
        transform = LogitTransform(transformed.shape[-1], scale, top if top < 0.99 * scale * _HUGE else None)
        return transform if are_logits_close(transformed, transform(probe)) else None


def are_logits_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether the two are equal up to float32 rounding."""
    return actual.shape == expected.shape and torch.allclose(actual.to(expected), expected, rtol=2e-6, atol=0)

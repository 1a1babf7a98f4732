"""Token log-probabilities and the RPO loss, straight from hidden states and an lm-head."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backends import which_backend
    from .head.selection import ScoredTokens, select_tokens
    from .logprobs import TokenLogprobs, token_logprobs
    from .loss import fused_rpo_loss
    from .objective import RPOOutput, rpo_loss

__all__ = [
    "RPOOutput",
    "ScoredTokens",
    "TokenLogprobs",
    "fused_rpo_loss",
    "rpo_loss",
    "select_tokens",
    "token_logprobs",
    "which_backend",
]
_MODULE_NAMES = ("backends", "head.selection", "logprobs", "loss", "objective")


def __getattr__(name: str) -> Any:
    """Import the public names on first use, so that the command's `--help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = [vars(import_module(f"{__name__}.{module_name}")) for module_name in _MODULE_NAMES]
    globals().update({each: module[each] for module in modules for each in __all__ if each in module})
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

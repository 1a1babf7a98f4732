"""TRL's trainers with the fused head and each prompt run once, and its DPO trainer with RPO's imitation term."""

from typing import TYPE_CHECKING, Any

from .version import check_trl_version

# First, because another release may lack the names that the modules below import.
check_trl_version()

from .config import RPOConfig  # noqa: E402
from .data import DataError, load_pairs  # noqa: E402
from .fused.mixin import FusedMixin  # noqa: E402
from .rpo_trainer import RPOTrainer  # noqa: E402

if TYPE_CHECKING:
    from .trainers import GRPOTrainer, KTOTrainer, RLOOTrainer, SFTTrainer

__all__ = [
    "DataError",
    "FusedMixin",
    "GRPOTrainer",
    "KTOTrainer",
    "RLOOTrainer",
    "RPOConfig",
    "RPOTrainer",
    "SFTTrainer",
    "load_pairs",
]


def __getattr__(name: str) -> Any:
    """TRL's other trainers are imported on demand, because two of them import vLLM where it is installed."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import trainers

    return getattr(trainers, name)

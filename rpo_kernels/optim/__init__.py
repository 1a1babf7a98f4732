"""Optimizers that apply the float32 update to 16-bit parameters. They need only torch."""

from .adamw import CompensatedAdamW
from .master_weights import MasterWeightOptimizer

__all__ = ["CompensatedAdamW", "MasterWeightOptimizer"]

"""Runs a trainer's updates in microbatches of a steady size, and checkpoints only what does not fit."""

from .mixin import FastStepMixin
from .splitters.rows import Rows

__all__ = ["FastStepMixin", "Rows"]

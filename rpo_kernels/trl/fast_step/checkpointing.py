"""Turns the activation checkpointing that transformers has set up on and off, layer by layer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ...hf.compat import CHECKPOINT_FLAG, is_checkpointed


class CheckpointingController:
    """With `is_automatic`, it holds the flags off between microbatches, so a replayed one has nothing to switch."""

    def __init__(self, *, is_automatic: bool) -> None:
        self.is_automatic = is_automatic
        self.layers: list[nn.Module] = []
        self._disabled: dict[nn.Module, None] = {}  # an ordered set of the modules whose flag it has turned off

    def refresh(self, flagged: Sequence[nn.Module]) -> tuple[int, int]:
        """Read the flags as transformers or a callback has left them. Return the fewest and the most layers to use."""
        self.layers = [module for module in flagged if isinstance(module, GradientCheckpointingLayer)]
        if self.is_automatic:
            self._disabled |= dict.fromkeys(filter(is_checkpointed, flagged))
            self._set_flags(False)
        fixed_count = sum(map(is_checkpointed, self.layers))
        return fixed_count, fixed_count + sum(layer in self._disabled for layer in self.layers)

    @contextmanager
    def checkpoint_first(self, layer_count: int) -> Iterator[None]:
        """Checkpoint the first `layer_count` layers. The backward pass frees the others before it recomputes these."""
        if not (self.is_automatic and layer_count):
            yield
            return
        self._set_flags(True)
        for layer in [layer for layer in self.layers if layer in self._disabled][layer_count:]:
            vars(layer)[CHECKPOINT_FLAG] = False
        try:
            yield
        finally:
            self._set_flags(False)

    def restore(self) -> None:
        self._set_flags(True)
        self._disabled = {}

    def _set_flags(self, value: bool) -> None:
        for module in self._disabled:
            vars(module)[CHECKPOINT_FLAG] = value

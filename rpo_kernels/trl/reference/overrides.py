"""Switches a policy to its reference and back by writing to its modules' dictionaries.

A reference pass may be a single CUDA graph replay, so nothing here calls Python code for each module or parameter.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import nn

from ...torch_compat import get_children, get_parameters

Override = tuple[dict[str, Any], str, object]
"""A dictionary, a key, and the value that it has during a reference pass."""

_MISSING = object()


@contextmanager
def apply_overrides(overrides: Sequence[Override]) -> Iterator[None]:
    """Set each entry, and restore it on exit.

    Python looks in an instance's `__dict__` before `nn.Module` looks in its parameters. So a weight is overridden
    without touching the parameter that the optimizer and the distributed engines hold.
    """
    previous_values = [table.get(key, _MISSING) for table, key, _ in overrides]
    try:
        for table, key, value in overrides:
            table[key] = value
        yield
    finally:
        for (table, key, _), value in zip(overrides, previous_values, strict=True):
            if value is _MISSING:
                table.pop(key, None)
            else:
                table[key] = value


class ModuleIndex:
    """A model's modules, with a cheap check of whether overrides that were built from them are still valid."""

    def __init__(self, model: nn.Module, *, tracks_parameters: bool) -> None:
        """`tracks_parameters` must be off under a sharding engine, which swaps them around every forward pass."""
        self.modules = list(model.modules())
        # Live views of the modules' own dictionaries.
        self._children = [get_children(module) for module in self.modules]
        self._parameters = [get_parameters(module).values() for module in self.modules if tracks_parameters]
        self._signature = self._compute_signature()

    def is_current(self) -> bool:
        """Check that no module was replaced, and that no parameter was moved, cast or unfrozen."""
        return self._compute_signature() == self._signature

    def _compute_signature(self) -> object:
        parameters = chain.from_iterable(self._parameters)
        layouts = [(each.dtype, each.device, each.requires_grad) for each in parameters if each is not None]
        return list(chain.from_iterable(self._children)), layouts

"""Wraps the forward of some modules for one model call, and again when activation checkpointing repeats them."""

from __future__ import annotations

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType, MethodType
from typing import Any

from torch import nn
from torch.utils import checkpoint as torch_checkpoint

from . import compat
from .errors import NotPackableError
from .wrappers import Forward, patch_attribute

ForwardWrapper = Callable[[Forward], Forward]


class ForwardPatches:
    """Maps module paths to wrappers. The work of a call grows with their number, and not with the model's size."""

    def __init__(self, model: nn.Module, wrappers: Mapping[str, ForwardWrapper]) -> None:
        self._wrappers: dict[nn.Module, ForwardWrapper] = {}
        self._descendants: dict[nn.Module, list[nn.Module]] = defaultdict(list)
        self._patched: set[nn.Module] = set()
        for path, wrapper in wrappers.items():
            lineage = [model]
            for name in path.split("."):
                lineage.append(lineage[-1].get_submodule(name))
            self._wrappers[lineage[-1]] = wrapper
            for ancestor in lineage:
                self._descendants[ancestor].append(lineage[-1])

    @contextmanager
    def apply(self) -> Iterator[None]:
        with self._patch_modules(self._wrappers), ExitStack() as stack:
            for owner, modules in self._descendants.items():
                for name in vars(owner).keys() & compat.CHECKPOINT_FUNCTION_NAMES:
                    checkpoint = partial(self._checkpoint, vars(owner)[name], modules)
                    stack.enter_context(patch_attribute(owner, name, checkpoint))
            yield

    @contextmanager
    def _patch_modules(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        with ExitStack() as stack:
            for module in modules:
                if module not in self._patched:
                    name = compat.get_forward_name(module)
                    stack.callback(self._patched.discard, module)
                    self._patched.add(module)
                    forward = getattr(module, name)
                    # Compiled code guards on the identity of a bound method, and of a partial forward's arguments.
                    if inspect.ismethod(forward):
                        forward = partial(forward.__func__, forward.__self__)
                    stack.enter_context(patch_attribute(module, "_patched_forward", self._wrappers[module](forward)))
                    stack.enter_context(patch_attribute(module, name, MethodType(_call_patched_forward, module)))
            yield

    def _checkpoint(
        self, checkpoint: Forward, modules: list[nn.Module], function: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        return checkpoint(partial(self._run_patched, modules, function), *args, **kwargs)

    def _run_patched(self, modules: list[nn.Module], function: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with self._patch_modules(modules):
            return function(*args, **kwargs)


def has_patched_forward(module: nn.Module) -> bool:
    """Return whether `module` holds a token mixer or a router that the running call has patched."""
    return any("_patched_forward" in vars(each) for each in module.modules())


def _call_patched_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module._patched_forward(*args, **kwargs)


def check_recomputation_is_patched() -> None:
    """Raise `NotPackableError` if the caller runs in a checkpoint that would repeat it without its patch."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not ForwardPatches._run_patched.__code__:
        if frame.f_globals is vars(torch_checkpoint):
            raise NotPackableError(
                "torch.utils.checkpoint is called directly around a module that mixes tokens "
                "(use gradient_checkpointing_enable() or torch's checkpoint_wrapper)"
            )
        frame = frame.f_back

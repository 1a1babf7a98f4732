"""A placeholder for the logits that proves, in each call, that untrusted code has not touched them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_METADATA = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "__len__", "is_floating_point", "is_cuda"}
_CASTS = {"float", "to", "contiguous"}


class LogitsAccessError(Exception):
    """The model's code needs the real logits. No handler for a built-in error class catches this."""


class GuardedLogits(Tensor):
    """Has the shape of the real logits and no memory. Any operation on its values raises `LogitsAccessError`."""

    was_accessed = False

    @staticmethod
    def create(shape: tuple[int, ...], device: torch.device) -> GuardedLogits:
        return torch.zeros((), dtype=torch.float32, device=device).expand(shape).as_subclass(GuardedLogits)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        if name in _METADATA | _CASTS:
            with torch.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs or {})
            if name in _METADATA or result is args[0]:
                return result
        for value in (*args, *(kwargs or {}).values()):
            if isinstance(value, GuardedLogits):
                value.was_accessed = True
        raise LogitsAccessError(name)

"""Chooses the backend. The fast ones are imported on first use, so that torch alone is enough."""

from __future__ import annotations

import functools
import warnings

import torch
from torch import Tensor

from ..checks import FLOATS, check_choice, check_tensor, operand_dtype
from ..torch_compat import run_untraced
from .plain import BY_KEY, Backend

__all__ = ["Backend", "check_backend", "choose_backend", "resolve_backend_key", "which_backend"]


def which_backend(hidden: Tensor) -> str:
    """The backend that `backend="auto"` runs for these hidden states: "triton", "cpu" or "torch"."""
    check_tensor("hidden", hidden, FLOATS)
    return choose_backend("auto", hidden.device, operand_dtype(hidden)).name


def resolve_backend_key(key: str) -> str | Backend:
    """The object that has this `key`, or else the name itself."""
    return BY_KEY.get(key, key)


def check_backend(choice: object) -> None:
    if not isinstance(choice, Backend):
        check_choice("backend", choice, ("auto", "triton", "cpu", "torch"))


def choose_backend(choice: str | Backend, device: torch.device, dtype: torch.dtype) -> Backend:
    if isinstance(choice, Backend):
        return choice
    return _choose(choice, device, dtype)


class _Unavailable(Exception):
    """Says why a backend cannot serve."""


@functools.cache
def _choose(choice: str, device: torch.device, dtype: torch.dtype) -> Backend:
    if choice == "torch":
        return Backend()
    name = choice if choice != "auto" else "cpu" if device.type == "cpu" else "triton"
    try:
        if dtype == torch.float64:
            raise _Unavailable("it has no float64 kernel")
        return _cpu(device) if name == "cpu" else _triton(device, dtype)
    except _Unavailable as reason:
        if choice != "auto":
            raise ValueError(f"backend={choice!r} cannot run here, because {reason}") from None
        warnings.warn(
            f"rpo_kernels is using its slower plain-torch backend on {device} in place of {name!r}, because "
            f"{reason}. Pass backend='torch' to silence this.",
            stacklevel=2,
        )
        return Backend()


def _cpu(device: torch.device) -> Backend:
    if device.type != "cpu":
        raise _Unavailable(f"it does not run on {device}")
    try:
        from .cpu import CpuBackend
    except ImportError as error:
        raise _Unavailable(f"its kernel was not built: reinstall with a C++ compiler ({error})") from error
    return CpuBackend()


def _triton(device: torch.device, dtype: torch.dtype) -> Backend:
    try:
        from .gpu import TritonBackend, get_architecture
    except ImportError as error:
        raise _Unavailable(f"Triton 3.6 or later is not installed ({error})") from error
    architecture = get_architecture(device)
    if architecture is None:
        raise _Unavailable(
            f"it needs an NVIDIA GPU from Ampere on or an AMD GPU with matrix cores, and {device} is neither"
        )
    backend = TritonBackend(architecture, device)
    try:
        run_untraced(backend.probe, device, dtype)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's passes, ptxas and a missing C compiler each raise their own kind.
        cause = " ".join(str(error).split())[:300]
        raise _Unavailable(f"Triton cannot compile a kernel for {device} ({type(error).__name__}: {cause})") from error
    return backend

"""Checks on arguments. Each error names the argument and what was expected."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Real

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.int64, torch.int32)
_NUMBERS = (float, Real)  # The abstract class alone is slow to ask.


def check_tensor(name: str, value: object, dtypes: Collection[torch.dtype], device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if hasattr(value, "placements"):
        raise TypeError(
            f"{name} must be a plain tensor, not a DTensor: use rpo_kernels.hf.model_logprobs for a sharded model, "
            "or give token_logprobs a tensor-parallel head's local shard and its vocab_group"
        )
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} with the other tensors, not on {value.device}")


def check_shape(name: str, value: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)} ({meaning}), not {list(value.shape)}")


def check_number(name: str, value: float, *, allow_zero: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (0 < value < math.inf or (allow_zero and value == 0)):
        raise ValueError(f"{name} must be {'zero or ' if allow_zero else ''}positive, and finite, not {value}")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_positive_int(name: str, value: int) -> None:
    check_type(name, value, int)
    if value <= 0:
        raise ValueError(f"{name} must be positive, not {value}")


def check_labels(labels: Tensor, cu_seqlens: Tensor | None, shift: bool, ignore_index: int) -> None:
    """All that can be checked without reading a tensor's values."""
    check_tensor("labels", labels, INTEGERS)
    check_type("shift", shift, bool)
    check_type("ignore_index", ignore_index, int)
    if labels.ndim == 0:
        raise ValueError("labels must have shape [..., T], not be a scalar")
    if cu_seqlens is None:
        return
    check_tensor("cu_seqlens", cu_seqlens, INTEGERS)
    if not cu_seqlens.is_cpu and cu_seqlens.device != labels.device:
        raise ValueError(f"cu_seqlens must be on the CPU or on {labels.device}, not on {cu_seqlens.device}")
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape [sequences + 1], not {list(cu_seqlens.shape)}")
    if labels.ndim > 2 or (labels.ndim == 2 and labels.shape[0] != 1):
        raise ValueError(f"with cu_seqlens, labels must be [T] or [1, T], not {list(labels.shape)}")


def check_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, shape: tuple[int, ...], device: torch.device, prefix: str = ""
) -> None:
    """Check one model's tensors against each other, and against the labels' `shape` and `device`.

    `prefix` tells the reference's arguments from the policy's.
    """
    check_tensor(f"{prefix}hidden", hidden, FLOATS)
    check_tensor(f"{prefix}weight", weight, FLOATS, hidden.device)
    if hidden.device != device:
        raise ValueError(f"{prefix}hidden and labels must be on one device, not {hidden.device} and {device}")
    if weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(f"{prefix}weight must be a [V, H] matrix that is not empty, not {list(weight.shape)}")
    check_shape(f"{prefix}hidden", hidden, (*shape, weight.shape[1]), f"that of labels, then {prefix}weight's H")
    if bias is not None:
        check_tensor(f"{prefix}bias", bias, FLOATS, hidden.device)
        check_shape(f"{prefix}bias", bias, weight.shape[:1], f"one entry for each row of {prefix}weight")
    if any(part is not None and unpack_dual(part).tangent is not None for part in (hidden, weight, bias)):
        raise ValueError(f"{prefix}hidden and its head must carry no tangent: there is no forward-mode gradient")
    if hidden.dtype != weight.dtype and operand_dtype(hidden) != operand_dtype(weight):
        raise TypeError(
            f"{prefix}hidden and {prefix}weight must have one dtype, or be cast to one by autocast, "
            f"not {hidden.dtype} and {weight.dtype}"
        )


def unwrap_tensor(name: str, tensor: Tensor) -> Tensor:
    """`tensor` with its values at its address, which is all that a kernel sees of it."""
    if _is_addressable(tensor):
        return tensor
    copy = tensor.clone()  # The result of an asynchronous collective unwraps itself so.
    if not _is_addressable(copy):
        raise TypeError(f"{name} must be a plain tensor, not a {type(tensor).__name__}")
    return copy


def _is_addressable(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not tensor.is_neg()


@torch.compiler.assume_constant_result  # torch.compile in 2.11 cannot trace it.
def _has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


def is_autocasting(device: torch.device) -> bool:
    kind = device.type
    return _has_autocast(kind) and torch.is_autocast_enabled(kind)


def operand_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matmul would read `tensor` here."""
    if tensor.dtype != torch.float64 and is_autocasting(tensor.device):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype

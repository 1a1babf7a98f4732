"""The fast route: a mixer runs on the packed row, and only its convolution and its scan follow the prefix tree.

transformers defines these as functions in each model's file, and a mixer passes its keywords on to them. They are
wrapped once for the whole process. A wrapper acts only on a call that has the keyword `packed_row`.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ...packing import Segments
from ...packing.sequences import convolve_packed
from ..allowlist import build_call_graph
from ..attention import skip_recurrent_mask
from ..errors import NotTokenwiseError
from ..patches import check_recomputation_is_patched
from ..wrappers import Forward
from .scans import SCAN_KINDS, register_scan, run_packed_scan

_KEYWORD = "packed_row"
_CONVOLUTION = "causal_conv1d_fn"
_FUSED_MAMBA2 = "mamba2_split_conv1d_scan_combined"
_RECURRENT_MASK = "create_recurrent_attention_mask"
_activations: dict[str, nn.Module] = {}


@dataclass(frozen=True)
class KernelRoute:
    function_names: tuple[str, ...]  # those that the mixer has to call

    @property
    def has_scan(self) -> bool:
        return any(name in SCAN_KINDS for name in self.function_names)


def intercept_kernels(mixer: nn.Module) -> KernelRoute | None:
    """Wrap the convolution and the scan that `mixer` calls. Return None if it calls neither."""
    mixer_class: Any = type(mixer)
    if not any(each.kind is each.VAR_KEYWORD for each in inspect.signature(mixer_class.forward).parameters.values()):
        return None
    functions = [
        (file, name)
        for file, name in build_call_graph(mixer_class, mixer_class.forward).references
        if isinstance(file, ModuleType) and name in (_CONVOLUTION, _FUSED_MAMBA2, *SCAN_KINDS)
    ]
    for file, name in functions:
        if inspect.isfunction(build_mask := getattr(file, _RECURRENT_MASK, None)):
            setattr(file, _RECURRENT_MASK, partial(skip_recurrent_mask, build_mask))
        own_function = getattr(file, name)
        if getattr(own_function, "func", None) is _dispatch:
            continue
        if name in SCAN_KINDS:
            replacement: Forward = partial(run_packed_scan, register_scan(file, name, own_function))
        else:
            replacement = _convolve if name == _CONVOLUTION else _skip_fused_kernel
        setattr(file, name, partial(_dispatch, name, own_function, replacement))
    return KernelRoute(tuple(name for _, name in functions if name != _FUSED_MAMBA2)) if functions else None


def run_with_kernels(forward: Forward, route: KernelRoute, segments: Segments, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        check_recomputation_is_patched()
    called: list[str] = []
    output = forward(*args, **kwargs | {_KEYWORD: (segments, called)})
    for name in route.function_names:
        if name not in called:  # The function, or the mixer's forward, may have been replaced since the check.
            raise NotTokenwiseError(f"does not pass its keywords on to transformers' {name}")
    return output


def _dispatch(name: str, own_function: Forward, replacement: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if _KEYWORD not in kwargs:
        return own_function(*args, **kwargs)
    segments, called = kwargs.pop(_KEYWORD)
    called.append(name)
    return replacement(segments, *args, **kwargs)


def _convolve(
    segments: Segments,
    /,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Map [1, C, N] to [1, C, N]."""
    output = convolve_packed(hidden_states.squeeze(0).T, weight, segments.depths, dilation)
    output = output if bias is None else output + bias
    if activation is not None:
        if activation not in _activations:  # Each lookup in `ACT2FN` constructs a module.
            _activations[activation] = ACT2FN[activation]
        output = _activations[activation](output)
    return output.to(hidden_states.dtype).T[None]


def _skip_fused_kernel(*_args: Any, **_kwargs: Any) -> None:
    """Return None, as transformers does without `mamba_ssm`, so that the mixer calls its convolution and its scan."""

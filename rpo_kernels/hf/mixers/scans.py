"""Runs a linear recurrence on a packed row's whole sequences.

It runs on flash-linear-attention's variable-length kernels where those are installed and reproduce transformers' torch
function on this device, and otherwise on transformers' function, block by block. Neither can be traced for all
lengths, so compiled code holds a scan as one registered op, whose backward pass recomputes it.
"""

from __future__ import annotations

import importlib.util
import inspect
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...packing import Segments
from ...packing.sequences import ConcatenatedSequences, SequenceBlocks, unpack_tokens
from ...torch_compat import autograd_inside_op, run_untraced
from ..allowlist import iterate_functions
from ..errors import is_out_of_memory
from ..wrappers import Forward

logger = logging.getLogger("rpo_kernels.hf")

Arguments = dict[str, Any]
_VERIFIED_LENGTHS = (150, 70)  # of two sequences, which span several of the kernels' chunks
_MAX_RELATIVE_ERROR = 0.05  # The kernels multiply in 16 bits or in TF32.


def _call_delta_rule(kernel: Forward, arguments: Arguments, **offsets: Tensor) -> Tensor:
    value = arguments["value"]
    query, key = (_expand_heads(arguments[name], value.shape[2]).to(value.dtype) for name in ("query", "key"))
    normalizes = arguments.get("use_qk_l2norm_in_kernel", False)
    gates = {name: arguments[name] for name in ("g", "beta")}
    return kernel(query, key, value, **gates, use_qk_l2norm_in_kernel=normalizes, **offsets)[0]


def _call_mamba2(kernel: Forward, arguments: Arguments, **offsets: Tensor) -> Tensor:
    """Compute Mamba-2's recurrence as gated linear attention with queries C, keys B and one decay for each head."""
    hidden, step = arguments["hidden_states"], arguments["dt"].float() + arguments.get("dt_bias", 0)
    step = torch.nn.functional.softplus(step) if arguments.get("dt_softplus") else step
    step = step.clamp(*arguments.get("dt_limit", [0.0]))
    query, key = (_expand_heads(arguments[name], hidden.shape[2]).to(hidden.dtype) for name in ("C", "B"))
    value = (hidden * step[..., None]).to(hidden.dtype)
    output = kernel(query, key, value, g=step * arguments["A"], scale=1.0, **offsets)[0].float()
    return output + arguments["D"][:, None] * hidden.float() if "D" in arguments else output


def _expand_heads(tensor: Tensor, head_count: int) -> Tensor:
    return tensor if tensor.shape[2] == head_count else tensor.repeat_interleave(head_count // tensor.shape[2], 2)


class ScanKind(NamedTuple):
    token_arguments: tuple[str, ...]  # each [1, N, ...]; the output has the shape of the first
    is_delta_rule: bool  # which returns its final state too, and whose output has the dtype of its values
    kernel_name: str  # in `fla.ops`
    call_kernel: Callable[..., Tensor]


_DELTA_ARGUMENTS = ("value", "query", "key", "g", "beta")
SCAN_KINDS = {
    "torch_chunk_gated_delta_rule": ScanKind(_DELTA_ARGUMENTS, True, "chunk_gated_delta_rule", _call_delta_rule),
    "chunk_kimi_delta_attention": ScanKind(_DELTA_ARGUMENTS, True, "chunk_kda", _call_delta_rule),
    "mamba2_chunk_scan": ScanKind(("hidden_states", "dt", "B", "C"), False, "chunk_simple_gla", _call_mamba2),
}


@dataclass
class _Scan:
    kind: ScanKind
    parameters: tuple[str, ...]
    torch_function: Forward
    fallback: Forward
    kernels: dict[object, Forward | None] = field(default_factory=dict)  # by device, dtypes and head sizes


_scans: dict[str, _Scan] = {}


def register_scan(file: ModuleType, name: str, own_function: Forward) -> str:
    """Return the key for `run_packed_scan` of the function `name` in a model's `file`."""
    torch_function = next(each for each in iterate_functions(own_function) if each.__globals__ is vars(file))
    parameters = tuple(inspect.getargs(torch_function.__code__).args)
    kind, key = SCAN_KINDS[name], f"{file.__name__}.{name}"
    # transformers' dispatcher would send a delta rule to the very kernel that has failed verification.
    _scans[key] = _Scan(kind, parameters, torch_function, torch_function if kind.is_delta_rule else own_function)
    return key


def run_packed_scan(scan_key: str, segments: Segments, /, *args: Any, **kwargs: Any) -> Any:
    """Take the arguments of transformers' function for a packed row, and return what it returns without a cache."""
    scan = _scans[scan_key]
    given = dict(zip(scan.parameters, args, strict=False)) | kwargs
    arguments = {name: given[name] for name in scan.parameters if given.get(name) is not None}
    layout = segments.key_index, segments.host_cu_seqlens
    if torch.compiler.is_compiling():
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        constants = {name: value for name, value in arguments.items() if name not in tensors}
        output = _scan_op(list(tensors.values()), *layout, _encode_call(scan_key, list(tensors), constants))
    else:
        output = _run_scan(scan, arguments, *layout)
    return (output, None) if scan.kind.is_delta_rule else output


def _run_scan(scan: _Scan, arguments: Arguments, key_index: Tensor, host_cu_seqlens: Tensor) -> Tensor:
    device = arguments[scan.kind.token_arguments[0]].device
    with torch.autocast(device.type, enabled=False):  # as inside the registered op
        if kernel := _select_kernel(scan, arguments):
            sequences = ConcatenatedSequences.from_segments(host_cu_seqlens, device)
            offsets = {"cu_seqlens": sequences.cu_seqlens, "cu_seqlens_cpu": sequences.host_cu_seqlens}
            output = scan.kind.call_kernel(kernel, _unpack_arguments(scan, arguments, key_index[None]), **offsets)
            output = output.index_select(1, sequences.output_index)
        else:
            blocks = SequenceBlocks.from_segments(key_index, host_cu_seqlens)
            outputs = [scan.fallback(**_unpack_arguments(scan, arguments, index)) for index in blocks.token_indices]
            output = blocks.pack([each[0] if scan.kind.is_delta_rule else each for each in outputs])
    return output.to(_get_output_dtype(scan, arguments))


def _unpack_arguments(scan: _Scan, arguments: Arguments, token_index: Tensor) -> Arguments:
    return arguments | {name: unpack_tokens(arguments[name], token_index) for name in scan.kind.token_arguments}


def _get_output_dtype(scan: _Scan, arguments: Arguments) -> torch.dtype:
    return arguments["value"].dtype if scan.kind.is_delta_rule else torch.float32


def import_kernel(name: str, device: torch.device) -> Forward | None:
    """Return flash-linear-attention's function `name`, or None on a CPU or if the package is not installed."""
    if device.type == "cpu" or importlib.util.find_spec("fla") is None:
        return None
    return getattr(importlib.import_module("fla.ops"), name)


def _select_kernel(scan: _Scan, arguments: Arguments) -> Forward | None:
    tensors = [arguments[name] for name in scan.kind.token_arguments]
    signature = (tensors[0].device, *((tensor.dtype, tensor.shape[2:]) for tensor in tensors))
    if signature not in scan.kernels:
        try:
            kernel = import_kernel(scan.kind.kernel_name, tensors[0].device)
            if kernel is not None:
                run_untraced(partial(_verify_kernel, scan, kernel, arguments))
        except Exception as error:  # It refuses, for example, Triton before 3.7.1 on Hopper in its backward pass.
            if is_out_of_memory(error):
                raise
            kernel = None
            message = "flash-linear-attention's %s is not used (%s: %s), and transformers' scan runs instead."
            logger.warning(message, scan.kind.kernel_name, type(error).__name__, error)
        scan.kernels[signature] = kernel
    return scan.kernels[signature]


def _verify_kernel(scan: _Scan, kernel: Forward, arguments: Arguments) -> None:
    """Raise unless the kernel's output and gradients match the torch function's, on this call's finite tokens."""
    names = scan.kind.token_arguments
    arguments = {name: value.detach() if isinstance(value, Tensor) else value for name, value in arguments.items()}
    first = arguments[names[0]]
    is_finite = torch.stack([arguments[name][0].isfinite().flatten(1).all(1) for name in names]).all(0)
    finite = is_finite.nonzero()[:, 0]
    columns = torch.arange(sum(_VERIFIED_LENGTHS), device=first.device)
    arguments = _unpack_arguments(scan, arguments, finite[columns % len(finite)][None])
    leaves = [arguments[name].requires_grad_() for name in names]

    offsets = torch.tensor([0, *_VERIFIED_LENGTHS], device="cpu").cumsum(0)
    actual = scan.kind.call_kernel(kernel, arguments, cu_seqlens=offsets.to(first.device), cu_seqlens_cpu=offsets)
    sequences = (_unpack_arguments(scan, arguments, index[None]) for index in columns.split(_VERIFIED_LENGTHS))
    outputs = [scan.torch_function(**sequence) for sequence in sequences]
    expected = torch.cat([each[0] if scan.kind.is_delta_rule else each for each in outputs], 1)
    upstream = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    actuals, expecteds = ((each, *torch.autograd.grad(each, leaves, upstream.to(each))) for each in (actual, expected))
    for name, found, reference in zip(("the output", *names), actuals, expecteds, strict=True):
        error = float((found.float() - reference.float()).detach().norm() / reference.detach().float().norm())
        if not (error <= _MAX_RELATIVE_ERROR or torch.equal(found.float(), reference.float())):
            raise ValueError(f"its relative error for {name} is {error:.2g}")


@torch.compiler.assume_constant_result
def _encode_call(scan_key: str, tensor_names: list[str], constants: Arguments) -> str:
    return json.dumps([scan_key, tensor_names, constants])


def _decode_call(call: str, tensors: list[Tensor]) -> tuple[_Scan, Arguments]:
    scan_key, tensor_names, constants = json.loads(call)
    return _scans[scan_key], dict(zip(tensor_names, tensors, strict=True)) | constants


@torch.library.custom_op("rpo_kernels::packed_scan", mutates_args=())
def _scan_op(tensors: list[Tensor], key_index: Tensor, host_cu_seqlens: Tensor, call: str) -> Tensor:
    return _run_scan(*_decode_call(call, tensors), key_index, host_cu_seqlens).contiguous()


@_scan_op.register_fake
def _(tensors: list[Tensor], key_index: Tensor, host_cu_seqlens: Tensor, call: str) -> Tensor:
    scan, arguments = _decode_call(call, tensors)
    first = arguments[scan.kind.token_arguments[0]]
    return first.new_empty(first.shape, dtype=_get_output_dtype(scan, arguments))


@torch.library.custom_op("rpo_kernels::packed_scan_backward", mutates_args=())
def _scan_backward_op(
    grad_output: Tensor, tensors: list[Tensor], key_index: Tensor, host_cu_seqlens: Tensor, call: str
) -> list[Tensor]:
    with autograd_inside_op():
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        output = _run_scan(*_decode_call(call, leaves), key_index, host_cu_seqlens)
        return [gradient.contiguous() for gradient in torch.autograd.grad(output, leaves, grad_output)]


@_scan_backward_op.register_fake
def _(grad_output: Tensor, tensors: list[Tensor], *_: object) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, key_index, host_cu_seqlens, ctx.call = inputs
    ctx.save_for_backward(*tensors, key_index, host_cu_seqlens)


def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[object, ...]:
    *tensors, key_index, host_cu_seqlens = ctx.saved_tensors
    return _scan_backward_op(grad_output, tensors, key_index, host_cu_seqlens, ctx.call), None, None, None


_scan_op.register_autograd(_compute_gradients, setup_context=_save_inputs)

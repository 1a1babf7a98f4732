"""Scaled dot-product attention on a packed row.

torch's kernels run it, at the segments' exact sizes: flash attention where that applies, and SDPA elsewhere. A CUDA
graph cannot hold sizes that differ between batches, so a compiled call on a bucketed row runs the Triton tree kernels.

Compiled code holds attention as one registered op. An eager call bypasses the registration, which costs more than a
small model's kernel takes.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, current_flash_attention_impl, sdpa_kernel

from ..backends import choose_backend
from ..checks import operand_dtype
from ..torch_compat import (
    FA4_BACKWARD_TAKES_WINDOW,
    HAS_AUTOGRAD_INSIDE_OPS,
    HAS_VARLEN_FLASH,
    autograd_inside_op,
    run_varlen_flash,
    run_varlen_flash_backward,
)
from .blocks import attend_in_blocks, causal_mask
from .segments import BucketedSegments, Segments, gather_copies, sum_copies

if TYPE_CHECKING:
    from ..backends.gpu.attention import TreeAttention


class _Options(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    *,
    window: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Map [N, heads, D] each to [N, heads, D]. Keys and values may have fewer heads.

    A query sees the last `window` keys of its segment up to itself. `softcap` maps the scaled scores to
    `softcap * tanh(scores / softcap)`, and `sinks` [heads] are logits that join the softmax without a value.
    """
    query, key, value = (part.to(operand_dtype(part)) for part in (query, key, value))
    options = _Options(query.shape[-1] ** -0.5 if scale is None else scale, window, softcap)
    if not torch.compiler.is_compiling():
        if _supports_flash(query, key, value, sinks, segments, options, dropout):
            return run_varlen_flash(*_build_flash_operands(query, key, value, segments, options), dropout)[0]
    elif HAS_AUTOGRAD_INSIDE_OPS and not dropout:  # The op's backward pass could not draw the same numbers again.
        query, key, value = (part.contiguous() for part in (query, key, value))
        layout = list(segments)[: 2 if isinstance(segments, BucketedSegments) else None]
        return _attention_op(query, key, value, sinks, layout, *options)[0]
    return _attend_with_sdpa(query, key, value, sinks, segments, options, dropout)


def _supports_flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    segments: Segments,
    options: _Options,
    dropout: float = 0.0,
) -> bool:
    if not (HAS_VARLEN_FLASH and query.is_cuda) or torch.version.hip or query.shape[-1] % 8:
        return False
    if sinks is not None or options.softcap is not None:
        return False
    has_window = _get_effective_window(options.window, segments) is not None
    if has_window and current_flash_attention_impl() == "FA4" and not FA4_BACKWARD_TAKES_WINDOW:
        return False
    cuda, is_grouped = torch.backends.cuda, query.shape[1] != key.shape[1]
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    return cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, dropout, False, is_grouped))


def _get_effective_window(window: int | None, segments: Segments) -> int | None:
    return window if window is not None and window < len(segments.key_steps) else None


def _build_flash_operands(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: _Options
) -> tuple[tuple[Any, ...], int | None, float]:
    """Gather each segment's keys. Flash attention aligns its causal mask to the last one, and takes grouped heads."""
    gathered = (gather_copies(part, segments.key_index) for part in (key, value))
    offsets = (segments.cu_seqlens_q, segments.cu_seqlens_k)
    operands = (query.contiguous(), *gathered, *offsets, len(segments.query_steps), len(segments.key_steps))
    return operands, _get_effective_window(options.window, segments), options.scale


def _attend_with_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    segments: Segments,
    options: _Options,
    dropout: float = 0.0,
) -> Tensor:
    """Attend block by block. SDPA has neither a soft cap nor sinks, so with those the scores are materialized."""
    needs_scores = options.softcap is not None or sinks is not None
    if needs_scores or not query.is_cpu:  # On a GPU, grouped heads would send SDPA to its unfused form.
        key, value = (_expand_heads(part, query.shape[1]) for part in (key, value))
    is_grouped = bool(key.shape[1] != query.shape[1])

    def attend_fused(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        return functional.scaled_dot_product_attention(
            queries, keys, values, mask, dropout, is_causal=mask is None, scale=options.scale, enable_gqa=is_grouped
        ).transpose(1, 2)

    def attend_unfused(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        dtype, key_count = torch.promote_types(queries.dtype, torch.float32), keys.shape[2]
        with torch.autocast(queries.device.type, enabled=False):
            scores = queries.to(dtype) @ keys.to(dtype).mT * options.scale
        if options.softcap is not None:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        if mask is None:
            mask = causal_mask(torch.arange(key_count, device=keys.device)[None], key_count, None, dtype)
        scores = scores.masked_fill(mask < 0, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.to(dtype)[:, None, None].expand_as(scores[..., :1])], dim=-1)
        weights = functional.dropout(scores.softmax(-1)[..., :key_count], dropout)
        return (weights.to(values.dtype) @ values).transpose(1, 2)

    attend = attend_unfused if needs_scores else attend_fused
    with _disable_cudnn() if query.is_cuda and not torch.compiler.is_compiling() else nullcontext():
        return attend_in_blocks(attend, query, key, value, segments, options.window)


def _expand_heads(tensor: Tensor, head_count: int) -> Tensor:
    return tensor.repeat_interleave(head_count // tensor.shape[1], 1)


def _disable_cudnn() -> AbstractContextManager[object]:
    """Exclude cuDNN, which builds a graph for every new length. The other kernels stay as the user has set them."""
    cuda = torch.backends.cuda
    switches = {
        SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: cuda.math_sdp_enabled(),
    }
    enabled = [backend for backend, is_on in switches.items() if is_on]
    return sdpa_kernel(enabled) if enabled else nullcontext()


def _find_tree_kernels(query: Tensor, value: Tensor, layout: list[Tensor], options: _Options) -> TreeAttention | None:
    backend: Any = choose_backend("auto", query.device, query.dtype)
    if len(layout) == len(Segments._fields) or backend.name != "triton":
        return None
    from ..backends.gpu.attention import MAX_HEAD_SIZE, TreeAttention

    is_supported = query.shape[2] == value.shape[2] <= MAX_HEAD_SIZE
    return TreeAttention(backend, layout[0], layout[1], *options) if is_supported else None


def _get_segments(layout: list[Tensor]) -> Segments:
    return Segments(*layout) if len(layout) == len(Segments._fields) else Segments.from_depths(layout[1])


@torch.library.custom_op("rpo_kernels::packed_attention", mutates_args=())
def _attention_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    layout: list[Tensor],
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, its log-sum-exp, and on the host whether flash attention ran, which a context may decide.

    `layout` is all fields of `Segments`, or only the first two.
    """
    options, is_flash = _Options(scale, window, softcap), False
    if kernels := _find_tree_kernels(query, value, layout, options):
        output, logsumexp = kernels.run_forward(query.contiguous(), key.contiguous(), value.contiguous(), sinks)
    elif is_flash := _supports_flash(query, key, value, sinks, segments := _get_segments(layout), options):
        output, logsumexp = run_varlen_flash(*_build_flash_operands(query, key, value, segments, options), 0.0)
    else:
        output = _attend_with_sdpa(query, key, value, sinks, segments, options)
        logsumexp = query.new_zeros((query.shape[1], len(query)), dtype=torch.float32)
    return output.contiguous(), logsumexp.contiguous(), torch.tensor(is_flash, device="cpu")


@_attention_op.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    length, heads, _size = query.shape
    return (
        query.new_empty((length, heads, value.shape[-1])),
        query.new_empty((heads, length), dtype=torch.float32),
        torch.empty((), dtype=torch.bool, device="cpu"),
    )


@torch.library.custom_op("rpo_kernels::packed_attention_backward", mutates_args=())
def _attention_backward_op(
    grad_output: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    is_flash: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    layout: list[Tensor],
    scale: float,
    window: int | None,
    softcap: float | None,
) -> list[Tensor]:
    """Return the gradients of `query`, `key`, `value` and any `sinks`."""
    options = _Options(scale, window, softcap)
    if kernels := _find_tree_kernels(query, value, layout, options):
        parts = (part.contiguous() for part in (grad_output, query, key, value, output, logsumexp))
        return kernels.run_backward(*parts, sinks=sinks)
    segments = _get_segments(layout)
    if is_flash:
        operands = _build_flash_operands(query, key, value, segments, options)
        grad_query, *gathered = run_varlen_flash_backward(grad_output.contiguous(), output, logsumexp, *operands)
        return [grad_query.contiguous(), *(sum_copies(each, segments.key_index, len(key)) for each in gathered)]
    with autograd_inside_op():  # The forward op kept nothing of its blocks, so they run again.
        leaves = [part.detach().requires_grad_() for part in (query, key, value, sinks) if part is not None]
        (query, key, value), sinks = leaves[:3], None if sinks is None else leaves[3]
        output = _attend_with_sdpa(query, key, value, sinks, segments, options)
        return [gradient.contiguous() for gradient in torch.autograd.grad(output, leaves, grad_output)]


@_attention_backward_op.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return [part.new_empty(part.shape) for part in arguments[4:8] if part is not None]


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options = inputs[5:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output, *inputs[:4], *inputs[4])


def _run_backward(ctx: Any, grad_output: Tensor, *_: object) -> tuple[object, ...]:
    saved = ctx.saved_tensors
    layout = list(saved[7:])
    gradients = _attention_backward_op(grad_output.contiguous(), *saved[:7], layout, *ctx.options)
    return *gradients, *[None] * (4 - len(gradients)), [None] * len(layout), None, None, None


_attention_op.register_autograd(_run_backward, setup_context=_save_operands)

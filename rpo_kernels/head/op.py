"""The head as registered ops, which is how `torch.compile` sees it. Only tensors and plain values cross them.

    select_tokens     labels to the tensors of `ScoredTokens`, whose length the trace knows only as a symbol
    score             those tokens' results, followed by what the backward pass needs
    score_backward    the gradients

They run the passes of an eager call, with its memory plan. A trainable head's buffers are results of `score` that
`score_backward` overwrites. It is given copies, which Inductor makes in the originals' own memory.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import Backend, resolve_backend_key
from ..backends.contract import Field, Softmax, accumulator_dtype
from ..checks import operand_dtype
from ..torch_compat import new_dynamic_size, resolve_process_group
from . import gradients, passes
from .entropy import FIELDS_FOR_TILT
from .gradients import Operands, Upstream
from .options import HeadOptions, Settings
from .passes import NeedsInputGrad, SavedActivations, Scored
from .plan import padded, round_up
from .scorer import Scorer, build_budget
from .selection import INDEX_FIELDS, ScoredTokens, Selection, find_tokens
from .shards import VocabShard
from .statistics import statistic_dtype

_Layout = tuple[Sequence[int], torch.dtype]
# Torch finds a graph in its disk cache by the ops' arguments, whatever has become of their shapes and gradients since.
# So one argument changes with the code that decides those.
_SOURCES = [path for part in ("head", "backends") for path in (Path(__file__).parents[1] / part).rglob("*.py")]
_REVISION = sum(zlib.crc32(path.read_bytes()) for path in _SOURCES)


def select_traced_tokens(
    labels: Tensor, cu_seqlens: Tensor | None, vocab_size: int, shift: bool, ignore_index: int
) -> ScoredTokens:
    indices = torch.ops.rpo_kernels.select_tokens(labels, cu_seqlens, vocab_size, shift, ignore_index)
    sources, targets, positions, sequences, bounds, counts = indices
    return ScoredTokens(sources, targets, positions, sequences, bounds, counts, tuple(labels.shape), vocab_size, False)


def compute_traced_results(
    operands: Operands, selection: Selection, options: HeadOptions, shard: VocabShard | None
) -> list[Tensor]:
    """What `autograd.eager_results` returns."""
    backend = options.backend.key if isinstance(options.backend, Backend) else options.backend
    stats = options.ordered_stats()
    results = torch.ops.rpo_kernels.score(
        *operands,
        *selection,
        *operands.needs(),
        operand_dtype(operands.hidden),
        *(options.temperature, ",".join(stats), options.workspace_bytes, backend),
        *(options.logit_scale, options.softcap),
        *((None, 0, 0) if shard is None else (shard.group.group_name, shard.start, shard.vocab_size)),
        _REVISION,
    )
    return results[: 1 + len(stats)]


# What both passes take after the hidden states: the head, and the fields of `Selection` and `NeedsInputGrad`, the
# operands' dtype, and the fields of `HeadOptions` and `VocabShard`, and `_REVISION`.
_CALL = (
    "Tensor weight, Tensor? bias, "
    "Tensor sources, Tensor targets, Tensor slots, Tensor? bounds, SymInt[] shape, bool has_filler, "
    "bool needs_hidden, bool needs_weight, bool needs_bias, ScalarType dtype, "
    "float temperature, str stats, int workspace_bytes, str backend, float logit_scale, float? softcap, "
    "str? vocab_group, SymInt vocab_start, SymInt vocab_size, int revision"
)
_CALL_TENSORS = 6


class _Call(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    selection: Selection
    needs: NeedsInputGrad
    settings: Settings

    @staticmethod
    def of(arguments: Sequence[Any]) -> _Call:
        """From the values that `_CALL` lists."""
        weight, bias = arguments[:2]
        selection, needs = Selection(*arguments[2:8]), NeedsInputGrad(*arguments[8:11])
        dtype, temperature, stats, workspace_bytes, backend, logit_scale, softcap, group, *span, _ = arguments[11:]
        names = stats.split(",") if stats else ()
        options = HeadOptions(temperature, names, workspace_bytes, resolve_backend_key(backend), logit_scale, softcap)
        shard = None if group is None else VocabShard(resolve_process_group(group), *span)
        return _Call(weight, bias, selection, needs, options.settings(weight.device, dtype, shard))

    def padded_count(self) -> int:
        """The tokens as the backend pads them. It is never 0, since Inductor miscopies a buffer with empty rows."""
        count: Any = torch.sym_max(self.selection.targets.shape[0], 1)
        return round_up(count, self.settings.backend.token_granule(self.weight))

    def kept_rows(self) -> Any:
        """The rows of E that the workspace holds, from nothing that a trace does not know."""
        weight, settings = self.weight, self.settings
        copies_weight = weight.dtype != settings.dtype or not settings.backend.reads_strides(weight)
        no_rows = weight.new_empty((0, int(weight.shape[1])), dtype=settings.dtype)
        budget = build_budget(settings, no_rows, self.padded_count(), copies_weight)
        return torch.sym_min(budget.width(stored=True), weight.shape[0])

    def saved_fields(self) -> int:
        """How many of the sums the backward pass may read."""
        return FIELDS_FOR_TILT if self.settings.has_entropy else Field.LIFT + 1

    def layouts(self) -> list[_Layout]:
        """Of the results of `score`."""
        weight, _, selection, needs, settings = self
        backend, accumulator = settings.backend, accumulator_dtype(settings.dtype)
        count, (vocab_size, channels) = self.padded_count(), weight.shape
        layouts: list[_Layout] = [(selection.shape, accumulator)]
        layouts += [(selection.shape, statistic_dtype(name, accumulator)) for name in settings.stats]
        if any(needs):
            sums = ((self.saved_fields(), count), backend.sums_dtype(weight))
            layouts += [((count,), torch.int64), sums, ((3, count), accumulator)]
            layouts.append(((count, channels), settings.dtype if needs.head else accumulator))
        if needs.head:
            layouts.append(((self.kept_rows(), padded(count)), backend.storage_dtype(settings.dtype, weight.device)))
        if needs.weight:
            layouts.append(((vocab_size, channels * weight.itemsize), torch.uint8))
        return layouts


def _to_tensors(call: _Call, scored: Scored) -> list[Tensor]:
    """What the backward pass needs of a forward pass, with no two tensors sharing memory."""
    sums, _, prob_scale, target_entries = scored.softmax
    per_token = torch.stack([scored.target_activations, prob_scale, target_entries])
    tensors = [scored.targets.clone(), sums[: call.saved_fields()].clone(), per_token]
    if scored.kept is None:
        assert scored.unscaled_grad is not None
        return [*tensors, scored.unscaled_grad]
    _, hidden, grad_weight, workspace = scored.kept
    tensors += [hidden.contiguous(), workspace]
    return tensors if grad_weight is None else [*tensors, grad_weight.view(torch.uint8)]  # E is no value of its dtype.


def _from_tensors(call: _Call, saved: Sequence[Tensor], workspace: Tensor | None, grad_bytes: Tensor | None) -> Scored:
    targets, sums, (target_activations, prob_scale, target_entries), rows = saved
    softmax = Softmax(sums, prob_scale[:0], prob_scale, target_entries)  # The log-probabilities are not needed.
    if workspace is None:
        return Scored(softmax, targets, target_activations, unscaled_grad=rows)
    scorer = Scorer(call.weight, call.bias, call.settings)
    plan = passes.build_keep_plan(scorer, rows, scorer.budget(rows), call.needs.weight, len(workspace))
    grad_weight = None if grad_bytes is None else grad_bytes.view(call.weight.dtype)
    return Scored(softmax, targets, target_activations, kept=SavedActivations(plan, rows, grad_weight, workspace))


@torch.library.custom_op("rpo_kernels::select_tokens", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def select_tokens(
    labels: Tensor, cu_seqlens: Tensor | None, vocab_size: int, shift: bool, ignore_index: int
) -> list[Tensor]:
    tokens = find_tokens(labels, cu_seqlens, vocab_size, shift, ignore_index, 1, labels.device)
    indices: Any = tokens[:INDEX_FIELDS]
    return [part.clone() for part in indices]  # They arrive as parts of one tensor.


@select_tokens.register_fake
def _(labels: Tensor, cu_seqlens: Tensor | None, *_: Any) -> list[Tensor]:
    count = new_dynamic_size()
    sequences = math.prod(labels.shape[:-1]) if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return [
        labels.new_empty(size, dtype=torch.int64) for size in (count, count, count, count, sequences + 1, sequences)
    ]


@torch.library.custom_op("rpo_kernels::score", mutates_args=(), schema=f"(Tensor hidden, {_CALL}) -> Tensor[]")
def score(hidden: Tensor, *arguments: Any) -> list[Tensor]:
    weight, bias, selection, needs, settings = call = _Call.of(arguments)
    if not len(selection.targets):
        return [weight.new_zeros(shape, dtype=dtype) for shape, dtype in call.layouts()]
    kept_rows = call.kept_rows() if needs.head else None
    scored = gradients.forward(Operands(hidden, weight, bias), selection, settings, needs, kept_rows)
    return gradients.results(scored, selection, settings, weight) + (_to_tensors(call, scored) if any(needs) else [])


@score.register_fake
def _(hidden: Tensor, *arguments: Any) -> list[Tensor]:
    return [hidden.new_empty(shape, dtype=dtype) for shape, dtype in _Call.of(arguments).layouts()]


@torch.library.custom_op(
    "rpo_kernels::score_backward",
    mutates_args=("workspace", "grad_weight"),
    schema="(Tensor? grad_logprobs, Tensor? grad_entropy, SymInt[] hidden_shape, ScalarType hidden_dtype, "
    f"Tensor? hidden, Tensor[] saved, Tensor(a!)? workspace, Tensor(b!)? grad_weight, {_CALL}) -> (Tensor, Tensor)",
)
def score_backward(
    grad_logprobs: Tensor | None,
    grad_entropy: Tensor | None,
    hidden_shape: list[int],
    hidden_dtype: torch.dtype,
    hidden: Tensor | None,
    saved: list[Tensor],
    workspace: Tensor | None,
    grad_weight: Tensor | None,
    *arguments: Any,
) -> tuple[Tensor, Tensor]:
    """The gradients of the hidden states and the bias, each empty unless it is needed. The weight's is written."""
    weight, bias, selection, needs, settings = call = _Call.of(arguments)
    scored = _from_tensors(call, saved, workspace, grad_weight)
    upstream, hidden_layout = Upstream(grad_logprobs, grad_entropy), (tuple(hidden_shape), hidden_dtype)
    grad_hidden, _, grad_bias = gradients.backward(
        upstream, scored, hidden, weight, bias, selection, settings, needs, hidden_layout
    )
    return (
        weight.new_empty(0) if grad_hidden is None else grad_hidden,
        weight.new_empty(0) if grad_bias is None or bias is None else grad_bias.to(bias.dtype),
    )


@score_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    hidden_shape, hidden_dtype = arguments[2:4]
    weight, bias, _, needs, _ = _Call.of(arguments[8:])
    return (
        weight.new_empty(hidden_shape, dtype=hidden_dtype) if needs.hidden else weight.new_empty(0),
        bias.new_empty(bias.shape) if bias is not None and needs.bias else weight.new_empty(0),
    )


def _setup_context(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    hidden, *arguments = inputs
    call = _Call.of(arguments)
    ctx.hidden_layout, ctx.needs, ctx.values = (hidden.shape, hidden.dtype), call.needs, arguments[_CALL_TENSORS:]
    ctx.differentiable = 1 + call.settings.has_entropy
    saved_hidden = hidden if gradients.saves_hidden(call.settings, call.needs) else None
    ctx.save_for_backward(saved_hidden, *arguments[:_CALL_TENSORS], *output[1 + len(call.settings.stats) :])
    ctx.mark_non_differentiable(*output[ctx.differentiable :])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    gradients.refuse_second_order()
    if not any(ctx.needs):
        raise RuntimeError("this call was traced on tensors that need no gradient: trace it on ones that do")
    hidden, *others = ctx.saved_tensors
    tensors, saved, upstream = others[:_CALL_TENSORS], others[_CALL_TENSORS:], Upstream(*grads[: ctx.differentiable])
    hidden = None if upstream.entropy is None else hidden  # so that a compiled graph need not save it
    workspace = saved[4].clone() if ctx.needs.head else None
    grad_weight = saved[5].clone() if ctx.needs.weight else None
    grad_hidden, grad_bias = score_backward(
        *upstream, *ctx.hidden_layout, hidden, saved[:4], workspace, grad_weight, *tensors, *ctx.values
    )
    return (
        grad_hidden if ctx.needs.hidden else None,
        None if grad_weight is None else grad_weight.view(tensors[0].dtype),
        grad_bias if ctx.needs.bias else None,
        *[None] * (_CALL_TENSORS - 2 + len(ctx.values)),
    )


score.register_autograd(_backward, setup_context=_setup_context)

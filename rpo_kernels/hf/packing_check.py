"""The start-up check: finds what a model needs for a packed row to give its padded result, and confirms it.

It runs only on a model whose code is trusted, and tells apart the architectures that such code makes. A comparison of
the two results misses whatever is smaller than the model's rounding, or starts only at a length that the probe does not
reach. So each kind of fault also has a test that does not depend on size:

    tokens mixed outside attention    NaN in one response reaches no other
    token ids read in n-grams         other tokens in that response change no other
    positions ignored or offset       given positions change the result, and the default ones do not
    positions counted by the model    no index along the packed row reaches a floating-point value
    a mixer that is not causal        other tokens in a response do not change its prompt
    windows, chunks, biases           see `attention`, which inspects masks and arguments in every call

A failed test is traced to a module. All modules of that kind then take the next route of `mixers`, or else their
parents do, and the tests run again.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .attention import AttentionOptions, PackedMask
from .batch import HostBatch, fetch_batch
from .errors import NotPackableError, NotTokenwiseError, is_out_of_memory
from .mixers import KernelRoute, MixerRoute, Mixers, UnpackedRoute
from .mixers.kernels import intercept_kernels
from .packed_plan import PackingVerdict, add_mixers
from .plan import compute_default_positions, count_columns, count_real_tokens, pack, plan_padded
from .probing import compute_distance, compute_head_input, get_tolerance, probe_ids
from .request import Request
from .structure import Structure, iterate_text_modules
from .tracing import ModuleCall, ModuleTracer, OperationMonitor, find_leak
from .wrappers import Forward, all_reduce_max_if_sharded

__all__ = ["PackingVerdict", "check_packing"]

# Three rows with one prompt, and one that is padded on the left and whose prompt is longer than its response.
# They pack into 41 tokens with the filler, a number that is unlikely to be one of the model's sizes.
_WIDTH = 16
_STARTS, _PROMPT_ENDS, _ENDS = (0, 0, 0, 3), (4, 4, 4, 11), (12, 13, 10, 16)
_FIRST_ROW = 0  # Its segment holds the shared prompt.
_MARKED_ROW = 1  # It has a segment to itself, between two others.
_LEFT_PADDED_ROW = 3
_MAX_ATTEMPTS = 16
_COUNTS_POSITIONS = "counts positions itself"


def check_packing(
    model: PreTrainedModel, forward: Forward, structure: Structure, device: torch.device
) -> PackingVerdict:
    """Run the check. The ranks of a sharded model make this call together, and agree."""
    if all_reduce_max_if_sharded(structure.obstacle is not None, model, device):
        return PackingVerdict(obstacle=structure.obstacle or "on another rank it has a part that is not known")
    try:
        verdict = _PackingCheck(model, forward, structure, device).run()
    except NotPackableError as error:
        verdict = PackingVerdict(obstacle=str(error))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        verdict = PackingVerdict(obstacle=f"it does not run on the probe batch ({type(error).__name__}: {error})")
    if all_reduce_max_if_sharded(verdict.obstacle is not None, model, device):
        return PackingVerdict(obstacle=verdict.obstacle or "the start-up check failed on another rank")
    return verdict


class _Failure(NamedTuple):
    cause: str  # a predicate whose subject is the innermost module
    stack: tuple[str, ...] | None  # None if no module is at fault, or the pass was not traced


class _PackingCheck:
    """Each decision that leads to another pass is reduced over the ranks, so that all make the same passes."""

    def __init__(self, model: PreTrainedModel, forward: Forward, structure: Structure, device: torch.device) -> None:
        self._model, self._forward, self._structure, self._device = model, forward, structure, device
        self._modules = dict(iterate_text_modules(model))
        self._batch, self._inputs = _build_probe_batch(model)
        self._is_real = torch.from_numpy(self._batch.tokens["attention_mask"] > 0)
        # NaN shows even a mixing whose gate is still 0, but code that the user has trusted must not see it.
        self._uses_nan = not self._reduce_max(not structure.is_stock)
        self._expected = self._run_padded(None)
        self._verdict, self._noise, self._takes_positions = self._check_positions()
        self._routes: dict[str, MixerRoute] = {}

    def run(self) -> PackingVerdict:
        first_causes: dict[str, str] = {}
        for _ in range(_MAX_ATTEMPTS):
            failure = self._test_packed_row(traces_all=bool(self._routes))
            if not self._reduce_max(failure is not None):
                return self._verdict
            if not self._routes:
                failure = self._test_packed_row(traces_all=True)
            failure = failure or _Failure("fails the start-up check on another rank", None)
            stack = failure.stack or ("",)
            reason = f"{type(self._modules[stack[-1]]).__name__} {failure.cause}"
            path = self._select_module(stack)
            if earlier := next((first_causes[each] for each in reversed(stack) if each in first_causes), None):
                reason = earlier if path else f"{earlier}, and on whole sequences {reason}"
            if path is None:
                raise NotPackableError(reason)
            first_causes |= dict.fromkeys(self._assign_route(path, failure.cause == _COUNTS_POSITIONS), reason)
        raise NotPackableError(reason)

    def _reduce_max(self, value: int) -> int:
        return all_reduce_max_if_sharded(value, self._model, self._device)

    def _run_padded(self, positions: np.ndarray | None) -> Tensor:
        given = {} if positions is None else {"position_ids": torch.from_numpy(positions).view(self._batch.shape)}
        plan = plan_padded(self._batch, self._inputs | given, self._device)
        return compute_head_input(self._model, self._forward, plan)[self._is_real]

    def _check_positions(self) -> tuple[PackingVerdict, float, bool]:
        """Return a first verdict, the difference between two equal passes, and whether a position rule applies."""
        mask, offsets = self._batch.tokens["attention_mask"], np.arange(len(_STARTS) + 1) * _WIDTH

        def measure(positions: np.ndarray | None) -> float:
            return compute_distance(self._run_padded(positions), self._expected)

        distances = {
            rule: measure(compute_default_positions(rule, mask, offsets)) for rule in (count_columns, count_real_tokens)
        }
        sensitivity = measure((_WIDTH - 1 - compute_default_positions(count_columns, mask, offsets)) // 2)
        rule = min(distances, key=distances.__getitem__)
        if not self._reduce_max(not distances[rule] < sensitivity / 100):
            return PackingVerdict(rule), distances[rule], True
        # The model ignores `position_ids`, or its default ones follow another rule and it has to count them itself.
        noise = measure(None)
        return PackingVerdict(rule, passes_positions=distances[rule] <= 4 * noise), noise, False

    def _test_packed_row(self, traces_all: bool) -> _Failure | None:
        """Test the current routes, and update the verdict if they pass."""
        batch, row = self._batch, pack(self._batch, self._verdict.positions)
        token_index = row.tree.places.reshape(batch.shape)
        first, marked = (token_index[each, _PROMPT_ENDS[each] : _ENDS[each]] for each in (_FIRST_ROW, _MARKED_ROW))
        comparisons: list[bool] = []
        options = AttentionOptions(may_have_blocks=True, eager_comparisons=comparisons)
        verdict = replace(self._verdict, mixers=Mixers(dict(self._routes)), attention=options)
        token_count = len(row.input_ids) + 1
        tracer = ModuleTracer(self._modules if traces_all else {}, token_count)
        monitor = OperationMonitor(tracer, token_count, reports_slices=not self._takes_positions)

        def run_packed(replaced: np.ndarray) -> tuple[Tensor, list[ModuleCall]]:
            input_ids = row.input_ids.copy()
            input_ids[replaced] = np.roll(input_ids[replaced], 1)
            plan = replace(row, input_ids=input_ids).plan(batch, {}, self._structure.configs, self._device)
            plan = add_mixers(self._model, plan, verdict, batch)
            # A Mamba-2 layer calls another kernel in training mode.
            training = [self._modules[path] for path, route in self._routes.items() if isinstance(route, KernelRoute)]
            with self._poison_embeddings(marked), tracer.trace() as calls, monitor:
                return compute_head_input(self._model, self._forward, plan, training), calls

        try:
            (actual, calls), (other, other_calls) = run_packed(marked[:0]), run_packed(marked)
            later_calls = run_packed(first)[1] if verdict.mixers.unpacked_paths else calls
        except Exception as error:
            return _Failure(_describe_error(error), tracer.stack)

        real_tokens = torch.from_numpy(row.tree.places)[self._is_real]
        is_clean = ~torch.isin(real_tokens, torch.from_numpy(marked))
        clean, noise = real_tokens[is_clean], self._noise
        if self._uses_nan and actual[torch.from_numpy(marked)].isfinite().all():
            return _Failure("does not use the module that get_input_embeddings() returns", None)
        if not actual[clean].isfinite().all() or not compute_distance(other[clean], actual[clean]) <= 4 * noise:
            return _Failure("mixes tokens outside attention", find_leak(calls, other_calls, clean, 4 * noise))
        if monitor.counting_stack is not None:
            return _Failure(_COUNTS_POSITIONS, monitor.counting_stack)
        before, after = [
            [call for call in each if call.stack[-1] in verdict.mixers.unpacked_paths] for each in (calls, later_calls)
        ]
        if stack := find_leak(before, after, clean[~torch.isin(clean, torch.from_numpy(first))], 4 * noise):
            return _Failure("is not causal", stack)

        tolerance = get_tolerance(monitor.is_low_precision, self._device)
        is_left_padded = (torch.arange(len(self._is_real)) // _WIDTH == _LEFT_PADDED_ROW)[self._is_real]

        def matches(rows: Tensor) -> bool:
            selected = is_clean & rows
            return compute_distance(actual[real_tokens[selected]], self._expected[selected], typical=True) < tolerance

        if not matches(~is_left_padded):
            return _Failure("does not reproduce the padded result on a packed row", None)
        routes = (route for route in self._routes.values() if isinstance(route, UnpackedRoute))
        self._verdict = replace(
            verdict,
            # A module that builds its own attention or positions may count from a row's first column.
            supports_left_padding=matches(is_left_padded)
            and not any(route.reads_mask or route.counts_positions for route in routes),
            attention=AttentionOptions(replaces_eager=bool(comparisons) and all(comparisons)),
            tolerance=tolerance,
        )
        return None

    def _poison_embeddings(self, tokens: np.ndarray) -> AbstractContextManager[object]:
        """Return a context in which the embeddings of these `tokens` of the packed row are NaN."""

        def poison(_: nn.Module, __: object, embeddings: Tensor) -> Tensor:
            return embeddings.index_fill(1, torch.from_numpy(tokens).to(embeddings.device), torch.nan)

        embeddings = self._model.get_input_embeddings()
        # Inside an unpacked module, the embeddings do not have the packed row's shape.
        owners = (self._modules[path] for path in self._routes if embeddings in self._modules[path].modules())
        return next(owners, embeddings).register_forward_hook(poison) if self._uses_nan else nullcontext()

    def _select_module(self, stack: tuple[str, ...]) -> str | None:
        """Return the module that takes its next route after a failure in `stack`, or None if none is left."""
        depth = next((depth for depth in reversed(range(len(stack))) if stack[depth] in self._routes), len(stack) - 1)
        if isinstance(self._routes.get(stack[depth]), UnpackedRoute):
            depth -= 1
        path = stack[depth] if depth >= 0 else ""
        # To unpack a whole decoder layer, or more, is to run the padded batch.
        is_layer = isinstance(self._modules[path.rpartition(".")[0]], nn.ModuleList) and path not in self._routes
        has_layers = not path or any(f"{layer}.".startswith(f"{path}.") for layer in self._structure.layers)
        paths = list(self._modules)
        is_usable = not (is_layer or has_layers or isinstance(self._modules[path], PreTrainedModel))
        index = self._reduce_max(paths.index(path) if is_usable else len(paths))
        return paths[index] if index < len(paths) else None

    def _assign_route(self, path: str, counts_positions: bool) -> list[str]:
        """Give the next route to all modules with the class and the name of the one at `path`. Return their paths."""
        kind = type(self._modules[path]), path.rpartition(".")[2]
        paths = [each for each, module in self._modules.items() if (type(module), each.rpartition(".")[2]) == kind]
        kernel_route = None if path in self._routes or counts_positions else intercept_kernels(self._modules[path])
        if kernel_route is None:
            inner = tuple(f"{each}." for each in paths)
            self._routes = {each: route for each, route in self._routes.items() if not each.startswith(inner)}
        self._routes |= {each: kernel_route or UnpackedRoute(counts_positions=counts_positions) for each in paths}
        return paths


def _describe_error(error: Exception) -> str:
    """Return the cause of a `_Failure`. Raise `error` if no other route could avoid it."""
    if isinstance(error, NotTokenwiseError):
        return error.cause
    if isinstance(error, NotPackableError) or is_out_of_memory(error):
        raise error
    if PackedMask.__name__ in str(error):
        return "reads the attention mask outside transformers' attention interface"
    return f"raises {type(error).__name__} on a packed row ({error})"


def _build_probe_batch(model: PreTrainedModel) -> tuple[HostBatch, dict[str, Any]]:
    input_ids = probe_ids(model, len(_STARTS), _WIDTH)
    input_ids[:3, : _PROMPT_ENDS[0]] = input_ids[0, : _PROMPT_ENDS[0]].clone()
    columns = torch.arange(_WIDTH, device="cpu")
    starts, prompt_ends, ends = (columns.new_tensor(each)[:, None] for each in (_STARTS, _PROMPT_ENDS, _ENDS))
    is_real = (columns >= starts) & (columns < ends)
    inputs = {"input_ids": input_ids, "attention_mask": is_real.long(), "use_cache": False, "return_dict": True}
    labels = torch.where(is_real & (columns >= prompt_ends - 1), 0, -100)
    return fetch_batch(Request(labels, shift=False), inputs, vocab_size=1), inputs

"""Selects the fastest path that a model allows: CUDA graphs, compiled layers, or its own eager forward."""

from __future__ import annotations

import logging
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as run_checkpointed
from transformers import PreTrainedModel

from ...torch_compat import global_hooks, has_saved_tensor_hooks, is_compiler_disabled
from .. import compat
from ..errors import is_out_of_memory
from ..plan import BatchPlan
from ..snapshot import ModelSnapshot
from ..structure import Structure, decoder_layers
from ..wrappers import Forward, is_sharded, patch_attribute
from . import graphs
from .capture import DecoderCall
from .layers import Checkpoint, CompiledLayers, get_unsupported_reason, iterate_weights
from .verification import MismatchError

logger = logging.getLogger("rpo_kernels.hf")


class Compiler:
    """What `compile_model` returns. It changes a module only for the duration of a call."""

    def __init__(
        self,
        policy: PreTrainedModel,
        reference: PreTrainedModel | None,
        cuda_graphs: bool,
        backend: str | Callable[..., Any],
    ) -> None:
        self.graphs = graphs.GraphCache() if cuda_graphs else None
        self.call_count = 0  # of the model, on any path
        self.caller_retries = False  # whether an out-of-memory error during a capture is left to the caller
        self._layers: CompiledLayers | None = CompiledLayers(policy, backend)
        self._fallback_reason: str | None = None
        self._eager_reason: str | None = "no packed row has run yet"  # of the latest call
        self._has_replayed = self._is_suspended = False
        self._checked: WeakSet[Structure] = WeakSet()
        if reason := get_unsupported_reason(policy) or (reference and _compare_reference(policy, reference)):
            self._stop_compiling(reason)

    @property
    def description(self) -> str:
        """The path that packed rows have taken and, if it is slower than the one asked for, why."""
        if not self.is_on or self._eager_reason:
            path, reason = "eager layers", self._eager_reason if self.is_on else self._fallback_reason
        elif self.uses_graphs and self._has_replayed:
            path, reason = "compiled layers in CUDA graphs", None
        else:
            path, reason = "compiled layers", self._fallback_reason
        return f"{path}, because {reason}" if reason else path

    @property
    def is_on(self) -> bool:
        return self._layers is not None

    @property
    def is_active(self) -> bool:
        return self.is_on and not self._is_suspended

    @property
    def uses_graphs(self) -> bool:
        return self.graphs is not None

    def stop_capturing(self) -> None:
        """Keep replaying the graphs that exist. A new size runs through the compiled layers."""
        if self.graphs is not None:
            self.graphs.may_capture = False

    def remove(self) -> None:
        """Go back to eager layers, and free the graphs' memory."""
        self._layers = self.graphs = self._fallback_reason = None

    def suspend(self) -> AbstractContextManager[None]:
        """Return a context in which calls run eager layers."""
        return patch_attribute(self, "_is_suspended", True)

    def check(self, model: PreTrainedModel, structure: Structure, device: torch.device) -> None:
        """Call this before a batch is planned. The model may have been moved, wrapped or changed since the last one."""
        if structure in self._checked or not self.is_on:
            return
        self._checked.add(structure)
        if reason := "torch.compile is disabled" if is_compiler_disabled() else get_unsupported_reason(model):
            self._stop_compiling(reason)
        elif self.uses_graphs and (reason := _get_capture_unsupported_reason(model, structure, device)):
            self._stop_replaying(reason)

    def accelerate(self, forward: Forward, plan: BatchPlan, structure: Structure, snapshot: ModelSnapshot) -> Forward:
        """Return `forward` for this one batch. Other calls, such as the replayed head's, reach it unchanged."""
        self.call_count += 1
        self._eager_reason = _get_eager_reason(plan, structure)
        if self._eager_reason:
            return forward
        if self.uses_graphs and plan.capture_unsupported_reason:
            self._fallback_reason = plan.capture_unsupported_reason

        def accelerated(**inputs: Any) -> Any:
            if inputs.get("input_ids") is not plan.inputs["input_ids"]:
                return forward(**inputs)
            layers = snapshot.get_submodules(structure.layers)
            decoder = self._find_decoder(plan, structure, snapshot)
            if decoder is None:
                with self._patch_layers(layers, plan.shape[1], eager_indices=_find_eager_layers(plan, structure)):
                    return forward(**inputs)
            replay = partial(self._replay, decoder, decoder.forward, plan, structure, snapshot)
            with patch_attribute(decoder, "forward", replay):
                return forward(**inputs)

        return accelerated

    def _find_decoder(self, plan: BatchPlan, structure: Structure, snapshot: ModelSnapshot) -> nn.Module | None:
        """Return the model around the layers, or None if this call cannot be replayed."""
        if not self.uses_graphs or plan.capture_unsupported_reason or has_saved_tensor_hooks():
            return None
        layers = snapshot.get_submodules(structure.layers)
        if torch.is_grad_enabled() and layers[0].training and any(map(attrgetter(compat.CHECKPOINT_FLAG), layers)):
            return None
        steps = structure.layers[0].split(".")
        parents = (snapshot.model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps) - 1, 0, -1))
        submodels = [module for module in parents if isinstance(module, PreTrainedModel)]
        # A vision-language model gives its text decoder embeddings, so the part that takes the token ids is replayed.
        config, base_model = snapshot.model.config, snapshot.model.base_model
        if config is not config.get_text_config() and base_model in submodels:
            return base_model if base_model.get_output_embeddings() is None else submodels[0]
        return next(iter(submodels), None)

    def _replay(
        self,
        decoder: nn.Module,
        forward: Forward,
        plan: BatchPlan,
        structure: Structure,
        snapshot: ModelSnapshot,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        assert plan.segments is not None
        layers = snapshot.get_submodules(structure.layers)

        def run(is_checkpointed: bool) -> Any:
            checkpoint = partial(run_checkpointed, use_reentrant=False) if is_checkpointed else None
            with self._patch_layers(layers, plan.shape[1], checkpoint, has_fallback=False):
                return forward(*args, **kwargs)

        subtree_ends, depths, *other_tensors = plan.segments
        inputs = [*(value for value in plan.inputs.values() if isinstance(value, Tensor)), subtree_ends, depths]
        given = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        if not all(any(value is own for own in inputs) for value in given):
            self._stop_replaying("its decoder is given other tensors than the token ids and positions")
        failure = None
        try:
            call = DecoderCall(decoder, run, inputs, other_tensors)
            if self.graphs is not None and (output := self.graphs.run(call, structure, snapshot)) is not None:
                self._has_replayed = True
                return output
        except MismatchError as error:
            failure = f"a replay differs from the compiled call ({error})"
        except Exception as error:
            if self.caller_retries and is_out_of_memory(error):
                raise
            failure = f"it cannot be captured ({_summarize(error)})"
        if failure:
            self.graphs = None  # This frees the pools for the call below.
        with self._patch_layers(layers, plan.shape[1]):
            output = forward(*args, **kwargs)
        if failure and self.is_on:  # Otherwise the fault was in the layers, which have logged it.
            self._stop_replaying(failure)
        return output

    @contextmanager
    def _patch_layers(
        self,
        layers: list[nn.Module],
        length: int,
        checkpoint: Checkpoint | None = None,
        *,
        has_fallback: bool = True,
        eager_indices: Container[int] = (),
    ) -> Iterator[None]:
        """Checkpointing goes around the compiled function, which the backward pass then repeats without this patch."""
        with ExitStack() as stack:
            for index, layer in enumerate(layers):
                if index in eager_indices:
                    continue
                own_checkpoint = checkpoint or compat.checkpoint_function(layer)
                if has_fallback or self._layers is None:
                    forward = partial(self._run_layer, index, layer, layer.forward, length, own_checkpoint)
                else:
                    forward = partial(self._layers.run, index, layer, length, own_checkpoint)
                stack.enter_context(patch_attribute(layer, "forward", forward))
                stack.enter_context(compat.disable_checkpointing(layer))
            yield

    def _run_layer(
        self,
        index: int,
        layer: nn.Module,
        own_forward: Forward,
        length: int,
        checkpoint: Checkpoint | None,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        reason = None
        if self._layers is not None and not (args and isinstance(args[0], Tensor)):
            reason = "its layers do not take the hidden states as their first argument"
        elif self._layers is not None:
            try:
                return self._layers.run(index, layer, length, checkpoint, *args, **kwargs)
            except MismatchError as error:
                reason = f"compiled layer {index} differs from the eager one ({error})"
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                reason = f"its layers do not compile ({_summarize(error)})"

        def run_eager(*args: Any) -> Any:
            with compat.disable_checkpointing(layer):
                return own_forward(*args, **kwargs)

        # If this raises too, the fault is not the compiler's.
        output = checkpoint(run_eager, *args) if checkpoint else run_eager(*args)
        if reason:
            self._stop_compiling(reason)
        return output

    def _stop_compiling(self, reason: str) -> None:
        self._layers = None
        self._stop_replaying(reason)

    def _stop_replaying(self, reason: str) -> None:
        """Free the graphs for good, and log `reason`."""
        self.graphs, self._fallback_reason = None, reason
        logger.warning("Packed rows run through %s layers, because %s.", "compiled" if self.is_on else "eager", reason)


def _find_eager_layers(plan: BatchPlan, structure: Structure) -> set[int]:
    """Return the indices of the layers with a module that runs on whole sequences, whose shapes cannot be traced."""
    return {
        index
        for path in plan.unpacked_modules
        for index, layer_path in enumerate(structure.layers)
        if path.startswith(f"{layer_path}.")
    }


def _get_eager_reason(plan: BatchPlan, structure: Structure) -> str | None:
    if plan.segments is None:
        return "the batch runs padded"
    if any(global_hooks()):
        return "compiled code would miss a hook on every module"
    if structure.has_merged_adapter:
        return "PEFT unmerges an adapter that is switched off"
    if len(_find_eager_layers(plan, structure)) == len(structure.layers):
        return "every layer has a module that runs on whole sequences"
    return "the row has one token" if plan.shape[1] == 1 else None


def _get_capture_unsupported_reason(model: PreTrainedModel, structure: Structure, device: torch.device) -> str | None:
    if not graphs.Recorder.supports(device):
        return "the model is not on a CUDA device"
    if is_sharded(model):
        return "the model is sharded"
    return None if structure.is_stock else "a graph would not run code that was passed to `trust`"


def _compare_reference(policy: PreTrainedModel, reference: PreTrainedModel) -> str | None:
    """Return why `reference` cannot run the policy's compiled code, or None."""
    policy_paths, reference_paths = (
        [[path for path, _, _ in iterate_weights(layer)] for layer in decoder_layers(model).values()]
        for model in (policy, reference)
    )
    if policy_paths != reference_paths:
        return "the reference's layers have other parts than the policy's, and so would round differently"
    return get_unsupported_reason(reference)


def _summarize(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"

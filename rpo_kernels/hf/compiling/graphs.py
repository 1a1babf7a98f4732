"""Replays a model's decoder from CUDA graphs. The head and the loss stay outside them.

A graph's only size is the row's token count. It is captured the first time that its size and mode occur.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from ...torch_compat import zero_tensors
from ..snapshot import ModelSnapshot
from ..structure import Structure
from .capture import DecoderCall, Graph, capture_graph
from .gradients import GradientBuffers
from .recorder import Recorder

MAX_TOKEN_COUNT = 16384  # A longer row does not wait for the host.
MAX_GRAPH_COUNT = 256
# A capture costs about as much as four calls. Beyond the first `MAX_GRAPH_COUNT`, each must earn this many replays.
_REPLAYS_PER_CAPTURE = 16


class _PendingBackward:
    """While one is alive and not done, the training pool holds activations that await their backward pass."""

    is_done = False


class GraphCache:
    def __init__(self) -> None:
        self.may_capture = True
        self.capture_count = self.replay_count = 0  # A call that captures counts only as a capture.
        self.gradients = GradientBuffers()
        self._graphs: dict[object, Graph] = {}
        self._captured_modes: set[object] = set()
        self._versions: WeakKeyDictionary[nn.Module, tuple[Structure, list[object]]] = WeakKeyDictionary()
        # A reference's pass comes between the policy's forward and backward passes, and so has its own pool.
        self._recorders: dict[tuple[torch.device, bool], Recorder] = {}
        self._staging: dict[object, Tensor] = {}
        self._get_pending: Callable[[], _PendingBackward | None] = lambda: None

    @property
    def pool_bytes(self) -> int:
        return sum(recorder.pool_bytes for recorder in self._recorders.values())

    def release(self) -> None:
        """Drop all graphs, with their pools and buffers."""
        self._graphs, self._recorders, self._staging = {}, {}, {}
        self.gradients.clear()

    def run(self, call: DecoderCall, structure: Structure, snapshot: ModelSnapshot) -> Any | None:
        """Return the decoder's output from a graph, or None if the caller has to run the layers."""
        device, token_count = call.inputs[0].device, call.inputs[0].numel()
        has_gradient = torch.is_grad_enabled() and bool(snapshot.trained)
        if token_count > MAX_TOKEN_COUNT or (has_gradient and (pending := self._get_pending()) and not pending.is_done):
            return None
        self._release_if_outdated(structure, snapshot)
        mode = snapshot.get_mode(device)
        mode_key = (structure, mode.key, has_gradient)
        if graph := self._graphs.get((mode_key, token_count)):
            self.replay_count += 1
            for static, values in zip(graph.inputs, call.inputs, strict=True):
                static.copy_(values)
        elif self.may_capture:
            graph = self._capture(call, mode_key, has_gradient)
            graph.overrides, self._graphs[mode_key, token_count] = mode.overrides, graph
        else:
            return None
        if graph.replay_backward is None:
            graph.replay_forward()
            return graph.output_type(last_hidden_state=graph.staging.clone())
        self._get_pending = ref(pending := _PendingBackward())
        # With attached buffers, one placeholder leaf takes the place of all weights in the autograd graph.
        is_attached = self.gradients.is_attached
        leaves = [torch.empty(0, requires_grad=True)] if is_attached else graph.weights
        return graph.output_type(last_hidden_state=_Replay.apply(graph, pending, is_attached, *leaves))

    def _release_if_outdated(self, structure: Structure, snapshot: ModelSnapshot) -> None:
        version = (structure, snapshot.constants)
        if self._versions.get(snapshot.model, version) != version:
            self.release()
        self._versions[snapshot.model] = version  # The next comparison in this update is then by identity.

    def _capture(self, call: DecoderCall, mode_key: object, has_gradient: bool) -> Graph:
        if self.capture_count >= MAX_GRAPH_COUNT + self.replay_count // _REPLAYS_PER_CAPTURE:
            raise ValueError(f"it changes too often: {self.capture_count} captures served {self.replay_count} replays")
        if len(self._graphs) >= MAX_GRAPH_COUNT:
            self.release()
        pool = (call.inputs[0].device, has_gradient)
        recorder = self._recorders.get(pool) or Recorder(pool[0])
        self.capture_count += 1
        is_first = mode_key not in self._captured_modes
        graph = capture_graph(call, recorder, self.gradients, self._get_staging, is_first=is_first)
        self._recorders[pool] = recorder
        self._captured_modes.add(mode_key)
        return graph

    def _get_staging(self, hidden: Tensor) -> Tensor:
        """Return a tensor like `hidden` [1, N, H], in memory that all graphs share."""
        key = (hidden.shape[2:], hidden.dtype, hidden.device)
        if key not in self._staging:
            self._staging[key] = hidden.new_empty((MAX_TOKEN_COUNT, *hidden.shape[2:]))
        return self._staging[key][None, : hidden.shape[1]]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, pending: _PendingBackward, is_attached: bool, *leaves: Tensor) -> Tensor:
        ctx.graph, ctx.pending, ctx.is_attached = graph, pending, is_attached
        graph.replay_forward()
        return graph.staging.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_hidden: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.pending.is_done:
            raise RuntimeError(
                "a pass that is replayed from a CUDA graph allows one backward pass, and this is a second"
            )
        graph, ctx.graph, ctx.pending.is_done = ctx.graph, None, True
        graph.staging.copy_(grad_hidden)
        if ctx.is_attached:
            graph.replay_backward()
            return None, None, None, None
        zero_tensors(graph.gradients)
        graph.replay_backward()
        # Autograd may keep what it is given as a weight's `grad`, and the next replay would overwrite that.
        return None, None, None, *(gradient.clone() for gradient in graph.gradients)

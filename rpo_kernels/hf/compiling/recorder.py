"""Capturing CUDA graphs: the only part of graph replay that needs a GPU."""

from __future__ import annotations

import functools
import gc
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ...torch_compat import use_expandable_segments


class Recorder:
    """Its graphs share one memory pool, so the results of one last until the next is replayed."""

    def __init__(self, device: torch.device) -> None:
        self.pool_bytes = 0
        self._device, self._stream, self._pool = device, _get_capture_stream(device), torch.cuda.graph_pool_handle()

    @staticmethod
    def supports(device: torch.device) -> bool:
        return device.type == "cuda"

    def run_warmup[T](self, function: Callable[[], T], *, is_first: bool) -> T:
        """Call `function` on the capture stream. If `is_first`, raise unless a replay can reproduce such a call."""
        with self._use_stream():
            if not is_first:
                return function()
            function()  # It may compile and tune kernels, which synchronizes.
            sync_mode, host_rng = torch.cuda.get_sync_debug_mode(), (torch.get_rng_state(), random.getstate())
            torch.cuda.set_sync_debug_mode("error")
            try:
                result = function()
            finally:
                torch.cuda.set_sync_debug_mode(sync_mode)
        if not torch.equal(torch.get_rng_state(), host_rng[0]) or random.getstate() != host_rng[1]:
            raise ValueError("it draws random numbers on the host, as LayerDrop does, and a graph would fix them")
        return result

    def capture[T](self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Return a function that replays the kernels of `function`, and its result, which the replay fills in."""
        graph = torch.cuda.CUDAGraph()
        # In fixed segments, the blocks of a small graph could not serve a larger one, and the pool would hold both.
        with self._use_stream(), use_expandable_segments(), _pause_garbage_collection():
            reserved_bytes = torch.cuda.memory_reserved(self._device)
            # Other threads, such as a data loader's and NCCL's, go on calling CUDA.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
            self.pool_bytes += torch.cuda.memory_reserved(self._device) - reserved_bytes
        return graph.replay, result

    def release_cache(self) -> None:
        """Return cached memory to the device. The allocator cannot do so during a capture."""
        torch.cuda.empty_cache()

    @contextmanager
    def _use_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Keep the collector from destroying an unreachable graph, which would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache  # cuBLAS keeps a workspace for each stream that it has seen.
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

"""Tile sizes and launchers for the tree attention kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..backend import TritonBackend
from .backward import key_gradient_kernel, query_gradient_kernel
from .forward import forward_kernel
from .tiles import index_tiles_kernel

MAX_HEAD_SIZE = 256


class Tiling(NamedTuple):
    outer: int  # tokens of one program
    inner: int  # tokens of one loop iteration
    warps: int
    stages: int


class Tilings(NamedTuple):
    forward: Tiling
    query_gradient: Tiling
    key_gradient: Tiling


# By the bytes of one head, rounded up to a power of two. None is tuned yet: see `benchmarks.tools.attention`.
_HOPPER = {
    128: Tilings(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    256: Tilings(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3)),
    512: Tilings(Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2), Tiling(64, 32, 8, 2)),
}
# These fit in the 99 KiB of shared memory of the smallest NVIDIA cards, and 16-bit heads in AMD's 64 KiB.
_PORTABLE = {
    128: Tilings(*[Tiling(64, 64, 4, 2)] * 3),
    256: Tilings(*[Tiling(64, 32, 4, 2)] * 3),
    512: Tilings(*[Tiling(32, 16, 4, 1)] * 3),
    1024: Tilings(*[Tiling(16, 16, 4, 1)] * 3),
}


@dataclass(frozen=True)
class TreeAttention:
    """Attention under one mask. Queries are contiguous [N, heads, D], and keys and values [N, key heads, D]."""

    backend: TritonBackend
    subtree_ends: Tensor  # [N] int32
    depths: Tensor  # [N] int32
    scale: float
    window: int | None = None
    softcap: float | None = None
    tilings: Tilings | None = None  # overrides the tables, for tuning

    def run_forward(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the output [N, heads, D] and the base-2 log-sum-exp [heads, N], which includes `sinks` [heads]."""
        output = torch.empty_like(query)
        logsumexp = query.new_empty((query.shape[1], len(query)), dtype=torch.float32)
        tensors = {"query": query, "key": key, "value": value, "output": output, "logsumexp": logsumexp}
        sink_arguments = {"sinks": logsumexp if sinks is None else sinks, "HAS_SINKS": sinks is not None}
        self._launch(forward_kernel, self._get_tilings(query).forward, tensors | sink_arguments)
        return output, logsumexp

    def run_backward(self, *operands: Tensor, sinks: Tensor | None) -> list[Tensor]:
        """Return the gradients of the queries, keys and values, and that of any `sinks`.

        `operands` are the output's gradient, the queries, keys and values, and the two results of `run_forward`.
        """
        grad_output, query, key, value, output, logsumexp = operands
        grad_query, grad_key, grad_value = (torch.empty_like(query) for _ in range(3))
        tensors = {"query": query, "key": key, "value": value, "grad_output": grad_output, "logsumexp": logsumexp}
        tensors["deltas"] = torch.empty_like(logsumexp)
        _, query_tiling, key_tiling = self._get_tilings(query)
        self._launch(query_gradient_kernel, query_tiling, tensors | {"output": output, "grad_query": grad_query})
        self._launch(key_gradient_kernel, key_tiling, tensors | {"grad_key": grad_key, "grad_value": grad_value})
        grad_key, grad_value = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (grad_key, grad_value))
        if sinks is None:
            return [grad_query, grad_key, grad_value]
        sink_probabilities = torch.exp2(sinks.float()[:, None] * math.log2(math.e) - logsumexp)
        return [grad_query, grad_key, grad_value, -(sink_probabilities * tensors["deltas"]).sum(1).to(sinks.dtype)]

    def _get_tilings(self, query: Tensor) -> Tilings:
        is_tuned = self.backend.architecture.target[1] == 90 and query.element_size() == 2
        head_bytes = max(triton.next_power_of_2(query.shape[2]) * query.element_size(), 128)
        return self.tilings or (_HOPPER if is_tuned else _PORTABLE)[head_bytes]

    def _launch(self, kernel: Any, tiling: Tiling, arguments: dict[str, Any]) -> None:
        query = arguments["query"]
        token_count, head_count, head_size = query.shape
        block_count = triton.cdiv(token_count, tiling.outer)
        layout = {
            "subtree_ends": self.subtree_ends,
            "depths": self.depths,
            "table": self.depths.new_empty((block_count, 2 + triton.cdiv(token_count, tiling.inner))),
            "token_count": token_count,
            "WINDOW": self.window or 0,
            "OUTER": tiling.outer,
            "INNER": tiling.inner,
        }
        self.backend.launch(
            index_tiles_kernel, block_count, **layout, OUTER_IS_QUERIES=kernel is not key_gradient_kernel
        )
        self.backend.launch(
            kernel,
            block_count * head_count,
            **arguments,
            **layout,
            SCALE=self.scale,
            SOFTCAP=self.softcap or 0.0,
            HEADS=head_count,
            KEY_HEADS=arguments["key"].shape[1],
            SIZE=head_size,
            WIDTH=max(triton.next_power_of_2(head_size), 16),
            PRECISION=self.backend.precision,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

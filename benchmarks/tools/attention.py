"""Times one layer's attention over a prefix tree on a GPU: our kernels against those that torch ships.

With `--sweep` it times each of our kernels under several tilings, for `backends/gpu/attention/launch.py`.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench_cudagraph

from rpo_kernels.backends import choose_backend
from rpo_kernels.backends.gpu.attention.launch import Tiling, Tilings, TreeAttention
from rpo_kernels.packing import Segments, Spans, compute_bucket_size, packed_attention, prefix_tree

from ..harness.lengths import ultrafeedback_lengths
from ..harness.measure import default_device, save_results
from ..harness.report import markdown

# Each prompt's length, and then those of its responses.
LAYOUTS: dict[str, list[Any]] = {
    "4 pairs": ultrafeedback_lengths(4, 1016, 1024),
    "11 pairs": ultrafeedback_lengths(11, 1016, 1024),
    "2 x 8 responses": [(1024, *range(128, 384, 32))] * 2,
    "long pair": [(100, 16000, 16000)],
}
HEADS = ((32, 8, 128), (14, 2, 64))  # query heads, key heads and size, of Llama 3 8B and Qwen2.5 0.5B
TILINGS = [
    Tiling(outer, inner, warps, stages)
    for (outer, warps), inner, stages in itertools.product(((64, 4), (128, 8)), (32, 64, 128), (2, 3))
]


def build_segments(layout: list[Any], device: torch.device) -> Segments:
    rows = [[index] * prompt + [-1] * length for index, (prompt, *lengths) in enumerate(layout) for length in lengths]
    lengths = np.array([len(row) for row in rows])
    starts, prompt_lengths = lengths.cumsum() - lengths, lengths - [row.count(-1) for row in rows]
    positions = np.concatenate([np.arange(length) for length in lengths])
    tree = prefix_tree(np.concatenate(rows), positions, Spans(starts, starts + prompt_lengths, starts + lengths))
    return Segments.from_tree(tree, compute_bucket_size(len(tree.origins) + 1) - len(tree.origins), device)


def make_operands(segments: Segments, heads: tuple[int, int, int]) -> list[Tensor]:
    shapes = [(len(segments.depths), count, heads[2]) for count in (heads[0], heads[1], heads[1])]
    return [torch.randn(shape, device=segments.depths.device).bfloat16().requires_grad_() for shape in shapes]


def time_kernels(function: Callable[[], object]) -> float:
    return do_bench_cudagraph(function, rep=10, return_mode="median")


def compare(segments: Segments, heads: tuple[int, int, int]) -> dict[str, float]:
    """Return each contender's milliseconds for a forward and a backward pass. Flex attention's mask is not timed."""
    ends, length = segments.subtree_ends, len(segments.depths)
    mask = create_block_mask(lambda _, __, i, j: (j <= i) & (i < ends[j]), None, None, length, length, ends.device)
    compiled_flex = torch.compile(flex_attention, dynamic=False)

    def run_flex(*parts: Tensor) -> Tensor:
        query, key, value = (part.transpose(0, 1)[None] for part in parts)
        return compiled_flex(query, key, value, block_mask=mask, enable_gqa=True)[0].transpose(0, 1)

    def run_ours(*parts: Tensor) -> Tensor:
        return torch.ops.rpo_kernels.packed_attention(*parts, None, list(segments[:2]), heads[2] ** -0.5, None, None)[0]

    def run_both_passes(attend: Callable[..., Tensor]) -> None:
        leaves = [part.detach().requires_grad_() for part in operands]
        torch.autograd.grad(attend(*leaves), leaves, upstream)

    operands = make_operands(segments, heads)
    upstream = torch.randn_like(operands[0])
    contenders: dict[str, Any] = {
        "ours": run_ours,
        "flash": partial(packed_attention, segments=segments),
        "flex": run_flex,
    }
    return {name: time_kernels(partial(run_both_passes, attend)) for name, attend in contenders.items()}


@torch.no_grad()
def time_tiling(segments: Segments, heads: tuple[int, int, int], tiling: Tiling) -> dict[str, float]:
    """Return each kernel's milliseconds under `tiling`."""
    query, key, value = make_operands(segments, heads)
    backend: Any = choose_backend("triton", query.device, query.dtype)
    kernels = TreeAttention(backend, segments.subtree_ends, segments.depths, 0.1, tilings=Tilings(*[tiling] * 3))

    def run_both_passes() -> None:
        kernels.run_backward(query, query, key, value, *kernels.run_forward(query, key, value, None), sinks=None)

    run_both_passes()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run_both_passes()
        run_both_passes()
    times = {event.key: event.device_time / 1000 for event in profile.key_averages()}
    return {name: times[f"{name}_kernel"] for name in Tilings._fields}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--out", type=Path)
    options, device = parser.parse_args(), default_device()
    rows: list[dict[str, Any]] = []
    for heads, (name, layout) in itertools.product(HEADS, LAYOUTS.items()):
        segments, case = build_segments(layout, device), {"heads": "/".join(map(str, heads)), "layout": name}
        if not options.sweep:
            rows.append(case | compare(segments, heads))
        for tiling in TILINGS if options.sweep else ():
            with contextlib.suppress(OutOfResources):
                rows.append(case | {"tiling": str(tuple(tiling))} | time_tiling(segments, heads, tiling))
    cells = [[f"{value:.3f}" if isinstance(value, float) else value for value in row.values()] for row in rows]
    print(markdown([list(rows[0]), *cells]))
    if options.out:
        save_results(options.out, device, rows)


if __name__ == "__main__":
    main()

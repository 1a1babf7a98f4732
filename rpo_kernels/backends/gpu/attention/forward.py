"""The forward kernel: an online softmax for one block of queries and one head, over that block's non-empty tiles."""

import triton
import triton.language as tl

from ..common import kernel
from .tiles import LOG2_E, compute_scores, get_tile_list, load_tile, store_tile


@kernel(triton.jit, aligned=("query", "key", "value", "output"))
def forward_kernel(
    query,  # [N, HEADS, SIZE]
    key,  # [N, KEY_HEADS, SIZE]
    value,  # [N, KEY_HEADS, SIZE]
    sinks,  # [HEADS] or None
    output,  # [N, HEADS, SIZE]
    logsumexp,  # [HEADS, N], in base 2
    subtree_ends,
    depths,
    table,
    token_count,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,  # SIZE, rounded up to a power of two
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
    HAS_SINKS: tl.constexpr,
):
    # Late queries have the most keys, so they start first.
    block, head = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS, tl.program_id(0) % HEADS
    start, key_offset = block * OUTER, head // (HEADS // KEY_HEADS) * SIZE
    queries = start + tl.arange(0, OUTER)
    query_tile = load_tile(query + head * SIZE, start, token_count, HEADS, SIZE, OUTER, WIDTH, True)
    # The maximum starts finite, since a partial tile may mask a whole row.
    maximum, total = tl.full((OUTER,), -1e30, tl.float32), tl.zeros((OUTER,), tl.float32)
    if HAS_SINKS:
        maximum, total = total + tl.load(sinks + head).to(tl.float32) * LOG2_E, total + 1
    accumulator = tl.zeros((OUTER, WIDTH), tl.float32)
    tree = (subtree_ends, depths, token_count)
    for MASKED in tl.static_range(2):
        tiles, tile_count = get_tile_list(table, block, token_count, INNER, MASKED)
        for index in range(tile_count):
            key_start = tl.load(tiles + index) * INNER
            key_tile = load_tile(key + key_offset, key_start, token_count, KEY_HEADS, SIZE, INNER, WIDTH, MASKED)
            value_tile = load_tile(value + key_offset, key_start, token_count, KEY_HEADS, SIZE, INNER, WIDTH, MASKED)
            products, keys = tl.dot(query_tile, key_tile.T, input_precision=PRECISION), key_start + tl.arange(0, INNER)
            scores, _ = compute_scores(products, queries[:, None], keys[None, :], tree, SCALE, SOFTCAP, WINDOW, MASKED)
            new_maximum = tl.maximum(maximum, tl.max(scores, 1))
            weights, rescale = tl.exp2(scores - new_maximum[:, None]), tl.exp2(maximum - new_maximum)
            maximum, total = new_maximum, total * rescale + tl.sum(weights, 1)
            accumulator *= rescale[:, None]
            accumulator = tl.dot(weights.to(value_tile.dtype), value_tile, accumulator, input_precision=PRECISION)
    total = tl.where(queries < token_count, total, 1.0)
    store_tile(output + head * SIZE, start, token_count, accumulator * (1 / total)[:, None], HEADS, SIZE)
    tl.store(logsumexp + head * token_count + queries, maximum + tl.log2(total), queries < token_count)

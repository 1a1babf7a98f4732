"""The backward kernels. One runs for each block of queries and one for each block of keys, so neither needs atomics.

With P the probabilities and `delta = sum(grad_output * output)` for each query, the scores' gradient is
`P * (grad_output @ value.T - delta)`.
"""

import triton
import triton.language as tl

from ..common import kernel
from .tiles import compute_scores, get_tile_list, load_tile, store_tile


@kernel(triton.jit, aligned=("query", "key", "value", "output", "grad_output", "grad_query"))
def query_gradient_kernel(
    query,
    key,
    value,
    output,
    grad_output,
    grad_query,
    logsumexp,
    deltas,  # [HEADS, N], written here for `key_gradient_kernel`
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
    WIDTH: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
):
    block, head = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS, tl.program_id(0) % HEADS
    start, key_offset = block * OUTER, head // (HEADS // KEY_HEADS) * SIZE
    queries = start + tl.arange(0, OUTER)
    query_tile = load_tile(query + head * SIZE, start, token_count, HEADS, SIZE, OUTER, WIDTH, True)
    output_tile = load_tile(output + head * SIZE, start, token_count, HEADS, SIZE, OUTER, WIDTH, True)
    upstream = load_tile(grad_output + head * SIZE, start, token_count, HEADS, SIZE, OUTER, WIDTH, True)
    delta = tl.sum(output_tile.to(tl.float32) * upstream.to(tl.float32), 1)
    tl.store(deltas + head * token_count + queries, delta, queries < token_count)
    normalizer = tl.load(logsumexp + head * token_count + queries, queries < token_count, float("inf"))
    accumulator = tl.zeros((OUTER, WIDTH), tl.float32)
    tree = (subtree_ends, depths, token_count)
    for MASKED in tl.static_range(2):
        tiles, tile_count = get_tile_list(table, block, token_count, INNER, MASKED)
        for index in range(tile_count):
            key_start = tl.load(tiles + index) * INNER
            key_tile = load_tile(key + key_offset, key_start, token_count, KEY_HEADS, SIZE, INNER, WIDTH, MASKED)
            value_tile = load_tile(value + key_offset, key_start, token_count, KEY_HEADS, SIZE, INNER, WIDTH, MASKED)
            products, keys = tl.dot(query_tile, key_tile.T, input_precision=PRECISION), key_start + tl.arange(0, INNER)
            scores, slope = compute_scores(
                products, queries[:, None], keys[None, :], tree, SCALE, SOFTCAP, WINDOW, MASKED
            )
            grad_weights = tl.dot(upstream, value_tile.T, input_precision=PRECISION)
            grad_scores = tl.exp2(scores - normalizer[:, None]) * (grad_weights - delta[:, None]) * slope
            accumulator = tl.dot(grad_scores.to(key_tile.dtype), key_tile, accumulator, input_precision=PRECISION)
    store_tile(grad_query + head * SIZE, start, token_count, accumulator * SCALE, HEADS, SIZE)


@kernel(triton.jit, aligned=("query", "key", "value", "grad_output", "grad_key", "grad_value"))
def key_gradient_kernel(
    query,
    key,
    value,
    grad_output,
    grad_key,  # [N, HEADS, SIZE]: one for each query head, so that few key heads still fill the GPU
    grad_value,
    logsumexp,
    deltas,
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
    WIDTH: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
):
    block, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    start, offset, key_offset = block * OUTER, head * SIZE, head // (HEADS // KEY_HEADS) * SIZE
    keys = start + tl.arange(0, OUTER)
    key_tile = load_tile(key + key_offset, start, token_count, KEY_HEADS, SIZE, OUTER, WIDTH, True)
    value_tile = load_tile(value + key_offset, start, token_count, KEY_HEADS, SIZE, OUTER, WIDTH, True)
    key_sum, value_sum = tl.zeros((OUTER, WIDTH), tl.float32), tl.zeros((OUTER, WIDTH), tl.float32)
    tree = (subtree_ends, depths, token_count)
    for MASKED in tl.static_range(2):
        tiles, tile_count = get_tile_list(table, block, token_count, INNER, MASKED)
        for index in range(tile_count):
            query_start = tl.load(tiles + index) * INNER
            queries = query_start + tl.arange(0, INNER)
            query_tile = load_tile(query + offset, query_start, token_count, HEADS, SIZE, INNER, WIDTH, MASKED)
            upstream = load_tile(grad_output + offset, query_start, token_count, HEADS, SIZE, INNER, WIDTH, MASKED)
            normalizer = tl.load(logsumexp + head * token_count + queries, queries < token_count, 0.0)
            delta = tl.load(deltas + head * token_count + queries, queries < token_count, 0.0)
            products = tl.dot(key_tile, query_tile.T, input_precision=PRECISION)
            scores, slope = compute_scores(
                products, queries[None, :], keys[:, None], tree, SCALE, SOFTCAP, WINDOW, MASKED
            )
            weights = tl.exp2(scores - normalizer[None, :])
            value_sum = tl.dot(weights.to(upstream.dtype), upstream, value_sum, input_precision=PRECISION)
            grad_weights = tl.dot(value_tile, upstream.T, input_precision=PRECISION)
            grad_scores = weights * (grad_weights - delta[None, :]) * slope
            key_sum = tl.dot(grad_scores.to(query_tile.dtype), query_tile, key_sum, input_precision=PRECISION)
    store_tile(grad_key + offset, start, token_count, key_sum * SCALE, HEADS, SIZE)
    store_tile(grad_value + offset, start, token_count, value_sum, HEADS, SIZE)

"""The prefix tree's mask, tile by tile.

The row lists the tree depth first, so query `i` sees key `j` where `j <= i < subtree_ends[j]`. With a window,
`depths[i] - depths[j] < WINDOW` must hold too. `index_tiles_kernel` lists the non-empty tiles of each block, so the
attention kernels skip the empty ones and mask only the partial ones.
"""

import triton
import triton.language as tl

from ..common import activate, kernel

LOG2_E = tl.constexpr(1.4426950408889634)
_BLOCKS_PER_ITERATION = tl.constexpr(32)


@kernel(triton.jit)
def index_tiles_kernel(
    subtree_ends,  # [N]
    depths,  # [N]
    table,  # [outer blocks, 2 + inner blocks]: two counts, the full tiles, and from the end the partial ones
    token_count,
    WINDOW: tl.constexpr,  # 0 for none
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    OUTER_IS_QUERIES: tl.constexpr,
):
    inner_count = tl.cdiv(token_count, INNER)
    row = table + tl.program_id(0) * (2 + inner_count)
    start = tl.program_id(0) * OUTER
    last = tl.minimum(start + OUTER, token_count) - 1
    outer = tl.minimum(start + tl.arange(0, OUTER), last)
    outer_ends, outer_depths = tl.load(subtree_ends + outer), tl.load(depths + outer)
    min_end, max_end = tl.min(outer_ends), tl.max(outer_ends)
    min_depth, max_depth = tl.min(outer_depths), tl.max(outer_depths)
    full_count, partial_count = 0, 0
    for first_block in range(0, inner_count, _BLOCKS_PER_ITERATION):
        blocks = first_block + tl.arange(0, _BLOCKS_PER_ITERATION)
        inner = blocks[:, None] * INNER + tl.arange(0, INNER)[None, :]
        inner_depths = tl.load(depths + inner, inner < token_count, 0)
        if OUTER_IS_QUERIES:
            inner_ends = tl.load(subtree_ends + inner, inner < token_count, 0)
            meets_any, meets_all = (inner <= last) & (inner_ends > start), (inner <= start) & (inner_ends > last)
            min_distance, max_distance = min_depth - inner_depths, max_depth - inner_depths
        else:
            meets_any, meets_all = (inner >= start) & (inner < max_end), (inner >= last) & (inner < min_end)
            min_distance, max_distance = inner_depths - max_depth, inner_depths - min_depth
        if WINDOW:
            meets_any, meets_all = meets_any & (min_distance < WINDOW), meets_all & (max_distance < WINDOW)
        is_full = tl.min(meets_all.to(tl.int32), 1)
        is_partial = tl.max(meets_any.to(tl.int32), 1) - is_full
        tl.store(row + 1 + full_count + tl.cumsum(is_full), blocks, is_full > 0)
        tl.store(row + 2 + inner_count - partial_count - tl.cumsum(is_partial), blocks, is_partial > 0)
        full_count += tl.sum(is_full)
        partial_count += tl.sum(is_partial)
    tl.store(row, full_count)
    tl.store(row + 1, partial_count)


@triton.jit
def get_tile_list(table, block, token_count, INNER: tl.constexpr, MASKED: tl.constexpr):
    """Return a pointer to the block's partial or full tiles, and their count."""
    inner_count = tl.cdiv(token_count, INNER)
    row = table + block * (2 + inner_count)
    count = tl.load(row + MASKED)
    return row + 2 + (inner_count - count) * MASKED, count


@triton.jit
def compute_mask(queries, keys, tree, WINDOW: tl.constexpr):
    """Return which of the broadcast `queries` see which `keys`."""
    subtree_ends, depths, token_count = tree
    is_visible = (keys <= queries) & (queries < tl.load(subtree_ends + keys, keys < token_count, 0))
    if WINDOW:
        distances = tl.load(depths + queries, queries < token_count, 0) - tl.load(depths + keys, keys < token_count, 0)
        is_visible = is_visible & (distances < WINDOW)
    return is_visible


@triton.jit
def compute_scores(
    products,
    queries,
    keys,
    tree,  # (subtree_ends, depths, token_count)
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Return the masked scores in base 2, and the natural scores' derivative with respect to `SCALE * products`."""
    if SOFTCAP != 0:
        squashed = activate(products, SCALE / SOFTCAP, True, False)
        scores, slope = squashed * (SOFTCAP * LOG2_E), 1 - squashed * squashed
    else:
        scores, slope = products * (SCALE * LOG2_E), 1.0
    if MASKED:
        scores = tl.where(compute_mask(queries, keys, tree, WINDOW), scores, float("-inf"))
    return scores, slope


@triton.jit
def get_tile_pointers(base, start, HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Address `ROWS` tokens from `start` of one head in a contiguous [N, HEADS, SIZE] tensor."""
    offsets = tl.arange(0, ROWS)[:, None] * (HEADS * SIZE) + tl.arange(0, WIDTH)[None, :]
    return base + start.to(tl.int64) * (HEADS * SIZE) + offsets


@triton.jit
def get_bounds_mask(start, token_count, SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return (start + tl.arange(0, ROWS) < token_count)[:, None] & (tl.arange(0, WIDTH) < SIZE)[None, :]


@triton.jit
def load_tile(
    base,
    start,
    token_count,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    MASKED: tl.constexpr,
):
    pointers = get_tile_pointers(base, start, HEADS, SIZE, ROWS, WIDTH)
    if MASKED or SIZE != WIDTH:
        return tl.load(pointers, get_bounds_mask(start, token_count, SIZE, ROWS, WIDTH), 0.0)
    else:
        return tl.load(pointers)


@triton.jit
def store_tile(base, start, token_count, values, HEADS: tl.constexpr, SIZE: tl.constexpr):
    ROWS: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    pointers = get_tile_pointers(base, start, HEADS, SIZE, ROWS, WIDTH)
    tl.store(pointers, values.to(base.dtype.element_ty), get_bounds_mask(start, token_count, SIZE, ROWS, WIDTH))

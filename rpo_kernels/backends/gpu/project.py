"""The fused kernel for any architecture: one program multiplies a tile, exponentiates it and sums it.

Whether E is stored is a run-time value, so a reference pass runs the very code that the policy does.
"""

import triton
import triton.language as tl

from .common import kernel, locate
from .epilogue import exponentiate, load_token_inputs


@kernel(triton.jit, aligned=("hidden", "weight", "out", "bias", "entry_scales"))
def project_kernel(
    hidden,  # [N, H]; this, `weight` and `out` are descriptors under TMA and pointers otherwise
    weight,  # [W, H]
    out,  # [W, N]; for int8, which needs TMA, [N, W]
    bias,  # padded to whole tiles
    entry_scales,  # for int8, padded likewise
    token_scales,  # [2, N]: for int8, scales and offsets; if TILTED, the tilt
    targets,
    target_activations,
    floors,
    sums,  # [fields, tiles, N]
    token_count,
    entry_count,
    floor_count,
    first_entry,
    group_size,
    out_vectors,  # the row stride of `out` in units of 8, or 0 to store nothing
    squash,
    bits_gain,
    CHANNELS: tl.constexpr,
    BIASED: tl.constexpr,
    CAPPED: tl.constexpr,
    STATS: tl.constexpr,
    TILTED: tl.constexpr,
    HEADROOM: tl.constexpr,
    FLOOR: tl.constexpr,
    HIDDEN_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_H: tl.constexpr,
    TMA: tl.constexpr,
    SCALED: tl.constexpr,
):
    tile_grid = (tl.cdiv(token_count, BLOCK_T), tl.cdiv(entry_count, BLOCK_V), group_size)
    token, entry = locate(tl.program_id(0), tile_grid, BLOCK_T, BLOCK_V)
    tokens, columns = token + tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_V)
    entries = entry + columns
    projections = tl.zeros((BLOCK_T, BLOCK_V), tl.int32 if SCALED else tl.float32)
    for channel in range(0, CHANNELS, BLOCK_H):
        if TMA:
            left, right = hidden.load([token, channel]), weight.load([entry, channel])
        else:
            left = load_rows(hidden, tokens, tokens < token_count, channel, CHANNELS, HIDDEN_STRIDE, 1, BLOCK_H)
            right = load_rows(weight, entries, entries < entry_count, channel, CHANNELS, WEIGHT_STRIDE, 1, BLOCK_H)
        projections = tl.dot(left, right.T, projections, input_precision=PRECISION, out_dtype=projections.dtype)

    per_token = (targets, target_activations, token_scales, floors, floor_count, token_count)
    token_inputs = load_token_inputs(tokens, per_token, FLOOR, SCALED or TILTED)
    offset = tl.load(bias + entries) if BIASED else 0.0
    scale = tl.load(entry_scales + entries) if SCALED else 1.0
    per_slice = (sums, entry_count, first_entry, squash, bits_gain)
    powers = exponentiate(
        projections, entry, columns, offset, scale, token_inputs, per_slice, BIASED, CAPPED, STATS, TILTED, HEADROOM
    )
    if out_vectors:
        if SCALED:
            out.store([token, entry], powers.to(out.dtype))
        elif TMA:
            out.store([entry, token], powers.to(out.dtype).T)
        else:
            # Writing the rows' padding too lets the stores be vectors.
            mask = (entries < entry_count)[None, :] & (tokens < out_vectors * 8)[:, None]
            tl.store(out + entries.to(tl.int64)[None, :] * (out_vectors * 8) + tokens[:, None], powers, mask)


@triton.jit
def load_rows(
    matrix,
    rows,
    is_row,
    channel,
    CHANNELS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    BLOCK_H: tl.constexpr,
):
    channels = channel + tl.arange(0, BLOCK_H)
    mask = is_row[:, None]
    if CHANNELS % BLOCK_H:
        mask &= (channels < CHANNELS)[None, :]
    places = rows.to(tl.int64)[:, None] * ROW_STRIDE + channels.to(tl.int64)[None, :] * CHANNEL_STRIDE
    return tl.load(matrix + places, mask, 0.0)

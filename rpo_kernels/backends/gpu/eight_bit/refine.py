"""Merges one 8-bit slice into each token's softmax, and redoes the token's likely entries exactly."""

import triton
import triton.language as tl

from ..common import LIFT, PEAK, STORED_TOTAL, TOTAL, activate, kernel, power_of_two, stagger
from ..merge import merged_sum

EXACT_TOTAL = tl.constexpr(2)  # After LIFT and TOTAL, the running sums hold the part of the total that is exact.
RUNNING_SUMS = 3
_MATRICES = ("hidden", "weight", "int8_hidden", "int8_weight", "stored", "unscaled_grad", "pending", "centre")


@kernel(triton.jit, aligned=_MATRICES)
def refine_kernel(
    hidden,  # [N, H]
    weight,  # [W, H]
    int8_hidden,  # the same in int8
    int8_weight,
    stored,  # [N, blocks * BLOCK_V] E in fp8. With WITH_GRAD it leaves at one lift, and without the redone entries
    unscaled_grad,  # [N, H]
    pending,  # [N, H] the last slice's share of it
    centre,  # [H] the mean row, which the head in fp8 lacks
    bias,
    token_scales,  # [2, N] scales and offsets
    entry_scales,  # [W]
    entry_offsets,  # [W]
    target_activations,
    tile_sums,  # [fields, tiles, N]
    sums,  # [RUNNING_SUMS, N]
    token_count,
    tile_count,
    block_count,
    has_earlier,
    squash,
    bits_gain,
    CHANNELS: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    BIASED: tl.constexpr,
    CAPPED: tl.constexpr,
    WITH_GRAD: tl.constexpr,
    LIKELY: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_H: tl.constexpr,
):
    token, tiles, channels = tl.program_id(0).to(tl.int64), tl.arange(0, TILES), tl.arange(0, BLOCK_H)
    is_tile, is_channel, is_later = tiles < tile_count, channels < CHANNELS, has_earlier != 0
    row = token * CHANNELS + channels
    stored += token * block_count * BLOCK_V
    lift_places, field = tile_sums + tiles * token_count + token, tile_count * token_count
    lifts = tl.load(lift_places + LIFT * field, is_tile, -float("inf"))
    totals = tl.load(lift_places + TOTAL * field, is_tile, 0.0)
    peaks = tl.load(lift_places + PEAK * field, is_tile, -float("inf"))
    earlier_lift = tl.load(sums + LIFT * token_count + token, is_later, -float("inf")).to(tl.float32)
    earlier_total = tl.load(sums + TOTAL * token_count + token, is_later, 0.0).to(tl.float32)
    exact_total = tl.load(sums + EXACT_TOTAL * token_count + token, is_later, 0.0).to(tl.float32)

    lift = tl.max(lifts)  # The earlier lift was their floor.
    factors, shrink = power_of_two(lifts - lift), power_of_two(earlier_lift - lift)
    totals, peaks = totals * factors, tl.exp2(peaks - lift)
    total = merged_sum(totals, earlier_total, shrink)
    exact_total *= shrink
    # The target is left out of the total, so that a confident token's gradient is as good as any other.
    threshold = total * LIKELY
    tl.debug_barrier()  # All threads have read the sums.
    tl.store(sums + LIFT * token_count + token, lift)
    if WITH_GRAD:
        grad = tl.load(unscaled_grad + row, channels < CHANNELS * has_earlier, 0.0)
        grad = (grad + tl.load(pending + row, channels < CHANNELS * has_earlier, 0.0)) * shrink
        # The sum of the E that stays in fp8. Rounding E is biased, so the mean row gets this sum from before it.
        stored_total = tl.sum(tl.load(lift_places + STORED_TOTAL * field, is_tile, 0.0) * factors if CAPPED else totals)

    candidates = tl.where(peaks > threshold, tiles, TILES)
    tile = tl.min(candidates)
    if tile < TILES:
        scale, offset = tl.load(token_scales + token), tl.load(token_scales + token_count + token)
        target_activation = tl.load(target_activations + token)
        while tile < TILES:
            entries = tile * WIDTH + tl.arange(0, WIDTH)
            factor = power_of_two(tl.load(tile_sums + tile * token_count + token) - lift)
            is_likely = tl.load(stored + entries).to(tl.float32) * factor > threshold * stagger(entries)
            entry = tl.min(tl.where(is_likely, entries, TILES * WIDTH))
            while entry < TILES * WIDTH:
                own = tl.load(weight + entry.to(tl.int64) * WEIGHT_STRIDE + channels, is_channel, 0.0).to(tl.float32)
                int8_own = tl.load(int8_weight + entry.to(tl.int64) * CHANNELS + channels, is_channel, 0)
                # Loading the token's rows anew frees the registers for more tokens at once.
                state, int8_state = (
                    tl.load(hidden + row, is_channel, 0.0),
                    tl.load(int8_hidden + row, is_channel, 0),
                )
                entry_scale, entry_offset = tl.load(entry_scales + entry), tl.load(entry_offsets + entry)
                exact = tl.sum(own * state.to(tl.float32))
                if BIASED:
                    exact += tl.load(bias + entry)
                # What the tile added to the total has to be taken out again with more digits than fp8 has.
                estimate = tl.sum(int8_own.to(tl.int32) * int8_state.to(tl.int32)).to(tl.float32)
                estimate = activate(tl.fma(estimate * entry_scale, scale, offset) + entry_offset, squash, CAPPED, True)
                activation = activate(exact, squash, CAPPED, False)
                power = tl.exp2(tl.fma(activation - target_activation, bits_gain, -lift))
                estimated_power = tl.exp2(tl.fma(estimate - target_activation, bits_gain, -lift))
                total += power - estimated_power
                exact_total += power
                if WITH_GRAD:
                    grad += own * (power * (1 - activation * activation) if CAPPED else power)
                    stored_total -= estimated_power * (1 - estimate * estimate) if CAPPED else estimated_power
                entry = tl.min(tl.where(is_likely & (entries > entry), entries, TILES * WIDTH))
            if WITH_GRAD:
                tl.debug_barrier()
                tl.store(stored + entries, tl.zeros((WIDTH,), tl.float32).to(stored.dtype.element_ty), is_likely)
            tile = tl.min(tl.where(candidates > tile, candidates, TILES))

    tl.store(sums + TOTAL * token_count + token, total)
    tl.store(sums + EXACT_TOTAL * token_count + token, exact_total)
    if WITH_GRAD:
        grad += tl.load(centre + channels, is_channel, 0.0) * stored_total
        tl.store(unscaled_grad + row, grad, is_channel)
        if tl.min(tl.where(is_tile, lifts, lift)) < lift:
            tl.debug_barrier()  # The zeros are written.
            _rescale(stored, tile_sums + token, token_count, tile_count, lift, WIDTH)


@triton.jit
def _rescale(stored, lifts, token_count, tile_count, lift, WIDTH: tl.constexpr):
    STEP: tl.constexpr = 4096 // WIDTH
    for first in range(0, tile_count, STEP):
        tiles = first + tl.arange(0, STEP)[:, None]
        places = stored + tiles * WIDTH + tl.arange(0, WIDTH)[None, :]
        factors = power_of_two(tl.load(lifts + tiles * token_count, tiles < tile_count, 0.0) - lift)
        values = tl.load(places, tiles < tile_count).to(tl.float32) * factors
        tl.store(places, values.to(stored.dtype.element_ty), tiles < tile_count)

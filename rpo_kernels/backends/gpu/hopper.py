"""The fused kernel for Hopper, in Gluon, where the epilogue of one tile runs beside the matmul of another.

A program stays on its multiprocessor and walks many tiles. One warp fetches operands with TMA into a ring
of stages, and two warpgroups compute. Either they take turns, each with a whole tile, so that one always
has the tensor cores; or they split each tile by tokens, which fetches less.
"""

import functools

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .common import kernel, locate
from .epilogue import exponentiate, load_token_inputs

ROWS = gl.constexpr(64)  # tokens that a warpgroup holds
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Renamed after Triton 3.6.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


def descriptor(matrix, block):
    return TensorDescriptor.from_tensor(matrix, block, _layout(block[1], matrix.itemsize))


@functools.cache
def _layout(width, itemsize):
    return gl.NVMMASharedLayout(swizzle_byte_width=width * itemsize, element_bitwidth=8 * itemsize, rank=2)


@kernel(gluon.jit, aligned=("hidden", "weight", "out", "bias", "entry_scales"))
def hopper_kernel(
    hidden,  # the arguments are those of `project_kernel`, and the tile's sizes are the descriptors'
    weight,
    out,
    bias,
    entry_scales,
    token_scales,
    targets,
    target_activations,
    floors,
    sums,
    token_count,
    entry_count,
    floor_count,
    first_entry,
    group_size,
    out_vectors,
    squash,
    bits_gain,
    BIASED: gl.constexpr,
    CAPPED: gl.constexpr,
    STATS: gl.constexpr,
    TILTED: gl.constexpr,
    HEADROOM: gl.constexpr,
    FLOOR: gl.constexpr,
    STAGES: gl.constexpr,
    STORES: gl.constexpr,  # as a run-time branch, it spills registers
):
    BLOCK_T: gl.constexpr = hidden.block_type.shape[0]
    BLOCK_V: gl.constexpr = weight.block_type.shape[0]
    BLOCK_H: gl.constexpr = hidden.block_type.shape[1]
    lefts = gl.allocate_shared_memory(hidden.dtype, [STAGES, BLOCK_T, BLOCK_H], hidden.layout)
    rights = gl.allocate_shared_memory(hidden.dtype, [STAGES, BLOCK_V, BLOCK_H], weight.layout)
    outboxes = gl.allocate_shared_memory(out.dtype, [2, out.block_type.shape[0], out.block_type.shape[1]], out.layout)
    ring = (lefts, rights, _barriers(STAGES, 1), _barriers(STAGES, BLOCK_T // ROWS))
    tile_grid = (gl.cdiv(token_count, BLOCK_T), gl.cdiv(entry_count, BLOCK_V), group_size)
    per_token = (targets, target_activations, token_scales, floors, floor_count, token_count)
    per_slice = (sums, entry_count, first_entry, squash, bits_gain)
    shared = (ring, tile_grid, _barriers(2, 1), out, outboxes, per_token, (bias, entry_scales), per_slice)
    steps = gl.cdiv(hidden.shape[1], BLOCK_H)
    gl.warp_specialize(
        [
            (_compute, (shared, 0, steps, BIASED, CAPPED, STATS, TILTED, HEADROOM, FLOOR, STORES)),
            (_compute, (shared, 1, steps, BIASED, CAPPED, STATS, TILTED, HEADROOM, FLOOR, STORES)),
            (_fetch, (ring, tile_grid, hidden, weight, steps)),
        ],
        [4, 1],  # warps and registers of the second and third; the first has what is left
        [240, 24],
    )


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def _fetch(ring, tile_grid, hidden, weight, steps):
    lefts, rights, filled, freed = ring
    STAGES: gl.constexpr = lefts.shape[0]
    count = 0
    for tile in range(gl.program_id(0), tile_grid[0] * tile_grid[1], gl.num_programs(0)):
        token, entry = locate(tile, tile_grid, lefts.shape[1], rights.shape[1])
        for step in range(steps):
            stage = count % STAGES
            mbarrier.wait(freed.index(stage), (count // STAGES & 1) ^ 1)
            mbarrier.expect(filled.index(stage), hidden.block_type.nbytes + weight.block_type.nbytes)
            _load(hidden, [token, step * lefts.shape[2]], filled.index(stage), lefts.index(stage))
            _load(weight, [entry, step * lefts.shape[2]], filled.index(stage), rights.index(stage))
            count += 1


@gluon.jit
def _compute(
    shared,
    SIDE: gl.constexpr,
    steps,
    BIASED: gl.constexpr,
    CAPPED: gl.constexpr,
    STATS: gl.constexpr,
    TILTED: gl.constexpr,
    HEADROOM: gl.constexpr,
    FLOOR: gl.constexpr,
    STORES: gl.constexpr,
):
    ring, tile_grid, turns, out, outboxes, per_token, per_entry, per_slice = shared
    lefts, rights, filled, freed = ring
    STAGES: gl.constexpr = lefts.shape[0]
    BLOCK_T: gl.constexpr = lefts.shape[1]
    BLOCK_V: gl.constexpr = rights.shape[1]
    SCALED: gl.constexpr = lefts.dtype.is_int()
    WIDTH: gl.constexpr = outboxes.shape[2 if SCALED else 1]
    # Triton has no int8 instruction that is 256 wide.
    INSTRUCTION: gl.constexpr = [16, 128, 32] if SCALED else [16, BLOCK_V, 16]
    TAKES_TURNS: gl.constexpr = ROWS == BLOCK_T
    FIRST_ROW: gl.constexpr = 0 if TAKES_TURNS else SIDE * ROWS
    TILE: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], INSTRUCTION)
    PART: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    gl.assume(steps > 0)
    visits = gl.cdiv(tile_grid[0] * tile_grid[1] - gl.program_id(0), gl.num_programs(0))
    for visit in range(SIDE if TAKES_TURNS else 0, visits, 2 if TAKES_TURNS else 1):
        token, entry = locate(gl.program_id(0) + visit * gl.num_programs(0), tile_grid, BLOCK_T, BLOCK_V)
        token += FIRST_ROW
        tokens = token + gl.arange(0, ROWS, gl.SliceLayout(1, PART))
        token_inputs = load_token_inputs(tokens, per_token, FLOOR, SCALED or TILTED)
        # The epilogue has no registers to overlap loads with, so its vectors are fetched now and wait in shared memory.
        places = entry + gl.arange(0, BLOCK_V, gl.BlockedLayout([BLOCK_V // 128], [32], [4], [0]))
        if BIASED:
            fetched_biases = gl.load(per_entry[0] + places)
        if SCALED:
            fetched_scales = gl.load(per_entry[1] + places)
        if TAKES_TURNS:
            mbarrier.wait(turns.index(SIDE), (visit // 2 & 1) ^ (1 - SIDE))
        pending = hopper.warpgroup_mma_init(gl.zeros([ROWS, BLOCK_V], gl.int32 if SCALED else gl.float32, TILE))
        first = visit * steps
        for step in range(steps):
            stage = (first + step) % STAGES
            mbarrier.wait(filled.index(stage), (first + step) // STAGES & 1)
            left, right = lefts.index(stage).slice(FIRST_ROW, ROWS), rights.index(stage).permute((1, 0))
            pending = hopper.warpgroup_mma(left, right, pending, is_async=True)
            # Once only this product is in flight, the stage before it is free.
            pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(pending,)))
            mbarrier.arrive(freed.index((stage + STAGES - 1) % STAGES), pred=step > 0)
        if TAKES_TURNS:
            mbarrier.arrive(turns.index(1 - SIDE))
        if BIASED:
            biases = gl.allocate_shared_memory(gl.float32, [BLOCK_V], _VECTOR, fetched_biases)
        if SCALED:
            scales = gl.allocate_shared_memory(gl.float32, [BLOCK_V], _VECTOR, fetched_scales)
        projections = hopper.warpgroup_mma_wait(0, deps=(pending,))
        mbarrier.arrive(freed.index((first + steps - 1) % STAGES))

        # In parts, E needs fewer registers, and less shared memory on its way out.
        halves = _halves(projections)
        parts = halves if 2 * WIDTH == BLOCK_V else _halves(halves[0]) + _halves(halves[1])
        columns = gl.arange(0, WIDTH, gl.SliceLayout(0, PART))
        for index in gl.static_range(len(parts)):
            start = entry + index * WIDTH
            part = gl.convert_layout(parts[index], PART, assert_trivial=True)
            bias = biases.slice(index * WIDTH, WIDTH).load(columns.type.layout) if BIASED else 0.0
            scale = scales.slice(index * WIDTH, WIDTH).load(columns.type.layout) if SCALED else 1.0
            powers = exponentiate(
                part, start, columns, bias, scale, token_inputs, per_slice, BIASED, CAPPED, STATS, TILTED, HEADROOM
            )
            if SCALED:
                _send(powers.to(out.dtype), outboxes.index(SIDE), out, token, start)
            elif STORES:
                _send(powers.to(out.dtype).permute(1, 0), outboxes.index(SIDE), out, start, token)
    tma.store_wait(0)


@gluon.jit
def _halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@gluon.jit
def _send(block, outbox, out, row, column):
    tma.store_wait(0)
    _barrier()
    outbox.store(block)
    hopper.fence_async_shared()
    _barrier()
    _store(out, [row, column], outbox)

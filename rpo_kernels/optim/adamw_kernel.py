# mypy: allow-untyped-defs, allow-incomplete-defs
"""One step of `CompensatedAdamW` for any number of parameters in one Triton launch. `adamw_math.py` has the method.

The kernel reads each parameter's addresses from a table on the device, which is uploaded only when one changes.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl

from ..backends.gpu import TritonBackend
from ..backends.gpu.common import kernel
from ..torch_compat import to_device
from . import adamw_math
from .adamw_math import SIXTEEN_BIT_DTYPES, Coefficients, Operands, get_residual_format

BLOCK_SIZE, WARP_COUNT = 2048, 4
WEIGHT_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}

_MAX_RESIDUAL = tl.constexpr(float(adamw_math.MAX_RESIDUAL))
_EXPONENT_MASK = tl.constexpr(adamw_math.EXPONENT_MASK)
_NOISE_INDEX_STRIDE = tl.constexpr(adamw_math.NOISE_INDEX_STRIDE)


@triton.jit
def _compute_residual_unit(weight, UNIT: tl.constexpr, MIN_MAGNITUDE: tl.constexpr):
    power_of_two = (weight.to(tl.int32, bitcast=True) & _EXPONENT_MASK).to(tl.float32, bitcast=True)
    return tl.maximum(power_of_two, MIN_MAGNITUDE) * UNIT


@triton.jit
def _round_stochastically(moment, noise):
    return ((moment.to(tl.int32, bitcast=True) + noise) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _get_pointers(address, start, offsets, TYPE: tl.constexpr, IS_ALIGNED: tl.constexpr):
    pointer = address.to(tl.pointer_type(TYPE)) + start
    if IS_ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer + offsets


@triton.jit
def _update_block(
    addresses,
    start,
    offsets,
    mask,
    coefficients,
    WEIGHT_TYPE: tl.constexpr,
    UNIT: tl.constexpr,
    MIN_MAGNITUDE: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
):
    decay, first_rate, second_rate, step_size, root_scale, eps, noise_offset = coefficients
    MOMENT_TYPE: tl.constexpr = tl.bfloat16 if UNIT > 0 else tl.float32
    weights = _get_pointers(addresses[0], start, offsets, WEIGHT_TYPE, IS_ALIGNED)
    gradients = _get_pointers(addresses[1], start, offsets, WEIGHT_TYPE, IS_ALIGNED)
    exp_avgs = _get_pointers(addresses[2], start, offsets, MOMENT_TYPE, IS_ALIGNED)
    exp_avg_sqs = _get_pointers(addresses[3], start, offsets, MOMENT_TYPE, IS_ALIGNED)
    residuals = _get_pointers(addresses[4], start, offsets, tl.int16, IS_ALIGNED)

    master = tl.load(weights, mask).to(tl.float32)
    gradient = tl.load(gradients, mask).to(tl.float32)
    exp_avg = tl.load(exp_avgs, mask).to(tl.float32)
    exp_avg_sq = tl.load(exp_avg_sqs, mask).to(tl.float32)
    if UNIT > 0:
        master += tl.load(residuals, mask).to(tl.float32) * _compute_residual_unit(master, UNIT, MIN_MAGNITUDE)

    exp_avg += (gradient - exp_avg) * first_rate
    exp_avg_sq += (gradient * gradient - exp_avg_sq) * second_rate
    master = master * decay - step_size * exp_avg / (tl.sqrt(exp_avg_sq) * root_scale + eps)

    weight = master.to(WEIGHT_TYPE)
    if UNIT > 0:
        rounded = weight.to(tl.float32)
        residual = tl.floor((master - rounded) / _compute_residual_unit(rounded, UNIT, MIN_MAGNITUDE) + 0.5)
        tl.store(residuals, tl.minimum(tl.maximum(residual, -_MAX_RESIDUAL), _MAX_RESIDUAL).to(tl.int16), mask)
        noise = (((start & 0xFFFF).to(tl.int32) + offsets) * _NOISE_INDEX_STRIDE + noise_offset) & 0xFFFF
        tl.store(exp_avgs, _round_stochastically(exp_avg, noise), mask)
        tl.store(exp_avg_sqs, _round_stochastically(exp_avg_sq, noise), mask)
    else:
        tl.store(exp_avgs, exp_avg, mask)
        tl.store(exp_avg_sqs, exp_avg_sq, mask)
    tl.store(weights, weight, mask)


@kernel(triton.jit)
def adamw_kernel(
    address_table,  # [parameters, 5], in the order of `Operands`
    size_table,  # [parameters, 2]: the element count, and the index of the first block
    parameter_of_block,
    decay,
    first_rate,
    second_rate,
    step_size,
    root_scale,
    eps,
    noise_offset,
    WEIGHT_TYPE: tl.constexpr,
    UNIT: tl.constexpr,  # 0 without a residual
    MIN_MAGNITUDE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    block = tl.program_id(0)
    parameter = tl.load(parameter_of_block + block)
    row = address_table + 5 * parameter
    addresses = (tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4))
    start = (block - tl.load(size_table + 2 * parameter + 1)) * BLOCK
    remaining = tl.load(size_table + 2 * parameter) - start
    offsets = tl.arange(0, BLOCK)
    coefficients = (decay, first_rate, second_rate, step_size, root_scale, eps, noise_offset)
    misalignment = (addresses[0] | addresses[1] | addresses[2] | addresses[3] | addresses[4]) & 15
    if (remaining >= BLOCK) & (misalignment == 0):  # unmasked 16-byte accesses
        _update_block(addresses, start, offsets, None, coefficients, WEIGHT_TYPE, UNIT, MIN_MAGNITUDE, True)
    else:
        # Scalar accesses need an address register each, so short slices keep the kernel's register count low.
        for first in range(0, BLOCK, 256):
            indices = first + tl.arange(0, 256)
            mask = indices < remaining
            _update_block(addresses, start, indices, mask, coefficients, WEIGHT_TYPE, UNIT, MIN_MAGNITUDE, False)


class MultiTensorAdamW:
    """Launches the kernel for one bucket of parameters, and caches that bucket's tables. It holds no operand."""

    def __init__(self, backend: TritonBackend, device: torch.device, dtype: torch.dtype) -> None:
        self._backend, self._device = backend, device
        unit, min_magnitude = get_residual_format(dtype) if dtype in SIXTEEN_BIT_DTYPES else (0.0, 0.0)
        self._constants = {"WEIGHT_TYPE": WEIGHT_TYPES[dtype], "UNIT": unit, "MIN_MAGNITUDE": min_magnitude}
        self._addresses: list[int] = []
        self._element_counts: list[int] = []
        self._tables: dict[str, torch.Tensor] = {}

    def apply(self, bucket: Sequence[Operands], coefficients: Coefficients) -> None:
        """Update non-empty, contiguous parameters in place, without synchronizing."""
        addresses = [0 if tensor is None else tensor.data_ptr() for operands in bucket for tensor in operands]
        if addresses != self._addresses:
            self._tables["address_table"] = to_device(torch.tensor(addresses, device="cpu"), self._device)
            self._addresses = addresses
        if (element_counts := [operands.weight.numel() for operands in bucket]) != self._element_counts:
            self._upload_sizes(element_counts)
        self._backend.launch(
            adamw_kernel,
            self._tables["parameter_of_block"].numel(),
            **self._tables,
            **coefficients._asdict(),
            **self._constants,
            BLOCK=BLOCK_SIZE,
            num_warps=WARP_COUNT,
        )

    def _upload_sizes(self, element_counts: list[int]) -> None:
        block_counts = [-(-count // BLOCK_SIZE) for count in element_counts]
        sizes = torch.tensor(list(zip(element_counts, accumulate(block_counts, initial=0), strict=False)), device="cpu")
        parameter_of_block = torch.repeat_interleave(torch.tensor(block_counts, dtype=torch.int32, device="cpu"))
        self._tables["size_table"] = to_device(sizes, self._device)
        self._tables["parameter_of_block"] = to_device(parameter_of_block, self._device)
        self._element_counts = element_counts

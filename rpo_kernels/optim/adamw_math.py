"""One step of `CompensatedAdamW` in plain torch. `adamw_kernel.py` computes the same in Triton.

A 16-bit weight is its float32 master weight rounded to nearest. The int16 residual holds the rounding error, in
units of 2^-16 of the weight's ulp, so the two together have float32's precision. A bfloat16 Kahan buffer would add only
8 bits, and would still drop a step of 1e-6 on a weight of 0.25.

The moments are bfloat16. With beta2 = 0.999 the second moment changes by less than half an ulp in a step, so
rounding to nearest would freeze it. Both moments are rounded stochastically instead. The noise is a Weyl sequence in
the element's index and the step, so data-parallel replicas and resumed runs agree bit for bit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

SIXTEEN_BIT_DTYPES = (torch.bfloat16, torch.float16)
MAX_RESIDUAL = 2**15 - 1
EXPONENT_MASK = 0x7F800000
# 2^16 times the fractional parts of sqrt(2) and of the golden ratio, made odd.
NOISE_INDEX_STRIDE, NOISE_STEP_STRIDE = 27145, 40503


class Operands(NamedTuple):
    """One parameter's local tensors, all of one shape. `residual` is None unless `weight` has 16 bits."""

    weight: Tensor
    gradient: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    residual: Tensor | None


class Coefficients(NamedTuple):
    """The scalars of one step, with the bias corrections folded in."""

    decay: float  # 1 - lr * weight_decay
    first_rate: float  # 1 - beta1
    second_rate: float  # 1 - beta2
    step_size: float
    root_scale: float  # of the second moment's square root
    eps: float
    noise_offset: int


def compute_coefficients(
    step: int, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
) -> Coefficients:
    """Compute the scalars of the 1-based `step`."""
    beta1, beta2 = map(float, betas)
    return Coefficients(
        decay=1.0 - lr * weight_decay,
        first_rate=1.0 - beta1,
        second_rate=1.0 - beta2,
        step_size=lr / (1.0 - beta1**step),
        root_scale=(1.0 - beta2**step) ** -0.5,
        eps=float(eps),
        noise_offset=step * NOISE_STEP_STRIDE % 2**16,
    )


def get_residual_format(dtype: torch.dtype) -> tuple[float, float]:
    """Return the residual's unit for a weight of 1, and the magnitude below which the unit stops shrinking."""
    info = torch.finfo(dtype)
    return info.eps * 2.0**-16, max(info.smallest_normal, 2.0**-100)  # The unit must be a normal float32.


def compute_residual_unit(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute the float32 value of a residual of 1, for each of the float32 `values` as a weight of `dtype`."""
    unit, min_magnitude = get_residual_format(dtype)
    return values.view(torch.int32).bitwise_and(EXPONENT_MASK).view(torch.float32).clamp_(min=min_magnitude).mul_(unit)


def compute_master_weight(weight: Tensor, residual: Tensor) -> Tensor:
    """Reconstruct the float32 value that `weight` was rounded from."""
    master = weight.float()
    return master.addcmul_(residual.float(), compute_residual_unit(master, weight.dtype))


def apply_adamw(operands: Operands, coefficients: Coefficients) -> None:
    """Update one parameter in place, in chunks that bound the float32 temporaries."""
    if not all(tensor is None or tensor.is_contiguous() for tensor in operands):
        copies = Operands._make(None if tensor is None else tensor.contiguous() for tensor in operands)
        apply_adamw(copies, coefficients)
        for tensor, updated in zip(operands, copies, strict=True):
            if tensor is not None and updated is not None and tensor is not operands.gradient:
                tensor.copy_(updated)
        return
    # The noise has a period of 2^16 elements, so all chunks share it. A CPU's chunks stay in its cache.
    element_count, chunk_size = operands.weight.numel(), 2**17 if operands.weight.is_cpu else 2**23
    noise = compute_noise(min(element_count, chunk_size), coefficients.noise_offset, operands.weight.device)
    for start in range(0, element_count, chunk_size):
        chunks = (None if tensor is None else tensor.view(-1)[start : start + chunk_size] for tensor in operands)
        update_chunk(Operands._make(chunks), coefficients, noise[: element_count - start])


def compute_noise(element_count: int, offset: int | Tensor, device: torch.device) -> Tensor:
    """Compute the 16 bits that are added to each element's moments before they are truncated."""
    indices = torch.arange(element_count, dtype=torch.int32, device=device).bitwise_and_(0xFFFF)
    return indices.mul_(NOISE_INDEX_STRIDE).add_(offset).bitwise_and_(0xFFFF)


def update_chunk(operands: Operands, coefficients: Coefficients, noise: Tensor) -> None:
    """Update flat tensors in place."""
    weight, residual = operands.weight, operands.residual
    master = weight if residual is None else compute_master_weight(weight, residual)
    gradient, exp_avg, exp_avg_sq = (tensor.to(master.dtype) for tensor in operands[1:4])
    exp_avg.lerp_(gradient, coefficients.first_rate)
    exp_avg_sq.lerp_(gradient.square(), coefficients.second_rate)
    denominator = exp_avg_sq.sqrt().mul_(coefficients.root_scale).add_(coefficients.eps)
    master.mul_(coefficients.decay).addcdiv_(exp_avg * coefficients.step_size, denominator, value=-1)
    if residual is None:
        return
    # This rounds in float32, because torch.compile may elide a cast to 16 bits and back.
    ulp = compute_residual_unit(master, weight.dtype).mul_(2**16)
    rounded = master.div(ulp).round_().mul_(ulp)
    weight.copy_(rounded)
    master.sub_(rounded).div_(compute_residual_unit(rounded, weight.dtype))
    residual.copy_(master.round_().clamp_(-MAX_RESIDUAL, MAX_RESIDUAL))
    for stored, moment in ((operands.exp_avg, exp_avg), (operands.exp_avg_sq, exp_avg_sq)):
        stored.copy_(moment.view(torch.int32).add(noise).bitwise_and_(-(2**16)).view(torch.float32))

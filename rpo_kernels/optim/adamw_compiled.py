"""One step of `CompensatedAdamW` as the plain-torch code under `torch.compile`: one fused kernel for each parameter."""

import functools
import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from ..torch_compat import is_compiler_disabled, to_device
from .adamw_math import (
    Coefficients,
    Operands,
    apply_adamw,
    compute_coefficients,
    compute_master_weight,
    compute_noise,
    update_chunk,
)

logger = logging.getLogger(__name__)


class CompiledAdamW:
    """Updates 16-bit parameters. `create_compiled_adamw` returns one that has been verified on its device."""

    def __init__(self) -> None:
        self._update = torch.compile(_update, dynamic=True, fullgraph=True)

    @torch.no_grad()
    def apply(self, bucket: Sequence[Operands], coefficients: Coefficients) -> None:
        """Update non-empty, contiguous parameters in place, without synchronizing."""
        # As Python floats, the coefficients would be compiled in. Each offset is below 2^16, and exact in float32.
        values = to_device(torch.tensor(coefficients, dtype=torch.float32, device="cpu"), bucket[0].weight.device)
        for operands in bucket:
            self._update(values, *(tensor.view(-1).data for tensor in operands if tensor is not None))


def _update(values: Tensor, *tensors: Tensor) -> None:
    noise = compute_noise(len(tensors[0]), values[-1].int(), values.device)
    update_chunk(Operands(*tensors), Coefficients(*values.unbind()), noise)  # type: ignore[arg-type]


@functools.cache
def create_compiled_adamw(device: torch.device, dtype: torch.dtype) -> CompiledAdamW | None:
    """Return None, and log why, unless the compiled step gives the plain one's master weights on `device`."""
    if is_compiler_disabled():
        return None
    try:
        compiled = CompiledAdamW()
        (initial, actual), (_, expected) = _run_trial(compiled, device, dtype), _run_trial(None, device, dtype)
        if not (error := float((actual - expected).norm() / (expected - initial).norm())) < 0.02:
            raise ValueError(f"its update has a relative error of {error:.2g}")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), "")
        logger.warning("AdamW runs unfused, because its compiled step fails (%s: %s).", type(error).__name__, cause)
        return None
    return compiled


def _run_trial(compiled: CompiledAdamW | None, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return random weights, and their master weights after three steps that 16 bits alone would round away."""
    generator = torch.Generator().manual_seed(0)
    weight, gradient = (torch.randn(100_003, generator=generator, device="cpu").to(device, dtype) for _ in range(2))
    moments = (torch.zeros_like(weight, dtype=torch.bfloat16) for _ in range(2))
    initial, residual = weight.float(), torch.zeros_like(weight, dtype=torch.int16)
    operands = Operands(weight, gradient, next(moments), next(moments), residual)
    for step in range(1, 4):
        coefficients = compute_coefficients(step, 1e-4, (0.9, 0.999), 1e-8, 0.1)
        if compiled is None:
            apply_adamw(operands, coefficients)
        else:
            compiled.apply([operands], coefficients)
    return initial, compute_master_weight(weight, residual)

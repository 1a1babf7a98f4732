"""Run-time checks of compiled layers and CUDA graphs, on the user's own device and inputs.

Both compare an output, and the gradients of its product with a fixed random tensor. The log-probabilities and the
parameters' gradients are functions of those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...checks import operand_dtype
from ..wrappers import is_dtensor

type Results = dict[str, Tensor]

_SAMPLE_SIZE = 4096
_NOISE_FACTOR = 4
_TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-8}
_FLOAT32_TOLERANCE = 2**-13


class MismatchError(RuntimeError):
    """A faster path disagrees with the slower one by more than rounding."""


def make_random_like(tensor: Tensor) -> Tensor:
    """Return the same values in every call, small enough for float16 gradients, without using the global generator."""
    generator = torch.Generator(tensor.device).manual_seed(0)
    return torch.randn(tensor.shape, generator=generator, device=tensor.device).mul_(2**-6).to(tensor.dtype)


def sample_values(tensor: Tensor) -> Tensor:
    """Copy evenly spaced values. The stride is odd, so that it does not stay in a few columns."""
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLE_SIZE | 1].clone()


@contextmanager
def fork_rng(device: torch.device) -> Iterator[None]:
    """Restore the generator of `device` alone, so that a draw on the host stays visible to `Recorder.run_warmup`."""
    module, arguments = (torch, ()) if device.type == "cpu" else (torch.get_device_module(device), (device,))
    state = module.get_rng_state(*arguments)
    try:
        yield
    finally:
        module.set_rng_state(state, *arguments)


def verify_layer(
    run_compiled: Callable[[Tensor], Tensor],
    run_eager: Callable[[Tensor], Tensor],
    hidden: Tensor,
    weights: Mapping[str, Tensor],
) -> None:
    """Raise `MismatchError` unless the two agree on `hidden`, in their output and in the gradients.

    How far rounding moves a result depends on the layer: it may flip a router's choice, and a gradient may be a sum
    that nearly cancels. So a second eager call measures that, on inputs that are perturbed by one rounding step. It
    also draws other dropout masks, as the compiled layer does.
    """

    def compute_results(run: Callable[[Tensor], Tensor], inputs: Tensor) -> Results:
        output = run(inputs := inputs.detach().requires_grad_())
        with torch.autocast(hidden.device.type, enabled=False):
            gradients = torch.autograd.grad(
                output, (inputs, *weights.values()), make_random_like(output), allow_unused=True
            )
        names = ("the output", "the input's gradient", *(f"the gradient of {path}" for path in weights))
        return {
            name: value.detach() for name, value in zip(names, (output, *gradients), strict=True) if value is not None
        }

    dtype = operand_dtype(hidden)
    has_tf32 = hidden.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    rounding = torch.float16 if dtype == torch.float32 and has_tf32 else dtype  # TF32 has float16's mantissa.
    # The identity hooks hide these calls from any that offload or measure the real activations.
    with (
        torch.enable_grad(),
        fork_rng(hidden.device),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
    ):
        expected = compute_results(run_eager, hidden)
        perturbed = hidden + hidden * (make_random_like(hidden).sign() * torch.finfo(rounding).eps)
        noise = _compute_distances(compute_results(run_eager, perturbed), expected)
        assert_close(compute_results(run_compiled, hidden), expected, rounding, _NOISE_FACTOR * noise)


def assert_close(actual: Results, expected: Results, dtype: torch.dtype, slack: Tensor | float = 0.0) -> None:
    """Raise `MismatchError` for the first result whose error exceeds the relative tolerance of `dtype` plus `slack`."""
    errors, norms = _compute_distances(actual, expected), _compute_distances({}, expected)
    bounds = _TOLERANCES.get(dtype, _FLOAT32_TOLERANCE) * norms + slack
    for name, error, norm, bound in zip(expected, errors, norms, bounds, strict=True):
        if bound.isfinite() and not error <= bound:  # An overflow in the slower path proves nothing.
            raise MismatchError(
                f"{name} has a relative error of {error / norm:.2g}, above the bound of {bound / norm:.2g}"
            )


def _compute_distances(actual: Results, expected: Results) -> Tensor:
    """Return the L2 distance for each of `expected`, on the host. A missing result counts as zero."""
    differences: Iterator[Any] = (value.float() - actual.get(name, 0) for name, value in expected.items())
    return torch.stack([(each.to_local() if is_dtensor(each) else each).norm() for each in differences]).cpu()

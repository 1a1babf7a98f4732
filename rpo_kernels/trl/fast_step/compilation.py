"""Decides whether a run is long enough to repay compiling its layers."""

import torch

# Estimates of the matmul operations from which a run saves more than the half minute that compiling takes.
_MIN_CPU_OPERATIONS = 1e15
_MIN_GPU_OPERATIONS = 2e16
# A GPU could do this many while the host launches one eager layer's kernels for a microbatch of any size.
_LAUNCH_OPERATIONS = 4e12


def repays_compiling(device: torch.device, parameter_count: int, token_count: float, layer_calls: float) -> bool:
    """Judge a whole run from its tokens and its calls of decoder layers."""
    operations = 6 * parameter_count * token_count
    if device.type == "cpu":
        return operations >= _MIN_CPU_OPERATIONS
    return max(operations, _LAUNCH_OPERATIONS * layer_calls) >= _MIN_GPU_OPERATIONS

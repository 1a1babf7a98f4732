"""Times `CompensatedAdamW` against torch's fused AdamW on bfloat16 parameters, and checks it against float32.

python -m benchmarks.tools.optimizer_step --out FILE
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rpo_kernels.optim import CompensatedAdamW
from rpo_kernels.optim.adamw import RESIDUAL
from rpo_kernels.optim.adamw_math import compute_master_weight

from ..harness.measure import default_device, interleaved_seconds, save_results

Shape = tuple[int, ...]
LEARNING_RATE = 1e-6
CHECKED_STEP_COUNT = 10
MAX_UPDATE_ERROR = 0.02


def list_projections(hidden_size: int, key_size: int, mlp_size: int) -> list[Shape]:
    """List the shapes of one decoder layer's seven linear weights."""
    attention = [(hidden_size, hidden_size), (key_size, hidden_size)] * 2
    return [*attention, (mlp_size, hidden_size), (mlp_size, hidden_size), (hidden_size, mlp_size)]


def list_cases() -> dict[str, list[Shape]]:
    """List the shapes of the trained parameters of each case."""
    qwen_layer = [*list_projections(896, 128, 4864), (896,), (128,), (128,), (896,), (896,)]
    llama_layer = [*list_projections(2048, 512, 8192), (2048,), (2048,)]

    def list_adapters(*sizes: int) -> list[Shape]:
        return [shape for rows, columns in list_projections(*sizes) for shape in ((16, columns), (rows, 16))]

    return {
        "Qwen2.5-0.5B": [(151936, 896), *qwen_layer * 24, (896,)],
        "Llama-3.2-1B": [(128256, 2048), *llama_layer * 16, (2048,)],
        "Qwen2.5-0.5B, LoRA rank 16": list_adapters(896, 128, 4864) * 24,
        "Llama-3-8B, LoRA rank 16": list_adapters(4096, 1024, 14336) * 32,
    }


def create_parameters(shapes: list[Shape], device: torch.device) -> list[Tensor]:
    parameters: list[Tensor] = []
    for shape in shapes:
        parameters.append(nn.Parameter(torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, 0.02)))
        parameters[-1].grad = torch.empty_like(parameters[-1]).normal_(0, 1e-3)
    return parameters


def group_parameters(parameters: list[Tensor]) -> list[dict[str, Any]]:
    """Split the parameters as transformers does, into those with weight decay and those without."""
    return [
        {"params": [each for each in parameters if (each.ndim > 1) == decays], "weight_decay": 0.01 * decays}
        for decays in (True, False)
    ]


def measure_update_error(parameters: list[Tensor], optimizer: CompensatedAdamW) -> float:
    """Return the largest relative error of a parameter's total update, among a sample, against float32 AdamW."""
    sample = parameters[:: len(parameters) // 12 or 1]
    initial_values = [parameter.detach().float() for parameter in sample]
    exact_parameters: list[Tensor] = [nn.Parameter(value.clone()) for value in initial_values]
    exact_optimizer = torch.optim.AdamW(group_parameters(exact_parameters), lr=LEARNING_RATE, fused=True)
    for _ in range(CHECKED_STEP_COUNT):
        for parameter, exact in zip(sample, exact_parameters, strict=True):
            assert parameter.grad is not None
            exact.grad = parameter.grad.normal_(0, 1e-3).float()
        optimizer.step()
        exact_optimizer.step()
    errors = []
    for parameter, exact, initial in zip(sample, exact_parameters, initial_values, strict=True):
        master = compute_master_weight(parameter.detach(), optimizer.state[parameter][RESIDUAL])
        errors.append((master - exact.detach()).norm() / (exact.detach() - initial).norm())
    return float(torch.stack(errors).max())


def measure_host_seconds(step: Callable[[], object], device: torch.device) -> float:
    """Return the median time until `step` returns, from an idle device."""
    samples = []
    for _ in range(7):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        step()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def run_case(shapes: list[Shape], backend: str, device: torch.device) -> dict[str, Any]:
    parameters = create_parameters(shapes, device)
    optimizer = CompensatedAdamW(group_parameters(parameters), lr=LEARNING_RATE, backend=backend)
    row = {
        "parameters": sum(map(Tensor.numel, parameters)),
        "update_error": measure_update_error(parameters, optimizer),
    }
    baseline = torch.optim.AdamW(group_parameters(parameters), lr=LEARNING_RATE, fused=True)
    baseline.step()
    steps = {"compensated": optimizer.step, "torch_fused": baseline.step}
    seconds = interleaved_seconds(steps, device, rounds=15)
    for name, step in steps.items():
        row |= {f"{name}_ms": 1e3 * seconds[name], f"{name}_host_ms": 1e3 * measure_host_seconds(step, device)}
    return row | {"ratio": seconds["compensated"] / seconds["torch_fused"]}


def main() -> None:
    cases = list_cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    arguments, device = parser.parse_args(), default_device()
    torch.manual_seed(0)
    rows = []
    for backend, name in itertools.product(["triton", "auto"] if device.type == "cuda" else ["auto"], arguments.cases):
        row = run_case(cases[name], backend, device)
        print(name, backend, *(f"{key}={value:.4g}" for key, value in row.items()), flush=True)
        rows.append({"case": name, "backend": backend} | row)
    save_results(arguments.out, device, rows)
    if inaccurate := [row["case"] for row in rows if not row["update_error"] < MAX_UPDATE_ERROR]:
        raise SystemExit(f"update_error exceeds {MAX_UPDATE_ERROR} for {inaccurate}")


if __name__ == "__main__":
    main()

"""Runs the GPU tests, the configuration sweep and every benchmark.

Each command is a process of its own, is stopped before 8 minutes, and saves its log and results as it goes.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from ..harness.batches import PRESETS

LIMIT_SECONDS = 470
HEAD_PARTS = ("tests", "sanitizer", "sweep", "targets", "heads", "eight-bit", "interfaces")
PARTS = (*HEAD_PARTS, "attention", "steps", "more-steps", "trainers")
PYTHON = [sys.executable, "-m"]
PYTEST = [*PYTHON, "pytest", "-q", "--tb=short"]
CORE_TESTS = [f"tests/test_{name}.py" for name in ("logprobs", "numerics", "autograd", "loss", "plan")] + ["tests/head"]
STEP_TESTS = ["tests/packing", "tests/optim", "tests/hf/test_graphs.py", "tests/trl/fast_step"]
FASTEST_PEERS = "compiled-scored unsloth liger-per-token"
PEERS = f"{FASTEST_PEERS} trl liger cce verl eager-scored eager-all"
EVERY_VARIANT = "--variants eight-bit large-workspace plain"
RAGGED = "(triton and (awkward or all_options or unlikely_targets)) or (test_eight_bit and test_with)"

CONTENDER_GROUPS = (
    "ours ours-fast matmuls",
    "trl-best trl-best-by-length trl-best-packed",
    "trl",
    "unsloth unsloth-by-length",
)
SMALL, LARGE = "--model qwen2.5-0.5b", "--model llama-3-8b --tuning lora --examples 64 --warmup 256"
RPO_STEPS = {"rpo_0.5b": SMALL, "rpo_8b": LARGE, "rpo_1b": "--model llama-3.2-1b", "rpo_1.7b": "--model qwen3-1.7b"}
CAPPED = "--model llama-3-8b --tuning 4-bit --memory-cap 23"
MORE_STEPS = {
    "rpo_8b_4bit": f"{CAPPED} --layouts 4x1 --examples 64 --warmup 256 --contenders ours ours-fast unsloth",
    "rpo_8b_longest": f"{CAPPED} --layouts 1x1 --examples 1 --warmup 1 --lengths longest --contenders ours",
}
OTHER_TRAINERS = {
    f"{trainer}_{size}": f"--trainer {trainer} {flags}"
    for trainer in ("grpo", "sft", "kto", "rloo")
    for size, flags in (("0.5b", SMALL), ("8b", LARGE))
}


def commands(part: str, out: Path, rehearsal: bool) -> dict[str, list[str]]:
    """By the name of their files in `out`."""

    def benchmark(module: str, name: str, flags: str = "") -> dict[str, list[str]]:
        return {name: [*PYTHON, f"benchmarks.{module}", *flags.split(), "--out", str(out / f"{name}.json")]}

    def heads(name: str, presets: Iterable[str], flags: str) -> dict[str, list[str]]:
        """A command for each head, which add to one file."""
        result = {}
        for preset in presets:
            own = f"--presets {preset} --captured --seconds 0.5 --add {flags}"
            (result[f"{name}.{preset}"],) = benchmark("mem_throughput", name, own).values()
        return result

    def targets(presets: Iterable[str], flags: str) -> dict[str, list[str]]:
        verdicts = [*PYTHON, "benchmarks.tools.targets", str(out / "targets.json")]
        return heads("targets", presets, f"--peers {FASTEST_PEERS} {EVERY_VARIANT} {flags}") | {"targets": verdicts}

    def steps(runs: dict[str, str]) -> dict[str, list[str]]:
        """A command for each group of contenders, so that none runs out of time. They add to one file."""
        result = {}
        for name, flags in runs.items():
            groups = [""] if "--contenders" in flags else [f"--contenders {names}" for names in CONTENDER_GROUPS]
            for index, group in enumerate(groups):
                (command,) = benchmark("train_step", f"train_{name}", f"{flags} {group}").values()
                result[f"train_{name}.{index}"] = command
        return result

    if rehearsal:
        return {
            "tests": {"tests": [*PYTEST, "tests/test_loss.py", "-k", "triton and each_backend"]},
            "sweep": benchmark("tools.sweep_kernels", "sweep", "--candidates tma pointers --rounds 1"),
            "targets": targets(["smollm2-135m"], "--cases 4 --heads frozen --rounds 1"),
            "heads": heads("heads", ["smollm2-135m"], "--heads frozen --rounds 1"),
            "steps": benchmark("train_step", "train_tiny", "--model tiny --examples 4 --contenders trl ours"),
        }.get(part, {})
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode", "1"]
    return {
        "tests": {
            "tests": [*PYTEST, "-n", "6", *CORE_TESTS, "tests/hf/test_packing.py", "-k", "triton or cuda or gpu"],
            "eight_bit_tests": [*PYTEST, "tests/backends/test_eight_bit.py"],
            "step_tests": [*PYTEST, "-n", "6", *STEP_TESTS],
            "large_tests": [*PYTEST, "tests/backends/test_gpu.py"],
        },
        "sanitizer": {
            "sanitizer": [*sanitizer, *PYTEST, *CORE_TESTS, "tests/backends/test_eight_bit.py", "-k", RAGGED]
        },
        "sweep": benchmark("tools.sweep_kernels", "sweep") | benchmark("tools.attention", "tilings", "--sweep"),
        "attention": benchmark("tools.attention", "attention"),
        "targets": targets(PRESETS, "--cases 1 4 8 long"),
        "heads": heads("heads", PRESETS, f"--cases 1 4 8 long --peers {PEERS}")
        | benchmark("mem_throughput", "heads_dense", "--presets llama-3-8b --cases dense --peers all --seconds 0.5"),
        "eight-bit": benchmark("eight_bit", "eight_bit"),
        "interfaces": benchmark("tools.interfaces", "interfaces"),
        "steps": steps(RPO_STEPS),
        "more-steps": steps(MORE_STEPS),
        "trainers": steps(OTHER_TRAINERS),
    }[part]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu"))
    parser.add_argument("--rehearse", action="store_true", help="small sizes, on a CPU, in Triton's interpreter")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | ({"TRITON_INTERPRET": "1"} if args.rehearse else {})
    failures = 0
    for part in args.parts:
        for name, command in commands(part, args.out, args.rehearse).items():
            start, log = time.perf_counter(), args.out / f"{name}.log"
            try:
                with log.open("w") as file:
                    subprocess.run(
                        command, stdout=file, stderr=file, env=environment, timeout=LIMIT_SECONDS, check=True
                    )
                verdict = "done"
            except (OSError, subprocess.SubprocessError) as error:
                verdict, failures = f"FAILED ({type(error).__name__})", failures + 1
            print(f"{name}: {verdict} in {time.perf_counter() - start:.0f} s, see {log}", flush=True)
    sys.exit(failures)


if __name__ == "__main__":
    main()

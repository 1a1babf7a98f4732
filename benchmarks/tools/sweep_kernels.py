"""Times candidate configurations of the fused kernel against the library's matmul, for the table in `configs.py`.

Each candidate is first checked in a process of its own, so one that fails or hangs loses nothing else.
"""

from __future__ import annotations

import argparse
import functools
import math
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from rpo_kernels.backends.contract import Head, Transform
from rpo_kernels.backends.gpu import TritonBackend, get_architecture
from rpo_kernels.backends.gpu.configs import TileConfig
from rpo_kernels.head.plan import padded

from ..harness import measure
from ..harness.batches import PRESETS, Preset
from ..harness.contenders import eager_logprobs
from ..harness.report import markdown

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
CANDIDATES = {
    "turns": TileConfig(64, 256, 64, 4, 4, "hopper", parts=2),
    "turns-1k": TileConfig(64, 256, 64, 4, 4, "hopper", parts=2, group_tokens=1152),
    "turns-8k": TileConfig(64, 256, 64, 4, 4, "hopper", parts=2, group_tokens=8192),
    "turns-quarters": TileConfig(64, 256, 64, 4, 4, "hopper", parts=4),
    "shared": TileConfig(128, 256, 64, 4, 4, "hopper", parts=2),
    "shared-quarters": TileConfig(128, 256, 64, 4, 4, "hopper", parts=4),
    "tma": TileConfig(128, 128, 64, 8, 3, "tma"),
    "tma-wide": TileConfig(128, 256, 64, 8, 3, "tma"),
    "pointers": TileConfig(128, 128, 64, 8, 3),
    "pointers-small": TileConfig(128, 128, 32, 8, 4),
}
MODES = ("sums", "stored", "statistics")
# Launches follow each other for about this many operations, so that the card runs as hot as in training.
BURST_FLOPS = 5e12


def backend_for(name: str) -> TritonBackend:
    architecture = get_architecture(DEVICE)
    if architecture is None:
        sys.exit("This needs a GPU that Triton serves, or TRITON_INTERPRET=1 for a rehearsal.")
    return TritonBackend(replace(architecture, sixteen_bit={0: CANDIDATES[name]}, capped=None), DEVICE)


class Problem:
    def __init__(self, preset: Preset, count: int, backend: TritonBackend) -> None:
        # The interpreter multiplies float16 only.
        dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
        hidden = torch.randn(count, preset.channels, dtype=dtype, device=DEVICE)
        weight = torch.randn(preset.vocab_size, preset.channels, dtype=dtype, device=DEVICE)
        self.head, self.transform = (
            Head(weight.mul_(2 * preset.channels**-0.5), None),
            Transform(softcap=preset.softcap),
        )
        sources, targets = torch.arange(count, device=DEVICE), torch.randint(len(weight), (count,), device=DEVICE)
        self.tokens = backend.prepare(hidden, sources, targets, self.head, self.transform, dtype)
        self.out = hidden.new_empty(len(weight), padded(count))

    def project(self, backend: TritonBackend, mode: str) -> torch.Tensor:
        out = None if mode == "sums" else self.out[:, : len(self.tokens.targets)]
        return backend.project(self.tokens, self.head, self.transform, out=out, stats=mode == "statistics")

    def matmul(self) -> None:
        hidden, weight = self.tokens.hidden, self.head.weight
        torch.mm(hidden, weight.T, out=self.out.view(-1, len(weight))[: len(hidden)])


def check(name: str, presets: list[Preset]) -> None:
    """Also leaves the candidate's kernels in Triton's cache."""
    backend = backend_for(name)
    for preset in presets:
        problem = Problem(preset._replace(vocab_size=min(preset.vocab_size, 40000)), 208, backend)
        hidden, targets, _ = problem.tokens
        expected = eager_logprobs(hidden.double(), problem.head.weight.double(), targets, preset.softcap)
        for mode in MODES:
            softmax = backend.merge(problem.tokens, problem.project(backend, mode), None, problem.transform)
            torch.testing.assert_close(softmax.logprobs.double(), expected, atol=2e-4, rtol=0)


def passes_check(name: str) -> bool:
    try:
        subprocess.run(
            [sys.executable, "-m", "benchmarks.tools.sweep_kernels", "--check", name],
            capture_output=True,
            check=True,
            timeout=120,
        )
    except subprocess.SubprocessError as error:
        print(f"{name} is left out: {error}\n{(getattr(error, 'stderr', None) or b'').decode()[-300:]}", flush=True)
        return False
    return True


def burst(run: Callable[[], object], repeats: int) -> None:
    for _ in range(repeats):
        run()


def sweep(args: argparse.Namespace, presets: list[Preset]) -> None:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        verdicts = list(pool.map(passes_check, args.candidates))
    backends = {name: backend_for(name) for name, passed in zip(args.candidates, verdicts, strict=True) if passed}
    if not backends or args.check_only:
        sys.exit(0 if backends else "No candidate passed.")
    rows: list[dict[str, Any]] = []
    table = [["H", "N", "mode", "matmul TFLOP/s", *backends]]
    for preset in presets:
        for count in args.tokens:
            problem = Problem(preset, count, next(iter(backends.values())))
            flops = 2 * count * preset.channels * preset.vocab_size
            repeats = math.ceil(BURST_FLOPS / flops) if DEVICE.type == "cuda" else 1
            for mode in MODES:
                runs = {name: functools.partial(problem.project, backend, mode) for name, backend in backends.items()}
                bursts = {
                    name: functools.partial(burst, run, repeats)
                    for name, run in (runs | {"matmul": problem.matmul}).items()
                }
                for run in bursts.values():
                    run()
                seconds = measure.interleaved_seconds(bursts, DEVICE, rounds=args.rounds)
                ratios = {name: seconds[name] / seconds["matmul"] for name in backends}
                rate = flops * repeats / seconds["matmul"] / 1e12
                rows.append(
                    {**preset._asdict(), "tokens": count, "mode": mode, "matmul_tflops": rate, "ratios": ratios}
                )
                table.append(
                    [str(preset.channels), str(count), mode, f"{rate:.0f}", *(f"{x:.2f}" for x in ratios.values())]
                )
                measure.save_results(args.out, DEVICE, rows)
            print(f"H = {preset.channels}, N = {count} done", file=sys.stderr, flush=True)
    print(f"Time as a multiple of the matmul's\n{markdown(table)}")
    for preset in presets:
        ratios_here = [row["ratios"] for row in rows if row["channels"] == preset.channels]
        winner = min(backends, key=lambda name: math.prod(ratios[name] for ratios in ratios_here))
        print(f"H = {preset.channels}: {winner}, {asdict(CANDIDATES[winner])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[2176, 4608, 8192] if DEVICE.type == "cuda" else [64])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("outputs/sweep.json"))
    parser.add_argument("--check-only", action="store_true", help="compile and check the candidates, and time nothing")
    parser.add_argument("--check", help=argparse.SUPPRESS)
    args = parser.parse_args()
    presets = [preset for name, preset in PRESETS.items() if name != "zephyr-7b-beta"]  # its H is llama-3-8b's
    if DEVICE.type != "cuda":
        presets = [Preset(64, 512)]
    if args.check:
        check(args.check, presets)
    else:
        sweep(args, presets)


if __name__ == "__main__":
    main()

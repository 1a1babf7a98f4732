"""Real `trainer.train()` runs, logging included: our trainers against TRL's, Unsloth's and the bare matmuls.

    python -m benchmarks.train_step --trainer grpo                   # on a CPU, in about two minutes
    python -m benchmarks.train_step --model llama-3-8b --tuning lora --out train_rpo.json

The weights are random and nothing is downloaded. GRPO and RLOO get ready-made responses in place of generation.
Each contender runs in a process of its own, with empty compiler caches, and is timed on other lengths than it warmed
up on.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .harness.measure import default_device, save_results
from .harness.report import markdown
from .harness.steps.cases import (
    BARE,
    CONTENDERS,
    FIXED_LENGTHS,
    LAYOUTS,
    OURS,
    RESPONSES_TO_A_PROMPT,
    SHAPES,
    STOCK,
    Case,
)
from .harness.steps.report import Row, case_of, table
from .harness.steps.worker import READY

ON_ANY_MACHINE = [STOCK, "trl-best", "trl-best-by-length", "trl-best-packed", OURS, BARE]
ON_A_GPU = [*ON_ANY_MACHINE, "ours-fast", "unsloth", "unsloth-by-length"]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    on_gpu = default_device().type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--trainer", choices=LAYOUTS, default="rpo", help="TRL's counterpart of rpo is its DPOTrainer")
    add("--model", choices=SHAPES, default="qwen2.5-0.5b" if on_gpu else "small")
    add("--tuning", choices=("full", "lora", "4-bit"), default="full", help="4-bit is LoRA on NF4 weights")
    add("--layouts", nargs="+", help="such as 8x4: 8 examples in a batch, 4 batches in an update")
    add("--lengths", choices=("typical", *FIXED_LENGTHS), default="typical", help="long: 16,000-token responses")
    add("--examples", type=int, default=256 if on_gpu else 8, help="to time: pairs for rpo, otherwise responses")
    add("--warmup", type=int, default=512 if on_gpu else 8, help="examples that our trainers see first")
    add("--peer-warmup", type=int, default=32 if on_gpu else 8, help="the same for the peers, which capture no graphs")
    add("--contenders", nargs="+", choices=CONTENDERS, default=ON_A_GPU if on_gpu else ON_ANY_MACHINE)
    add("--memory-cap", type=float, metavar="GIB", help="the GPU memory that every contender may take")
    add("--unsloth-python", default=os.environ.get("UNSLOTH_PYTHON", sys.executable), help="it needs an older TRL")
    add("--models", type=Path, default=Path(tempfile.gettempdir(), "random-models"), help="where weights are kept")
    add("--out", type=Path, help="a JSON file. It keeps the rows that it has of other cases and contenders")
    options = parser.parse_args(argv)

    layouts = options.layouts or LAYOUTS[options.trainer][: None if on_gpu else 1]
    given = (options.examples, options.tuning, options.lengths, options.memory_cap)
    options.cases = [Case(options.trainer, options.model, layout, *given) for layout in layouts]
    for case in options.cases:
        update = case.examples_per_update
        if case.examples % update or (case.generates and update % RESPONSES_TO_A_PROMPT):
            whole = f", each with all {RESPONSES_TO_A_PROMPT} responses to its prompts" if case.generates else ""
            parser.error(f"{case.examples} examples in the layout {case.layout} do not make whole updates{whole}")
    if SHAPES[options.model].vision and options.trainer != "rpo":
        parser.error(f"--model {options.model} has images, which only --trainer rpo is given")
    if options.memory_cap and not on_gpu:
        parser.error("--memory-cap needs a GPU")
    return options


class Worker:
    """A contender's process. All of them import at once, and then run one at a time."""

    def __init__(self, package: str, python: str, directory: Path) -> None:
        directory.mkdir()
        self._out = directory / "rows.jsonl"
        self._out.touch()
        caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "UNSLOTH_COMPILE_LOCATION")
        switches = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS")
        environment = {name: str(directory / name) for name in caches}
        environment |= dict.fromkeys((*switches, "UNSLOTH_DISABLE_STATISTICS"), "1")
        command = [python, "-m", "benchmarks.harness.steps.worker", package]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(command, cwd=Path(__file__).parents[1], env=os.environ | environment, **pipes)

    def wait_until_ready(self) -> None:
        for line in self._process.stdout or ():
            if line.strip() == READY:
                return

    def measure(self, planned: list[Row], models: Path) -> list[Row]:
        """Add the results to the `planned` rows, also if the process dies on the way."""
        self._process.communicate(
            json.dumps({"rows": planned, "models": str(models.absolute()), "out": str(self._out)})
        )
        rows = [json.loads(line) for line in self._out.read_text().splitlines()]
        return rows + [row | {"status": "its process ended early"} for row in planned[len(rows) :]]


def plan_rows(options: argparse.Namespace) -> list[Row]:
    rows = []
    for case, name in itertools.product(options.cases, options.contenders):
        if CONTENDERS[name].takes_part(case):
            warmup = options.warmup if CONTENDERS[name].package == "rpo_kernels" else options.peer_warmup
            rows.append(asdict(case) | {"contender": name, "warmup": warmup})
    return rows


def run_rows(planned: list[Row], options: argparse.Namespace) -> list[Row]:
    """Measure the `planned` rows, and return them with those that `options.out` has of other cases and contenders."""
    rows_by_process: dict[str, list[Row]] = {}
    for row in planned:
        rows_by_process.setdefault(CONTENDERS[row["contender"]].process, []).append(row)
    earlier = json.loads(options.out.read_text())["rows"] if options.out and options.out.exists() else []
    results = {(case_of(row), row["contender"]): row for row in earlier}
    with tempfile.TemporaryDirectory() as scratch:
        workers = []
        for index, rows in enumerate(rows_by_process.values()):
            package = CONTENDERS[rows[0]["contender"]].package
            python = options.unsloth_python if package == "unsloth" else sys.executable
            workers.append(Worker(package, python, Path(scratch, str(index))))
        for worker in workers:
            worker.wait_until_ready()
        for worker, rows in zip(workers, rows_by_process.values(), strict=True):
            print("Running", rows[0]["contender"], file=sys.stderr, flush=True)
            results |= {(case_of(row), row["contender"]): row for row in worker.measure(rows, options.models)}
            if options.out:
                save_results(options.out, default_device(), list(results.values()))
    return list(results.values())


def main(argv: list[str] | None = None) -> None:
    options = parse_arguments(argv)
    print(markdown(table(run_rows(plan_rows(options), options))))


if __name__ == "__main__":
    main()

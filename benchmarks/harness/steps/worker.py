"""The process in which a contender runs: `worker.py PACKAGE`.

It imports its libraries, prints `READY`, and then reads a job from standard input. For each of the job's rows it adds a
line to the job's `out` file.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..measure import default_device, describe_machine
from .cases import BARE, CONTENDERS, SHAPES, Case, Contender
from .matmuls import time_matmuls
from .report import case_of

OUT_OF_MEMORY = "out of memory"
READY = "worker is ready"


def import_package(package: str) -> None:
    """Import `package` before transformers and TRL, which Unsloth patches."""
    importlib.import_module("rpo_kernels.trl" if package == "rpo_kernels" else package)
    importlib.import_module(".timing", __package__)


def measure(case: Case, name: str, warmup: int, models: Path) -> dict[str, Any]:
    """A peer that runs out of memory at its best settings is tried again with checkpointing."""
    contender = CONTENDERS[name]
    row = _attempt(case, contender, warmup, models)
    if row.get("status") == OUT_OF_MEMORY and contender.settings.get("gradient_checkpointing") is False:
        contender = replace(contender, settings=contender.settings | {"gradient_checkpointing": True})
        row = _attempt(case, contender, warmup, models) | {"note": "with checkpointing"}
    return row


def _attempt(case: Case, contender: Contender, warmup: int, models: Path) -> dict[str, Any]:
    device = default_device()
    try:
        if contender is CONTENDERS[BARE]:
            return time_matmuls(case, device)
        import_package(contender.package)
        from .timing import time_training
        from .trainers import save_model

        directory = save_model(SHAPES[case.model], device, models)
        _release_memory(case, device)
        return time_training(case, contender, directory, warmup, device)
    except torch.OutOfMemoryError:
        return {"status": OUT_OF_MEMORY}
    except ModuleNotFoundError as error:
        return {"status": f"not installed ({error.name})"}
    except Exception as error:
        traceback.print_exc()
        return {"status": f"failed ({type(error).__name__}: {' '.join(str(error).split())[:80]})"}


def _release_memory(case: Case, device: torch.device) -> None:
    """That of the case before. Then the cap is set."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(device).total_memory / 2**30
        torch.cuda.set_per_process_memory_fraction(min((case.memory_cap_gib or total) / total, 1.0))


def run(job: dict[str, Any]) -> None:
    versions = describe_machine(default_device())["versions"]
    for row in job["rows"]:
        metrics = measure(case_of(row), row["contender"], row["warmup"], Path(job["models"]))
        with open(job["out"], "a") as file:
            print(json.dumps(row | metrics | {"trl": versions.get("trl")}), file=file)


if __name__ == "__main__":
    with contextlib.suppress(Exception):  # `measure` reports it
        import_package(sys.argv[1])
    print(READY, flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The parent reads no more of the pipe.
    run(json.loads(sys.stdin.readline()))

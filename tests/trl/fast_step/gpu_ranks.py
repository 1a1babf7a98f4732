"""What each rank runs on one CUDA device: a plain, a fast and a resumed run. `gpu_ranks.py DIRECTORY BACKEND`."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor

from rpo_kernels.trl.fast_step import compilation
from tests.trl.ranks import ENGINE_SETTINGS
from tests.trl.support import make_model, make_trainer

CASES = ("ddp", "fsdp")


def run(name, directory, backend, checkpoint=None, **settings):
    """This rank's part of the weights."""
    settings |= {"use_cpu": False, "ddp_backend": backend, "per_device_train_batch_size": 2, "tokens_per_pass": 30}
    settings |= {"max_steps": 6, "save_strategy": "steps", "save_steps": 3, "optim_args": "momentum=0.5"}
    with patch.dict(os.environ):
        trainer = make_trainer(directory, make_model(), **settings, **ENGINE_SETTINGS[name])
        trainer.train(checkpoint)
    torch.distributed.barrier()
    parts = (each.to_local() if isinstance(each, DTensor) else each for each in trainer.model.parameters())
    return [part.detach().cpu() for part in parts]


def main(directory, backend):
    os.environ["LOCAL_RANK"] = "0"
    results = {}
    with patch.object(compilation, "_MIN_GPU_OPERATIONS", 0):
        for name in CASES:
            case_directory = Path(directory, name)
            results[name] = [
                run(name, case_directory / "plain", backend, fast_step=False),
                run(name, case_directory / "fast", backend, fast_step=True),
                run(
                    name,
                    case_directory / "resumed",
                    backend,
                    str(case_directory / "fast" / "checkpoint-3"),
                    fast_step=True,
                ),
            ]
    torch.save(results, Path(directory, f"{os.environ['RANK']}.pt"))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

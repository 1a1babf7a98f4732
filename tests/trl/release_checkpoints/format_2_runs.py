"""Checkpoints of format 2, and the weights that their runs ended with.

To write them again, call `write_checkpoints()` from this directory, with commit 0add9ba's package installed.
"""

import shutil
from pathlib import Path

from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import rpo_kernels.trl
from tests.trl.release_checkpoints import release_trainer
from tests.trl.support import disturb, with_adapter
from tests.trl.trainer_runs import Run

RUNS = ("full", "precomputed", "trained_lora", "kto_trained_lora")


def build_trainer(name, directory, model, **settings):
    if name.startswith("kto"):
        run = Run("KTO", {"optim": "adamw_torch", "max_steps": 4, "per_device_train_batch_size": 4})
        trainer = run.trainer(rpo_kernels.trl, directory, model=model, **settings)
        trainer.args.output_dir = str(directory)
        return trainer
    return release_trainer(directory, model, precompute_ref_log_probs=name == "precomputed", **settings)


def write_checkpoints():
    for name in RUNS:
        directory, model = Path("format_2", name), AutoModelForCausalLM.from_pretrained("start")
        model = disturb(with_adapter(model, r=2)) if "lora" in name else model
        trainer = build_trainer(name, directory, model, save_strategy="steps", save_steps=2)
        trainer.train()
        trained = {key: value.detach() for key, value in trainer.model.named_parameters() if value.requires_grad}
        save_file(trained, directory / "final.safetensors")
        shutil.rmtree(directory / "checkpoint-4")
        for file in [*directory.rglob("README.md"), *directory.rglob("tokenizer*")]:
            file.unlink()

"""Checkpoints that release 0.2 wrote, and the weights that its runs ended with.

To write them again, call `write()` from this directory, with that release and its oldest dependencies installed.
"""

import shutil
from pathlib import Path

from peft import LoraConfig
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.trl.support import disturb, make_model, make_trainer, with_adapter

RUNS = ("full", "new_lora", "trained_lora")


def release_trainer(directory, model, **settings):
    settings |= {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    return make_trainer(directory, model, optim="adamw_torch", eta=0.5, sft_reduction="token_mean", **settings)


def write():
    make_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1).save_pretrained("start")
    for name in RUNS:
        model = AutoModelForCausalLM.from_pretrained("start")
        model = disturb(with_adapter(model, r=2)) if name == "trained_lora" else model
        options = {"peft_config": LoraConfig(task_type="CAUSAL_LM", r=2)} if name == "new_lora" else {}
        trainer = release_trainer(name, model, trainer_options=options, save_strategy="steps", save_steps=2)
        trainer.train()
        trained = {key: value.detach() for key, value in trainer.model.named_parameters() if value.requires_grad}
        save_file(trained, Path(name, "final.safetensors"))
        shutil.rmtree(Path(name, "checkpoint-4"))
        for file in [*Path(name).rglob("README.md"), *Path(name).rglob("tokenizer*")]:
            file.unlink()

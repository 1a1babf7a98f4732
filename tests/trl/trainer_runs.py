"""Short runs of the SFT, KTO, GRPO and RLOO trainers, from TRL or from this package, on the same start."""

from dataclasses import dataclass, field

import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, PrinterCallback

from tests.trl.support import SETTINGS, make_model, make_pairs, make_tokenizer, with_adapter

SAMPLING = {"num_generations": 4, "max_completion_length": 6, "generation_kwargs": {"suppress_tokens": [0]}}


def save_start(path, model=None):
    """TRL loads its reference from the disk. Eight tokens end a response, so that responses differ in length."""
    model = model or make_model()
    model.generation_config.eos_token_id = [1, *range(57, 64)]
    model.save_pretrained(path)
    return path


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def examples(name):
    rows = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in make_pairs()
        for side in ("chosen", "rejected")
    ]
    columns = {"SFT": ["prompt", "completion"], "KTO": ["prompt", "completion", "label"]}.get(name, ["prompt"])
    return Dataset.from_list(rows).select_columns(columns)


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict = field(default_factory=dict)
    lora: bool = False

    def trainer(self, package, start, *, model=None, kind=None, options=None, **settings):
        model = model or AutoModelForCausalLM.from_pretrained(start)
        generates = self.name in ("GRPO", "RLOO")
        settings = SETTINGS | (SAMPLING if generates else {}) | self.settings | settings
        options = {"train_dataset": examples(self.name), **(options or {})}
        trainer = (kind or getattr(package, f"{self.name}Trainer"))(
            with_adapter(model) if self.lora else model,
            args=getattr(trl, f"{self.name}Config")(str(start / "output"), **settings),
            processing_class=make_tokenizer(padding_side="left" if generates else "right"),
            **options | ({"reward_funcs": reward} if generates else {}),
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    def train(self, *args, **kwargs):
        trainer = self.trainer(*args, **kwargs)
        trainer.train()
        return trainer

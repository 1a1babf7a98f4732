"""The fast step's cases for two ranks with unequal work. `tests.trl.ranks` runs each with it and without."""

import os

from tests.trl.fast_step.support import SUMMED_LOSS_TYPES, watching_passes
from tests.trl.support import make_model, make_trainer, pairs_of_lengths, select_metrics, with_adapter

# In order, two pairs a batch: the first rank gets the long ones, and the second rank's last pair is a repeat.
LENGTHS = [(9, 20, 14), (4, 17, 22), (2, 1, 3), (1, 2, 2), (7, 12, 25), (3, 21, 11), (3, 0, 1)]
EVERY_LOSS = {"loss_type": SUMMED_LOSS_TYPES, "loss_weights": [0.05] * len(SUMMED_LOSS_TYPES), "label_smoothing": 0.1}
FAST_STEP_CASES = {
    "ddp_fast": EVERY_LOSS,
    "ddp_fast_coupled": {"loss_type": ["aot", "aot_unpaired", "sft"]},
    "ddp_fast_lora_shuffled": {"train_sampling_strategy": "random", "max_steps": 3},
    "ddp_fast_out_of_memory": {"tokens_per_pass": None},
    "fsdp_fast": EVERY_LOSS,
    "fsdp_fast_one_batch": {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1},
    "fsdp_fast_one_rank_is_short_of_memory": {},
}


def run_fast_step(name, directory, fast_step, engine_settings):
    """The trained model, the log, and the pairs and recomputed layers of each pass of the first update."""
    is_first = os.environ["RANK"] == "0"
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "tokens_per_pass": 90}
    settings |= {"train_sampling_strategy": "sequential", "sft_reduction": "token_mean", "eta": 0.5}
    settings |= {"learning_rate": 0.005} | engine_settings | FAST_STEP_CASES[name]
    if "short_of_memory" in name and not is_first:
        settings["max_memory_gib"] = 0.001
    model = with_adapter(make_model()) if "lora" in name else make_model()
    trainer = make_trainer(directory, model, pairs=pairs_of_lengths(LENGTHS), fast_step=fast_step, **settings)
    runs_out = "out_of_memory" in name and is_first and fast_step is None
    with watching_passes(lambda seen: runs_out and seen.pairs > 1) as passes:
        trainer.train()
    log = [select_metrics(entry) for entry in trainer.state.log_history]
    return model, log, [(seen.pairs, seen.recomputed) for seen in passes if seen.step == 0]

"""A run from start to end: what it logs, compiles and remembers, and what may happen in the middle of it."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from rpo_kernels.hf import compile_model
from rpo_kernels.hf.model_state import get_model_state
from rpo_kernels.trl import RPOTrainer
from rpo_kernels.trl.fast_step import compilation, executor
from rpo_kernels.trl.fast_step.settings import Settings
from tests.trl.fast_step.support import ACCUMULATED, pairs_in, train_like_plain
from tests.trl.fast_step.test_regrouping import centre_over_the_batch
from tests.trl.support import (
    assert_close,
    disturb,
    logged,
    make_model,
    make_pairs,
    make_trainer,
    select_metrics,
    train,
    weights,
    with_adapter,
)


def lines(caplog):
    return [message for message in caplog.messages if message.startswith("Fast step")]


def after_first_update(action):
    class Act(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 1:
                action(model)

    return lambda: {"callbacks": [Act()]}


@pytest.mark.parametrize(
    ("fast_step", "reason"), [(None, "compiling gains nothing on a CPU"), (True, "the run is too short")]
)
def test_one_line_says_what_was_used(tmp_path, caplog, fast_step, reason):
    train(tmp_path, make_model(), fast_step=fast_step)
    (line,) = lines(caplog)
    assert "microbatches of up to 2,048 tokens; 0 of 2 layers checkpointed" in line
    assert f"eager layers, because {reason}" in line


@pytest.mark.parametrize("model", [make_model, lambda: with_adapter(make_model())], ids=["full", "lora"])
def test_a_long_run_is_compiled(tmp_path, caplog, monkeypatch, model):
    monkeypatch.setattr(compilation, "_MIN_CPU_OPERATIONS", 0)
    monkeypatch.setattr(executor, "compile_model", partial(compile_model, backend="eager"))
    train_like_plain(tmp_path, model, fast_step=True, tokens_per_pass=60)
    trainer = train(tmp_path, model(), fast_step=True, tokens_per_pass=60)
    assert all(line.endswith("; compiled layers.") for line in lines(caplog))
    assert logged(trainer, "rewards/chosen")[0] == 0
    assert not get_model_state(getattr(trainer.model.base_model, "model", trainer.model)).compiler.is_on


def test_evaluating_generating_and_saving_in_mid_run(tmp_path):
    generated = []

    def generate(model):
        generated.append(model.generate(torch.tensor([[5, 6]]), max_new_tokens=3, use_cache=False).tolist())

    def options():
        return after_first_update(generate)() | {"eval_dataset": make_pairs(3)}

    every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    assert pairs_in(train_like_plain(tmp_path, options=options, **ACCUMULATED, **every_step), step=1) == [8]
    assert generated[0] == generated[1]


def test_a_resumed_run_matches_an_unbroken_one(tmp_path):
    recipe = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "tokens_per_pass": 40}
    recipe |= {"max_steps": 5, "save_strategy": "steps", "save_steps": 2}
    unbroken = train(tmp_path, make_model(), **recipe)
    assert (
        weights(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")).keys() == weights(make_model()).keys()
    )
    resumed = make_trainer(tmp_path / "resumed", make_model(), **recipe)
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert_close(weights(resumed.model), weights(unbroken.model))
    logs = (
        [select_metrics(entry, ["num_tokens"]) for entry in run.state.log_history[:5]] for run in (resumed, unbroken)
    )
    assert_close(*logs)


def test_a_hook_that_is_added_in_mid_run_is_noticed(tmp_path):
    passes = train_like_plain(tmp_path, options=after_first_update(centre_over_the_batch), **ACCUMULATED)
    assert (pairs_in(passes, 0), pairs_in(passes, 1)) == ([8], [2] * 4)


def test_frozen_adapter_weights_stay_frozen(tmp_path):
    model = with_adapter(make_model())
    frozen = {name: each.requires_grad_(False).clone() for name, each in model.named_parameters() if "lora_A" in name}
    train(tmp_path, model, max_steps=3)
    assert all(torch.equal(model.get_parameter(name), value) for name, value in frozen.items())


def test_the_modules_are_switched_to_training_once(tmp_path):
    model = with_adapter(make_model()).eval()
    trainer = make_trainer(tmp_path, model, max_steps=3, tokens_per_pass=20, **ACCUMULATED)
    with patch.object(
        type(model.get_input_embeddings()), "train", autospec=True, side_effect=torch.nn.Module.train
    ) as switch:
        trainer.train()
    assert switch.call_count == 1


def test_a_loss_that_is_not_finite_is_left_out_of_the_log(tmp_path):
    spoil = after_first_update(lambda model: model.lm_head.weight.data.fill_(torch.nan))
    trainer = train(tmp_path, make_model(), trainer_options=spoil(), logging_nan_inf_filter=True, **ACCUMULATED)
    assert logged(trainer, "loss")[1] == 0 < logged(trainer, "loss")[0]


def reference_passes(tmp_path, **settings):
    """Of three epochs with two updates each."""
    with patch.object(RPOTrainer, "_run_reference", autospec=True, side_effect=RPOTrainer._run_reference) as run:
        train_like_plain(tmp_path, per_device_train_batch_size=4, max_steps=6, **settings)
    return run.call_count - 6  # those of the plain run


def test_later_epochs_skip_the_reference(tmp_path):
    assert reference_passes(tmp_path) == 2


def test_a_reference_that_may_change_is_run_again(tmp_path):
    assert reference_passes(tmp_path, sync_ref_model=True, ref_model_sync_steps=2) == 6
    change_base = after_first_update(lambda model: model.get_input_embeddings().weight.data.mul_(1.5))
    assert reference_passes(tmp_path, model=lambda: disturb(with_adapter(make_model())), options=change_base) == 6


def test_a_gpu_compiles_by_default_and_needs_the_setting_for_graphs():
    default, explicit = (Settings(fast_step, None, None, True) for fast_step in (None, True))
    gpu = torch.device("cuda")
    assert default.get_eager_reason(gpu) is None
    assert explicit.allows_graphs(gpu) and not default.allows_graphs(gpu)

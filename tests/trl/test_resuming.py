"""A resumed run is the unbroken one, with the reference that it started with."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainerCallback
from trl.trainer.callbacks import SyncRefModelCallback

from rpo_kernels.trl import RPOConfig
from tests.trl.release_checkpoints import RUNS, format_2_runs, release_trainer
from tests.trl.support import (
    CHECKPOINTING,
    assert_close,
    assert_same_run,
    disturb,
    logged,
    make_model,
    make_pairs,
    make_trainer,
    outcome,
    weights,
    with_adapter,
)

SETTINGS = {"max_steps": 3, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
SETTINGS |= {"save_strategy": "steps", "save_steps": 1, "sft_reduction": "token_mean", CHECKPOINTING: False}
PRECOMPUTE = {"precompute_ref_log_probs": True}
SYNC = {"sync_ref_model": True, "ref_model_sync_steps": 1}
RELEASE = Path(__file__).with_name("release_checkpoints")


def small():
    return make_model(num_hidden_layers=1)


def run(directory, model, checkpoint=None, ref_model=None, **settings):
    trainer = make_trainer(directory, model, ref_model, **SETTINGS | settings)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return trainer


@pytest.mark.parametrize("settings", [{}, PRECOMPUTE, SYNC], ids=["live", "precomputed", "synced"])
def test_full_tuning_from_the_first_model_and_from_the_checkpoints(tmp_path, settings):
    expected = outcome(run(tmp_path / "whole", small(), **settings))
    checkpoint = shutil.move(tmp_path / "whole" / "checkpoint-2", tmp_path / "moved")
    shutil.rmtree(tmp_path / "whole")
    assert_close(outcome(run(tmp_path / "resumed", small(), checkpoint, **settings)), expected)
    assert_close(outcome(run(tmp_path / "resumed", str(checkpoint), checkpoint, **settings)), expected)


@pytest.mark.parametrize(("trained", "settings"), [(False, {}), (True, {}), (True, PRECOMPUTE)])
def test_an_adapter_that_is_loaded_from_the_checkpoint(tmp_path, trained, settings):
    model = with_adapter(small(), modules_to_save=["lm_head"])
    expected = outcome(run(tmp_path, disturb(model) if trained else model, **settings))
    checkpoint = tmp_path / "checkpoint-2"
    model = PeftModel.from_pretrained(small(), checkpoint, is_trainable=True)
    assert_close(outcome(run(tmp_path / "resumed", model, checkpoint, **settings)), expected)


@pytest.mark.parametrize(("accumulation", "step"), [(1, 4), (2, 2), (2, 3)])
def test_a_stream_that_has_ended_before(tmp_path, accumulation, step):
    settings = {"max_steps": 5, "gradient_accumulation_steps": accumulation, "logging_steps": 5}
    settings["pairs"] = make_pairs(7).to_iterable_dataset()
    whole = run(tmp_path, small(), **settings | {"save_steps": step})
    resumed = run(tmp_path, small(), tmp_path / f"checkpoint-{step}", **settings | {"save_strategy": "no"})
    assert_close(weights(resumed.model), weights(whole.model))
    assert logged(resumed, "num_tokens") == logged(whole, "num_tokens")


def test_a_run_that_was_interrupted_leaves_no_metrics(tmp_path):
    class Interrupt(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                raise KeyboardInterrupt

    trainer = make_trainer(tmp_path, small(), trainer_options={"callbacks": [Interrupt()]}, **SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.remove_callback(Interrupt)
    trainer.train(resume_from_checkpoint=True)
    assert_same_run(trainer, run(tmp_path / "whole", small()), without=("train_loss",))


def test_two_active_adapters(tmp_path):
    def build():
        model = with_adapter(small())
        model.add_adapter("second", LoraConfig(task_type="CAUSAL_LM"))
        model.base_model.set_adapter(["default", "second"])
        return disturb(model)

    expected = outcome(run(tmp_path, build()))
    shutil.rmtree(tmp_path / "checkpoint-3")
    resumed = make_trainer(tmp_path, build(), **SETTINGS)
    resumed.train(resume_from_checkpoint=True)
    assert_close(outcome(resumed), expected)


def test_a_fixed_reference_takes_its_disk_space_once(tmp_path):
    run(tmp_path, small(), save_total_limit=2)
    second, third = sorted(tmp_path.glob("checkpoint-*/reference/weights.safetensors"))
    assert second.samefile(third)
    assert_close(load_file(third), weights(small()))


@pytest.mark.parametrize(("before", "after"), [(PRECOMPUTE, {}), ({}, PRECOMPUTE)], ids=["stops", "starts"])
def test_a_change_of_precomputing_needs_the_first_model(tmp_path, before, after):
    expected, checkpoint = outcome(run(tmp_path, small(), **before)), tmp_path / "checkpoint-2"
    assert_close(outcome(run(tmp_path / "resumed", small(), checkpoint, **after)), expected)
    with pytest.raises(ValueError, match="differs from the initial policy"):
        run(tmp_path / "resumed", str(checkpoint), checkpoint, **after)


def test_other_pairs_cannot_be_precomputed_from_the_checkpoints_model(tmp_path):
    run(tmp_path, small(), max_steps=1, **PRECOMPUTE)
    with pytest.raises(ValueError, match="differs from the initial policy"):
        run(tmp_path, str(tmp_path / "checkpoint-1"), tmp_path / "checkpoint-1", pairs=make_pairs(5), **PRECOMPUTE)


def test_a_given_reference_must_be_given_again(tmp_path):
    expected, checkpoint = outcome(run(tmp_path, small(), None, make_model(seed=1))), tmp_path / "checkpoint-2"
    assert not (checkpoint / "reference" / "weights.safetensors").exists()
    assert_close(outcome(run(tmp_path / "resumed", small(), checkpoint, make_model(seed=1))), expected)
    with pytest.raises(ValueError, match="had a ref_model"):
        run(tmp_path / "resumed", small(), checkpoint)


@pytest.mark.parametrize("name", RUNS)
def test_format_1_checkpoint(tmp_path, name):
    checkpoint, model = RELEASE / name / "checkpoint-2", AutoModelForCausalLM.from_pretrained(RELEASE / "start")
    # Neither is the run's reference any longer.
    model = disturb(model) if name == "full" else PeftModel.from_pretrained(model, checkpoint, is_trainable=True)
    trainer = release_trainer(tmp_path, model)
    trainer.train(resume_from_checkpoint=str(checkpoint))
    trained = {key: value for key, value in trainer.model.named_parameters() if value.requires_grad}
    assert_close(trained, load_file(RELEASE / name / "final.safetensors"))
    assert logged(trainer, "num_tokens") == sorted(set(logged(trainer, "num_tokens")))
    assert "ref" not in getattr(trainer.model, "peft_config", ())


@pytest.mark.parametrize("name", format_2_runs.RUNS)
def test_format_2_checkpoint(tmp_path, name):
    checkpoint = RELEASE / "format_2" / name / "checkpoint-2"
    if "lora" in name:
        base_model = AutoModelForCausalLM.from_pretrained(RELEASE / "start")
        model = PeftModel.from_pretrained(base_model, checkpoint, is_trainable=True)
    else:
        model = AutoModelForCausalLM.from_pretrained(checkpoint)
    trainer = format_2_runs.build_trainer(name, tmp_path, model)
    trainer.train(resume_from_checkpoint=str(checkpoint))
    trained = {key: value for key, value in trainer.model.named_parameters() if value.requires_grad}
    assert_close(trained, load_file(checkpoint.with_name("final.safetensors")))


def test_format_2_adapter_without_its_reference_directory_is_refused(tmp_path):
    source = RELEASE / "format_2" / "trained_lora" / "checkpoint-2"
    checkpoint = shutil.copytree(source, tmp_path / "copy", ignore=shutil.ignore_patterns("reference"))
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(RELEASE / "start"), source, is_trainable=True
    )
    with pytest.raises(ValueError, match="`reference` is missing"):
        release_trainer(tmp_path, model).train(resume_from_checkpoint=str(checkpoint))


def test_format_1_settings_load():
    args = torch.load(RELEASE / "full" / "checkpoint-2" / "training_args.bin", weights_only=False)
    assert isinstance(args, RPOConfig)
    assert (args.eta, args.sft_reduction, args.rpo_alpha) == (0.5, "token_mean", None)


def test_format_1_checkpoint_is_not_taken_for_its_own_reference(tmp_path):
    checkpoint = str(RELEASE / "full" / "checkpoint-2")
    with pytest.raises(ValueError, match="differs from the initial policy"):
        release_trainer(tmp_path, checkpoint).train(resume_from_checkpoint=checkpoint)


def test_save_only_model_keeps_a_synced_reference(tmp_path):
    settings = SYNC | {"save_only_model": True}
    expected = outcome(run(tmp_path, small(), **settings))
    assert_close(outcome(run(tmp_path / "resumed", small(), tmp_path / "checkpoint-2", **settings)), expected)


def test_save_only_model_verifies_or_reloads_the_initial_policy(tmp_path):
    small().save_pretrained(tmp_path / "initial")
    original = run(tmp_path, str(tmp_path / "initial"), save_only_model=True)
    expected, checkpoint = outcome(original), tmp_path / "checkpoint-2"
    assert_close(outcome(run(tmp_path / "resumed", original.model, checkpoint)), expected)
    with pytest.raises(ValueError, match="differs from the initial policy"):
        run(tmp_path / "resumed", str(shutil.copytree(checkpoint, tmp_path / "copies" / "model")), checkpoint)


def test_adapter_checkpoint_without_its_reference_directory(tmp_path):
    expected, checkpoint = outcome(run(tmp_path, disturb(with_adapter(small())))), tmp_path / "checkpoint-2"
    shutil.rmtree(checkpoint / "reference")
    assert_close(outcome(run(tmp_path / "resumed", disturb(with_adapter(small())), checkpoint)), expected)
    with pytest.raises(ValueError, match="differs from the initial policy"):
        run(tmp_path / "resumed", PeftModel.from_pretrained(small(), checkpoint, is_trainable=True), checkpoint)


def test_another_reference_is_refused(tmp_path):
    scored = make_trainer(tmp_path, small()).score(make_pairs())
    rescored = make_trainer(tmp_path, disturb(small())).score(make_pairs())
    cases = {
        "`ref_model` differs": ({"ref_model": small()}, {"ref_model": disturb(small())}),
        "frozen weights": ({"model": with_adapter(small())}, {"model": with_adapter(disturb(small()))}),
        "columns have changed": ({"pairs": scored}, {"pairs": rescored}),
        "had no reference columns": ({}, {"pairs": rescored}),
    }
    for message, (first, second) in cases.items():
        run(tmp_path, **{"model": small(), "max_steps": 1} | first)
        with pytest.raises(ValueError, match=message):
            run(tmp_path, **{"model": small(), "checkpoint": tmp_path / "checkpoint-1"} | second)


def test_reference_that_a_callback_changes_is_saved_again(tmp_path):
    def train_with_callback(directory, checkpoint=None):
        trainer = make_trainer(directory, small(), small(), ref_model_sync_steps=1, **SETTINGS)
        trainer.add_callback(SyncRefModelCallback(trainer.ref_model, trainer.accelerator))
        trainer.train(checkpoint)
        return outcome(trainer)

    expected = train_with_callback(tmp_path)
    assert_close(train_with_callback(tmp_path / "resumed", str(tmp_path / "checkpoint-2")), expected)


def test_resuming_takes_the_newest_complete_checkpoint(tmp_path):
    expected = outcome(run(tmp_path, small(), max_steps=5))
    (tmp_path / "checkpoint-5" / "trainer_state.json").unlink()
    (tmp_path / "checkpoint-4" / "trainer_state.json").write_text('{"global_st')
    (tmp_path / "checkpoint-3" / "optimizer.pt").unlink()
    (tmp_path / "checkpoint-2" / "model.safetensors").unlink()
    trainer = make_trainer(tmp_path, small(), **SETTINGS | {"max_steps": 5, "save_strategy": "no"})
    trainer.train(resume_from_checkpoint=True)
    assert_close(outcome(trainer), expected)
    shutil.rmtree(tmp_path / "checkpoint-1")
    with pytest.raises(ValueError, match="none there is complete"):
        trainer.train(resume_from_checkpoint=True)

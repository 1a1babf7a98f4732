"""Refusals, checkpoints, and what the trainer leaves behind."""

import copy
import inspect

import pytest
import torch
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.trainer import dpo_trainer

from rpo_kernels.trl import RPOConfig, RPOTrainer
from tests.trl.support import (
    assert_close,
    logged,
    make_model,
    make_pairs,
    make_tokenizer,
    make_trainer,
    outcome,
    train,
    train_from_full_logits,
    weights,
    with_adapter,
)

PROMPT = torch.tensor([[5, 9, 4]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eta": -1.0}, "eta must be zero or positive"),
        ({"eta": float("nan")}, "eta must be zero or positive"),
        ({"beta": 0.0}, "beta must be positive"),
        ({"sft_reduction": "average"}, "sft_reduction must be one of 'sum', 'mean', 'token_mean'"),
        ({"rpo_alpha": 0.5}, "write eta=0.5, sft_reduction='token_mean'"),
        ({"gamma": 1.0}, "read only by loss_type='simpo'"),
        ({"label_smoothing": 0.5}, "label_smoothing must be below 0.5"),
        ({"loss_type": "orpo", "sync_ref_model": True}, "sync_ref_model=True needs a reference"),
        ({"loss_type": "rpo"}, "loss_type must be one of 'sigmoid', 'hinge'"),
    ],
)
def test_a_wrong_setting_is_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        RPOConfig(str(tmp_path), use_cpu=True, **settings)


@pytest.mark.parametrize("settings", [{}, {"loss_type": ["sigmoid", "robust"], "loss_weights": [1.8, -0.8]}], ids=str)
def test_conservative_dpo(tmp_path, settings):
    trainer = make_trainer(tmp_path, make_model(), make_model(seed=1), label_smoothing=0.1, eta=0.0, **settings)
    scores = trainer.score(make_pairs())
    margins = torch.tensor(scores["chosen_rewards"][:]) - torch.tensor(scores["rejected_rewards"][:])
    expected = torch.nn.functional.binary_cross_entropy_with_logits(margins, torch.full_like(margins, 0.9))
    assert_close(trainer.evaluate(make_pairs())["eval_loss"], expected.item())


def test_unused_label_smoothing_is_reported(tmp_path, caplog):
    make_trainer(tmp_path, make_model(), loss_type="hinge", label_smoothing=0.1)
    assert "label_smoothing=0.1 has no effect" in caplog.text


@pytest.mark.parametrize(("loss_type", "eta"), [("simpo", 0.0), ("cpo", 1.0), ("orpo", 1.0)])
def test_reference_free_losses(tmp_path, loss_type, eta):
    trainer = train(tmp_path, make_model(), loss_type=loss_type, save_strategy="steps", save_steps=1)
    recipe = {"loss_type": loss_type, "eta": eta, "sft_reduction": "token_mean"}
    assert_close(outcome(trainer), train_from_full_logits(make_model(), make_model(), **recipe))
    assert trainer.ref_model is None and not list(tmp_path.glob("*/reference/*"))
    scores = trainer.score(make_pairs(2))
    divisor = 1 if loss_type == "cpo" else scores[0]["chosen_tokens"]
    assert_close(scores[0]["chosen_rewards"], 0.1 * scores[0]["chosen_logps"] / divisor)
    assert "ref_chosen_logps" not in scores.column_names
    resumed = make_trainer(tmp_path, str(tmp_path / "checkpoint-1"), loss_type=loss_type)
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert_close(outcome(resumed), outcome(trainer))
    with pytest.raises(ValueError, match="Leave out ref_model"):
        make_trainer(tmp_path, make_model(), make_model(), loss_type=loss_type)


def test_eight_bit_needs_a_frozen_head(tmp_path, caplog):
    trainer = train(tmp_path, with_adapter(make_model()), eight_bit=True)
    assert trainer._head.eight_bit and not logged(trainer, "entropy")
    assert_close(outcome(trainer), outcome(train(tmp_path, with_adapter(make_model()))))
    assert not make_trainer(tmp_path, make_model(), eight_bit=True)._head.eight_bit
    assert "eight_bit=True has no effect" in caplog.text


def test_a_dpo_config_is_refused(tmp_path):
    with pytest.raises(TypeError, match="must be an RPOConfig, not a DPOConfig"):
        RPOTrainer(make_model(), args=DPOConfig(str(tmp_path), use_cpu=True), train_dataset=make_pairs())


def test_a_model_path_and_no_config_give_the_papers_recipe(tmp_path, monkeypatch):
    make_model().save_pretrained(tmp_path / "tiny")
    make_tokenizer().save_pretrained(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    # The default config asks for a GPU's bfloat16.
    monkeypatch.setattr("rpo_kernels.trl.rpo_trainer.RPOConfig.__init__", cpu_only(RPOConfig.__init__))
    trainer = RPOTrainer("tiny", train_dataset=make_pairs())
    assert (trainer.args.output_dir, trainer.args.eta, trainer.args.sft_reduction) == ("tiny-RPO", 0.005, "sum")
    assert trainer.evaluate(make_pairs())["eval_rewards/margins"] == 0


def cpu_only(init):
    return lambda self, *args, **kwargs: init(self, *args, **kwargs | {"use_cpu": True})


def test_trl_is_left_as_it_was_even_after_an_error(tmp_path):
    before = dict(vars(dpo_trainer))
    make_trainer(tmp_path, make_model(), make_model())
    with pytest.raises(ValueError, match="same object"):
        make_trainer(tmp_path, *[make_model()] * 2)
    with pytest.raises(TypeError, match="peft_config"):
        make_trainer(tmp_path, make_model(), trainer_options={"peft_config": "lora"})
    assert all(vars(dpo_trainer)[name] is value for name, value in before.items())


def test_the_trained_model_saves_and_generates_as_a_plain_one(tmp_path):
    trainer = train(tmp_path, make_model(), make_model())
    trainer.save_model(tmp_path / "saved")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert loaded.config._attn_implementation == trainer.model.config._attn_implementation == "sdpa"
    assert inspect.signature(trainer.model.forward) == inspect.signature(loaded.forward)
    assert_close(weights(loaded), weights(trainer.model))
    assert_close(trainer.model.eval().generate(PROMPT, max_new_tokens=6), loaded.generate(PROMPT, max_new_tokens=6))
    assert_close(trainer.model(PROMPT, labels=PROMPT).loss, loaded(PROMPT, labels=PROMPT).loss)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_deep_copy_runs_its_own_weights(tmp_path, bf16):
    model = train(tmp_path, make_model(), make_model(), bf16=bf16, max_steps=1).model
    clone = copy.deepcopy(model)
    torch.nn.init.zeros_(clone.lm_head.weight)
    assert not clone(PROMPT).logits.any() and model(PROMPT).logits.any()
    log_probs = clone(input_ids=PROMPT.repeat(2, 1), labels=PROMPT.repeat(2, 1), fused_lm_head=True).log_probs
    assert_close(log_probs, torch.full((2, 2), 1 / model.config.vocab_size).log())


@pytest.mark.parametrize("first", [RPOTrainer, DPOTrainer])
def test_a_model_that_has_been_through_another_trainer(tmp_path, first):
    model, ref_model = make_model(), make_model(seed=1)
    expected = train_from_full_logits(model, ref_model)
    make_trainer(tmp_path, model, ref_model, kind=first)
    assert_close(outcome(train(tmp_path, model, ref_model)), expected)


@pytest.mark.parametrize("sft_comes_first", [True, False])
def test_an_sft_trainer_on_the_same_model_keeps_working(tmp_path, sft_comes_first):
    model = make_model()
    texts = make_pairs().map(lambda pair: {"completion": pair["chosen"]}, remove_columns=["chosen", "rejected"])
    args = SFTConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", disable_tqdm=True)

    def sft_trainer(model):
        return SFTTrainer(model, args, train_dataset=texts, eval_dataset=texts, processing_class=make_tokenizer())

    sft = sft_trainer(model) if sft_comes_first else None
    rpo = make_trainer(tmp_path, model)
    sft = sft or sft_trainer(model)
    assert_close(sft.evaluate()["eval_loss"], sft_trainer(make_model()).evaluate()["eval_loss"])
    rpo.train()
    assert_close(outcome(rpo), train_from_full_logits(make_model(), make_model()))


def test_a_streamed_data_set(tmp_path):
    pairs = make_pairs().to_iterable_dataset()
    trainer = train(tmp_path, make_model(), make_model(seed=1), pairs=pairs, sft_reduction="token_mean")
    expected = train_from_full_logits(make_model(), make_model(seed=1), sft_reduction="token_mean")
    assert_close(logged(trainer, "loss"), expected["loss"])


def test_the_fused_call_takes_input_ids_by_position(tmp_path):
    model, ids = make_trainer(tmp_path, make_model(), make_model()).model, torch.tensor([[3, 4, 5, 6]])
    by_name = model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs
    assert torch.equal(model(ids, labels=ids, fused_lm_head=True).log_probs, by_name)

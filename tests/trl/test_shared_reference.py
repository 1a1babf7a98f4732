"""KTO, GRPO and RLOO have the same reference as `RPOTrainer`, before and after resuming."""

import inspect

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, PreTrainedModel

import rpo_kernels.trl as ours
from tests.trl.support import (
    CHECKPOINTING,
    assert_close,
    disturb,
    logged,
    make_model,
    make_trainer,
    weights,
    with_adapter,
)
from tests.trl.trainer_runs import Run, save_start

IDS = torch.arange(3, 13)[None]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return save_start(tmp_path_factory.mktemp("start"), make_model(attention_bias=True, num_hidden_layers=1))


def load_model(path, **options):
    return AutoModelForCausalLM.from_pretrained(path, **options)


@pytest.mark.parametrize(
    ("name", "policy", "settings"),
    [
        ("GRPO", "full", {}),
        ("RLOO", "adapter", {}),
        ("RLOO", "full", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("KTO", "full", {"precompute_ref_log_probs": True}),
        ("KTO", "adapter", {"precompute_ref_log_probs": True}),
        ("KTO", "biases", {}),
    ],
)
def test_resuming_with_the_checkpoints_model(start, tmp_path, name, policy, settings):
    model = load_model(start)
    if policy != "full":
        model = disturb(with_adapter(model)) if policy == "adapter" else with_adapter(model, bias="all")
    run, checkpoint = Run(name, {"beta": 0.5, "learning_rate": 0.2} | settings), tmp_path / "output" / "checkpoint-1"
    original = run.train(ours, tmp_path, model=model, save_strategy="steps", save_steps=1)
    if policy == "full":
        model = load_model(checkpoint)
        model.generation_config = load_model(start).generation_config
    else:
        model = PeftModel.from_pretrained(load_model(start), checkpoint, is_trainable=True)
    resumed = run.trainer(ours, tmp_path, model=model)
    resumed.train(str(checkpoint))
    metric = "rewards/chosen" if name == "KTO" else "kl"
    assert abs(logged(original, metric)[1]) > 1e-5
    assert_close((logged(resumed, metric), weights(resumed.model)), (logged(original, metric), weights(original.model)))


@pytest.mark.parametrize(
    ("name", "options"),
    [("KTO", {"bias": "all"}), ("GRPO", {"bias": "lora_only"}), ("KTO", {"init_lora_weights": "pissa"})],
)
def test_reference_stays_constant(start, name, options):
    config = LoraConfig(task_type="CAUSAL_LM", **options)
    trainer = Run(name, {"beta": 0.1}).train(ours, start, options={"peft_config": config})
    expected = load_model(start)(IDS).logits
    assert_close(trainer.ref_model(IDS).logits, expected)
    assert (trainer.model(IDS).logits - expected).abs().max() > 1e-4
    assert list(trainer.model.peft_config) == ["default"]


def test_new_adapter_needs_no_ref_model_and_no_traversal(start, monkeypatch):
    monkeypatch.delattr(PeftModel, "disable_adapter")
    trainer = Run("KTO", lora=True).train(ours, start)
    assert trainer.ref_model is None and logged(trainer, "rewards/chosen")[0] == 0


@pytest.mark.skipif(
    "every_n_layers" not in inspect.signature(inspect.unwrap(PreTrainedModel.gradient_checkpointing_enable)).parameters,
    reason="needs a later transformers",
)
@pytest.mark.parametrize("name", ["RPO", "KTO", "GRPO"])
def test_checkpointing_options_survive_the_reference_pass(tmp_path, name):
    model = with_adapter(make_model())
    options = {"every_n_layers": 2, "use_reentrant": name == "RPO"}
    settings = {CHECKPOINTING: True, f"{CHECKPOINTING}_kwargs": options}
    if name == "RPO":
        trainer = make_trainer(tmp_path, model, fast_step=False, **settings)
    else:
        trainer = Run(name, {"beta": 0.1}).trainer(
            ours, tmp_path, model=model, options={"fast_step": False}, **settings
        )
    trainer.train()
    assert [layer.gradient_checkpointing for layer in model.get_base_model().model.layers] == [True, False]


@pytest.mark.parametrize(("name", "lora"), [("GRPO", False), ("RLOO", True)])
def test_dropout_clips_no_token_on_policy(start, name, lora):
    model = load_model(start, attention_dropout=0.3)
    model = disturb(with_adapter(model, lora_dropout=0.3)) if lora else model
    trainer = Run(name).train(ours, start, model=model, learning_rate=0.0, num_iterations=2, epsilon=1e-3)
    assert logged(trainer, "clip_ratio/region_mean") == [0, 0]
    assert model.config.attention_dropout == 0.3

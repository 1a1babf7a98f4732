"""The reference is the policy as training began, however that came to be."""

import copy
import sys

import pytest
import torch
from datasets import load_from_disk
from peft import IA3Config, LoHaConfig, LoraConfig, PrefixTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

from tests.trl.support import (
    assert_close,
    disturb,
    logged,
    make_model,
    make_pairs,
    make_trainer,
    outcome,
    sequence_logps,
    train,
    train_from_full_logits,
    weights,
    with_adapter,
)


def resized(model):
    model.resize_token_embeddings(70, mean_resizing=False)
    return model


def with_a_wrapped_layer(model):
    """A deep copy's layer would go on calling this one."""
    mlp = model.model.layers[0].mlp
    forward = mlp.forward
    mlp.forward = lambda hidden: 2 * forward(hidden)
    return model


def with_two_adapters(model):
    model = with_adapter(model, "first")
    model.add_adapter("second", LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"]))
    model.base_model.set_adapter(["first", "second"])
    return disturb(model)


def with_a_native_adapter(model):
    model.add_adapter(LoraConfig(target_modules=["q_proj"]))
    return disturb(model)


HISTORIES = {
    "edited": disturb,
    "resized": resized,
    "merged": lambda model: disturb(with_adapter(model)).merge_and_unload().requires_grad_(True),
    "wrapped_layer": with_a_wrapped_layer,
    "adapter_named_ref": lambda model: disturb(with_adapter(model, "ref")),
    "two_adapters": with_two_adapters,
    "native_adapter": with_a_native_adapter,
    "trained_modules_to_save": lambda model: disturb(with_adapter(model, "sft", modules_to_save=["lm_head"])),
    "dora": lambda model: with_adapter(model, use_dora=True, modules_to_save=["lm_head"]),
    "pissa": lambda model: with_adapter(model, init_lora_weights="pissa"),
    "trained_biases": lambda model: with_adapter(model, bias="all"),
    "embedding": lambda model: disturb(with_adapter(model, target_modules=["embed_tokens"])),
    "ia3": lambda model: disturb(get_peft_model(model, IA3Config(task_type="CAUSAL_LM"))),
}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    make_model(attention_bias=True, num_hidden_layers=1).save_pretrained(
        model_directory := tmp_path_factory.mktemp("model")
    )
    return model_directory


@pytest.mark.parametrize("history", HISTORIES)
def test_the_reference_is_the_policy_as_it_began(tmp_path, model_directory, history):
    def build():
        torch.manual_seed(0)
        return HISTORIES[history](AutoModelForCausalLM.from_pretrained(model_directory))

    trainer, pairs = train(tmp_path, build()), make_pairs(3)
    scores = trainer.score(pairs)
    assert logged(trainer, "rewards/chosen")[0] == 0 != logged(trainer, "rewards/chosen")[1]
    with torch.no_grad():
        expected = sequence_logps(build().eval(), pairs)[0].tolist()
    assert_close([*scores["ref_chosen_logps"], *scores["ref_rejected_logps"]], expected)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), {"gradient_checkpointing": False}),
        (LoraConfig(init_lora_weights=False, lora_dropout=0.5), {"bf16": True}),
        (LoHaConfig(target_modules=["v_proj"], init_weights=False, rank_dropout=0.5, module_dropout=0.5), {}),
    ],
    ids=["prefix", "random_lora", "loha_dropout"],
)
def test_an_adapter_that_the_trainer_adds(tmp_path, config, settings):
    trainer = train(tmp_path, make_model(), trainer_options={"peft_config": config}, **settings)
    assert logged(trainer, "rewards/chosen")[0] == 0 != logged(trainer, "rewards/chosen")[1]


@pytest.mark.parametrize("is_trained", [False, True])
def test_weights_that_are_unfrozen_after_the_trainer_is_made(tmp_path, is_trained):
    model, pairs = with_adapter(make_model()), make_pairs(3)
    trainer = make_trainer(tmp_path, disturb(model) if is_trained else model, max_steps=1)
    expected = trainer.score(pairs)["ref_chosen_logps"][:]
    model.get_output_embeddings().requires_grad_(True)
    trainer.train()
    assert not torch.equal(model.get_output_embeddings().weight, make_model().lm_head.weight)
    assert_close(trainer.score(pairs)["ref_chosen_logps"][:], expected)


@pytest.mark.parametrize("reference", ["copied", "given", "precomputed"])
def test_the_reference_gets_ligers_layers_too(tmp_path, monkeypatch, reference):
    def apply_liger_kernel(model, settings):
        """Its kernels need a GPU. This stand-in changes the result by more than their rounding does."""
        assert settings["fused_linear_cross_entropy"] is False
        model.model.norm.variance_epsilon = 0.1

    for module in ("transformers.trainer", "rpo_kernels.trl.fused.mixin"):
        monkeypatch.setattr(f"{module}.apply_liger_kernel", apply_liger_kernel)
    settings = {"use_liger_kernel": True, "precompute_ref_log_probs": reference == "precomputed", "max_steps": 1}
    with pytest.warns(FutureWarning, match="use_liger_kernel"):
        trainer = train(tmp_path, make_model(), make_model() if reference == "given" else None, **settings)
    assert_close(logged(trainer, "rewards/chosen"), [0.0])


def test_a_new_lora_adapter_is_not_copied(tmp_path):
    trainer = make_trainer(tmp_path, with_adapter(make_model(), "new", modules_to_save=["lm_head"]))
    assert trainer.ref_model is None and not trainer._reference.start_weights
    assert list(trainer.model.peft_config) == ["new"]


def test_a_synced_reference_of_a_model_that_another_trainer_has_had(tmp_path):
    settings = {"sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 3}
    model = make_trainer(tmp_path, make_model(tie_word_embeddings=True)).model
    expected = train(tmp_path, make_model(tie_word_embeddings=True), **settings)
    assert_close(outcome(train(tmp_path, model, **settings)), outcome(expected))
    with pytest.raises(ValueError, match=r"layers\.0\.mlp has a replaced forward"):
        make_trainer(tmp_path, with_a_wrapped_layer(make_model()), **settings)


@pytest.mark.parametrize(
    ("model_type", "rates", "sizes"),
    [
        ("llama", {"attention_dropout": 0.5}, {}),
        ("starcoder2", {"residual_dropout": 0.5, "embedding_dropout": 0.5}, {}),
        ("opt", {"dropout": 0.5, "layerdrop": 0.5}, {"ffn_dim": 48, "word_embed_proj_dim": 32}),
        ("falcon", {"attention_dropout": 0.5, "hidden_dropout": 0.5}, {}),
        ("mixtral", {"router_jitter_noise": 0.5}, {"num_local_experts": 3, "router_aux_loss_coef": 0.0}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_dropout_is_off_and_the_config_is_saved_as_it_was(tmp_path, model_type, rates, sizes):
    model = make_model(model_type, **rates, **sizes)
    expected = train_from_full_logits(model, copy.deepcopy(model))
    assert_close(outcome(train(tmp_path, model)), expected)
    assert {name: getattr(model.config, name) for name in rates} == rates


@pytest.mark.parametrize("settings", [{"disable_dropout": False}, {"neftune_noise_alpha": 50.0}], ids=str)
def test_noise_that_was_asked_for_reaches_only_the_policy(tmp_path, settings):
    trainer = train(tmp_path, with_adapter(make_model(attention_dropout=0.8)), max_steps=1, **settings)
    policy, reward = logged(trainer, "logps/chosen")[0], logged(trainer, "rewards/chosen")[0]
    assert abs(reward) > 1e-3
    assert_close(policy - reward / trainer.beta, sequence_logps(make_model(), make_pairs())[0][:8].mean().item())


def test_the_cached_reference_is_used_only_while_it_is_right(tmp_path):
    make_pairs().save_to_disk(tmp_path / "pairs")

    def caches_after(model, **settings):
        pairs = load_from_disk(tmp_path / "pairs")
        settings |= {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 1}
        trainer = make_trainer(tmp_path, model, pairs=pairs, **settings)
        assert trainer.ref_model is None
        assert_close(trainer.score(trainer.train_dataset, batch_size=1)["rejected_rewards"][:], [0.0] * 8)
        return {file: file.stat().st_ino for file in tmp_path.glob("pairs/cache-reference-*")}

    first = caches_after(make_model())
    assert len(first) == 1 and caches_after(make_model()) == first
    # The first pair has 15 tokens, so max_length and the window change only later ones.
    for settings in ({"ld_alpha": 0.2}, {"max_length": 16}, {"bf16": True}):
        caches_after(make_model(), **settings)
    caches_after(with_a_wrapped_layer(make_model()))
    for window in (64, 15):
        caches_after(make_model("mistral", sliding_window=window))


@pytest.mark.parametrize("earlier", ["evaluate", "call"])
def test_four_bit_lora_trains_after_inference(tmp_path, earlier):
    pytest.importorskip("bitsandbytes")
    make_model(hidden_size=64, intermediate_size=64, num_hidden_layers=1).save_pretrained(tmp_path)

    def change(earlier):
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = with_adapter(AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config))
        if earlier == "call":
            with torch.no_grad():
                model.eval()(torch.tensor([[3, 4]]))
        trainer = make_trainer(tmp_path, model, max_steps=1)
        if earlier == "evaluate":
            trainer.evaluate(make_pairs(2))
        trainer.train()
        return torch.cat([value.flatten() for name, value in weights(model).items() if "lora_B" in name])

    expected = change(None)
    assert expected.any()
    # Repacking before the trainer had the model has rounded its scales to bfloat16.
    assert (change(earlier) - expected).norm() <= (0.05 if earlier == "call" else 0) * expected.norm()


def count_python_calls(function):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call")


@pytest.mark.parametrize("is_trained", [False, True])
def test_switching_to_the_reference_makes_no_call_for_each_layer(tmp_path, is_trained):
    def count_calls(layer_count):
        model = with_adapter(make_model(num_hidden_layers=layer_count))
        reference = make_trainer(tmp_path, disturb(model) if is_trained else model, disable_dropout=False)._reference

        def switch():
            with reference.activate():
                return model.base_model.model.model.layers[0].self_attn.q_proj.lora_B["default"].weight.data_ptr()

        assert switch() == switch()
        return count_python_calls(switch)

    assert count_calls(1) == count_calls(4)


def test_weights_that_a_callback_unfreezes(tmp_path):
    class Unfreeze(TrainerCallback):
        def on_step_begin(self, args, state, control, model, optimizer, **_):
            if state.global_step == 1:
                optimizer.param_groups[0]["params"].append(model.get_output_embeddings().weight.requires_grad_())

    trainer = train(tmp_path, with_adapter(make_model()), trainer_options={"callbacks": [Unfreeze()]})
    assert not torch.equal(trainer.model.get_output_embeddings().weight, make_model().lm_head.weight)
    expected = sequence_logps(make_model(), make_pairs(2))[0][:2].tolist()
    assert_close(trainer.score(make_pairs(2))["ref_chosen_logps"][:], expected)


REFERENCE_CHANGES = {
    "nothing": lambda model: None,
    "negated": lambda model: model.lm_head.weight.data.neg_(),
    "rows_permuted": lambda model: model.lm_head.weight.data.copy_(model.lm_head.weight.roll(1, dims=0)),
    "hook": lambda model: model.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output),
}


@pytest.mark.parametrize("change", REFERENCE_CHANGES)
def test_cache_over_epochs_follows_the_reference(tmp_path, monkeypatch, change):
    class Change(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                REFERENCE_CHANGES[change](trainer.ref_model)

    outcomes, steps = [], []
    for fast_step in (False, None):
        trainer = make_trainer(tmp_path, make_model(), max_steps=3, fast_step=fast_step, pairs=make_pairs(2))
        trainer.add_callback(Change())
        run_reference = trainer._run_reference
        steps.clear()
        monkeypatch.setattr(trainer, "_run_reference", lambda batch, run=run_reference: steps.append(1) or run(batch))
        trainer.train()
        outcomes.append(outcome(trainer))
    assert_close(*outcomes)
    assert len(steps) == (1 if change == "nothing" else 2)

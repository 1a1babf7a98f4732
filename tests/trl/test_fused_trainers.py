"""The SFT, KTO, GRPO and RLOO trainers give the updates and the logs of TRL's own."""

import itertools
import math

import pytest
import torch
import trl
from datasets import Dataset
from peft import PromptTuningConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import rpo_kernels.trl as ours
from rpo_kernels.hf import last_route
from rpo_kernels.trl.fast_step.splitters.recorded import RecordedRows
from rpo_kernels.trl.fast_step.splitters.responses import DIVISORS
from tests.test_docs import run_samples
from tests.trl.support import (
    SETTINGS,
    assert_close,
    assert_same_run,
    disturb,
    logged,
    make_model,
    make_tokenizer,
    make_trainer,
    weights,
    with_adapter,
)
from tests.trl.trainer_runs import SAMPLING, Run, examples, reward, save_start

NAMES = ("SFT", "KTO", "GRPO", "RLOO")
ACCUMULATED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
SAMPLED = {"temperature": 0.7, "beta": 0.1}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return save_start(tmp_path_factory.mktemp("start"))


def train_both(run, start, **options):
    trainer = run.train(ours, start, options=options)
    assert_same_run(trainer, run.train(trl, start))
    assert all(logged(trainer, "grad_norm"))
    return trainer


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", NAMES)
def test_each_trainer(start, name, lora):
    settings = (ACCUMULATED if lora else {}) | (SAMPLED if name in ("GRPO", "RLOO") else {})
    route = last_route(train_both(Run(name, settings, lora), start).model)
    assert route.head == "fused"
    assert (lora and name == "KTO") or (route.packed and route.positions < 0.8 * route.padded_positions)


OTHER_RUNS = {
    "sft, accumulated": Run("SFT", ACCUMULATED),
    "sft, dft": Run("SFT", ACCUMULATED | {"loss_type": "dft"}),
    "sft, packed by trl": Run("SFT", {"packing": True, "max_length": 32, "per_device_train_batch_size": 2}),
    "sft, padding free": Run("SFT", {"padding_free": True, "max_length": None}),
    "kto, accumulated": Run("KTO", ACCUMULATED),
    "kto, precomputed": Run("KTO", {"precompute_ref_log_probs": True}),
    "grpo, accumulated": Run("GRPO", ACCUMULATED | SAMPLED),
    "grpo, by sequence": Run("GRPO", ACCUMULATED | {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
    # No two tokens of one prompt may tie at the quantile, or rounding would decide which of them counts.
    "grpo, high entropy": Run("GRPO", ACCUMULATED | {"top_entropy_quantile": 0.15}),
    "grpo, truncated": Run("GRPO", ACCUMULATED | {"mask_truncated_completions": True}),
    "grpo, off policy": Run("GRPO", ACCUMULATED | {"steps_per_generation": 6, "num_iterations": 2, "max_steps": 4}),
    "grpo, float32 head": Run("GRPO", SAMPLED | {"cast_lm_head_to_fp32": True}),
    "rloo, accumulated": Run("RLOO", ACCUMULATED | SAMPLED),
    "rloo, twice an update": Run("RLOO", ACCUMULATED | {"steps_per_generation": 2}),
}


@pytest.mark.parametrize("case", OTHER_RUNS)
def test_other_settings(start, case):
    train_both(OTHER_RUNS[case], start)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_entropy_bonus(start, lora):
    settings = SAMPLED | ACCUMULATED
    adaptive = {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.1} if lora else {}
    trainer = train_both(Run("GRPO", settings | adaptive | {"entropy_coef": 0.5}, lora), start, tokens_per_pass=24)
    without = Run("GRPO", settings, lora).train(ours, start)
    assert abs(logged(trainer, "grad_norm")[-1] - logged(without, "grad_norm")[-1]) > 1e-4  # adaptive starts off


@pytest.mark.parametrize("loss_type", DIVISORS)
def test_rows_keep_their_weights_in_other_passes(start, loss_type):
    """Each update has two generations, whose prompts differ in width, and is cut into passes unlike its batches."""
    run = Run("GRPO", ACCUMULATED | SAMPLED | {"loss_type": loss_type, "steps_per_generation": 2, "max_steps": 1})
    train_both(run, start, tokens_per_pass=24)


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_prompt_runs_once_whatever_the_batch_size(start, name):
    def positions(**options):
        run = Run(name, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "max_steps": 1})
        prompts = Dataset.from_dict({"prompt": ["w1 " * 40, "w2 " * 40]})
        return last_route(run.train(ours, start, options={"train_dataset": prompts, **options}).model).positions

    assert 2 * 40 < positions() <= 2 * 40 + 8 * 5 + 1
    assert 40 < positions(tokens_per_pass=70) <= 40 + 4 * 5 + 1


@pytest.mark.parametrize(("name", "failures"), [("SFT", 1), ("GRPO", 1), ("GRPO", math.inf)])
def test_an_update_that_runs_out_of_memory_is_redone(start, monkeypatch, name, failures):
    """With no end of failures, the batches run as they are."""
    record, calls = RecordedRows.record, itertools.count()

    def record_and_fail(*args):
        outputs = record(*args)
        if 0 < next(calls) <= failures:
            raise torch.OutOfMemoryError
        return outputs

    monkeypatch.setattr(RecordedRows, "record", record_and_fail)
    settings = ACCUMULATED | ({"steps_per_generation": 2} if name == "GRPO" else {})
    train_both(Run(name, settings), start, tokens_per_pass=40)
    assert next(calls) > 2


@pytest.mark.parametrize("name", ["SFT", "RLOO"])
def test_evaluation_between_updates(start, name):
    run = Run(name, ACCUMULATED | {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4})
    options = {"eval_dataset": examples(name).take(2)}
    assert_same_run(run.train(ours, start, options=options), run.train(trl, start, options=options))


def test_without_the_fast_step(start):
    train_both(Run("GRPO", ACCUMULATED), start, fast_step=False)


def test_a_setting_of_the_config_is_refused_as_a_keyword(tmp_path):
    with pytest.raises(TypeError, match="fast_step is a setting of the RPOConfig"):
        make_trainer(tmp_path, make_model(), trainer_options={"fast_step": False})


@pytest.mark.parametrize("name", ["SFT", "GRPO"])
def test_router_loss(tmp_path, name):
    start = save_start(tmp_path, make_model("mixtral", num_experts_per_tok=2, num_local_experts=3))
    assert logged(train_both(Run(name, ACCUMULATED | {"router_aux_loss_coef": 0.5}), start), "aux_loss")[0] > 1


def test_padded_if_asked(start):
    assert not last_route(train_both(Run("KTO"), start, share_prompts=False).model).packed


def test_generation_is_untouched(start):
    run = Run("GRPO", SAMPLED)
    trainer, stock = run.train(ours, start), run.train(trl, start)
    assert list(trainer._logs["completion"]) == list(stock._logs["completion"])
    prompt = {"input_ids": torch.tensor([[0, 4, 5], [6, 7, 8]]), "attention_mask": torch.tensor([[0, 1, 1], [1, 1, 1]])}
    plain = AutoModelForCausalLM.from_pretrained(start)
    plain.load_state_dict(trainer.model.state_dict())
    sampled = [
        each.eval().generate(**prompt, max_new_tokens=4, output_logits=True, return_dict_in_generate=True).logits
        for each in (trainer.model, plain)
    ]
    assert all(map(torch.equal, *sampled))


def test_left_padding_takes_no_position_as_in_generation(tmp_path):
    """TRL gives it positions, so a model that learns its positions is scored on other ones than it sampled with."""
    config = AutoConfig.for_model("gpt2", vocab_size=64, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3)
    trainer = Run("GRPO").trainer(ours, save_start(tmp_path, AutoModelForCausalLM.from_config(config)))
    model, ids = trainer.model.eval(), torch.tensor([[0, 0, 4, 5, 6], [7, 8, 9, 10, 11]])
    logps = trainer._get_per_token_logps_and_entropies(model, ids, (ids > 0).long(), 2)[0]
    assert_close(logps[0], model(ids[:1, 2:]).logits[0].log_softmax(-1)[[0, 1], [5, 6]])


@pytest.mark.parametrize(("name", "settings"), [("KTO", {}), ("KTO", {"precompute_ref_log_probs": True}), ("GRPO", {})])
def test_the_reference_is_the_policy_as_it_was_handed_over(start, name, settings):
    model = disturb(AutoModelForCausalLM.from_pretrained(start, attention_dropout=0.5))
    trainer = Run(name, {"beta": 0.1, "disable_dropout": True} | settings).train(ours, start, model=model)
    first, second = logged(trainer, "kl" if name == "GRPO" else "rewards/chosen")
    assert abs(first) < 1e-7 < abs(second)


@pytest.mark.parametrize(
    ("earlier", "dtype", "precisions"),
    [(ours, torch.bfloat16, (False, False)), (trl, torch.float32, (True, False)), (trl, torch.float32, (False, True))],
    ids=["cast_buffers", "bf16_first", "bf16_second"],
)
def test_the_reference_of_a_model_that_an_earlier_trainer_has_trained(start, earlier, dtype, precisions):
    model = Run("SFT").train(earlier, start, model=make_model().to(dtype), bf16=precisions[0], max_steps=1).model
    trainer = Run("KTO").train(ours, start, model=model, bf16=precisions[1], max_steps=1)
    assert logged(trainer, "rewards/chosen") == [0]


@pytest.mark.parametrize("name", ["KTO", "GRPO"])
def test_a_trained_adapter_under_another_name_is_its_own_reference(start, name):
    model = disturb(with_adapter(make_model(), "sft", modules_to_save=["norm"]))
    trainer = Run(name, {"beta": 0.1}).train(ours, start, model=model)
    first, second = logged(trainer, "kl" if name == "GRPO" else "rewards/chosen")
    assert abs(first) < 1e-7 < abs(second)


def test_an_evaluation_before_training_has_the_references_precision(start):
    assert Run("KTO").trainer(ours, start, bf16=True).evaluate(examples("KTO"))["eval_rewards/chosen"] == 0


def test_the_count_of_tokens_goes_on_after_resuming(start):
    whole = Run("SFT").train(ours, start, save_strategy="steps", save_steps=1)
    resumed = Run("SFT").trainer(ours, start)
    resumed.train(resume_from_checkpoint=str(start / "output" / "checkpoint-1"))
    assert logged(resumed, "num_tokens") == logged(whole, "num_tokens")


def test_an_adapter_on_the_head_is_trained_or_refused(start):
    def model():
        return with_adapter(make_model(), target_modules=["lm_head"])

    trainer = Run("SFT").train(ours, start, model=model())
    assert trainer.model.get_output_embeddings().lora_B["default"].weight.any()
    with pytest.raises(ValueError, match="lm_head"):
        Run("GRPO", {"cast_lm_head_to_fp32": True}).trainer(ours, start, model=model())


@pytest.mark.parametrize("later", [trl, ours], ids=["trl", "ours"])
def test_a_trainer_takes_its_model_back_from_a_later_one(start, later):
    first = Run("SFT").trainer(ours, start)
    expected = first.evaluate(examples("SFT"))["eval_loss"]
    Run("GRPO", {"temperature": 0.5}).trainer(later, start, model=first.model)
    assert first.evaluate(examples("SFT"))["eval_loss"] == expected


class Halved(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        """A loss that is no sum over rows."""
        return super()._compute_loss(model, inputs) / inputs["completion_mask"].sum()


def test_someone_elses_subclass(start):
    class Fused(ours.FusedMixin, Halved):
        pass

    run = Run("GRPO", ACCUMULATED)
    trainer = run.train(ours, start, kind=Fused)
    assert last_route(trainer.model).head == "fused"
    assert_close(weights(trainer.model), weights(run.train(trl, start, kind=Halved).model))


class WithTools(trl.GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        """With what a tool call and vLLM's sampler would add."""
        batch = super()._generate_and_score_completions(inputs)
        ids = batch["completion_ids"]
        batch["tool_mask"] = (ids % 3 > 0).long()
        batch["sampling_mask"] = torch.stack([(ids + 7) % 64, ids, torch.full_like(ids, -1)], dim=-1)
        return batch


def test_tool_results_and_the_samplers_support_are_regrouped_too(start):
    run = Run("GRPO", ACCUMULATED | {"loss_type": "bnpo", "steps_per_generation": 2})
    trainer = run.train(ours, start, kind=type("Fused", (ours.FusedMixin, WithTools), {}))
    assert_same_run(trainer, run.train(trl, start, kind=WithTools))
    assert last_route(trainer.model).padded_positions > 8 * 6


@pytest.mark.parametrize("name", ["SFT", "KTO", "GRPO"])
def test_virtual_tokens(start, name):
    def train(package):
        model = get_peft_model(make_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
        return Run(name, {"max_steps": 1}).train(package, start, model=model)

    assert_same_run(train(ours), train(trl))


def test_a_trainer_without_trls_head_is_refused():
    with pytest.raises(TypeError, match="Fused is none of them"):
        type("Fused", (ours.FusedMixin, trl.RewardTrainer), {})(make_model())


def test_the_manuals_samples(start):
    settings = SETTINGS | SAMPLING | {"output_dir": str(start / "output"), "max_steps": 1}
    given = {"model": make_model(), "reward": reward, "prompts": examples("GRPO"), "tokenizer": make_tokenizer()}
    assert last_route(run_samples("docs/trainers.md", settings=settings, **given)["trainer"].model).packed


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="must come before GRPOTrainer"):
        type("Late", (Halved, ours.FusedMixin), {})

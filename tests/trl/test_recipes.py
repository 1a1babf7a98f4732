"""With eta > 0, RPOTrainer trains as a loop over the model's own full logits does."""

import copy
import math

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from rpo_kernels.hf import last_route
from tests.reference import relative_error
from tests.trl.support import (
    assert_close,
    logged,
    make_model,
    make_pairs,
    make_trainer,
    outcome,
    pairs_of_lengths,
    sequence_logps,
    train,
    train_from_full_logits,
    weights,
)

RECIPES = [
    {"sft_reduction": "sum", "eta": 0.005, "beta": 0.05},
    {"sft_reduction": "mean", "eta": 0.2, "beta": 0.5},
    {"sft_reduction": "token_mean", "eta": 1.0, "beta": 0.1},
]
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe["sft_reduction"])


def check_training(directory, model, ref_model, *, pairs=None, settings=None, **recipe):
    expected = train_from_full_logits(model, ref_model, pairs, **recipe)
    ref_model = None if hasattr(model, "peft_config") else ref_model
    trainer = train(directory, model, ref_model, pairs=pairs, **recipe, **settings or {})
    assert_close(outcome(trainer), expected)
    return trainer


@each_recipe
@pytest.mark.parametrize("batch_size", [8, 3, 1])  # 3 leaves a short last batch
def test_the_update_does_not_depend_on_accumulation(tmp_path, recipe, batch_size):
    settings = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": math.ceil(8 / batch_size)}
    check_training(tmp_path, make_model(), make_model(seed=1), settings=settings, **recipe)


@each_recipe
def test_evaluation_includes_the_sft_term(tmp_path, recipe):
    expected = train_from_full_logits(make_model(), make_model(seed=1), **recipe)
    trainer = make_trainer(tmp_path, make_model(), make_model(seed=1), per_device_eval_batch_size=3, **recipe)
    metrics = trainer.evaluate(make_pairs())
    assert_close([metrics["eval_loss"], metrics["eval_sft_loss"]], [expected["loss"][0], expected["sft_loss"][0]])


@pytest.mark.parametrize(
    ("model_type", "options", "packed"),
    [
        ("llama", {"tie_word_embeddings": True}, True),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, True),
        ("qwen3", {"head_dim": 8}, True),
        ("mistral", {"sliding_window": 4}, True),
        ("gemma2", {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 2.0}, True),
        ("gemma3_text", {"head_dim": 8, "sliding_window": 4}, True),
        ("phi3", {"sliding_window": 4}, True),
        ("gpt2", {}, True),
        ("cohere", {"logit_scale": 0.5}, True),
        ("granite", {"logits_scaling": 3.0}, True),
        ("phi", {}, True),
        ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 32, "logits_soft_cap": 0.5}, True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_family_trains_on_its_own_log_probabilities(tmp_path, model_type, options, packed):
    model, ref_model = (make_model(model_type, seed, **options) for seed in (0, 1))
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    check_training(tmp_path, model, ref_model, eta=0.5)
    assert last_route(model).packed == packed


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [1, 5, 9]},
    ],
    ids=["lora", "modules_to_save", "trainable_token_indices"],
)
def test_an_adapter_on_the_head_is_trained(tmp_path, options):
    base = make_model(tie_word_embeddings="trainable_token_indices" in options)
    model = get_peft_model(copy.deepcopy(base), LoraConfig(task_type="CAUSAL_LM", **options))
    before = weights(model.get_output_embeddings())
    check_training(tmp_path, model, base, eta=0.5)
    after = weights(model.get_output_embeddings())
    assert max((after[name] - before[name]).abs().max() for name in before) > 1e-4


class Int8Linear(torch.nn.Linear):
    """As in quantization libraries, a Linear whose `weight` is not the matrix that it applies."""

    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, bias=False)
        self.register_buffer("scale", linear.weight.detach().abs().amax(1, keepdim=True) / 127)
        self.weight = torch.nn.Parameter((linear.weight / self.scale).round().to(torch.int8), requires_grad=False)

    def forward(self, hidden):
        return hidden @ (self.weight * self.scale).T


def test_a_quantized_head(tmp_path):
    base = make_model()
    base.lm_head = Int8Linear(base.lm_head)
    model = get_peft_model(copy.deepcopy(base), LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"]))
    check_training(tmp_path, model, base, eta=0.5)


def test_prompt_tuning_scores_no_virtual_token(tmp_path):
    model = get_peft_model(make_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    check_training(tmp_path, model, copy.deepcopy(model), pairs=pairs_of_lengths([(0, 4, 2), (3, 2, 5)]), **RECIPES[1])


def test_under_torch_compile(tmp_path):
    settings = {"torch_compile": True, "torch_compile_backend": "eager"}
    check_training(tmp_path, make_model(), make_model(seed=1), settings=settings, eta=0.5)


def test_cached_reference_stays_frozen_and_keeps_the_batch_order(tmp_path):
    settings = {"per_device_train_batch_size": 2, "max_steps": 6}
    cached = train(tmp_path, make_model(), precompute_ref_log_probs=True, **settings)
    live = train(tmp_path, make_model(), make_model(), **settings)
    assert cached.ref_model is None
    assert_close(outcome(cached), outcome(live))
    columns = [*cached.train_dataset["ref_chosen_logps"], *cached.train_dataset["ref_rejected_logps"]]
    assert_close(columns, sequence_logps(make_model(), make_pairs())[0].tolist())


@each_recipe
def test_empty_responses_and_prompts(tmp_path, recipe):
    pairs = pairs_of_lengths([(3, 0, 4), (0, 0, 3), (0, 5, 0), (0, 0, 0), (7, 6, 9)])
    check_training(tmp_path, make_model(), make_model(seed=1), pairs=pairs, max_length=8, **recipe)


@each_recipe
def test_a_batch_without_a_scored_token(tmp_path, recipe):
    pairs = pairs_of_lengths([(0, 0, 0)] * 2)
    trainer = train(tmp_path, make_model(), make_model(seed=1), pairs=pairs, **recipe)
    assert_close(logged(trainer, "loss"), [math.log(2)] * 2)
    assert_close(weights(trainer.model), weights(make_model()))


@pytest.mark.parametrize("precompute", [False, True])
def test_mixed_precision_reaches_the_backbone_and_not_the_log_probabilities(tmp_path, precompute):
    model, ref_model, dtypes = make_model(), make_model(), {"policy": [], "reference": []}
    for name, each in (("policy", model), ("reference", ref_model)):
        layer = each.model.layers[0].mlp.up_proj
        layer.register_forward_hook(lambda _, __, output, name=name: dtypes[name].append(output.dtype))
    trainer = train(tmp_path, model, ref_model, bf16=True, precompute_ref_log_probs=precompute)
    assert dtypes["policy"][-1] == dtypes["reference"][-1] == torch.bfloat16
    assert logged(trainer, "rewards/chosen")[0] == pytest.approx(0, abs=1e-6)


def test_mixed_precision_trains_every_weight_from_the_first_step(tmp_path):
    start = weights(make_model())
    full, mixed = (
        weights(train(tmp_path, make_model(), make_model(), bf16=bf16, max_steps=1).model) for bf16 in (False, True)
    )
    for name in start:
        assert relative_error(mixed[name] - start[name], full[name] - start[name]) < 0.05, name

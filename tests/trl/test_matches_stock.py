"""With eta=0, RPOTrainer is DPOTrainer: the same losses, metrics and weights."""

import re

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig
from PIL import Image
from transformers import CLIPImageProcessor, LlavaConfig, LlavaForConditionalGeneration, LlavaProcessor
from trl import DPOConfig, DPOTrainer

from rpo_kernels.hf import last_route
from rpo_kernels.loss_types import LOSS_TYPES
from tests.trl.support import (
    assert_close,
    assert_same_run,
    logged,
    make_config,
    make_model,
    make_pairs,
    make_tokenizer,
    train,
    weights,
)

# TRL's help text is its only list of them.
TRL_LOSS_TYPES = re.findall(r"`'(\w+)'`", DPOConfig.__dataclass_fields__["loss_type"].metadata["help"])


def train_both(directory, build=make_model, *, with_ref_model=True, share_prompts=True, without=(), **settings):
    """Asserts that the two runs are the same, and returns ours."""

    def run(**own):
        ref_model = build(seed=1) if with_ref_model else None
        return train(directory, build(), ref_model, **{"per_device_train_batch_size": 4} | settings | own)

    ours = run(eta=0.0, share_prompts=share_prompts)
    assert_same_run(ours, run(kind=DPOTrainer), without)
    return ours


def test_all_of_trls_loss_types_are_known():
    assert len(TRL_LOSS_TYPES) >= 16 and set(TRL_LOSS_TYPES) <= set(LOSS_TYPES)


@pytest.mark.parametrize("loss_type", TRL_LOSS_TYPES)
def test_each_loss_type(tmp_path, loss_type):
    # These two square their margin, and diverge at the usual rate.
    rate = {"learning_rate": 5e-4} if loss_type in ("ipo", "sppo_hard") else {}
    smoothing = 0.0 if loss_type == "sigmoid" else 0.1  # TRL has no conservative DPO.
    ours = train_both(tmp_path, loss_type=loss_type, label_smoothing=smoothing, max_steps=3, **rate)
    assert last_route(ours.model).packed and last_route(ours.ref_model).packed
    assert (weights(ours.model)["lm_head.weight"] - make_model().lm_head.weight).abs().max() > 1e-4


@pytest.mark.filterwarnings("ignore:.*keep_end")
@pytest.mark.parametrize(
    "settings",
    [
        {"use_weighting": True, "learning_rate": 10.0},
        {"ld_alpha": 0.5, "f_divergence_type": "js_divergence"},
        {"f_divergence_type": "forward_kl", "loss_type": ["sigmoid_norm", "udpo"], "beta": 1e-3, "max_length": 8},
        {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.9, "loss_type": "discopop"},
        {"ld_alpha": 0.3, "loss_type": ["sft", "aot", "sigmoid"], "label_smoothing": 0.2},
        {"loss_type": ["sigmoid_norm", "sft"], "max_length": 8, "truncation_mode": "keep_end"},
        {"precompute_ref_log_probs": True},
        {"sync_ref_model": True, "ref_model_sync_steps": 1},
        {"max_length": 8, "pad_to_multiple_of": 16},
        {"max_length": 8, "truncation_mode": "keep_end"},
        {"gradient_checkpointing": False},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_other_settings(tmp_path, settings):
    assert last_route(train_both(tmp_path, **settings).model).packed


def test_accumulation(tmp_path):
    # TRL averages these over each batch's tokens and then over the batches.
    per_token = ("entropy", "logits/chosen", "logits/rejected", "mean_token_accuracy")
    losses = {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.7, 0.3]}
    train_both(tmp_path, gradient_accumulation_steps=2, without=per_token, **losses)


@pytest.mark.parametrize("settings", [{"share_prompts": False}, {"neftune_noise_alpha": 5.0}], ids=["asked", "neftune"])
def test_padded_batches(tmp_path, settings):
    ours = train_both(tmp_path, **settings)
    assert not last_route(ours.model).packed
    assert last_route(ours.ref_model).packed == ours.args.share_prompts  # it gets no noise


@pytest.mark.filterwarnings("ignore:`return_outputs=True`")
def test_evaluation_and_the_logits_for_compute_metrics(tmp_path):
    def compute_metrics(prediction):
        return {"first_logit": float(prediction.predictions[:, 0].mean())}

    options = {"eval_dataset": make_pairs(8), "compute_metrics": compute_metrics}
    ours = train_both(tmp_path, trainer_options=options, eval_strategy="steps", eval_steps=1)
    assert len(logged(ours, "eval_first_logit")) == len(logged(ours, "eval_sft_loss")) == 2


def test_lora_with_the_adapter_disabled_as_reference(tmp_path):
    options = {"peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")}
    ours = train_both(tmp_path, with_ref_model=False, trainer_options=options)
    assert last_route(ours.model).packed
    assert logged(ours, "rewards/margins")[0] == 0 != logged(ours, "rewards/margins")[-1]


@pytest.mark.parametrize("method", [PromptTuningConfig, PrefixTuningConfig])
def test_virtual_tokens(tmp_path, method):
    options = {"peft_config": method(task_type="CAUSAL_LM", num_virtual_tokens=3)}
    # With a ref_model, because TRL's own reference would be the model without the virtual tokens.
    ours = train_both(tmp_path, trainer_options=options, gradient_checkpointing=False)
    assert logged(ours, "grad_norm")[0] > 0


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [("mixtral", {"num_local_experts": 4}), ("afmoe", {"num_experts": 4, "moe_intermediate_size": 16, "head_dim": 8})],
    ids=["own_loss", "router_logits_only"],
)
def test_router_loss(tmp_path, model_type, sizes):
    def build(seed=0):
        return make_model(model_type, seed, num_experts_per_tok=2, **sizes)

    ours = train_both(tmp_path, build, router_aux_loss_coef=0.5)
    assert last_route(ours.model).packed
    without = train_both(tmp_path, build, router_aux_loss_coef=0.0)
    assert logged(ours, "aux_loss")[0] > 1
    assert_close(logged(ours, "loss")[0], logged(without, "loss")[0] + 0.5 * logged(ours, "aux_loss")[0])


def test_a_config_that_asks_for_router_logits_is_packed_without_the_router_loss(tmp_path):
    def build(seed=0):
        return make_model("mixtral", seed, num_experts_per_tok=2, num_local_experts=3, output_router_logits=True)

    assert last_route(train_both(tmp_path, build, router_aux_loss_coef=0.0).model).packed


def test_images(tmp_path):
    def build(seed=0):
        torch.manual_seed(seed)
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        vision |= {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
        config = LlavaConfig(vision_config=vision, text_config=make_config(), image_token_index=2)
        return LlavaForConditionalGeneration(config)

    processor = LlavaProcessor(
        CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8),
        make_tokenizer(extra_special_tokens={"image_token": "<image>"}),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )

    def first_loss(colour):
        image, options = Image.new("RGB", (8, 8), colour), {"processing_class": processor}
        pairs = make_pairs(4).map(lambda pair: {"prompt": "<image>" + pair["prompt"], "image": image})
        ours = train_both(tmp_path, build, pairs=pairs, trainer_options=options)
        assert last_route(ours.model).packed
        from_columns = train(tmp_path, build(), pairs=ours.score(pairs), trainer_options=options)
        assert_close(logged(from_columns, "loss")[0] - logged(from_columns, "sft_loss")[0], logged(ours, "loss")[0])
        return logged(ours, "loss")[0]

    assert abs(first_loss("red") - first_loss("blue")) > 1e-4

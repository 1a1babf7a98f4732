"""A mixture of experts is packed, and its router loss is the padded batch's."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings

from rpo_kernels.hf import forward_logprobs, last_route, model_logprobs
from tests.hf.compare import assert_matches_own_logits, batch_on, flat, gradients_of
from tests.hf.trees import add_lora, assert_packed_equals_padded, draw_trees
from tests.reference import relative_error
from tests.small_models import enable_checkpointing, small_hybrid, small_model


def assert_router_loss_matches(model, batch, expected_model=None):
    """Compare with the model's own loss, for which transformers leaves hooks on `expected_model`."""
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")} | {"output_router_logits": True}
    expected_model = expected_model or model
    expected = expected_model(**inputs, use_cache=False).aux_loss
    expected_gradient = flat(gradients_of(expected_model, expected))
    actual = model_logprobs(model, **inputs, labels=batch["labels"]).aux_loss
    assert relative_error(actual, expected) < 1e-5
    assert relative_error(flat(gradients_of(model, actual)), expected_gradient) < 1e-5


@pytest.mark.parametrize(("model_type", "uses_lora"), [("qwen3_moe", False), ("qwen3_moe", True), ("gpt_oss", False)])
def test_random_prefix_trees(model_type, uses_lora):
    model = small_model(model_type, num_hidden_layers=2)
    if uses_lora:
        enable_checkpointing(model)
        model = add_lora(model, target_parameters=["experts.gate_up_proj", "experts.down_proj"])

    @settings(max_examples=5)
    @given(draw_trees())
    def check(batch):
        assert_packed_equals_padded(model, batch | {"output_router_logits": True})
        assert_router_loss_matches(model, batch)

    check()


@pytest.mark.parametrize("share_prompts", [True, False])
def test_a_config_may_request_the_router_loss(share_prompts):
    model, batch = small_model("mixtral", num_hidden_layers=2, output_router_logits=True), batch_on()
    tokens, outputs = forward_logprobs(model, model.forward, **batch, share_prompts=share_prompts)
    assert last_route(model).packed is share_prompts
    expected, is_real = model(**batch), batch["attention_mask"].flatten().bool()
    assert outputs.aux_loss == tokens.aux_loss
    torch.testing.assert_close(tokens.aux_loss, expected.aux_loss)
    for actual_logits, expected_logits in zip(outputs.router_logits, expected.router_logits, strict=True):
        torch.testing.assert_close(actual_logits[is_real], expected_logits[is_real])


def test_a_reference_call_runs_the_same_row():
    model = small_model("qwen3_moe", num_hidden_layers=1).bfloat16()
    policy = model_logprobs(model, **batch_on(), output_router_logits=True).logprobs
    route = last_route(model)
    with torch.no_grad():
        reference = model_logprobs(model, **batch_on())
    assert last_route(model) == route
    assert reference.aux_loss is None
    assert torch.equal(reference.logprobs, policy)


@pytest.mark.parametrize("share_prompts", [True, False])
def test_router_settings_without_experts(share_prompts):
    model = small_hybrid("granitemoehybrid", num_local_experts=0, num_experts_per_tok=0)
    options = {"share_prompts": share_prompts, "output_router_logits": True}
    assert_matches_own_logits(model, **options)
    assert model_logprobs(model, **batch_on(), **options).aux_loss == 0
    assert last_route(model).packed is share_prompts


def test_recorded_logits_are_freed_with_the_result():
    model = small_model("qwen3_moe", num_hidden_layers=1)
    enable_checkpointing(model)
    tokens, outputs = forward_logprobs(model, model.forward, **batch_on(), output_router_logits=True)
    assert last_route(model).packed
    layer = weakref.ref(model.model.layers[0])
    del model, tokens, outputs
    gc.collect()
    assert layer() is None


def test_an_adapter_on_a_linear_router_is_part_of_its_logits():
    model = add_lora(small_model("jamba", num_hidden_layers=2))
    inputs = batch_on() | {"output_router_logits": True}
    actual = model_logprobs(model, **inputs).aux_loss
    assert relative_error(actual, model.merge_and_unload()(**inputs, use_cache=False).aux_loss) < 1e-5

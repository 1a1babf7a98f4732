"""Hybrids, experts, Gemma 4 and vision-language models run through compiled layers, with few compilations."""

import copy
import inspect

import pytest
import torch
from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv

from rpo_kernels.hf import compile_model, model_logprobs
from rpo_kernels.hf.compiling import graphs
from tests.hf.compare import assert_matches_own_logits, batch_on
from tests.hf.compiling import Counting, TapeRecorder
from tests.hf.test_experts import assert_router_loss_matches
from tests.hf.test_mixers import requires_kernel_functions
from tests.hf.trees import add_lora
from tests.small_models import enable_checkpointing, small_hybrid, small_model, small_vision_model

requires_lfm2_keywords = pytest.mark.skipif(
    "kwargs" not in inspect.signature(Lfm2ShortConv.forward).parameters, reason="its mixer takes the general route"
)
BATCHES = [batch_on(), batch_on(lengths=[(9, 5, 31)] * 2, seed=1)]


@pytest.mark.parametrize(
    ("model_type", "graph_count"),
    [pytest.param("qwen3_5_text", 2, marks=requires_kernel_functions), ("jamba", 1), ("gemma4_text", 4)],
)
def test_each_kind_of_layer_compiles_once(model_type, graph_count):
    model, backend = small_hybrid(model_type), Counting()
    enable_checkpointing(model)
    compiler = compile_model(model := add_lora(model), backend=backend)
    for batch in BATCHES:
        assert_matches_own_logits(model, batch)
    with torch.no_grad(), model.disable_adapter():
        model_logprobs(model, **BATCHES[0])
    assert (compiler.description, backend.graphs) == ("compiled layers", graph_count)


def test_lora_on_experts_with_the_router_loss():
    model, backend = small_model("qwen3_moe", num_hidden_layers=2), Counting()
    enable_checkpointing(model)
    model = add_lora(model, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    compiler = compile_model(model, backend=backend)
    model_logprobs(model, **BATCHES[1], output_router_logits=True).aux_loss.backward()
    with torch.no_grad(), model.disable_adapter():
        reference = model_logprobs(model, **BATCHES[0]).logprobs
        torch.testing.assert_close(reference, model_logprobs(model, **BATCHES[0], share_prompts=False).logprobs)
    assert_router_loss_matches(model, BATCHES[0], expected_model=copy.deepcopy(model))
    assert (compiler.description, backend.graphs) == ("compiled layers", 1)


@pytest.mark.parametrize("model_type", [pytest.param("lfm2", marks=requires_lfm2_keywords), "qwen3_vl"])
def test_convolutions_and_text_on_a_vision_model_are_replayed(model_type, monkeypatch):
    monkeypatch.setattr(graphs, "Recorder", TapeRecorder)
    model = small_hybrid(model_type) if model_type == "lfm2" else small_vision_model(model_type)
    model_logprobs(model, **BATCHES[0])
    compiler = compile_model(model, cuda_graphs=True, backend=Counting())
    for batch in BATCHES:
        assert_matches_own_logits(model, batch)
    assert compiler.description == "compiled layers in CUDA graphs"
    assert compiler.graphs.replay_count == 1

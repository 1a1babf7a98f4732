"""Recurrent, convolutional and other token mixers give the padded result on a packed row."""

import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch.utils.checkpoint import checkpoint

from rpo_kernels.hf import last_route, model_logprobs, trust
from rpo_kernels.hf.mixers import scans
from tests.hf.compare import assert_matches_own_logits, batch_on, flat, gradients_of
from tests.hf.trees import add_lora, assert_packed_equals_padded, draw_trees, rows_to_batch
from tests.reference import relative_error
from tests.small_models import enable_checkpointing, own_logprobs, small_hybrid, small_model

requires_kernel_functions = pytest.mark.skipif(
    not hasattr(pytest.importorskip("transformers.models.mamba2.modeling_mamba2"), "mamba2_chunk_scan"),
    reason="this version of transformers has no functions for the fast route",
)


@pytest.mark.parametrize("uses_lora", [False, True], ids=["full", "checkpointed LoRA"])
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "falcon_h1", "lfm2", "jamba", "gemma4_text"])
def test_random_prefix_trees(model_type, uses_lora):
    model = small_hybrid(model_type)
    if uses_lora:
        enable_checkpointing(model)
        model = add_lora(model)

    @settings(max_examples=4)
    @given(draw_trees())
    def check(batch):
        assert_packed_equals_padded(model, batch)

    check()


@pytest.mark.parametrize("model_type", ["llama4_text", "roberta", "bart", "gpt_neox_japanese", "rwkv"])
def test_modules_with_their_own_attention_or_positions(model_type):
    model = small_model(model_type, num_hidden_layers=2)
    assert_matches_own_logits(model)
    assert last_route(model).packed, last_route(model).reason
    assert_matches_own_logits(model, rows_to_batch([([40] * 9, [41, 42]), ([40] * 3, [43])], left=True))
    assert "padded on the left" in last_route(model).reason


def test_sequences_of_very_different_lengths_run_in_separate_blocks():
    model, shapes = small_hybrid("minimax"), []
    batch = batch_on(lengths=[(150, 3, 4), *[(3, 2, 4)] * 4])

    def record_shape(_, args):
        shapes.append(args[0].shape[:2])

    trust(record_shape)
    model.model.layers[0].self_attn.qkv_proj.register_forward_pre_hook(record_shape)
    assert_packed_equals_padded(model, batch)
    assert len(shapes[-2:]) == 2
    assert sum(rows * length for rows, length in shapes[-2:]) < 0.5 * batch["input_ids"].numel()


@requires_kernel_functions
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "nemotron_h"])
def test_projections_stay_packed(model_type):
    model, shapes = small_hybrid(model_type), set()

    def record_shape(_, args):
        shapes.add(args[0].shape[:2])

    trust(record_shape)
    for name, module in model.named_modules():
        if "in_proj" in name or "out_proj" in name:
            module.register_forward_pre_hook(record_shape)
    model_logprobs(model, **batch_on())
    shapes.clear()
    model_logprobs(model, **batch_on())
    assert shapes == {(1, last_route(model).positions)}


@pytest.mark.parametrize("method", ["reentrant", "torch's wrapper"])
@pytest.mark.parametrize("model_type", ["lfm2", "minimax"])
def test_checkpointing_repeats_each_mixer_on_its_own_batch(model_type, method):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, batches = small_hybrid(model_type), (batch_on(), batch_on(lengths=[(4, 30, 31)], seed=1))
    if method == "reentrant":
        enable_checkpointing(model, use_reentrant=True)
    else:
        model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    expected = flat(gradients_of(model, torch.cat([own_logprobs(model, **batch).flatten() for batch in batches])))
    actual = torch.cat([model_logprobs(model, **batch).logprobs.flatten() for batch in batches])
    assert last_route(model).packed, last_route(model).reason
    assert relative_error(flat(gradients_of(model, actual)), expected) < 1e-5
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_checkpoint_that_would_miss_the_packed_row_runs_padded():
    model = small_hybrid("lfm2")
    model_logprobs(model, **batch_on())
    layer = model.model.layers[0]
    layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    assert_matches_own_logits(model)
    assert "torch.utils.checkpoint" in last_route(model).reason


def test_a_mixer_whose_gate_starts_at_zero_is_found():
    model = small_hybrid("lfm2")
    convolution = model.model.layers[0].conv.conv
    nn.init.zeros_(convolution.weight)
    model_logprobs(model, **batch_on())
    nn.init.normal_(convolution.weight)
    assert_packed_equals_padded(model, batch_on())


class CountingScale(nn.Module):
    def forward(self, hidden):
        return hidden * (1 + torch.arange(hidden.shape[1])[:, None] // 45)  # beyond the probe's length


class FaintShift(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, hidden):
        return hidden + 1e-3 * nn.functional.pad(hidden, (0, 0, self.shift, -self.shift))


@pytest.mark.parametrize(
    ("module", "reason"), [(CountingScale(), None), (FaintShift(1), None), (FaintShift(-1), "is not causal")]
)
def test_a_trusted_module_that_mixes_tokens(module, reason):
    model = small_model("llama", num_hidden_layers=1)
    model.model.norm = nn.Sequential(model.model.norm, module)
    trust(module)
    assert_matches_own_logits(model)
    assert last_route(model).packed if reason is None else reason in last_route(model).reason


@requires_kernel_functions
def test_a_convolution_that_is_replaced_after_the_check_is_noticed(monkeypatch):
    from transformers.models.qwen3_5 import modeling_qwen3_5

    model = small_hybrid("qwen3_5_text")
    model_logprobs(model, **batch_on())
    monkeypatch.setattr(modeling_qwen3_5, "causal_conv1d_fn", modeling_qwen3_5.causal_conv1d_fn.args[1])
    assert_matches_own_logits(model)
    assert "causal_conv1d_fn" in last_route(model).reason


def scan_tokens(query, key, value, g, beta=None, scale=None, use_qk_l2norm_in_kernel=False, **offsets):
    """Compute flash-linear-attention's gated delta rule, or without `beta` its simple GLA, one token at a time."""
    if use_qk_l2norm_in_kernel:
        query, key = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (query, key))
    outputs = []
    for start, end in itertools.pairwise(offsets["cu_seqlens"].tolist()):
        state = value.new_zeros(*key.shape[2:], value.shape[3])
        for index in range(start, end):
            state, update = state * g[0, index, :, None, None].exp(), value[0, index]
            if beta is not None:
                update = (update - torch.einsum("hk,hkv->hv", key[0, index], state)) * beta[0, index, :, None]
            state = state + key[0, index, :, :, None] * update[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", query[0, index], state))
    return torch.stack(outputs)[None] * (scale or query.shape[-1] ** -0.5), None


def ignore_offsets(*args, cu_seqlens, **kwargs):
    return scan_tokens(*args, cu_seqlens=cu_seqlens[[0, -1]], **kwargs)


def refuse_backward(*args, **kwargs):
    def refuse(_):
        raise RuntimeError("Triton is too old")

    output, _ = scan_tokens(*args, **kwargs)
    output.register_hook(refuse)
    return output, None


@requires_kernel_functions
@pytest.mark.parametrize(
    ("model_type", "kernel", "warning"),
    [
        ("qwen3_5_text", scan_tokens, None),
        ("nemotron_h", scan_tokens, None),
        ("nemotron_h", ignore_offsets, "relative error"),
        ("qwen3_5_text", refuse_backward, "Triton is too old"),
    ],
)
def test_a_variable_length_kernel_is_used_only_if_it_is_right(model_type, kernel, warning, monkeypatch, caplog):
    model, lengths = small_hybrid(model_type), []
    model_logprobs(model, **batch_on())

    def record_length(*args, **kwargs):
        lengths.append(args[0].shape[1])
        return kernel(*args, **kwargs)

    monkeypatch.setattr(scans, "import_kernel", lambda *_: record_length)
    for scan in scans._scans.values():
        monkeypatch.setattr(scan, "kernels", {})
    assert_packed_equals_padded(model, batch_on(lengths=[(9, 4, 7)]))
    assert lengths[1:] == ([] if warning else [12 + 15 + 1])
    assert warning in caplog.text if warning else "is not used" not in caplog.text

"""Each keyword of `model_logprobs` has its effect, or is refused."""

import peft
import pytest
import torch
from torch import nn

from rpo_kernels.hf import UnsupportedModelError, forward_logprobs, last_route, model_logprobs
from tests.hf.compare import assert_matches_own_logits, assert_same_result, batch_on
from tests.small_models import own_logprobs, small_hybrid, small_model


def flattened(batch):
    """The batch's real tokens as one row, and the offsets of its sequences."""
    is_real = batch["attention_mask"].bool()
    row = {name: batch[name][is_real][None] for name in ("input_ids", "labels")}
    return row, nn.functional.pad(is_real.sum(1).cumsum(0), (1, 0)), is_real


@pytest.mark.parametrize(
    ("model_type", "share_prompts", "packed"),
    [("mistral", True, True), ("opt", True, True), ("gpt2", False, False), ("lfm2", True, True), ("mpt", True, False)],
)
def test_sequences_that_cu_seqlens_marks_do_not_see_each_other(model_type, share_prompts, packed):
    model, batch = small_model(model_type), batch_on()
    row, offsets, is_real = flattened(batch)
    row["labels"][0, offsets[:-1]] = 7  # Nothing predicts a sequence's first token.
    offsets = torch.cat([offsets[:2], offsets[1:]]).int()  # with an empty one

    def actual():
        return model_logprobs(model, **row, cu_seqlens=offsets, share_prompts=share_prompts).logprobs[0]

    assert_same_result(model, actual, lambda: own_logprobs(model, **batch)[is_real])
    assert last_route(model).packed is packed


@pytest.mark.parametrize("hints", [False, True])
def test_rows_that_a_collator_packed_share_their_prompts(hints):
    model, batch = small_model("mistral"), batch_on()
    row, offsets, is_real = flattened(batch)
    row["position_ids"] = (batch["attention_mask"].cumsum(1) - 1)[is_real][None]
    row |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 48, "max_length_k": 48} if hints else {}
    expected = lambda: own_logprobs(model, **batch)[is_real]  # noqa: E731
    assert_same_result(model, lambda: model_logprobs(model, **row).logprobs[0], expected)
    assert last_route(model).positions < last_route(model).padded_positions - 30


@pytest.mark.parametrize("share_prompts", [True, False])
@pytest.mark.parametrize("model_type", ["bloom", "minimax"])
@pytest.mark.parametrize("marker", ["position_ids", "position_ids and a mask", "seq_idx", "cu_seq_lens_q"])
def test_sequences_that_a_collator_packed_do_not_see_each_other(marker, model_type, share_prompts):
    model = small_model("bloom", n_layer=1) if model_type == "bloom" else small_hybrid(model_type)
    batch = batch_on(lengths=[(5, 4, 7), (3, 10, 7)])  # Two sequences fill each row of 22 tokens.
    row, offsets, is_real = flattened(batch)
    markers = {
        "position_ids": (batch["attention_mask"].cumsum(1) - 1)[is_real],
        "seq_idx": torch.repeat_interleave(offsets.diff()),
        "cu_seq_lens_q": offsets,
    }
    name = marker.split()[0]
    row |= {name: markers[name]} | ({"attention_mask": torch.ones_like(row["labels"])} if "mask" in marker else {})
    rows = {name: value if name == "cu_seq_lens_q" else value.view(-1, 22) for name, value in row.items()}
    assert_same_result(
        model,
        lambda: model_logprobs(model, **rows, share_prompts=share_prompts).logprobs.flatten(),
        lambda: own_logprobs(model, **batch)[is_real],
    )


@pytest.mark.parametrize("offsets", [[0, 5], [1, 12], [0, 9, 3, 12], [[0, 12]]])
def test_bad_offsets_are_refused(offsets):
    ids = batch_on()["input_ids"][:1, :12]
    with pytest.raises(ValueError, match="cu_seqlens"):
        model_logprobs(small_model("llama"), input_ids=ids, labels=ids, cu_seqlens=torch.tensor(offsets))


@pytest.mark.parametrize("share_prompts", [True, False])
@pytest.mark.parametrize("with_labels", [True, False])
def test_shift_labels_take_the_place_of_labels(with_labels, share_prompts):
    model, batch = small_model("llama"), batch_on()
    expected = own_logprobs(model, **batch).roll(-1, 1)
    batch |= {"shift_labels": batch["labels"].roll(-1, 1), "labels": batch["input_ids"] if with_labels else None}
    for tokens in (
        model_logprobs(model, **batch, share_prompts=share_prompts),
        forward_logprobs(model, model.forward, **batch)[0],
    ):
        torch.testing.assert_close(tokens.logprobs.double(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "hint"),
    [("temprature", "temperature"), ("atention_mask", "attention_mask"), ("softcap", ""), ("pixel_values", "")],
)
def test_a_keyword_that_nothing_takes_is_refused(name, hint):
    model = peft.get_peft_model(small_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))
    with pytest.raises(TypeError, match=f"takes the keyword '{name}'.*{hint}"):
        model_logprobs(model, **batch_on(), **{name: 0.5})


def test_a_keyword_that_only_the_users_code_reads_reaches_it():
    def scale_attention(module, args, kwargs):
        return args, kwargs | {"hidden_states": kwargs["hidden_states"] * kwargs.get("gain", 1.0)}

    model = small_model("llama")
    model.model.layers[0].self_attn.register_forward_pre_hook(scale_attention, with_kwargs=True)
    assert_matches_own_logits(model, batch_on() | {"gain": 3.0})


def test_keywords_without_effect_do_not_stop_packing():
    model = small_model("llama")
    idle = {"logits_to_keep": 0, "num_items_in_batch": 5, "output_hidden_states": False, "inputs_embeds": None}
    assert_matches_own_logits(model, batch_on() | idle)
    assert last_route(model).packed


@pytest.mark.parametrize("settings", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_for_each_row_of_the_head_is_refused(settings):
    model = peft.get_peft_model(small_model("llama"), peft.LoraConfig(**settings)).eval()
    with pytest.raises(UnsupportedModelError, match="adapter_names"):
        model_logprobs(model, **batch_on(), adapter_names=["default", "__base__"] * 3)
    assert_matches_own_logits(model)


def test_a_wrapper_may_pass_the_token_ids_by_position():
    class Wrapper(nn.Sequential):
        def forward(self, input_ids, **keywords):
            return self[0](input_ids, **keywords)

    assert_matches_own_logits(Wrapper(small_model("llama", num_hidden_layers=1)))

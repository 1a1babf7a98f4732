"""Where a packed row would not be exact, the padded batch runs, and the reason is logged once."""

import peft
import pytest
import torch
import transformers
from packaging.version import Version
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from rpo_kernels.hf import last_route, model_logprobs, trust
from tests.hf.compare import assert_matches_own_logits, batch_on
from tests.small_models import pair_batch, small_model

# Older versions of RoFormer raise an error on a packed row, which the check finds first.
IS_RECENT = Version(transformers.__version__) >= Version("5.27")
ROFORMER_REASON = "RoFormerEncoder counts positions itself" if IS_RECENT else "RoFormer"


def assert_padded(model, reason, batch=None):
    assert_matches_own_logits(model, batch)
    assert not last_route(model).packed
    assert reason in last_route(model).reason


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("bloom", "BloomAttention reads the attention mask"),
        ("roformer", ROFORMER_REASON),
        ("mpt", "reads the attention mask"),
    ],
)
def test_architectures(model_type, reason):
    assert_padded(small_model(model_type), reason)


def test_faint_n_gram_embeddings_that_the_user_trusts():
    def add_bigrams(module, args, output):
        return output + 1e-5 * module.weight[nn.functional.pad(args[0], (1, -1))]

    model = small_model("llama")
    model.model.embed_tokens.register_forward_hook(add_bigrams)
    trust(add_bigrams)
    assert_padded(model, "Embedding mixes tokens outside attention")


def test_attention_that_the_user_registered(monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "own", lambda *a, **k: sdpa_attention_forward(*a, **k))
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "own", sdpa_mask)
    model = small_model("llama")
    assert_matches_own_logits(model)
    model.set_attn_implementation("own")
    assert_padded(model, "its attention runs")
    assert ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "inputs_embeds"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "the call has"),
        (
            peft.LoraConfig(
                task_type="CAUSAL_LM", target_modules=["v_proj"], alora_invocation_tokens=[40], init_lora_weights=False
            ),
            "its position in that row",
        ),
    ],
    ids=["prompt tuning", "prefix tuning", "activated LoRA"],
)
def test_adapters_that_depend_on_the_row(config, reason):
    batch = batch_on()
    batch["input_ids"][:, 2] = 40
    assert_padded(peft.get_peft_model(small_model("llama"), config), reason, batch)


def test_an_adapter_for_each_row():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(small_model("llama"), config).eval()
    assert_matches_own_logits(model, batch_on() | {"adapter_names": ["default", "__base__"] * 3})
    assert not last_route(model).packed


def test_padding_inside_a_row_sends_only_that_batch_to_the_padded_path():
    model, batch = small_model("mistral"), batch_on()
    batch["attention_mask"][0, 5:9] = 0
    assert_padded(model, "padding inside a row", batch)
    assert_matches_own_logits(model)
    assert last_route(model).packed


def test_positions_that_jump():
    ids = batch_on()["input_ids"][:2, :12]
    batch = {"input_ids": ids, "labels": ids, "position_ids": (torch.arange(12) % 7 + 2).expand(2, -1)}
    assert_padded(small_model("llama"), "position_ids jump", batch)


def test_an_argument_that_is_false_still_counts():
    assert_padded(small_model("llama"), "the call has is_causal", batch_on() | {"is_causal": False})


def test_the_reason_is_logged_once_and_not_at_all_when_sharing_is_off(caplog):
    model = small_model("mpt")
    model_logprobs(model, **batch_on(), share_prompts=False)
    assert not [record for record in caplog.records if record.name == "rpo_kernels.hf"]
    for _ in range(2):
        model_logprobs(model, **batch_on())
    (record,) = (record for record in caplog.records if record.name == "rpo_kernels.hf")
    assert last_route(model).reason in record.getMessage()


@pytest.mark.parametrize(("prompt", "packed"), [(2, False), (20, True)])
def test_equal_lengths_are_packed_only_for_a_prompt_worth_sharing(prompt, packed):
    model = small_model("llama")
    model_logprobs(model, **pair_batch([(prompt, 100, 100)] * 2))
    assert last_route(model).packed is packed

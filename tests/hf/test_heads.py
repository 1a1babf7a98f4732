"""Every kind of head and transform gives the model's own log-probabilities and gradients, or a clear error."""

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING

from rpo_kernels.hf import UnsupportedModelError, last_route, model_logprobs, trust
from rpo_kernels.logprobs import STATS
from tests.hf.compare import (
    SMALL_CHUNKS,
    assert_matches_own_logits,
    assert_same_result,
    batch_on,
    gradients_of,
    routed,
    with_transform,
)
from tests.hf.sweep import check_type
from tests.reference import reference_tokens
from tests.small_models import VOCAB_SIZE, enlarge_logits, own_logprobs, small_config, small_model


@pytest.mark.parametrize(
    ("model_type", "head", "packed"),
    [
        ("llama", "fused", True),
        ("phi", "fused", True),  # a bias
        ("bert", "fused", True),  # layers between the backbone and the head
        ("mixtral", "fused", True),
        ("gpt_oss", "fused", True),  # attention sinks
        ("deepseek_v3", "fused", True),  # values narrower than keys
        ("gemma3", "fused", True),  # a vision-language model
        ("qwen2_vl", "fused", True),  # positions with three axes
        ("recurrent_gemma", "fused", True),
        ("deepseek_v32", "fused", True),  # sparse attention, whose keys tie
        ("bloom", "fused", False),
        ("chameleon", "replayed", True),  # bans its image tokens
    ],
)
def test_one_model_of_each_kind(model_type, head, packed):
    if model_type not in CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    outcome = check_type(model_type)
    assert outcome[:3] == ("matches", head, packed), outcome.note


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 30.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 7.0}),
        ("recurrent_gemma", {"logits_soft_cap": 20.0}),
    ],
)
def test_a_models_own_transform_is_fused(model_type, settings):
    model = small_model(model_type, **settings)
    enlarge_logits(model, batch_on()["input_ids"])
    assert_matches_own_logits(model)
    assert last_route(model).head == "fused"


TRANSFORMS = {
    "cap, then scale": (lambda _, logits: 1.7 * torch.tanh(logits / 9), "fused"),
    "in place": (lambda _, logits: logits.mul_(0.3), "fused"),
    "padded vocabulary": (lambda _, logits: logits[..., :VOCAB_SIZE], "fused"),
    "clamp that no real logit reaches": (lambda _, logits: logits.clamp(max=500), "replayed"),
    "clamp": (lambda _, logits: logits.clamp(-25, 25), "replayed"),
    "negated": (lambda _, logits: -logits, "replayed"),
    "reordered": (lambda _, logits: logits.flip(-1), "replayed"),
    "a bias that starts at zero": (lambda model, logits: logits + model.offset, "replayed"),
}


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_any_transform(kind):
    transform, route = TRANSFORMS[kind]
    model = with_transform(transform, vocab_size=VOCAB_SIZE + 8)
    model.offset = nn.Parameter(torch.zeros(VOCAB_SIZE + 8))
    enlarge_logits(model, batch_on()["input_ids"])
    assert_matches_own_logits(model, **SMALL_CHUNKS)
    assert last_route(model).head == route


def test_a_change_after_the_first_call_is_followed():
    model = small_model("gemma2", num_hidden_layers=4, final_logit_softcapping=None)
    enlarge_logits(model, batch_on()["input_ids"])
    assert_matches_own_logits(model)
    model.config.final_logit_softcapping = 5.0
    assert_matches_own_logits(model)
    model.resize_token_embeddings(VOCAB_SIZE + 3, mean_resizing=False)
    assert_matches_own_logits(model)
    model.lm_head.register_forward_hook(lambda _, args, logits: logits + args[0][..., :1] * logits.roll(1, -1))
    assert_matches_own_logits(model)
    assert last_route(model).head == "full"


ADAPTERS = {
    "LoRA on the backbone": (peft.LoraConfig(target_modules=["q_proj"]), "fused"),
    "LoRA on the head": (peft.LoraConfig(target_modules=["q_proj", "lm_head"]), "chunked"),
    "modules_to_save": (peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]), "fused"),
    "trainable tokens": (peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[40, 41]), "chunked"),
}


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_no_adapter_is_bypassed(kind):
    config, route = ADAPTERS[kind]
    base = small_model("llama", tie_word_embeddings=kind == "trainable tokens")
    untouched = model_logprobs(base, **batch_on()).logprobs.detach()
    model = peft.get_peft_model(base, config)
    model_logprobs(model, **batch_on())  # learned while the adapter still does nothing
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    gradients = assert_matches_own_logits(model, **SMALL_CHUNKS)
    assert all(gradient.any() for gradient in gradients.values())
    assert last_route(model)[:3] == (route, True, None)
    with model.disable_adapter():
        torch.testing.assert_close(model_logprobs(model, **batch_on()).logprobs, untouched, rtol=0, atol=1e-5)


class Int8Parameter(nn.Parameter):
    pass


class Int8Linear(nn.Linear):
    """Shaped like bitsandbytes' layers: a subclass whose `weight` is not the matrix."""

    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, bias=False)
        self.register_buffer("scales", linear.weight.detach().abs().amax(1, keepdim=True) / 127)
        self.weight = Int8Parameter((linear.weight / self.scales).round().to(torch.int8), requires_grad=False)
        self.longest = 0

    def forward(self, hidden):
        assert self.training, "bitsandbytes would now repack its weight for inference"
        self.longest = max(self.longest, hidden.shape[:-1].numel())
        return hidden @ (self.weight * self.scales).T


def test_a_quantized_head_runs_on_bounded_chunks():
    model = small_model("llama")
    model.lm_head = Int8Linear(model.lm_head)
    trust(Int8Linear, Int8Parameter)
    model_logprobs(model, **batch_on(), **SMALL_CHUNKS).logprobs.sum().backward()
    assert last_route(model).head == "chunked"
    assert model.lm_head.longest <= 32
    assert_matches_own_logits(model, **SMALL_CHUNKS)


@pytest.mark.parametrize("route", ["fused", "chunked", "replayed"])
def test_options_mean_the_same_on_every_route(route):
    model, batch = routed(route), batch_on()
    hidden = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    labels = torch.where(batch["labels"] < 0, -1, batch["labels"])
    labels[0, 35] = model.lm_head(hidden)[0, 35].argmax()
    options = {"shift": False, "ignore_index": -1, "temperature": 0.7}
    tokens = model_logprobs(model, **batch | {"labels": labels}, **options, stats=STATS, **SMALL_CHUNKS)
    assert last_route(model).head == route
    weight = next(model.lm_head.parameters())
    exact = reference_tokens(hidden, weight, labels, **options)
    for name, expected in exact.items():
        torch.testing.assert_close(getattr(tokens, name).double(), expected.double(), rtol=0, atol=1e-5)
        assert getattr(tokens, name).requires_grad == (name in ("logprobs", "entropy"))
    leaves = (weight, model.model.norm.weight)
    found, expected = (torch.autograd.grad(entropy.sum(), leaves) for entropy in (tokens.entropy, exact["entropy"]))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("share_prompts", [True, False])
@pytest.mark.parametrize("route", ["fused", "chunked", "replayed"])
def test_a_batch_with_nothing_scored_gives_every_parameter_a_zero_gradient(route, share_prompts):
    model = routed(route)
    logprobs = model_logprobs(model, **batch_on(lengths=[(5, 0, 0)]), share_prompts=share_prompts).logprobs
    gradients = gradients_of(model, logprobs)
    assert logprobs.tolist() == [[0] * 5] * 2
    assert len(gradients) == sum(parameter.requires_grad for parameter in model.parameters())
    assert not any(gradient.any() for gradient in gradients.values())


def test_an_offloaded_head_is_fused():
    from accelerate import cpu_offload

    model, batch = small_model("llama"), batch_on()
    with torch.no_grad():
        expected = own_logprobs(model, **batch)
        cpu_offload(model, execution_device=torch.device("cpu"))
        actual = model_logprobs(model, **batch).logprobs
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-5)
    assert last_route(model)[:3] == ("fused", True, None)
    assert model.lm_head.weight.is_meta


def test_a_model_that_cannot_run_on_text_alone_is_learned_from_the_callers_batch():
    class NeedsTypes(transformers.GPT2LMHeadModel):
        def forward(self, *, token_type_ids, **kwargs):
            return super().forward(token_type_ids=token_type_ids, **kwargs)

    model, batch = NeedsTypes(small_config("gpt2")), batch_on()
    batch["token_type_ids"] = (batch["labels"] >= 0).long()
    assert_same_result(model, lambda: model_logprobs(model, **batch).logprobs, lambda: own_logprobs(model, **batch))
    assert last_route(model)[:2] == ("fused", False)


def reads_the_weight_itself():
    model = small_model("llama")
    unused = nn.Linear(64, VOCAB_SIZE)
    model.get_output_embeddings = lambda: unused
    return model


REFUSED = {
    "no lm-head": lambda: small_model("llama").model,
    "calls its lm-head module 0 times": reads_the_weight_itself,
    "not a function of the lm-head's input at that position": lambda: with_transform(
        lambda _, logits: logits.cumsum(1)
    ),
    "must be \\[rows, positions, H\\]": lambda: small_model("prophetnet"),
    "encoder-decoder": lambda: transformers.BartForConditionalGeneration(small_config("bart")),
    "not finite": lambda: with_transform(lambda _, logits: logits * torch.nan),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_cause_and_leaves_the_model_as_it_was(message):
    model = REFUSED[message]()

    def state():
        return [
            (sorted(vars(module)), module.training, len(module._forward_hooks), len(module._forward_pre_hooks))
            for module in model.modules()
        ]

    before = state()
    with pytest.raises(UnsupportedModelError, match=message):
        model_logprobs(model, **batch_on())
    assert state() == before
    assert torch.is_grad_enabled()

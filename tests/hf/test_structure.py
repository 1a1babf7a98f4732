"""Only a model made of known code is packed, and a change to that code is noticed."""

import functools

import peft
import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

from rpo_kernels.hf import UnsupportedModelError, last_route, model_logprobs, trust
from tests.hf.compare import assert_matches_own_logits, batch_on, gradients_of, with_transform
from tests.small_models import VOCAB_SIZE, small_model


def llama(**settings):
    return small_model("llama", num_hidden_layers=2, **settings)


def shifted(hidden):
    """Adds some of each token to the next."""
    return hidden + 0.3 * nn.functional.pad(hidden, (0, 0, 1, -1))


class Shift(nn.Module):
    def forward(self, hidden):
        return shifted(hidden)


def then_shifted(function):
    @functools.wraps(function)  # so that it claims to be transformers' own
    def wrapper(*args, **kwargs):
        return shifted(function(*args, **kwargs))

    return wrapper


def shifted_rope(rope):
    return lambda *args, **kwargs: [shifted(part) for part in rope(*args, **kwargs)]


def mlp_of(model):
    return model.model.layers[0].mlp


def as_function(module, function):
    del module.act_fn
    module.act_fn = function


CHANGES = {
    "a hook": lambda model, _: mlp_of(model).register_forward_hook(lambda _, __, output: shifted(output)),
    "a pre-hook": lambda model, _: mlp_of(model).register_forward_pre_hook(lambda _, args: shifted(args[0])),
    "a backward hook": lambda model, _: mlp_of(model).register_full_backward_hook(
        lambda _, grads, __: (shifted(grads[0]),)
    ),
    "a module": lambda model, _: setattr(mlp_of(model), "act_fn", Shift()),
    "a function for a module": lambda model, _: as_function(mlp_of(model), shifted),
    "torch's own function": lambda model, _: as_function(mlp_of(model), functools.partial(torch.cumsum, dim=1)),
    "a module's call": lambda model, _: setattr(mlp_of(model), "_call_impl", then_shifted(mlp_of(model)._call_impl)),
    "torch's activation": lambda _, patch: patch.setattr(nn.functional, "silu", then_shifted(nn.functional.silu)),
    "a forward": lambda model, _: setattr(mlp_of(model), "forward", then_shifted(mlp_of(model).forward)),
    "a decorated forward": lambda model, _: setattr(
        mlp_of(model), "forward", torch.enable_grad()(then_shifted(mlp_of(model).forward))
    ),
    "a class's forward": lambda _, patch: patch.setattr(
        modeling_llama.LlamaMLP, "forward", then_shifted(modeling_llama.LlamaMLP.forward)
    ),
    "a function of the model's file": lambda _, patch: patch.setattr(
        modeling_llama, "apply_rotary_pos_emb", shifted_rope(modeling_llama.apply_rotary_pos_emb)
    ),
    "torch's attention": lambda _, patch: patch.setattr(
        nn.functional, "scaled_dot_product_attention", then_shifted(nn.functional.scaled_dot_product_attention)
    ),
    "a hook on every module": lambda model, patch: patch.setitem(
        nn.modules.module._global_forward_hooks,
        -1,
        lambda module, _, output: shifted(output) if module is mlp_of(model) else None,
    ),
    "a setting of the attention": lambda model, _: setattr(model.config, "is_causal", False),
}
if hasattr(torch.jit, "trace"):  # Removed in torch 2.16.
    CHANGES["a traced module"] = lambda model, _: setattr(
        mlp_of(model), "act_fn", torch.jit.trace(Shift(), torch.ones(1, 2, 3))
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_is_noticed(change, monkeypatch):
    model = llama()
    model_logprobs(model, **batch_on())
    assert last_route(model).packed
    CHANGES[change](model, monkeypatch)
    assert_matches_own_logits(model)
    assert last_route(model).packed is (change == "torch's own function")  # which is known, and found to be a mixer


def test_a_registered_function_for_the_experts_is_noticed(monkeypatch):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    model = small_model("qwen3_moe", num_hidden_layers=1)
    model_logprobs(model, **batch_on())
    name = model.config._experts_implementation
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, name, then_shifted(ALL_EXPERTS_FUNCTIONS[name]))
    assert_matches_own_logits(model)
    assert "experts" in last_route(model).reason


def test_a_model_is_packed_again_when_the_hook_has_gone():
    model = llama()
    with mlp_of(model).register_forward_hook(lambda _, __, output: shifted(output)):
        model_logprobs(model, **batch_on())
    assert "model.layers.0.mlp runs" in last_route(model).reason
    assert_matches_own_logits(model)
    assert last_route(model).packed


def test_the_user_may_trust_code_which_then_sees_no_nan():
    class Gate(nn.Module):
        def forward(self, hidden):
            assert hidden.isfinite().all()
            return hidden.tanh()

    def double(_, __, output):
        return 2 * output

    model = llama()
    mlp_of(model).act_fn = Gate()
    mlp_of(model).register_forward_hook(double)
    for part, remaining in [("some.other.package", "double"), (double, "Gate"), (Gate, None)]:
        trust(part)
        assert_matches_own_logits(model)
        assert last_route(model).packed if remaining is None else remaining in last_route(model).reason
    with pytest.raises(TypeError, match="trust takes"):
        trust(3)


def test_context_parallelism_is_detected():
    from accelerate.big_modeling import _attach_context_parallel_hooks

    model, ids = llama(), batch_on()["input_ids"][:1].repeat(2, 1)
    _attach_context_parallel_hooks(model)
    model_logprobs(model, input_ids=ids, labels=ids.masked_fill(torch.arange(48) < 30, -100))
    assert "context or sequence parallelism" in last_route(model).reason


def test_neftune_is_detected():
    from transformers.integrations.neftune import neftune_post_forward_hook

    model = llama()
    model.model.embed_tokens.neftune_noise_alpha = 5.0
    model.model.embed_tokens.register_forward_hook(neftune_post_forward_hook)
    model_logprobs(model, **batch_on())
    assert "neftune" in last_route(model).reason


def with_adapter(config):
    model = peft.get_peft_model(llama(), config)
    with torch.no_grad():
        with model.disable_adapter():
            model_logprobs(model, **batch_on())  # while the adapter does nothing
        for parameter in model.parameters():
            parameter += parameter.requires_grad * 0.05 * torch.randn_like(parameter)
    return model


UP = {"target_modules": ["up_proj"]}
OTHER_METHODS = "LoHa LoKr OFT HRA Vera Road Delora Gralora Miss Shira FourierFT RandLora WaveFT"
ADAPTERS = {
    "LoRA": (lambda: peft.LoraConfig(target_modules=["up_proj", "embed_tokens"]), True),
    "DoRA": (lambda: peft.LoraConfig(**UP, use_dora=True), True),
    "IA3": (lambda: peft.IA3Config(**UP, feedforward_modules=["up_proj"]), True),
    **{name: (lambda name=name: getattr(peft, f"{name}Config")(**UP), True) for name in OTHER_METHODS.split()},
    "Lily, which averages over the batch": (lambda: peft.LilyConfig(**UP), False),
    "adaption prompt": (
        lambda: peft.AdaptionPromptConfig(adapter_layers=1, adapter_len=4, task_type="CAUSAL_LM"),
        False,
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ADAPTERS)
def test_peft_methods(name):
    config, packed = ADAPTERS[name]
    model = with_adapter(config())
    assert_matches_own_logits(model)
    assert last_route(model).packed is packed, last_route(model).reason


@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes_stays_packed(bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    llama().save_pretrained(tmp_path)
    quantized = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantized, device_map="cpu")
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), peft.LoraConfig(**UP)).train()
    logprobs = model_logprobs(model, **batch_on()).logprobs
    assert last_route(model).packed, last_route(model).reason
    assert any(gradient.any() for gradient in gradients_of(model, logprobs).values())
    torch.testing.assert_close(
        logprobs, model_logprobs(model, **batch_on(), share_prompts=False).logprobs, rtol=0, atol=0.02
    )


def test_ligers_layers_are_known(monkeypatch):
    """Its kernels need a GPU, so this asks the inspect_model alone."""
    liger = pytest.importorskip("liger_kernel.transformers")
    from rpo_kernels.hf.structure import inspect_model

    model = llama()
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
    liger.apply_liger_kernel_to_llama(model=model)
    assert "liger" in mlp_of(model).forward.__module__
    assert inspect_model(model, model.forward, model.lm_head).is_stock


def test_a_trainable_term_that_is_frozen_at_first():
    model = with_transform(lambda model, logits: logits + model.offset)
    model.offset = nn.Parameter(torch.zeros(VOCAB_SIZE), requires_grad=False)
    assert_matches_own_logits(model)
    model.offset.requires_grad_()
    assert "offset" in assert_matches_own_logits(model)


def test_a_trainable_term_after_a_first_call_in_inference_mode():
    model = with_transform(lambda model, logits: logits + model.offset)
    model.offset = nn.Parameter(torch.zeros(VOCAB_SIZE))
    with torch.inference_mode():
        model_logprobs(model, **batch_on())
    assert "offset" in assert_matches_own_logits(model)


def test_a_scale_that_only_the_users_code_knows_is_followed():
    scales = [1.0]
    model = llama()
    with model.lm_head.register_forward_hook(lambda _, __, logits: logits * scales[0]):
        for scales[0] in (1.0, 4.0):
            assert_matches_own_logits(model)
    assert_matches_own_logits(model)


def test_a_trusted_hook_that_changes_the_returned_logits_is_refused():
    def sharpen(_, __, outputs):
        outputs.logits = outputs.logits * 2

    model = llama()
    trust(sharpen)
    with model.register_forward_hook(sharpen), pytest.raises(UnsupportedModelError, match="changes the logits"):
        model_logprobs(model, **batch_on())


def test_switching_the_heads_adapter_before_the_backward_pass_is_refused():
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["lm_head"]))
    model.add_adapter("other", peft.LoraConfig(target_modules=["lm_head"]))
    logprobs = model_logprobs(model, **batch_on()).logprobs
    model.set_adapter("other")
    with pytest.raises(RuntimeError, match="adapter changed"):
        logprobs.sum().backward()


def test_a_head_that_begins_to_mix_positions_is_followed():
    class Gated(nn.Module):
        gate = 0.0

        def forward(self, hidden):
            return hidden + self.gate * shifted(hidden)

    model = llama()
    model.lm_head = nn.Sequential(Gated(), model.lm_head)
    assert_matches_own_logits(model)
    model.lm_head[0].gate = 1.0
    assert_matches_own_logits(model)


def test_a_weight_that_brings_its_own_matmul_is_noticed():
    class Smearing(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = nn.Parameter.__torch_function__(function, types, args, kwargs or {})
            return shifted(result) if function is nn.functional.linear else result

    model = llama()
    model_logprobs(model, **batch_on())
    mlp_of(model).up_proj.weight = Smearing(mlp_of(model).up_proj.weight.data)
    assert_matches_own_logits(model)
    assert "Smearing" in last_route(model).reason

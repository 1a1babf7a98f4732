"""`compile_model`: the same results through compiled layers, and eager layers where the results would differ."""

import copy
from contextlib import nullcontext

import pytest
import torch

from rpo_kernels.hf import compile_model, last_route, model_logprobs, trust
from tests.hf.compare import assert_matches_own_logits, batch_on, flat, gradients_of
from tests.hf.compiling import DEVICE, Counting, llama, with_lora
from tests.hf.test_no_trace import state_of
from tests.reference import relative_error
from tests.small_models import own_logprobs, small_model

VERIFICATION_CALLS = 2  # one for each layer
LENGTHS = [[(30, 18, 7), (3, 9, 40)], [(9, 5, 31)] * 3, [(4, 30, 2), (8, 2, 3), (7, 3, 9), (2, 2, 2)], [(64, 1, 1)]]


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
def test_one_compilation_serves_all_layers_and_lengths(checkpointing):
    model, backend = llama(), Counting()
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    before, call_count = state_of(model), len(LENGTHS) * 2 * (2 if checkpointing else 1) + VERIFICATION_CALLS
    compiler = compile_model(model, backend=backend)
    for lengths in LENGTHS:
        assert_matches_own_logits(model, batch_on(lengths=lengths))
    assert (backend.graphs, len(backend.calls)) == (1, call_count)
    assert compiler.description == "compiled layers"
    assert state_of(model) == before
    compiler.remove()
    assert_matches_own_logits(model)
    assert len(backend.calls) == call_count


@pytest.mark.parametrize("kind", ["a copy", "adapter off", "inference mode"])
def test_the_reference_runs_the_policys_own_graph(kind):
    model, backend = llama() if kind == "a copy" else with_lora(llama(), init_lora_weights=False), Counting()
    reference = copy.deepcopy(model).requires_grad_(False) if kind == "a copy" else model
    compile_model(model, reference=reference if kind == "a copy" else None, backend=backend)
    assert_matches_own_logits(model)
    no_gradient = torch.inference_mode() if kind == "inference mode" else torch.no_grad()
    with nullcontext() if kind == "a copy" else model.disable_adapter(), no_gradient:
        actual, expected = model_logprobs(reference, **batch_on()).logprobs, own_logprobs(reference, **batch_on())
    assert relative_error(actual, expected) < 1e-5
    assert not actual.requires_grad
    assert backend.calls == [1] * (4 + VERIFICATION_CALLS)


def test_inductor_gives_an_equal_reference_exactly_the_policys_values():
    torch.compiler.reset()
    model = with_lora(llama().bfloat16()).to(DEVICE)
    exact = copy.deepcopy(model).float()
    compiler = compile_model(model)
    batch = batch_on(DEVICE)
    logprobs = model_logprobs(model, **batch).logprobs
    with torch.no_grad(), model.disable_adapter():
        assert torch.equal(model_logprobs(model, **batch).logprobs, logprobs)
    assert compiler.description == "compiled layers"
    expected = flat(gradients_of(exact, own_logprobs(exact, **batch)))
    eager_error = relative_error(flat(gradients_of(model, own_logprobs(model, **batch))), expected)
    assert relative_error(flat(gradients_of(model, logprobs)), expected) < 1.25 * eager_error


def test_frozen_lower_layers_get_no_backward_pass():
    model = llama()
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)
    compile_model(model, backend=Counting())
    needs_gradient = []
    trust(note := lambda _, args: needs_gradient.append(args[0].requires_grad))
    model.model.layers[1].register_forward_pre_hook(note)
    assert_matches_own_logits(model)
    assert last_route(model).packed
    assert not any(needs_gradient)


@pytest.mark.parametrize("everywhere", [False, True])
def test_compiled_layers_run_a_trusted_hook(everywhere):
    model = llama()
    mlp = model.model.layers[1].mlp
    compiler = compile_model(model, backend=Counting())
    model_logprobs(model, **batch_on())
    trust(double := lambda module, _, output: 2 * output if module is mlp else None)
    with (torch.nn.modules.module.register_module_forward_hook if everywhere else mlp.register_forward_hook)(double):
        assert_matches_own_logits(model)
    assert last_route(model).packed
    assert compiler.description.startswith("eager layers" if everywhere else "compiled layers")


def test_a_merged_adapter_that_is_switched_off_leaves_the_base_model():
    model = with_lora(llama(), init_lora_weights=False)
    compiler = compile_model(model, backend=(backend := Counting()))
    model.merge_adapter()
    with torch.no_grad(), model.disable_adapter():
        assert relative_error(model_logprobs(model, **batch_on()).logprobs, own_logprobs(llama(), **batch_on())) < 1e-5
    assert not backend.calls
    assert compiler.description.startswith("eager layers, because PEFT unmerges")


def test_a_gradient_reaches_a_frozen_layers_other_inputs():
    model = llama().requires_grad_(False)
    model.model.rotary_emb.gain = torch.nn.Parameter(torch.ones(()))
    trust(scale := lambda rope, _, waves: tuple(rope.gain * wave for wave in waves))
    model.model.rotary_emb.register_forward_hook(scale)
    compile_model(model, backend=(backend := Counting()))
    assert_matches_own_logits(model)
    assert backend.calls


def test_layers_that_the_user_has_compiled_too():
    model = llama()
    model.model.layers[0].compile(backend="eager")
    compile_model(model, backend=(backend := Counting()))
    assert_matches_own_logits(model)
    assert backend.calls == [1] * (2 + VERIFICATION_CALLS)


def broken_backend(graph, inputs):
    raise RuntimeError("no C++ compiler")


def make_corrupting_backend(corrupt):
    return lambda graph, inputs: lambda *args: [corrupt(output) for output in graph(*args)]


def compile_corrupted(corrupt):
    compile_model(model := llama(), backend=make_corrupting_backend(corrupt))
    return model


FALLBACKS = {
    "differs from the eager one (the output": lambda: compile_corrupted(lambda output: output * 1.002),
    "the output has a relative error of nan": lambda: compile_corrupted(lambda output: output * torch.nan),
    "the input's gradient has": lambda: compile_corrupted(lambda output: output + 0.01 * (output - output.detach())),
    "do not compile": lambda: compile_model(model := llama(), backend=broken_backend) and model,
    "only plain LoRA": lambda: compile_model(model := with_lora(llama(), use_dora=True)) and model,
    "other parts than the policy's": lambda: compile_model(model := with_lora(llama()), reference=llama()) and model,
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_what_cannot_be_compiled_runs_eagerly_and_says_why_once(reason, caplog):
    torch.compiler.reset()
    model = FALLBACKS[reason]()
    model.gradient_checkpointing_enable()
    for _ in range(2):
        assert_matches_own_logits(model)
    (message,) = (record.getMessage() for record in caplog.records if record.name == "rpo_kernels.hf")
    assert "eager layers" in message
    assert reason in message


def test_a_corrupted_layer_is_detected_in_bfloat16():
    model = llama().bfloat16()
    compiler = compile_model(model, backend=make_corrupting_backend(lambda output: output.roll(1, dims=1)))
    actual = model_logprobs(model, **batch_on()).logprobs
    assert compiler.description.startswith("eager layers, because compiled layer 0 differs")
    assert torch.equal(actual, model_logprobs(llama().bfloat16(), **batch_on()).logprobs)


def test_dropout_is_no_mismatch():
    model = with_lora(llama(), init_lora_weights=False, lora_dropout=0.3).train()
    compiler = compile_model(model, backend=Counting())
    model_logprobs(model, **batch_on())
    assert compiler.description == "compiled layers"


def test_the_description_of_a_padded_model_is_eager():
    compiler = compile_model(model := small_model("bloom"), backend=Counting())
    assert compiler.description == "eager layers, because no packed row has run yet"
    model_logprobs(model, **batch_on())
    assert compiler.description == "eager layers, because the batch runs padded"


def test_layers_run_eagerly_where_torch_compile_is_disabled():
    compiler = compile_model(model := llama(), backend=Counting())
    with torch._dynamo.config.patch(disable=True):
        assert_matches_own_logits(model)
    assert compiler.description == "eager layers, because torch.compile is disabled"


class Float32Linear(torch.nn.Linear):
    def forward(self, hidden):
        with torch.autocast("cpu", enabled=False):
            output = super().forward(hidden.float())
        return output


def test_a_region_without_autocast_has_float32_gradients():
    trust(Float32Linear)
    model = small_model("llama", num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.down_proj = Float32Linear(mlp.down_proj.in_features, mlp.down_proj.out_features)
    compiler = compile_model(model, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        logprobs = model_logprobs(model, **batch_on()).logprobs
    logprobs.sum().backward()
    assert compiler.description == "compiled layers"
    assert not torch.equal(mlp.down_proj.weight.grad, mlp.down_proj.weight.grad.bfloat16().float())

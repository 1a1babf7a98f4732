"""Untrusted code that touches the logits gets the real ones, and code that does not keeps the fused head."""

import contextlib

import pytest
import torch
from torch import nn

from rpo_kernels.hf import forward_logprobs, last_route, model_logprobs
from tests.hf.compare import assert_matches_own_logits, batch_on
from tests.small_models import own_logprobs, small_model


def edit_logits(logits):
    """Scale one position of one row, beyond the length of any probe."""
    if logits.shape[1] <= 140:
        return logits
    scale = torch.ones(*logits.shape[:2], 1)
    scale[1, 140] = 9
    return logits * scale


def edit_outputs(outputs):
    outputs.logits = edit_logits(outputs.logits)
    return outputs


def wrap_forward(module, edit):
    forward = module.forward
    module.forward = lambda *args, **kwargs: edit(forward(*args, **kwargs))


class EditingWrapper(nn.Sequential):
    def forward(self, **inputs):
        return edit_outputs(self[0](**inputs))


EDITS = {
    "forward": lambda model: wrap_forward(model, edit_outputs),
    "head forward": lambda model: wrap_forward(model.lm_head, edit_logits),
    "head hook": lambda model: model.lm_head.register_forward_hook(lambda _, __, logits: edit_logits(logits)),
    "model hook": lambda model: model.register_forward_hook(lambda _, __, outputs: edit_outputs(outputs)),
    "global hook": lambda model: nn.modules.module.register_module_forward_hook(
        lambda module, _, output: edit_logits(output) if module is model.lm_head else None
    ),
    "wrapper": lambda model: contextlib.nullcontext(EditingWrapper(model)),
}


@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_at_any_position_is_followed(kind):
    model = small_model("llama", num_hidden_layers=1)
    model_logprobs(model, **batch_on())
    with EDITS[kind](model) or contextlib.nullcontext() as wrapper:
        assert_matches_own_logits(wrapper if kind == "wrapper" else model, batch_on(lengths=[(100, 50, 60)]))
    assert last_route(model).head == "full"


def test_a_trainers_call_follows_a_hook_on_every_module():
    model, batch = small_model("llama", num_hidden_layers=1), batch_on(lengths=[(100, 50, 60)])
    with EDITS["global hook"](model):
        actual, expected = forward_logprobs(model, model.forward, **batch)[0].logprobs, own_logprobs(model, **batch)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-5)


def test_an_edit_that_catches_the_guards_error_is_followed():
    def edit_quietly(outputs):
        with contextlib.suppress(Exception):
            edit_outputs(outputs)
        return outputs

    model = small_model("llama", num_hidden_layers=1)
    wrap_forward(model, edit_quietly)
    assert_matches_own_logits(model, batch_on(lengths=[(100, 50, 60)]))


def test_the_head_stays_fused_until_the_logits_are_accessed():
    model = small_model("llama", num_hidden_layers=1)
    wrap_forward(model, edit_outputs)
    assert_matches_own_logits(model)
    assert last_route(model).head == "fused"
    assert "its forward runs" in last_route(model).reason
    assert_matches_own_logits(model, batch_on(lengths=[(100, 50, 60)]))
    assert last_route(model).head == "full"

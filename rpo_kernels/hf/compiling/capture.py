"""Captures one decoder call, from token ids to the last hidden state, and verifies the first replay."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...checks import operand_dtype
from ...torch_compat import get_parameters
from ..wrappers import patch_item
from .gradients import GradientBuffers
from .layers import disable_autocast_cache
from .recorder import Recorder
from .verification import Results, assert_close, fork_rng, make_random_like, sample_values

_HIDDEN = "the last hidden state"


@dataclass(frozen=True)
class DecoderCall:
    decoder: nn.Module
    run: Callable[[bool], Any]  # through the compiled layers; the argument turns on checkpointing for all of them
    inputs: list[Tensor]  # these differ between calls, and have shapes that follow from the token count
    other_tensors: list[Tensor]  # these differ too and are not refreshed, so a graph must not read them


@dataclass
class Graph:
    inputs: list[Tensor]
    output_type: type
    staging: Tensor  # receives the hidden state from `replay_forward`, and gives its gradient to `replay_backward`
    replay_forward: Callable[[], None]
    replay_backward: Callable[[], None] | None = None
    weights: list[nn.Parameter] = field(default_factory=list)  # those that get a gradient
    gradients: list[Tensor] = field(default_factory=list)
    overrides: list[Tensor] = field(default_factory=list)  # see `Mode`


def capture_graph(
    call: DecoderCall,
    recorder: Recorder,
    gradients: GradientBuffers,
    get_staging: Callable[[Tensor], Tensor],
    *,
    is_first: bool,
) -> Graph:
    """Capture `call`, with a backward pass if it has a gradient. Raise if it cannot be captured or replays wrongly.

    The random state and the parameters' gradients are left as they were.
    """
    device = call.inputs[0].device
    named_weights = call.decoder.named_parameters() if torch.is_grad_enabled() else ()
    weights = {f"the gradient of {name}": weight for name, weight in named_weights if weight.requires_grad}
    with disable_autocast_cache(device):
        output_type, expected = recorder.run_warmup(partial(_compute_expected, call, weights), is_first=is_first)
        weights = {name: weight for name, weight in weights.items() if name in expected}
        staging, buffers = get_staging(expected[_HIDDEN]), gradients.get_buffers(weights.values())
        recorder.release_cache()
        with _patch_leaves(call.decoder, weights) as leaves, fork_rng(device):
            for leaf, buffer in zip(leaves.values(), buffers, strict=True):
                leaf.grad = buffer

            def run_forward() -> Tensor:
                hidden = call.run(False).last_hidden_state
                staging.copy_(hidden.detach())
                return hidden

            replay_forward, hidden = recorder.capture(run_forward)
            graph = Graph(call.inputs, output_type, staging, replay_forward, None, list(weights.values()), buffers)
            if weights:
                graph.replay_backward, _ = recorder.capture(partial(_run_backward, hidden, staging, leaves))
    with gradients.borrow(buffers), _zero_temporarily(call.other_tensors), fork_rng(device):
        staging.fill_(torch.nan)
        graph.replay_forward()
        actual = {_HIDDEN: staging.clone()}
        if graph.replay_backward is not None:
            staging.copy_(make_random_like(staging))
            graph.replay_backward()
        actual |= zip(weights, map(sample_values, buffers), strict=True)
    assert_close(actual, expected, operand_dtype(staging))
    return graph


def _compute_expected(call: DecoderCall, weights: dict[str, nn.Parameter]) -> tuple[type, Results]:
    """Run the compiled layers with checkpointing, and sample each gradient, so that little memory is needed."""
    gradients: Results = {}

    def sample_gradient(name: str, leaf: Any) -> None:
        gradients[name], leaf.grad = sample_values(leaf.grad), None

    with _patch_leaves(call.decoder, weights) as leaves, fork_rng(call.inputs[0].device):
        output = call.run(bool(weights))
        if list(output) != ["last_hidden_state"]:
            raise ValueError(f"its decoder returns more than the last hidden state: {', '.join(output)}")
        hidden = output.last_hidden_state
        for name, leaf in leaves.items():
            leaf.register_post_accumulate_grad_hook(partial(sample_gradient, name))
        if weights:
            _run_backward(hidden, make_random_like(hidden), leaves)
    return type(output), {_HIDDEN: hidden.detach(), **gradients}


def _run_backward(hidden: Tensor, grad_hidden: Tensor, leaves: dict[str, nn.Parameter]) -> None:
    with torch.autocast(hidden.device.type, enabled=False):
        torch.autograd.backward(hidden, grad_hidden, inputs=list(leaves.values()))


@contextmanager
def _patch_leaves(decoder: nn.Module, weights: dict[str, nn.Parameter]) -> Iterator[dict[str, nn.Parameter]]:
    """Put new leaves on the weights' memory. Their own autograd nodes belong to another stream, and may have hooks."""
    leaves = {weight: nn.Parameter(weight.detach()) for weight in weights.values()}
    with ExitStack() as stack:
        for module in decoder.modules() if leaves else ():
            for name, weight in list(get_parameters(module).items()):
                if weight in leaves:
                    stack.enter_context(patch_item(get_parameters(module), name, leaves[weight]))
        yield dict(zip(weights, leaves.values(), strict=True))


@contextmanager
def _zero_temporarily(tensors: list[Tensor]) -> Iterator[None]:
    """Make a replay that reads one of `tensors` fail its verification."""
    saved = [tensor.clone() for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.data.zero_()
        yield
    finally:
        for tensor, values in zip(tensors, saved, strict=True):
            tensor.data.copy_(values)

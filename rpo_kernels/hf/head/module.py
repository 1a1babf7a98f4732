"""Finding the lm-head, and stepping into its call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...torch_compat import get_parameters
from ..compat import get_forward_name
from ..errors import UnsupportedModelError
from ..wrappers import Forward, is_dtensor, patch_attribute


def find_head(model: PreTrainedModel) -> nn.Module:
    name = type(model).__name__
    if model.config.is_encoder_decoder:
        raise UnsupportedModelError(f"{name} is an encoder-decoder model, and only causal models are supported")
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Module):
        raise UnsupportedModelError(
            f"{name} has no lm-head (get_output_embeddings() gives none): load it with AutoModelForCausalLM "
            "or AutoModelForImageTextToText"
        )
    return head


def plain_linears(head: nn.Module) -> list[nn.Module]:
    """Return the modules of which one computes the whole head as `hidden @ weight.T + bias`, if any."""
    linears = [head]
    # PEFT's wrapper only picks a copy to call. FSDP makes a subclass of whatever it wraps.
    if any(kind.__name__ == "ModulesToSaveWrapper" for kind in type(head).__mro__):
        linears = [head.get_submodule("original_module"), *head.get_submodule("modules_to_save").children()]
    return linears if all(map(_is_plain_linear, linears)) else []


def _is_plain_linear(module: nn.Module) -> bool:
    if type(module).forward is not nn.Linear.forward:
        return False
    own = vars(module).get(get_forward_name(module))
    unpatched = own is None or getattr(own, "__func__", None) is nn.Linear.forward
    # transformers' tensor parallelism wraps the forward, but only to move data.
    moves_data = getattr(own, "__module__", "").endswith(".tensor_parallel")
    # A parametrized weight is not a parameter at all, and a quantized one is a tensor subclass.
    weight: Any = get_parameters(module).get("weight")
    stored = weight.to_local() if is_dtensor(weight) else weight
    return (unpatched or (moves_data and is_dtensor(weight))) and type(stored) in (Tensor, nn.Parameter)


@contextmanager
def patch_forward(modules: list[nn.Module], forward: Callable[..., Tensor]) -> Iterator[None]:
    """Make `modules` run `forward(module, its own forward, hidden, ...)` inside their hooks."""
    with ExitStack() as stack:
        for module in modules:
            name = get_forward_name(module)
            stack.enter_context(patch_attribute(module, name, partial(forward, module, getattr(module, name))))
        yield


@contextmanager
def patch_head_input(head: nn.Module, swap: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
    """Give the head and its hooks `swap(hidden)`. Yield the hidden states that the model gave it."""
    given: list[Tensor] = []

    def hook(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        given.append(args[0])
        return swap(args[0]), *args[1:]

    with head.register_forward_pre_hook(hook, prepend=True):
        yield given


@contextmanager
def patch_head_output(head: nn.Module) -> Iterator[list[Tensor]]:
    """Give the model the head's output with its whole vocabulary and in float32 at least. Yield it uncast."""
    outputs: list[Tensor] = []
    weights: list[Any] = []

    def record_weight(*_: object) -> None:
        weights.append(getattr(head, "weight", None))

    def complete(_: nn.Module, __: object, logits: Any) -> Tensor:
        if not isinstance(logits, Tensor):
            raise UnsupportedModelError(f"the lm-head returns a {type(logits).__name__}, not a tensor of logits")
        outputs.append(_gather_vocabulary(logits, weights.pop()))
        return promote_to_float32(outputs[-1])

    with head.register_forward_pre_hook(record_weight), head.register_forward_hook(complete):
        yield outputs


def _gather_vocabulary(logits: Any, weight: Any) -> Tensor:
    if not is_dtensor(logits) and is_dtensor(weight) and logits.shape[-1] != len(weight):
        from torch.distributed.tensor import DTensor, Shard

        shape = (*logits.shape[:-1], len(weight))
        stride = torch.empty(shape, device="meta").stride()
        logits = DTensor.from_local(logits, weight.device_mesh, [Shard(-1)], shape=torch.Size(shape), stride=stride)
    return logits.full_tensor() if is_dtensor(logits) else logits


def call_in_float32(head: Any, own_forward: Forward, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run the head in float32. A forward that was patched onto it, as TRL's is, casts the weights itself."""
    with torch.autocast(hidden.device.type, enabled=False):
        if getattr(own_forward, "__func__", None) is nn.Linear.forward:
            bias = None if head.bias is None else head.bias.float()
            return nn.functional.linear(hidden.float(), head.weight.float(), bias)
        if inspect.ismethod(own_forward) and any(weight.dtype != torch.float32 for weight in head.parameters()):
            raise UnsupportedModelError(
                f"float32_head needs a plain linear lm-head, or a {type(head).__name__} whose weights are float32"
            )
        return own_forward(hidden.float(), *args, **kwargs)


def promote_to_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def get_only_call(calls: list[Any]) -> Any:
    """Return what was recorded in the head's one call."""
    if len(calls) != 1:
        raise UnsupportedModelError(
            f"the model's forward calls its lm-head module {len(calls)} times, and exactly one call is needed"
        )
    return calls[0]

"""All that this package takes from transformers, PEFT and accelerate beyond their documented interfaces.

Checked on transformers 5.8 to 5.27, PEFT 0.22 and accelerate 1.16. Where a later release no longer goes through these
names, the start-up check finds that a packed row does not reproduce the padded result, and batches run padded.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils, modeling_utils
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ..torch_compat import get_parameters
from .errors import NotPackableError
from .wrappers import patch_attribute, patch_item

ADAPTER_SWITCH = "_disable_adapters"  # which each of PEFT's layers reads in its forward
ACTIVE_ADAPTER = "_active_adapter"
CHECKPOINT_FLAG = "gradient_checkpointing"
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
CHECKPOINT_FUNCTION_NAMES = (CHECKPOINT_FUNCTION, "checkpoint_fn")  # transformers', and torch's wrapper's
EXPERTS_MODULE = "transformers.integrations.moe"

# For the function that makes a mask function, its kind and the closure variables that may hold its parameter.
_MASK_FACTORIES = {
    "and_masks": ("and", ["mask_functions"]),
    "or_masks": ("or", ["mask_functions"]),
    "sliding_window_overlay": ("window", ["sliding_window"]),
    "chunked_overlay": ("chunk", ["chunk_size"]),
    "blockwise_overlay": ("block", ["block_sequence_ids"]),
    "token_type_ids_mask_function": ("block", ["group_ids", "image_group_ids"]),  # Gemma's own, in transformers 5.8
}
_ROUTER_LOSS_PARAMETERS = ["gate_logits", "num_experts", "top_k", "attention_mask"]


def get_attention_name(model: PreTrainedModel) -> str:
    """Return the implementation's name, such as "sdpa" or "eager"."""
    return model.config.get_text_config()._attn_implementation


def get_attention_functions(model: PreTrainedModel) -> tuple[object, object]:
    """Return the attention and mask functions. The first is None for eager attention, which each model defines."""
    name = get_attention_name(model)
    return modeling_utils.ALL_ATTENTION_FUNCTIONS.get(name), AttentionMaskInterface._global_mapping.get(name)


def get_experts_function(model: PreTrainedModel) -> object:
    """Return the function that runs a mixture's experts, or None if the model defines it."""
    return ALL_EXPERTS_FUNCTIONS.get(model.config.get_text_config()._experts_implementation)


@functools.cache
def intercept_attention(attend: Callable[..., Any], build_mask: Callable[..., Any]) -> None:
    """Make every model call `attend(name, function, ...)` and `build_mask(function, ...)`.

    `function` is the one that it would have called. The documented way, a name in the model's config, would not do:
    checkpointing repeats a layer after the call is over, and the name would have to stay on the model until then.
    """
    if not hasattr(AttentionInterface, "get_interface"):
        raise NotPackableError("this version of transformers picks its attention function in a way that is not known")
    find_attention, find_mask = AttentionInterface.get_interface, AttentionMaskInterface.__getitem__

    def get_interface(self: AttentionInterface, attn_implementation: str, default: Callable[..., Any]) -> Any:
        return functools.partial(attend, attn_implementation, find_attention(self, attn_implementation, default))

    def get_mask_function(self: AttentionMaskInterface, name: str) -> Any:
        return functools.partial(build_mask, find_mask(self, name))

    AttentionInterface.get_interface = get_interface  # type: ignore[method-assign]
    AttentionMaskInterface.__getitem__ = get_mask_function  # type: ignore[method-assign,assignment]


def is_plain_causal_mask(mask_function: Callable[..., Any]) -> bool:
    return mask_function is masking_utils.causal_mask_function


def identify_mask_function(mask_function: Callable[..., Any]) -> tuple[str, str | None]:
    """Return the function's kind, and the name of the closure variable that holds its parameter."""
    if not inspect.isfunction(mask_function) or not mask_function.__globals__["__name__"].startswith("transformers."):
        return "unknown", None
    if is_plain_causal_mask(mask_function):
        return "causal", None
    code = mask_function.__code__
    kind, variables = _MASK_FACTORIES.get(code.co_qualname.partition(".")[0], ("unknown", []))
    return next(((kind, name) for name in variables if name in code.co_freevars), ("unknown", None))


def get_router_specs(model: PreTrainedModel) -> list[Any]:
    """Return the `OutputRecorder`s by which transformers finds the modules that compute router logits."""
    specs = (getattr(model, "_can_record_outputs", None) or {}).get("router_logits", [])
    return specs if isinstance(specs, list) else [specs]


def match_router(spec: Any, path: str, module: nn.Module) -> int | None:
    """Return the index of the router logits in the module's output, or None if `spec` does not describe it."""
    if isinstance(spec, type | str):
        return 1 if (path.endswith(spec) if isinstance(spec, str) else isinstance(module, spec)) else None
    is_match = isinstance(module, spec.target_class or ()) or path.endswith(spec.class_name or ())
    return spec.index if is_match and f".{(spec.layer_name or path).strip('.')}." in f".{path}." else None


def has_standard_router_loss(model: PreTrainedModel) -> bool:
    """Return whether the model's file has no load-balancing loss, or a copy of Mixtral's."""
    function = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
    return function is None or list(inspect.signature(function).parameters) == _ROUTER_LOSS_PARAMETERS


def compute_router_loss(router_logits: Any, active_experts: int, attention_mask: Tensor | None) -> Any:
    """Compute Mixtral's loss, of which every family of mixtures of experts has a copy."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    return load_balancing_loss_func(router_logits, router_logits[0].shape[-1], active_experts, attention_mask)


def get_forward_name(module: nn.Module) -> str:
    """Return the attribute to patch. Under `device_map`, accelerate loads the weights and calls `_old_forward`."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def get_execution_device(module: nn.Module) -> torch.device:
    """Return the device on which `module` computes, also when accelerate keeps its weights elsewhere."""
    device = getattr(vars(module).get("_hf_hook"), "execution_device", None)
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu")) if device is None else torch.device(device)


def is_checkpointed(module: nn.Module) -> bool:
    return bool(getattr(module, CHECKPOINT_FLAG, False))


def checkpoint_function(layer: nn.Module) -> Callable[..., Any] | None:
    """Return the function with which a decoder layer would checkpoint itself in this call, or None."""
    is_on = is_checkpointed(layer) and layer.training and torch.is_grad_enabled()
    return vars(layer)[CHECKPOINT_FUNCTION] if is_on else None


def disable_checkpointing(layer: nn.Module) -> AbstractContextManager[None]:
    return patch_attribute(layer, CHECKPOINT_FLAG, False)


def is_adapted(module: nn.Module) -> bool:
    """Return whether it is one of PEFT's layers or wrappers."""
    return ACTIVE_ADAPTER in vars(module)


def active_adapters(module: nn.Module) -> list[str]:
    active = vars(module).get(ACTIVE_ADAPTER, [])
    return [active] if isinstance(active, str) else active


def get_adapter_selection(module: nn.Module) -> tuple[object, ...]:
    """Return whether this PEFT layer's adapters are disabled, and which are active."""
    return is_switched_off(module), *active_adapters(module)


def get_adapter_scales(module: nn.Module) -> tuple[object, ...]:
    """Return this PEFT layer's merged adapters and its scales."""
    scaling = vars(module).get("scaling")
    return *vars(module).get("merged_adapters", ()), *(scaling.items() if isinstance(scaling, dict) else [scaling])


def adapter_state(module: nn.Module) -> list[object]:
    """Return both for every PEFT layer inside `module`."""
    return [(get_adapter_selection(part), get_adapter_scales(part)) for part in filter(is_adapted, module.modules())]


def is_switched_off(module: nn.Module) -> bool:
    return vars(module).get(ADAPTER_SWITCH, False)


def is_merged(module: nn.Module) -> bool:
    return bool(vars(module).get("merged_adapters"))


def enable_adapter(module: nn.Module) -> AbstractContextManager[None]:
    return patch_attribute(module, ADAPTER_SWITCH, False)


def is_plain_lora(module: nn.Module) -> bool:
    """Return whether its adapters add `B(A(x))` times a scale, and nothing else."""
    is_lora = type(module).__module__.startswith("peft.tuners.lora.") and len(getattr(module, "lora_B", ())) > 0
    return is_lora and not get_lora_variants(module)


def lora_output_layers(module: Any) -> list[nn.Module]:
    return list(module.lora_B.values())


def is_parameter_adapter(module: nn.Module) -> bool:
    """Return whether `module` is PEFT's LoRA on a parameter, such as the stacked weights of experts."""
    return is_adapted(module) and "parameter_name" in vars(module)


@contextmanager
def apply_parameter_adapters(adapters: list[Any]) -> Iterator[None]:
    """Replace each adapted parameter with its adapted value, and bypass the adapters.

    Their own forward registers a parametrization in every call, which cannot be traced.
    """
    with ExitStack() as stack:
        adapters = [adapter for adapter in adapters if not is_switched_off(adapter)]
        for adapter in adapters:
            stack.enter_context(adapter._activate_lora(adapter.active_adapters))
        weights = [adapter.get_param() for adapter in adapters]
    with ExitStack() as stack:
        for adapter, weight in zip(adapters, weights, strict=True):
            stack.enter_context(patch_item(get_parameters(adapter.get_base_layer()), adapter.parameter_name, weight))
            stack.enter_context(patch_attribute(adapter, ADAPTER_SWITCH, True))
        yield


def get_lora_variants(module: nn.Module) -> list[type]:
    """Return the classes, such as DoRA's, that replace the forward of a LoRA layer."""
    return [type(variant) for variant in vars(module).get("lora_variant", {}).values()]

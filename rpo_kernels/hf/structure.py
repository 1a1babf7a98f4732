"""The code that a model's forward runs: its modules, their hooks, and whatever has been patched into them.

Only a model whose code is all trusted is packed or compiled. A fingerprint detects a change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from types import FunctionType
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..torch_compat import get_hooks, get_parameters, global_hooks
from . import compat
from .allowlist import (
    CallGraph,
    build_call_graph,
    get_qualified_name,
    get_trusted_names,
    get_unsupported_reason,
    is_known,
    iterate_functions,
)
from .wrappers import Forward, iterate_wrappers


@dataclass(frozen=True, eq=False)
class Structure:
    """What `inspect_model` found. It holds no module, and so does not keep the model alive."""

    obstacle: str | None  # the first part that is not trusted
    is_stock: bool  # whether all of it is known without `trust`
    backbone: object  # all that the packing check's verdict depends on
    head: object  # the code of the lm-head
    is_head_stock: bool  # whether the head's output becomes the logits by known code, and by no tensor of the model's
    is_head_trusted: bool  # whether that code is known or trusted
    configs: list[PreTrainedConfig]
    layers: list[str]  # the paths of the decoder layers
    has_merged_adapter: bool
    encoder_unsupported_reason: str | None  # the first untrusted code in an image or audio encoder
    # For each router's path, the index of the logits in its output. None if only the model can compute the router loss.
    routers: dict[str, int] | None
    has_untrusted_global_hook: bool  # a forward hook on every module, which receives the head's output too


def fingerprint(model: PreTrainedModel, modules: list[nn.Module]) -> list[object]:
    """Return a value that changes whenever `inspect_model` could find something else in the model's `modules`."""
    marks: list[object] = [get_trusted_names(), compat.get_attention_name(model), *map(tuple, global_hooks())]
    for module in modules:
        marks += (type(module), id(vars(module).get("config")), compat.is_merged(module))
        marks += _get_weight_classes(module)
        for hooks in get_hooks(module):
            marks += hooks
        if module is not model:
            marks += ((id(value), getattr(value, "__code__", None)) for value in _get_instance_functions(module))
    for kind in dict.fromkeys(map(type, modules)):
        marks += _get_class_functions(kind)
    return [*marks, *_get_attention_code(model), compat.get_experts_function(model)]


def inspect_model(model: PreTrainedModel, forward: Forward, head: nn.Module) -> Structure:
    """Inspect the model's code. `forward` is its original forward, which the caller may have replaced."""
    by_class = {kind: _get_code_names(_get_class_functions(kind)) for kind in set(map(type, model.modules()))}

    def get_code_names(module: nn.Module) -> list[str]:
        own = [forward] if module is model else _get_instance_functions(module)
        hooks = (hook for hooks in get_hooks(module) for hook in hooks.values())
        classes = (*compat.get_lora_variants(module), *_get_weight_classes(module))
        return [*by_class[type(module)], *_get_code_names([*own, *hooks]), *map(get_qualified_name, classes)]

    everywhere = _get_code_names(hook for hooks in global_hooks() for hook in hooks.values())
    code = {"every module": everywhere, "its attention": _get_code_names(_get_attention_code(model))}
    code["its mixture of experts"] = _get_code_names([compat.get_experts_function(model)])
    code |= {path or "its forward": get_code_names(module) for path, module in iterate_text_modules(model)}
    unknown = [(path, name) for path, names in code.items() for name in names if not is_known(name)]
    reasons = (
        f"{path} runs {name}, which {reason}" for path, name in unknown if (reason := get_unsupported_reason(name))
    )
    encoder_reasons = (
        f"{path} runs {name}, which {reason}"
        for path, module in model.named_modules()
        if path and path not in code
        for name in get_code_names(module)
        if (reason := get_unsupported_reason(name))
    )
    routers = _find_routers(model)
    head_code = [name for module in head.modules() for name in get_code_names(module)]
    has_own_tensors = any(True for _ in (*model.parameters(recurse=False), *model.buffers(recurse=False)))
    configs = (vars(module).get("config") for _, module in iterate_text_modules(model))
    # Hooks are left out. One rank alone may have one, and under sharding it must not start a check by itself.
    backbone = (list(map(type, model.modules())), compat.get_attention_name(model), get_trusted_names())
    return Structure(
        next(reasons, None),
        not unknown,
        backbone,
        (type(head), [name for name in head_code if not is_known(name)]),
        all(map(is_known, (*everywhere, *head_code, *get_code_names(model)))) and not has_own_tensors,
        not any(map(get_unsupported_reason, (*by_class[type(model)], *_get_code_names([forward]), *head_code))),
        list({id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values()),
        list(decoder_layers(model)),
        any(map(compat.is_merged, model.modules())),
        next(encoder_reasons, None),
        # Other code in the model's forward may compute its own loss from the router logits.
        routers if not routers or all(map(is_known, (*by_class[type(model)], *_get_code_names([forward])))) else None,
        any(map(get_unsupported_reason, _get_code_names(global_hooks()[1].values()))),
    )


def _find_routers(model: PreTrainedModel) -> dict[str, int] | None:
    if getattr(model.config.get_text_config(), "num_local_experts", None) == 0:
        return {}
    modules = dict(iterate_text_modules(model))
    owners = [module for module in modules.values() if isinstance(module, PreTrainedModel)]
    specs = [spec for owner in owners for spec in compat.get_router_specs(owner)]
    if not specs or not compat.has_standard_router_loss(model):
        return None
    specs = list({id(spec): spec for spec in specs}.values())
    matches = ((path, compat.match_router(spec, path, module)) for path, module in modules.items() for spec in specs)
    return {_resolve_adapter_path(path, modules): index for path, index in matches if index is not None}


def _resolve_adapter_path(path: str, modules: dict[str, nn.Module]) -> str:
    """Return the path of the PEFT layer that contains the linear layer at `path`, or else `path` itself."""
    if not isinstance(modules[path], nn.Linear):
        return path
    ancestors = accumulate(path.split("."), "{}.{}".format)
    return next((each for each in ancestors if hasattr(modules.get(each), "get_base_layer")), path)


def decoder_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    layers: dict[str, nn.Module] = {}
    inside: tuple[str, ...] = ()
    for path, module in iterate_text_modules(model):
        if isinstance(module, GradientCheckpointingLayer) and not path.startswith(inside):
            layers[path], inside = module, (f"{path}.",)
    return layers


def iterate_text_modules(model: PreTrainedModel) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that a packed row runs through, which are all but the image and audio encoders."""
    encoders: tuple[str, ...] = ()
    encoder_configs = tuple(type(getattr(model.config, name, None)) for name in ("vision_config", "audio_config"))
    for path, module in model.named_modules():
        is_submodel = path and isinstance(module, PreTrainedModel)
        if is_submodel and (module.main_input_name != "input_ids" or type(module.config) in encoder_configs):
            embeddings = model.get_input_embeddings()
            if not any(part is embeddings for part in module.modules()):
                encoders += (f"{path}.",)
        if not f"{path}.".startswith(encoders):
            yield path, module


def _get_code_names(callables: Iterable[object]) -> list[str]:
    return [get_qualified_name(function) for value in callables for function in iterate_functions(value)]


def _get_forward(kind: type[nn.Module]) -> Any:
    """Return the class's forward, or `__getattr__` for a scripted module, whose class has none."""
    return getattr(kind, "forward", kind.__getattr__)


def _get_call_graph(kind: Any) -> CallGraph:
    return build_call_graph(kind, _get_forward(kind))


def _get_class_functions(kind: type[nn.Module]) -> list[Callable[..., Any]]:
    """Return the functions behind a call of any module of this class, as they are now."""
    patchable = (getattr(owner, name, None) for owner, name in _get_call_graph(kind).references)
    return [kind.__call__, _get_forward(kind), *filter(None, patchable)]


def _get_instance_functions(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the functions that this one module holds, under names that its forward looks up."""
    attributes = vars(module)
    names = _get_call_graph(type(module)).names
    return [attributes[name] for name in attributes.keys() & names if callable(attributes[name])]


def _get_weight_classes(module: nn.Module) -> list[type]:
    """Return the weights' unknown tensor subclasses, which may define their own matmul."""
    kinds = (type(weight) for weight in get_parameters(module).values() if weight is not None)
    return [kind for kind in kinds if kind is not nn.Parameter and not is_known(get_qualified_name(kind))]


def _get_attention_code(model: PreTrainedModel) -> list[object]:
    """Return the attention's functions, one of which context parallelism replaces."""
    function, mask_function = compat.get_attention_functions(model)
    references = build_call_graph(None, function).references if isinstance(function, FunctionType) else []
    helpers = (getattr(owner, name, None) for owner, name in references)
    return [function, mask_function, nn.functional.scaled_dot_product_attention, *helpers]


def logit_settings(model: PreTrainedModel) -> list[object]:
    """Return the numbers that the model's forward reads from itself and its configs, such as a scale or a cap."""
    names = sorted(_get_call_graph(type(model)).names | {"vocab_size"})
    owners = map(vars, (model, model.base_model, model.config, model.config.get_text_config()))
    return [(name, owner[name]) for owner in owners for name in names if type(owner.get(name)) in (int, float)]


def find_untrusted_output_code(model: PreTrainedModel, outermost: nn.Module) -> str | None:
    """Return the name of an untrusted forward hook or wrapper that receives the model's output."""
    callables: list[object] = [*global_hooks()[1].values()]
    for module in (*iterate_wrappers(model, outermost), model):
        callables += get_hooks(module)[1].values()
        callables += [] if module is model else [module.forward]
    return next((name for name in _get_code_names(callables) if get_unsupported_reason(name)), None)


def is_wrapped_by_known_code(model: PreTrainedModel, outermost: nn.Module) -> bool:
    """Return whether all that runs between a call of `outermost` and the model's forward is known."""
    callables: list[object] = [hook for hooks in global_hooks() for hook in hooks.values()]
    for module in (*iterate_wrappers(model, outermost), model):
        callables += (hook for hooks in get_hooks(module) for hook in hooks.values())
        callables += [] if module is model else [module.forward]
    return all(map(is_known, _get_code_names(callables)))

"""One compiled function for all of a model's decoder layers and all lengths.

Two compilations of one layer fuse differently, and so round differently. In bfloat16 that would put a reference far
from an equal policy. So a call without gradient runs the same code as training does, and drops its autograd graph.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...checks import is_autocasting
from ...torch_compat import configure_compiler, count_compilations, get_parameters, mark_dynamic
from .. import compat
from ..attention import PackedMask
from ..routers import isolate_router_records
from ..structure import decoder_layers
from ..wrappers import is_partitioned, patch_item
from .verification import verify_layer

type Checkpoint = Callable[..., Any]


def get_unsupported_reason(model: PreTrainedModel) -> str | None:
    """Return why the layers of `model` cannot be compiled, or None."""
    layers = decoder_layers(model)
    if not layers:
        return "it has no decoder layers that transformers marks as such"
    if any("_checkpoint_wrapped_module" in path for path in layers):
        return "torch's checkpoint wrapper would repeat its layers uncompiled (use transformers' own checkpointing)"
    if any("forward" in vars(layer) for layer in layers.values()):
        return "its layers' forward has been replaced, as device_map does"
    if any(map(is_partitioned, model.parameters())):
        return "ZeRO-3 gathers weights in the middle of a layer"
    adapted = (module for layer in layers.values() for module in layer.modules() if compat.is_adapted(module))
    if not all(map(compat.is_plain_lora, adapted)):
        return "only plain LoRA can be switched off within the compiled code, so a reference would round differently"
    return None


def iterate_weights(layer: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield each weight's path, its module and its name there. In a path, "*" stands for the active adapter."""
    active: set[str] = set()
    for path, module in layer.named_modules():
        active.update(compat.active_adapters(module))
        steps = ["*" if step in active else step for step in path.split(".")]
        for name, weight in get_parameters(module).items():
            if weight is not None:
                yield ".".join([*steps, name]), module, name


def disable_autocast_cache(device: torch.device) -> torch.autocast:
    """Return a context without autocast's weight cache, since a CUDA graph would never refresh a cached cast."""
    return torch.autocast(device.type, enabled=is_autocasting(device), cache_enabled=False)


def _call_layer(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


class CompiledLayers:
    """Serves a policy and its reference. It keeps no module."""

    def __init__(self, policy: PreTrainedModel, backend: str | Callable[..., Any]) -> None:
        self._trained_paths = [
            {path for path, module, name in iterate_weights(layer) if getattr(module, name).requires_grad}
            for layer in decoder_layers(policy).values()
        ]
        self._parameter_adapter_paths = [
            [path for path, module in layer.named_modules() if compat.is_parameter_adapter(module)]
            for layer in decoder_layers(policy).values()
        ]
        self._compiled = torch.compile(_call_layer, backend=backend, fullgraph=True)
        self._verified_indices: set[int] = set()

    @torch.compiler.disable  # The user may have compiled the layer or the model too.
    def run(
        self, index: int, layer: Any, length: int, checkpoint: Checkpoint | None, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run the `index`th layer on a row of `length` tokens.

        Its first call, and any that compiles, is verified against the eager layer and may raise `MismatchError`.
        """
        trained_paths = self._trained_paths[index] if index < len(self._trained_paths) else set()
        adapter_paths = self._parameter_adapter_paths[index] if index < len(self._trained_paths) else []
        adapters = [layer.get_submodule(path) for path in adapter_paths]
        compiled, eager = (partial(_apply_adapters, adapters, each) for each in (self._compiled, _call_layer))
        # Compiled code guards on the keys of a dictionary through which a layer passes tensors to later ones. So the
        # verification and a recomputation each get a copy of it as it is now.
        shared = {name: value for name, value in kwargs.items() if isinstance(value, MutableMapping)}
        kwargs |= {name: copy.copy(value) for name, value in shared.items()}
        call, compilation_count = partial(_run_layer, compiled, layer, length, shared, **kwargs), count_compilations()
        inputs = chain(_iterate_tensors((args, kwargs)), layer.parameters())
        if torch.is_grad_enabled() and any(part.requires_grad for part in inputs):
            output = checkpoint(call, *args) if checkpoint else call(*args)
        else:
            with _patch_training_weights(layer, trained_paths):
                output = _detach(call(*args))
        shared.clear()
        if index not in self._verified_indices or count_compilations() != compilation_count:
            self._verified_indices.discard(index)
            with _patch_training_weights(layer, trained_paths) as weights, isolate_router_records(discards=True):
                runs = (partial(_compute_hidden, each, layer, length, args[1:], kwargs) for each in (compiled, eager))
                verify_layer(next(runs), next(runs), args[0], weights)
            self._verified_indices.add(index)
        return output


def _apply_adapters(adapters: list[nn.Module], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with compat.apply_parameter_adapters(adapters):
        return function(*args, **kwargs)


def _run_layer(
    function: Callable[..., Any], layer: nn.Module, length: int, shared: dict[str, Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function` on copies of the dictionaries in `kwargs`, and write their changes to those in `shared`."""
    kwargs = {name: copy.copy(value) if isinstance(value, MutableMapping) else value for name, value in kwargs.items()}
    # An input may need no gradient in the first layer or in a reference, which would cause a second compilation.
    hidden, *others = (_require_gradient(value) for value in args)
    _mark_dynamic_lengths((hidden, *others, *kwargs.values()), length)
    with (
        compat.disable_checkpointing(layer),
        torch.enable_grad(),  # Reentrant checkpointing makes its first pass without gradient.
        disable_autocast_cache(hidden.device),  # as in a CUDA graph, which would otherwise recompile
        configure_compiler(),
        isolate_router_records(),
    ):
        output = function(layer, hidden, *others, **kwargs)
    for name, mapping in shared.items():
        mapping.update(kwargs[name])
    return output


def _require_gradient(value: Any) -> Any:
    is_constant = isinstance(value, Tensor) and value.is_floating_point() and not value.requires_grad
    return value.detach().requires_grad_() if is_constant else value


def _compute_hidden(
    function: Callable[..., Any], layer: nn.Module, length: int, args: Any, kwargs: dict[str, Any], hidden: Tensor
) -> Tensor:
    return next(_iterate_tensors([_run_layer(function, layer, length, {}, hidden, *args, **kwargs)]))


def _iterate_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list | Mapping):
            yield from _iterate_tensors(value.values() if isinstance(value, Mapping) else value)


def _detach(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(map(_detach, output))
    return output.detach() if isinstance(output, Tensor) else output


def _mark_dynamic_lengths(values: tuple[Any, ...], length: int) -> None:
    """Mark the token axes as dynamic, so that the first compilation serves every batch."""
    for tensor in _iterate_tensors(values):
        if length in tensor.shape:
            mark_dynamic(tensor, tensor.shape.index(length))
    for mask in (value for value in values if isinstance(value, PackedMask)):
        for part in mask.segments:
            mark_dynamic(part, part.ndim - 1)


@contextmanager
def _patch_training_weights(layer: nn.Module, trained_paths: set[str]) -> Iterator[dict[str, Tensor]]:
    """Make the layer match the guards of the policy's compiled code, and yield its trainable weights by path.

    Those are new leaves without hooks. A disabled adapter runs with zero output weights, and adds exactly 0.
    """
    with ExitStack() as stack:
        zeroed, leaves = set(), {}
        for module in filter(compat.is_switched_off, layer.modules()):
            stack.enter_context(compat.enable_adapter(module))
            zeroed.update(compat.lora_output_layers(module))
        for path, module, name in iterate_weights(layer):
            weight = getattr(module, name)  # A trainer may have shadowed the parameter with the reference's value.
            if module in zeroed or path in trained_paths or weight.requires_grad:
                value = torch.zeros_like(weight) if module in zeroed else weight.detach()
                leaves[path] = nn.Parameter(value, requires_grad=path in trained_paths)
                stack.enter_context(patch_item(get_parameters(module), name, leaves[path]))
                if name in vars(module):
                    stack.callback(vars(module).__setitem__, name, vars(module).pop(name))
        yield {path: leaf for path, leaf in leaves.items() if leaf.requires_grad}

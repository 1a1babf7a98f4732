"""Reads, writes and copies a model's weights, whole or sharded."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from accelerate.utils import broadcast
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from ...hf.wrappers import is_dtensor, is_partitioned, is_sharded_weight

# What accelerate and earlier trainers leave on a model, around its outermost forward.
_FORWARD_ATTRIBUTES = ("forward", "_original_forward", "_earlier_forwards", "_default_head")
_REMEDY = "Pass an unmodified model or, where the trainer takes one, a `ref_model`."


def _gather_partitions(weight: Tensor, modifier_rank: int | None = None) -> AbstractContextManager:
    if not is_partitioned(weight):
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters([weight], modifier_rank=modifier_rank)


def gather_full_tensor(weight: Any) -> Tensor:
    """Return the weight's full value. For a sharded weight this is a collective."""
    if not is_sharded_weight(weight):
        return weight.detach()
    with _gather_partitions(weight):
        return weight.detach().full_tensor() if is_dtensor(weight) else weight.detach().clone()


def shard_like(weight: Any, value: Tensor) -> Tensor:
    """Distribute a full value over the ranks if `weight` is a DTensor."""
    if not is_dtensor(weight) or is_sharded_weight(value):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.to(weight.dtype), weight.device_mesh, weight.placements, src_data_rank=None)


def get_named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers, with a tied weight once."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        if isinstance(weight, Tensor):
            unique.setdefault(id(weight), (name, weight))
    return dict(unique.values())


@torch.no_grad()
def load_weights(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Copy `values` into the model. Either side may be sharded, in any way."""
    weights = get_named_weights(model)
    for name, value in values.items():
        value = shard_like(weights[name], gather_full_tensor(value))
        with _gather_partitions(weights[name], modifier_rank=0):
            weights[name].copy_(value)


def broadcast_parameters(weights: Iterable[Tensor], device: torch.device) -> None:
    for weight in weights:
        weight.data.copy_(broadcast(weight.data.to(device).contiguous()))


def find_patched_modules(model: nn.Module) -> list[str]:
    """Name the modules with a replaced `forward` that, in a deep copy, could still call the original module."""

    def is_copyable(forward: Any) -> bool:
        is_plain_method = isinstance(forward, MethodType) and not getattr(forward, "__closure__", True)
        return forward is None or is_plain_method or isinstance(forward, partial)

    return [name for name, module in model.named_modules() if not is_copyable(vars(module).get("forward"))]


def copy_model(model: PreTrainedModel) -> PreTrainedModel:
    """Deep-copy the model, without the outermost forward that earlier trainers installed. Rebuild a sharded one."""
    patched = find_patched_modules(model)
    if inner := [name for name in patched if name]:
        raise ValueError(f"Cannot copy `model` as the reference: {inner[0]} has a replaced forward. {_REMEDY}")
    if any(map(is_sharded_weight, model.parameters())):
        return _rebuild_model(model)
    attributes = {name: vars(model).pop(name) for name in _FORWARD_ATTRIBUTES if patched and name in vars(model)}
    try:
        copied = copy.deepcopy(model)
    finally:
        vars(model).update(attributes)
    vars(copied).pop("_is_accelerate_prepared", None)
    return copied


def _rebuild_model(model: PreTrainedModel) -> PreTrainedModel:
    with no_init_weights():
        rebuilt = type(model)._from_config(copy.deepcopy(model.config), dtype=model.dtype)
    rebuilt.tie_weights()
    weights = get_named_weights(model)
    if different := sorted(weights.keys() ^ get_named_weights(rebuilt).keys()):
        raise ValueError(f"Cannot copy `model` as the reference: {different[0]} differs from its config. {_REMEDY}")
    load_weights(rebuilt, weights)
    return rebuilt

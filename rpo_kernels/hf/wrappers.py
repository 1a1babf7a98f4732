"""Working inside PEFT, DDP, FSDP and ZeRO-3 without bypassing their hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import takewhile
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from .errors import UnsupportedModelError

Forward = Callable[..., Any]


def unwrap_model(model: nn.Module) -> PreTrainedModel:
    """Return the outermost transformers model inside any wrappers."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, nn.DataParallel):
            raise UnsupportedModelError("nn.DataParallel is not supported: use DistributedDataParallel")
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"model must be a transformers model or a wrapper around one, not {type(model).__name__}")


def iterate_wrappers(model: PreTrainedModel, outermost: nn.Module) -> Iterator[nn.Module]:
    return takewhile(lambda module: module is not model, outermost.modules())


def patch_attribute(owner: object, name: str, value: object) -> AbstractContextManager[None]:
    """Shadow an attribute of one instance, and leave no trace afterwards."""
    return patch_item(vars(owner), name, value)


@contextmanager
def patch_item(table: dict[str, Any], name: str, value: object) -> Iterator[None]:
    previous = {name: table[name]} if name in table else {}
    try:
        table[name] = value
        yield
    finally:
        if previous:
            table.update(previous)
        else:
            table.pop(name, None)


def is_dtensor(value: object) -> bool:
    return hasattr(value, "placements")  # DTensor cannot be imported from a torch built without distributed


def is_partitioned(weight: Tensor) -> bool:
    """Return whether ZeRO-3 has partitioned `weight`, and so gathers it only while its own module runs."""
    return hasattr(weight, "ds_id")


def is_sharded_weight(weight: Tensor) -> bool:
    return is_dtensor(weight) or is_partitioned(weight)


def is_sharded(module: nn.Module) -> bool:
    """Return whether calling `module` may need the other ranks to call it too."""
    if not (dist.is_available() and dist.is_initialized()):
        return False
    return any(getattr(part, "_is_fsdp_managed_module", False) for part in module.modules()) or any(
        map(is_sharded_weight, module.parameters())
    )


def all_reduce_max_if_sharded(value: int, module: nn.Module, device: torch.device) -> int:
    """Return the largest `value` of all ranks if `module` is sharded, and otherwise `value` itself."""
    if not is_sharded(module):
        return value
    shared = torch.tensor(value, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return int(shared)


def add_autograd_dependency(value: Tensor, dependency: Tensor) -> Tensor:
    """Return a copy of `value` whose backward pass also sends a zero gradient to `dependency`.

    Engines hang their backward work, such as gathering a weight again, on a module's output. Results that
    leave a module by another way are tied to that output, so that the work is done and done first.
    """
    return _AutogradDependency.apply(value, dependency)


class _AutogradDependency(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, dependency: Tensor) -> Tensor:
        ctx.dependency = (dependency.shape, dependency.dtype, dependency.device)
        ctx.set_materialize_grads(False)  # A zero gradient for an entropy that nobody used would cost work.
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, Tensor]:
        shape, dtype, device = ctx.dependency
        return gradient, torch.zeros(shape, dtype=dtype, device=device)

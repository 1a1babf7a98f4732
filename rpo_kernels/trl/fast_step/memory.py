"""Measures the free memory, and what a forward pass saves for its backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

import psutil
import torch
from torch import Tensor, nn

from ...hf.wrappers import is_dtensor

# Each version's directory, limit, use, and name in memory.stat for the file cache that can be dropped.
_CGROUPS = (
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current", "inactive_file"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def get_free_bytes(device: torch.device, cap_gib: float | None, local_ranks: int) -> float:
    """Return what this process can still allocate, or 0 on a device that does not report it."""
    module = torch.get_device_module(device)
    if device.type == "cpu":
        used = psutil.Process().memory_info().rss
        free = min([psutil.virtual_memory().available, *_iterate_cgroup_free_bytes()]) / local_ranks
    elif hasattr(module, "mem_get_info"):
        (free, total), used = module.mem_get_info(device), module.memory_allocated(device)
        allowed = total * getattr(module, "get_per_process_memory_fraction", lambda _: 1.0)(device)
        free = min(free + module.memory_reserved(device), allowed) - used
    elif hasattr(module, "recommended_max_memory"):  # MPS
        used = module.current_allocated_memory()
        free = module.recommended_max_memory() - used
    else:
        return 0
    return free if cap_gib is None else min(free, cap_gib * 2**30 - used)


def _iterate_cgroup_free_bytes() -> Iterator[int]:
    """Yield what each limit leaves. A container's or a batch job's may be far below the machine's memory."""
    own = Path("/proc/self/cgroup")
    paths = [Path(line.split(":", 2)[2].lstrip("/")) for line in own.read_text().splitlines()] if own.exists() else []
    for root, limit, use, cache in _CGROUPS:
        for directory in {root / part for path in paths for part in (path, *path.parents)}:
            with suppress(OSError, ValueError):  # there is no such group, or its limit is "max"
                free = int((directory / limit).read_text()) - int((directory / use).read_text())
                stats = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
                yield free + int(stats.get(cache, 0))


def count_weight_bytes(weight: Tensor) -> int:
    """Return the size of the whole weight, also if it is sharded."""
    return getattr(weight, "ds_numel", weight.numel()) * weight.element_size()


def estimate_pending_bytes(
    model: nn.Module, get_optimizer_bytes: Callable[[nn.Parameter], int], gradient_copies: int
) -> int:
    """Return what the update still has to allocate beside its activations: gradients and the optimizer's state."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    sizes = [count_weight_bytes(weight) * (gradient_copies - (weight.grad is not None)) for weight in trained]
    return sum(sizes) + sum(map(get_optimizer_bytes, trained)) + max(map(count_weight_bytes, trained), default=0)


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        self.tensor = tensor.detach()


class SavedTensors:
    """Measures what a forward pass keeps for its backward pass, on any device and without waiting for it."""

    def __init__(self) -> None:
        self._alive: WeakSet[_SavedTensor] = WeakSet()

    @contextmanager
    def record(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: saved.tensor):
            yield

    def _pack(self, tensor: Tensor) -> _SavedTensor:
        self._alive.add(saved := _SavedTensor(tensor))
        return saved

    def count_bytes(self, model: nn.Module) -> int:
        """Return the size of the saved tensors that are alive, without the model's weights."""
        kept = _get_storage_sizes([saved.tensor for saved in self._alive if not saved.is_weight])
        weights = _get_storage_sizes([*model.parameters(), *model.buffers()])
        return sum(size for address, size in kept.items() if address not in weights)


def _get_storage_sizes(tensors: list[Any]) -> dict[int, int]:
    with torch.no_grad():
        local = [tensor.to_local() if is_dtensor(tensor) else tensor for tensor in tensors]
    # A tensor that wraps others, as quantized ones do, has no memory of its own.
    plain = (each for each in local if each.layout == torch.strided and not hasattr(each, "__tensor_flatten__"))
    return {storage.data_ptr(): storage.nbytes() for storage in (tensor.untyped_storage() for tensor in plain)}

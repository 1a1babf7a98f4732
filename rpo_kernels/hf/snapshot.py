"""One traversal of a model, and the values that a CUDA graph fixes at capture since a replay runs no Python."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..checks import is_autocasting
from ..torch_compat import get_buffers, get_children, get_parameters
from . import compat

_SCALAR_TYPES = frozenset({bool, int, float, str})
# A trainer switches these between the policy's and the reference's calls.
_MODE_ATTRIBUTES = frozenset({"training", compat.ADAPTER_SWITCH, compat.ACTIVE_ADAPTER, compat.CHECKPOINT_FLAG})


class Mode(NamedTuple):
    """The settings that alternate within a run. Each mode has its own graphs."""

    key: frozenset[object]  # around one long tuple, since a frozenset caches its hash
    overrides: list[Tensor]  # tensors that shadow parameters; a graph keeps them, so no other takes their address


class ModelSnapshot:
    """Holds the model's modules, and so lives for one call or one training update."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.modules: list[nn.Module] = [model]
        for module in self.modules:
            self.modules += [child for child in get_children(module) if child is not None]
        self._modules_by_attribute: dict[str, list[nn.Module]] = {}
        self._submodules: dict[int, list[nn.Module]] = {}
        self._modes: dict[object, Mode] = {}

    def get_modules_with(self, attribute: str) -> list[nn.Module]:
        """Return the modules that hold `attribute` on the instance."""
        if attribute not in self._modules_by_attribute:
            self._modules_by_attribute[attribute] = [module for module in self.modules if attribute in vars(module)]
        return self._modules_by_attribute[attribute]

    def get_submodules(self, paths: list[str]) -> list[nn.Module]:
        """Resolve `paths`, which must outlive this snapshot."""
        if id(paths) not in self._submodules:
            self._submodules[id(paths)] = [self.model.get_submodule(path) for path in paths]
        return self._submodules[id(paths)]

    @cached_property
    def parameters(self) -> list[tuple[nn.Module, str, nn.Parameter]]:
        entries = ((module, *entry) for module in self.modules for entry in get_parameters(module).items())
        return [entry for entry in entries if entry[2] is not None]

    @cached_property
    def trained(self) -> list[tuple[nn.Module, str, nn.Parameter]]:
        return [entry for entry in self.parameters if entry[2].requires_grad]

    @cached_property
    def constants(self) -> list[object]:
        """The addresses, scalar attributes and adapter scales. If one changes, all graphs are outdated."""
        constants: list[object] = []
        tensors: list[Tensor | None] = [parameter for _, _, parameter in self.parameters]
        for module in self.modules:
            tensors += get_buffers(module).values()
            for name, value in vars(module).items():
                if type(value) in _SCALAR_TYPES:
                    if name not in _MODE_ATTRIBUTES:
                        constants.append(value)
                elif type(value) is Tensor and name not in get_parameters(module):
                    tensors.append(value)
        constants += [(tensor.data_ptr(), tensor.dtype) for tensor in tensors if tensor is not None]
        return [*constants, *map(compat.get_adapter_scales, self.get_modules_with(compat.ACTIVE_ADAPTER))]

    def get_mode(self, device: torch.device) -> Mode:
        """Return the current mode, in constant time after its first use.

        Within an update, the trainer switches all adapters or all trained weights together, so one of each identifies
        the mode.
        """
        matmul = torch.backends.cuda.matmul
        sample = (
            is_autocasting(device) and torch.get_autocast_dtype(device.type),
            (matmul.fp32_precision, matmul.allow_fp16_accumulation),
            self.model.training,
            *map(compat.get_adapter_selection, self.get_modules_with(compat.ACTIVE_ADAPTER)[:1]),
            *(getattr(module, name).data_ptr() for module, name, _ in self.trained[:1]),
        )
        if sample not in self._modes:
            self._modes[sample] = self._read_mode(sample)
        return self._modes[sample]

    def _read_mode(self, sample: object) -> Mode:
        overrides = [vars(module)[name] for module, name, _ in self.parameters if name in vars(module)]
        configs: dict[int, Any] = {id(module.config): module.config for module in self.get_modules_with("config")}
        key = (
            sample,
            *[module.training for module in self.modules],
            *[parameter.requires_grad for _, _, parameter in self.parameters],
            *map(compat.get_adapter_selection, self.get_modules_with(compat.ACTIVE_ADAPTER)),
            *map(Tensor.data_ptr, overrides),
            *[value for config in configs.values() for value in vars(config).values() if type(value) in _SCALAR_TYPES],
        )
        return Mode(frozenset([key]), overrides)

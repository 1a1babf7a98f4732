"""Float32 master weights for the 16-bit parameters of any optimizer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from .adamw_math import SIXTEEN_BIT_DTYPES

RESIDUAL = "float32_residual"


class MasterWeightOptimizer(Optimizer):
    """Runs `optimizer` on float32 copies of its 16-bit parameters, and rounds the results into the parameters.

    Outside `step`, the parameter groups hold the model's own parameters, as schedulers and FSDP expect. A float32
    buffer then holds only the master weight minus the parameter, so an external write to the parameter takes effect.
    """

    def __init__(self, optimizer: Optimizer) -> None:  # All state is the wrapped optimizer's, so no `super().__init__`.
        self.optimizer = optimizer
        self._buffers: dict[Tensor, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":  # during unpickling
            raise AttributeError(name)
        attribute = getattr(self.optimizer, name)
        # A schedule-free optimizer changes the weights when it switches modes.
        return self._use_master_weights()(attribute) if name in ("train", "eval") else attribute

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "_buffers": self._buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients of the model's parameters."""
        self.optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Step the wrapped optimizer on the master weights, with float32 copies of the gradients."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # bitsandbytes finds the embeddings, whose state stays in 32 bits, by the identity of their parameters.
        if not getattr(self.optimizer, "initialized", True):
            getattr(self.optimizer, "check_overrides", lambda: None)()
        with self._use_master_weights() as masters:
            for parameter, master in masters.items():
                master.grad = None if parameter.grad is None else parameter.grad.float()
            self.optimizer.step()
        return loss

    def state_dict(self) -> StateDict:
        """Return the wrapped optimizer's state, with a residual for each 16-bit parameter."""
        state_dict = self.optimizer.state_dict()
        states = dict(state_dict["state"])
        for index, parameter in self._index_parameters(state_dict):
            if parameter in self._buffers:
                states[index] = states.get(index, {}) | {RESIDUAL: self._buffers[parameter].detach()}
        return state_dict | {"state": states}

    @torch.no_grad()
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load this optimizer's state or the wrapped one's. Missing residuals start at zero."""
        states = {index: dict(state) for index, state in state_dict["state"].items()}
        self._buffers = {}
        for index, parameter in self._index_parameters(state_dict):
            residual = states.get(index, {}).pop(RESIDUAL, None)
            if residual is not None and parameter.dtype in SIXTEEN_BIT_DTYPES:
                self._get_buffer(parameter).copy_(residual)
        states = {index: state for index, state in states.items() if state}
        # torch casts the loaded state to the dtype of the parameters in the groups.
        stand_ins = {parameter: self._get_buffer(parameter) for parameter in self._list_parameters() if states}
        with self._substitute_parameters(stand_ins):
            self.optimizer.load_state_dict(state_dict | {"state": states})

    def _index_parameters(self, state_dict: StateDict) -> Iterator[tuple[Any, Tensor]]:
        indices = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        return zip(indices, chain.from_iterable(group["params"] for group in self.param_groups), strict=False)

    def _list_parameters(self) -> list[Tensor]:
        """List the trained 16-bit parameters."""
        parameters = chain.from_iterable(group["params"] for group in self.param_groups)
        return [each for each in parameters if each.dtype in SIXTEEN_BIT_DTYPES and each.requires_grad]

    def _get_buffer(self, parameter: Tensor) -> Tensor:
        if parameter not in self._buffers:
            self._buffers[parameter] = torch.zeros_like(parameter, dtype=torch.float32, requires_grad=True)
            state = self.state.get(parameter, {})  # Adagrad allocates it in its constructor.
            state |= {name: value.float() for name, value in state.items() if _has_dtype(value, parameter.dtype)}
        return self._buffers[parameter]

    @contextmanager
    def _use_master_weights(self) -> Iterator[dict[Tensor, Tensor]]:
        """Turn the buffers into master weights, and back into residuals on exit. Both conversions are exact."""
        masters = {parameter: self._get_buffer(parameter) for parameter in self._list_parameters()}
        with torch.no_grad():
            for parameter, master in masters.items():
                master.add_(parameter)
        try:
            with self._substitute_parameters(masters):
                yield masters
        finally:
            with torch.no_grad():
                for parameter, master in masters.items():
                    master.grad = None
                    master.sub_(parameter.copy_(master))

    @contextmanager
    def _substitute_parameters(self, substitutes: Mapping[Tensor, Tensor]) -> Iterator[None]:
        self._replace_parameters(substitutes)
        try:
            yield
        finally:
            self._replace_parameters({substitute: original for original, substitute in substitutes.items()})

    def _replace_parameters(self, replacements: Mapping[Tensor, Tensor]) -> None:
        for group in self.param_groups:
            group["params"][:] = [replacements.get(parameter, parameter) for parameter in group["params"]]
        for parameter, replacement in replacements.items():
            if parameter in self.state:
                self.state[replacement] = self.state.pop(parameter)


def _has_dtype(value: object, dtype: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype == dtype

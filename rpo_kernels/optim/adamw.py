"""AdamW with float32 precision for 16-bit parameters, in 2 more bytes each. `adamw_math.py` has the method."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from ..backends import Backend, choose_backend
from .adamw_compiled import CompiledAdamW, create_compiled_adamw
from .adamw_math import SIXTEEN_BIT_DTYPES, Coefficients, Operands, apply_adamw, compute_coefficients

if TYPE_CHECKING:
    from .adamw_kernel import MultiTensorAdamW

    type Launcher = MultiTensorAdamW | CompiledAdamW

RESIDUAL = "weight_residual"
_MOMENTS = ("exp_avg", "exp_avg_sq")


class CompensatedAdamW(Optimizer):
    """`torch.optim.AdamW` without rounding loss in 16-bit parameters. Each loads the other's state dict.

    Parameters may have any floating-point dtype and may be DTensors. They are updated in place, and gradients are only
    read. A step does not synchronize. On a GPU it is one compiled kernel for each 16-bit parameter, or with
    `backend="triton"` one launch for each parameter group and dtype.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        backend: str | Backend = "auto",
    ) -> None:
        if not (lr >= 0 and eps >= 0 and weight_decay >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError(f"AdamW got an invalid hyperparameter among {lr=}, {betas=}, {eps=}, {weight_decay=}.")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self._backend = backend
        self._launchers: dict[tuple[int, torch.device, torch.dtype], Launcher | None] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_backend", "auto")
        self._launchers = {}

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group_index, group in enumerate(self.param_groups):
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            for (step, device, dtype), bucket in self._build_buckets(parameters).items():
                coefficients = compute_coefficients(
                    step, float(group["lr"]), group["betas"], group["eps"], group["weight_decay"]
                )
                self._update_bucket(self._get_launcher(group_index, device, dtype), bucket, coefficients)
            torch.autograd.graph.increment_version(parameters)  # The kernel writes through raw addresses.
        return loss

    def _build_buckets(self, parameters: list[Any]) -> dict[tuple[int, torch.device, torch.dtype], list[Operands]]:
        """Advance each parameter's step count, and group the local tensors by step, device and dtype."""
        buckets = defaultdict(list)
        for parameter in parameters:
            state = self.state[parameter]
            if not state:
                state.update(_create_state(parameter, {}))
            state["step"] += 1
            operands = Operands(parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"], state.get(RESIDUAL))
            if type(parameter) is not nn.Parameter and hasattr(parameter, "to_local"):
                operands = _get_local_operands(operands)
            buckets[state["step"], operands.weight.device, parameter.dtype].append(operands)
        return buckets

    def _get_launcher(self, group_index: int, device: torch.device, dtype: torch.dtype) -> "Launcher | None":
        """Return what updates a bucket in fused kernels, or None where plain torch runs."""
        key = group_index, device, dtype
        if key not in self._launchers:
            self._launchers[key] = None
            if self._backend == "auto":
                if device.type == "cuda" and dtype in SIXTEEN_BIT_DTYPES:
                    self._launchers[key] = create_compiled_adamw(device, dtype)
            elif dtype in (*SIXTEEN_BIT_DTYPES, torch.float32):
                backend: Any = choose_backend(self._backend, device, dtype)
                if backend.name == "triton":
                    from .adamw_kernel import MultiTensorAdamW

                    self._launchers[key] = MultiTensorAdamW(backend, device, dtype)
        return self._launchers[key]

    @staticmethod
    def _update_bucket(launcher: "Launcher | None", bucket: list[Operands], coefficients: Coefficients) -> None:
        fused = []
        for operands in bucket:
            if launcher is not None and _fits_kernel(operands):
                fused.append(operands)
            elif operands.gradient.is_sparse:
                raise RuntimeError("AdamW does not support sparse gradients.")
            else:
                apply_adamw(operands, coefficients)
        if launcher is not None and fused:
            launcher.apply(fused, coefficients)

    def state_dict(self) -> StateDict:
        """Return the state in torch's format, where a step count is a tensor."""
        state_dict = super().state_dict()
        state_dict["state"] = {
            index: state | {"step": torch.tensor(float(state["step"]), device="cpu")}
            for index, state in state_dict["state"].items()
            if state
        }
        return state_dict

    @torch.no_grad()
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load this optimizer's state or `torch.optim.AdamW`'s. Missing residuals start at zero."""
        # The base class would cast every state tensor to its parameter's dtype.
        super().load_state_dict(state_dict | {"state": {}})
        indices = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        parameters = chain.from_iterable(group["params"] for group in self.param_groups)
        for index, parameter in zip(indices, parameters, strict=True):
            if saved := state_dict["state"].get(index):
                self.state[parameter] = _create_state(parameter, saved)


def _create_state(parameter: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
    """Allocate a parameter's state in the parameter's layout, with the values in `saved` or else zeros."""
    has_residual = parameter.dtype in SIXTEEN_BIT_DTYPES
    # A float16 second moment would underflow for gradients below 2e-4.
    dtypes = dict.fromkeys(_MOMENTS, torch.bfloat16 if has_residual else parameter.dtype)
    if has_residual:
        dtypes[RESIDUAL] = torch.int16
    state = {name: torch.zeros_like(parameter, dtype=dtype) for name, dtype in dtypes.items()}
    for name in _MOMENTS if saved else ():
        state[name].copy_(saved[name])
    # torch's AdamW keeps a loaded residual as a float tensor, and does not update it.
    if has_residual and RESIDUAL in saved and saved[RESIDUAL].dtype == torch.int16:
        state[RESIDUAL].copy_(saved[RESIDUAL])
    return {"step": int(saved.get("step", 0)), **state}


def _get_local_operands(operands: Any) -> Operands:
    """Return this rank's shards of DTensor operands. Tensor parallelism may leave the gradient as a partial sum."""
    operands = operands._replace(gradient=operands.gradient.redistribute(placements=operands.weight.placements))
    return Operands._make(None if tensor is None else tensor.to_local() for tensor in operands)


def _fits_kernel(operands: Operands) -> bool:
    """Check what the kernel assumes of raw addresses. The state tensors share one layout and device."""
    weight, gradient, exp_avg, _, residual = operands
    dtype = weight.dtype
    return (
        gradient.dtype is dtype
        and exp_avg.dtype is (dtype if residual is None else torch.bfloat16)
        and (residual is None) == (dtype is torch.float32)
        and exp_avg.get_device() == weight.get_device()
        and not gradient.is_sparse
        and weight.is_contiguous()
        and gradient.is_contiguous()
        and exp_avg.is_contiguous()
        and exp_avg.numel() == weight.numel() > 0
    )

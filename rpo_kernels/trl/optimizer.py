"""Selects the optimizer under which a trainer's 16-bit parameters receive their float32 update."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from ..backends import which_backend
from ..hf.wrappers import is_dtensor, patch_attribute
from ..optim import CompensatedAdamW, MasterWeightOptimizer, adamw, master_weights
from ..optim.adamw_math import SIXTEEN_BIT_DTYPES

_RESIDUAL_KEYS = (adamw.RESIDUAL, master_weights.RESIDUAL)
_REMEDY = (
    "Set optim='adamw_torch_fused', or load the model with dtype=torch.float32. "
    "master_weights=False accepts the rounding loss."
)


def needs_master_weights(parameter: Tensor, accelerator: Accelerator) -> bool:
    """Check for a trained 16-bit parameter of which the distributed engine keeps no float32 copy."""
    if parameter.dtype not in SIXTEEN_BIT_DTYPES or not parameter.requires_grad:
        return False
    if getattr(accelerator.state, "deepspeed_plugin", None) is not None:
        return False
    # Under mixed precision, accelerate upcasts the parameters that it is about to shard with FSDP2.
    return not (accelerator.is_fsdp2 and accelerator.mixed_precision != "no" and not is_dtensor(parameter))


def check_optimizer_name(name: str) -> None:
    """Refuse an `optim` that updates each parameter inside the backward pass, where no master weight reaches it."""
    if "lomo" in name or name.endswith("_layerwise"):
        raise ValueError(f"optim={name!r} would round the update of each 16-bit parameter. {_REMEDY}")


def add_master_weights(optimizer: Optimizer, *, is_replaceable: bool, allows_triton: bool = False) -> Optimizer:
    """Return an optimizer that applies `optimizer`'s float32 update to its 16-bit parameters.

    Args:
        is_replaceable: the trainer has just created `optimizer`, so no scheduler or caller refers to it.
        allows_triton: AdamW may run as one Triton launch, which has not yet run on a GPU.
    """
    if isinstance(optimizer, AcceleratedOptimizer):  # from an earlier `train` call, or prepared by the caller
        optimizer.optimizer = add_master_weights(optimizer.optimizer, is_replaceable=False)
        return optimizer
    if isinstance(optimizer, CompensatedAdamW | MasterWeightOptimizer):
        return optimizer
    if is_replaceable and _is_plain_adamw(optimizer):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        uses_triton = allows_triton and all(each.is_cuda and which_backend(each) == "triton" for each in parameters)
        return CompensatedAdamW(
            optimizer.param_groups,
            backend="triton" if uses_triton else "auto",
            **{name: optimizer.defaults[name] for name in ("lr", "betas", "eps", "weight_decay")},
        )
    if _has_inner_optimizer(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} delegates to another optimizer, which would round the update of each 16-bit "
            f"parameter. Leave out `optimizers`. {_REMEDY}"
        )
    return MasterWeightOptimizer(optimizer)


def _is_plain_adamw(optimizer: Optimizer) -> bool:
    options = ("amsgrad", "maximize", "capturable", "differentiable")
    has_options = any(group.get(name) for group in optimizer.param_groups for name in options)
    return type(optimizer) is torch.optim.AdamW and not has_options


def _has_inner_optimizer(optimizer: Optimizer) -> bool:
    values = [
        each for value in vars(optimizer).values() for each in (value if type(value) in (list, tuple) else [value])
    ]
    return any(isinstance(value, Optimizer) for value in values)


def _unwrap_optimizer(optimizer: Optimizer | None) -> Optimizer | None:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def count_state_bytes(parameter: Tensor, optimizer: Optimizer | None) -> int | None:
    """Count the optimizer's bytes for one parameter, assuming two moments. Return None without master weights."""
    optimizer = _unwrap_optimizer(optimizer)
    if parameter.dtype not in SIXTEEN_BIT_DTYPES:
        return None
    if isinstance(optimizer, CompensatedAdamW):
        return 6 * parameter.numel()
    # The master weight, its gradient and two moments, all in float32.
    return 16 * parameter.numel() if isinstance(optimizer, MasterWeightOptimizer) else None


@contextmanager
def allow_missing_residuals(optimizer: Optimizer | None, checkpoint: Path) -> Iterator[None]:
    """Let FSDP load a sharded checkpoint without residuals. It requests every key of the optimizer's state dict."""
    optimizer, directory = _unwrap_optimizer(optimizer), checkpoint / "optimizer_0"
    if not isinstance(optimizer, CompensatedAdamW | MasterWeightOptimizer) or not (directory / ".metadata").exists():
        yield
        return
    from torch.distributed.checkpoint import FileSystemReader

    saved_keys = {key.rpartition(".")[2] for key in FileSystemReader(directory).read_metadata().state_dict_metadata}
    missing_keys, get_state_dict = set(_RESIDUAL_KEYS) - saved_keys, optimizer.state_dict

    def get_saved_state_dict() -> StateDict:
        state_dict = get_state_dict()
        states = state_dict["state"].items()
        return state_dict | {
            "state": {index: {key: state[key] for key in state if key not in missing_keys} for index, state in states}
        }

    with patch_attribute(optimizer, "state_dict", get_saved_state_dict):
        yield

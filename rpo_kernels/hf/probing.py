"""Small forward passes that ask a model how it behaves, and leave it as it was."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..torch_compat import get_buffers, get_hooks
from .allowlist import get_qualified_name, is_known, iterate_functions
from .head.module import find_head, get_only_call, patch_head_input
from .plan import BatchPlan
from .wrappers import Forward, is_dtensor, patch_attribute

# A larger buffer holds quantized weights or a table, which a forward pass does not write to.
_MAX_COPIED_BUFFER_SIZE = 2**20
_MODULE_ATTRIBUTES = vars(nn.Module()).keys()


@contextmanager
def probing(model: PreTrainedModel, device: torch.device) -> Iterator[None]:
    """Disable dropout and gradients, and restore the model's state and the random state afterwards."""
    devices = [] if device.type == "cpu" else [device]
    with ExitStack() as stack:
        # In inference mode, nothing would show that a result needs a gradient.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Nothing is compiled for a probe's shapes.
        for module in model.modules():
            # On a CPU, bitsandbytes repacks a layer for good once it runs in eval mode, and it stops passing gradients.
            if not _is_quantized(module):
                stack.enter_context(patch_attribute(module, "training", False))
                if get_buffers(module) or _has_unknown_code(module):
                    stack.enter_context(_preserve_state(module))
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        # Autocast would otherwise reuse weights that it cast here, without their gradient.
        stack.callback(torch.clear_autocast_cache)
        yield


@contextmanager
def _preserve_state(module: nn.Module) -> Iterator[None]:
    """Give the module copies of its buffers and attributes, since observers and RoPE write to both."""
    tables = [(table, dict(table)) for table in (get_buffers(module), vars(module))]
    try:
        for table, earlier in tables:
            for name in earlier.keys() - _MODULE_ATTRIBUTES:
                table[name] = _copy_state(earlier[name])
        yield
    finally:
        for table, earlier in tables:
            for name, value in earlier.items():
                table[name] = value
            for name in table.keys() - earlier.keys():
                del table[name]


def _copy_state(value: Any) -> Any:
    if isinstance(value, Tensor):
        is_state = not value.requires_grad and value.numel() <= _MAX_COPIED_BUFFER_SIZE
        return value.clone() if is_state else value
    return value.copy() if type(value) in (list, dict, set) else value


def _has_unknown_code(module: nn.Module) -> bool:
    added = (vars(module).get("forward"), *(hook for hooks in get_hooks(module) for hook in hooks.values()))
    functions = (function for value in added for function in iterate_functions(value))
    return not (
        is_known(get_qualified_name(type(module)))
        and all(is_known(get_qualified_name(function)) for function in functions)
    )


def _is_quantized(module: nn.Module) -> bool:
    return any(type(part) is not nn.Parameter and not is_dtensor(part) for part in module.parameters(recurse=False))


def probe_ids(model: PreTrainedModel, rows: int, length: int) -> Tensor:
    """Return [rows, length] ordinary text tokens, on the host and the same on every rank."""
    text_config = model.config.get_text_config()
    special = [
        value
        for config in (model.config, text_config)
        for name, value in vars(config).items()
        if name.endswith(("_token_id", "_token_index"))
    ]
    size = min(text_config.vocab_size, 2048)
    ordinary = torch.tensor([token for token in range(size // 4, size) if token not in special], device="cpu")
    generator = torch.Generator().manual_seed(0)
    return ordinary[torch.randint(len(ordinary), (rows, length), generator=generator, device="cpu")]


def compute_head_input(
    model: PreTrainedModel, forward: Forward, plan: BatchPlan, training_modules: Sequence[nn.Module] = ()
) -> Tensor:
    """Return the hidden states [rows x positions, H] on the host. Only `training_modules` are in training mode."""
    with probing(model, plan.sources.device), ExitStack() as stack:
        for module in training_modules:
            stack.enter_context(patch_attribute(module, "training", True))
        given = stack.enter_context(patch_head_input(find_head(model), lambda hidden: hidden[:1, :1]))
        plan.run(forward).logits.clone()  # A tensor-parallel head's collective is awaited only by a use of its result.
    return get_only_call(given).flatten(0, 1).cpu().double()


def compute_distance(actual: Tensor, expected: Tensor, typical: bool = False) -> float:
    """Return the relative difference of the worst token, or the median: rounding may send a few to other experts."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return float(errors.median() if typical else errors.max())


def get_tolerance(is_low_precision: bool, device: torch.device) -> float:
    """Return the largest typical distance. Two attention kernels round differently, and a deep model amplifies that."""
    return 0.25 if is_low_precision else 1e-3 if device.type == "cpu" else 0.03  # A GPU may multiply float32 in TF32.

"""The PEFT details that the reference and resuming depend on."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor

from .weights import gather_full_tensor

# LoRA adds the product of two factors, and initializes one of them to zero.
_RANDOM_FACTORS = {"lora_A", "lora_embedding_B"}
_ZERO_FACTORS = {"lora_B", "lora_embedding_A"}

TRL_REFERENCE = "ref"  # TRL's name for its frozen copy of an adapter


def find_equal_original(weights: Mapping[str, Tensor], name: str) -> Tensor | None:
    """Find the frozen weight that this one of `modules_to_save` was copied from, if the two are still equal."""
    original = weights.get(re.sub(r"\.modules_to_save\.[^.]+", ".original_module", name))
    if original is None or original is weights[name] or original.requires_grad:
        return None
    is_equal = original.dtype == weights[name].dtype and torch.equal(
        gather_full_tensor(original), gather_full_tensor(weights[name])
    )
    return original if is_equal else None


def equals_base_model(model: Any) -> bool:
    """Check that disabling the adapters gives the model as it is now, and still will after any training."""
    if not is_peft_model(model) or any(model.peft_config[name].peft_type != "LORA" for name in model.active_adapters):
        return False
    if any(getattr(module, "merged", False) for module in model.modules()):
        return False
    weights, active = dict(model.named_parameters(remove_duplicate=False)), set(model.active_adapters)

    def is_neutral(name: str) -> bool:
        parts = set(name.split("."))
        if not parts & active:
            return not weights[name].requires_grad
        if parts & _ZERO_FACTORS:
            return not gather_full_tensor(weights[name]).any()
        return bool(parts & _RANDOM_FACTORS) or find_equal_original(weights, name) is not None

    # A list, because every rank must gather every weight.
    return all([is_neutral(name) for name in weights])  # noqa: C419


def is_adapter_weight(model: Any, name: str) -> bool:
    """Check whether the weight of this name is unused while the adapters are disabled."""
    return not set(getattr(model, "peft_config", ())).isdisjoint(name.split(".")[2:])  # after "base_model.model."


def load_adapter_weights(model: Any, directory: Path, name: str = "default") -> None:
    from peft import load_peft_weights, set_peft_model_state_dict

    set_peft_model_state_dict(model, load_peft_weights(str(directory), device="cpu"), adapter_name=name)


@contextmanager
def preserve_trainable(model: Any) -> Iterator[None]:
    """Restore which parameters are trainable. PEFT resets that whenever an adapter is loaded, set or deleted."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    yield
    if trainable:
        model.requires_grad_(False)
        for weight in trainable:
            weight.requires_grad_(True)


def delete_trl_reference(model: Any) -> None:
    """Delete TRL's frozen copy of the adapter, if the model has an inactive one."""
    if is_peft_model(model) and TRL_REFERENCE in set(model.peft_config) - set(model.active_adapters):
        with preserve_trainable(model):
            model.delete_adapter(TRL_REFERENCE)


@contextmanager
def preserve_adapters(model: Any, checkpoint: Path) -> Iterator[None]:
    """Wrap transformers' loading of a checkpoint, which activates only one adapter and adds any that it finds."""
    if not is_peft_model(model):
        yield
        return
    names, active = set(model.peft_config), list(model.active_adapters)
    with preserve_trainable(model):
        yield
        if len(model.peft_config) > 1 and (checkpoint / "adapter_config.json").exists():
            load_adapter_weights(model, checkpoint)  # transformers 5.8 skips the default adapter if there are others
        if TRL_REFERENCE not in names:
            delete_trl_reference(model)
        if len(active) > 1:
            model.base_model.set_adapter(active)

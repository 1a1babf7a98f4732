"""The patches to TRL's modules, and the workarounds for the libraries beneath it. Checked on TRL 1.21.

A trainer's type is determined by class name, because importing an unused TRL trainer may import vLLM.
"""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import trl
from accelerate import Accelerator
from accelerate.utils import fsdp2_apply_ac, fsdp2_prepare_model, is_peft_model
from torch import nn
from transformers import Trainer
from trl.models import prepare_deepspeed

from ..hf.compat import CHECKPOINT_FLAG
from ..hf.wrappers import is_sharded_weight, patch_attribute

SUPPORTED_TRAINERS = ("SFTTrainer", "DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer")


def is_trl_class(candidate: type) -> bool:
    return candidate.__module__.startswith("trl.")


def trl_bases(trainer: object) -> list[type]:
    """List the trainer's base classes that TRL defines."""
    return list(filter(is_trl_class, type(trainer).__mro__))


def is_a(trainer: object, *names: str) -> bool:
    """Check whether the trainer derives from a TRL class with one of these names."""
    return any(base.__name__ in names for base in trl_bases(trainer))


def generates(trainer: object) -> bool:
    """Check whether the trainer samples its own responses."""
    return is_a(trainer, "GRPOTrainer", "RLOOTrainer")


def _find_modules(trainer: object, name: str) -> list[ModuleType]:
    modules = dict.fromkeys(sys.modules[base.__module__] for base in trl_bases(trainer))
    return [module for module in modules if name in vars(module)]


def build_unused_name_error(trainer: object, name: str) -> RuntimeError:
    return RuntimeError(
        f"FusedMixin replaces `{name}` in TRL's trainers, and in TRL {trl.__version__} the constructor "
        f"of {type(trainer).__name__} does not use it. Upgrade rpo_kernels, or install an earlier TRL."
    )


@contextmanager
def patch_trl_globals(trainer: object, wrappers: Mapping[str, Callable[[Any], Any]], *, strict: bool) -> Iterator[None]:
    """Replace each named global of the trainer's TRL modules with `wrapper(original)`.

    TRL calls these in the middle of long methods, which offer nothing to override. With `strict`, each must exist.
    """
    with ExitStack() as stack:
        for name, wrap in wrappers.items():
            modules = _find_modules(trainer, name)
            if strict and not modules:
                raise build_unused_name_error(trainer, name)
            for module in modules:
                stack.enter_context(patch_attribute(module, name, wrap(vars(module)[name])))
        yield


def build_constructor_patches(
    trainer: object, set_up_model: Callable[..., None], load_model: Callable[..., Any], *, allows_head_adapter: bool
) -> dict[str, Callable[[Any], Any]]:
    """Build the patches that give TRL's constructor this package's head and reference.

    Args:
        set_up_model: replaces `add_fused_lm_head`.
        load_model: replaces `create_model_from_path`, and receives the original as its first argument.
    """
    patches: dict[str, Callable[[Any], Any]] = {"add_fused_lm_head": lambda _: set_up_model}
    if not is_a(trainer, "SFTTrainer"):
        patches["create_model_from_path"] = lambda load: partial(load_model, load)
        patches["is_adapter_zero_initialized"] = lambda _: lambda *_: True  # so that TRL adds no "ref" adapter
    if is_a(trainer, "DPOTrainer", "KTOTrainer"):
        patches["hash_module"] = lambda _: lambda _: None  # The reference's fingerprint keys the cache instead.
    if allows_head_adapter:  # TRL refuses one, because its own head would bypass it.
        patches["BaseTunerLayer"] = lambda _: ()
    return patches


def build_runtime_patches(policy: nn.Module) -> dict[str, Callable[[Any], Any]]:
    """Build the patches that keep TRL from traversing the policy in each reference pass.

    TRL also disables activation checkpointing there and in generation, and then enables it again on every layer with
    the raw `gradient_checkpointing_kwargs`, which breaks `every_n_layers` and `offload`.
    """
    has_adapter = is_peft_model(policy)
    return {
        "is_peft_model": lambda check: lambda model: has_adapter if model is policy else check(model),
        "disable_gradient_checkpointing": lambda _: lambda _, options=None: ignore_checkpoint_warning(options),
        "unwrap_model_for_generation": lambda unwrap: partial(_unwrap_without_checkpointing, unwrap),
    }


@contextmanager
def ignore_checkpoint_warning(checkpointing_options: Mapping[str, Any] | None) -> Iterator[None]:
    """Ignore the warning of a reentrant checkpoint under `no_grad`, where checkpointing has no other effect."""
    with ExitStack() as stack:
        if (checkpointing_options or {}).get("use_reentrant"):
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        yield


@contextmanager
def _unwrap_without_checkpointing(unwrap: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for module in model.modules():
            if vars(module).get(CHECKPOINT_FLAG):
                stack.enter_context(patch_attribute(module, CHECKPOINT_FLAG, False))
        yield stack.enter_context(unwrap(model, *args, **kwargs))


def uses_sharding_engine(accelerator: Accelerator) -> bool:
    """Check for FSDP or DeepSpeed, which wrap the policy and change its parameters' names and layout."""
    return any(getattr(accelerator.state, name, None) is not None for name in ("fsdp_plugin", "deepspeed_plugin"))


def reset_accelerate_state(model: nn.Module, accelerator: Accelerator) -> None:
    """Let accelerate prepare the model again. It would otherwise keep the precision of an earlier trainer."""
    if uses_sharding_engine(accelerator) or any(map(is_sharded_weight, model.parameters())):
        return
    vars(model).pop("_is_accelerate_prepared", None)
    if accelerator.mixed_precision == "no" and has_autocast_forward(model):
        model.forward = vars(model).pop("_original_forward")


def has_autocast_forward(model: nn.Module) -> bool:
    return "_original_forward" in vars(model)


def prepare_policy(trainer: Trainer) -> None:
    """Make the policy callable before `train`, which is when transformers passes it to FSDP or DeepSpeed."""
    accelerator, model = trainer.accelerator, trainer.model
    assert model is not None
    if trainer.is_deepspeed_enabled:
        if trainer.deepspeed is None and vars(trainer).get("_precompute_engine") is None:
            vars(trainer)["_precompute_engine"] = prepare_deepspeed(model, accelerator)
    elif trainer.is_fsdp_enabled and not any(model is prepared for prepared in accelerator._models):
        if not accelerator.is_fsdp2:
            trainer.model = trainer.model_wrapped = accelerator.prepare(model)
            return
        # `accelerator.prepare` would require an optimizer.
        if accelerator.state.fsdp_plugin.activation_checkpointing:
            accelerator.state.fsdp_plugin.set_auto_wrap_policy(model)
            fsdp2_apply_ac(accelerator, model)
        accelerator._models.append(fsdp2_prepare_model(accelerator, model))
    elif not trainer.is_fsdp_enabled and not trainer.place_model_on_device and not trainer.is_model_parallel:
        trainer._move_model_to_device(model, accelerator.device)


def keep_training_layout(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights on a CPU with AVX512-BF16.

    It does so permanently in a layer's first call in evaluation mode, and the repacked layer passes no gradient back.
    """
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            vars(module)["support_avx512bf16_for_cpu"] = False
            module.state_dict()  # bitsandbytes' public way to unpack a weight that an earlier call repacked

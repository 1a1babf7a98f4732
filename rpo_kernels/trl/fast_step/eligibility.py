"""Decides whether regrouping leaves the update unchanged, given the trainer's settings, its loss and its models."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainingArguments

from ...hf import last_route
from ...hf.head.module import find_head
from ...hf.probing import probe_ids, probing
from ...hf.structure import inspect_model
from ..compat import is_a, trl_bases
from ..version import is_tested
from .distributed import DistributedCapabilities
from .overrides import BATCH_METHODS, find_override
from .splitters.recorded import RecordedRows
from .splitters.responses import DIVISORS, Responses
from .splitters.rows import Rows


def steps_in_backward(args: TrainingArguments) -> bool:
    name = getattr(args.optim, "value", args.optim)
    return "lomo" in name or name.endswith("_layerwise")


def check_settings(trainer: Trainer) -> str | None:
    """Return what rules regrouping out whatever the loss and the models are, or None."""
    if name := find_override(trainer, *BATCH_METHODS):
        return f"{type(trainer).__name__} has a {name} of its own"
    if steps_in_backward(trainer.args):
        return "the optimizer steps in every backward pass"
    if trainer.args.neftune_noise_alpha is not None:
        return "NEFTune scales its noise by the length of a row"
    if getattr(trainer.args, "ddp_static_graph", None):
        return "ddp_static_graph expects every backward pass to be like the first"
    if trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin.zero_stage != 3:
        return "of DeepSpeed's stages, only ZeRO-3 has been tested with any number of microbatches"
    parallelism = trainer.accelerator.parallelism_config
    if parallelism is not None and (parallelism.cp_enabled or parallelism.sp_enabled):
        return "context parallelism splits each row between ranks"
    return None


def select_splitter(trainer: Trainer) -> Rows | str:
    """Return the splitter for the loss of one of TRL's trainers, or why it has none."""
    args: Any = trainer.args  # the config of whichever trainer this is
    unknown = f"the loss of {type(trainer).__name__} is not known to be a sum over rows"
    if not is_tested() or any(not base.__module__.startswith("trl.trainer.") for base in trl_bases(trainer)):
        return unknown
    if getattr(trainer, "aux_loss_enabled", False):
        return "the router loss couples a batch's rows"
    if name := find_override(trainer, "_get_per_token_logps_and_entropies"):
        return f"{type(trainer).__name__} has a {name} of its own"
    if getattr(trainer, "padding_free", False) or getattr(args, "packing", False):
        return "TRL has packed the rows"
    if is_a(trainer, "SFTTrainer"):
        needs_logits = trainer.compute_loss_func is not None or trainer.label_smoother is not None
        return "compute_loss_func and label smoothing need a batch's logits" if needs_logits else RecordedRows()
    if is_a(trainer, "GRPOTrainer") and args.top_entropy_quantile < 1:
        return "top_entropy_quantile compares a batch's tokens"
    if is_a(trainer, "GRPOTrainer") and args.loss_type in DIVISORS:
        return Responses(DIVISORS[args.loss_type])
    if is_a(trainer, "KTOTrainer"):
        return "KTO's KL term is a mean over a batch"
    return Responses("rows") if is_a(trainer, "RLOOTrainer") else unknown


class ModelEligibility(NamedTuple):
    """Whether a row's result depends on the rest of its batch."""

    reason: str | None = None
    max_width: float = math.inf  # exclusive

    def get_fallback_reason(self, width: int) -> str | None:
        """Return why batches of up to `width` columns cannot be regrouped, or None."""
        if self.reason is None and width >= self.max_width:
            return f"from {self.max_width} positions on, the model's RoPE depends on a batch's longest row"
        return self.reason


def check_models(
    models: Sequence[PreTrainedModel],
    probe: Callable[..., Any],
    distributed: DistributedCapabilities,
    device: torch.device,
    *,
    has_allowed_wrappers: bool,
    pads_left: bool,
) -> ModelEligibility:
    """Inspect the policy and then any reference. `probe` calls the policy as the trainer does."""
    reasons = (inspect_model(model, model.forward, find_head(model)).obstacle for model in models)
    reason = next(filter(None, reasons), None)
    if reason is None and not has_allowed_wrappers:
        reason = "a hook or a wrapper around the model is not known to treat each row by itself"
    if distributed.all_reduce_max(reason is not None)[0]:  # The probe must not run the user's code.
        return ModelEligibility(reason or "another rank's model has a part that is not known")
    ids = probe_ids(models[0], 1, 4).repeat(2, 1).to(device)
    labels = torch.where(torch.arange(4, device=device) == 3, ids, -100)
    mask = (torch.arange(4, device=device) >= int(pads_left)).long().repeat(2, 1)
    with probing(models[0], device):
        probe(input_ids=ids, attention_mask=mask, labels=labels)
    route = last_route(models[0])
    if route is None or not route.packed:
        return ModelEligibility(
            f"the model runs padded ({route.reason if route else 'another head answers its calls'})"
        )
    return ModelEligibility(None, min(map(_get_rope_threshold, models)))


def _get_rope_threshold(model: nn.Module) -> float:
    """Return the length from which dynamic or long RoPE changes its frequencies."""
    lengths: list[Any] = [math.inf]
    for module in model.modules():
        # A dictionary, if each type of layer has its own.
        if any(kind in str(vars(module).get("rope_type")) for kind in ("dynamic", "longrope")):
            config: Any = module.config
            nested = [config.rope_parameters, *config.rope_parameters.values()]
            lengths += [config.max_position_embeddings]
            lengths += [each.get("original_max_position_embeddings") for each in nested if isinstance(each, dict)]
    return min(filter(None, lengths))

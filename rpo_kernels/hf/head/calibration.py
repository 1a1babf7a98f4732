"""Learns what a model does to its head's output, and picks the fastest route that reproduces its logits."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...head.options import HeadOptions
from ...torch_compat import get_parameters
from ..errors import UnsupportedModelError, is_out_of_memory
from ..plan import BatchPlan
from ..probing import probe_ids, probing
from ..wrappers import Forward, all_reduce_max_if_sharded, is_dtensor, is_sharded
from .module import find_head, get_only_call, patch_forward, patch_head_input, patch_head_output, plain_linears
from .routes import HeadPlan, HeadRoute, match_dtensor, score_batch
from .transform import LogitTransform, build_probe_logits

_POSITIONS = 8


class _Observation(NamedTuple):
    """The model's own result for the first few positions of the first row."""

    inputs: dict[str, Any]
    shape: tuple[int, ...]  # [rows, positions] of the hidden states
    head_output: Tensor
    logits: Tensor
    placements: tuple[Any, ...] | None  # of the head's weight during its call, if that is a DTensor


@torch.inference_mode(False)
def learn_head(
    model: PreTrainedModel, forward: Forward, inputs: dict[str, Any], device: torch.device, is_trusted: bool
) -> HeadPlan:
    """Select the head's route. The caller's `inputs` are used only if the model cannot run on text alone."""
    head = find_head(model)
    text = {"input_ids": probe_ids(model, 1, _POSITIONS).to(device), "use_cache": False, "return_dict": True}
    try:
        observation = _observe(model, forward, text, device)
    except Exception as error:
        if isinstance(error, UnsupportedModelError) or is_out_of_memory(error):
            raise
        observation = _observe(model, forward, inputs, device)
    is_trusted = not all_reduce_max_if_sharded(not is_trusted, model, device)
    probe = build_probe_logits(observation.head_output.shape[-1], observation.head_output.device)
    full = HeadPlan("full", observation.logits.shape[-1], probe, None, observation.placements is not None)
    if not is_trusted and (is_sharded(model) or not plain_linears(head)):  # A rank cannot repeat a call by itself.
        return full
    transform = _learn_transform(model, forward, observation.inputs, probe, device)

    routes: list[HeadRoute] = []
    split_by_vocabulary = (
        observation.placements is not None
        and len(observation.placements) == 1
        and observation.placements[0].is_shard(0)
    )
    if transform and plain_linears(head) and (observation.placements is None or split_by_vocabulary):
        routes.append("fused")
    if transform and observation.placements is None:
        routes.append("chunked")
    failure = None
    for route in (*routes, "replayed") if is_trusted else routes[:1]:
        plan = HeadPlan(route, observation.logits.shape[-1], probe, transform, observation.placements is not None)
        try:
            wrong = not _reproduces(model, forward, plan, observation, device)
        except Exception as error:
            if route == "fused" or is_out_of_memory(error):
                raise  # a fault of the kernels must not pass for a slow head
            wrong, failure = True, error
        if not all_reduce_max_if_sharded(wrong, model, device):
            return plan
    if not is_trusted:
        return full
    raise UnsupportedModelError(
        f"{type(model).__name__}'s logits at a position are not a function of the lm-head's input at that position, "
        "so they cannot be computed in parts"
    ) from failure


def _observe(model: PreTrainedModel, forward: Forward, inputs: dict[str, Any], device: torch.device) -> _Observation:
    head = find_head(model)
    placements: list[Any] = []

    def shorten(hidden: Tensor) -> Tensor:
        if hidden.ndim != 3:
            raise UnsupportedModelError(f"the lm-head's input must be [rows, positions, H], not {list(hidden.shape)}")
        return hidden[:1, :_POSITIONS]

    def record_placements(module: nn.Module, own_forward: Forward, *args: Any, **kwargs: Any) -> Tensor:
        # Within its own module's call, FSDP's shard is whole: only tensor parallelism leaves a DTensor.
        weight: Any = get_parameters(module).get("weight")
        placements.append(weight.placements if is_dtensor(weight) else None)
        return own_forward(*args, **kwargs)

    with (
        probing(model, device),
        patch_head_input(head, shorten) as given,
        patch_forward(plain_linears(head) or [head], record_placements),
        patch_head_output(head) as head_outputs,
    ):
        logits = getattr(forward(**inputs), "logits", None)
    hidden = get_only_call(given)
    if logits is None or logits.shape[:-1] != shorten(hidden).shape[:-1]:
        raise UnsupportedModelError(
            "the model's output needs `logits`, with one row for each that its lm-head is given"
        )
    if not logits.amax(-1).isfinite().all():
        raise UnsupportedModelError("the model's own logits are not finite: check its weights and its dtype")
    return _Observation(inputs, tuple(hidden.shape[:-1]), head_outputs[0], logits, placements[0])


def _learn_transform(
    model: PreTrainedModel, forward: Forward, inputs: dict[str, Any], probe: Tensor, device: torch.device
) -> LogitTransform | None:
    head = find_head(model)

    def run_head(_: nn.Module, __: Forward, hidden: Tensor, *args: object, **kwargs: object) -> Tensor:
        torch.set_grad_enabled(True)  # a transform with parameters of its own shows by needing a gradient
        return match_dtensor(hidden, probe.clone())

    try:
        with probing(model, device), patch_forward([head], run_head), patch_head_output(head):
            logits = forward(**inputs).logits
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None  # the transform needs more than the logits
    return None if logits.requires_grad else LogitTransform.fit(probe, logits.to(probe.device))


def _reproduces(
    model: PreTrainedModel, forward: Forward, plan: HeadPlan, observation: _Observation, device: torch.device
) -> bool:
    logits = observation.logits[0].cpu()
    # Leaving positions out shows a head that mixes them.
    positions = torch.arange(len(logits) - 1, -1, -2, device="cpu").flip(0)
    # The likeliest token's log-probability may be 0 whatever the logits, and a random token may be banned.
    expected, targets = (part[:, 1] for part in logits[positions].log_softmax(-1).topk(2))
    batch = BatchPlan(observation.inputs, observation.shape, positions, targets)
    with probing(model, device):
        tokens, _ = score_batch(model, forward, plan, batch, HeadOptions(), verifies=True)
    return bool(
        (tokens.logprobs.cpu() - expected).abs().max()
        <= _estimate_rounding_error(observation, logits[positions], device)
    )


def _estimate_rounding_error(observation: _Observation, logits: Tensor, device: torch.device) -> float:
    """Bound the error of logits that were rounded to the model's dtype, or multiplied in TF32 on a GPU."""
    size = float(logits.amax(-1).abs().max()) + float(observation.head_output.abs().max())
    return 4 * max(torch.finfo(observation.head_output.dtype).eps, 1e-5 if device.type == "cpu" else 1e-3) * size + 1e-4

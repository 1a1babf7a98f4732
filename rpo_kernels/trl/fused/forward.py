"""The forward that computes a trainer's log-probabilities.

There is one call, `model(..., labels=labels, fused_lm_head=head)`. `head` is a `FusedHead`, or True, as TRL passes it,
for the model's default one.
"""

import inspect
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from ...hf import forward_logprobs
from .output import build_fused_output

_TEXT_TENSORS = {"input_ids", "attention_mask", "labels", "support_ids", "score_ids"}


class FusedHead(NamedTuple):
    """The options of a call."""

    stats: tuple[str, ...]
    share_prompts: bool
    temperature: float = 1.0
    float32_head: bool = False
    positions_from_mask: bool = False  # left padding takes no position, as in `generate`
    eight_bit: bool = False


def add_fused_forward(model: PreTrainedModel, head: FusedHead, *, keeps_default: bool = False) -> None:
    """Install the fused forward with `head` as its default. Other calls, such as `generate`'s, pass through.

    Args:
        keeps_default: leave `fused_lm_head=True` to any trainer that has set up the model before.
    """
    outermost = inspect.unwrap(model.forward, stop=_takes_fused_head)
    is_installed = getattr(outermost, "__globals__", None) is globals()
    if not (keeps_default and _takes_fused_head(outermost)):
        vars(model)["_default_head"] = head
    elif not is_installed:
        vars(model)["_default_head"] = None  # TRL's own head
    if is_installed:
        return
    # On the model and not in the closure, so that a deep copy runs its own weights. A list, because one of TRL's
    # trainers may wrap this forward, after which this one is installed again.
    earlier_forwards = vars(model).setdefault("_earlier_forwards", [])
    depth = len(earlier_forwards)
    earlier_forwards.append(model.forward)

    def forward(self: PreTrainedModel, *args: Any, fused_lm_head: FusedHead | bool = False, **inputs: Any) -> Any:
        inner_forward = vars(self)["_earlier_forwards"][depth]
        head = vars(self)["_default_head"] if fused_lm_head is True else fused_lm_head
        if not head:
            return inner_forward(*args, **inputs, **{"fused_lm_head": True} if fused_lm_head else {})
        inputs |= zip(inspect.signature(inner_forward).parameters, args, strict=False) if args else {}
        loss_options = _pop_loss_options(self, inputs)
        tokens, _ = forward_logprobs(self, inner_forward, **_build_keywords(self, head, inputs))
        shift = inputs.get("shift_labels") is None
        return build_fused_output(tokens, inputs["labels" if shift else "shift_labels"], shift=shift, **loss_options)

    # `generate` decides from the signature which inputs to pass.
    forward.__signature__ = inspect.signature(type(model).forward)  # type: ignore[attr-defined]
    model.forward = MethodType(forward, model)


def _takes_fused_head(forward: Any) -> bool:
    """Check the function's real keywords, which its `__signature__` may hide."""
    return "fused_lm_head" in (getattr(forward, "__kwdefaults__", None) or {})


def _pop_loss_options(model: PreTrainedModel, inputs: dict[str, Any]) -> dict[str, Any]:
    if (coefficient := inputs.pop("router_aux_loss_coef", None)) is None:
        coefficient = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
    return {"num_items": inputs.pop("num_items_in_batch", None), "aux_loss_coef": coefficient}


def _build_keywords(model: PreTrainedModel, head: FusedHead, inputs: dict[str, Any]) -> dict[str, Any]:
    """Build the keywords of `forward_logprobs`."""
    keywords = {name: getattr(head, name) for name in ("stats", "share_prompts", "temperature", "float32_head")}
    if head.eight_bit:
        keywords["eight_bit"] = True
    if head.positions_from_mask and _is_padded_text(model, inputs):
        keywords["position_ids"] = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
    return keywords | {name: value for name, value in inputs.items() if value is not None or name not in keywords}


def _is_padded_text(model: PreTrainedModel, inputs: dict[str, Any]) -> bool:
    """Check whether `generate` would derive this batch's positions from its mask. With images, the model does it."""
    tensors = {name for name, value in inputs.items() if isinstance(value, Tensor)}
    return (
        {"input_ids", "attention_mask"} <= tensors <= _TEXT_TENSORS
        and inputs["attention_mask"].shape == inputs["input_ids"].shape
        and "position_ids" in inspect.signature(type(model).forward).parameters
    )

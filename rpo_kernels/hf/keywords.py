"""Sorts out the keywords that a call passes on to the model."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import TransformersKwargs

from ..torch_compat import get_hooks
from .allowlist import get_qualified_name, is_known, iterate_functions
from .request import OWN_KEYWORDS
from .wrappers import Forward

# Models take these without naming them, or wrappers pass them to any model.
_ALWAYS_ACCEPTED = {
    *TransformersKwargs.__annotations__,
    *("input_ids", "attention_mask", "inputs_embeds", "past_key_values", "use_cache", "return_dict", "logits_to_keep"),
    *("token_type_ids", "mm_token_type_ids", "cache_position", "seq_idx"),  # from tokenizers and collators
}


def select_model_inputs(model: PreTrainedModel, forward: Forward, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords that have an effect. Raise for one that the model's `**kwargs` would ignore."""
    inputs = {name: value for name, value in keywords.items() if value is not None}
    for name in inputs.keys() - _ALWAYS_ACCEPTED:
        if name not in _iterate_keywords(model, forward):
            close = difflib.get_close_matches(
                name, [*OWN_KEYWORDS, *_ALWAYS_ACCEPTED, *_iterate_keywords(model, forward)], 1
            )
            hint = f": did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"neither model_logprobs nor {type(model).__name__} takes the keyword {name!r}{hint}")
    inputs.pop("num_items_in_batch", None)  # It scales the model's own loss.
    if type(inputs.get("logits_to_keep")) is int and inputs["logits_to_keep"] == 0:  # which keeps all
        del inputs["logits_to_keep"]
    tokens, positions = inputs.get("input_ids", inputs.get("inputs_embeds")), inputs.get("position_ids")
    if isinstance(tokens, Tensor) and isinstance(positions, Tensor) and positions.shape[:-1] == (1,):
        inputs["position_ids"] = positions.expand(len(tokens), -1)  # as the model would broadcast them
    return inputs | {"use_cache": False, "return_dict": True}


def _iterate_keywords(model: PreTrainedModel, forward: Forward) -> Iterator[str]:
    """Yield the parameters of the model and of the models inside it, and what the user's own code may look up."""
    yield from _parameters(forward)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            for kind in type(module).__mro__:
                yield from _parameters(vars(kind).get("forward"))
        hooks = (hook for hooks in get_hooks(module) for hook in hooks.values())
        for value in (forward if module is model else module.forward, *hooks):
            for function in iterate_functions(value):
                if not is_known(get_qualified_name(function)):
                    yield from _parameters(function)
                    yield from (constant for constant in function.__code__.co_consts if isinstance(constant, str))


def _parameters(value: object) -> Iterator[str]:
    for function in iterate_functions(value):
        # Our own forward, which a trainer puts on the model, has this library's keywords.
        if not get_qualified_name(function).startswith("rpo_kernels."):
            yield from inspect.getargs(function.__code__).args

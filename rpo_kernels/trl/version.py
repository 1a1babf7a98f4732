"""The TRL releases whose call into the model this package supports."""

import dataclasses
import functools
import inspect
import logging
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from ..head.statistics import STATS

logger = logging.getLogger(__name__)

OLDEST = (1, 21)
NEWEST_TESTED = (1, 21)

# The call in the newest tested release.
_HEAD_SETTINGS = {"temperature": 1.0, "cast_lm_head_to_fp32": False, "outputs": ("log_probs",)}
_CALL_KEYWORDS = {"fused_lm_head": False} | dict.fromkeys(
    ("labels", "shift_labels", "num_items_in_batch", "support_ids", "score_ids", "router_aux_loss_coef")
)
OUTPUT_FIELDS = ("loss", "log_probs", *STATS, "score_log_probs", "label_mask", "aux_loss")


def check_trl_version() -> None:
    needed = 'rpo_kernels.trl needs TRL {0}.{1} or later, and {2} is installed. Run: pip install "trl>={0}.{1}"'
    try:
        installed = version("trl")
    except PackageNotFoundError:
        raise ImportError(needed.format(*OLDEST, "none")) from None
    if _parse_release(installed) < OLDEST:
        raise ImportError(needed.format(*OLDEST, installed))
    if is_tested():
        return
    newer = "TRL {} is newer than {}.{}, the last release that rpo_kernels was tested with".format(
        installed, *NEWEST_TESTED
    )
    try:
        differences = _find_call_differences()
    except (ImportError, AttributeError, TypeError) as error:
        differences = [str(error)]
    if differences:
        raise ImportError(
            f"{newer}, and it calls the model in another way: {'; '.join(differences)}. Upgrade rpo_kernels, "
            f'or run: pip install "trl<{NEWEST_TESTED[0]}.{NEWEST_TESTED[1] + 1}"'
        )
    _warn_once(f"{newer}. Its call into the model is unchanged, so it is used.")


def is_tested() -> bool:
    return _parse_release(version("trl")) <= NEWEST_TESTED


def _parse_release(installed: str) -> tuple[int, ...]:
    return tuple(map(int, installed.split(".")[:2]))


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _find_call_differences() -> list[str]:
    """Install TRL's head on a model without weights, and compare its arguments and outputs with the tested ones."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl.trainer import utils

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=0))
    utils.add_fused_lm_head(model)
    settings = list(inspect.signature(utils.add_fused_lm_head).parameters.values())[1:]
    fields = dataclasses.fields(utils.FusedCausalLMOutput)
    return [
        *_compare_defaults("add_fused_lm_head", {each.name: each.default for each in settings}, _HEAD_SETTINGS),
        *_compare_defaults("the forward", getattr(model.forward, "__kwdefaults__", None) or {}, _CALL_KEYWORDS),
        *_compare_defaults("the output", dict.fromkeys(each.name for each in fields), dict.fromkeys(OUTPUT_FIELDS)),
    ]


def _compare_defaults(subject: str, actual: dict[str, Any], expected: dict[str, Any]) -> list[str]:
    return [
        *(f"{subject} has a new `{name}`" for name in actual if name not in expected),
        *(f"{subject} has no `{name}`" for name in expected if name not in actual),
        *(
            f"{subject} has another default for `{name}`"
            for name in actual
            if actual[name] != expected.get(name, actual[name])
        ),
    ]

"""Disables every kind of dropout. TRL finds only `nn.Dropout`, and most attention layers hold a plain float."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers import PreTrainedConfig

# Router jitter is training-only noise, so it is disabled too. PhiMoE's `router_jitter_noise` also acts in evaluation.
RATE = re.compile(r"dropout|pdrop|(layer|attn_|^)drop$|drop_(prob|rate|path)|^(input_)?jitter_noise$|moe_jitter_eps")

Rates = list[tuple[dict[str, object], str, float]]
"""Each rate's dictionary, key and value."""


def disable_dropout(model: nn.Module) -> Rates:
    """Set the rates in the modules to 0. Return those in the configs, which must be saved as they are."""
    configs = {}
    for module in model.modules():
        for table, name, _ in _find_rates(module):
            table[name] = 0.0
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            configs[id(config)] = config
    return [rate for config in configs.values() for rate in _find_rates(config)]


@contextmanager
def zero_rates(rates: Rates) -> Iterator[None]:
    """Zero the rates temporarily, for layers that read their config in every call, as Falcon's do."""
    for table, name, _ in rates:
        table[name] = 0.0
    try:
        yield
    finally:
        for table, name, rate in rates:
            table[name] = rate


def _find_rates(owner: object) -> Rates:
    rates: Rates = []
    for name, value in vars(owner).items():
        if RATE.search(name) or (name == "p" and "Drop" in type(owner).__name__):
            # PEFT keeps a rate for each adapter.
            table, keys = (value, list(value)) if isinstance(value, dict) else (vars(owner), [name])
            rates += [(table, key, table[key]) for key in keys if isinstance(table[key], float) and table[key]]
    return rates

"""The bare matmuls of a case: each real token once through each linear layer, and each scored one through the head."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ..measure import elapsed_seconds
from .cases import SHAPES, Case

# The reference's pass. KTO adds two for its KL term, and RLOO one for the policy that sampled.
PASSES_WITHOUT_GRADIENT = {"rpo": 1, "sft": 0, "kto": 3, "grpo": 0, "rloo": 2}
MOST_ROWS = 4096


def time_matmuls(case: Case, device: torch.device) -> dict[str, Any]:
    """Time the matmuls, with a prompt once for all its responses. Attention and adapters are left out."""
    shape, prompts, extra = SHAPES[case.model], case.sample_timed_prompts(), PASSES_WITHOUT_GRADIENT[case.trainer]
    if shape.settings:
        return {"status": "only plain dense layers are counted"}
    scored = sum(sum(prompt.responses) for prompt in prompts)
    positions = scored + sum(prompt.length for prompt in prompts)
    width, inner, layers = shape.hidden_size, shape.intermediate_size, shape.num_hidden_layers
    keys = width // shape.num_attention_heads * shape.num_key_value_heads
    layer = [(width + 2 * keys, width), (width, width), (2 * inner, width), (width, inner)]
    empty = partial(torch.empty, dtype=torch.bfloat16, device=device)

    def seconds_of(outputs: int, inputs: int, tokens: int, copies: int) -> float:
        calls = max(-(-tokens // MOST_ROWS), case.examples // case.examples_per_update)
        weight, hidden, gradient = (
            empty(size).normal_() for size in ((outputs, inputs), (tokens // calls, inputs), (tokens // calls, outputs))
        )

        def run() -> None:
            for _ in range(calls * copies):
                for _ in range(1 + extra):
                    torch.mm(hidden, weight.T)
                torch.mm(gradient, weight)
                if case.tuning == "full":
                    torch.mm(gradient.T, hidden)

        return min(elapsed_seconds(run, device) for _ in range(2))

    seconds = sum(seconds_of(*size, positions, layers) for size in layer) + seconds_of(
        shape.vocab_size, width, scored, 1
    )
    return {"seconds": seconds, "positions": positions, "positions_without_gradient": extra * positions}

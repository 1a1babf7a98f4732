"""Random prefix trees of rows, and the comparison of their packed and padded results."""

import peft
import torch
from hypothesis import strategies as st

from rpo_kernels.hf import last_route, model_logprobs
from tests.hf.compare import assert_same_result

TEXTS = st.lists(st.integers(40, 42), max_size=14)


def rows_to_batch(rows, left=False):
    """Pad rows that are each a prompt and a response."""
    width = max(len(prompt) + len(response) for prompt, response in rows)

    def pad(values, filler):
        padding = [filler] * (width - len(values))
        return padding + values if left else values + padding

    return {
        "input_ids": torch.tensor([pad(prompt + response, 0) for prompt, response in rows]),
        "attention_mask": torch.tensor([pad([1] * len(prompt + response), 0) for prompt, response in rows]),
        "labels": torch.tensor([pad([-100] * len(prompt) + response, -100) for prompt, response in rows]),
    }


@st.composite
def draw_trees(draw, pads_left=True):
    """Draw a batch in which each prompt continues a prefix of an earlier one."""
    prompts = [[40, *draw(TEXTS)]]
    for _ in range(draw(st.integers(0, 8))):
        parent = draw(st.sampled_from(prompts))
        prompts.append(parent[: draw(st.integers(1, len(parent) + 8))] + draw(TEXTS))
    rows = [(prompt, draw(TEXTS)) for prompt in prompts] + [([41], [40, 41])]
    return rows_to_batch(draw(st.permutations(rows)), left=pads_left and draw(st.booleans()))


def add_lora(model, **options):
    """Add an adapter that is not zero to every linear layer of the backbone."""
    torch.manual_seed(0)
    # PEFT refuses the output projection of a Mamba mixer, whose weight a fused kernel may read.
    linears = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    names = [name for name in linears if not name.endswith(("lm_head", "out_proj", "dt_proj"))]
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, lora_alpha=1, target_modules=names, init_lora_weights=False, **options)
    )


def assert_packed_equals_padded(model, batch):
    """Compare values and gradients within 1e-5. Return the packed call's route."""

    def compute(share_prompts):
        return model_logprobs(model, **batch, share_prompts=share_prompts).logprobs

    assert_same_result(model, lambda: compute(True), lambda: compute(False))
    route = last_route(model)
    assert route.packed or batch["attention_mask"].all(), route.reason
    return route

"""Rows that share their images encode them once, and are packed with their text."""

import pytest
import torch

from rpo_kernels.hf import last_route, model_logprobs, trust
from tests.hf.compare import assert_matches_own_logits
from tests.hf.trees import add_lora, rows_to_batch
from tests.small_models import build_image_inputs, enable_checkpointing, small_vision_model

MODEL_TYPES = ["gemma3", "gemma4", "llava", "qwen2_vl", "qwen3_5", "qwen3_vl", "smolvlm"]
# Each row is its prompt and its response. In a prompt, a string names an image.
PAIRS = [
    ([50, 51, "cat", 52, 53], [60] * 20),
    ([50, 51, "dog", 52, 53], [61, 62]),
    (["cat", 54, "wide", 55], [63] * 4),
    ([50, 51, 56], [64] * 3),
]
ROWS = [*PAIRS, *((prompt, [70, 71, 72]) for prompt, _ in PAIRS)]


def build_batch(model, rows, left=False):
    prompts, inputs = build_image_inputs(model, [prompt for prompt, _ in rows])
    batch = rows_to_batch([(prompt, row[1]) for prompt, row in zip(prompts, rows, strict=True)], left)
    is_image = (batch["input_ids"] == model.config.image_token_id).long()
    type_name = {"gemma3": "token_type_ids", "llava": None, "smolvlm": None}.get(
        model.config.model_type, "mm_token_type_ids"
    )
    return batch | inputs | ({type_name: is_image} if type_name else {})


def record_image_sizes(model, monkeypatch):
    """Return a list that receives the number of pixel values in each call of the image encoder."""
    sizes, owner = [], model.base_model
    encode = owner.get_image_features

    def record_size(pixel_values, *args, **kwargs):
        sizes.append(int(pixel_values.count_nonzero()))
        return encode(pixel_values, *args, **kwargs)

    monkeypatch.setattr(owner, "get_image_features", record_size)
    return sizes


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_pairs_share_their_images(model_type, monkeypatch):
    model = small_vision_model(model_type)
    sizes, batch = record_image_sizes(model, monkeypatch), build_batch(model, ROWS)
    trust(model.base_model.get_image_features)
    assert_matches_own_logits(model, batch)
    assert last_route(model).packed, last_route(model).reason
    assert 2 * sizes[-1] == sizes[0]
    assert_matches_own_logits(model, build_batch(model, ROWS[::-1], left=True))
    assert last_route(model).packed, last_route(model).reason


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl"])
def test_checkpointed_lora_and_images_after_scored_tokens(model_type):
    model = small_vision_model(model_type)
    batch = build_batch(model, ROWS)
    batch["labels"][:, 1] = 51
    batch["labels"][4] = -100
    enable_checkpointing(model)
    model = add_lora(model)
    assert_matches_own_logits(model, batch)
    assert last_route(model).packed, last_route(model).reason


def test_a_bidirectional_prompt_is_not_shared_in_part():
    model = small_vision_model("gemma3")
    batch = rows_to_batch([([50, 51, 52, 53], [60] * 5), ([50, 51, 52, 54], [61] * 3)])
    batch["token_type_ids"] = (batch["labels"] == -100).long() * batch["attention_mask"]
    assert_matches_own_logits(model, batch)
    assert "share only in part" in last_route(model).reason


def test_an_image_encoder_with_batch_statistics_runs_padded():
    model = small_vision_model("llava")
    encoder = model.model.vision_tower
    getattr(encoder, "vision_model", encoder).pre_layrnorm = torch.nn.BatchNorm1d(5)
    model_logprobs(model, **build_batch(model, ROWS))
    assert "takes statistics over the batch" in last_route(model).reason


def test_positions_that_differ_from_the_models_own_are_noticed(monkeypatch):
    from rpo_kernels.hf.images import BatchImages

    model = small_vision_model("qwen3_vl").bfloat16()
    monkeypatch.setattr(BatchImages, "compute_positions", lambda *_: None)
    model_logprobs(model, **build_batch(model, ROWS))
    assert "positions follow a rule that is not known" in last_route(model).reason

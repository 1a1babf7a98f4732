"""Random text of a case's lengths, and responses that take the place of generation."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from .cases import IMAGE_TOKEN_COUNT, Case, Prompt

EOS, PAD, IMAGE = 0, 1, 500
WORDS = ["<eos>", "<pad>", *(f"w{index}" for index in range(2, 500))]


def make_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = {word: index for index, word in enumerate(WORDS)} | {"<image>": IMAGE}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<pad>")


def make_dataset(case: Case, prompts: list[Prompt]) -> Dataset:
    """No two prompts are the same, so nothing that a trainer keeps from an earlier update helps it."""
    generator = random.Random(0)

    def text(tokens: int) -> str:
        return "".join(f" {word}" for word in generator.choices(WORDS[2:], k=tokens))

    rows: list[dict[str, Any]] = []
    for index, prompt in enumerate(prompts):
        columns = {"rpo": ("chosen", "rejected"), "sft": ("completion",), "kto": ("completion",)}.get(case.trainer, ())
        # The trainers end each response with one more token.
        row: dict[str, Any] = {name: text(prompt.responses[side] - 1) for side, name in enumerate(columns)}
        row |= {"label": index % 2 == 0} if case.trainer == "kto" else {}
        rows.append({"prompt": " <image>" * case.image_token_count + text(prompt.length), **row})
    return Dataset.from_list(rows)


def add_images(collate: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """Wrap a collator of pairs, so that it adds what Qwen3-VL's processor would for one image in each prompt."""
    side = 2 * math.isqrt(IMAGE_TOKEN_COUNT)  # in patches, of which 2 x 2 make a token
    pixels = torch.randn(side * side, 3 * 2 * 16 * 16, generator=torch.Generator().manual_seed(0))

    def collate_with_images(examples: list[dict[str, Any]]) -> dict[str, Any]:
        return (batch := collate(examples)) | {
            "pixel_values": torch.cat([pixels + index for index in range(len(examples))] * 2),
            "image_grid_thw": torch.tensor([[1, side, side]] * 2 * len(examples)),
            "mm_token_type_ids": (batch["input_ids"] == IMAGE).long(),
        }

    return collate_with_images


def ready_made_responses(prompts: list[Prompt]) -> Callable[..., Tensor]:
    """A model's `generate`, for a trainer that asks for these prompts' responses in order."""
    lengths = itertools.cycle(length for prompt in prompts for length in prompt.responses)
    generator = torch.Generator().manual_seed(0)

    def generate(input_ids: Tensor, **_: Any) -> Tensor:
        ends = torch.tensor(list(itertools.islice(lengths, len(input_ids))))[:, None] - 1
        steps = torch.arange(int(ends.max()) + 1)
        words = torch.randint(2, len(WORDS), (len(ends), len(steps)), generator=generator)
        responses = words.masked_fill(steps == ends, EOS).masked_fill(steps > ends, PAD)
        return torch.cat([input_ids, responses.to(input_ids.device)], dim=1)

    return generate


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [ids[0] / len(WORDS) for ids in completion_ids]

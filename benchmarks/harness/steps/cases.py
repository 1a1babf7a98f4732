"""What is timed, and who takes part. This imports neither transformers nor TRL, which Unsloth must precede."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..lengths import ultrafeedback_lengths

MAX_LENGTH = 1024
RESPONSES_TO_A_PROMPT = 8
IMAGE_TOKEN_COUNT = 256  # of a 512 x 512 image
FIXED_LENGTHS = {"short": (12, 4), "long": (100, 16000), "longest": (100, 32000)}  # prompt and response

# Examples in a batch x batches in an update. KTO refuses batches of one, and GRPO needs all responses to a prompt.
LAYOUTS = {
    "rpo": ("4x1", "1x16", "8x4"),
    "sft": ("4x1", "1x16", "8x4"),
    "kto": ("4x1", "2x8", "8x4"),
    "grpo": ("8x1", "1x16", "8x4"),
    "rloo": ("8x1", "1x16", "8x4"),
}


@dataclass(frozen=True)
class Shape:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    tie_word_embeddings: bool
    settings: dict[str, Any] = field(default_factory=dict)  # further fields of the text config
    vision: dict[str, Any] | None = None  # Qwen3-VL's vision config; each prompt then starts with one image


_QWEN3_5 = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
_QWEN3_MOE = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_GEMMA4 = {
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}
_VISION = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]}
_SMALL_QWEN3_5 = {"head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_SMALL_QWEN3_MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 384}
_SMALL_GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "head_dim": 64,
    "global_head_dim": 128,
    "vocab_size_per_layer_input": 8192,
    "hidden_size_per_layer_input": 32,
}
_SMALL_VISION = {"depth": 2, "hidden_size": 128, "intermediate_size": 512, "deepstack_visual_indexes": [0]}


SHAPES = {
    "tiny": Shape("llama", 512, 64, 128, 2, 4, 2, True),
    "small": Shape("llama", 8192, 256, 768, 4, 4, 2, True),
    "smollm2-135m": Shape("llama", 49152, 576, 1536, 30, 9, 3, True),
    "qwen2.5-0.5b": Shape("qwen2", 151936, 896, 4864, 24, 14, 2, True),
    "llama-3.2-1b": Shape("llama", 128256, 2048, 8192, 16, 32, 8, True),
    "qwen3-1.7b": Shape("qwen3", 151936, 2048, 6144, 28, 16, 8, True),  # nothing is tuned on it
    "llama-3-8b": Shape("llama", 128256, 4096, 14336, 32, 32, 8, False),
    "qwen3.5-2b": Shape("qwen3_5_text", 248320, 2048, 6144, 24, 8, 2, True, _QWEN3_5),
    "qwen3-moe-8b": Shape("qwen3_moe", 151936, 2048, 6144, 12, 32, 4, False, _QWEN3_MOE),  # 12 layers of 30B-A3B
    "gemma4-e2b": Shape("gemma4_text", 262144, 1536, 6144, 35, 8, 1, True, _GEMMA4),
    "qwen3-vl-2b": Shape("qwen3_vl_text", 151936, 2048, 6144, 28, 16, 8, True, {"head_dim": 128}, _VISION),
    "qwen3.5-small": Shape("qwen3_5_text", 8192, 256, 768, 4, 4, 2, True, _SMALL_QWEN3_5),
    "qwen3-moe-small": Shape("qwen3_moe", 8192, 256, 768, 4, 4, 2, True, _SMALL_QWEN3_MOE),
    "gemma4-small": Shape("gemma4_text", 8192, 256, 768, 4, 4, 2, True, _SMALL_GEMMA4),
    "qwen3-vl-small": Shape("qwen3_vl_text", 8192, 256, 768, 4, 2, 1, True, {"head_dim": 128}, _SMALL_VISION),
}


class Prompt(NamedTuple):
    """Token counts."""

    length: int
    responses: tuple[int, ...]


@dataclass(frozen=True)
class Case:
    trainer: str
    model: str
    layout: str
    examples: int  # that are timed: pairs for RPO, and responses for the others
    tuning: str = "full"  # or "lora" or "4-bit"
    lengths: str = "typical"  # or one of `FIXED_LENGTHS`
    memory_cap_gib: float | None = None

    @property
    def batch_size(self) -> int:
        return int(self.layout.split("x")[0])

    @property
    def accumulation(self) -> int:
        return int(self.layout.split("x")[1])

    @property
    def examples_per_update(self) -> int:
        return self.batch_size * self.accumulation

    @property
    def generates(self) -> bool:
        return self.trainer in ("grpo", "rloo")

    @property
    def image_token_count(self) -> int:
        return IMAGE_TOKEN_COUNT if SHAPES[self.model].vision else 0

    def sample_prompts(self, example_count: int, seed: int, by_length: bool = False) -> list[Prompt]:
        count = {"rpo": 2, "sft": 1, "kto": 1}.get(self.trainer, RESPONSES_TO_A_PROMPT)
        prompt_count = example_count // count if self.generates else example_count
        if self.lengths != "typical":
            prompt_length, response_length = FIXED_LENGTHS[self.lengths]
            return [Prompt(prompt_length, (response_length,) * count)] * prompt_count
        if self.generates:
            draw = random.Random(seed).randint
            return [Prompt(MAX_LENGTH, tuple(draw(128, 384) for _ in range(count))) for _ in range(prompt_count)]
        pairs = ultrafeedback_lengths(prompt_count, seed, MAX_LENGTH)
        typical = [Prompt(length, tuple(responses[:count])) for length, *responses in pairs]
        return sorted(typical, key=lambda each: each.length + max(each.responses)) if by_length else typical

    def sample_timed_prompts(self, by_length: bool = False) -> list[Prompt]:
        """Return the same prompts for every contender. The warm-up draws others."""
        return self.sample_prompts(self.examples, seed=1016, by_length=by_length)


@dataclass(frozen=True)
class Contender:
    package: str
    settings: dict[str, Any] = field(default_factory=dict)
    by_length: bool = False  # which changes the examples that meet in an update
    trainers: tuple[str, ...] = tuple(LAYOUTS)

    def takes_part(self, case: Case) -> bool:
        """Batches of one gain nothing from an order."""
        return case.trainer in self.trainers and not (self.by_length and case.batch_size == 1)

    @property
    def process(self) -> str:
        """Liger and Unsloth patch transformers for good, and start-up is cold only once."""
        return f"{self.package} {self.settings}"


STOCK, OURS, BARE = "trl", "ours", "matmuls"
_BEST = {"gradient_checkpointing": False, "use_liger_kernel": True}
_OFFLINE = ("rpo", "sft", "kto")
CONTENDERS = {
    STOCK: Contender("trl"),
    "trl-best": Contender("trl", _BEST),
    "trl-best-by-length": Contender("trl", _BEST, by_length=True, trainers=_OFFLINE),
    "trl-best-packed": Contender("trl", _BEST | {"packing": True}, trainers=("sft",)),
    "trl-compiled": Contender("trl", {"gradient_checkpointing": False, "torch_compile": True}),
    "unsloth": Contender("unsloth", {"gradient_checkpointing": False}),
    "unsloth-by-length": Contender("unsloth", {"gradient_checkpointing": False}, by_length=True, trainers=_OFFLINE),
    "unsloth-checkpointing": Contender("unsloth", {"gradient_checkpointing": True}),
    OURS: Contender("rpo_kernels"),
    "ours-fast": Contender("rpo_kernels", {"fast_step": True}),
    "ours-plain": Contender("rpo_kernels", {"fast_step": False}),
    BARE: Contender("torch"),
}

"""Builds a small random model of any transformers type, by shrinking its default config."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCAB_SIZE = 256
WINDOW = 24  # longer than the rows of the adapter's own probes, so that they cannot see it
MAX_PARAMETERS = 60_000_000

_NAMES_BY_SIZE = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    WINDOW: "sliding_window sliding_window_size attention_window_size attention_chunk_size window_size "
    "local_attention keep_window_size index_topk floor_scale",
    64: "hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "intermediate_size ffn_dim n_inner d_ff dff d_inner dim_ff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size input_embedding_size "
    "output_embedding_size hidden_dim hidden_size_global out_hidden_size text_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size expert_intermediate_size q_lora_rank o_lora_rank",
    16: "head_dim dim_head d_head kv_channels v_head_dim kv_lora_rank global_head_dim swa_head_dim index_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input mamba_d_state state_size "
    "ssm_state_size mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num index_n_heads "
    "linear_num_key_heads linear_num_value_heads linear_num_heads swa_num_attention_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks",
    2: "num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts depth",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}

# Where shrinking alone gives a config that the model rejects, or loses one of its kinds of layer.
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "chameleon": {"vocabulary_map": {"<image>": 5, "IMGIMGAZ": 6, "IMGIMGBZ": 7}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "xmod": {"default_language": "en_XX"},
    **{name: {"layer_types": ["conv", "full_attention"] * 2} for name in ("lfm2", "lfm2_moe")},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{
        name: {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}}
        for name in ("qwen2_vl_text", "qwen2_5_vl_text", "glm4v_text", "glm_ocr_text")
    },
}


def small_config(model_type: str, **overrides: Any) -> PreTrainedConfig:
    return _build_config(CONFIG_MAPPING[model_type](), overrides)


def _build_config(default: PreTrainedConfig, overrides: dict[str, Any]) -> PreTrainedConfig:
    values, layer_count = _shrunk(default), overrides.get("num_hidden_layers")
    per_layer = {name for name, value in values.items() if name.endswith("layer_types") and isinstance(value, list)}
    return type(default)(**values | {name: values[name][:layer_count] for name in per_layer} | overrides)


def _shrunk(default: PreTrainedConfig) -> dict[str, Any]:
    declared = {field.name for field in dataclasses.fields(default)}
    layers = getattr(default, "num_hidden_layers", None)
    values: dict[str, Any] = {}
    for name, value in vars(default).items():
        if name not in declared:
            continue
        if isinstance(value, PreTrainedConfig):
            values[name] = type(value)(**_shrunk(value))
        elif name in _SIZES and type(value) is int:
            values[name] = min(value, _SIZES[name]) if value > 0 else value
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            values[name] = value if type(value) is int and value < 32 else 3 + len(values) % 29
        elif "drop" in name and isinstance(value, float):
            values[name] = 0.0
        elif name == "is_decoder":
            values[name] = True
        elif isinstance(value, list | tuple) and len(value) == layers and len(value) > 4:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            values[name] = (kinds * 4)[:4]
    if "qk_rope_head_dim" in values:  # latent attention has no grouped heads
        values |= {name: size for name, size in (("num_key_value_heads", 4), ("head_dim", 8)) if name in values}
    return values | copy.deepcopy(_SPECIAL.get(default.model_type, {}))


def small_model(model_type: str, attention: str | None = None, **overrides: Any) -> PreTrainedModel:
    """In float32, in training mode, and without dropout."""
    causal = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    auto: Any = AutoModelForCausalLM if causal else AutoModelForImageTextToText

    def build() -> PreTrainedModel:
        return auto.from_config(
            small_config(model_type, **overrides), dtype=torch.float32, attn_implementation=attention
        )

    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in build().parameters())
    if size > MAX_PARAMETERS:
        raise ValueError(f"still {size:,} parameters")
    torch.manual_seed(0)
    return build().train()


_LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
}
_HYBRIDS: dict[str, dict[str, Any]] = {
    "falcon_h1": {"num_hidden_layers": 1, "mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16},
    "gemma4_text": _SHARED_KEYS,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "minimax": {"layer_types": ["linear_attention", "full_attention"], "block_size": 16},
    "nemotron_h": {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 16},
    "qwen3_5_text": _LINEAR_ATTENTION,
}


def small_hybrid(model_type: str, **overrides: Any) -> PreTrainedModel:
    """Build one layer of each kind, with weights so large that a token's context has a visible effect."""
    defaults: dict[str, Any] = {"num_hidden_layers": 2, "initializer_range": 0.02 if "gemma" in model_type else 0.1}
    return _soften_attention(
        small_model(model_type, **defaults | copy.deepcopy(_HYBRIDS.get(model_type, {})) | overrides)
    )


def _soften_attention(model: PreTrainedModel) -> PreTrainedModel:
    """Scale Gemma 4's scores, without which a random model's own float32 gradient is 3e-5 off its float64 one."""
    for name, parameter in model.named_parameters():
        if model.config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            torch.nn.init.constant_(parameter, len(parameter) ** -0.5)
    return model


_QWEN_VISION = {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
# For each type, the overrides of its config, of its text config and of its vision config.
_VISION_MODELS: dict[str, tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "gemma3": (
        {"mm_tokens_per_image": 4},
        {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3},
        {"image_size": 8, "patch_size": 4},
    ),
    "gemma4": (
        {},
        _SHARED_KEYS | {"use_bidirectional_attention": "vision", "sliding_window": 3},
        {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 8, "num_key_value_heads": 4},
    ),
    "llava": ({}, {}, {"image_size": 8, "patch_size": 4}),
    "qwen2_vl": ({}, {}, {"patch_size": 4}),
    "qwen3_5": ({}, _LINEAR_ATTENTION | {"rope_parameters": _ROPE | {"mrope_section": [1, 1, 0]}}, _QWEN_VISION),
    "qwen3_vl": ({}, {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}}, _QWEN_VISION),
    "smolvlm": ({"pad_token_id": 0}, {}, {"image_size": 16, "patch_size": 4}),
}


def small_vision_model(model_type: str) -> PreTrainedModel:
    """Build a vision-language model whose images take 4 tokens, or 6 if they are wide and the model allows it."""
    overrides, *part_overrides = copy.deepcopy(_VISION_MODELS[model_type])
    default = CONFIG_MAPPING[model_type]()
    for name, values in zip(("text_config", "vision_config"), part_overrides, strict=True):
        part = getattr(default, name) or type(default).sub_configs[name]()
        layers = {"num_hidden_layers": 2} if hasattr(part, "num_hidden_layers") else {}
        overrides[name] = _build_config(part, layers | values)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(small_config(model_type, **overrides), dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.ndim > 1 and not parameter.any():  # Gemma 3's projector starts at zero.
            torch.nn.init.normal_(parameter, std=0.1)
    return _soften_attention(model).train()


def build_image_inputs(model: PreTrainedModel, prompts: list[list[Any]]) -> tuple[list[list[int]], dict[str, Any]]:
    """Replace each string in `prompts` with the tokens of a random image of that name. Return the images too."""
    model_type = model.config.model_type
    is_resizable = model_type.startswith(("qwen", "gemma4"))

    def get_columns(name: str) -> int:
        return 6 if is_resizable and name == "wide" else 4

    def draw_pixels(name: str, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=torch.Generator().manual_seed(sum(name.encode())))

    def expand(piece: Any) -> list[int]:
        return [model.config.image_token_id] * get_columns(piece) if isinstance(piece, str) else [piece]

    row_names = [[piece for piece in prompt if isinstance(piece, str)] for prompt in prompts]
    names = [name for row in row_names for name in row]
    if model_type.startswith("qwen"):
        inputs = {
            "pixel_values": torch.cat([draw_pixels(name, 4 * get_columns(name), 96) for name in names]),
            "image_grid_thw": torch.tensor([[1, 4, get_columns(name)] for name in names]),
        }
    elif model_type == "gemma4":
        positions = [torch.cartesian_prod(torch.arange(get_columns(name)), torch.arange(4)) for name in names]
        inputs = {
            "pixel_values": pad_sequence([draw_pixels(name, 4 * get_columns(name), 48) for name in names], True),
            "image_position_ids": pad_sequence(positions, True, -1),
        }
    elif model_type == "smolvlm":
        rows = [[draw_pixels(name, 1, 3, 16, 16) for name in row] for row in row_names]
        inputs = {"pixel_values": pad_sequence([torch.cat([torch.zeros(0, 3, 16, 16), *row]) for row in rows], True)}
    else:
        inputs = {"pixel_values": torch.stack([draw_pixels(name, 3, 8, 8) for name in names])}
    return [[token for piece in prompt for token in expand(piece)] for prompt in prompts], inputs


def enable_checkpointing(model: Any, use_reentrant: bool = False) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": use_reentrant})


def enlarge_logits(model: PreTrainedModel, input_ids: torch.Tensor, peak: float = 40.0) -> None:
    """Scale the head until its largest output is `peak`, where a missed cap or scale shows."""
    head = model.get_output_embeddings()
    outputs: list[torch.Tensor] = []
    with torch.no_grad(), head.register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
        model(input_ids=input_ids, use_cache=False)
        # A new parameter, because scaling a tied one would change the embeddings too.
        head.weight = torch.nn.Parameter(head.weight * (peak / outputs[0].abs().max() if outputs else 1))


def pair_batch(lengths: list[tuple[int, int, int]], seed: int = 0) -> dict[str, torch.Tensor]:
    """Right-padded chosen rows, then rejected rows, from each pair's (prompt, chosen, rejected) lengths."""
    generator = torch.Generator().manual_seed(seed)
    prompts, chosen, rejected = torch.tensor(lengths).T
    prompt_ends = prompts.repeat(2)[:, None]
    ends = prompt_ends + torch.cat([chosen, rejected])[:, None]
    columns = torch.arange(int(ends.max()))
    ids = torch.randint(32, VOCAB_SIZE, (len(ends), len(columns)), generator=generator)
    real = columns < ends
    ids = torch.where(columns < prompt_ends, ids[: len(lengths)].repeat(2, 1), ids) * real
    labels = ids.masked_fill(~real | (columns < prompt_ends), -100)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


def own_logprobs(model: torch.nn.Module, labels: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """From the model's full logits, laid out as `model_logprobs` does."""
    logits = model(**inputs, use_cache=False).logits[:, -labels.shape[1] : -1].double()
    picked = logits.log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0))[..., 0]
    return torch.nn.functional.pad(picked.masked_fill(labels[:, 1:] == -100, 0), (1, 0))

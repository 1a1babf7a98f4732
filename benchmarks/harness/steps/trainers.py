"""Each contender's trainer, on random weights of a real shape."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import torch
import trl
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    PrinterCallback,
)

from .cases import RESPONSES_TO_A_PROMPT, SHAPES, Case, Contender, Prompt, Shape
from .data import EOS, IMAGE, PAD, add_images, make_dataset, make_tokenizer, ready_made_responses, reward

# A trainer that compiles only for a long run must take this for one. A callback ends it.
PLANNED_UPDATES = 10_000


def save_model(shape: Shape, device: torch.device, parent: Path) -> Path:
    """Write the weights once. Every contender loads the same files, as a user would."""
    sizes = {name: value for name, value in vars(shape).items() if name not in ("settings", "vision")}
    directory = parent / "-".join(map(str, sizes.values()))
    if not directory.exists():
        tokens: dict[str, Any] = {"bos_token_id": None, "eos_token_id": EOS, "pad_token_id": PAD}
        config = AutoConfig.for_model(**sizes, **shape.settings, **tokens, max_position_embeddings=32768)
        if shape.vision:
            vision = shape.vision | {"out_hidden_size": shape.hidden_size}
            parts = {"text_config": config.to_dict(), "vision_config": vision, "image_token_id": IMAGE}
            config = AutoConfig.for_model("qwen3_vl", **parts, tie_word_embeddings=shape.tie_word_embeddings)
        torch.manual_seed(0)
        with device:
            model = _get_auto_class(shape).from_config(config, dtype=torch.bfloat16)
        unfinished = Path(f"{directory}.unfinished")
        model.save_pretrained(unfinished)
        make_tokenizer().save_pretrained(unfinished)
        unfinished.rename(directory)
    return directory


def _get_auto_class(shape: Shape) -> Any:
    return AutoModelForImageTextToText if shape.vision else AutoModelForCausalLM


def load_model(case: Case, contender: Contender, directory: Path, device: torch.device) -> Any:
    """LoRA has rank 16 on every linear layer but the head, and on the experts."""
    if contender.package == "unsloth":
        from unsloth import FastLanguageModel

        checkpointing = {"use_gradient_checkpointing": contender.settings["gradient_checkpointing"] and "unsloth"}
        model, _ = FastLanguageModel.from_pretrained(
            str(directory),
            max_seq_length=_compute_max_length(case),
            dtype=torch.bfloat16,
            load_in_4bit=case.tuning == "4-bit",
            full_finetuning=case.tuning == "full",
            **checkpointing,
        )
        return model if case.tuning == "full" else FastLanguageModel.get_peft_model(model, r=16, **checkpointing)
    options: dict[str, Any] = {"dtype": torch.bfloat16, "device_map": {"": 0 if device.type == "cuda" else "cpu"}}
    if case.tuning == "4-bit":
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16", **nf4)
    model = _get_auto_class(SHAPES[case.model]).from_pretrained(directory, **options)
    experts = ["experts.gate_up_proj", "experts.down_proj"] if "num_experts" in SHAPES[case.model].settings else None
    adapter = LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear", target_parameters=experts)
    return model if case.tuning == "full" else get_peft_model(model, adapter)


def make_trainer(case: Case, contender: Contender, model: Any, prompts: list[Prompt], device: torch.device) -> Any:
    """Build a trainer that takes `prompts` in order. It logs as TRL does by default, and after the first update."""
    settings = {
        "output_dir": tempfile.gettempdir(),
        "use_cpu": device.type == "cpu",
        "per_device_train_batch_size": case.batch_size,
        "gradient_accumulation_steps": case.accumulation,
        "max_steps": PLANNED_UPDATES,
        "learning_rate": 1e-6,
        "logging_first_step": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **contender.settings,
    }
    if contender.package == "unsloth":
        settings["optim"] = "adamw_torch_fused"  # which the others have by default; its own is a slower 8-bit one
    if device.type == "cpu":
        settings.pop("use_liger_kernel", None)
    options: dict[str, Any] = {"train_dataset": make_dataset(case, prompts), "processing_class": make_tokenizer()}
    if case.generates:
        longest = max(length for prompt in prompts for length in prompt.responses)
        settings |= {
            "shuffle_dataset": False,
            "num_generations": RESPONSES_TO_A_PROMPT,
            "max_completion_length": longest,
        }
        options["reward_funcs"] = reward
    else:
        settings |= {"train_sampling_strategy": "sequential", "max_length": _compute_max_length(case)}
        settings |= {"dataset_num_proc": 1} if contender.package == "unsloth" else {}  # or it starts one for each core

    name = "DPO" if case.trainer == "rpo" else case.trainer.upper()
    kind, config = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
    if contender.package == "rpo_kernels":
        import rpo_kernels.trl as ours

        kind = getattr(ours, f"{case.trainer.upper()}Trainer")
        own = {"fast_step": settings.pop("fast_step", None), "max_memory_gib": case.memory_cap_gib}
        if case.trainer == "rpo":
            config, settings = ours.RPOConfig, settings | own
        else:
            options |= own
    trainer = kind(model=model, args=config(**settings), **options)
    trainer.remove_callback(PrinterCallback)
    if case.image_token_count:
        trainer.data_collator = add_images(trainer.data_collator)
    if case.generates:
        trainer.model.generate = ready_made_responses(prompts)
    return trainer


def _compute_max_length(case: Case) -> int:
    """Return the next multiple of 1,024 that cuts nothing."""
    longest = max(prompt.length + max(prompt.responses) for prompt in case.sample_timed_prompts())
    return -(-(longest + case.image_token_count) // 1024) * 1024

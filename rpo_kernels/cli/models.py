"""Resolve a model or a saved adapter without its weights, and then load it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, set_seed
from transformers.utils import find_adapter_config_file, has_file
from trl import ModelConfig, get_peft_config, get_quantization_config
from trl.trainer.utils import create_model_from_path

from .usage import UsageError

# Mamba's kernels read these weights without calling their modules, so an adapter on them would have no effect.
UNCALLED_MODULES = r".*\.(mamba|mixer)\.(out_proj|dt_proj)"


@dataclass(frozen=True)
class ModelSource:
    base: str
    revision: str | None
    adapter: str | None
    processing_class: Any

    def load_model(self, options: dict[str, Any], *, is_trainable: bool = False) -> Any:
        model = self.load_base(options)
        return PeftModel.from_pretrained(model, self.adapter, is_trainable=is_trainable) if self.adapter else model

    def load_base(self, options: dict[str, Any]) -> Any:
        options = {"revision": self.revision} | options
        return create_model_from_path(self.base, **options)


def resolve_model(name: str, revision: str | None, trust_remote_code: bool, base: str | None = None) -> ModelSource:
    """Read the configs and the tokenizer. For an adapter, `base` overrides its base model, and has the `revision`."""
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    try:
        adapter = name if find_adapter_config_file(name) else None
        base = (base or str(PeftConfig.from_pretrained(name).base_model_name_or_path)) if adapter else name
        config = AutoConfig.from_pretrained(base, revision=revision, **options)
        loader: Any = AutoProcessor if "vision_config" in config.sub_configs else AutoTokenizer
        if adapter and has_file(adapter, "tokenizer_config.json"):
            return ModelSource(base, revision, adapter, loader.from_pretrained(adapter, **options))
        return ModelSource(base, revision, adapter, loader.from_pretrained(base, revision=revision, **options))
    except (OSError, ValueError) as error:
        raise UsageError(f"The model {name} cannot be read: {error}") from error


def resolve_policy(model_config: ModelConfig, args: Any) -> ModelSource:
    return resolve_model(str(model_config.model_name_or_path), model_config.model_revision, args.trust_remote_code)


def load_policy(source: ModelSource, model_config: ModelConfig, args: Any) -> Any:
    set_seed(args.seed)  # for the weights that a checkpoint lacks
    return source.load_model(build_load_options(model_config, args), is_trainable=True)


def build_peft_config(model_config: ModelConfig, model: Any, checkpoint: Path | None) -> Any:
    """Build TRL's LoRA config. The default targets are those of `checkpoint`, or else the decoder's linear layers."""
    config: Any = get_peft_config(model_config)
    if config is None or config.target_modules or config.target_parameters:
        return config
    if checkpoint and find_adapter_config_file(str(checkpoint)):
        config = PeftConfig.from_pretrained(str(checkpoint))
        config.inference_mode = False
        return config
    decoder = model.get_decoder()
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    config.target_modules = "all-linear"
    config.exclude_modules = rf"(?!{re.escape(prefix)}).*|{UNCALLED_MODULES}"
    return config


def build_load_options(model_config: ModelConfig, args: Any) -> dict[str, Any]:
    options = {
        "attn_implementation": model_config.attn_implementation,
        "dtype": model_config.dtype,
        "trust_remote_code": args.trust_remote_code,
    }
    if quantization := get_quantization_config(model_config):
        options["quantization_config"] = quantization
    if args.use_cpu or args.world_size > 1 or args.deepspeed:
        options["device_map"] = None
    return options | (args.model_init_kwargs or {})

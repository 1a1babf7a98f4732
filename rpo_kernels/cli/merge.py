"""`rpo-kernels merge`."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .arguments import Parser
from .models import resolve_model
from .usage import UsageError, convert_input_errors

PROBE_LENGTH = 32
TOLERANCE = 1e-2  # of a log-probability in float32


def run_command(flags: list[str]) -> None:
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("adapter", nargs="?")
    parser.add_argument("--output_dir", "--output-dir", type=Path, required=True)
    parser.add_argument("--model_name_or_path", "--model-name-or-path")
    parser.add_argument("--model_revision", "--model-revision")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--trust_remote_code", "--trust-remote-code", action="store_true")
    options = parser.parse_args(flags)
    if options.adapter is None:  # as `train` and `score` name an adapter
        options.adapter, options.model_name_or_path = options.model_name_or_path, None
    if options.adapter is None:
        raise UsageError("merge needs the adapter's directory.")
    if (options.output_dir / "adapter_config.json").exists():
        raise UsageError(f"--output_dir {options.output_dir} holds an adapter, which would be applied a second time.")
    source = resolve_model(
        options.adapter, options.model_revision, options.trust_remote_code, options.model_name_or_path
    )
    if source.adapter is None:
        raise UsageError(f"{options.adapter} is not an adapter: it has no adapter_config.json.")
    with convert_input_errors():
        options.output_dir.mkdir(parents=True, exist_ok=True)
        load_options = {"dtype": "float32", "device_map": None, "trust_remote_code": options.trust_remote_code}
        model = source.load_model(load_options)
    merge_adapter(model).to(getattr(torch, options.dtype)).save_pretrained(options.output_dir)
    source.processing_class.save_pretrained(options.output_dir)
    print(f"Saved to {options.output_dir}")


def merge_adapter(model: Any) -> Any:
    """Merge in place, and verify that the result gives the adapter's log-probabilities."""
    if model.active_peft_config.is_prompt_learning:
        raise UsageError(f"An adapter of type {model.active_peft_config.peft_type.value} has no weights to merge.")
    expected = compute_probe_logprobs(model)
    merged = model.merge_and_unload(safe_merge=True)
    if not (error := (compute_probe_logprobs(merged) - expected).abs().max().item()) <= TOLERANCE:
        raise UsageError(
            f"Merging changes the adapter's log-probabilities by up to {error:.2g}, so nothing was saved. "
            "That happens if it adapts only one of two tied weights, such as the lm-head and the embedding."
        )
    return merged


@torch.no_grad()
def compute_probe_logprobs(model: Any) -> Tensor:
    ids = torch.arange(min(PROBE_LENGTH, model.config.get_text_config().vocab_size))[None]
    return model.eval()(input_ids=ids, use_cache=False).logits.log_softmax(-1)

"""Parse flags and YAML files into TRL's dataclasses, and keep track of which values the user gave."""

import os
from argparse import SUPPRESS, ArgumentParser
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

import torch
import yaml
from transformers import HfArgumentParser
from trl import KTOConfig, ModelConfig, ScriptArguments, SFTConfig

from ..trl import RPOConfig
from .usage import DEFAULT_MODEL, UsageError

CONFIG_DIRECTORY = Path(__file__).parent / "configs"
CONFIG_CLASSES: dict[str, Any] = {"rpo": RPOConfig, "sft": SFTConfig, "kto": KTOConfig}
BOOLEANS = dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0", "none"), False)
# Fields of `RPOConfig` that the other trainers take as keywords.
TRAINER_KEYWORDS = ("as_chat", "fast_step", "master_weights", "max_memory_gib", "share_prompts", "tokens_per_pass")


@dataclass
class DataArguments(ScriptArguments):
    eval_dataset_name: str | None = field(default=None, metadata={"help": "The source of the held-out rows."})
    eval_fraction: float | None = field(default=None, metadata={"help": "The fraction of training rows to hold out."})

    def __post_init__(self) -> None:
        if self.dataset_name is None:
            raise UsageError("--dataset_name is required.")
        if self.ignore_bias_buffers:
            raise UsageError("--ignore_bias_buffers is not supported. Pass --ddp_broadcast_buffers false instead.")
        if self.eval_fraction is not None and not 0 < self.eval_fraction < 1:
            raise UsageError(f"--eval_fraction must be between 0 and 1, not {self.eval_fraction}.")
        if self.eval_fraction is not None and (self.eval_dataset_name or self.dataset_streaming):
            raise UsageError("--eval_fraction cannot be combined with --eval_dataset_name or --dataset_streaming.")


class Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


@dataclass(frozen=True)
class Arguments:
    """`given` has only the values that a flag or the YAML file set."""

    trainer: str
    given: dict[str, Any]

    def build_dataclass(self, kind: Any, **defaults: Any) -> Any:
        values = defaults | self.given
        return kind(**{each.name: values[each.name] for each in fields(kind) if each.init and each.name in values})

    def build_model_config(self) -> ModelConfig:
        # PEFT refuses dropout on experts' weights, which the default targets include.
        return self.build_dataclass(ModelConfig, model_name_or_path=DEFAULT_MODEL, lora_dropout=0.0)

    def build_trainer_config(self, **defaults: Any) -> Any:
        use_cpu = self.given.get("use_cpu", not torch.accelerator.is_available())
        defaults = {"output_dir": f"outputs/{self.trainer}", "use_cpu": use_cpu} | defaults
        if use_cpu and not has_fast_bfloat16():
            defaults["bf16"] = False
        return self.build_dataclass(CONFIG_CLASSES[self.trainer], **defaults)

    def get_trainer_keywords(self) -> dict[str, Any]:
        names = () if self.trainer == "rpo" else TRAINER_KEYWORDS
        return {name: self.given[name] for name in names if name in self.given}


def has_fast_bfloat16() -> bool:
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def parse_arguments(command: str, flags: list[str], **command_flags: type) -> Arguments:
    """Parse TRL's flags for the selected trainer, and `command_flags`, which maps further names to their types."""
    selector = Parser(add_help=False, allow_abbrev=False)
    selector.add_argument("--config")
    selector.add_argument("--trainer")
    selected, flags = selector.parse_known_args(flags)
    from_file = read_config_file(selected.config) if selected.config else {}
    trainer = selected.trainer or from_file.get("trainer", "rpo")
    from_file.pop("trainer", None)
    if trainer not in CONFIG_CLASSES:
        raise UsageError(f"--trainer must be one of {', '.join(CONFIG_CLASSES)}, not {trainer!r}.")
    os.environ.update({name: str(value) for name, value in from_file.pop("env", {}).items()})

    parser = build_parser(command, trainer, command_flags)
    names = {action.dest for action in parser._actions}
    # As defaults, the file's strings are converted like flags. YAML reads 5e-7 as a string.
    parser.set_defaults(**from_file)
    namespace, unknown_flags = parser.parse_known_args(flags)
    for name in [*unknown_flags, *(name for name in from_file if name not in names)]:
        matches = get_close_matches(name.lstrip("-"), names, n=1, cutoff=0.8)
        hint = f" Did you mean --{matches[0]}?" if matches else ""
        raise UsageError(f"{name} is not a setting of {command} with --trainer {trainer}.{hint}")
    given = vars(namespace)
    if isinstance(deepspeed := given.get("deepspeed"), str):
        given["deepspeed"] = str(resolve_config_path(deepspeed, ".json") or deepspeed)
    if isinstance(path := given.get("resume_from_checkpoint"), str) and not Path(path).is_dir():
        given["resume_from_checkpoint"] = BOOLEANS.get(path.lower(), path)
    return Arguments(trainer, given)


def build_parser(command: str, trainer: str, command_flags: dict[str, type]) -> ArgumentParser:
    """Build a parser without defaults, so that its result has only what was given."""
    groups: Any = (DataArguments, CONFIG_CLASSES[trainer], ModelConfig)
    options = {"add_help": False, "allow_abbrev": False}
    parser = Parser(groups, prog=f"rpo-kernels {command}", **options)
    if trainer != "rpo":
        for action in Parser(RPOConfig, **options)._actions:  # type: ignore[arg-type]
            if action.dest in TRAINER_KEYWORDS:
                parser._add_action(action)
    for name, kind in command_flags.items():
        parser.add_argument(f"--{name}", type=kind)
    parser.add_argument("--help-all", action="help")
    for action in parser._actions:
        action.default = SUPPRESS
    return parser


def resolve_config_path(name: str, suffix: str) -> Path | None:
    """Return the file `name`, or else the packaged file of that name."""
    return next((path for path in (Path(name), CONFIG_DIRECTORY / f"{name}{suffix}") if os.path.isfile(path)), None)


def read_config_file(name: str) -> dict[str, Any]:
    if (path := resolve_config_path(name, ".yaml")) is None:
        packaged = ", ".join(sorted(each.stem for each in CONFIG_DIRECTORY.glob("*.yaml")))
        raise UsageError(f"--config {name} is neither a file nor one of {packaged}.")
    try:
        values = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} must map the names of flags to their values.")
    return values

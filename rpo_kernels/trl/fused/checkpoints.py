"""Finds a complete checkpoint, and restores what transformers and TRL omit: the token count and a stream's offset."""

import json
import math
import re
from pathlib import Path

from transformers import TrainerState, TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

TOKEN_COUNT_FILE = "num_tokens.json"
# Whole, sharded and adapter weights, of transformers, FSDP and DeepSpeed.
_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*", "adapter_model.*", "*/adapter_model.*", "global_step*")


def find_latest_checkpoint(output_directory: Path) -> Path:
    """Return the complete checkpoint with the highest step."""
    matches = (re.fullmatch(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)", path.name) for path in output_directory.glob("*"))
    for match in sorted(filter(None, matches), key=lambda match: int(match[1]), reverse=True):
        if _is_complete(output_directory / match[0]):
            return output_directory / match[0]
    raise ValueError(f"No valid checkpoint found in output_dir={output_directory}: none there is complete.")


def _is_complete(checkpoint: Path) -> bool:
    """Check the trainer state, which is written last, and the large files, which an interrupted copy may lack."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False

    def has_files(*patterns: str) -> bool:
        return any(any(checkpoint.glob(pattern)) for pattern in patterns)

    return has_files(*_WEIGHT_PATTERNS) and (has_files("*optimizer*", "global_step*") or not has_files(SCHEDULER_NAME))


def begin_checkpoint(checkpoint: Path, token_count: int) -> None:
    """Create the directory, and mark it incomplete in case it is being overwritten."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / TRAINER_STATE_NAME).unlink(missing_ok=True)
    (checkpoint / TOKEN_COUNT_FILE).write_text(json.dumps(token_count))


def load_token_count(checkpoint: Path, state: TrainerState) -> int:
    """Load the number of trained tokens. TRL's own trainers leave it only in the log."""
    if (file := checkpoint / TOKEN_COUNT_FILE).exists():
        return json.loads(file.read_text())
    return int(max((entry.get("num_tokens", 0) for entry in state.log_history), default=0))


def compute_stream_position(state: TrainerState, args: TrainingArguments) -> tuple[int, int] | None:
    """Return the finished epochs and the next one's consumed batches, or None if the stream has not restarted.

    transformers treats a stream as one epoch of `max_steps` updates. Only `epoch` shows how often it has ended.
    """
    if (epoch := state.epoch or 0) <= 1:
        return None
    epoch_count = math.ceil(epoch) - 1
    batch_count = round((epoch - epoch_count) * state.max_steps * args.gradient_accumulation_steps)
    return epoch_count, 0 if args.ignore_data_skip else batch_count

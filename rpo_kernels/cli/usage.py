"""The help texts, and the error for invalid usage."""

from collections.abc import Iterator
from contextlib import contextmanager

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

MAIN_HELP = """\
usage: rpo-kernels COMMAND [flags]

  preview   Show rows as the model sees them, and their lengths. Loads no weights.
  train     Train with RPO, SFT or KTO, and evaluate on held-out rows.
  score     Write each pair's log-probabilities and rewards to a file.
  merge     Merge an adapter into a plain transformers model.

Run `rpo-kernels COMMAND --help` for a command's flags."""

_SHARED_FLAGS = f"""\
  --model_name_or_path NAME  A model or a saved adapter (default: {DEFAULT_MODEL}).
  --dataset_name SOURCE      A JSON, JSON Lines, CSV or Parquet file, a directory, or a data set on the Hub.
  --as_chat [false]          Apply the chat template to plain text, or keep the text as it is.
  --max_length N             The most tokens in a prompt and its response (default: 1024).
  --config FILE              A YAML file of flags, or the name of a packaged one. Flags override it.
  --help-all                 List every flag, including all of TRL's."""

COMMAND_HELP = {
    "preview": f"""\
usage: rpo-kernels preview --dataset_name SOURCE [flags]

  --row_count N              How many rows to show (default: 3).
  --trainer rpo|sft|kto      Whose tokenization to show (default: rpo).
{_SHARED_FLAGS}""",
    "train": f"""\
usage: rpo-kernels train --dataset_name SOURCE [flags]

  --trainer rpo|sft|kto      The objective (default: rpo).
  --output_dir DIRECTORY     Where checkpoints and the result are saved (default: outputs/TRAINER).
  --eval_dataset_name SOURCE Held-out rows. By default, the test split of --dataset_name, if it has one.
  --eval_fraction F          Hold out this fraction of the training rows instead.
  --use_peft                 Train a LoRA adapter, by default at a learning rate that suits it.
  --beta B, --eta E          The strength of the reference, and the weight of RPO's SFT term.
  --resume_from_checkpoint true|DIRECTORY
                             Continue the run from its latest checkpoint, or from the given one.
{_SHARED_FLAGS}""",
    "score": f"""\
usage: rpo-kernels score --dataset_name SOURCE --output FILE [flags]

  --output FILE              A .jsonl or .parquet file for the pairs and their scores.
  --ref_model_name_or_path NAME
                             The reference. By default an adapter's base model, or else the model itself.
{_SHARED_FLAGS}""",
    "merge": """\
usage: rpo-kernels merge ADAPTER --output_dir DIRECTORY [flags]

  --output_dir DIRECTORY     Where the merged model and its tokenizer are saved.
  --model_name_or_path NAME  The base model. By default, the one that the adapter names.
  --model_revision REVISION  The base model's revision on the Hub.
  --dtype DTYPE              float32 (default), or bfloat16 or float16, which round away part of a small update.
  --trust_remote_code        Allow the base model's own code.""",
}


class UsageError(Exception):
    """Report invalid flags, files or data. The command prints the message without a traceback."""


@contextmanager
def convert_input_errors() -> Iterator[None]:
    """Convert the errors with which configs, loaders and `DataError` reject their input."""
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(str(error)) from error

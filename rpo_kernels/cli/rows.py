"""Load a trainer's rows, and tokenize them as the trainer will, without a model."""

from typing import Any

from trl.chat_template_utils import get_training_chat_template

from ..trl.data import MissingSplitError, Preprocessor, is_file, load_pairs, load_rows
from ..trl.data.columns import AnyDataset
from ..trl.data.layouts import Pair, has_response_fields
from ..trl.data.sharegpt import add_role_keys
from .arguments import Arguments, DataArguments
from .usage import UsageError


def load_split(arguments: Arguments, data: DataArguments, *, is_held_out: bool = False) -> AnyDataset:
    source = str((is_held_out and data.eval_dataset_name) or data.dataset_name)
    split = data.dataset_test_split if is_held_out else data.dataset_train_split
    options: dict[str, Any] = {"streaming": data.dataset_streaming, "as_chat": arguments.given.get("as_chat")}
    options["config"] = data.dataset_config if source == data.dataset_name else None
    rows = (load_pairs if arguments.trainer == "rpo" else load_rows)(source, split, **options)
    if arguments.trainer == "sft" and has_response_fields(columns := rows.column_names or ()):
        if not set(Pair._fields) <= set(columns):
            raise UsageError(f"--trainer sft trains on the chosen responses, which needs a 'prompt' in {source}.")
        rows = rows.remove_columns(list({"rejected", "completion"} & set(columns)))
        return rows.rename_column("chosen", "completion")
    return rows


def load_splits(arguments: Arguments, data: DataArguments) -> tuple[AnyDataset, AnyDataset | None]:
    """Return the training rows, and the held-out rows if there are any."""
    rows: Any = load_split(arguments, data)
    if data.eval_fraction is not None:
        splits = rows.train_test_split(data.eval_fraction, seed=0)  # Runs with any seed hold out the same rows.
        return splits["train"], splits["test"]
    is_named = data.eval_dataset_name is not None or "dataset_test_split" in arguments.given
    is_disabled = arguments.given.get("eval_strategy") == "no" and not arguments.given.get("do_eval")
    if not is_named and (is_disabled or is_file(str(data.dataset_name))):
        return rows, None
    try:
        return rows, load_split(arguments, data, is_held_out=True)
    except MissingSplitError:
        if is_named:
            raise
        return rows, None


def has_images(rows: AnyDataset) -> bool:
    return bool({"image", "images"} & set(rows.column_names or ()))


def get_deferred_reason(rows: AnyDataset, args: Any) -> str | None:
    """Return why only the trainer can tokenize `rows`, or None if `tokenize_rows` can."""
    if has_images(rows):
        return "rows with images are tokenized batch by batch"
    for name in ("chat_template_path", "eos_token", "dataset_kwargs"):
        if getattr(args, name, None):
            return f"TRL applies --{name} in the trainer"
    return None


def tokenize_rows(arguments: Arguments, rows: AnyDataset, processing_class: Any, args: Any, name: str) -> AnyDataset:
    """Add the token columns without logging. `datasets` caches them, so the trainer does not compute them again."""
    preprocessor = Preprocessor(arguments.given.get("as_chat"), is_quiet=True)
    if arguments.trainer == "rpo":
        return preprocessor.prepare_pairs(rows, processing_class, args, name)
    if arguments.trainer == "kto":
        return preprocessor.prepare_kto(rows, processing_class, args, name)
    rows = add_role_keys(rows, args.dataset_text_field)
    is_completion_only = args.completion_only_loss
    if is_completion_only is None:
        is_completion_only = {"prompt", "completion"} <= set(next(iter(rows)))
    template = None
    if args.assistant_only_loss:
        template = get_training_chat_template(processing_class, require_prefix_preservation=False)
    return preprocessor.tokenize_sft(rows, processing_class, args, name, template, is_completion_only)

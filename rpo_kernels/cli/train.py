"""`rpo-kernels train`."""

import json
import logging
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from .. import trl as trainers
from ..trl.fused.checkpoints import find_latest_checkpoint
from .arguments import Arguments, DataArguments, parse_arguments
from .models import build_peft_config, load_policy, resolve_policy
from .report import report_evaluations
from .rows import get_deferred_reason, load_splits, tokenize_rows
from .usage import UsageError, convert_input_errors

logger = logging.getLogger(__name__)

LORA_LEARNING_RATES = {"rpo": 5e-5, "kto": 5e-5, "sft": 2e-4}
INTERVAL = 0.2  # of the run, between two evaluations and between two checkpoints


def build_training_config(arguments: Arguments, has_held_out_rows: bool) -> Any:
    given = arguments.given
    defaults: dict[str, Any] = {"save_steps": INTERVAL}
    if not given.keys() & {"save_steps", "save_strategy"}:
        defaults["save_total_limit"] = 2
    if has_held_out_rows and given.get("eval_strategy") != "no":
        defaults |= {"eval_strategy": "steps", "eval_steps": INTERVAL}
        defaults["eval_on_start"] = not given.get("resume_from_checkpoint")
    elif not has_held_out_rows and (given.get("eval_strategy", "no") != "no" or given.get("do_eval")):
        raise UsageError("Evaluation needs held-out rows. Pass --eval_dataset_name or --eval_fraction.")
    return arguments.build_trainer_config(**defaults)


def resolve_checkpoint(args: Any) -> Path | None:
    """Return the directory of the checkpoint to resume from, or None for a new run."""
    checkpoint = args.resume_from_checkpoint
    if checkpoint is True:
        return find_latest_checkpoint(Path(args.output_dir))
    if checkpoint and not Path(checkpoint, TRAINER_STATE_NAME).is_file():
        raise UsageError(f"--resume_from_checkpoint {checkpoint} is not a checkpoint's directory.")
    return Path(checkpoint) if checkpoint else None


def restore_intervals(arguments: Arguments, args: Any, checkpoint: Path) -> None:
    """Replace the default intervals, which are fractions, with the update counts that the run has been using."""
    state = json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    for name in ("eval_steps", "save_steps"):
        if name not in arguments.given and state.get(name):
            setattr(args, name, state[name])


def run_command(flags: list[str]) -> None:
    with convert_input_errors():
        arguments = parse_arguments("train", flags)
        model_config = arguments.build_model_config()
        rows, held_out = load_splits(arguments, arguments.build_dataclass(DataArguments))
        args = build_training_config(arguments, held_out is not None)
        if checkpoint := resolve_checkpoint(args):
            restore_intervals(arguments, args, checkpoint)
        source = resolve_policy(model_config, args)
        if (source.adapter or model_config.use_peft) and "learning_rate" not in arguments.given:
            args.learning_rate = LORA_LEARNING_RATES[arguments.trainer]
        for name, dataset in (("train", rows), ("eval", held_out)):
            if dataset is not None and not get_deferred_reason(dataset, args):
                tokenize_rows(arguments, dataset, source.processing_class, args, name)
        Path(args.output_dir).mkdir(parents=True, exist_ok=True)
        model = load_policy(source, model_config, args)
        args.model_init_kwargs = None
        trainer = getattr(trainers, f"{arguments.trainer.upper()}Trainer")(
            model,
            args=args,
            train_dataset=rows,
            eval_dataset=held_out,
            processing_class=source.processing_class,
            peft_config=None if source.adapter else build_peft_config(model_config, model, checkpoint),
            **arguments.get_trainer_keywords(),
        )
    if held_out is None and trainer.is_world_process_zero():
        logger.warning("No rows are held out. Pass --eval_fraction 0.05 or --eval_dataset_name to evaluate the run.")
    try:
        trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    except trainers.DataError as error:  # from a stream's later rows
        raise UsageError(str(error)) from error
    if held_out is not None:
        finish_evaluation(trainer)
    trainer.save_model()  # With --push_to_hub, this also pushes it.
    trainer.accelerator.print(f"Saved to {args.output_dir}")
    trainer.accelerator.end_training()


def finish_evaluation(trainer: Any) -> None:
    """Evaluate the final model unless the run just did, and report all evaluations."""
    state = trainer.state
    is_evaluated = any("eval_loss" in entry and entry["step"] == state.global_step for entry in state.log_history)
    if not is_evaluated or trainer.args.load_best_model_at_end:
        trainer.evaluate()
    evaluations = [entry for entry in state.log_history if "eval_loss" in entry]
    trainer.save_metrics("eval", evaluations[-1])
    if trainer.is_world_process_zero():
        report_evaluations(evaluations, Path(trainer.args.output_dir, "evaluation.png"))

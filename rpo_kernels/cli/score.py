"""`rpo-kernels score`."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from datasets import Dataset

from ..trl import RPOTrainer
from ..trl.data import materialize_stream
from ..trl.data.columns import BATCH_SIZE, iterate_tables
from ..trl.reference.columns import has_reference_columns
from .arguments import DataArguments, parse_arguments
from .models import build_load_options, load_policy, resolve_model, resolve_policy
from .rows import get_deferred_reason, has_images, load_split, tokenize_rows
from .usage import UsageError, convert_input_errors


def run_command(flags: list[str]) -> None:
    with TemporaryDirectory() as scratch_directory, convert_input_errors():
        arguments = parse_arguments("score", flags, output=Path, ref_model_name_or_path=str)
        if arguments.trainer != "rpo":
            raise UsageError(f"score takes pairs, and has no --trainer {arguments.trainer}.")
        output = arguments.given.get("output")
        if output is None or output.suffix not in (".jsonl", ".parquet"):
            raise UsageError("--output must name a .jsonl or .parquet file.")
        pairs = load_split(arguments, arguments.build_dataclass(DataArguments))
        pairs = pairs if isinstance(pairs, Dataset) else materialize_stream(pairs)
        if has_images(pairs) and output.suffix == ".jsonl":
            raise UsageError("--output must name a .parquet file for pairs with images.")
        arguments.given.update(output_dir=scratch_directory, eval_strategy="no", report_to="none", push_to_hub=False)
        model_config, args = arguments.build_model_config(), arguments.build_trainer_config()
        source, name = resolve_policy(model_config, args), arguments.given.get("ref_model_name_or_path")
        reference = resolve_model(name, None, args.trust_remote_code) if name else source
        if name and reference.adapter:
            raise UsageError(f"--ref_model_name_or_path {name} is an adapter. Merge it first.")
        if not get_deferred_reason(pairs, args):
            tokenize_rows(arguments, pairs, source.processing_class, args, "train")
        output.parent.mkdir(parents=True, exist_ok=True)

        loads_reference = name or (source.adapter and args.uses_reference() and not has_reference_columns(pairs))
        ref_model = reference.load_base(build_load_options(model_config, args)) if loads_reference else None
        model = load_policy(source, model_config, args)
        args.model_init_kwargs = None
        trainer = RPOTrainer(model, ref_model, args, train_dataset=pairs, processing_class=source.processing_class)
    scores = trainer.score(pairs)
    if trainer.is_world_process_zero():
        write_scores(scores, output)
        print(f"Scored {len(scores):,} pairs into {output}")
    trainer.accelerator.end_training()


def write_scores(scores: Dataset, path: Path) -> None:
    if path.suffix == ".parquet":
        scores.to_parquet(path)
        return
    # `Dataset.to_json` would round the floats.
    with path.open("w", encoding="utf-8") as file:
        for row in iterate_tables(scores.with_format("arrow").iter(BATCH_SIZE), scores.features):
            print(json.dumps(row, ensure_ascii=False, default=str), file=file)

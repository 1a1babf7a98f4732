"""Time the preparation of a data set by `DPOTrainer` and by `RPOTrainer`, at two sizes that differ by a factor of 10.

    python -m benchmarks.tools.prepare_pairs --pairs 100000

The pairs are random words, as plain text and as chats. Both trainers must give them the same token ids.
"""

import argparse
import itertools
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from trl import DPOConfig, DPOTrainer

from rpo_kernels.trl import RPOConfig, RPOTrainer

from ..harness.measure import save_results
from ..harness.report import Row, markdown

SIDES = ("prompt", "chosen", "rejected")


def generate_pairs(pair_count: int, mean_word_counts: list[int], vocabulary: list[str], layout: str) -> Dataset:
    generator = random.Random(pair_count)

    def generate_value(role: str, mean_word_count: int) -> Any:
        text = " ".join(generator.choices(vocabulary, k=1 + int(generator.expovariate(1 / mean_word_count))))
        return [{"role": role, "content": text}] if layout == "chat" else f" {text}"

    columns = zip(SIDES, ("user", "assistant", "assistant"), mean_word_counts, strict=True)
    return Dataset.from_dict(
        {name: [generate_value(role, mean) for _ in range(pair_count)] for name, role, mean in columns}
    )


def make_trainers(tokenizer: Any, pairs: Dataset) -> list[Any]:
    """Build both trainers with a tiny model, which preparation never runs."""
    sizes: Any = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), **sizes)
    classes: Any = ((DPOTrainer, DPOConfig), (RPOTrainer, RPOConfig))
    return [
        trainer_class(
            AutoModelForCausalLM.from_config(config),
            AutoModelForCausalLM.from_config(config),
            config_class(tempfile.gettempdir(), use_cpu=True, report_to="none"),
            train_dataset=pairs,
            processing_class=tokenizer,
        )
        for trainer_class, config_class in classes
    ]


def measure_preparation(trainers: list[Any], pairs: Dataset) -> Row:
    """Measure wall and CPU time. The pairs are in memory, so no result comes from a cache on disk."""
    row: Row = {}
    samples = []
    for name, trainer in zip(("trl", "ours"), trainers, strict=True):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        prepared = trainer._prepare_dataset(pairs, trainer.processing_class, trainer.args, "train")
        row |= {f"{name}_s": time.perf_counter() - wall_start, f"{name}_cpu_s": time.process_time() - cpu_start}
        samples.append((len(prepared), prepared.select_columns([f"{side}_ids" for side in SIDES])[-1000:]))
    if samples[0] != samples[1]:
        raise RuntimeError("DPOTrainer and RPOTrainer prepared different token ids.")
    return row


def format_table(rows: list[Row]) -> str:
    lines = [["layout", "pairs", "DPOTrainer, s", "RPOTrainer, s", "x TRL", "x TRL in CPU time", "x a tenth of them"]]
    for small, large in zip(rows[::2], rows[1::2], strict=True):
        ratios = (
            large["ours_s"] / large["trl_s"],
            large["ours_cpu_s"] / large["trl_cpu_s"],
            large["ours_s"] / small["ours_s"],
        )
        cells = (f"{value:.2f}" for value in (large["trl_s"], large["ours_s"], *ratios))
        lines.append([large["layout"], f"{large['pairs']:,}", *cells])
    return markdown(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is loaded")
    parser.add_argument("--pairs", type=int, default=100_000)
    parser.add_argument("--layouts", nargs="+", choices=["text", "chat"], default=["text", "chat"])
    parser.add_argument(
        "--words",
        type=int,
        nargs=3,
        default=[150, 40, 50],
        help="mean prompt, chosen and rejected; hh-rlhf's by default",
    )
    parser.add_argument("--out", type=Path, help="a JSON file")
    options = parser.parse_args(argv)

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = (tokenizer.convert_tokens_to_string([token]).strip() for token in sorted(tokenizer.get_vocab()))
    vocabulary = [word for word in tokens if word.isascii() and word.isalnum()]
    trainers = make_trainers(tokenizer, generate_pairs(4, [5, 5, 5], vocabulary, "text"))
    rows = [
        {"layout": layout, "pairs": pair_count}
        | measure_preparation(trainers, generate_pairs(pair_count, options.words, vocabulary, layout))
        for layout, pair_count in itertools.product(options.layouts, (options.pairs // 10, options.pairs))
    ]
    print(format_table(rows))
    if options.out:
        save_results(options.out, torch.device("cpu"), rows)


if __name__ == "__main__":
    main()

"""Train one model with DPO and with RPO from several seeds, and compare the runs on held-out pairs.

    python examples/dpo_vs_rpo.py --dataset trl-lib/ultrafeedback_binarized
    python examples/dpo_vs_rpo.py --dataset train.jsonl --eval-dataset test.jsonl

The paper's claim is that DPO lowers even the chosen responses' probability, and that the SFT term prevents it.
All runs have the same pairs, and the seed sets their order.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from matplotlib.figure import Figure
from torch import Tensor, nn
from transformers import AutoTokenizer

from rpo_kernels import rpo_loss
from rpo_kernels.trl import DataError, RPOConfig, RPOTrainer, load_pairs
from rpo_kernels.trl.data import Preprocessor, is_file

# Each metric's name in the logs, and its label. A reward is `beta` times the change in log-probability.
METRIC_LABELS = {
    "eval_rewards/chosen": "chosen reward",
    "eval_rewards/rejected": "rejected reward",
    "eval_rewards/margins": "reward margin",
    "eval_rewards/accuracies": "reward accuracy",
    "eval_nll_loss": "chosen NLL",
}
Results = dict[str, list[dict[str, float]]]  # For each method, the held-out metrics of each seed.


class FusedTrainer(RPOTrainer):
    """All runs have the same pairs and reference, so only the first computes its log-probabilities."""

    def __init__(self, *args: Any, scored_splits: dict[str, Dataset], **kwargs: Any) -> None:
        self.scored_splits = scored_splits
        super().__init__(*args, **kwargs)

    def _precompute_ref_logps(self, dataset: Dataset, name: str, batch_size: int) -> Dataset:
        if name not in self.scored_splits:
            self.scored_splits[name] = super()._precompute_ref_logps(dataset, name, batch_size)
        return self.scored_splits[name]


class FullLogitsTrainer(FusedTrainer):
    """Takes its gradients from the padded batch's logits. It is evaluated like the others."""

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not model.training:
            return super().compute_loss(model, inputs, *args, **kwargs)
        logits: Tensor = model(inputs["input_ids"], inputs["attention_mask"], use_cache=False).logits
        scored = inputs["completion_mask"][:, 1:]
        logps = logits[:, :-1].float().log_softmax(-1).gather(2, inputs["input_ids"][:, 1:, None])[..., 0] * scored
        ref_logps = torch.cat([inputs["ref_chosen_logps"], inputs["ref_rejected_logps"]])
        return rpo_loss(logps.sum(1), ref_logps, scored.sum(1), beta=self.beta, eta=self.args.eta).loss


def build_config(directory: str, eta: float, seed: int, options: argparse.Namespace) -> RPOConfig:
    return RPOConfig(
        directory,
        eta=eta,
        beta=options.beta,
        learning_rate=options.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=0.1,
        num_train_epochs=options.epochs,
        max_length=options.max_length,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        precompute_ref_log_probs=True,
        bf16=not options.float32,
        save_strategy="no",
        report_to="none",
        seed=seed,
        use_cpu=not torch.accelerator.is_available(),
    )


def select_pairs(source: str, split: str, pair_count: int, args: RPOConfig, options: argparse.Namespace) -> Dataset:
    """Return the first `pair_count` pairs whose prompt leaves at least half of `max_length` to the responses."""
    pairs = load_pairs(source, split, as_chat=not options.plain_text)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    pairs = Preprocessor(is_quiet=True).prepare_pairs(pairs, tokenizer, args, split)
    pairs = pairs.filter(lambda pair: 2 * len(pair["prompt_ids"]) <= options.max_length)
    return pairs.take(min(pair_count, len(pairs)))


def format_table(results: Results) -> str:
    """Format each metric's mean over the seeds, and its sample standard deviation if there are several."""

    def format_cell(values: list[float]) -> str:
        return f"{statistics.mean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else "")

    lines = [["method", *METRIC_LABELS.values()]]
    for method, runs in results.items():
        lines.append([method, *(format_cell([run[name] for run in runs]) for name in METRIC_LABELS)])
    return "\n".join(f"{method:<28}" + "".join(f"{cell:>18}" for cell in cells) for method, *cells in lines)


def plot_results(results: Results, title: str, path: Path) -> None:
    figure = Figure(figsize=(12, 2.4), layout="constrained")
    all_axes = figure.subplots(1, len(METRIC_LABELS), sharey=True)
    for axes, (name, label) in zip(all_axes, METRIC_LABELS.items(), strict=True):
        for method, runs in results.items():
            axes.plot([run[name] for run in runs], [method] * len(runs), "o", alpha=0.7)
        axes.set_title(label)
        axes.margins(0.2)
        axes.grid(alpha=0.3)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", required=True, help="a Hub data set or directory with train and test, or a file")
    parser.add_argument("--eval-dataset", help="the held-out pairs, if they are elsewhere")
    parser.add_argument("--plain-text", action="store_true", help="do not put text through the chat template")
    parser.add_argument("--train-pairs", type=int, default=160)
    parser.add_argument("--eval-pairs", type=int, default=150)
    parser.add_argument("--etas", type=float, nargs="+", default=[0.005, 0.1])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--full-logits", action="store_true", help="also run the first eta without the fused head")
    parser.add_argument("--beta", type=float, default=0.01)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--float32", action="store_true", help="in place of bfloat16 mixed precision")
    parser.add_argument("--output", type=Path, default=Path("outputs/dpo_vs_rpo"), help="gets .json and .png")
    options = parser.parse_args(argv)
    if options.eval_dataset is None and is_file(options.dataset):
        parser.error("a file has no test split: give the held-out pairs with --eval-dataset")
    return options


def main(argv: list[str] | None = None) -> None:
    options = parse_arguments(argv)
    methods = {"DPO": (FusedTrainer, 0.0)} | {f"RPO, eta {eta:g}": (FusedTrainer, eta) for eta in options.etas}
    if options.full_logits:
        methods[f"RPO, eta {options.etas[0]:g}, full logits"] = (FullLogitsTrainer, options.etas[0])
    settings = {name: value for name, value in vars(options).items() if "dataset" not in name and name != "output"}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    results: Results = {}
    with tempfile.TemporaryDirectory() as directory:
        args = build_config(directory, 0.0, 0, options)
        pairs = select_pairs(options.dataset, "train", options.train_pairs, args, options)
        held_out = select_pairs(options.eval_dataset or options.dataset, "test", options.eval_pairs, args, options)
        settings |= {"train_pairs": len(pairs), "eval_pairs": len(held_out)}
        inputs: dict[str, Any] = {"train_dataset": pairs, "eval_dataset": held_out, "scored_splits": {}}
        for seed in options.seeds:
            for method, (trainer_class, eta) in methods.items():
                trainer = trainer_class(options.model, args=build_config(directory, eta, seed, options), **inputs)
                trainer.train()
                metrics = trainer.evaluate()
                del trainer
                results.setdefault(method, []).append({name: metrics[name] for name in METRIC_LABELS})
                record = {"settings": settings, "results": results}
                Path(f"{options.output}.json").write_text(json.dumps(record, indent=1))
    title = f"{Path(options.model).name} on {len(held_out)} held-out pairs, beta {options.beta:g}, one dot a seed"
    plot_results(results, title, Path(f"{options.output}.png"))
    print(format_table(results))


if __name__ == "__main__":
    try:
        main()
    except DataError as error:
        raise SystemExit(f"error: {error}") from None

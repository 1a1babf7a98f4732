"""Time, peak memory and error of the RPO loss with its backward pass, beside the bare matmuls and the peers."""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.utils.model_zoo import tqdm  # tqdm's own where that is installed, and torch's stand-in elsewhere

if not __package__:  # run as a script; last, so that an installed rpo_kernels comes before the checkout's
    sys.path.append(str(Path(__file__).parents[1]))

from benchmarks.harness import batches, heads, measure, report
from benchmarks.harness.accuracy import float64_outcome
from benchmarks.harness.batches import IGNORED, PRESETS, Batch
from benchmarks.harness.contenders import OURS
from benchmarks.harness.heads import MIB, VARIANTS
from benchmarks.harness.peers import PEERS
from rpo_kernels.head.plan import DEFAULT_WORKSPACE_BYTES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=[*PRESETS, "all"], help="heads to measure")
    parser.add_argument("--cases", nargs="+", type=case_name, help="numbers of UltraFeedback pairs, 'long' or 'dense'")
    parser.add_argument("--heads", nargs="+", choices=["trainable", "frozen"], default=["trainable", "frozen"])
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[*PEERS, "all"],
        help="by default all but compiled-all, and on a CPU the slow torch-fused",
    )
    parser.add_argument(
        "--variants",
        nargs="*",
        choices=VARIANTS,
        default=["eight-bit"],
        help="other settings of rpo_kernels to measure",
    )
    parser.add_argument("--captured", action="store_true", help="also replay each contender from a CUDA graph")
    parser.add_argument("--model", help="take hidden states from this transformers model, in place of a preset")
    parser.add_argument("--data", help="its pairs: a file, directory or Hub data set that load_pairs reads")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--device", type=torch.device, default=measure.default_device())
    parser.add_argument("--workspace-mib", type=int, default=DEFAULT_WORKSPACE_BYTES // MIB)
    parser.add_argument("--rounds", type=int, default=3, help="time each case for at least this many rounds")
    parser.add_argument("--seconds", type=float, default=1.0, help="and for at least this long")
    parser.add_argument("--out", type=Path, default=Path("outputs/mem_throughput.json"), help="the plot goes beside it")
    parser.add_argument("--add", action="store_true", help="keep the rows that --out has of other models")
    args = parser.parse_args()
    on_gpu = args.device.type == "cuda"
    args.cases = args.cases or ["4" if on_gpu else "1"]
    if (args.model is None) != (args.data is None) or (args.model and not all(map(str.isdigit, args.cases))):
        parser.error("--model and --data go together, and with --cases that are numbers of pairs")
    args.presets = list(PRESETS) if args.presets == ["all"] else args.presets or [default_preset(args.device)]
    if args.peers == ["all"]:
        args.peers = list(PEERS)
    elif args.peers is None:
        args.peers = [name for name in PEERS if name != "compiled-all" and (on_gpu or name != "torch-fused")]
    args.models = [args.model] if args.model else args.presets
    args.dtype = args.dtype or default_dtype(args.device)
    if args.data:
        try:
            args.pairs = batches.read_pairs(args.data, max(map(int, args.cases)), args.model)
        except (OSError, ValueError) as error:
            parser.error(f"--data: {error}")
    return args


def case_name(text: str) -> str:
    if text not in ("long", "dense") and int(text) < 1:
        raise ValueError(text)
    return text


def default_preset(device: torch.device) -> str:
    is_large = device.type == "cuda" and torch.cuda.mem_get_info(device)[0] > 20 * 2**30
    return "llama-3.2-1b" if is_large else "smollm2-135m"


def default_dtype(device: torch.device) -> str:
    """bfloat16 where the hardware multiplies it."""
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"


def requested_batches(args: argparse.Namespace) -> Iterator[tuple[str, str, Batch]]:
    dtype = getattr(torch, args.dtype)
    for model, case in itertools.product(args.models, args.cases):
        if case == args.cases[0]:
            torch.compiler.reset()  # Compiled peers may specialise on the head, as they would in training.
        if args.model:
            yield model, case, batches.real_batch(model, args.pairs[: int(case)], dtype, args.device)
        else:
            yield model, case, batches.synthetic_batch(PRESETS[model], batches.case_lengths(case), dtype, args.device)


def measured_cases(args: argparse.Namespace) -> Iterator[list[report.Row]]:
    """The rows of each case. Its table is printed above the one progress bar."""
    options = heads.Options(args.peers, args.variants, args.captured, args.workspace_mib, args.rounds, args.seconds)
    # The shares that make up a case could add up to a hair over 1, which tqdm would warn of.
    total = len(args.models) * len(args.cases) * len(args.heads) + 1e-6
    with tqdm(total=total, bar_format="{l_bar}{bar}| {elapsed}", leave=False, disable=not sys.stderr.isatty()) as bar:
        for model, case, batch in requested_batches(args):
            exact = float64_outcome(batch)
            assert exact.logprobs is not None
            tokens = int((batch.labels != IGNORED).sum())
            facts = {"model": model, "case": case, "dtype": args.dtype, "tokens": tokens}
            facts |= {"positions": batch.labels.numel(), "mean_nll": -exact.logprobs.sum().item() / tokens}
            batch.hidden.requires_grad_()
            for head in args.heads:
                bar.set_description(f"{model}, {report.case_label(case)}, {head} head")
                batch.weight.requires_grad_(head == "trainable")
                results = heads.measure_case(batch, exact, options, bar.update)
                rows = [facts | {"head": head, "contender": name} | result for name, result in results.items()]
                bar.write(f"\n{report.case_table(rows)}\nbackend: {results[OURS]['backend']}")
                yield rows


def main(args: argparse.Namespace) -> None:
    # Past its default limit, torch.compile would quietly run a peer's new shapes eagerly.
    torch.compiler.config.recompile_limit = 256
    machine = report.machine_line(measure.describe_machine(args.device))
    print(machine)
    if args.captured and args.device.type != "cuda":
        print("This device has no CUDA graphs. The captured rows only find the scored tokens beforehand.")
    earlier = json.loads(args.out.read_text())["rows"] if args.add and args.out.exists() else []
    rows = [row for row in earlier if row["model"] not in args.models]
    for case_rows in measured_cases(args):
        rows += case_rows
        measure.save_results(args.out, args.device, rows)
    print(f"\nWrote {args.out}")
    try:
        report.plot(rows, machine, args.out.with_suffix(".png"))
        print(f"Wrote {args.out.with_suffix('.png')}")
    except ModuleNotFoundError as error:
        print(f"No plot: {error.name} is not installed")


if __name__ == "__main__":
    main(parse_arguments())

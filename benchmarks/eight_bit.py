"""The 8-bit path at every size, whatever its limits: its speed against the exact path, or its errors on a real model.

The speed needs Hopper. The errors can also be taken on a CPU, slowly, with TRITON_INTERPRET=1.
"""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rpo_kernels import token_logprobs
from rpo_kernels.backends.gpu import TritonBackend, get_architecture
from rpo_kernels.head.plan import DEFAULT_WORKSPACE_BYTES
from tests.backends.eight_bit_support import error_measures, with_eight_bit_at_any_size
from tests.backends.interpreter import mend_low_precision_floats

from .harness import batches, contenders, measure
from .harness.accuracy import float64_logprobs
from .harness.batches import PRESETS, Batch
from .harness.heads import MIB
from .harness.report import Row, markdown

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
CASES = ("1", "4", "8", "16", "long")
PATHS = ("exact", "eight_bit")


def speed(model: str, case: str, batch: Batch, backend: TritonBackend) -> Row:
    batch.hidden.requires_grad_()
    losses = {path: contenders.ours(batch, backend=backend, eight_bit=path != "exact").loss for path in PATHS}
    runs = {path: functools.partial(contenders.step, loss, batch) for path, loss in losses.items()}
    row: Row = {"model": model, "case": case}
    row["within_limits"] = contenders.tries_eight_bit(batch, DEFAULT_WORKSPACE_BYTES)
    for path, run in runs.items():
        run()
        row[f"{path}_mib"] = (measure.peak_bytes(run, DEVICE) - batch.hidden.nbytes) / MIB
    row["eight_bit_mib"] += batch.weight.numel() / MIB  # the head in fp8, which the first call left
    seconds = measure.interleaved_seconds(runs, DEVICE, rounds=5, budget=0.3)
    row |= {f"{path}_ms": seconds[path] * 1e3 for path in PATHS}
    return row | {"gain": seconds["exact"] / seconds["eight_bit"]}


def made_up_speeds(backend: TritonBackend) -> Iterator[Row]:
    for (name, preset), case in itertools.product(PRESETS.items(), CASES):
        batch = batches.synthetic_batch(preset, batches.case_lengths(case), torch.bfloat16, DEVICE)
        yield speed(name, case, batch, backend)
    # The price of a softmax that turns out too flat.
    batch = batches.synthetic_batch(PRESETS["llama-3-8b"], batches.case_lengths("8"), torch.bfloat16, DEVICE)
    yield speed(
        "llama-3-8b, flat", "8", batch._replace(hidden=batch.hidden / 16, ref_hidden=batch.hidden / 16), backend
    )


def widened_speeds(model: str, batch: Batch, channels: int, backend: TritonBackend) -> Iterator[Row]:
    """A real softmax has more likely entries than a made-up one. A rotation keeps it, at a large model's H."""
    torch.manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(channels, batch.weight.shape[1], device=DEVICE)).Q.T
    hidden, weight = ((part.float() @ rotation).bfloat16() for part in (batch.hidden, batch.weight))
    for copies in (1, 2, 7):
        states, labels = (part.repeat_interleave(copies, 0) for part in (hidden, batch.labels))
        wide = Batch(states, weight, states.clone(), weight.clone(), labels, batch.softcap)
        yield speed(f"{model}, H = {channels}", str(len(labels) // 2), wide, backend)


def errors(model: str, batch: Batch, backend: TritonBackend) -> Iterator[Row]:
    def with_gradient(logprobs: contenders.Logprobs, dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, Tensor]:
        hidden = batch.hidden.to(dtype).detach().requires_grad_()
        scorer = contenders.from_logprobs(batch._replace(hidden=hidden, weight=batch.weight.to(dtype)), logprobs)
        assert scorer.logprobs is not None
        values = scorer.logprobs()
        return values.detach(), torch.autograd.grad(values.sum(), hidden)[0]

    def ours(**options: Any) -> contenders.Logprobs:
        return lambda *inputs: token_logprobs(*inputs, shift=False, softcap=batch.softcap, **options).logprobs

    exact = with_gradient(functools.partial(float64_logprobs, softcap=batch.softcap), torch.float64)
    paths: dict[str, contenders.Logprobs] = {
        "bfloat16 logits": functools.partial(contenders.eager_logprobs, softcap=batch.softcap),
        "8-bit path": ours(backend=backend, eight_bit=True),
        "exact path": ours(),
    }
    measures = {path: error_measures(*with_gradient(scorer), *exact, batch.labels) for path, scorer in paths.items()}
    if measures["8-bit path"] == measures["exact path"]:
        print("The 8-bit path gave up on these states, so its row is the exact path's.")
    for path, found in measures.items():
        yield {"model": model, "path": path} | found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="measure the errors on this transformers model's hidden states")
    parser.add_argument("--data", help="its pairs: a file, directory or Hub data set that load_pairs reads")
    parser.add_argument(
        "--widen", type=int, metavar="H", help="instead, time copies of those states, rotated into H channels"
    )
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--out", type=Path, default=Path("outputs/eight_bit.json"))
    args = parser.parse_args()
    architecture = get_architecture(DEVICE)
    if (args.model is None) != (args.data is None):
        parser.error("--model and --data go together")
    if architecture is None or not (architecture.eight_bit or (args.model and DEVICE.type == "cpu")):
        parser.error("this needs Hopper with Triton 3.6 to 3.9, or --model and TRITON_INTERPRET=1")
    if DEVICE.type == "cpu":
        mend_low_precision_floats()
    backend = TritonBackend(with_eight_bit_at_any_size(architecture), DEVICE)
    results = made_up_speeds(backend)
    if args.model:
        try:
            pairs = batches.read_pairs(args.data, args.pairs, args.model)
        except (OSError, ValueError) as error:
            parser.error(f"--data: {error}")
        batch = batches.real_batch(args.model, pairs, torch.bfloat16, DEVICE)
        results = (
            widened_speeds(args.model, batch, args.widen, backend) if args.widen else errors(args.model, batch, backend)
        )
    rows: list[Row] = []
    for row in results:
        rows.append(row)
        measure.save_results(args.out, DEVICE, rows)
    cells = ([value if isinstance(value, str) else f"{value:.3g}" for value in row.values()] for row in rows)
    print(markdown([list(rows[0]), *cells]))


if __name__ == "__main__":
    main()

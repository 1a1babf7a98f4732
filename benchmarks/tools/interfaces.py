"""Times everything that users call, on shapes that nothing was tuned to.

The head's functions are set against the bare matmuls, `model_logprobs` against the model's own logits,
and `RPOTrainer`'s evaluation against `DPOTrainer`'s. `benchmarks.train_step` times training steps.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from rpo_kernels import token_logprobs, which_backend

from ..harness import contenders, measure
from ..harness.batches import Batch, Preset, synthetic_batch
from ..harness.report import markdown

DEVICE = measure.default_device()
ON_GPU = DEVICE.type == "cuda"
HEAD = Preset(1280, 50257) if ON_GPU else Preset(520, 10007)
LENGTHS = {
    "one short pair": [(11, 23, 17)],
    "three pairs": [(90, 701, 333)] * 3,
    "32,000-token responses": [(9, 32000, 32000)],
}
Runs = dict[str, Callable[[], object]]
Case = tuple[dict[str, str], Runs]  # its description, and the runs: the first is what the others are set against

FIRST_CALL = """
import time, torch
hidden = torch.randn(2, 99, 576, dtype=torch.bfloat16, device="{device}", requires_grad=True)
weight = torch.randn(9999, 576, dtype=torch.bfloat16, device="{device}", requires_grad=True)
(hidden @ weight.T).sum().backward()
start = time.perf_counter()
from rpo_kernels import fused_rpo_loss
imported = time.perf_counter()
labels = torch.ones(2, 99, dtype=torch.long, device="{device}")
fused_rpo_loss(hidden, weight, labels, ref_hidden=hidden, ref_weight=weight).loss.backward()
weight.grad.sum().item()
print(imported - start, time.perf_counter() - imported)
"""


def head_cases() -> Iterator[Case]:
    """The tuned backend in each dtype, and the plain one in bfloat16."""
    settings = [("auto", torch.bfloat16), ("auto", torch.float16), ("auto", torch.float32), ("torch", torch.bfloat16)]
    for (size, lengths), (backend, dtype) in itertools.product(LENGTHS.items(), settings):
        head = HEAD if ON_GPU or lengths[0][1] < 32000 else HEAD._replace(vocab_size=2003)
        batch = synthetic_batch(head, lengths, dtype, DEVICE)
        name = which_backend(batch.hidden) if backend == "auto" else backend
        for mode in ("training", "evaluation"):
            for part in (batch.hidden, batch.weight):
                part.requires_grad_(mode == "training")
            yield {"size": size, "setting": f"{name}, {str(dtype)[6:]}", "mode": mode}, head_runs(batch, backend)


def head_runs(batch: Batch, backend: str) -> Runs:
    def both_models() -> torch.Tensor:
        score = functools.partial(token_logprobs, labels=batch.labels, shift=False, backend=backend)
        return (score(batch.ref_hidden, batch.ref_weight).logprobs - score(batch.hidden, batch.weight).logprobs).sum()

    def run(loss: Callable[[], torch.Tensor]) -> object:
        return torch.autograd.grad(loss(), (batch.hidden, batch.weight)) if batch.weight.requires_grad else loss()

    bare = batch
    if batch.hidden.is_cpu and batch.hidden.dtype == torch.float16:
        # torch's float16 matmul is so slow on most CPUs that it would flatter anything.
        bare = batch._replace(**{name: getattr(batch, name).float() for name in Batch._fields[:4]})
    return {
        "bare matmuls": contenders.bare_matmuls(bare),
        "fused_rpo_loss": functools.partial(run, contenders.ours(batch, backend=backend).loss),
        "token_logprobs": functools.partial(run, both_models),
    }


def model_cases() -> Iterator[Case]:
    from rpo_kernels.hf import model_logprobs
    from tests.small_models import own_logprobs

    from ..harness.steps import cases, data, trainers

    width = 1280 if ON_GPU else 256
    shape = cases.Shape("llama", HEAD.vocab_size, width, 3 * width, 4, width // 64, 2, False)
    case, built = cases.Case("rpo", "", "1x1", examples=8), {}
    with tempfile.TemporaryDirectory() as directory:
        model_directory = trainers.save_model(shape, DEVICE, Path(directory))
        for name, key in {"DPOTrainer": cases.STOCK, "RPOTrainer": cases.OURS}.items():
            model = trainers.load_model(case, cases.CONTENDERS[key], model_directory, DEVICE)
            built[name] = trainers.make_trainer(case, cases.CONTENDERS[key], model, case.sample_timed_prompts(), DEVICE)
    for size, lengths in list(LENGTHS.items())[:2]:
        pairs = data.make_dataset(case, [cases.Prompt(prompt, tuple(responses)) for prompt, *responses in lengths])
        batch = built["RPOTrainer"].data_collator(
            list(built["RPOTrainer"].prepare_pairs(pairs, "timed", keep_all=True))
        )
        batch = {name: value.to(DEVICE) for name, value in batch.items()}
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        inputs["labels"] = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, -100)
        model = built["RPOTrainer"].model
        scorers: dict[str, Callable[..., Any]] = {
            "own logits": own_logprobs,
            "model_logprobs": lambda *model, **inputs: model_logprobs(*model, **inputs).logprobs,
        }
        for mode in ("training", "evaluation"):

            def run(
                scorer: Callable[..., Any], mode: str = mode, inputs: dict[str, Any] = inputs, model: Any = model
            ) -> None:
                with torch.set_grad_enabled(mode == "training"):
                    logprobs = scorer(model.train(mode == "training"), **inputs)
                    if mode == "training":
                        logprobs.sum().backward()

            facts = {"size": size, "setting": "four layers, bfloat16", "mode": mode}
            yield facts, {name: functools.partial(run, scorer) for name, scorer in scorers.items()}
        steps = {name: (each, each.accelerator.prepare_model(each.model.eval())) for name, each in built.items()}
        yield (
            facts,
            {
                name: functools.partial(trainer.prediction_step, model, batch, True)
                for name, (trainer, model) in steps.items()
            },
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("outputs/interfaces.json"))
    args = parser.parse_args()
    starts = [
        subprocess.check_output([sys.executable, "-c", FIRST_CALL.format(device=DEVICE)]).split() for _ in range(2)
    ]
    rows: list[dict[str, Any]] = [
        {"process": process, "import_s": float(imported), "first_call_s": float(called)}
        for process, (imported, called) in zip(("first", "second"), starts, strict=True)
    ]
    print(*rows, sep="\n")
    table = [["call", "size", "setting", "mode", "ms", "against", "time ratio"]]
    for facts, runs in itertools.chain(head_cases(), model_cases()):
        print(*facts.values(), sep=", ", file=sys.stderr, flush=True)
        for run in runs.values():
            run()
        (baseline, bar), *others = measure.interleaved_seconds(runs, DEVICE, rounds=args.rounds, budget=0.1).items()
        for call, seconds in others:
            rows.append({"call": call, **facts, "ms": seconds * 1e3, "against": baseline, "ratio": seconds / bar})
            table.append([call, *facts.values(), f"{seconds * 1e3:.2f}", baseline, f"{seconds / bar:.2f}"])
        measure.save_results(args.out, DEVICE, rows)
    print(markdown(table))


if __name__ == "__main__":
    main()

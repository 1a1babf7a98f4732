"""Times one real `trainer.train()`."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import TrainerCallback

from .cases import SHAPES, Case, Contender, Shape
from .trainers import load_model, make_trainer


class Timer(TrainerCallback):
    """Reads the clock and the counters after the warm-up and after the last update, and then ends the run."""

    def __init__(self, trainer: Any, warmup_updates: int, timed_updates: int) -> None:
        self.trainer, self.boundaries = trainer, (warmup_updates, warmup_updates + timed_updates)
        self.counts: defaultdict[str, float] = defaultdict(int)
        self.readings: list[dict[str, float]] = []

    def count_positions(self, count: int) -> None:
        self.counts["positions" if torch.is_grad_enabled() else "positions_without_gradient"] += count

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_step_end(args, state, control)  # for a run without a warm-up

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in self.boundaries:
            self._read()
        control.should_training_stop = state.global_step == self.boundaries[1]

    def _read(self) -> None:
        device = self.trainer.args.device
        torch.get_device_module(device).synchronize()
        reading = {"seconds": time.perf_counter(), **self.counts}
        if compiler := getattr(getattr(self.trainer, "_fast_step", None), "compiler", None):
            reading |= {"calls": compiler.call_count, "replays": compiler.graphs.replay_count if compiler.graphs else 0}
        self.readings.append(reading)


def time_training(
    case: Case, contender: Contender, directory: Path, warmup: int, device: torch.device
) -> dict[str, Any]:
    """Time `case.examples` after `warmup` others. Start-up is all that the warm-up took beyond that pace."""
    model = load_model(case, contender, directory, device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    warmup_updates, timed_updates = (-(-count // case.examples_per_update) for count in (warmup, case.examples))
    warmup_prompts = case.sample_prompts(warmup_updates * case.examples_per_update, seed=7)
    prompts = case.sample_timed_prompts(contender.by_length)
    is_packing = contender.settings.get("packing")  # It would mix the two sets, so it warms up on a first epoch.
    start = time.perf_counter()
    trainer = make_trainer(case, contender, model, prompts if is_packing else warmup_prompts + prompts, device)
    if is_packing:
        warmup_updates = timed_updates = -(-len(trainer.train_dataset) // case.examples_per_update)
    trainer.add_callback(timer := Timer(trainer, warmup_updates, timed_updates))
    logging.getLogger("rpo_kernels").addHandler(log := BufferingHandler(capacity=1000))
    with _count_positions(timer, contender, SHAPES[case.model]), _time_captures(timer, contender):
        trainer.train()
    first, last = timer.readings
    timed = defaultdict(int, {name: value - first.get(name, 0) for name, value in last.items()})
    return {
        "seconds": timed["seconds"],
        "startup_seconds": first["seconds"] - start - timed["seconds"] * warmup_updates / timed_updates,
        "warmup_updates": warmup_updates,
        "capture_seconds": timed["capture_seconds"],
        "replayed_share": timed["replays"] / timed["calls"] if timed["calls"] else None,
        "positions": timed["positions"],
        "positions_without_gradient": timed["positions_without_gradient"],
        "peak_gib": torch.cuda.max_memory_reserved() / 2**30 if device.type == "cuda" else None,
        "first_loss": trainer.state.log_history[0]["loss"],
        "log": [record.getMessage() for record in log.buffer],
    }


def _count_positions(timer: Timer, contender: Contender, shape: Shape) -> AbstractContextManager[object]:
    """Count in torch's embedding operator, or in our batch plan, since a replay calls no operator."""
    if contender.package == "rpo_kernels":
        from rpo_kernels.hf.plan import BatchPlan

        run = BatchPlan.run

        def count_and_run(plan: Any, *args: Any) -> Any:
            timer.count_positions(plan.shape[0] * plan.shape[1])
            return run(plan, *args)

        return patch.object(BatchPlan, "run", count_and_run)
    embedding = torch.embedding

    def count_and_embed(weight: Tensor, ids: Tensor, *args: Any) -> Tensor:
        if not torch.compiler.is_compiling() and weight.shape == (shape.vocab_size, shape.hidden_size):
            timer.count_positions(ids.numel())
        return embedding(weight, ids, *args)

    return patch.object(torch, "embedding", count_and_embed)


def _time_captures(timer: Timer, contender: Contender) -> AbstractContextManager[object]:
    if contender.package != "rpo_kernels":
        return nullcontext()
    from rpo_kernels.hf.compiling import graphs

    capture_graph = graphs.capture_graph

    def time_capture(*args: Any, **kwargs: Any) -> Any:
        torch.cuda.synchronize()
        start = time.perf_counter()
        graph = capture_graph(*args, **kwargs)  # Its verification synchronizes.
        timer.counts["capture_seconds"] += time.perf_counter() - start
        return graph

    return patch.object(graphs, "capture_graph", time_capture)

"""Measures the host's work for a replayed microbatch and for an update, on a CPU, by the number of layers.

A recorder takes the place of CUDA graphs and its replays do nothing, so the layers take no time. The head is tensor
work that a GPU would only have queued, and is reported apart.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

from rpo_kernels.hf import compile_model
from rpo_kernels.hf.compiling import graphs
from rpo_kernels.hf.head import routes
from rpo_kernels.trl.fast_step import executor
from rpo_kernels.trl.fast_step.settings import Settings
from tests.hf.compiling import TapeRecorder
from tests.trl.support import make_model, train, with_adapter

from ..harness.report import markdown

UPDATE_COUNT, WARMUP_UPDATES = 40, 5


def measure(layer_count: int) -> list[str]:
    """Return the median CPU milliseconds of a microbatch, of the head within it, and of the rest of an update."""
    totals: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    counts: dict[int, int] = defaultdict(int)
    capture_graph, begin_update, update_index = graphs.capture_graph, executor.StepExecutor._begin_update, 0

    def time_calls(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.process_time()
            result = function(*args, **kwargs)
            totals[name][update_index] += 1e3 * (time.process_time() - start)
            counts[update_index] += name == "microbatch"
            return result

        return call

    def begin_and_check(self: executor.StepExecutor, model: Any) -> Any:
        """Include the part of the update's one check that its first replay would trigger."""
        nonlocal update_index
        update_index, update = self.update_count, begin_update(self, model)
        self._snapshot.constants  # noqa: B018
        return update

    def capture_without_work(*args: Any, **kwargs: Any) -> Any:
        graph = capture_graph(*args, **kwargs)
        graph.replay_forward, graph.replay_backward = (lambda: None), graph.replay_backward and (lambda: None)
        return graph

    replacements: list[tuple[Any, str, Any]] = [
        (executor, "repays_compiling", lambda *_: True),
        (executor, "compile_model", partial(compile_model, backend="eager")),
        (Settings, "allows_graphs", lambda *_: True),
        (graphs, "Recorder", TapeRecorder),
        (graphs, "capture_graph", capture_without_work),
        (executor.StepExecutor, "_begin_update", time_calls("update", begin_and_check)),
        (executor.MicrobatchRunner, "run", time_calls("microbatch", executor.MicrobatchRunner.run)),
        (routes, "score_fused", time_calls("head", routes.score_fused)),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        model = with_adapter(make_model(num_hidden_layers=layer_count), target_modules="all-linear")
        settings = {"max_steps": UPDATE_COUNT, "tokens_per_pass": 30, "learning_rate": 0.0, "logging_steps": 100}
        train(stack.enter_context(tempfile.TemporaryDirectory()), model, fast_step=True, **settings)
    updates = range(WARMUP_UPDATES, UPDATE_COUNT)
    medians = [statistics.median(totals[name][i] / counts[i] for i in updates) for name in ("microbatch", "head")]
    return [str(layer_count), *(f"{each:.1f}" for each in (*medians, statistics.median(totals["update"].values())))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 32])
    rows = list(map(measure, parser.parse_args().layers))
    print(markdown([["Layers", "Microbatch, ms", "Of which the head", "Once an update, ms"], *rows]))


if __name__ == "__main__":
    main()

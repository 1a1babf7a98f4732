"""The step benchmark's command on a tiny model, with its workers in this process."""

import json
from types import SimpleNamespace

import pytest
import torch

from benchmarks import train_step
from benchmarks.harness.steps import timing, worker


@pytest.fixture
def rows_of(monkeypatch, tmp_path):
    process = SimpleNamespace(stdout=[worker.READY], communicate=lambda job: worker.run(json.loads(job)))
    monkeypatch.setattr(train_step, "subprocess", SimpleNamespace(Popen=lambda *_, **__: process, PIPE=None))

    def run(flags):
        files = ["--models", str(tmp_path), "--out", str(tmp_path / "out.json")]
        train_step.main([*f"--model tiny --lengths short --examples 8 {flags}".split(), *files])
        return {row["contender"]: row for row in json.loads((tmp_path / "out.json").read_text())["rows"]}

    return run


# A prompt has 12 tokens and a response 4, of which the last predicts nothing. A packed row ends in one filler.
@pytest.mark.parametrize(
    ("trainer", "layout", "positions"),
    [("sft", "4x1", 8 * 15 + 2), ("kto", "4x1", 8 * 15 + 2), ("grpo", "8x1", 12 + 8 * 3 + 1), ("rloo", "8x1", 37)],
)
def test_trl_and_ours_train_on_the_same_examples(rows_of, trainer, layout, positions):
    rows = rows_of(f"--trainer {trainer} --layouts {layout} --contenders trl ours matmuls")
    assert rows["ours"]["positions"] == positions < 8 * 16 <= rows["trl"]["positions"]
    assert rows["ours"]["first_loss"] == pytest.approx(rows["trl"]["first_loss"], abs=2e-2)
    assert all(row["seconds"] > 0 for row in rows.values())


def test_a_contender_that_runs_out_of_memory_loses_nothing_else(rows_of, monkeypatch, capsys):
    time_training = timing.time_training

    def time_unless_too_large(case, contender, *args):
        if contender.package == "trl" and not contender.settings.get("gradient_checkpointing"):
            raise torch.OutOfMemoryError
        return time_training(case, contender, *args)

    monkeypatch.setattr(timing, "time_training", time_unless_too_large)
    rows_of("--layouts 8x1 --contenders trl trl-best")
    rows = rows_of("--layouts 8x1 --contenders ours")
    assert (rows["trl"]["status"], rows["trl-best"]["note"]) == ("out of memory", "with checkpointing")
    assert rows["ours"]["positions"] == rows["ours"]["positions_without_gradient"] == 8 * 18 + 1
    assert "trl-best, with checkpointing" in capsys.readouterr().out


def test_the_warmup_has_other_lengths_than_the_timed_examples(rows_of, monkeypatch):
    make_trainer, seen = timing.make_trainer, []
    monkeypatch.setattr(timing, "make_trainer", lambda *args: seen.extend(args[3]) or make_trainer(*args))
    rows = rows_of("--lengths typical --layouts 2x1 --examples 2 --warmup 2 --contenders ours")
    assert len(set(seen)) == 4
    assert rows["ours"]["positions"] == sum(prompt.length + sum(prompt.responses) - 2 for prompt in seen[2:]) + 1

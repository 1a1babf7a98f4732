"""Passes are sized from the memory, settings are obeyed, and an update that runs out is redone."""

import gc
import pickle
from functools import partial, wraps
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import TrainerCallback
from trl import TrlParser

import rpo_kernels.trl as ours
from rpo_kernels.trl import RPOConfig, RPOTrainer
from rpo_kernels.trl.fast_step import memory, offloading
from rpo_kernels.trl.fast_step.memory import SavedTensors, get_free_bytes
from rpo_kernels.trl.fast_step.planner import MemoryPlanner
from tests.trl.fast_step.support import ACCUMULATED, pairs_in, train_like_plain, watching_passes
from tests.trl.support import assert_same_run, make_model, pairs_of_lengths, train, with_adapter
from tests.trl.trainer_runs import Run, save_start

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing:FutureWarning")
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def no_collection_after_a_failure(monkeypatch):
    monkeypatch.setattr("rpo_kernels.trl.fast_step.executor.gc", type("gc", (), {"collect": int}))


def deep():
    return make_model(num_hidden_layers=6)


def test_saved_tensors_count_once_and_weights_do_not():
    layer, saved = torch.nn.Linear(8, 8), SavedTensors()
    with saved.record():
        layer(torch.ones(100, 8)).exp()  # dropped at once
        hidden = layer(torch.ones(10, 8))
        loss = (hidden * hidden).sum()
    assert saved.count_bytes(layer) == 2 * 10 * 8 * 4
    loss.backward()
    assert saved.count_bytes(layer) == 0


@pytest.mark.parametrize(("room", "recomputes"), [(3e6, False), (6e5, True)])
def test_what_a_pass_keeps_fits_the_room(tmp_path, monkeypatch, room, recomputes):
    monkeypatch.setattr(memory, "get_free_bytes", lambda *_: 2 * room)
    monkeypatch.setattr(memory, "estimate_pending_bytes", lambda *_, **__: 0)
    measured, count = [], SavedTensors.count_bytes
    monkeypatch.setattr(SavedTensors, "count_bytes", lambda *args: measured.append(count(*args)) or measured[-1])
    passes = train_like_plain(tmp_path, deep)
    assert room / 3 < max(measured) < room
    assert len(pairs_in(passes, step=1)) > 1
    assert any(0 < seen.recomputed < 6 for seen in passes) == recomputes
    assert all(seen.pairs == 1 for seen in passes if seen.recomputed and seen.step)


def test_the_cap_counts_what_the_process_holds(tmp_path):
    assert get_free_bytes(CPU, 0.001, 1) < 0 < get_free_bytes(CPU, None, 1)
    passes = train_like_plain(tmp_path, max_memory_gib=0.001)
    assert {(seen.pairs, seen.recomputed) for seen in passes} == {(1, 2)}


@pytest.mark.skipif(not Path("/proc/self/cgroup").exists(), reason="needs Linux")
def test_a_containers_limit(tmp_path, monkeypatch):
    for name, text in {
        "memory.max": "5000\n",
        "memory.current": "3000\n",
        "memory.stat": "inactive_file 400\n",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUPS", [(tmp_path, *memory._CGROUPS[0][1:])])
    assert get_free_bytes(CPU, None, local_ranks=2) == 1200


def checkpointed():
    model = make_model()
    model.gradient_checkpointing_enable()
    return model


@pytest.mark.parametrize(
    ("settings", "recomputed"),
    [
        ({}, 0),
        ({"gradient_checkpointing": True}, 2),
        ({"model": checkpointed}, 2),
        ({"gradient_checkpointing": False, "max_memory_gib": 0.001}, 0),
    ],
)
def test_an_explicit_setting_is_obeyed(tmp_path, settings, recomputed):
    assert {seen.recomputed for seen in train_like_plain(tmp_path, **settings)} == {recomputed}


def test_checkpointing_that_an_earlier_trainer_left_on_is_no_setting(tmp_path):
    passes = train_like_plain(tmp_path, lambda: train(tmp_path, make_model(), max_steps=1).model, max_steps=1)
    assert [seen.recomputed for seen in passes] == [0, 0]


def test_the_default_is_told_from_an_explicit_setting(tmp_path):
    def parse(*words):
        common = ["--output_dir", str(tmp_path), "--use_cpu", "--bf16", "false"]
        return TrlParser(RPOConfig).parse_args_and_config([*common, *words])[0]

    def state(args):
        return args.gradient_checkpointing, args.recompute_as_needed

    (tmp_path / "on.yaml").write_text("gradient_checkpointing: true\nfast_step: false\n")
    default, from_yaml = parse(), parse("--config", str(tmp_path / "on.yaml"))
    assert state(default) == state(pickle.loads(pickle.dumps(default))) == (True, True)
    assert state(parse("--gradient_checkpointing")) == (True, False)
    assert state(parse("--gradient_checkpointing", "false")) == (False, False)
    assert state(from_yaml) == (True, False)
    assert (default.fast_step, from_yaml.fast_step, parse("--fast_step").fast_step) == (None, False, True)
    default.gradient_checkpointing = True
    assert state(default) == (True, False)
    saved = Path(__file__).parents[1] / "release_checkpoints/full/checkpoint-2/training_args.bin"
    old = torch.load(saved, weights_only=False)
    assert (old.recompute_as_needed, old.fast_step, old.max_memory_gib) == (False, None, None)


@pytest.mark.parametrize("setting", [{"fast_step": "yes"}, {"max_memory_gib": 0}, {"tokens_per_pass": -1}])
def test_bad_settings_are_named(tmp_path, setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        RPOConfig(str(tmp_path), use_cpu=True, bf16=False, **setting)


def test_an_update_is_redone_in_smaller_passes(tmp_path, caplog):
    passes = train_like_plain(tmp_path, fails=lambda seen: seen.step == 1 and seen.pairs > 2, max_steps=3)
    assert pairs_in(passes, 0) == [8] and pairs_in(passes, 1)[0] == 8 and max(pairs_in(passes, 2)) <= 2
    assert "Out of memory" in caplog.text


def test_a_pair_that_does_not_fit_is_recomputed(tmp_path):
    passes = train_like_plain(tmp_path, deep, fails=lambda seen: seen.positions * (6 - seen.recomputed) > 110)
    assert 0 < max(seen.recomputed for seen in passes) < 6


class Counting(RPOTrainer):
    def compute_loss(self, model, inputs, **options):
        self._metrics["train"]["width"].append(inputs["input_ids"].shape[1])
        return super().compute_loss(model, inputs, **options)


def test_batches_that_had_run_before_the_failure_are_redone(tmp_path):
    outcomes = iter([False, False, True])
    passes = train_like_plain(tmp_path, kind=Counting, fails=lambda _: next(outcomes, False), **ACCUMULATED)
    assert pairs_in(passes) == [2] * 7


def test_the_last_try_is_the_plain_update(tmp_path):
    passes = train_like_plain(tmp_path, fails=lambda seen: seen.pairs != 2, max_memory_gib=0.001, **ACCUMULATED)
    assert [(seen.pairs, seen.recomputed) for seen in passes] == [(1, 2)] + [(2, 2)] * 8


def test_what_never_fits_raises(tmp_path):
    with watching_passes(fails=lambda _: True), pytest.raises(torch.OutOfMemoryError):
        train(tmp_path, make_model())


def test_memory_is_flat(tmp_path):
    held = []

    class Count(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step in (10, 50):
                gc.collect()
                held.append(sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor))

    pairs = pairs_of_lengths([(1 + index % 7, index % 23, index % 17) for index in range(100)])
    settings = {"per_device_train_batch_size": 2, "max_steps": 50, "logging_steps": 100}
    train(tmp_path, make_model(num_hidden_layers=1), pairs=pairs, trainer_options={"callbacks": [Count()]}, **settings)
    assert held[1] <= held[0] + 4096  # the loader holds a batch or two, of any length


@pytest.mark.parametrize(
    "model", [deep, lambda: with_adapter(deep(), target_modules="all-linear")], ids=["full", "lora"]
)
def test_a_pair_that_does_not_fit_with_checkpointing_is_offloaded_and_sliced(tmp_path, monkeypatch, model):
    monkeypatch.setattr(offloading, "SLICE_TOKEN_COUNT", 8)
    offloaded, save_on_host = [], offloading._save_on_host
    monkeypatch.setattr(
        offloading, "_save_on_host", wraps(save_on_host)(lambda *a, **k: offloaded.append(1) or save_on_host(*a, **k))
    )
    with LargestOutput(width=48) as largest:
        train(tmp_path, model(), max_memory_gib=0.001, pairs=pairs_of_lengths([(9, 30, 30)]), max_steps=1)
    assert len(offloaded) == 6 and largest.row_count == 8
    train_like_plain(tmp_path, model, max_memory_gib=0.001)


class LargestOutput(TorchFunctionMode):
    """Records the most tokens of a packed row with gradient for which a linear layer of `width` outputs has run."""

    def __init__(self, width):
        super().__init__()
        self.width, self.row_count = width, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.nn.functional.linear and result.shape[-1] == self.width and result.requires_grad:
            self.row_count = max(self.row_count, result.shape[-2])
        return result


def test_the_planner_counts_the_pools_of_the_graphs():
    planner = MemoryPlanner(32, 4096, 2, offloads_on_estimate=False, max_checkpointed=32, available_bytes=2**35)
    limit_without_graphs, planner.uses_graphs = planner.get_token_limit(), True
    assert 0.8 * limit_without_graphs < planner.get_token_limit() < 0.9 * limit_without_graphs
    plan = planner.plan_activations(2 * limit_without_graphs)
    assert planner.fits_beside(0, 2 * limit_without_graphs, plan)
    assert not planner.fits_beside(2**34, 2 * limit_without_graphs, plan)


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_entropy_quantile": 0.5}, {"top_entropy_quantile": 0.5, "steps_per_generation": 2}],
    ids=["regrouped", "original batches", "two generations"],
)
def test_a_retried_grpo_update_equals_an_unbroken_one(tmp_path, settings):
    adaptive = {"entropy_coef": 0.01, "use_adaptive_entropy": True, "entropy_target": 10.0}
    run, start = Run("GRPO", ACCUMULATED | adaptive | settings), save_start(tmp_path)
    retried = run.trainer(ours, start)
    backward, outcomes = retried.accelerator.backward, iter([False] * 3 * bool(settings) + [True])

    def fail_once(loss):
        backward(loss)
        if next(outcomes, False):
            raise torch.OutOfMemoryError("out of memory")

    retried.accelerator.backward = fail_once
    retried.train()
    assert next(outcomes, None) is None
    assert_same_run(retried, run.train(ours, start))


def test_a_retried_update_draws_the_same_dropout_masks(tmp_path):
    outcomes = iter([False, False, True])
    model = partial(make_model, attention_dropout=0.3)
    train_like_plain(tmp_path, model, fails=lambda _: next(outcomes, False), disable_dropout=False, **ACCUMULATED)
    assert next(outcomes, None) is None

"""Training from graphs: CUDA's on a GPU, and a `TapeRecorder`'s elsewhere."""

import sys
from functools import partial

import pytest
import torch
from transformers import TrainerCallback

import rpo_kernels.trl as ours
from benchmarks.harness.lengths import ultrafeedback_lengths
from rpo_kernels.hf import compile_model
from rpo_kernels.hf.compiling import graphs
from rpo_kernels.packing import compute_bucket_size
from rpo_kernels.trl.fast_step import executor
from rpo_kernels.trl.fast_step.partition import partition_within
from rpo_kernels.trl.fast_step.settings import Settings
from rpo_kernels.trl.reference.overrides import ModuleIndex
from tests.hf.compiling import DEVICE, TapeRecorder
from tests.trl.fast_step.support import ACCUMULATED, train_like_plain
from tests.trl.support import assert_same_run, disturb, logged, make_model, pairs_of_lengths, train, with_adapter
from tests.trl.trainer_runs import Run, save_start

ON_DEVICE = {"use_cpu": DEVICE == "cpu"}


@pytest.fixture
def caches(monkeypatch):
    """Make every run compile and capture, and return the list of their graph caches."""
    created = []

    def compile_and_record(*args, **options):
        compiler = compile_model(*args, **options, backend="eager")
        created.append(compiler.graphs)
        return compiler

    torch.compiler.reset()
    monkeypatch.setattr(executor, "repays_compiling", lambda *_: True)
    monkeypatch.setattr(executor, "compile_model", compile_and_record)
    monkeypatch.setattr(Settings, "allows_graphs", lambda *_: True)
    if DEVICE == "cpu":
        monkeypatch.setattr(graphs, "Recorder", TapeRecorder)
        monkeypatch.setattr(Settings, "get_eager_reason", lambda *_: None)
    return created


MODELS = {
    "tied": lambda: make_model(tie_word_embeddings=True),
    "new adapter": lambda: with_adapter(make_model()),
    "trained adapter": lambda: disturb(with_adapter(make_model())),
}


@pytest.mark.parametrize("name", MODELS)
def test_replayed_updates_equal_plain_ones(tmp_path, caches, caplog, name):
    """Two sizes first occur after an update's first microbatch, and so are captured beside accumulated gradients."""
    long, short = (9, 150, 140), [(9, 20, 14), (4, 17, 22), (2, 30, 3)]
    pairs = pairs_of_lengths([long, *short, long, *short, long, (30, 90, 60), *short[:2], (5, 9, 30), *short])
    settings = {"per_device_train_batch_size": 4, "max_steps": 4, "train_sampling_strategy": "sequential"}
    train_like_plain(
        tmp_path, MODELS[name], pairs=pairs, tokens_per_pass=70, learning_rate=0.002, **settings | ON_DEVICE
    )
    assert caches[0].capture_count == 6 and caches[0].replay_count >= 6
    assert caplog.text.count("compiled layers in CUDA graphs.") == 1 and "Packed rows" not in caplog.text


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", ["SFT", "KTO", "GRPO", "RLOO"])
def test_the_other_trainers_replay(tmp_path, caches, name, lora):
    settings = ACCUMULATED | ON_DEVICE | {"max_steps": 4} | ({"beta": 0.1} if name == "GRPO" else {})
    run, start = Run(name, settings, lora), save_start(tmp_path)
    assert_same_run(run.train(ours, start), run.train(ours, start, options={"fast_step": False}))
    assert 0 < caches[0].capture_count <= 4 and caches[0].replay_count >= caches[0].capture_count


def test_a_replay_accumulates_into_the_gradients_themselves(tmp_path, caches):
    addresses = []

    class RecordAddresses(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            addresses.append({weight.grad.data_ptr() for weight in model.model.parameters()})

    train(tmp_path, make_model(), max_steps=3, trainer_options={"callbacks": [RecordAddresses()]}, **ON_DEVICE)
    assert addresses[1] == addresses[2] == {buffer.data_ptr() for buffer in caches[0].gradients._buffers.values()}


def test_a_gradient_hook_runs_under_replay(tmp_path, caches):
    def make_hooked_model():
        model = make_model()
        model.model.layers[0].mlp.up_proj.weight.register_hook(lambda gradient: 3 * gradient)
        return model

    train_like_plain(tmp_path, make_hooked_model, max_steps=3, **ON_DEVICE)
    assert caches[0].replay_count


def test_a_retried_update_releases_the_graphs_and_loses_nothing(tmp_path, caches):
    train_like_plain(tmp_path, fails=lambda seen: seen.step == 2 and seen.pairs > 4, max_steps=4, **ON_DEVICE)
    assert caches[0].capture_count == 2


def test_an_equal_reference_gives_exactly_0(tmp_path, caches):
    trainer = train(tmp_path, with_adapter(make_model()), max_steps=3, learning_rate=0.0, **ON_DEVICE)
    assert caches[0].replay_count and logged(trainer, "rewards/chosen") == [0, 0, 0]


def test_the_reference_checks_the_model_a_fixed_number_of_times_in_an_update(tmp_path, monkeypatch):
    is_current, calls, counts = ModuleIndex.is_current, [], []
    monkeypatch.setattr(ModuleIndex, "is_current", lambda index: calls.append(None) or is_current(index))
    for token_limit in (30, 1000):
        calls.clear()
        train(tmp_path, with_adapter(make_model()), fast_step=None, max_steps=1, tokens_per_pass=token_limit)
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0


def count_calls_per_microbatch(tmp_path, layer_count, monkeypatch):
    """Return the Python calls of the last microbatch, with replays that do nothing."""
    run, counts = executor.MicrobatchRunner.run, []

    def count_calls(*args):
        counts.append(0)
        sys.setprofile(lambda frame, event, _: event == "call" and counts.append(counts.pop() + 1))
        try:
            return run(*args)
        finally:
            sys.setprofile(None)

    with monkeypatch.context() as patch:
        patch.setattr(executor.MicrobatchRunner, "run", count_calls)
        capture = graphs.Recorder.capture
        patch.setattr(graphs.Recorder, "capture", lambda *args: hide_calls(*capture(*args)))
        model = with_adapter(make_model(num_hidden_layers=layer_count), target_modules="all-linear")
        train(tmp_path, model, max_steps=3, tokens_per_pass=80, learning_rate=0.0, **ON_DEVICE)
    return counts[-1]


def hide_calls(replay, result):
    def replay_unprofiled():
        profile = sys.getprofile()
        sys.setprofile(None)
        replay()
        sys.setprofile(profile)

    return replay_unprofiled, result


def test_the_host_work_of_a_replayed_microbatch_does_not_grow_with_the_model(tmp_path, caches, monkeypatch):
    count_calls = partial(count_calls_per_microbatch, tmp_path, monkeypatch=monkeypatch)
    assert count_calls(4) <= count_calls(1)


@pytest.mark.parametrize("token_limit", [4096, 8192])
@pytest.mark.parametrize("pair_count", [1, 4, 8, 32])
def test_nearly_every_microbatch_has_a_size_that_occurred_before(pair_count, token_limit):
    """Over 300 updates of lengths that do not repeat. A graph's only size is its bucket."""
    sizes = [sum(pair) for pair in ultrafeedback_lengths(300 * pair_count, seed=0, max_length=1024)]
    captured, is_replayed, filler_count = set(), [], 0
    for index in range(1, 300):
        update = sizes[index * pair_count : (index + 1) * pair_count]
        for token_count in (sum(update[i] for i in group) for group in partition_within(update, token_limit)):
            bucket = compute_bucket_size(token_count + 1)
            is_replayed += [bucket in captured] * (index >= 50)
            captured.add(bucket)
            filler_count += bucket - token_count
    assert sum(is_replayed) >= 0.95 * len(is_replayed)
    assert pair_count < 4 or filler_count <= 0.08 * sum(sizes)

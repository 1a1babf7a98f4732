"""The fast step on a CUDA device, where it compiles and captures."""

import pytest
import torch
from transformers import TrainerCallback
from trl import DPOTrainer

from rpo_kernels.trl import RPOTrainer
from rpo_kernels.trl.fast_step import compilation
from tests.reference import relative_error
from tests.trl.fast_step.gpu_ranks import CASES
from tests.trl.fast_step.support import watching_passes
from tests.trl.support import assert_close, logged, make_model, make_trainer, pairs_of_lengths, weights, with_adapter
from tests.trl.test_distributed import run_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def every_run_repays_compiling(monkeypatch):
    monkeypatch.setattr(compilation, "_MIN_GPU_OPERATIONS", 0)


def small(lora=False, **options):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}
    model = make_model(**sizes | options)
    return with_adapter(model) if lora else model


def varied_pairs(count, scale=1):
    return pairs_of_lengths([(5 + i * 7 % 40, scale * (3 + i * 13 % 90), 2 + i * 29 % 70) for i in range(count)])


def on_gpu(tmp_path, model, *callbacks, kind=RPOTrainer, **settings):
    defaults = {"use_cpu": False, "bf16": True, "pairs": varied_pairs(64), "learning_rate": 1e-3}
    defaults |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    defaults |= {"fast_step": True} if kind is RPOTrainer else {}
    return make_trainer(tmp_path, model, kind=kind, trainer_options={"callbacks": [*callbacks]}, **defaults | settings)


def trained(*args, **settings):
    trainer = on_gpu(*args, **settings)
    trainer.train()
    return trainer


class At(TrainerCallback):
    """Calls `action(step, model)` after each update, when the gradients are still there."""

    def __init__(self, action):
        self.action = action

    def on_optimizer_step(self, args, state, control, model, **_):
        self.action(state.global_step + 1, model)


@pytest.mark.parametrize("lora", [False, True])
def test_bfloat16_gradients_are_as_close_to_float32_as_stock_trls(tmp_path, lora):
    def gradients(**settings):
        found = {}
        note = At(lambda _, model: found.update({n: w.grad for n, w in model.named_parameters() if w.requires_grad}))
        # By the fourth pass over the same pairs, the layers are replayed.
        trained(tmp_path, small(lora), note, pairs=varied_pairs(8), max_steps=4, learning_rate=0.0, **settings)
        return torch.cat([gradient.flatten() for gradient in found.values()])

    exact = gradients(kind=DPOTrainer, bf16=False)
    assert relative_error(gradients(eta=0.0), exact) <= 1.25 * relative_error(gradients(kind=DPOTrainer), exact)


@pytest.mark.parametrize("precision", [{"bf16": True}, {"bf16": False, "fp16": True}], ids=["bfloat16", "float16"])
def test_50_updates_follow_the_eager_run(tmp_path, caplog, precision):
    fast, eager = (trained(tmp_path, small(), max_steps=50, fast_step=on, **precision) for on in (True, False))
    assert "compiled layers in CUDA graphs" in caplog.text and "Packed rows run through" not in caplog.text
    torch.testing.assert_close(logged(fast, "loss"), logged(eager, "loss"), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("lora", [False, True])
def test_an_equal_reference_gives_exactly_0(tmp_path, lora):
    trainer = trained(tmp_path, small(lora), max_steps=24, learning_rate=0.0)
    assert set(logged(trainer, "rewards/chosen")) == set(logged(trainer, "rewards/rejected")) == {0}


def test_dropout_draws_new_numbers_in_each_replay(tmp_path):
    settings = {"pairs": varied_pairs(2), "max_steps": 8, "learning_rate": 0.0, "disable_dropout": False}
    model = with_adapter(small(), lora_dropout=0.3, init_lora_weights=False)
    assert len(set(logged(trained(tmp_path, model, **settings), "logps/chosen"))) == 8


def test_memory_is_flat_over_500_updates(tmp_path):
    held = {}
    note = At(lambda step, _: held.update({step: torch.cuda.memory_allocated()}))
    trained(tmp_path, small(), note, pairs=varied_pairs(4000), max_steps=500)
    assert max(held[step] for step in range(400, 501)) <= max(held[step] for step in range(25, 125)) + 2**20


def test_an_update_does_not_wait_for_the_device(tmp_path):
    forbid = At(lambda step, _: torch.cuda.set_sync_debug_mode("error" if 30 <= step < 36 else "default"))
    settings = {"pairs": varied_pairs(8), "max_steps": 38, "logging_steps": 100, "logging_nan_inf_filter": True}
    try:
        assert trained(tmp_path, small(lora=True), forbid, **settings).state.global_step == 38
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_change_to_the_model_in_mid_run_is_noticed(tmp_path):
    def silence(step, model):
        if step == 5:
            model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: 0 * output)

    settings = {"pairs": varied_pairs(8), "max_steps": 7, "learning_rate": 0.0}
    rewards = logged(trained(tmp_path, small(), At(silence), **settings), "rewards/chosen")
    assert rewards[4] == 0 and abs(rewards[5]) > 0.01


def test_a_resumed_run_matches_an_unbroken_one(tmp_path):
    settings = {"bf16": False, "max_steps": 8, "save_strategy": "steps", "save_steps": 4}
    unbroken, resumed = trained(tmp_path, small(), **settings), on_gpu(tmp_path / "resumed", small(), **settings)
    resumed.train(str(tmp_path / "checkpoint-4"))
    assert_close(weights(resumed.model), weights(unbroken.model))


def test_the_cap_holds(tmp_path):
    torch.cuda.reset_peak_memory_stats()
    cap = torch.cuda.memory_allocated() / 2**30 + 1
    settings = {"pairs": varied_pairs(64, scale=8), "per_device_train_batch_size": 16, "max_steps": 4}
    trained(tmp_path, small(num_hidden_layers=24), max_memory_gib=cap, **settings)
    assert torch.cuda.max_memory_allocated() <= cap * 2**30


def test_an_update_that_really_runs_out_is_redone(tmp_path, caplog, monkeypatch):
    settings = {"pairs": varied_pairs(64, scale=8), "gradient_accumulation_steps": 32, "bf16": False}
    expected = weights(trained(tmp_path, small(num_hidden_layers=24), fast_step=False, **settings).model)
    monkeypatch.setattr("rpo_kernels.trl.fast_step.memory.get_free_bytes", lambda *_: 2**40)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / torch.cuda.mem_get_info()[1])
    try:
        with watching_passes() as passes:
            trainer = trained(tmp_path, small(num_hidden_layers=24), **settings)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory" in caplog.text and sum(seen.pairs for seen in passes if seen.step == 1) >= 64
    assert_close(weights(trainer.model), expected)


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_ddp_and_fsdp2(tmp_path, backend, ranks):
    """Two ranks share the card, which NCCL does not allow."""
    process = run_ranks("tests.trl.fast_step.gpu_ranks", tmp_path, backend, ranks=ranks, on_gpu=True)
    assert process.returncode == 0, process.stderr[-6000:]
    results = torch.load(tmp_path / "0.pt")
    for name in CASES:
        plain, fast, resumed = results[name]
        assert_close(fast, plain)
        assert_close(resumed, plain)

"""Every trainer applies the float32 update to 16-bit parameters."""

import pytest
import torch

import rpo_kernels.trl as ours
from rpo_kernels.optim import CompensatedAdamW, MasterWeightOptimizer
from tests.trl.support import CHECKPOINTING, make_model, make_pairs, make_trainer, weights, with_adapter
from tests.trl.trainer_runs import Run

SETTINGS = {"optim": "adamw_torch_fused", "bf16": True, "pairs": make_pairs(2), CHECKPOINTING: False}


def build_model(dtype=torch.bfloat16):
    return make_model(num_hidden_layers=1).bfloat16().to(dtype)


def flatten_weights(model):
    return torch.cat([weight.detach().bfloat16().double().flatten() for weight in model.parameters()])


def measure_update(directory, dtype, **settings):
    trainer = make_trainer(directory, build_model(dtype), **SETTINGS | {"max_steps": 15} | settings)
    trainer.train()
    return flatten_weights(trainer.model) - flatten_weights(build_model())


@pytest.mark.parametrize(("optim", "learning_rate"), [("adamw_torch_fused", 2e-5), ("sgd", 5e-4)])
def test_bfloat16_receives_the_float32_update(tmp_path, optim, learning_rate):
    settings = {"optim": optim, "learning_rate": learning_rate}
    expected = measure_update(tmp_path, torch.float32, **settings)
    actual = measure_update(tmp_path, torch.bfloat16, **settings)
    assert 0.95 < actual @ expected / (expected @ expected) < 1.05
    rounded = measure_update(tmp_path, torch.bfloat16, master_weights=False, **settings)
    assert rounded @ expected / (expected @ expected) < 0.5


@pytest.mark.parametrize("name", ["SFT", "KTO", "GRPO", "RLOO"])
def test_other_trainers_and_adapters(tmp_path, name):
    model = with_adapter(build_model()).bfloat16()
    trainer = Run(name, {"optim": "adamw_torch"}).trainer(ours, tmp_path, model=model)
    assert isinstance(trainer.create_optimizer(), CompensatedAdamW)
    weight = next(each for each in model.parameters() if each.requires_grad)
    assert trainer._get_optimizer_bytes(weight) == 6 * weight.numel()


def test_float32_keeps_torchs_optimizer(tmp_path):
    assert type(make_trainer(tmp_path, build_model(torch.float32), **SETTINGS).create_optimizer()) is torch.optim.AdamW


def test_callers_optimizer_and_scheduler(tmp_path):
    model = build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    trainer = make_trainer(tmp_path, model, trainer_options={"optimizers": (optimizer, scheduler)}, **SETTINGS)
    trainer.train()
    trainer.train()
    assert isinstance(trainer.optimizer.optimizer, MasterWeightOptimizer)
    assert optimizer.state[model.lm_head.weight]["exp_avg_sq"].dtype == torch.float32
    assert optimizer.param_groups[0]["lr"] == 1e-3 / 16


def test_optimizer_that_steps_in_backward_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Set optim='adamw_torch_fused'"):
        make_trainer(tmp_path, build_model(), **SETTINGS | {"optim": "galore_adamw_layerwise"}).create_optimizer()


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adafactor", "adamw_8bit"])
def test_resuming_with_and_without_the_residuals(tmp_path, optim):
    if optim == "adamw_8bit":
        pytest.importorskip("bitsandbytes")
    settings = SETTINGS | {
        "optim": optim,
        "learning_rate": 2e-4,
        "max_steps": 4,
        "save_strategy": "steps",
        "save_steps": 2,
    }

    def run(directory, checkpoint=None, **more_settings):
        trainer = make_trainer(tmp_path / directory, build_model(), **settings | more_settings)
        trainer.train(checkpoint and str(tmp_path / checkpoint / "checkpoint-2"))
        return weights(trainer.model)

    expected = run("original")
    torch.testing.assert_close(run("resumed", "original"), expected, rtol=0, atol=0)
    run("rounded", master_weights=False, max_steps=2)
    torch.testing.assert_close(run("resumed", "rounded"), expected, rtol=2**-6, atol=2e-3)

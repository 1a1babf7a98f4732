"""On hybrids, experts and Gemma 4, the trainers run packed and give the updates of TRL's own."""

import pytest
import trl

import rpo_kernels.trl as ours
from rpo_kernels.hf import last_route
from tests.small_models import small_hybrid
from tests.trl.support import assert_same_run, train
from tests.trl.trainer_runs import Run, save_start

TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}


@pytest.mark.parametrize(
    ("name", "model_type", "settings"),
    [
        ("GRPO", "qwen3_5_text", {"beta": 0.1}),
        ("RLOO", "qwen3_moe", {"router_aux_loss_coef": 0.5}),
        ("KTO", "nemotron_h", {}),
        ("SFT", "jamba", {"router_aux_loss_coef": 0.5}),
    ],
)
def test_updates_equal_trls(tmp_path, name, model_type, settings):
    run, start = Run(name, settings), save_start(tmp_path, small_hybrid(model_type, **TOKENS))
    trainer = run.train(ours, start)
    assert_same_run(trainer, run.train(trl, start))
    assert last_route(trainer.model).packed, last_route(trainer.model).reason


def test_rpo_on_gemma4_with_shared_keys_equals_dpo(tmp_path):
    def run(**settings):
        return train(tmp_path, *(small_hybrid("gemma4_text", **TOKENS) for _ in range(2)), **settings)

    trainer = run(eta=0.0)
    assert_same_run(trainer, run(kind=trl.DPOTrainer))
    assert last_route(trainer.model).packed, last_route(trainer.model).reason

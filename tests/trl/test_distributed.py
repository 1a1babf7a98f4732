"""Two real processes over gloo give the update of one process that computes full logits."""

import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers.distributed import DistributedConfig

from tests.reference import relative_error
from tests.trl.fast_step.ranks import FAST_STEP_CASES
from tests.trl.ranks import BFLOAT16_CASES, OTHER_TRAINERS, SCENARIOS
from tests.trl.support import assert_close, disturb, make_trainer, select_metrics, train_from_full_logits, weights
from tests.trl.trainer_runs import examples, save_start

pytestmark = pytest.mark.xdist_group("trl ranks")  # or each worker would start them

HAS_TP = hasattr(DistributedConfig, "tp_size")
# DeepSpeed starts the process group itself, so it gets a launch of its own.
LAUNCHES = [("ddp", "fsdp", "tp") if HAS_TP else ("ddp", "fsdp"), ("zero3",)]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1"}


def run_ranks(module, *arguments, ranks=2, on_gpu=False):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return subprocess.run(
        [*torchrun, "-m", module, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | ({"HF_HUB_OFFLINE": "1"} if on_gpu else ENVIRONMENT),
        capture_output=True,
        text=True,
        timeout=900,
    )


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    """Both ranks' results. Starting the ranks costs more than a scenario, so one launch runs many."""
    directory = tmp_path_factory.mktemp("ranks")

    @cache
    def launch(engines):
        names = [name for name, scenario in SCENARIOS.items() if scenario.engine in engines]
        for name in names:
            SCENARIOS[name].pairs().save_to_disk(directory / name / "pairs")
            SCENARIOS[name].base_model().save_pretrained(directory / name / "model")
            if SCENARIOS[name].resumed:
                disturb(SCENARIOS[name].base_model()).save_pretrained(directory / name / "other")
        for name in (name for name, (engine, _) in OTHER_TRAINERS.items() if engine in engines):
            save_start(directory / name / "model")
            examples(OTHER_TRAINERS[name][1].name).save_to_disk(directory / name / "rows")
            names.append(name)
        names += [*FAST_STEP_CASES, *BFLOAT16_CASES] if "ddp" in engines else ()
        return run_ranks("tests.trl.ranks", directory, *names)

    def results(name):
        others = {name: engine for name, (engine, _) in OTHER_TRAINERS.items()}
        engine = SCENARIOS[name].engine if name in SCENARIOS else others.get(name, name.split("_")[0])
        if engine == "zero3" and not find_spec("deepspeed"):
            pytest.skip("needs deepspeed")
        if engine == "tp" and not HAS_TP:
            pytest.skip("needs a later transformers")
        process = launch(next(engines for engines in LAUNCHES if engine in engines))
        assert process.returncode == 0, process.stderr[-6000:]
        return [torch.load(directory / f"{name}.{rank}.pt") for rank in range(2)]

    return results


def one_process(scenario):
    return train_from_full_logits(scenario.model(), scenario.model(), scenario.pairs(), **scenario.recipe)


@pytest.mark.parametrize("name", [name for name in SCENARIOS if "bf16" not in name])
def test_two_ranks_give_one_processs_update(results_of, name):
    scenario, results = SCENARIOS[name], results_of(name)
    expected = one_process(scenario)
    for result in results:
        assert_close({key: result[key] for key in expected}, expected)
        assert result["head_is_sharded"] == (scenario.engine != "ddp")
        assert result["head_is_a_unit"] == (scenario.engine == "fsdp" and not scenario.head_in_root)
        assert result["packed"] == scenario.settings.get("share_prompts", True)


@pytest.mark.parametrize("name", [name for name in SCENARIOS if SCENARIOS[name].scores])
def test_two_ranks_score_and_evaluate_as_one_process(results_of, tmp_path, name):
    scenario, results = SCENARIOS[name], results_of(name)
    trainer, pairs = make_trainer(tmp_path, scenario.model(), **scenario.recipe), scenario.pairs()
    before = trainer.score(pairs)
    trainer.model.load_state_dict(results[0]["weights"], strict=False)
    after, evaluation = trainer.score(pairs), select_metrics(trainer.evaluate(pairs), without=["epoch", "num_tokens"])
    numbers = [column for column in before.column_names if column not in (*pairs.column_names, "token_hash")]
    for result in results:
        for scores, expected in zip(result["scores"], (before, after), strict=True):
            assert_close([scores[column] for column in numbers], [expected[column][:] for column in numbers])
        assert_close(result["evaluation"], evaluation)


@pytest.mark.parametrize("name", [name for name in SCENARIOS if "bf16" in name])
def test_mixed_precision_keeps_float32_log_probabilities(results_of, name):
    scenario, result = SCENARIOS[name], results_of(name)[0]
    start, expected = weights(scenario.model()), one_process(scenario)
    assert result["log_probs"].dtype == torch.float32
    assert (result["log_probs"] != result["log_probs"].bfloat16()).any()
    for key, value in expected["weights"].items():
        # DeepSpeed makes its float32 weights from the bfloat16 ones.
        origin = start[key].bfloat16() if scenario.engine == "zero3" else start[key]
        assert relative_error(result["weights"][key] - origin, value - start[key]) < 0.05, key


@pytest.mark.parametrize("name", BFLOAT16_CASES)
def test_bfloat16_shards_resume_with_and_without_residuals(results_of, name):
    for result in results_of(name):
        assert torch.equal(result["resumed"], result["unbroken"])
        assert not torch.equal(result["rounded"], result["unbroken"])
        assert relative_error(result["upgraded"], result["unbroken"]) < 0.01


@pytest.mark.parametrize("name", OTHER_TRAINERS)
def test_trls_other_trainers_give_their_own_update_on_two_ranks(results_of, name):
    for theirs, ours in results_of(name):
        assert_close(ours, theirs)


@pytest.mark.parametrize("name", FAST_STEP_CASES)
def test_the_fast_step_gives_the_plain_update_and_log(results_of, name):
    for (fast, _), (plain, _) in results_of(name):
        assert_close(fast, plain)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("ddp_fast", [(2, 0), (2, 0)], [(4, 0)]),
        ("ddp_fast_out_of_memory", [(4, 0), (2, 0), *[(1, 0)] * 4], [(4, 0)]),
        ("fsdp_fast", [(2, 0), (2, 0)], [(1, 0), (3, 0)]),
        ("fsdp_fast_one_rank_is_short_of_memory", [(1, 2)] * 4, [(1, 2)] * 4),
    ],
)
def test_only_sharded_ranks_make_the_same_number_of_passes(results_of, name, first, second):
    assert [passes for (_, passes), _ in results_of(name)] == [first, second]

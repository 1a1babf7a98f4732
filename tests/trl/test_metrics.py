"""Logged metrics mean what they say, however the pairs are split into batches."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rpo_kernels.trl.pair_loss import Responses
from tests.trl.support import (
    assert_close,
    assert_same_run,
    logged,
    make_model,
    make_pairs,
    make_trainer,
    select_metrics,
    sequence_logps,
    train,
)


def models():
    return make_model(), make_model(seed=1)


@pytest.mark.parametrize(
    "settings", [{"sft_reduction": "token_mean"}, {"use_weighting": True, "ld_alpha": 0.5}], ids=str
)
def test_no_metric_depends_on_the_split_of_an_update(tmp_path, settings):
    split = train(tmp_path, *models(), per_device_train_batch_size=3, gradient_accumulation_steps=3, **settings)
    assert_same_run(split, train(tmp_path, *models(), **settings), without=["total_flos"])


def test_the_terms_add_up_to_the_loss_over_updates_of_different_sizes(tmp_path):
    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "logging_steps": 2}
    entry = train(tmp_path, *models(), eta=1.0, sft_reduction="token_mean", **settings).state.log_history[0]
    assert_close(entry["preference_loss"] + entry["sft_loss"], entry["loss"])


@pytest.mark.parametrize("settings", [{"eta": 0.0}, {"eta": 2.0, "ld_alpha": 0.5}], ids=str)
def test_the_nll_is_per_chosen_token_whatever_the_recipe(tmp_path, settings):
    logps, counts = sequence_logps(make_model(), make_pairs())
    trainer = train(tmp_path, *models(), max_steps=1, **settings)
    assert_close(logged(trainer, "nll_loss"), [-(logps[:8].sum() / counts[:8].sum()).item()])


@pytest.mark.parametrize(
    "settings",
    [
        {"sft_reduction": "token_mean"},
        {"loss_type": ["aot", "sft", "ipo"]},
        {"loss_type": "sft", "use_weighting": True},
    ],
    ids=["token_mean", "coupled", "weighted"],
)
def test_evaluation_is_that_of_the_whole_set_as_one_batch(tmp_path, settings):
    pairs = make_pairs(7)
    trainer = make_trainer(tmp_path, *models(), dataloader_drop_last=True, **settings)
    expected = select_metrics(trainer.evaluate(pairs))
    batch = trainer.data_collator(trainer.prepare_pairs(pairs, "eval").to_list())
    assert_close(expected["eval_loss"], trainer.prediction_step(trainer.model, batch, True)[0].item())
    trainer.args.per_device_eval_batch_size = 3
    assert_close(select_metrics(trainer.evaluate(pairs)), expected)
    assert_close(select_metrics(trainer.evaluate(pairs.to_iterable_dataset())), expected)


def test_predict_and_each_evaluation_set_stand_alone(tmp_path):
    sets = {"few": make_pairs(2), "more": make_pairs(5)}
    trainer = make_trainer(tmp_path, *models(), trainer_options={"eval_dataset": sets}, per_device_eval_batch_size=4)
    alone = {
        name: select_metrics(trainer.evaluate(pairs, metric_key_prefix=f"eval_{name}")) for name, pairs in sets.items()
    }
    prediction = trainer.predict(sets["more"], metric_key_prefix="eval_more")
    assert len(prediction.predictions) == len(prediction.label_ids) == 10
    assert_close(select_metrics(prediction.metrics), select_metrics(alone["more"], without=["epoch"]))
    assert_close(select_metrics(trainer.evaluate()), alone["few"] | alone["more"])


def test_evaluation_does_not_disturb_the_training_metrics(tmp_path):
    evaluation = {"eval_strategy": "steps", "eval_steps": 1, "trainer_options": {"eval_dataset": make_pairs(2)}}
    plain, evaluated = (train(tmp_path, *models(), logging_steps=2, **more) for more in ({}, evaluation))
    assert_close(next(entry for entry in evaluated.state.log_history if "loss" in entry), plain.state.log_history[0])


class NoWaiting(TorchDispatchMode):
    """Meta tensors have no values, so reading one raises. This also rules out shapes that depend on values."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op not in (torch.ops.aten.index.Tensor, torch.ops.aten.nonzero.default)
        return op(*args, **kwargs or {})


def test_the_loss_and_its_metrics_do_not_wait_for_the_device(tmp_path):
    trainer = make_trainer(tmp_path, *models(), ld_alpha=0.5)
    trainer._accumulators["train"].sums = trainer._accumulators["train"].sums.to("meta")
    trainer._unlogged_tokens = trainer._unlogged_tokens.to("meta")
    with torch.device("meta"):
        mask, tokens = torch.ones(4, 6, dtype=torch.long), torch.zeros(4, 5)
        responses = Responses(mask, tokens, None, torch.zeros(4))
    stats = dict.fromkeys(("entropy", "mean_logits", "is_top1"), tokens)
    with NoWaiting():
        terms = trainer._compute_terms(responses, None)
        trainer._record_metrics({"input_ids": mask, "attention_mask": mask}, responses, stats, terms, None)
    assert terms["preference_loss"].is_meta

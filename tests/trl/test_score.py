"""`score`, and the reference columns that it makes."""

import pytest
import torch
from datasets import Dataset, concatenate_datasets

from rpo_kernels.hf import last_route
from rpo_kernels.trl import load_pairs
from tests.trl.support import (
    assert_close,
    make_model,
    make_pairs,
    make_tokenizer,
    make_trainer,
    outcome,
    select_metrics,
    sequence_logps,
    train,
    train_from_full_logits,
)


def both_sides(scores, column):
    return [*scores[column.format("chosen")], *scores[column.format("rejected")]]


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """With the reference of seed 1."""
    return make_trainer(tmp_path_factory.mktemp("run"), make_model(), make_model(seed=1)).score(make_pairs())


@pytest.mark.parametrize("streamed", [False, True])
def test_each_pair_has_its_row_in_order(tmp_path, capsys, streamed):
    pairs = make_pairs()  # two of its prompts fill max_length
    trainer = make_trainer(tmp_path, make_model(), make_model(seed=1), max_length=9, disable_tqdm=False)
    random_state = torch.get_rng_state()
    scores = trainer.score(pairs.to_iterable_dataset() if streamed else pairs, batch_size=3)
    assert torch.equal(torch.get_rng_state(), random_state) and trainer.model.training
    assert last_route(trainer.model).packed and "Scoring" in capsys.readouterr().err
    (logps, counts), (ref_logps, _) = (sequence_logps(make_model(seed=seed), pairs, 9) for seed in (0, 1))
    assert scores.select_columns(pairs.column_names).to_list() == pairs.to_list()
    assert both_sides(scores, "{}_tokens") == counts.tolist()
    assert_close(both_sides(scores, "{}_logps"), logps.tolist())
    assert_close(both_sides(scores, "ref_{}_logps"), ref_logps.tolist())
    assert_close(both_sides(scores, "{}_rewards"), (0.1 * (logps - ref_logps)).tolist())


@pytest.mark.parametrize("kind", ["table", "stream", "precompute"])
def test_reference_columns_are_used_in_place_of_a_model(tmp_path, scored, kind):
    pairs = scored.to_iterable_dataset() if kind == "stream" else scored
    trainer = train(tmp_path, make_model(), pairs=pairs, precompute_ref_log_probs=kind == "precompute")
    assert trainer.ref_model is None
    assert_close(outcome(trainer), train_from_full_logits(make_model(), make_model(seed=1)))


def test_precomputed_pairs_can_be_scored_after_training_with_those_that_were_dropped(tmp_path):
    trainer = train(tmp_path, make_model(), precompute_ref_log_probs=True, max_length=9)
    assert trainer.ref_model is None and len(trainer.train_dataset) == 6
    expected = sequence_logps(make_model(), make_pairs(), 9)[0]
    assert_close(both_sides(trainer.score(make_pairs()), "ref_{}_logps"), expected.tolist())


def test_a_policy_that_another_trainer_has_trained_is_not_taken_for_the_reference(tmp_path):
    trainer = make_trainer(tmp_path, make_model(), precompute_ref_log_probs=True)
    assert not any(trainer.score(make_pairs(2))["chosen_rewards"])
    train(tmp_path, trainer.model, max_steps=1)
    with pytest.raises(ValueError, match="gone now that training has begun"):
        trainer.score(make_pairs(2))
    with pytest.raises(ValueError, match="batch_size"):
        trainer.score(make_pairs(), batch_size=-1)


def test_columns_that_were_scored_with_ld_alpha(tmp_path):
    scores = make_trainer(tmp_path, make_model(), ld_alpha=0.5).score(make_pairs())
    assert_close(
        make_trainer(tmp_path, make_model(), pairs=scores, ld_alpha=0.5).evaluate(scores)["eval_rewards/chosen"], 0.0
    )


def test_pairs_without_the_columns_beside_pairs_with_them(tmp_path, scored):
    held_out = make_pairs(3)
    trainer = train(tmp_path, make_model(), pairs=scored, trainer_options={"eval_dataset": held_out})
    live = make_trainer(tmp_path, trainer.model, make_model())
    assert trainer.ref_model is None
    progress = ["epoch", "num_tokens"]
    assert_close(select_metrics(trainer.evaluate(), progress), select_metrics(live.evaluate(held_out), progress))
    assert_close(trainer.score(held_out)["chosen_rewards"][:], live.score(held_out)["chosen_rewards"][:])
    assert_close(trainer.score(scored)["ref_chosen_logps"][:], scored["ref_chosen_logps"][:])
    for call in (trainer.evaluate, trainer.score):
        with pytest.raises(ValueError, match="gone now that training has begun"):
            call(make_pairs(2))


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda pairs: pairs.remove_columns("ref_chosen_logps"), {}, "only the column ref_rejected_logps"),
        (lambda pairs: pairs.map(lambda _: {"ref_chosen_logps": None}), {}, "holds None"),
        (lambda pairs: pairs.map(lambda _: {"ref_rejected_logps": float("nan")}), {}, "holds nan"),
        (lambda pairs: pairs, {"max_length": 16}, "row 1 .* scored on other tokens"),
        (lambda pairs: pairs, {"ld_alpha": 0.5}, "another ld_alpha"),
        (lambda pairs: pairs, {"sync_ref_model": True}, "sync_ref_model cannot change"),
    ],
    ids=["one_column", "missing", "nan", "other_max_length", "other_ld_alpha", "synced"],
)
def test_columns_that_cannot_be_right_are_refused(tmp_path, scored, change, settings, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(tmp_path, make_model(), pairs=change(scored), **settings)


def replace_a_token(pairs, row_index):
    """Change one word of one response, which keeps its token count."""
    return pairs.map(
        lambda pair, index: (
            {"chosen": " w0" + pair["chosen"][pair["chosen"].index(" ", 1) :]} if index == row_index else {}
        ),
        with_indices=True,
    )


@pytest.mark.parametrize("medium", ["table", "stream", "csv", "jsonl"])
def test_token_hash_survives_storage_and_names_the_changed_row(tmp_path, scored, medium):
    def store(pairs, name):
        if medium in ("table", "stream"):
            return pairs if medium == "table" else pairs.to_iterable_dataset()
        (pairs.to_csv if medium == "csv" else pairs.to_json)(file := tmp_path / f"{name}.{medium}")
        return load_pairs(file, "train")

    pairs = scored.take(7)
    make_trainer(tmp_path, make_model(), pairs=store(pairs, "same"))
    with pytest.raises(ValueError, match=r"row 3 .* scored on other tokens"):
        make_trainer(tmp_path, make_model(), pairs=store(replace_a_token(pairs, 3), "changed"))


def test_token_hash_beside_implicit_prompts(tmp_path):
    tokenizer = make_tokenizer(chat_template="{% for m in messages %}{{ m.content }} <eos> {% endfor %}")
    conversations = {
        side: [[{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": reply}]] * 2
        for side, reply in (("chosen", "w3"), ("rejected", "w4"))
    }
    trainer = make_trainer(tmp_path, make_model(), trainer_options={"processing_class": tokenizer})
    trainer.score(Dataset.from_dict(conversations)).to_json(tmp_path / "scored.jsonl")
    assert trainer.evaluate(load_pairs(tmp_path / "scored.jsonl", "train"))["eval_rewards/chosen"] == pytest.approx(
        0, abs=1e-6
    )


def test_stale_row_late_in_a_stream_is_refused_when_it_is_read(tmp_path, scored, monkeypatch):
    monkeypatch.setattr("rpo_kernels.trl.reference.columns._STREAM_SAMPLE_SIZE", 1)
    pairs = replace_a_token(concatenate_datasets([scored] * 9), 67).to_iterable_dataset()
    trainer = make_trainer(tmp_path, make_model(), pairs=pairs)
    with pytest.raises(ValueError, match=r"row 67 .* scored on other tokens"):
        list(trainer.get_train_dataloader())


def test_columns_without_a_hash_are_checked_by_their_token_counts(tmp_path, scored):
    pairs = scored.remove_columns("token_hash").to_iterable_dataset()
    make_trainer(tmp_path, make_model(), pairs=pairs)
    with pytest.raises(ValueError, match="scored on other tokens"):
        make_trainer(tmp_path, make_model(), pairs=pairs, max_length=16)


def test_columns_beside_a_ref_model_are_refused(tmp_path, scored):
    for options in ({"train_dataset": scored}, {"eval_dataset": {"scored": scored}}):
        with pytest.raises(ValueError, match="ref_model would be ignored"):
            make_trainer(tmp_path, make_model(), make_model(), trainer_options=options)
    trainer = make_trainer(tmp_path, make_model(), make_model(), precompute_ref_log_probs=True, pairs=make_pairs(2))
    for method in (trainer.evaluate, trainer.score, trainer.predict):
        with pytest.raises(ValueError, match="ref_model would be ignored"):
            method(scored)
    assert trainer.evaluate(trainer.train_dataset)["eval_rewards/chosen"] == pytest.approx(0, abs=1e-6)

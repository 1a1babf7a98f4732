"""KTO's batches mix both labels, and no row's KL term uses that row's completion."""

import pytest
from datasets import Dataset

import rpo_kernels.trl as ours
from rpo_kernels.trl.fused.kto import MismatchingCollator, arrange_rows
from tests.trl.support import make_model, make_pairs
from tests.trl.trainer_runs import Run, examples


def build_trainer(directory, dataset, **settings):
    return Run("KTO").trainer(ours, directory, model=make_model(), options={"train_dataset": dataset}, **settings)


def test_stream_of_pairs_mixes_labels(tmp_path):
    trainer = build_trainer(tmp_path, make_pairs().repeat(8).to_iterable_dataset())
    rows = list(trainer.train_dataset)
    assert len(rows) == 128 and 8 <= sum(row["label"] for row in rows[:32]) <= 24
    assert rows == list(trainer.train_dataset)
    own_pairs = {(*row["prompt_ids"], -1, *row["completion_ids"]) for row in rows}
    assert not any((*row["prompt_ids"], -1, *row["KL_completion_ids"]) in own_pairs for row in rows)


def test_last_batch_of_one_row(tmp_path):
    rows = build_trainer(tmp_path, examples("KTO").take(9)).train_dataset
    assert all(row["KL_completion_ids"] != row["completion_ids"] for row in rows)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("row_count", [2, 5, 2001])
def test_every_row_gets_another_completion(is_stream, row_count):
    rows = [{"prompt_ids": [index], "completion_ids": [(index + 1) // 2]} for index in range(row_count)]
    dataset = Dataset.from_list(rows)
    arranged = list(
        arrange_rows(
            dataset.to_iterable_dataset() if is_stream else dataset, "train", batch_size=4, seed=0, needs_kl=True
        )
    )
    assert sorted(row["prompt_ids"] for row in arranged) == [row["prompt_ids"] for row in rows]
    assert all(row["KL_completion_ids"] != row["completion_ids"] for row in arranged)


def test_data_set_of_one_row_is_refused(tmp_path):
    with pytest.raises(ValueError, match="needs another row's completion"):
        build_trainer(tmp_path, examples("KTO").take(1))


def test_image_batch_of_one_row():
    def collate(rows):
        completions = [row["completion"] for row in rows]
        return {"input_ids": completions, "KL_input_ids": completions[-1:] + completions[:-1]}

    assert MismatchingCollator(collate, ["a", "b"])([{"completion": "a"}]) == {
        "input_ids": ["a"],
        "KL_input_ids": ["b"],
    }

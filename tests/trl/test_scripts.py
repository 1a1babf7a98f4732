"""The examples, on tiny models."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness import batches
from benchmarks.tools import prepare_pairs
from tests.trl.support import make_model, make_pairs, make_tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"
TEMPLATE = "{% for message in messages %}{{ message.content }} <eos> {% endfor %}"


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    return importlib.import_module


@pytest.fixture
def model_path(tmp_path):
    make_model().save_pretrained(tmp_path / "model")
    make_tokenizer(chat_template=TEMPLATE).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.fixture
def pairs_path(tmp_path):
    make_pairs().to_json(tmp_path / "pairs.jsonl")
    return str(tmp_path / "pairs.jsonl")


def test_the_head_benchmark_takes_the_sample(example, model_path):
    pairs = batches.read_pairs(str(EXAMPLES / "sample"), 3, model_path)
    batch = batches.real_batch(model_path, pairs, torch.float32, torch.device("cpu"))
    scored = [row[row != batches.IGNORED].tolist() for row in batch.labels]
    assert scored == [pair[side] for side in ("chosen_ids", "rejected_ids") for pair in pairs]
    assert batch.hidden.shape[:2] == batch.labels.shape
    with pytest.raises(ValueError, match="has 16 pairs, and 17 are needed"):
        batches.read_pairs(str(EXAMPLES / "sample"), 17, model_path)


def test_the_preparation_benchmark(example, model_path, tmp_path):
    prepare_pairs.main(["--model", model_path, "--pairs", "20", "--out", str(tmp_path / "out.json")])
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [(row["layout"], row["pairs"]) for row in rows] == [("text", 2), ("text", 20), ("chat", 2), ("chat", 20)]


def test_dpo_against_rpo(example, model_path, pairs_path, tmp_path, capsys):
    flags = ["--model", model_path, "--dataset", pairs_path, "--eval-dataset", pairs_path, "--seeds", "0", "1"]
    flags += ["--etas", "1", "--full-logits", "--learning-rate", "3e-3", "--output", str(tmp_path / "run")]
    example("dpo_vs_rpo").main(flags)
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    dpo, rpo, full_logits = (torch.tensor([run["eval_nll_loss"] for run in runs]) for runs in results.values())
    assert ((rpo - full_logits).abs() < 0.1 * (dpo - rpo)).all()
    assert f"{dpo.double().mean():.3f} ± {dpo.double().std():.3f}" in capsys.readouterr().out
    assert (tmp_path / "run.png").stat().st_size > 0


def test_the_guides_sample(example, model_path, tmp_path, monkeypatch):
    manual = (EXAMPLES.parent / "docs/guide.md").read_text(encoding="utf-8")
    code = "".join(part.split("```")[0] for part in manual.split("```python\n")[1:])
    shutil.copytree(EXAMPLES / "sample", tmp_path / "examples/sample")
    monkeypatch.chdir(tmp_path)
    exec(code.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(model_path)), {})
    assert not torch.equal(
        AutoModelForCausalLM.from_pretrained("outputs/rpo").lm_head.weight, make_model().lm_head.weight
    )

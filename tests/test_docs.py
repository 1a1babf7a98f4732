"""The manual's samples run, its links lead somewhere, and its tables are those of the result files."""

import copy
import re
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.tools import summary

from .reference import make_case

ROOT = Path(__file__).parents[1]
PAGES = [*summary.PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_samples(page, **given):
    """All of a page's samples in one namespace, which is returned."""
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), flags=re.DOTALL)
    assert samples
    for sample in samples:
        exec(sample, given)
    return given


@pytest.mark.parametrize("page", ["docs/interface.md", "docs/method.md"])
def test_samples_of_the_loss(page):
    assert_samples_reach_the_head(page)


def test_samples_of_the_readme(tmp_path, monkeypatch):
    from rpo_kernels.trl import RPOConfig
    from tests.trl.support import make_model, make_pairs, make_tokenizer

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rpo_kernels.trl.RPOConfig", partial(RPOConfig, use_cpu=True))
    make_model().save_pretrained("model")
    make_tokenizer().save_pretrained("model")
    assert_samples_reach_the_head("README.md", model="model", pairs=make_pairs())
    assert list(Path("outputs/rpo").glob("checkpoint-*"))


def assert_samples_reach_the_head(page, **given):
    policy, reference = make_case(dtype=torch.float32).leaves(), make_case(dtype=torch.float32, seed=1)
    others = {"ref_hidden": reference.hidden, "ref_weight": reference.weight}
    others |= {"baseline_hidden": reference.hidden, "baseline_labels": reference.labels}
    gradient = run_samples(page, **vars(policy), **others, **given)["weight"].grad
    assert gradient.isfinite().all()
    assert gradient.any()


def test_sample_of_the_cpu_backend(capsys):
    run_samples("docs/cpu.md")
    assert "portable" in capsys.readouterr().out


def test_sample_of_a_transformers_model():
    from tests.small_models import pair_batch, small_model

    model = small_model("llama")
    run_samples(
        "docs/transformers.md", torch=torch, model=model, reference=copy.deepcopy(model), batch=pair_batch([(5, 7, 3)])
    )
    assert all(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), flags=re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", summary.PAGES, ids=lambda page: page.name)
def test_tables_are_current(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- end -->" in text
    assert summary.with_tables(text) == text, "run python -m benchmarks.tools.summary"

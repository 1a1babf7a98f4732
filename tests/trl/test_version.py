"""Releases of TRL that are older or newer than the tested ones, or that have moved what the mixin replaces."""

import dataclasses

import pytest
import trl
from trl.trainer import dpo_trainer, sft_trainer, utils

import rpo_kernels.trl as ours
from rpo_kernels.trl import version
from tests.trl.support import make_model, make_trainer
from tests.trl.trainer_runs import Run


def check_as(monkeypatch, installed):
    monkeypatch.setattr(version, "version", lambda _: installed)
    version.check_trl_version()


@pytest.mark.parametrize("installed", ["0.29.1", "1.20.0"])
def test_an_older_release_is_refused(monkeypatch, installed):
    with pytest.raises(ImportError, match=rf"needs TRL 1\.21 or later, and {installed} is installed"):
        check_as(monkeypatch, installed)


@pytest.mark.parametrize("installed", ["1.22.0.dev0", "2.0.0"])
def test_a_newer_release_with_the_same_call_is_mentioned_once(monkeypatch, caplog, installed):
    check_as(monkeypatch, installed)
    check_as(monkeypatch, installed)
    assert caplog.text.count(f"TRL {installed} is newer than 1.21") == 1


def head_with_another_call(model, temperature=0.5, outputs=("log_probs",), top_k=None):
    model.forward = lambda *, fused=False, labels=None: None


@pytest.mark.parametrize(
    ("name", "value", "messages"),
    [
        ("add_fused_lm_head", None, ["add_fused_lm_head"]),
        (
            "add_fused_lm_head",
            head_with_another_call,
            ["new `top_k`", "default for `temperature`", "no `fused_lm_head`"],
        ),
        ("FusedCausalLMOutput", dataclasses.make_dataclass("Output", ["logps"]), ["new `logps`", "no `log_probs`"]),
    ],
)
def test_a_newer_release_with_another_call_is_refused(monkeypatch, name, value, messages):
    monkeypatch.delattr(utils, name) if value is None else monkeypatch.setattr(utils, name, value)
    with pytest.raises(ImportError, match="calls the model in another way") as refusal:
        check_as(monkeypatch, "1.22.0")
    assert all(message in str(refusal.value) for message in messages)


@pytest.mark.parametrize(
    "name",
    ["add_fused_lm_head", "hash_module", "BaseTunerLayer", "create_model_from_path", "is_adapter_zero_initialized"],
)
def test_a_replaced_name_that_is_gone_is_an_error(monkeypatch, tmp_path, name):
    monkeypatch.delattr(dpo_trainer, name)
    with pytest.raises(RuntimeError, match=f"`{name}`.*does not use it"):
        make_trainer(tmp_path, make_model())


def test_a_constructor_that_installs_its_head_by_another_name_is_an_error(monkeypatch, tmp_path):
    construct = trl.SFTTrainer.__init__

    def construct_with_its_own_head(*args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(sft_trainer, "add_fused_lm_head", utils.add_fused_lm_head)
            construct(*args, **kwargs)

    monkeypatch.setattr(trl.SFTTrainer, "__init__", construct_with_its_own_head)
    with pytest.raises(RuntimeError, match=r"`add_fused_lm_head`.*does not use it"):
        Run("SFT").trainer(ours, tmp_path, model=make_model())

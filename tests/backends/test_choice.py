"""Which backend runs, and what the user is told."""

import subprocess
import sys
import warnings
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from rpo_kernels import which_backend
from rpo_kernels.backends import _choose

BARE_MACHINE = """
import math, sys, warnings
for name in ("triton", "transformers", "trl", "rpo_kernels.backends._native"):
    sys.modules[name] = None
import torch
from rpo_kernels import token_logprobs, which_backend

hidden, weight, labels = torch.zeros(3, 4), torch.ones(5, 4), torch.zeros(3, dtype=torch.long)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        assert abs(token_logprobs(hidden, weight, labels).logprobs[1] + math.log(5)) < 1e-6
    assert which_backend(hidden) == "torch"
assert ["C++ compiler" in str(warning.message) for warning in caught] == [True], caught
try:
    token_logprobs(hidden, weight, labels, backend="triton")
except ValueError as error:
    print(error)
"""


def test_the_tuned_backend_is_the_default_and_says_nothing():
    _choose.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert which_backend(torch.zeros(1)) == "cpu"
        if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0):
            assert which_backend(torch.zeros(1, device="cuda")) == "triton"


def test_float64_is_told_once_of_the_slower_backend():
    _choose.cache_clear()
    with pytest.warns(UserWarning, match="float64") as caught:
        assert [which_backend(torch.zeros(1, dtype=torch.float64)) for _ in range(2)] == ["torch", "torch"]
    assert len(caught) == 1


def test_torch_alone_is_enough():
    assert "Triton 3.6 or later is not installed" in subprocess.check_output(
        [sys.executable, "-c", BARE_MACHINE], text=True
    )


@pytest.mark.parametrize(
    ("capability", "entry"),
    [((7, 5), None), ((8, 0), "sm_80"), ((8, 7), "sm_86"), ((9, 0), "sm_90"), ((13, 0), "sm_86")],
)
def test_cards_get_a_configuration_that_fits(monkeypatch, capability, entry):
    configs = pytest.importorskip("rpo_kernels.backends.gpu.configs", exc_type=ImportError)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", None)
    assert configs.get_architecture(torch.device("cuda")) is configs.ARCHITECTURES.get(entry)


@pytest.mark.parametrize(
    ("name", "is_served"),
    [("gfx906:sramecc+:xnack-", False), ("gfx1010", False), ("gfx1030", False), ("gfx90a", True), ("gfx1100", True)],
)
def test_triton_is_not_tried_on_amd_cards_where_it_may_abort(monkeypatch, name, is_served):
    configs = pytest.importorskip("rpo_kernels.backends.gpu.configs", exc_type=ImportError)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=name))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert (configs.get_architecture(torch.device("cuda")) is not None) == is_served


def test_a_triton_that_cannot_compile_gives_way_and_says_why(monkeypatch):
    gpu = pytest.importorskip("rpo_kernels.backends.gpu", exc_type=ImportError)
    device, choose = torch.device("meta"), _choose.__wrapped__
    monkeypatch.setattr(gpu, "get_architecture", lambda _: gpu.configs.ARCHITECTURES["sm_86"])
    monkeypatch.setattr(gpu.TritonBackend, "launch", Mock())
    assert choose("auto", device, torch.bfloat16).name == "triton"
    gpu.TritonBackend.launch.side_effect = RuntimeError("Failed to find C compiler")
    with pytest.warns(UserWarning, match="Triton cannot compile.*Failed to find C compiler"):
        assert choose("auto", device, torch.bfloat16).name == "torch"
    with pytest.raises(ValueError, match=r"backend='triton' cannot run here.*Failed to find C compiler"):
        choose("triton", device, torch.bfloat16)

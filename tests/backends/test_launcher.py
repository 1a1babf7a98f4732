"""The launcher that goes round Triton's dispatch, against a stand-in for a kernel and its GPU."""

import contextlib
import warnings
from types import SimpleNamespace

import pytest
import torch

triton_compat = pytest.importorskip("rpo_kernels.backends.gpu.triton_compat", exc_type=ImportError)
GPU = torch.device("cuda:0")


class Kernel:
    arg_names = ("rows", "count", "BLOCK", "CAPPED")

    def __init__(self):
        self.fn, self.dispatched, self.repeated = object(), 0, []

    def __getitem__(self, grid):
        return self.dispatch

    def dispatch(self, **_):
        self.dispatched += 1
        return SimpleNamespace(run=lambda *values: self.repeated.append(values[9:]), function=0, packed_metadata=0)

    def launch(self, launcher, rows, **changes):
        launcher.launch(self, 1, {"CAPPED": True, "count": 5, "BLOCK": 64, "rows": rows} | changes)


@pytest.fixture(autouse=True)
def stand_in_for_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(triton_compat, "driver", SimpleNamespace(active=SimpleNamespace(get_current_stream=int)))


def test_each_variant_is_dispatched_once_and_then_gets_its_arguments_in_order():
    launcher, kernel, rows = triton_compat.Launcher(GPU, is_amd=False), Kernel(), torch.zeros(8)
    for _ in range(2):
        for tensor, changes in [(rows, {}), (rows[1:], {}), (rows.int(), {}), (rows, {"BLOCK": 32})]:
            kernel.launch(launcher, tensor, **changes)
        kernel.launch(launcher, rows, num_warps=8)
    kernel.launch(launcher, rows, count=7)
    assert kernel.dispatched == 5
    assert kernel.repeated[-1] == (rows.data_ptr(), 7, 64, True)


@pytest.mark.parametrize("is_amd", [False, True])
def test_rocm_does_not_reuse_a_32_bit_kernel_on_a_large_storage(is_amd):
    launcher, kernel = triton_compat.Launcher(GPU, is_amd), Kernel()
    for size in (8, 2**31 - 1, 2**31, 2**31 + 8):
        kernel.launch(launcher, torch.empty(size, dtype=torch.uint8, device="meta")[:8])
    assert kernel.dispatched == 1 + is_amd


def test_a_newer_triton_gets_ordinary_dispatch_and_one_warning(monkeypatch):
    from rpo_kernels.backends.gpu.configs import ARCHITECTURES, get_architecture

    monkeypatch.setattr(triton_compat, "VERSION", (3, triton_compat.NEWEST_CHECKED[1] + 1))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.version, "hip", None)
    triton_compat._warn_of_new_version.cache_clear()
    kernel = Kernel()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for launcher in [triton_compat.Launcher(GPU, is_amd=False) for _ in range(2)] * 2:
            kernel.launch(launcher, torch.zeros(8))
    assert ["more host time" in str(warning.message) for warning in caught] == [True]
    assert (kernel.dispatched, kernel.repeated) == (4, [])
    assert get_architecture(GPU) is ARCHITECTURES["sm_90 without Gluon"]

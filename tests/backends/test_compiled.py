"""Every table entry compiles for its architecture. No GPU is needed."""

import json
import os
import subprocess
import sys

import pytest

ARCHITECTURES = pytest.importorskip("rpo_kernels.backends.gpu.configs", exc_type=ImportError).ARCHITECTURES
# Hopper, and the NVIDIA and AMD cards with the least shared memory.
DEFAULT_TARGETS = ("sm_90", "sm_86", "gfx942")
pytestmark = pytest.mark.xdist_group("compiled")


@pytest.fixture(scope="module")
def compiled(pytestconfig):
    command = [sys.executable, "-m", "tests.backends.compile_targets"]
    command += ARCHITECTURES if pytestconfig.getoption("slow") else DEFAULT_TARGETS
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_entry_fits_and_uses_its_hardware(compiled, name):
    if name not in compiled:
        pytest.skip("needs --slow")
    architecture = ARCHITECTURES[name]
    names = {kernel["name"] for kernel in compiled[name]}
    assert {"merge_kernel", "formula_kernel", "probe_kernel"} <= names
    assert ("refine_kernel" in names) == bool(architecture.eight_bit)
    for kernel in compiled[name]:
        assert kernel["shared"] <= architecture.shared_kib * 1024, kernel
        if architecture.target[0] != "cuda":
            continue
        assert not {"atom.", "red."} & set(kernel["instructions"]), kernel
        is_matmul = kernel["name"] in ("project_kernel", "hopper_kernel")
        if name.startswith("sm_90"):
            assert kernel["spilled"] == 0, kernel
            assert not is_matmul or {"wgmma", "cp.async.bulk.tensor"} <= set(kernel["instructions"]), kernel
        elif is_matmul:
            assert {"mma", "cp.async"} <= set(kernel["instructions"]), kernel


def test_new_lengths_compile_nothing(compiled):
    assert len(compiled["lengths"]) > 50
    assert len(set(compiled["lengths"])) == 1

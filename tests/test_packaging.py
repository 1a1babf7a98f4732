"""Installs the package outside the checkout, as a user does, and runs it from there. Nothing is downloaded."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ["LICENSE", "MANIFEST.in", "README.md", "csrc", "pyproject.toml", "rpo_kernels", "setup.py"]
PIP_FLAGS = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]

# An editable install would supply whatever the tested one lacks, so every module's origin is checked.
USE = """
import math, pathlib, sys, warnings
import torch
import rpo_kernels

hidden, weight = torch.ones(2, 3, 8), torch.ones(5, 8)
with warnings.catch_warnings(record=True) as caught:
    logprobs = rpo_kernels.token_logprobs(hidden, weight, torch.ones(2, 3, dtype=torch.int64)).logprobs
assert abs(logprobs.sum() + 4 * math.log(5)) < 1e-5
assert pathlib.Path("rpo_kernels/py.typed").is_file()
assert all(pathlib.Path(module.__file__).resolve().is_relative_to(pathlib.Path.cwd())
           for name, module in sys.modules.items() if name.startswith("rpo_kernels"))
print(rpo_kernels.which_backend(hidden), *(warning.message for warning in caught))
"""


def python(*arguments: str | Path, cwd: Path, **environment: str) -> str:
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=inherited | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path: Path) -> Path:
    """What a fresh clone has."""
    shutil.copytree(
        ROOT,
        tmp_path / "source",
        ignore=lambda directory, names: [
            name
            for name in names
            if (name not in SOURCES if Path(directory) == ROOT else name.endswith((".so", ".pyc")))
        ],
    )
    return tmp_path / "source"


def install_and_use(package: Path, tmp_path: Path, **environment: str) -> str:
    python("-m", "pip", "install", *PIP_FLAGS, "--target", "site", package, cwd=tmp_path, **environment)
    return python("-c", USE, cwd=tmp_path / "site")


def test_a_wheel_built_from_the_sdist_runs_the_native_kernel_and_the_command(source: Path, tmp_path: Path) -> None:
    build_sdist = "import sys, setuptools.build_meta as backend; sys.modules['torch'] = None; backend.build_sdist('..')"
    python("-c", build_sdist, cwd=source)
    python("-m", "pip", "wheel", *PIP_FLAGS, *tmp_path.glob("*.tar.gz"), cwd=tmp_path)
    (wheel,) = tmp_path.glob("*-cp312-abi3-*.whl")
    assert install_and_use(wheel, tmp_path).strip() == "cpu"

    site = tmp_path / "site"
    assert "--eval_fraction" in python("bin/rpo-kernels", "train", "--help", cwd=site, PYTHONPATH=str(site))
    shutil.copytree(ROOT / "tests", site / "tests")  # `python -m` imports both them and the package from `site`.
    selection = "resume_score_and_merge or papers_configs"
    assert "4 passed" in python("-m", "pytest", "tests/cli", "-k", selection, "--basetemp", tmp_path / "run", cwd=site)


def test_it_installs_and_runs_without_a_compiler(source: Path, tmp_path: Path) -> None:
    missing = str(tmp_path / "no-compiler")
    report = install_and_use(source, tmp_path, CC=missing, CXX=missing)
    assert report.startswith("torch ")
    assert "reinstall with a C++ compiler" in report

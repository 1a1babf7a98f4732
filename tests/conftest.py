import os

import pytest
import torch

# Triton reads this when a kernel is defined, so it comes before the imports that follow.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from hypothesis import HealthCheck, settings

from .runners import RUNNERS

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

TILE_TESTS = (
    "test_any_strides_and_int32_labels",
    "test_awkward_shapes",
    "test_random_shapes_masks_strides_and_options",
)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slowest variants of the kernels' tests")


def pytest_collection_modifyitems(items):
    """The interpreter is slow, and its two Triton runners differ only in how one kernel loads and stores a tile."""
    if not torch.cuda.is_available():
        items[:] = [item for item in items if "triton-pointers" not in item.name or item.originalname in TILE_TESTS]


@pytest.fixture(params=RUNNERS, scope="session")
def runner(request):
    """Each backend that can run here, with its device."""
    return RUNNERS[request.param]


@pytest.fixture
def matmul_flags():
    """cuBLAS's switches, of which a test may turn on float16 accumulation."""
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.allow_fp16_accumulation = False

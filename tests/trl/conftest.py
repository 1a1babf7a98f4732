from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture(autouse=True)
def no_forced_collection(monkeypatch):
    """accelerate collects garbage at the start of each run, which takes longer than a tiny run does."""
    monkeypatch.setattr("accelerate.utils.memory.gc", SimpleNamespace(collect=lambda: 0))

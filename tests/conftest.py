import gc
import os
import types

import pytest
import torch

from autoaccum.memory import devices

# The suite runs one worker per core, and so do the processes that it starts.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def quick_collections(monkeypatch):
    """A full collection after each of thousands of OOMs would take most of the suite's time."""
    monkeypatch.setattr(devices, "gc", types.SimpleNamespace(collect=lambda: gc.collect(1)))

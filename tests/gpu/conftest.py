import gc

import pytest
import torch

from autoaccum.memory import base


@pytest.fixture(autouse=True)
def empty_card(monkeypatch):
    monkeypatch.setattr(base, "gc", gc)
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()

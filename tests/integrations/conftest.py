import os
import sys
from unittest import mock

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.


def reset_accelerate():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its settings for the life of the process, partly in the environment."""
    reset_accelerate()
    with mock.patch.dict(os.environ):
        yield
    reset_accelerate()


@pytest.fixture
def small_head(monkeypatch):
    """TRL's head has a buffer of 32,768 logits for each token, which would dwarf a tiny model."""
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", 64)

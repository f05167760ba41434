"""A plan may put any samples in a micro-batch."""

import numpy as np
import pytest
import torch

from autoaccum import Accumulator
from autoaccum.memory.planner import Planner
from tests.support import assert_matches, classification, cross_entropy, each_device, mlp, unsplit

device = each_device()

ROWS = [[5, 0, 3], [6, 1], [2, 4]]


@pytest.fixture(autouse=True)
def scattered(monkeypatch):
    plan = Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *a, **k: plan(*a, **k)._replace(rows=ROWS))


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("batches", [1, 2])
def test_scattered_samples_give_the_gradient_and_come_back_in_order(is_nested, batches):
    def loss(model, batch):
        seen.append(batch["id"].tolist())
        if is_nested:
            assert batch["more"]["name"] == [f"sample {i}" for i in batch["more"]["array"]]
            assert batch["more"]["array"].tolist() == seen[-1]
        return cross_entropy(model, (batch["x"], batch["y"])), {"id": batch["id"]}

    seen, model, (x, y) = [], mlp(), classification(7)
    y[:2] = -100
    batch = {"x": x, "y": y, "id": torch.arange(7)}
    if is_nested:
        batch["more"] = {"name": [f"sample {i}" for i in range(7)], "array": np.arange(7)}
    report = Accumulator(model, loss, grad_accum=3).backward_all([batch] * batches)
    assert seen[-3:] == ROWS
    assert_matches(report, model, unsplit(model, cross_entropy, (x, y)))
    assert report.outputs["id"].tolist() == list(range(7)) * batches


def test_predictions_come_back_in_order():
    x = classification(7)[0]
    assert torch.equal(Accumulator(mlp()).predict(x, lambda model, rows: rows), x)


def test_a_users_split_batch_is_never_given_indices():
    accumulator = Accumulator(mlp(), split_batch=lambda x: (len(x), x.__getitem__))
    with pytest.raises(TypeError, match="takes slices"):
        accumulator.predict(classification(7)[0])

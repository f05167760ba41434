"""A loss that is a function of sums needs only those sums, never the whole batch's outputs."""

import pytest
import torch
from torch.nn import functional as F

from autoaccum import Accumulator
from tests.loss.losses import (
    assert_step_is_exact,
    entropy,
    halves,
    in_batches,
    masked,
    refused,
    sequences,
)
from tests.support import (
    MIB,
    assert_matches,
    each_device,
    mlp,
    on_device,
    relative_error,
    scaled,
    scaled_limit,
    unsplit,
)

device = each_device()

CLASSES = 21
LIMIT = MIB


def one_hot(labels):
    return (labels[..., None] == torch.arange(CLASSES, device=labels.device)).double()


def rmse(model, batch):
    return F.mse_loss(model(batch["x"]), one_hot(batch["y"])).sqrt()


def rmse_by_column(model, batch):
    return (model(batch["x"]) - one_hot(batch["y"])).square().mean((0, 1)).sqrt().mean()


def dice_by_class(model, batch):
    shares, targets = model(batch["x"]).softmax(-1), one_hot(batch["y"])
    overlap = (shares * targets).sum((0, 1))
    return 1 - ((2 * overlap + 1) / (shares.sum((0, 1)) + targets.sum((0, 1)) + 1)).mean()


def expert_balance(model, batch):
    logits = model(batch["x"]).flatten(0, 1)
    load, importance = one_hot(logits.argmax(-1)).mean(0), logits.softmax(-1).mean(0)
    return F.cross_entropy(logits, batch["y"].flatten()) + CLASSES * (load * importance).sum()


VECTORS = [rmse_by_column, dice_by_class, expert_balance]


def pixels(samples, length):
    x = torch.randn(samples, length, 4, dtype=torch.float64)
    return {"x": x, "y": torch.randint(CLASSES, (samples, length))}


@pytest.mark.parametrize(
    ("loss", "given"),
    [
        *((rmse, given) for given in ("batch", "list", "evaluation")),
        *zip(VECTORS, ("batch", "list", "evaluation"), strict=True),
    ],
)
def test_outputs_that_do_not_fit_whole_are_never_joined(loss, given):
    model, batch = mlp(outputs=CLASSES), pixels(100, scaled(64))
    assert batch["y"].numel() * CLASSES * 8 > scaled(LIMIT)
    expected, batches = unsplit(model, loss, batch), in_batches(batch, 70, 30)
    accumulator = Accumulator(model, loss, memory_limit=scaled_limit(LIMIT))
    if given == "evaluation":
        report = accumulator.evaluate(batches)
        assert relative_error(report.loss, expected[0]) < 1e-9
    else:
        report = accumulator.backward_all(batches if given == "list" else [batch])
        assert_matches(report, model, expected)
    assert report.grad_accum > 1
    assert not report.whole_loss


@pytest.mark.parametrize("loss", VECTORS)
def test_vectors_of_sums_stay_exact_as_the_weights_move(loss):
    model = mlp(outputs=CLASSES)
    accumulator = Accumulator(model, loss, grad_accum=3)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for samples in (8, 8, 3, 11):
        assert not assert_step_is_exact(accumulator, model, loss, pixels(samples, 5)).whole_loss
        optimizer.step()


@pytest.mark.parametrize("loss", VECTORS)
def test_a_stream_refuses_a_vector_of_sums(loss):
    with refused("vector of sums"):
        Accumulator(mlp(outputs=CLASSES), loss).backward_all(iter(halves(pixels(8, 5))))


COUNTS = {
    "item": lambda m, b: masked(m, b) / (b["mask"].sum().item() + 1e-6),
    "int, at least 1": lambda m, b: masked(m, b) / max(int(b["mask"].sum()), 1),
    "float, at least 20": lambda m, b: masked(m, b) / max(float(b["mask"].sum()), 20),
    "its root": lambda m, b: masked(m, b) * (1 + b["mask"].sum().item()) ** -0.5,
    "beside a mean": lambda m, b: entropy(m, b) + masked(m, b) / max(b["mask"].sum().item(), 1),
}


@pytest.mark.parametrize("loss", COUNTS.values(), ids=COUNTS)
def test_a_count_that_is_taken_into_python_is_that_of_the_whole_batch(loss):
    model = mlp()
    accumulator = Accumulator(model, loss, grad_accum=3)
    for keep, empty in ((1.0, ()), (0.6, range(4)), (0.0, range(3, 12))):
        batch = sequences(12, keep=keep, empty=empty)
        for batches in ([batch], halves(batch), iter(halves(batch))):
            assert not assert_step_is_exact(accumulator, model, loss, batch, batches).whole_loss
        evaluated = accumulator.evaluate(halves(batch))
        assert relative_error(evaluated.loss, loss(model, on_device(batch))) < 1e-9

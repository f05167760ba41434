"""A loss may change its batch in place, and may fail only on a part of it."""

import pytest
import torch

from autoaccum import Accumulator, Auto
from autoaccum.batch import split as batches
from tests.support import (
    KIB,
    NO_PROBE,
    Toy,
    assert_matches,
    classification,
    cross_entropy,
    each_device,
    mlp,
    numbers,
    on_device,
    scaled,
    scaled_limit,
    toy_loss,
    unsplit,
)

device = each_device()


def doubling(model, x):
    return toy_loss(model, x.mul_(2))


@pytest.mark.parametrize("grad_accum", ["auto", NO_PROBE, Auto(max_microbatch_size=4)])
@pytest.mark.parametrize("place", [on_device, torch.clone], ids=["on the device", "on the host"])
def test_a_loss_that_changes_its_batch_can_be_retried_at_any_step(place, grad_accum):
    model = Toy()
    accumulator = Accumulator(model, doubling, grad_accum=grad_accum)
    for model.cap in (4, None, None, 1):
        model.zero_grad()
        assert accumulator.backward(place(numbers(1, 8))).loss == model.w.grad == 9


def test_a_loss_that_changes_its_batch_trains_under_a_real_limit():
    def loss(model, batch):
        x = batch[0]
        return cross_entropy(model, (x.mul_(0.7).add_(x.flip(1), alpha=0.3), batch[1]))

    model, (x, y) = mlp(hidden=scaled(64)), classification(400)
    expected = unsplit(model, loss, (x.clone(), y))
    limit = scaled_limit(256 * KIB)
    accumulator = Accumulator(model, loss, grad_accum=NO_PROBE, memory_limit=limit)
    report = accumulator.backward(on_device((x, y)))
    assert report.retries
    assert_matches(report, model, expected)


def test_a_loss_that_changes_nothing_has_only_its_first_batch_copied(monkeypatch):
    accumulator = Accumulator(Toy(), toy_loss)
    accumulator.backward(on_device(numbers(1, 8)))
    monkeypatch.setattr(batches, "on_host", None)
    accumulator.backward(on_device(numbers(1, 8)))


def test_a_first_change_in_an_attempt_that_fails_in_mid_run_is_refused():
    model = Toy()
    accumulator = Accumulator(model, lambda m, x: (doubling if m.cap else toy_loss)(m, x))
    accumulator.backward(on_device(numbers(1, 8)))
    model.cap = 4
    with pytest.raises(RuntimeError, match="changed in place"):
        accumulator.backward(on_device(numbers(1, 8)))


def test_a_change_to_what_all_parts_share_is_refused():
    def loss(model, batch):
        return toy_loss(model, batch["x"] * batch["scale"].mul_(2))

    batch = on_device({"x": numbers(1, 8), "scale": torch.ones(())})
    with pytest.raises(RuntimeError, match="changed in place"):
        Accumulator(Toy(), loss, grad_accum=2, reduction="mean").backward(batch)


def test_an_error_in_a_micro_batch_keeps_its_type_and_names_split_batch():
    def loss(model, batch):
        images, boxes = batch
        return torch.stack([model(images)[int(box[0])] @ box[1:] for box in boxes]).mean()

    boxes = torch.cat([torch.tensor([[0, 0, 1, 3, 5, 5]]).T, classification(6, 3)[0]], 1)
    accumulator = Accumulator(mlp(), loss, grad_accum=2, reduction="mean")
    with pytest.raises(IndexError, match="out of bounds") as caught:
        accumulator.backward((classification(6)[0], boxes))
    assert str(caught.value).count("split_batch=") == 1


def test_an_errors_own_values_and_an_error_of_a_whole_batch_are_left_alone():
    def failing(error, parts):
        def loss(model, x):
            raise error

        with pytest.raises(type(error)):
            Accumulator(Toy(), loss, grad_accum=parts).backward(numbers(1, 4))
        return error.args

    assert failing(KeyError("boxes"), 2) == ("boxes",)
    assert failing(IndexError("too far"), 1) == ("too far",)

"""Outputs are joined along their samples, wherever those lie, or there is an error."""

import pytest
import torch

from autoaccum import Accumulator, Auto
from tests.support import Toy, each_device, numbers, on_device

device = each_device()

TABLE = torch.arange(1.0, 33, dtype=torch.float64).view(2, 1, 16)


def states(model, x):
    """As an RNN's: (layers, samples, features)."""
    return on_device(TABLE) * model(x)[:, None]


def extra_outputs(function, samples, parts):
    accumulator = Accumulator(
        Toy(), lambda model, x: (model(x).mean(), function(model, x)), grad_accum=parts
    )
    return accumulator.backward(numbers(1, samples)).outputs


def whole(function, samples):
    return function(Toy().requires_grad_(False), on_device(numbers(1, samples)))


@pytest.mark.parametrize(("samples", "parts"), [(16, 1), (16, 2), (16, 4), (16, 3), (5, 2), (3, 2)])
@pytest.mark.parametrize(
    "function",
    [
        states,
        lambda m, x: states(m, x).permute(2, 0, 1)[:7, :1],
        lambda m, x: {"state": (states(m, x), states(m, x)), "rows": m(x)[:, None].repeat(1, 4)},
        lambda m, x: [states(m, x)] * 7,
    ],
    ids=["axis 1", "axis 2", "mixed", "a list of fields"],
)
def test_extra_outputs_are_those_of_the_whole_batch(function, samples, parts):
    torch.testing.assert_close(extra_outputs(function, samples, parts), whole(function, samples))


def test_predictions_and_a_metrics_outputs_are_those_of_the_whole_batch():
    expected, seen = whole(states, 16).cpu(), []
    accumulator = Accumulator(
        Toy(), lambda m, x: (m(x).mean(), states(m, x)), grad_accum=Auto(max_microbatch_size=4)
    )
    accumulator.evaluate([numbers(1, 16)], lambda outputs, _: seen.append(outputs))
    assert torch.equal(seen[0], expected)
    assert torch.equal(accumulator.predict(numbers(1, 16), states), expected)
    arrays = accumulator.predict(numbers(1, 16), lambda m, x: states(m, x).cpu().numpy())
    assert (arrays == expected.numpy()).all()


@pytest.mark.parametrize(
    ("function", "parts"),
    [(states, 8), (states, 16), (lambda m, x: states(m, x)[0].T, 4)],
    ids=["as many layers as samples", "single samples", "a matrix"],
)
def test_an_axis_that_the_micro_batches_do_not_show_is_found(function, parts):
    assert torch.equal(extra_outputs(function, 16, parts), whole(function, 16))
    accumulator = Accumulator(Toy(), grad_accum=Auto(max_microbatch_size=16 // parts))
    assert torch.equal(accumulator.predict(numbers(1, 16), function), whole(function, 16).cpu())


def test_an_axis_that_cannot_be_told_is_refused_and_the_cure_works():
    with pytest.raises(ValueError, match="does not show where they lie"):
        extra_outputs(lambda m, x: states(m, x).repeat(1, 2, 1), 16, 4)
    rows = extra_outputs(lambda m, x: states(m, x).movedim(1, 0).flatten(1), 16, 4)
    assert torch.equal(rows.view(16, 2, 16).movedim(0, 1), whole(states, 16))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m(x)[:, None].repeat(1, 4),
        lambda m, x: m(x)[:, None].repeat(1, 5).repeat_interleave(3, 0),
        lambda m, x: m(x)[x % 3 == 0, None].repeat(1, 4),
        lambda m, x: m(x)[:, None, None, None].repeat(1, 4, 4, 4),
    ],
    ids=["as many classes as samples", "tokens", "boxes", "images"],
)
def test_rows_are_joined_end_to_end_in_silence(function):
    assert torch.equal(extra_outputs(function, 16, 4), whole(function, 16))

"""What cannot be a loss is refused, split or not, and leaves no gradient."""

import pytest

from autoaccum import Accumulator, Auto, Loss
from tests.support import Toy, each_device, numbers

device = each_device()


@pytest.mark.parametrize("grad_accum", [1, 2, "auto"])
@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y: Loss(y.sum(), -len(y)), "cannot be negative"),
        (lambda y: {"a": Loss(y.sum(), -(y > 0).sum())}, "cannot be negative"),
        (lambda y: Loss(y.sum(), None), "Give a number"),
        (lambda y: (y * 1j).mean(), "loss is complex"),
        (lambda y: Loss((y * 1j).sum(), len(y)), "total` is complex"),
        (lambda y: {"loss": y.mean(), "phase": (y * 1j).mean()}, "'phase' is complex"),
    ],
)
def test_a_negative_count_or_a_complex_value_is_refused(loss, message, grad_accum):
    model = Toy()
    accumulator = Accumulator(model, lambda m, x: loss(m(x)), grad_accum=grad_accum)
    with pytest.raises((TypeError, ValueError), match=message):
        accumulator.backward(numbers(1, 8))
    assert model.w.grad is None


def test_a_text_is_no_switch():
    with pytest.raises(ValueError, match="probe='no' is no switch"):
        Auto(probe="no")

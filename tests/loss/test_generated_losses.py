"""A seeded sample of `python -m benchmarks.exactness`. Its `--case N` shows any of these."""

import pytest

from benchmarks.exactness.cases import draw
from benchmarks.exactness.tally import shortfall
from benchmarks.exactness.training import train
from tests.support import current_device, each_device

device = each_device()


def test_generated_losses_get_the_unsplit_gradient_or_a_warning_that_is_due():
    outcomes = [train(draw(number), current_device()) for number in range(100)]
    assert [o.case.number for o in outcomes if o.silently_wrong or o.crash] == []
    # One in a hundred may take a slower way than it could, and rounding decides which.
    assert len({o.case.number: shortfall(o) for o in outcomes if shortfall(o)}) <= 1


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(45020, id="a new term takes another's name and counts nothing at first"),
        pytest.param(40832, id="a term takes the name of a penalty"),
        pytest.param(42180, id="a mean over its own size, with an empty batch"),
        pytest.param(43038, id="a mean over its own size, with an empty micro-batch"),
    ],
)
def test_rare_cases(number):
    outcome = train(draw(number), current_device())
    assert not (outcome.silently_wrong or outcome.crash or shortfall(outcome))

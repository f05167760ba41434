"""A seeded sample of `python -m benchmarks.exactness`. Its `--case N` shows any of these."""

import pytest

from benchmarks.exactness.cases import draw
from benchmarks.exactness.tally import shortfall
from benchmarks.exactness.training import train
from tests.support import current_device, each_device

device = each_device()


@pytest.mark.parametrize("first", range(0, 100, 10))
def test_generated_losses_get_the_unsplit_gradient_or_a_warning_that_is_due(first):
    outcomes = (train(draw(number), current_device()) for number in range(first, first + 10))
    assert {o.case.number: shortfall(o) for o in outcomes if shortfall(o)} == {}

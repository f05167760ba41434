"""A seeded sample of `python -m benchmarks.exactness`. Its `--case N` shows any of these."""

import dataclasses

import pytest

from autoaccum.lazy import store
from autoaccum.whole_batch import runner
from benchmarks.exactness.cases import Split, draw
from benchmarks.exactness.tally import shortfall
from benchmarks.exactness.training import train
from tests.support import current_device, each_device

device = each_device()


def test_generated_losses_get_the_unsplit_gradient_or_a_warning_that_is_due(device):
    numbers = range(70) if device == "cpu" else range(70, 100)
    outcomes = [train(draw(number), current_device()) for number in numbers]
    assert [o.case.number for o in outcomes if o.silently_wrong or o.crash] == []
    # One in a hundred may take a slower way than it could, and rounding decides which.
    assert len({o.case.number: shortfall(o) for o in outcomes if shortfall(o)}) <= 1


def lazy_failures(numbers, monkeypatch):
    """The cases that go wrong in whole-batch mode, with nearly every tensor lazy."""
    monkeypatch.setattr(store, "_SMALL", 16)
    failures = []
    for number in numbers:
        monkeypatch.setattr(runner, "_FIXED_SHARE", [0, 1e-7, 1][number % 3])  # What may be kept.
        split = Split("fixed", 2 + number % 4)
        case = dataclasses.replace(draw(number), stream=None, split=split)
        if not (outcome := train(case, current_device(), "whole")).exact:
            failures.append((number, outcome.crash))
    return failures


def test_generated_losses_are_exact_under_lazy_rows(monkeypatch, device):
    assert lazy_failures(range(500, 530) if device == "cpu" else range(530, 540), monkeypatch) == []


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

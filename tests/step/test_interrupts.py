"""Ctrl-C at any moment stops a step soon, and leaves nothing behind."""

import itertools
import signal

import pytest
import torch

from autoaccum import Accumulator
from benchmarks import interrupts
from tests.support import classification, cross_entropy, current_device, each_device, mlp

device = each_device()


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("is_first", [True, False], ids=["first", "steady"])
@pytest.mark.parametrize("case", interrupts.CASES)
def test_ctrl_c_at_random_moments_leaves_nothing_behind(case, is_first):
    row = interrupts.row_of(case, is_first, 3, current_device())
    assert (row["left anything"], row["what"]) == (0, "")


def test_the_benchmark_sees_a_flag_that_is_left_behind():
    def careless(accumulator, batch):
        torch.set_grad_enabled(False)
        accumulator.evaluate([batch])
        torch.set_grad_enabled(True)

    trials = interrupts.Trials(interrupts.Case(interrupts.mean, careless), False, current_device())
    assert trials.left_behind(trials.moments // 2) == ["grad mode"]


def test_it_stops_the_step_at_the_next_call_of_a_module():
    def loss(model, batch):
        if next(calls) == 1:
            ctrl_c()
        return cross_entropy(model, batch)

    model, calls = mlp(), itertools.count()
    with pytest.raises(KeyboardInterrupt):
        Accumulator(model, loss, grad_accum=8, reduction="mean").backward(classification(8))
    assert next(calls) == 2
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_loader_that_blocks_is_stopped_at_once():
    def batches():
        yield classification(4)
        ctrl_c()
        pytest.fail("The loader would have gone on waiting.")

    accumulator = Accumulator(model := mlp())
    for call in (accumulator.backward_all, accumulator.evaluate):
        with pytest.raises(KeyboardInterrupt):
            call(batches())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_later_ctrl_c_stops_a_loss_that_hangs(monkeypatch):
    def loss(model, batch):
        ctrl_c()
        monkeypatch.setattr("autoaccum.interrupts._PATIENCE", -1.0)
        ctrl_c()
        pytest.fail("The loss would have gone on hanging.")

    with pytest.raises(KeyboardInterrupt):
        Accumulator(mlp(), loss, grad_accum=1).backward(classification(4))
    assert Accumulator(mlp()).backward(classification(4)).samples == 4


def test_a_handler_that_raises_nothing_is_told_at_once_and_the_step_goes_on(request):
    def loss(model, batch):
        ctrl_c()
        assert next(told) == 1
        return cross_entropy(model, batch)

    def handler(*_):
        next(told)

    told, before = itertools.count(), signal.signal(signal.SIGINT, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    report = Accumulator(mlp(), loss, grad_accum=1).backward(classification(4))
    assert torch.isfinite(report.loss) and signal.getsignal(signal.SIGINT) is handler

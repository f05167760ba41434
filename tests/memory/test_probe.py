import logging
from collections import UserList

import pytest
import torch
from torch import nn

from autoaccum import Accumulator, Auto, estimate_memory, memory_limit
from autoaccum.memory import devices
from autoaccum.memory.budget import missing_state_bytes
from autoaccum.memory.tracker import bytes_of
from tests.support import Toy, classification, fail_in, mlp, numbers, toy_loss


def fits(model, batch, parts, limit):
    model.zero_grad()
    try:
        Accumulator(model, grad_accum=parts, memory_limit=limit, reduction="mean").backward(batch)
    except torch.OutOfMemoryError:
        return False
    return True


@pytest.mark.parametrize("limit", ["2MiB", "3MiB", "6MiB"])
def test_starts_near_the_smallest_split_that_fits(limit, caplog):
    caplog.set_level(logging.INFO, "autoaccum")
    # With few samples, this model's peak is at its gradients and not at its activations.
    model, batch = mlp(hidden=256, between=[nn.Linear(256, 256)]), classification(2000)
    report = Accumulator(model, memory_limit=limit).backward(batch)
    smallest = next(parts for parts in range(1, 99) if fits(model, batch, parts, limit))
    assert report.retries == 0
    assert smallest <= report.grad_accum <= max(1.25 * smallest, smallest + 1)
    assert f"starting at grad_accum {report.grad_accum}" in caplog.text


def test_leaves_room_for_optimizer_state_that_does_not_exist_yet():
    model, batch = mlp(hidden=256, between=[nn.Linear(256, 256)]), classification(1000)
    optimizer = torch.optim.AdamW(model.parameters())
    accumulator = Accumulator(model, memory_limit="4MiB", optimizers=optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        assert accumulator.backward(batch).retries == 0
        optimizer.step()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.AdamW, {}),
        (torch.optim.Adam, {"amsgrad": True}),
        (torch.optim.RMSprop, {"centered": True}),
        (torch.optim.Adadelta, {}),
    ],
)
def test_predicts_the_state_that_an_optimizer_creates(kind, options):
    model = nn.Linear(20, 20)
    optimizer = kind(model.parameters(), **options)
    predicted = missing_state_bytes([optimizer])
    model(torch.ones(20)).sum().backward()
    optimizer.step()
    state = [t for values in optimizer.state.values() for t in values.values() if t.ndim]
    assert (predicted, missing_state_bytes([optimizer])) == (bytes_of(state), 0)


def test_a_probe_that_fails_does_not_stop_training():
    model = Toy()
    fail_in(model, lambda rows: rows == 2)
    report = Accumulator(model, toy_loss).backward(numbers(1, 8))
    assert (report.loss, report.grad_accum, report.retries) == (4.5, 1, 0)


def test_headroom_makes_the_split_finer():
    def parts(headroom):
        accumulator = Accumulator(
            mlp(hidden=512), grad_accum=Auto(headroom=headroom), memory_limit="1MiB"
        )
        return accumulator.backward(classification(800)).grad_accum

    assert parts(0.5) >= 1.8 * parts(0)


def test_sees_a_limit_that_the_user_set_around_it():
    model, batch = mlp(hidden=512), classification(800)
    with memory_limit("1MiB", model):
        report = Accumulator(model).backward(batch)
    assert report.retries == 0 < report.grad_accum - 8


def test_without_a_limit_the_budget_is_the_free_ram_and_is_read_again(monkeypatch):
    ram = [2**20]
    monkeypatch.setattr(devices, "available_ram", lambda: ram[0])
    accumulator, batch = Accumulator(mlp(hidden=512)), classification(200)
    assert accumulator.backward(batch).grad_accum > 2
    ram[0] = 2**30
    assert [accumulator.backward(batch).grad_accum for _ in range(51)][-1] == 1


def test_batches_of_new_lengths_are_split_in_advance():
    class Attention(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return (x @ x.mT).softmax(-1) @ x

    accumulator = Accumulator(Attention(4, 4), toy_loss, memory_limit="2MiB")
    reports = [accumulator.backward(torch.randn(32, n, 4)) for n in (8, 128, 16, 90, 180, 8)]
    assert [report.retries for report in reports] == [0] * 6
    assert [report.grad_accum == 1 for report in reports] == [True, False, True, False, False, True]


def test_a_rough_bound_from_a_tiny_batch_does_not_split_a_large_one():
    model = mlp(hidden=256, between=[nn.Linear(256, 256)])
    accumulator = Accumulator(model, memory_limit="32MiB")
    assert [accumulator.backward(classification(n)).grad_accum for n in (4, 2000)] == [1, 1]


class Hoarder(torch.optim.Optimizer):
    def __init__(self, parameters, copies):
        super().__init__(parameters, {"copies": copies})

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if group["copies"] and not self.state[parameter]:
                    self.state[parameter]["hoard"] = parameter.new_zeros(
                        group["copies"], *parameter.shape
                    )


class Wrapper(torch.optim.Optimizer):
    """As Accelerate's."""

    def __init__(self, optimizer):
        self.optimizer, self.step = optimizer, optimizer.step
        self.state, self.param_groups = optimizer.state, optimizer.param_groups


def heavy_run(make_optimizer):
    """2 MiB of weights under a limit of 11."""
    model, batch = mlp(hidden=512, between=[nn.Linear(512, 512)]), classification(350)
    optimizer, reports = make_optimizer(model.parameters()), []
    accumulator = Accumulator(model, memory_limit="11MiB", optimizers=optimizer)
    for _ in range(3):
        model.zero_grad()
        reports.append(accumulator.backward(batch))
        optimizer.step()
    return [(report.grad_accum, report.retries) for report in reports]


@pytest.mark.parametrize(
    "make_optimizer", [lambda p: Wrapper(torch.optim.SGD(p)), lambda p: Hoarder(p, copies=0)]
)
def test_an_optimizer_without_state_is_charged_none(make_optimizer):
    assert heavy_run(make_optimizer) == [(1, 0)] * 3
    assert heavy_run(lambda p: Wrapper(torch.optim.Adam(p)))[0][0] > 1


def test_an_unknown_optimizers_state_is_seen_as_soon_as_it_exists():
    first, second, third = heavy_run(lambda p: Hoarder(p, copies=2))
    assert first == (1, 0)
    assert second == third and second[0] > 1 and not second[1]


@pytest.mark.parametrize("copies", [0, 3])
def test_the_estimate_measures_an_unknown_optimizer(copies):
    model = mlp()
    optimizer = Hoarder(model.parameters(), copies)
    estimate = estimate_memory(model, classification(4), optimizer)
    assert estimate.optimizer_state == copies * estimate.weights
    assert not optimizer.state


@pytest.mark.parametrize(("visible", "steps"), [(True, 80), (False, 500)])
def test_a_batch_that_just_fits_runs_whole_again_after_a_shortage(visible, steps):
    model, batch = mlp(hidden=512), classification(64)
    accumulator = Accumulator(model)
    with memory_limit("1MiB", model):
        assert accumulator.backward(batch).grad_accum == 1
        ballast = torch.zeros(2**19 * visible, dtype=torch.uint8)
        with fail_in(model[0], lambda rows: rows == 64 and not visible):
            assert accumulator.backward(batch).retries == 1
        del ballast
        for _ in range(steps):
            model.zero_grad()
            report = accumulator.backward(batch)
    assert report.grad_accum == 1


def test_the_workspaces_that_cudnn_tries_once_are_not_taken_for_every_steps_peak(monkeypatch):
    def loss(model, batch):
        if len(batch[0]) not in searched and len(batch[0]) > 3:
            searched.append(len(batch[0]))
            torch.empty(60 * 2**20, dtype=torch.uint8)
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model, batch, searched, reports = mlp(hidden=256), classification(200), UserList(), []
    optimizer = torch.optim.AdamW(model.parameters())
    accumulator = Accumulator(model, loss, optimizers=optimizer)
    with memory_limit("64MiB", model):
        for _ in range(3):
            optimizer.zero_grad()
            reports.append(accumulator.backward(batch))
            optimizer.step()
    assert [report.peak_memory // 2**23 for report in reports] == [7, 0, 0]
    assert [report.grad_accum for report in reports] == [1, 1, 1]

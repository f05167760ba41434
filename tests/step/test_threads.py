"""Accumulators in two threads do not meet, and other threads keep their random numbers."""

import collections
import copy
import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch._dynamo
from torch import nn
from torch.utils import _python_dispatch
from torch.utils.checkpoint import checkpoint

from autoaccum import Accumulator, _torch
from benchmarks.interrupts import marks
from tests.support import (
    NO_PROBE,
    assert_matches,
    cap,
    classification,
    cpu_only,
    cross_entropy,
    current_device,
    each_device,
    gradient,
    mlp,
    unsplit,
)

device = each_device()

# Bound here, as after `from random import random`.
DRAWS = {
    "python": random.random,
    "numpy": np.random.standard_normal,
    "torch": lambda: torch.rand((), dtype=torch.float64).item(),
}
each_generator = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


def seed():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)


@pytest.fixture
def elsewhere():
    """Calls a function in another thread, which is alive throughout the test."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda function, *args: pool.submit(function, *args).result(60)


def contrastive(model, batch):
    outputs = model(batch[0])
    return (outputs @ outputs.T).logsumexp(1).mean()


def checkpointed(model, batch):
    return contrastive(lambda x: checkpoint(model, x, use_reentrant=False), batch)


def opaque(model):
    """It passes for compiled, so whole-batch mode runs it chunk by chunk, and again in backward."""
    model._compiled_call_impl = model._call_impl
    return model


def in_two_threads(work):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(work, range(2)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("kind", ["lazy rows", "BatchNorm", "opaque nodes"])
@pytest.mark.parametrize("loss", [contrastive, checkpointed])
def test_two_threads_each_get_their_unsplit_gradient(kind, loss):
    def train(index):
        model = opaque(models[index]) if kind == "opaque nodes" else models[index]
        accumulator = Accumulator(model, loss, grad_accum=3, memory_limit=(1 + index) * 2**30)
        for _ in range(3):
            model.zero_grad()
            assert_matches(accumulator.backward(batch), model, expected[index])

    norm = [nn.BatchNorm1d(256)] * (kind == "BatchNorm")
    models = [mlp(hidden=256, between=copy.deepcopy(norm)) for _ in range(2)]
    batch = classification(24)
    expected = [unsplit(model, loss, batch) for model in models]
    before = marks(models[0], current_device())
    in_two_threads(train)
    assert marks(models[0], current_device()) == before
    assert not _python_dispatch.is_in_torch_dispatch_mode()


def assert_same_masks_in_backward(accumulator, model):
    """The loss is linear in the bias, so it is the bias times its gradient for the same masks."""
    model.zero_grad()
    loss = accumulator.backward(torch.zeros(48, 1, dtype=torch.float64)).loss
    torch.testing.assert_close(loss, model[0].bias.detach() @ model[0].bias.grad)


def with_dropout(is_opaque=False):
    model = nn.Sequential(nn.Linear(1, 4096), nn.Dropout()).double().to(current_device())
    model = opaque(model) if is_opaque else model
    return Accumulator(model, lambda m, x: m(x).sum(), grad_accum=4, reduction="whole"), model


@pytest.mark.parametrize("is_opaque", [False, True], ids=["lazy rows", "opaque nodes"])
def test_two_threads_with_dropout_each_replay_their_own_masks(is_opaque):
    def train(index):
        for _ in range(4):
            assert_same_masks_in_backward(*runs[index])

    runs = [with_dropout(is_opaque) for _ in range(2)]
    in_two_threads(train)


@cpu_only
def test_lazy_rows_and_a_thread_that_draws_from_torch_do_not_disturb_each_other(elsewhere):
    class DrawingMeanwhile(_torch.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if torch.Tag.nondeterministic_seeded in func.tags:
                drawn.append(elsewhere(DRAWS["torch"]))
            return func(*args, **(kwargs or {}))

    drawn, run = [], with_dropout()
    with DrawingMeanwhile():
        assert_same_masks_in_backward(*run)
    assert len(set(drawn)) == len(drawn) > 4


@cpu_only
def test_a_step_in_whole_batch_mode_leaves_another_threads_modules_and_compiler_alone(elsewhere):
    def bystander():
        other.zero_grad()
        checkpointed(other, batch).backward()
        return compiled(batch[0]), gradient(other)

    def loss(model, rows):
        found.append(elsewhere(bystander))
        return contrastive(model, rows)

    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    other, batch, found = opaque(mlp()), classification(12), collections.UserList()
    expected = bystander()
    Accumulator(opaque(mlp()), loss, grad_accum=3, reduction="whole").backward(batch)
    torch.testing.assert_close(list(found), [expected])


def retried():
    cap(model := mlp(), 4)
    return model, cross_entropy, {"grad_accum": NO_PROBE}


RUNS = {
    "probed": lambda: (mlp(), cross_entropy, {}),
    "retried": retried,
    "checked and replayed": lambda: (opaque(mlp()), contrastive, {"grad_accum": 3}),
}


@each_generator
@pytest.mark.parametrize("run", RUNS)
def test_a_sampler_thread_gets_the_numbers_that_it_would_alone(run, draw, elsewhere):
    (model, loss, options), batch, drawn = RUNS[run](), classification(16), collections.UserList()
    model[0].register_forward_pre_hook(lambda *_: drawn.append(elsewhere(draw)))
    seed()
    accumulator = Accumulator(model, loss, **options)
    for _ in range(3):
        accumulator.backward(batch)
    seed()
    assert len(drawn) > 3 and drawn == [draw() for _ in drawn]


class Noise(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        return x * (self.draw() if self.draw else 1.0)


@each_generator
@pytest.mark.parametrize("first_step", [0, 2])
def test_a_loss_that_draws_is_replayed_beside_threads_as_it_is_alone(
    draw, first_step, monkeypatch, elsewhere
):
    def gradients():
        seed()
        model, batch = opaque(mlp(between=[noise := Noise(None)])), classification(12)
        accumulator = Accumulator(model, contrastive, grad_accum=3)
        for step in range(4):
            noise.draw = draw if step >= first_step else None
            accumulator.backward(batch)
        return gradient(model).tolist(), draw()

    beside_threads = gradients()
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    assert beside_threads == gradients()


def test_a_sampler_that_starts_late_loses_one_batch_of_draws_at_most(elsewhere):
    model, batch, drawn = opaque(mlp()), classification(12), collections.UserList()
    accumulator = Accumulator(model, contrastive, grad_accum=3)
    accumulator.backward(batch)
    model[0].register_forward_pre_hook(lambda *_: drawn.append(elsewhere(random.random)))
    accumulator.backward(batch)
    drawn.clear()
    for _ in range(3):
        accumulator.backward(batch)
    assert len(set(drawn)) == len(drawn) > 3


def test_watching_leaves_no_mark_and_the_loss_may_seed_numpy(elsewhere):
    def loss(model, batch):
        np.random.seed(next(seeds))
        return cross_entropy(model, batch) * np.random.rand()

    bits, seeds = np.random.get_bit_generator(), itertools.repeat(7)
    model, batch = mlp(), classification(8)
    expected = unsplit(model, loss, batch)
    assert_matches(Accumulator(model, loss, grad_accum=1).backward(batch), model, expected)
    assert np.random.get_bit_generator() is bits and sys.getprofile() is None


def test_watching_keeps_the_second_of_numpys_pair_of_normal_draws(elsewhere):
    seed()
    expected = np.random.randn(2).tolist()
    seed()
    first = np.random.randn()
    Accumulator(mlp()).backward(classification(8))
    assert [first, np.random.randn()] == expected

"""The policy's rules, through the real retry loop, against a memory that is only a number."""

import math
import random

import pytest
import torch
from autoaccum.planning.policy import Policy, Shape
from autoaccum.step.transaction import Transaction
from torch import nn

from autoaccum.attempt import Result
from autoaccum.batch.merge import Outputs
from autoaccum.batch.split import BatchReader, count_rows
from autoaccum.distributed.strategy import Strategy
from autoaccum.memory.budget import Budget
from autoaccum.memory.planner import Planner, Split, doubled
from autoaccum.model import TrackedModel
from autoaccum.step import Step
from tests.support import NO_PROBE, oom


class Limited:
    """A pass that computes nothing, and fails if a micro-batch has more than `limit` elements."""

    def __init__(self, limit):
        self.limit, self.failures = limit, 0

    def run(self, micro_batches):
        plan = micro_batches.plan
        if count_rows(plan.rows[0]) * plan.shape.size > self.limit:
            self.failures += 1
            raise oom()
        return Result()


def new_planner():
    budget = Budget(nn.Identity(), [torch.device("cpu")], [], None)
    return Planner(NO_PROBE, budget, 1, "grad_accum")


def step(planner, shape, limit):
    """The parts that a step ran at, and its retries."""
    reader, work = BatchReader(None, 1), Limited(limit)
    model = TrackedModel(nn.Identity(), None, "fp32")
    transaction = Transaction(model, Strategy(), Outputs(), is_stream=False)
    with transaction:
        split = Step(transaction, planner, reader).run(work, reader.read(torch.empty(shape)))
    return split.parts, work.failures


def test_doubling_always_shrinks_the_largest_micro_batch():
    for units in range(2, 80):
        for parts in range(1, units):
            finer = doubled(parts, units)
            assert parts < finer <= min(units, 2 * parts)
            assert math.ceil(units / finer) < math.ceil(units / parts)


@pytest.mark.parametrize("limit", [4, 5, 23, 63, 64, 100, 255])
def test_a_lasting_limit_is_hit_at_most_twelve_times_in_a_thousand_steps(limit):
    planner = new_planner()
    steps = [step(planner, Shape(256, 1), limit) for _ in range(1000)]
    assert sum(retries for _, retries in steps) <= 12
    assert steps[-1][0] <= 1.25 * math.ceil(256 / limit)


@pytest.mark.parametrize("limit", [1, 7, 100, 1000])
@pytest.mark.parametrize("length", [1, 49, 60, 61, 300, 777])
def test_grows_back_within_two_hundred_steps(limit, length):
    planner, shape = new_planner(), Shape(2048, 3)
    for _ in range(length):
        step(planner, shape, limit * 3)
    assert [step(planner, shape, math.inf) for _ in range(200)][-1] == (1, 0)


def test_grows_back_to_a_lasting_limit_after_a_deeper_shortage():
    planner, shape = new_planner(), Shape(256, 1)
    for limit in [64] * 300 + [8] * 5:
        step(planner, shape, limit)
    assert [step(planner, shape, 64) for _ in range(200)][-1][0] == 4


def test_small_batches_run_whole_and_large_ones_are_split_in_advance():
    planner = new_planner()
    assert step(planner, Shape(16, 100), 800) == (2, 1)
    assert step(planner, Shape(16, 20), 800) == (1, 0)
    assert step(planner, Shape(16, 400), 800) == (8, 0)


@pytest.mark.parametrize("seed", range(5))
def test_long_tailed_lengths_without_a_probe(seed):
    rng, planner = random.Random(seed), new_planner()
    lengths = [min(1000, max(8, int(rng.lognormvariate(4, 0.8)))) for _ in range(300)]
    steps = [step(planner, Shape(32, length), 2000) for length in lengths]
    fewest = sum(math.ceil(32 / (2000 // length)) for length in lengths)
    assert sum(parts for parts, _ in steps) <= 1.25 * fewest
    assert sum(retries > 0 for _, retries in steps) < 6


def test_never_goes_under_the_probes_split():
    planner, shape = new_planner(), Shape(64, 1)
    step(planner, shape, 4)
    policy = planner.known.policy
    for _ in range(200):
        policy.fitted(shape, plan := policy.split(shape, fewest=3))
    assert plan.parts == 3


def test_recomputation_is_for_large_samples_and_ends_with_the_shortage():
    policy, shape = Policy(), Shape(4, 100)
    policy.retried(shape, Split(4), Split(4, saving=9))
    assert not policy.split(Shape(4, 10)).saving
    plans = []
    for _ in range(200):
        plans.append(policy.split(shape))
        policy.fitted(shape, plans[-1])
    assert (plans[0], plans[-1]) == (Split(4, 9), Split(1))

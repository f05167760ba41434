"""The policy's rules, against a memory that is only a number."""

import math
import random

import pytest

from autoaccum.planning.policy import Policy, Shape, Split, doubled


def step(policy, shape, limit):
    """The parts that a step ran at, and its retries."""
    plan, failed = policy.split(shape), []
    while math.ceil(shape.units / plan.parts) * shape.size > limit:
        failed.append(plan)
        plan = Split(doubled(plan.parts, shape.units))
    if failed:
        policy.retried(shape, failed[-1], plan)
    else:
        policy.fitted(shape, plan)
    return plan.parts, len(failed)


def test_doubling_always_shrinks_the_largest_micro_batch():
    for units in range(2, 80):
        for parts in range(1, units):
            finer = doubled(parts, units)
            assert parts < finer <= min(units, 2 * parts)
            assert math.ceil(units / finer) < math.ceil(units / parts)


@pytest.mark.parametrize("limit", [4, 5, 23, 63, 64, 100, 255])
def test_a_lasting_limit_is_hit_at_most_twelve_times_in_a_thousand_steps(limit):
    policy = Policy()
    steps = [step(policy, Shape(256, 1), limit) for _ in range(1000)]
    assert sum(retries for _, retries in steps) <= 12
    assert steps[-1][0] <= 1.25 * math.ceil(256 / limit)


@pytest.mark.parametrize("limit", [1, 7, 100, 1000])
@pytest.mark.parametrize("length", [1, 49, 60, 61, 300, 777])
def test_grows_back_within_two_hundred_steps(limit, length):
    policy, shape = Policy(), Shape(2048, 3)
    for _ in range(length):
        step(policy, shape, limit * 3)
    assert [step(policy, shape, math.inf) for _ in range(200)][-1] == (1, 0)


def test_grows_back_to_a_lasting_limit_after_a_deeper_shortage():
    policy, shape = Policy(), Shape(256, 1)
    for limit in [64] * 300 + [8] * 5:
        step(policy, shape, limit)
    assert [step(policy, shape, 64) for _ in range(200)][-1][0] == 4


def test_small_batches_run_whole_and_large_ones_are_split_in_advance():
    policy = Policy()
    assert step(policy, Shape(16, 100), 800) == (2, 1)
    assert step(policy, Shape(16, 20), 800) == (1, 0)
    assert step(policy, Shape(16, 400), 800) == (8, 0)


@pytest.mark.parametrize("seed", range(5))
def test_long_tailed_lengths_without_a_probe(seed):
    chance, policy = random.Random(seed), Policy()
    lengths = [min(1000, max(8, int(chance.lognormvariate(4, 0.8)))) for _ in range(300)]
    steps = [step(policy, Shape(32, length), 2000) for length in lengths]
    fewest = sum(math.ceil(32 / (2000 // length)) for length in lengths)
    assert sum(parts for parts, _ in steps) <= 1.25 * fewest
    assert sum(retries > 0 for _, retries in steps) < 6


def test_never_goes_under_the_probes_split():
    policy, shape = Policy(), Shape(64, 1)
    step(policy, shape, 4)
    for _ in range(200):
        policy.fitted(shape, plan := policy.split(shape, fewest=3))
    assert plan.parts == 3


def test_recomputation_is_for_large_samples_and_ends_with_the_shortage():
    policy, shape = Policy(), Shape(4, 100)
    policy.retried(shape, Split(4), Split(4, recompute=True))
    assert not policy.split(Shape(4, 10)).recompute
    plans = []
    for _ in range(200):
        plans.append(policy.split(shape))
        policy.fitted(shape, plans[-1])
    assert (plans[0], plans[-1]) == (Split(4, True), Split(1, False))

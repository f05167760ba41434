"""Doubling and growing back, through the real retry loop, with a memory that is only a number."""

import itertools
import math
import random

import pytest
import torch
from torch import nn

from autoaccum import Accumulator
from autoaccum.batch.split import BatchReader
from autoaccum.memory.planner import LearnedSplit, Split, doubled
from tests.support import NO_PROBE, oom


def new_planner():
    return Accumulator(nn.Identity(), grad_accum=NO_PROBE)


def step(accumulator, shape, limit):
    """The parts that a batch of this shape ran at, and its retries."""
    sizes, failures = [], []

    def limited(model, x):
        if x.numel() > limit:
            failures.append(x.numel())
            sizes.clear()
            raise oom()
        sizes.append(len(x))

    accumulator.predict(torch.empty(shape), limited)
    return len(sizes), len(failures)


def test_doubling_always_shrinks_the_largest_micro_batch():
    for units in range(2, 80):
        for parts in range(1, units):
            finer = doubled(parts, units)
            assert parts < finer <= min(units, 2 * parts)
            assert math.ceil(units / finer) < math.ceil(units / parts)


@pytest.mark.parametrize("limit", [5, 23, 63, 64, 255])
def test_a_lasting_limit_is_hit_at_most_twelve_times_in_a_thousand_steps(limit):
    planner = new_planner()
    steps = [step(planner, (256, 1), limit) for _ in range(1000)]
    assert sum(retries for _, retries in steps) <= 12
    assert steps[-1][0] <= 1.25 * math.ceil(256 / limit)


# A limit of 1 takes 2,048 calls a step, so it gets only the short shortages.
@pytest.mark.parametrize(
    ("limit", "length"),
    [(1, 1), (1, 49), *itertools.product([7, 100, 1000], [1, 49, 60, 61, 300]), (100, 777)],
)
def test_grows_back_within_two_hundred_steps(limit, length):
    planner, shape = new_planner(), (2048, 3)
    for _ in range(length):
        step(planner, shape, limit * 3)
    assert [step(planner, shape, math.inf) for _ in range(200)][-1] == (1, 0)


def test_grows_back_to_a_lasting_limit_after_a_deeper_shortage():
    planner, shape = new_planner(), (256, 1)
    for limit in [64] * 300 + [8] * 5:
        step(planner, shape, limit)
    assert [step(planner, shape, 64) for _ in range(200)][-1][0] == 4


def test_small_batches_run_whole_and_large_ones_are_split_in_advance():
    planner = new_planner()
    assert step(planner, (16, 100), 800) == (2, 1)
    assert step(planner, (16, 20), 800) == (1, 0)
    assert step(planner, (16, 400), 800) == (8, 0)


@pytest.mark.parametrize("seed", range(5))
def test_long_tailed_lengths_without_a_probe(seed):
    rng, planner = random.Random(seed), new_planner()
    lengths = [min(1000, max(8, int(rng.lognormvariate(4, 0.8)))) for _ in range(300)]
    steps = [step(planner, (32, length), 2000) for length in lengths]
    fewest = sum(math.ceil(32 / (2000 // length)) for length in lengths)
    assert sum(parts for parts, _ in steps) <= 1.25 * fewest
    assert sum(retries > 0 for _, retries in steps) < 6


def batch_of(*shape):
    return BatchReader(None, 1).read(torch.empty(shape))


def test_never_goes_under_the_probes_split():
    learned, batch = LearnedSplit(), batch_of(64, 1)
    learned.note(batch, Split(16), failed=Split(8))
    splits = []
    while learned.fails < math.inf and len(splits) < 200:
        learned.note(batch, split := learned.after_shortage(batch, fewest=10), None)
        splits.append(split.parts)
    assert min(splits) == splits[-1] == 10


def test_checkpointing_is_for_large_samples_and_ends_with_the_shortage():
    learned, batch = LearnedSplit(), batch_of(4, 100)
    learned.note(batch, Split(4, saving=9), failed=Split(4))
    assert not learned.after_shortage(batch_of(4, 10), fewest=1).saving
    splits = []
    while learned.fails < math.inf and len(splits) < 200:
        splits.append(learned.after_shortage(batch, fewest=1))
        learned.note(batch, splits[-1], None)
    assert (splits[0], splits[-1].saving, learned.fails) == (Split(4, 9), 0, math.inf)

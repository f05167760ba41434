"""No sample counts twice: ranks whose data overlap are refused, and padding is left out."""

import random

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

from autoaccum import Accumulator
from tests.distributed.processes import on_ranks
from tests.distributed.support import everyones, spread
from tests.distributed.test_trainer import batches_seen, trainer_for
from tests.support import Toy


def numbered(count, start=0):
    return TensorDataset(torch.arange(start, start + count).double(), torch.arange(count) % 3)


def mean(model, batch):
    return model(batch[0]).mean()


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def assert_refused(loader, message, **options):
    model = Toy()
    with pytest.raises(ValueError, match=message):
        trainer_for(model, loader, compute_loss=mean, **options).fit()
    assert model.w == 1


def trained_on(loader, **options):
    own = batches_seen(loader, **options)[0]
    return sorted(int(value) for values in everyones(own) for value in values)


class Subclass(DataLoader):
    def __iter__(self):
        return super().__iter__()


@on_ranks(2)
def test_an_unseeded_split_is_refused_and_a_seeded_one_leaks_nothing(rank, size):
    data = numbered(40)
    train, held_out = random_split(data, [24, 16], seeded(rank))
    for loader in (
        DataLoader(train, 4, shuffle=True),
        DataLoader(Subset(train, range(20)), 4, num_workers=1),
        DataLoader(train, 4, sampler=DistributedSampler(train)),
        DataLoader(data, 4, sampler=SubsetRandomSampler(train.indices)),
        Subclass(train, 4),
    ):
        assert_refused(loader, r"share \d+ indices.*Seed the split")
    assert_refused(DataLoader(train, 4), "Seed the split", share_batches=True)
    assert_refused(DataLoader(data, 4), "Seed the split", eval_dataloader=DataLoader(held_out, 4))
    assert len(trained_on(DataLoader(train, 4), share_batches=False)) == 48
    train, _ = random_split(data, [24, 16], seeded(0))
    for sampler in (None, DistributedSampler(train)):
        assert trained_on(DataLoader(train, 4, sampler=sampler)) == sorted(train.indices)


@on_ranks(2)
def test_the_whole_data_set_in_an_order_for_each_rank_is_refused(rank, size):
    for kind in (DataLoader, Subclass):
        assert_refused(kind(numbered(16), 4, True, generator=seeded(rank)), "order of its own")


@on_ranks(2)
def test_shards_run_also_if_they_are_padded_or_have_the_same_indices(rank, size):
    data, own = numbered(15), numbered(16, start=16 * rank)
    assert trained_on(DataLoader(Subset(data, range(rank, 15, 2)), 4)) == list(range(15))
    padded = Subset(data, list(DistributedSampler(data, shuffle=False)))
    assert trained_on(DataLoader(padded, 4)) == [0, *range(15)]
    assert trained_on(DataLoader(own, 4, shuffle=True)) == list(range(32))
    assert len(set(trained_on(DataLoader(random_split(own, [12, 4], seeded(rank))[0], 4)))) == 24


class Augmenting(IterableDataset):
    def __init__(self, numbers, label):
        self.numbers, self.label, self.noise = numbers, label, random.SystemRandom()

    def __iter__(self):
        return ((number + self.noise.random() / 2, self.label(number)) for number in self.numbers)


@on_ranks(2)
def test_a_stream_that_augments_with_its_own_generator_is_refused(rank, size):
    stream = Augmenting(range(24), lambda number: random.Random(number).randrange(2))
    for batch_size in (1, 4, 24):
        assert_refused(DataLoader(stream, batch_size), "equal labels.*share_batches=True")
    assert trained_on(DataLoader(stream, 4), share_batches=True) == list(range(24))


@on_ranks(2)
def test_a_sharded_stream_loses_no_batch_to_labels_that_are_alike(rank, size):
    for label in (
        lambda number: torch.arange(5),  # Positions.
        lambda number: number // 2 % 8,  # Places in a batch.
        lambda number: number // 16,  # Sorted by class.
        lambda number: number // 2 % 3 if number < 32 else number,  # Equal at first, by chance.
    ):
        loader = DataLoader(Augmenting(range(rank, 48, 2), label), 8)
        assert trained_on(loader) == list(range(48))


@on_ranks(3)
def test_evaluation_leaves_a_distributed_samplers_padding_out(rank, size):
    trainer = trainer_for(Toy(), [], compute_loss=mean, metrics={"n": lambda x, _: len(x)})
    accumulator = Accumulator(spread(Toy(), "ddp"), mean)
    for count, batch_size, shuffle in ((7, 2, True), (8, 4, False), (6, 2, True), (1, 1, False)):
        data = numbered(count)
        loader = DataLoader(data, batch_size, sampler=DistributedSampler(data, shuffle=shuffle))
        assert trainer.evaluate(loader) == {"loss": pytest.approx((count - 1) / 2), "n": count}
        assert accumulator.evaluate(loader).samples == count
    batches = list(DataLoader(numbered(8), 2))
    loader = DataLoader(batches, None, sampler=DistributedSampler(batches))
    assert trainer.evaluate(loader) == {"loss": pytest.approx(3.5), "n": 8}

"""A loader with a state of its own resumes there, and does not read its epoch again."""

import signal

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, TensorDataset

from autoaccum import Checkpoints
from tests.trainer.runs import Augmented, noisy_run, outcome
from tests.trainer.test_resume import assert_resumes_from_every_step, own
from tests.trainer.test_signals import Tripwire

torchdata = pytest.importorskip("torchdata.stateful_dataloader")
Loader = torchdata.StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

WORKERS = {"num_workers": 1, "multiprocessing_context": "fork"}


class Rotating(IterableDataset):
    """Starts each epoch elsewhere, which only its state can tell."""

    def __init__(self, data):
        self.data, self.read = TensorDataset(*data), 0

    def __iter__(self):
        while (self.read + 1) % 23:
            self.read += 1
            yield self.data[self.read % 22]
        self.read += 1

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


class ByHand:
    """Draws its order when first asked, and hands out a state that it goes on changing."""

    def __init__(self, data, extra=None):
        self.data, self.first, self.state = data, 0, {"next": np.zeros(1, int), "extra": extra}

    def __iter__(self):
        first, self.first = self.first, 0
        for index, rows in list(enumerate(torch.randperm(22).split(6)))[first:]:
            self.state["next"][0] = index + 1
            yield self.data[0][rows], self.data[1][rows]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.first = state["next"].item()


def distributed(data):
    sampler = torchdata.sampler.StatefulDistributedSampler(data[0], num_replicas=1, rank=0)
    return Loader(Augmented(*data), 8, sampler=sampler)


LOADERS = {
    "shuffled": lambda data: Loader(Augmented(*data), 8, shuffle=True),
    "own generator": lambda data: Loader(Augmented(*data), 8, shuffle=True, generator=own()),
    "stateless sampler": lambda data: Loader(
        Augmented(*data), batch_sampler=BatchSampler(RandomSampler(data[0]), 8, False)
    ),
    "set_epoch": distributed,
    "stream": lambda data: Loader(Rotating(data), 8),
    "by hand": ByHand,
}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_resumed_run_is_bit_identical(tmp_path, loader):
    assert_resumes_from_every_step(tmp_path, lambda **more: noisy_run(LOADERS[loader], **more))


@pytest.mark.parametrize("batches", [2, "all"])
def test_a_resumed_run_is_bit_identical_with_several_batches_a_step(tmp_path, batches):
    options = {"loader": LOADERS["stream"], "batches_per_step": batches}
    assert_resumes_from_every_step(tmp_path, lambda **more: noisy_run(**options, **more))


@pytest.mark.parametrize(("persistent", "stateless"), [(False, False), (True, False), (True, True)])
def test_a_resumed_run_is_bit_identical_with_workers(tmp_path, persistent, stateless):
    def loader(data):
        order = {"sampler": RandomSampler(data[0])} if stateless else {"shuffle": True}
        return Loader(TensorDataset(*data), 8, persistent_workers=persistent, **order, **WORKERS)

    assert_resumes_from_every_step(tmp_path, lambda **more: noisy_run(loader, **more), (3, 5))


def counted_run(folder, duration, count=0, action=None, **options):
    def loader(data):
        dataset.tensors = data
        return Loader(dataset, shuffle=True, **{"batch_size": 2} | options.pop("loader", {}))

    dataset = Tripwire()
    dataset.count, dataset.action = count, action
    given = {name: value for name, value in options.items() if name != "loader"}
    checkpoints = Checkpoints(folder)
    return noisy_run(loader, max_duration=duration, checkpoints=checkpoints, **given), dataset


@pytest.mark.parametrize("steps", [9, 11, 20])
def test_only_one_batch_is_read_again(tmp_path, steps):
    counted_run(tmp_path, f"{steps}ba")[0].fit()
    trainer, dataset = counted_run(tmp_path, f"{steps + 1}ba")
    trainer.fit(resume=True)
    assert dataset.count == -4


@pytest.mark.parametrize("batches", [2, "all"])
def test_batches_of_a_step_that_was_cut_short_are_not_lost(tmp_path, batches):
    def die():
        signal.raise_signal(signal.SIGINT)
        raise RuntimeError("The worker was killed.")

    broken, _ = counted_run(tmp_path / "broken", 3, 22 + 11, die, batches_per_step=batches)
    with pytest.raises(KeyboardInterrupt):
        broken.fit()
    broken.fit(resume=True)
    whole, _ = counted_run(tmp_path / "whole", 3, batches_per_step=batches)
    whole.fit()
    assert outcome(broken) == outcome(whole)


def test_another_number_of_workers_reads_the_epoch_again(tmp_path):
    counted_run(tmp_path, "4ba")[0].fit()
    assert len(counted_run(tmp_path, 1, loader=WORKERS)[0].fit(resume=True).steps) == 11


def test_a_state_that_needs_pickled_code_is_left_out_with_a_warning(tmp_path, caplog):
    def build(**more):
        return noisy_run(lambda data: ByHand(data, tmp_path), **more)

    assert_resumes_from_every_step(tmp_path, build, (3,))
    assert "will read its epoch again" in caplog.text and "plain Python values" in caplog.text

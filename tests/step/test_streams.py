import weakref

import pytest
import torch

from autoaccum import Accumulator
from tests.support import (
    KIB,
    MIB,
    NO_PROBE,
    Toy,
    assert_matches,
    classification,
    cross_entropy,
    each_device,
    mlp,
    numbers,
    scaled,
    scaled_limit,
    toy_loss,
    unsplit,
)

device = each_device()


def test_a_real_oom_in_a_late_batch_keeps_the_earlier_ones():
    model, (x, y) = mlp(hidden=scaled(512)), classification(330)
    expected = unsplit(model, cross_entropy, (x, y))
    batches = zip(x.split([10, 15, 300, 5]), y.split([10, 15, 300, 5]), strict=True)
    limit = scaled_limit(1400 * KIB)  # Midway between what a half and a quarter need.
    report = Accumulator(model, grad_accum=NO_PROBE, memory_limit=limit).backward_all(batches)
    assert_matches(report, model, expected)
    assert (report.samples, report.grad_accum, report.retries) == (330, 4, 2)


def test_memory_does_not_grow_with_the_number_of_batches():
    def peak(count):
        seen, most_alive = [], 0

        def batches():
            nonlocal most_alive
            for _ in range(count):
                batch = classification(8)
                seen.append(weakref.ref(batch[0]))
                most_alive = max(most_alive, sum(ref() is not None for ref in seen))
                yield batch

        report = Accumulator(mlp(), memory_limit=scaled_limit(8 * MIB)).backward_all(batches())
        return report.peak_memory, most_alive

    assert peak(4) == peak(40)


def test_an_error_in_a_late_batch_rolls_back_all_of_them(device):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Dropout()).to(device)
    rng_state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    state = rng_state()
    with pytest.raises(RuntimeError):
        Accumulator(model, toy_loss).backward_all([torch.ones(4, 1), torch.ones(4, 2)])
    assert model[0].weight.grad is None
    assert model[0].num_batches_tracked == 0
    assert torch.equal(rng_state(), state)


def test_no_batches_is_an_error():
    with pytest.raises(ValueError, match="no batches"):
        Accumulator(Toy(), toy_loss).backward_all(iter([]))


def test_a_data_set_of_one_sample_is_neither_copied_nor_dropped():
    model = Toy()
    report = Accumulator(model, toy_loss, grad_accum=8).backward_all(iter([numbers(7, 7)]))
    assert (report.samples, report.grad_accum, model.w.grad) == (1, 1, 7)

"""An iterator of batches is read once, in flat memory, and is exact or refused."""

import weakref

import pytest
import torch

from autoaccum import Accumulator
from tests.loss.losses import (
    LOSSES,
    assert_step_is_exact,
    contrastive,
    entropy,
    in_batches,
    refused,
    sequences,
)
from tests.support import (
    KIB,
    MIB,
    NO_PROBE,
    Toy,
    assert_matches,
    cap,
    classification,
    cross_entropy,
    each_device,
    gradient,
    mlp,
    numbers,
    on_device,
    relative_error,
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


@pytest.mark.parametrize("container", [list, iter])
def test_an_error_in_a_late_batch_rolls_back_all_of_them(container, device):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Dropout()).to(device)
    rng_state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    state = rng_state()
    with pytest.raises(RuntimeError):
        Accumulator(model, toy_loss).backward_all(container([torch.ones(4, 1), torch.ones(4, 2)]))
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


class Loader:
    """It could be read again, and notes what is read."""

    def __init__(self, batches):
        self.batches, self.read = batches, []

    def __iter__(self):
        for index, batch in enumerate(self.batches):
            self.read.append(index)
            yield batch


@pytest.mark.parametrize("name", ["ignored labels", "different counts", "masked mean, python"])
def test_a_loader_is_read_once_whatever_is_retried(name):
    model, loss, batch = mlp(), LOSSES[name], sequences(15)
    expected, loader = unsplit(model, loss, batch), Loader(in_batches(batch, 2, 9, 4))
    cap(model[0], 4, "backward")
    report = Accumulator(model, loss, grad_accum=NO_PROBE).backward_all(loader)
    assert_matches(report, model, expected)
    assert report.retries
    assert loader.read == [0, 1, 2]


@pytest.mark.parametrize("late", [False, True], ids=["at once", "at the last batch"])
def test_a_refusal_changes_nothing(late, device):
    def loss(model, batch):
        return contrastive(model, batch) if batch["coupled"] else entropy(model, batch)

    def state():
        rng = torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()
        return [gradient(model), rng, *(buffer.clone() for buffer in model.buffers())]

    model = mlp(between=[torch.nn.Dropout()])
    torch.nn.utils.parametrizations.spectral_norm(model[0])  # Each call moves its buffers.
    accumulator, batches = Accumulator(model, loss), in_batches(sequences(12), 4, 4, 4)
    accumulator.backward(batches[0] | {"coupled": False})
    before, learned = state(), accumulator.state_dict()["training"]["mode"]
    with refused("A stream is read once"):
        flags = not late, not late, True
        accumulator.backward_all(b | {"coupled": c} for b, c in zip(batches, flags, strict=True))
    assert all(map(torch.equal, state(), before))
    assert accumulator.state_dict()["training"]["mode"] == learned


def test_a_generator_of_one_batch_may_run_whole():
    model, batch = mlp(), sequences(12)
    accumulator = Accumulator(model, contrastive, grad_accum=3)
    for _ in range(2):
        report = assert_step_is_exact(accumulator, model, contrastive, batch, iter([batch]))
        assert (report.whole_loss, report.grad_accum, report.samples) == (True, 3, 12)


@pytest.mark.parametrize("grad_accum", [1, 2])
def test_a_weight_outside_the_model_may_lie_under_any_one_sum(grad_accum):
    def loss(model, batch):
        outputs = model(batch[0])
        return outputs.square().mean() + (outputs * scale).abs().sum() / 100

    model, batch = mlp(), classification(8)
    scale = on_device(torch.ones((), dtype=torch.float64)).requires_grad_()
    (expected,) = torch.autograd.grad(loss(model, on_device(batch)), scale)
    accumulator = Accumulator(model, loss, grad_accum=grad_accum)
    for _ in range(3):
        scale.grad = None
        accumulator.backward_all(zip(*(field.split(4) for field in batch), strict=True))
        assert relative_error(scale.grad, expected) < 1e-9

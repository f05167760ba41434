"""A loss with many terms gives the unsplit gradient over several batches."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from autoaccum import Accumulator, Auto, Loss
from tests.step.test_transaction import FailOnce
from tests.support import (
    assert_matches,
    each_device,
    gradient,
    mlp,
    on_device,
    relative_error,
    unsplit,
)

device = each_device()

STEPS = 6


def sequences(samples):
    """The first four samples have every label, so the counts part only in a later batch."""
    x, y = torch.randn(samples, STEPS, 4, dtype=torch.float64), torch.randint(3, (samples, STEPS))
    for step in range(1, STEPS):
        y[4 + step :: 2, step] = -100
    return x, y


def in_batches(batch, sizes=4):
    return zip(*(tensor.split(sizes) for tensor in batch), strict=True)


def per_step(term):
    def loss(model, batch):
        outputs = model(batch[0])
        return sum(term(outputs[:, t], batch[1][:, t]) for t in range(STEPS)) / STEPS

    return loss


mse = per_step(lambda out, y: functional.mse_loss(out, y[:, None].expand_as(out).double() / 100))
entropy = per_step(functional.cross_entropy)
selected = per_step(lambda out, y: out[y >= 0].square().mean())
masked = per_step(lambda out, y: (out[:, 0].square() * (y >= 0)).sum() / (y >= 0).sum())
summed = per_step(lambda out, y: functional.cross_entropy(out, y, reduction="sum"))


def declared(model, batch):
    pairs = zip(model(batch[0]).unbind(1), batch[1].unbind(1), strict=True)
    entropies = ((functional.cross_entropy(out, y, reduction="sum"), y) for out, y in pairs)
    return [Loss(total / STEPS, (y >= 0).sum()) for total, y in entropies]


def run(model, loss, batches, grad_accum=2):
    return Accumulator(model, loss, grad_accum=grad_accum).backward_all(batches)


def sums_beside_means(model, batch):
    return mse(model, batch) + summed(model, batch)


@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize("loss", [entropy, selected, masked, declared, sums_beside_means])
def test_each_term_is_divided_by_its_own_count(loss, container):
    model, batch = mlp(), sequences(12)
    report = run(model, loss, container(in_batches(batch)))
    assert_matches(report, model, unsplit(model, entropy if loss is declared else loss, batch))
    assert report.samples == 12


def test_a_step_without_any_label_adds_nothing():
    model, batch = mlp(), sequences(12)
    batch[1][:, -1] = -100
    run(model, entropy, in_batches(batch))
    assert relative_error(gradient(model), unsplit(model, entropy, batch)[1]) < 1e-9


def test_inputs_get_their_own_gradients():
    model, (x, y) = mlp(), sequences(12)
    expected = torch.autograd.grad(entropy(model, on_device((x.requires_grad_(), y))), x)[0]
    batches = [(rows.detach().requires_grad_(), labels) for rows, labels in in_batches((x, y))]
    run(model, entropy, batches)
    assert relative_error(torch.cat([rows.grad for rows, _ in batches]), expected) < 1e-9


def test_a_loader_may_fill_the_same_memory_again():
    def batches():
        buffers = on_device(sequences(4))
        for part in in_batches(batch):
            yield tuple(buffer.copy_(t) for buffer, t in zip(buffers, part, strict=True))

    model, batch = mlp(), sequences(12)
    assert_matches(run(model, entropy, batches()), model, unsplit(model, entropy, batch))


def test_a_loss_may_change_its_batch_in_place():
    def loss(model, batch):
        return entropy(model, (batch[0].mul_(2), batch[1]))

    model, (x, y) = mlp(), sequences(12)
    expected = unsplit(model, entropy, (x * 2, y))
    batches = (on_device((rows.clone(), labels)) for rows, labels in in_batches((x, y)))
    assert_matches(run(model, loss, batches, 1), model, expected)


@pytest.mark.filterwarnings("ignore:BatchNorm")
def test_dropout_buffers_and_outputs_are_those_of_a_plain_loop():
    def batches():
        torch.manual_seed(1)
        for x, y in in_batches(batch):
            yield on_device((x + torch.rand_like(x), y))

    model, batch = mlp(between=[nn.BatchNorm1d(STEPS), nn.Dropout()]), sequences(12)
    twin = copy.deepcopy(model)
    outputs = torch.cat([twin(x) for x, _ in batches()])
    entropy(lambda _: outputs, on_device(batch)).backward()
    following = torch.rand(1), torch.rand(1, device=outputs.device)
    accumulator = Accumulator(model, lambda m, b: (entropy(m, b), b[1]), grad_accum=1)
    assert torch.equal(accumulator.backward_all(batches()).outputs.cpu(), batch[1])
    assert relative_error(gradient(model), gradient(twin)) < 1e-9
    assert all(map(torch.equal, model.buffers(), twin.buffers()))
    assert all(torch.equal(torch.rand_like(number), number) for number in following)


def test_an_oom_at_any_allocation_is_retried_or_cured():
    model, batch = mlp(), sequences(8)
    expected, batches = unsplit(model, entropy, batch), list(in_batches(batch))
    learner = Accumulator(model, declared, grad_accum=Auto(probe=False))
    learner.backward_all(batches)
    for number in itertools.count(step=7):
        model.zero_grad()
        accumulator = Accumulator(model, declared, grad_accum=Auto(probe=False))
        accumulator.load_state_dict(learner.state_dict())
        with FailOnce(number) as failure:
            report = accumulator.backward_all(batches)
        assert_matches(report, model, expected)
        if failure.left >= 0:
            break

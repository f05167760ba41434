"""Every kind of loss and step gives one process's result, however the samples are shared out."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from autoaccum import Accumulator, Loss, TwoStage
from tests.distributed.processes import on_ranks
from tests.distributed.support import (
    Tagger,
    assert_joined,
    both_kinds,
    everyones,
    share,
    spread,
    text,
    whole_gradient,
)
from tests.support import (
    NO_PROBE,
    cap,
    classification,
    cross_entropy,
    mlp,
    relative_error,
    unsplit,
)


def summed(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")


def sum_over_length(model, batch):
    return summed(model, batch) / len(batch[0])


def masked_mean(model, batch):
    mask = batch[1] >= 0
    return (model(batch[0])[:, 0].square() * mask).sum() / mask.sum()


def two_counts(model, batch):
    logits = model(batch[0])
    return functional.cross_entropy(logits, batch[1]) + 0.3 * logits.square().mean()


def declared(model, batch):
    logits = model(batch[0])
    total = functional.cross_entropy(logits, batch[1], reduction="sum")
    return [Loss(total, (batch[1] >= 0).sum()), Loss(0.3 * logits.square().sum(), logits.numel())]


def with_penalty(model, batch):
    return cross_entropy(model, batch) + 0.01 * sum(p.square().sum() for p in model.parameters())


def expectation(plain, loss, batch):
    return unsplit(plain, two_counts if loss is declared else loss, batch)


def losses_for(kind):
    common = [cross_entropy, summed, sum_over_length, masked_mean, two_counts, declared]
    return common + [with_penalty] * (kind == "ddp")  # FSDP2 has no whole parameters to add up.


@both_kinds
@on_ranks(2)
def test_each_kind_of_loss_gives_the_joined_gradient(rank, size, kind):
    plain, batch = Tagger(blocks=1), text(7)
    model = spread(plain, kind)
    if rank == 0:
        cap(model, 3, "backward")
    for loss in losses_for(kind):
        accumulator = Accumulator(model, loss, grad_accum=NO_PROBE)
        for sizes in ([6, 1], [2, 5]):
            model.zero_grad()
            report = accumulator.backward(share(batch, sizes, rank))
            assert_joined(report, model, expectation(plain, loss, batch))


@both_kinds
@on_ranks(2)
def test_named_losses_are_those_of_the_joined_batch(rank, size, kind):
    def named(model, batch):
        logits, mask = model(batch[0]), batch[1] >= 0
        entropy = functional.cross_entropy(logits, batch[1])
        accuracy = (logits.argmax(1) == batch[1]).sum().double() / mask.sum()
        masked = (logits[:, 0].square() * mask).sum() / mask.sum()
        return {"loss": entropy, "accuracy": accuracy, "size": logits.mean(), "masked": masked}

    plain, batch = Tagger(blocks=1), text(7)
    expected = {name: value.item() for name, value in named(plain, batch).items()}
    accumulator = Accumulator(spread(plain, kind), named, grad_accum=2)
    for sizes in ([5, 2], [2, 5]):
        own = share(batch, sizes, rank)
        for report in accumulator.backward(own), accumulator.evaluate([own]):
            got = {name: value.item() for name, value in report.losses.items()}
            assert got == pytest.approx(expected)


@both_kinds
@on_ranks(2)
def test_a_rank_may_have_nothing_to_count(rank, size, kind):
    plain, batch = Tagger(blocks=1), text(5)
    batch[1][:2] = -100
    model = spread(plain, kind)
    for loss in (cross_entropy, masked_mean, two_counts):
        model.zero_grad()
        report = Accumulator(model, loss).backward(share(batch, [2, 3], rank))
        assert_joined(report, model, unsplit(plain, loss, batch))


@both_kinds
@pytest.mark.parametrize("loss", [cross_entropy, summed, two_counts])
@on_ranks(3)
def test_ranks_may_have_uneven_numbers_of_batches_or_none(rank, size, kind, loss):
    plain, batch = Tagger(blocks=1), text(10)
    expected, model = unsplit(plain, loss, batch), spread(plain, kind)
    pieces = [share(batch, [2, 3, 4, 1], index) for index in range(4)]
    if rank == 2:
        cap(model, 3)
    accumulator = Accumulator(model, loss, grad_accum=NO_PROBE)
    report = accumulator.backward_all(iter([[], pieces[:1], pieces[1:]][rank]))
    assert_joined(report, model, expected)
    assert report.samples == 10

    model.zero_grad()
    assert_joined(accumulator.backward_all([batch] if rank == 1 else []), model, expected)

    model.zero_grad()
    assert accumulator.backward_all([]).samples == 0
    assert all(parameter.grad is None for parameter in model.parameters())

    report = accumulator.evaluate([[], pieces[:1], pieces[1:]][rank])
    assert report.samples == 10
    assert relative_error(report.loss, expected[0]) <= 1e-9


@both_kinds
@on_ranks(2)
def test_a_forward_pass_between_steps_changes_nothing(rank, size, kind):
    plain, batch = Tagger(blocks=1), text(7)
    expected, model = unsplit(plain, cross_entropy, batch), spread(plain, kind)
    own, accumulator = share(batch, [3, 4], rank), Accumulator(model, grad_accum=2)
    for between in (lambda: accumulator.predict(own), lambda: model(own[0])):
        model.zero_grad()
        with torch.no_grad():
            between()
        assert_joined(accumulator.backward(own), model, expected)


@both_kinds
@on_ranks(2)
def test_extra_outputs_are_those_of_the_ranks_own_samples(rank, size, kind):
    own = share(text(6), [1, 5], rank)
    model = spread(Tagger(blocks=1), kind)
    cap(model, 2)
    accumulator = Accumulator(model, lambda m, b: (cross_entropy(m, b), b[0]), grad_accum=NO_PROBE)
    assert torch.equal(accumulator.backward(own).outputs, own[0])


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = mlp(), mlp()
        self.temperature = nn.Parameter(torch.tensor(0.7, dtype=torch.float64))

    def forward(self, left, right):
        return self.left(left), self.right(right)


def contrastive(model, encoded):
    scores = encoded[0] @ encoded[1].T / getattr(model, "module", model).temperature
    return functional.cross_entropy(scores, torch.arange(len(scores)))


@on_ranks(3)
def test_two_stage_takes_its_negatives_from_all_ranks(rank, size):
    plain, batch = Towers(), tuple(torch.randn(2, 9, 4, dtype=torch.float64))
    stages = TwoStage(lambda model, batch: model(*batch), contrastive)
    expected, model = unsplit(plain, stages, batch), spread(plain, "ddp")
    if rank == 1:
        cap(model.module.right, 2, "backward")
    accumulator = Accumulator(model, stages, grad_accum=NO_PROBE)
    for sizes in ([3, 5, 1], [0, 7, 2]):
        model.zero_grad()
        own = [share(batch, sizes, rank)] if sizes[rank] else []
        assert_joined(accumulator.backward_all(own), model, expected)
        assert relative_error(accumulator.evaluate(own).loss, expected[0]) <= 1e-9


@both_kinds
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@on_ranks(2)
def test_mixed_precision_gives_the_joined_gradient_to_rounding(rank, size, kind, precision):
    plain, batch = Tagger(blocks=1).float(), text(9)
    model = spread(plain, kind)
    scaler = torch.amp.GradScaler("cpu", 1024.0) if precision == "fp16" else None
    if rank == 1:
        cap(model, 3, "backward")
    accumulator = Accumulator(model, grad_accum=NO_PROBE, precision=precision, scaler=scaler)
    report = accumulator.backward(share(batch, [2, 7], rank))
    loss, gradient = unsplit(plain, cross_entropy, batch)
    assert_joined(report, model, (loss, gradient * (1024 if scaler else 1)), 2e-2)
    assert scaler is None or scaler.get_scale() == 1024


@on_ranks(2)
def test_grouped_batchnorm_gives_one_processs_gradient_and_equal_buffers(rank, size):
    plain, batch = mlp(between=[nn.BatchNorm1d(8)]), classification(12)
    model, alone = spread(plain, "ddp"), copy.deepcopy(plain)
    Accumulator(model, batchnorm_group=4).backward(share(batch, [8, 4], rank))
    functional.cross_entropy(torch.cat([alone(x) for x in batch[0].split(4)]), batch[1]).backward()
    assert relative_error(whole_gradient(model), whole_gradient(alone)) <= 1e-9
    first, second = everyones(model.module[1].running_mean)
    assert torch.equal(first, second)
    assert first.any()

"""What a steady DDP step exchanges, and that it is still right when a rank breaks the pattern."""

import copy
import itertools
import signal
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from autoaccum import Accumulator, Auto, JsonLinesLogger, Loss, Trainer
from tests.distributed.processes import on_ranks
from tests.distributed.support import (
    Tagger,
    adamw,
    assert_joined,
    assert_same_weights,
    everyones,
    plain_training,
    share,
    spread,
    text,
    whole_gradient,
)
from tests.step.test_transaction import FailOnce
from tests.support import NO_PROBE, cap, cross_entropy, unsplit


def squares(model, batch):
    return model(batch[0]).square().mean()


def masked_mean(model, batch):
    mask = (batch[1] >= 0).double()
    return (model(batch[0]).square().sum(1) * mask).sum() / mask.sum()


def declared(model, batch):
    total = functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")
    return Loss(total, (batch[1] >= 0).sum())


def two_means(model, batch):
    outputs = model(batch[0])
    return outputs.square().mean() + outputs.abs().sum(1).mean()


def steady(model, own, loss=None, grad_accum=NO_PROBE):
    accumulator = Accumulator(model, loss, grad_accum=grad_accum)
    for _ in range(4):  # The next check is at the sixteenth step.
        accumulator.backward(own)
    model.zero_grad()
    return accumulator


def collectives_in(work):
    """Its result and its collectives, as torch's profiler counts them. Nothing may be pickled."""
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        mock.patch.object(dist, "all_gather_object", side_effect=AssertionError("It pickles.")),
    ):
        result = work()
    return result, Counter(e.name for e in profile.events() if e.name.startswith("gloo:"))


@on_ranks(2, 3)
def test_a_steady_step_makes_three_collectives_beside_the_gradients(rank, size):
    losses = (cross_entropy, squares, masked_mean, declared, two_means)
    for loss, parts in itertools.product(losses, (1, 2 + rank)):
        plain, sizes = Tagger(), [4, 6, 5][:size]
        batch, model = text(sum(sizes)), spread(plain, "ddp")
        own = share(batch, sizes, rank)
        accumulator = steady(model, own, loss, parts)
        report, made = collectives_in(lambda: accumulator.backward(own))  # noqa: B023
        assert made == {"gloo:all_gather": 2, "gloo:all_reduce": 2}, (loss, parts)
        assert report.samples == sum(sizes)
        reference = cross_entropy if loss is declared else loss
        assert_joined(report, model, unsplit(plain, reference, batch))


@on_ranks(2)
def test_the_trainer_adds_a_vote_only_for_a_callback_that_may_stop_it(rank, size, tmp_path):
    def made_by(steps, callbacks):
        model = Tagger()
        options = {"device": "cpu", "share_batches": False, "progress": False}
        trainer = Trainer(
            model, [text(4)] * steps, optimizers=adamw(model), callbacks=callbacks, **options
        )
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            trainer.fit()
        return sum(event.name.startswith("gloo:") for event in profile.events())

    on_one_rank = [lambda report: None] * rank
    for callbacks, each in ((JsonLinesLogger(tmp_path / "log"), 4), (on_one_rank, 5)):
        assert made_by(14, callbacks) - made_by(10, callbacks) == 4 * each


@pytest.mark.parametrize(
    ("batches", "in_place"),
    [([1, 0, 1], False), ([1, 1, 2], False), ([0, 2, 1], False), ([0, 0, 1], True)],
    ids=str,
)
@on_ranks(3)
def test_a_rank_may_have_more_or_fewer_batches(rank, size, batches, in_place):
    def loss(model, batch):
        if in_place:  # A second run would need the original.
            batch[0].add_(1).remainder_(7)
        return cross_entropy(model, batch)

    plain, batch = Tagger(), text(2 * sum(batches))
    model = spread(plain, "ddp")
    accumulator = steady(model, text(2), loss)
    before = accumulator.backward(text(2)) and whole_gradient(model)
    parts = [tuple(map(torch.clone, share(batch, 2, index))) for index in range(sum(batches))]
    report = accumulator.backward_all(parts[sum(batches[:rank]) :][: batches[rank]])
    expected, gradient = unsplit(plain, loss, batch)
    assert_joined(report, model, (expected, gradient + before))
    assert report.retries == 0


@on_ranks(2)
def test_an_oom_in_a_steady_step_is_retried_also_beside_a_rank_without_data(rank, size):
    plain, batch = Tagger(), text(8)
    for other_has_data in (True, False):
        model, own = spread(plain, "ddp"), share(batch, 4, rank)
        accumulator = steady(model, own)
        with cap(model.module.head, 9 if rank else 2):
            report = accumulator.backward_all([own] * (other_has_data or not rank))
        seen = batch if other_has_data else share(batch, 4, 0)
        assert_joined(report, model, unsplit(plain, cross_entropy, seen))
        assert report.retries == 1 - rank


@on_ranks(2)
def test_an_oom_at_any_allocation_before_the_reducer_hangs_no_rank(rank, size):
    plain, batch = Tagger(blocks=0), text(6)
    model, own = spread(plain, "ddp"), share(batch, [2, 4], rank)
    expected, setting = unsplit(plain, cross_entropy, batch), Auto(False, max_microbatch_size=4)
    state = steady(model, own, grad_accum=setting).state_dict()
    for number in itertools.count():
        accumulator = Accumulator(model, grad_accum=setting)
        accumulator.load_state_dict(state)
        accumulator.backward(own)
        model.zero_grad()
        reduce, failure = accumulator.strategy.reduce, FailOnce(number if rank else -1)

        def unfailing(reduce=reduce, failure=failure):
            left, failure.left = failure.left, -1
            reduce()
            failure.left = left

        with mock.patch.object(accumulator.strategy, "reduce", unfailing), failure:
            report = accumulator.backward(own)
        assert_joined(report, model, expected)
        if everyones(failure.left)[1] >= 0:
            break
    assert number > 15


@on_ranks(2)
def test_loaders_of_unequal_lengths_train_as_one(rank, size):
    model, batches = Tagger(), [text(4) for _ in range(7)]
    # Both ranks have data for five steps of each epoch, and then only the first.
    own = [share(batch, 2, rank) for batch in batches[:5]] + batches[5:] * (1 - rank)
    reference = plain_training(copy.deepcopy(model), batches, epochs=2)
    options = {"device": "cpu", "share_batches": False, "progress": False, "max_duration": "2ep"}
    history = Trainer(model, own, optimizers=adamw(model), **options).fit()
    assert [step.samples for step in history.steps] == [4] * 14
    assert_same_weights(model, reference)


@on_ranks(2)
def test_a_signal_to_one_rank_travels_with_the_steps_vote(rank, size):
    def loss(model, batch):
        if rank and trainer.step == 5:
            signal.raise_signal(signal.SIGTERM)
        return cross_entropy(model, batch)

    model = Tagger()
    options = {"device": "cpu", "share_batches": False, "progress": False, "compute_loss": loss}
    trainer = Trainer(model, [text(2)] * 20, optimizers=adamw(model), **options)
    with pytest.raises(SystemExit):
        trainer.fit()
    assert trainer.step == 6


@on_ranks(2)
def test_outputs_that_one_rank_cannot_join_fail_the_same_step_on_all(rank, size):
    def loss(model, batch):
        extra = [0.0] * (len(batch[0]) if is_broken and rank else 1)
        return cross_entropy(model, batch), tuple(extra)

    is_broken, model, own = False, spread(Tagger(), "ddp"), text(3)
    accumulator, is_broken = steady(model, own, loss, grad_accum=2), True
    with pytest.raises(ValueError if rank else RuntimeError, match="zip"):
        accumulator.backward(own)
    assert all(parameter.grad is None for parameter in model.parameters())

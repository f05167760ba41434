"""Any ranks may run out of memory anywhere, and the gradient is still one process's."""

import itertools
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autoaccum import Accumulator, memory_limit
from autoaccum.accumulate import Train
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
    Toy,
    cap,
    cross_entropy,
    fail_in,
    numbers,
    oom,
    toy_loss,
    unsplit,
)

SIZES = {2: [7, 4], 3: [4, 6, 5]}


def fresh_accumulators(model, batch):
    """Each knows the loss already, so that a failure strikes the attempt and not the trial."""
    first = Accumulator(model, grad_accum=NO_PROBE)
    first.backward(batch)
    while True:
        model.zero_grad()
        accumulator = Accumulator(model, grad_accum=NO_PROBE)
        accumulator.load_state_dict(first.state_dict())
        yield accumulator


@on_ranks(2)
def test_both_ranks_get_the_mean_when_one_fails_in_backward(rank, size):
    model = spread(Toy(), "ddp")
    if rank == 1:
        cap(model.module, 1, "backward")
    report = Accumulator(model, toy_loss, grad_accum=NO_PROBE).backward(
        numbers(1, 4).split(2)[rank]
    )
    assert (model.module.w.grad, report.loss, report.samples) == (2.5, 2.5, 4)
    assert (report.grad_accum, report.retries) == [(1, 0), (2, 1)][rank]


@both_kinds
@pytest.mark.parametrize("phase", ["forward", "backward"])
@on_ranks(3)
def test_oom_in_any_layer_on_any_ranks_gives_the_joined_gradient(rank, size, kind, phase):
    plain, batch = Tagger(), text(sum(SIZES[size]))
    expected, model = unsplit(plain, cross_entropy, batch), spread(plain, kind)
    own = share(batch, SIZES[size], rank)
    subsets = itertools.cycle([{size - 1}, {0}, {0, 1}])
    sweep = zip(model.modules(), subsets, fresh_accumulators(model, own), strict=False)
    for layer, failing, accumulator in sweep:
        hook = fail_in(layer, lambda rows: rows > 3 and rank in failing, phase)  # noqa: B023
        report = accumulator.backward(own)
        hook.remove()
        assert_joined(report, model, expected)
        assert report.samples == sum(SIZES[size])
        assert (report.retries > 0) == (rank in failing or kind == "fsdp")


@both_kinds
@on_ranks(3)
def test_ranks_may_fail_in_different_places_at_once(rank, size, kind):
    plain, batch = Tagger(), text(15)
    model = spread(plain, kind)
    inner = getattr(model, "module", model)
    cap(*[(inner.embedding, 3), (inner.blocks[0], 1, "backward"), (inner.head, 2)][rank])
    report = Accumulator(model, grad_accum=NO_PROBE).backward(share(batch, SIZES[size], rank))
    assert_joined(report, model, unsplit(plain, cross_entropy, batch))
    assert report.grad_accum == ([2, 6, 3][rank] if kind == "ddp" else 6)


class FailingAllocation(TorchDispatchMode):
    """Fails the `fatal`-th operator that makes a tensor of floats, also inside FSDP2's own code."""

    def __init__(self, fatal):
        super().__init__()
        self.left = fatal

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = all(returned.alias_info is None for returned in func._schema.returns)
        if is_new and type(result) is torch.Tensor and result.is_floating_point():
            self.left -= 1
            if self.left == 0:
                raise oom()
        return result


def failing_in_passes(mode):
    run = Train.run

    def failing(*args):
        with mode:
            return run(*args)

    return mock.patch.object(Train, "run", failing)


@both_kinds
@on_ranks(2)
def test_oom_at_any_allocation_of_an_attempt_leaves_no_trace(rank, size, kind):
    plain, batch = Tagger(blocks=1), text(4)
    expected, model = unsplit(plain, cross_entropy, batch), spread(plain, kind)
    own = share(batch, [2, 2], rank)
    for fatal, accumulator in enumerate(fresh_accumulators(model, own), start=1):
        failing = FailingAllocation(fatal if rank else -1)
        with failing_in_passes(failing):
            report = accumulator.backward(own)
        assert_joined(report, model, expected)
        if not any(everyones(report.retries)):
            break
    assert fatal > 20


@both_kinds
@pytest.mark.parametrize("grad_accum", ["auto", NO_PROBE], ids=["probe", "doubling"])
@on_ranks(2)
def test_a_real_memory_limit_may_differ_by_rank(rank, size, kind, grad_accum):
    plain, batch = Tagger(width=16), text(60, length=32)
    limit = [2_000_000, 250_000][rank]
    own = share(batch, [28, 32], rank)
    if rank == 1:
        with pytest.raises(torch.OutOfMemoryError), memory_limit(limit, plain):
            cross_entropy(plain, own).backward()
    expected, model = unsplit(plain, cross_entropy, batch), spread(plain, kind)
    accumulator = Accumulator(model, grad_accum=grad_accum, memory_limit=limit)
    for _ in range(2):
        model.zero_grad()
        report = accumulator.backward(own)
        assert_joined(report, model, expected)
        assert report.peak_memory <= limit
        assert (report.grad_accum > 1) == (rank == 1 or kind == "fsdp")
    assert report.retries == 0


@both_kinds
@on_ranks(2)
def test_earlier_gradients_are_added_to(rank, size, kind):
    plain, batches = Tagger(), [text(11), text(11)]
    model = spread(plain, kind)
    accumulator = Accumulator(model, grad_accum=NO_PROBE)
    accumulator.backward(share(batches[0], SIZES[size], rank))
    fail_in(model, lambda rows: rows > 2 and rank == 1, "backward")
    report = accumulator.backward(share(batches[1], SIZES[size], rank))
    first, second = (unsplit(plain, cross_entropy, batch) for batch in batches)
    assert_joined(report, model, (second[0], first[1] + second[1]))


@both_kinds
@on_ranks(2)
def test_one_rank_may_need_recomputation(rank, size, kind):
    plain, batch = Tagger(width=8, blocks=8), text(4, length=256)
    model, limit = spread(plain, kind), [5_000_000, 290_000][rank]
    accumulator = Accumulator(model, memory_limit=limit)
    if rank == 1:
        with pytest.raises(torch.OutOfMemoryError), memory_limit(limit, plain):
            cross_entropy(plain, share(batch, 1, 0)).backward()
    report = accumulator.backward(share(batch, 2, rank))
    assert_joined(report, model, unsplit(plain, cross_entropy, batch))


@both_kinds
@on_ranks(2)
def test_a_retry_on_another_rank_leaves_dropout_as_it_was(rank, size, kind):
    plain, batch, results = Tagger(), text(8), []
    plain.blocks.append(torch.nn.Dropout(0.5))
    for grad_accum in (NO_PROBE, 2 if rank or kind == "fsdp" else 1):
        model = spread(plain, kind)
        fail_in(model, lambda rows: rows > 2 and rank == 1, "backward")
        torch.manual_seed(rank)
        Accumulator(model, grad_accum=grad_accum).backward(share(batch, 4, rank))
        results.append((whole_gradient(model), torch.get_rng_state()))
    assert all(map(torch.equal, *results))

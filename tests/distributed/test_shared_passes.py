"""The many terms of a stream share a backward pass on every rank."""

import pytest
from torch.nn import functional

from autoaccum import Accumulator
from autoaccum.passes import backlog
from tests.distributed.processes import on_ranks
from tests.distributed.support import Tagger, assert_joined, both_kinds, share, spread, text
from tests.support import unsplit


def check_shared_passes(rank, kind, device):
    def loss(model, batch):
        logits = model(batch[0])
        logits.register_hook(passes.append)
        return sum(functional.cross_entropy(logits[..., t], batch[1][:, t]) for t in range(6))

    plain, (tokens, labels), passes = Tagger(blocks=1), text(10), []
    labels[-1] = 0
    model = spread(plain.to(device), kind)
    accumulator, plain = Accumulator(model, loss, grad_accum=1), plain.cpu()
    for targets, held, kept, each in [
        (labels.clamp(min=0), [[0], [1, 2]], 9, 1),
        (labels, [[0], [1, 2]], 9, 2),
        (labels, [[], [0, 1, 2]], 9, 2),
        (labels, [[0], [1, 2]], 1 + 8 * rank, None),  # One rank alone cannot keep its batches.
    ]:
        backlog.MOST_BYTES = (kept + 0.5) * backlog._PER_BATCH
        expected = unsplit(plain, loss, (tokens, targets))
        pieces = [share((tokens, targets), [2, 3, 5], index) for index in held[rank]]
        accumulator.backward_all(iter(pieces))  # Checks make passes of their own.
        accumulator._losses["training"].objective.steps = 8
        model.zero_grad()
        passes.clear()
        batches = iter(pieces)
        assert_joined(accumulator.backward_all(batches), model, expected)
        assert each is None or len(passes) == each * len(held[rank if kind == "ddp" else 1])


@both_kinds
@on_ranks(2)
def test_many_terms_take_one_pass_or_two(rank, size, kind):
    check_shared_passes(rank, kind, "cpu")


@pytest.mark.gpu
@both_kinds
@on_ranks(2, backend="nccl")
def test_many_terms_take_one_pass_or_two_on_cards(rank, size, kind):
    check_shared_passes(rank, kind, "cuda")

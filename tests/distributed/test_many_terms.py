"""A loss with many terms gives the unsplit gradient over the streams of all ranks."""

import pytest
from torch.nn import functional

from autoaccum import Accumulator
from tests.distributed.processes import on_ranks
from tests.distributed.support import Tagger, assert_joined, both_kinds, share, spread, text
from tests.support import unsplit


def check_many_terms(rank, kind, device):
    def loss(model, batch):
        logits = model(batch[0])
        return sum(functional.cross_entropy(logits[..., t], batch[1][:, t]) for t in range(6))

    plain, (tokens, labels) = Tagger(blocks=1), text(10)
    labels[-1] = 0
    model = spread(plain.to(device), kind)
    accumulator, plain = Accumulator(model, loss, grad_accum=1), plain.cpu()
    expected = unsplit(plain, loss, (tokens, labels))
    for held in [[0], [1, 2]], [[], [0, 1, 2]]:
        batches = (share((tokens, labels), [2, 3, 5], index) for index in held[rank])
        model.zero_grad()
        assert_joined(accumulator.backward_all(batches), model, expected)


@both_kinds
@on_ranks(2)
def test_each_term_is_divided_by_its_count_on_all_ranks(rank, size, kind):
    check_many_terms(rank, kind, "cpu")


@pytest.mark.gpu
@both_kinds
@on_ranks(2, backend="nccl")
def test_each_term_is_divided_by_its_count_on_all_ranks_on_cards(rank, size, kind):
    check_many_terms(rank, kind, "cuda")

"""Half-precision gradients keep their precision over many parts on every rank."""

import copy

import pytest
import torch

from autoaccum import Accumulator, Auto
from tests.distributed.processes import on_ranks
from tests.distributed.support import Block, both_kinds, share, spread, whole_gradient
from tests.support import cross_entropy, relative_error, unsplit


def check_many_parts(rank, kind, device):
    plain = torch.nn.Sequential(Block(15), Block(15)).bfloat16()
    x, y = torch.randn(200, 15).bfloat16(), torch.randint(2, (200,))
    exact = unsplit(copy.deepcopy(plain).double(), cross_entropy, (x.double(), y))[1]
    own_error = relative_error(unsplit(plain, cross_entropy, (x, y))[1], exact)
    model, own = spread(plain.to(device), kind), share((x, y), [150, 50], rank)
    accumulator = Accumulator(model, grad_accum=Auto(max_microbatch_size=2))
    for batches in ([own], zip(own[0].split(20), own[1].split(20), strict=True)):
        model.zero_grad()
        accumulator.backward_all(batches)
        assert relative_error(whole_gradient(model), exact) < 2.5 * own_error


@both_kinds
@on_ranks(2)
def test_many_parts_lose_no_precision(rank, size, kind):
    check_many_parts(rank, kind, "cpu")


@pytest.mark.gpu
@both_kinds
@on_ranks(2, backend="nccl")
def test_many_parts_lose_no_precision_on_cards(rank, size, kind):
    check_many_parts(rank, kind, "cuda")

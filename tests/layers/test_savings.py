"""Activation checkpointing and offloading, for a sample that does not fit by itself."""

import copy
from collections import UserList

import pytest
import torch
from torch import nn

from autoaccum import Accumulator
from autoaccum.layers import savings
from autoaccum.layers.checkpointing import Offload, repeated_blocks
from autoaccum.layers.savings import Saving
from autoaccum.model import TrackedModel
from benchmarks.by_hand import metered
from tests.layers.test_recompute import network
from tests.support import (
    assert_matches,
    cpu_only,
    each_device,
    gradient,
    on_device,
    oom,
    relative_error,
    toy_loss,
    unsplit,
)

device = each_device()


def assert_same(model, reference, tolerance=1e-9):
    assert relative_error(gradient(model), gradient(reference)) <= tolerance
    for own, expected in zip(model.buffers(), reference.buffers(), strict=True):
        assert relative_error(own, expected) <= tolerance


def at_level(model, level, host_room=2**30):
    tracked, blocks = TrackedModel(model, None, "fp32"), repeated_blocks(model)
    saving = Saving.at(level, False, blocks, tracked.device.type == "cuda")
    return saving.applied(model, tracked.snapshot, lambda: host_room)


@pytest.mark.parametrize("level", [3, savings.ALL_BLOCKS, savings.OFFLOAD])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_each_level_gives_the_same_gradients_buffers_and_draws(level, is_autocast, device):
    def run(model):
        torch.manual_seed(1)
        with torch.autocast(device, torch.bfloat16, enabled=is_autocast):
            loss = toy_loss(model, batch)
        loss.backward(retain_graph=True)
        loss.backward()
        return torch.rand((), device=device)

    model, batch = network(), on_device(torch.randn(2, 4, 1024))
    twin = copy.deepcopy(model)
    with at_level(model, level):
        draw = run(model)
    assert draw == run(twin)
    assert_same(model, twin, 0)


def test_each_way_keeps_less_than_the_one_before(device):
    def kept(level, **options):
        with metered(model, batch.device) as memory, at_level(model, level, **options):
            before, loss = memory.usage().allocated, toy_loss(model, batch)
            return loss.requires_grad and memory.usage().allocated - before

    model, batch = network(), on_device(torch.randn(2, 4, 4096))
    kept(0)  # A card's first run leaves its libraries' workspaces.
    levels = [0, 3, 6, savings.ALL_BLOCKS] + [savings.OFFLOAD] * (device == "cuda")
    sizes = list(map(kept, levels))
    assert sizes == sorted(set(sizes), reverse=True)
    assert kept(savings.OFFLOAD, host_room=0) >= sizes[3]  # Nothing goes to a full host.


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_an_offloaded_tensor_comes_back_with_its_strides():
    padded = torch.randn(4, 64, 72, device="cuda")[..., :67]
    back = Offload(2**30).keep(padded)()
    assert back is not padded and back.stride() == padded.stride() and torch.equal(back, padded)


class Dense(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.layers = nn.Sequential(first, nn.Linear(4, 4), nn.Tanh())

    def forward(self, x, seen=None):
        if seen is None:
            return self.layers(x)
        seen.append(self.layers(x + sum(seen)))
        return seen[-1]


def added_in_place(blocks, x):
    for block in blocks:
        x += block(x)
    return x


def through(blocks, x, *others):
    for block in blocks:
        x = block(x, *others)
    return x


ODD_BLOCKS = {
    "added in place": (nn.Tanh(), added_in_place),
    "changing its input": (
        nn.ReLU(inplace=True),
        lambda blocks, x: blocks[0](x) + blocks[1](x * 1),
    ),
    "filling a list": (nn.Tanh(), lambda blocks, x: through(blocks, x, [])),
}


@pytest.mark.parametrize("ooms", [4, 6], ids=["some", "all"])
@pytest.mark.parametrize(("first", "forward"), ODD_BLOCKS.values(), ids=ODD_BLOCKS)
def test_blocks_that_change_what_they_are_given_stay_exact(first, forward, ooms):
    def loss(model, x):
        if left and left.pop():
            raise oom()
        return forward(model[1:], model[0](x)).square().mean()

    model = on_device(nn.Sequential(nn.Linear(4, 4), *(Dense(first) for _ in range(5))).double())
    left, batch = UserList([True] * ooms), torch.randn(1, 4, dtype=torch.float64)
    report = Accumulator(model, loss).backward(batch)
    assert_matches(report, model, unsplit(model, loss, batch))


@cpu_only
def test_the_saving_ends_with_the_shortage():
    def loss(model, x):
        recomputed.append(sum("forward" in vars(block) for block in blocks))
        if recomputed[-1] < needed:
            raise oom()
        return toy_loss(model, x)

    model, recomputed, needed = network(), UserList(), 5
    blocks, accumulator = repeated_blocks(model), Accumulator(model, loss)
    retries = [accumulator.backward(torch.randn(1, 4, 2)).retries for _ in range(60)]
    assert (recomputed[-1], retries[0], sum(retries[1:])) == (5, 5, 1)
    needed = 0
    for _ in range(180):
        accumulator.backward(torch.randn(1, 4, 2))
    assert recomputed[-1] == 0

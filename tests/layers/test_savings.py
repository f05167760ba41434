"""Whole-batch statistics, and the ways to save memory that make them fit."""

import copy
import logging

import pytest
import torch
from torch import nn

from autoaccum import Accumulator, Auto, BatchDoesNotFitError, Trainer, estimate_memory
from autoaccum.demo.resnet import ResNet
from autoaccum.layers import savings
from autoaccum.layers.checkpointing import repeated_blocks
from autoaccum.layers.savings import Saving
from autoaccum.model import TrackedModel
from benchmarks.by_hand import metered
from tests.distributed.processes import on_ranks
from tests.distributed.support import spread, whole_gradient
from tests.layers.test_recompute import network
from tests.support import (
    NO_PROBE,
    assert_matches,
    cpu_only,
    cross_entropy,
    each_device,
    gradient,
    on_device,
    oom,
    relative_error,
    toy_loss,
    unsplit,
)

device = each_device()


def images(samples=16, size=8):
    return torch.randn(samples, 3, size, size, dtype=torch.float64), torch.randint(10, (samples,))


def plain_step(model, loss, batch):
    """A copy of `model` after plain PyTorch's backward pass, and its peak."""
    model = copy.deepcopy(model)
    with metered(model, next(model.parameters()).device) as memory:
        loss(model, on_device(batch)).backward()
        return model, memory.peak


def assert_same(model, reference, tolerance=1e-9):
    assert relative_error(gradient(model), gradient(reference)) <= tolerance
    for own, expected in zip(model.buffers(), reference.buffers(), strict=True):
        assert relative_error(own, expected) <= tolerance


def at_level(model, level, host_room=2**30):
    tracked, blocks = TrackedModel(model, None, "fp32"), repeated_blocks(model)
    saving = Saving.at(level, None, blocks, tracked.device.type == "cuda")
    return saving.applied(model, tracked.snapshot, lambda: host_room)


@pytest.mark.parametrize("level", [3, savings.ALL_BLOCKS, *range(savings.NESTED, 13)])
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
    levels = [0, 3, 6, savings.ALL_BLOCKS, savings.NESTED] + [savings.OFFLOAD] * (device == "cuda")
    sizes = list(map(kept, levels))
    assert sizes == sorted(set(sizes), reverse=True)
    assert kept(savings.OFFLOAD, host_room=0) >= sizes[4]  # Nothing goes to a full host.


@cpu_only
@pytest.mark.parametrize("setting", ["auto", NO_PROBE], ids=["probe", "retries"])
@pytest.mark.parametrize(
    ("share", "way"), [(0.8, "recomputing 4 of 15 blocks"), (0.42, "in nested groups")]
)
def test_whole_batch_statistics_take_the_cheapest_way_that_fits(share, way, setting, caplog):
    model, batch = ResNet(32).double(), images(16, 24)
    reference, peak = plain_step(model, cross_entropy, batch)
    options = {"batchnorm_group": "batch", "memory_limit": int(share * peak), "grad_accum": setting}
    accumulator = Accumulator(model, **options)
    with caplog.at_level(logging.INFO, "autoaccum"):
        report = accumulator.backward(batch)
    assert_same(model, reference)
    assert way in caplog.messages[-1]
    assert (report.grad_accum, report.retries == 0) == (1, setting == "auto")
    resumed = Accumulator(model, **options)
    resumed.load_state_dict(accumulator.state_dict())
    model.zero_grad()
    assert resumed.backward(batch).retries == 0
    assert way in estimate_memory(model, batch, **options).saving
    assert relative_error(gradient(model), gradient(reference)) <= 1e-9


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


@pytest.mark.parametrize("ooms", [4, 6], ids=["some", "nested"])
@pytest.mark.parametrize(("first", "forward"), ODD_BLOCKS.values(), ids=ODD_BLOCKS)
def test_blocks_that_change_what_they_are_given_stay_exact(first, forward, ooms):
    def loss(model, x):
        if left and left.pop():
            raise oom()
        return forward(model[1:], model[0](x)).square().mean()

    model = on_device(nn.Sequential(nn.Linear(4, 4), *(Dense(first) for _ in range(5))).double())
    left, batch = [True] * ooms, torch.randn(1, 4, dtype=torch.float64)
    report = Accumulator(model, loss).backward(batch)
    assert_matches(report, model, unsplit(model, loss, batch))


@cpu_only
def test_batches_of_two_sizes_are_probed_once_each():
    model, calls = ResNet(20).double(), []
    limit = int(0.7 * plain_step(model, cross_entropy, images(16, 24))[1])
    accumulator = Accumulator(model, batchnorm_group="batch", memory_limit=limit)
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    for samples in (16, 17, 16, 17):
        calls.clear()
        accumulator.backward(images(samples, 24))
    assert len(calls) == 1


def test_the_saving_ends_with_the_shortage():
    def loss(model, x):
        recomputed.append(sum("forward" in vars(block) for block in blocks))
        if recomputed[-1] < needed:
            raise oom()
        return toy_loss(model, x)

    model, recomputed, needed = network(), [], 5
    blocks, accumulator = repeated_blocks(model), Accumulator(model, loss)
    retries = [accumulator.backward(torch.randn(1, 4, 2)).retries for _ in range(60)]
    assert (recomputed[-1], retries[0], sum(retries[1:])) == (5, 4, 1)
    needed = 0
    for _ in range(180):
        accumulator.backward(torch.randn(1, 4, 2))
    assert recomputed[-1] == 0


@cpu_only
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "regnet_x_400mf"])
def test_torchvisions_models_keep_their_statistics(name):
    model = getattr(pytest.importorskip("torchvision.models"), name)(num_classes=10).double()
    for parameter in list(model.parameters())[3:]:
        parameter.requires_grad_(False)  # Or their gradients would be most of the memory.
    batch, weights = images(8, 64), sum(parameter.nbytes for parameter in model.parameters())
    torch.manual_seed(1)
    reference, peak = plain_step(model, cross_entropy, batch)
    limit = weights + int(0.85 * (peak - weights))
    torch.manual_seed(1)
    Accumulator(model, batchnorm_group="batch", memory_limit=limit).backward(batch)
    assert_same(model, reference)


@cpu_only
def test_the_error_names_the_block():
    model, batch = ResNet(14).double(), images(16, 24)
    limit = plain_step(model, cross_entropy, batch)[1] // 4
    with pytest.raises(BatchDoesNotFitError, match=r"whole batch.*recomputing all.*`stage1\.0`"):
        Accumulator(model, batchnorm_group="batch", memory_limit=limit).backward(batch)


@pytest.mark.parametrize("setting", [2, Auto(max_microbatch_size=8)])
def test_a_demand_for_a_cut_is_refused(setting):
    with pytest.raises(ValueError, match="never cuts a batch"):
        Accumulator(nn.Linear(1, 1), batchnorm_group="batch", grad_accum=setting)


@cpu_only
@on_ranks(2)
def test_under_ddp_the_batch_is_each_ranks_own(rank, size):
    plain, batch = ResNet(8).double(), images(8)
    halves = list(zip(*(tensor.split(4) for tensor in batch), strict=True))
    expected = sum(unsplit(plain, cross_entropy, half)[1] for half in halves) / 2
    model = spread(plain, "plain")
    options = {"batchnorm_group": "batch", "device": "cpu", "progress": False}
    Trainer(model, [batch], optimizers=torch.optim.SGD(model.parameters(), 0), **options).fit()
    assert relative_error(whole_gradient(model), expected) < 1e-9

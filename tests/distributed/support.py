"""A small language model, ways to spread it and its data over ranks, and the plain reference."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tests.support import relative_error

needs_fsdp2 = pytest.mark.skipif(
    not hasattr(FSDPModule, "reset_iter_state"), reason="this torch cannot reset FSDP2"
)
both_kinds = pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp", marks=needs_fsdp2)])

WORDS = 7


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.activation = nn.Linear(width, width), nn.Tanh()

    def forward(self, x):
        return x + self.activation(self.linear(x))


class Tagger(nn.Module):
    def __init__(self, width=5, blocks=2):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(blocks)))
        self.head = nn.Linear(width, WORDS)
        self.double()

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens))).transpose(1, 2).clone()


def text(samples, length=6):
    """Tokens, and labels of which each row ignores another number."""
    tokens, labels = torch.randint(WORDS, (2, samples, length))
    kept = torch.arange(length) < torch.randint(1, length + 1, (samples, 1))
    return tokens.clone(), labels.where(kept, -100)


def share(batch, sizes, rank):
    return tuple(tensor.split(sizes)[rank] for tensor in batch)


def spread(model, kind, **options):
    """A copy of `model` under DDP or FSDP2, or left "plain" for the Trainer to wrap."""
    model = copy.deepcopy(model)
    if kind == "ddp":
        return DistributedDataParallel(model, **options)
    if kind == "fsdp":
        device = next(model.parameters()).device
        mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
        for module in (*(m for m in model.modules() if isinstance(m, Block)), model):
            fully_shard(module, mesh=mesh, **options)
    return model


def whole(tensors):
    parts = (t.full_tensor() if isinstance(t, DTensor) else t.to_dense() for t in tensors)
    return torch.cat([part.detach().flatten() for part in parts])


def whole_gradient(model):
    return whole(torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())


def assert_joined(report, model, expected, tolerance=1e-9):
    loss, gradient = expected
    assert relative_error(whole_gradient(model), gradient) <= tolerance
    assert relative_error(report.loss, loss) <= tolerance


def assert_same_weights(model, reference, tolerance=1e-9):
    assert relative_error(whole(model.parameters()), whole(reference.parameters())) <= tolerance


def everyones(value):
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def plain_training(model, loader, epochs=1, clip=None):
    """Trains `model` as one process would, without autoaccum."""
    optimizer = adamw(model)
    for _ in range(epochs):
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return model


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.02, eps=1e-4)

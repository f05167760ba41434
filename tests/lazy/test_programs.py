"""Random programs of views, aliases and writes in place give what plain PyTorch gives."""

import random

import pytest
import torch

from autoaccum.lazy.layout import Cut, Spec, conform, layout_of, locate, window
from tests.lazy.support import DTYPES, assert_close, lazily
from tests.support import each_device, on_device

device = each_device()


def some_dim(draw, tensor):
    return draw.randrange(tensor.ndim)


def sliced(draw, x):
    dim = some_dim(draw, x)
    start = draw.randrange(x.shape[dim])
    rows = slice(start, draw.randint(start + 1, x.shape[dim]), draw.choice([1, 1, 2, 3]))
    return x[(slice(None),) * dim + (rows,)]


def unflattened(draw, x):
    dim = some_dim(draw, x)
    return x.unflatten(dim, (draw.choice([n for n in (1, 2, 3, 4) if x.shape[dim] % n == 0]), -1))


def flattened(draw, x):
    first = some_dim(draw, x)
    return x.flatten(first, min(first + draw.randint(1, 2), x.ndim - 1))  # A view, or a copy.


VIEWS = [
    sliced,
    sliced,
    unflattened,
    flattened,
    lambda draw, x: x.transpose(some_dim(draw, x), some_dim(draw, x)),
    lambda draw, x: x.permute(draw.sample(range(x.ndim), x.ndim)),
    lambda draw, x: x.unsqueeze(draw.randint(0, x.ndim)),
    lambda draw, x: x.select(d := some_dim(draw, x), draw.randrange(x.shape[d])),
    lambda draw, x: x.narrow(d := some_dim(draw, x), 0, (x.shape[d] + 1) // 2),
    lambda draw, x: x.diagonal(draw.randint(0, 0), 0, -1) if x.ndim > 1 else x,
    lambda draw, x: x.unfold(d := some_dim(draw, x), min(2, x.shape[d]), 2),
    lambda draw, x: x.contiguous(),
]
READ_ONLY_VIEWS = [
    lambda draw, x: x.unsqueeze(d := draw.randint(0, x.ndim)).expand(*x.shape[:d], 2, *x.shape[d:]),
    lambda draw, x: draw.choice(x.chunk(2, some_dim(draw, x))),
    lambda draw, x: draw.choice(x.unbind(some_dim(draw, x))),
    lambda draw, x: x.unfold(d := some_dim(draw, x), min(2, x.shape[d]), 1),
]
FUNCTIONS = [
    lambda draw, x: x.tanh(),
    lambda draw, x: x * 1.5 + 0.25,
    lambda draw, x: x.clone(),
    lambda draw, x: x - 0.5 * x.mean(some_dim(draw, x), keepdim=True),
    lambda draw, x: x.mean(some_dim(draw, x), keepdim=draw.random() < 0.5),
    lambda draw, x: x.logsumexp(some_dim(draw, x)),
    lambda draw, x: x.softmax(some_dim(draw, x)),
    lambda draw, x: x.log_softmax(some_dim(draw, x)).mul(0.5),
    lambda draw, x: x.cumsum(d := some_dim(draw, x)) / x.shape[d],
    lambda draw, x: x.flip(some_dim(draw, x)),
    lambda draw, x: x.roll(1, some_dim(draw, x)),
    lambda draw, x: torch.cat([x, x.sin()], some_dim(draw, x)),
    lambda draw, x: torch.stack(list(map(torch.cos, x.unbind(d := some_dim(draw, x)))), d),
    lambda draw, x: x / (1 + x.norm(dim=some_dim(draw, x), keepdim=True)),
    lambda draw, x: (x @ x.mT).div(x.shape[-1]).tanh() if x.ndim > 1 else x * x.dot(x).tanh(),
    lambda draw, x: (x.mT @ x).div(x.shape[-2]).tanh() if x.ndim > 1 else x.sin(),
    lambda draw, x: x + torch.ones_like(x) * x.sum().mul(1 / x.numel()),
    lambda draw, x: x.to(torch.float64).sin().to(x.dtype),
    lambda draw, x: x[torch.arange(len(x), device=x.device) % 3 != 1],
]
WRITES = [
    lambda draw, x, y: x.add_(0.5),
    lambda draw, x, y: x.mul_(-0.75),
    lambda draw, x, y: x.fill_(0.25),
    lambda draw, x, y: x.copy_(y.mean().sin()),
    lambda draw, x, y: x.sub_(x.mean(some_dim(draw, x), keepdim=True), alpha=0.5),
    lambda draw, x, y: x.add_(x.flip(some_dim(draw, x)), alpha=0.5),
    lambda draw, x, y: x.copy_(y.cos() if y.shape == x.shape else x * 0.5),
    lambda draw, x, y: x.narrow(0, 0, len(x) // 2).add_(
        x.narrow(0, len(x) - len(x) // 2, len(x) // 2) * 1
    ),
]


def program(seed, x, weight, real):
    """The same calls for the same seed. Gives every tensor that it has made."""
    draw, tensors = random.Random(seed), [x * weight, x.cos(), real]
    writable = list(tensors)
    for _ in range(14):
        chance, tensor = draw.random(), draw.choice(tensors[-4:] + tensors[:3])
        if chance < 0.3:
            draw.choice(WRITES)(draw, draw.choice(writable), tensor * 1)
            continue
        kinds = VIEWS if chance < 0.6 else READ_ONLY_VIEWS if chance < 0.68 else FUNCTIONS
        # A function works on a copy, or a later write would spoil what it saves for backward.
        made = (
            draw.choice(kinds)(draw, tensor * 1) * 1
            if kinds is FUNCTIONS and weight.requires_grad
            else draw.choice(kinds)(draw, tensor)
        )
        if kinds is READ_ONLY_VIEWS and weight.requires_grad:
            made = made * 1  # Autograd allows no write to the base of one of several views.
        if made.ndim and made.numel() < 5000:
            tensors.append(made)
            if kinds is FUNCTIONS or (kinds is VIEWS and any(tensor is t for t in writable)):
                writable.append(made)
    return tensors


def run(seed, dtype, trains, make_field):
    generator = torch.Generator().manual_seed(seed)
    x, real = torch.randn(2, 6, 4, 3, generator=generator).to(dtype)
    weight = on_device(torch.linspace(0.5, 1.5, 3).to(dtype)).requires_grad_(trains)
    tensors = program(seed, make_field(x), weight, on_device(real.clone()))
    if trains:
        sum(t.double().add(1).square().mean() for t in [*tensors, weight]).backward()
    return tensors, weight


@pytest.mark.parametrize("trains", [False, True], ids=["values", "gradients"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_programs_give_plain_pytorchs_values(dtype, trains, device):
    first = 1000 * DTYPES.index(dtype) + 500 * trains
    for seed in range(first, first + (SEEDS if device == "cpu" else SEEDS // 5)):
        expected, plain_weight = run(seed, dtype, trains, lambda x: on_device(x.clone()))
        with lazily(6, chunks=2 + seed % 3, free=[0, 2000, 10**6][seed // 3 % 3]) as field:
            found, weight = run(seed, dtype, trains, field)
        try:
            # Beside a 1, since a tensor may be all that is left of a cancellation.
            assert [type(t) for t in found] == [torch.Tensor] * len(expected)
            assert_close(
                *(
                    [torch.cat([t.flatten(), t.new_ones(1)]) for t in own]
                    for own in (found, expected)
                ),
                dtype,
            )
            assert_close(weight.grad, plain_weight.grad, dtype)
        except AssertionError as error:
            raise AssertionError(f"Seed {seed}: {error}") from None


SEEDS = 20


def test_each_chunk_of_a_view_lies_in_the_same_chunk_of_its_base():
    located = 0
    for seed in range(600):
        draw = random.Random(seed)
        base = torch.arange(144).view(6, 4, 6).permute(draw.sample(range(3), 3))
        dim, view = draw.randrange(3), base
        cut = Cut(dim, (0, *sorted(draw.choices(range(base.shape[dim] + 1), k=2)), base.shape[dim]))
        for _ in range(draw.randint(1, 4)):
            made = draw.choice(VIEWS + READ_ONLY_VIEWS)(draw, view)
            view = made if made.ndim and made._base is base._base else view
        if (found := locate(Spec.of(base), cut, Spec.of(view))) is None:
            continue
        own_cut, windows = found
        layout, chunks = layout_of(Spec.of(base), cut), []
        for i in sorted(windows):
            chunk = base.narrow(dim, cut.edges[i], cut.size(i))
            chunks.append(window(conform(chunk, layout[i]), windows[i]))
            assert chunks[-1].shape[own_cut.dim] == own_cut.size(i)
        assert torch.equal(torch.cat(chunks, own_cut.dim), view), seed
        located += 1
    assert located > 450

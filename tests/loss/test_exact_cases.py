"""Losses whose values agree, whole and split, where their gradients do not: at the start of
training, on a few samples, or until something changes. Any warning fails these tests."""

import copy

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F

from autoaccum import Accumulator
from tests.loss.losses import entropy, masked, rows_of, sequences, squares
from tests.support import classification, each_device, gradient, mlp, on_device, relative_error

device = each_device()

STEPS = 5
batch_or_stream = pytest.mark.parametrize("stream", [False, True], ids=["batch", "stream"])


def flat(grads):
    return torch.cat([grad.flatten() for grad in grads])


def plain_gradient(loss, parameters):
    return flat(torch.autograd.grad(loss, parameters, materialize_grads=True))


def train(model, compute_loss, batches, parts, outside=(), stream=False, tolerance=1e-9):
    """Takes a step on each batch, and compares it with plain PyTorch at the same weights."""
    accumulator = Accumulator(model, compute_loss, grad_accum=parts)
    everything = [*model.parameters(), *outside]
    optimizer = torch.optim.SGD(everything, 0.1)
    for step, batch in enumerate(batches):
        trained = [parameter for parameter in everything if parameter.requires_grad]
        loss = compute_loss(model, on_device(batch))
        expected = plain_gradient(loss, trained)
        optimizer.zero_grad()
        if stream:
            report = accumulator.backward_all(rows_of(batch, at, at + 6) for at in (0, 6, 12))
        else:
            report = accumulator.backward(batch)
        found = flat(torch.zeros_like(p) if p.grad is None else p.grad for p in trained)
        assert report.grad_accum == parts
        assert expected.norm() > 1e-3
        assert relative_error(found, expected) <= tolerance, f"step {step}"
        assert report.loss.item() == pytest.approx(loss.item(), rel=tolerance), f"step {step}"
        optimizer.step()


def labelled(samples):
    """Inputs, labels and a positive number for each sample."""
    return [
        (*classification(samples), 0.1 + torch.rand(samples, dtype=torch.float64) ** 3)
        for _ in range(STEPS)
    ]


def losses_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def with_zero_head():
    model = mlp()
    nn.init.zeros_(model[-1].weight)
    nn.init.zeros_(model[-1].bias)
    return model


def frozen_copy(model):
    return copy.deepcopy(model).requires_grad_(False)


@pytest.mark.parametrize(("rows", "parts"), [(16, 2), (16, 4), (14, 2), (16, 3), (8, 8)])
def test_dpo_on_all_the_chosen_rows_and_then_all_the_rejected(rows, parts):
    model = mlp()
    reference = frozen_copy(model)

    def dpo(model, batch):
        chosen, rejected = (losses_of(reference, batch) - losses_of(model, batch)).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    train(model, dpo, labelled(rows), parts)


def test_ppo_that_standardises_its_advantages_and_starts_on_policy():
    model = mlp()
    old = frozen_copy(model)

    def ppo(model, batch):
        ratio = (losses_of(old, batch) - losses_of(model, batch)).exp()
        advantages = (batch[2] - batch[2].mean()) / (batch[2].std() + 1e-8)
        return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()

    train(model, ppo, labelled(16), parts=4)


def normalised_weights(model, batch):
    return (losses_of(model, batch) * batch[2] / batch[2].mean()).mean()


def test_weights_over_their_mean_with_a_zero_head():
    train(with_zero_head(), normalised_weights, labelled(16), parts=4)


def test_weights_over_their_mean_in_bf16():
    model = mlp().bfloat16()
    accumulator = Accumulator(model, normalised_weights, grad_accum=4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def reference(batch, dtype):
        twin, (x, y, w) = copy.deepcopy(model).to(dtype), on_device(batch)
        loss = normalised_weights(twin, (x.to(dtype), y, w.to(dtype)))
        return plain_gradient(loss, [*twin.parameters()])

    for x, y, w in labelled(16):
        batch = x.bfloat16(), y, w.bfloat16()
        truth = reference(batch, torch.float64)
        rounding = relative_error(reference(batch, torch.bfloat16), truth)
        optimizer.zero_grad()
        accumulator.backward(batch)
        assert relative_error(gradient(model), truth) <= 5 * rounding
        optimizer.step()


@pytest.mark.parametrize("parts", [2, 4])
def test_the_32_hardest_samples_though_no_part_has_more(parts):
    def hardest(model, batch):
        losses = losses_of(model, batch)
        return losses.topk(min(32, len(losses))).values.mean()

    train(mlp(), hardest, labelled(64), parts)


@batch_or_stream
def test_a_clamped_count_that_is_then_halved_with_an_empty_part(stream):
    batches = [sequences(18, empty=range(6, 12)) for _ in range(STEPS)]

    def halved(model, b):
        return masked(model, b) / b["mask"].sum().clamp(min=1) / 2

    train(mlp(), halved, batches, parts=3, stream=stream)


def selected(model, b):
    return squares(model, b).mean() + model(b["x"]).exp()[b["mask"]].mean()


def under_an_if(model, b):
    loss = squares(model, b).mean()
    if b["mask"].any():
        loss = loss + model(b["x"]).exp().mean()
    return loss


@pytest.mark.parametrize("compute_loss", [selected, under_an_if])
@pytest.mark.parametrize("parts", [2, 8])
def test_rare_positives(compute_loss, parts):
    positives = [{37}, {11, 50}, {63}, {20, 21}, {0}]
    batches = [sequences(64, empty=set(range(64)) - rows) for rows in positives]
    train(mlp(), compute_loss, batches, parts)


@batch_or_stream
def test_rsample_in_a_loss_that_is_a_reciprocal_times_a_sum(stream):
    def sampled(model, b):
        total = (Normal(model(b["x"]), 1e-4).rsample() - b["t"]).pow(2).sum()
        return (1 / len(b["x"])) * total

    batches = [sequences(18) for _ in range(STEPS)]
    train(mlp(), sampled, batches, parts=3, stream=stream, tolerance=1e-2)


@batch_or_stream
@pytest.mark.parametrize(
    "late", [entropy, masked, lambda m, b: squares(m, b).mean()], ids=["entropy", "sum", "mean"]
)
def test_a_term_that_joins_a_sum_times_a_reciprocal(late, stream):
    terms = [lambda model, b: masked(model, b) * (1 / len(b["x"]))]

    def batches():
        for step in range(7):
            if step == 4:
                terms.append(lambda model, b: 0.1 * late(model, b))
            yield sequences(18)

    def compute_loss(model, b):
        return sum(term(model, b) for term in terms)

    train(mlp(), compute_loss, batches(), parts=3, stream=stream)


@pytest.mark.parametrize("start", [mlp, with_zero_head])
def test_mixup_at_one_sample_per_part(start):
    def mixup(model, batch):
        x, y, _ = batch
        logits = model(0.7 * x + 0.3 * x.roll(1, 0))
        return 0.7 * F.cross_entropy(logits, y) + 0.3 * F.cross_entropy(logits, y.roll(1))

    train(start(), mixup, labelled(8), parts=8)


@batch_or_stream
def test_a_temperature_outside_the_model_that_is_unfrozen_in_mid_run(stream):
    temperature = nn.Parameter(on_device(torch.tensor(0.5).double()), requires_grad=False)

    def batches():
        for step in range(7):
            temperature.requires_grad_(step >= 4)
            yield sequences(18)

    def compute_loss(model, b):
        return F.cross_entropy(model(b["x"]).mT / temperature, b["y"])

    train(mlp(), compute_loss, batches(), parts=2, outside=[temperature], stream=stream)


def uncertainty_weights(model, b):
    terms = entropy(model, b), squares(model, b).mean()
    return sum((-s).exp() * term + s for s, term in zip(model.log_variances, terms, strict=True))


def weighted_stack(model, b):
    terms = torch.stack([entropy(model, b), squares(model, b).mean()])
    return (terms * terms.new_tensor([1.0, 0.3])).sum()


@batch_or_stream
@pytest.mark.parametrize("compute_loss", [uncertainty_weights, weighted_stack])
def test_a_loss_that_only_looks_coupled(compute_loss, stream):
    model = mlp()
    model.log_variances = nn.Parameter(on_device(torch.zeros(2).double()))
    train(model, compute_loss, [sequences(18) for _ in range(STEPS)], parts=2, stream=stream)


def test_a_squared_norm():
    def squared_norm(model, b):
        return (model(b["x"]) - b["t"]).norm() ** 2 / 100

    train(mlp(), squared_norm, [sequences(18) for _ in range(STEPS)], parts=2)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("enables_grad", [False, True])
def test_evaluating_a_declared_loss_that_takes_a_gradient(reduction, enables_grad):
    def slopes(model, x):
        with torch.set_grad_enabled(enables_grad or torch.is_grad_enabled()):
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return getattr(slope.pow(2).sum(1), reduction)()

    model, (x, _) = mlp(), classification(17)
    accumulator = Accumulator(model, slopes, grad_accum=2, reduction=reduction)
    for _ in range(2):
        report = accumulator.evaluate(x.split(6))
        assert relative_error(report.loss, slopes(model, on_device(x))) <= 1e-9
    assert all(parameter.grad is None for parameter in model.parameters())


class AddInBackward(torch.autograd.Function):
    """Trains on `auxiliary` at a weight of 1, without showing it in the loss."""

    @staticmethod
    def forward(ctx, x, auxiliary):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 2), nn.Linear(8, 16)

    def forward(self, x):
        shares = self.gate(x).softmax(-1)
        mixed = (self.experts(x).unflatten(-1, (2, 8)) * shares[..., None]).sum(-2)
        return AddInBackward.apply(mixed, 2 * shares.mean(0).pow(2).sum())


class Recurrent(nn.Module):
    """Carries each row's state into the next step, as in truncated backpropagation."""

    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.RNNCell(8, 8), None

    def forward(self, x):
        fits = self.state is not None and len(self.state) == len(x)
        hidden = self.cell(x, self.state if fits else None)
        self.state = hidden.detach()
        return hidden


@pytest.mark.parametrize("layer", [Experts, Recurrent])
@pytest.mark.parametrize("parts", [2, 8])
def test_coupling_inside_a_layer_is_exact(layer, parts):
    def compute_loss(model, batch):
        return losses_of(model, batch).mean()

    model = mlp(between=[layer()])
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    accumulator = Accumulator(model, compute_loss, grad_accum=parts)
    for step, batch in enumerate(labelled(16)):
        twin.load_state_dict(model.state_dict())
        expected = plain_gradient(compute_loss(twin, on_device(batch)), [*twin.parameters()])
        optimizer.zero_grad()
        accumulator.backward(batch)
        assert relative_error(gradient(model), expected) <= 1e-9, f"step {step}"
        optimizer.step()

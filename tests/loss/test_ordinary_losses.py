"""The idioms that people write losses in, over several steps and however finely they are split."""

import math
import random
from collections import UserList

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from autoaccum import Accumulator
from tests.loss.losses import halves, rows_of
from tests.support import (
    assert_matches,
    cap,
    each_device,
    gradient,
    mlp,
    on_device,
    relative_error,
    unsplit,
)

device = each_device()


def samples():
    x, t, w = torch.randn(8, 4).double(), torch.rand(8, 3).double(), torch.rand(8).double()
    mask = torch.tensor([1, 0, 0, 0, 1, 1, 0, 1]).bool()
    return {"x": x, "y": torch.randint(3, (8,)), "t": t, "w": w, "mask": mask}


def entropy(model, b, **options):
    return F.cross_entropy(model(b["x"]), b["y"], **options)


def by_sample(model, b):
    return entropy(model, b, reduction="none")


def in_place(model, b):
    losses = by_sample(model, b)
    losses *= b["w"]
    losses[~b["mask"]] = 0
    total = losses.sum()
    total /= len(losses)
    return total


def scattered_targets(model, b):
    targets = torch.full_like(b["t"], 0.05).scatter_(1, b["y"][:, None], 0.9)
    return -(targets * model(b["x"]).log_softmax(-1)).sum(-1).mean()


def margin(model, b):
    logits = model(b["x"]).clone()
    logits[torch.arange(len(logits)), b["y"]] -= 0.3
    return F.cross_entropy(8 * logits, b["y"])


def policy_gradient(model, b):
    policy = distributions.Categorical(logits=model(b["x"]))
    return -(policy.log_prob(b["y"]) * b["w"]).mean() - 0.01 * policy.entropy().mean()


def logged(model, b):
    first = entropy(model, b)
    assert math.isfinite(first.item())
    loss = first + model(b["x"]).abs().mean()
    assert f"{loss.item():.3f}"
    return loss


def learned_weights(model, b):
    terms = torch.stack([entropy(model, b), by_sample(model, b)[b["mask"]].mean()])
    return model.log_weights.softmax(0) @ terms


def wgan_penalty(model, b):
    x = b["x"].clone().requires_grad_()
    scores = model(x)
    (slopes,) = torch.autograd.grad(scores, x, torch.ones_like(scores), create_graph=True)
    return scores.mean() + (slopes.norm(dim=1) - 1).square().mean()


def clamped_by_a_hook(model, b):
    logits = model(b["x"])
    if logits.requires_grad:
        logits.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
    return F.cross_entropy(logits, b["y"].masked_fill(~b["mask"], -100))


def gains_by_place(model, b):
    terms = b["x"].new_zeros(2)
    terms[0], terms[1] = entropy(model, b), F.mse_loss(model(b["x"]), b["t"])
    terms[0] *= 7.5
    return terms.sum() * len(b["x"])


def term_for_enough_samples(model, b):
    count = b["mask"].sum().item()
    extra = (by_sample(model, b) * b["mask"]).sum() / count if count > 3 else 0
    return entropy(model, b) + extra


def over_its_length(selected):
    return selected.sum() / max(len(selected), 1)


def weighted_by_a_count(model, b):
    weights = torch.ones_like(b["w"])
    weights[b["mask"]] = 1 / max(b["mask"].sum().item(), 1)
    return (by_sample(model, b) * weights).mean()


def pairs_of_selected(model, b):
    selected = model(b["x"])[~b["mask"]]
    return entropy(model, b) + (selected @ selected.T).square().sum() / 100


def doubled_if(condition):
    def loss(model, b):
        mean = entropy(model, b)
        return 2 * mean if condition(b) else mean

    return loss


def clipped_in_backward(model, b):
    class Clip(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad.clamp(-0.02, 0.02))

    return F.cross_entropy(Clip.apply(model(b["x"])), b["y"].masked_fill(~b["mask"], -100))


ONE_PASS = {
    "in place": in_place,
    "scattered targets": scattered_targets,
    "margin": margin,
    "policy gradient": policy_gradient,
    "logged": logged,
    "learned weights": learned_weights,
    "wgan penalty": wgan_penalty,
    "normal": lambda m, b: -distributions.Normal(m(b["x"]), b["t"] + 1).log_prob(b["t"]).mean(),
    "einsum": lambda m, b: torch.einsum("bc,bc->b", m(b["x"]), b["t"]).mean(),
    "squeeze": lambda m, b: -m(b["x"]).log_softmax(1).gather(1, b["y"][:, None]).squeeze().mean(),
    "sample weights": lambda m, b: (by_sample(m, b) * b["w"]).sum() / b["w"].sum(),
    "selected inputs": lambda m, b: F.cross_entropy(m(b["x"][b["mask"]]), b["y"][b["mask"]]),
    "kept dimension": lambda m, b: by_sample(m, b).mean(0, keepdim=True),
    "flooding": lambda m, b: (entropy(m, b) - 1.1).abs() + 1.1,
    "over its own value": lambda m, b: entropy(m, b) / entropy(m, b).item(),
    "length as a tensor": lambda m, b: by_sample(m, b).sum() / torch.tensor(len(b["x"])),
    "penalty by length": lambda m, b: by_sample(m, b).sum() + m[0].weight.norm() * len(b["x"]),
    "checkpointed model": lambda m, b: F.cross_entropy(
        checkpoint(m, b["x"], use_reentrant=False), b["y"]
    ),
}
OTHERS = {
    "over at least six": lambda m, b: by_sample(m, b).sum() / max(len(b["x"]), 6),
    "a branch on the size": doubled_if(lambda b: len(b["x"]) >= 8),
    "a late branch on a norm": doubled_if(lambda b: b["w"].add(1).norm() > 2.83),
    "a late branch on a count": doubled_if(lambda b: b["mask"].sum().item() > 3),
    "the smaller of two": lambda m, b: min(F.mse_loss(m(b["x"]), t) for t in (b["t"], 1 - b["t"])),
    "weighted by a count": weighted_by_a_count,
    "pairs of selected rows": pairs_of_selected,
    "every third row": lambda m, b: by_sample(m, b)[torch.arange(0, len(b["x"]), 3)].mean(),
    "the first rows": lambda m, b: (
        by_sample(m, b) * (torch.arange(len(b["x"])).to(b["w"]) < 5)
    ).mean(),
    "clamped by a hook": clamped_by_a_hook,
    "gains by place": gains_by_place,
    "term for enough samples": term_for_enough_samples,
    "selection over its length": lambda m, b: over_its_length(by_sample(m, b)[b["mask"]]),
    "divided before the sum": lambda m, b: (by_sample(m, b) / len(b["x"])).sum(),
    "root of the length": lambda m, b: by_sample(m, b).sum() / math.sqrt(len(b["x"])),
    "dot product": lambda m, b: by_sample(m, b) @ b["w"] / b["w"].sum(),
    "first rows": lambda m, b: by_sample(m, b)[:6].mean(),
    "complex mean": lambda m, b: torch.complex(m(b["x"]), b["t"]).mean(0).abs().sum(),
    "balanced classes": lambda m, b: entropy(
        m, b, weight=1 / (b["y"].bincount(minlength=3).double() + 1)
    ),
}
ALL = ONE_PASS | OTHERS


def train(name, given=lambda batch: [batch], most_rows=8, **options):
    """Takes two steps, compares each with plain PyTorch, and says whether any ran whole."""
    model, ran_whole = mlp(), False
    model.log_weights = nn.Parameter(on_device(torch.randn(2).double()))
    accumulator = Accumulator(model, ALL[name], **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in (samples(), samples()):
        expected = unsplit(model, ALL[name], batch)
        optimizer.zero_grad()
        with cap(model[0], most_rows):
            report = accumulator.backward_all(given(batch))
        assert_matches(report, model, expected)
        ran_whole |= report.whole_loss
        optimizer.step()
    return ran_whole


def by_hand(batch):
    return len(batch["x"]), lambda rows: rows_of(batch, rows.start, rows.stop)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    "options",
    [{"grad_accum": 3}, {"grad_accum": 8}, {"grad_accum": 2, "split_batch": by_hand}],
    ids=["uneven", "single samples", "split_batch"],
)
def test_a_split_batch_is_exact(name, options):
    ran_whole = train(name, **options)
    assert name in OTHERS or not ran_whole


@pytest.mark.parametrize("name", ALL)
def test_it_is_exact_if_only_one_sample_fits(name):
    train(name, most_rows=1)


@pytest.mark.parametrize("name", ALL)
def test_a_stream_is_exact_or_refused(name):
    try:
        train(name, lambda batch: iter(halves(batch)))
    except ValueError as refusal:
        assert name in OTHERS
        assert "cannot be split exactly" in str(refusal)


@pytest.mark.parametrize("call", ["backward_all", "evaluate"])
def test_a_coin_may_pick_another_way_to_the_same_mean(call):
    def loss(model, b):
        x = b["x"].flip(1).flip(1) if random.random() < 0.5 else b["x"]
        return F.cross_entropy(model(x), b["y"])

    random.seed(0)
    model = mlp()
    accumulator = Accumulator(model, loss, grad_accum=2)
    for _ in range(8):
        batch = samples()
        value, expected = unsplit(model, entropy, batch)
        model.zero_grad()
        report = getattr(accumulator, call)(halves(batch))
        assert relative_error(report.loss, value) < 1e-9
        assert call == "evaluate" or relative_error(gradient(model), expected) < 1e-9


def test_a_backward_that_clips_is_not_scaled_afterwards():
    model, batch = mlp(), samples()
    expected = unsplit(model, clipped_in_backward, batch)
    report = Accumulator(model, clipped_in_backward, grad_accum=3).backward(batch)
    assert_matches(report, model, expected)


def test_a_numpy_weight_may_start_at_zero():
    def loss(model, b):
        return entropy(model, b) + model(b["x"]).square().sum() * (weight / len(b["x"]))

    model, batch = mlp(), samples()
    accumulator = Accumulator(model, loss, grad_accum=3)
    for weight in np.array([0, 0.5]):  # noqa: B007
        expected = unsplit(model, loss, batch)
        model.zero_grad()
        assert_matches(accumulator.backward(batch), model, expected)


def test_masks_from_a_generator_of_its_own_send_two_means_whole():
    def loss(model, b):
        mask = (torch.rand(len(b["x"]), generator=hidden[0]) < 0.5).to(b["w"])
        losses = by_sample(model, b)
        return (losses * mask).sum() / mask.sum() + (losses**2 * b["mask"]).sum() / b["mask"].sum()

    hidden = UserList([torch.Generator().manual_seed(3)])  # Or it would be rolled back.
    assert Accumulator(mlp(), loss, grad_accum=3).backward(samples()).whole_loss


def test_named_counts_may_be_equal():
    def loss(model, b):
        mean = entropy(model, b)
        return {"loss": mean, "in": b["mask"].sum().item(), "out": (~b["mask"]).sum().item()}

    batch = samples()
    report = Accumulator(mlp(), loss).evaluate([batch, rows_of(batch, 0, 3)])
    assert (report.losses["in"], report.losses["out"]) == (5, 6)


def test_a_declared_loss_keeps_each_batchs_pairs():
    def loss(model, b):
        chosen, rejected = model(b["x"])[:, 0].chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    model, batches = mlp(), [samples(), samples()]
    expected = sum(unsplit(model, loss, batch)[1] for batch in batches) / 2
    Accumulator(model, loss, reduction="mean").backward_all(batches)
    assert relative_error(gradient(model), expected) < 1e-9

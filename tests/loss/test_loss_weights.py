"""Every loss gets the unsplit batch's gradient and value, or is refused in a stream."""

import functools
import math
import random
from collections import UserList

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoaccum import Accumulator, Loss
from tests.loss.losses import (
    LOSSES,
    assert_step_is_exact,
    contrastive,
    entropy,
    halves,
    in_batch_negatives,
    in_batches,
    masked,
    mean_by_samples,
    pairs,
    penalty,
    plain,
    refused,
    rows_of,
    sequences,
    squares,
)
from tests.support import (
    NO_PROBE,
    Toy,
    assert_matches,
    cap,
    cpu_only,
    each_device,
    fail_in,
    gradient,
    mlp,
    on_device,
    relative_error,
    toy_loss,
    unsplit,
)

device = each_device()
every_loss = pytest.mark.parametrize("name", LOSSES)

# These run in whole-batch mode. All the others in `LOSSES` must run in one pass.
LOOPS = {"stack of samples", "loop over samples"}
BRANCHES = {
    *("optional term", "optional sum over length", "optional selection"),
    *("sum over length, or zero", "zero when empty", "constant when empty"),
}
WHOLE = LOOPS | BRANCHES
REFUSED_IN_A_STREAM = WHOLE | {"mean, then sum"}


def double(values):
    return torch.tensor(values, dtype=torch.float64)


@every_loss
def test_a_split_batch(name):
    model, loss, batch = mlp(), LOSSES[name], sequences(11, empty=(6, 7, 8))
    for parts in (1, 4, 11):
        accumulator = Accumulator(model, loss, grad_accum=parts)
        for _ in range(1 + (parts < 11)):  # The second step starts with what the first has learned.
            report = assert_step_is_exact(accumulator, model, plain(loss), batch)
            assert name in WHOLE or not report.whole_loss


def uneven_batches():
    batch = sequences(14, empty=(6, 7, 8))
    return batch, in_batches(batch, 6, 2, 5, 1)


@every_loss
@pytest.mark.parametrize("grad_accum", ["auto", 2], ids=["joined", "one by one"])
def test_a_list_of_batches(name, grad_accum):
    model, loss, (batch, batches) = mlp(), LOSSES[name], uneven_batches()
    expected = unsplit(model, plain(loss), batch)
    cap(model[0], 5, "backward")
    report = Accumulator(model, loss, grad_accum=grad_accum).backward_all(batches)
    assert_matches(report, model, expected)
    assert name in WHOLE or not report.whole_loss


@pytest.mark.parametrize("name", [name for name in LOSSES if name not in REFUSED_IN_A_STREAM])
def test_a_stream_of_batches(name):
    model, loss, (batch, batches) = mlp(), LOSSES[name], uneven_batches()
    expected = unsplit(model, plain(loss), batch)
    cap(model[0], 5, "backward")
    report = Accumulator(model, loss).backward_all(iter(batches))
    assert_matches(report, model, expected)
    assert not report.whole_loss


@pytest.mark.parametrize("name", sorted(REFUSED_IN_A_STREAM))
def test_a_stream_refuses_what_it_cannot_add_up(name):
    model = mlp()
    with refused("A stream is read once"):
        Accumulator(model, LOSSES[name]).backward_all(iter(uneven_batches()[1]))
    assert not gradient(model).any()


@pytest.mark.parametrize("name", [name for name in LOSSES if name not in WHOLE - LOOPS])
def test_evaluation_takes_its_batches_as_one(name):
    model, loss, (batch, batches) = mlp(), LOSSES[name], uneven_batches()
    expected = unsplit(model, plain(loss), batch)[0]
    cap(model[0], 4)
    report = Accumulator(model, loss).evaluate(batches)
    assert relative_error(report.loss, expected) < 1e-9
    assert name in WHOLE or not report.whole_loss


@pytest.mark.parametrize("name", sorted(BRANCHES))
def test_evaluation_averages_batches_that_take_different_branches(name):
    model, loss, (_, batches) = mlp(), LOSSES[name], uneven_batches()
    report = Accumulator(model, loss).evaluate(batches)
    assert relative_error(report.loss, mean_by_samples(model, loss, batches)) < 1e-9


@every_loss
def test_a_batch_that_starts_with_nothing_to_count(name):
    model, loss, batch = mlp(), LOSSES[name], sequences(12, empty=range(6))
    assert_step_is_exact(Accumulator(model, loss, grad_accum=4), model, plain(loss), batch)


@pytest.mark.parametrize(
    "name",
    [
        "ignored labels",
        "class weights",
        "label smoothing",
        "masked mean",
        "selected elements",
        "declared",
    ],
)
@pytest.mark.parametrize("parts", [1, 3])
def test_nothing_to_count_gives_zeros(name, parts):
    model = mlp()
    report = Accumulator(model, LOSSES[name], grad_accum=parts).backward(
        sequences(6, empty=range(6))
    )
    assert report.loss == 0
    assert not gradient(model).any()


@pytest.mark.parametrize("parts", [1, 3])
def test_nothing_to_count_keeps_the_penalty(parts):
    model, batch = mlp(), sequences(6, empty=range(6))
    expected = unsplit(model, lambda m, b: penalty(m), batch)
    report = Accumulator(model, LOSSES["mean and penalty"], grad_accum=parts).backward(batch)
    assert_matches(report, model, expected)


@pytest.mark.parametrize("name", ["ignored labels", "masked mean", "different counts"])
def test_a_real_nan_is_not_hidden(name):
    model, batch = mlp(), sequences(9)
    batch["x"][7] = math.nan
    assert Accumulator(model, LOSSES[name], grad_accum=3).backward(batch).loss.isnan()
    assert gradient(model).isnan().any()


@pytest.mark.parametrize(
    "name",
    [
        *("ignored labels", "masked mean", "masked mean, epsilon", "sum over length"),
        *("sum over a constant", "sum and penalty", "stack of terms"),
    ],
)
def test_batches_of_one_sample_are_exact_too(name):
    model, batch = mlp(), sequences(5)
    expected = unsplit(model, LOSSES[name], batch)
    report = Accumulator(model, LOSSES[name]).backward_all(
        rows_of(batch, i, i + 1) for i in range(5)
    )
    assert_matches(report, model, expected)


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_masks_splits_and_failures(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    loss, samples = chance.choice(list(LOSSES.values())), chance.randint(6, 24)
    empty = chance.sample(range(5, samples), chance.randint(0, samples - 5))
    model, batch = mlp(), sequences(samples, chance.randint(2, 5), chance.random(), empty)
    loss_value, expected = unsplit(model, plain(loss), batch)
    earlier = chance.random() < 0.5
    if earlier:
        plain(loss)(model, on_device(batch)).backward()
    cap(chance.choice(list(model)), chance.randint(5, 9), chance.choice(["forward", "backward"]))
    calls, unlucky = iter(range(10**6)), chance.randint(0, 12)
    fail_in(
        chance.choice(list(model)), lambda rows: next(calls) == unlucky and rows > 1, "backward"
    )
    accumulator = Accumulator(model, loss, grad_accum=chance.choice(["auto", NO_PROBE]))
    cut = chance.randint(5, samples - 1)
    if chance.random() < 0.5:
        report = accumulator.backward(batch)
    else:
        report = accumulator.backward_all([rows_of(batch, 0, cut), rows_of(batch, cut, samples)])
    assert_matches(report, model, (loss_value, expected * (1 + earlier)))


def test_parts_of_two_two_and_one():
    model = Toy()
    report = Accumulator(model, toy_loss, grad_accum=3).backward(double([1, 2, 3, 4, 5]))
    assert (report.loss.item(), model.w.grad.item()) == pytest.approx((3, 3), rel=1e-12)


@pytest.mark.parametrize(
    ("losses", "mask", "expected"),
    [
        ([[4, 0, 0], [1, 1, 1]], [[1, 0, 0], [1, 1, 1]], 1.75),
        ([[9, 9], [2, 4]], [[0, 0], [1, 1]], 3.0),
        ([[1], [1], [2], [2]], [[1], [1], [3], [3]], 1.75),
    ],
)
def test_tokens_weigh_the_same_in_every_row(losses, mask, expected):
    model = Toy()
    accumulator = Accumulator(model, lambda m, b: (m(b[0]) * b[1]).sum() / b[1].sum(), grad_accum=2)
    report = accumulator.backward((double(losses), double(mask)))
    assert (report.loss.item(), model.w.grad.item()) == pytest.approx(
        (expected, expected), rel=1e-12
    )


def test_class_weights_in_halves():
    def loss(model, batch):
        log_likelihoods = -model(batch[0])[:, None].expand(-1, 2)
        return F.nll_loss(log_likelihoods, batch[1], weight=on_device(double([1, 3])))

    batch = (double([1, 1, 2, 2]), torch.tensor([0, 0, 1, 1]))
    assert Accumulator(Toy(), loss, grad_accum=2).backward(batch).loss == 1.75


def test_causal_labels_count_after_the_shift():
    model = on_device(nn.Embedding(1, 10, _weight=torch.zeros(1, 10, dtype=torch.float64)))

    def loss(model, labels):
        return F.cross_entropy(model(torch.zeros_like(labels))[:, :-1].mT, labels[:, 1:])

    report = Accumulator(model, loss, grad_accum=2).backward(
        torch.tensor([[5, 6, 7, 8], [-100, -100, 7, 8]])
    )
    assert report.loss.item() == pytest.approx(2.3026, abs=1e-4)
    assert model.weight.grad[0, 5:9].tolist() == pytest.approx(
        [0.1, 0.1 - 1 / 5, 0.1 - 2 / 5, 0.1 - 2 / 5]
    )


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


def dice(model, b):
    p = model(b["x"]).sigmoid()
    return 1 - 2 * (p * b["t"]).sum() / (p.sum() + b["t"].sum())


SUMS = {
    "rmse": lambda m, b: squares(m, b).mean().sqrt(),
    "dice": dice,
    "times a reciprocal count": lambda m, b: masked(m, b) * (1 / b["mask"].sum()),
    "times a share": lambda m, b: squares(m, b).mean() * b["mask"].double().mean(),
    "another's count": lambda m, b: squares(m, b).sum() / b["mask"].sum().clamp(min=1),
}
COUPLED = {
    "in-batch negatives": contrastive,
    "negatives with noise": lambda m, b: contrastive(m, {"x": b["x"] + torch.randn_like(b["x"])}),
    "negatives beside an idle draw": lambda m, b: contrastive(m, b) + 0 * random.random(),
    "negatives not yet weighted": lambda m, b: entropy(m, b) + 0.0 * contrastive(m, b),
    "interleaved pairs": lambda m, b: in_batch_negatives(m, b["x"][:, 0].view(-1, 2, 4).unbind(1)),
    "normalised inside": lambda m, b: (squares(m, b) * b["mask"] / b["mask"].sum()).sum(),
    "only whole": lambda m, b: (
        squares(m, b).view(-1, 16).sum(1).topk(1 + (len(b["x"]) > 4)).values.mean()
    ),
    "batch variance": lambda m, b: entropy(m, b) + m(b["x"]).var(0).mean(),
    "variance of no weight": lambda m, b: entropy(m, b) + 0.0 * squares(m, b).var(0).mean(),
    "normalised targets": lambda m, b: F.mse_loss(m(b["x"]), b["t"] - b["t"].mean(0)),
    "optional mean of all": lambda m, b: (
        entropy(m, b) + ((squares(m, b) * b["mask"]).mean() if b["mask"].any() else 0)
    ),
}


@pytest.mark.parametrize("loss", SUMS.values(), ids=SUMS)
@pytest.mark.parametrize("empty", [(), (6, 7, 8), range(6)])
def test_any_function_of_sums_runs_in_one_pass(loss, empty):
    model, batch = mlp(), sequences(12, empty=empty)
    accumulator = Accumulator(model, loss, grad_accum=4)
    for batches in ([batch], halves(batch), iter(halves(batch))):
        assert not assert_step_is_exact(accumulator, model, loss, batch, batches).whole_loss
    evaluated = accumulator.evaluate(halves(batch))
    assert relative_error(evaluated.loss, loss(model, on_device(batch))) < 1e-9


@pytest.mark.parametrize("loss", COUPLED.values(), ids=COUPLED)
def test_a_coupled_loss_is_exact_in_a_batch_or_a_list_and_refused_in_a_stream(loss):
    model, batch = mlp(), sequences(24, empty=range(16, 24))
    for batches in ([batch], halves(batch)):
        model.zero_grad()
        torch.manual_seed(1)
        report = Accumulator(model, loss, grad_accum=3).backward_all(batches)
        torch.manual_seed(1)
        assert_matches(report, model, unsplit(model, loss, batch))
        assert report.whole_loss
    with refused(r"Pass a list.*one loader batch.*Loss\(total, count\).*reduction="):
        Accumulator(model, loss, grad_accum=3).backward_all(iter(halves(batch)))


def test_a_loss_that_passes_through_a_custom_function_runs_whole():
    def loss(model, batch):
        return Opaque.apply(entropy(model, batch))

    model, batch = mlp(), sequences(12)
    accumulator = Accumulator(model, loss, grad_accum=3)
    assert assert_step_is_exact(accumulator, model, loss, batch).whole_loss


def test_in_batch_negatives_are_exact_even_if_only_one_sample_fits():
    model, batch = mlp(), pairs(sequences(4))
    expected = unsplit(model, in_batch_negatives, batch)
    cap(model[0], 1)
    assert_matches(Accumulator(model, in_batch_negatives).backward(batch), model, expected)


def test_a_term_that_joins_later_gets_a_check_of_its_own():
    def loss(model, batch):
        return entropy(model, batch) + (masked(model, batch) / 4 if batch["late"] else 0)

    model, batch = mlp(), sequences(12) | {"late": True}
    accumulator = Accumulator(model, loss, grad_accum=3)
    accumulator.backward(batch | {"late": False})
    model.zero_grad()
    assert_matches(accumulator.backward(batch), model, unsplit(model, loss, batch))


@pytest.mark.parametrize(("reduction", "reduce"), [("mean", torch.mean), ("sum", torch.sum)])
def test_a_declared_reduction_replaces_the_record(reduction, reduce):
    def loss(model, batch):
        return Opaque.apply(reduce(squares(model, batch)))

    model, batch = mlp(), sequences(7)
    expected = unsplit(model, loss, batch)
    accumulator = Accumulator(model, loss, grad_accum=3, reduction=reduction)
    assert_matches(accumulator.backward(batch), model, expected)
    assert (
        relative_error(
            accumulator.evaluate([rows_of(batch, 0, 2), rows_of(batch, 2, 7)]).loss, expected[0]
        )
        < 1e-9
    )


@pytest.mark.parametrize(
    "name", ["ignored labels", "class weights", "masked mean, clamped", "selected elements"]
)
def test_a_declared_mean_uses_the_count_that_shows(name):
    model, loss, batch = mlp(), LOSSES[name], sequences(12, empty=(0, 1, 2))
    accumulator = Accumulator(model, loss, grad_accum=4, reduction="mean")
    for batches in ([batch], halves(batch), iter(halves(batch))):
        assert not assert_step_is_exact(accumulator, model, loss, batch, batches).whole_loss
    evaluated = accumulator.evaluate(halves(batch))
    assert relative_error(evaluated.loss, loss(model, on_device(batch))) < 1e-9


@pytest.mark.parametrize("parts", [2, 5, 12])
def test_a_declared_mean_over_samples_is_not_weighted_by_one_samples_count(parts):
    def loss(model, batch):
        rows = zip(model(batch["x"]).square().sum(-1), batch["mask"], strict=True)
        return sum((own * mask).sum() / mask.sum().clamp(min=1) for own, mask in rows) / len(
            batch["x"]
        )

    model, batch = mlp(), sequences(12)
    accumulator = Accumulator(model, loss, grad_accum=parts, reduction="mean")
    assert_step_is_exact(accumulator, model, loss, batch, [batch])
    assert (
        relative_error(accumulator.evaluate(halves(batch)).loss, loss(model, on_device(batch)))
        < 1e-9
    )
    with pytest.raises(ValueError, match=r"only `Loss\(total, count\)` can say"):
        accumulator.backward_all(iter(halves(batch)))


@functools.cache
def private(device):
    return torch.Generator(device)


RANDOM = {
    "noise": lambda m, b: F.mse_loss(
        m(b["x"] + torch.randn_like(b["x"])), torch.rand(b["t"].shape).to(b["t"])
    ),
    "python": lambda m, b: squares(m, b | {"x": b["x"] * random.random()}).mean(),
    "own generator": lambda m, b: (
        squares(m, b | {"t": torch.poisson(b["t"] * 9, private(b["t"].device))}).sum() / 7
    ),
    "random mask": lambda m, b: (
        masked(m, c := b | {"mask": torch.bernoulli(b["t"][..., 0])}) / c["mask"].sum()
    ),
    "time steps": lambda m, b: squares(
        m, b | {"t": b["t"] * torch.randint(0, 9, (len(b["t"]), 1, 1), device=b["t"].device)}
    ).mean(),
    "coin per sample": lambda m, b: (
        squares(m, b).T * torch.tensor([random.random() < 0.3 for _ in b["x"]]).to(b["x"].device)
    ).mean(),
    "shuffle": lambda m, b: squares(m, b | {"x": b["x"][:, torch.randperm(4)]}).mean(),
}


@pytest.mark.parametrize("loss", RANDOM.values(), ids=RANDOM)
def test_a_random_loss_runs_in_one_pass(loss):
    model = mlp(between=[nn.Dropout()])
    assert not Accumulator(model, loss, grad_accum=3).backward(sequences(12)).whole_loss


def test_terms_with_proportional_counts_take_one_pass():
    calls = UserList()

    def loss(model, batch):
        calls.append(len(batch["x"]))
        return squares(model, batch).mean() + model(batch["x"]).abs().mean() + penalty(model)

    accumulator = Accumulator(mlp(), loss, grad_accum=3)
    for _ in range(3):
        accumulator.backward(sequences(8))
    calls.clear()
    accumulator.backward(sequences(8))
    assert calls == [3, 3, 2]


def test_a_declared_loss_is_taken_on_trust():
    def loss(model, batch):
        return Loss(contrastive(model, batch) * len(batch["x"]), len(batch["x"]))

    def by_halves(model, batch):
        return sum(contrastive(model, half) for half in halves(batch)) / 2

    model = mlp()
    assert_step_is_exact(Accumulator(model, loss, grad_accum=2), model, by_halves, sequences(8))


@pytest.mark.parametrize(("container", "batches"), [(list, 1), (list, 2), (iter, 2)])
@pytest.mark.parametrize(
    "name", ["ignored labels", "label smoothing", "mse", "masked mean, clamped", "sum", "declared"]
)
@cpu_only
def test_the_host_never_reads_from_the_device(name, container, batches):
    """A meta tensor has no value, so any synchronisation would raise."""
    model = mlp().to("meta")
    accumulator = Accumulator(model, LOSSES[name], grad_accum=3)
    report = accumulator.backward_all(container([sequences(9)] * batches))
    assert report.loss.is_meta
    assert all(parameter.grad.is_meta for parameter in model.parameters())

"""One pass is kept only while checks confirm it, and the checks leave no trace."""

import itertools
import logging
from collections import UserList
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from autoaccum import Accumulator, Auto, Loss, memory_limit
from tests.loss.losses import (
    LOSSES,
    assert_step_is_exact,
    contrastive,
    entropy,
    halves,
    masked,
    penalty,
    refused,
    sequences,
    squares,
)
from tests.step.test_transaction import FailOnce
from tests.support import (
    assert_matches,
    cap,
    classification,
    cpu_only,
    cross_entropy,
    each_device,
    gradient,
    mlp,
    relative_error,
    unsplit,
)

device = each_device()
masked_mean = LOSSES["masked mean"]


@cpu_only
def test_checks_run_at_split_steps_1_16_and_256():
    def loss(model, batch):
        calls.append(None)
        return entropy(model, batch)

    calls, checked, batch = UserList(), [], sequences(4)
    accumulator = Accumulator(mlp(), loss, grad_accum=2)
    for step in range(1, 260):
        calls.clear()
        accumulator.backward(batch)
        checked += [step] * (len(calls) > 2)
    assert checked == [1, 16, 256]


@cpu_only
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_state_keeps_the_mode(version):
    def loss(model, batch):
        return entropy(model, batch) + LOSSES["sum over a constant"](model, batch)

    model = mlp()
    accumulator = Accumulator(model, loss, grad_accum=2)
    stored = Path(__file__).parents[1] / f"fixtures/accumulator-format-{version}-checked.pt"
    accumulator.load_state_dict(torch.load(stored))
    assert "a pass of their own" in accumulator.findings()
    assert not assert_step_is_exact(accumulator, model, loss, sequences(4)).whole_loss


TURNS = {
    "a count and a constant": (masked_mean, LOSSES["sum over a constant"]),
    "a length and a plain sum": (LOSSES["sum over length"], masked),
    "a lazy regulariser": (masked_mean, lambda m, b: squares(m, b).sum() / 100 + masked_mean(m, b)),
    "a penalty and a sum": (
        lambda m, b: entropy(m, b) + penalty(m),
        lambda m, b: entropy(m, b) + masked(m, b),
    ),
}


@pytest.mark.parametrize("losses", TURNS.values(), ids=TURNS)
def test_losses_that_take_turns_keep_their_own_weights(losses):
    def loss(model, batch):
        return losses[batch["turn"]](model, batch)

    model = mlp()
    accumulator = Accumulator(model, loss, grad_accum=2)
    for turn in (0, 0, 0, 1, 0, 1, 0):
        batch = sequences(6, empty=(0, 1)) | {"turn": turn}
        assert not assert_step_is_exact(accumulator, model, loss, batch).whole_loss


def test_a_divisor_that_is_a_constant_at_some_steps_only():
    def loss(model, batch):
        constant = torch.tensor(32, device=batch["x"].device)
        return masked(model, batch) / (batch["mask"].sum() if batch["turn"] else constant)

    model = mlp()
    accumulator = Accumulator(model, loss, grad_accum=2)
    for turn in (0, 0, 0, 1, 0):
        assert_step_is_exact(accumulator, model, loss, sequences(6, empty=(0, 1)) | {"turn": turn})


@pytest.mark.parametrize("hidden", [0, 3])
def test_a_constant_beside_a_weight_of_zero_is_reported_once(hidden):
    def loss(model, batch):
        return 1 + squares(model, batch).sum() / 128 + 0.0 * (hidden + masked(model, batch))

    model = mlp()
    accumulator = Accumulator(model, loss, grad_accum=2)
    for _ in range(2):
        assert not assert_step_is_exact(accumulator, model, loss, sequences(8)).whole_loss


def test_a_zero_stand_in_is_not_taken_for_a_term_under_weights_that_are_tensors():
    def loss(model, batch):
        total = masked(model, batch)
        term = total / len(batch["x"]) if batch["mask"].any() else total * 0
        return (torch.stack([term]) * term.new_ones(1)).sum()

    model, batch = mlp(), sequences(12, empty=(0, 1, 2))
    report = Accumulator(model, loss, grad_accum=2).backward_all(halves(batch))
    assert_matches(report, model, unsplit(model, loss, batch))


def test_a_figure_of_the_batch_that_is_only_logged_raises_no_doubt():
    def loss(model, batch):
        spread = (batch["t"] - batch["t"].mean()).pow(2).sum()
        return masked_mean(model, batch), 1 - squares(model, batch).sum().detach() / spread

    model, batch = mlp(), sequences(12)
    accumulator = Accumulator(model, loss, grad_accum=2)
    assert not assert_step_is_exact(accumulator, model, masked_mean, batch).whole_loss


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, b: (squares(m, b) * b["mask"] / b["mask"].double().mean()).mean(),
        lambda m, b: squares(m, b).sum(1).topk(min(32, len(b["x"]))).values.mean(),
        lambda m, b: F.binary_cross_entropy_with_logits(
            m(b["x"]), b["t"], pos_weight=b["mask"].double().mean()
        ),
    ],
    ids=["scaled samples", "a ranking", "a criterion's weight"],
)
def test_coupling_that_the_checked_data_hide_is_still_found(loss):
    model, batch = mlp(), sequences(12, keep=1.0)
    accumulator = Accumulator(model, loss, grad_accum=2)
    assert assert_step_is_exact(accumulator, model, loss, batch).whole_loss
    with refused():
        Accumulator(model, loss).backward_all(iter(halves(batch)))


def test_a_split_that_an_oom_has_made_finer_is_checked_again():
    def balanced(model, batch):
        counts = F.one_hot(batch[1], 3).sum(0).double()
        return F.cross_entropy(model(batch[0]), batch[1], weight=1 / counts.clamp(min=1))

    model, x = mlp(), classification(16)[0]
    batch = x, torch.tensor([0, 0, 0, 0, 1, 1, 2, 2] * 2)  # Its halves are alike.
    expected = unsplit(model, balanced, batch)
    cap(model[0], 3, "backward")
    report = Accumulator(model, balanced, grad_accum=Auto(probe=False)).backward(batch)
    assert_matches(report, model, expected)


def test_a_term_of_the_data_is_not_taken_for_a_penalty_at_a_head_of_zeros():
    def loss(model, batch):
        gates = model(batch["x"]).flatten(0, 1).softmax(-1)
        load = F.one_hot(gates.argmax(-1), 3).double().mean(0)
        return masked_mean(model, batch) + (load * gates.mean(0)).sum()

    model = mlp()
    for parameter in model[-1].parameters():
        torch.nn.init.zeros_(parameter)
    assert_step_is_exact(
        Accumulator(model, loss, grad_accum=2), model, loss, sequences(12, empty=(0, 1))
    )


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, b: masked(m, b) / max(b["mask"].sum().item(), 1) / 2,
        lambda m, b: LOSSES["masked mean, python"](m, b) + entropy(m, b, reduction="sum"),
    ],
    ids=["a scaled clamp", "a sum beside it"],
)
def test_a_stream_may_start_with_nothing_to_count(loss):
    model, batch = mlp(), sequences(6, empty=(0, 1, 2))
    assert_step_is_exact(Accumulator(model, loss), model, loss, batch, iter(halves(batch)))


def test_a_mean_of_all_samples_that_one_batch_of_a_stream_leaves_out_is_refused():
    def loss(model, batch):
        errors = squares(model, batch)
        return errors.mean() if batch["mask"].any() else errors.sum() * 0

    with refused("branches"):
        Accumulator(mlp(), loss).backward_all(iter(halves(sequences(24, empty=range(12)))))


def test_a_loop_that_skips_empty_samples_is_refused_in_a_stream():
    def loss(model, batch):
        pairs = zip(squares(model, batch), batch["mask"], strict=True)
        means = [row[mask].mean() for row, mask in pairs if mask.any()]
        return torch.stack(means).mean() if means else masked(model, batch)

    with refused():
        Accumulator(mlp(), loss).backward_all(iter(halves(sequences(6, empty=(0, 1)))))


def test_a_summed_entropy_is_not_taken_for_a_mean_that_is_left_out():
    def loss(model, batch):
        mean = entropy(model, batch) if batch["mask"].any() else 0
        return mean + entropy(model, batch, reduction="sum")

    model, batch = mlp(), sequences(12, empty=(0, 1, 2))
    assert_step_is_exact(Accumulator(model, loss, grad_accum=2), model, loss, batch, halves(batch))


NOISES = {
    "normal": lambda x: torch.normal(0.0, 1.0, x.shape, device=x.device),
    "normal around": lambda x: torch.normal(x, 0.1),
    "gumbel": lambda x: F.gumbel_softmax(x, hard=True),
    "randint_like": lambda x: torch.randint_like(x, 9),
    "randint": lambda x: torch.randint(low=0, high=9, size=x.shape, device=x.device),
    "uniform": lambda x: torch.empty_like(x).uniform_(-1, 1),
    "numpy": lambda x: x.new_tensor(np.random.randn(*x.shape)),
}


def noisy(noise):
    return lambda m, b: masked_mean(m, b | {"x": b["x"] + 1e-4 * noise(b["x"])})


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_noise_is_not_taken_for_coupling(noise):
    model, batch = mlp(), sequences(12, empty=range(4))
    Accumulator(model, noisy(noise)).backward_all(iter(halves(batch)))
    assert relative_error(gradient(model), unsplit(model, masked_mean, batch)[1]) < 1e-2


@pytest.mark.parametrize("mended", [masked_mean, lambda m, b: Loss(masked(m, b), b["mask"].sum())])
def test_a_stored_doubt_does_not_keep_a_mended_loss_from_a_stream(mended):
    model, batch = mlp(), sequences(12)
    before = Accumulator(model, contrastive, grad_accum=2)
    assert before.backward(batch).whole_loss
    after = Accumulator(model, mended)
    after.load_state_dict(before.state_dict())
    assert_step_is_exact(after, model, masked_mean, batch, iter(halves(batch)))


def test_a_batch_that_raises_leaves_no_doubt(caplog):
    def loss(model, batch):
        if batch["bad"]:
            raise KeyError("a bad batch")
        return entropy(model, batch)

    model = mlp()
    accumulator = Accumulator(model, loss, grad_accum=2)
    with caplog.at_level(logging.INFO, "autoaccum"), pytest.raises(KeyError):
        accumulator.backward(sequences(8) | {"bad": True})
    assert not assert_step_is_exact(
        accumulator, model, loss, sequences(8) | {"bad": False}
    ).whole_loss
    assert "whole batch" not in caplog.text


def test_an_oom_in_a_check_changes_no_result():
    model, batch = mlp(), sequences(8)
    expected, setting = unsplit(model, masked_mean, batch), Auto(probe=False, max_microbatch_size=4)
    for number in itertools.count(3, step=29):
        model.zero_grad()
        accumulator = Accumulator(model, masked_mean, grad_accum=setting)
        with FailOnce(number) as failure:
            report = accumulator.backward(batch)
        assert_matches(report, model, expected)
        assert not report.whole_loss
        if failure.left >= 0:
            break


@cpu_only
@pytest.mark.parametrize("classes", [128, 192, 256, 320, 512])
def test_a_check_takes_about_as_much_memory_as_its_step(classes):
    def peak(reduction):
        model.zero_grad()
        with memory_limit(1.0, model) as memory:
            Accumulator(model, cross_entropy, grad_accum=4, reduction=reduction).backward(batch)
        return memory.peak

    model = mlp(hidden=256, between=[torch.nn.Tanh() for _ in range(6)], outputs=classes)
    batch = classification(1024)
    assert peak(None) <= 1.1 * peak("mean")

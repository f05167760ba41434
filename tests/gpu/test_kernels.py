"""CUDA graphs, cuDNN's own random state, and kernels that refuse large inputs."""

import copy
from collections import UserList

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoaccum import Accumulator, TwoStage
from tests import emulator
from tests.gpu.support import CUDA, in_new_process, on_card, without_values
from tests.support import (
    NO_PROBE,
    assert_matches,
    cap,
    classification,
    cross_entropy,
    gradient,
    mlp,
    relative_error,
    unsplit,
)

pytestmark = pytest.mark.gpu

INDUCTOR = pytest.param({"mode": "reduce-overhead"}, marks=pytest.mark.real_card, id="inductor")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("options", [{"backend": "cudagraphs"}, INDUCTOR])
def test_cuda_graphs_train_in_parts(options, stream):
    def loss(model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits, batch[1]), logits

    model = mlp().to(CUDA)
    model.unused = nn.Parameter(torch.ones(3, device=CUDA))
    accumulator = Accumulator(torch.compile(model, **options), loss, grad_accum=2, reduction="mean")
    try:
        for _ in range(4):  # A warm-up, a recording, and replays.
            x, y = classification(16)
            model.zero_grad()
            expected = unsplit(model, cross_entropy, on_card((x, y)))
            with without_values():
                report = accumulator.backward_all(
                    zip(x.chunk(1 + stream), y.chunk(1 + stream), strict=True)
                    if stream
                    else [(x, y)]
                )
            assert gradient(model).shape == expected[1].shape  # An overwritten one would raise.
            assert model.unused.grad is None
            if not emulator.is_active():  # Where a replay computes nothing.
                assert_matches(report, model, expected)
                assert relative_error(report.outputs, model(x.to(CUDA))) < 1e-9
    finally:
        torch.compiler.reset()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.tail = nn.LSTM(4, 4, 2, batch_first=True, dropout=0.5), nn.Tanh()

    def forward(self, x):
        return self.tail(self.lstm(x)[0])


@pytest.mark.real_card
def test_a_replayed_lstm_draws_the_same_dropout_mask():
    model, x, seen = Recurrent().to(CUDA), torch.randn(8, 5, 4), UserList()
    model(x.to(CUDA))  # cuDNN's own state now exists, and has moved on from its seed.

    def encode(model, x):
        seen.append(model(x))
        return seen[-1]

    Accumulator(model, TwoStage(encode, lambda m, y: y.var()), grad_accum=2).backward(x)
    assert len(seen) == 4
    assert all(map(torch.equal, seen[:2], seen[2:]))


@pytest.mark.real_card
@pytest.mark.parametrize("most", [4, 0])
def test_a_retried_or_recomputed_lstm_draws_the_same_dropout_mask(most):
    def loss(model, x):
        if not most and "forward" not in vars(model[0]):  # Until the blocks are recomputed.
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return model(x).pow(2).mean()

    model, x = nn.Sequential(Recurrent(), Recurrent()).to(CUDA), torch.randn(8 if most else 1, 5, 4)
    twin, outputs = copy.deepcopy(model).to(CUDA), []
    model(x.to(CUDA))
    state = torch.cuda.get_rng_state()
    cap(model[1].tail, most or 1)
    model[0].lstm.register_forward_hook(lambda *call: outputs.append(call[2][0].detach()))
    report = Accumulator(model, loss, grad_accum=NO_PROBE, reduction="mean").backward(x)
    assert report.retries == 1
    if most:
        torch.cuda.set_rng_state(state)
        Accumulator(twin, loss, grad_accum=2, reduction="mean").backward(x)
        assert torch.equal(gradient(model), gradient(twin))
    else:
        assert len(outputs) == 2 and torch.equal(*outputs)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_attention_with_dropout_on_too_many_rows_is_split(precision):
    def loss(model, x):
        x = model(x)
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).mean()

    model = nn.Linear(16, 16).to(CUDA)
    accumulator = Accumulator(
        model, loss, grad_accum=NO_PROBE, reduction="mean", precision=precision
    )
    with without_values():
        report = accumulator.backward(torch.zeros(70_000, 1, 4, 16))
    # In half precision it depends on the card which kernel runs, and so whether there is a limit.
    assert report.grad_accum in ((2,) if precision == "fp32" else (1, 2))
    assert emulator.is_active() or gradient(model).isfinite().all()


def pool_too_many_elements():
    def loss(model, x):
        images = model(x).view(-1, 1, 1, 1).expand(-1, 1, 256, 256)
        return F.avg_pool2d(images, 1).mean()

    model = nn.Linear(1, 1).half().to(CUDA)
    accumulator = Accumulator(model, loss, grad_accum=NO_PROBE, reduction="mean")
    report = accumulator.backward(torch.zeros(2**15 + 8, 1).half())
    assert (report.grad_accum, report.retries) == (2, 1)


def test_pooling_more_elements_than_an_int_holds_is_split():
    if emulator.is_active():
        in_new_process(pool_too_many_elements, emulator.environment(32768, memory_only=True))
    elif torch.cuda.mem_get_info()[0] > 24 * 2**30:
        pool_too_many_elements()
    else:
        pytest.skip("needs 24 GiB")

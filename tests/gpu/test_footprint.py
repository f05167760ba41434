"""What a step holds on the card, launches there and waits for, beside what a plain loop does."""

from collections import UserList

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoaccum import Accumulator, Trainer
from benchmarks.launches import launches_in
from tests.gpu.support import CUDA, limit, never_waiting, on_card, room_for, wide, without_values
from tests.loss.losses import LOSSES, sequences
from tests.support import MIB, NO_PROBE, assert_matches, classification, cross_entropy, mlp, unsplit

pytestmark = pytest.mark.gpu


def peak_of(work):
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("grad_accum", [1, 3, "auto"])
def test_constant_buffers_are_never_copied_on_the_card(grad_accum):
    model, batch = mlp().to(CUDA), classification(12)
    for layer in model:
        layer.register_buffer("quantised", torch.zeros(40 * MIB, dtype=torch.uint8, device=CUDA))
    plain = peak_of(lambda: cross_entropy(model, on_card(batch)).backward())
    accumulator = Accumulator(model, grad_accum=grad_accum)

    def everything():
        accumulator.backward(batch)
        accumulator.backward_all([batch, batch])
        accumulator.evaluate([batch, batch])
        accumulator.predict(batch)

    assert peak_of(everything) < plain + MIB


def test_a_changing_buffer_with_no_room_for_a_copy_is_saved_on_the_host():
    model, batch = mlp().to(CUDA), classification(12)
    model.register_buffer("queue", torch.zeros(32 * MIB, device=CUDA))

    def enqueue(module, inputs):
        module.queue[-1] += 1

    model.register_forward_pre_hook(enqueue)
    accumulator = Accumulator(model, grad_accum=3, memory_limit=limit(64))
    for _ in range(2):
        accumulator.backward(batch)
    assert model.queue[-1] == 2


@pytest.mark.parametrize("outputs_mib", [160, 400])
def test_extra_outputs_that_crowd_the_card_are_delivered(outputs_mib):
    def loss(model, batch):
        return cross_entropy(model, batch), batch[0][:, :1].repeat(1, MIB // 8)

    model, batch = mlp().to(CUDA), classification(outputs_mib)
    expected = unsplit(model, cross_entropy, on_card(batch))
    accumulator = Accumulator(model, loss, memory_limit=limit(128 if outputs_mib > 200 else 300))
    for _ in range(2):
        model.zero_grad()
        report = accumulator.backward(batch)
        assert_matches(report, model, expected)
        assert report.outputs.shape == (outputs_mib, MIB // 8)
        assert torch.equal(report.outputs[:, -1].cpu(), batch[0][:, 0])
        retries, parts = report.retries, report.grad_accum
        del report
    assert retries == 0 and parts <= 8


def input_heavy_run(pinned, grad_accum, samples):
    model, x = nn.Linear(MIB // 4, 1).to(CUDA), torch.empty(samples, MIB // 4, pin_memory=pinned)
    with without_values(), room_for(128):
        accumulator = Accumulator(
            model, lambda m, x: m(x).mean(), grad_accum=grad_accum, reduction="mean"
        )
        reports = [accumulator.backward(x) for _ in range(4)]
    return [(report.grad_accum, report.retries) for report in reports]


@pytest.mark.parametrize("grad_accum", ["auto", NO_PROBE, 3])
def test_a_pinned_batch_is_split_no_finer_than_an_unpinned_one(grad_accum):
    unpinned = input_heavy_run(False, grad_accum, 250)
    assert input_heavy_run(True, grad_accum, 250) == unpinned
    assert unpinned[-1][0] <= 4


def test_with_room_to_spare_one_part_is_copied_ahead_and_no_more():
    model, held = nn.Linear(MIB // 8, 1).double().to(CUDA), UserList()
    x = torch.randn(48, MIB // 8, dtype=torch.float64).pin_memory()

    def loss(model, x):
        held.append(torch.cuda.memory_allocated())
        return model(x).pow(2).mean()

    expected = unsplit(model, loss, x.to(CUDA))
    accumulator = Accumulator(model, loss, grad_accum=4)
    accumulator.backward(x)
    model.zero_grad()
    idle, reports = torch.cuda.memory_allocated(), []
    peak = peak_of(lambda: reports.append(accumulator.backward(x)))
    assert [round((now - idle) / (12 * MIB)) for now in held[-4:]] == [2, 2, 2, 1]
    assert peak - idle < 30 * MIB
    assert_matches(reports[0], model, expected)


def entropy_and_a_sum(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(logits, batch[1]) + 0.1 * logits.pow(2).sum()


@pytest.mark.parametrize(("loss", "most"), [(cross_entropy, 4), (entropy_and_a_sum, 8)])
def test_an_unsplit_step_adds_few_launches(loss, most):
    model, batch = mlp().to(CUDA), on_card(classification(16))
    accumulator = Accumulator(model, loss)
    accumulator.backward(batch)
    model.zero_grad()
    plain = launches_in(lambda: loss(model, batch).backward())
    model.zero_grad()
    assert 5 < plain < launches_in(lambda: accumulator.backward(batch)) <= plain + most


@pytest.mark.parametrize(
    "name", ["mean and sum", "different counts", "masked mean", "declared list"]
)
def test_an_unsplit_step_never_waits_for_the_card(name):
    batch = {key: value.to(CUDA) for key, value in sequences(12).items()}
    accumulator = Accumulator(mlp().to(CUDA), LOSSES[name])
    accumulator.backward(batch)
    with never_waiting():
        assert accumulator.backward(batch).grad_accum == 1


@pytest.mark.parametrize("parts", [1, 4])
def test_an_fp16_step_with_a_fused_optimizer_never_waits_for_the_card(parts):
    model = wide().float()
    x, y = classification(16)
    batch = (x.float().pin_memory(), y.pin_memory())

    def batches():
        yield batch
        with never_waiting():
            yield from [batch] * 3

    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    options = {"precision": "fp16", "grad_accum": parts, "clip_grad_norm": 1.0, "progress": False}
    assert len(Trainer(model, batches(), optimizers=optimizer, **options).fit().steps) == 4

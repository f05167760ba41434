"""Real CUDA OOMs and real NVML."""

import copy

import pytest
import torch
from torch import nn

from autoaccum import Accumulator, BatchDoesNotFitError, Trainer, memory_limit
from autoaccum.memory import cuda
from tests.gpu.support import CUDA, limit, never_waiting, on_card, wide
from tests.loss.losses import LOSSES, sequences
from tests.support import (
    MIB,
    NO_PROBE,
    assert_matches,
    classification,
    cross_entropy,
    gradient,
    mlp,
    unsplit,
)

pytestmark = pytest.mark.gpu


def test_nvml_knows_this_card_and_agrees_with_cuda():
    torch.zeros(1, device=CUDA)
    card = torch.cuda.get_device_properties(CUDA)
    free = cuda._free_by_uuid(str(card.uuid), card.total_memory)
    assert free == pytest.approx(torch.cuda.mem_get_info(CUDA)[0], abs=0.03 * card.total_memory)


def test_a_plain_loop_runs_out_under_the_limit_and_the_limit_is_put_back():
    model, batch = wide(), on_card(classification(10_000))
    with pytest.raises(torch.OutOfMemoryError), memory_limit(limit(), model):
        cross_entropy(model, batch).backward()
    assert torch.cuda.get_per_process_memory_fraction(CUDA) == 1


@pytest.mark.parametrize(("grad_accum", "pinned"), [("auto", False), (NO_PROBE, True)])
def test_a_real_oom_gives_the_unsplit_gradient(grad_accum, pinned):
    model, batch = wide(), classification(10_001)
    expected = unsplit(model, cross_entropy, on_card(batch))
    batch = tuple(tensor.pin_memory() if pinned else tensor for tensor in batch)
    accumulator = Accumulator(model, grad_accum=grad_accum, memory_limit=limit())
    reports = []
    for _ in range(2):  # Only a step without retries copies ahead.
        model.zero_grad()
        reports.append(accumulator.backward(batch))
        assert_matches(reports[-1], model, expected)
    assert reports[0].grad_accum >= 4
    assert reports[0].retries >= 2 if grad_accum is NO_PROBE else reports[0].retries <= 1


def test_a_card_filled_by_other_tensors_needs_no_limit():
    model, batch = wide(), classification(10_000)
    expected = unsplit(model, cross_entropy, on_card(batch))
    torch.cuda.empty_cache()
    ballast = torch.empty(
        torch.cuda.mem_get_info(CUDA)[0] - 768 * MIB, dtype=torch.uint8, device=CUDA
    )
    report = Accumulator(model, grad_accum=NO_PROBE).backward(batch)
    del ballast
    assert report.retries > 0
    assert_matches(report, model, expected)


def test_a_retry_leaves_no_trace_in_the_cards_generator():
    model, batch = wide([nn.Dropout()]), classification(10_000)
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    report = Accumulator(model, grad_accum=NO_PROBE, memory_limit=limit()).backward(batch)
    state = torch.cuda.get_rng_state(CUDA)
    torch.manual_seed(1)
    Accumulator(twin, grad_accum=report.grad_accum).backward(batch)
    assert report.retries > 0
    assert torch.equal(state, torch.cuda.get_rng_state(CUDA))
    assert torch.equal(gradient(model), gradient(twin))


def test_memory_is_free_after_a_batch_that_does_not_fit():
    model, batch = wide(), (torch.randn(2, 20_000, 4, dtype=torch.float64),)
    # The sum along the positions keeps them from being computed in chunks.
    loss = lambda m, b: m[1:](m[0](b[0]).cumsum(1)).mean()  # noqa: E731
    accumulator = Accumulator(model, loss, memory_limit=limit())
    accumulator.backward((batch[0][:, :1],))  # cuBLAS keeps its workspace.
    before = torch.cuda.memory_allocated(CUDA)
    with pytest.raises(BatchDoesNotFitError) as caught:
        accumulator.backward(batch)
    assert "CUDA out of memory" in str(caught.value)
    assert torch.cuda.memory_allocated(CUDA) == before


@pytest.mark.parametrize("name", ["ignored labels", "mse", "masked mean", "declared"])
def test_a_split_step_never_waits_for_the_card(name):
    batch = {key: value.pin_memory() for key, value in sequences(12).items()}
    accumulator = Accumulator(mlp().to(CUDA), LOSSES[name], grad_accum=4)
    accumulator.backward(batch)
    with never_waiting():
        report = accumulator.backward(batch)
    assert report.loss.is_cuda


@pytest.mark.parametrize("grad_accum", [1, 4])
def test_named_losses_add_no_wait(grad_accum):
    def loss(model, batch):
        own, other = (LOSSES[name](model, batch) for name in ("ignored labels", "masked mean"))
        return {"loss": own, "detached": own.detach(), "other": other, "number": 0.5}

    batch = {key: value.pin_memory() for key, value in sequences(12).items()}
    accumulator = Accumulator(mlp().to(CUDA), loss, grad_accum=grad_accum)
    for _ in range(3):
        accumulator.backward(batch)
    with never_waiting():
        report = accumulator.backward(batch)
    assert [value.is_cuda for value in report.losses.values()] == [True] * 4


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_trainer_learns_under_a_limit(precision):
    model, x = mlp(hidden=4096).float(), torch.randn(4000, 4)
    batches = [(x, x[:, :3].argmax(1))] * 8
    trainer = Trainer(
        model,
        batches,
        eval_dataloader=batches[:1],
        optimizers=torch.optim.AdamW(model.parameters(), 1e-3),
        device="gpu",
        precision=precision,
        memory_limit=limit(64),
        progress=False,
    )
    steps = trainer.fit().steps
    assert steps[-1].grad_accum > 1
    assert trainer.evaluate()["loss"] < 0.5 * steps[0].loss

"""Gradients of bf16 and fp16 weights are about as precise in many parts as in one."""

import contextlib
import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from autoaccum import Accumulator, Auto, Loss, TwoStage, grads, memory_limit
from tests import emulator
from tests.step.test_transaction import FailOnce
from tests.support import (
    MIB,
    NO_PROBE,
    cap,
    classification,
    cpu_only,
    cross_entropy,
    each_device,
    fail_in,
    gradient,
    mlp,
    on_device,
    relative_error,
    unsplit,
)

device = each_device()

both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


@pytest.fixture(params=["device", "host"])
def place(request, monkeypatch):
    keep_sums_on(request.param, monkeypatch)


def keep_sums_on(place, monkeypatch):
    monkeypatch.setattr(grads.Placement, "fits_on_device", lambda *_: place == "device")


def problem(samples, dtype=torch.bfloat16, hidden=32):
    x, y = classification(samples, inputs=16)
    return mlp(16, hidden).to(dtype), (x.to(dtype), y)


def in_batches(batch, size):
    return zip(*(tensor.split(size) for tensor in batch), strict=True)


def assert_precise(model, batch, loss=cross_entropy, scale=1):
    """Within 2.5 times plain PyTorch's own distance from float64."""
    doubles = tuple(t.double() if t.is_floating_point() else t for t in batch)
    exact = unsplit(copy.deepcopy(model).double(), loss, doubles)[1]
    own_error = relative_error(unsplit(model, loss, batch)[1], exact)
    assert relative_error(gradient(model), exact * scale) < 2.5 * own_error
    assert all(p.grad.dtype is p.dtype for p in model.parameters())


@both_types
@pytest.mark.parametrize("parts", [9, 64, 500])
def test_many_parts_lose_no_precision(dtype, parts):
    model, batch = problem(1000, dtype)
    batch[1][::7] = -100
    Accumulator(model, grad_accum=parts).backward(batch)
    assert_precise(model, batch)


@pytest.mark.parametrize(("size", "parts"), [(2, 1), (12, 3), (128, 64)])
def test_a_long_stream_loses_no_precision(size, parts, place):
    model, batch = problem(512)
    Accumulator(model, grad_accum=parts).backward_all(in_batches(batch, size))
    assert_precise(model, batch)


def two_counts(model, batch):
    logits = model(batch[0])
    return functional.cross_entropy(logits, batch[1]) + logits.square().mean()


@pytest.mark.parametrize("size", [400, 100, 4])
def test_terms_with_different_counts_lose_no_precision(size):
    model, batch = problem(400)
    batch[1][::3] = -100
    accumulator = Accumulator(model, two_counts, grad_accum=Auto(max_microbatch_size=2))
    accumulator.backward_all(list(in_batches(batch, size)))
    assert_precise(model, batch, two_counts)


def test_a_stream_of_many_terms_loses_no_precision(monkeypatch):
    def terms(model, batch):
        outputs = model(batch[0])
        return [Loss((outputs[:, i % 3] - i / 80).square().sum(), len(outputs)) for i in range(80)]

    model, batch = problem(8)
    batch[0].requires_grad_()  # Such batches cannot be run again, so no two terms share a pass.
    Accumulator(model, terms).backward_all(iter([batch]))
    assert_precise(model, (batch[0].detach(),), lambda *a: sum(t.total / 8 for t in terms(*a)))


def test_two_stages_lose_no_precision():
    stages = TwoStage(lambda m, b: (m(b[0]), b[1]), lambda m, e: functional.cross_entropy(*e))
    model, batch = problem(512)
    Accumulator(model, stages, grad_accum=256).backward(batch)
    assert_precise(model, batch)


@pytest.mark.parametrize("size", [512, 2])
def test_sparse_gradients_stay_sparse_and_lose_no_precision(size):
    model = on_device(nn.Embedding(3, 64, sparse=True).bfloat16())
    tokens, slopes = torch.randint(2, (512,)), (torch.rand(512, 64) + 1).bfloat16()
    loss, setting = lambda m, b: (m(b[0]) * b[1]).mean(), Auto(max_microbatch_size=2)
    batches = list(in_batches((tokens, slopes), size))
    Accumulator(model, loss, grad_accum=setting).backward_all(batches)
    exact = torch.zeros(3, 64).index_add(0, tokens, slopes.float()) / slopes.numel()
    assert model.weight.grad.is_sparse
    assert relative_error(model.weight.grad.cpu().to_dense(), exact) < 2**-8


def test_a_long_stream_does_not_overflow_under_a_scaler(device):
    model, (x, y) = problem(512, torch.float16)
    batch, scaler = (x, y * 0), torch.amp.GradScaler(device, 2048.0)
    Accumulator(model, scaler=scaler).backward_all(in_batches(batch, 2))
    assert_precise(model, batch, scale=2048)


def test_an_overflow_in_an_early_part_reaches_the_scaler():
    model, batch = problem(32, torch.float16)
    batch[0][0, 0] = torch.inf
    Accumulator(model, reduction="mean", grad_accum=32).backward(batch)
    assert not gradient(model).isfinite().all()


def test_the_final_factor_is_not_rounded_to_half():
    model = on_device(nn.Linear(4096, 2, bias=False).bfloat16())
    nn.init.zeros_(model.weight)
    x, y = torch.randn(512, 4096).bfloat16(), torch.randint(2, (512,))
    y[:52] = -100  # The factor of 512 / 460 lies midway between two bf16 numbers.
    Accumulator(model, grad_accum=8).backward((x, y))
    exact = unsplit(copy.deepcopy(model).double(), cross_entropy, (x.double(), y))[1]
    slope = gradient(model).double().cpu() @ exact.cpu() / exact.square().sum().cpu()
    assert slope.item() == pytest.approx(1, abs=1e-3)


def test_earlier_gradients_are_added_to_and_survive_an_error(place):
    model, batch = problem(256)
    accumulator = Accumulator(model, grad_accum=16)
    for _ in range(2):
        accumulator.backward_all(in_batches(batch, 32))
    assert_precise(model, batch, scale=2)
    earlier = gradient(model)
    with pytest.raises(RuntimeError):
        accumulator.backward_all([batch, batch, batch, (batch[0][:, :3], batch[1])])
    assert torch.equal(gradient(model), earlier)


def test_a_late_oom_counts_nothing_twice(place):
    model, batch = problem(512)
    calls = itertools.count()
    with fail_in(model, lambda rows: next(calls) in (12, 120), "backward"):
        accumulator = Accumulator(model, grad_accum=Auto(probe=False, max_microbatch_size=4))
        assert accumulator.backward_all(in_batches(batch, 64)).retries == 2
    assert_precise(model, batch)


@pytest.mark.parametrize("batches", [1, 3])
def test_an_oom_at_any_allocation_of_the_sums_is_retried_or_cured(batches, place, monkeypatch):
    def failing(method):
        def wrapped(*args):
            with failure:
                return method(*args)

        return wrapped

    for name in ("fold", "unfold"):
        monkeypatch.setattr(grads.Sums, name, failing(getattr(grads.Sums, name)))
    # In a process with other threads, this would hide the host's allocations from `failure`.
    monkeypatch.setattr(grads, "uncounted", contextlib.nullcontext)
    model, batch = problem(20 * batches)
    for number in itertools.count():
        failure, setting = FailOnce(number), Auto(probe=False, max_microbatch_size=2)
        model.zero_grad()
        accumulator = Accumulator(model, reduction="mean", grad_accum=setting)
        accumulator.backward_all(in_batches(batch, 20) if batches > 1 else [batch])
        assert_precise(model, batch)
        if failure.left >= 0:
            break
    assert number > 5


def test_a_weight_that_gets_nothing_keeps_no_gradient():
    first, batch = problem(64)
    model = nn.ModuleList([first, copy.deepcopy(first)])
    for layers in model:
        cap(layers, 2)
    accumulator = Accumulator(model, lambda m, b: cross_entropy(m[branch], b), grad_accum=NO_PROBE)
    for branch in (0, 0, 1):
        model.zero_grad()
        accumulator.backward(batch)
        assert all(parameter.grad is None for parameter in model[1 - branch].parameters())


def test_no_bit_depends_on_where_the_sums_are(monkeypatch):
    model = on_device(nn.Sequential(nn.Conv2d(4, 3, 3), nn.Flatten()))
    model.to(torch.bfloat16, memory_format=torch.channels_last)
    batch, results = (torch.randn(120, 4, 3, 3).bfloat16(), torch.randint(3, (120,))), []
    for place in ("device", "host"):
        keep_sums_on(place, monkeypatch)
        model.zero_grad()
        Accumulator(model, grad_accum=20).backward_all(in_batches(batch, 40))
        results.append(gradient(model))
    assert torch.equal(*results)
    assert_precise(model, batch)


def peak_of(model, batches, parts, limit):
    model.zero_grad()
    accumulator = Accumulator(model, reduction="mean", grad_accum=parts)
    with memory_limit(limit, model) as memory:
        accumulator.backward_all(batches)
        return memory.peak


@cpu_only
@pytest.mark.parametrize(("sizes", "parts"), [([64], 32), ([2] * 32, 1), ([2] * 30 + [900], 1)])
def test_a_fixed_split_fits_wherever_it_would_without_sums(sizes, parts, monkeypatch):
    model, batch = problem(sum(sizes), hidden=512)
    with monkeypatch.context() as patch:
        patch.setattr(grads.Sums, "fold", lambda *_: None)
        least = peak_of(model, list(in_batches(batch, sizes)), parts, 64 * MIB)
    peak_of(model, list(in_batches(batch, sizes)), parts, least)
    assert_precise(model, batch)


@cpu_only
def test_sums_on_the_device_are_counted():
    model, (x, y) = problem(64, hidden=512)
    few, many = (peak_of(model, [(x[:n], y[:n])], n, 64 * MIB) for n in (8, 64))
    assert many - few > 3 * len(gradient(model))


@pytest.mark.parametrize(
    ("dtype", "parts"), [(torch.float32, 32), (torch.float64, 32), (torch.bfloat16, 8)]
)
def test_wide_weights_and_few_parts_need_no_sums(dtype, parts, monkeypatch):
    monkeypatch.delattr(grads.Placement, "choose")
    model, batch = problem(32, dtype)
    Accumulator(model, grad_accum=parts).backward(batch)


def test_without_room_anywhere_the_step_goes_on_and_says_so_once(monkeypatch, caplog):
    keep_sums_on("host", monkeypatch)
    model, batch = problem(32)
    accumulator = Accumulator(model, grad_accum=32)
    monkeypatch.setattr(grads, "available_ram", lambda: 0)
    accumulator.backward(batch)
    assert caplog.text.count("add up in half precision") == 1
    assert relative_error(gradient(model), unsplit(model, cross_entropy, batch)[1]) < 0.03


@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.emulated)], indirect=True
)
@pytest.mark.parametrize("size", [96, 32])
def test_the_host_never_waits_for_the_sums(size, place):
    model, batch = problem(96)
    accumulator = Accumulator(model, grad_accum=16)
    batches = list(in_batches(on_device(batch), size))
    for _ in range(3):  # The first checks do wait.
        accumulator.backward_all(batches)
    before = emulator.counts()["syncs"]
    accumulator.backward_all(batches)
    assert emulator.counts()["syncs"] == before

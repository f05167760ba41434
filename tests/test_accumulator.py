"""The retry: same update, no trace."""

import copy
import logging
import random
import weakref
from collections import UserList
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import autoaccum
from autoaccum import Accumulator, Auto, BatchDoesNotFitError, Loss
from tests.support import (
    KIB,
    MIB,
    NO_PROBE,
    RowsCapped,
    Toy,
    assert_matches,
    cap,
    classification,
    cpu_only,
    cross_entropy,
    current_device,
    each_device,
    fail_in,
    gradient,
    mlp,
    numbers,
    on_device,
    oom,
    relative_error,
    scaled,
    scaled_limit,
    toy_loss,
    unsplit,
    weights,
)

device = each_device()


def seed_all(seed=1):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def draws():
    tensors = torch.rand(()), torch.rand((), device=current_device())
    return *map(float, tensors), random.random(), np.random.randn(), np.random.rand()


def noisy_loss(model, batch):
    x, y = batch
    return cross_entropy(model, (x * random.random() + np.random.randn(), y))


def noisy_model(hidden=256):
    return mlp(hidden=hidden, between=[nn.BatchNorm1d(hidden), nn.Dropout(0.3)])


def test_doubles_until_it_fits_and_counts_each_sample_once(caplog, device):
    model = Toy(cap=2)
    accumulator = Accumulator(model, lambda m, x: (toy_loss(m, x), x), grad_accum=NO_PROBE)
    report = accumulator.backward(numbers(1, 16))
    assert (model.w.grad, report.loss) == (8.5, 8.5)
    assert (report.samples, report.grad_accum, report.retries) == (16, 8, 3)
    assert torch.equal(report.outputs, on_device(numbers(1, 16)))
    assert caplog.messages == [
        f"{device.upper()} out of memory: grad_accum {n} -> {2 * n}, retrying the batch"
        for n in (1, 2, 4)
    ] + [
        "A batch of 16 runs as 8 micro-batches, because larger ones ran out of memory. "
        "Each sample is computed once."
    ]
    assert accumulator.backward(numbers(1, 16)).retries == 0


@pytest.mark.parametrize("grad_accum", ["auto", NO_PROBE])
def test_a_real_memory_limit_gives_the_unsplit_gradient(grad_accum):
    model, batch = mlp(hidden=scaled(512)), classification(1001)
    expected = unsplit(model, cross_entropy, batch)
    limit = scaled_limit(MIB)
    report = Accumulator(model, grad_accum=grad_accum, memory_limit=limit).backward(batch)
    assert_matches(report, model, expected)
    assert report.grad_accum >= 12
    assert report.peak_memory <= limit
    assert (report.retries == 0) == (grad_accum == "auto")


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("layer", range(3))
def test_oom_anywhere_gives_the_unsplit_gradient(layer, phase):
    model, batch = mlp(), classification(11)
    expected = unsplit(model, cross_entropy, batch)
    cap(model[layer], 3, phase)
    assert_matches(Accumulator(model).backward(batch), model, expected)


@pytest.mark.parametrize(("samples", "parts"), [(5, 3), (7, 3), (3, 8), (1, 4)])
def test_uneven_and_small_batches(samples, parts):
    model, batch = mlp(), classification(samples)
    expected = unsplit(model, cross_entropy, batch)
    report = Accumulator(model, grad_accum=parts).backward(batch)
    assert_matches(report, model, expected)
    assert (report.samples, report.grad_accum) == (samples, min(samples, parts))


def test_an_unsplit_step_is_plain_pytorch_bit_for_bit():
    model, batch = mlp().float(), (torch.randn(7, 4), torch.randint(3, (7,)))
    loss, expected = unsplit(model, cross_entropy, batch)
    assert torch.equal(Accumulator(model).backward(batch).loss.cpu(), loss)
    assert torch.equal(gradient(model).cpu(), expected)


@pytest.mark.filterwarnings("ignore:BatchNorm")
@pytest.mark.parametrize("grad_accum", ["auto", NO_PROBE])
def test_a_probed_or_retried_step_is_bit_identical_to_one_at_its_split(grad_accum):
    model, batch = noisy_model(scaled(256)), classification(200)
    twin = copy.deepcopy(model)
    limit = scaled_limit(600 * KIB)
    seed_all()
    report = Accumulator(model, noisy_loss, grad_accum=grad_accum, memory_limit=limit).backward(
        batch
    )
    after = draws()
    seed_all()
    fixed = Accumulator(twin, noisy_loss, grad_accum=report.grad_accum, reduction="mean")
    fixed_report = fixed.backward(batch)
    assert report.grad_accum > 2
    assert after == draws()
    assert torch.equal(report.loss, fixed_report.loss)
    assert torch.equal(gradient(model), gradient(twin))
    assert all(map(torch.equal, model.buffers(), twin.buffers()))


def test_a_failed_forward_leaves_nothing_in_the_running_mean():
    model = on_device(nn.Sequential(nn.BatchNorm1d(1, momentum=0.1), nn.Linear(1, 1)))
    with RowsCapped(2):
        report = Accumulator(model, toy_loss).backward(torch.tensor([[0.0], [2], [4], [6]]))
    assert model[0].running_mean.item() == pytest.approx(0.1 * 3)
    assert (model[0].num_batches_tracked, report.retries) == (1, 1)


def test_replaced_and_resized_buffers_are_rolled_back(device):
    class Counting(Toy):
        def __init__(self):
            super().__init__(cap=2)
            self.register_buffer("seen", torch.tensor(0, device=device))
            self.register_buffer("log", torch.zeros(0, device=device))
            self.register_buffer("flags", torch.zeros(1, dtype=torch.bool, device=device).expand(3))

        def forward(self, x):
            self.seen = self.seen + len(x)
            self.log.resize_(len(self.log) + 1)
            return super().forward(x)

    model = Counting()
    Accumulator(model, toy_loss, reduction="mean").backward(numbers(1, 8))
    assert (model.seen, len(model.log)) == (8, 4)


def test_a_cached_buffer_is_rolled_back_together_with_its_length(device):
    class Cached(Toy):
        def __init__(self):
            super().__init__(cap=4)
            self.length = 1
            self.register_buffer("table", torch.zeros(1, device=device))

        def forward(self, x):
            if x.shape[1] > self.length:
                self.length = x.shape[1]
                self.register_buffer("table", torch.arange(self.length, device=device))
            return super().forward(x + self.table)

    assert Accumulator(Cached(), toy_loss).backward(torch.zeros(8, 5)).loss == 2


def test_adds_to_earlier_gradients_in_place():
    model = Toy(cap=2)
    earlier = model.w.grad = torch.full_like(model.w, 100)
    Accumulator(model, toy_loss).backward(numbers(1, 5))
    assert model.w.grad is earlier
    assert earlier.item() == pytest.approx(103)


def test_parameters_outside_the_model_follow_the_same_contract():
    model, (x, y) = mlp(), classification(9)
    y[:4] = -100
    temperature = nn.Parameter(on_device(torch.tensor(2.0, dtype=torch.float64)))
    x.requires_grad_()

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]) / temperature, batch[1])

    expected = torch.autograd.grad(loss(model, on_device((x, y))), [temperature, x])
    cap(model[0], 3, "backward")
    Accumulator(model, loss).backward((x, y))
    assert relative_error(temperature.grad, expected[0]) < 1e-9
    assert relative_error(x.grad, expected[1]) < 1e-9


def test_an_input_that_starts_to_need_gradients_gets_the_right_ones():
    accumulator, x = (
        Accumulator(Toy(), lambda m, x: m(x)[x > 1].mean(), grad_accum=2),
        numbers(1, 6),
    )
    accumulator.backward(x)
    accumulator.backward(x.requires_grad_())
    assert x.grad.tolist() == pytest.approx([0] + [1 / 5] * 5)


def test_unused_frozen_and_sparse_parameters(device):
    model = nn.ModuleDict({"rows": nn.Embedding(9, 3, sparse=True), "unused": nn.Linear(1, 1)}).to(
        device, torch.float64
    )
    batch = (torch.arange(7), torch.tensor([0, 1, -100, -100, 2, 1, 0]))

    def loss(model, batch):
        return cross_entropy(model["rows"], batch)

    expected = unsplit(model, loss, batch)
    assert_matches(Accumulator(model, loss, grad_accum=3).backward(batch), model, expected)
    assert model["unused"].weight.grad is None


def test_an_oom_in_backward_frees_the_branches_that_it_had_not_reached():
    def loss(model, x):
        alive.append(any(ref() is not None for ref in activations))
        waiting, failing = model(x).exp(), model(x).exp()
        activations.append(weakref.ref(waiting.untyped_storage()))
        if len(x) > 4:
            failing.register_hook(lambda _: _raise(oom()))
        return waiting.sum() + failing.sum()

    def _raise(error):
        raise error

    activations, alive = UserList(), UserList()
    Accumulator(Toy(), loss, grad_accum=NO_PROBE, reduction="sum").backward(numbers(1, 8))
    assert alive == [False] * 3


def test_when_one_sample_does_not_fit_nothing_is_lost_and_memory_is_free():
    model, batch = noisy_model(), classification(8)
    model[1].eval()
    cross_entropy(model, on_device(batch)).backward()
    before, activations = (weights(model), gradient(model)), []
    model[0].register_forward_hook(lambda *call: activations.append(weakref.ref(call[2])))
    cap(model[-1], 0)
    limit = scaled_limit(MIB)
    seed_all()
    expected_draws = draws()
    seed_all()
    with pytest.raises(BatchDoesNotFitError) as caught:
        Accumulator(model, noisy_loss, memory_limit=limit).backward(batch)
    size = f"limit of {limit / MIB:.1f} MiB"
    for fragment in ("one sample", "grad_accum 1, 2, 4, 8", size, "smaller"):
        assert fragment in str(caught.value)
    assert all(map(torch.equal, before, (weights(model), gradient(model))))
    assert draws() == expected_draws
    # `caught` holds the traceback, as a notebook does.
    assert activations
    assert not any(reference() is not None for reference in activations)


def test_weights_over_the_limit_do_not_fit():
    # CUDA checks only new segments against a limit, so a gradient must be too large for an old one.
    limit, model = scaled_limit(1000), mlp(hidden=scaled(8192))
    with pytest.raises(BatchDoesNotFitError, match="The weights take"):
        Accumulator(model, memory_limit=limit).backward(classification(4))


def test_a_batch_that_did_not_fit_does_not_slow_the_next():
    model = Toy(cap=0)
    accumulator = Accumulator(model, toy_loss)
    with pytest.raises(BatchDoesNotFitError):
        accumulator.backward(numbers(1, 8))
    model.cap = None
    assert accumulator.backward(numbers(1, 8)).grad_accum == 1


def test_a_fixed_split_is_never_retried():
    model = Toy(cap=2)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        Accumulator(model, toy_loss, grad_accum=2).backward(numbers(1, 8))
    assert type(caught.value) is torch.OutOfMemoryError
    assert model.w.grad is None


@pytest.mark.parametrize("error", [ValueError("bad"), KeyboardInterrupt()])
def test_other_errors_pass_untouched_and_leave_no_trace(error):
    def loss(model, x):
        if (x == 7).any():
            raise error
        return toy_loss(model, x)

    model = Toy()
    with pytest.raises(type(error)) as caught:
        Accumulator(model, loss, grad_accum=4).backward(numbers(1, 8))
    assert caught.value is error
    assert model.w.grad is None


def test_a_failure_in_a_small_micro_batch_logs_its_size(caplog):
    def loss(model, x):
        return model(x.squeeze()[:]).mean()

    with pytest.raises(IndexError):
        Accumulator(Toy(), loss, grad_accum=3).backward(numbers(1, 5)[:, None])
    assert caplog.messages == ["IndexError in a micro-batch of size 1, cut from a batch of 5"]


@pytest.mark.parametrize("samples", [6, 7, 10, 11, 13])
def test_micro_batches_of_one_are_avoided_where_memory_allows(samples):
    sizes = []

    def loss(model, x):
        sizes.append(len(x))
        return toy_loss(model, x)

    report = Accumulator(Toy(cap=3), loss).backward(numbers(1, samples))
    assert min(sizes[-report.grad_accum :]) >= 2


def test_an_ambiguous_error_gets_a_few_retries_and_is_then_raised():
    errors = UserList()

    def loss(model, x):
        errors.append(RuntimeError("Unable to find a valid cuDNN algorithm to run convolution"))
        raise errors[-1]

    with pytest.raises(RuntimeError) as caught:
        Accumulator(Toy(), loss, grad_accum=NO_PROBE, reduction="mean").backward(numbers(1, 256))
    assert caught.value is errors[0]
    assert len(errors) == 4


def test_a_loss_that_pops_from_its_batch_can_be_retried():
    model, batch = Toy(cap=2), {"x": numbers(1, 8), "shift": np.ones(8)}

    def loss(model, batch):
        batch["shift"] += 1
        return toy_loss(model, batch.pop("x") + on_device(torch.from_numpy(batch["shift"])))

    assert Accumulator(model, loss).backward(batch).loss == 6.5


def test_extra_outputs_come_once_joined_and_detached():
    def loss(model, batch):
        y = model(batch["x"])
        return Loss(y.sum(), len(y)), {"y": y, "ids": batch["ids"]}

    model, ids = Toy(), list("abcdefg")
    calls = iter(range(100))
    fail_in(model, lambda rows: rows > 4 or (rows == 3 and next(calls) == 1), "backward")
    report = Accumulator(model, loss, grad_accum=NO_PROBE).backward(
        {"x": numbers(1, 7), "ids": ids}
    )
    assert report.outputs["ids"] == ids
    assert torch.equal(report.outputs["y"], on_device(numbers(1, 7)))
    assert not report.outputs["y"].requires_grad


def test_fp16_scale_is_applied_and_survives_a_retry(device):
    model, scaler = Toy(cap=2).float(), torch.amp.GradScaler(device, init_scale=1024)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    report = Accumulator(model, toy_loss, scaler=scaler).backward(numbers(1, 4).float())
    assert (report.retries, report.loss, model.w.grad) == (1, 2.5, 2560)
    scaler.step(optimizer)
    scaler.update()
    assert (model.w.item(), scaler.get_scale()) == (0.75, 1024)


def test_a_retry_under_the_users_autocast_reaches_every_weight(device):
    model, batch = mlp().float(), (torch.randn(12, 4), torch.randint(3, (12,)))
    expected = unsplit(model, cross_entropy, batch)
    cap(model[2], 3)
    with torch.autocast(device, torch.bfloat16):
        report = Accumulator(model).backward(batch)
    assert_matches(report, model, expected, tolerance=3e-2)


def test_predictions_come_in_order_after_a_real_oom(caplog):
    model = mlp(hidden=scaled(512), between=[nn.Dropout()])
    batches = [classification(n) for n in (500, 3)]
    accumulator = Accumulator(model, grad_accum=NO_PROBE, memory_limit=scaled_limit(500 * KIB))
    outputs = accumulator.predict_all(batches)
    named = accumulator.predict_all(batches, lambda m, b: {"label": b[1], "text": b[1].tolist()})
    assert "out of memory" in caplog.text
    assert model.training
    assert torch.equal(accumulator.predict(batches[1][0]), outputs[-3:])
    with pytest.raises(TypeError, match="Put it in a list"):
        accumulator.predict_all(batches[0][0])
    inputs = on_device(torch.cat([x for x, _ in batches]))
    assert relative_error(outputs, model.eval()(inputs)) < 1e-12
    assert named["text"] == named["label"].tolist() == torch.cat([y for _, y in batches]).tolist()


@cpu_only
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_state_gives_its_split(version):
    model, batch = mlp(hidden=512), classification(400)
    accumulator = Accumulator(model, memory_limit="1MiB")
    accumulator.load_state_dict(
        torch.load(Path(__file__).parent / f"fixtures/accumulator-format-{version}.pt")
    )
    report = accumulator.backward(batch)
    assert (report.grad_accum, report.retries) == (12, 0)  # The probe alone would say 6.


def test_a_learned_split_can_be_saved_and_is_dropped_with_other_memory():
    model, batch = mlp(hidden=scaled(512)), classification(400)
    tight, roomy = scaled_limit(MIB), scaled_limit(16 * MIB)

    def accumulator(limit):
        return Accumulator(model, grad_accum=NO_PROBE, memory_limit=limit)

    first, same, larger = accumulator(tight), accumulator(tight), accumulator(roomy)
    parts = first.backward(batch).grad_accum
    for other in (same, larger):
        other.load_state_dict(first.state_dict())
    report = same.backward(batch)
    assert (report.grad_accum, report.retries) == (parts, 0)
    assert larger.backward(batch).grad_accum == 1 < parts


def test_memory_stays_flat_over_many_ooms(caplog, device):
    caplog.set_level(logging.ERROR, "autoaccum")
    model, batch = mlp(between=[nn.Dropout()]), classification(8)
    armed = []
    fail_in(model[0], lambda rows: armed and armed.pop(), "backward")
    accumulator, live = Accumulator(model, grad_accum=NO_PROBE), []
    with autoaccum.memory_limit(scaled_limit(8 * MIB), model) as memory:
        fresh = accumulator.state_dict()
        for _ in range(30):
            armed.append(True)
            model.zero_grad()
            accumulator.load_state_dict(fresh)
            assert accumulator.backward(batch).retries == 1
            live.append(memory._tracker.live if device == "cpu" else torch.cuda.memory_allocated())
    assert len(set(live)) == 1


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"grad_accum": 0}, '"auto"'),
        ({"grad_accum": True}, '"auto"'),
        ({"grad_accum": "4"}, '"auto"'),
        ({"memory_limit": "lots"}, "512MiB"),
        ({"reduction": "none"}, '"mean"'),
        ({"batchnorm_group": 0}, "int"),
        ({"precision": "half"}, "bf16"),
        ({"compute_loss": nn.MSELoss()}, "criterion="),
        ({"compute_loss": toy_loss, "criterion": nn.MSELoss()}, "not both"),
        ({"grad_accum": Auto(max_microbatch_size=2), "batchnorm_group": 4}, "Raise it"),
    ],
)
@cpu_only
def test_wrong_arguments_name_the_cure(options, cure):
    with pytest.raises((ValueError, TypeError), match=cure):
        Accumulator(Toy(), **options)


@pytest.mark.parametrize(
    ("loss", "cure"),
    [
        (lambda m, x: m(x), r"\.mean\(\)"),
        (lambda m, x: m(x).mean().item(), "scalar tensor"),
        (lambda m, x: m(x).mean().detach(), "no gradient"),
        (lambda m, x: (m(x).mean(), m(x).sum()), "Add them up"),
        (lambda m, x: [Loss(m(x).sum(), 4), m.w**2], r"Loss\(penalty, 1\)"),
        (lambda m, x: Loss(m(x).sum(), m(x).sum()), "TwoStage"),
        (None, "compute_loss="),
    ],
)
def test_wrong_losses_name_the_cure(loss, cure):
    model = Toy()
    with pytest.raises((ValueError, TypeError), match=cure):
        Accumulator(model, loss).backward(numbers(1, 4))
    assert model.w.grad is None


@cpu_only
def test_lazy_layers_are_refused_with_a_cure():
    with pytest.raises(ValueError, match="Run one small batch"):
        Accumulator(nn.LazyLinear(3))


def test_an_oom_from_the_loader_is_not_retried():
    def batches():
        yield numbers(1, 4)
        raise oom()

    model = Toy()
    with pytest.raises(torch.OutOfMemoryError):
        Accumulator(model, toy_loss).backward_all(batches())
    assert model.w.grad is None

"""A loss that changes state does so once a step, wherever that state lives."""

import copy
import functools
import sys
import types
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoaccum import Accumulator, Auto, BatchDoesNotFitError
from tests.distributed.processes import on_ranks
from tests.distributed.support import needs_fsdp2, share, spread, whole_gradient
from tests.support import (
    KIB,
    NO_PROBE,
    cap,
    classification,
    cpu_only,
    each_device,
    gradient,
    mlp,
    on_device,
    relative_error,
    scaled,
    scaled_limit,
    unsplit,
    weights,
)

device = each_device()

TEMPERATURE = 1.0


def loss_of(logits, batch):
    return F.cross_entropy(logits, batch[1])


# Each gives a loss for a model, and a function that reads its state.


def queue_of_negatives(model):
    def loss(model, batch):
        keys = model(batch[0])
        value = loss_of(torch.cat([keys, keys @ torch.cat(list(queue)).T], 1), batch)
        queue.append(keys.detach())
        return value

    queue = deque([next(model.parameters()).detach().new_ones(2, 3)], maxlen=3)
    return loss, lambda: list(queue)


def running_baseline(model):
    class Reinforce:
        baseline = 0.0

        def __call__(self, model, batch):
            value = (model(batch[0])[:, 0] * (batch[0][:, 0] - self.baseline)).mean()
            self.baseline = 0.9 * self.baseline + 0.1 * batch[0][:, 0].mean().item()
            return value

    return (loss := Reinforce()), lambda: loss.baseline


def annealing_counter(model):
    def loss(model, batch):
        nonlocal calls
        calls += 1
        return loss_of(model(batch[0]) * calls, batch)

    calls = 0
    return loss, lambda: calls


def annealed_global(model):
    def cool():
        global TEMPERATURE
        TEMPERATURE *= 0.9
        return TEMPERATURE

    global TEMPERATURE
    TEMPERATURE = 1.0
    return lambda model, batch: loss_of(model(batch[0]) / cool(), batch), lambda: TEMPERATURE


def setting_in_a_module_of_python(model):
    global config
    config = sys.modules.setdefault("the_config", types.ModuleType("the_config"))
    config.__file__, config.weight = __file__, 1.0

    def loss(model, batch):
        config.weight += 0.5
        return config.weight * loss_of(model(batch[0]), batch)

    return loss, lambda: config.weight


def correct_answers(model):
    def loss(model, batch, seen):
        logits = model(batch[0])
        value = loss_of(logits, batch)
        seen["correct"] += (logits.argmax(1) == batch[1]).sum()
        seen["labels"][0] += len(batch[1])
        return value

    seen = {"correct": 0, "labels": np.zeros(1)}
    return functools.partial(loss, seen=seen), lambda: [seen["correct"], seen["labels"][0]]


def visits_in(table):
    def loss(model, batch):
        for label in batch[1].tolist():
            table[label] += 1
        return loss_of(model(batch[0]) * float(table[0] + table[1]) / 10, batch)

    return loss, lambda: list(table[:3])


def long_array(model):
    return visits_in(np.zeros(5000))


def long_list(model):
    return visits_in([0] * 5000)


def counter_in_a_long_array(model):
    def loss(model, batch):
        table[0, 0] += 1
        return float(table[0, 0]) * loss_of(model(batch[0]), batch)

    table = np.zeros((100, 100))[:, ::2]
    return loss, lambda: table[0, 0]


def history_of_losses(model):
    def loss(model, batch):
        value = loss_of(model(batch[0]), batch)
        history.append(value.item())
        return value

    history = []
    return loss, lambda: history


def best_loss(model):
    def loss(model, batch):
        value = loss_of(model(batch[0]), batch)
        record.best = min(record.best, value.item())
        return value

    record = types.SimpleNamespace(best=np.inf)
    return loss, lambda: record.best


class Averaging(nn.Module):
    """It returns no scalar, so nothing watches its calls in a steady step."""

    def __init__(self, size, start=0):
        super().__init__()
        self.linear, self.start, self.step = nn.Linear(3, 3), start, 0
        self.register_buffer("average", torch.zeros(size))

    def forward(self, x):
        if self.step >= self.start:
            self.average.data.mul_(0.5).add_(x.detach().mean())
        return self.linear(x) + self.average[0].clone()


def buffer_that_averages(model, size=3, start=0):
    model.append(on_device(Averaging(size, start).to(model[0].weight.dtype)))
    return lambda model, batch: loss_of(model(batch[0]), batch), lambda: model[-1].average


def small_buffer_that_starts_late(model):
    return buffer_that_averages(model, start=3)


def large_buffer_that_starts_late(model):
    return buffer_that_averages(model, size=5000, start=3)


def flag_that_flips(model):
    def loss(model, batch):
        nonlocal is_odd
        is_odd = not is_odd
        return loss_of(model(batch[0].roll(int(is_odd), 1)), batch)

    is_odd = False
    return loss, lambda: 1 + is_odd


def long_list_of_averages(model):
    def loss(model, batch):
        torch._foreach_add_(averages, 1.0)
        return loss_of(model(batch[0]), batch)

    averages = [on_device(torch.zeros(2)) for _ in range(100)]
    return loss, lambda: averages


def momentum_teacher(
    model, update=lambda t, s: setattr(t, "data", t.data * 0.9999 + s.data * 1e-4)
):
    def loss(model, batch):
        with torch.no_grad():
            for own, student in zip(teacher.parameters(), model.parameters(), strict=True):
                update(own, student)
            target = teacher(batch[0].flip(1))
        return F.mse_loss(model(batch[0]), target)

    teacher = copy.deepcopy(model)  # Its weights still require gradients.
    start = weights(teacher)
    return loss, lambda: weights(teacher) - start


def teacher_in_place(model):
    return momentum_teacher(model, lambda own, student: own.lerp_(student, 0.1))


def teacher_as_tensors(model):
    def loss(model, batch):
        for name, student in model.named_parameters():
            teacher[name] = teacher[name].lerp(student.detach(), 0.1)
        return F.mse_loss(model(batch[0]), torch.func.functional_call(model, teacher, -batch[0]))

    teacher = {name: p.detach().clone() for name, p in model.named_parameters()}
    return loss, lambda: list(teacher.values())


def target_network(model):
    def loss(model, batch):
        with torch.no_grad():
            goal = target(batch[0].flip(1))
        value = F.mse_loss(model(batch[0]), goal)
        if model.step % 4 == 3:
            target.load_state_dict(model.state_dict())
        return value

    target = copy.deepcopy(model)
    return loss, lambda: weights(target)


def scheduler_in_the_loss(model):
    def loss(model, batch):
        scheduler.step()
        return loss_of(model(batch[0]), batch)

    (optimizer := torch.optim.SGD(model.parameters(), 1.0)).step()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return loss, lambda: [scheduler.last_epoch, optimizer.param_groups[0]["lr"]]


def hook_that_bites_late(model):
    model[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01) if model.step > 2 else grad)
    return lambda model, batch: loss_of(model(batch[0]), batch), lambda: 1


STATEFUL = [
    *(queue_of_negatives, running_baseline, annealing_counter, annealed_global),
    *(setting_in_a_module_of_python, correct_answers, history_of_losses, best_loss),
    *(long_array, long_list, counter_in_a_long_array),
    *(buffer_that_averages, large_buffer_that_starts_late, momentum_teacher, teacher_in_place),
    *(teacher_as_tensors, target_network, scheduler_in_the_loss, hook_that_bites_late),
    *(flag_that_flips, long_list_of_averages, small_buffer_that_starts_late),
]


def flat(value):
    values = value if isinstance(value, list) else [value]
    return torch.cat([torch.as_tensor(own).cpu().double().flatten() for own in values])


def train(make, dtype, steps=5, hidden=8, samples=12, **options):
    """The final weights and state, and the reports. Without options it is plain PyTorch."""
    torch.manual_seed(0)
    model = mlp(hidden=hidden).to(dtype)
    batches = [classification(samples) for _ in range(steps)]
    (loss, state), reports = make(model), []
    accumulator = Accumulator(model, loss, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.2 if hidden == 8 else 0.5 / hidden)
    for step, (x, y) in enumerate(batches):
        model.step = model[-1].step = step
        model.zero_grad()
        if options:
            reports.append(accumulator.backward((x.to(dtype), y)))
        else:
            loss(model, on_device((x.to(dtype), y))).backward()
        optimizer.step()
    return weights(model).cpu(), flat(state()), reports


def assert_ends_as_unsplit(make, dtype=torch.float64, sizes=(), **options):
    expected = train(make, dtype, *sizes)
    *found, reports = train(make, dtype, *sizes, **options)
    # A teacher at a rate of 1e-4 moves by only some hundred roundings of float32.
    tolerances = (1e-9, 1e-9) if dtype is torch.float64 else (1e-5, 1e-2)
    for own, right, tolerance in zip(found, expected, tolerances, strict=False):
        assert own.shape == right.shape and relative_error(own, right) <= tolerance
    return reports


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("make", STATEFUL)
def test_state_ends_as_it_would_unsplit(make, dtype):
    reports = assert_ends_as_unsplit(make, dtype, grad_accum=3)
    assert {report.grad_accum for report in reports} == {3}


@pytest.mark.parametrize("make", STATEFUL)
def test_the_probe_of_a_batch_that_fits_leaves_no_trace(make):
    reports = assert_ends_as_unsplit(make, grad_accum="auto")
    assert {(report.grad_accum, report.whole_loss) for report in reports} == {(1, False)}


@cpu_only
@pytest.mark.parametrize("make", STATEFUL)
def test_real_ooms_leave_no_trace(make):
    options = {"grad_accum": NO_PROBE, "memory_limit": scaled_limit(500 * KIB)}
    assert assert_ends_as_unsplit(make, sizes=(4, scaled(128), 256), **options)[0].retries > 0


def test_a_flag_is_noticed_though_an_even_number_of_calls_puts_it_back():
    assert_ends_as_unsplit(flag_that_flips, grad_accum=2)


def test_state_that_does_not_fit_in_one_call_is_refused():
    model = nn.Sequential(mlp(), Averaging(3).double())
    (loss, calls), _ = annealing_counter(model), cap(on_device(model)[1], 4)
    with pytest.raises(BatchDoesNotFitError, match=r"each call changes `Averaging.average`"):
        Accumulator(model, loss, grad_accum=NO_PROBE).backward(classification(12))
    assert calls() == 0


def test_a_gradient_hook_is_refused_in_a_stream():
    model = mlp()
    loss, model.step = hook_that_bites_late(model)[0], 0
    with pytest.raises(ValueError, match=r"gradient hook on `Linear.weight`.*Pass a list"):
        Accumulator(model, loss).backward_all(iter([classification(6), classification(6)]))


def test_the_log_names_the_variable_and_the_way_back(caplog):
    train(annealing_counter, torch.float64, grad_accum=3)
    (message,) = caplog.messages
    assert "each call changes `calls`. To get one pass back" in message


def test_only_the_steps_that_change_state_leave_one_pass():
    reports = assert_ends_as_unsplit(target_network, sizes=(7,), grad_accum=3)
    assert [report.whole_loss for report in reports] == [False] * 3 + [True] * 2 + [False] * 2


def last_value(model):
    def loss(model, batch):
        model.latest = (logits := model(batch[0])).detach()
        cache.setdefault(logits.shape, "seen")
        return loss_of(logits, batch)

    cache = {}
    return loss, lambda: 1


def list_of_outputs(model):
    def loss(model, batch):
        logits = model(batch[0])
        outputs.append({"logits": logits.detach(), "labels": batch[1]})
        return loss_of(logits, batch)

    outputs = []
    return loss, lambda: [len(outputs), *(t for own in outputs for t in own.values())]


def metric_object(model):
    def loss(model, batch):
        value = loss_of(logits := model(batch[0]), batch)
        metric.update(logits.detach(), batch[1])
        return value

    torchmetrics = pytest.importorskip("torchmetrics")
    metric = on_device(torchmetrics.ConfusionMatrix("multiclass", num_classes=3))
    return loss, metric.compute


def own_generator(model):
    def loss(model, batch):
        return loss_of(model(batch[0]), batch) + 0 * torch.rand((), generator=generator)

    generator = torch.Generator()
    return loss, lambda: 1


@pytest.mark.parametrize("make", [last_value, list_of_outputs, metric_object, own_generator])
def test_what_does_not_accumulate_stays_in_one_pass(make):
    reports = assert_ends_as_unsplit(make, grad_accum=Auto(max_microbatch_size=4))
    assert {(report.grad_accum, report.whole_loss) for report in reports} == {(3, False)}


def test_a_declared_loss_changes_its_state_in_each_micro_batch():
    assert train(annealing_counter, torch.float64, 2, grad_accum=3, reduction="mean")[1] == 6


def test_a_list_of_batches_is_one_step_and_a_stream_is_refused():
    model, batches = mlp(), [classification(6), classification(6)]
    loss, calls = annealing_counter(model)
    accumulator = Accumulator(model, loss, grad_accum=2)
    with pytest.raises(ValueError, match=r"changes `calls`.*Pass a list"):
        accumulator.backward_all(iter(batches))
    assert calls() == 0 and model[0].weight.grad is None
    accumulator.backward_all(batches)
    assert calls() == 1


def test_a_stream_may_meet_a_layer_that_sets_itself_up_once():
    def loss(model, batch):
        if not hasattr(model, "is_ready"):
            model.is_ready, model[0].bias.data = True, model[0].bias.data.clone()
        return loss_of(model(batch[0]), batch)

    model, batch = mlp(), classification(12)
    expected = unsplit(model, loss, batch)[1]
    Accumulator(model, loss).backward_all(zip(*(field.chunk(2) for field in batch), strict=True))
    assert relative_error(gradient(model), expected) < 1e-9


def test_evaluation_changes_state_once_for_each_batch():
    model, batches = mlp(), [classification(12), classification(12)]
    loss, state = history_of_losses(model)
    Accumulator(model, loss, grad_accum=Auto(max_microbatch_size=4)).evaluate(batches)
    expected = [loss_of(model(x), (x, y)).item() for x, y in on_device(batches)]
    assert state() == pytest.approx(expected, rel=1e-9)


@cpu_only
@on_ranks(2)
def test_under_ddp_state_is_each_ranks_own(rank, size):
    model, batch = mlp(), classification(12)
    ddp, (loss, state) = spread(model, "ddp"), correct_answers(model)
    Accumulator(ddp, loss, grad_accum=3 if rank else 1).backward(share(batch, 6, rank))
    assert state()[1] == 6
    expected = unsplit(model, lambda m, b: loss_of(m(b[0]), b), batch)[1]
    assert relative_error(whole_gradient(ddp), expected) < 1e-9


@cpu_only
@needs_fsdp2
@on_ranks(2)
def test_under_fsdp2_state_is_refused_only_in_a_split_batch(rank, size):
    sharded, batch = spread(mlp(), "fsdp"), share(classification(12), 6, rank)
    loss, calls = annealing_counter(sharded)
    with pytest.raises((ValueError, RuntimeError), match=r"changes `calls`.*Use DDP"):
        Accumulator(sharded, loss, grad_accum=2).backward(batch)
    Accumulator(sharded, loss).backward(batch)
    assert calls() == 1

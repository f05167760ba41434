"""Large buffers are copied only if they change, and are rolled back all the same."""

import copy

import pytest
import torch
from torch import nn

from autoaccum import Accumulator, BatchDoesNotFitError, TwoStage
from tests.support import MIB, NO_PROBE, Toy, cpu_only, each_device, numbers, on_device, toy_loss

device = each_device()

WRITES = {
    "in place": lambda module, n: module.bank[-1].add_(n),
    "through data": lambda module, n: module.bank.data[-1].add_(n),
    "new data": lambda module, n: setattr(module.bank, "data", module.bank + n),
    "new tensor": lambda module, n: setattr(module, "bank", module.bank + n),
}


class Bank(Toy):
    """Adds the samples that it sees to the end of a large buffer."""

    def __init__(self, write="in place", active=True):
        super().__init__()
        self.write, self.active = WRITES[write], active
        self.register_buffer("bank", on_device(torch.zeros(10_000)))
        self.register_buffer("constant", on_device(torch.full((10_000,), torch.nan)))

    def forward(self, x):
        if self.active:
            self.write(self, len(x))
        return super().forward(x)


@pytest.mark.parametrize("grad_accum", ["auto", NO_PROBE])
@pytest.mark.parametrize("write", WRITES)
def test_a_large_buffer_counts_each_sample_once(write, grad_accum):
    model = Bank(write)
    # Declared, since a `cap` would refuse the one call on the whole batch that state asks for.
    accumulator = Accumulator(model, toy_loss, grad_accum=grad_accum, reduction="mean")
    for model.cap in (4, None, 2):
        accumulator.backward_all([numbers(1, 8)] * 2)
        accumulator.backward(numbers(1, 8))
    assert model.bank[-1] == 3 * 24


@pytest.mark.parametrize("write", ["new data", "new tensor"])
def test_a_buffer_may_start_to_be_replaced_in_the_very_step_that_is_retried(write):
    model = Bank(write, active=False)
    accumulator = Accumulator(model, toy_loss, reduction="mean")
    for _ in range(3):
        accumulator.backward(numbers(1, 8))
    model.active, model.cap = True, 2
    assert accumulator.backward(numbers(1, 8)).retries == 2
    assert model.bank[-1] == 8


@pytest.mark.parametrize("write", WRITES)
def test_a_buffer_that_starts_to_change_in_mid_run_is_noticed(write):
    model = Bank(write, active=False)
    accumulator = Accumulator(model, toy_loss, reduction="mean")
    accumulator.backward(numbers(1, 8))
    model.active = True
    for model.cap in [None] * 8 + [2]:
        accumulator.backward(numbers(1, 8))
    assert model.bank[-1] == 9 * 8


@pytest.mark.parametrize("write", ["in place", "through data"])
def test_a_change_that_could_not_be_undone_raises_once(write):
    model = Bank(write, active=False)
    accumulator = Accumulator(model, toy_loss, reduction="mean")
    accumulator.backward(numbers(1, 8))
    model.active, model.cap = True, 4
    with pytest.raises(RuntimeError, match=r"`bank` of Bank .* changed it in place"):
        accumulator.backward(numbers(1, 8))
    before, model.cap = model.bank[-1].item(), 1
    accumulator.backward(numbers(1, 8))
    assert model.bank[-1] == before + 8


@pytest.mark.parametrize("write", ["in place", "through data", "new data"])
def test_what_the_user_writes_between_steps_survives_a_retry(write):
    model = Bank(write, active=False)
    accumulator = Accumulator(model, toy_loss, reduction="mean")
    accumulator.backward(numbers(1, 8))
    model.write(model, 5)
    model.cap = 2
    accumulator.backward(numbers(1, 8))
    assert model.bank[-1] == 5


@pytest.mark.parametrize("write", WRITES)
def test_a_step_that_raises_leaves_a_large_buffer_as_it_was(write):
    model = Bank(write)
    model.cap = 4
    with pytest.raises(BatchDoesNotFitError):
        Accumulator(model, lambda m, x: toy_loss(m, x.flatten())).backward_all(
            [numbers(1, 8), numbers(1, 8)[None]]
        )
    assert not model.bank.any()


@pytest.mark.parametrize("write", WRITES)
def test_replayed_passes_change_a_large_buffer_once(write):
    model = Bank(write)
    accumulator = Accumulator(model, TwoStage(Bank.__call__, lambda m, y: y.var()), grad_accum=2)
    for _ in range(2):
        accumulator.backward(numbers(1, 8))
    assert model.bank[-1] == 16


@pytest.mark.parametrize("write", WRITES)
def test_recomputed_blocks_change_a_large_buffer_once(write):
    def loss(model, x):
        if "forward" not in vars(model[0]):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return toy_loss(model, x)

    model = nn.Sequential(*(nn.Sequential(Bank(write), nn.Tanh()) for _ in range(2)))
    accumulator = Accumulator(model, loss, reduction="mean")
    for _ in range(2):
        accumulator.backward(numbers(1, 2))
    assert [block[0].bank[-1] for block in model] == [4, 4]


@cpu_only
def test_the_cpus_meter_counts_the_copy_of_a_changing_buffer_and_no_other():
    def peak(model):
        accumulator = Accumulator(model, toy_loss, memory_limit="64MiB")
        return [accumulator.backward(numbers(1, 8)).peak_memory for _ in range(2)][-1]

    changing = Bank()
    changing.bank = torch.zeros(MIB)
    constant = copy.deepcopy(changing)
    constant.active = False
    assert 4 * MIB < peak(constant) < 4.1 * MIB
    assert 8 * MIB < peak(changing) < 8.1 * MIB


def test_a_late_write_through_data_is_told_soon_where_every_step_rolls_back():
    model = Bank("through data", active=False)
    accumulator = Accumulator(model, TwoStage(Bank.__call__, lambda m, y: y.var()), grad_accum=2)
    with pytest.raises(RuntimeError, match="changed it in place"):
        for step in range(128):
            model.active = step > 70
            accumulator.backward(numbers(1, 4))


@pytest.mark.parametrize("view", [lambda t: t.real, lambda t: t[:, 0], torch.conj, torch.t])
def test_a_large_buffer_may_be_any_view(view):
    model = Toy(cap=4)
    model.register_buffer("table", view(on_device(torch.randn(5000, 2, dtype=torch.cfloat))))
    assert Accumulator(model, toy_loss).backward(numbers(1, 8)).loss == 4.5

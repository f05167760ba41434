"""What a forward pass keeps in plain attributes and frozen parameters is rolled back too."""

import copy

import pytest
import torch
from torch import nn

from autoaccum import Accumulator
from autoaccum.model import TrackedModel
from tests.support import (
    MIB,
    NO_PROBE,
    Toy,
    assert_matches,
    cap,
    classification,
    cpu_only,
    cross_entropy,
    each_device,
    mlp,
    not_emulated,
    numbers,
    on_device,
    toy_loss,
    unsplit,
)

device = each_device()


def zero():
    return on_device(torch.zeros(()))


def frozen():
    return nn.Parameter(zero(), requires_grad=False)


def assign(module, value):
    module.state = value


# How a count of samples starts, is added to, and is read.
STATES = {
    "number": (int, lambda m, n: assign(m, m.state + n), int),
    "tensor": (zero, lambda m, n: assign(m, m.state + n), int),
    "None at first": (lambda: None, lambda m, n: assign(m, zero() + (m.state or 0) + n), int),
    "tuple": (lambda: (zero(),), lambda m, n: assign(m, (m.state[0] + n,)), sum),
    "in place": (zero, lambda m, n: m.state.add_(n), int),
    "in place in a tuple": (lambda: (zero(),), lambda m, n: m.state[0].add_(n), sum),
    "list": (list, lambda m, n: m.state.append(zero() + n), sum),
    "dict": (dict, lambda m, n: m.state.update(h=m.state.get("h", zero()) + n), lambda s: s["h"]),
    "frozen, through data": (frozen, lambda m, n: m.state.data.add_(n), int),
    "frozen, new data": (frozen, lambda m, n: setattr(m.state, "data", m.state + n), int),
    "frozen, replaced": (frozen, lambda m, n: assign(m, nn.Parameter(m.state + n, False)), int),
}


class Stateful(Toy):
    def __init__(self, kind):
        super().__init__()
        start, self.add, self.read = STATES[kind]
        self.state, self.active = start(), True

    def forward(self, x):
        if self.active:
            self.add(self, len(x))
        return super().forward(x)

    def count(self):
        return self.read(self.state)


@pytest.mark.parametrize("grad_accum", ["auto", NO_PROBE])
@pytest.mark.parametrize("kind", STATES)
def test_a_state_counts_each_sample_once(kind, grad_accum):
    model = Stateful(kind)
    # Declared, since a `cap` would refuse the one call on the whole batch that state asks for.
    accumulator = Accumulator(model, toy_loss, grad_accum=grad_accum, reduction="mean")
    for model.cap in (None, 4, 2):
        accumulator.backward(numbers(1, 8))
    assert model.count() == 24


@pytest.mark.parametrize("kind", STATES)
def test_a_state_outside_the_model_counts_each_sample_once(kind):
    teacher = Stateful(kind)
    accumulator = Accumulator(Toy(), lambda model, x: toy_loss(model, teacher(x)), reduction="mean")
    for teacher.cap in (4, 2):
        accumulator.backward(numbers(1, 8))
    assert teacher.count() == 16


@pytest.mark.parametrize("kind", STATES)
def test_a_replay_finds_the_earlier_state_and_leaves_the_later(kind):
    model, x = Stateful(kind), on_device(numbers(1, 4))
    model(x)
    before = TrackedModel(model, None, "fp32").snapshot([model])
    model(x), model(x)
    for _ in range(2):
        with before.revisited():
            assert model.count() == 4
            model(x)
            assert model.count() == 8
        assert model.count() == 12


@not_emulated
def test_an_unsplit_recurrent_state_trains_as_in_a_plain_loop():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = on_device(nn.LSTMCell(4, 3).double())

        def forward(self, x):
            h, c = self.cell(x, getattr(self, "state", None))
            self.state = h.detach(), c.detach()
            return h

    model = Recurrent()
    plain, accumulator = copy.deepcopy(model), Accumulator(model)
    for _ in range(3):
        batch = classification(8)
        model.zero_grad()
        assert_matches(accumulator.backward(batch), model, unsplit(plain, cross_entropy, batch))
        plain(on_device(batch[0]))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
def test_attributes_that_are_only_written_or_cached_change_nothing():
    class Harmless(nn.Module):
        length = 0

        def forward(self, x):
            if x.shape[1] > self.length:
                self.length, self.table = x.shape[1], torch.arange(x.shape[1]).to(x).cos()
            self.attention = x.softmax(1)
            self.picture = self.attention.detach()
            return x * self.table + self.attention

    model, batch = mlp(between=[Harmless()]), classification(8)
    nn.utils.weight_norm(model[0])
    loss = cross_entropy(model, on_device(batch))
    grads = torch.autograd.grad(loss, list(model.parameters()))
    model[1].length = 0
    cap(model, 2)
    accumulator = Accumulator(model)
    for _ in range(2):
        model.zero_grad()
        expected = loss, torch.cat([grad.flatten() for grad in grads])
        assert_matches(accumulator.backward(batch), model, expected)


def test_hooks_and_layers_that_a_first_call_sets_up_are_set_up_once():
    class Late(Toy):
        hooked = False

        def forward(self, x):
            if not self.hooked:
                self.hooked = True
                self.inner.register_forward_hook(lambda module, inputs, output: 2 * output)
            return self.inner(super().forward(x))

    class Built(nn.Module):
        def forward(self, x):
            if not hasattr(self, "layer"):
                self.layer, self.scale = nn.Identity(), 1
            return self.layer(x) * self.scale

    model = Late(cap=4)
    model.inner = Built()
    assert Accumulator(model, toy_loss).backward(numbers(1, 8)).loss == 9


def test_a_frozen_parameter_that_starts_to_change_in_mid_run_is_spared_the_probe():
    model = Stateful("frozen, through data")
    accumulator = Accumulator(model, toy_loss)
    for model.active, width in ((False, 1), (False, 1), (True, 1000)):
        accumulator.backward(numbers(1, 8)[:, None].repeat(1, width))
    assert model.count() == 8


def test_a_change_of_a_frozen_parameter_that_could_not_be_undone_raises():
    model = Stateful("frozen, through data")
    accumulator = Accumulator(model, toy_loss, reduction="mean")
    model.active = False
    accumulator.backward(numbers(1, 8))
    model.active, model.cap = True, 4
    with pytest.raises(RuntimeError, match=r"`state` of Stateful .* changed it in place"):
        accumulator.backward(numbers(1, 8))


@cpu_only
def test_a_frozen_backbone_is_not_copied_on_the_device():
    model = Stateful("frozen, through data")
    model.backbone = nn.Linear(1024, 1024, bias=False).requires_grad_(False)
    accumulator = Accumulator(model, toy_loss, memory_limit="64MiB")
    assert all(accumulator.backward(numbers(1, 8)).peak_memory < 4.1 * MIB for _ in range(2))
    assert model.count() == 16

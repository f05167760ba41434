"""Modules outside the model that the loss calls are treated like the model's own."""

import copy
import gc
import subprocess
import sys
import threading
import weakref
from collections import UserList

import pytest
import torch
from torch import nn

from autoaccum import Accumulator, verify
from tests.support import (
    NO_PROBE,
    Toy,
    assert_matches,
    cap,
    classification,
    cpu_only,
    each_device,
    mlp,
    not_emulated,
    numbers,
    on_device,
    toy_loss,
    unsplit,
)

device = each_device()


def discriminator():
    return mlp(inputs=3, outputs=1, between=[nn.BatchNorm1d(8)])


def fooling(critic, group=None):
    """A generator's loss. With `group`, plain PyTorch's own way to normalise in groups."""

    def loss(model, x):
        fake = model(x)
        scores = torch.cat([critic(part) for part in fake.split(group)]) if group else critic(fake)
        return nn.functional.softplus(-scores).mean()

    return loss


def assert_same_buffers(module, twin):
    torch.testing.assert_close(list(module.buffers()), list(twin.buffers()), rtol=1e-9, atol=1e-12)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", on_device(torch.zeros(())))
        self.rows = 0

    def forward(self, x):
        self.seen += len(x)
        self.rows += len(x)
        return x


@pytest.mark.parametrize("grad_accum", ["auto", NO_PROBE, 1, 4])
@pytest.mark.parametrize("make", [discriminator, lambda: on_device(nn.BatchNorm1d(3).double())])
def test_a_discriminators_batchnorm_is_grouped(make, grad_accum):
    model, critic = mlp(), make()
    plain, twin = copy.deepcopy((model, critic))
    if not isinstance(grad_accum, int):
        cap(model, 8, "backward")
    accumulator = Accumulator(model, fooling(critic), grad_accum=grad_accum, batchnorm_group=4)
    for _ in range(2):
        x = classification(32)[0]
        model.zero_grad()
        assert_matches(accumulator.backward(x), model, unsplit(plain, fooling(twin, 4), x))
        assert_same_buffers(critic, twin)
    assert not any("forward" in vars(module) for module in critic.modules())


@pytest.mark.parametrize("parts", [1, 3])
def test_a_step_updates_a_discriminators_statistics_once(parts):
    model, critic, x = mlp(), discriminator(), classification(16)[0]
    twin = copy.deepcopy(critic)
    report = Accumulator(model, fooling(critic), grad_accum=parts).backward(x)
    assert_matches(report, model, unsplit(model, fooling(twin), x))
    assert_same_buffers(critic, twin)


def test_verify_leaves_a_discriminator_as_it_was():
    critic = discriminator().requires_grad_(False)
    twin = copy.deepcopy(critic)
    verify(mlp(), classification(16)[0], fooling(critic), batchnorm_group=4)
    assert_same_buffers(critic, twin)


@pytest.mark.parametrize("wrap", [lambda m: m, nn.Sequential], ids=["itself", "wrapped anew"])
def test_a_module_may_first_appear_in_the_very_step_that_is_retried(wrap):
    model, counter, steps = Toy(), Counter(), []
    accumulator = Accumulator(model, lambda m, x: toy_loss(m, wrap(counter)(x) if steps[3:] else x))
    for model.cap in (None, None, None, 2, 1):
        steps.append(model.cap)
        accumulator.backward(numbers(1, 8))
    assert counter.seen == counter.rows == 16


def test_a_stream_that_raises_undoes_a_module_met_in_its_second_batch():
    counter = Counter()

    def loss(model, x):
        return toy_loss(model, counter(x) if len(read) > 1 else x)

    def loader():
        for first in (1, 11):
            read.append(first)
            yield numbers(first, first + 3)
        assert counter.seen
        raise LookupError

    read = []
    with pytest.raises(LookupError):
        Accumulator(Toy(), loss, reduction="mean").backward_all(loader())
    assert counter.seen == counter.rows == 0


def test_what_the_loss_sets_for_one_call_does_not_stay():
    critic = discriminator()
    own = [*critic.parameters(), *critic.buffers()]
    other = discriminator().state_dict()

    def loss(model, x):
        training = critic.training
        scores = torch.func.functional_call(critic.eval(), other, model(x))
        critic.train(training)
        return scores.mean()

    Accumulator(mlp(), loss).backward(classification(8)[0])
    assert all(module.training for module in critic.modules())
    assert list(map(id, own)) == list(map(id, [*critic.parameters(), *critic.buffers()]))


@pytest.mark.parametrize("batchnorm_group", [None, 2])
def test_modules_built_for_one_call_die_with_it(batchnorm_group):
    built = []

    def loss(model, x):
        assert not any(ref() for ref in built)
        head = on_device(nn.Sequential(Counter(), nn.Linear(1, 1).double().requires_grad_(False)))
        nn.init.ones_(head[1].weight), nn.init.zeros_(head[1].bias)
        built.extend(map(weakref.ref, head.modules()))
        return head(model(x)[:, None]).mean()

    accumulator = Accumulator(Toy(), loss, grad_accum=4, batchnorm_group=batchnorm_group)
    assert accumulator.backward(numbers(1, 8)).loss == 4.5


def test_a_discriminator_that_is_dropped_is_freed():
    critics = [discriminator()]
    accumulator = Accumulator(mlp(), lambda m, x: fooling(critics[0])(m, x), batchnorm_group=4)
    for _ in range(2):
        accumulator.backward(classification(8)[0])
    layer = weakref.ref(critics.pop()[1])
    gc.collect()
    assert layer() is None


def test_the_modules_of_loaders_metrics_and_other_threads_are_left_alone():
    others = UserList([Counter()])  # The loss's own variables would be rolled back.
    norm = on_device(nn.BatchNorm1d(1).double())

    def loss(model, x):
        thread = threading.Thread(target=lambda: calls.append(len(others[0](x))))
        thread.start(), thread.join()
        return toy_loss(model, x)

    def loader():
        for _ in range(2):
            yield norm(on_device(numbers(1, 8)[:, None])).detach()

    calls = UserList()
    accumulator = Accumulator(Toy(cap=4), loss)
    accumulator.backward_all(loader())
    accumulator.evaluate(loader(), lambda outputs, _: norm(on_device(outputs)))
    assert norm.num_batches_tracked == 6
    assert others[0].rows == sum(calls)


@not_emulated
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_teacher_is_rolled_back():
    model, critic, x = mlp(), discriminator(), classification(8)[0]
    twin = copy.deepcopy(critic)
    scripted = torch.jit.script(critic)
    accumulator = Accumulator(model, fooling(scripted))
    for _ in range(2):
        model.zero_grad()
        assert_matches(accumulator.backward(x), model, unsplit(model, fooling(twin), x))
    assert_same_buffers(scripted, twin)


def test_a_lazy_layer_outside_the_model_is_built_once():
    head = on_device(nn.LazyLinear(1, dtype=torch.float64))
    model, x = mlp(), classification(8)[0]
    report = Accumulator(model, fooling(head)).backward(x)
    assert_matches(report, model, unsplit(model, fooling(head), x))


@pytest.mark.parametrize("what", ["module", "in place", "loss", "loss with a break"])
def test_a_compiled_discriminator_is_grouped_and_compiled_once(what):
    torch.compiler.reset()
    model, critic, graphs = mlp(), discriminator(), []
    twin = copy.deepcopy(critic)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def broken(model, x):
        fake = model(x)
        torch._dynamo.graph_break()
        return nn.functional.softplus(-critic(fake)).mean()

    if what == "module":
        loss = fooling(torch.compile(critic, backend=backend, fullgraph=True))
    elif what == "in place":
        wrapper = type("Critic", (nn.Module,), {"forward": lambda self, x: self.inner(x)})()
        wrapper.inner = critic
        wrapper.compile(backend=backend, fullgraph=True)
        loss = fooling(wrapper)
    elif what == "loss":
        loss = torch.compile(fooling(critic), backend=backend, fullgraph=True)
    else:
        loss = torch.compile(broken, backend=backend)
    accumulator = Accumulator(model, loss, grad_accum=2, batchnorm_group=4)
    for _ in range(3):
        x = classification(16)[0]
        model.zero_grad()
        assert_matches(accumulator.backward(x), model, unsplit(model, fooling(twin, 4), x))
        assert_same_buffers(critic, twin)
    assert len(graphs) == 1 + (what == "loss with a break")


def test_a_module_first_met_in_compiled_code_adds_no_graph():
    torch.compiler.reset()
    counter, graphs = Counter(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    counter.forward = lambda x: counter.seen.add_(len(x)) * 0 + x
    compiled = torch.compile(counter, backend=backend, dynamic=True)
    compiled(on_device(numbers(1, 8)))
    model = Toy(cap=4)
    Accumulator(
        model, lambda m, x: toy_loss(m, compiled(x.clone())), grad_accum=NO_PROBE, reduction="mean"
    ).backward(numbers(1, 8))
    assert (len(graphs), counter.seen) == (1, 16)


@cpu_only
def test_torch_is_as_it_was_between_steps():
    check = """
import torch, autoaccum
before = dict(vars(torch.nn.Module))
accumulator = autoaccum.Accumulator(torch.nn.Linear(2, 2))
accumulator.backward((torch.ones(2, 2), torch.ones(2).long()))
torch.jit.script(torch.nn.Linear(2, 2))
assert dict(vars(torch.nn.Module)) == before
"""
    subprocess.run([sys.executable, "-c", check], check=True)

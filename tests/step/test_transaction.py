"""An OOM at any allocation of a step, the library's own included, changes no result."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from autoaccum import Accumulator, Auto, TwoStage
from autoaccum.memory.tracker import _allocates
from tests.loss.losses import LOSSES, plain, sequences
from tests.support import (
    Toy,
    classification,
    cross_entropy,
    each_device,
    gradient,
    mlp,
    numbers,
    on_device,
    oom,
    relative_error,
    toy_loss,
)

device = each_device()


class FailOnce(TorchDispatchMode):
    """Runs out of memory at the allocating operator with this number."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            return func(*args) if isinstance(args[0], torch.Tensor) else args[0]
        kwargs = kwargs or {}
        on_the_meta_device = str(kwargs.get("device")) == "meta"
        is_a_question = func is torch.ops.aten.is_pinned.default
        if _allocates(func) and not (on_the_meta_device or is_a_question):
            self.left -= 1
            if self.left == -1:
                raise oom()
        return func(*args, **kwargs)


def with_outputs(name):
    return lambda model, batch: (LOSSES[name](model, batch), batch["x"][:, 0] * 2)


def rows_seen(model):
    return model[0].counter.num_batches_tracked


def counting_model():
    """It counts in running statistics, which are rolled back but leave a step in one pass."""

    def count(module, inputs):
        rows_seen(module).add_(len(inputs[0]))

    model = mlp()
    model[0].counter = on_device(torch.nn.BatchNorm1d(1, affine=False).eval())
    model.register_forward_pre_hook(count)
    return model


CASES = {
    "unsplit": ("ignored labels", 4, "backward_all", 1),
    "split": ("ignored labels", 2, "backward_all", 1),
    "sums first": ("different counts", 2, "backward_all", 1),
    "joined": ("masked mean", 4, "backward_all", 2),
    "stream": ("masked mean", 4, "backward_all", 2),
    "evaluation": ("ignored labels", 4, "evaluate", 2),
}


@pytest.mark.parametrize("kind", CASES)
def test_an_oom_at_any_allocation_is_retried_or_cured(kind, device):
    name, most, method, batches = CASES[kind]
    template, batch = counting_model(), sequences(4, length=2)
    plain(LOSSES[name])(template, on_device(batch)).backward()
    loss, earlier = plain(LOSSES[name])(template, on_device(batch)).detach(), gradient(template)
    setting = Auto(probe=False, max_microbatch_size=most)

    def step():
        given = iter([batch] * batches) if kind == "stream" else [batch] * batches
        return getattr(accumulator, method)(given)

    for number in itertools.count(0, 1 if device == "cpu" else 5):
        model = copy.deepcopy(template)
        accumulator = Accumulator(model, with_outputs(name), grad_accum=setting)
        step()  # Past the first check, which has a test of its own.
        model.load_state_dict(template.state_dict())
        for parameter, source in zip(model.parameters(), template.parameters(), strict=True):
            parameter.grad = source.grad.clone()
        with FailOnce(number) as failure:
            report = step()
        if failure.left >= 0:
            break
        trains = method != "evaluate"
        assert relative_error(report.loss, loss) < 1e-9
        assert relative_error(gradient(model), earlier * (1 + trains)) < 1e-9
        assert rows_seen(model) - rows_seen(template) == 4 * batches * (
            1 + (name == "different counts")
        )  # Its calls.
        if trains:
            assert torch.equal(report.outputs.cpu(), (batch["x"][:, 0] * 2).repeat(batches, 1))
    assert number > 15


@pytest.mark.parametrize("number", [0, 1])
def test_an_oom_that_cannot_be_cured_costs_no_earlier_gradients(number, monkeypatch):
    def fail(*args):
        raise oom()

    model = counting_model()
    accumulator, batch = Accumulator(model, LOSSES["mse"]), sequences(4)
    accumulator.backward(batch)
    earlier = gradient(model)
    target = ("model.Snapshot", "accumulator.Accumulator._report")[number]
    monkeypatch.setattr(f"autoaccum.{target}", fail)
    with pytest.raises(torch.OutOfMemoryError):
        accumulator.backward(batch)
    assert torch.equal(gradient(model), earlier)
    assert rows_seen(model) == 4


@pytest.mark.parametrize("kind", ["batch", "stream", "two stages"])
def test_gradients_placed_in_advance_end_as_none_if_they_get_nothing(kind):
    def encode(model, x):
        if len(x) > 4:
            raise oom()
        return model[branch](x)

    def loss(model, x):
        return encode(model, x).pow(2).mean()

    model, x = nn.ModuleList([mlp(), mlp()]), torch.randn(16, 4, dtype=torch.float64)
    stages = TwoStage(encode, lambda model, y: y.pow(2).mean())
    accumulator = Accumulator(model, stages if kind == "two stages" else loss)
    for branch in (0, 0, 1, 0):
        model.zero_grad()
        accumulator.backward_all(iter([x, x]) if kind == "stream" else [x])
        used = list(model[branch].parameters())
        expected = torch.autograd.grad(model[branch](on_device(x)).pow(2).mean(), used)
        assert all(relative_error(p.grad, g) < 1e-9 for p, g in zip(used, expected, strict=True))
        assert all(parameter.grad is None for parameter in model[1 - branch].parameters())


@pytest.mark.parametrize("name", LOSSES)
def test_an_unsplit_step_is_one_forward_and_one_backward_pass(name):
    calls, passes = [], []

    def loss(model, batch):
        calls.append(len(batch["x"]))
        return LOSSES[name](model, batch)

    model, batch = mlp(), sequences(6, empty=(1, 2))
    model[0].weight.register_hook(passes.append)
    accumulator = Accumulator(model, loss, grad_accum=1)
    for _ in range(3):
        accumulator.backward(batch)
    assert (calls, len(passes)) == ([6] * 3, 3)


@pytest.mark.parametrize(
    "name", ["mean and penalty", "different counts", "added in place", "stack of terms"]
)
def test_an_unsplit_batch_with_an_empty_term_is_what_a_split_one_is(name):
    model, batch = mlp(), sequences(6, empty=range(6))
    twin = copy.deepcopy(model)
    expected = Accumulator(twin, LOSSES[name], grad_accum=2).backward(batch)
    accumulator = Accumulator(model, LOSSES[name], grad_accum=1)
    for _ in range(2):
        model.zero_grad()
        assert relative_error(accumulator.backward(batch).loss, expected.loss) < 1e-9
        assert relative_error(gradient(model), gradient(twin)) < 1e-9
    assert expected.loss != 0


class Inside(nn.Module):
    """Computes its loss itself, this many modules down."""

    def __init__(self, name, depth):
        super().__init__()
        self.name, self.inner = name, Inside(name, depth - 1) if depth else mlp()

    def forward(self, batch):
        return (
            self.inner(batch)
            if isinstance(self.inner, Inside)
            else LOSSES[self.name](self.inner, batch)
        )


@pytest.mark.parametrize("depth", [None, 0, 1])
def test_an_empty_term_in_mid_run_takes_one_pass_and_hides_no_other(depth):
    def loss(model, batch):
        return LOSSES["different counts"](model, batch) if depth is None else model(batch)

    model = mlp() if depth is None else Inside("different counts", depth)
    layer, modes = next(m for m in model.modules() if isinstance(m, nn.Tanh)), []
    accumulator, batch = Accumulator(model, loss), sequences(6, empty=range(6))
    expected = Accumulator(model, loss, grad_accum=2).backward(batch).loss
    for _ in range(3):
        accumulator.backward(sequences(6))
    layer.register_forward_hook(lambda *_: modes.append(torch._C._len_torch_function_stack()))
    assert relative_error(accumulator.backward(batch).loss, expected) < 1e-9
    assert modes == [0, 0]  # Its two calls run with no mode, however deep the loss is.


@pytest.mark.parametrize("empty", [False, True])
def test_a_checkpointed_unsplit_loss_is_recomputed_once_and_may_be_empty(empty):
    def loss(model, batch):
        return checkpoint(cross_entropy, model, batch, use_reentrant=False)

    model, (x, y) = counting_model(), classification(4)
    report = Accumulator(model, loss, grad_accum=1).backward((x, y.fill_(-100) if empty else y))
    assert report.loss == 0 if empty else rows_seen(model) == 2 * 4


def test_an_unsplit_steps_loss_and_outputs_are_its_own():
    model = Toy()
    report = Accumulator(model, lambda m, x: (toy_loss(m, x)[None], {"w": m.w})).backward(
        numbers(1, 4)
    )
    model.w.data += 1
    assert (report.loss.shape, report.outputs["w"].item()) == ((), 1)


def test_a_placed_gradient_that_a_fused_kernel_adds_to_is_kept():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.x, ctx.w = x, w
            return x * w

        @staticmethod
        def backward(ctx, grad):
            if ctx.w.grad is None:
                ctx.w.grad = torch.zeros_like(ctx.w)
            ctx.w.grad.data += (grad * ctx.x).sum()
            return None, None

    def loss(model, x):
        if len(x) > 4:
            raise oom()
        return Fused.apply(x, model.w).mean()

    model = Toy()
    accumulator = Accumulator(model, loss)
    for dtype in (torch.float64, torch.float64, torch.float32):
        model.to(dtype).zero_grad()
        accumulator.backward(numbers(1, 16))
        assert model.w.grad.item() == pytest.approx(8.5)

"""An OOM at any allocation of a step, the library's own included, changes no result."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from autoaccum import Accumulator, Auto, TwoStage
from autoaccum.memory.tracker import _allocates
from tests.step.losses import LOSSES, plain, sequences
from tests.support import each_device, gradient, mlp, on_device, oom, relative_error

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
        if _allocates(func) and not on_the_meta_device:
            self.left -= 1
            if self.left == -1:
                raise oom()
        return func(*args, **kwargs)


def with_outputs(name):
    return lambda model, batch: (LOSSES[name](model, batch), batch["x"][:, 0] * 2)


def counting_model():
    def count(module, inputs):
        module.rows += len(inputs[0])

    model = mlp()
    model.register_buffer("rows", on_device(torch.zeros(())))
    model.register_forward_pre_hook(count)
    return model


CASES = {
    "unsplit": ("ignored labels", 4, "backward", 1),
    "split": ("ignored labels", 2, "backward", 1),
    "counts first": ("different counts", 2, "backward", 1),
    "stream": ("masked mean", 4, "backward_all", 2),
    "evaluation": ("ignored labels", 4, "evaluate", 2),
}


@pytest.mark.parametrize(("name", "most", "method", "batches"), CASES.values(), ids=CASES)
def test_an_oom_at_any_allocation_is_retried_or_cured(name, most, method, batches):
    template, batch = counting_model(), sequences(4, length=2)
    plain(LOSSES[name])(template, on_device(batch)).backward()
    loss, earlier = plain(LOSSES[name])(template, on_device(batch)).detach(), gradient(template)
    setting = Auto(probe=False, max_microbatch_size=most)
    learner = Accumulator(copy.deepcopy(template), with_outputs(name), grad_accum=setting)
    argument = batch if method == "backward" else [batch] * batches
    getattr(learner, method)(argument)
    for number in itertools.count():
        model = copy.deepcopy(template)
        for parameter, source in zip(model.parameters(), template.parameters(), strict=True):
            parameter.grad = source.grad.clone()
        accumulator = Accumulator(model, with_outputs(name), grad_accum=setting)
        accumulator.load_state_dict(learner.state_dict())
        with FailOnce(number) as failure:
            report = getattr(accumulator, method)(argument)
        if failure.left >= 0:
            break
        trains = method != "evaluate"
        assert relative_error(report.loss, loss) < 1e-9
        assert relative_error(gradient(model), earlier * (1 + trains)) < 1e-9
        assert model.rows - template.rows == 4 * batches * (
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
    target = ("workspace.Snapshot", "scoring.Scoring._loss_to_report")[number]
    monkeypatch.setattr(f"autoaccum.step.{target}", fail)
    with pytest.raises(torch.OutOfMemoryError):
        accumulator.backward(batch)
    assert torch.equal(gradient(model), earlier)
    assert model.rows == 4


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
        accumulator.backward_all([x] * (1 + (kind == "stream")))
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
    model[0].weight.register_post_accumulate_grad_hook(passes.append)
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

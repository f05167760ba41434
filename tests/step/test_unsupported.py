"""What cannot be exact is refused before anything has run, with all of its problems at once."""

from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward

from autoaccum import Accumulator, estimate_memory
from tests.support import classification, cross_entropy, each_device, mlp, weights

device = each_device()


def step_in_a_hook(model):
    optimizer = torch.optim.SGD([model[-1].bias], lr=1.0)
    return model[-1].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())


def step_in_backward(model):
    _apply_optimizer_in_backward(torch.optim.SGD, [model[-1].weight], {"lr": 1.0})


def opacus(model):
    """It is no dependency, since its wheel installs packages named `benchmarks` and `examples`."""
    if find_spec("opacus"):
        from opacus import GradSampleModule

        GradSampleModule(model[-1])
    else:  # What that leaves on each parameter.
        model[-1].weight.grad_sample, model[-1].weight._forward_counter = None, 0


SET_UPS = {
    "register_post_accumulate_grad_hook": step_in_a_hook,
    "_apply_optimizer_in_backward": step_in_backward,
    "Opacus": opacus,
}
each_set_up = pytest.mark.parametrize("name", SET_UPS)


def never_called(model, batch):
    pytest.fail("The loss has run.")


@each_set_up
@pytest.mark.parametrize("grad_accum", ["auto", 1, 4])
def test_training_is_refused_before_the_loss_has_run(name, grad_accum):
    SET_UPS[name](model := mlp())
    with pytest.raises(ValueError, match=name):
        Accumulator(model, never_called, grad_accum=grad_accum).backward(classification(16))
    with pytest.raises(ValueError, match=name):
        estimate_memory(model, classification(16), compute_loss=never_called)


@each_set_up
def test_it_is_refused_in_mid_run_too_but_evaluation_goes_on(name):
    model, batch = mlp(), classification(16)
    accumulator = Accumulator(model, cross_entropy, grad_accum=2)
    loss, before = accumulator.backward(batch).loss, weights(model)
    SET_UPS[name](model)
    with pytest.raises(ValueError, match=name):
        accumulator.backward(batch)
    torch.testing.assert_close(accumulator.evaluate([batch]).loss, loss)
    assert torch.equal(weights(model), before)


def test_a_hook_outside_the_model_is_found_through_its_optimizer():
    step_in_a_hook(critic := mlp())
    accumulator = Accumulator(mlp(), never_called, optimizers=torch.optim.SGD(critic.parameters()))
    with pytest.raises(ValueError, match="post_accumulate"):
        accumulator.backward(classification(4))


def test_a_hook_that_has_been_removed_is_no_problem():
    step_in_a_hook(model := mlp()).remove()
    assert Accumulator(model).backward(classification(4)).samples == 4


def test_all_problems_are_listed_at_once_and_each_only_once():
    model = mlp(between=[nn.LazyLinear(8), nn.LazyLinear(8)])
    step_in_a_hook(model), step_in_backward(model)
    with pytest.raises(ValueError, match="3 problems") as caught:
        Accumulator(model)
    lines = str(caught.value).splitlines()[1:]
    names = "lazy layers", "_apply_optimizer_in_backward", "post_accumulate"
    assert all(name in line for name, line in zip(names, lines, strict=True))

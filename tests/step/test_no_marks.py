"""Between steps, torch is as it was: nothing is left on `nn.Module`, and no mode is on."""

import contextlib
import itertools

import pytest
import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from autoaccum import Accumulator
from tests.loss.losses import contrastive, entropy, halves, sequences
from tests.support import MIB, each_device, mlp, scaled_limit

device = each_device()

CALLS = {
    "a batch": lambda accumulator, batch: accumulator.backward(batch),
    "a list": lambda accumulator, batch: accumulator.backward_all(halves(batch)),
    "a stream": lambda accumulator, batch: accumulator.backward_all(iter([batch])),
    "evaluation": lambda accumulator, batch: accumulator.evaluate(halves(batch)),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
each_loss = pytest.mark.parametrize("loss", [entropy, contrastive])


def marks(model):
    modes = _get_current_function_mode_stack(), _get_current_dispatch_mode_stack()
    flags = torch.is_grad_enabled(), [module.training for module in model.modules()]
    return dict(vars(nn.Module)), modes, flags


@each_call
@each_loss
@pytest.mark.parametrize("grad_accum", ["auto", 2])
def test_a_step_leaves_no_mark(call, loss, grad_accum):
    model = mlp()
    before = marks(model)
    limit = scaled_limit(8 * MIB)
    call(Accumulator(model, loss, grad_accum=grad_accum, memory_limit=limit), sequences(8))
    assert marks(model) == before


@each_call
@each_loss
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_in_any_call_of_the_model_leaves_no_mark(call, loss, error):
    def fail(*_):
        if next(calls) == unlucky:
            raise error

    model = mlp()
    before = marks(model)
    model[0].register_forward_hook(fail)
    for unlucky in itertools.count(step=2):
        calls = itertools.count()
        with contextlib.suppress(error):
            call(Accumulator(model, loss, grad_accum=2), sequences(8))
        assert marks(model) == before
        if next(calls) <= unlucky:
            break

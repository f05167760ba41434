"""A scheduler written for epochs is refused under the default interval, and one for steps runs."""

import math
import warnings

import pytest
import torch
from torch.optim import lr_scheduler as lr

from tests.support import Toy, numbers, toy_loss
from tests.trainer.runs import Stream, trainer_of

EPOCHS, STEPS = 4, 60


def warmed(optimizer, warm_up, total):
    parts = (
        lr.LinearLR(optimizer, 0.1, 1, warm_up),
        lr.CosineAnnealingLR(optimizer, total - warm_up),
    )
    return lr.SequentialLR(optimizer, parts, [warm_up])


FOR_EPOCHS = {
    "step": lambda o: lr.StepLR(o, 1, 0.7),
    "exponential": lambda o: lr.ExponentialLR(o, 0.8),
    "milestones": lambda o: lr.MultiStepLR(o, [2, 3]),
    "cosine": lambda o: lr.CosineAnnealingLR(o, EPOCHS, 0.01),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2),
    "linear": lambda o: lr.LinearLR(o, 1, 0.1, EPOCHS),
    "polynomial": lambda o: lr.PolynomialLR(o, EPOCHS),
    "sequence": lambda o: warmed(o, 1, EPOCHS),
}
FOR_STEPS = {
    "step": lambda o: lr.StepLR(o, 15, 0.1),
    "exponential": lambda o: lr.ExponentialLR(o, 0.01 ** (1 / STEPS)),
    "milestones": lambda o: lr.MultiStepLR(o, [30, 45]),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 15),
    "warm-up": lambda o: lr.LinearLR(o, 1e-6, 1, 3),
    "sequence": lambda o: warmed(o, 2, STEPS),
    "one cycle": lambda o: lr.OneCycleLR(o, 1, STEPS),
    "function": lambda o: lr.LambdaLR(o, lambda step: math.sin(step * math.pi / 20) ** 4),
}


def run(scheduler, loader=list, steps=STEPS // EPOCHS, **options):
    """The warnings, and the weight that it ends with."""
    model, options = Toy(), {"max_duration": EPOCHS} | options
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options |= {"optimizers": optimizer, "schedulers": scheduler(optimizer), "grad_accum": 1}
    data = loader([numbers(1, 1)] * steps)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer_of(model, data, compute_loss=toy_loss, **options).fit()
    return [
        str(w.message) for w in caught if "scheduler_interval" in str(w.message)
    ], model.w.item()


def assert_refused(*args, **options):
    with pytest.raises(ValueError, match="scheduler_interval"):
        run(*args, callbacks=lambda report: pytest.fail("It took a step."), **options)


@pytest.mark.parametrize("name", FOR_EPOCHS)
def test_one_for_epochs_is_refused_until_its_interval_is_given(name):
    assert_refused(FOR_EPOCHS[name])
    by_step, by_epoch = (run(FOR_EPOCHS[name], scheduler_interval=i) for i in ("step", "epoch"))
    assert by_step[0] == by_epoch[0] == [] and by_step[1] != by_epoch[1]


def test_a_function_for_epochs_takes_the_same_steps_and_warns_once():
    def scheduler(optimizer):
        return lr.LambdaLR(optimizer, lambda epoch: 0.7**epoch)

    messages, weight = run(scheduler)
    assert len(messages) == 1
    assert run(scheduler, scheduler_interval="step") == ([], weight)


@pytest.mark.parametrize("name", FOR_STEPS)
def test_one_for_steps_does_not_warn(name):
    assert run(FOR_STEPS[name])[0] == []


def test_the_loader_needs_no_length_and_a_step_may_be_an_epoch():
    assert_refused(FOR_EPOCHS["cosine"], Stream)
    assert len(run(FOR_EPOCHS["step"], Stream)[0]) == 1  # Only the run shows how many steps it has.
    assert run(FOR_EPOCHS["step"], steps=1)[0] == run(FOR_EPOCHS["cosine"], steps=1)[0] == []


def test_a_short_run_is_refused_too():
    assert_refused(FOR_EPOCHS["step"], steps=8, max_duration=2)

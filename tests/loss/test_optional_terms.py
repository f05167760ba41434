"""`sum(terms) / len(terms)`, where an `if` leaves a term out of some parts between two checks."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoaccum import Accumulator, SplitWarning
from tests.loss.losses import rows_of
from tests.support import assert_matches, each_device, on_device, unsplit

device = each_device()

FIRST_TERMS = {
    "mean": lambda errors, mask: errors.mean(),
    "sum": lambda errors, mask: errors.sum(),
    "sum over the length": lambda errors, mask: errors.sum() / len(errors),
    "masked mean": lambda errors, mask: (errors * mask).sum() / mask.sum().clamp(min=1),
    "masked mean by item": lambda errors, mask: (errors * mask).sum() / mask.sum().item(),
}
each_first_term = pytest.mark.parametrize("first", FIRST_TERMS.values(), ids=FIRST_TERMS)
each_start = pytest.mark.parametrize("at_first", [0, 16], ids=["unlabelled", "labelled"])


def averaged(first, count=len):
    def loss(model, batch):
        out, labels = model(batch["x"]), batch["y"]
        terms = [first(out.square().mean(1), batch["mask"])]
        if (labels >= 0).any():
            terms.append(F.cross_entropy(out, labels))
        return sum(terms) / count(terms)

    return loss


def partly_labelled(labelled):
    labels = torch.randint(3, (16,))
    labels[labelled:] = -100
    mask = (torch.arange(16) % 5 != 1).double()
    return {"x": torch.randn(16, 4).double(), "y": labels, "mask": mask}


def halves(batch):
    return [rows_of(batch, 0, 8), rows_of(batch, 8, None)]


@each_first_term
@each_start
def test_a_batch_is_exact(first, at_first):
    model, loss = on_device(nn.Linear(4, 3).double()), averaged(first)
    accumulator = Accumulator(model, loss, grad_accum=2)
    for labelled in (at_first, 16, 16, 16, 16, 8, 8):
        batch = partly_labelled(labelled)
        model.zero_grad()
        assert_matches(accumulator.backward(batch), model, unsplit(model, loss, batch))


@each_first_term
@each_start
def test_a_stream_warns(first, at_first):
    accumulator = Accumulator(on_device(nn.Linear(4, 3).double()), averaged(first))
    for labelled in (at_first, 16, 16, 16, 16):
        accumulator.backward_all(halves(partly_labelled(labelled)))
    with pytest.warns(SplitWarning):
        accumulator.backward_all(halves(partly_labelled(8)))


@each_first_term
def test_a_constant_divisor_keeps_one_pass(first):
    model, loss = on_device(nn.Linear(4, 3).double()), averaged(first, count=lambda terms: 2)
    accumulator = Accumulator(model, loss, grad_accum=2)
    for labelled in (16, 16, 16, 16, 16, 8, 8):
        batch = partly_labelled(labelled)
        model.zero_grad()
        report = accumulator.backward(batch)
        assert_matches(report, model, unsplit(model, loss, batch))
        assert not report.whole_loss

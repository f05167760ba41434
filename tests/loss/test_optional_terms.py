"""`sum(terms) / len(terms)`, where an `if` leaves a term out of some micro-batches."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoaccum import Accumulator
from tests.loss.losses import assert_step_is_exact, halves, refused
from tests.support import each_device, on_device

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


@each_first_term
@each_start
@pytest.mark.parametrize("count", [len, lambda terms: 2], ids=["by len", "by 2"])
@pytest.mark.parametrize("is_list", [False, True], ids=["batch", "list"])
def test_batches_in_hand_are_exact(first, at_first, count, is_list):
    model, loss = on_device(nn.Linear(4, 3).double()), averaged(first, count)
    accumulator = Accumulator(model, loss, grad_accum=2)
    for labelled in (at_first, 16, 8, 8):
        batch = partly_labelled(labelled)
        report = assert_step_is_exact(
            accumulator, model, loss, batch, halves(batch) if is_list else [batch]
        )
        assert report.whole_loss == (labelled == 8)


@each_first_term
@each_start
def test_a_stream_is_exact_until_its_batches_take_different_branches(first, at_first):
    model, loss = on_device(nn.Linear(4, 3).double()), averaged(first)
    accumulator = Accumulator(model, loss)
    for labelled in (at_first, 16):
        batch = partly_labelled(labelled)
        assert_step_is_exact(accumulator, model, loss, batch, iter(halves(batch)))
    with refused("different branches"):
        accumulator.backward_all(iter(halves(partly_labelled(8))))

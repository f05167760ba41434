"""Ordinary jobs that need their whole batch and cannot hold it give plain PyTorch's update."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoaccum import Accumulator
from tests.layers.test_savings import assert_same
from tests.support import classification, cross_entropy
from tests.whole_batch.test_statistics import normalised, plain_step


class UNet(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.down, self.last = (
            nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), norm(8), nn.ReLU(inplace=True))
            for inputs in (3, 8, 16)
        )
        self.up, self.head = nn.ConvTranspose2d(8, 8, 2, 2), nn.Conv2d(8, 21, 1)

    def forward(self, x):
        skip = self.first(x)
        deep = self.up(self.down(F.max_pool2d(skip, 2)))
        return self.head(self.last(torch.cat([skip, deep], 1)))


def batch_dice(model, batch):
    shares, truth = model(batch[0]).softmax(1), F.one_hot(batch[1], 21).movedim(-1, 1)
    overlap, total = (shares * truth).sum((0, 2, 3)), (shares + truth).sum((0, 2, 3))
    return 1 - ((2 * overlap + 1) / (total + 1)).mean()


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.Identity])
def test_a_unet_with_batch_dice_over_21_classes(norm):
    model = UNet(norm).double()
    batch = torch.randn(16, 3, 16, 16).double(), torch.randint(21, (16, 16, 16))
    reference, peak = plain_step(model, batch_dice, batch)
    report = Accumulator(model, batch_dice, memory_limit=int(0.4 * peak)).backward(batch)
    assert report.grad_accum > 1
    assert_same(model, reference)


@pytest.mark.parametrize(
    ("switches_back", "reduction"), [(False, None), (False, "mean"), (True, None)]
)
def test_a_loss_may_switch_batchnorm_to_training(switches_back, reduction):
    def loss(model, batch):
        value = cross_entropy(model.train(), batch)
        model.train(not switches_back)
        return value

    model, batch = normalised().eval(), classification(12)
    reference, _ = plain_step(model, loss, batch)
    Accumulator(model, loss, grad_accum=3, reduction=reduction).backward(batch)
    assert_same(model, reference)

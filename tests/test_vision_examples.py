"""Under a tight limit, each example ends with the weights and statistics of a run without one."""

import copy

import pytest
import torch
from torch import nn

from tests.support import relative_error
from tests.test_examples import example


def assert_ends_as_without_a_limit(model, train, limit):
    """`train(model, limit)` gives the steps' reports."""
    ends = []
    for own in (limit, "8GiB"):
        torch.manual_seed(1)
        twin = copy.deepcopy(model)
        splits = [step.grad_accum for step in train(twin, own)]
        assert (max(splits) > 1) == (own == limit)
        ends.append(torch.cat([t.flatten().double() for t in twin.state_dict().values()]))
    assert relative_error(*ends) < 1e-6


@pytest.fixture(autouse=True)
def in_float64():
    """In float32 training amplifies the rounding, which would hide a small fault."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_a_resnet_with_batchnorm():
    script = example("pretrained_resnet", "timm")
    model = script.timm.create_model("test_resnet", num_classes=10)
    images, labels = script.digits(32)[:80]
    data = torch.utils.data.TensorDataset(images.double(), labels)
    assert_ends_as_without_a_limit(
        model, lambda m, limit: script.train(m, data, limit).steps, "32MiB"
    )


def test_segmentation_with_dice():
    script = example("segmentation", "torch")
    data = torch.utils.data.TensorDataset(*(t.double() for t in script.discs(32, 16).tensors))
    assert_ends_as_without_a_limit(
        script.UNet(4), lambda m, limit: script.train(m, data, limit).steps, "1500KiB"
    )


def test_detection():
    script = example("detection", "torchvision")
    samples = script.boxes(16)
    assert_ends_as_without_a_limit(
        script.detector(), lambda m, limit: script.train(m, samples, limit).steps, "32MiB"
    )


def test_a_gan():
    script = example("gan", "sklearn")
    pair = nn.ModuleList([script.network(script.NOISE, 64, 32), script.network(64, 1, 32)])
    images = torch.randn(512, 64)
    assert_ends_as_without_a_limit(
        pair, lambda m, limit: script.train(*m, images, limit, 3), "800KiB"
    )


def test_a_momentum_teacher():
    script = example("momentum_teacher", "sklearn")
    batches = [script.two_views(torch.randn(512, 64)) for _ in range(3)]
    assert_ends_as_without_a_limit(
        script.BYOL(), lambda m, limit: script.train(m, batches, limit).steps, "4MiB"
    )

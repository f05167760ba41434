import pytest
import torch
from torch import nn

from autoaccum.demo.resnet import ResNet


@pytest.mark.parametrize("depth", [8, 20, 56])
def test_depth_is_the_number_of_layers_on_the_main_path(depth):
    modules = ResNet(depth).named_modules()
    path = [m for name, m in modules if "shortcut" not in name]
    assert sum(isinstance(m, nn.Conv2d | nn.Linear) for m in path) == depth


@pytest.mark.parametrize("size", [(8, 8), (33, 17)])
def test_any_image_size_gives_a_score_per_class(size):
    assert ResNet(8, classes=3, channels=1)(torch.randn(2, 1, *size)).shape == (2, 3)


@pytest.mark.parametrize("depth", [2, 18, -4])
def test_an_impossible_depth_is_refused(depth):
    with pytest.raises(ValueError, match=r"6n \+ 2"):
        ResNet(depth)

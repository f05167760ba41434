import types
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torchvision

from autoaccum.cli import main
from autoaccum.demo.data import load_data
from tests.demo.images import write_classes


def test_no_test_digit_is_trained_on():
    data = load_data("digits", 16)
    train, test = ({image.numpy().tobytes() for image, _ in s} for s in (data.train, data.test))
    assert len(data.train) + len(data.test) == 1797
    assert len(test) == 359 and not train & test


def test_a_smaller_evaluation_draws_on_every_class(tmp_path):
    for part in ("train", "test"):
        write_classes(tmp_path / part, count=20)
    test = load_data(str(tmp_path), 32, test_images=10).test
    assert len(test) == 10 and {label for _, label in test} == {0, 1}


def test_cifar_images_come_channels_first_with_their_labels(tmp_path, monkeypatch):
    def cifar(root, train, download):
        pixels = np.zeros((3 if train else 2, 32, 32, 3), np.uint8)
        pixels[..., 0] = 255
        return types.SimpleNamespace(data=pixels, targets=[7, 8, 9][: len(pixels)])

    monkeypatch.setattr(torchvision.datasets, "CIFAR10", cifar)
    data = load_data("cifar10", 48, download_to=str(tmp_path))
    assert [[label for _, label in s] for s in (data.train, data.test)] == [[7, 8, 9], [7, 8]]
    red = torch.tensor([2.0, -2.0, -2.0])[:, None, None].expand(3, 48, 48)
    torch.testing.assert_close(data.train[0][0], red)


@pytest.mark.parametrize("error", [URLError("no route"), RuntimeError("File corrupted.")])
def test_a_failed_download_is_reported_and_nothing_is_trained(tmp_path, monkeypatch, capsys, error):
    def download(self):
        raise error

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "download", download)
    assert main(["demo", "--data", "cifar10", "--download-to", str(tmp_path)]) == 1
    out, err = capsys.readouterr()
    assert out == "Reading the images...\n"
    assert "Could not download CIFAR-10" in err and str(error) in err and "--data digits" in err

"""The demo's data sets: scikit-learn's digits, CIFAR-10 and image folders."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import Dataset

from autoaccum.demo.folder import list_folder, read_image
from autoaccum.demo.settings import DemoError, Settings

Sample = tuple[Tensor, int]
T = TypeVar("T")


class Images(Dataset[Sample]):
    """Square images of bytes, which are enlarged only when used, to save memory."""

    def __init__(self, samples: Sequence[Sample], size: int) -> None:
        self._samples, self._size = samples, size

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        pixels, label = self._samples[index]
        image = (pixels / 255 - 0.5) / 0.25
        if image.shape[-1] != self._size:
            image = interpolate(image[None], self._size, mode="bilinear", antialias=True)[0]
        return image, label


@dataclass(frozen=True)
class Data:
    name: str
    classes: int
    train: Images
    test: Images
    notes: list[str] = field(default_factory=list)


def load_data(settings: Settings) -> Data:
    return {"digits": _digits, "cifar10": _cifar10}.get(settings.data, _folder)(settings)


def _digits(settings: Settings) -> Data:
    """The UCI optical digits of E. Alpaydin and C. Kaynak, which come with scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (torch.from_numpy(digits.images)[:, None] * 255 / 16).round().byte()
    samples = list(zip(pixels, digits.target.tolist(), strict=True))
    random.Random(0).shuffle(samples)
    held_out = len(samples) // 5
    return _in_memory("handwritten digits", samples[held_out:], samples[:held_out], settings)


def _cifar10(settings: Settings) -> Data:
    """CIFAR-10, collected by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton."""
    from filelock import FileLock
    from torchvision.datasets import CIFAR10

    root = Path(settings.download_to).expanduser()
    try:
        root.mkdir(parents=True, exist_ok=True)
        # Of several ranks, the first downloads and the others find the files in place.
        with FileLock(root / "cifar10.lock"):
            parts = [CIFAR10(root, train=train, download=True) for train in (True, False)]
    except (OSError, RuntimeError, HTTPException) as error:
        raise DemoError(
            f"Could not download CIFAR-10 to {root}: {error}. Check the connection, or put "
            "cifar-10-python.tar.gz in that folder yourself. `--data digits` needs no download."
        ) from error
    train, test = (
        list(zip(torch.from_numpy(part.data).permute(0, 3, 1, 2), part.targets, strict=True))
        for part in parts
    )
    return _in_memory("CIFAR-10", train, test, settings)


def _folder(settings: Settings) -> Data:
    """Reads every image now, so that a corrupt one stops the run before training and not during."""
    size, listing = settings.image_size, list_folder(Path(settings.data).expanduser())
    train, test = (
        Images([(read_image(path, size), label) for path, label in files], size)
        for files in (listing.train, _at_most(settings.test_images, listing.test))
    )
    return Data(settings.data, len(listing.classes), train, test, listing.notes)


def _in_memory(name: str, train: list[Sample], test: list[Sample], settings: Settings) -> Data:
    size = settings.image_size
    return Data(name, 10, Images(train, size), Images(_at_most(settings.test_images, test), size))


def _at_most(count: int | None, items: list[T]) -> list[T]:
    """A random choice, since the items may be sorted by class."""
    return items if count is None or count >= len(items) else random.Random(0).sample(items, count)

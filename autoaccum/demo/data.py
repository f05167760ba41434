"""The demo's data sets: scikit-learn's digits, CIFAR-10 and image folders."""

import heapq
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import Dataset

Sample = tuple[Tensor, int]
Labelled = list[tuple[Path, int]]

_EXTENSIONS = {
    f".{name}"
    for name in "avif bmp gif jfif jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp".split()  # noqa: SIM905
}
_TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_HOLD_OUT_ONE_IN = 5
_LAYOUT = "Lay the images out as FOLDER/CLASS/IMAGE, or as FOLDER/train/CLASS/IMAGE."


class DemoError(Exception):
    """Something that the user can put right. It is shown without a traceback."""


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
    notes: list[str]


def load_data(
    source: str, size: int, test_images: int | None = None, download_to: str = "data"
) -> Data:
    """`source` is "digits", "cifar10" or a folder. The images come out `size` pixels a side."""
    if source in ("digits", "cifar10"):
        name = "handwritten digits" if source == "digits" else "CIFAR-10"
        train, test = _digits() if source == "digits" else _cifar10(Path(download_to).expanduser())
        return Data(name, 10, Images(train, size), Images(_at_most(test_images, test), size), [])
    # Every image is read now, so that a corrupt one stops the run before training and not during.
    listing = list_folder(Path(source).expanduser())
    train, test = (
        [(read_image(path, size), label) for path, label in files]
        for files in (listing.train, _at_most(test_images, listing.test))
    )
    classes = len(listing.classes)
    return Data(source, classes, Images(train, size), Images(test, size), listing.notes)


def _digits() -> tuple[list[Sample], list[Sample]]:
    """The UCI optical digits of E. Alpaydin and C. Kaynak, which come with scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (torch.from_numpy(digits.images)[:, None] * 255 / 16).round().byte()
    samples = list(zip(pixels, digits.target.tolist(), strict=True))
    random.Random(0).shuffle(samples)
    held_out = len(samples) // 5
    return samples[held_out:], samples[:held_out]


def _cifar10(root: Path) -> tuple[list[Sample], list[Sample]]:
    """CIFAR-10, collected by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton."""
    from torchvision.datasets import CIFAR10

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
    return train, test


def _at_most(count: int | None, items: list[Any]) -> list[Any]:
    """A random choice, since the items may be sorted by class."""
    return items if count is None or count >= len(items) else random.Random(0).sample(items, count)


@dataclass(frozen=True)
class Listing:
    classes: list[str]
    train: Labelled
    test: Labelled
    notes: list[str]


def list_folder(root: Path) -> Listing:
    """Finds the images and their labels, without opening any."""
    if not root.is_dir():
        raise DemoError(f'{root} is not a folder. Give --data "digits", "cifar10" or a folder.')
    folders = {path.name.lower(): path for path in _visible(root) if path.is_dir()}
    train_folder = next((folders[name] for name in _TRAIN_NAMES if name in folders), root)
    train = _by_class(train_folder)
    if train_folder != root and not train:  # Then "train" is a class, as among vehicles.
        train_folder, train = root, _by_class(root)
        if any(name.lower() in _TEST_NAMES for name in train):
            raise DemoError(f"The images in {root} are not sorted into classes. {_LAYOUT}")
    if len(train) < 2:
        raise DemoError(
            f"Training needs two classes or more, but {train_folder} has {len(train)} folder(s) "
            f"with images. {_LAYOUT}"
        )
    classes, notes = list(train), []
    others = [folders[name] for name in _TEST_NAMES if name in folders and train_folder != root]
    # A competition's test folder has no labels, so the first one that has any is used.
    test = next(filter(None, map(_by_class, others)), {})
    if unknown := [name for name in test if name not in train]:
        notes.append(f"Left out test classes with no training images: {', '.join(unknown)}.")
    if not test.keys() & train.keys():
        train, test = _hold_out(train)
        notes.append(f"No labelled test images, so 1 in {_HOLD_OUT_ONE_IN} is held out.")
    return Listing(classes, _labelled(train, classes), _labelled(test, classes), notes)


def read_image(path: Path, size: int) -> Tensor:
    """The upright image's central square, as RGB bytes, at most `size` pixels a side."""
    try:
        with Image.open(path) as file:
            file.draft(None, (size, size))  # Lets a large JPEG decode at a fraction of its size.
            image = _as_rgb(ImageOps.exif_transpose(file))
    except Exception as error:  # Pillow's decoders raise many kinds.
        cause = "it is not an image" if isinstance(error, UnidentifiedImageError) else error
        raise DemoError(f"Cannot read {path}: {cause}. Replace or remove that file.") from error
    side = min(size, *image.size)
    return torch.from_numpy(np.array(ImageOps.fit(image, (side, side)))).permute(2, 0, 1)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
        pixels = np.asarray(image, dtype=np.float64)
        white = 65535 if image.mode != "F" else 1 if pixels.max() <= 1 else 255
        image = Image.fromarray((pixels * 255 / white).clip(0, 255).round().astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        # What lies under a transparent pixel is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _visible(folder: Path) -> list[Path]:
    hidden = (".", "__MACOSX", "__pycache__", "@eaDir")
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(hidden)]


def _by_class(folder: Path) -> dict[str, list[Path]]:
    """Each file once, in the class that reaches it through the fewest links."""
    classes = [path for path in _visible(folder) if path.is_dir()]
    found: dict[str, list[Path]] = {path.name: [] for path in classes}
    queue, seen = [(int(path.is_symlink()), path) for path in classes], set()
    heapq.heapify(queue)
    while queue:
        links, path = heapq.heappop(queue)
        real = Path(os.path.realpath(path))
        if real in seen:
            continue
        if path.is_dir() and not path.parent.resolve().is_relative_to(real):  # No link upwards.
            seen.add(real)
            for inner in _visible(path):
                heapq.heappush(queue, (links + inner.is_symlink(), inner))
        elif path.suffix.lower() in _EXTENSIONS:
            seen.add(real)
            found[path.relative_to(folder).parts[0]].append(path)
    return {name: sorted(paths) for name, paths in found.items() if paths}


def _hold_out(images: dict[str, list[Path]]) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
    train, test, chance = {}, {}, random.Random(0)
    for name, paths in images.items():
        shuffled, count = chance.sample(paths, len(paths)), len(paths) // _HOLD_OUT_ONE_IN
        train[name], test[name] = shuffled[count:], shuffled[:count]
    return train, test


def _labelled(images: dict[str, list[Path]], classes: list[str]) -> Labelled:
    return [(path, label) for label, name in enumerate(classes) for path in images.get(name, ())]

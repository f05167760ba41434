"""Writes small image folders."""

import numpy as np
from PIL import Image

COLOURS = {"blue": (20, 20, 220), "green": (20, 220, 20), "red": (220, 20, 20)}


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_classes(folder, classes=("blue", "red"), count=5, size=8):
    """Noisy images of each class's colour."""
    noise = np.random.default_rng(0)
    for name in classes:
        for index in range(count):
            pixels = noise.integers(-20, 20, (size, size, 3)) + COLOURS[name]
            save(Image.fromarray(pixels.astype(np.uint8)), folder / name / f"{index}.png")
    return folder

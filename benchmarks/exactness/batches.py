"""One kind of batch that serves every loss: padded sequences, with labels, flags and weights."""

import random
from collections.abc import Callable

import torch
from torch import Tensor

Batch = dict[str, Tensor]

LENGTH, FEATURES, CLASSES = 5, 4, 3


def _ragged(samples: int) -> Tensor:
    return torch.arange(LENGTH) < torch.randint(1, LENGTH + 1, (samples, 1))


def _by_length(samples: int) -> Tensor:
    mask = _ragged(samples)
    return mask[mask.sum(1).argsort(stable=True)]


def _with_empty_rows(samples: int) -> Tensor:
    """A run of them, long enough to leave whole micro-batches with nothing to count."""
    start = int(torch.randint(3, ())) * samples // 4
    mask = _ragged(samples)
    mask[start : start + samples // 2] = False
    return mask


MASKS: dict[str, Callable[[int], Tensor]] = {
    "full": lambda samples: torch.ones(samples, LENGTH, dtype=torch.bool),
    "ragged": _ragged,
    "sorted by length": _by_length,
    "scattered": lambda samples: torch.rand(samples, LENGTH) < 0.4,
    "empty parts": _with_empty_rows,
    "rare": lambda samples: torch.rand(samples, LENGTH) < 0.02,
}
NOTHING = "nothing to count"


def make_batch(samples: int, pattern: str, dtype: torch.dtype) -> Batch:
    """Draws from torch's generator. `mask` marks tokens, and `flag` marks samples."""
    classes = torch.randint(CLASSES, (samples, LENGTH))
    if pattern == NOTHING:
        mask = torch.zeros(samples, LENGTH, dtype=torch.bool)
        flag = mask[:, 0].clone()
    else:
        mask = MASKS[pattern](samples)
        chance = {"full": 1.0, "rare": 0.0}.get(pattern, 0.5)
        flag = mask.any(1) & (torch.rand(samples) < chance)
        # Every count is positive, also that of a loss which gives class 0 no weight.
        row = int(torch.multinomial(mask.any(1) + 1e-6, 1))
        mask[row, 0], flag[row], classes[row, 0] = True, True, 1
    x = torch.randn(samples, LENGTH, FEATURES)
    floats = {
        "x": x,
        "view": x + 0.5 * torch.randn_like(x),
        "target": torch.rand(samples, LENGTH, CLASSES),
        "weight": 0.1 + 2 * torch.rand(samples),
        "reward": 0.5 + torch.randn(samples),
    }
    return {name: values.to(dtype) for name, values in floats.items()} | {
        "classes": classes,
        "labels": classes.masked_fill(~mask, -100),
        "label": torch.randint(CLASSES, (samples,)),
        "mask": mask,
        "flag": flag,
    }


def as_stream(batch: Batch, size: int, pairs: bool) -> list[Batch]:
    """What a loader of batch size `size` would give. With `pairs`, the first half of each batch
    still matches its second half, row by row."""
    rows = torch.arange(len(batch["x"])).view(2 if pairs else 1, -1)
    chunks = rows.split(max(size // len(rows), 1), dim=1)
    return [{name: values[chunk.flatten()] for name, values in batch.items()} for chunk in chunks]


def draw_patterns(rng: random.Random, steps: int) -> list[str]:
    """The pattern of each step. A run of full masks hides a wrong count until it ends."""
    names = list(MASKS)
    course = rng.choices(["steady", "changing", "full at first"], [5, 3, 2])[0]
    if course == "changing":
        return rng.choices(names, k=steps)
    full = rng.randrange(1, steps) if course == "full at first" else 0
    return ["full"] * full + [rng.choice(names)] * (steps - full)

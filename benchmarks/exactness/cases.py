"""Draws a case from its number: a loss, a model, masks, a split and a precision."""

import random
from dataclasses import dataclass

from benchmarks.exactness import documented, general, joins
from benchmarks.exactness.batches import NOTHING, draw_patterns
from benchmarks.exactness.networks import MOST_TERMS, NOISES

DOCUMENTED = documented.UNGUARDED | documented.GUARDED | documented.PENALTIES
TERMS = DOCUMENTED | general.PAIRED | general.COUPLED | general.SEPARABLE
JOINS = joins.DOCUMENTED | joins.GENERAL
PRECISIONS = {"float64": 8, "float32": 3, "bf16 weights": 3, "bf16 autocast": 3, "noise": 3}


@dataclass(frozen=True)
class Summand:
    term: str
    weight: float = 1.0
    schedule: str = "steady"


@dataclass(frozen=True)
class Split:
    """`size` is the number of parts if it is "fixed", and otherwise the most rows that fit."""

    kind: str
    size: int
    start: int = 0  # The step from which memory is short.
    probe: bool = False


@dataclass(frozen=True)
class Case:
    number: int
    summands: tuple[Summand, ...]
    join: str
    change: int  # The step at which schedules turn, and the outside temperature is unfrozen.
    samples: tuple[int, ...]  # In each step, as are the masks.
    masks: tuple[str, ...]
    split: Split
    stream: int | None  # The loader's batch size, if a step takes several batches.
    precision: str
    noise: str | None
    upcast: bool
    start: str
    call: str
    shared_forward: bool
    norm: bool
    optimizer: str

    @property
    def paired(self) -> bool:
        return any(summand.term in general.PAIRED for summand in self.summands)

    @property
    def listed(self) -> bool:
        """Whether its several batches come as a list. Joining a list would reorder any pairs."""
        return self.stream is not None and self.number % 2 == 1 and not self.paired

    @property
    def streamed(self) -> bool:
        """Whether its several batches come from an iterator, which can be read only once."""
        return self.stream is not None and not self.listed

    @property
    def documented(self) -> bool:
        """Whether the docs promise one pass. They do for noise that can be switched off."""
        terms = all(summand.term in DOCUMENTED for summand in self.summands)
        return terms and self.join in joins.DOCUMENTED and self.noise != "own generator"


def draw(number: int) -> Case:
    rng = random.Random(number)
    plain = rng.random() < 0.45
    summands = _draw_summands(rng, plain)
    join = rng.choice(list(joins.DOCUMENTED if plain or rng.random() < 0.6 else JOINS))
    names = {summand.term for summand in summands}

    steps = rng.randint(3, 6)
    size = rng.choice([6, 7, 8, 8, 10, 12, 13, 16, 16, 24, 32, 64])
    if "32 hardest" in names:
        size = rng.choice([48, 64])
    samples = [size] * steps
    if rng.random() < 0.25:  # The short batch at the end of an epoch.
        samples[rng.randrange(1, steps)] = rng.randint(max(4, size // 2), size)
    if names & general.PAIRED.keys():
        samples = [count + count % 2 for count in samples]

    masks = draw_patterns(rng, steps)
    # Only the documented forms are promised a value where plain PyTorch has none.
    if (plain or not names & documented.UNGUARDED.keys()) and rng.random() < 0.1:
        masks[rng.randrange(steps)] = NOTHING

    stream = None
    if rng.random() < 0.25:
        # Nobody gives batches of one sample to a loss that compares samples.
        stream = max(size // rng.choice([2, 2, 3, 4, 8]), 1 if plain else 3)
    precision = rng.choices(list(PRECISIONS), list(PRECISIONS.values()))[0]
    noise = rng.choice(NOISES) if precision == "noise" else None
    return Case(
        number=number,
        summands=summands,
        join=join,
        change=rng.randrange(1, steps),
        samples=tuple(samples),
        masks=tuple(masks),
        split=_draw_split(rng, stream or size, steps, stream is not None),
        stream=stream,
        precision=rng.choice(["float64", "float32"]) if noise else precision,
        noise=noise,
        upcast=precision.startswith("bf16") and rng.random() < 0.5,
        start=rng.choices(["random", "zero head", "copy of the reference"], [2, 1, 1])[0],
        call=rng.choices(["model", "submodules", "loss inside"], [3, 1, 1])[0],
        shared_forward=rng.random() < 0.8,
        norm=rng.random() < 0.3,
        optimizer=rng.choice(["SGD", "Adam"]),
    )


def _draw_summands(rng: random.Random, plain: bool) -> tuple[Summand, ...]:
    usual = [*documented.UNGUARDED, *documented.GUARDED]
    # Preference training is common, and has few spellings.
    others = [*general.PAIRED] * 3 + [*general.COUPLED, *general.SEPARABLE]
    count = rng.choices(range(1, MOST_TERMS + 1), [4, 4, 2])[0]
    names = rng.choices(usual, k=count)
    if count > 1 and rng.random() < 0.25:
        names[-1] = rng.choice(list(documented.PENALTIES))
    if not plain:
        for place in rng.choices(range(count), k=rng.choice([0, 1, 1, 1, 1, 1, 1, 1, 2, 2])):
            names[place] = rng.choice(others)
    schedules = ["steady"] * 4 + list(joins.SCHEDULES)
    later = (
        Summand(name, rng.choice([1.0, 1.0, 0.5, 0.1, 0.01, 2.0, -0.2]), rng.choice(schedules))
        for name in names[1:]
    )
    return Summand(names[0]), *later


def _draw_split(rng: random.Random, size: int, steps: int, stream: bool) -> Split:
    kinds = ["fixed", "oom in forward", "oom in backward", "max_microbatch_size"]
    kind = rng.choices(kinds, [10, 4, 3, 2])[0]
    if kind == "fixed":
        parts = [1] * 5 * stream + [2, 2, 2, 3, 3, 4, 4, 5, 8, size]
        return Split(kind, min(rng.choice(parts), size))
    # Two rows always fit: a loss may stack two views of one sample.
    rows = max(size // rng.choice([2, 2, 3, 4, 6]), 2)
    start = rng.randrange(steps - 1) if kind.startswith("oom") and rng.random() < 0.3 else 0
    return Split(kind, rows, start, probe=rng.random() < 0.5)

"""Chooses splits from what earlier batches taught. Plain arithmetic, with no torch in it.

A micro-batch's *load* is its number of units (samples, or BatchNorm groups) times the size of one,
so that what long batches teach carries over to short ones.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

_FIRST_WAIT = 50  # Steps from a shortage to the first try at growing back.
_LONG_WAIT = 170  # Steps from one failed try to the next.
_STALL = 8  # Steps after which a try is made even if the gap to the failed load is narrow.
_NARROW = 1.1


class Shape(NamedTuple):
    units: int
    size: float  # Elements in the batch per unit.


class Split(NamedTuple):
    parts: int
    saving: int = 0  # A level of `layers/savings.py`, for when no finer cut is possible.


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def doubled(parts: int, units: int) -> int:
    """Twice the parts, but no micro-batch of one unit while a larger one is untried."""
    if 2 * parts <= units // 2:
        return 2 * parts
    largest = ceil_div(units, parts)
    if largest > 3 and units // 2 > parts:
        return units // 2
    return ceil_div(units, 2) if largest > 2 else units


def load_of(shape: Shape, parts: int) -> float:
    return ceil_div(shape.units, parts) * shape.size


def _parts_within(shape: Shape, load: float) -> int:
    # The factor keeps a load that was made from this very size from rounding down.
    return ceil_div(shape.units, max(1, int(load / shape.size * (1 + 1e-9))))


@dataclass
class Policy:
    good: float = 0.0  # The largest load that has fitted.
    bad: float = math.inf  # The load that last failed.
    wait: int = 0  # Steps until the next try at growing; negative while trying.
    relieved: bool = False  # Whether `bad` has fitted since, so that the shortage has passed.
    best: float = 0.0  # The load that fitted before the shortage.
    savings: dict[float, int] = field(default_factory=dict)  # The level needed from each size on.

    def split(self, shape: Shape, fewest: int = 1) -> Split:
        """The split to try first, of at least `fewest` parts."""
        if self.bad == math.inf:
            return Split(fewest)
        parts = _parts_within(shape, self.good)
        saving = max((n for size, n in self.savings.items() if size <= shape.size), default=0)
        if self.wait > 0 or saving:
            return Split(max(parts, fewest), saving - (self.wait <= 0))
        tries = [parts]
        if self.relieved:
            goal = self.best if self.good < self.best else math.inf
            tries.append(_parts_within(shape, min(2 * self.good, goal)))
        elif self.bad > _NARROW * self.good:
            tries.append(_parts_within(shape, (self.good + self.bad) / 2))
        if self.wait <= -_STALL:
            tries += [parts - 1, ceil_div(shape.units, ceil_div(shape.units, parts) + 1)]
        return Split(max(min(tries), fewest))

    def fitted(self, shape: Shape, split: Split) -> None:
        """Learns from a step that ran at the first attempt."""
        self.wait -= 1
        if self.savings:
            self._note_saving(shape.size, split.saving)
        if split.saving:
            return
        self.good = max(self.good, load_of(shape, split.parts))
        self.relieved = self.good >= self.bad

    def retried(self, shape: Shape, failed: Split, fitted: Split) -> None:
        """Learns from a step that last failed at `failed`, and then ran at `fitted`."""
        bad, good = load_of(shape, failed.parts), load_of(shape, fitted.parts)
        growing = self.bad < math.inf and self.wait <= 0
        self.wait = _LONG_WAIT if growing else _FIRST_WAIT
        if fitted.saving:
            self._note_saving(shape.size, fitted.saving)
        if bad <= self.good:
            self.best, self.good = max(self.best, self.good), 0.0
        self.good, self.bad, self.relieved = max(self.good, good), bad, False

    def _note_saving(self, size: float, level: int) -> None:
        """No smaller size needs more than this, and no larger one less."""
        known = {s: min(n, level) if s <= size else n for s, n in self.savings.items()}
        self.savings, highest = {}, 0
        for start, needed in sorted((known | {size: level}).items()):
            if needed > highest:
                self.savings[start] = highest = needed

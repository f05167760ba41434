"""Compares times on a noisy machine: short turns in rotating order, judged round by round."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from benchmarks.reporting import Run


@dataclass(frozen=True)
class Estimate:
    """A median and its 95% confidence interval; for fewer than six values, their range."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Estimate":
        ordered = sorted(values)
        count = len(ordered)
        # The number of values below the true median is binomial, whatever their distribution.
        outside, tail = 0, 1 + count
        while 40 * tail <= 2**count:
            outside += 1
            tail += math.comb(count, outside + 1)
        return cls(statistics.median(ordered), ordered[outside], ordered[-1 - outside])

    def against(self, target: float) -> str:
        return "met" if self.high <= target else "missed" if self.low > target else "unresolved"

    def __str__(self) -> str:
        digits = 3 if abs(self.high) < 10 else 0
        return f"{self.median:,.{digits}f} ({self.low:,.{digits}f} to {self.high:,.{digits}f})"


def now(device: torch.device) -> float:
    """The time at which the device has finished all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def orders(names: Sequence[str]) -> list[list[str]]:
    """Rounds in which each name takes each place twice, forwards and backwards."""
    rotations = [[*names[shift:], *names[:shift]] for shift in range(len(names))]
    return rotations + [order[::-1] for order in rotations]


class Race:
    """The seconds that each contestant took in each round."""

    def __init__(self, run: Run, names: Iterable[str]) -> None:
        self._run = run
        self.times: dict[str, list[float]] = {name: [] for name in names}

    @property
    def rounds(self) -> int:
        return min(map(len, self.times.values()))

    def schedule(self) -> Iterator[tuple[str, bool]]:
        """Whose turn it is and whether it counts: a warm-up, then rounds until time is up."""
        names, quick = list(self.times), self._run.quick
        for name in names * (1 if quick else 2):
            yield name, False
        end = time.perf_counter() + self._run.seconds
        while not self.rounds or time.perf_counter() < end:
            for order in orders(names)[: 1 if quick else None]:
                for name in order:
                    yield name, True

    def turns(self) -> Iterator[str]:
        """Gives a name, and times whatever happens until the next is asked for."""
        for name, counts in self.schedule():
            start = now(self._run.device)
            yield name
            if counts:
                self.times[name].append(now(self._run.device) - start)

    def estimate(self, formula: Callable[[Mapping[str, float]], float]) -> Estimate:
        """`formula` of each round's own times, so that slow drift cancels."""
        rounds = zip(*self.times.values(), strict=True)
        return Estimate.of(formula(dict(zip(self.times, times, strict=True))) for times in rounds)

    def ratio(self, name: str, baseline: str) -> Estimate:
        return self.estimate(lambda times: times[name] / times[baseline])

    def milliseconds(self, name: str) -> float:
        return 1e3 * statistics.median(self.times[name])

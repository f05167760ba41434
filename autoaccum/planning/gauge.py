"""Measures a batch's own peak memory.

The device's peak is never reset, since that would wipe the user's own. So it tells a batch's peak
only when it rises. Other batches are judged by one of about their load, sampled if need be.
"""

import math
from collections.abc import Callable

from autoaccum.memory.base import Memory, Usage
from autoaccum.planning.policy import Shape, Split, load_of

_CLASSES_PER_DOUBLING = 4
_SAMPLED_PASSES = 2  # The second micro-batch is the first to run beside the gradients.

Guess = Callable[[Shape, Split], float | None]


def _class_of(shape: Shape, split: Split) -> tuple[int, bool, int]:
    size = round(_CLASSES_PER_DOUBLING * math.log2(load_of(shape, split.parts)))
    return size, split.parts > 1, split.saving


class Gauge:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._rise_per_load: dict[tuple[int, bool, int], float] = {}
        self._start = self._end = Usage(None)
        self._highest = self._passes_to_sample = 0

    def start(self) -> None:
        """Comes before a batch's probe and attempts."""
        self._start = self._memory.usage()

    def attempt(self, shape: Shape, split: Split) -> None:
        self._highest = self._passes_to_sample = 0
        if self._start.allocated is not None and self.expected_rise(shape, split) is None:
            self._passes_to_sample = _SAMPLED_PASSES

    def wants_samples(self) -> bool:
        """Whether `sample` should be called throughout the backward pass that is about to run."""
        self._passes_to_sample -= 1
        return self._passes_to_sample >= 0

    def sample(self, *_: object) -> None:
        self._highest = max(self._highest, self._memory.usage().allocated or 0)

    def stop(self) -> None:
        self._end, self._passes_to_sample = self._memory.usage(), 0

    def expected_rise(self, shape: Shape, split: Split) -> float | None:
        rate = self._rise_per_load.get(_class_of(shape, split))
        return None if rate is None else rate * load_of(shape, split.parts)

    def finish(
        self, shape: Shape, split: Split, retried: bool, guess: Guess | None = None
    ) -> int | None:
        """The peak. `guess` is the probe's estimate, for work that has no backward pass."""
        start, end = self._start, self._end
        if start.allocated is None or start.peak is None or end.peak is None:
            return self._memory.peak
        exact = end.peak > start.peak
        if highest := end.peak if exact and not retried else self._highest:
            rate = (highest - start.allocated) / load_of(shape, split.parts)
            self._rise_per_load[_class_of(shape, split)] = rate
        rise = self.expected_rise(shape, split) or (guess(shape, split) if guess else None)
        return end.peak if exact or not rise else min(end.peak, round(start.allocated + rise))

"""Measures what a micro-batch costs, from trials of two and three samples."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from autoaccum.memory.tracker import Moment, Tracker
from autoaccum.planning.policy import Shape

# (fixed bytes, bytes per unit) at each moment of a micro-batch that could be its peak.
Cost = list[tuple[float, float]]

AMPLE = 4  # So that a rough bound still holds when memory shrinks or batches grow.
_NEAR = 1.1  # Sizes this close to a measured one are extrapolated from it.
_BRACKET = 2.5  # Sizes between two measured ones this close are interpolated.


def measure(run: Callable[[int], None], samples: int, rooms: Mapping[torch.device, float]) -> Cost:
    """The cost of `run(samples)`, or just an upper bound if that is far below the room.

    It is a cost on the first device. A further card's is shifted by the difference in room.
    """
    small, room = min(2, samples - 1), next(iter(rooms.values()))
    shifts = {Tracker(device): room - own_room for device, own_room in rooms.items()}
    timelines: dict[Tracker, list[list[Moment]]] = {meter: [] for meter in shifts}
    with contextlib.ExitStack() as stack:
        for meter in shifts:
            stack.enter_context(meter)
        run(small)  # Also makes the gradients, which all micro-batches but the first find there.
        bound = _envelope((m.live + shift, m.peak / small) for m, shift in shifts.items())
        if units_within(bound, room) >= AMPLE * samples:
            return bound
        for size in (small, small + 1):
            for meter in shifts:
                meter.timeline = []
                timelines[meter].append(meter.timeline)
            run(size)
    # Each moment is extended on its own: with few samples the peak is at the gradients, late in
    # backward, and says nothing about the activations' peak of a large micro-batch.
    return _envelope(
        (low - small * (high - low) + shift, high - low)
        for meter, shift in shifts.items()
        for low, high in _same_moments(*timelines[meter])
    )


def _envelope(lines: Iterable[tuple[float, float]]) -> Cost:
    """The lines that no other exceeds in both parts, from the flattest to the steepest."""
    cost: Cost = []
    for fixed, per_unit in sorted(set(lines), reverse=True):
        if not cost or per_unit > cost[-1][1]:
            cost.append((fixed, per_unit))
    return cost


def _same_moments(first: list[Moment], second: list[Moment]) -> Iterator[tuple[int, int]]:
    """The live bytes at the moments that both runs have, which may not be all: a model can loop
    over samples, or skip a mask when there is no padding."""
    for direction in (iter, reversed):
        for one, other in zip(direction(first), direction(second), strict=False):
            if one.operator is not other.operator:
                break
            yield one.live, other.live
    for in_forward in (True, False):
        low, high = (
            max((moment.live for moment in run if moment.in_forward == in_forward), default=0)
            for run in (first, second)
        )
        yield low, high


def units_within(cost: Cost, room: float) -> float:
    """The largest micro-batch that fits; under 1 if none does."""
    return max(min((room - fixed) / max(per_unit, 1e-3) for fixed, per_unit in cost), 1e-3)


@dataclass
class Costs:
    """The costs measured so far, by size of unit."""

    by_size: dict[float, Cost] = field(default_factory=dict)
    failed_from: float = math.inf
    rough: list[float] = field(default_factory=list)  # The sizes that may have only a bound.

    def note(self, shape: Shape, cost: Cost | None, room: float) -> None:
        if cost is None:
            self.failed_from = shape.size
            return
        self.by_size[shape.size] = cost
        if units_within(cost, room) >= AMPLE * shape.units:
            self.rough.append(shape.size)

    def forget_rough(self) -> None:
        while self.rough:
            del self.by_size[self.rough.pop()]

    def covers(self, size: float) -> bool:
        """Whether a trial at `size` would add little, or is known to fail."""
        below, above = self._neighbours(size)
        return (
            size >= self.failed_from
            or size <= below * _NEAR
            or above <= size * _NEAR
            or above <= below * _BRACKET
        )

    def capacity(self, size: float, room: float) -> float:
        """How many units of `size` fit in `room`; endless if nothing is known."""
        below, above = self._neighbours(size)
        smaller, larger = (
            units_within(self.by_size[known], room) if known in self.by_size else math.inf
            for known in (below, above)
        )
        if not below or below == above:
            return larger
        if above == math.inf:
            return smaller * (below / size) ** 2  # As fast as attention grows.
        return smaller * (larger / smaller) ** (math.log(size / below) / math.log(above / below))

    def bytes_for(self, size: float, units: int) -> float | None:
        """Roughly what a micro-batch takes, going by the nearest size that has been measured."""
        if not self.by_size:
            return None
        known = min(self.by_size, key=lambda known: abs(math.log(known / size)))
        return max(fixed + slope * units * size / known for fixed, slope in self.by_size[known])

    def _neighbours(self, size: float) -> tuple[float, float]:
        return (
            max((known for known in self.by_size if known <= size), default=0.0),
            min((known for known in self.by_size if known >= size), default=math.inf),
        )

"""Measures what a micro-batch costs, from trials of two and three samples."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch

from autoaccum.memory.policy import Shape
from autoaccum.memory.tracker import Moment, Tracker, bytes_of

# (fixed bytes, bytes per unit) at each moment of a micro-batch that could be its peak.
Cost = list[tuple[float, float]]

AMPLE = 4  # So that a rough bound still holds when memory shrinks or batches grow.
_NEAR = 1.1  # Sizes this close to a measured one are extrapolated from it.
_BRACKET = 2.5  # Sizes between two measured ones this close are interpolated.


def measure(run: Callable[[int], None], samples: int, device_type: str, room: float = 0.0) -> Cost:
    """The cost of `run(samples)`, or just an upper bound if that is far below `room`."""
    small = min(2, samples - 1)
    meter = Tracker(device_type)
    timelines = []
    with meter:
        run(small)  # Also makes the gradients, which all micro-batches but the first find there.
        bound = [(float(meter.live), meter.peak / small)]
        if units_within(bound, room) >= AMPLE * samples:
            return bound
        for size in (small, small + 1):
            meter.timeline = []
            run(size)
            timelines.append(meter.timeline)
    # Each moment is extended on its own: with few samples the peak is at the gradients, late in
    # backward, and says nothing about the activations' peak of a large micro-batch.
    lines = {(low - small * (high - low), high - low) for low, high in _same_moments(*timelines)}
    cost: Cost = []
    for fixed, per_unit in sorted(lines, reverse=True):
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

    def _neighbours(self, size: float) -> tuple[float, float]:
        return (
            max((known for known in self.by_size if known <= size), default=0.0),
            min((known for known in self.by_size if known >= size), default=math.inf),
        )


def missing_state_bytes(optimizers: Iterable[torch.optim.Optimizer]) -> int:
    """The optimizer state that the first step will create."""
    return sum(
        _state_copies(optimizer, group) * bytes_of([parameter])
        for optimizer in optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad and not optimizer.state.get(parameter)
    )


def step_temporary_bytes(optimizers: Iterable[torch.optim.Optimizer]) -> int:
    """What `optimizer.step()` allocates and frees again, after the activations are gone."""
    needs = [0]
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            trained = [parameter for parameter in group["params"] if parameter.requires_grad]
            plain_sgd = isinstance(optimizer, torch.optim.SGD) and not group["weight_decay"]
            if trained and not group.get("fused") and not plain_sgd:
                foreach = group.get("foreach")
                together = trained[0].is_cuda if foreach is None else foreach
                largest = max(bytes_of([parameter]) for parameter in trained)
                needs.append(bytes_of(trained) if together else 2 * largest)
    return max(needs)


def _state_copies(optimizer: torch.optim.Optimizer, group: dict) -> int:
    momentum = bool(group.get("momentum"))
    if isinstance(optimizer, torch.optim.SGD):
        return momentum
    if isinstance(optimizer, torch.optim.RMSprop):
        return 1 + momentum + group["centered"]
    if isinstance(optimizer, torch.optim.Adafactor):
        return 0
    return 2 + bool(group.get("amsgrad"))  # Adam's, and a fair guess for the rest.

"""Measures what a micro-batch costs, from trials of two numbers of samples."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch

from autoaccum.memory.tracker import Moment, Tracker

# (fixed bytes, bytes per unit) at each moment of a micro-batch that could be its peak.
Cost = list[tuple[float, float]]


def measure(run: Callable[[int], None], small: int, rooms: Mapping[torch.device, float]) -> Cost:
    """The cost of `run(samples)`, going by `small` samples and by one more.

    It is a cost on the first device. A further card's is shifted by the difference in room.
    """
    room = next(iter(rooms.values()))
    shifts = {Tracker(device): room - own_room for device, own_room in rooms.items()}
    timelines: dict[Tracker, list[list[Moment]]] = {meter: [] for meter in shifts}
    with contextlib.ExitStack() as stack:
        for meter in shifts:
            stack.enter_context(meter)
        run(small)  # Also makes the gradients, which all micro-batches but the first find there.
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

"""Chooses each batch's split: by the probe at first, by doubling after an OOM, and by growing back
once a shortage may have passed.

A micro-batch's *load* is its number of units (samples, or BatchNorm groups) times the elements in
one, so that what long batches teach carries over to short ones.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from autoaccum.batch.split import Batch
from autoaccum.memory.budget import Budget, Gauge
from autoaccum.memory.probe import Cost, units_within
from autoaccum.types import Auto, format_size

logger = logging.getLogger("autoaccum")

_READ_EVERY = 50  # Batches between readings of the free memory.
_NOISE = 0.1  # Smaller changes in the free memory are ignored, so that the split is repeatable.
_FINE_NOISE = 0.02  # The same, for a reading that is taken because something has changed.
_FEWEST_TO_PROBE = 4  # With fewer samples, the probe costs more than a retry.
_NEAR = 1.1  # Sizes or loads this close to each other count as the same.
_LEAST_SCRATCH = 2**20  # Bytes. Less than that is a step's own small tensors.
_BRACKET = 2.5  # Sizes between two probed ones this close are interpolated.
_FIRST_WAIT, _LONG_WAIT = 50, 170  # Batches before growing back: after an OOM, after a failed try.
_STALL = 8  # Batches after which a try is made even if the load that failed is the next larger.

Reserve = Callable[[torch.device], int]  # Bytes that will soon be needed beside the micro-batches.


class Split(NamedTuple):
    parts: int
    saving: int = 0  # A level of `layers/savings.py`, for when no finer cut is possible.


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def load_of(batch: Batch, parts: int) -> float:
    return -(-batch.units // parts) * batch.unit_size


def parts_within(batch: Batch, load: float) -> int:
    # The factor keeps a load that was made from this very size from rounding down.
    return ceil_div(batch.units, max(1, int(load / batch.unit_size * (1 + 1e-9))))


def doubled(parts: int, units: int) -> int:
    """Twice the parts, but no micro-batch of one unit while a larger one is untried."""
    if 2 * parts <= units // 2:
        return 2 * parts
    largest = ceil_div(units, parts)
    if largest > 3 and units // 2 > parts:
        return units // 2
    return ceil_div(units, 2) if largest > 2 else units


def parts_for(units: int, capacity: float, unit: int) -> int:
    """The fewest parts of at most `capacity` units, each of `unit` samples."""
    if capacity >= units:
        return 1
    # An estimate alone never cuts down to single samples, which some models cannot run.
    if capacity < 3 and unit == 1:
        return max(1, units // 2)
    return ceil_div(units, max(1, int(capacity)))


def required_parts(setting: Auto | int, units: int, unit: int) -> int:
    """The split that the setting demands, whatever the memory."""
    if not isinstance(setting, Auto):
        return setting
    most = setting.max_microbatch_size
    return ceil_div(units, most // unit) if most else 1


@dataclass
class LearnedSplit:
    """What the probe and the OOMs so far have shown. `state.py` stores it."""

    batches: int = 0
    free: float | None = None  # The memory that `capacities` hold for.
    capacities: dict[float, float] = field(default_factory=dict)  # Units that fit, by their size.
    fits: float = 0.0  # The largest load that has fitted.
    fails: float = math.inf  # The load that last failed, until it has fitted.
    wait: int = 0  # Batches until the next try at growing back. It is negative during the tries.
    savings: dict[float, int] = field(default_factory=dict)  # The level needed from each size on.

    def capacity(self, size: float) -> float:
        """How many units of `size` the probe expects to fit. Endless if it has not run."""
        below, above = self._neighbours(size)
        smaller, larger = (self.capacities.get(known, math.inf) for known in (below, above))
        if not below or below == above or (math.inf in (smaller, larger) and above < math.inf):
            return larger
        if above == math.inf:
            return smaller * (below / size) ** 2  # As fast as attention grows.
        return smaller * (larger / smaller) ** (math.log(size / below) / math.log(above / below))

    def covers(self, size: float) -> bool:
        """Whether a probe at `size` would add little."""
        below, above = self._neighbours(size)
        return size <= below * _NEAR or above <= size * _NEAR or above <= below * _BRACKET

    def after_shortage(self, batch: Batch, fewest: int) -> Split:
        parts = parts_within(batch, self.fits)
        saving = max((n for size, n in self.savings.items() if size <= batch.unit_size), default=0)
        if self.wait > 0 or saving:
            return Split(max(parts, fewest), saving - (self.wait <= 0))
        tries = [parts]
        if self.fails > _NEAR * self.fits:
            tries.append(parts_within(batch, (self.fits + self.fails) / 2))
        if self.wait <= -_STALL:
            tries += [parts - 1, ceil_div(batch.units, ceil_div(batch.units, parts) + 1)]
        return Split(max(min(tries), fewest))

    def note(self, batch: Batch, split: Split, failed: Split | None) -> None:
        """Learns from a batch that ran at `split`, after it last `failed` at another."""
        self.batches += 1
        self.wait -= 1
        if split.saving or self.savings:
            self._note_saving(batch.unit_size, split.saving)
        if failed:
            was_growing = self.fails < math.inf and self.wait < 0
            self.wait = _LONG_WAIT if was_growing else _FIRST_WAIT
            self.fails = load_of(batch, failed.parts)
            self.fits *= self.fits < self.fails
        if failed or not split.saving:
            self.fits = max(self.fits, load_of(batch, split.parts))
        if self.fits >= self.fails and not (failed or self.savings):
            self.fails = math.inf

    def _note_saving(self, size: float, level: int) -> None:
        """No smaller size needs more than this, and no larger one less."""
        known = {s: min(n, level) if s <= size else n for s, n in self.savings.items()}
        self.savings, highest = {}, 0
        for start, needed in sorted((known | {size: level}).items()):
            if needed > highest:
                self.savings[start] = highest = needed

    def _neighbours(self, size: float) -> tuple[float, float]:
        return (
            max((known for known in self.capacities if known <= size), default=0.0),
            min((known for known in self.capacities if known >= size), default=math.inf),
        )


class Planner:
    """Plans one kind of work: training, evaluation and prediction each have their own."""

    def __init__(self, setting: Auto | int, budget: Budget, unit: int, name: str) -> None:
        if isinstance(setting, Auto) and (setting.max_microbatch_size or unit) < unit:
            raise ValueError(
                f"A BatchNorm group of {unit} samples is never cut, so `max_microbatch_size` "
                "cannot be smaller. Raise it, or lower `batchnorm_group`."
            )
        self.setting, self.budget, self.name = setting, budget, name
        self.may_retry = isinstance(setting, Auto)
        self.probes = isinstance(setting, Auto) and setting.probe
        self.trims = isinstance(setting, Auto) and setting.trim_padding
        self.gauge, self.learned = Gauge(budget.memory), LearnedSplit()
        self.is_short_of_memory = False  # After an OOM, or with room for fewer than two batches.
        self._costs: dict[float, Cost] = {}  # The probe's, by size of unit.
        self._optimizer_states: int | None = None  # How many parameters have some.
        self._spare = -_READ_EVERY, 0.0  # When the room for prefetching was read, and what it was.
        # The probe's word on the latest shape holds until the free memory is read again.
        self._shape: tuple[int, float] | None = None
        self._least, self._capacity = Split(1), math.inf

    @property
    def has_grown_back(self) -> bool:
        """Whether no OOM is holding the split up any more."""
        return self.may_retry and self.learned.fails == math.inf

    def resume(self, learned: LearnedSplit) -> None:
        self.learned, self._costs, self._shape = learned, {}, None

    def choose(
        self,
        batch: Batch,
        reserve: Reserve,
        probe: Callable[[Batch, float], Cost | None],
    ) -> Split:
        """`probe(batch, free memory)` measures a batch."""
        if batch.refusal or batch.borrowed:
            if batch.refusal:  # It raises if a split is demanded.
                batch.cut(required_parts(self.setting, batch.samples, batch.group))
            return Split(1)
        learned, shape, states = self.learned, (batch.units, batch.unit_size), 0
        for optimizer in self.budget.optimizers:
            states += len(optimizer.state)
        if states != self._optimizer_states:
            if self._optimizer_states is not None and learned.free is not None:
                self._read_free(reserve, 0.0 if self._calibrate(batch) else _FINE_NOISE)
            self._optimizer_states = states
        is_tight = self._capacity < 4 * batch.units or learned.free is None
        if self.probes and is_tight and learned.batches % _READ_EVERY == 0:
            self._read_free(reserve, _NOISE)
        if shape != self._shape:
            self._capacity = self._probed(batch, reserve, probe) if self.probes else math.inf
            headroom = self.setting.headroom if isinstance(self.setting, Auto) else 0.0
            parts = parts_for(batch.units, self._capacity * (1 - headroom), batch.group)
            parts = max(parts, required_parts(self.setting, batch.units, batch.group))
            self._least = Split(min(parts, batch.units))
            self._shape = shape
        self.is_short_of_memory = self._capacity < 2 * batch.units or learned.fails < math.inf
        if learned.fails == math.inf or not self.may_retry:
            return self._least
        return learned.after_shortage(batch, self._least.parts)

    def probed_bytes(self, batch: Batch, parts: int) -> float | None:
        """Roughly what a micro-batch takes, going by the nearest size that has been probed."""
        if not self._costs:
            return None
        size = min(self._costs, key=lambda known: abs(math.log(known / batch.unit_size)))
        units = load_of(batch, parts) / size
        return max(fixed + per_unit * units for fixed, per_unit in self._costs[size])

    def has_room_for(self, more: float, batch: Batch, split: Split, reserve: Reserve) -> bool:
        """Whether `more` bytes are known to fit beside the micro-batches."""
        rise = self.gauge.expected_rise(load_of(batch, split.parts), (True, split.saving))
        rise = rise or self.probed_bytes(batch, split.parts)
        # A reading of its own, since a resumed run must choose the splits of an unbroken one.
        if self.learned.batches - self._spare[0] >= _READ_EVERY:
            free = (self.budget.memory.usable() or 0) - reserve(self.budget.device)
            self._spare = self.learned.batches, free
        return rise is not None and rise + more <= self._spare[1] * (1 - _NOISE / 2)

    def _calibrate(self, batch: Batch) -> bool:
        """Raises the probe's costs to what a step has taken, since a few samples do not show a
        kernel's scratch space. The first step had the optimizer's room for that."""
        parts, saving = self._least
        rise = self.gauge.expected_rise(load_of(batch, parts), (parts > 1, saving)) or 0
        probed = self.probed_bytes(batch, parts) or math.inf
        if is_short := rise > _NEAR * probed + _LEAST_SCRATCH:
            self._costs = {
                size: [(fixed, per_unit * rise / probed) for fixed, per_unit in cost]
                for size, cost in self._costs.items()
            }
        return is_short

    def _read_free(self, reserve: Reserve, noise: float) -> None:
        if (usable := self.budget.memory.usable()) is None:
            return
        free, learned = usable - reserve(self.budget.device), self.learned
        if learned.free is None or not math.isclose(free, learned.free, rel_tol=noise):
            learned.free, self._shape = free, None
            learned.capacities = {s: units_within(cost, free) for s, cost in self._costs.items()}

    def _probed(
        self, batch: Batch, reserve: Reserve, probe: Callable[[Batch, float], Cost | None]
    ) -> float:
        """How many units are expected to fit."""
        learned, size, is_first = self.learned, batch.unit_size, not self.learned.capacities
        is_wanted = is_first or learned.capacity(size) < batch.units
        is_worth_it = batch.samples >= _FEWEST_TO_PROBE and not learned.covers(size)
        if learned.free is None or not (is_wanted and is_worth_it):
            return learned.capacity(size)
        cost = probe(batch, learned.free)
        if is_first:  # The first run has left the libraries' kernels and workspaces behind.
            self._read_free(reserve, _FINE_NOISE)
        if cost is None:
            learned.capacities[size] = learned.capacity(size)  # So that it is not tried again.
            return learned.capacities[size]
        assert isinstance(self.setting, Auto)
        self._costs[size], learned.capacities[size] = cost, units_within(cost, learned.free)
        capacity = learned.capacities[size] * (1 - self.setting.headroom)
        logger.log(
            logging.INFO if is_first else logging.DEBUG,
            "Probe: %s free, about %s a sample: starting at %s %d",
            *(format_size(max(learned.free, 0)), format_size(cost[-1][1] / batch.group)),
            *(self.name, parts_for(batch.units, capacity, batch.group)),
        )
        return learned.capacities[size]

"""Joins the user's setting, the probe and the policy into the plan for each batch."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

from autoaccum.memory.base import Memory
from autoaccum.memory.sizes import format_size
from autoaccum.planning.gauge import Gauge, Reading
from autoaccum.planning.policy import Policy, Shape, Split, ceil_div
from autoaccum.planning.probe import AMPLE, Cost, Costs
from autoaccum.planning.setting import Auto

logger = logging.getLogger("autoaccum")

_READ_EVERY = 50  # Batches between readings of the free memory.
_FORGIVE_EVERY = 500  # Batches, since what looked like a near miss may have been a brief shortage.
_NOISE = 0.1  # Smaller changes in memory are ignored, so that the split is repeatable.
_FINE_NOISE = 0.02  # The same, for a reading that is taken because something has changed.
_WORTH_A_TRY = 1.25  # The least gain in parts for which the probe's word is doubted.
_FEWEST_TO_PROBE = 4  # With fewer samples, the trials cost more than a retry.


def parts_for(units: int, capacity: float, unit: int) -> int:
    """The fewest parts of at most `capacity` units, each of `unit` samples."""
    if capacity >= units:
        return 1
    # An estimate alone never cuts down to single samples, which some models cannot run.
    if capacity < 3 and unit == 1:
        return max(1, units // 2)
    return ceil_div(units, max(1, int(capacity)))


class Planner:
    """Plans one kind of work: training, evaluation and prediction each have their own."""

    def __init__(self, setting: Auto | int, memory: Memory, unit: int, name: str) -> None:
        if isinstance(setting, Auto) and (setting.max_microbatch_size or unit) < unit:
            raise ValueError(
                f"A BatchNorm group of {unit} samples is never cut, so `max_microbatch_size` "
                "cannot be smaller. Raise it, or lower `batchnorm_group`."
            )
        self.setting = setting
        self.retries = isinstance(setting, Auto)
        self.name = name
        self.gauge = Gauge(memory)
        self._memory = memory
        self._unit = unit
        self._policy = Policy()
        self._costs = Costs()
        self._room: float | None = None
        self._spare = (
            -_READ_EVERY,
            0.0,
        )  # When the room for copying ahead was read, and what it was.
        self._may_doubt = True
        self._occupants = self._reserved = 0
        self._has_less_room = False  # At the latest OOM, than the probe counted on.
        self._stretch = 1.0  # How much more than the probe expects is thought to fit.
        self._batches = 0
        # The least split for the latest shape, which holds until the free memory matters.
        self._shape: Shape | None = None
        self._fewest, self._is_tight, self._is_crowded = 1, False, False

    @property
    def is_short_of_memory(self) -> bool:
        return self._is_crowded or self._policy.bad < math.inf

    @property
    def is_new(self) -> bool:
        return not self._batches

    def required_parts(self, units: int) -> int:
        """The split that the setting demands, whatever the memory."""
        if not isinstance(self.setting, Auto):
            return self.setting
        most = self.setting.max_microbatch_size
        return ceil_div(units, most // self._unit) if most else 1

    def notice(self, occupants: int, reserve: Callable[[], int]) -> None:
        """Reads the room again if the number of things that stay on the device has changed."""
        if occupants != self._occupants and self._room is not None:
            self._read_room(reserve, _FINE_NOISE)
            self._shape = None
        self._occupants = occupants

    def plan(
        self, shape: Shape, reserve: Callable[[], int], trial: Callable[[float], Cost | None] | None
    ) -> Split:
        """The first attempt at a batch. `trial(room)` measures it, and gives None if that fails."""
        if shape != self._shape or (self._is_tight and self._batches % _READ_EVERY == 0):
            self._fewest = min(self.required_parts(shape.units), shape.units)
            if isinstance(self.setting, Auto) and self.setting.probe and trial is not None:
                self._fewest = max(self._fewest, self._probed_parts(shape, reserve, trial))
            self._shape = shape
        return self._policy.plan(shape, self._fewest) if self.retries else Split(self._fewest)

    def has_room_for(
        self, more: float, shape: Shape, plan: Split, reserve: Callable[[], int]
    ) -> bool:
        """Whether `more` bytes are known to fit beside a plan's micro-batches."""
        rise = self.gauge.expected_rise(shape, plan) or self._probed_rise(shape, plan)
        # A reading of its own, since a resumed run must plan as an unbroken one does.
        if self._batches - self._spare[0] >= _READ_EVERY:
            self._spare = self._batches, (self._memory.usable() or 0) - reserve()
        return rise is not None and rise + more <= self._spare[1] * (1 - _NOISE / 2)

    def ran_out(self) -> None:
        """Comes after an OOM, once the attempt's memory is free again."""
        if self._is_tight and self._room is not None:
            room = (self._memory.usable() or 0) - self._reserved
            self._has_less_room = room < self._room * (1 - _NOISE / 2)

    def record(self, shape: Shape, plan: Split, failed: Split | None, retried: bool) -> int | None:
        """Learns from a batch that last failed at `failed` and ran at `plan`. Gives its peak."""
        reading = self.gauge.finish(shape, plan, retried, self._probed_rise)
        self._batches += 1
        if self._batches % _FORGIVE_EVERY == 0:
            self._costs.shares, self._shape = {}, None
        if failed:
            self._learn_from_failure(shape, failed, plan)
        elif reading.thrashing and self.retries:
            logger.info(
                "The allocator is thrashing at %s %d: splitting finer", self.name, plan.parts
            )
            self._policy.thrashed(shape, plan)
        else:
            self._policy.fitted(shape, plan)
            self._doubt_the_probe(shape, plan, reading)
        return reading.peak

    def state_dict(self) -> dict[str, Any]:
        return {
            "capacity": self._memory.capacity(),
            "policy": dataclasses.asdict(self._policy),
            "costs": dataclasses.asdict(self._costs),
            "room": self._room,
            "batches": self._batches,
            "occupants": self._occupants,
            "stretch": self._stretch,
            "may_doubt": self._may_doubt,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes up a learned split, unless it was learned with more or less memory."""
        if math.isclose(state["capacity"] or 0, self._memory.capacity() or 0, rel_tol=0.01):
            self._policy, self._costs = Policy(**state["policy"]), Costs(**state["costs"])
            self._room, self._batches = state["room"], state["batches"]
            self._occupants, self._stretch = state.get("occupants", 0), state.get("stretch", 1.0)
            self._may_doubt, self._shape = state.get("may_doubt", True), None

    def _read_room(self, reserve: Callable[[], int], noise: float = _NOISE) -> None:
        if (usable := self._memory.usable()) is not None:
            self._reserved = reserve()
            room = usable - self._reserved
            if self._room is None or not math.isclose(room, self._room, rel_tol=noise):
                # A higher reading may only confirm what the stretch had found.
                before = self._room or 0
                self._stretch = (
                    max(1.0, self._stretch * before / room) if room > before > 0 else 1.0
                )
                self._room = room

    def _probed_rise(self, shape: Shape, plan: Split) -> float | None:
        return self._costs.bytes_for(shape.size, ceil_div(shape.units, plan.parts))

    def _capacity(self, shape: Shape) -> float:
        """How many units the probe expects to fit."""
        assert isinstance(self.setting, Auto) and self._room is not None
        share = self._costs.share(shape.size) * (1 - self.setting.headroom)
        return self._costs.capacity(shape.size, self._room) * share

    def _probed_parts(
        self, shape: Shape, reserve: Callable[[], int], trial: Callable[[float], Cost | None]
    ) -> int:
        if self._batches % _READ_EVERY == 0:
            self._read_room(reserve)
        if self._room is None:
            return 1
        costs, first = self._costs, not self._costs.by_size
        too_large = self._capacity(shape) < shape.units
        if too_large:
            costs.forget_rough()
        wanted = (first or too_large) and shape.units * self._unit >= _FEWEST_TO_PROBE
        if wanted and not costs.covers(shape.size):
            cost = trial(self._room)
            if first:  # The first run has left the libraries' kernels and workspaces behind.
                self._read_room(reserve, _FINE_NOISE)
            costs.note(shape, cost, self._room)
            if cost:
                logger.log(
                    logging.INFO if first else logging.DEBUG,
                    "Probe: %s free, %s %s a sample: starting at %s %d",
                    format_size(max(self._room, 0)),
                    "at most" if shape.size in costs.rough else "about",
                    format_size(cost[-1][1] / self._unit),
                    self.name,
                    parts_for(shape.units, self._capacity(shape), self._unit),
                )
        capacity = self._capacity(shape)
        self._is_tight = capacity < AMPLE * shape.units
        self._is_crowded = capacity < 2 * shape.units
        return parts_for(shape.units, capacity * self._stretch, self._unit)

    def _learn_from_failure(self, shape: Shape, failed: Split, fitted: Split) -> None:
        if self._stretch > 1:  # It was a try beyond the probe's split, which still stands.
            self._stretch_to(shape, ceil_div(shape.units, fitted.parts))
            self._may_doubt = False
            return
        as_probed = self._is_tight and failed.parts == self._fewest and not self._has_less_room
        if as_probed and not fitted.recompute:
            used = ceil_div(shape.units, failed.parts) / self._capacity(shape)
            if self._costs.step_back(shape.size, used):
                self._shape = None
                return
        self._policy.retried(shape, failed, fitted)

    def _doubt_the_probe(self, shape: Shape, plan: Split, reading: Reading) -> None:
        """Tries a coarser split if a real step's peak shows that the device could hold one.

        The reading of the free memory may be too low, or the probe's cost too high. One failed try
        settles it.
        """
        due = self._may_doubt and self._batches % _READ_EVERY == 0
        if not (due and self._is_tight and plan.parts == self._fewest and reading.rise):
            return
        assert isinstance(self.setting, Auto) and reading.peak is not None
        room = (self._memory.ceiling() or 0) - (reading.peak - reading.rise)
        units = (
            ceil_div(shape.units, plan.parts) * room / reading.rise * (1 - self.setting.headroom)
        )
        if parts_for(shape.units, units, self._unit) * _WORTH_A_TRY < plan.parts:
            self._stretch_to(shape, units)

    def _stretch_to(self, shape: Shape, units: float) -> None:
        self._stretch = max(1.0, (int(units) + 0.5) / self._capacity(shape))
        self._shape = None

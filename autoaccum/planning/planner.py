"""Joins the user's setting, the probe and the policy into the plan for each batch."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from autoaccum.batch.split import Batch, can_prefetch
from autoaccum.batch.text import Padding
from autoaccum.memory.sizes import format_size
from autoaccum.memory.tracker import bytes_of
from autoaccum.planning.budget import Budget
from autoaccum.planning.gauge import Gauge
from autoaccum.planning.grouping import Groups, group_by_length
from autoaccum.planning.plan import Plan, Weighting
from autoaccum.planning.policy import Policy, Shape, Split, ceil_div
from autoaccum.planning.probe import AMPLE, Cost, Costs
from autoaccum.planning.setting import Auto

logger = logging.getLogger("autoaccum")

_READ_EVERY = 50  # Batches between readings of the free memory.
_NOISE = 0.1  # Smaller changes in memory are ignored, so that the split is repeatable.
_FINE_NOISE = 0.02  # The same, for a reading that is taken because something has changed.
_FEWEST_TO_PROBE = 4  # With fewer samples, the trials cost more than a retry.

Reserve = Callable[[torch.device], int]  # Bytes that will soon be needed beside the micro-batches.
Probe = Callable[[float], Cost | None]  # Measures the batch, given the room. None if that fails.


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
class Experience:
    """What a planner has learned about the memory."""

    policy: Policy = field(default_factory=Policy)
    costs: Costs = field(default_factory=Costs)
    room: float | None = None
    batches: int = 0
    occupants: int = 0  # The things that stay on the device, such as the optimizers' states.


class Planner:
    """Plans one kind of work: training, evaluation and prediction each have their own."""

    def __init__(self, setting: Auto | int, budget: Budget, unit: int, name: str) -> None:
        if isinstance(setting, Auto) and (setting.max_microbatch_size or unit) < unit:
            raise ValueError(
                f"A BatchNorm group of {unit} samples is never cut, so `max_microbatch_size` "
                "cannot be smaller. Raise it, or lower `batchnorm_group`."
            )
        self.setting = setting
        self.retries = isinstance(setting, Auto)
        self.probes = isinstance(setting, Auto) and setting.probe
        self.trims = isinstance(setting, Auto) and setting.trim_padding
        self.name = name
        self.budget, self.gauge, self.known = budget, Gauge(budget.memory), Experience()
        self.offloads_outputs = False  # Whether the extra outputs have crowded the device.
        self.dense_gradients: list[int] = []  # The ids of the parameters that last had one.
        self.left_alone: set[type] = set()  # Kinds of head or block that allow no saving.
        self.announced: set[object] = set()  # What the user has been told about the split.
        self.changes_batch: bool | None = None  # Whether the work ever has, in place.
        self._memory, self._unit = budget.memory, unit
        self._spare = -_READ_EVERY, 0.0  # When the room for prefetching was read, and what it was.
        self._least_saving = 0
        self._savings: dict[tuple[float, float | None], int] = {}  # As probed, by size and room.
        # The least split for the latest shape, which holds until the free memory matters.
        self._shape: Shape | None = None
        self._fewest, self._is_tight, self._is_crowded = 1, False, False

    @property
    def is_short_of_memory(self) -> bool:
        return self._is_crowded or self.known.policy.bad < math.inf

    @property
    def is_new(self) -> bool:
        return not self.known.batches

    def resume(self, known: Experience) -> None:
        self.known, self._shape = known, None

    def notice_optimizers(self, reserve: Reserve) -> None:
        """Reads the room again if they have made more state."""
        occupants = sum(len(optimizer.state) for optimizer in self.budget.optimizers)
        if occupants != self.known.occupants and self.known.room is not None:
            self._read_room(reserve, _FINE_NOISE)
            self._shape = None
        self.known.occupants = occupants

    def first_split(
        self, batch: Batch | None, reserve: Reserve, probe: Probe | None, saving: Callable[[], int]
    ) -> Split:
        """`saving()` gives the level for a batch that is one unit, and too large."""
        if batch is None or batch.borrowed:
            return Split(1)
        if batch.refusal:
            # Raises if a split is demanded.
            batch.cut(required_parts(self.setting, batch.samples, self._unit))
            return Split(1)
        shape, self._unit = Shape(batch.units, batch.unit_size), batch.group
        if shape != self._shape or (self._is_tight and self.known.batches % _READ_EVERY == 0):
            fewest = min(required_parts(self.setting, shape.units, self._unit), shape.units)
            self._fewest, self._least_saving = fewest, 0
            if self.probes and probe is not None:
                self._fewest = max(fewest, self._probed_parts(shape, reserve, probe))
                if shape.units == 1 < batch.samples and self._is_overfull(shape):
                    if (key := (shape.size, self.known.room)) not in self._savings:
                        self._savings[key] = saving()
                    self._least_saving = self._savings[key]
            self._shape = shape
        if not self.retries:
            return Split(self._fewest)
        split = self.known.policy.split(shape, self._fewest)
        return (
            split._replace(saving=self._least_saving)
            if self._least_saving > split.saving
            else split
        )

    def group(self, batch: Batch, padding: Padding, split: Split) -> Groups | None:
        assert isinstance(self.setting, Auto)
        most_rows = self.setting.max_microbatch_size
        return group_by_length(batch, padding, split, most_rows, self.budget.device)

    def grouped_plan(self, batch: Batch, groups: Groups, weighting: Weighting) -> Plan:
        trims = [groups.padding.trim(rows) for rows in groups.rows]
        shape = Shape(batch.units, batch.unit_size)
        return Plan(groups.rows, weighting, groups.split, shape, trims=trims)

    def plan(
        self, batch: Batch | None, split: Split, weighting: Weighting, reserve: Reserve | None
    ) -> Plan:
        """Without a `reserve`, as after a failure, no memory is risked on prefetching."""
        if batch is None:
            return Plan((), weighting, split)
        shape = Shape(batch.units, batch.unit_size)
        rows = () if batch.borrowed else batch.cut(1 if batch.refusal else split.parts)
        prefetch = (
            reserve is not None
            and 1 < len(rows) < shape.units
            and can_prefetch(batch, self.budget.device)
            and self._has_room_for(bytes_of(batch.tensors) / split.parts, shape, split, reserve)
        )
        return Plan(rows, weighting, split, shape, prefetch=prefetch)

    def record(
        self, batch: Batch | None, plan: Plan, failed: Split | None, retried: bool
    ) -> int | None:
        """Learns from a batch that last failed at `failed` and then ran. Gives its peak."""
        shape, split = plan.shape, plan.split
        if batch is None or shape is None:
            return self._memory.peak
        if batch.refusal or batch.borrowed:
            return self.gauge.finish(shape, split, retried)
        peak = self.gauge.finish(shape, split, retried, self._probed_rise)
        self.known.batches += 1
        if failed:
            self.known.policy.retried(shape, failed, split)
        else:
            self.known.policy.fitted(shape, split)
        return peak

    def _has_room_for(self, more: float, shape: Shape, split: Split, reserve: Reserve) -> bool:
        """Whether `more` bytes are known to fit beside the micro-batches."""
        rise = self.gauge.expected_rise(shape, split) or self._probed_rise(shape, split)
        # A reading of its own, since a resumed run must plan as an unbroken one does.
        if self.known.batches - self._spare[0] >= _READ_EVERY:
            self._spare = (
                self.known.batches,
                (self._memory.usable() or 0) - reserve(self.budget.device),
            )
        return rise is not None and rise + more <= self._spare[1] * (1 - _NOISE / 2)

    def _read_room(self, reserve: Reserve, noise: float = _NOISE) -> None:
        if (usable := self._memory.usable()) is not None:
            room = usable - reserve(self.budget.device)
            if self.known.room is None or not math.isclose(room, self.known.room, rel_tol=noise):
                self.known.room = room

    def _probed_rise(self, shape: Shape, split: Split) -> float | None:
        return self.known.costs.bytes_for(shape.size, ceil_div(shape.units, split.parts))

    def _capacity(self, shape: Shape) -> float:
        """How many units the probe expects to fit."""
        assert isinstance(self.setting, Auto) and self.known.room is not None
        share = 1 - self.setting.headroom
        return self.known.costs.capacity(shape.size, self.known.room) * share

    def _is_overfull(self, shape: Shape) -> bool:
        room = self.known.room
        return room is not None and self.known.costs.capacity(shape.size, room) < 1

    def _probed_parts(self, shape: Shape, reserve: Reserve, probe: Probe) -> int:
        if self.known.batches % _READ_EVERY == 0:
            self._read_room(reserve)
        if self.known.room is None:
            return 1
        costs, first = self.known.costs, not self.known.costs.by_size
        too_large = self._capacity(shape) < shape.units
        if too_large:
            costs.forget_rough()
        wanted = (first or too_large) and shape.units * self._unit >= _FEWEST_TO_PROBE
        if wanted and not costs.covers(shape.size):
            cost = probe(self.known.room)
            if first:  # The first run has left the libraries' kernels and workspaces behind.
                self._read_room(reserve, _FINE_NOISE)
            costs.note(shape, cost, self.known.room)
            if cost:
                logger.log(
                    logging.INFO if first else logging.DEBUG,
                    "Probe: %s free, %s %s a sample: starting at %s %d",
                    format_size(max(self.known.room, 0)),
                    "at most" if shape.size in costs.rough else "about",
                    format_size(cost[-1][1] / self._unit),
                    self.name,
                    parts_for(shape.units, self._capacity(shape), self._unit),
                )
        capacity = self._capacity(shape)
        self._is_tight = capacity < AMPLE * shape.units
        self._is_crowded = capacity < 2 * shape.units
        return parts_for(shape.units, capacity, self._unit)

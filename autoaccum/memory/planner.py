"""Joins the user's setting, the probe and the policy into the plan for each batch."""

import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

from autoaccum.memory.devices import Memory
from autoaccum.memory.policy import Plan, Policy, Shape, ceil_div
from autoaccum.memory.probe import AMPLE, Cost, Costs
from autoaccum.memory.sizes import format_size

logger = logging.getLogger("autoaccum")

_READ_EVERY = 50  # Batches between readings of the free memory.
_NOISE = 0.1  # Smaller changes in memory are ignored, so that the split is repeatable.
_FEWEST_TO_PROBE = 4  # With fewer samples, the trials cost more than a retry.


def is_count(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


@dataclass(frozen=True)
class Auto:
    """`grad_accum="auto"` with its settings spelled out.

    Attributes:
        probe: Whether to measure a starting split, or to start whole and double.
        headroom: The share of the memory free for activations that the probe leaves unused.
        max_microbatch_size: The most samples in a micro-batch, whatever the memory.
    """

    probe: bool = True
    headroom: float = 0.1
    max_microbatch_size: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.headroom, int | float) or not 0 <= self.headroom < 1:
            raise ValueError(
                f"headroom={self.headroom!r} is not a share of the free memory. "
                "Give a number from 0 up to 1, such as 0.1."
            )
        if self.max_microbatch_size is not None and not is_count(self.max_microbatch_size):
            raise ValueError(
                f"max_microbatch_size={self.max_microbatch_size!r} is not a number of samples. "
                "Give an int of 1 or more, or None."
            )


def parse_grad_accum(grad_accum: object) -> Auto | int:
    if isinstance(grad_accum, str) and grad_accum == "auto":
        return Auto()
    if isinstance(grad_accum, Auto) or is_count(grad_accum):
        return grad_accum
    raise ValueError(
        f'grad_accum={grad_accum!r} is not a number of micro-batches. Give "auto", an int of 1 '
        "or more, or Auto(...)."
    )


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
        self._memory = memory
        self._unit = unit
        self._policy = Policy()
        self._costs = Costs()
        self._room: float | None = None
        self._batches = 0
        # The least split for the latest shape, which holds until the free memory matters.
        self._shape: Shape | None = None
        self._fewest, self._is_tight = 1, False
        self._flushes: int | None = None
        self._flushed_before = False

    def required_parts(self, units: int) -> int:
        """The split that the setting demands, whatever the memory."""
        if not isinstance(self.setting, Auto):
            return self.setting
        most = self.setting.max_microbatch_size
        return ceil_div(units, most // self._unit) if most else 1

    def plan(
        self, shape: Shape, reserve: Callable[[], int], trial: Callable[[float], Cost | None] | None
    ) -> Plan:
        """The first attempt at a batch. `trial(room)` measures it, and gives None if that fails."""
        if shape != self._shape or (self._is_tight and self._batches % _READ_EVERY == 0):
            self._fewest = min(self.required_parts(shape.units), shape.units)
            if isinstance(self.setting, Auto) and self.setting.probe and trial is not None:
                probed = self._probed_parts(shape, self.setting.headroom, reserve, trial)
                self._fewest = max(self._fewest, probed)
            self._shape = shape
        return self._policy.plan(shape, self._fewest) if self.retries else Plan(self._fewest)

    def record(self, shape: Shape, plan: Plan, failed: Plan | None, flushes: int) -> None:
        """Learns from a batch that ran at `plan`, after last running out of memory at `failed`."""
        new_flushes = 0 if failed or self._flushes is None else flushes - self._flushes
        # One flush is normal after an evaluation or a change of shape.
        thrashing = new_flushes > 1 or (new_flushes > 0 and self._flushed_before)
        self._flushes, self._flushed_before = flushes, new_flushes > 0 and not thrashing
        self._batches += 1
        if failed:
            self._policy.retried(shape, failed, plan)
        elif thrashing and isinstance(self.setting, Auto):
            logger.info(
                "The allocator is thrashing at %s %d: splitting finer", self.name, plan.parts
            )
            self._policy.thrashed(shape, plan)
        else:
            self._policy.fitted(shape, plan)

    def forget_flushes(self) -> None:
        """Keeps the flushes of other work from being blamed on the next batch."""
        self._flushes = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "capacity": self._memory.capacity(),
            "policy": dataclasses.asdict(self._policy),
            "costs": dataclasses.asdict(self._costs),
            "room": self._room,
            "batches": self._batches,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes up a learned split, unless it was learned with more or less memory."""
        if math.isclose(state["capacity"] or 0, self._memory.capacity() or 0, rel_tol=0.01):
            self._policy, self._costs = Policy(**state["policy"]), Costs(**state["costs"])
            self._room, self._batches = state["room"], state["batches"]
            self._shape = None

    def _probed_parts(
        self,
        shape: Shape,
        headroom: float,
        reserve: Callable[[], int],
        trial: Callable[[float], Cost | None],
    ) -> int:
        if self._batches % _READ_EVERY == 0 and (available := self._memory.available()) is not None:
            room = available - reserve()
            if self._room is None or not math.isclose(room, self._room, rel_tol=_NOISE):
                self._room = room
        if self._room is None:
            return 1
        costs, first = self._costs, not self._costs.by_size
        capacity = costs.capacity(shape.size, self._room) * (1 - headroom)
        if capacity < shape.units:
            costs.forget_rough()
        wanted = (first or capacity < shape.units) and shape.units * self._unit >= _FEWEST_TO_PROBE
        if wanted and not costs.covers(shape.size):
            cost = trial(self._room)
            costs.note(shape, cost, self._room)
            capacity = costs.capacity(shape.size, self._room) * (1 - headroom)
            if cost:
                logger.log(
                    logging.INFO if first else logging.DEBUG,
                    "Probe: %s free, %s %s a sample: starting at %s %d",
                    format_size(max(self._room, 0)),
                    "at most" if shape.size in costs.rough else "about",
                    format_size(cost[-1][1] / self._unit),
                    self.name,
                    parts_for(shape.units, capacity, self._unit),
                )
        self._is_tight = capacity < AMPLE * shape.units
        return parts_for(shape.units, capacity, self._unit)

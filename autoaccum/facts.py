"""What is known about a loss, and the lessons with which an attempt can end.

A pass changes no fact. It returns a lesson, and the loop in `step.py` learns from it.
"""

import enum
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from autoaccum.batch.containers import on_host


class Form(NamedTuple):
    """How a kind of record is a function of sums. Nodes are given by their places in it."""

    sums: tuple[int, ...]  # Sums and means over the samples, which add up over micro-batches.
    shared: tuple[int, ...]  # Tensors that are the same in all of them, such as a weight penalty.
    steps: tuple[int, ...]  # The tape: the calls that make the outputs from those two.
    # For each Python number in the tape: 0 if it is constant, 1 if it adds up as `len(x)` does, -1
    # if its reciprocal does, and None if it is made from a sum that was taken into Python.
    powers: tuple[int | None, ...]
    trained: tuple[int, ...]  # Which of `sums` the gradient passes through.
    trained_shared: tuple[int, ...]  # The same, of `shared`.
    replayed: tuple[bool, ...]  # For each escape, whether the tape gives its value.
    asks: bool  # Whether any of those is a number, so that the loss has to be asked what follows.
    signature: int  # Equal for forms whose sums can be added together, in any process.


class Facts(NamedTuple):
    """They are kept only if the step that has learned them succeeds."""

    # The mode.
    whole_batch: str | None = None  # Why the loss needs its whole batch, if it does.
    sums_first: bool = False  # Whether its slopes have turned out to depend on the totals.
    stateful: str | None = None  # A variable that it has changed from its old value, last step.
    logs_need_batch: bool = False  # Whether an adapter's logged values may be no functions of sums.
    # What the checks have confirmed. A scheduled check confirms the forms and widths anew.
    forms: Mapping[Hashable, Form] = {}  # By the record's key.
    counts: Mapping[Hashable, Mapping[str, str]] = {}  # Of unreadable outputs, by outline.
    sample_sizes: tuple[float, float] = (math.inf, 0.0)  # The range, where samples differ in shape.
    trimmed_widths: Mapping[int, list[int] | None] = {}  # By kind of padding. None if unproven.
    # What rows are grouped by, for each kind of padding.
    overheads: Mapping[int, float] = {}  # Of a micro-batch, in tokens.
    widest: Mapping[int, list[int]] = {}  # The greatest widths that have run.
    # Variables that it may change in one pass.
    overwritten: frozenset[str] = frozenset()  # Each call sets them anew.
    collected: frozenset[str] = frozenset()  # Lists to which each call appends its rows.
    excused: frozenset[str] = frozenset()  # Their change does no harm in this step.
    # What rules out a faster way.
    untrimmable: frozenset[int] = frozenset()  # Kinds of padding.
    compilations: int = 0  # That trimmed widths have caused.
    forbids_joining: bool = False  # It pairs samples by their places, or is declared and may.
    unsummed: frozenset[str] = frozenset()  # Named losses, if only they need the whole batch.
    differentiates: bool = False  # Whether the loss takes a gradient itself.
    changes_batch: bool | None = None  # Whether it has ever done that in place. None before it ran.
    offloads_outputs: bool = False  # Whether the extra outputs have crowded the device.
    output_shapes: Mapping[int, Any] = {}  # Of the extra outputs in a check, by its samples.
    unsaveable: frozenset[type] = frozenset()  # Kinds of block that save no memory.
    # Whole-batch mode.
    too_large: float = math.inf  # The smallest batch, in elements, that did not fit.
    opaque: frozenset[type] = frozenset()  # Kinds of module that operators cannot serve.
    cuts_all_calls: bool = False  # Whether nothing else has fitted than to take all as opaque.
    keep_share: float = 1.0  # Of the usual memory for what it keeps. Each OOM lowers it.
    differs_by_rank: bool = False  # Whether ranks got different losses from their joined batch.


class Lesson:
    """Ends an attempt, which is rolled back and made again."""


class Severity(enum.IntEnum):
    """What can be done about a doubt. Whole-batch mode answers all of them."""

    CUTS = enum.auto()  # The record has a form, which holds if a comparison says so.
    FUSED = enum.auto()  # The output may be a mean over labels, if a comparison says so.
    UNREADABLE = enum.auto()  # The same, or a mean or sum over samples, but only as a last resort.
    COUPLES = enum.auto()


@dataclass(frozen=True)
class Doubt(Lesson):
    """The loss may need its whole batch."""

    reason: str
    severity: Severity = Severity.COUPLES
    only: frozenset[str] = frozenset()  # The named losses at fault, if the trained one is not.
    pairs_by_position: bool = False


@dataclass(frozen=True)
class Learned(Lesson):
    """New values for some facts. Mappings are added to those that are known."""

    changes: Mapping[str, Any] = field(default_factory=dict)
    is_shared: bool = True  # Whether it holds for the other ranks too.
    note: str | None = None  # For the log.

    def applied_to(self, facts: Facts) -> Facts:
        added = {
            name: {**getattr(facts, name), **value}
            for name, value in self.changes.items()
            if isinstance(value, Mapping)
        }
        return facts._replace(**{**self.changes, **added})


class Restart(Exception):
    """Ends a run of the loss from deep inside it, with a lesson."""

    def __init__(self, lesson: Lesson) -> None:
        self.lesson = lesson


@dataclass(frozen=True)
class Unchecked(Lesson):
    """Asks for a check, which has to make the same record as some micro-batch did."""

    batch: Any
    rows: Any
    key: Hashable = None  # None before any micro-batch has run.
    outline: Hashable = None
    answers: tuple[Any, ...] = ()
    is_hidden: bool = False  # Whether part of it was compiled, or a custom function.
    error: BaseException | None = None  # What it raised, if it did.
    changed: frozenset[str] = frozenset()  # Variables. If there are any, they are what to check.

    def portable(self) -> "Unchecked":
        """With the micro-batch's data on the host, to be sent to other ranks."""
        batch, rows = self.batch, self.rows
        if not batch.refusal and isinstance(rows, slice):  # With some more, for the comparison.
            rows = slice(rows.start, min(max(rows.stop, rows.start + 4), batch.samples))
        return replace(self, batch=on_host(batch.take(rows)), rows=None)

    def at_home(self, read: Callable[[Any], Any]) -> "Unchecked":
        batch = read(self.batch)
        return replace(self, batch=batch, rows=slice(0, batch.samples))

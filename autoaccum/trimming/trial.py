"""Runs a few rows with their padding and without, and compares all that the user would get."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from autoaccum.batch.containers import on_host, tensors_in
from autoaccum.batch.split import Batch, MicroBatch
from autoaccum.batch.text import Padding, Trim
from autoaccum.internals import engine
from autoaccum.internals.deterministic import Deterministic
from autoaccum.internals.modes import uncompiled
from autoaccum.internals.recording import Recorder
from autoaccum.loss.objective import Objective
from autoaccum.loss.sketch import (
    Agreement,
    Jitter,
    Sketch,
    added,
    sketch_gradient,
    squared_distance,
)
from autoaccum.loss.terms import Term
from autoaccum.loss.totals import Totals
from autoaccum.memory.oom import recognise, release_frames
from autoaccum.planning.plan import Replan
from autoaccum.rollback.snapshot import Snapshot
from autoaccum.trimming.outputs import are_unchanged

Read = Callable[[MicroBatch], tuple[list[Term], Any]]  # Its terms, and what the user would get.

_MOST_ROWS = 3


class Differs(Exception):
    pass


class _Run(NamedTuple):
    figures: dict[Any, tuple[float, float]]  # Each term's total and count.
    gradient: Sketch
    outputs: Any
    dtypes: set[torch.dtype]
    named: dict[str, float]


@dataclass
class Trial:
    objective: Objective
    batch: Batch
    padding: Padding
    read: Read
    before: Snapshot

    def run(self, skip: int) -> int | None:
        """How many output tensors were compared, or None if no rows show it. It leaves no trace."""
        self.before.buffers.watch_frozen()
        try:
            for rows in _windows(self.padding, skip):
                if (compared := self._try(rows)) is not None:
                    return compared
            return None
        finally:
            self.before.restore()

    def _try(self, rows: list[int]) -> int | None:
        while True:
            try:
                return self._compare(rows)
            except Replan:
                continue
            except Differs:
                raise
            except Exception as error:
                if not recognise(error):
                    raise Differs(f"a trial raised {type(error).__name__}") from None
                release_frames(error)
                return None

    def _compare(self, rows: list[int]) -> int | None:
        trim = self.padding.trim(rows)
        # In reverse too, since grouping changes the order.
        padded, trimmed = self._run(rows), self._run(rows[::-1], trim)
        if not self._agree(rows, padded, trimmed):
            return None
        is_declared = self.objective.is_declared or any(key[0] == "Loss" for key in padded.figures)
        if is_declared and self.batch.samples > 1 and not self._regroups(max(2, len(rows) + 1)):
            return None
        tolerance = self.objective.tolerance()
        if not are_unchanged(padded.outputs, trimmed.outputs, len(rows), tolerance):
            raise Differs("that changes an output")
        return len(list(tensors_in(padded.outputs)))

    def _regroups(self, count: int) -> bool:
        """No other check sees a declared loss, which may be right only for rows in their order."""
        order = np.argsort(self.padding.lengths(), kind="stable")
        places = np.unique(np.linspace(0, len(order) - 1, count).round().astype(int))
        short, *others = order[places].tolist()
        first, second = (self._run(own, self.padding.trim(own)) for own in ([short], others))
        if first.figures.keys() != second.figures.keys():
            raise Differs("that changes the terms of the loss")
        figures = {
            key: (total + second.figures[key][0], max(count + second.figures[key][1], -1.0))
            for key, (total, count) in first.figures.items()
        }
        gradient = added([first.gradient, second.gradient])
        both = first._replace(figures=figures, gradient=gradient, named={})
        rows = sorted([short, *others])
        return self._agree(rows, self._run(rows), both)

    def _run(self, rows: list[int], trim: Trim | None = None, jitter: bool = False) -> _Run:
        self.before.restore()
        micro_batch = self.objective.model.copy_of(self.batch, rows, trim)
        noise = Jitter(coarse=True) if jitter else contextlib.nullcontext()
        with uncompiled(), noise, Recorder() as recorder, Deterministic():
            found, outputs = self.read(micro_batch)
            gradient: Sketch = {}
            if self.objective.trains:
                seeds = [pair for term in found for pair in term.roots]
                leaves = engine.leaves_in(engine.nodes_of([root for root, _ in seeds]))
                gradient = sketch_gradient(seeds, leaves + self.objective.model.trained_weights())
                passing = {id(leaf) for leaf in leaves if not isinstance(leaf, nn.Parameter)}
                gradient = {key: gradient[key] for key in gradient.keys() - passing}
        torch.clear_autocast_cache()
        figures = {
            t.key: (float(t.total), -1.0 if t.count is None else float(t.count)) for t in found
        }
        totals = Totals()
        totals.add_named(found[0].named or {}, micro_batch.samples)
        named = {name: float(value) for name, value in totals.losses().items()}
        return _Run(figures, gradient, on_host(outputs), recorder.dtypes, named)

    def _agree(self, rows: list[int], padded: _Run, trimmed: _Run) -> bool:
        """False if these rows show nothing."""
        self.objective.dtypes_seen |= padded.dtypes
        tolerance = self.objective.tolerance()
        if not all(math.isfinite(total) and count for total, count in padded.figures.values()):
            return False
        if padded.figures.keys() != trimmed.figures.keys():
            raise Differs("that changes the terms of the loss")
        for key, (total, count) in padded.figures.items():
            other, other_count = trimmed.figures[key]
            if not math.isclose(count, other_count, rel_tol=1e-6):
                raise Differs("the loss counts padded positions")
            if not abs(total - other) <= tolerance * (abs(total) + 1e-2 * abs(count)):
                raise Differs("that changes the loss")
        for name, value in trimmed.named.items():
            if abs(value - padded.named.get(name, math.inf)) > tolerance * (abs(value) + 1e-2):
                raise Differs(f"that changes {name!r}")
        if self.objective.trains:
            size, gap = (_distance(padded.gradient, other) for other in ({}, trimmed.gradient))
            agreement = Agreement.of(
                size,
                gap,
                padded.dtypes,
                lambda: _distance(padded.gradient, self._run(rows, jitter=True).gradient),
            )
            if agreement.differs:
                raise Differs("that changes the gradient")
            if not agreement.confirms:
                return False
        return True


def _windows(padding: Padding, skip: int) -> Iterator[list[int]]:
    """The shortest rows that lose something on every padded side: three, or else fewer."""
    reads_padding = np.logical_or.reduce([group.reads_padding for group in padding.groups])
    order = np.lexsort((padding.lengths(), ~reads_padding)).tolist()
    for count in range(min(_MOST_ROWS, len(order)), 0, -1):
        places = len(order) - count + 1
        for place in range(places):
            start = (place + skip * _MOST_ROWS) % places
            rows = order[start : start + count]
            pairs = zip(padding.groups, padding.trim(rows), strict=True)
            if all(group.sides == (bool(own.left), bool(own.right)) for group, own in pairs):
                yield rows
                break


def _distance(first: Sketch, second: Sketch) -> float:
    return math.sqrt(squared_distance(first, second))

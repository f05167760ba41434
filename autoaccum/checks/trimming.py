"""Decides whether padding may be trimmed, by running a few rows with it and without."""

import contextlib
import logging
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from autoaccum.batch.batch import Batch, MicroBatch
from autoaccum.batch.containers import on_host
from autoaccum.batch.padding import Padding, Trim
from autoaccum.checks.widening import Widening, find_widening
from autoaccum.internals import engine
from autoaccum.internals.deterministic import Deterministic
from autoaccum.internals.modes import uncompiled
from autoaccum.internals.recording import Recorder
from autoaccum.loss.objective import Objective
from autoaccum.loss.sketch import Agreement, Jitter, Sketch, sketch_gradient, squared_distance
from autoaccum.loss.terms import Term
from autoaccum.loss.trust import is_due
from autoaccum.memory.oom import recognise, release_frames
from autoaccum.planning.plan import Replan
from autoaccum.rollback.snapshot import Snapshot

logger = logging.getLogger("autoaccum")

Read = Callable[[MicroBatch], tuple[list[Term], Any]]  # Its terms, and what the user would get.

_MOST_ROWS = 3
_MOST_TRIES = 4  # Batches in which nothing could be compared, from one scheduled check to the next.
_MOST_KINDS = 32
_MOST_COMPILATIONS = 4  # With the plain cut's, that stays under the eight that torch allows.


class _Differs(Exception):
    pass


class _Run(NamedTuple):
    figures: dict[Any, tuple[float, float]]  # Each term's total and count.
    gradient: Sketch
    outputs: Any
    dtypes: set[torch.dtype]


@dataclass
class Trimming:
    """What is known of one loss, by kind of padding."""

    objective: Objective
    steps: int = 0  # In which trimming would have paid.
    allowed: dict[int, Widening] = field(default_factory=dict)
    refused: set[int] = field(default_factory=set)
    tries: int = 0
    compilations: int = 0

    def is_open_to(self, kind: int) -> bool:
        is_known = kind in self.allowed or len(self.allowed) + len(self.refused) < _MOST_KINDS
        return is_known and kind not in self.refused and self.compilations < _MOST_COMPILATIONS

    def count_step(self) -> bool:
        """Whether a check is due."""
        self.steps += 1
        self.tries *= not is_due(self.steps)
        return is_due(self.steps)

    def refuse(self, kind: int, reason: str) -> None:
        logger.info("Padding is not trimmed, because %s.", reason)
        self.allowed.pop(kind, None)
        self.refused.add(kind)

    def compilation_guard(self) -> Callable[[], None]:
        """Comes before each micro-batch: a model with static shapes would compile every one."""
        seen = _graphs_compiled()

        def guard() -> None:
            nonlocal seen
            self.compilations += seen != (seen := _graphs_compiled())
            if self.compilations >= _MOST_COMPILATIONS:
                logger.info("Padding is no longer trimmed, because new widths are compiled anew.")
                raise Replan("trimming keeps the compiler busy")

        return guard

    def check(
        self, batch: Batch, padding: Padding, kind: int, read: Read, before: Snapshot
    ) -> None:
        """Allows or refuses this `kind`, if some rows show which is right. It leaves no trace."""
        if self.tries >= _MOST_TRIES:
            return
        before.buffers.watch_frozen()
        try:
            for rows in _windows(padding, self.steps):
                if (
                    widening := self._try(batch, rows, padding.trim(rows), read, before)
                ) is not None:
                    self.allowed[kind] = widening
                    return
            self.tries += 1
        except _Differs as differs:
            self.refuse(kind, str(differs))
        finally:
            before.restore()

    def _try(
        self, batch: Batch, rows: list[int], trim: Trim, read: Read, before: Snapshot
    ) -> Widening | None:
        def run(is_trimmed: bool, jitter: bool = False) -> _Run:
            before.restore()
            # In reverse too, since grouping changes the order.
            own = (rows[::-1], trim) if is_trimmed else (rows, None)
            with uncompiled(), Jitter(coarse=True) if jitter else contextlib.nullcontext():
                return self._run(self.objective.model.copy_of(batch, *own), read)

        while True:
            try:
                return self._compare(
                    run(False), run(True), lambda: run(False, True), trim, len(rows)
                )
            except Replan:
                continue
            except _Differs:
                raise
            except Exception as error:
                if not recognise(error):
                    raise _Differs(f"a trial raised {type(error).__name__}") from None
                release_frames(error)
                return None

    def _run(self, micro_batch: MicroBatch, read: Read) -> _Run:
        with Recorder() as recorder, Deterministic():
            found, outputs = read(micro_batch)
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
        return _Run(figures, gradient, on_host(outputs), recorder.dtypes)

    def _compare(
        self, padded: _Run, trimmed: _Run, noisy: Callable[[], _Run], trim: Trim, rows: int
    ) -> Widening | None:
        self.objective.dtypes_seen |= padded.dtypes
        tolerance = self.objective.tolerance()
        if not all(math.isfinite(total) and count for total, count in padded.figures.values()):
            return None
        if padded.figures.keys() != trimmed.figures.keys():
            raise _Differs("that changes the terms of the loss")
        for key, (total, count) in padded.figures.items():
            other, other_count = trimmed.figures[key]
            if not math.isclose(count, other_count, rel_tol=1e-6):
                raise _Differs("the loss counts padded positions")
            if not abs(total - other) <= tolerance * (abs(total) + 1e-2 * abs(count)):
                raise _Differs("that changes the loss")
        if self.objective.trains:
            size, gap = (_distance(padded.gradient, other) for other in ({}, trimmed.gradient))
            agreement = Agreement.of(
                size, gap, padded.dtypes, lambda: _distance(padded.gradient, noisy().gradient)
            )
            if agreement.differs:
                raise _Differs("that changes the gradient")
            if not agreement.confirms:
                return None
        if (
            widening := find_widening(padded.outputs, trimmed.outputs, trim, rows, tolerance)
        ) is None:
            raise _Differs("that changes an output")
        return widening


def _windows(padding: Padding, step: int) -> Iterator[list[int]]:
    """Short rows that lose something on every padded side: three, or else fewer."""
    order = np.argsort(padding.lengths(), kind="stable").tolist()
    for count in range(min(_MOST_ROWS, len(order)), 0, -1):
        places = len(order) - count + 1
        for place in range(places):
            start = (place + (step - 1) % max(1, places // 2)) % places
            rows = order[start : start + count]
            pairs = zip(padding.groups, padding.trim(rows), strict=True)
            if all(group.sides == (bool(own.left), bool(own.right)) for group, own in pairs):
                yield rows
                break


def _distance(first: Sketch, second: Sketch) -> float:
    return math.sqrt(squared_distance(first, second))


def _graphs_compiled() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0

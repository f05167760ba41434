"""Finds out whether the variables that a loss changes would end as they do in an unsplit step.

A variable is only *overwritten*, as in `self.last = x`, if neither it nor the loss depends on the
calls before. A list is *collected* if a call only appends tensors with a row per sample, since the
micro-batches' entries can be joined. Any other change *accumulates*, as `self.t *= 0.9` does.
"""

import numbers
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autoaccum import _torch
from autoaccum.batch.containers import children, on_host, tensors_in
from autoaccum.batch.layout import Rows
from autoaccum.batch.split import Batch
from autoaccum.facts import Learned, Unchecked
from autoaccum.loss.check import Check, Raised
from autoaccum.loss.deterministic import Deterministic
from autoaccum.loss.means import FUNCTIONS, EmptyMeans, Kind, OpaqueModules
from autoaccum.rollback.variables import Change, are_rows


class _Outcome(NamedTuple):
    """After some calls in a row."""

    loss: Tensor  # Of the last.
    values: dict[str, list[Any]]  # Of the variables that have changed.
    read: set[str]  # Those whose earlier tensors the calls have computed with.
    rows: set[str]  # Lists that have only gained tensors with a row for each sample.


class StateCheck(Check):
    def state(self, request: Unchecked, is_last_resort: bool) -> Learned:
        """`is_last_resort` if the loss cannot run once on its whole batch. Then only what is seen
        to accumulate counts as state."""
        batch, names, facts = request.batch, request.changed, self._facts
        size = 2 if batch.samples > 1 and not batch.refusal else batch.samples
        first, last = slice(0, size), slice(batch.samples - size, batch.samples)
        runs = [first], [last, first], [last], [first, last]
        self._start.buffers.watch_frozen()
        outcomes = [self._outcome(batch, run) for run in runs]
        if not all(outcomes):
            return _stateful(min(names))
        alone, second, *others = filter(None, outcomes)
        pairs = (alone, second), others
        if not all(_are_equal([a.loss], [b.loss], 1e-5) for a, b in pairs):
            return _stateful(min(names))
        collected = names & alone.rows
        if collected and batch.samples > size:  # Or two classes could pass for two samples.
            larger = self._outcome(batch, [slice(0, size + 1)])
            collected &= larger.rows if larger else set()
        overwritten = set()
        for name in sorted(names - collected):
            if not all(_are_equal(a.values.get(name), b.values.get(name)) for a, b in pairs):
                return _stateful(name)
            if name in alone.values and name not in alone.read:
                overwritten.add(name)
            elif not is_last_resort:  # A teacher that equals its student hides its update.
                return _stateful(name)
        changes = {
            "overwritten": facts.overwritten | overwritten,
            "collected": facts.collected | collected,
            "excused": facts.excused | names,
        }
        return Learned(changes, is_shared=False)

    def _outcome(self, batch: Batch, calls: Sequence[Rows]) -> _Outcome | None:
        try:
            with _torch.uncompiled():
                return self._try(partial(self._call_in_turn, batch, calls))
        except Raised:
            return None

    def _call_in_turn(self, batch: Batch, calls: Sequence[Rows]) -> _Outcome:
        objective, start, reads = self._objective, self._start, _Reads()
        for rows in calls:
            start.rng.restore()
            micro_batch = self._model.copy_of(batch, rows)
            with objective.forward_only(self._facts.differentiates), Deterministic(), reads:
                loss = objective.call(micro_batch, EmptyMeans(OpaqueModules())).loss()
        changes = start.changes()
        values = {name: list(_values_in(change.now)) for name, change in changes.items()}
        read = {name for name, own in changes.items() if own.is_in_place or reads.has(own.before)}
        grown = {name for name, own in changes.items() if _has_new_rows(own, micro_batch.samples)}
        return _Outcome(on_host(loss), values, read, grown)


def _stateful(name: str) -> Learned:
    return Learned({"stateful": name}, is_shared=False)


class _Reads(TorchFunctionMode):
    """Notes the tensors whose values a call has used."""

    def __init__(self) -> None:
        self._ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if FUNCTIONS[func].kind not in (Kind.QUERY, Kind.SIZE):
            self._ids.update(map(id, tensors_in([args, kwargs])))
        return func(*args, **(kwargs or {}))

    def has(self, value: Any) -> bool:
        return any(id(tensor) in self._ids for tensor in tensors_in(value))


def _has_new_rows(change: Change, samples: int) -> bool:
    return change.is_appended and are_rows(change.now[len(change.before) :], samples)


def _values_in(value: Any) -> Iterator[Any]:
    """Copies of its numbers and tensors. Of any other object, only the class is compared."""
    items = list(enumerate(value)) if isinstance(value, deque | set) else children(value)
    if items is not None:
        for key, item in items:
            yield key
            yield from _values_in(item)
    elif isinstance(value, Tensor):
        yield on_host(value).to_dense()
    elif isinstance(value, np.ndarray):
        yield value.tobytes()
    else:
        yield value if isinstance(value, numbers.Number | str) else type(value)


def _are_equal(first: list[Any] | None, second: list[Any] | None, tolerance: float = 0) -> bool:
    if first is None or second is None or len(first) != len(second):
        return first is second
    for own, other in zip(first, second, strict=True):
        if isinstance(own, Tensor) and isinstance(other, Tensor) and own.shape == other.shape:
            if not torch.allclose(own, other.to(own.dtype), tolerance, 0, equal_nan=True):
                return False
        elif type(own) is not type(other) or isinstance(own, Tensor) or own != other:
            return False
    return True

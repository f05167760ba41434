"""Makes what a Trainer's `compute_loss` logs and counts happen once for each step.

A trainer that works on several ranks gathers what its metrics are made of. So micro-batches are
treated as ranks: each call only records what it would send, and what it changes on the trainer is
taken back. Then the loss runs once more, on one sample, and receives what all calls have recorded.
The trainer's own code thus logs the whole step.

That is for the attributes of the libraries' trainers. Those that a user's subclass adds are state
like any other, which the Accumulator watches.
"""

import contextlib
import copy
import operator
import sys
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from autoaccum.batch.containers import detached, map_tensors, moved, on_host
from autoaccum.batch.merge import joined
from autoaccum.distributed.strategy import Failure, Strategy
from autoaccum.integrations.common import is_integer, is_scalar, replaced, weighted_mean
from autoaccum.rollback.variables import assigned_attributes

Path = tuple[Any, ...]  # The name of a trainer's attribute, and the keys below it.
Changes = dict[Path, Any]  # The new values.
Site = tuple[str, int, int]  # A function, its line, and how often that has been reached before.
Received = dict[Site, list[tuple[Any, int]]]  # What each call sent, and its samples.
Again = Callable[["Call", Received], Any]

_DICTS, _LISTS = (dict, defaultdict), (list, deque)
_DATA = ("train_dataset", "eval_dataset")
_LOGGED = "_logged_in_loss"  # While a loss runs, the attribute that takes what it gives `log`.
_LARGEST_DICT = 1000  # A larger one holds data, and is too slow to copy for every call.
_MISSING: Any = object()
_GATHERS = (
    "The evaluation loss cannot be exact: it depends on a value that `compute_loss` gathers from "
    "all ranks, and each rank evaluates by itself. Evaluate in one process, after training."
)
_APPROXIMATE = (
    "What `compute_loss` logs or counts is only merged over micro-batches, since it raised {} when "
    "it was run on one sample without gradients."
)


class Call:
    """What one call of `compute_loss` has done beside computing the loss."""

    def __init__(self, samples: int = 1) -> None:
        self.samples = samples
        self.sent: dict[Site, Any] = {}
        self.changes: Changes = {}
        self.loss: Tensor | None = None
        self.outputs: Any = None

    def __eq__(self, other: object) -> bool:
        # Padding is trimmed only if the extra outputs are equal without it. Logs have no say.
        return isinstance(other, Call)


class _SilentAccelerator:
    """Stands in for the Accelerator. Real collectives would hang ranks whose splits differ."""

    def __init__(self, accelerator: Any, call: Call, received: Received) -> None:
        self._real, self._call, self._received = accelerator, call, received
        self._visits: Counter[tuple[str, int]] = Counter()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def gather(self, tensor: Any, use_gather_object: bool = False) -> Any:
        values, sizes = self._exchange(tensor)
        if len(values) == 1 and self._real.num_processes == 1:
            return values[0]
        result = joined(values, None)
        if len(values) > 1 and isinstance(tensor, Tensor) and not tensor.ndim:
            # Ranks have equally many samples, but micro-batches need their means weighted.
            result.mean = lambda *_, **__: weighted_mean(values, sizes)
        return result

    gather_for_metrics = gather

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        values, sizes = self._exchange(tensor)
        return weighted_mean(values, sizes) if reduction == "mean" else sum(values[1:], values[0])

    def pad_across_processes(self, tensor: Any, *_: Any, **__: Any) -> Any:
        return tensor

    def wait_for_everyone(self) -> None:
        pass

    def _exchange(self, value: Any) -> tuple[list[Any], list[int]]:
        site = _site_of(sys._getframe(2), self._visits)
        self._call.sent[site] = detached(value)
        parts = self._received.get(site, [(value, 1)])
        return [part for part, _ in parts], [samples for _, samples in parts]


def _site_of(caller: FrameType, visits: Counter[tuple[str, int]]) -> Site:
    """Calls are matched by source line and not by order, since one may skip a metric."""
    line = caller.f_code.co_name, caller.f_lineno
    visits[line] += 1
    return *line, visits[line] - 1


def users_attributes(trainer: Any) -> set[str]:
    libraries, users = assigned_attributes(trainer.__class__)
    return (vars(trainer).keys() | users) - libraries - {_LOGGED, *_DATA}


class _Inexact(ValueError):
    """No log, but a loss, would be wrong."""


class SideEffects:
    def __init__(self, trainer: Any, strategy: Strategy) -> None:
        self._trainer, self._strategy = trainer, strategy
        self._is_gathered: dict[Path, bool] = {}  # Whether it is made from gathered values.
        self.signals = SimpleNamespace()  # The Accumulator watches these counters as state.

    @contextlib.contextmanager
    def deferred(self, call: Call, received: Received | None = None) -> Iterator[Any]:
        """Notes in `call` what the code inside sends and changes, in place of doing it."""
        trainer = self._trainer
        silent = _SilentAccelerator(trainer.accelerator, call, received or {})
        visits = Counter[tuple[str, int]]()

        def log(logs: dict[str, Any], start_time: float | None = None) -> None:
            site = _site_of(sys._getframe(1), visits)
            getattr(trainer, _LOGGED).update({(site, name): value for name, value in logs.items()})

        with (
            replaced(trainer, accelerator=silent, log=log, **{_LOGGED: {}}),
            _taken_back(trainer) as call.changes,
        ):
            yield silent
        if received is None and call.changes:
            self._give_back_users_changes(call)

    def _give_back_users_changes(self, call: Call) -> None:
        names = users_attributes(self._trainer)
        own = {path: value for path, value in call.changes.items() if path[0] in names}
        if call.sent and self._trainer.args.world_size > 1:
            # They may need the other ranks' values, so they wait. The step still has to run once.
            for name, *_ in own:
                setattr(self.signals, name, getattr(self.signals, name, 0) + 1)
        else:
            _apply(self._trainer, own)
            call.changes = {path: value for path, value in call.changes.items() if path not in own}

    def commit(self, calls: Sequence[Call], loss: Tensor, is_whole: bool, again: Again) -> None:
        """`again` runs the loss on one sample. With `is_whole`, a call saw all ranks' samples."""
        logged: dict[tuple[Site, str], Any] = {}
        with replaced(self._trainer, **{_LOGGED: logged}):
            changes = self._of_all(calls, is_whole, partial(self._together, again))
            _apply(self._trainer, changes | _copies_of_the_loss(calls, loss))
        entries: dict[Site, dict[str, Any]] = {}
        for (site, name), value in logged.items():
            entries.setdefault(site, {})[name] = value
        for entry in entries.values():
            self._trainer.log(entry)

    def _together(self, again: Again, call: Call, received: Received) -> Any:
        """Sharded ranks run a model together, so each has to hear if another's call fails."""
        ranks = self._strategy.lockstep
        with ranks.sharing_errors(), ranks.stepping():
            loss = ranks.attempt(partial(again, call, received))
        if isinstance(loss, Failure):
            raise torch.OutOfMemoryError(loss.text)
        return loss

    def _of_all(self, calls: Sequence[Call], is_whole: bool, again: Again) -> Changes:
        """What one call on all their samples would have changed."""
        ranks = self._strategy.lockstep
        messages = [(call.sent, call.samples) for call in calls]
        has_other_ranks = self._trainer.accelerator.num_processes > 1 and not is_whole
        if has_other_ranks and any(call.sent for call in calls):
            messages = moved(gather_object(on_host(messages)), self._trainer.args.device)
        if not ranks.any(len(messages) > 1 and any(call.sent or call.changes for call in calls)):
            return calls[0].changes
        received: Received = {}
        for sent, samples in messages:
            for site, value in sent.items():
                received.setdefault(site, []).append((value, samples))
        try:
            loss = again(last := Call(), received)
            if ranks.any(received and not last.changes.keys() <= self._is_gathered.keys()):
                self._find_gathered(last.changes, loss, received, again)
        except _Inexact:
            raise
        except Exception as error:  # The gradient is complete, and a log is not worth the run.
            last = Call()
            warnings.warn(_APPROXIMATE.format(type(error).__name__), stacklevel=2)
        paths = dict.fromkeys(path for call in (last, *calls) for path in call.changes)
        return {path: self._value(path, calls, last.changes) for path in paths}

    def _value(self, path: Path, calls: Sequence[Call], last: Changes) -> Any:
        calls = [call for call in calls if path in call.changes]
        values = [call.changes[path] for call in calls]
        # A change that is the same for one sample as for many, like `steps += 1`, is made once.
        if path in last and (
            self._is_gathered.get(path) or all(_is_same(value, last[path]) for value in values)
        ):
            return last[path]
        inherited = getattr(type(self._trainer), path[0], None) if len(path) == 1 else None
        old = _holder(self._trainer, path).get(path[-1], inherited)
        return _merged(old, values, [call.samples for call in calls])

    def _find_gathered(self, changes: Changes, loss: Any, received: Received, again: Again) -> None:
        """Finds what depends on gathered values, by running the loss with distorted ones.

        They are distorted upwards and downwards, so that one of the runs crosses any threshold.
        """
        self._is_gathered |= dict.fromkeys(changes.keys() - self._is_gathered.keys(), False)
        # Otherwise the Accumulator has seen how the loss uses what it gathers.
        misses_ranks = self._trainer.args.world_size > self._strategy.size
        for distort in (
            lambda t: t + (torch.nan if t.is_floating_point() else 1000),
            lambda t: -1000 - 7 * t,
        ):
            other = again(call := Call(), map_tensors(distort, received))
            for path, value in changes.items():
                self._is_gathered[path] |= not _is_same(value, call.changes.get(path))
            if misses_ranks and not torch.allclose(loss, other, 1e-2, equal_nan=True):
                raise _Inexact(_GATHERS)


@contextlib.contextmanager
def _taken_back(owner: Any) -> Iterator[Changes]:
    """Lends the code inside copies of `owner`'s numbers, lists and dicts. Yields its changes."""
    own, changes = vars(owner), Changes()
    before = {name: value for name, value in own.items() if name not in _DATA}
    lent: dict[int, Any] = {}  # The copies of scalar tensors, by the ids of the originals.
    own.update({name: _copied(value, lent) for name, value in before.items()})
    try:
        yield changes
    finally:
        for name in own.keys() - _DATA:
            now, was = own[name], before.get(name, _MISSING)
            if is_scalar(now) or type(now) in _DICTS + _LISTS:
                changes.update(_changes((name,), was, now, lent))
                own[name] = was
                if was is _MISSING:
                    del own[name]


def _copied(value: Any, lent: dict[int, Any]) -> Any:
    if type(value) in _DICTS and len(value) <= _LARGEST_DICT:
        duplicate = copy.copy(value)
        duplicate.update({key: _copied(item, lent) for key, item in value.items()})
        return duplicate
    if type(value) is Tensor and not value.ndim and not value.requires_grad:
        return lent.setdefault(id(value), value.clone())
    return copy.copy(value) if type(value) in _LISTS else value


def _changes(path: Path, was: Any, now: Any, lent: dict[int, Any]) -> Iterator[tuple[Path, Any]]:
    if now is was or (now is lent.get(id(was), _MISSING) and not now._version):
        return
    if type(now) is type(was) and type(now) in _DICTS and now.keys() >= was.keys():
        for key, item in now.items():
            yield from _changes((*path, key), was.get(key, _MISSING), item, lent)
    elif type(now) not in _LISTS:
        yield path, detached(now)
    elif type(now) is not type(was) or len(now) != len(was) or not _starts_with(now, was):
        yield path, now


def _copies_of_the_loss(calls: Sequence[Call], loss: Tensor) -> Changes:
    """What every call has set to its own loss becomes the exact `loss` of them all."""

    def is_the_loss(path: Path, call: Call) -> bool:
        value = call.changes.get(path)
        return is_scalar(value) and not is_integer(value) and _is_same(value, call.loss)

    return {
        path: loss if isinstance(value, Tensor) else loss.item()
        for path, value in calls[0].changes.items()
        if all(is_the_loss(path, call) for call in calls)
    }


def _apply(owner: Any, changes: Changes) -> None:
    for path, value in changes.items():
        container = _holder(owner, path)
        if type(old := container.get(path[-1])) is type(value) and type(value) in _LISTS:
            old.clear()  # In place, since something else may hold it.
            old.extend(value)
        else:
            container[path[-1]] = value


def _merged(old: Any, values: Sequence[Any], sizes: Sequence[int]) -> Any:
    """What one call would have made of `old`, given what each micro-batch's call made of it.

    Integers are taken to count something, and other numbers to be means over the samples.
    """
    first = values[0]
    if all(map(is_scalar, values)):
        if not all(map(is_integer, values)):
            return weighted_mean(values, sizes)
        start = old if is_scalar(old) else 0
        return any(values) if type(first) is bool else start + sum(v - start for v in values)
    if all(type(value) is dict and value.keys() == first.keys() for value in values):
        return {key: _merged(None, [value[key] for value in values], sizes) for key in first}
    if not all(type(value) is list for value in values):
        return values[-1]
    kept = old if type(old) is list and all(_starts_with(value, old) for value in values) else []
    added = [value[len(kept) :] for value in values]
    if all(len(items) == 1 and is_scalar(items[0]) for items in added):
        return [*kept, _merged(None, [items[0] for items in added], sizes)]
    return kept + [item for items in added for item in items]


def _is_same(first: Any, second: Any) -> bool:
    if type(first) in _LISTS and type(second) in _LISTS:
        return len(first) == len(second) and all(map(_is_same, first, second))
    return first is second or (is_scalar(first) and is_scalar(second) and bool(first == second))


def _holder(owner: Any, path: Path) -> Any:
    container = vars(owner)
    for key in path[:-1]:
        container = container[key]
    return container


def _starts_with(items: Any, start: Any) -> bool:
    return len(items) >= len(start) and all(map(operator.is_, items, start))

"""Takes back what a call changes in a trainer's counters and logs, so that it can count once."""

import contextlib
import copy
import operator
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from autoaccum.batch.containers import detached

Path = tuple[Any, ...]  # An attribute's name, and the keys below it.
Changes = dict[Path, Any]

_DICTS, _LISTS = (dict, defaultdict), (list, deque)
_DATA = ("train_dataset", "eval_dataset")
_LARGEST_DICT = 1000  # A larger one is a table, and too slow to copy for every call.
_MISSING: Any = object()


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


@contextlib.contextmanager
def taken_back(owner: Any) -> Iterator[Changes]:
    """Yields a dict that will hold the new values. Only numbers, lists and dicts are put back."""
    own, changes = vars(owner), Changes()
    before = {name: value for name, value in own.items() if name not in _DATA}
    lent: dict[int, Any] = {}  # The copies of tensors, by the ids of the originals.
    own.update({name: _copied(value, lent) for name, value in before.items()})
    try:
        yield changes
    finally:
        for name in own.keys() - _DATA:
            now, was = own[name], before.get(name, _MISSING)
            if _is_number(now) or type(now) in _DICTS + _LISTS:
                changes.update(_changes((name,), was, now, lent))
                own[name] = was
                if was is _MISSING:
                    del own[name]


def apply(owner: Any, changes: Changes) -> None:
    for path, value in changes.items():
        container = _holder(owner, path)
        if type(old := container.get(path[-1])) is type(value) and type(value) in _LISTS:
            old.clear()  # In place, since something else may hold it.
            old.extend(value)
        else:
            container[path[-1]] = value


def current(owner: Any, path: Path) -> Any:
    inherited = getattr(type(owner), path[0], None) if len(path) == 1 else None
    return _holder(owner, path).get(path[-1], inherited)


def merged(old: Any, values: Sequence[Any], shares: Sequence[float]) -> Any:
    """What one call would have made of `old`, given what each micro-batch's call made of it.

    Integers are taken to count something, and other numbers to be means over the samples.
    """
    first = values[0]
    if all(map(_is_number, values)):
        if any(
            isinstance(v, float) or (type(v) is Tensor and v.is_floating_point()) for v in values
        ):
            return sum(value * share for value, share in zip(values, shares, strict=True))
        start = old if _is_number(old) else 0
        return any(values) if type(first) is bool else start + sum(v - start for v in values)
    if all(type(value) is dict and value.keys() == first.keys() for value in values):
        return {key: merged(None, [value[key] for value in values], shares) for key in first}
    if not all(type(value) is list for value in values):
        return values[-1]
    kept = old if type(old) is list and all(_starts_with(value, old) for value in values) else []
    added = [value[len(kept) :] for value in values]
    if all(len(items) == 1 and _is_number(items[0]) for items in added):
        return [*kept, merged(None, [items[0] for items in added], shares)]
    return kept + [item for items in added for item in items]


def is_same(first: Any, second: Any) -> bool:
    if type(first) in _LISTS and type(second) in _LISTS:
        return len(first) == len(second) and all(map(is_same, first, second))
    return first is second or (_is_number(first) and _is_number(second) and bool(first == second))


def _holder(owner: Any, path: Path) -> Any:
    container = vars(owner)
    for key in path[:-1]:
        container = container[key]
    return container


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (type(value) is Tensor and not value.ndim)


def _starts_with(items: Any, start: Any) -> bool:
    return len(items) >= len(start) and all(map(operator.is_, items, start))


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

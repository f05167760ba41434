"""Takes back what a call appends to a module's lists, so that it can be appended once."""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

_STANDARD = set(vars(nn.Module()))
_MOST_LISTS = 64  # In one container, such as a list for each loader. A longer one holds data.


@contextlib.contextmanager
def appends_taken_back(module: nn.Module) -> Iterator[list[tuple[list[Any], list[Any]]]]:
    """Yields a list that will hold each list that has grown, with its new items."""
    before = {path: (items, len(items), items[-1:]) for path, items in _lists(module)}
    grown: list[tuple[list[Any], list[Any]]] = []
    try:
        yield grown
    finally:
        for path, items in list(_lists(module)):
            if any(items is item for _, added in grown for item in added):
                continue
            # A new key of a dict was empty before. A new attribute is no log.
            earlier, length, last = before.get(path, (items if path[1:] else None, 0, []))
            is_same = earlier is items and all(map(operator.is_, last, items[length - 1 : length]))
            if is_same and len(items) > length:
                grown.append((items, items[length:]))
                del items[length:]


def _lists(module: nn.Module) -> Iterator[tuple[tuple[Any, ...], list[Any]]]:
    for name, value in vars(module).items():
        if name in _STANDARD:
            continue
        if type(value) is list:
            yield (name,), value
        if type(value) in (list, dict, defaultdict) and len(value) <= _MOST_LISTS:
            pairs = enumerate(value) if type(value) is list else value.items()
            yield from (((name, key), item) for key, item in pairs if type(item) is list)

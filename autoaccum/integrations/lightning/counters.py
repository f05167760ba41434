"""Makes a number on the module that counts its steps, as in `self.seen += 1`, count each once."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import nn

from autoaccum.integrations.lightning.call import Call

_DICTS = (dict, defaultdict, Counter)
_LARGEST = 64  # A larger dict holds data.


class Counters:
    """A counter of steps is an int that rises by 1 in a call of several samples, and never by
    more. Any other number is left to add up over the calls."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._counts_steps: dict[Hashable, bool] = {}

    @contextlib.contextmanager
    def taken_back(self, call: Call) -> Iterator[None]:
        before = {path: table[path[-1]] for path, table in self._ints()}
        try:
            yield
        finally:
            for path, table in list(self._ints()):
                # A new key of a dict was 0 before. A new attribute is no counter.
                earlier = before.get(path, 0 if path[1:] else table[path[-1]])
                if (rise := table[path[-1]] - earlier) > 1:
                    self._counts_steps[path] = False
                elif rise == 1 and call.samples > 1:
                    self._counts_steps.setdefault(path, True)
                if rise and self._counts_steps.get(path):
                    table[path[-1]], call.counted[path] = earlier, rise

    def commit(self, calls: Sequence[Call]) -> None:
        if any(call.counted for call in calls):
            for path, table in list(self._ints()):
                rises = [call.counted.get(path, 0) for call in calls]
                table[path[-1]] += rises[0] if len(set(rises)) == 1 else sum(rises)

    def _ints(self) -> Iterator[tuple[tuple[Any, ...], dict[Any, Any]]]:
        attributes = vars(self._module)
        for name, value in attributes.items():
            if type(value) is int:
                yield (name,), attributes
            elif type(value) in _DICTS and len(value) <= _LARGEST:
                yield from (((name, k), value) for k, item in value.items() if type(item) is int)

"""What the checks have shown about a loss, and when it is checked again."""

import functools
import zlib
from dataclasses import dataclass, replace

from autoaccum.counts import is_zero
from autoaccum.loss.terms import Key
from autoaccum.loss.totals import Totals

# By the number of split steps, so that a resumed run checks where an unbroken one does. A
# degenerate start, such as a head of zeros, can hide coupling for a step or two.
_SCHEDULE = (1, 2, 3, 8, 32, 128, 512)
_THEREAFTER = 2048
_MOST_RECHECKS = 16  # That confirm nothing.
# Graphs that call for a check, at first and then per step: experts and loops make many.
_GRAPHS, _GRAPHS_PER_STEP = 12, 0.01


def is_due(step: int) -> bool:
    return step in _SCHEDULE or step % _THEREAFTER == 0


@dataclass(frozen=True)
class Trust:
    doubt: str | None = None  # Why one pass is wrong.
    suspicion: str | None = None  # Why it may be. Enough to run whole, but not to warn.
    confirmed: frozenset[Key] = frozenset()
    structures: frozenset[int] = frozenset()
    graphs: frozenset[int] = frozenset()
    samples: int = 0  # In the largest batch so far.
    rechecks: int = 0

    @property
    def reason(self) -> str | None:
        return self.doubt or self.suspicion

    @property
    def is_exhausted(self) -> bool:
        return self.rechecks >= _MOST_RECHECKS

    def is_new(self, totals: Totals, step: int) -> bool:
        """Whether a pass has a structure that no check has met."""
        may_add_graphs = len(self.graphs) < _GRAPHS + _GRAPHS_PER_STEP * step
        return (
            totals.samples > self.samples
            or (may_add_graphs and not totals.graphs <= self.graphs)
            or not _structures(totals) <= self.structures
        )

    def having_met(self, totals: Totals) -> "Trust":
        return replace(
            self,
            structures=self.structures | _structures(totals),
            graphs=self.graphs | totals.graphs,
            samples=max(self.samples, totals.samples),
        )

    def unconfirmed(self, totals: Totals) -> set[Key]:
        """The terms that add something unconfirmed to a pass. If any might, the host waits."""
        keys = {key for key in totals.sums if key not in self.confirmed and key[0] != "Loss"}
        if self.is_exhausted or (not keys and is_zero(totals.untested)):
            return set()
        totals.read_from_device()
        return set(totals.sums) if totals.untested else set(filter(totals.has_counted, keys))


def _structures(totals: Totals) -> set[int]:
    idle = frozenset(key for key, weight in totals.weights.items() if is_zero(weight))
    parts: list[tuple[object, ...]] = [*totals.signatures, *totals.divisors]
    if len(totals.signatures) > 1:  # A part may weigh its terms otherwise where it lacks some.
        parts += [(keys, *sorted(totals.sums)) for keys in totals.signatures]
    return {_structure(part, idle) for part in parts}


@functools.lru_cache(maxsize=1024)
def _structure(part: tuple[object, ...], idle: frozenset[Key]) -> int:
    return zlib.crc32(repr((part, sorted(idle))).encode())

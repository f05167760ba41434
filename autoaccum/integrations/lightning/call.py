"""What one call of a step has done beside its loss. It travels among the Accumulator's extra
outputs, so only the calls that count arrive."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor

from autoaccum.batch.containers import map_leaves
from autoaccum.batch.merge import own_rows

_ALIKE = 1e-3  # Of a logged value with its batch's padding and without.


class Answer:
    """In place of a value that a metric gave for a micro-batch, until it gives the batch's."""

    def __init__(self, use: Hashable, place: int) -> None:
        self.use, self.place = use, place


class Call:
    def __init__(self, samples: int) -> None:
        self.samples, self.share = samples, 1.0  # The share is of a call for all ranks' samples.
        self.losses: dict[str, Tensor] = {}  # What the Accumulator adds up exactly.
        self.result: Any = None
        self.logs: dict[Hashable, dict[str, Any]] = {}  # The arguments, by module and name.
        self.uses: dict[Hashable, Any] = {}  # The arguments of each use of a metric, in order.
        self.lists: dict[int, list[Any]] = {}  # The module's that have grown, by their ids.
        self.appended: dict[int, list[Any]] = {}
        self.counted: dict[Hashable, int] = {}  # What it has added to the counters of steps.
        # While it runs: its scalars with their graphs, and the metrics' answers by their ids.
        self.scalars: dict[str, Tensor | float] = {}
        self.answers: dict[int, tuple[Tensor, Answer]] = {}

    def __eq__(self, other: object) -> bool:
        """Padding is trimmed only where that changes nothing that a call leaves behind."""
        if not isinstance(other, Call):
            return False
        ours, theirs = self._leaves(), other._leaves()
        return len(ours) == len(theirs) and all(map(_is_alike, ours, theirs))

    def note_scalar(self, value: Any, name: str | None = None) -> None:
        is_float = isinstance(value, Tensor) and not value.ndim and value.is_floating_point()
        if (is_float or isinstance(value, float)) and all(
            value is not other for other in self.scalars.values()
        ):
            self.scalars[f"step/{name or len(self.scalars)}"] = value

    def keep_rows(self, rows: slice) -> None:
        """Of a call on the joined batch, which every rank has made."""
        self.result = own_rows(self.result, rows, self.samples)
        self.appended = {k: own_rows(v, rows, self.samples) for k, v in self.appended.items()}
        self.uses = {k: own_rows(v, rows, self.samples) for k, v in self.uses.items()}
        self.share = (rows.stop - rows.start) / self.samples

    def _leaves(self) -> list[Any]:
        values = [log["value"] for log in self.logs.values()]
        return leaves_of([values, self.result, self.uses, self.appended])


def leaves_of(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | np.number) or (
        isinstance(value, Tensor) and not value.ndim
    )


def _is_alike(first: Any, second: Any) -> bool:
    if is_scalar(first) and is_scalar(second):
        return math.isclose(first, second, rel_tol=_ALIKE)
    return first is second or isinstance(first, Answer)

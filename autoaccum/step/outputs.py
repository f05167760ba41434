"""Collects what micro-batches hand back, so that only successful attempts' outputs count."""

from typing import Any

from autoaccum.step.containers import joined


class Outputs:
    def __init__(self) -> None:
        self._pieces: list[tuple[Any, int]] = []
        self._kept = 0  # How many of them belong to finished batches.

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def add(self, output: Any, samples: int) -> None:
        self._pieces.append((output, samples))

    def keep(self) -> None:
        self._kept = len(self._pieces)

    def discard(self) -> None:
        del self._pieces[self._kept :]

    def clear(self) -> None:
        self._pieces, self._kept = [], 0

    def joined(self) -> Any:
        return joined(*zip(*self._pieces, strict=True)) if self._pieces else None

"""Chooses which values stay in memory between sweeps, as Dynamic Tensor Rematerialization does:
those that are cheapest to compute again, for the bytes that they take, go first."""

import heapq
from collections.abc import Hashable, Iterator
from typing import Any

from autoaccum.lazy.graph import Op, Value, values_read

_NEARNESS = 1.5  # Backward uses the newest tensors first. The n-th newest counts n ** -this.
_MOST_REMEMBERED = 4096


class Keeper:
    """It remembers its rankings, since the steps of a run ask the same questions.

    Whatever it chooses, the results are the same. So a ranking that was made for other sizes, or
    that fits another graph by chance, costs only time.
    """

    def __init__(self) -> None:
        self._rankings: dict[Hashable, list[tuple[int, bool]]] = {}

    def choose(self, candidates: list[Value], live: list[Value], room: float) -> list[Value]:
        """The candidates to keep in `room` bytes. `live` values may be asked for later."""
        candidates = sorted(candidates, key=_name)
        key = tuple(map(_name, candidates)), len(live)
        if len(self._rankings) > _MOST_REMEMBERED:
            self._rankings.clear()
        ranking = self._rankings.get(key)
        if ranking is None or (kept := _within(candidates, iter(ranking), room)) is None:
            ranking = self._rankings[key] = []
            kept = _within(candidates, _Ranking(candidates, live).noted_in(ranking), room)
        return kept or []


def _name(value: Value) -> tuple[int, int]:
    return value.op.index, value.place or 0


def _within(
    candidates: list[Value], ranking: Iterator[tuple[int, bool]], room: float
) -> list[Value] | None:
    """None if the ranking ends too soon."""
    kept, size = dict(enumerate(candidates)), sum(value.nbytes for value in candidates)
    for place, is_useful in ranking:
        if is_useful and size <= room:
            break
        size -= kept.pop(place).nbytes
    return None if kept and size > room else list(kept.values())


class _Ranking:
    def __init__(self, candidates: list[Value], live: list[Value]) -> None:
        self._candidates, self._kept = candidates, set(candidates)
        newest_first = sorted(live, key=_name, reverse=True)
        self._weights = {value: (n + 1) ** -_NEARNESS for n, value in enumerate(newest_first)}
        self._inputs: dict[Op, list[Value]] = {}
        self._users: dict[Value, list[Value]] = {value: [] for value in (*candidates, *live)}
        values = list(self._users)
        for value in values:
            if value.op not in self._inputs:
                self._inputs[value.op] = values_read(value.op)
            for source in self._inputs[value.op]:
                if source not in self._users:
                    values.append(source)
                self._users.setdefault(source, []).append(value)

    def noted_in(self, ranking: list[tuple[int, bool]]) -> Iterator[tuple[int, bool]]:
        """The places of the candidates in the order in which they go, and whether each is of use.

        A value's worth grows as its neighbours go, so it is computed again when its turn comes.
        """
        heap: list[Any] = sorted(
            (self._worth(v), place) for place, v in enumerate(self._candidates)
        )
        while heap:
            place = heapq.heappop(heap)[1]
            worth = self._worth(value := self._candidates[place])
            if heap and worth > heap[0][0]:
                heapq.heappush(heap, (worth, place))
                continue
            self._kept.remove(value)
            ranking.append((place, worth > 0))
            yield ranking[-1]

    def _worth(self, value: Value) -> float:
        """What it costs to compute again, times how soon and how often that would be, per byte."""
        kept, needing, seen = self._kept, [value], {value}
        for own in needing:
            for user in self._users[own]:
                if user not in kept and user not in seen:
                    seen.add(user)
                    needing.append(user)
        demand = sum(self._weights.get(own, 0.0) for own in needing)
        ops, counted = [value.op] if demand else [], {value.op}
        for op in ops:
            for source in self._inputs[op]:
                if source not in kept and source.op not in counted:
                    counted.add(source.op)
                    ops.append(source.op)
        return demand * sum(op.cost for op in ops) / value.nbytes

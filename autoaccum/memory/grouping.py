"""Groups padded rows by length, so that each micro-batch can do without most of its padding.

A GPU's libraries plan each new shape, which can take longer than a step. So widths are rounded
(`batch/text.py`), and each comes with only a few numbers of rows: 1, and the largest that are of
use among 2, 3, 4, 6, 8, 12 and so on.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autoaccum.batch.layout import Rows
from autoaccum.batch.split import Batch
from autoaccum.batch.text import Padding, Sequences
from autoaccum.memory.planner import Split, ceil_div

_WORTH_IT = 0.95  # Of the cost of the plain cut.
_LARGE_ENOUGH = 10  # Times the overhead. A micro-batch with more tokens would gain little.
_COUNTS_PER_WIDTH = 4


class Groups(NamedTuple):
    rows: list[Rows]  # The longest first, so that an OOM comes early.
    split: Split  # The plain cut whose micro-batches are about as large.
    padding: Padding  # It trims them.


class _Candidates(NamedTuple):
    """Groups of so many `rows`, by the place of their first in the sorted batch."""

    rows: int
    tokens: np.ndarray  # With the padding that is left.
    loads: np.ndarray  # In elements.


def group_by_length(
    batch: Batch, padding: Padding, split: Split, most_rows: int | None, overhead: float
) -> Groups | None:
    """Groups padded rows into the micro-batches that cost least, none with more elements than one
    of `split`. Each costs its tokens and `overhead` more. None if the plain cut is as good."""
    samples, order = batch.samples, np.argsort(-padding.lengths(), kind="stable")
    if split.parts >= samples > 1 and most_rows != 1:
        # Memory is at its shortest, so no row may be wider than a loop over single rows has it.
        tight = [group._replace(is_rounded=False) for group in padding.groups]
        return Groups([[row] for row in order.tolist()], split, padding._replace(groups=tight))
    most_rows = 1 if split.parts >= samples else min(most_rows or samples, samples)
    most_load = ceil_div(samples, split.parts) * batch.unit_size * (1 + 1e-9)
    choices: list[list[tuple[int, int, float]]] = [[] for _ in range(samples)]
    larger = np.zeros(samples, dtype=int)  # How many larger groups of use start at each place.
    for count, tokens, loads in reversed(list(_candidates(batch, padding, order, most_rows))):
        is_of_use = (loads <= most_load) & (tokens <= _LARGE_ENOUGH * overhead)
        is_allowed = loads <= most_load if count == 1 else is_of_use & (larger < _COUNTS_PER_WIDTH)
        for start in np.flatnonzero(is_allowed[: samples - count + 1]).tolist():
            choices[start].append((count, int(tokens[start]), float(loads[start])))
        larger += is_of_use

    # From the back: the least cost of the rows from each place on, and its first group.
    cost, first = [math.inf] * samples + [0.0], {}
    for start in reversed(range(samples)):
        for count, own_tokens, load in choices[start]:
            if (total := overhead + own_tokens + cost[start + count]) < cost[start]:
                cost[start], first[start] = total, (start + count, load)
    plain_cost = split.parts * overhead + samples * sum(group.width for group in padding.groups)
    if cost[0] > _WORTH_IT * plain_cost:
        return None

    rows: list[Rows] = []
    start, largest = 0, 0.0
    while start < samples:
        stop, load = first[start]
        rows.append(sorted(order[start:stop].tolist()))
        start, largest = stop, max(largest, load)
    if len(rows) == 1:
        rows = [slice(0, samples)]
    # So that an OOM halves what really ran, and not a budget that it was far below.
    parts = min(int(samples * batch.unit_size / largest), samples // 2)
    return Groups(rows, split._replace(parts=max(split.parts, parts)), padding)


def _candidates(
    batch: Batch, padding: Padding, order: np.ndarray, most_rows: int
) -> Iterator[_Candidates]:
    """For 1, 2, 3, 4, 6, 8, 12 rows and so on, and lastly for `most_rows`."""
    groups, count = padding.groups, 1
    starts = np.array([group.starts[order] for group in groups])
    stops = np.array([group.stops[order] for group in groups])
    elements = np.array([group.elements for group in groups])
    unpadded = batch.unit_size - elements @ [group.width for group in groups]
    while True:
        widths = np.array(list(map(Sequences.rounded, groups, stops - starts)))
        yield _Candidates(count, count * widths.sum(0), count * (unpadded + elements @ widths))
        stride = max(1, 2 ** count.bit_length() // 4)
        if not (more := min(stride, most_rows - count)):
            return
        # A group with `more` rows spans its own columns, and those of the group so much later.
        starts[:, :-more] = np.minimum(starts[:, :-more], starts[:, more:])
        stops[:, :-more] = np.maximum(stops[:, :-more], stops[:, more:])
        count += more

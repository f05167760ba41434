"""Groups padded rows by length, so that each micro-batch can do without most of its padding."""

from typing import NamedTuple

import numpy as np
import torch

from autoaccum.batch.layout import Rows
from autoaccum.batch.split import Batch, count_rows
from autoaccum.batch.text import Padding
from autoaccum.memory.planner import Split, ceil_div

# What a micro-batch of text costs beside its tokens, in tokens. A GPU waits for a small one's
# kernel launches.
_OVERHEAD_ON_CPU, _OVERHEAD = 96, 2048
_WORTH_IT = 0.95  # Of the cost of the plain cut.
_MOST_STEPS = 128  # Of the search for groups. In a larger batch, neighbours stay together.


class Groups(NamedTuple):
    rows: list[Rows]  # The longest first, so that an OOM comes early.
    split: Split  # The plain cut whose micro-batches are about as large.


def group_by_length(
    batch: Batch, padding: Padding, split: Split, most_rows: int | None, device: torch.device
) -> Groups | None:
    """Groups padded rows into the micro-batches that cost least, none with more elements than one
    of `split`. None if the plain cut is as good."""
    samples, groups = batch.samples, padding.groups
    plain_rows = ceil_div(samples, split.parts)
    most_rows = 1 if split.parts >= samples else most_rows or samples
    order = np.argsort(-padding.lengths(), kind="stable")
    starts, stops = (np.array([getattr(g, s)[order] for g in groups]) for s in ("starts", "stops"))
    elements, full = np.array([g.elements for g in groups]), np.array([g.width for g in groups])
    unpadded = batch.unit_size - elements @ full
    overhead = _OVERHEAD_ON_CPU if device.type == "cpu" else _OVERHEAD
    stride = max(1, min(samples // _MOST_STEPS, min(plain_rows, most_rows) // 4))

    # From the back: the least cost of the rows from each place on, and its first group.
    cost, first = np.append(np.full(samples, np.inf), 0.0), {}
    for start in reversed(range(0, samples, stride)):
        span = slice(start, min(start + most_rows, samples))
        widths = np.maximum.accumulate(stops[:, span], 1) - np.minimum.accumulate(
            starts[:, span], 1
        )
        counts = np.arange(1, widths.shape[1] + 1)
        loads = counts * (unpadded + elements @ widths)
        costs = overhead + counts * widths.sum(0) + cost[start + 1 : span.stop + 1]
        costs[loads > plain_rows * batch.unit_size * (1 + 1e-9)] = np.inf
        best = int(costs.argmin())
        cost[start], first[start] = costs[best], (start + best + 1, loads[best])
    if cost[0] > _WORTH_IT * (split.parts * overhead + samples * full.sum()):
        return None
    rows: list[Rows] = []
    start, largest = 0, 0.0
    while start < samples:
        stop, load = first[start]
        rows.append(sorted(order[start:stop].tolist()))
        start, largest = stop, max(largest, load)
    if count_rows(rows[0]) == samples:
        rows = [slice(0, samples)]
    # So that an OOM halves what really ran, and not a budget that it was far below.
    parts = min(int(samples * batch.unit_size / largest), samples // 2)
    return Groups(rows, split._replace(parts=max(split.parts, parts)))

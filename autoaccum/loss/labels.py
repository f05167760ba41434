"""Counts a batch's labels, for a mean over them that is compiled or fused, and so shows no count.

It reads them on the host, once for each batch. If they are on a GPU, the host waits.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoaccum.batch.containers import children, is_sequence, rebuilt
from autoaccum.batch.split import Batch, MicroBatch
from autoaccum.batch.text import IGNORED
from autoaccum.memory.tracker import uncounted

SHIFTED = "shifted labels"  # A causal model skips the first.
COUNTS = SHIFTED, "labels"

_VOID = 255  # What segmentation data sets give the pixels to leave out.


def labels_in(data: Any) -> Tensor | None:
    labels = None if (key := _key_of(data)) is None else data[key]
    is_labels = isinstance(labels, Tensor) and labels.ndim and not labels.is_floating_point()
    return labels if is_labels and not labels.is_meta else None  # type: ignore[union-attr]


def count(micro_batch: MicroBatch, kind: str) -> float:
    batch, rows = micro_batch.batch, micro_batch.rows
    if (labels := _on_host(batch)) is None:
        return float(micro_batch.samples)
    if len(labels) == batch.samples and batch.takes_indices:
        labels = labels[rows]
    else:
        labels = labels_in(batch.take(rows)).cpu().numpy()  # type: ignore[union-attr]
    counted = labels[..., 1:] if kind == SHIFTED and labels.ndim > 1 else labels
    return float((counted != IGNORED).sum())


def kind_of(batch: Batch) -> Hashable:
    """Changes when labels appear that a fused loss might leave out by a rule of its own."""
    if (labels := _on_host(batch)) is None or not labels.size:
        return None
    rows = labels.reshape(len(labels), -1)
    tails = rows[:, -3:]
    ends_in_padding = rows.shape[1] > 3 and (tails == tails[:, :1]).all(1)[tails[:, 0] != IGNORED]
    return (
        tuple(np.unique(labels[labels <= 0]).tolist()[:4]),
        bool(labels.max() == _VOID),
        bool(np.any(ends_in_padding)),
        bool((rows[:, 0] != IGNORED).any()),
    )


def extremes(batch: Batch) -> list[int]:
    """The samples with the fewest and the most labels that look like no padding."""
    if (labels := _on_host(batch)) is None or len(labels) != batch.samples or not labels.size:
        return []
    rows = labels.reshape(len(labels), -1)
    is_padding = (rows <= 0) | (rows == _VOID) | (rows.shape[1] > 1 and rows == rows[:, -1:])
    padding = is_padding.sum(1)
    return [int(padding.argmax()), int(padding.argmin())]


def thinned(batch: Batch) -> Any:
    """The batch's data, with two labels left at the start of its first rows and three at the end
    of the others. Any other count than the right one is then far off. None without labels."""
    labels = _on_host(batch)
    if labels is None or len(labels) != batch.samples or labels.min(initial=0) < IGNORED:
        return None
    rows = labels.reshape(len(labels), -1).astype(np.int64)
    places = (rows != IGNORED).cumsum(1)
    is_first = np.arange(len(rows))[:, None] < (len(rows) + 1) // 2
    is_kept = np.where(is_first, places <= 2, places > places[:, -1:] - 3)
    if rows.shape[1] == 1:
        is_kept[0] = False
    with uncounted():
        kept = torch.from_numpy(np.where(is_kept, rows, IGNORED).reshape(labels.shape))
    own, data = _key_of(batch.data), batch.data
    return rebuilt(data, [kept if key == own else value for key, value in children(data) or ()])


def _on_host(batch: Batch) -> np.ndarray | None:
    if batch.labels is None and (labels := labels_in(batch.data)) is not None:
        batch.labels = labels.cpu().numpy()
    return batch.labels


def _key_of(data: Any) -> Any:
    if isinstance(data, Mapping):
        return next((key for key in ("shift_labels", "labels") if key in data), None)
    return 1 if is_sequence(data) and len(data) == 2 else None

"""Counts a micro-batch's labels, for a mean over them that is compiled or fused into one node."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from autoaccum.batch.containers import children, is_sequence, rebuilt
from autoaccum.batch.split import MicroBatch
from autoaccum.batch.text import IGNORED

SHIFTED, UNSHIFTED = READINGS = ("shifted labels", "labels")  # A causal model skips the first.


class Labels(NamedTuple):
    counted: float
    has_ignored: bool


def labels_in(data: Any) -> Tensor | None:
    labels = None if (key := _key_of(data)) is None else data[key]
    return labels if isinstance(labels, Tensor) and not labels.is_floating_point() else None


def with_labels(data: Any, labels: Tensor) -> Any:
    own = _key_of(data)
    return rebuilt(data, [labels if key == own else value for key, value in children(data) or ()])


def count_labels(micro_batch: MicroBatch, reading: str | None) -> Labels | None:
    """On the host, so that an empty one is known. Labels on a GPU are read once for each batch."""
    batch, rows = micro_batch.batch, micro_batch.rows
    if reading not in READINGS or (labels := labels_in(batch.data)) is None or not labels.ndim:
        return None
    if len(labels) == batch.samples and batch.takes_indices:
        if batch.labelled is None:
            batch.labelled = _is_labelled(labels)
        labelled = batch.labelled[rows]
    else:
        labelled = _is_labelled(labels_in(batch.take(rows)))
    counted = labelled[..., 1:] if reading == SHIFTED and labelled.ndim > 1 else labelled
    return Labels(float(counted.sum()), not counted.all())


def _is_labelled(labels: Any) -> np.ndarray:
    return labels.cpu().numpy() != IGNORED


def _key_of(data: Any) -> Any:
    if isinstance(data, Mapping):
        return next((key for key in ("shift_labels", "labels") if key in data), None)
    return 1 if is_sequence(data) and len(data) == 2 else None

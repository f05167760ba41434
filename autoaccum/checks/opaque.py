"""Prepares the check of a loss that is taken for a mean over its labels, which no graph shows."""

import torch
from torch import Tensor

from autoaccum.batch.split import Batch, BatchReader
from autoaccum.batch.text import IGNORED
from autoaccum.internals.deterministic import Deterministic
from autoaccum.internals.modes import uncompiled
from autoaccum.loss.labels import SHIFTED, UNSHIFTED, labels_in, with_labels
from autoaccum.loss.objective import Objective
from autoaccum.memory.tracker import uncounted
from autoaccum.planning.plan import Replan
from autoaccum.rollback.snapshot import Snapshot

_SHARES = (1.0, 0.1, 0.3, 1.0, 0.6, 0.1, 0.2)  # Of each row's labels. No short window is even.


def ignores_some(batch: Batch) -> bool:
    labels = labels_in(batch.data)
    return labels is not None and bool((labels.cpu().numpy() == IGNORED).any())


def thinned(batch: Batch, reader: BatchReader) -> Batch:
    """With far more labels in some rows than in others, so that a wrong count cannot hide."""
    labels = labels_in(batch.data)
    if labels is None or len(labels) != batch.samples or not batch.takes_indices:
        return batch
    with uncounted():
        rows = labels.cpu().reshape(len(labels), -1)
        places = (rows != IGNORED).cumsum(1)
        shares = torch.tensor(_SHARES, device="cpu").repeat(len(rows))[: len(rows), None]
        kept = rows.masked_fill(places > places[:, -1:] * shares + 0.85, IGNORED)
    return reader.read(with_labels(batch.data, kept.view(labels.shape)))


def likeliest_reading(objective: Objective, batch: Batch, before: Snapshot) -> str:
    """Shifted if the loss does not depend on a row's first label."""

    def value(first: Tensor | None) -> float:
        before.restore()
        micro_batch = objective.model.copy_of(batch, slice(0, min(2, batch.samples)))
        if first is not None and (own := labels_in(micro_batch.data)) is not None:
            own[..., 0] = first
        with uncompiled(), torch.no_grad(), Deterministic():
            return float(objective.call(micro_batch)[0])  # type: ignore[arg-type]

    labels = labels_in(batch.data)
    if labels is None or labels.ndim < 2 or not len(valid := labels[labels != IGNORED]):
        return UNSHIFTED
    try:
        low, again, high = value(valid.min()), value(valid.min()), value(valid.max())
    except Exception:
        raise Replan("the first label could not be tried") from None
    return UNSHIFTED if abs(high - low) > 4 * abs(again - low) else SHIFTED

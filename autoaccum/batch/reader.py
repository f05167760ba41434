"""Makes a `Batch` of what a loader gives."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from autoaccum.arguments import as_python, is_count
from autoaccum.batch.batch import Batch, Samples
from autoaccum.batch.flattened import counts_across_rows, documents_in, rows_with_images
from autoaccum.batch.layout import AmbiguousBatch, Layout, Rows

SplitBatch = Callable[[Any], tuple[int, Callable[[slice], Any]]]


class BatchReader:
    """The model's `config`, if it has one, names the tokens that stand for images."""

    def __init__(
        self, split_batch: SplitBatch | None, group: int | None, config: Any = None
    ) -> None:
        self.group: int | None = as_python(group)  # Samples that stay together; None for all.
        self.cuts_documents = True  # Until a check shows that the model reads across them.
        self._layout, self._split_batch, self._config = Layout(), split_batch, config

    def read(self, data: Any, grouped: bool = True, checked: bool = True) -> Batch:
        """A packed row is one sample, unless its cut will be `checked`."""
        samples = None
        if self._split_batch:
            samples = _as_the_user_says(self._split_batch(data))
        elif type(data) is not tuple and isinstance(data, Mapping):
            samples = rows_with_images(data, self._config)
            if checked and self.cuts_documents and self.group == 1:
                samples = samples or documents_in(data)
        batch = Batch(data, self._layout, samples, self.group if grouped else 1)
        if not (samples or type(data) is tuple) and counts_across_rows(data):
            batch.refusal = str(AmbiguousBatch("its `cu_seq_lens_q` count across its rows"))
        return batch


def _as_the_user_says(layout: Any) -> Samples:
    is_pair = isinstance(layout, tuple) and len(layout) == 2
    if is_pair and callable(layout[1]) and (is_count(layout[0]) or layout[0] == 0):
        return Samples(int(layout[0]), partial(_take_slice, layout[1]), takes_indices=False)
    raise TypeError(
        "`split_batch(batch)` must return the number of samples and a function that takes a slice "
        "of them, such as `len(y), lambda rows: (x[:, rows], y[rows])`."
    )


def _take_slice(take: Callable[[slice], Any], rows: Rows) -> Any:
    if not isinstance(rows, slice):
        raise TypeError("`split_batch` takes slices, so this batch's samples must stay in order.")
    return take(rows)

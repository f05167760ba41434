"""Joins batches into one, where cutting it gives each of them back."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from autoaccum.batch.batch import Batch
from autoaccum.batch.containers import children, is_sequence, map_leaves, on_host, rebuilt
from autoaccum.batch.ragged import graphs, sequences
from autoaccum.batch.reader import BatchReader
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import uncounted


def copy_on_host(reader: BatchReader, batch: Batch) -> Batch:
    return reader.read(outlasting_oom(lambda: on_host(batch.data)))


def join_batches(reader: BatchReader, batches: Sequence[Batch]) -> Batch | None:
    sizes = [batch.samples for batch in batches]
    if len(batches) == 1:
        return batches[0]
    if any(batch.refusal for batch in batches):
        return None
    with uncounted():
        try:
            joined = reader.read(_join([batch.data for batch in batches], sizes))
            bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
            parts = [joined.take(slice(*rows)) for rows in bounds if not joined.refusal]
            fits = joined.samples == sum(sizes) and len(parts) == len(batches)
            return joined if fits and all(map(_same, parts, (b.data for b in batches))) else None
        except (ValueError, RuntimeError, TypeError, LookupError):  # Their shapes or fields differ.
            return None


def own_rows(outputs: Any, rows: slice, samples: int) -> Any:
    """One rank's share of whatever has rows or an item per sample of the joined batch."""
    if isinstance(outputs, list) and len(outputs) == samples and not _have_rows(outputs, samples):
        return outputs[rows]
    if (items := children(outputs)) is not None:
        return rebuilt(outputs, [own_rows(child, rows, samples) for _, child in items])
    shape = getattr(outputs, "shape", ())
    if not shape or shape[0] % samples:
        return outputs
    each = shape[0] // samples  # Several, where tokens were flattened.
    return outputs[rows.start * each : rows.stop * each]


def _have_rows(values: Sequence[Any], samples: int) -> bool:
    return all(getattr(value, "shape", ())[:1] == (samples,) for value in values)


def _join(values: Sequence[Any], sizes: Sequence[int], is_root: bool = True) -> Any:
    first = values[0]
    if isinstance(first, Tensor | np.ndarray):
        if all(_same(value, first) for value in values) and not all(
            _have_rows([value], size) for value, size in zip(values, sizes, strict=True)
        ):
            return first
        # With `split_batch`, the samples may lie along another axis.
        fitting = (a for a in range(first.ndim) if [v.shape[a] for v in values] == list(sizes))
        axis = next(fitting, 0)
        return (
            torch.cat([*values], axis)
            if isinstance(first, Tensor)
            else np.concatenate(values, axis)
        )
    if isinstance(first, PackedSequence):
        return sequences.join(values)
    if graphs.is_batch(first):
        return graphs.join(values)
    if children(first) is None:
        return first
    if is_sequence(first) and list(map(len, values)) == list(sizes):
        are_fields = all(_have_rows(v, size) for v, size in zip(values, sizes, strict=True))
        if not are_fields and not (is_root and len(set(sizes)) == 1 and len(first) <= 3):
            return type(first)(item for value in values for item in value)
    columns = zip(*([child for _, child in children(v) or ()] for v in values), strict=True)
    return rebuilt(first, [_join(column, sizes, False) for column in columns])


def _same(first: Any, second: Any) -> bool:
    leaves: tuple[list[Any], list[Any]] = [], []
    map_leaves(leaves[0].append, first)
    map_leaves(leaves[1].append, second)
    return len(leaves[0]) == len(leaves[1]) and all(map(_same_leaf, *leaves))


def _same_leaf(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        alike = (first.shape, first.dtype) == (second.shape, second.dtype)
        return alike and bool(((first == second) | (first.isnan() & second.isnan())).all())
    if isinstance(first, PackedSequence):
        return _same(tuple(first), tuple(second))
    if graphs.is_graph(first) and graphs.is_graph(second):
        return _same(graphs.fields(first), graphs.fields(second))
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
    return type(first) is type(second) and bool(first == second)

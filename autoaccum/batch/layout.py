"""Works out where the samples lie in a batch, or refuses to guess.

The hard part is a list or tuple: it may hold *fields*, each with a row per sample, or *items*, one
per sample. Each reading allows certain sample counts, and the batch as a whole must agree on one.
"""

import enum
import functools
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from autoaccum.batch import ragged
from autoaccum.batch.containers import children, is_sequence, path_to, rebuilt, same

Rows = slice | list[int]  # Some of a batch's samples.
Take = Callable[[Rows], Any]
SplitBatch = Callable[[Any], tuple[int, Callable[[slice], Any]]]

# What joining raises for batches whose shapes, types or fields differ.
MISMATCH = (ValueError, RuntimeError, TypeError, LookupError)

_ARRAYS = (Tensor, np.ndarray)
_WHOLE = (
    *(type(None), str, bytes, numbers.Number, np.generic, enum.Enum, os.PathLike),
    *(torch.dtype, torch.device, torch.Size),
)
_CHANNELS = (1, 3, 4)


class Samples(NamedTuple):
    """Where the samples lie in a batch that is more than a few tensors with a row for each."""

    number: int
    take: Take
    lengths: np.ndarray | None = None  # If they are documents that are packed into one row.
    is_end_to_end: bool = False
    has_items: bool = False  # Whether a list has an array or a container for each sample.
    split_batch: SplitBatch | None = None  # The user's, if it found them. It takes only slices.


class AmbiguousBatch(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"Cannot split this batch: {reason}. Pass `split_batch=` to say how its samples are "
            "laid out."
        )


@dataclass
class _Node:
    value: Any
    path: str
    nodes: list["_Node"] | None = None
    as_fields: set[int] | None = None  # The sample counts that it allows; None for any.
    as_items: int | None = None
    take: Take | None = None  # For samples that are not rows.
    obstacle: str | None = None
    is_cut_by_item: bool = False

    @property
    def counts(self) -> set[int] | None:
        if self.as_items is None:
            return self.as_fields
        return {self.as_items} | (self.as_fields or set())

    def walk(self) -> list["_Node"]:
        return [self, *(node for child in self.nodes or () for node in child.walk())]


def _is_whole(value: Any) -> bool:
    return isinstance(value, _WHOLE) or (isinstance(value, _ARRAYS) and value.ndim == 0)


def has_rows(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.ndim > 0 and value.layout is torch.strided and not value.is_nested
    return isinstance(value, np.ndarray) and value.ndim > 0


def _alike(values: Any) -> bool:
    """Whether `values` could be the same field of different samples."""
    present = [value for value in values if value is not None]
    if all(_is_whole(value) for value in present):
        return True
    first = present[0]
    if isinstance(first, _ARRAYS):
        filled = [v for v in present if not isinstance(v, _ARRAYS) or 0 not in v.shape]
        return len({(getattr(v, "ndim", None), getattr(v, "dtype", None)) for v in filled}) <= 1
    if isinstance(first, Mapping):
        return all(isinstance(v, Mapping) and not first.keys().isdisjoint(v) for v in present)
    return all(
        isinstance(v, type(first)) or isinstance(first, type(v)) for v in present
    ) or not any(isinstance(v, _ARRAYS) or children(v) is not None for v in present)


def are_images(values: Any) -> bool:
    return all(isinstance(v, _ARRAYS) and v.ndim == 3 and len(v) in _CHANNELS for v in values)


def _stacks(values: Any) -> bool:
    return all(isinstance(v, _ARRAYS) and v.ndim > 3 and len(v) not in (1, 3) for v in values)


def _root_holds_fields(root: _Node) -> bool:
    """Whether the outermost list is `[inputs, targets]` rather than a list of samples."""
    values = root.value
    if any(isinstance(value, _ARRAYS) and value.ndim for value in values):
        if not are_images(values) or any(len(value) != 3 for value in values):
            return True
        # Up to three tensors of three rows are more likely a batch of three sequences.
        heights, widths = ({value.shape[axis] for value in values} for axis in (1, 2))
        return len(values) <= 3 and min(len(heights), len(widths)) < 3
    records = [node for node in root.nodes or () if node.nodes and node.as_items is None]
    uncollated = any(_is_whole(leaf.value) for node in records for leaf in node.nodes or ())
    return len(values) <= 3 and root.as_fields is not None and not uncollated


class Layout:
    """Reads batches, and remembers enough of them to see through a coincidence of sizes."""

    def __init__(self) -> None:
        self.holds_items: dict[str, bool] = {}  # For each list, by its path.
        self.disputes: dict[tuple[str, str], str] = {}  # Fields whose lengths once differed.

    def read(self, batch: Any) -> Samples:
        root = self._parse(batch, "batch")
        known = self.holds_items.get("batch")
        if root.as_items is not None and (_root_holds_fields(root) if known is None else not known):
            root.as_items = None
        nodes = root.walk()
        samples = self._count(root, nodes)
        paths = {node.path for node in nodes}
        for pair, reason in self.disputes.items():
            if paths.issuperset(pair):
                raise AmbiguousBatch(f"in an earlier batch, {reason}")
        # `tuple(zip(*samples))` makes every field a list, so one sure list speaks for the rest.
        itemwise = any(
            node.as_items == samples
            and (are_images(node.value) or samples not in (node.as_fields or ()))
            and node.as_fields is not None
            for node in nodes
        )
        return Samples(
            samples,
            self._taker(root, samples, itemwise),
            is_end_to_end=any(node.take for node in nodes),
            has_items=any(node.is_cut_by_item and node.nodes for node in nodes),
        )

    def _parse(self, value: Any, path: str) -> _Node:
        if has_rows(value):
            return _Node(value, path, as_fields={len(value)})
        if _is_whole(value):
            return _Node(value, path)
        if ragged.is_ragged(value):
            return _parse_ragged(value, path)
        if (items := children(value)) is None:
            return _Node(value, path, as_fields=set())
        if is_sequence(value) and value and all(map(_is_whole, value)):
            return _Node(value, path, [], as_items=len(value))
        nodes = [self._parse(child, path_to(value, path, key)) for key, child in items]
        known = [counts for node in nodes if (counts := node.counts) is not None]
        node = _Node(value, path, nodes, set.intersection(*known) if known else None)
        if is_sequence(value) and value and _alike(value):
            node.as_items = len(value)
        return node

    def _count(self, root: _Node, nodes: list[_Node]) -> int:
        counts = root.counts
        if counts is None:
            raise AmbiguousBatch("it holds no tensor or list with a row per sample")
        if not counts:
            raise AmbiguousBatch(self._disagreement(root))
        for node in nodes:
            if len(counts) > 1 and node.as_items is not None and node.as_fields:
                items = self.holds_items.get(node.path)
                if items or (items is None and are_images(node.value)):
                    counts = counts & {node.as_items} or counts
                elif items is False or _stacks(node.value):
                    counts = counts & node.as_fields or counts
        if len(counts) > 1:
            culprit = next(node for node in nodes if node.as_items in counts)
            raise AmbiguousBatch(_two_readings(culprit))
        return next(iter(counts))

    def _disagreement(self, node: _Node) -> str:
        if node.nodes is None:
            kind = type(node.value).__name__
            return node.obstacle or f"`{node.path}` is a {kind}, whose layout is unknown"
        sized = [child for child in node.nodes if child.counts is not None]
        first, agreed = sized[0], sized[0].counts or set()
        for child in sized:
            if not child.counts:
                return self._disagreement(child)
            if not (agreed := agreed & child.counts):
                break
        reason = f"`{child.path}` has {_extent(child)} but `{first.path}` has {_extent(first)}"
        self.disputes[first.path, child.path] = reason
        return reason

    def _taker(self, node: _Node, samples: int, itemwise: bool) -> Take:
        value = node.value
        if node.counts is None:
            return lambda rows: value
        if node.nodes is None:
            return node.take or (lambda rows: rows_of(value, rows))
        if is_sequence(value) and self._by_item(node, samples, itemwise):
            node.is_cut_by_item = True
            return lambda rows: type(value)(_items(value, rows))
        takers = [self._taker(child, samples, itemwise) for child in node.nodes]
        return lambda rows: _with_encodings(rebuilt(value, [take(rows) for take in takers]), rows)

    def _by_item(self, node: _Node, samples: int, itemwise: bool) -> bool:
        as_items, as_fields = node.as_items == samples, samples in (node.as_fields or ())
        if as_items != as_fields:
            self.holds_items[node.path] = as_items
            return as_items
        if node.path in self.holds_items:
            return self.holds_items[node.path]
        if itemwise or samples == 1 or _stacks(node.value):
            return itemwise or samples == 1
        raise AmbiguousBatch(_two_readings(node))


def _parse_ragged(value: Any, path: str) -> _Node:
    if isinstance(value, PackedSequence):
        take: Take = functools.partial(ragged.take_sequences, value)
        return _Node(value, path, None, {int(value.batch_sizes[0])}, take=take)
    try:
        take = ragged.graph_cutter(value, path)
        return _Node(value, path, None, {value.num_graphs}, take=take)
    except ragged.Uncuttable as error:
        return _Node(value, path, None, set(), obstacle=str(error))


def rows_of(array: Any, rows: Rows) -> Any:
    if isinstance(rows, list) and getattr(array, "is_cuda", False):  # A list would make it wait.
        return array[torch.tensor(rows, device="cpu").to(array.device, non_blocking=True)]
    return array[rows]


def _items(values: Any, rows: Rows) -> Any:
    return values[rows] if isinstance(rows, slice) else [values[row] for row in rows]


def _with_encodings(part: Any, rows: Rows) -> Any:
    # A tokenizer's BatchEncoding keeps per-sample offsets beside its items.
    if isinstance(part, Mapping) and getattr(part, "_encodings", None):
        vars(part)["_encodings"] = _items(vars(part)["_encodings"], rows)
    return part


def _extent(node: _Node) -> str:
    if node.as_items is not None:
        return f"{node.as_items} items"
    unit = "samples" if node.take else "rows"
    return f"{' or '.join(map(str, sorted(node.counts or ())))} {unit}"


def _two_readings(node: _Node) -> str:
    rows = min(node.as_fields or (0,))
    return (
        f"`{node.path}` could be {node.as_items} samples, or {node.as_items} fields of "
        f"{rows} samples each"
    )


def concatenated(
    parts: Sequence[Any],
    sizes: Sequence[int],
    is_shared: Callable[[Any, Any], bool] | None = None,
    is_root: bool = True,
) -> Any:
    """Joins batches of `sizes` samples. It guesses at lists, so the caller must check the result.

    `is_shared` is for a layout from `split_batch`, in which samples may lie along any axis, and an
    array may belong to all of them. It tells whether two parts' arrays are such a one.
    """
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        raise TypeError("The batches hold different types.")
    if isinstance(first, _ARRAYS) and first.ndim:
        axis: int | None = 0
        if is_shared:
            fitting = (a for a in range(first.ndim) if [p.shape[a] for p in parts] == list(sizes))
            axis = next(fitting, None)
            if axis is None and all(is_shared(part, first) for part in parts):
                return first
        return (cat if isinstance(first, Tensor) else np.concatenate)(parts, axis or 0)
    if isinstance(first, PackedSequence):
        return ragged.join_sequences(parts)
    if ragged.is_ragged(first):
        return ragged.join_graphs(parts)
    if children(first) is None:
        if not all(same(part, first) for part in parts):
            raise ValueError("The batches differ in a value that all their samples share.")
        return first
    if is_sequence(first) and list(map(len, parts)) == list(sizes):
        are_fields = all(map(have_rows, parts, sizes)) and not are_images(first)
        if not are_fields and not (is_root and len(set(sizes)) == 1 and len(first) <= 3):
            return type(first)(item for part in parts for item in part)
    fields = [dict(children(part) or ()) for part in parts]
    if any(own.keys() != fields[0].keys() for own in fields):
        raise ValueError("The batches have different fields.")
    columns = ([own[key] for own in fields] for key in fields[0])
    whole = rebuilt(first, [concatenated(column, sizes, is_shared, False) for column in columns])
    if isinstance(whole, Mapping) and getattr(whole, "_encodings", None):
        vars(whole)["_encodings"] = [item for part in parts for item in part.encodings]
    return whole


def cat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Unlike `torch.cat`, it never changes a dtype, and pinned tensors stay pinned."""
    first = tensors[0]
    if len({(tensor.dtype, tensor.ndim) for tensor in tensors}) > 1:
        raise TypeError("The tensors differ in dtype or in their number of dimensions.")
    if first.requires_grad or not all(map(Tensor.is_pinned, tensors)):
        return torch.cat([*tensors], axis)
    shape = list(first.shape)
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    is_nhwc = not first.is_contiguous() and first.is_contiguous(memory_format=torch.channels_last)
    order = torch.channels_last if is_nhwc else torch.contiguous_format
    out = torch.empty(shape, dtype=first.dtype, device="cpu", pin_memory=True, memory_format=order)
    return torch.cat([*tensors], axis, out=out)


def have_rows(values: Sequence[Any], samples: int) -> bool:
    return all(getattr(value, "shape", ())[:1] == (samples,) for value in values)

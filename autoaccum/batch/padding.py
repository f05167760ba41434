"""Finds the padding in a batch of text, and takes it off a micro-batch."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoaccum.batch.containers import children, is_sequence, rebuilt
from autoaccum.batch.layout import Rows

IGNORED = -100  # A label that torch's losses pass over.

_MASK = "attention_mask"
_NARROWEST = 2  # A shifted loss needs a position to predict from, and one to predict.

Path = tuple[Any, ...]


class Sequences(NamedTuple):
    """The fields of one width, such as an encoder's, and the columns that each row needs."""

    paths: tuple[Path, ...]
    width: int
    elements: int  # In one column of one row.
    starts: np.ndarray
    stops: np.ndarray
    reads_padding: np.ndarray  # Whether a row's first label is predicted from its left padding.

    @property
    def sides(self) -> tuple[bool, bool]:
        return bool(self.starts.any()), bool((self.stops < self.width).any())


class Columns(NamedTuple):
    paths: tuple[Path, ...]
    left: int  # How many are taken off on each side.
    right: int


class Trim(tuple[Columns, ...]):
    """What one micro-batch loses, for each width in its batch."""

    def applied_to(self, data: Any, path: Path = ()) -> Any:
        if (items := _fields(data, path)) is not None:
            return rebuilt(data, [self.applied_to(value, (*path, key)) for key, value in items])
        for paths, left, right in self:
            if path in paths:
                return data[:, left : data.shape[1] - right].contiguous()
        return data


class Padding(NamedTuple):
    groups: list[Sequences]
    kind: int  # The same where the same fields are padded on the same sides with the same values.

    @classmethod
    def of(cls, data: Any, samples: int) -> "Padding | None":
        """None if there is none. For a batch on a GPU, the host waits."""
        by_width: dict[int, dict[Path, Tensor]] = {}
        for path, tensor in _tensors(data, ()):
            if (
                tensor.ndim > 1
                and tensor.numel()
                and len(tensor) == samples
                and tensor.layout is torch.strided
            ):
                by_width.setdefault(tensor.shape[1], {})[path] = tensor
        found = [pair for fields in by_width.values() if (pair := _sequences(fields))]
        if not any(any(group.sides) for group, _ in found):
            return None
        kind = [
            (group.paths, group.sides, bool(group.reads_padding.any()), fillers)
            for group, fillers in found
        ]
        return cls([group for group, _ in found], zlib.crc32(repr(kind).encode()))

    def trim(self, rows: Rows) -> Trim:
        return Trim(
            Columns(g.paths, int(g.starts[rows].min()), g.width - int(g.stops[rows].max()))
            for g in self.groups
        )

    def lengths(self) -> np.ndarray:
        return np.sum([group.stops - group.starts for group in self.groups], 0)


def has_mask(data: Any, path: Path = ()) -> bool:
    """Whether a batch may have padding, at a glance."""
    return any(
        (type(key) is str and _MASK in key)
        or (not isinstance(value, Tensor) and has_mask(value, (*path, key)))
        for key, value in _fields(data, path) or ()
    )


def _fields(data: Any, path: Path) -> Any:
    """Those of a mapping, or of a tuple around it. A list further in holds samples."""
    is_outer = not path and is_sequence(data) and len(data) <= 3
    return children(data) if is_outer or isinstance(data, Mapping) else None


def _tensors(data: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(data, Tensor) and not (data.is_meta or data.is_nested):
        yield path, data
    for key, value in _fields(data, path) or ():
        yield from _tensors(value, (*path, key))


def _sequences(fields: dict[Path, Tensor]) -> tuple[Sequences, list[Any]] | None:
    """With the value that fills each field's padding, or None where it holds anything."""
    flat = {path: tensor for path, tensor in fields.items() if tensor.ndim == 2}
    masks = [path for path in flat if _MASK in str(path[-1])]
    labels = [path for path in flat if str(path[-1]).endswith("labels")]
    if not (masks or labels) or any(_MASK in str(path[-1]) for path in fields.keys() - flat):
        return None
    arrays = {path: _as_array(tensor) for path, tensor in flat.items()}
    marks = [arrays[path] != 0 for path in masks] or [arrays[path] != IGNORED for path in labels]
    needed, fillers = np.logical_or.reduce(marks), []
    # Without a mask, a label that is ignored before the first is still a decoder's input.
    outside = ~(np.maximum.accumulate(needed[:, ::-1], 1)[:, ::-1])
    if masks:
        outside |= ~np.maximum.accumulate(needed, 1)
    outside[~needed.any(1)] &= not masks  # A row that is all masked attends to all of its padding.
    needed, first = ~outside, (np.arange(len(outside)), (~outside).argmax(1))
    reads_padding = np.zeros(len(outside), dtype=bool)
    for path, array in arrays.items() if outside.any() else ():
        padding = array[outside]
        filler = np.partition(padding, len(padding) // 2)[len(padding) // 2].item()
        if path in labels and (array == IGNORED).any():
            filler = IGNORED
        elif 2 * np.count_nonzero(padding == filler) <= len(padding):
            filler = 0 if "mask" in str(path[-1]) or "weight" in str(path[-1]) else None
        fillers.append(filler)
        if filler is not None:  # What stands out in the padding may count, such as a label there.
            needed |= array != filler
        if path in labels:
            reads_padding |= (first[1] > 0) & (array[first] != IGNORED)
    width = needed.shape[1]
    # On the left, the last column of padding predicts the first label.
    starts = np.maximum(needed.argmax(1) - 1, 0)
    stops = np.where(needed.any(1), width - needed[:, ::-1].argmax(1), 0)
    stops = np.minimum(np.maximum(stops, starts + _NARROWEST), width)
    elements = sum(tensor.shape[2:].numel() for tensor in fields.values())
    return Sequences(tuple(fields), width, elements, starts, stops, reads_padding), fillers


def _as_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()

"""Reads a loader's batch, cuts it into micro-batches and moves them to the device."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from autoaccum.batch.containers import (
    children,
    is_graph,
    leaves_in,
    map_all_tensors,
    map_tensors,
    moved,
    on_host,
    rebuilt,
    same,
    tensors_in,
)
from autoaccum.batch.layout import (
    MISMATCH,
    AmbiguousBatch,
    Layout,
    Rows,
    Samples,
    SplitBatch,
    are_images,
    concatenated,
    rows_of,
)
from autoaccum.batch.text import (
    END_TO_END_KEYS,
    Trim,
    counts_across_rows,
    documents_in,
    may_be_packed,
    rows_with_images,
)
from autoaccum.memory.devices import available_ram
from autoaccum.memory.tracker import bytes_of, uncounted
from autoaccum.types import is_count

_SHARE_OF_HOST = 1 / 8  # Of its free RAM, for a copy of the batch.
_HAS_GRAPH = (
    "Cannot split this batch: it holds the result of a computation that needs gradients. Move that "
    "computation into `compute_loss`, or detach its result."
)
_CHANGED = (
    "The batch was changed in place, so it cannot be run again. In `compute_loss` and the model, "
    "write `x = x / 255` rather than `x /= 255`, or clone the input first."
)


def count_groups(samples: int, group: int) -> int:
    """A last sample on its own joins the group before it: BatchNorm cannot normalise one."""
    groups, left = divmod(samples, group)
    return max(1, groups + (left > 1))


@functools.lru_cache(maxsize=16)
def cut_rows(samples: int, parts: int, group: int) -> tuple[slice, ...]:
    """The samples of each part: in order, none empty, and as equal as whole groups allow."""
    groups = count_groups(samples, group)
    parts = min(parts, groups)
    size, larger = divmod(groups, parts)
    starts = [(part * size + min(part, larger)) * group for part in range(parts)]
    return tuple(itertools.starmap(slice, itertools.pairwise([*starts, samples])))


def count_rows(rows: Rows) -> int:
    return rows.stop - rows.start if isinstance(rows, slice) else len(rows)


@dataclass(slots=True)
class MicroBatch:
    data: Any
    samples: int
    batch: "Batch"
    rows: Rows
    real: bool = True  # False if it runs only to keep step with the other ranks.


class Batch:
    borrowed = False  # From another rank, only to keep step with it.
    has_graphs = False
    # Whether samples share one axis: packed documents, a row's images, graphs, packed sequences.
    is_end_to_end = False
    is_flat = False  # A plain tuple, list or dict of tensors, each with a row per sample.
    takes_indices = True  # Whether `take` accepts a list as well as a slice.
    lengths: np.ndarray | None = None  # Of the documents in a packed row.
    leaves: tuple[Tensor, ...] = ()  # Inputs that get gradients of their own.
    refusal: str | None = None  # Why it cannot be cut. Harmless while it fits whole.
    labels: np.ndarray | None = None  # On the host, once they have been read.
    _originals: dict[int, Tensor] | None = None  # Copies on the host, by the tensors' ids.

    def __init__(self, data: Any, layout: Layout, samples: Samples | None, group: int) -> None:
        """Without `samples`, the `layout` finds them."""
        self.data, self._layout, self._group = data, layout, group
        if samples is None and (flat := _flat_fields(data, layout)):
            self.tensors, self.samples, self.is_flat = flat, flat[0].shape[0], True
        else:
            self.tensors = self._find_tensors()
            try:
                self._found = found = samples or layout.read(data)
                self.samples, self.lengths = found.number, found.lengths
                self.is_end_to_end = found.is_end_to_end
                self.takes_indices = found.split_batch is None
            except AmbiguousBatch as error:
                self.samples, self.refusal = self._guess_samples(), str(error)
        if self.samples == 0:
            raise ValueError("This batch has no samples. Leave empty batches out of the loader.")
        elements = 0
        self._versions: list[int] = []
        for tensor in self.tensors:
            self._versions.append(0 if tensor.is_inference() else tensor._version)
            elements += tensor.numel()
            if tensor.requires_grad and tensor.is_leaf:
                self.leaves += (tensor,)
            elif tensor.requires_grad:
                self.refusal = _HAS_GRAPH
        # A unit is what is never cut: a sample, or a BatchNorm group.
        self.group = group
        self.units = self.samples if group == 1 else count_groups(self.samples, group)
        self.unit_size = (elements or 1) / self.samples * group  # In elements.

    def cut(self, parts: int) -> Sequence[slice]:
        if parts > 1 and self.refusal:
            raise ValueError(self.refusal)
        if self.lengths is None:
            return cut_rows(self.samples, parts, self.group)
        return _cut_by_size(self.lengths, min(parts, self.samples))

    def merge_documents(self) -> None:
        """Makes a packed row one sample after all."""
        if self.lengths is not None:
            self.unit_size *= self.samples
            self.samples, self.units, self.lengths = 1, 1, None
            self.is_end_to_end = False

    def typical(self, samples: int) -> Rows:
        """So many samples that take about their share of the batch's memory."""
        if self.lengths is None:
            return slice(0, samples)
        return [int(np.abs(self.lengths - self.lengths.mean()).argmin())] * samples

    def take(self, rows: Rows) -> Any:
        if rows == slice(0, self.samples):
            return self.data
        if self.is_flat:
            return rebuilt(self.data, [rows_of(tensor, rows) for tensor in self.tensors])
        return self._found.take(rows)

    def select(self, rows: list[int]) -> "Batch | None":
        """A batch of these samples in this order, or None if that cannot be made.

        Inputs that need gradients get leaves of their own. The items of a list are not copied.
        """
        if self.refusal or (self.lengths is None and may_be_packed(self.data)):
            return None
        with uncounted():
            if not self.takes_indices:
                return self._select_by_slices(rows)
            data = self.take(rows)
            if self.is_flat or self.leaves:
                batch = Batch(_with_new_leaves(data), self._layout, None, self._group)
                return None if batch.refusal or batch.samples != len(rows) else batch

        # Read afresh, it could be misread: three copies of an RGB image look like three fields.
        def take(own: Rows) -> Any:
            return self.take(np.array(rows)[own].tolist())

        lengths = None if self.lengths is None else self.lengths[rows]
        found = self._found._replace(number=len(rows), take=take, lengths=lengths)
        return Batch(data, self._layout, found, self._group)

    def repeated(self, row: int, times: int) -> "Batch | None":
        return self.select([row] * times)

    def _select_by_slices(self, rows: list[int]) -> "Batch | None":
        split_batch, sizes = self._found.split_batch, [1] * len(rows)
        assert split_batch is not None
        parts = [self._found.take(slice(row, row + 1)) for row in rows]
        try:
            data = _with_new_leaves(concatenated(parts, sizes, operator.is_))
            batch = Batch(data, self._layout, _as_the_user_says(split_batch, data), self._group)
            return batch if batch.is_made_of(parts, sizes, values=True) else None
        except MISMATCH:
            return None

    def is_made_of(self, parts: Sequence[Any], sizes: Sequence[int], values: bool) -> bool:
        """Whether cutting it gives `parts` back. Without `values`, their shapes are enough."""
        if self.refusal or self.samples != sum(sizes):
            return False
        cuts = itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)]))
        return all(same(self.take(c), part, values) for c, part in zip(cuts, parts, strict=True))

    def sample_sizes(self) -> np.ndarray | None:
        """The elements in each sample, if samples are items of a list and differ in shape."""
        if self.is_flat or self.refusal or not self._found.has_items:
            return None
        shapes = [_shapes_in(self.take(slice(row, row + 1))) for row in range(self.samples)]
        if all(own == shapes[0] for own in shapes):
            return None
        return np.array([sum(map(math.prod, own)) for own in shapes])

    def on_device(
        self, rows: Rows, device: torch.device, duplicate: bool = False, trim: Trim | None = None
    ) -> Any:
        """Some samples on `device`. A duplicate is safe from changes in place."""
        if trim:
            return moved(trim.applied_to(self.take(rows)), device, duplicate)
        if not self.is_flat or type(rows) is not slice:
            return moved(self.take(rows), device, duplicate)
        # The same as above, but every step comes here, so it calls as little as it can.
        whole, fields = rows.start == 0 and rows.stop == self.samples, []
        for tensor in self.tensors:
            tensor = tensor if whole else tensor[rows]
            copied = duplicate or tensor.is_inference()
            if copied or tensor.device != device:
                tensor = tensor.to(device, non_blocking=device.type == "cuda", copy=copied)
            fields.append(tensor)
        kind = type(self.data)
        return dict(zip(self.data, fields, strict=True)) if kind is dict else kind(fields)

    def keep_original(self, device: torch.device) -> None:
        """Lets a change in place be undone. A tensor on another device is safe as it is."""
        if self._originals is None and device.type != "meta":
            exposed = {id(t): t for t in self.tensors if t.device == device and not t.is_nested}
            fits = exposed and bytes_of(exposed.values()) <= available_ram() * _SHARE_OF_HOST
            self._originals = on_host(exposed) if fits else {}

    def was_changed(self) -> bool:
        return self._read_versions() != self._versions

    def require_unchanged(self, shared_only: bool = False) -> None:
        """Undoes changes in place, or raises. With `shared_only`, checks what all parts share."""
        if not self.was_changed():
            return
        versions = zip(self.tensors, self._versions, self._read_versions(), strict=True)
        for tensor in [t for t, before, now in versions if before != now]:
            if shared_only and tensor.ndim:
                continue
            original = (self._originals or {}).get(id(tensor))
            if shared_only or original is None or original.shape != tensor.shape or tensor.grad_fn:
                raise RuntimeError(_CHANGED)
            tensor.detach().copy_(original)
        if not shared_only:
            self._versions = self._read_versions()

    def _find_tensors(self) -> list[Tensor]:
        tensors = []
        for leaf in leaves_in(self.data):
            if isinstance(leaf, Tensor):
                tensors.append(leaf)
            else:
                self.has_graphs |= is_graph(leaf)
        return tensors

    def _read_versions(self) -> list[int]:
        return [0 if tensor.is_inference() else tensor._version for tensor in self.tensors]

    def _guess_samples(self) -> int:
        data = self.data
        while (items := children(data)) and not isinstance(items[0][1], str):
            data = items[0][1]
        if isinstance(data, PackedSequence):
            return int(data.batch_sizes[0])
        countable = isinstance(data, Sized) and getattr(data, "ndim", 1) > 0
        return max(1, len(data)) if countable else 1


def _flat_fields(data: Any, layout: Layout) -> list[Tensor] | None:
    """The common case, at a fraction of the cost: a few tensors with equally many rows."""
    kind = type(data)
    if layout.disputes or (kind is not tuple and kind is not list and kind is not dict):
        return None
    fields = list(data.values() if kind is dict else data)
    rows = set()
    for field in fields:
        if type(field) is not Tensor or field.layout is not torch.strided or field.is_nested:
            return None
        rows.add(field.shape[:1])
    if len(rows) != 1 or () in rows:
        return None
    if kind is not dict and "batch" not in layout.holds_items:
        if are_images(fields):
            return None
        layout.holds_items["batch"] = False
    return None if layout.holds_items.get("batch") else fields


def _with_new_leaves(data: Any) -> Any:
    return map_all_tensors(lambda t: t.detach().requires_grad_() if t.requires_grad else t, data)


def _shapes_in(data: Any) -> list[tuple[int, ...]]:
    arrays = (leaf for leaf in leaves_in(data) if isinstance(leaf, Tensor | np.ndarray))
    return [array.shape for array in arrays if not getattr(array, "is_nested", False)]


def _cut_by_size(sizes: np.ndarray, parts: int) -> list[slice]:
    """Consecutive samples, none empty, whose largest part is as small as can be."""
    ends = np.cumsum(sizes)

    def starts_within(most: int) -> list[int]:
        starts = [0]
        while len(starts) < parts:
            stop = int(np.searchsorted(ends, ends[starts[-1]] - sizes[starts[-1]] + most, "right"))
            starts.append(min(stop, len(sizes) - parts + len(starts)))
        return starts

    def is_enough(most: int) -> bool:
        return sizes[starts_within(most)[-1] :].sum() <= most

    least = int(sizes.max())
    most = least + bisect.bisect_left(range(least, int(ends[-1])), True, key=is_enough)
    return list(itertools.starmap(slice, itertools.pairwise([*starts_within(most), len(sizes)])))


class BatchReader:
    """The model's `config`, if it has one, names the tokens that stand for images."""

    def __init__(self, split_batch: SplitBatch | None, group: int, config: Any = None) -> None:
        self.group = group  # Samples that stay together.
        self.cuts_documents = True  # Until a check shows that the model reads across them.
        self._layout, self.split_batch, self.config = Layout(), split_batch, config

    def read(self, data: Any, grouped: bool = True, checked: bool = True) -> Batch:
        """A packed row is one sample, unless its cut will be `checked`."""
        group, kind = self.group if grouped else 1, type(data)
        if self.split_batch:
            return Batch(data, self._layout, _as_the_user_says(self.split_batch, data), group)
        is_mapping = kind is dict or (kind not in (tuple, list) and isinstance(data, Mapping))
        if not is_mapping or END_TO_END_KEYS.isdisjoint(data.keys()):
            return Batch(data, self._layout, None, group)
        samples = rows_with_images(data, self.config)
        if checked and self.cuts_documents and self.group == 1:
            samples = samples or documents_in(data)
        batch = Batch(data, self._layout, samples, group)
        if not samples and counts_across_rows(data):
            batch.refusal = str(AmbiguousBatch("its `cu_seq_lens_q` count across its rows"))
        return batch


def _as_the_user_says(split_batch: SplitBatch, data: Any) -> Samples:
    layout: Any = split_batch(data)
    is_pair = isinstance(layout, tuple) and len(layout) == 2
    if is_pair and callable(layout[1]) and (is_count(layout[0]) or layout[0] == 0):
        take = functools.partial(_take_slice, layout[1])
        return Samples(int(layout[0]), take, split_batch=split_batch)
    raise TypeError(
        "`split_batch(batch)` must return the number of samples and a function that takes a slice "
        "of them, such as `len(y), lambda rows: (x[:, rows], y[rows])`."
    )


def _take_slice(take: Callable[[slice], Any], rows: Rows) -> Any:
    if not isinstance(rows, slice):
        raise TypeError("`split_batch` takes slices, so this batch's samples must stay in order.")
    return take(rows)


def can_prefetch(batch: Batch, device: torch.device) -> bool:
    plain = bool(batch.tensors) and not batch.leaves
    return plain and device.type == "cuda" and all(t.is_pinned() for t in batch.tensors)


def prefetched(batch: Batch, cuts: Sequence[Rows], device: torch.device) -> Iterator[Any]:
    """The micro-batches' data on `device`. It holds two at most."""
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)

    def start(rows: Rows) -> Any:
        # Allocated on the computing stream, so that the cache can reuse the memory at once.
        source = batch.take(rows)
        target = map_tensors(lambda tensor: torch.empty_like(tensor, device=device), source)
        copying.wait_stream(computing)
        with torch.cuda.stream(copying):
            for to, tensor in zip(tensors_in(target), tensors_in(source), strict=True):
                if to is not tensor:
                    to.copy_(tensor, non_blocking=True)
        return moved(target, device)

    try:
        queue = [start(cuts[0])]
        for following in [*cuts[1:], None]:
            computing.wait_stream(copying)
            if following is not None:
                queue.append(start(following))
            yield queue.pop(0)
    finally:
        computing.wait_stream(copying)  # After an OOM, a copy may still be on its way.


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

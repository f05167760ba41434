"""Reads a loader's batch, cuts it into micro-batches and moves them to the device."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from autoaccum.arguments import as_python, is_count
from autoaccum.batch.containers import (
    children,
    is_graph,
    leaves_in,
    map_tensors,
    moved,
    on_host,
    rebuilt,
    tensor_on,
    tensors_in,
)
from autoaccum.batch.layout import AmbiguousBatch, Layout, Rows, Samples, rows_of
from autoaccum.batch.text import Trim, counts_across_rows, documents_in, rows_with_images
from autoaccum.memory import host
from autoaccum.memory.tracker import bytes_of

SplitBatch = Callable[[Any], tuple[int, Callable[[slice], Any]]]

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
    leaves: tuple[torch.Tensor, ...] = ()  # Inputs that get gradients of their own.
    refusal: str | None = None  # Why it cannot be cut. Harmless while it fits whole.
    labelled: np.ndarray | None = None  # Which labels count, once that has been read.
    _originals: dict[int, torch.Tensor] | None = None  # Copies on the host, by the tensors' ids.

    def __init__(
        self, data: Any, layout: Layout, samples: Samples | None, group: int | None
    ) -> None:
        """Without `samples`, the `layout` finds them."""
        self.data, self.lengths = data, samples.lengths if samples else None
        self.takes_indices = samples is None or samples.takes_indices
        flat = None if samples else layout.flat_fields(data)
        self.tensors = flat or self._find_tensors()
        self._is_flat = flat is not None
        try:
            if flat:
                self.samples = flat[0].shape[0]
            elif samples:
                self.samples, self._take = samples.number, samples.take
            else:
                self.samples, self._take = layout.read(data)
        except AmbiguousBatch as error:
            self.samples, self.refusal = self._guess_samples(), str(error)
        if self.samples == 0:
            raise ValueError("This batch has no samples. Leave empty batches out of the loader.")
        elements, self._versions = 0, self._read_versions()
        for tensor in self.tensors:
            elements += tensor.numel()
            if tensor.requires_grad and tensor.is_leaf:
                self.leaves += (tensor,)
            elif tensor.requires_grad:
                self.refusal = _HAS_GRAPH
        # A unit is what is never cut: a sample, or a BatchNorm group.
        self.group = group = group or self.samples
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

    def typical(self, samples: int) -> Rows:
        """So many samples that take about their share of the batch's memory."""
        if self.lengths is None:
            return slice(0, samples)
        return [int(np.abs(self.lengths - self.lengths.mean()).argmin())] * samples

    def take(self, rows: Rows) -> Any:
        if rows == slice(0, self.samples):
            return self.data
        if self._is_flat:
            return rebuilt(self.data, [rows_of(tensor, rows) for tensor in self.tensors])
        return self._take(rows)

    def on_device(
        self, rows: Rows, device: torch.device, duplicate: bool = False, trim: Trim | None = None
    ) -> Any:
        """Some samples on `device`. A duplicate is safe from changes in place."""
        if trim:
            return moved(trim.applied_to(self.take(rows)), device, duplicate)
        if not self._is_flat:
            return moved(self.take(rows), device, duplicate)
        whole = rows == slice(0, self.samples)
        fields = [
            tensor_on(t if whole else rows_of(t, rows), device, duplicate) for t in self.tensors
        ]
        return rebuilt(self.data, fields)

    def keep_original(self, device: torch.device) -> None:
        """Lets a change in place be undone. A tensor on another device is safe as it is."""
        if self._originals is None and device.type != "meta":
            exposed = {id(t): t for t in self.tensors if t.device == device and not t.is_nested}
            fits = exposed and bytes_of(exposed.values()) <= host.available_ram() * _SHARE_OF_HOST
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

    def _find_tensors(self) -> list[torch.Tensor]:
        tensors = []
        for leaf in leaves_in(self.data):
            if isinstance(leaf, torch.Tensor):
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
        return Samples(
            int(layout[0]), functools.partial(_take_slice, layout[1]), takes_indices=False
        )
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

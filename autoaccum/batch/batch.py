"""One batch from the loader: counts it, cuts it and moves its micro-batches to the device."""

import functools
import itertools
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from autoaccum.arguments import is_count
from autoaccum.batch.containers import (
    children,
    moved,
    on_host,
    rebuilt,
    tensor_on,
    tensors_in,
)
from autoaccum.batch.layout import AmbiguousBatch, Layout, Rows, Take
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
    real: bool = True  # False if it runs only to keep step with the other ranks.


class Batch:
    borrowed = False  # From another rank, only to keep step with it.
    leaves: tuple[torch.Tensor, ...] = ()  # Inputs that get gradients of their own.
    refusal: str | None = None  # Why it cannot be cut. Harmless while it fits whole.
    _originals: dict[int, torch.Tensor] | None = None  # Copies on the host, by the tensors' ids.

    def __init__(
        self, data: Any, layout: Layout, split_batch: SplitBatch | None, group: int
    ) -> None:
        self.data, self.group = data, group
        flat = None if split_batch else layout.flat_fields(data)
        self.tensors = flat or list(tensors_in(data))
        self._is_flat = flat is not None
        try:
            if flat:
                self.samples = flat[0].shape[0]
            elif split_batch:
                self.samples, self._take = _checked(split_batch(data))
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
        self.units = self.samples if group == 1 else count_groups(self.samples, group)
        self.unit_size = (elements or 1) / self.samples * group  # In elements.

    def cut(self, parts: int) -> Sequence[slice]:
        if parts > 1 and self.refusal:
            raise ValueError(self.refusal)
        return cut_rows(self.samples, parts, self.group)

    def take(self, rows: Rows) -> Any:
        if rows == slice(0, self.samples):
            return self.data
        if self._is_flat:
            return rebuilt(self.data, [tensor[rows] for tensor in self.tensors])
        return self._take(rows)

    def on_device(self, rows: Rows, device: torch.device, duplicate: bool = False) -> Any:
        """Some samples on `device`. A duplicate is safe from changes in place."""
        if not self._is_flat:
            return moved(self.take(rows), device, duplicate)
        whole = rows == slice(0, self.samples)
        fields = [tensor_on(t if whole else t[rows], device, duplicate) for t in self.tensors]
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


class BatchReader:
    """Makes a `Batch` of what a loader gives."""

    def __init__(self, split_batch: SplitBatch | None, group: int) -> None:
        self.group = group  # Samples that stay together.
        self._layout, self._split_batch = Layout(), split_batch

    def read(self, data: Any, grouped: bool = True) -> Batch:
        return Batch(data, self._layout, self._split_batch, self.group if grouped else 1)


def _take_slice(take: Callable[[slice], Any], rows: Rows) -> Any:
    if not isinstance(rows, slice):
        raise TypeError("`split_batch` takes slices, so this batch's samples must stay in order.")
    return take(rows)


def _checked(layout: Any) -> tuple[int, Take]:
    is_pair = isinstance(layout, tuple) and len(layout) == 2
    if is_pair and callable(layout[1]) and (is_count(layout[0]) or layout[0] == 0):
        return layout[0], functools.partial(_take_slice, layout[1])
    raise TypeError(
        "`split_batch(batch)` must return the number of samples and a function that takes a slice "
        "of them, such as `len(y), lambda rows: (x[:, rows], y[rows])`."
    )

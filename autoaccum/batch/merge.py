"""Joins batches into one batch, and the outputs of micro-batches into the output of theirs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoaccum._torch import replays_cuda_graphs
from autoaccum.batch.containers import (
    children,
    map_tensors,
    on_host,
    rebuilt,
    same,
    tensors_in,
)
from autoaccum.batch.layout import MISMATCH, Rows, cat, concatenated, have_rows, rows_of
from autoaccum.batch.split import Batch, BatchReader
from autoaccum.batch.text import may_be_packed, padded_alike
from autoaccum.memory.devices import Memory
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import bytes_of, uncounted

Shape = tuple[int, ...]
Path = tuple[Any, ...]  # The keys that lead to a value in nested containers.
# The shapes that outputs had in trial runs, by the number of samples. They show where the samples
# lie even if all micro-batches have as many as an RNN has layers.
Trials = Mapping[int, Mapping[Path, Shape]]

_WORTH_MOVING = 0.05  # The share of the memory from which outputs are blamed for an OOM.


def join_batches(reader: BatchReader, batches: Sequence[Batch], pad: bool = False) -> Batch | None:
    """One batch with all their samples, or None. With `pad`, text may differ in width."""
    if len(batches) == 1:
        return batches[0]
    if any(batch.refusal or batch.leaves or may_be_packed(batch.data) for batch in batches):
        return None
    parts, sizes = [batch.data for batch in batches], [batch.samples for batch in batches]
    is_known = reader.split_batch is None  # Then shapes show whether the join is right.
    with uncounted():
        try:
            if pad and is_known:
                parts = padded_alike(parts, reader.config)
            if all(batch.is_flat for batch in batches):
                return reader.read(_joined_flat(parts))
            whole = reader.read(concatenated(parts, sizes, None if is_known else same))
            return whole if whole.is_made_of(parts, sizes, values=not is_known) else None
        except MISMATCH:
            return None


def _joined_flat(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if any(type(part) is not type(first) or len(part) != len(first) for part in parts):
        raise TypeError("The batches have different fields.")
    if type(first) is dict:
        return {key: cat([part[key] for part in parts]) for key in first}
    return type(first)(map(cat, zip(*parts, strict=True)))


def joined(
    parts: Sequence[Any], sizes: Sequence[int] | None, trials: Trials | None = None, path: Path = ()
) -> Any:
    """Joins the outputs of micro-batches with `sizes` samples into the output of their batch.

    Tensors are joined along their samples, lists with an item per sample end to end, and other
    containers field by field. Tensors whose other dimensions differ come as a list of rows, and
    any other value as a list with an entry per part. Without `sizes`, lists hold fields, and
    samples lie along the first dimension.
    """
    first = parts[0]
    if isinstance(first, Tensor | np.ndarray):
        shapes = [tuple(part.shape) for part in parts]
        tried = {n: own[path] for n, own in (trials or {}).items() if path in own}
        axis = 0
        if sizes and len(parts) > 1:
            axis = _sample_axis([*shapes, *tried.values()], [*sizes, *tried])
        if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
            return [row for x in parts for row in (_moved_first(x, axis) if axis else x)]
        if isinstance(first, np.ndarray):
            return np.concatenate([np.atleast_1d(part) for part in parts], axis)
        return torch.cat([torch.atleast_1d(part) for part in parts], axis)
    if (fields := children(first)) is None:
        return None if first is None else list(parts)
    if isinstance(first, list) and not _are_fields(parts, sizes):
        return [item for part in parts for item in part]
    columns = zip(*([value for _, value in children(part) or ()] for part in parts), strict=True)
    keyed = zip(fields, columns, strict=True)
    return rebuilt(first, [joined(own, sizes, trials, (*path, key)) for (key, _), own in keyed])


def arrays_in(output: Any, samples: int, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The tensors and arrays that `joined` joins along an axis."""
    if isinstance(output, Tensor | np.ndarray):
        if not getattr(output, "is_nested", False):
            yield path, output
    elif not isinstance(output, list) or _are_fields([output], [samples]):
        for key, child in children(output) or ():
            yield from arrays_in(child, samples, (*path, key))


def shapes_in(output: Any, samples: int) -> dict[Path, Shape]:
    return {path: tuple(array.shape) for path, array in arrays_in(output, samples)}


def _moved_first(array: Any, axis: int) -> Any:
    return (np if isinstance(array, np.ndarray) else torch).moveaxis(array, axis, 0)


def _sample_axis(shapes: list[Shape], sizes: Sequence[int]) -> int:
    """Where the samples lie in tensors of these shapes. It raises if that is only a guess."""
    ndim = min(map(len, shapes))
    if ndim < 2:
        return 0
    extents = [[shape[axis] for shape in shapes] for axis in range(ndim)]
    matches = [axis for axis, extent in enumerate(extents) if extent == list(sizes)]
    has_whole_rows = all(rows % size == 0 for rows, size in zip(extents[0], sizes, strict=True))
    first_varies = len(set(extents[0])) > 1
    if matches and len(set(sizes)) > 1:  # Only the samples follow an uneven split.
        axis, sure = matches[0], len(matches) == 1 or matches[0] == 0
    elif 0 in matches:
        axis, sure = 0, True
    elif not matches and len(set(sizes)) > 1:  # Rows of tokens or boxes, or no samples at all.
        axis, sure = 0, first_varies or len(set(shapes)) == 1
    elif not matches:
        axis, sure = 0, ndim == 2 or has_whole_rows or first_varies
    elif ndim == 2 or first_varies:  # Such rows may have as many columns as there are samples.
        axis, sure = 0, ndim == 2 and first_varies
    else:
        axis, sure = matches[0], len(matches) == 1 and not has_whole_rows
    if not sure:
        raise ValueError(
            f"An output has the shape {shapes[0]} for {sizes[0]} samples, which does not show "
            "where they lie, so it cannot be joined. Return it with a row per sample: "
            "`output.movedim(dimension, 0).flatten(1)`."
        )
    return axis


def _are_fields(lists: Sequence[list[Any]], sizes: Sequence[int] | None) -> bool:
    """Whether each list holds tensors with a row per sample, such as feature maps."""
    if len(set(map(len, lists))) > 1 or not all(isinstance(i, Tensor) for x in lists for i in x):
        return False
    return sizes is None or all(
        (item.shape[:1] == (size,) and not (item.ndim == 3 and len(items) == size in (1, 3)))
        or (item.ndim > 2 and item.shape[1] == size != len(items))
        for items, size in zip(lists, sizes, strict=True)
        for item in items
    )


def own_rows(outputs: Any, rows: Rows, samples: int) -> Any:
    """Some samples' share of whatever in `outputs` has rows, or an item, for each of `samples`."""
    if isinstance(outputs, list) and len(outputs) == samples and not have_rows(outputs, samples):
        return outputs[rows] if isinstance(rows, slice) else [outputs[row] for row in rows]
    if (items := children(outputs)) is not None:
        return rebuilt(outputs, [own_rows(child, rows, samples) for _, child in items])
    shape = getattr(outputs, "shape", ())
    if not shape or shape[0] % samples:
        return outputs
    each = shape[0] // samples  # Several, where tokens were flattened.
    if isinstance(rows, slice):
        return outputs[rows.start * each : rows.stop * each]
    # Micro-batches that were grouped by length have different numbers of tokens for a sample.
    return rows_of(outputs, rows) if each == 1 else outputs


class Outputs:
    """Outputs that are on the host."""

    def __init__(self) -> None:
        self._parts: list[tuple[Any, int]] = []
        self.trials: dict[int, dict[Path, Shape]] = {}
        self.offloading = True  # Whether they are kept on the host.
        self._committed = 0  # How many of them belong to attempts that have succeeded.
        self._ended = 0  # How many belong to batches that have ended.

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, output: Any, samples: int) -> None:
        self._parts.append((output, samples))

    def end_batch(self, batch: Batch, cuts: Sequence[Rows]) -> None:
        """Gives the outputs of a batch's micro-batches, whose samples are `cuts`, its own layout:
        its order if they were regrouped, and one row if they are the documents of a packed one."""
        parts = self._parts[self._ended :]
        with uncounted() if self.offloading else contextlib.nullcontext():
            if parts and batch.lengths is not None:
                parts = _repacked(parts, [int(batch.lengths[rows].sum()) for rows in cuts])
            elif parts and not isinstance(cuts[0], slice):
                parts = _reordered(parts, cuts)
        self._parts[self._ended :] = parts
        self._ended = len(self._parts)

    def make_room(self, last_resort: bool) -> bool:
        """After an OOM, whether it has freed memory that may let the same plan fit."""
        return False

    def commit(self) -> None:
        self._committed = self._ended = len(self._parts)

    def drop(self) -> None:
        del self._parts[self._committed :]
        self._ended = self._committed

    def clear(self) -> None:
        self._parts, self._committed, self._ended = [], 0, 0

    def joined(self) -> Any:
        with uncounted():
            return self._join()

    def _join(self) -> Any:
        if not self._parts:
            return None
        parts, sizes = zip(*self._parts, strict=True)
        return joined(parts, sizes, self.trials)


class DeviceOutputs(Outputs):
    """Training's extra outputs, which stay on the device for as long as they fit."""

    def __init__(self, memory: Memory, offloading: bool) -> None:
        super().__init__()
        self.offloading = offloading
        self._memory = memory
        self._held_at_failure = 0
        self._all_from_device = True

    def add(self, output: Any, samples: int) -> None:
        self._all_from_device &= all(t.device == self._memory.device for t in tensors_in(output))
        super().add(
            on_host(output) if self.offloading else map_tensors(owning_its_memory, output), samples
        )

    def drop(self) -> None:
        self._held_at_failure = bytes_of(tensors_in(self._parts))
        super().drop()

    def make_room(self, last_resort: bool) -> bool:
        """Moves to the host if the outputs may be why the last attempt ran out of memory."""
        least = 0 if last_resort else _WORTH_MOVING * (self._memory.capacity() or 0)
        if self.offloading or self._held_at_failure <= least:
            return False
        self._offload()
        return True

    def joined(self) -> Any:
        if not self:
            return None
        if not self.offloading:
            return outlasting_oom(self._join, self._joined_on_host)
        outputs = self._joined_on_host()
        # Twice, since the caller may still hold them during the next step.
        fits = 2 * bytes_of(tensors_in(outputs)) <= (self._memory.available() or 0)
        if not (fits and self._all_from_device):
            return outputs
        device = self._memory.device
        return outlasting_oom(
            lambda: map_tensors(lambda tensor: tensor.to(device, copy=True), outputs),
            lambda: outputs,
        )

    def _offload(self) -> None:
        if not self.offloading:
            self.offloading = True
            self._parts = on_host(self._parts)

    def _joined_on_host(self) -> Any:
        self._offload()
        return super().joined()


def owning_its_memory(tensor: Tensor) -> Tensor:
    """`hidden[:, 0]` would keep all of `hidden` alive, and a CUDA graph overwrites its results."""
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    is_part = plain and tensor.untyped_storage().nbytes() > bytes_of([tensor])
    return tensor.clone() if is_part or replays_cuda_graphs(tensor.device) else tensor


def _reordered(parts: list[tuple[Any, int]], cuts: Sequence[Rows]) -> list[tuple[Any, int]]:
    if len(parts) != len(cuts):
        raise ValueError("Only some micro-batches gave outputs, so they have no order.")
    order = np.r_[tuple(cuts)].argsort().tolist()
    return [(own_rows(joined(*zip(*parts, strict=True)), order, len(order)), len(order))]


def _repacked(parts: list[tuple[Any, int]], tokens: list[int]) -> list[tuple[Any, int]]:
    outputs = [own for own, _ in parts]
    if len(outputs) == len(tokens) > 1:
        by_token = [_turned(own, (1, n)) for own, n in zip(outputs, tokens, strict=True)]
        outputs = [_turned(joined(by_token, tokens), (sum(tokens), 1))]
    return [(own, 1) for own in outputs]


def _turned(outputs: Any, shape: tuple[int, int]) -> Any:
    return map_tensors(lambda t: t.transpose(0, 1) if t.shape[:2] == shape else t, outputs)

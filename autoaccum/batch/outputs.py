"""Collects what micro-batches hand back, so that only successful attempts' outputs count."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoaccum.batch.containers import children, joined, map_tensors, on_host, rebuilt, tensors_in
from autoaccum.batch.layout import Rows, rows_of
from autoaccum.internals.modes import replays_cuda_graphs
from autoaccum.memory.base import Memory
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import bytes_of, uncounted

_WORTH_MOVING = 0.05  # The share of the memory from which outputs are blamed for an OOM.


class Outputs:
    """Outputs that are on the host."""

    def __init__(self) -> None:
        self._parts: list[tuple[Any, int]] = []
        self.offloading = True  # Whether they are kept on the host.
        self._committed = 0  # How many of them belong to finished batches.

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, output: Any, samples: int) -> None:
        self._parts.append((output, samples))

    def restore_order(self, cuts: Sequence[Rows], check: Callable[[Any, int], None] | None) -> None:
        """Joins the attempt's outputs in their batch's order, given each micro-batch's samples.

        `check(outputs, samples)` raises if a micro-batch's outputs are not as expected.
        """
        parts, order = self._parts[self._committed :], np.r_[tuple(cuts)].argsort().tolist()
        if not parts:
            return
        if len(parts) != len(cuts):
            raise ValueError("Only some micro-batches gave outputs, so they have no order.")
        if check:
            for part in parts:
                check(*part)
        with uncounted() if self.offloading else contextlib.nullcontext():
            outputs = [own for own, _ in parts]
            output = _reordered(joined(outputs, [samples for _, samples in parts]), order)
        self._parts[self._committed :] = [(output, len(order))]

    def repack(self, lengths: list[int]) -> None:
        """Joins the attempt's outputs into one row again, given each micro-batch's tokens."""
        parts = [outputs for outputs, _ in self._parts[self._committed :]]
        if len(parts) == len(lengths) > 1:
            with uncounted() if self.offloading else contextlib.nullcontext():
                by_token = [_turned(own, (1, n)) for own, n in zip(parts, lengths, strict=True)]
                parts = [_turned(joined(by_token, lengths), (sum(lengths), 1))]
        self._parts[self._committed :] = [(outputs, 1) for outputs in parts]

    def make_room(self, last_resort: bool) -> bool:
        """After an OOM, whether it has freed memory that may let the same plan fit."""
        return False

    def join_early(self) -> None:
        """Joins a call's only batch while an error can still be heard."""
        if len(self._parts) > 1:
            with uncounted() if self.offloading else contextlib.nullcontext():
                self._parts = [(self._join(), sum(samples for _, samples in self._parts))]

    def commit(self) -> None:
        self._committed = len(self._parts)

    def drop(self) -> None:
        del self._parts[self._committed :]

    def clear(self) -> None:
        self._parts, self._committed = [], 0

    def joined(self) -> Any:
        with uncounted():
            return self._join()

    def _join(self) -> Any:
        return joined(*zip(*self._parts, strict=True)) if self._parts else None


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


def _reordered(value: Any, order: list[int]) -> Any:
    """Whatever has a row or an item for each sample. The rest has one for each micro-batch."""
    if isinstance(value, Tensor | np.ndarray):
        return rows_of(value, order) if len(value) == len(order) else value
    if (items := children(value)) is None:
        return value
    are_fields = all(getattr(item, "shape", ())[:1] == (len(order),) for _, item in items)
    if isinstance(value, list) and len(value) == len(order) and not are_fields:
        return [value[index] for index in order]
    return rebuilt(value, [_reordered(item, order) for _, item in items])


def _turned(outputs: Any, shape: tuple[int, int]) -> Any:
    return map_tensors(lambda t: t.transpose(0, 1) if t.shape[:2] == shape else t, outputs)

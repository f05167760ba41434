"""Collects what micro-batches hand back, so that only successful attempts' outputs count."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoaccum.batch.containers import joined, map_tensors, on_host, tensors_in
from autoaccum.batch.layout import Layout, Rows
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

    def restore_order(self, cuts: Sequence[Rows]) -> None:
        """Puts the attempt's outputs in their batch's order, given each micro-batch's samples."""
        order = np.r_[tuple(cuts)]
        if len(self._parts) > self._committed:
            output = joined(*zip(*self._parts[self._committed :], strict=True))
            samples, take = Layout().read(output)
            if samples != len(order):
                raise ValueError("Outputs need a row per sample to be put back in order.")
            self._parts[self._committed :] = [(take(order.argsort().tolist()), samples)]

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

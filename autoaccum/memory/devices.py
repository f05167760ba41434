"""One small class per kind of device: how much memory it has, and how to limit and free it."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn

from autoaccum.memory import host
from autoaccum.memory.base import Memory, Residents, Usage
from autoaccum.memory.cuda import CudaMemory
from autoaccum.memory.sizes import Size
from autoaccum.memory.tracker import Tracker, active_trackers


class CpuMemory(Memory):
    # Linux kills instead of raising, and the probe does not see the kernels' scratch space.
    _SAFE_SHARE_OF_RAM = 0.75

    def __init__(self, device: torch.device, limit: Size | None = None) -> None:
        super().__init__(device, limit)
        self._tracker = None if self.limit is None else Tracker(limit=self.limit)

    def total(self) -> int:
        return host.total_ram()

    def capacity(self) -> int:
        return int(min([self.total(), *(tracker.limit for tracker in self._trackers())]))

    def available(self) -> int:
        ram = host.available_ram() * self._SAFE_SHARE_OF_RAM
        return int(min([ram, *(tracker.limit - tracker.live for tracker in self._trackers())]))

    def usage(self) -> Usage:
        if trackers := self._trackers():
            return Usage(trackers[-1].peak, allocated=trackers[-1].live)
        return Usage(None)

    @property
    def peak(self) -> int | None:
        trackers = self._trackers()
        return trackers[-1].peak if trackers else host.peak_ram()

    def _trackers(self) -> list[Tracker]:
        return [*active_trackers(), self._tracker] if self._tracker else active_trackers()

    def _enforce(self, residents: Residents) -> Tracker:
        assert self._tracker is not None
        self._tracker.peak = 0
        self._tracker.adopt(residents())
        return self._tracker


class MpsMemory(Memory):
    # torch cannot read the fraction back, so nested limits are remembered here.
    _fractions: ClassVar[list[float]] = []

    def total(self) -> int:
        return torch.mps.recommended_max_memory()

    def available(self) -> int:
        allowed = min([1.0, *self._fractions]) * self.total()
        return int(allowed - torch.mps.current_allocated_memory())

    def usage(self) -> Usage:
        return Usage(torch.mps.driver_allocated_memory())

    @contextlib.contextmanager
    def _enforce(self, residents: Residents) -> Iterator[None]:
        assert self.limit is not None
        default = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", 1.7))
        self._fractions.append(min([2.0, self.limit / self.total(), *self._fractions]))
        try:
            torch.mps.set_per_process_memory_fraction(self._fractions[-1])
            yield
        finally:
            self._fractions.pop()
            torch.mps.set_per_process_memory_fraction(min(self._fractions, default=default))


def memory_of(device: torch.device, limit: Size | None = None) -> Memory:
    kinds = {"cpu": CpuMemory, "cuda": CudaMemory, "mps": MpsMemory}
    return kinds.get(device.type, Memory)(device, limit)


def device_of(model: nn.Module) -> torch.device:
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def resident_tensors(
    model: nn.Module, optimizers: Iterable[torch.optim.Optimizer] = ()
) -> Iterator[Tensor]:
    """What stays on the device between steps: weights, buffers, gradients, optimizer state."""
    for parameter in model.parameters():
        yield parameter
        if parameter.grad is not None:
            yield parameter.grad
    yield from model.buffers()
    for optimizer in optimizers:
        for state in optimizer.state.values():
            yield from (value for value in state.values() if isinstance(value, Tensor))


@contextlib.contextmanager
def memory_limit(size: Size, model: nn.Module) -> Iterator[Memory]:
    """Makes the code inside run out of memory past `size` on the model's device.

    The limit covers the model's weights and gradients too. The object that it yields has `limit`
    and `peak`, both in bytes.
    """
    memory = memory_of(device_of(model), size)
    with memory.limited(lambda: resident_tensors(model)):
        yield memory

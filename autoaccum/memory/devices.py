"""One small class per kind of device: how much memory it has, and how to limit and free it."""

import contextlib
import gc
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from autoaccum.memory import host, nvml
from autoaccum.memory.sizes import Size, format_size, parse_size
from autoaccum.memory.tracker import Tracker, active_trackers

Residents = Callable[[], Iterable[Tensor]]


class Usage(NamedTuple):
    peak: int | None
    flushes: int = 0  # How often the allocator has had to empty its cache to satisfy a request.


class Memory:
    """A device that we can neither read nor limit. The retry still works on it."""

    def __init__(self, device: torch.device, limit: Size | None = None) -> None:
        self.device = device
        self.name = device.type.upper()
        self.limit = None if limit is None else parse_size(limit, self.total())

    def total(self) -> int:
        raise ValueError(
            f"memory_limit works on CUDA, MPS and the CPU, not on {self.device}. Leave it out."
        )

    def capacity(self) -> int | None:
        """The limit, or else the size of the device."""
        return None if type(self) is Memory else self.limit or self.total()

    def available(self) -> int | None:
        """An upper bound on what can still be allocated."""
        return None

    def usage(self) -> Usage:
        return Usage(None)

    @property
    def peak(self) -> int | None:
        return self.usage().peak

    def limited(self, residents: Residents) -> contextlib.AbstractContextManager[object]:
        """Enforces the limit, if any. `residents` lists the tensors that exist already."""
        return contextlib.nullcontext() if self.limit is None else self._enforce(residents)

    def free(self) -> None:
        gc.collect()
        backend = getattr(torch, self.device.type, None)
        if backend is not None and hasattr(backend, "empty_cache"):
            backend.empty_cache()

    def describe(self) -> str:
        capacity, available = self.capacity(), self.available()
        if capacity is None or available is None:
            return f"The memory of {self.device} cannot be read."
        size = "has a memory limit of" if self.limit else "has"
        return (
            f"{self.device} {size} {format_size(capacity)}, of which "
            f"{format_size(max(available, 0))} is free for a step."
        )

    def _enforce(self, residents: Residents) -> contextlib.AbstractContextManager[object]:
        raise NotImplementedError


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
        trackers = self._trackers()
        return Usage(trackers[-1].peak if trackers else host.peak_ram())

    def _trackers(self) -> list[Tracker]:
        return active_trackers() + ([self._tracker] if self._tracker else [])

    def _enforce(self, residents: Residents) -> Tracker:
        assert self._tracker is not None
        self._tracker.peak = 0
        self._tracker.adopt(residents())
        return self._tracker


class CudaMemory(Memory):
    def total(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def available(self) -> int:
        allocated = torch.cuda.memory_allocated(self.device)
        cached = torch.cuda.memory_reserved(self.device) - allocated
        allowed = torch.cuda.get_per_process_memory_fraction(self.device) * self.total()
        return int(min(nvml.free_bytes(self.device) + cached, allowed - allocated))

    def usage(self) -> Usage:
        # The peak is never reset, since that would wipe the user's own.
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        return Usage(stats["allocated_bytes"]["all"]["peak"], stats["num_alloc_retries"])

    def free(self) -> None:
        torch.cuda.synchronize(self.device)  # Raises if the error has cost us the context.
        super().free()

    @contextlib.contextmanager
    def _enforce(self, residents: Residents) -> Iterator[None]:
        assert self.limit is not None
        before = torch.cuda.get_per_process_memory_fraction(self.device)
        if torch.cuda.memory_reserved(self.device) > self.limit:
            torch.cuda.empty_cache()  # The fraction does not apply to blocks already cached.
        fraction = min(before, self.limit / self.total())
        torch.cuda.set_per_process_memory_fraction(fraction, self.device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self.device)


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

"""A CUDA card's memory, as torch's caching allocator and the driver see it."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autoaccum.memory import host, nvml
from autoaccum.memory.base import Memory, Residents, Usage
from autoaccum.memory.segments import expandable_segments

_MIB = 2**20
_SEGMENT = 20 * _MIB  # The allocator takes memory from the driver in steps of up to this size.
_LOST_TO_ROUNDING = 16 * _MIB
_LEAST_TO_EXPAND = 1024 * _MIB  # Below, pages of 20 MiB waste more than fixed segments do.
_FOR_NCCL = 512 * _MIB


class CudaMemory(Memory):
    _segments: weakref.finalize | None = None
    _reserved_before = 0  # The most that torch has held at a collective.
    _reserved_at_check = 0

    def total(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def capacity(self) -> int:
        return round(min(self.limit or math.inf, self._fraction() * self.total()))

    def available(self) -> int:
        # With unified memory the driver counts the page cache as used, though it gives way.
        unified = torch.cuda.get_device_properties(self.device).is_integrated
        with torch.cuda.device(self.device):
            return self._allocatable(
                host.available_ram() if unified else nvml.free_bytes(self.device)
            )

    def usable(self) -> int:
        return self.available() - _LOST_TO_ROUNDING

    def usage(self) -> Usage:
        stats = self._stats()
        allocated = stats["allocated_bytes"]["all"]
        return Usage(allocated["peak"], allocated["current"])

    def free(self) -> None:
        torch.cuda.synchronize(self.device)  # Raises if the error has cost us the context.
        super().free()
        self._reserved_before = 0

    def prevent_fragmentation(self) -> None:
        if self._segments is None and self.capacity() >= _LEAST_TO_EXPAND:
            stack = contextlib.ExitStack()
            stack.enter_context(expandable_segments(self.device))
            self._segments = weakref.finalize(self, stack.close)
            self._segments.atexit = False

    def restore_settings(self) -> None:
        if self._segments is not None:
            self._segments()
            self._segments = None

    def require_unfragmented(self, blocks: Callable[[], list[int]], always: bool) -> None:
        reserved, before = self._current("reserved_bytes"), self._reserved_at_check
        self._reserved_at_check = reserved
        if not always and reserved <= before:
            return
        cached = reserved - self._current("allocated_bytes")
        sizes, free = blocks(), self._allocatable(self._free_in_driver())
        rounded = sum(sizes) * 1.25 + _SEGMENT
        if sum(sizes) <= free < rounded + cached:  # Only the allocator can tell.
            held = [torch.empty(size, dtype=torch.uint8, device=self.device) for size in sizes]
            del held

    def leave_room(self, always: bool = False) -> None:
        # NCCL allocates when a collective is first used, so steady steps keep their cache.
        reserved = self._current("reserved_bytes")
        if always or reserved > self._reserved_before:
            self._reserved_before = max(reserved, self._reserved_before)
            if self._free_in_driver() < _FOR_NCCL:
                torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _enforce(self, residents: Residents) -> Iterator[None]:
        assert self.limit is not None
        before = self._fraction()
        if self._current("reserved_bytes") > self.limit:
            torch.cuda.empty_cache()  # The fraction does not apply to blocks already cached.
        try:
            self._set_fraction(min(before, self.limit / self.total()))
            yield
        finally:
            self._set_fraction(before)

    def _allocatable(self, free_in_driver: int) -> int:
        allowed = min(
            free_in_driver + self._current("reserved_bytes"), self._fraction() * self.total()
        )
        return int(allowed - self._current("allocated_bytes"))

    def _stats(self) -> dict[str, Any]:
        return torch.cuda.memory_stats_as_nested_dict(self.device)

    def _current(self, statistic: str) -> int:
        return self._stats()[statistic]["all"]["current"]

    # Some of torch's versions leave the card that these ask about as the current device.

    def _free_in_driver(self) -> int:
        with torch.cuda.device(self.device):
            return torch.cuda.mem_get_info(self.device)[0]

    def _fraction(self) -> float:
        with torch.cuda.device(self.device):
            # cudaMallocAsync answers with a huge number until a fraction has been set.
            return min(1.0, torch.cuda.get_per_process_memory_fraction(self.device))

    def _set_fraction(self, fraction: float) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.set_per_process_memory_fraction(fraction, self.device)

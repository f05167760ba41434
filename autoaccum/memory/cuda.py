"""A CUDA card's memory, as torch's caching allocator and the driver see it."""

import contextlib
import logging
import math
import os
import platform
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autoaccum.memory.devices import Memory, Residents, Usage, available_ram
from autoaccum.memory.oom import recognise

_MIB = 2**20
_SEGMENT = 20 * _MIB  # The allocator takes memory from the driver in steps of up to this size.
_LOST_TO_ROUNDING = 16 * _MIB
_LEAST_TO_EXPAND = 1024 * _MIB  # Below, pages of 20 MiB waste more than fixed segments do.
_FOR_NCCL = 512 * _MIB

# For each card, the user's own fraction and then the limits in force. Two threads end theirs in
# any order.
_fractions: dict[torch.device, list[float]] = {}
_fractions_lock = threading.Lock()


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
            return self._allocatable(available_ram() if unified else free_bytes(self.device))

    def usable(self) -> int:
        gaps = min(self._current("inactive_split_bytes"), 2 * _SEGMENT)  # Beside lasting tensors.
        return self.available() - max(gaps, _LOST_TO_ROUNDING)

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
        if self._current("reserved_bytes") > self.limit:
            torch.cuda.empty_cache()  # The fraction does not apply to blocks already cached.
        own, fractions = self.limit / self.total(), _fractions.setdefault(self.device, [])
        with _fractions_lock:
            fractions[:] = [*(fractions or [self._fraction()]), own]
            self._set_fraction(min(fractions))
        try:
            yield
        finally:
            with _fractions_lock:
                fractions.remove(own)
                self._set_fraction(min(fractions))
                if len(fractions) == 1:
                    fractions.clear()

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


def free_bytes(device: torch.device) -> int:
    """NVML's figure for the card behind `device`, or CUDA's where NVML has none."""
    card = torch.cuda.get_device_properties(device)
    free = _free_by_uuid(str(card.uuid), card.total_memory)
    return torch.cuda.mem_get_info(device)[0] if free is None else free


def _free_by_uuid(uuid: str, total: int) -> int | None:
    # By UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER.
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        for prefix in ("GPU-", "MIG-"):
            try:
                handle = pynvml.nvmlDeviceGetHandleByUUID(prefix + uuid)
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            except pynvml.NVMLError:
                continue
            # Another total means that this is the parent card of a MIG instance.
            if math.isclose(memory.total, total, rel_tol=0.15):
                return int(memory.free)
        return None
    finally:
        pynvml.nvmlShutdown()


logger = logging.getLogger("autoaccum")

_ON, _OFF = "expandable_segments:True", "expandable_segments:False"
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")

_holders: set[object] = set()  # The setting is the process's, so it lasts until the last leaves.


@contextlib.contextmanager
def expandable_segments(device: torch.device) -> Iterator[None]:
    """Does nothing where the user has configured the allocator, or the driver cannot do it."""
    if not _holders and not (_may_choose() and _switch_on(device)):
        yield
        return
    _holders.add(holder := object())
    try:
        yield
    finally:
        _holders.remove(holder)
        if not _holders and _settings() == _ON:
            _switch_off()


def _may_choose() -> bool:
    supported = sys.platform == "linux" and "microsoft" not in platform.release().lower()
    # Before 2.10, `torch.cuda.MemPool` refuses to work beside them.
    if torch.__version__ < "2.10" or not hasattr(torch._C, "_accelerator_setAllocatorSettings"):
        return False
    native = torch.cuda.get_allocator_backend() == "native" and not torch.version.hip
    return supported and native and not (any(map(os.environ.get, _VARIABLES)) or _settings())


def _switch_on(device: torch.device) -> bool:
    torch.cuda.empty_cache()  # Cached segments of the fixed kind would be used first.
    _configure(_ON)
    try:
        # A new stream needs a new segment, which a virtual GPU's driver may refuse to map.
        with torch.cuda.stream(torch.cuda.Stream(device)):
            torch.empty(1, device=device)
    except RuntimeError as error:
        if not recognise(error):
            _switch_off()
            return False
    torch.cuda.empty_cache()
    logger.info("Memory is tight, so CUDA's expandable segments are on for this run")
    return True


def _switch_off() -> None:
    _configure(_OFF)
    _configure("")  # Changes nothing, but reads back as "not configured".


def _settings() -> str:
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        return torch._C._accelerator_getAllocatorSettings()
    return torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]


def _configure(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)

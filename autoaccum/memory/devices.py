"""One small class per kind of device: how much memory it has, and how to limit and free it."""

import contextlib
import ctypes
import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from autoaccum.memory.oom import drop_abandoned_backward
from autoaccum.memory.tracker import Tracker, active_trackers
from autoaccum.types import Size, format_size, parse_size

if sys.platform != "win32":
    import resource

Residents = Callable[[], Iterable[Tensor]]


class Usage(NamedTuple):
    peak: int | None
    allocated: int | None = None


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

    def usable(self) -> int | None:
        """What a plan may count on: `available`, less what the allocator loses to rounding."""
        return self.available()

    def usage(self) -> Usage:
        return Usage(None)

    @property
    def peak(self) -> int | None:
        return self.usage().peak

    def limited(self, residents: Residents) -> contextlib.AbstractContextManager[object]:
        """Enforces the limit, if any. `residents` lists the tensors that exist already."""
        return contextlib.nullcontext() if self.limit is None else self._enforce(residents)

    def free(self) -> None:
        drop_abandoned_backward()
        gc.collect()
        self.empty_cache()

    def empty_cache(self) -> None:
        backend = getattr(torch, self.device.type, None)
        if backend is not None and hasattr(backend, "empty_cache"):
            backend.empty_cache()

    def prevent_fragmentation(self) -> None:
        """Sets the allocator up for tight memory, until `restore_settings` or this object's end."""

    def restore_settings(self) -> None:
        """Undoes `prevent_fragmentation`."""

    def require_unfragmented(self, blocks: Callable[[], list[int]], always: bool) -> None:
        """Runs out of memory if there are bytes enough for these blocks, but only in gaps.

        Unless `always`, it looks only when the cache has grown.
        """

    def leave_room(self, always: bool = False) -> None:
        """Comes before a collective, which allocates outside torch and cannot empty its cache."""

    def describe(self) -> str:
        capacity, available = self.capacity(), self.available()
        if capacity is None or available is None:
            return f"The memory of {self.device} cannot be read."
        size = "has a memory limit of" if capacity < self.total() else "has"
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
        return total_ram()

    def capacity(self) -> int:
        return int(min([self.total(), *(tracker.limit for tracker in self._trackers())]))

    def available(self) -> int:
        ram = available_ram() * self._SAFE_SHARE_OF_RAM
        return int(min([ram, *(tracker.limit - tracker.live for tracker in self._trackers())]))

    def usage(self) -> Usage:
        if trackers := self._trackers():
            return Usage(trackers[-1].peak, allocated=trackers[-1].live)
        return Usage(None)

    @property
    def peak(self) -> int | None:
        trackers = self._trackers()
        return trackers[-1].peak if trackers else peak_ram()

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


# The host's RAM, container limits included.

_PROC = Path("/proc")
_CGROUP = Path("/sys/fs/cgroup")
_UNKNOWN = 2**62


def total_ram() -> int:
    total = _UNKNOWN
    if sys.platform != "win32":
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([total, *(limit for limit, _ in _cgroups())])


def available_ram() -> int:
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # glibc keeps freed activations, which would look taken.
    kibibytes = _numbers(_PROC / "meminfo").get("MemAvailable:")
    available = total_ram() if kibibytes is None else kibibytes * 1024
    return min([available, *(limit - used for limit, used in _cgroups())])


def peak_ram() -> int | None:
    """The most that this process has held since it started."""
    if sys.platform == "win32":
        return None
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _numbers(path: Path) -> dict[str, int]:
    try:
        rows = [line.split() for line in path.read_text().splitlines()]
    except OSError:
        return {}
    return {row[0]: int(row[1]) for row in rows}


def _cgroups() -> list[tuple[int, int]]:
    """The limit of each control group around this process, and what it cannot reclaim."""
    try:
        entries = [line.split(":", 2) for line in (_PROC / "self/cgroup").read_text().splitlines()]
    except OSError:
        return []
    found = []
    for _, controllers, path in entries:
        if not controllers:
            root, limit, usage, cache = _CGROUP, "max", "current", "inactive_file"
        elif "memory" in controllers.split(","):
            root, limit, usage = _CGROUP / "memory", "limit_in_bytes", "usage_in_bytes"
            cache = "total_inactive_file"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / part for part in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                used = int((folder / f"memory.{usage}").read_text())
                used -= _numbers(folder / "memory.stat").get(cache, 0)
                found.append((int((folder / f"memory.{limit}").read_text()), used))
    return found

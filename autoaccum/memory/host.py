"""Reads the host's RAM, container limits included."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

if sys.platform != "win32":
    import resource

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

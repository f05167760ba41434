"""What a test can read from the emulated card, and do to it, from inside the process."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator

# In the order of Counter in native/card.h.
COUNTERS = (
    *("launches", "copies", "syncs", "operators", "collectives"),
    *("host_to_device", "device_to_host", "pageable_copies"),
    *("mallocs", "frees", "memory_queries", "nvml_inits"),
)


def is_active() -> bool:
    """Whether this process runs on the emulator."""
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "emulator_count")


def counts() -> dict[str, int]:
    """Totals over all threads and cards since this process started."""
    return {name: _library().emulator_count(index) for index, name in enumerate(COUNTERS)}


@contextlib.contextmanager
def other_process(mib: float, device: int = 0) -> Iterator[None]:
    """Takes memory from a card, as CUDA and NVML see it, down to none free."""
    size = int(mib * 2**20)
    if not _library().emulator_add_other_memory(device, size):
        raise ValueError(f"There is no emulated device {device}.")
    try:
        yield
    finally:
        _library().emulator_add_other_memory(device, -size)


@contextlib.contextmanager
def memory_only() -> Iterator[None]:
    """Switches off the values of large tensors, in all threads. What they hold stays garbage."""
    before = _library().emulator_set_memory_only(True)
    try:
        yield
    finally:
        _library().emulator_set_memory_only(before)


def is_memory_only() -> bool:
    """Whether this process runs on the emulator, with the values of large tensors switched off."""
    if not is_active():
        return False
    before = _library().emulator_set_memory_only(True)
    _library().emulator_set_memory_only(before)
    return bool(before)


@functools.cache
def _library() -> ctypes.CDLL:
    if not is_active():
        raise RuntimeError(
            "This process is not on the emulated GPU. Start it with `python -m tests.emulator`, "
            "or mark the test `emulated`."
        )
    library = ctypes.CDLL(None)
    library.emulator_count.restype = ctypes.c_long
    library.emulator_add_other_memory.argtypes = ctypes.c_int, ctypes.c_int64
    library.emulator_add_other_memory.restype = ctypes.c_bool
    library.emulator_set_memory_only.restype = ctypes.c_bool
    return library

"""What the library asks of a device's memory."""

import contextlib
import gc
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from autoaccum.memory.oom import drop_abandoned_backward
from autoaccum.memory.sizes import Size, format_size, parse_size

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

"""Chooses where the float32 sums of half-precision gradients live."""

import logging
import os
from collections.abc import Callable

import torch

from autoaccum.memory import host
from autoaccum.memory.sizes import format_size
from autoaccum.model.tracked import TrackedModel

logger = logging.getLogger("autoaccum")

HOST = torch.device("cpu")  # Told by identity from the device of a model on the CPU.

_MARGIN = 2


class Placement:
    """The device only where there is clearly room, since a fixed split is never retried."""

    def __init__(self, space: TrackedModel, reserve: Callable[[torch.device], int]) -> None:
        self._space, self._reserve = space, reserve
        self.rise: float | None = None  # What the running batch is expected to take.
        self.ran_out = False
        self.took_device = False  # Whether this attempt has run beside sums.

    def fits_on_device(self, size: int, rise: float | None) -> bool:
        if rise is None or self.ran_out:
            return False
        space = self._space
        return _MARGIN * (size + rise) <= (space.memory.usable() or 0) - self._reserve(space.device)

    def choose(self, size: int) -> torch.device | None:
        """The place for `size` bytes, after a backward pass. None if there is none."""
        space, rise = self._space, self.rise
        peak, _, allocated = space.memory.usage()
        if rise is None and peak is not None and allocated is not None:
            rise = peak - allocated  # No pass so far has taken more.
        if self.fits_on_device(size, rise):
            self.took_device = True
            return space.device
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", space.peers.size))
        if _MARGIN * size * neighbours <= host.available_ram():
            return HOST
        if "sums" not in space.warned:
            space.warned.add("sums")
            logger.warning(
                "Neither the device nor the host has %s to spare for float32 sums, so gradients "
                "add up in half precision. Use fewer micro-batches, or free some memory.",
                format_size(size),
            )
        return None

"""Chooses where the float32 sums of half-precision gradients live."""

import logging
import os

import torch

from autoaccum.memory import host
from autoaccum.memory.sizes import format_size
from autoaccum.planning.budget import Budget

logger = logging.getLogger("autoaccum")

HOST = torch.device("cpu")  # Told by identity from the device of a model on the CPU.

_MARGIN = 2


class Placement:
    """The device only where there is clearly room, since a fixed split is never retried."""

    def __init__(self, budget: Budget, ranks: int) -> None:
        self._budget, self._ranks, self._has_warned = budget, ranks, False
        self.rise: float | None = None  # What the running batch is expected to take.
        self.ran_out = False
        self.took_device = False  # Whether this attempt has run beside sums.

    def fits_on_device(self, size: int, rise: float | None) -> bool:
        if rise is None or self.ran_out:
            return False
        budget = self._budget
        return _MARGIN * (size + rise) <= (budget.memory.usable() or 0) - budget.for_optimizers(
            budget.device
        )

    def choose(self, size: int) -> torch.device | None:
        """The place for `size` bytes, after a backward pass. None if there is none."""
        budget, rise = self._budget, self.rise
        peak, allocated = budget.memory.usage()
        if rise is None and peak is not None and allocated is not None:
            rise = peak - allocated  # No pass so far has taken more.
        if self.fits_on_device(size, rise):
            self.took_device = True
            return budget.device
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", self._ranks))
        if _MARGIN * size * neighbours <= host.available_ram():
            return HOST
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Neither the device nor the host has %s to spare for float32 sums, so gradients "
                "add up in half precision. Use fewer micro-batches, or free some memory.",
                format_size(size),
            )
        return None

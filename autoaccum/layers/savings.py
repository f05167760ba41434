"""Ways to save memory on a sample that does not fit by itself, as levels from the cheapest up: lazy
rows along its positions, activation checkpointing and offloading."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import nn

from autoaccum._torch import uncompiled
from autoaccum.layers.checkpointing import Offload, TakeSnapshot, on_device, recomputing

# Stored states hold these levels. Each includes those before it, and those up to ALL_BLOCKS add an
# eighth of the blocks each.
LAZY_ROWS, ALL_BLOCKS, OFFLOAD = 1, 9, 10

# Beside checkpointed blocks only the head and the loss are lazy, so many chunks cost little time.
_CHUNKS, _CHUNKS_BESIDE_BLOCKS = 16, 64


class Saving(NamedTuple):
    is_lazy: bool = False
    blocks: tuple[nn.Module, ...] = ()  # The first, since the later ones' memory is free by then.
    of_blocks: int = 0
    offloads: bool = False

    @classmethod
    def at(cls, level: int, is_lazy: bool, blocks: list[nn.Module], can_offload: bool) -> "Saving":
        count = math.ceil(len(blocks) * min(max(level - LAZY_ROWS, 0), 8) / 8)
        offloads = can_offload and level >= OFFLOAD
        return cls(is_lazy and level >= LAZY_ROWS, tuple(blocks[:count]), len(blocks), offloads)

    @property
    def chunks(self) -> int:
        return _CHUNKS_BESIDE_BLOCKS if self.blocks else _CHUNKS

    def __str__(self) -> str:
        count = len(self.blocks)
        which = f"{count} of {self.of_blocks}" if count < self.of_blocks else f"all {count}"
        ways = {
            "computing large tensors in chunks": self.is_lazy,
            f"recomputing {which} blocks": count,
            "offloading activations to the host": self.offloads,
        }
        return " and ".join(text for text, is_used in ways.items() if is_used)

    @contextlib.contextmanager
    def applied(
        self, model: nn.Module, snapshot: TakeSnapshot, host_room: Callable[[], float]
    ) -> Iterator[None]:
        """All but the lazy rows, which start anew for each micro-batch.

        `CannotSave` is raised where a block turns out not to allow it.
        """
        with contextlib.ExitStack() as stack:
            stack.enter_context(uncompiled())  # Snapshots and lazy tensors cannot be traced.
            keep = on_device
            if self.offloads:
                offload = Offload(host_room())
                keep = offload.keep
                stack.enter_context(offload.saving())
            if self.blocks:
                stack.enter_context(recomputing(model, [*self.blocks], snapshot, keep))
            yield

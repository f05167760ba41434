"""Ways to save memory that no cut does, as levels from the cheapest up: a chunked head, activation
checkpointing and offloading."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from torch import nn

from autoaccum._torch import uncompiled
from autoaccum.layers.checkpointing import CannotSave, Offload, TakeSnapshot, on_device, recomputing
from autoaccum.layers.head import in_chunks

# Stored states hold these levels, so a new way goes at the end. Each includes the head's, and those
# up to ALL_BLOCKS add an eighth of the blocks each.
HEAD, ALL_BLOCKS, NESTED, OFFLOAD, NESTED_OFFLOAD = 1, 9, 10, 11, 12


class Saving(NamedTuple):
    head: nn.Linear | None = None  # Whose loss is taken in chunks.
    blocks: tuple[nn.Module, ...] = ()  # The first, since the later ones' memory is free by then.
    of_blocks: int = 0
    group: int = 1  # Of so many blocks, one keeps its input.
    offloads: bool = False

    @classmethod
    def at(
        cls, level: int, head: nn.Linear | None, blocks: list[nn.Module], can_offload: bool
    ) -> "Saving":
        count = math.ceil(len(blocks) * min(max(level - HEAD, 0), 8) / 8)
        offloads = can_offload and level >= OFFLOAD
        is_nested = level >= NESTED and not (offloads and level == OFFLOAD) and count > 2
        group = max(2, round(math.sqrt(count) / 1.5)) if is_nested else 1
        return cls(head if level else None, tuple(blocks[:count]), len(blocks), group, offloads)

    def __str__(self) -> str:
        count = len(self.blocks)
        which = f"{count} of {self.of_blocks}" if count < self.of_blocks else f"all {count}"
        nested = f" in nested groups of {self.group}" * (self.group > 1)
        ways = {
            "taking the head and its loss in chunks": self.head is not None,
            f"recomputing {which} blocks{nested}": count,
            "offloading activations to the host": self.offloads,
        }
        return " and ".join(text for text, is_used in ways.items() if is_used)

    @contextlib.contextmanager
    def applied(
        self,
        model: nn.Module,
        snapshot: TakeSnapshot,
        host_room: Callable[[], float],
    ) -> Iterator[None]:
        """`CannotSave` is raised where a head or a block turns out not to allow it."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(uncompiled())  # Snapshots and placeholders cannot be traced.
            keep = on_device
            if self.offloads:
                offload = Offload(host_room())
                keep = offload.keep
                stack.enter_context(offload.saving())
            if self.blocks:
                stack.enter_context(recomputing(model, [*self.blocks], self.group, snapshot, keep))
            if self.head is not None:
                stack.enter_context(in_chunks(self.head, partial(CannotSave, self.head)))
            yield

"""The memory that steps may use: the model's cards, less what its optimizers will need."""

import contextlib
import os
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from autoaccum.memory import host
from autoaccum.memory.devices import memory_of, resident_tensors
from autoaccum.memory.sizes import Size
from autoaccum.planning.optimizers import missing_state_bytes, step_blocks

_SHARE_OF_HOST = 0.5
_NOTHING = contextlib.nullcontext()


class Budget:
    """`devices` are all that the model lies on. Batches and the limit go to the first."""

    def __init__(
        self,
        module: nn.Module,
        devices: list[torch.device],
        optimizers: list[Optimizer],
        limit: Size | None,
    ) -> None:
        self.device, self.devices, self.optimizers = devices[0], devices, optimizers
        self.memory = memory_of(self.device, limit)
        others = (other for other in devices[1:] if other.type == self.device.type)
        self.cards = [self.memory, *map(memory_of, others)]
        self.residents = partial(resident_tensors, module, optimizers)
        self._host_room: float | None = None

    def limited(self) -> contextlib.AbstractContextManager[object]:
        return _NOTHING if self.memory.limit is None else self.memory.limited(self.residents)

    def for_optimizers(self, device: torch.device) -> int:
        """The bytes of state that they have yet to create."""
        return missing_state_bytes(self.optimizers, device)

    def host_room(self, ranks: int) -> float:
        """For pinned activations. It is read once, since torch keeps what it has pinned."""
        if self._host_room is None:
            neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
            self._host_room = host.available_ram() * _SHARE_OF_HOST / neighbours
        return self._host_room

    def require_room_for_update(self, always: bool) -> None:
        """The optimizers' step cannot be retried, so this runs out of memory in its place."""
        for card in self.cards if self.optimizers else ():
            card.require_unfragmented(partial(step_blocks, self.optimizers, card.device), always)

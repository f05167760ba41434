"""All that a rollback restores."""

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from autoaccum.rollback.buffers import Changes, SavedBuffers, vectors_of
from autoaccum.rollback.rng import RNGState
from autoaccum.rollback.variables import Change


class Snapshot:
    def __init__(
        self,
        modules: list[nn.Module],
        devices: Sequence[torch.device],
        changes: Changes,
        roots: Mapping[str, Any] | None = None,
    ) -> None:
        self.devices = devices
        self.rng = RNGState(devices)
        self.buffers = SavedBuffers(modules, changes, roots)

    def changes(self) -> dict[str, Change]:
        return self.buffers.changes()

    def lists(self, names: Container[str]) -> Iterator[tuple[str, list[Any], int]]:
        return self.buffers.attributes.variables.lists(names)

    def restore(self) -> None:
        self.rng.restore()
        self.buffers.restore()
        # Weights that an outer autocast cached without a graph would get no gradient.
        torch.clear_autocast_cache()

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Inside, the modules work on copies of the saved buffers, with the saved RNG state."""
        rng_now = RNGState(self.devices)
        try:
            self.rng.restore()
            with self.buffers.revisited():
                yield
        finally:
            rng_now.restore()


def rewinder(modules: list[nn.Module]) -> Callable[[], None]:
    """A function that puts spectral norm's power iterations back to where they are now.

    Each forward pass takes one step of them. All micro-batches have to take that same step, so
    that they use the weight that the whole batch would.
    """
    saved = [
        (module, name, getattr(module, name).clone())
        for module in modules
        if module._buffers and module.training
        for name in vectors_of(module)
    ]

    def rewind() -> None:
        for module, name, vector in saved:
            getattr(module, name).data.copy_(vector)

    return rewind

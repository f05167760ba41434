"""Saves and restores what a forward pass changes: RNG state, buffers and attributes."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from autoaccum.rollback.buffers import Changes, SavedBuffers
from autoaccum.rollback.rng import RNGState


def modules_of(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` without building their names, since it runs at every step."""
    modules, seen = [model], {id(model)}
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def parameters_in(modules: list[nn.Module]) -> list[torch.Tensor]:
    return [p for module in modules for p in module._parameters.values() if p is not None]


class Snapshot:
    def __init__(
        self, modules: list[nn.Module], devices: Sequence[torch.device], changes: Changes
    ) -> None:
        self._devices = devices
        self.rng = RNGState(devices)
        self.buffers = SavedBuffers(modules, changes)

    def restore(self) -> None:
        self.rng.restore()
        self.buffers.restore()
        # Weights that an outer autocast cached without a graph would get no gradient.
        torch.clear_autocast_cache()

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Inside, the modules work on copies of the saved buffers, with the saved RNG state."""
        rng_now = RNGState(self._devices)
        try:
            self.rng.restore()
            with self.buffers.revisited():
                yield
        finally:
            rng_now.restore()

"""All that a rollback restores."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from autoaccum.rollback.buffers import Changes, SavedBuffers
from autoaccum.rollback.rng import RNGState


class Snapshot:
    def __init__(
        self, modules: list[nn.Module], devices: Sequence[torch.device], changes: Changes
    ) -> None:
        self.devices = devices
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
        for name in _vectors_of(module)
    ]

    def rewind() -> None:
        for module, name, vector in saved:
            getattr(module, name).data.copy_(vector)

    return rewind


def _vectors_of(module: nn.Module) -> list[str]:
    if isinstance(module, _SpectralNorm):
        return ["_u", "_v"]
    hooks = (hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm))
    return [f"{hook.name}_{side}" for hook in hooks for side in "uv"]

"""Spectral norm takes one step of its power iteration per forward pass. In parts, each takes that
same step, so that all use the weight that the whole batch would."""

from collections.abc import Callable

from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm


def rewinder(modules: list[nn.Module]) -> Callable[[], None]:
    """A function that puts the iterations back to where they are now."""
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

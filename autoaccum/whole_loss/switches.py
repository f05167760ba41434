"""What a loss may switch around one module call, and has switched back by the time of backward."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from autoaccum.internals.call_hook import hook_tables

_cuda = torch.backends.cuda
# A gradient penalty needs kernels that can be differentiated twice, and chooses them with these.
_KERNEL_SWITCHES: list[tuple[Callable[[], bool], Callable[[bool], Any]]] = [
    (_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    (_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    (_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    (_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
]


class _ModuleState(NamedTuple):
    training: bool
    parameters: list[tuple[str, Any, bool]]  # Each with its name and `requires_grad`.
    hooks: list[dict[int, Any]] | None

    @classmethod
    def of(cls, module: nn.Module) -> "_ModuleState":
        tables = hook_tables(module)
        return cls(
            module.training,
            [(k, p, p is not None and p.requires_grad) for k, p in module._parameters.items()],
            [dict(table) for table in tables] if any(tables) else None,
        )

    def holds_for(self, module: nn.Module) -> bool:
        """False also where that would take time to tell."""
        if self.hooks or module.training != self.training or any(hook_tables(module)):
            return False
        for name, parameter, is_trained in self.parameters:
            is_same = module._parameters.get(name) is parameter
            if not is_same or (parameter is not None and parameter.requires_grad != is_trained):
                return False
        return True

    def write_to(self, module: nn.Module) -> None:
        vars(module)["training"] = self.training
        for index, table in enumerate(hook_tables(module)):
            table.clear()
            table.update(self.hooks[index] if self.hooks else ())
        for name, parameter, is_trained in self.parameters:
            module._parameters[name] = parameter
            if parameter is not None and parameter.requires_grad != is_trained:
                parameter.requires_grad_(is_trained)


class Switches:
    def __init__(self, modules: list[nn.Module], device: torch.device) -> None:
        self._states = [(module, _ModuleState.of(module)) for module in modules]
        self._kernels, kind = _read_kernels(), device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        is_off = not (self._autocast[2] or torch.is_autocast_enabled(self._autocast[0]))
        return contextlib.nullcontext() if is_off else torch.autocast(*self._autocast)

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        changed = [pair for pair in self._states if not pair[1].holds_for(pair[0])]
        now, kernels = [(module, _ModuleState.of(module)) for module, _ in changed], _read_kernels()
        try:
            _write(changed, self._kernels)
            yield
        finally:
            _write(now, kernels)


def _read_kernels() -> list[bool]:
    return [read() for read, _ in _KERNEL_SWITCHES]


def _write(states: list[tuple[nn.Module, _ModuleState]], kernels: list[bool]) -> None:
    for module, state in states:
        state.write_to(module)
    for (_, write), value in zip(_KERNEL_SWITCHES, kernels, strict=True):
        write(value)

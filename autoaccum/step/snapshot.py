"""Saves and restores what a forward pass changes: random state and module buffers."""

import contextlib
import ctypes
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autoaccum.memory.tracker import uncounted


class _NumpyState:
    """NumPy takes 50 µs to hand over its state, so it is asked only when that has moved."""

    _MT19937_BYTES = 625 * 4

    def __init__(self) -> None:
        self._generator: Any = None
        self._live: Any = None  # A window on the generator's own memory.
        self._last: tuple[bytes, Any] = (b"", None)

    def read(self) -> Any:
        generator = np.random.mtrand.get_bit_generator()
        if generator is not self._generator:
            if type(generator) is not np.random.MT19937:
                return np.random.get_state(legacy=False)
            window = ctypes.c_char * self._MT19937_BYTES
            self._generator = generator
            self._live = window.from_address(generator.ctypes.state_address)
        raw, last = self._live.raw, self._last
        # A spare normal deviate can be used up without moving the generator.
        if raw != last[0] or last[1]["has_gauss"]:
            last = self._last = (raw, np.random.get_state(legacy=False))
        return last[1]


_numpy_state = _NumpyState()
_WITHOUT_OWN_GENERATOR = (torch.device("cpu"), torch.device("meta"))


class RandomState:
    """The global generators of torch, Python and NumPy, and those of `devices`."""

    def __init__(self, devices: Sequence[torch.device] = ()) -> None:
        self._devices = devices = [d for d in devices if d not in _WITHOUT_OWN_GENERATOR]
        self.state = {
            "torch": torch.default_generator.get_state(),
            "devices": devices and [torch.get_device_module(d).get_rng_state(d) for d in devices],
            "python": random.getstate(),
            "numpy": _numpy_state.read(),
        }

    @classmethod
    def of(cls, state: dict[str, Any], devices: Sequence[torch.device] = ()) -> "RandomState":
        stored = cls(devices)
        stored.state = state
        return stored

    def restore(self) -> None:
        torch.set_rng_state(self.state["torch"])
        for device, state in zip(self._devices, self.state["devices"], strict=False):
            torch.get_device_module(device).set_rng_state(state, device)
        random.setstate(self.state["python"])
        np.random.set_state(self.state["numpy"])

    def has_moved(self) -> bool:
        before, now = self.state, RandomState(self._devices).state
        tensors = ([state["torch"], *state["devices"]] for state in (before, now))
        return (
            not all(map(torch.equal, *tensors))
            or before["python"] != now["python"]
            or repr(before["numpy"]) != repr(now["numpy"])
        )


def modules_of(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` without building their names, since it runs at every step."""
    modules, seen = [model], {id(model)}
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    """Copies with one call, and on a GPU one kernel, per dtype."""
    groups: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        batchable = type(tensor) is Tensor and tensor.layout is torch.strided
        groups.setdefault(tensor.dtype if batchable else None, []).append(tensor)
    copies: dict[int, Tensor] = {}
    for dtype, group in groups.items():
        if dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64):
            copies.update(zip(map(id, group), torch._foreach_mul(group, 1), strict=True))
        else:
            copies.update((id(tensor), tensor.clone()) for tensor in group)
    return [copies[id(tensor)] for tensor in tensors]


def _is_writable(buffer: Tensor) -> bool:
    if buffer.is_inference() or buffer.layout is not torch.strided:
        return False
    return 0 not in buffer.stride() or buffer.numel() == 1  # An expanded one is not.


class _ModuleState:
    """Which tensors a module's buffers are, since it may replace one instead of writing to it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.slots, self._attributes = dict(module._buffers), dict(vars(module))

    def restore(self) -> None:
        buffers, attributes = self.module._buffers, vars(self.module)
        if list(map(id, buffers.values())) == list(map(id, self.slots.values())):
            return
        buffers.clear()
        buffers.update(self.slots)
        # A replaced buffer is often a cache, and an attribute beside it says how long it is.
        for name in (attributes.keys() | self._attributes.keys()) - {"forward"}:
            if name in self._attributes:
                attributes[name] = self._attributes[name]
            else:
                del attributes[name]


class Snapshot:
    def __init__(self, modules: list[nn.Module], devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self.random = RandomState(devices)
        self._modules = [_ModuleState(module) for module in modules if module._buffers]
        self._buffers = [
            b for state in self._modules for b in state.slots.values() if b is not None
        ]
        self._saved: list[Tensor] = []
        if self._buffers:
            with uncounted(), torch.no_grad():
                self._saved = _copies(self._buffers)

    def restore(self) -> None:
        self.random.restore()
        for state in self._modules:
            state.restore()
        with uncounted():
            for buffer, saved in zip(self._buffers, self._saved, strict=True):
                if buffer.shape != saved.shape:
                    buffer.data = saved.clone()
                elif _is_writable(buffer):
                    buffer.data.copy_(saved)  # Through `.data`, to keep other graphs valid.
        # Weights that an outer autocast cached without a graph would get no gradient.
        torch.clear_autocast_cache()

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Inside, the modules work on copies of the saved buffers, with the saved random state."""
        random_now = RandomState(self._devices)
        modules_now = [_ModuleState(state.module) for state in self._modules]
        copies = dict(zip(map(id, self._buffers), _copies(self._saved), strict=True))
        try:
            self.random.restore()
            for state in self._modules:
                state.restore()
                state.module._buffers.update({k: copies.get(id(b)) for k, b in state.slots.items()})
            yield
        finally:
            random_now.restore()
            for state in modules_now:
                state.restore()

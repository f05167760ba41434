"""Saves, restores and seeds the global random generators."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from autoaccum.rollback.generators import GENERATORS
from autoaccum.rollback.threads import running_draws

_WITHOUT_OWN_GENERATOR = ("cpu", "meta")


def _repeatable_state(device: torch.device) -> torch.Tensor:
    backend = torch.get_device_module(device)
    state = backend.get_rng_state(device)
    # cuDNN's RNNs keep their own dropout state, and seed it afresh only after the state is set.
    backend.set_rng_state(state, device)
    return state


class RNGState:
    """The global generators of torch, Python and NumPy, and those of `devices`.

    Inside a step, it leaves out those that only other threads draw from.
    """

    def __init__(self, devices: Sequence[torch.device] = ()) -> None:
        self._devices, states = [], []
        for device in devices:
            if device.type not in _WITHOUT_OWN_GENERATOR:
                self._devices.append(device)
                states.append(_repeatable_state(device))
        self._draws = draws = running_draws()
        self._names = [name for name in GENERATORS if not (draws and draws.is_foreign(name))]
        self.state: dict[str, Any] = {name: GENERATORS[name].read() for name in self._names}
        self.state["devices"] = states

    @classmethod
    def of(cls, state: dict[str, Any], devices: Sequence[torch.device] = ()) -> "RNGState":
        stored = cls(devices)
        stored.state = state
        return stored

    def restore(self) -> None:
        for name in self._names:
            if self._draws is None or self._draws.should_rewind(name, self.state[name]):
                GENERATORS[name].write(self.state[name])
        for device, state in zip(self._devices, self.state["devices"], strict=False):
            torch.get_device_module(device).set_rng_state(state, device)

    def has_moved(self) -> bool:
        now = RNGState(self._devices)
        return not all(map(torch.equal, self.state["devices"], now.state["devices"])) or any(
            GENERATORS[name].has_moved(self.state[name])
            for name in self._names
            if name in now._names
        )


def draw_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))


@contextlib.contextmanager
def seeded(seed: int, devices: Sequence[torch.device]) -> Iterator[None]:
    """Inside, the global generators start from `seed`. Afterwards they are as they were."""
    if draws := running_draws():
        draws.take_turn()
    before = RNGState(devices)
    own = {name: GENERATORS[name] for name in GENERATORS if name in before.state}
    try:
        for generator in own.values():
            generator.seed(seed)
        for device in devices:
            if device.type != "cpu":
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
        if draws:
            draws.excuse_moves()
        yield
    finally:
        for name, generator in own.items():
            generator.write(before.state[name])
        before.restore()
        if draws:
            draws.excuse_moves()

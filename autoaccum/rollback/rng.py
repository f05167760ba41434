"""Saves, restores and seeds the global random generators."""

import contextlib
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

_WITHOUT_OWN_GENERATOR = ("cpu", "meta")


def _repeatable_state(device: torch.device) -> torch.Tensor:
    backend = torch.get_device_module(device)
    state = backend.get_rng_state(device)
    # cuDNN's RNNs keep their own dropout state, and seed it afresh only after the state is set.
    backend.set_rng_state(state, device)
    return state


class RNGState:
    """The global generators of torch, Python and NumPy, and those of `devices`."""

    def __init__(self, devices: Sequence[torch.device] = ()) -> None:
        self._devices, states = [], []
        for device in devices:
            if device.type not in _WITHOUT_OWN_GENERATOR:
                self._devices.append(device)
                states.append(_repeatable_state(device))
        self.state: dict[str, Any] = {
            "torch": torch.default_generator.get_state(),
            "devices": states,
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
        }

    @classmethod
    def of(cls, state: dict[str, Any], devices: Sequence[torch.device] = ()) -> "RNGState":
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
        before, now = self.state, RNGState(self._devices).state
        tensors = ([state["torch"], *state["devices"]] for state in (before, now))
        return (
            not all(map(torch.equal, *tensors))
            or before["python"] != now["python"]
            or pickle.dumps(before["numpy"]) != pickle.dumps(now["numpy"])
        )


def draw_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))


@contextlib.contextmanager
def seeded(seed: int, devices: Sequence[torch.device]) -> Iterator[None]:
    """Inside, the global generators start from `seed`. Afterwards they are as they were."""
    before = RNGState(devices)
    try:
        torch.default_generator.manual_seed(seed)
        for device in devices:
            if device.type != "cpu":
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
        random.seed(seed)
        np.random.seed(seed)
        yield
    finally:
        before.restore()

"""Keeps a step from disturbing the other threads, with which it shares generators and a card.

A rollback must not rewind a generator that only another thread draws from. So beside other threads,
a loss is watched in its first step, and again after a generator has moved without a known cause.
In a process with one thread, none of this runs.
"""

import collections
import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from autoaccum import _torch
from autoaccum.interrupts import safe_point
from autoaccum.rollback.generators import GENERATORS

_KEY = "autoaccum.draws"
_HOST = torch.device("cpu")
_WATCH_EVERY = 256  # Batches, while a generator is left alone. The loss may have begun to use it.

_turns: dict[torch.device, threading.Lock] = collections.defaultdict(threading.Lock)


def running_draws() -> "Draws | None":
    """Those of this thread's step, if there are other threads."""
    return _torch.inherited(_KEY)


class Draws:
    """Who draws from each of the host's `GENERATORS`, as far as one loss is concerned."""

    def __init__(self) -> None:
        self._own: set[str] = set()  # The loss has drawn from these.
        self._foreign: set[str] = set()  # These have moved while it did not.
        self._suspect: set[str] = set()  # These have moved while nobody watched.
        self._watched: dict[str, Any] = {}  # Each with its state when the watch began.
        self._batches = 0
        self._held: dict[torch.device, threading.Lock] | None = None  # None between batches.

    def among_threads(self, device: torch.device) -> _torch.Context:
        """Surrounds the probe and the attempts of one batch."""
        is_alone = threading.active_count() == 1
        return _torch.NOTHING if is_alone or running_draws() else self._running(device)

    def is_foreign(self, name: str) -> bool:
        """Whether another thread is known to draw from it, and the loss is not."""
        if name in self._watched and GENERATORS[name].has_moved(self._watched[name]):
            self._foreign.add(name)
        return name in self._foreign and name not in self._own

    def should_rewind(self, name: str, state: Any) -> bool:
        if name in self._own:
            return True
        if name in self._watched or name in self._foreign or not GENERATORS[name].has_moved(state):
            return False
        # It may be the loss that has begun to draw, and a wrong gradient is the greater harm.
        self._suspect.add(name)
        self.take_turn()
        return True

    def excuse_moves(self) -> None:
        """The step itself has just set the generators."""
        self._watched = {name: GENERATORS[name].read() for name in self._watched}

    def take_turn(self, device: torch.device = _HOST) -> None:
        """Waits for other threads' batches that use the device's generators, or its memory limit.
        A replay needs them to itself. The turn lasts until the end of this batch."""
        if self._held is not None and device not in self._held:
            while not _turns[device].acquire(timeout=0.1):
                safe_point()
            self._held[device] = _turns[device]

    @contextlib.contextmanager
    def _running(self, device: torch.device) -> Iterator[None]:
        is_due = not self._batches or (self._foreign and self._batches % _WATCH_EVERY == 0)
        names = set(GENERATORS) if is_due else self._suspect - self._foreign
        self._held = {}
        try:
            if device != _HOST:
                self.take_turn(device)
            if self._own:
                self.take_turn()
            with contextlib.ExitStack() as stack:
                stack.enter_context(_torch.handed_down(_KEY, self))
                for name in names - self._own:
                    self._watched[name], end = GENERATORS[name].read(), partial(self._end, name)
                    stack.callback(end)
                    stack.enter_context(GENERATORS[name].watch(partial(self._on_draw, name), end))
                yield
            self._batches += 1
        finally:
            held, self._held = self._held, None
            for turn in held.values():
                turn.release()

    def _on_draw(self, name: str) -> None:
        self._own.add(name)
        self.take_turn()

    def _end(self, name: str) -> None:
        self.is_foreign(name)
        self._watched.pop(name, None)

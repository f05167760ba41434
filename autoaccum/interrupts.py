"""Holds Ctrl-C back until the step is at a safe point.

Python can raise `KeyboardInterrupt` between any two instructions, such as after a mode was switched
on and before its `with` has begun. No `finally` covers that. At a safe point it is an error like
any other, and the step is rolled back as usual.
"""

import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

_PATIENCE = 0.5  # Seconds. A second signal that comes sooner may be an echo, as under torchrun.

held: list[BaseException] = []  # What the program's own handler has raised, if anything.


def _is_main_thread() -> bool:
    """The only one that handles signals."""
    return threading.get_ident() == threading.main_thread().ident


def safe_point() -> None:
    if held and _is_main_thread():
        raise held.pop()


class HeldInterrupts:
    """Inside, the program's handler runs at once, but what it raises waits for a `safe_point` or
    the end. A later Ctrl-C does not wait, so that code that hangs can be stopped."""

    def __enter__(self) -> "HeldInterrupts":
        self._first, self._is_waiting = math.inf, False
        self._handler: Any = signal.getsignal(signal.SIGINT) if _is_main_thread() else None
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if not callable(self._handler):
            return
        try:
            if (latest := signal.signal(signal.SIGINT, self._handler)) != self._on_signal:
                signal.signal(signal.SIGINT, latest)  # Such as a debugger's, set inside the loss.
        finally:
            safe_point()

    def interruptible(self, batches: Iterable[Any]) -> Iterator[Any]:
        """A loader may block for long, and all the time spent in it is safe."""
        iterator = self._waiting_for(iter, batches)
        # Not a generator, which would hold on to the latest batch. `StopIteration` ends a `map`.
        return map(self._waiting_for, itertools.repeat(next), itertools.repeat(iterator))

    def _waiting_for(self, function: Callable[[Any], Any], argument: Any) -> Any:
        try:
            self._is_waiting = True
            safe_point()
            return function(argument)
        finally:
            self._is_waiting = False

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._first = min(self._first, now := time.monotonic())
        try:
            self._handler(number, frame)
        except BaseException as error:
            held.clear()
            if self._is_waiting or now - self._first > _PATIENCE:
                self._is_waiting = False
                raise
            held.append(error.with_traceback(None))

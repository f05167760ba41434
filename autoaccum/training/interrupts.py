"""Holds Ctrl-C and SIGTERM back until the step has finished."""

import signal
import threading
import time
from types import FrameType
from typing import Any, NoReturn


class Interrupts:
    def __init__(self) -> None:
        self.signal = 0
        self._since = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def leave(self) -> NoReturn:
        """Does what the signal would have done."""
        handler = self._handlers.get(self.signal)
        if callable(handler):
            handler(self.signal, None)
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)

    def _note(self, number: int, frame: FrameType | None) -> None:
        # torchrun passes one Ctrl-C on to ranks that the terminal may have signalled too.
        if number == self.signal == signal.SIGINT and time.monotonic() - self._since > 0.5:
            raise KeyboardInterrupt  # The user will not wait.
        if not self.signal:
            self.signal, self._since = number, time.monotonic()

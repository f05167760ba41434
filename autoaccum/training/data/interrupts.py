"""Holds Ctrl-C and SIGTERM back until the step has finished or been rolled back."""

import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NoReturn

_CUT_SHORT = "A signal cut the reading of batches short."


def cut_short(error: Exception) -> bool:
    """Whether `Interrupts.watching` raised it. By its text, which is all that other ranks get."""
    return isinstance(error, RuntimeError) and _CUT_SHORT in str(error)


class Interrupts:
    def __init__(self) -> None:
        self.signal = 0
        self._since = 0.0
        self._process = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        self.signal, self._process, self._handlers = 0, os.getpid(), {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in list(self._handlers.items()):
            signal.signal(number, handler)

    def watching(self, batches: Iterable[Any], to_the_end: bool = False) -> Iterator[Any]:
        """The batches, until a signal comes or, with `to_the_end`, until it kills the loader."""
        try:
            for batch in batches:
                if self.signal and not to_the_end:
                    raise InterruptedError
                yield batch
        except Exception:
            if self.signal:
                raise RuntimeError(_CUT_SHORT) from None
            raise

    def leave(self, number: int) -> NoReturn:
        """Does what the signal would have done."""
        handler = self._handlers.get(number)
        if callable(handler):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A forked child, which its parent must be able to end.
            if number == signal.SIGTERM:
                signal.signal(number, self._handlers[number])
                signal.raise_signal(number)
            return
        # torchrun passes one Ctrl-C on to ranks that the terminal may have signalled too.
        if number == self.signal == signal.SIGINT and time.monotonic() - self._since > 0.5:
            raise KeyboardInterrupt  # The user will not wait.
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
            self._overlook_dying_workers()

    def _overlook_dying_workers(self) -> None:
        """They often get the signal too, and DataLoader would then raise at any line of ours."""
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            self._handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)

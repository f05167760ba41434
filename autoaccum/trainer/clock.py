"""When a run evaluates, saves and ends: durations, its position, and Ctrl-C or SIGTERM."""

import contextlib
import math
import os
import re
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from types import FrameType
from typing import Any, NoReturn

from autoaccum.types import is_count

_INTERRUPTED = "A signal cut the reading of batches short."


@dataclass(frozen=True)
class Duration:
    amount: Fraction
    in_epochs: bool
    argument: str

    @classmethod
    def parse(cls, value: object, argument: str) -> "Duration":
        if is_count(value):
            return cls(Fraction(int(value)), True, argument)
        pattern = r"(\d+(?:\.\d+)?)ep|(\d+)ba"
        match = re.fullmatch(pattern, value.strip()) if isinstance(value, str) else None
        if not match or not (amount := Fraction(match[1] or match[2])):
            raise ValueError(
                f'{argument}={value!r} is not a duration. Give epochs as "3ep", "0.5ep" or an int, '
                'or optimizer steps as "500ba".'
            )
        return cls(amount, bool(match[1]), argument)

    @property
    def whole_epochs(self) -> bool:
        return self.in_epochs and self.amount.denominator == 1

    def steps(self, epoch_steps: int | None) -> Fraction | None:
        """The length in optimizer steps; None for whole epochs of a loader without a length."""
        if not self.in_epochs:
            return self.amount
        if epoch_steps is None and not self.whole_epochs:
            raise ValueError(
                f"{self.argument} is a fraction of an epoch, but the loader has no length. Give "
                'steps, such as "500ba".'
            )
        return None if epoch_steps is None else self.amount * epoch_steps


class Interval:
    """When something recurs. Whole epochs end when the loader does, whatever length it claims."""

    def __init__(self, duration: Duration, epoch_steps: int | None) -> None:
        self._epochs = int(duration.amount) if duration.whole_epochs else 0
        steps = None if self._epochs else duration.steps(epoch_steps)
        # `_times` intervals take `_steps` steps. In ints, since a Fraction costs microseconds.
        self._steps, self._times = steps.as_integer_ratio() if steps else (1, 0)

    def ends_with_step(self, step: int) -> bool:
        return step * self._times % self._steps < self._times

    def ends_with_epoch(self, epoch: int) -> bool:
        return self._epochs > 0 and epoch % self._epochs == 0


class Clock:
    """Where a run stands, and how far it has to go."""

    def __init__(self, duration: Duration, epoch_steps: int | None) -> None:
        steps = duration.steps(epoch_steps)
        self.total_steps = None if steps is None else math.ceil(steps)
        self.total_epochs = int(duration.amount) if duration.whole_epochs else 0
        self.reset()

    def reset(self) -> None:
        self.step = 0  # Finished optimizer steps.
        self.epoch = 0  # Finished epochs.
        self.epoch_step = 0  # Finished steps of the current epoch.
        self.finished = False  # Also true after an early stop.

    def is_up(self) -> bool:
        if self.total_epochs:
            return self.epoch >= self.total_epochs
        return self.step >= (self.total_steps or 0)

    def fraction_done(self) -> float | None:
        if self.finished or self.is_up():
            return 1.0
        if not self.total_steps:
            return self.epoch / self.total_epochs or None
        return min(self.step / self.total_steps, 0.999)  # The loader may be longer than it says.

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step, "epoch": self.epoch, "epoch_step": self.epoch_step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step, self.epoch, self.epoch_step = state["step"], state["epoch"], state["epoch_step"]


class Interrupts:
    """Holds Ctrl-C and SIGTERM back until the step has finished or been rolled back."""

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

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """After a signal, which may have killed the loader's workers, an error is the signal's."""
        try:
            yield
        except Exception:
            if self.signal:
                raise RuntimeError(_INTERRUPTED) from None
            raise

    def until_signal(self, batches: Iterable[Any]) -> Iterator[Any]:
        """For a pass over a whole data set, which is too long to wait for."""
        with self.reading():
            for batch in batches:
                if self.signal:
                    raise InterruptedError
                yield batch

    def deliver(self, number: int) -> NoReturn:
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
            # Workers often die of the signal too, and DataLoader's handler would raise anywhere.
            if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
                self._handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)


def was_interrupted(error: Exception) -> bool:
    """Whether `Interrupts.reading` raised it. Other ranks get only an error's text."""
    return isinstance(error, RuntimeError) and _INTERRUPTED in str(error)

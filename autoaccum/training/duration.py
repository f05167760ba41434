"""Lengths of time in epochs or optimizer steps, and where a run stands."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from autoaccum.arguments import is_count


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
        return min(self.step / self.total_steps, 0.999)  # A loader's length is only a promise.

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step, "epoch": self.epoch, "epoch_step": self.epoch_step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step, self.epoch, self.epoch_step = state["step"], state["epoch"], state["epoch_step"]

"""Lengths of time in epochs or optimizer steps, and where a run stands."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from autoaccum.memory.planner import is_count


@dataclass
class Position:
    step: int = 0  # Finished optimizer steps.
    epoch: int = 0  # Finished epochs.
    epoch_step: int = 0  # Finished steps of the current epoch.


@dataclass(frozen=True)
class Duration:
    amount: Fraction
    in_epochs: bool
    argument: str

    @classmethod
    def parse(cls, value: object, argument: str) -> "Duration":
        if is_count(value):
            return cls(Fraction(value), True, argument)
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

    def require_length(self, epoch_steps: int | None) -> None:
        if self.in_epochs and not self.whole_epochs and epoch_steps is None:
            raise ValueError(
                f"{self.argument} is a fraction of an epoch, but the loader has no length. Give "
                'steps, such as "500ba".'
            )

    def steps(self, epoch_steps: int | None) -> int | None:
        if not self.in_epochs:
            return int(self.amount)
        return None if epoch_steps is None else math.ceil(self.amount * epoch_steps)

    def due_after_step(self, step: int, epoch_steps: int | None) -> bool:
        """Whether an interval of this length ended with `step`. Whole epochs end by themselves."""
        if self.whole_epochs:
            return False
        length = self.amount * (epoch_steps or 1) if self.in_epochs else self.amount
        return step // length > (step - 1) // length

    def due_after_epoch(self, epoch: int) -> bool:
        return self.whole_epochs and epoch % self.amount == 0

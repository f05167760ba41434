"""How one attempt runs one batch."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from autoaccum.batch.layout import Rows
from autoaccum.batch.text import Trim
from autoaccum.planning.policy import Shape, Split


class Weighting(enum.Enum):
    """How the micro-batches add up to the batch."""

    NONE = enum.auto()  # There is only one of them in the whole step, or there is no loss.
    ONE_PASS = enum.auto()  # Each by its own counts, read from its graph.
    COUNTS_FIRST = enum.auto()  # Each term by the batch's count, from a pass of its own.
    WHOLE_LOSS = enum.auto()  # The loss runs once, and its module calls are cut.
    TWO_STAGE = enum.auto()  # The same, cut where the user says.


class Plan(NamedTuple):
    """Fixed before an attempt. A rank without a batch has no rows and no shape."""

    rows: Sequence[Rows]  # The samples of each micro-batch.
    weighting: Weighting
    split: Split  # What the planner learns from. It also says what else saves memory.
    shape: Shape | None = None
    idle: int = 0  # Further micro-batches of weight 0, which keep step with the other ranks.
    prefetch: bool = False
    trims: Sequence[Trim] = ()  # The padding that each micro-batch loses, if any does.

    @property
    def parts(self) -> int:
        return len(self.rows) + self.idle or self.split.parts


class Replan(Exception):
    """Ends an attempt that has learned something about the loss, and has noted it where the next
    plan will find it. Its text says what."""

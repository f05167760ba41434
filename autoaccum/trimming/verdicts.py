"""What the trials have shown about trimming one loss's batches, and when there is another."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from autoaccum.batch.split import Batch
from autoaccum.batch.text import Padding
from autoaccum.loss.objective import Objective
from autoaccum.loss.trust import is_due
from autoaccum.planning.plan import Replan
from autoaccum.rollback.snapshot import Snapshot
from autoaccum.trimming.trial import Differs, Read, Trial

logger = logging.getLogger("autoaccum")

_MOST_TRIES = 4  # Batches in which nothing could be compared, from one scheduled check to the next.
_MOST_KINDS = 32
_MOST_COMPILATIONS = 4  # With the plain cut's, that stays under the eight that torch allows.


@dataclass
class Trimming:
    """What is known of one loss, by kind of padding."""

    objective: Objective
    steps: int = 0  # In which trimming would have paid.
    allowed: dict[int, int] = field(default_factory=dict)  # How many output tensors were compared.
    widest: dict[int, list[int]] = field(default_factory=dict)  # Of those that were tried.
    refused: set[int] = field(default_factory=set)
    tries: int = 0
    compilations: int = 0

    def is_open_to(self, kind: int) -> bool:
        is_known = kind in self.allowed or len(self.allowed) + len(self.refused) < _MOST_KINDS
        return is_known and kind not in self.refused and self.compilations < _MOST_COMPILATIONS

    def refuse(self, kind: int, reason: str) -> None:
        logger.info("Padding is not trimmed, because %s.", reason)
        self.allowed.pop(kind, None)
        self.refused.add(kind)

    def compilation_guard(self) -> Callable[[], None]:
        """Comes before each micro-batch: a model with static shapes would compile every one."""
        seen = _graphs_compiled()

        def guard() -> None:
            nonlocal seen
            self.compilations += seen != (seen := _graphs_compiled())
            if self.compilations >= _MOST_COMPILATIONS:
                logger.info("Padding is no longer trimmed, because new widths are compiled anew.")
                raise Replan("trimming keeps the compiler busy")

        return guard

    def allows(
        self, batch: Batch, padding: Padding, kind: int, read: Read, before: Snapshot
    ) -> bool:
        """Comes once for a batch that would gain. It runs a trial if need be."""
        self.steps += 1
        self.tries *= not is_due(self.steps)
        widths = [group.width for group in padding.groups]
        # A wider batch is tried too, since some positional encodings change with the width.
        widest = list(map(max, widths, self.widest.get(kind, widths)))
        is_known = kind in self.allowed and widest == self.widest[kind]
        if (is_known and not is_due(self.steps)) or self.tries >= _MOST_TRIES:
            return is_known
        try:
            compared = Trial(self.objective, batch, padding, read, before).run(skip=self.tries)
        except Differs as differs:
            self.refuse(kind, str(differs))
            return False
        if compared is None:
            self.tries += 1
            return is_known
        self.allowed[kind], self.widest[kind] = compared, widest
        return True


def _graphs_compiled() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0

"""Finds the cheapest saving that fits a batch which cannot be cut any finer."""

import bisect
import contextlib
import functools
import logging
from typing import Any

from torch import nn

from autoaccum.batch.split import Batch
from autoaccum.internals.modes import with_gradients
from autoaccum.layers.head import head_of
from autoaccum.layers.recompute import repeated_blocks
from autoaccum.layers.savings import NESTED_OFFLOAD, Saving
from autoaccum.planning.plan import Replan, Weighting
from autoaccum.planning.planner import Planner
from autoaccum.planning.probe import Cost, units_within
from autoaccum.rollback.snapshot import Snapshot
from autoaccum.step.probing import cost_of, probe
from autoaccum.step.transaction import Pass, Transaction

logger = logging.getLogger("autoaccum")

_FEWEST_TO_PROBE = 4  # Samples in a micro-batch.


class Ladder:
    def __init__(
        self,
        work: Pass,
        transaction: Transaction,
        planner: Planner,
        batch: Batch | None,
        before: Snapshot,
    ) -> None:
        self._work, self._transaction, self._planner = work, transaction, planner
        self._batch, self._before, self._model = batch, before, transaction.model

    def at(self, level: int) -> Saving:
        return Saving.at(level, *self._means)

    def above(self, level: int) -> list[int]:
        """The levels that save more for this model."""
        levels = range(level + 1, NESTED_OFFLOAD + 1)
        return [higher for higher in levels if self.at(higher) != self.at(higher - 1)]

    def cheapest(self, above: int) -> int | None:
        """By probes, where a micro-batch is much larger than they are. Otherwise just the next."""
        levels, batch = self.above(above), self._batch
        fits = self._transaction.strategy.alone(self._may_fit)
        if levels and fits and batch and self._planner.probes and batch.group >= _FEWEST_TO_PROBE:
            return levels[bisect.bisect_left(levels[:-1], True, key=fits)]
        return next(iter(levels), None)

    def first(self) -> int:
        """For a batch that the probe does not expect to fit as it is."""
        if level := self.cheapest(above=0):
            loudness = logging.INFO if Ladder in self._planner.announced else logging.WARNING
            self._planner.announced.add(Ladder)
            text = "Probe: the batch is not cut and does not fit, so %s"
            logger.log(loudness, text, self.at(level))
        return level or 0

    def applied(self, level: int, weighting: Weighting) -> contextlib.AbstractContextManager[Any]:
        saving, budget = self.at(level), self._planner.budget
        if weighting in (Weighting.WHOLE_LOSS, Weighting.TWO_STAGE):  # They join the outputs.
            saving = saving._replace(head=None)
        host_room = functools.partial(budget.host_room, self._transaction.strategy.size)
        refuse = functools.partial(_refuse, self._planner)
        return saving.applied(self._model.module, self._model.snapshot, host_room, refuse)

    def cost_at(self, level: int) -> Cost | None:
        """Outside any step, and as the only use of its transaction. None if the loss refuses it."""
        transaction, batch, budget = self._transaction, self._batch, self._planner.budget
        assert batch and transaction.backward
        try:
            transaction.backward.begin()
            with with_gradients(), transaction.strategy.stepping(), self._model.tracking():
                before = transaction.open(batch)
                with self.applied(level, Weighting.NONE):
                    return cost_of(self._work, transaction, budget, batch, before)
        except Replan:
            return None
        finally:
            transaction.backward.gradients.roll_back()

    @property
    def _means(self) -> tuple[Any, list[Any], bool]:
        transaction, module = self._transaction, self._model.module
        has_head = transaction.way and nn.Linear not in self._planner.left_alone
        head = transaction.strategy.alone(head_of(module)) if has_head else None
        if not transaction.backward:
            return head, [], False
        blocks = [block for block in self._blocks if type(block) not in self._planner.left_alone]
        return head, blocks, self._model.device.type == "cuda"

    @functools.cached_property
    def _blocks(self) -> list[Any]:
        return repeated_blocks(self._model.module)

    def _may_fit(self, level: int) -> bool:
        assert self._batch is not None
        budget, transaction = self._planner.budget, self._transaction
        with self.applied(level, Weighting.NONE):
            cost = probe(self._work, transaction, budget, self._batch, self._before, 0.0)
        room = (budget.memory.usable() or 0) - transaction.reserve(budget.device)
        return cost is None or units_within(cost, room) >= 1


def _refuse(planner: Planner, module: nn.Module) -> Replan:
    name = type(module).__name__
    if type(module) not in planner.left_alone:
        logger.info("No memory is saved on `%s`: what it takes or gives is used otherwise.", name)
    planner.left_alone.add(type(module))
    return Replan(f"{name} allows no saving")

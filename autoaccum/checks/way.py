"""Chooses the weighting before each attempt, and judges afterwards whether it can be trusted."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from autoaccum.batch.split import Batch, BatchReader
from autoaccum.checks.caveats import Caveats
from autoaccum.checks.checker import Checker
from autoaccum.checks.schedule import CheckSchedule
from autoaccum.loss.exchange import over_ranks
from autoaccum.loss.objective import Objective
from autoaccum.loss.totals import Totals
from autoaccum.memory.oom import recognise
from autoaccum.parallel.strategy import Strategy
from autoaccum.planning.plan import Plan, Replan, Weighting
from autoaccum.rollback.rng import RNGState
from autoaccum.rollback.snapshot import Snapshot
from autoaccum.trimming.verdicts import Trimming
from autoaccum.whole_loss import obstacles
from autoaccum.whole_loss.recipes import Recipes
from autoaccum.whole_loss.runner import WholeFacts, WholeLoss

logger = logging.getLogger("autoaccum")


class MayBeOneBatch(Exception):
    """A stream's loss has turned out to need the whole batch, and its first may be all there is."""

    def __init__(self, batch: Batch | None, rng: RNGState) -> None:
        self.read, self.rng = [batch.data] if batch and not batch.borrowed else [], rng


class KnownLoss(NamedTuple):
    """A loss, and all that is remembered about it from call to call."""

    objective: Objective
    whole: WholeFacts
    checker: Checker
    caveats: Caveats
    trimming: Trimming

    @classmethod
    def new(
        cls, objective: Objective, strategy: Strategy, reader: BatchReader, caveats: Caveats
    ) -> "KnownLoss":
        recipes = Recipes(objective.model, gradients=objective.trains)
        checker = Checker(objective, recipes, strategy, reader)
        return cls(objective, WholeFacts(recipes), checker, caveats, Trimming(objective))


class Way:
    """The way that one call's loss goes."""

    def __init__(self, known: KnownLoss, is_stream: bool, can_retry: bool, in_stages: bool) -> None:
        self.objective, self.known, self._strategy = known.objective, known, known.checker.strategy
        self._is_stream, self._can_retry, self._in_stages = is_stream, can_retry, in_stages
        self._joins = is_stream or self._strategy.size > 1  # Whether a whole batch is still a part.
        self._may_be_one = is_stream and not self.objective.wants_whole
        self._schedule = CheckSchedule(known.checker)
        self.runs_whole = False  # In the latest attempt.

    @functools.cached_property
    def whole(self) -> WholeLoss:
        known, reader = self.known, self.known.checker.reader
        return WholeLoss(self.objective, known.whole, self._strategy, reader, self._can_retry)

    def choose(self, batch: Batch | None, parts: int, before: Snapshot) -> Weighting:
        """It runs a check first, if one is due."""
        objective, self.runs_whole = self.objective, False
        is_split = parts > 1 or self._joins
        if is_split and not self._in_stages:
            self._schedule.count_step()
            self.runs_whole = self._goes_whole(batch, before)
            if not self.runs_whole and self._schedule.check_if_due(batch, parts, before):
                self.runs_whole = self._goes_whole(batch, before)
        objective.graphs = {}
        if not is_split:
            return Weighting.NONE
        if self._in_stages:
            return Weighting.TWO_STAGE
        if self.runs_whole:
            return Weighting.WHOLE_LOSS
        counts_first = objective.counts_first and not self._is_stream
        return Weighting.COUNTS_FIRST if counts_first else Weighting.ONE_PASS

    def without_more_parts(self, weighting: Weighting, parts: int) -> Weighting:
        """What was chosen for more `parts` than memory calls for, now that they are not wanted."""
        if parts > 1 or self._joins:
            return weighting
        self.runs_whole = False
        return Weighting.NONE

    @contextlib.contextmanager
    def unless_it_breaks(self, plan: Plan) -> Iterator[None]:
        """A stream's coupled loss runs in parts, or if it fails on half a pair, on each batch."""
        objective = self.objective
        try:
            yield
        except Exception as error:
            is_expected = objective.trust.doubt and plan.parts > 1 and self._is_stream
            is_ours = recognise(error) or type(error) is Replan
            if not is_expected or objective.breaks_in_parts or is_ours:
                raise
            objective.breaks_in_parts = True
            raise Replan("the loss fails on a part of a batch") from None

    def join(self, own: Totals, leaves: list[Tensor] | None = None) -> Totals:
        """Closes a pass: what all ranks have added up. For `leaves`, see `Strategy.add_up`."""
        objective, strategy = self.objective, self._strategy
        own.graphs = set(objective.graphs.values()) - objective.trust.graphs
        totals = over_ranks(own, strategy, leaves) if strategy.size > 1 else own
        if (self._joins or totals.parts > 1) and not self.runs_whole:
            self.review(totals)
        return totals

    def review(self, totals: Totals) -> None:
        self._schedule.review(totals)

    def combined(self, earlier: Totals, totals: Totals) -> Totals:
        """The totals of a call's `earlier` batches and its latest."""
        rule = self.objective.rule
        totals.rows.clear()  # They would grow with a stream.
        if self._is_stream and not self.runs_whole:
            totals.note_reading(rule)
        if not earlier.parts:
            return totals
        both = Totals()
        both.absorb(totals)
        both.absorb(earlier)
        both.settle(rule)
        return both

    def make_room(self, last_resort: bool) -> str | None:
        return self.whole.give_way(last_resort) if self.runs_whole else None

    def commit(self, batch: Batch | None, totals: Totals) -> None:
        if totals.parts and not self.runs_whole:
            self.objective.note(totals)
        self._may_be_one = False
        if self.objective.wants_whole:
            self.whole.commit(self.runs_whole)
        if self._is_stream:
            self._schedule.next_batch(batch, totals.samples)

    def roll_back(self) -> None:
        self._schedule.roll_back()

    def may_warn(self) -> bool:
        """On this rank alone."""
        return self.known.caveats.may_warn(self.objective)

    def tell_user(self, totals: Totals) -> None:
        """Ends a call with what it has cost, and with where it is not exact."""
        objective, facts = self.objective, self.known.whole
        if self.runs_whole and not (objective.is_whole or facts.is_announced or self._is_stream):
            facts.is_announced = True
            logger.log(
                # A training step that is split has said so already.
                logging.DEBUG if objective.trains and not self._joins else logging.INFO,
                "The loss now runs once on the whole batch, and only its module calls are split, "
                "because %s. That %s and keeps their inputs and outputs on the device.",
                objective.trust.reason,
                "costs one more forward pass" if objective.trains else "is exact",
            )
        if totals.parts > 1:
            obstacle = self._obstacle()
            obstacle = obstacle and obstacle.format(layer=facts.recipes.coupling_layer)
            self.known.caveats.warn(objective, totals, obstacle, self.runs_whole)

    def _obstacle(self) -> str | None:
        objective = self.objective
        if self._is_stream and not objective.is_whole:
            several = obstacles.STREAM if objective.trains else obstacles.EVALUATION
            return self._strategy.why_not_whole or several
        return self.whole.obstacle if objective.wants_whole else None

    def _goes_whole(self, batch: Batch | None, before: Snapshot) -> bool:
        objective = self.objective
        if not objective.wants_whole:
            return False
        if not self._is_stream or objective.is_whole:
            return self.whole.prepare(batch)
        if self._may_be_one:
            self._schedule = CheckSchedule(self.known.checker)  # Its finding is not rolled back.
            raise MayBeOneBatch(batch, before.rng)
        if objective.trust.doubt and self._strategy.any(objective.breaks_in_parts):
            return self.whole.prepare(batch, joins_ranks=False)
        return False

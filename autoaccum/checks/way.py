"""The base of the jobs that compute a loss: chooses its way, adds it up, and warns."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.batch import Batch
from autoaccum.checks.schedule import CheckSchedule
from autoaccum.counts import Number, as_number
from autoaccum.errors import SplitWarning
from autoaccum.layers.batchnorm import uses_batch_statistics
from autoaccum.loss.objective import Objective
from autoaccum.loss.terms import WHOLE, Term
from autoaccum.loss.totals import Totals
from autoaccum.memory.oom import outlasting_oom, recognise
from autoaccum.planning.planner import Planner
from autoaccum.planning.policy import Split
from autoaccum.rollback.snapshot import RNGState, Snapshot
from autoaccum.rollback.spectral import rewinder
from autoaccum.step.retry import Job
from autoaccum.step.search import Replan
from autoaccum.whole_loss.runner import Obstacle, WholeLoss

_NO_BATCHES = Totals()  # Never written to.

logger = logging.getLogger("autoaccum")


class MayBeOneBatch(Exception):
    """A stream's loss has turned out to need the whole batch, and its first may be all there is."""

    def __init__(self, batch: Batch | None, random: RNGState) -> None:
        self.read, self.random = [batch.data] if batch and not batch.borrowed else [], random


class Scoring(Job):
    loss: Tensor  # Of all batches, once finished.

    def __init__(self, objective: Objective, planner: Planner, stream: bool) -> None:
        super().__init__(objective.space, planner)
        self.objective = objective
        self.joins = stream or self.space.peers.size > 1  # Whether a whole batch is still a part.
        self.ledger = _NO_BATCHES  # The finished batches, on all ranks.
        self.pending = _NO_BATCHES  # The latest attempt.
        self.runs_whole = False
        self.vetting, self.whole = CheckSchedule(objective), WholeLoss(objective, planner.retries)
        self._is_stream, self._may_be_one = stream, stream and not objective.wants_whole

    def prepare(self, batch: Batch | None, plan: Split, before: Snapshot) -> None:
        self.runs_whole = False
        if plan.parts > 1 or self.joins:
            self.vetting.count_step()
            self._choose_way(batch, before)
            if not self.runs_whole and self.vetting.check_if_due(batch, plan, before):
                self._choose_way(batch, before)
        self.objective.graphs = {}

    def start(self, batch: Batch | None, plan: Split, is_first: bool) -> None:
        super().start(batch, plan, is_first)
        if self.trains and (plan.parts > 1 or self.joins) and not self.ledger.pieces:
            self.space.rewind = rewinder(self.space.modules)

    def _choose_way(self, batch: Batch | None, before: Snapshot) -> None:
        objective = self.objective
        if not objective.wants_whole:
            return
        if not self._is_stream or objective.is_whole:
            self.runs_whole = self.whole.prepare(batch)
        elif self._may_be_one:
            self.vetting = CheckSchedule(objective)  # What it has found is not rolled back.
            raise MayBeOneBatch(batch, before.random)
        elif objective.trust.doubt and self.space.peers.vote(objective.breaks_in_parts)[0]:
            self.runs_whole = self.whole.prepare(batch, joins_ranks=False)

    @contextlib.contextmanager
    def unless_it_breaks(self, plan: Split) -> Iterator[None]:
        """A stream's coupled loss runs in parts, or if it fails on half a pair, on each batch."""
        objective = self.objective
        try:
            yield
        except Exception as error:
            is_expected = objective.trust.doubt and plan.parts > 1 and self._is_stream
            if (
                not is_expected
                or objective.breaks_in_parts
                or recognise(error)
                or type(error) is Replan
            ):
                raise
            objective.breaks_in_parts = True
            raise Replan from None

    def over_ranks(self, ledger: Totals) -> Totals:
        """Closes a pass over a batch: what all ranks have added up."""
        total, ledger.graphs = ledger, set(self.objective.graphs.values())
        if self.space.peers.size > 1:
            ledger.read_from_device()
            total = Totals()
            for share in self.space.peers.gather(ledger):
                total.absorb(share)
        if (self.joins or total.pieces > 1) and not self.runs_whole:
            self.vetting.review(total)
        return total

    def close_whole(self, loss: Number | None, plan: Split, differentiable: bool) -> None:
        """Ends a pass of the whole-loss way, where the loss counts once for each sample."""
        ledger, samples = Totals(), self.whole.samples
        if loss is not None:
            self.whole.require_same_on_all_ranks(loss)
            ledger.add([Term(WHOLE, as_number(loss) * samples, float(samples), [])], samples)
            ledger.pieces, ledger.differentiable = plan.parts, differentiable
        self.pending = self.over_ranks(ledger)

    def make_room(self, last_resort: bool) -> str | None:
        return self.whole.give_way(last_resort) if self.runs_whole else None

    def roll_back(self) -> None:
        self.vetting.roll_back()

    def conclude(self, batch: Batch | None, plan: Split) -> None:
        self._batch = batch
        self.pending.rows.clear()  # They would grow with a stream.
        if self._is_stream and not self.runs_whole:
            self.pending.note_reading(self.objective.rule)
        if self.ledger.pieces:
            self._total = self.objective.ledger()
            self._total.absorb(self.pending)
            self._total.absorb(self.ledger)
            self._total.settle(self.objective.rule)
        else:
            self._total = self.pending

    def keep(self) -> None:
        if self.pending.pieces and not self.runs_whole:
            self.objective.note(self.pending)
        self._may_be_one = False
        self.whole.keep(self.runs_whole)
        if self._is_stream:
            self.vetting.next_batch(self._batch, self.pending.samples)
        self.ledger = self._total

    def final_loss(self) -> Number:
        return self.ledger.loss()

    def finish(self) -> Any:
        self.loss = outlasting_oom(self._loss_to_report)
        objective = self.objective
        if self.runs_whole and not (
            objective.is_whole or objective.is_announced or self._is_stream
        ):
            objective.is_announced = True
            logger.info(
                "The loss now runs once on the whole batch, and only its module calls are split, "
                "because %s. That %s and keeps their inputs and outputs on the device.",
                objective.trust.reason,
                "costs one more forward pass" if objective.trains else "is exact",
            )
        doubts = outlasting_oom(lambda: list(self._doubts())) if self.ledger.pieces > 1 else ()
        for topic, text in doubts:
            if topic not in self.space.warned:
                warnings.warn(text, SplitWarning, stacklevel=_depth_of_user_code())
                self.space.warned.add(topic)

    def _loss_to_report(self) -> Tensor:
        loss = self.final_loss()
        # Not bf16, which would hide slow progress.
        dtype = torch.float64 if self.objective.dtype is torch.float64 else torch.float32
        if isinstance(loss, Tensor):
            return loss if loss.dtype is dtype else loss.to(dtype)
        return torch.full((), loss, dtype=dtype, device=self.space.device)

    def _doubts(self) -> Iterator[tuple[str, str]]:
        """Each way in which the result may differ from the unsplit one: its topic and its text."""
        objective, obstacle = self.objective, self.whole.obstacle
        if self._is_stream and not objective.is_whole:
            obstacle = Obstacle.STREAM if objective.trains else Obstacle.EVALUATION
            obstacle = Obstacle.SHARDED if self.space.ranks.sharded else obstacle
        doubt = objective.trust.doubt or ("it runs whole" if objective.is_whole else None)
        if obstacle and (doubt := doubt or self.ledger.find_doubt()):
            cause = obstacle.value.format(layer=objective.recipes.coupling_layer)
            declare = "" if self.runs_whole else f" {objective.how_to_declare}"
            # A warning about a reported value must not use up the one about gradients.
            topic = "loss" if objective.trains or "loss" in self.space.warned else "evaluation"
            yield topic, f"This loss cannot be split exactly: {doubt}. {cause}.{declare}"
        rows = self.ledger.samples / self.ledger.pieces
        if rows in objective.sideways_rows and not self.runs_whole:
            yield (
                "outputs",
                f"An output has {rows:.0f} rows whatever the number of samples, which does not "
                "show where they lie. Return it with a row per sample: `output.movedim(1, 0)`.",
            )
        if not self.space.batchnorm and any(map(uses_batch_statistics, self.space.modules)):
            yield (
                "batchnorm",
                "BatchNorm now takes its statistics from each micro-batch, so the update depends "
                "on the split. Pass `batchnorm_group=32` (or another size) to make it the same for "
                "every split, or put those layers in eval mode.",
            )


def _depth_of_user_code() -> int:
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("autoaccum."):
        depth, frame = depth + 1, frame.f_back
    return depth

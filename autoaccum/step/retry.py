"""The one retry loop behind training, evaluation and prediction."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.split import Batch, BatchReader
from autoaccum.batch.text import has_mask
from autoaccum.counts import Number
from autoaccum.loss.named import TRAINED
from autoaccum.memory.oom import outlasting_oom, recognise
from autoaccum.parallel.strategy import Failure
from autoaccum.planning.plan import Plan, Replan, Weighting
from autoaccum.planning.planner import Planner
from autoaccum.planning.policy import Split
from autoaccum.reports import StepReport
from autoaccum.rollback.snapshot import Snapshot
from autoaccum.step.ladder import Ladder
from autoaccum.step.notice import announce
from autoaccum.step.probing import probe
from autoaccum.step.search import Search
from autoaccum.step.transaction import Pass, Result, Transaction
from autoaccum.step.trimmer import Trimmer

_NOTHING = contextlib.nullcontext()


class Step:
    """One call. Inside `with transaction`: `run` each batch of `reading`, and then `finish`."""

    def __init__(
        self,
        transaction: Transaction,
        planner: Planner,
        reader: BatchReader,
        announces: bool = False,
    ) -> None:
        self._announces = announces  # A first split.
        self.transaction, self.planner, self.reader = transaction, planner, reader
        self._model, self._strategy = transaction.model, transaction.strategy
        self._most_parts = self._retries = 0
        self._peak: int | None = None

    def run(self, work: Pass, batch: Batch | None) -> Split:
        """Choose a split, try, roll back, double, try again. Gives what it ran at."""
        transaction, planner, strategy = self.transaction, self.planner, self._strategy
        self._model.buffer_changes.count_batch()
        with planner.budget.limited():
            before = transaction.open(batch)
            planner.gauge.start()
            ladder = Ladder(work, transaction, planner, batch, before)
            split = self._first_split(work, batch, before, ladder)
            search, trimmer = None, self._trimmer(work, batch)
            while True:
                plan = self._plan(batch, strategy.agree_on(split), before, trimmer, not search)
                attempt = partial(self._attempt, work, batch, plan, trimmer, ladder, not search)
                outcome = strategy.attempt(attempt, planner.retries)
                if not isinstance(outcome, Failure):
                    break
                transaction.drop(planner.budget.memory.free if outcome.out_of_memory else None)
                search = search or Search(transaction, planner, batch, ladder)
                split = search.after(plan.split if outcome.text else split, outcome)
            transaction.commit(outcome)
            self._record(batch, plan, search)
            if trimmer:
                trimmer.commit()
        return plan.split

    @contextlib.contextmanager
    def reading(self, batches: Iterable[Any]) -> Iterator[Iterator[Batch | None]]:
        """Yields this rank's batches, and then None for as long as another rank has more."""
        strategy, backward = self._strategy, self.transaction.backward
        if backward:
            backward.begin()
        read = partial(self.reader.read, grouped=bool(backward), checked=bool(self.transaction.way))
        with strategy.stepping(), self._model.tracking():
            yield strategy.in_step(batches, read, self.transaction.is_stream)
        if not self._most_parts and strategy.size == 1:
            raise ValueError("There are no batches. Is the loader empty, or an iterator used up?")

    def finish(self) -> StepReport:
        """Reduces and commits the gradients. All batches have run."""
        transaction, strategy = self.transaction, self._strategy
        way, backward, totals = transaction.way, transaction.backward, transaction.totals
        assert way is not None
        with self.planner.budget.limited():
            if backward and totals.samples:
                if not totals.differentiable:
                    raise ValueError(
                        "The loss has no gradient. Check that some parameter has "
                        "`requires_grad=True`, and that `compute_loss` uses no `.detach()`, "
                        "`.item()` or `torch.no_grad()`."
                    )
                strategy.reduce(list(backward.gradients.leaves.values()))
            self._model.buffer_changes.warn_of_losses()
            loss, losses = outlasting_oom(partial(self._losses, way.objective.dtype))
            way.tell_user(totals)
            outputs = transaction.result.outputs
            if backward:
                outputs = transaction.outputs.joined() if outputs is None else outputs
                self.planner.offloads_outputs = transaction.outputs.offloading
                transaction.outputs.clear()
                strategy.confirm()  # Clipping may communicate, so no rank may go on alone.
                backward.gradients.commit()
        effort = self._most_parts, self._retries, self._peak
        return StepReport(loss, totals.samples, *effort, outputs, way.runs_whole, losses)

    def _first_split(
        self, work: Pass, batch: Batch | None, before: Snapshot, ladder: Ladder
    ) -> Split:
        transaction, planner = self.transaction, self.planner
        if transaction.backward:
            planner.notice_optimizers(transaction.reserve)
        trials = partial(probe, work, transaction, planner.budget, batch, before) if batch else None
        trials = self._strategy.alone(trials)
        return planner.first_split(batch, transaction.reserve, trials, ladder.first)

    def _trimmer(self, work: Pass, batch: Batch | None) -> Trimmer | None:
        way = self.transaction.way
        if way and batch and self.planner.trims and has_mask(batch.data):
            make = self._strategy.alone(Trimmer.of)
            return make(work, way, batch) if make else None
        return None

    def _plan(
        self,
        batch: Batch | None,
        split: Split,
        before: Snapshot,
        trimmer: Trimmer | None,
        is_first: bool,
    ) -> Plan:
        way, reserve = self.transaction.way, self.transaction.reserve if is_first else None
        plain = partial(self.planner.plan, batch, split, reserve=reserve)
        if trimmer:
            return trimmer.plan(self.planner, split, before, plain)
        weighting = way.choose(batch, split.parts, before) if way else Weighting.NONE
        return self._strategy.padded(plain(weighting))

    def _attempt(
        self,
        work: Pass,
        batch: Batch | None,
        plan: Plan,
        trimmer: Trimmer | None,
        ladder: Ladder,
        is_first: bool,
    ) -> Result:
        model, planner = self._model, self.planner
        if batch and (planner.changes_batch is not False or not is_first):
            batch.keep_original(model.device)
        if plan.shape:
            planner.gauge.attempt(plan.shape, plan.split)
        micro_batches = self.transaction.begin_attempt(plan)
        trimmer = trimmer if plan.trims else None
        try:
            with (
                trimmer.guarding(micro_batches.before_each) if trimmer else _NOTHING,
                ladder.applied(plan.split.saving, plan.weighting)
                if plan.split.saving
                else _NOTHING,
            ):
                result = work.run(micro_batches)
                if trimmer or (plan.rows and not isinstance(plan.rows[0], slice)):
                    check = trimmer.check_outputs if trimmer else None
                    self.transaction.outputs.restore_order(plan.rows, check)
                elif batch and batch.lengths is not None:
                    self.transaction.outputs.repack(
                        [int(batch.lengths[r].sum()) for r in plan.rows]
                    )
        except Exception as error:
            if not isinstance(error, Replan) and not recognise(error):
                micro_batches.explain(error)
            raise
        finally:
            model.external.in_loss = False
        if batch:
            was_changed = batch.was_changed()
            planner.changes_batch = planner.changes_batch or was_changed
            if was_changed and plan.parts > 1:
                batch.require_unchanged(shared_only=True)
        planner.gauge.stop()
        return self.transaction.prepare(result, plan)

    def _record(self, batch: Batch | None, plan: Plan, search: Search | None) -> None:
        """Lets the planner learn, which it must not from a batch that raises."""
        failed, retries = (search.last_failed, search.retries) if search else (None, 0)
        peak = self.planner.record(batch, plan, failed, retries > 0)
        self._peak = max(filter(None, (peak, self._peak)), default=None)
        self._most_parts = max(self._most_parts, plan.parts)
        self._retries += retries
        if len(plan.rows) > 1 and batch and self._announces and (way := self.transaction.way):
            announce(self.planner, way.objective, batch, plan, bool(failed), self._strategy.where)

    def _losses(self, dtype: torch.dtype) -> tuple[Tensor, dict[str, Tensor]]:
        own, totals = self.transaction.result.loss, self.transaction.totals
        loss = self._reported(totals.loss() if own is None else own, dtype)
        if not totals.named:
            return loss, {}
        pairs = totals.losses().items()
        return loss, {n: loss if n == TRAINED else self._reported(v, dtype) for n, v in pairs}

    def _reported(self, loss: Number, dtype: torch.dtype) -> Tensor:
        # Not bf16, which would hide slow progress.
        dtype = torch.float64 if dtype is torch.float64 else torch.float32
        if isinstance(loss, Tensor):
            return loss if loss.dtype is dtype else loss.to(dtype)
        return torch.full((), loss, dtype=dtype, device=self._model.device)

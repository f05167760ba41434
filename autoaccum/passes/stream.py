"""Training on several batches as if they were one."""

from collections.abc import Hashable, Iterator
from typing import Any

from autoaccum.batch.split import Batch, MicroBatch
from autoaccum.checks.way import Way
from autoaccum.counts import Number, ratio, times
from autoaccum.loss.terms import Key, Term
from autoaccum.loss.totals import Totals
from autoaccum.memory.oom import outlasting_oom
from autoaccum.model.micro_batches import MicroBatches
from autoaccum.step.backward import Backward
from autoaccum.step.retry import Step
from autoaccum.step.transaction import Result

_SUMS = "sums"  # Plain sums have no divisor, so they share a pass and a set of gradients.


class Stream:
    """Batches that are read once, so that each term's divisor is known only at the end.

    Each mean gets a backward pass and a set of gradients of its own.
    """

    hears_model = False

    def __init__(self, step: Step, way: Way, backward: Backward) -> None:
        self._step, self._transaction, self._strategy = (
            step,
            step.transaction,
            step.transaction.strategy,
        )
        self._way, self._objective, self._backward = way, way.objective, backward
        self._guesses: dict[Key, Number] = {}
        self._groups: dict[Key, Hashable] = {}

    def run_all(self, batches: Iterator[Batch | None]) -> None:
        for batch in batches:
            self._step.run(self, batch)
            self._guesses, self._groups = self._new_guesses, self._new_groups
        with self._step.planner.budget.limited():
            self._backward.gradients.merge(outlasting_oom(self._factors))

    def probe(self, micro_batch: MicroBatch) -> None:
        roots = self._backward.explore(self._objective.call(micro_batch)[0])
        self._backward.run([(root, 1.0) for root in roots])

    def read(self, micro_batch: MicroBatch) -> tuple[list[Term], Any]:
        return self._objective.valued_terms(micro_batch)[1:]

    def run(self, micro_batches: MicroBatches) -> Result:
        way, batch, totals = self._way, micro_batches.batch, Totals()
        self._new_guesses, self._new_groups = dict(self._guesses), dict(self._groups)
        if way.runs_whole:
            with way.whole.running(micro_batches, self._backward.around) as whole:
                if whole and batch:
                    self._add(whole, batch, totals)
        elif batch:
            with way.unless_it_breaks(micro_batches.plan):
                for micro_batch in micro_batches:
                    self._add(micro_batch, batch, totals)
        return Result(totals)

    def _add(self, micro_batch: MicroBatch, batch: Batch, totals: Totals) -> None:
        backward, guesses = self._backward, self._new_guesses
        loss, found, outputs = self._objective.valued_terms(micro_batch)
        backward.explore(loss)
        if self._way.runs_whole:
            self._way.whole.require_no_leaks(loss)
        if micro_batch.real:
            totals.add(found, micro_batch.samples)
            if outputs is not None:
                self._transaction.outputs.add(outputs, micro_batch.samples)
        groups: dict[Hashable, list[Term]] = {}
        for term in found:
            if term.key not in guesses:
                guesses[term.key] = backward.guess_divisor(term, micro_batch, batch)
            wanted = _SUMS if term.count is None else term.key
            groups.setdefault(self._new_groups.setdefault(term.key, wanted), []).append(term)
        for number, (group, members) in enumerate(groups.items(), 1):
            backward.gradients.select(group)
            backward.run_terms(
                members,
                lambda key: ratio(float(micro_batch.real), guesses[key]),
                retain_graph=number < len(groups),
            )

    def _factors(self) -> dict[Hashable, Number]:
        size, totals = float(self._strategy.size), self._transaction.totals  # Ranks are averaged.
        factors: dict[Hashable, Number] = {_SUMS: size}
        for key, group in self._groups.items():
            if group == key:
                factors[key] = ratio(times(self._guesses[key], size), totals.divisor(key))
        return factors

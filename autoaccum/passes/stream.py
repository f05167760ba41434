"""Training on several batches as if they were one."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.batch import Batch, MicroBatch
from autoaccum.checks.way import Way
from autoaccum.counts import Number, as_floats, ratio, times
from autoaccum.loss.terms import Key, Term
from autoaccum.loss.totals import Totals
from autoaccum.memory.oom import outlasting_oom
from autoaccum.model.micro_batches import MicroBatches
from autoaccum.passes.backlog import Backlog, Entry
from autoaccum.rollback.rng import RNGState
from autoaccum.step.backward import Backward
from autoaccum.step.retry import Step
from autoaccum.step.transaction import Result

_FEW_MEANS = 4  # So many get a pass each, which needs no copy of the batches.
_SUMS, _MEANS = "sums", "means"  # The groups of terms that share a pass and a set of gradients.


class Stream:
    """Batches that are read once, so that each term's divisor is known only at the end.

    A few means get a backward pass and gradients each. Many share one, with guessed divisors. No
    batch can vouch for the counts of the next, so they are kept, and run again if the guesses
    turn out not to be in proportion to the divisors.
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
        self._shares: bool | None = None  # None until the first micro-batch has shown its terms.
        self._shared_factor = 0.0
        self._backlog = Backlog()
        self._split_changed = False

    def run_all(self, batches: Iterator[Batch | None]) -> None:
        """Runs each batch once, and those of the backlog again if need be."""
        for batch in batches:
            if self._shares and self._strategy.any(not self._backlog.copy(batch)):
                self._start_over(shares=False)
                self._backlog = Backlog()
            self._run_batch(batch)
        if self._shares and self._guessed_wrong():
            self._start_over(shares=True)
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
        if batch is None and self._shares is None:
            self._choose_sharing(None, [])
        if way.runs_whole:
            with way.whole.running(micro_batches, self._backward.around) as whole:
                if whole and batch:
                    self._add(whole, batch, totals)
        elif batch:
            with way.unless_it_breaks(micro_batches.plan):
                for micro_batch in micro_batches:
                    self._add(micro_batch, batch, totals)
        return Result(totals)

    def _run_batch(self, batch: Batch | None, replayed: Entry | None = None) -> None:
        least = replayed.split if replayed else None
        split, before = self._step.run(self, batch, least, exactly=bool(self._shares))
        self._guesses, self._groups = self._new_guesses, self._new_groups
        if replayed is not None:
            self._split_changed |= split != replayed.split
            replayed.split = split
        elif self._shares:
            self._backlog.commit(split, before.rng)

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
        if self._shares is None:
            self._choose_sharing(batch, found)
        groups: dict[Hashable, list[Term]] = {}
        for term in found:
            if term.key not in guesses:
                guesses[term.key] = backward.guess_divisor(term, micro_batch, batch)
            wanted = _SUMS if term.count is None else _MEANS if self._shares else term.key
            groups.setdefault(self._new_groups.setdefault(term.key, wanted), []).append(term)
        for number, (group, members) in enumerate(groups.items(), 1):
            backward.gradients.select(group)
            backward.run_terms(
                members,
                lambda key: ratio(float(micro_batch.real), guesses[key]),
                retain_graph=number < len(groups),
            )

    def _choose_sharing(self, batch: Batch | None, found: list[Term]) -> None:
        many = sum(term.count is not None for term in found) > _FEW_MEANS
        self._shares = self._strategy.any(many) and not self._strategy.any(
            (batch and batch.was_changed()) or not self._backlog.copy(batch)
        )

    def _guessed_wrong(self) -> bool:
        """Whether the shared gradients would need another factor for one term than for the next."""
        keys = [key for key, group in self._groups.items() if group == _MEANS]
        guesses, divisors = outlasting_oom(
            lambda: (_floats([self._guesses[key] for key in keys]), self._divisors(keys))
        )
        pairs = list(zip(guesses, divisors, strict=True))
        self._shared_factor = next((guess / divisor for guess, divisor in pairs if divisor), 0.0)
        expected = ((guess, divisor * self._shared_factor) for guess, divisor in pairs)
        return self._strategy.any(not all(self._agree(*pair) for pair in expected))

    def _start_over(self, shares: bool) -> None:
        """Runs the backlog again, and a third time if it does not give what it gave at first."""
        first = self._loss_so_far()
        self._replay(shares)
        second = self._loss_so_far()
        differs = self._strategy.any(not self._agree(first, second))
        if not (differs or (shares and self._guessed_wrong())):
            return
        self._replay(shares=False)
        # Noise of the loss's own does no harm, and would have moved it again.
        is_steady = abs(self._loss_so_far() - second) < abs(second - first) / 1000
        if differs and is_steady and not self._strategy.any(self._split_changed):
            self._transaction.totals.doubt = (
                "its many terms make the batches run twice, and it depends on something that "
                "changes while they are read"
            )

    def _replay(self, shares: bool) -> None:
        keys = list(self._transaction.totals.sums) if shares else []
        self._guesses = dict(zip(keys, outlasting_oom(lambda: self._divisors(keys)), strict=True))
        self._shares, self._groups = shares, {}
        now = RNGState(self._objective.model.devices)  # The loader may have drawn from it.
        self._transaction.start_over()
        for entry in self._backlog.entries:
            entry.rng.restore()
            self._run_batch(entry.batch(self._step.reader), entry)
        now.restore()

    def _divisors(self, keys: list[Key]) -> list[float]:
        return _floats([self._transaction.totals.divisor(key) for key in keys])

    def _loss_so_far(self) -> float:
        return outlasting_oom(lambda: float(self._transaction.totals.loss()))

    def _agree(self, first: float, second: float) -> bool:
        tolerance = 1e-12 if self._objective.dtype is torch.float64 else 1e-6
        both_nan = math.isnan(first) and math.isnan(second)
        return both_nan or math.isclose(first, second, rel_tol=tolerance)

    def _factors(self) -> dict[Hashable, Number]:
        size, totals = float(self._strategy.size), self._transaction.totals  # Ranks are averaged.
        factors: dict[Hashable, Number] = {_SUMS: size, _MEANS: size * self._shared_factor}
        for key, group in self._groups.items():
            if group == key:
                factors[key] = ratio(times(self._guesses[key], size), totals.divisor(key))
        return factors


def _floats(numbers: list[Number]) -> list[float]:
    read = iter(as_floats([number for number in numbers if isinstance(number, Tensor)]))
    return [next(read) if isinstance(number, Tensor) else number for number in numbers]

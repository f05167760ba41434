"""Training on one batch, which can be read again."""

from functools import partial
from typing import Any

from torch import Tensor

from autoaccum.batch.merge import Outputs
from autoaccum.batch.split import Batch, MicroBatch
from autoaccum.checks.way import Way
from autoaccum.counts import Number, ratio, times
from autoaccum.loss import named, terms
from autoaccum.loss.terms import Key, Returned, Term
from autoaccum.loss.totals import Totals
from autoaccum.loss.unsplit import GuardedLoss
from autoaccum.memory.oom import outlasting_oom
from autoaccum.model.micro_batches import MicroBatches
from autoaccum.parallel.strategy import Strategy
from autoaccum.planning.plan import Replan, Weighting
from autoaccum.step.backward import Backward
from autoaccum.step.transaction import Result

Guess = tuple[Key, Number]  # Of the divisor of a term, by which all gradients have been divided.


class Train:
    hears_model = False

    def __init__(self, way: Way, backward: Backward, outputs: Outputs, strategy: Strategy) -> None:
        self._way, self._objective, self._backward = way, way.objective, backward
        self._outputs, self._strategy = outputs, strategy

    def probe(self, micro_batch: MicroBatch) -> None:
        objective = self._objective
        with objective.scalars.recording() as values:
            loss = objective.call(micro_batch)[0]
        if isinstance(loss, Tensor):  # Learning this later could compile the model twice.
            objective.scalars.learn(GuardedLoss(loss, micro_batch.samples, objective.rule, values))
        self._backward.run([(root, 1.0) for root in self._backward.explore(loss)])

    def read(self, micro_batch: MicroBatch) -> tuple[list[Term], Any]:
        return self._objective.valued_terms(micro_batch)[1:]

    def run(self, micro_batches: MicroBatches) -> Result:
        match micro_batches.plan.weighting:
            case Weighting.NONE:
                return self._unsplit(next(iter(micro_batches)))
            case Weighting.WHOLE_LOSS:
                return self._whole_loss(micro_batches)
            case Weighting.COUNTS_FIRST:
                return self._counts_first(micro_batches)
            case _:
                return self._one_pass(micro_batches, was_counted=False)

    def _unsplit(self, batch: MicroBatch, weight: float = 1.0) -> Result:
        objective, backward, totals = self._objective, self._backward, Totals()
        with objective.scalars.recording() as values:
            loss, outputs, names = objective.call(batch)
        roots, samples = backward.explore(loss), batch.samples
        if names:  # Their graphs may hold activations that backward would not free.
            totals.add_named(named.as_whole(names, samples, values), samples)
            del names
        if self._way.runs_whole:
            whole = self._way.whole
            whole.require_no_leaks(loss)
            outputs, samples = whole.own(outputs), whole.samples
        if outputs is not None:
            self._outputs.add(outputs, samples)
        if not isinstance(loss, Tensor):
            found = terms.read(loss, batch, objective.rule, {})
            totals.add(found, batch.samples)
            backward.run_terms(found, lambda key: ratio(weight, totals.divisor(key)))
            return Result(totals, is_joined=True)
        guarded = GuardedLoss(loss, batch.samples, objective.rule, values)
        if objective.scalars.learn(guarded) and guarded.any_empty():  # The host waits, this once.
            raise Replan("an empty term hides the values of the others")
        value = guarded.value()
        totals.samples, totals.differentiable = batch.samples, bool(roots)
        backward.run([(root, weight) for root in roots])
        return Result(totals, is_joined=True, loss=value)

    def _whole_loss(self, micro_batches: MicroBatches) -> Result:
        whole, own, loss = self._way.whole, Result(), None
        with whole.running(micro_batches, self._backward.around) as batch:
            if batch:
                own = self._unsplit(batch, whole.weight)
        if batch:
            loss = own.totals.loss() if own.loss is None else own.loss
        return Result(whole.totals(loss, own.totals, micro_batches.plan))

    def _one_pass(self, micro_batches: MicroBatches, was_counted: bool) -> Result:
        """Right if one weight for each micro-batch suits all of its terms."""
        totals, guess = Totals(), None
        for micro_batch in micro_batches:
            assert micro_batches.batch is not None
            guess = self._add_weighted(micro_batch, micro_batches.batch, totals, guess)
        return Result(totals, settle=partial(self._settle, guess, was_counted))

    def _add_weighted(
        self, micro_batch: MicroBatch, batch: Batch, totals: Totals, earlier: Guess | None
    ) -> Guess:
        backward = self._backward
        loss, roots, found = self._forward(micro_batch)
        lead = found[0]
        key, guess = earlier or (lead.key, backward.guess_divisor(lead, micro_batch, batch))
        if micro_batch.real:
            totals.add(found, micro_batch.samples)
        unusual = isinstance(lead.count, Tensor) or not lead.count
        if not micro_batch.real or (len(found) == 1 and lead.divided and unusual):
            # Starting below the user's division keeps a 0/0 out of the gradients.
            backward.run_terms(found, lambda _: micro_batch.real / guess)
        elif isinstance(loss, Tensor):
            weight = 1.0 if lead.count is None else lead.count / guess
            backward.run([(root, weight) for root in roots])
        else:
            counts: dict[Key, Any] = {term.key: term.count for term in found}
            backward.run_terms(
                found,
                lambda k: (1.0 if k == lead.key else ratio(counts[lead.key], counts[k])) / guess,
            )
        return key, guess

    def _settle(self, guess: Guess | None, was_counted: bool, totals: Totals) -> None:
        self._objective.counts_first = not totals.is_proportional()
        if self._objective.counts_first:
            if not was_counted:
                raise Replan("the terms of the loss need different weights")
            totals.doubt = "its counts change from one run of a micro-batch to the next"
            self._way.review(totals)
        if guess:
            (key, divisor), ranks = guess, self._strategy.size  # Their gradients are averaged.
            factor = outlasting_oom(lambda: ratio(times(divisor, ranks), totals.divisor(key)))
            self._backward.gradients.scale(factor)

    def _counts_first(self, micro_batches: MicroBatches) -> Result:
        totals = self._count(micro_batches)
        if totals.is_proportional():
            return self._one_pass(micro_batches, was_counted=True)
        for micro_batch in micro_batches:
            self._add_counted(micro_batch, totals)
        self._backward.gradients.scale(self._strategy.size)
        return Result(totals, is_joined=True)

    def _count(self, micro_batches: MicroBatches) -> Totals:
        objective, totals = self._objective, Totals()
        before = objective.model.snapshot()
        objective.expect_several_terms()
        with objective.without_activations():
            for micro_batch in micro_batches.each(duplicate=True):
                loss, found, _ = objective.valued_terms(micro_batch)
                self._backward.explore(loss)
                if micro_batch.real:
                    totals.add(found, micro_batch.samples)
        self._strategy.reset()
        before.restore()
        return self._way.join(totals)

    def _add_counted(self, micro_batch: MicroBatch, totals: Totals) -> None:
        _loss, _, found = self._forward(micro_batch)
        weight = float(micro_batch.real)
        self._backward.run_terms(found, lambda key: ratio(weight, totals.divisor(key)))

    def _forward(self, micro_batch: MicroBatch) -> tuple[Returned, list[Tensor], list[Term]]:
        loss, found, outputs = self._objective.terms(micro_batch, recording=False)
        roots = self._backward.explore(loss)
        if outputs is not None and micro_batch.real:
            self._outputs.add(outputs, micro_batch.samples)
        return loss, roots, found

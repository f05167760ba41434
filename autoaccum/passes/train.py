"""Training on one batch, which can be read again."""

from typing import Any

from torch import Tensor

from autoaccum.batch.batch import Batch
from autoaccum.counts import Number, ratio, times
from autoaccum.loss import terms
from autoaccum.loss.terms import Key
from autoaccum.loss.totals import Totals
from autoaccum.loss.unsplit import GuardedLoss
from autoaccum.model.tracked import MicroBatch
from autoaccum.planning.policy import Split
from autoaccum.step.backward import Training
from autoaccum.step.search import Replan


class OneBatch(Training):
    """One pass if one weight per micro-batch suits all terms; otherwise the counts come first."""

    _whole_loss: Tensor | None = None

    def final_loss(self) -> Number:
        return super().final_loss() if self._whole_loss is None else self._whole_loss

    def rehearse(self, piece: MicroBatch) -> None:
        objective = self.objective
        with objective.scalars.recording() as values:
            loss = objective.call(piece)[0]
        if isinstance(loss, Tensor):  # Learning this later could compile the model twice.
            objective.scalars.learn(GuardedLoss(loss, piece.samples, objective.rule, values))
        self.push([(root, 1.0) for root in self.explore(loss)])

    def run(self, batch: Batch | None, plan: Split) -> None:
        objective, size = self.objective, self.space.peers.size
        self._whole_loss = None
        if not self._is_split:
            self._run_unsplit(next(self.space.pieces(batch, plan)))
            return
        if self.runs_whole:
            self._run_whole(batch, plan)
            return
        counted = self._count(batch, plan) if objective.counts_first else None
        if counted and not counted.is_proportional():
            for piece in self.space.pieces(batch, plan, ahead=self.ahead):
                self._push_counted(piece, counted)
            self.gradients.scale(size)  # The ranks' gradients are averaged.
            self.pending = counted
            return
        ledger = objective.ledger()
        self._guess: tuple[Key, Number] | None = None
        for piece in self.space.pieces(batch, plan, ahead=self.ahead):
            assert batch is not None
            self._push_weighted(piece, batch, ledger)
        self.pending = self.over_ranks(ledger)
        objective.counts_first = not self.pending.is_proportional()
        if objective.counts_first and not counted:
            raise Replan
        if objective.counts_first:
            self.pending.doubt = "its counts change from one run of a micro-batch to the next"
            self.vetting.review(self.pending)
        if self._guess:
            key, guess = self._guess
            self.gradients.scale(ratio(times(guess, size), self.pending.divisor(key)))

    def _run_whole(self, batch: Batch | None, plan: Split) -> None:
        with self.whole.running(batch, plan, self.backward_pass) as piece:
            if piece:
                self._run_unsplit(piece, self.whole.weight)
        loss = self.pending.loss() if self._whole_loss is None else self._whole_loss
        self._whole_loss = None
        self.close_whole(loss if piece else None, plan, self.pending.differentiable)

    def _run_unsplit(self, piece: MicroBatch, weight: float = 1.0) -> None:
        objective = self.objective
        with objective.scalars.recording() as values:
            loss, outputs = objective.call(piece)
        roots = self.explore(loss)
        if self.runs_whole:
            self.whole.require_no_leaks(loss)
            self.deliver(self.whole.own(outputs), MicroBatch(None, self.whole.samples))
        else:
            self.deliver(outputs, piece)
        self.pending = ledger = objective.ledger()
        if not isinstance(loss, Tensor):
            found = terms.read(loss, piece.samples, objective.rule, {})
            ledger.add(found, piece.samples)
            self.push_terms(found, lambda key: ratio(weight, ledger.divisor(key)))
            return
        guarded = GuardedLoss(loss, piece.samples, objective.rule, values)
        if objective.scalars.learn(guarded) and guarded.any_empty():  # The host waits, this once.
            raise Replan
        self._whole_loss = guarded.value()
        ledger.samples, ledger.differentiable = piece.samples, bool(roots)
        self.push([(root, weight) for root in roots])

    def _push_weighted(self, piece: MicroBatch, batch: Batch, ledger: Totals) -> None:
        loss, outputs = self.objective.call(piece)
        roots = self.explore(loss)
        self.deliver(outputs, piece)
        found = terms.read(loss, piece.samples, self.objective.rule, {})
        lead = found[0]
        self._guess = self._guess or (lead.key, self.guess_divisor(lead, piece, batch))
        guess = self._guess[1]
        if piece.real:
            ledger.add(found, piece.samples)
        unusual = isinstance(lead.count, Tensor) or not lead.count
        if not piece.real or (len(found) == 1 and lead.divided and unusual):
            # Starting below the user's division keeps a 0/0 out of the gradients.
            self.push_terms(found, lambda _: piece.real / guess)
        elif isinstance(loss, Tensor):
            weight = 1.0 if lead.count is None else lead.count / guess
            self.push([(root, weight) for root in roots])
        else:
            counts: dict[Key, Any] = {term.key: term.count for term in found}
            self.push_terms(
                found,
                lambda k: (1.0 if k == lead.key else ratio(counts[lead.key], counts[k])) / guess,
            )

    def _count(self, batch: Batch | None, plan: Split) -> Totals:
        before, ledger = self.space.snapshot(), self.objective.ledger()
        self.objective.expect_several_terms()
        with self.objective.without_activations():
            for piece in self.space.pieces(batch, plan, duplicate=True):
                loss, found, _ = self.objective.valued_terms(piece)
                self.explore(loss)
                if piece.real:
                    ledger.add(found, piece.samples)
        self.space.ranks.reset()
        before.restore()
        return self.over_ranks(ledger)

    def _push_counted(self, piece: MicroBatch, counted: Totals) -> None:
        loss, outputs = self.objective.call(piece)
        self.explore(loss)
        self.deliver(outputs, piece)
        found = terms.read(loss, piece.samples, self.objective.rule, {})
        self.push_terms(found, lambda key: ratio(float(piece.real), counted.divisor(key)))

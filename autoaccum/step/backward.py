"""The training jobs: each weights micro-batches so that their gradients add up to the batch's."""

import math
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor

from autoaccum.memory.planner import Planner
from autoaccum.memory.policy import Plan
from autoaccum.memory.probe import missing_state_bytes
from autoaccum.memory.tracker import bytes_of
from autoaccum.step import graph, terms
from autoaccum.step.attempts import Again
from autoaccum.step.batches import Batch
from autoaccum.step.gradients import Gradients
from autoaccum.step.ledger import Ledger
from autoaccum.step.numbers import Number, at_least, ratio, where
from autoaccum.step.objective import Objective
from autoaccum.step.outputs import Outputs
from autoaccum.step.scoring import Scoring
from autoaccum.step.snapshot import Snapshot
from autoaccum.step.terms import Key, Returned, Term
from autoaccum.step.workspace import Piece


class Training(Scoring):
    """What every way of computing the gradient has in common."""

    trains = True

    def __init__(self, objective: Objective, planner: Planner, scaler: Any, stream: bool) -> None:
        super().__init__(objective, planner, stream)
        self.space.ranks.protect_gradients()
        self.gradients = Gradients([p for p in self.space.parameters if p.requires_grad])
        self._scaler = scaler
        self._outputs = Outputs()
        if scaler is not None and self.space.peers.size > 1:
            scaler.scale(torch.zeros((), device=self.space.device))  # A rank may get no data.

    def first_plan(self, batch: Batch | None, before: Snapshot) -> Plan:
        if batch is not None and batch.leaves:
            self.gradients.adopt(batch.leaves)
        return super().first_plan(batch, before)

    def rehearse(self, piece: Piece) -> None:
        self.push([(root, 1.0) for root in self.explore(self.objective.call(piece)[0])])

    def explore(self, loss: Returned) -> list[Tensor]:
        """The tensors to start backward from. Any leaves outside the model, such as a criterion's,
        are adopted first."""
        roots = [loss] if isinstance(loss, Tensor) else [term.total for term in loss]
        roots = [root for root in roots if root.requires_grad]
        objective = self.objective
        # Walking the graph takes time, so one of a size that had no such leaves is trusted.
        if objective.graph_size not in objective.plain_graph_sizes:
            for root in roots:
                self.gradients.adopt(graph.leaves_of(root))
            if self.gradients.leaves.keys() <= set(map(id, self.space.parameters)):
                objective.plain_graph_sizes.add(objective.graph_size)
        return roots

    def push(self, seeds: list[tuple[Any, Number]], retain_graph: bool = False) -> None:
        scaler, roots, grads = self._scaler, [], []
        for root, value in seeds:
            roots.append(root)
            seed = graph.seed_for(root, value)
            grads.append(seed if scaler is None else scaler.scale(seed))
        if roots:
            graph.backward(roots, grads, retain_graph)

    def push_terms(self, found: list[Term], unit: Callable[[Key], Number], **options: bool) -> None:
        """Adds the gradient of each term's total, times `unit(its key)`."""
        seeds = [(root, slope * unit(term.key)) for term in found for root, slope in term.roots]
        self.push(seeds, **options)

    def deliver(self, outputs: Any, piece: Piece) -> None:
        if outputs is not None and piece.real:
            self._outputs.add(outputs, piece.samples)

    def guess_divisor(self, term: Term, piece: Piece, batch: Batch) -> Number:
        """Stands in for the batch's count until that is known, keeping fp16 gradients in range."""
        if term.count is None:
            return 1.0
        if piece.samples == batch.samples and not self.joins:
            return where(term.count == 0, 1.0, term.count)
        guess = at_least(term.count, term.capacity or piece.samples) * (
            batch.samples / piece.samples
        )
        # FSDP2 adds up the ranks' gradients during backward, so they need the same one.
        return max(self.space.peers.gather(float(guess))) if self.space.ranks.sharded else guess

    def keep(self) -> None:
        super().keep()
        self._outputs.keep()

    def discard(self) -> None:
        self.gradients.discard_batch()
        self._outputs.discard()

    def roll_back(self) -> None:
        self._outputs.clear()
        self.gradients.roll_back()

    def reserve(self) -> int:
        return missing_state_bytes(self.space.optimizers)

    def finish(self) -> Any:
        if self.ledger.samples and not self.ledger.differentiable:
            raise ValueError(
                "The loss has no gradient. Check that some parameter has `requires_grad=True`, "
                "and that `compute_loss` uses no `.detach()`, `.item()` or `torch.no_grad()`."
            )
        super().finish()
        outputs = self._outputs.joined()
        if self.ledger.samples:
            self.space.ranks.reduce(list(self.gradients.leaves.values()))
        self.gradients.commit()
        return outputs


def _is_plainly_finite(loss: Returned) -> TypeGuard[Tensor]:
    """Whether `loss` is a scalar with a gradient and no 0/0 in it, as seen without waiting."""
    plain = type(loss) is Tensor and loss.is_cpu and loss.requires_grad and not loss.ndim
    return plain and math.isfinite(loss.item())  # type: ignore[union-attr]


class OneBatch(Training):
    """One pass if one weight per micro-batch suits all terms; otherwise the counts come first."""

    _whole_loss: Tensor | None = None

    def loss(self) -> Tensor:
        return super().loss() if self._whole_loss is None else self._whole_loss

    def run(self, batch: Batch | None, plan: Plan) -> None:
        objective, size = self.objective, self.space.peers.size
        self._whole_loss = None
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
            raise Again
        if objective.counts_first:
            self.pending.doubt = "its counts change from one run of a micro-batch to the next"
        if self._guess and (self.joins or plan.parts > 1):
            key, guess = self._guess
            self.gradients.scale(ratio(guess * size, self.pending.divisor(key)))

    def _push_weighted(self, piece: Piece, batch: Batch, ledger: Ledger) -> None:
        loss, outputs = self.objective.call(piece)
        roots = self.explore(loss)
        self.deliver(outputs, piece)
        if piece.samples == batch.samples and not self.joins and _is_plainly_finite(loss):
            self.push([(loss, 1.0)])  # Nothing to weight, so nothing to read.
            self._whole_loss = loss.detach() if loss.itemsize > 2 else loss.detach().float()
            ledger.samples, ledger.differentiable = piece.samples, True
            return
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

    def _count(self, batch: Batch | None, plan: Plan) -> Ledger:
        before, ledger = self.space.snapshot(), self.objective.ledger()
        self.objective.expect_several_terms()
        with self.objective.without_activations():
            for piece in self.space.pieces(batch, plan, duplicate=True):
                found = self.objective.valued_terms(piece)[1]
                if piece.real:
                    ledger.add(found, piece.samples)
        self.space.ranks.reset()
        before.restore()
        return self.over_ranks(ledger)

    def _push_counted(self, piece: Piece, counted: Ledger) -> None:
        loss, outputs = self.objective.call(piece)
        self.explore(loss)
        self.deliver(outputs, piece)
        found = terms.read(loss, piece.samples, self.objective.rule, {})
        self.push_terms(found, lambda key: ratio(float(piece.real), counted.divisor(key)))


class Stream(Training):
    """Batches that are read once: each term gets a backward pass and gradients of its own."""

    def __init__(self, objective: Objective, planner: Planner, scaler: Any, stream: bool) -> None:
        super().__init__(objective, planner, scaler, stream)
        self._guesses: dict[Key, Number] = {}

    def run(self, batch: Batch | None, plan: Plan) -> None:
        ledger = self.objective.ledger()
        self._new_guesses = dict(self._guesses)
        for piece in self.space.pieces(batch, plan, ahead=self.ahead):
            assert batch is not None
            self._push_each(piece, batch, ledger)
        self.pending = self.over_ranks(ledger)

    def _push_each(self, piece: Piece, batch: Batch, ledger: Ledger) -> None:
        loss, found, outputs = self.objective.valued_terms(piece)
        self.explore(loss)
        if piece.real:
            ledger.add(found, piece.samples)
            self.deliver(outputs, piece)
        guesses = self._new_guesses
        for term in found:
            if term.key not in guesses:
                guesses[term.key] = self.guess_divisor(term, piece, batch)
            self.gradients.select(term.key)
            last = term is found[-1]
            self.push_terms([term], lambda key: piece.real / guesses[key], retain_graph=not last)

    def keep(self) -> None:
        super().keep()
        self._guesses = self._new_guesses
        self.gradients.keep_batch()

    def reserve(self) -> int:
        held = 0 if self.gradients.held else bytes_of(self.gradients.leaves.values())
        return super().reserve() + held

    def finish(self) -> Any:
        size, divisor = self.space.peers.size, self.ledger.divisor
        self.gradients.merge({k: ratio(g * size, divisor(k)) for k, g in self._guesses.items()})
        return super().finish()

"""The training jobs: each weights micro-batches so that their gradients add up to the batch's."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.optimizers import missing_state_bytes, step_blocks
from autoaccum.memory.planner import Planner
from autoaccum.memory.policy import Plan
from autoaccum.memory.tracker import bytes_of
from autoaccum.step import graph, terms
from autoaccum.step.attempts import Again
from autoaccum.step.batches import Batch
from autoaccum.step.gradients import Gradients
from autoaccum.step.ledger import Ledger
from autoaccum.step.modes import replays_cuda_graphs
from autoaccum.step.numbers import Number, at_least, ratio, times
from autoaccum.step.objective import Objective
from autoaccum.step.outputs import DeviceOutputs
from autoaccum.step.scoring import Scoring
from autoaccum.step.snapshot import Snapshot
from autoaccum.step.terms import Key, Returned, Term
from autoaccum.step.unsplit import GuardedLoss
from autoaccum.step.workspace import Piece

_NOTHING = contextlib.nullcontext()


class Training(Scoring):
    """What every way of computing the gradient has in common."""

    trains = True

    def __init__(self, objective: Objective, planner: Planner, scaler: Any, stream: bool) -> None:
        super().__init__(objective, planner, stream)
        self.gradients = Gradients(())
        self._scaler = scaler
        self._outputs = DeviceOutputs(self.space.memory, objective.offloads_outputs)
        self._is_split = True
        self._is_short = self._ran_out = self._can_go_finer = False

    def begin(self) -> None:
        space, scaler = self.space, self._scaler
        space.ranks.protect_gradients()
        self.gradients.adopt([p for p in space.parameters if p.requires_grad])
        if scaler is not None and space.peers.size > 1:  # A rank may get no data.
            outlasting_oom(lambda: scaler.scale(torch.zeros((), device=space.device)))

    def first_plan(self, batch: Batch | None, before: Snapshot) -> Plan:
        if batch is not None and batch.leaves:
            self.gradients.adopt(batch.leaves)
        states = sum(len(optimizer.state) for optimizer in self.space.optimizers)
        self.planner.notice(states, self._reserve)
        return super().first_plan(batch, before)

    def start(self, batch: Batch | None, plan: Plan, is_first: bool) -> None:
        super().start(batch, plan, is_first)
        self._is_split = plan.parts > 1 or self.joins
        self._is_short = self.planner.is_short_of_memory or self._ran_out
        # The finest split is run just as a plain loop would run it.
        self._can_go_finer = (
            batch is not None and not batch.refusal and plan.parts < batch.shape.units
        )
        if self._is_short:
            self.space.memory.prevent_fragmentation()
            if plan.parts > 1 and self._can_go_finer and not self.space.ranks.sharded:
                self.gradients.place(self.objective.dense_gradients)

    def conclude(self, batch: Batch | None, plan: Plan) -> None:
        super().conclude(batch, plan)
        self.gradients.drop_unused()
        if self._is_short:
            self._note_gradients()
        if not self.ledger.pieces and self.planner.retries:
            self._leave_room_for_update()

    def _note_gradients(self) -> None:
        grads = ((id(parameter), parameter.grad) for parameter in self.space.parameters)
        self.objective.dense_gradients = [
            key for key, grad in grads if type(grad) is Tensor and grad.layout is torch.strided
        ]

    def _leave_room_for_update(self) -> None:
        """The optimizer's step cannot be retried, so this attempt fails in its place."""
        space = self.space
        if self._is_short and self.planner.is_new:
            space.memory.free()  # Or the optimizer's state would settle among the activations.
        for card in space.cards if self._can_go_finer and space.optimizers else ():
            blocks = partial(step_blocks, space.optimizers, card.device)
            card.require_unfragmented(blocks, always=self._is_short)

    def make_room(self, last_resort: bool) -> bool:
        self._ran_out = True
        return self._outputs.make_room(last_resort)

    def rehearse(self, piece: Piece) -> None:
        self.push([(root, 1.0) for root in self.explore(self.objective.call(piece)[0])])

    def after_trials(self) -> None:
        self._note_gradients()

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
            with self.backward_pass(roots):
                graph.backward(roots, grads, retain_graph)

    def backward_pass(self, roots: list[Any]) -> contextlib.AbstractContextManager[None]:
        """Surrounds every backward pass."""
        gauge = self.planner.gauge
        if gauge.wants_samples():
            for node in graph.nodes_of(roots):
                if node.next_functions:  # A leaf's node may outlive the pass.
                    node.register_hook(gauge.sample)
        overwritten = self._is_split and replays_cuda_graphs(self.space.device)
        return self.gradients.copying_new() if overwritten else _NOTHING

    def push_terms(self, found: list[Term], unit: Callable[[Key], Number], **options: bool) -> None:
        """Adds the gradient of each term's total, times `unit(its key)`."""
        seeds = [
            (root, times(slope, unit(term.key))) for term in found for root, slope in term.roots
        ]
        self.push(seeds, **options)

    def deliver(self, outputs: Any, piece: Piece) -> None:
        if outputs is not None and piece.real:
            self._outputs.add(outputs, piece.samples)

    def guess_divisor(self, term: Term, piece: Piece, batch: Batch) -> Number:
        """Stands in for the batch's count until that is known, keeping fp16 gradients in range."""
        if term.count is None:
            return 1.0
        guess = at_least(term.count, term.capacity or piece.samples)
        guess = times(guess, batch.samples / piece.samples)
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

    def reserve(self, device: torch.device) -> int:
        return missing_state_bytes(self.space.optimizers, device)

    def finish(self) -> Any:
        if self.ledger.samples and not self.ledger.differentiable:
            raise ValueError(
                "The loss has no gradient. Check that some parameter has `requires_grad=True`, "
                "and that `compute_loss` uses no `.detach()`, `.item()` or `torch.no_grad()`."
            )
        super().finish()
        outputs = self._outputs.joined()
        self.objective.offloads_outputs = self._outputs.offloading
        self._outputs.clear()
        if self.ledger.samples:
            self.space.ranks.reduce(list(self.gradients.leaves.values()))
        self.gradients.commit()
        return outputs


class OneBatch(Training):
    """One pass if one weight per micro-batch suits all terms; otherwise the counts come first."""

    _whole_loss: Tensor | None = None

    def final_loss(self) -> Number:
        return super().final_loss() if self._whole_loss is None else self._whole_loss

    def rehearse(self, piece: Piece) -> None:
        objective = self.objective
        with objective.scalars.recording() as values:
            loss = objective.call(piece)[0]
        if isinstance(loss, Tensor):  # Learning this later could compile the model twice.
            objective.scalars.learn(GuardedLoss(loss, piece.samples, objective.rule, values))
        self.push([(root, 1.0) for root in self.explore(loss)])

    def run(self, batch: Batch | None, plan: Plan) -> None:
        objective, size = self.objective, self.space.peers.size
        self._whole_loss = None
        if not self._is_split:
            self._run_unsplit(next(self.space.pieces(batch, plan)))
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
            raise Again
        if objective.counts_first:
            self.pending.doubt = "its counts change from one run of a micro-batch to the next"
        if self._guess:
            key, guess = self._guess
            self.gradients.scale(ratio(times(guess, size), self.pending.divisor(key)))

    def _run_unsplit(self, piece: Piece) -> None:
        objective = self.objective
        with objective.scalars.recording() as values:
            loss, outputs = objective.call(piece)
        roots = self.explore(loss)
        self.deliver(outputs, piece)
        self.pending = ledger = objective.ledger()
        if not isinstance(loss, Tensor):
            found = terms.read(loss, piece.samples, objective.rule, {})
            ledger.add(found, piece.samples)
            self.push_terms(found, lambda key: ratio(1.0, ledger.divisor(key)))
            return
        guarded = GuardedLoss(loss, piece.samples, objective.rule, values)
        if objective.scalars.learn(guarded) and guarded.any_empty:  # The host waits, this once.
            raise Again
        self._whole_loss = guarded.value()
        ledger.samples, ledger.differentiable = piece.samples, bool(roots)
        self.push([(root, 1.0) for root in roots])

    def _push_weighted(self, piece: Piece, batch: Batch, ledger: Ledger) -> None:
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

    def reserve(self, device: torch.device) -> int:
        leaves = (leaf for leaf in self.gradients.leaves.values() if leaf.device == device)
        return super().reserve(device) + (0 if self.gradients.held else bytes_of(leaves))

    def finish(self) -> Any:
        size, divisor = self.space.peers.size, self.ledger.divisor
        guesses = self._guesses.items()
        self.gradients.merge(
            outlasting_oom(lambda: {k: ratio(times(g, size), divisor(k)) for k, g in guesses})
        )
        return super().finish()

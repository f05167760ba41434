"""The base of the training jobs, which weight micro-batches to give the batch's gradient."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.batch import Batch
from autoaccum.batch.outputs import DeviceOutputs
from autoaccum.checks.way import Scoring
from autoaccum.counts import Number, at_least, times
from autoaccum.internals import engine
from autoaccum.internals.modes import replays_cuda_graphs
from autoaccum.loss.objective import Objective
from autoaccum.loss.terms import Key, Returned, Term
from autoaccum.memory.oom import outlasting_oom
from autoaccum.model.tracked import MicroBatch
from autoaccum.planning.optimizers import missing_state_bytes, step_blocks
from autoaccum.planning.planner import Planner
from autoaccum.planning.policy import Split
from autoaccum.rollback.gradients import Gradients
from autoaccum.rollback.placement import Placement
from autoaccum.rollback.snapshot import Snapshot

_NOTHING = contextlib.nullcontext()


class Training(Scoring):
    """What every way of computing the gradient has in common."""

    trains = True

    def __init__(self, objective: Objective, planner: Planner, scaler: Any, stream: bool) -> None:
        super().__init__(objective, planner, stream)
        reserve = partial(missing_state_bytes, self.space.optimizers)
        self._placement = Placement(self.space, reserve)
        self.gradients = Gradients((), self._placement)
        self._scaler = scaler
        self._outputs = DeviceOutputs(self.space.memory, objective.offloads_outputs)
        self._is_split, self._parts = True, 0
        self._is_short = self._ran_out = self._can_go_finer = False

    def begin(self) -> None:
        space, scaler = self.space, self._scaler
        space.ranks.protect_gradients()
        self.gradients.adopt([p for p in space.parameters if p.requires_grad])
        if scaler is not None and space.peers.size > 1:  # A rank may get no data.
            outlasting_oom(lambda: scaler.scale(torch.zeros((), device=space.device)))

    def first_plan(self, batch: Batch | None, before: Snapshot) -> Split:
        if batch is not None and batch.leaves:
            self.gradients.adopt(batch.leaves)
        states = sum(len(optimizer.state) for optimizer in self.space.optimizers)
        self.planner.notice(states, self._reserve)
        return super().first_plan(batch, before)

    def start(self, batch: Batch | None, plan: Split, is_first: bool) -> None:
        super().start(batch, plan, is_first)
        self._is_split = plan.parts > 1 or self.joins
        self._is_short = self.planner.is_short_of_memory or self._ran_out
        # The finest split is run just as a plain loop would run it.
        self._can_go_finer = (
            batch is not None and not batch.refusal and plan.parts < batch.shape.units
        )
        self._parts, placement = plan.parts, self._placement
        placement.ran_out, placement.took_device = self._ran_out, False
        if self._is_split:
            placement.rise = self.planner.gauge.expected_rise(batch.shape, plan) if batch else None
            self.gradients.fold_held()
        if self._is_short:
            self.space.memory.prevent_fragmentation()
            if plan.parts > 1 and self._can_go_finer and not self.space.ranks.sharded:
                self.gradients.place(self.objective.dense_gradients)

    def conclude(self, batch: Batch | None, plan: Split) -> None:
        super().conclude(batch, plan)
        self.gradients.complete()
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
            space.memory.empty_cache()  # Or the optimizer's state would settle in it.
        for card in space.cards if self._can_go_finer and space.optimizers else ():
            blocks = partial(step_blocks, space.optimizers, card.device)
            card.require_unfragmented(blocks, always=self._is_short)

    def make_room(self, last_resort: bool) -> str | None:
        self._ran_out = True
        if self._outputs.make_room(last_resort):
            return "keeping the extra outputs on the host"
        if last_resort and self._placement.took_device:
            return "keeping the float32 sums on the host"
        return super().make_room(last_resort)

    def rehearse(self, piece: MicroBatch) -> None:
        self.push([(root, 1.0) for root in self.explore(self.objective.call(piece)[0])])

    def after_trials(self) -> None:
        self._note_gradients()

    def explore(self, loss: Returned) -> list[Tensor]:
        """The tensors to start backward from. Any leaves outside the model, such as a criterion's,
        are adopted first."""
        roots = [loss] if isinstance(loss, Tensor) else [term.total for term in loss]
        roots = [root for root in roots if root.requires_grad]
        self.gradients.adopt(
            self.objective.explore(roots) + [root for root in roots if root.is_leaf]
        )
        return roots

    def push(self, seeds: list[tuple[Any, Number]], retain_graph: bool = False) -> None:
        scaler, roots, grads = self._scaler, [], []
        for root, value in seeds:
            roots.append(root)
            seed = engine.seed_for(root, value)
            grads.append(seed if scaler is None else scaler.scale(seed))
        if roots:
            with self.backward_pass(roots):
                engine.backward(roots, grads, retain_graph)

    @contextlib.contextmanager
    def backward_pass(self, roots: list[Any]) -> Iterator[None]:
        """Surrounds every backward pass. Until `conclude`, a half `.grad` may hold only a part."""
        gauge = self.planner.gauge
        if gauge.wants_samples():
            for node in engine.nodes_of(roots):
                if node.next_functions:  # A leaf's node may outlive the pass.
                    node.register_hook(gauge.sample)
        overwritten = self._is_split and replays_cuda_graphs(self.space.device)
        with self.gradients.copying_new() if overwritten else _NOTHING:
            yield
        if self._is_split:
            self.gradients.count_pass(self._parts)

    def push_terms(self, found: list[Term], unit: Callable[[Key], Number], **options: bool) -> None:
        """Adds the gradient of each term's total, times `unit(its key)`."""
        seeds = [
            (root, times(slope, unit(term.key))) for term in found for root, slope in term.roots
        ]
        self.push(seeds, **options)

    def deliver(self, outputs: Any, piece: MicroBatch) -> None:
        if outputs is not None and piece.real:
            self._outputs.add(outputs, piece.samples)

    def guess_divisor(self, term: Term, piece: MicroBatch, batch: Batch) -> Number:
        """Stands in for the batch's count until that is known, keeping fp16 gradients in range."""
        if term.count is None:
            return 1.0
        least = term.capacity or piece.samples
        guess = least if term.is_bounded else at_least(term.count, least)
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
        super().roll_back()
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

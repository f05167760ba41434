"""Runs a training step's backward passes, and arranges the memory for their gradients."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.split import Batch, MicroBatch
from autoaccum.counts import Number, at_least, times
from autoaccum.internals import engine
from autoaccum.internals.modes import replays_cuda_graphs
from autoaccum.loss.objective import Objective
from autoaccum.loss.terms import Key, Returned, Term
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import bytes_of
from autoaccum.parallel.strategy import Strategy
from autoaccum.planning.plan import Plan, Weighting
from autoaccum.planning.planner import Planner
from autoaccum.rollback.gradients import Gradients
from autoaccum.rollback.placement import Placement

_NOTHING = contextlib.nullcontext()


class Backward:
    def __init__(
        self,
        objective: Objective,
        strategy: Strategy,
        planner: Planner,
        placement: Placement,
        scaler: Any,
        is_stream: bool,
    ) -> None:
        self._objective, self._model, self._strategy = objective, objective.model, strategy
        self._planner, self._placement, self._scaler = planner, placement, scaler
        self.gradients = Gradients((), placement)
        self._is_stream, self._is_split, self._parts = is_stream, True, 0
        self._is_short = self._can_go_finer = self.ran_out = False

    # For the passes.

    def explore(self, loss: Returned) -> list[Tensor]:
        """The tensors to start from. Any leaves outside the model, such as a criterion's, are
        adopted first."""
        roots = [loss] if isinstance(loss, Tensor) else [term.total for term in loss]
        roots = [root for root in roots if root.requires_grad]
        self.gradients.adopt(
            self._objective.explore(roots) + [root for root in roots if root.is_leaf]
        )
        return roots

    def run(self, seeds: list[tuple[Any, Number]], retain_graph: bool = False) -> None:
        """Adds the gradient of each root, times its number."""
        scaler, roots, grads = self._scaler, [], []
        for root, value in seeds:
            roots.append(root)
            seed = engine.seed_for(root, value)
            grads.append(seed if scaler is None else scaler.scale(seed))
        if roots:
            with self.around(roots):
                engine.backward(roots, grads, retain_graph)

    def run_terms(self, found: list[Term], unit: Callable[[Key], Number], **options: bool) -> None:
        """Adds the gradient of each term's total, times `unit(its key)`."""
        seeds = [
            (root, times(slope, unit(term.key))) for term in found for root, slope in term.roots
        ]
        self.run(seeds, **options)

    @contextlib.contextmanager
    def around(self, roots: list[Any]) -> Iterator[None]:
        """Surrounds every backward pass. Until the attempt ends, a half `.grad` may hold a part."""
        gauge = self._planner.gauge
        if gauge.wants_samples():
            for node in engine.nodes_of(roots):
                if node.next_functions:  # A leaf's node may outlive the pass.
                    node.register_hook(gauge.sample)
        overwritten = self._is_split and replays_cuda_graphs(self._model.device)
        with self.gradients.copying_new() if overwritten else _NOTHING:
            yield
        if self._is_split:
            self.gradients.count_pass(self._parts)

    def guess_divisor(self, term: Term, micro_batch: MicroBatch, batch: Batch) -> Number:
        """Stands in for the batch's count until that is known, keeping fp16 gradients in range."""
        if term.count is None:
            return 1.0
        least = term.capacity or micro_batch.samples
        guess = least if term.is_bounded else at_least(term.count, least)
        return self._strategy.common(times(guess, batch.samples / micro_batch.samples))

    # For the transaction.

    def begin(self) -> None:
        model, scaler = self._model, self._scaler
        self._strategy.protect_gradients()
        self.gradients.adopt([p for p in model.parameters if p.requires_grad])
        if scaler is not None and self._strategy.size > 1:  # A rank may get no data.
            outlasting_oom(lambda: scaler.scale(torch.zeros((), device=model.device)))

    def reserve(self, device: torch.device) -> int:
        """Bytes that will soon be needed beside the micro-batches."""
        reserve = self._planner.budget.for_optimizers(device)
        if self._is_stream and not self.gradients.held:
            leaves = self.gradients.leaves.values()
            reserve += bytes_of(leaf for leaf in leaves if leaf.device == device)
        return reserve

    def begin_attempt(self, batch: Batch | None, plan: Plan) -> None:
        planner, placement, self._parts = self._planner, self._placement, plan.parts
        self._is_split = plan.weighting is not Weighting.NONE
        self._is_short = planner.is_short_of_memory or self.ran_out
        # The finest split is run just as a plain loop would run it.
        self._can_go_finer = batch is not None and not batch.refusal and self._parts < batch.units
        placement.ran_out, placement.took_device = self.ran_out, False
        if self._is_split:
            placement.rise = plan.shape and planner.gauge.expected_rise(plan.shape, plan.split)
            self.gradients.fold_held()
        if self._is_short:
            planner.budget.memory.prevent_fragmentation()
            if self._parts > 1 and self._can_go_finer:
                self.gradients.place(planner.dense_gradients)

    def end_passes(self, is_first_batch: bool) -> None:
        planner = self._planner
        self.gradients.drop_unused()
        if self._is_short:
            self.note_gradients()
        if is_first_batch and planner.retries:
            if self._is_short and planner.is_new:
                planner.budget.memory.empty_cache()  # Or the optimizer's state would settle in it.
            if self._can_go_finer:
                planner.budget.require_room_for_update(always=self._is_short)

    def note_gradients(self) -> None:
        """Remembers which can be placed in advance: none that is sparse or a shard."""
        grads = ((id(parameter), parameter.grad) for parameter in self._model.parameters)
        self._planner.dense_gradients = [
            key for key, grad in grads if type(grad) is Tensor and grad.layout is torch.strided
        ]

    @property
    def has_sums_on_device(self) -> bool:
        return self._placement.took_device

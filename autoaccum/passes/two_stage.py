"""Losses that couple samples: encode in parts, take the loss once, then replay the parts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.containers import detached, map_tensors, moved, on_host, tensors_in
from autoaccum.batch.merge import Outputs, joined
from autoaccum.batch.split import MicroBatch
from autoaccum.counts import as_number
from autoaccum.internals import engine
from autoaccum.loss import named, terms
from autoaccum.loss.objective import Objective
from autoaccum.loss.totals import Totals
from autoaccum.model.micro_batches import MicroBatches
from autoaccum.parallel.strategy import Strategy
from autoaccum.planning.plan import Weighting
from autoaccum.rollback.rng import RNGState
from autoaccum.step.backward import Backward
from autoaccum.step.transaction import Result

Encoded = list[tuple[Any, int]]  # Of each micro-batch, with its number of samples.


@dataclass(frozen=True)
class TwoStage:
    """A `compute_loss` for contrastive, ranking, Dice and other losses that couple samples.

    Attributes:
        encode: `encode(model, micro_batch)` gives tensors with a row per sample, alone or in a
            tuple or dict. It passes on any labels that the loss needs.
        loss: `loss(model, encoded)` gives the scalar loss from the rows of the whole batch.
    """

    encode: Callable[[Any, Any], Any]
    loss: Callable[[Any, Any], Any]

    def __call__(self, model: Any, batch: Any) -> Any:
        return self.loss(model, self.encode(model, batch))


def _cut_loose(tensor: Tensor) -> Tensor:
    # Cloned, since `hidden[:, 0]` would keep all of `hidden` alive.
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class _Stages:
    """The first two stages, which training and evaluation share."""

    def __init__(self, objective: Objective, strategy: Strategy) -> None:
        self._objective, self._model, self._strategy = objective, objective.model, strategy
        self._stages: Any = objective.compute_loss

    def encode(self, micro_batch: MicroBatch) -> Any:
        with self._model.autocast():
            return self._stages.encode(self._model.module, micro_batch.data)

    def encode_all(self, micro_batches: MicroBatches) -> tuple[Encoded, slice, list[RNGState]]:
        """Every rank's encoded parts, which of them are ours, and the RNG state before ours."""
        objective, strategy, own, states = self._objective, self._strategy, [], []
        for micro_batch in micro_batches.each(duplicate=True):
            states.append(RNGState(self._model.devices))
            # A graph shows which outputs need a gradient, and which are only passed on.
            with objective.without_activations() if objective.trains else torch.no_grad():
                own.append((map_tensors(_cut_loose, self.encode(micro_batch)), micro_batch.samples))
        torch.clear_autocast_cache()
        if strategy.size == 1:
            return own, slice(0, len(own)), states
        shares = strategy.gather(on_host(own))
        start = sum(map(len, shares[: strategy.rank]))
        shares[strategy.rank] = own
        parts = moved([part for share in shares for part in share], self._model.device)
        return parts, slice(start, start + len(own)), states

    def score(self, parts: Encoded) -> tuple[Tensor, Result]:
        encoded, sizes = zip(*parts, strict=True)
        shapes = {tuple(tensor.shape[1:] for tensor in tensors_in(part)) for part in encoded}
        if len(shapes) > 1 or any(t.ndim == 0 for part in encoded for t in tensors_in(part)):
            raise ValueError(
                "`TwoStage.encode` must give tensors with a row per sample, whose other dimensions "
                "are the same for every micro-batch. Pool or pad them."
            )
        self._model.running = samples = sum(sizes)
        with self._model.autocast():
            returned = self._stages.loss(self._model.module, joined(encoded, None))
            loss, outputs, names = named.unpack(returned)
        if not isinstance(loss, Tensor):
            raise TypeError("`TwoStage.loss` sees the whole batch: return a tensor, not a `Loss`.")
        self._objective.dtype, totals = loss.dtype, Totals()
        roots: Any = [(loss, 1.0)] * loss.requires_grad
        term = terms.Term(terms.WHOLE, as_number(loss) * samples, float(samples), roots)
        totals.add([term], samples)
        totals.add_named(named.as_whole(names, samples, {}, averaged=True), samples)
        totals.parts = len(parts)
        return loss, Result(totals, is_joined=True, outputs=detached(outputs))


class TrainInStages:
    def __init__(self, objective: Objective, backward: Backward, strategy: Strategy) -> None:
        self._stages, self._model = _Stages(objective, strategy), objective.model
        self._backward, self._ranks = backward, strategy.size

    def probe(self, micro_batch: MicroBatch) -> None:
        self._through_encoder(self._stages.encode(micro_batch), None)

    def run(self, micro_batches: MicroBatches) -> Result:
        stages = self._stages
        if micro_batches.plan.weighting is Weighting.NONE:
            batch = next(iter(micro_batches))
            return self._through_loss(*stages.score([(stages.encode(batch), batch.samples)]))
        before = self._model.snapshot()
        parts, own, states = stages.encode_all(micro_batches)
        leaves = [list(tensors_in(encoded)) for encoded, _ in parts[own]]
        # Every rank takes the whole loss, so the mean over ranks is right for the loss's own
        # parameters. The encoder's gradient is a sum over ranks instead.
        result = self._through_loss(*stages.score(parts))
        grads = [[t.grad if t.grad is None else t.grad * self._ranks for t in g] for g in leaves]
        self._backward.gradients.disown(leaf for group in leaves for leaf in group)
        del parts, leaves
        after = self._model.snapshot()
        before.restore()
        for micro_batch, state, gradient in zip(micro_batches.each(), states, grads, strict=True):
            state.restore()
            self._through_encoder(stages.encode(micro_batch), gradient)
        after.restore()
        return result

    def _through_loss(self, loss: Tensor, result: Result) -> Result:
        if loss.requires_grad:
            self._backward.gradients.adopt(engine.leaves_of(loss))
            self._backward.run([(loss, 1.0)])
        return result

    def _through_encoder(self, encoded: Any, grads: list[Any] | None) -> None:
        tensors = list(tensors_in(encoded))
        grads = grads or [torch.ones_like(tensor) for tensor in tensors]
        pairs = [
            (t, g) for t, g in zip(tensors, grads, strict=True) if t.requires_grad and g is not None
        ]
        for tensor, _ in pairs:
            self._backward.gradients.adopt(engine.leaves_of(tensor))
        if pairs:
            roots, seeds = zip(*pairs, strict=True)
            with self._backward.around(list(roots)):
                torch.autograd.backward(roots, seeds)


class EvaluateInStages:
    """The mean of the batches' losses, weighted by their samples."""

    def __init__(self, objective: Objective, outputs: Outputs | None, strategy: Strategy) -> None:
        self._stages, self._outputs, self._rank = (
            _Stages(objective, strategy),
            outputs,
            strategy.rank,
        )

    def probe(self, micro_batch: MicroBatch) -> None:
        with torch.no_grad():
            self._stages.encode(micro_batch)

    def run(self, micro_batches: MicroBatches) -> Result:
        parts, own, _ = self._stages.encode_all(micro_batches)
        with torch.no_grad():
            result = self._stages.score(parts)[1]
        if result.outputs is None:
            collected = parts[own]
        else:  # Every rank has the same ones.
            collected = [(result.outputs, result.totals.samples)] * (self._rank == 0)
        if self._outputs is not None:
            for outputs, samples in collected:
                self._outputs.add(on_host(outputs), samples)
        return result._replace(outputs=None)

"""`TwoStage`, which is GradCache: encode in micro-batches, take the loss once, and replay them."""

from typing import Any

import torch
from torch import Tensor

from autoaccum.attempt import Attempt, Backward, Mode, Result
from autoaccum.batch.containers import map_tensors, moved, on_host, tensors_in
from autoaccum.batch.merge import joined
from autoaccum.batch.split import MicroBatch
from autoaccum.evaluate import Evaluate
from autoaccum.facts import Facts
from autoaccum.loss.objective import Objective, unpack
from autoaccum.snapshot import RNGState
from autoaccum.types import Loss

Encoded = list[tuple[Any, int]]  # Of each micro-batch, with its number of samples.


class TrainInStages:
    outputs_of = None

    def __init__(self, objective: Objective, backward: Backward) -> None:
        self._objective, self._model, self._backward = objective, objective.model, backward

    def probe(self, micro_batch: MicroBatch, facts: Facts) -> None:
        self._through_encoder(_encode(self._objective, micro_batch), None, False)

    def run(self, attempt: Attempt) -> Result:
        objective, ranks = self._objective, attempt.strategy.size
        if attempt.plan.mode is Mode.UNSPLIT:
            batch = next(attempt.micro_batches())
            return self._through_loss([(_encode(objective, batch), batch.samples)])
        parts, own, states = _encode_all(objective, attempt)
        if not parts:
            return Result()
        leaves = [list(tensors_in(encoded)) for encoded, _ in parts[own]]
        # Every rank takes the whole loss, so the mean over ranks is right for the loss's own
        # parameters. The encoder's gradient is a sum over ranks instead.
        result = self._through_loss(parts)
        grads = [[t.grad if t.grad is None else t.grad * ranks for t in group] for group in leaves]
        self._backward.grads.disown(leaf for group in leaves for leaf in group)
        del parts, leaves
        after = self._model.snapshot()
        attempt.start.restore()
        for batch, state, gradient in zip(attempt.micro_batches(), states, grads, strict=True):
            state.restore()
            self._through_encoder(_encode(objective, batch), gradient, attempt.left > 0)
        after.restore()
        return result

    def _through_loss(self, parts: Encoded) -> Result:
        loss, result = _score(self._objective, parts)
        if loss.requires_grad:
            self._backward.adopt_leaves([loss])
            self._backward.run([(loss, 1.0)])
        return result

    def _through_encoder(self, encoded: Any, grads: list[Any] | None, more_follow: bool) -> None:
        tensors = list(tensors_in(encoded))
        grads = grads or [torch.ones_like(tensor) for tensor in tensors]
        pairs = [
            (t, g) for t, g in zip(tensors, grads, strict=True) if t.requires_grad and g is not None
        ]
        if pairs:
            roots, seeds = map(list, zip(*pairs, strict=True))
            self._backward.adopt_leaves(roots)
            with self._backward.around(roots, more_follow):
                torch.autograd.backward(roots, seeds)


class EvaluateInStages(Evaluate):
    """It has no sums, so it gives the mean of the batches' losses, weighted by their samples."""

    outputs_of: Any = None

    def probe(self, micro_batch: MicroBatch, facts: Facts) -> None:
        with torch.no_grad():
            _encode(self._objective, micro_batch)

    def _run(self, attempt: Attempt) -> Result:
        parts, own, _ = _encode_all(self._objective, attempt)
        result = _score(self._objective, parts)[1]
        collected = parts[own]
        if result.outputs is not None:  # Every rank has the same ones.
            collected = [(result.outputs, result.samples)] * (attempt.strategy.rank == 0)
        for outputs, samples in collected if self.wants_outputs else ():
            attempt.outputs.add(on_host(outputs), samples)
        return result._replace(outputs=None)


def _encode(objective: Objective, micro_batch: MicroBatch) -> Any:
    stages: Any = objective.compute_loss
    with objective.model.autocast():
        return stages.encode(objective.model.module, micro_batch.data)


def _encode_all(objective: Objective, attempt: Attempt) -> tuple[Encoded, slice, list[RNGState]]:
    """Every rank's encoded parts, which of them are ours, and the random state before ours."""
    model, strategy, own, states = objective.model, attempt.strategy, [], []
    for micro_batch in attempt.micro_batches(duplicate=True):
        states.append(RNGState(model.devices))
        # In training it has a graph, which shows which outputs need a gradient.
        with objective.forward_only(attempt.facts.differentiates):
            encoded = map_tensors(_cut_loose, _encode(objective, micro_batch))
        own.append((encoded, micro_batch.samples))
    torch.clear_autocast_cache()
    if strategy.size == 1:
        return own, slice(0, len(own)), states
    shares = strategy.gather(on_host(own))
    start = sum(map(len, shares[: strategy.rank]))
    shares[strategy.rank] = own
    parts = moved([part for share in shares for part in share], model.device)
    return parts, slice(start, start + len(own)), states


def _cut_loose(tensor: Tensor) -> Tensor:
    # Cloned, since `hidden[:, 0]` would keep all of `hidden` alive.
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _score(objective: Objective, parts: Encoded) -> tuple[Tensor, Result]:
    model, (encoded, sizes) = objective.model, zip(*parts, strict=True)
    shapes = {tuple(tensor.shape[1:] for tensor in tensors_in(part)) for part in encoded}
    if len(shapes) > 1 or any(t.ndim == 0 for part in encoded for t in tensors_in(part)):
        raise ValueError(
            "`TwoStage.encode` must give tensors with a row per sample, whose other dimensions "
            "are the same for every micro-batch. Pool or pad them."
        )
    stages: Any = objective.compute_loss
    model.running, model.in_loss = sum(sizes), True
    with model.autocast():
        returned = unpack(stages.loss(model.module, joined(encoded, None)))
    if not returned.named and isinstance(returned.terms[0], Loss):
        raise TypeError("`TwoStage.loss` sees the whole batch: return a tensor, not a `Loss`.")
    loss = returned.loss()
    return loss, Result(sum(sizes), returned.values(loss), loss.requires_grad, returned.outputs)

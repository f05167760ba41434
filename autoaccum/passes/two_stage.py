"""Losses that couple samples: encode in pieces, take the loss once, then replay the pieces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.batch import Batch
from autoaccum.batch.containers import detached, joined, map_tensors, moved, on_host, tensors_in
from autoaccum.checks.way import Scoring
from autoaccum.counts import as_number
from autoaccum.internals import engine
from autoaccum.loss import terms
from autoaccum.model.tracked import MicroBatch
from autoaccum.passes.evaluate import Evaluation
from autoaccum.planning.policy import Split
from autoaccum.rollback.snapshot import RNGState, Snapshot
from autoaccum.step.backward import Training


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


class _Stages(Scoring):
    """The first two stages, which training and evaluation share."""

    def prepare(self, batch: Batch | None, plan: Split, before: Snapshot) -> None:
        """There is nothing to find out about this loss."""

    def encode(self, piece: MicroBatch) -> Any:
        stages: Any = self.objective.compute_loss
        with self.space.autocast():
            return stages.encode(self.space.model, piece.data)

    def encode_all(
        self, batch: Batch | None, plan: Split
    ) -> tuple[list[tuple[Any, int]], slice, list[RNGState]]:
        """Every rank's encoded pieces, which of them are ours, and where chance stood for ours."""
        own, chances = [], []
        for piece in self.space.pieces(batch, plan, duplicate=True):
            chances.append(RNGState(self.space.devices))
            # A graph shows which outputs need a gradient, and which are only passed on.
            with self.objective.without_activations() if self.trains else torch.no_grad():
                own.append((map_tensors(_cut_loose, self.encode(piece)), piece.samples))
        torch.clear_autocast_cache()
        peers = self.space.peers
        if peers.size == 1:
            return own, slice(0, len(own)), chances
        shares = peers.gather(on_host(own))
        start = sum(map(len, shares[: peers.rank]))
        shares[peers.rank] = own
        pieces = moved([piece for share in shares for piece in share], self.space.device)
        return pieces, slice(start, start + len(own)), chances

    def score(self, pieces: list[tuple[Any, int]]) -> tuple[Tensor, Any]:
        stages: Any = self.objective.compute_loss
        encoded, sizes = zip(*pieces, strict=True)
        shapes = {tuple(tensor.shape[1:] for tensor in tensors_in(piece)) for piece in encoded}
        if len(shapes) > 1 or any(t.ndim == 0 for piece in encoded for t in tensors_in(piece)):
            raise ValueError(
                "`TwoStage.encode` must give tensors with a row per sample, whose other dimensions "
                "are the same for every micro-batch. Pool or pad them."
            )
        self.space.running = sum(sizes)
        with self.space.autocast():
            loss, outputs = terms.unpack(stages.loss(self.space.model, joined(encoded, None)))
        if not isinstance(loss, Tensor):
            raise TypeError("`TwoStage.loss` sees the whole batch: return a tensor, not a `Loss`.")
        self.objective.dtype, samples = loss.dtype, sum(sizes)
        self.pending = self.objective.ledger()
        roots: Any = [(loss, 1.0)] * loss.requires_grad
        term = terms.Term(terms.WHOLE, as_number(loss) * samples, float(samples), roots)
        self.pending.add([term], samples)
        self.pending.pieces = len(pieces)
        return loss, None if outputs is None else detached(outputs)


class TwoStageTraining(_Stages, Training):
    _whole_outputs: Any = None

    def run(self, batch: Batch | None, plan: Split) -> None:
        space, size = self.space, self.space.peers.size
        if plan.parts == 1 and size == 1:
            return self._run_whole(next(space.pieces(batch, plan)))
        before = space.snapshot()
        pieces, own, chances = self.encode_all(batch, plan)
        leaves = [list(tensors_in(encoded)) for encoded, _ in pieces[own]]
        # Every rank takes the whole loss, so the mean over ranks is right for the loss's own
        # parameters. The encoder's gradient is a sum over ranks instead.
        self._push_loss(*self.score(pieces))
        grads = [
            [leaf.grad if leaf.grad is None else leaf.grad * size for leaf in g] for g in leaves
        ]
        self.gradients.disown(leaf for group in leaves for leaf in group)
        del pieces, leaves
        after = space.snapshot()
        before.restore()
        for piece, chance, gradient in zip(space.pieces(batch, plan), chances, grads, strict=True):
            chance.restore()
            self._push_encoded(self.encode(piece), gradient)
        after.restore()
        return None

    def rehearse(self, piece: MicroBatch) -> None:
        self._push_encoded(self.encode(piece), None)

    def _run_whole(self, piece: MicroBatch) -> None:
        self._push_loss(*self.score([(self.encode(piece), piece.samples)]))

    def _push_loss(self, loss: Tensor, outputs: Any) -> None:
        self._whole_outputs = outputs
        if loss.requires_grad:
            self.gradients.adopt(engine.leaves_of(loss))
            self.push([(loss, 1.0)])

    def _push_encoded(self, encoded: Any, grads: list[Any] | None) -> None:
        tensors = list(tensors_in(encoded))
        grads = grads or [torch.ones_like(tensor) for tensor in tensors]
        pairs = [
            (t, g) for t, g in zip(tensors, grads, strict=True) if t.requires_grad and g is not None
        ]
        for tensor, _ in pairs:
            self.gradients.adopt(engine.leaves_of(tensor))
        if pairs:
            roots, seeds = zip(*pairs, strict=True)
            with self.backward_pass(list(roots)):
                torch.autograd.backward(roots, seeds)

    def finish(self) -> Any:
        super().finish()
        return self._whole_outputs


class TwoStageEvaluation(_Stages, Evaluation):
    """The mean of the batches' losses, weighted by their samples."""

    def run(self, batch: Batch | None, plan: Split) -> None:
        pieces, own, _ = self.encode_all(batch, plan)
        with torch.no_grad():
            _, outputs = self.score(pieces)
        if outputs is None:
            self.collect(batch, pieces[own])
        elif self.space.peers.rank == 0:  # Every rank has the same ones.
            self.collect(batch, [(outputs, self.pending.samples)])

    def rehearse(self, piece: MicroBatch) -> None:
        with torch.no_grad():
            self.encode(piece)

"""Whole-batch mode for a loss that couples samples. Under DDP, the ranks join their batches: each
computes the loss of all samples, and runs the modules on its own."""

from collections.abc import Callable

import torch

from autoaccum.attempt import Attempt, Backward, Plan, Result
from autoaccum.batch.containers import on_host
from autoaccum.batch.merge import join_batches, own_rows
from autoaccum.batch.split import Batch, BatchReader, MicroBatch
from autoaccum.distributed.strategy import Strategy
from autoaccum.facts import Facts, Learned, Lesson
from autoaccum.loss.compare import Tolerance
from autoaccum.loss.record import LOSS
from autoaccum.model import TrackedModel
from autoaccum.rollback.rng import draw_seed, seeded

_SHAPES = (
    "The ranks' batches cannot be joined. Give them the same fields, padded to the same sizes, and "
    "none that requires a gradient. Or use `TwoStage`, which joins only what it has encoded"
)
_RANKS = (
    "The ranks get different losses from their joined batch. Let the loss use torch's global "
    "random generator, and no state that differs between ranks"
)


class JoinedRanks:
    """The batch of all ranks, for one attempt. If it cannot be had, `obstacle` says why."""

    def __init__(
        self, model: TrackedModel, strategy: Strategy, reader: BatchReader, plan: Plan, facts: Facts
    ) -> None:
        self._model, self._strategy = model, strategy
        own = plan.cuts[0].batch if plan.cuts else None
        sizes = strategy.gather(own.samples if own else 0)
        self._start, self._samples = sum(sizes[: strategy.rank]), sizes[strategy.rank]
        self._batch: Batch | None = None
        self.obstacle: str | None = None
        if strategy.any(own and (own.leaves or own.refusal)):
            self.obstacle = _SHAPES
        elif facts.differs_by_rank:
            self.obstacle = _RANKS
        elif any(sizes):
            shares = strategy.gather([on_host(own.data)] if own else [])
            batches = [reader.read(data) for share in shares for data in share]
            self._batch = join_batches(reader, batches) or join_batches(reader, batches, pad=True)
            self.obstacle = _SHAPES if strategy.any(self._batch is None) else None

    def run(
        self, attempt: Attempt, run: Callable[[MicroBatch], Result], backward: Backward | None
    ) -> Result | Lesson:
        """`run` is the plain pass over one batch."""
        if (whole := self._batch) is None:
            return Result()
        model, runner, start = self._model, attempt.plan.runner, self._start
        attempt.cut = cut = next(iter(attempt.plan.cuts), None)
        own = cut.batch.cut(cut.chunks) if cut else ()
        cuts = [slice(start + rows.start, start + rows.stop) for rows in own]
        with (
            # The ranks compute one loss, so it draws the same numbers on each. Their rows do not.
            seeded(self._strategy.gather(draw_seed())[0], model.devices),
            runner.running(attempt, whole.samples, cuts, backward, self._strategy) as lazy,
        ):
            model.running, model.in_loss = whole.samples, True
            model.has_graphs |= whole.has_graphs
            rows = slice(0, whole.samples)
            result = run(MicroBatch(runner.data_of(whole, lazy, False), whole.samples, whole, rows))
        result = keep_own_outputs(attempt, result, start, self._samples)
        is_same = self._is_same_on_all(result.values[LOSS])
        return result if is_same else Learned({"differs_by_rank": True})

    def _is_same_on_all(self, loss: torch.Tensor) -> bool:
        model, losses = self._model, torch.stack(self._strategy.gather(on_host(loss).reshape(())))
        dtypes = {losses.dtype, model.autocast_dtype, *(p.dtype for p in model.parameters)}
        rounding = Tolerance.of(filter(None, dtypes), is_loose=True).values
        return torch.allclose(losses, losses[0], rounding, rounding * 1e-2, equal_nan=True)


def keep_own_outputs(attempt: Attempt, result: Result, start: int, samples: int) -> Result:
    """Of the extra outputs of all ranks' samples, a rank hands back the rows of its own."""
    if result.outputs is not None and samples:
        own = own_rows(result.outputs, slice(start, start + samples), result.samples)
        attempt.outputs.add(own, samples)
    return result._replace(outputs=None)

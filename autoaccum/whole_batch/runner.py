"""Whole-batch mode: `compute_loss` runs once on the whole batch, and its module calls are cut."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from autoaccum.attempt import Attempt, Backward, Plan, Result
from autoaccum.batch.containers import moved, on_host
from autoaccum.batch.merge import join_batches, own_rows
from autoaccum.batch.split import Batch, BatchReader, MicroBatch
from autoaccum.distributed.strategy import Strategy
from autoaccum.facts import Facts, Learned, Lesson
from autoaccum.layers.checkpointing import repeated_blocks
from autoaccum.layers.savings import ALL_BLOCKS
from autoaccum.loss.compare import Tolerance
from autoaccum.loss.objective import Objective
from autoaccum.loss.record import LOSS
from autoaccum.memory.oom import recognise, release_frames
from autoaccum.snapshot import draw_seed, seeded
from autoaccum.types import BatchDoesNotFitError
from autoaccum.whole_batch.splitter import Splitter
from autoaccum.whole_batch.trial import ChunkSpecs, Restart

# Why a loss that should run on the whole batch does not, and the cure.
_MEMORY = (
    "The inputs and outputs of its module calls do not fit on the device whole. Use a smaller "
    "batch or more memory, or reduce the outputs inside the module"
)
_LAYER = (
    "The layer {} couples the samples, and does not fit with all of them at once. Use a "
    "smaller batch or more memory"
)
_SHAPES = (
    "The ranks' batches cannot be joined, so each rank takes the loss of its own. Give them "
    "the same fields, padded to the same sizes, and none that requires a gradient"
)
_RANKS = (
    "The ranks get different losses from the joined batch, so each takes the loss of its own. "
    "Let it use torch's global random generator, and no state that differs between ranks"
)


class WholeBatch:
    """The attempts at one batch in this mode. If it cannot be had, `obstacle` says why."""

    def __init__(
        self,
        objective: Objective,
        specs: ChunkSpecs,
        strategy: Strategy,
        reader: BatchReader,
        can_retry: bool,
    ) -> None:
        self._objective, self._model, self._specs = objective, objective.model, specs
        self._strategy, self._reader, self._can_retry = strategy, reader, can_retry
        self.obstacle: str | None = None
        self._splitter: Splitter | None = None
        self._batch: Batch | None = None  # That of all ranks, if they can be joined.
        self._own = slice(0, 0)  # This rank's samples in it.
        self._sizes: list[int] = []  # The samples of each rank.
        self._is_shared = self._is_unsplit = self._may_recompute = False
        self._has_had_second_try = False  # After an OOM that no finer cut can cure.
        self._load = math.inf

    def prepare(self, plan: Plan, facts: Facts) -> bool:
        """Whether the ranks use this mode, which they do together."""
        strategy, batch = self._strategy, plan.cuts[0].batch if plan.cuts else None
        self._batch, self._own = batch, slice(0, batch.samples if batch else 0)
        self.obstacle, self._is_shared, self._splitter = None, False, None
        self._load = batch.units * batch.unit_size if batch else math.inf
        if strategy.any(batch and self._load >= facts.too_large):
            layer = self._specs.coupling_layer
            self.obstacle = _LAYER.format(layer) if layer else _MEMORY
            return False
        self._sizes = strategy.gather(self._own.stop)
        if strategy.size > 1 and any(self._sizes):
            self._join(batch, facts)
        # Each rank by itself is not exact, so a last check comes first.
        return self.obstacle is None or facts.is_approximate or self._objective.is_whole

    def train(
        self, attempt: Attempt, run: Callable[..., Result], backward: Backward
    ) -> Result | Lesson:
        """`run(batch, weight, then)` is the plain forward and backward pass."""

        def require_no_leaks(loss: Tensor, outputs: Any) -> Any:
            assert self._splitter is not None
            self._splitter.require_no_leaks([loss])
            return outputs

        share = self._own.stop * self._strategy.size / (sum(self._sizes) or 1)
        weight = 1.0 if self._is_shared else share  # The ranks' gradients are averaged.
        return self._run(
            attempt, lambda batch: run(batch, weight, require_no_leaks), backward.around
        )

    def evaluate(self, attempt: Attempt, run: Callable[..., Result]) -> Result | Lesson:
        return self._run(attempt, lambda batch: run(batch, self._splitter), contextlib.nullcontext)

    def give_way(self, is_finest: bool, facts: Facts) -> tuple[str, Learned] | None:
        """After an OOM, what to do if a finer cut is not the cure."""
        if (splitter := self._splitter) is None:
            return None
        is_outside = not (splitter.is_in_chunk or self._is_unsplit)
        can_recompute = self._may_recompute and repeated_blocks(self._model.module)
        is_beside_graphs = splitter.calls_begun > (0 if is_outside or is_finest else 1)
        if splitter.keeps_last and is_beside_graphs:
            return "replaying the last micro-batch too", Learned({"replays_all": True}, False)
        if not is_outside and (not is_finest or can_recompute or self._objective.is_whole):
            return None
        if not self._has_had_second_try:
            self._has_had_second_try = True
            return "running the whole loss again", Learned(is_shared=False)
        if self._objective.is_whole:
            raise BatchDoesNotFitError(
                f'With `reduction="whole"`, the loss needs the whole batch at once. '
                f"{_MEMORY}. {self._strategy.memory.describe()}"
            )
        return "the loss does not fit whole, so splitting it", self._too_large(facts)

    def _too_large(self, facts: Facts) -> Learned:
        return Learned({"too_large": min(facts.too_large, self._load)}, False)

    def _run(
        self, attempt: Attempt, run: Callable[[MicroBatch], Result], around_backward: Any
    ) -> Result | Lesson:
        if (whole := self._batch) is None:
            return self._of_all_ranks(Result())
        model, objective, plan = self._model, self._objective, attempt.plan
        attempt.cut, start = next(iter(plan.cuts), None), self._own.start
        own = attempt.cut.batch.cut(attempt.cut.split.parts) if attempt.cut else ()
        cuts = [slice(start + rows.start, start + rows.stop) for rows in own]
        keeps_last = objective.trains and not attempt.facts.replays_all
        strategy = self._strategy if self._is_shared else None
        self._splitter = splitter = Splitter(
            model, self._specs, whole.samples, cuts, strategy, around_backward, keeps_last
        )
        self._may_recompute = plan.saving < ALL_BLOCKS and objective.trains
        self._is_unsplit = len(cuts) == 1 and not self._is_shared
        try:
            with (
                self._drawing_together(),
                contextlib.nullcontext() if self._is_unsplit else splitter.active(),
            ):
                model.running, model.in_loss = whole.samples, True
                model.has_graphs |= whole.has_graphs
                rows = slice(0, whole.samples)
                result = run(
                    MicroBatch(whole.on_device(rows, model.device), whole.samples, whole, rows)
                )
        except Restart:
            return Learned(is_shared=False)
        except Exception as error:
            # A fixed split is never retried, but it may do without a kept graph, or this mode.
            if not recognise(error) or self._can_retry or (objective.is_whole and not keeps_last):
                raise
            release_frames(error)
        else:
            samples, outputs = self._own.stop - start, result.outputs
            if outputs is not None and samples:
                is_all = not self._is_shared
                attempt.outputs.add(
                    outputs if is_all else own_rows(outputs, self._own, whole.samples), samples
                )
            return self._of_all_ranks(result._replace(outputs=None))
        finally:  # Or they would be in cycles.
            splitter.replays.release()
            splitter.backward_pass, splitter.on_outputs = contextlib.nullcontext, lambda *_: None
        self._strategy.memory.free()
        return (
            Learned({"replays_all": True}, False) if keeps_last else self._too_large(attempt.facts)
        )

    def _of_all_ranks(self, own: Result) -> Result | Lesson:
        if self._strategy.size == 1:
            return own
        results = [result for result in self._strategy.gather(on_host(own)) if result.samples]
        if self._is_shared:
            losses = torch.stack([result.values[LOSS].reshape(()) for result in results])
            dtypes = {
                losses.dtype,
                self._model.autocast_dtype,
                *(p.dtype for p in self._model.parameters),
            }
            rounding = Tolerance.of(filter(None, dtypes), is_loose=True).values
            is_same = torch.allclose(losses, losses[0], rounding, rounding * 1e-2, equal_nan=True)
            return own if is_same else Learned({"differs_by_rank": True})
        samples = sum(self._sizes)
        values = {
            name: sum(result.values[name] * result.samples for result in results) / samples
            for name in (results[0].values if results else ())
        }
        return Result(
            samples, moved(values, self._model.device), all(r.has_gradient for r in results)
        )

    def _join(self, batch: Batch | None, facts: Facts) -> None:
        reader, strategy, joined = self._reader, self._strategy, None
        if strategy.any(batch and (batch.leaves or batch.refusal)):
            self.obstacle = _SHAPES
        elif facts.differs_by_rank:
            self.obstacle = _RANKS
        else:
            shares = strategy.gather([on_host(batch.data)] if batch else [])
            joined = join_batches(reader, [reader.read(data) for share in shares for data in share])
            self.obstacle = _SHAPES if strategy.any(joined is None) else None
        if not self.obstacle:
            start = sum(self._sizes[: strategy.rank])
            self._batch, self._own = joined, slice(start, start + self._sizes[strategy.rank])
            self._is_shared = True

    @contextlib.contextmanager
    def _drawing_together(self) -> Iterator[None]:
        """The ranks compute one loss, so it draws the same numbers on each. Their chunks do not."""
        if not self._is_shared:
            yield
            return
        with seeded(self._strategy.gather(draw_seed())[0], self._model.devices):
            yield

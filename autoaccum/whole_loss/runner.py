"""The whole-loss way: `compute_loss` runs once on the whole batch, and its module calls are cut."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.containers import on_host
from autoaccum.batch.merge import join_batches, own_rows
from autoaccum.batch.split import Batch, BatchReader, MicroBatch
from autoaccum.counts import Number, as_number
from autoaccum.errors import BatchDoesNotFitError
from autoaccum.layers.recompute import repeated_blocks
from autoaccum.layers.savings import ALL_BLOCKS
from autoaccum.loss import named
from autoaccum.loss.objective import Objective
from autoaccum.loss.terms import WHOLE, Returned, Term
from autoaccum.loss.totals import Totals
from autoaccum.loss.trust import is_due
from autoaccum.memory.oom import recognise, release_frames
from autoaccum.model.micro_batches import MicroBatches
from autoaccum.parallel.strategy import Strategy
from autoaccum.planning.plan import Plan, Replan
from autoaccum.rollback.rng import draw_seed, seeded
from autoaccum.whole_loss import obstacles
from autoaccum.whole_loss.recipes import Recipes
from autoaccum.whole_loss.replay import Context
from autoaccum.whole_loss.splitter import Splitter

ANOTHER_WAY = "the loss does not fit whole, so splitting it"  # A way of making room.


@dataclass
class WholeFacts:
    """What earlier calls have learned about running one loss whole."""

    recipes: Recipes
    too_large: float = math.inf  # The least batch, in elements, that did not fit.
    replays_all: bool = False  # Whether there has been no room for a chunk's graph.
    differs_by_rank: bool = False
    is_announced: bool = False


class WholeLoss:
    """One call's attempts at this way. If it cannot be taken, `obstacle` says why."""

    def __init__(
        self,
        objective: Objective,
        facts: WholeFacts,
        strategy: Strategy,
        reader: BatchReader,
        can_retry: bool,
    ) -> None:
        self._objective, self._model, self._facts = objective, objective.model, facts
        self._strategy, self._reader, self._can_retry = strategy, reader, can_retry
        self.obstacle: str | None = None
        self.weight = 1.0  # Of this rank's loss, in the mean over the ranks.
        self.splitter: Splitter | None = None
        self._batch: Batch | None = None
        self._own = slice(0, 0)
        self._is_shared = self._has_given_up = self._may_recompute = False
        self._has_had_second_try = False  # After an OOM that no finer cut can cure.
        self._is_unsplit, self._load = False, math.inf

    def prepare(self, batch: Batch | None, joins_ranks: bool = True) -> bool:
        """Whether the ranks take this way, which they do together."""
        strategy, objective, facts = self._strategy, self._objective, self._facts
        self._batch, self._own = batch, slice(0, batch.samples if batch else 0)
        self.obstacle, self.weight, self._is_shared, self.splitter = None, 1.0, False, None
        self._load = batch.units * batch.unit_size if batch else math.inf
        # Memory may have been short for a while, so it is tried again whenever a check is due.
        too_large = batch and self._load >= facts.too_large and not is_due(objective.steps)
        if strategy.why_not_whole:
            self.obstacle = strategy.why_not_whole
        elif strategy.any(self._has_given_up or too_large):
            self.obstacle = obstacles.LAYER if facts.recipes.coupling_layer else obstacles.MEMORY
        elif strategy.size > 1 and joins_ranks:
            self._join(batch)
            return self._is_shared or objective.must_run_whole
        return self.obstacle is None

    @contextlib.contextmanager
    def running(
        self,
        micro_batches: MicroBatches,
        backward_pass: Callable[[list[Tensor]], Context] = contextlib.nullcontext,
    ) -> Iterator[MicroBatch | None]:
        """Yields the whole batch, or None on a rank that has nothing to do."""
        whole, start, batch = self._batch, self._own.start, micro_batches.batch
        if whole is None:
            yield None
            return
        objective, facts, split = self._objective, self._facts, micro_batches.plan.split
        own = batch.cut(split.parts) if batch else ()  # A module call's rows stay in order.
        cuts = [slice(start + cut.start, start + cut.stop) for cut in own]
        strategy = self._strategy if self._is_shared else None
        keeps_last = objective.trains and not facts.replays_all
        self.splitter = splitter = Splitter(
            self._model, facts.recipes, whole.samples, cuts, strategy, backward_pass, keeps_last
        )
        self._may_recompute = split.saving < ALL_BLOCKS and objective.trains
        self._is_unsplit = len(cuts) == 1 and not self._is_shared
        try:
            splitting = contextlib.nullcontext() if self._is_unsplit else splitter.active()
            with self._drawing_together(), splitting:
                yield micro_batches.uncut(whole)
            return
        except Exception as error:
            if not recognise(error) or self._can_retry or (objective.is_whole and not keeps_last):
                raise
            release_frames(error)
            self._has_given_up, facts.replays_all = not keeps_last, True
        finally:  # Or they would be in cycles.
            splitter.replays.release()
            splitter.backward_pass, splitter.on_outputs = contextlib.nullcontext, lambda *_: None
        self._strategy.memory.free()
        raise Replan("the whole loss does not fit")

    def require_no_leaks(self, loss: Returned) -> None:
        assert self.splitter is not None
        self.splitter.require_no_leaks(
            [loss] if isinstance(loss, Tensor) else [t.total for t in loss]
        )

    def totals(self, loss: Number | None, own: Totals, plan: Plan) -> Totals:
        """Ends a pass. The loss, like the names in `own`, counts once for each of its samples."""
        totals, samples = Totals(), self.samples
        if loss is not None:
            self._require_same_on_all_ranks(loss)
            totals.add([Term(WHOLE, as_number(loss) * samples, float(samples), [])], samples)
            totals.add_named(named.over_samples(own.losses(), samples), samples)
            totals.parts = plan.parts
            totals.differentiable = own.differentiable and self._objective.trains
        return totals

    def own(self, outputs: Any) -> Any:
        if not self._is_shared or self._batch is None:
            return outputs
        return own_rows(outputs, self._own, self._batch.samples) if self.samples else None

    @property
    def samples(self) -> int:
        """This rank's own."""
        return self._own.stop - self._own.start

    def give_way(self, is_finest: bool) -> str | None:
        """After an OOM, what to do if a finer cut is not the cure."""
        if self.splitter is None:
            return None
        is_outside = not (self.splitter.is_in_chunk or self._is_unsplit)
        can_recompute = self._may_recompute and repeated_blocks(self._model.module)
        is_beside_graphs = self.splitter.calls_begun > (0 if is_outside or is_finest else 1)
        if self.splitter.keeps_last and is_beside_graphs:
            self._facts.replays_all = True
            return "replaying the last micro-batch too"
        if not is_outside and (not is_finest or can_recompute or self._objective.is_whole):
            return None
        if not self._has_had_second_try:
            self._has_had_second_try = True
            return "running the whole loss again"
        if self._objective.is_whole:
            raise BatchDoesNotFitError(
                f'With `reduction="whole"`, the loss needs the whole batch at once. '
                f"{obstacles.MEMORY}. {self._strategy.memory.describe()}"
            )
        self._has_given_up = True
        return ANOTHER_WAY

    def commit(self, has_run: bool) -> None:
        """Learns what fits from a batch that has succeeded, in this way or in parts."""
        facts, self._has_had_second_try = self._facts, False
        if self._has_given_up:
            facts.too_large = min(facts.too_large, self._load)
        elif has_run and self.samples and self._load >= facts.too_large:
            facts.too_large = math.inf

    def _require_same_on_all_ranks(self, loss: Number) -> None:
        if self._is_shared:
            values = torch.tensor(self._strategy.gather(float(loss)), device="cpu")
            rounding = self._objective.tolerance()
            if not torch.allclose(values, values[0], rounding, rounding * 1e-2, equal_nan=True):
                self._facts.differs_by_rank = True
                raise Replan("the ranks get different losses")

    def _join(self, batch: Batch | None) -> None:
        reader, strategy = self._reader, self._strategy
        sizes = strategy.gather(batch.samples if batch else 0)
        joined = None
        if strategy.any(batch and (batch.leaves or batch.refusal)):
            self.obstacle = obstacles.SHAPES
        elif self._facts.differs_by_rank:
            self.obstacle = obstacles.RANKS
        else:
            shares = strategy.gather([on_host(batch.data)] if batch else [])
            joined = join_batches(reader, [reader.read(data) for share in shares for data in share])
            if strategy.any(joined is None):
                self.obstacle = obstacles.SHAPES
        if self.obstacle:
            self.weight = sizes[strategy.rank] * strategy.size / sum(sizes)
            return
        start = sum(sizes[: strategy.rank])
        self._batch, self._own = joined, slice(start, start + sizes[strategy.rank])
        self._is_shared = True

    @contextlib.contextmanager
    def _drawing_together(self) -> Iterator[None]:
        """The ranks compute one loss, so it draws the same numbers on each. Their chunks do not."""
        if not self._is_shared:
            yield
            return
        with seeded(self._strategy.gather(draw_seed())[0], self._model.devices):
            yield

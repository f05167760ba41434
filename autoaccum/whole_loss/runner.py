"""The whole-loss way: `compute_loss` runs once on the whole batch, and its module calls are cut."""

import contextlib
import enum
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.batch import Batch
from autoaccum.batch.containers import on_host
from autoaccum.batch.joining import join_batches, own_rows
from autoaccum.counts import Number
from autoaccum.errors import BatchDoesNotFitError
from autoaccum.layers.recompute import repeated_blocks
from autoaccum.loss.objective import Objective
from autoaccum.loss.terms import Returned
from autoaccum.loss.trust import is_due
from autoaccum.memory.oom import recognise, release_frames
from autoaccum.model.tracked import MicroBatch
from autoaccum.planning.policy import Split
from autoaccum.step.search import ANOTHER_WAY, Replan
from autoaccum.whole_loss.replay import Context
from autoaccum.whole_loss.splitter import Splitter, draw_seed, seeded


class Obstacle(enum.Enum):
    """Why a loss that should run whole does not, and the cure."""

    STREAM = (
        "A step of several batches is never there whole. Put its samples in one loader batch, "
        "which is split as needed, and leave `batches_per_step` or `gradient_accumulation_steps` "
        "at 1"
    )
    EVALUATION = (
        'Several batches are never there at once. Pass `reduction="whole"` to get the mean of '
        "their own losses"
    )
    SHARDED = "Under FSDP2 it cannot run on the whole batch. Use DDP"
    MEMORY = (
        "The inputs and outputs of its module calls do not fit on the device whole. Use a smaller "
        "batch or more memory, or reduce the outputs inside the module"
    )
    LAYER = (
        "The layer {layer} couples the samples, and does not fit with all of them at once. Use a "
        "smaller batch or more memory"
    )
    SHAPES = (
        "The ranks' batches cannot be joined, so each rank takes the loss of its own. Give them "
        "the same fields, padded to the same sizes, and none that requires a gradient"
    )
    RANKS = (
        "The ranks get different losses from the joined batch, so each takes the loss of its own. "
        "Let it use torch's global random generator, and no state that differs between ranks"
    )


class WholeLoss:
    """One call's attempts at this way. If it cannot be taken, `obstacle` says why."""

    def __init__(self, objective: Objective, can_retry: bool) -> None:
        self._objective, self._space, self._can_retry = objective, objective.space, can_retry
        self.obstacle: Obstacle | None = None
        self.weight = 1.0  # Of this rank's loss, in the mean over the ranks.
        self.splitter: Splitter | None = None
        self._batch: Batch | None = None
        self._own = slice(0, 0)
        self._is_shared = self._has_given_up = self._may_recompute = False
        self._has_had_second_try = False  # After an OOM that no finer cut can cure.
        self._is_unsplit, self._load = False, math.inf

    def prepare(self, batch: Batch | None, joins_ranks: bool = True) -> bool:
        """Whether the ranks take this way, which they do together."""
        space, objective = self._space, self._objective
        self._batch, self._own = batch, slice(0, batch.samples if batch else 0)
        self.obstacle, self.weight, self._is_shared, self.splitter = None, 1.0, False, None
        self._load = batch.shape.units * batch.shape.size if batch else math.inf
        # Memory may have been short for a while, so it is tried again whenever a check is due.
        too_large = batch and self._load >= objective.too_large and not is_due(objective.steps)
        if space.ranks.sharded:
            self.obstacle = Obstacle.SHARDED
        elif space.peers.vote(bool(self._has_given_up or too_large))[0]:
            self.obstacle = Obstacle.LAYER if objective.recipes.coupling_layer else Obstacle.MEMORY
        elif space.peers.size > 1 and joins_ranks:
            self._join(batch)
            return self._is_shared or objective.must_run_whole
        return self.obstacle is None

    @contextlib.contextmanager
    def running(
        self,
        batch: Batch | None,
        plan: Split,
        backward_pass: Callable[[list[Tensor]], Context] = contextlib.nullcontext,
    ) -> Iterator[MicroBatch | None]:
        """Yields the whole batch, or None on a rank that has nothing to do."""
        space, whole, start = self._space, self._batch, self._own.start
        if whole is None:
            yield None
            return
        cuts = (
            [slice(start + c.start, start + c.stop) for c in batch.cut(plan.parts)] if batch else []
        )
        objective, peers = self._objective, space.peers if self._is_shared else None
        keeps_last = objective.trains and not objective.replays_all
        self.splitter = splitter = Splitter(
            space, objective.recipes, whole.samples, cuts, peers, backward_pass, keeps_last
        )
        self._may_recompute = not plan.recompute and objective.trains
        self._is_unsplit = len(cuts) == 1 and not self._is_shared
        try:
            splitting = contextlib.nullcontext() if self._is_unsplit else splitter.active()
            with self._drawing_together(), splitting:
                yield next(space.pieces(whole, Split(1)))
            return
        except Exception as error:
            if not recognise(error) or self._can_retry or (objective.is_whole and not keeps_last):
                raise
            release_frames(error)
            self._has_given_up, objective.replays_all = not keeps_last, True
        finally:  # Or they would be in cycles.
            splitter.replays.release()
            splitter.backward_pass, splitter.on_outputs = contextlib.nullcontext, lambda *_: None
        space.memory.free()
        raise Replan

    def require_no_leaks(self, loss: Returned) -> None:
        assert self.splitter is not None
        self.splitter.require_no_leaks(
            [loss] if isinstance(loss, Tensor) else [t.total for t in loss]
        )

    def require_same_on_all_ranks(self, loss: Number) -> None:
        if self._is_shared:
            values = torch.tensor(self._space.peers.gather(float(loss)), device="cpu")
            rounding = self._objective.tolerance()
            if not torch.allclose(values, values[0], rounding, rounding * 1e-2, equal_nan=True):
                self._objective.differs_by_rank = True
                raise Replan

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
        can_recompute = self._may_recompute and repeated_blocks(self._space.model)
        is_beside_graphs = self.splitter.calls_begun > (0 if is_outside or is_finest else 1)
        if self.splitter.keeps_last and is_beside_graphs:
            self._objective.replays_all = True
            return "replaying the last micro-batch too"
        if not is_outside and (not is_finest or can_recompute or self._objective.is_whole):
            return None
        if not self._has_had_second_try:
            self._has_had_second_try = True
            return "running the whole loss again"
        if self._objective.is_whole:
            raise BatchDoesNotFitError(
                f'With `reduction="whole"`, the loss needs the whole batch at once. '
                f"{Obstacle.MEMORY.value}. {self._space.memory.describe()}"
            )
        self._has_given_up = True
        return ANOTHER_WAY

    def keep(self, has_run: bool) -> None:
        """Learns what fits from a batch that has succeeded, in this way or in parts."""
        objective, self._has_had_second_try = self._objective, False
        if self._has_given_up:
            objective.too_large = min(objective.too_large, self._load)
        elif has_run and self.samples and self._load >= objective.too_large:
            objective.too_large = math.inf

    def _join(self, batch: Batch | None) -> None:
        space, peers = self._space, self._space.peers
        sizes = peers.gather(batch.samples if batch else 0)
        joined = None
        if peers.vote(bool(batch and (batch.leaves or batch.refusal)))[0]:
            self.obstacle = Obstacle.SHAPES
        elif self._objective.differs_by_rank:
            self.obstacle = Obstacle.RANKS
        else:
            shares = peers.gather([on_host(batch.data)] if batch else [])
            joined = join_batches(space, [space.batch(data) for share in shares for data in share])
            if peers.vote(joined is None)[0]:
                self.obstacle = Obstacle.SHAPES
        if self.obstacle:
            self.weight = sizes[peers.rank] * peers.size / sum(sizes)
            return
        start = sum(sizes[: peers.rank])
        self._batch, self._own = joined, slice(start, start + sizes[peers.rank])
        self._is_shared = True

    @contextlib.contextmanager
    def _drawing_together(self) -> Iterator[None]:
        """The ranks compute one loss, so it draws the same numbers on each. Their chunks do not."""
        if not self._is_shared:
            yield
            return
        with seeded(self._space.peers.gather(draw_seed())[0], self._space.devices):
            yield

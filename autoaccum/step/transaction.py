"""Holds all that one call changes, so that an attempt is committed whole or leaves no trace."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from autoaccum.batch.merge import Outputs
from autoaccum.batch.split import Batch, MicroBatch
from autoaccum.checks.way import Way
from autoaccum.loss.totals import Totals
from autoaccum.model.micro_batches import MicroBatches
from autoaccum.model.tracked import TrackedModel
from autoaccum.parallel.strategy import Recalled, Strategy
from autoaccum.planning.plan import Plan, Weighting
from autoaccum.rollback.rng import RNGState
from autoaccum.rollback.snapshot import Snapshot
from autoaccum.rollback.spectral import rewinder
from autoaccum.step.backward import Backward

_NO_TOTALS = Totals()  # Never written to.


class Result(NamedTuple):
    """What a pass has added up. Its gradients and outputs lie with the transaction."""

    totals: Totals = _NO_TOTALS
    is_joined: bool = False  # Whether the totals are of all ranks already.
    settle: Callable[[Totals], None] | None = None  # Corrects the gradients, given those.
    loss: Tensor | None = None  # Of an unsplit batch, in place of the totals'.
    outputs: Any = None  # Of the whole batch, in place of the micro-batches'.


class Pass(Protocol):
    def run(self, micro_batches: MicroBatches) -> Result:
        """One attempt at one batch."""

    def probe(self, micro_batch: MicroBatch) -> None:
        """Uses the memory that one micro-batch of `run` would."""


class Transaction:
    """Prediction has no `way`, and only training has a `backward`.

    If an error leaves its `with`, gradients, buffers and RNG state are as they were before.
    """

    def __init__(
        self,
        model: TrackedModel,
        strategy: Strategy,
        outputs: Outputs,
        is_stream: bool,
        way: Way | None = None,
        backward: Backward | None = None,
    ) -> None:
        self.model, self.strategy, self.is_stream = model, strategy, is_stream
        self.outputs, self.way, self.backward = outputs, way, backward
        self.totals = _NO_TOTALS  # Of the committed batches, on all ranks.
        self.result = Result()  # Of the last of them.
        self._batch: Batch | None = None
        self._start: Snapshot | None = None
        self._rewind: Callable[[], None] | None = None

    def __enter__(self) -> None:
        self._rng = RNGState(self.model.devices) if self.is_stream else None  # A loader may draw.

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            return
        self.strategy.reset()
        self.outputs.clear()
        if self.way:
            self.way.roll_back()
        if self.backward:
            self.backward.gradients.roll_back()
        if self._start:
            self._start.restore()
        if self._rng:
            self._rng.restore()
        if kind is Recalled and self._batch:
            self._batch.require_unchanged()

    def reserve(self, device: torch.device) -> int:
        return self.backward.reserve(device) if self.backward else 0

    def open(self, batch: Batch | None) -> Snapshot:
        """Begins a batch, and gives the state that each of its attempts starts from."""
        self._batch, self._before = batch, self.model.snapshot()
        self._start = self._start or self._before
        if self.backward and batch:
            self.backward.gradients.adopt(batch.leaves)
        return self._before

    def begin_attempt(self, plan: Plan) -> MicroBatches:
        self.model.running = 0
        if self.backward:
            if plan.weighting is not Weighting.NONE and not self.totals.parts:
                self._rewind = rewinder(self.model.modules)
            self.backward.begin_attempt(self._batch, plan)
        return MicroBatches(self.model, self._batch, plan, [self._rewind] if self._rewind else [])

    def prepare(self, result: Result, plan: Plan) -> Result:
        """Ends an attempt. It does all that can still fail, so that `commit` cannot."""
        way, backward, leaves = self.way, self.backward, None
        if backward:
            backward.end_passes(is_first_batch=not self.totals.parts)
            if self.strategy.size > 1 and self._may_settle(plan):
                self.outputs.join_early()
                leaves = list(backward.gradients.leaves.values())
        if way:
            if not result.is_joined:
                result = result._replace(totals=way.join(result.totals, leaves))
            if result.settle:
                result.settle(result.totals)
            self._prepared = way.combined(self.totals, result.totals)
        if backward:
            backward.gradients.complete()
        return result

    def commit(self, result: Result) -> None:
        """The attempt has succeeded on every rank."""
        self.result = result._replace(settle=None)
        self.outputs.commit()
        if self.way:
            self.way.commit(self._batch, result.totals)
            self.totals = self._prepared
        if self.backward and self.is_stream:
            self.backward.gradients.commit_batch()
        self._before.buffers.review()

    def drop(self, free: Callable[[], None] | None = None) -> None:
        """The attempt has failed on some rank, or was only a probe. `free` follows an OOM."""
        self.strategy.reset()
        self.outputs.drop()
        if self.backward:
            self.backward.gradients.drop_batch()
        self._before.restore()
        if free:
            free()
            self._before.buffers.watch()

    def make_room(self, last_resort: bool) -> str | None:
        """After an OOM, does what may let the same split fit, and says what that is."""
        if self.backward:
            self.backward.ran_out = True
        if self.outputs.make_room(last_resort):
            return "keeping the extra outputs on the host"
        if last_resort and self.backward and self.backward.has_sums_on_device:
            return "keeping the float32 sums on the host"
        return self.way.make_room(last_resort) if self.way else None

    def _may_settle(self, plan: Plan) -> bool:
        """Whether nothing that could fail or warn on this rank alone is left after the totals."""
        assert self.way and self.backward
        return (
            plan.weighting is Weighting.ONE_PASS
            and not (self.is_stream or self._before.buffers.was_restored)
            and not (self.backward.gradients.has_sums or self.way.may_warn())
        )

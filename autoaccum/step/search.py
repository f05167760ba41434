"""Runs one attempt, and decides what to try after one that ran out of memory."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from autoaccum.batch.batch import Batch
from autoaccum.errors import BatchDoesNotFitError
from autoaccum.layers.recompute import repeated_blocks
from autoaccum.memory.oom import Shortage, recognise, release_frames
from autoaccum.memory.sizes import format_size
from autoaccum.memory.tracker import bytes_of
from autoaccum.model.tracked import TrackedModel
from autoaccum.parallel.consensus import PeerFailed, Strategy
from autoaccum.planning.planner import Planner
from autoaccum.planning.policy import Split, doubled

logger = logging.getLogger("autoaccum")

ANOTHER_WAY = "the loss does not fit whole, so splitting it"  # A way of making room.

_DOUBTFUL_RETRIES = 3  # For an error that may have nothing to do with memory.


class Replan(Exception):
    """The attempt has learned that it must go about the batch in another way."""


class Failure(NamedTuple):
    out_of_memory: bool
    text: str | None = None  # None if it was not this rank that ran out.
    doubtful: BaseException | None = None


def attempt(work: Callable[[], None], peers: Strategy, retry: bool = True) -> Failure | None:
    """Runs `work` on every rank, and gives None if it succeeded on all of them."""
    try:
        work()
        peers.vote()
        return None
    except PeerFailed as failed:
        return Failure(failed.out_of_memory)
    except Replan:
        failure = Failure(out_of_memory=False)
    except Exception as error:
        shortage = recognise(error)
        if shortage is None or not retry:
            raise
        # The traceback holds the failed activations, so nothing can be freed inside `except`.
        release_frames(error)
        failure = Failure(True, str(error), error if shortage is Shortage.POSSIBLE else None)
    peers.call_off(failure.out_of_memory)
    return failure


class Search:
    """The plans for one batch: double the split, then recompute activations, then give up."""

    def __init__(
        self,
        space: TrackedModel,
        planner: Planner,
        batch: Batch | None,
        can_recompute: bool,
        make_room: Callable[[bool], str | None],
    ) -> None:
        self._space, self._planner, self._batch = space, planner, batch
        self.retries = 0
        self._can_recompute, self._make_room = can_recompute, make_room
        self._failed: list[Split] = []
        self._doubtful: list[BaseException] = []

    def after(self, plan: Split, failure: Failure) -> Split:
        # Under DDP a rank that only waited for another has no retry to report.
        self.retries += failure.out_of_memory and (bool(failure.text) or self._space.ranks.sharded)
        if self._batch is not None:
            self._batch.require_unchanged()
        if failure.text is None:
            return plan
        units = self._batch.shape.units if self._batch else 1
        if change := self._make_room(plan.parts >= units):
            self._log(change)
            if change == ANOTHER_WAY and self._failed:  # Those plans were not at fault.
                plan, self._failed = self._failed[0], []
            return plan
        if self._batch is None:
            raise torch.OutOfMemoryError(failure.text)  # With no batch, there is nothing to split.
        self._failed.append(plan)
        self._planner.ran_out()
        if failure.doubtful:
            self._doubtful.append(failure.doubtful)
            if (
                len(self._doubtful) > _DOUBTFUL_RETRIES
                or plan.parts >= units
                or self._batch.refusal
            ):
                raise self._doubtful[0]
        if self._batch.refusal:
            raise ValueError(f"{self._batch.refusal} It must be split because: {failure.text}")
        if plan.parts < units:
            finer = plan._replace(parts=doubled(plan.parts, units))
            self._log(f"{self._planner.name} {plan.parts} -> {finer.parts}")
            return finer
        if self._can_recompute and not plan.recompute and repeated_blocks(self._space.model):
            self._log("recomputing the activations of the model's repeated blocks")
            return plan._replace(recompute=True)
        raise self._does_not_fit(self._batch, failure.text)

    def succeeded(self, plan: Split) -> int | None:
        """Lets the planner learn, which it must not from a batch that raises. Gives the peak."""
        batch, retried = self._batch, self.retries > 0
        if batch is None:
            return self._space.memory.peak
        if batch.refusal or batch.borrowed:
            return self._planner.gauge.finish(batch.shape, plan, retried).peak
        return self._planner.record(batch.shape, plan, next(reversed(self._failed), None), retried)

    def _log(self, change: str) -> None:
        space = self._space
        where = f" on rank {space.peers.rank}" if space.peers.size > 1 else ""
        logger.warning(
            "%s out of memory%s: %s, retrying the batch", space.memory.name, where, change
        )

    def _does_not_fit(self, batch: Batch, text: str) -> BatchDoesNotFitError:
        space = self._space
        grouped = batch.shape.units < batch.samples
        smallest = f"one BatchNorm group of {space.group} samples" if grouped else "one sample"
        tried = ", ".join(
            f"{plan.parts}{' with recomputed activations' * plan.recompute}"
            for plan in self._failed
        )
        return BatchDoesNotFitError(
            f"Even {smallest} does not fit. Tried {self._planner.name} {tried} on a "
            f"batch of {batch.samples}. {space.memory.describe()} The weights take "
            f"{format_size(bytes_of(set(space.parameters)))}.\n"
            f"Use smaller inputs{', a smaller `batchnorm_group`' * grouped}, "
            '`precision="bf16"`, a smaller or partly frozen model, or more memory. Weights and '
            f"earlier gradients are unchanged.\nThe last error was: {text}"
        )

"""What the retry loop runs: any work that can be done on a batch in pieces, and undone."""

import logging
from collections.abc import Iterator
from typing import Any

import torch

from autoaccum.batch.batch import Batch
from autoaccum.internals.modes import uncompiled
from autoaccum.memory.oom import recognise
from autoaccum.memory.tracker import bytes_of
from autoaccum.model.tracked import MicroBatch, TrackedModel
from autoaccum.planning.planner import Planner
from autoaccum.planning.policy import Split
from autoaccum.planning.probe import Cost, measure
from autoaccum.rollback.snapshot import Snapshot
from autoaccum.step.search import Replan

logger = logging.getLogger("autoaccum")

_CURE = (
    "This happened in a micro-batch. If the whole batch works, and not all of its fields have a "
    "row per sample, pass `split_batch=` to say how its samples are laid out."
)


class Job:
    """One call's work. A rank without a batch takes part with None."""

    trains = False

    def __init__(self, space: TrackedModel, planner: Planner) -> None:
        self.space, self.planner = space, planner
        self.ahead = False  # Whether this attempt copies the next micro-batch early.

    def begin(self) -> None:
        """Comes first, and is undone by `roll_back`."""

    def schedule(self, batches: Iterator[Batch | None]) -> Iterator[Batch | None]:
        """The batches to run, in order. A job may ask for some of them again."""
        return batches

    def run(self, batch: Batch | None, plan: Split) -> None:
        """One attempt at one batch."""
        raise NotImplementedError

    def rehearse(self, piece: MicroBatch) -> None:
        """Uses the memory that one micro-batch of `run` would."""
        raise NotImplementedError

    def after_trials(self) -> None:
        """The probe is about to be rolled back."""

    def prepare(self, batch: Batch | None, plan: Split, before: Snapshot) -> None:
        """Comes before each attempt."""

    def conclude(self, batch: Batch | None, plan: Split) -> None:
        """Ends an attempt. Whatever `keep` would allocate is made here."""

    def keep(self) -> None:
        """The attempt succeeded on every rank."""

    def discard(self) -> None:
        """The attempt failed on some rank."""

    def make_room(self, last_resort: bool) -> str | None:
        """After an OOM, does what may let the same plan fit, and says what that is."""
        return None

    def finish(self) -> Any:
        """All batches are done."""

    def roll_back(self) -> None:
        """The call is about to raise."""

    def reserve(self, device: torch.device) -> int:
        """Bytes that will soon be needed beside the micro-batches."""
        return 0

    def start(self, batch: Batch | None, plan: Split, is_first: bool) -> None:
        """Begins an attempt."""
        self.space.running = 0
        self.ahead = is_first and batch is not None and self._can_copy_ahead(batch, plan)
        if batch is not None:
            self.planner.gauge.attempt(batch.shape, plan)

    def try_plan(self, batch: Batch | None, plan: Split, is_first: bool) -> None:
        changes_batch = self.space.changes_batch
        if batch and (changes_batch.get(self.planner, True) or not is_first):
            batch.keep_original(self.space.device)
        self.start(batch, plan, is_first)
        try:
            with self.space.recomputing(plan):
                self.run(batch, plan)
        except Exception as error:
            # Code such as `x.squeeze()` can fail on a micro-batch and never on the whole batch.
            in_part = batch is not None and 0 < self.space.running < batch.samples
            if batch and in_part and not isinstance(error, Replan) and not recognise(error):
                logger.error(
                    "%s in a micro-batch of size %d, cut from a batch of %d",
                    *(type(error).__name__, self.space.running, batch.samples),
                )
                _suggest_split_batch(error)
            raise
        finally:
            self.space.outsiders.in_loss = False
        if batch and batch.was_changed():
            changes_batch[self.planner] = True
            if plan.parts > 1:
                batch.require_unchanged(shared_only=True)
        elif batch:
            changes_batch.setdefault(self.planner, False)
        self.planner.gauge.stop()
        self.conclude(batch, plan)

    def first_plan(self, batch: Batch | None, before: Snapshot) -> Split:
        if batch is None or batch.borrowed:
            return Split(1)
        if batch.refusal:
            batch.cut(self.planner.required_parts(batch.samples))  # Raises if a split is demanded.
            return Split(1)
        if self.space.ranks.sharded:  # A trial on one rank would hang the others.
            return self.planner.plan(batch.shape, self._reserve, None)
        return self.planner.plan(
            batch.shape, self._reserve, lambda room: self._probe(batch, before, room)
        )

    def measure(self, batch: Batch, before: Snapshot, room: float = 0.0) -> Cost:
        """The cost of this job's micro-batches, from trials that are rolled back."""
        space = self.space
        rooms = {space.device: room}
        for card in space.cards[1:]:
            rooms[card.device] = room and (card.usable() or 0) - self.reserve(card.device)
        before.buffers.watch_frozen()
        try:
            with uncompiled():
                cost = measure(
                    lambda samples: self.rehearse(space.piece(batch, slice(0, samples))),
                    batch.samples,
                    rooms,
                )
            self.after_trials()
            # By samples, since a few whole BatchNorm groups may not fit.
            return [(fixed, per_sample * batch.group) for fixed, per_sample in cost]
        finally:
            self.discard()
            before.restore()

    def _reserve(self) -> int:
        return self.reserve(self.space.device)

    def _can_copy_ahead(self, batch: Batch, plan: Split) -> bool:
        if not 1 < plan.parts < batch.shape.units or not batch.can_copy_ahead(self.space.device):
            return False
        part = bytes_of(batch.tensors) / plan.parts
        return self.planner.has_room_for(part, batch.shape, plan, self._reserve)

    def _probe(self, batch: Batch, before: Snapshot, room: float) -> Cost | None:
        batch.keep_original(self.space.device)  # A batch of a new size is the likeliest to fail.
        try:
            return self.measure(batch, before, room)
        except Exception as error:  # The probe is a hint, and the retry is the guarantee.
            logger.debug("The probe failed: %s", str(error))
        self.space.memory.free()
        return None


def _suggest_split_batch(error: Exception) -> None:
    """Adds to the error's text where that is plain, and else a note, if Python has them."""
    if "split_batch" in (text := str(error)) or _CURE in getattr(error, "__notes__", ()):
        return
    if len(error.args) == 1 and error.args[0] is text:
        error.args = (f"{text}\n{_CURE}",)
    elif hasattr(error, "add_note"):
        error.add_note(_CURE)
    else:
        logger.error(_CURE)

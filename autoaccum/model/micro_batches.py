"""Brings a plan's micro-batches to the model, one at a time."""

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from autoaccum.batch.split import Batch, MicroBatch, count_rows, prefetched
from autoaccum.model.tracked import TrackedModel
from autoaccum.planning.plan import Plan

logger = logging.getLogger("autoaccum")

_CURE = (
    "This happened in a micro-batch. If the whole batch works, and not all of its fields have a "
    "row per sample, pass `split_batch=` to say how its samples are laid out."
)


@dataclass(slots=True)
class MicroBatches:
    """What a pass is given. A rank without a batch has none to run, but takes part."""

    model: TrackedModel
    batch: Batch | None
    plan: Plan
    before_each: list[Callable[[], None]]

    def __iter__(self) -> Iterator[MicroBatch]:
        return self.each(prefetch=self.plan.prefetch)

    def each(self, duplicate: bool = False, prefetch: bool = False) -> Iterator[MicroBatch]:
        """Duplicates are safe from changes in place."""
        model, batch, cuts = self.model, self.batch, self.plan.rows
        if batch is None:
            return
        model.external.in_loss = True
        model.has_graphs |= batch.has_graphs
        early = prefetched(batch, cuts, model.device) if prefetch else None
        for rows, trim in itertools.zip_longest(cuts, self.plan.trims):
            for callback in self.before_each:
                callback()
            model.running = samples = count_rows(rows)
            micro_batch = MicroBatch(None, samples, batch, rows)
            micro_batch.data = (
                next(early) if early else batch.on_device(rows, model.device, duplicate, trim)
            )
            yield micro_batch
            micro_batch.data = None  # Or the caller's loop would hold it beside the next.
        if self.plan.idle:
            before = model.snapshot()
            for _ in range(self.plan.idle):
                micro_batch = model.copy_of(batch, cuts[-1] if cuts else slice(0, batch.samples))
                micro_batch.real = False
                yield micro_batch
            before.restore()

    def uncut(self, batch: Batch | None) -> MicroBatch:
        """All of a batch at once: this one, or one that contains it."""
        plan = self.plan._replace(rows=batch.cut(1) if batch else (), idle=0)
        return next(MicroBatches(self.model, batch, plan, self.before_each).each())

    def explain(self, error: Exception) -> None:
        """Code such as `x.squeeze()` can fail on a micro-batch and never on the whole batch."""
        if self.batch is None or not 0 < self.model.running < self.batch.samples:
            return
        logger.error(
            "%s in a micro-batch of size %d, cut from a batch of %d",
            *(type(error).__name__, self.model.running, self.batch.samples),
        )
        if "split_batch" in (text := str(error)) or _CURE in getattr(error, "__notes__", ()):
            return
        if len(error.args) == 1 and error.args[0] is text:
            error.args = (f"{text}\n{_CURE}",)
        elif hasattr(error, "add_note"):
            error.add_note(_CURE)
        else:
            logger.error(_CURE)

"""Runs a pass on a few samples to see what they cost, and rolls that back."""

import logging

from autoaccum.batch.split import Batch
from autoaccum.internals.modes import uncompiled
from autoaccum.planning.budget import Budget
from autoaccum.planning.probe import Cost, measure
from autoaccum.rollback.snapshot import Snapshot
from autoaccum.step.transaction import Pass, Transaction

logger = logging.getLogger("autoaccum")


def cost_of(
    work: Pass,
    transaction: Transaction,
    budget: Budget,
    batch: Batch,
    before: Snapshot,
    room: float = 0.0,
) -> Cost:
    model, rooms = transaction.model, {budget.device: room}
    for card in budget.cards[1:]:
        rooms[card.device] = room and (card.usable() or 0) - transaction.reserve(card.device)

    def run(samples: int) -> None:
        if transaction.backward and model.keeps_batches_whole:  # It will find no gradients there.
            transaction.backward.gradients.drop_batch()
        work.probe(model.copy_of(batch, batch.typical(samples)))

    before.buffers.watch_frozen()
    try:
        with uncompiled():
            cost = measure(run, batch.samples, rooms)
        if transaction.backward:
            transaction.backward.note_gradients()
        # By samples, since a few whole BatchNorm groups may not fit.
        return [(fixed, per_sample * batch.group) for fixed, per_sample in cost]
    finally:
        transaction.drop()


def probe(
    work: Pass,
    transaction: Transaction,
    budget: Budget,
    batch: Batch,
    before: Snapshot,
    room: float,
) -> Cost | None:
    """None if it fails: the probe is a hint, and the retry is the guarantee."""
    batch.keep_original(budget.device)  # A batch of a new size is the likeliest to fail.
    try:
        return cost_of(work, transaction, budget, batch, before, room)
    except Exception as error:
        logger.debug("The probe failed: %s", str(error))
    budget.memory.free()
    return None

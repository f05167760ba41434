"""What to try after an OOM: make room, double the split, save memory in other ways, give up."""

import logging

import torch

from autoaccum.batch.split import Batch
from autoaccum.parallel.strategy import Failure
from autoaccum.planning.planner import Planner
from autoaccum.planning.policy import Split, doubled
from autoaccum.step.giving_up import does_not_fit
from autoaccum.step.ladder import Ladder
from autoaccum.step.transaction import Transaction
from autoaccum.whole_loss.runner import ANOTHER_WAY

logger = logging.getLogger("autoaccum")

_DOUBTFUL_RETRIES = 3  # For an error that may have nothing to do with memory.


class Search:
    def __init__(
        self, transaction: Transaction, planner: Planner, batch: Batch | None, ladder: Ladder
    ) -> None:
        self._ladder = ladder
        self._transaction, self._planner, self._batch = transaction, planner, batch
        self._strategy, self._memory = transaction.strategy, planner.budget.memory
        self.retries = 0
        self._failed: list[Split] = []
        self._doubtful: list[BaseException] = []

    @property
    def last_failed(self) -> Split | None:
        return self._failed[-1] if self._failed else None

    def after(self, split: Split, failure: Failure) -> Split:
        batch, transaction = self._batch, self._transaction
        self.retries += self._strategy.is_retry(failure)
        if batch is not None:
            batch.require_unchanged()
        if failure.text is None:
            return split
        is_finest = split.parts >= (batch.units if batch else 1)
        if change := transaction.make_room(last_resort=is_finest):
            self._log(change)
            if change == ANOTHER_WAY and self._failed:  # Those splits were not at fault.
                split, self._failed = self._failed[0], []
            return split
        if batch is None:
            raise torch.OutOfMemoryError(failure.text)  # With no batch, there is nothing to split.
        self._failed.append(split)
        if failure.doubtful:
            self._doubtful.append(failure.doubtful)
            if len(self._doubtful) > _DOUBTFUL_RETRIES or is_finest or batch.refusal:
                raise self._doubtful[0]
        if batch.refusal:
            raise ValueError(f"{batch.refusal} It must be split because: {failure.text}")
        if not is_finest:
            finer = split._replace(parts=doubled(split.parts, batch.units))
            self._log(f"{self._planner.name} {split.parts} -> {finer.parts}")
            return finer
        if level := self._ladder.cheapest(above=split.saving):
            self._log(str(self._ladder.at(level)))
            return split._replace(saving=level)
        raise does_not_fit(transaction, self._planner, batch, self._tried(), failure)

    def _tried(self) -> str:
        parts = ", ".join(dict.fromkeys(str(split.parts) for split in self._failed))
        saving = str(self._ladder.at(self._failed[-1].saving))
        return f"{self._planner.name} {parts}" + f", and then {saving}" * bool(saving)

    def _log(self, change: str) -> None:
        where = self._strategy.where
        logger.warning(
            "%s out of memory%s: %s, retrying the batch", self._memory.name, where, change
        )

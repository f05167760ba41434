"""Runs an evaluation: the exact loss and metrics of a loader, with no effect on the training."""

from collections.abc import Iterable
from typing import Any

from autoaccum.accumulator import Accumulator
from autoaccum.model.tracked import TrackedModel
from autoaccum.rollback.snapshot import RNGState
from autoaccum.training.data.feed import Feed
from autoaccum.training.interrupts import Interrupts
from autoaccum.training.reporting.metrics import Metrics


class Evaluator:
    def __init__(
        self,
        accumulator: Accumulator,
        space: TrackedModel,
        loader: Iterable[Any] | None,
        metrics: Any,
        share: bool | None,
    ) -> None:
        self._accumulator, self._space, self._share = accumulator, space, share
        self.feed = None if loader is None else Feed(loader, "eval_dataloader", space, share)
        self.metrics = Metrics(metrics, space.peers)

    def evaluate(
        self, loader: Iterable[Any] | None = None, interrupts: Interrupts | None = None
    ) -> dict[str, Any]:
        space, metrics = self._space, self.metrics
        with space.peers.sharing_errors():
            feed = self.feed if loader is None else Feed(loader, "dataloader", space, self._share)
            if feed is None:
                raise ValueError(
                    "There is nothing to evaluate. Pass a loader, or `eval_dataloader=`."
                )
            chance = RNGState(space.devices)
            try:
                metrics.reset()
                with feed.one_pass() as batches:
                    report = self._accumulator.evaluate(
                        interrupts.watching(batches) if interrupts else batches,
                        metrics.update if metrics.by_name else None,
                    )
                return {"loss": float(report.loss)} | metrics.compute()
            finally:
                chance.restore()

"""Runs an evaluation: the exact loss and metrics of a loader, with no effect on the training."""

from collections.abc import Iterable
from typing import Any

from autoaccum.accumulator import Accumulator
from autoaccum.rollback.rng import RNGState
from autoaccum.training.data.feed import Feed
from autoaccum.training.data.interrupts import Interrupts
from autoaccum.training.reporting.metrics import Metrics


class Evaluator:
    def __init__(
        self,
        accumulator: Accumulator,
        loader: Iterable[Any] | None,
        metrics: Any,
        share: bool | None,
    ) -> None:
        self._accumulator, self._share = accumulator, share
        self.feed = None if loader is None else Feed(loader, "eval_dataloader", accumulator, share)
        self.metrics = Metrics(metrics, accumulator.strategy)

    def evaluate(
        self, loader: Iterable[Any] | None = None, interrupts: Interrupts | None = None
    ) -> dict[str, Any]:
        accumulator, metrics = self._accumulator, self.metrics
        with accumulator.strategy.sharing_errors():
            feed = (
                self.feed
                if loader is None
                else Feed(loader, "dataloader", accumulator, self._share)
            )
            if feed is None:
                raise ValueError(
                    "There is nothing to evaluate. Pass a loader, or `eval_dataloader=`."
                )
            rng = RNGState(accumulator.budget.devices)
            try:
                metrics.reset()
                with feed.one_pass() as batches:
                    report = accumulator.evaluate(
                        interrupts.watching(batches) if interrupts else batches,
                        metrics.update if metrics.by_name else None,
                    )
                return {"loss": float(report.loss)} | metrics.compute()
            finally:
                rng.restore()

"""Runs an evaluation: the exact loss and metrics of a loader, with no effect on the training."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from autoaccum.accumulator import Accumulator
from autoaccum.rollback.rng import RNGState
from autoaccum.training.data.feed import Feed
from autoaccum.training.data.interrupts import Interrupts
from autoaccum.training.reporting.metrics import CLASHING, Metrics

Loaders = Iterable[Any] | Mapping[str, Iterable[Any]]


class Evaluator:
    def __init__(
        self, accumulator: Accumulator, loaders: Loaders | None, metrics: Any, share: bool | None
    ) -> None:
        self._accumulator, self._share = accumulator, share
        # By the prefix of their results: "near/", or "" for a loader that came alone.
        self.feeds = {} if loaders is None else self._feeds_of(loaders, "eval_dataloader")
        self.metrics = Metrics(metrics, accumulator.strategy)
        given = loaders.values() if isinstance(loaders, Mapping) else [loaders]
        self.can_repeat = not any(isinstance(loader, Iterator) for loader in given)

    def evaluate(
        self, loaders: Loaders | None = None, interrupts: Interrupts | None = None
    ) -> dict[str, Any]:
        with self._accumulator.strategy.sharing_errors():
            feeds = self.feeds if loaders is None else self._feeds_of(loaders, "dataloader")
            if not feeds:
                raise ValueError(
                    "There is nothing to evaluate. Pass a loader, or `eval_dataloader=`."
                )
            return {
                f"{prefix}{name}" if prefix else name: value
                for prefix, feed in feeds.items()
                for name, value in self._results_of(feed, interrupts).items()
            }

    def _results_of(self, feed: Feed, interrupts: Interrupts | None) -> dict[str, Any]:
        accumulator, metrics = self._accumulator, self.metrics
        rng = RNGState(accumulator.budget.devices)
        try:
            metrics.reset()
            with feed.one_pass() as batches:
                report = accumulator.evaluate(
                    interrupts.watching(batches) if interrupts else batches,
                    metrics.update if metrics.by_name else None,
                )
            # In this order, which plateau schedulers go by.
            results = {"loss": float(report.loss)} | metrics.compute()
        finally:
            rng.restore()
        return results | {
            CLASHING + name if name in results else name: float(value)
            for name, value in report.losses.items()
            if name != "loss"
        }

    def _feeds_of(self, loaders: Loaders, argument: str) -> dict[str, Feed]:
        if not isinstance(loaders, Mapping):
            return {"": Feed(loaders, argument, self._accumulator, self._share)}
        if not loaders or not all(isinstance(name, str) and name for name in loaders):
            raise ValueError(
                f"`{argument}` is a dict with the keys {list(loaders)}. Give each loader a name, "
                'as in `{"near": loader, "far": other}`.'
            )
        if any(isinstance(loader, Tensor) for loader in loaders.values()):
            raise TypeError(
                f"`{argument}` is a dict of tensors, not of loaders. If it is one batch, put it in "
                "a list."
            )
        return {
            f"{name}/": Feed(loader, f"{argument}[{name!r}]", self._accumulator, self._share)
            for name, loader in loaders.items()
        }

"""Warns once of a loss that is no longer finite, without making the host wait for a GPU."""

import contextlib
import logging
import math
from collections.abc import Callable
from typing import Any

from autoaccum.reports import StepReport
from autoaccum.training.reporting.callbacks import Callback
from autoaccum.training.reporting.history import Record

logger = logging.getLogger("autoaccum")


class DivergenceAlarm(Callback):
    def __init__(self, record: Callable[[], Record]) -> None:
        self._current_record = record

    def on_fit_start(self, trainer: Any) -> None:
        self._record, self._seen, self._has_warned = self._current_record(), trainer.step, False

    def on_step(self, trainer: Any, report: StepReport) -> None:
        self._look(fetch=report.loss.is_cpu and not math.isfinite(report.loss))

    def on_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
        self._look(fetch=True)  # The host has just waited anyway.

    def on_fit_end(self, trainer: Any) -> None:
        with contextlib.suppress(RuntimeError):  # A broken device must not hide the first error.
            self._look(fetch=True)

    def _look(self, fetch: bool) -> None:
        if self._has_warned:
            return
        for report in (self._record.steps() if fetch else self._record.fetched)[self._seen :]:
            self._seen += 1
            if not math.isfinite(report.loss):
                self._has_warned = True
                self._warn(report)
                return

    def _warn(self, report: StepReport) -> None:
        names = [repr(n) for n, v in report.losses.items() if n != "loss" and not math.isfinite(v)]
        logger.warning(
            "The loss turned %s at step %d%s. Check that step's data, lower the learning rate, or "
            "pass `clip_grad_norm=`.",
            "NaN" if math.isnan(report.loss) else "infinite",
            self._seen,
            f" (in {', '.join(names)})" if names else "",
        )

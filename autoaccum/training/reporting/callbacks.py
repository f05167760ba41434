"""Code that runs at a run's milestones. It sees finished steps only, never a failed attempt."""

import logging
import math
from collections.abc import Callable
from typing import Any

from autoaccum.arguments import as_python, is_count
from autoaccum.reports import StepReport
from autoaccum.training.reporting.metrics import Watch

logger = logging.getLogger("autoaccum")


class Callback:
    """Override what you need. Every rank calls it; `trainer.rank` tells which this is."""

    def on_fit_start(self, trainer: Any) -> None:
        """Before the first step, and after a checkpoint has been loaded."""

    def on_step(self, trainer: Any, report: StepReport) -> None:
        """After each optimizer step, with the gradients still in place."""

    def on_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
        """After each evaluation during `fit`."""

    def on_epoch_end(self, trainer: Any) -> None:
        """After the last step of an epoch, and after its evaluation."""

    def on_fit_end(self, trainer: Any) -> None:
        """However the run ends."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep for `load_state_dict`."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _OnStep(Callback):
    def __init__(self, function: Callable[[StepReport], Any]) -> None:
        self._function = function

    def on_step(self, trainer: Any, report: StepReport) -> None:
        self._function(report)


def as_callback(value: Any) -> Callback:
    if isinstance(value, Callback):
        return value
    if callable(value) and not isinstance(value, type):
        return _OnStep(value)
    raise TypeError(
        f"{value!r} is not a callback. Give a `Callback` object, or a function of a StepReport."
    )


def may_stop_after_step(callback: Callback) -> bool:
    """Whether its `on_step` runs the user's code, which may call `trainer.stop()`."""
    is_ours = getattr(callback.on_step, "__module__", "").startswith("autoaccum.")
    return isinstance(callback, _OnStep) or not is_ours


def reads_steps(callback: Callback) -> bool:
    return getattr(callback.on_step, "__func__", None) is not Callback.on_step


class EarlyStopping(Callback):
    """Ends the run after `patience` evaluations in a row that improve by `min_delta` or less."""

    def __init__(self, watch: str = "loss", patience: int = 3, min_delta: float = 0.0) -> None:
        patience, min_delta = as_python(patience), as_python(min_delta)
        if not is_count(patience) or not isinstance(min_delta, int | float) or min_delta < 0:
            raise ValueError(
                f"patience={patience!r} must be an int of 1 or more, and min_delta={min_delta!r} "
                "must not be negative."
            )
        self.watch, self._patience, self._min_delta = Watch(watch), patience, min_delta
        self._best, self._misses = math.inf, 0

    def on_fit_start(self, trainer: Any) -> None:
        if trainer.step == 0:
            self._best, self._misses = math.inf, 0
        elif self._misses >= self._patience:
            trainer.stop()

    def on_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
        score = self.watch.score(results)
        if score < self._best - self._min_delta:
            self._best, self._misses = score, 0
            return
        self._misses += 1
        if self._misses >= self._patience:
            logger.info(
                "Stopping: %s has not improved for %d evaluations", self.watch.name, self._misses
            )
            trainer.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "misses": self._misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._misses = state["best"], state["misses"]

"""Saves a run at the moments that `Checkpoints` asks for, and restores it."""

import contextlib
import logging
import math
from typing import Any

from autoaccum.training.checkpoint.checkpoints import Checkpoints
from autoaccum.training.checkpoint.folder import Folder
from autoaccum.training.checkpoint.storage import storable
from autoaccum.training.duration import Duration, Interval
from autoaccum.training.reporting.metrics import Watch
from autoaccum.training.run import Run

logger = logging.getLogger("autoaccum")


class Saver:
    def __init__(self, checkpoints: Checkpoints, run: Run) -> None:
        if not isinstance(checkpoints, Checkpoints):
            raise TypeError(f"`checkpoints` must be `Checkpoints(folder)`, not {checkpoints!r}.")
        self.interval = Interval(Duration.parse(checkpoints.every, "every"), run.feed.epoch_steps)
        self.watch = None if checkpoints.best is None else Watch(checkpoints.best)
        self._run = run
        self._folder = Folder(checkpoints.folder, checkpoints.keep, run.strategy)
        run.feed.bookmark.switch_on()
        self._best_score = math.inf
        self._saved_at = self._moment()

    def claim(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the folder is this run's alone."""
        return self._folder.claim()

    def begin(self, resume: bool) -> None:
        """Begins the run, from the newest checkpoint if there is one."""
        self._folder.require_usable(resume)
        # From its own file, which may be newer than the step that the run goes back to.
        self._best_score = self._score_of(self._folder.read_best() if self.watch else None)
        self._run.begin(self._folder.read_newest())
        self._saved_at = self._moment()
        if self._run.clock.step:
            logger.info("Resuming at step %d", self._run.clock.step)

    def require_storable(self) -> None:
        """Raises now, not after an epoch, if some state cannot be saved."""
        storable(self._run.state_dict())

    def save(self) -> None:
        if self._moment() != self._saved_at:
            self._folder.write(self._state(), self._run.clock.step)
            self._saved_at = self._moment()

    def save_if_best(self, results: dict[str, Any]) -> None:
        if self.watch is None:
            return
        score = self.watch.score(results)
        if self._run.strategy.any(score < self._best_score):
            self._folder.write_best(self._state() | {"best": {str(self.watch): score}})
            self._best_score = score

    def _state(self) -> dict[str, Any]:
        self._run.strategy.prepare_to_save()
        return self._run.state_dict()

    def _score_of(self, best: dict[str, Any] | None) -> float:
        return (best or {}).get("best", {}).get(str(self.watch), math.inf)

    def _moment(self) -> tuple[int, int, int]:
        run = self._run
        return run.clock.step, run.clock.epoch, len(run.record.evaluations)

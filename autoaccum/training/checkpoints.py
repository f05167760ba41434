"""A folder of checkpoints: which to write, which to keep and which to resume from."""

import os
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from autoaccum.memory.planner import is_count
from autoaccum.step.peers import Solo
from autoaccum.training import storage
from autoaccum.training.duration import Duration
from autoaccum.training.metrics import Watch
from autoaccum.training.state import load_weights


class Checkpoints:
    """Saves a run so that `fit(resume=True)` can go on exactly where it stopped.

    Args:
        folder: One run's own folder, which every rank can see.
        every: How often to save. The end of the run and an interrupt always are.
        keep: How many of the newest to keep; None for all.
        best: An evaluation result, such as "loss" or "max:accuracy", whose best checkpoint is
            kept as `best.pt`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        every: str | int = "1ep",
        keep: int | None = 2,
        best: str | None = None,
    ) -> None:
        if keep is not None and not is_count(keep):
            raise ValueError(
                f"keep={keep!r} would keep nothing. Give an int of 1 or more, or None."
            )
        self.folder = Path(folder).expanduser()
        self._every = Duration.parse(every, "every")
        self._keep = keep
        self._watch = None if best is None else Watch(best)
        self._best = self.folder / "best.pt"

    def load_best(self, model: nn.Module) -> None:
        """Gives `model` the weights that had the best evaluation result."""
        if not self._best.exists():
            raise FileNotFoundError(f"There is no {self._best}. Train with `best=` set first.")
        try:
            load_weights(model, storage.read(self._best))
        except storage.Damaged as error:
            raise ValueError(
                f"{self._best} is damaged ({error}). Use a step's checkpoint."
            ) from None

    def _open(self, resume: bool, peers: Solo) -> dict[str, Any] | None:
        """The state to go on from, or None to start afresh."""
        self.folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.folder).close()  # Fails now, not after an epoch.
        paths = self._paths() or [path for path in (self._best,) if path.exists()]
        if len({tuple(path.name for path in seen) for seen in peers.gather(paths)}) > 1:
            raise ValueError(
                f"The ranks see different files in {self.folder}. Use a shared folder."
            )
        if paths and not resume:
            raise FileExistsError(
                f"{self.folder} holds another run's checkpoints. Go on with `fit(resume=True)`, or "
                "give `Checkpoints` a new folder."
            )
        damaged = []
        for path in reversed(paths):
            try:
                state = storage.read(path)
            except storage.Damaged as error:
                warnings.warn(f"Skipping the damaged checkpoint {path}: {error}", stacklevel=4)
                damaged.append(path)
                continue
            peers.vote()
            for unusable in damaged if peers.rank == 0 else ():  # Or it would count as kept.
                unusable.replace(unusable.with_suffix(".damaged"))
            return state
        if damaged:
            raise ValueError(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or use a new folder."
            )
        return None

    def _save(self, state: dict[str, Any], step: int, peers: Solo) -> None:
        storage.write(self.folder / f"step-{step:08d}.pt", state, peers)
        if peers.rank == 0 and self._keep:
            for path in self._paths()[: -self._keep]:
                storage.remove(path)

    def _save_best(self, state: dict[str, Any], peers: Solo) -> None:
        storage.write(self._best, state, peers)

    def _paths(self) -> list[Path]:
        found = (re.fullmatch(r"step-(\d+)\.pt", path.name) for path in self.folder.iterdir())
        return [self.folder / m[0] for m in sorted(filter(None, found), key=lambda m: int(m[1]))]

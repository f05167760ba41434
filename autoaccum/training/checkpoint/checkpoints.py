"""The user's choice of where and when a run is saved."""

import os
from pathlib import Path

from torch import nn

from autoaccum.arguments import as_python, is_count
from autoaccum.training.checkpoint import storage
from autoaccum.training.checkpoint.folder import BEST
from autoaccum.training.checkpoint.state import load_weights
from autoaccum.training.duration import Duration
from autoaccum.training.reporting.metrics import Watch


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
        Duration.parse(every, "every")
        if best is not None:
            Watch(best)
        self.folder = Path(folder).expanduser()
        self.every, self.keep, self.best = as_python(every), as_python(keep), best

    def load_best(self, model: nn.Module) -> None:
        """Gives `model` the weights that had the best evaluation result."""
        path = self.folder / BEST
        if not path.exists():
            raise FileNotFoundError(f"There is no {path}. Train with `best=` set first.")
        try:
            load_weights(model, storage.read(path))
        except storage.Damaged as error:
            raise ValueError(f"{path} is damaged ({error}). Use a step's checkpoint.") from None

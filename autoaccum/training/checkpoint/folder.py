"""A folder of checkpoints: which to keep, and which to resume from."""

import contextlib
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

from autoaccum.parallel.strategy import Strategy
from autoaccum.training.checkpoint import storage
from autoaccum.training.checkpoint.lock import locked

BEST = "best.pt"


class Folder:
    """Every rank makes the same calls, and rank 0 changes the files."""

    def __init__(self, path: Path, keep: int | None, strategy: Strategy) -> None:
        self._path, self._keep, self._strategy = path, keep, strategy

    def claim(self) -> contextlib.AbstractContextManager[None]:
        """Raises now, not after an epoch, if the run cannot write here or another is doing so."""
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._path).close()
        except OSError as error:
            raise OSError(
                f"Cannot write checkpoints in {self._path}: {error.strerror}. Give `Checkpoints` "
                "a folder that you can write to."
            ) from error
        return locked(self._path) if self._strategy.rank == 0 else contextlib.nullcontext()

    def require_usable(self, resume: bool) -> None:
        names = tuple(path.name for path in (*self._steps(), *self._path.glob(BEST)))
        if len(set(self._strategy.gather(names))) > 1:
            raise ValueError(f"The ranks see different files in {self._path}. Use a shared folder.")
        if names and not resume:
            raise FileExistsError(
                f"{self._path} holds another run's checkpoints. Go on with `fit(resume=True)`, or "
                "give `Checkpoints` a new folder."
            )

    def read_newest(self) -> dict[str, Any] | None:
        damaged = []
        for path in reversed(self._steps()):
            if (state := _read_or_warn(path)) is None:
                damaged.append(path)
                continue
            self._strategy.vote()  # No rank is still reading what rank 0 renames.
            # Or it would count as kept.
            for unusable in damaged if self._strategy.rank == 0 else ():
                unusable.replace(unusable.with_suffix(".damaged"))
            return state
        if damaged:
            raise ValueError(
                f"Every checkpoint in {self._path} is damaged. Restore one, or use a new folder."
            )
        return None

    def read_best(self) -> dict[str, Any] | None:
        return _read_or_warn(self._path / BEST) if (self._path / BEST).exists() else None

    def write(self, state: dict[str, Any], step: int) -> None:
        storage.write(self._path / f"step-{step:08d}.pt", state, self._strategy)
        if self._strategy.rank == 0:
            surplus = self._steps()[: -self._keep] if self._keep else []
            for path in (*surplus, *self._path.glob("step-*.pt.partial")):
                storage.remove(path)

    def write_best(self, state: dict[str, Any]) -> None:
        storage.write(self._path / BEST, state, self._strategy)

    def _steps(self) -> list[Path]:
        found = (re.fullmatch(r"step-(\d+)\.pt", path.name) for path in self._path.iterdir())
        return [self._path / m[0] for m in sorted(filter(None, found), key=lambda m: int(m[1]))]


def _read_or_warn(path: Path) -> dict[str, Any] | None:
    try:
        return storage.read(path)
    except storage.Damaged as error:
        warnings.warn(f"Skipping the damaged checkpoint {path}: {error}", stacklevel=6)
        return None

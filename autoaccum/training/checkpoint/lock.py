"""Keeps a second run out of a folder for as long as the first is alive."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import filelock

logger = logging.getLogger("autoaccum")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    # A soft lock would outlive a killed run, and keep it from resuming on another machine.
    lock = filelock.FileLock(folder / ".lock", blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(
            f"{folder} is in use by a run that is still going. Let that run end or stop it, or "
            "give `Checkpoints` another folder."
        ) from None
    except OSError as error:
        logger.warning("Cannot lock %s (%s), so start no second run there.", folder, error.strerror)
    try:
        yield
    finally:
        lock.release()

"""Keeps a second run out of a folder for as long as the first is alive.

The system drops the lock when its process dies, so a file that a killed run leaves means nothing.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

logger = logging.getLogger("autoaccum")

_NAME = ".lock"
_held: dict[Path, IO[bytes] | None] = {}  # By this process. None if no lock could be had.


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    path = folder.resolve() / _NAME
    refusal = FileExistsError(
        f"{folder} is in use by a run that is still going. Let that run end or stop it, or give "
        "`Checkpoints` another folder."
    )
    if path in _held:
        raise refusal
    try:
        _held[path] = _acquire(path)
    except BlockingIOError:
        raise refusal from None
    except OSError as error:
        _held[path] = None
        logger.warning("Cannot lock %s (%s), so start no second run there.", folder, error.strerror)
    try:
        yield
    finally:
        if file := _held.pop(path, None):
            with contextlib.suppress(OSError), file:
                if _is_at(file, path):
                    path.unlink()


def _acquire(path: Path) -> IO[bytes]:
    while True:
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(path.open("ab"))
            _lock(file)
            if _is_at(file, path):  # Otherwise a run has just ended, and removed this one.
                cleanup.pop_all()
                return file


def _lock(file: IO[bytes]) -> None:
    if sys.platform == "win32":
        import msvcrt

        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError:
            raise BlockingIOError from None
    else:
        import fcntl

        # Not filelock: its older releases keep the lock in forked children.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _is_at(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _let_go_in_child() -> None:
    """A DataLoader's worker may outlive a killed run, and would hold its lock."""
    while _held:
        if file := _held.popitem()[1]:
            file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)

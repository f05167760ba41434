"""Writes and reads one checkpoint: atomically, and without running pickled code."""

import collections
import contextlib
import os
import pickle
import re
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from autoaccum.arguments import is_count
from autoaccum.memory.oom import recognise
from autoaccum.parallel.strategy import Strategy
from autoaccum.training.checkpoint import shards

FORMAT_VERSION = 2

_KEYS = {  # Of every version so far.
    *("shards", "model", "outside_model", "optimizers", "kinds", "schedulers", "scaler"),
    *("position", "history", "ranks"),
}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


class Damaged(Exception):
    """A checkpoint that was cut short or corrupted."""


def storable(value: Any, path: str = "state") -> Any:
    """`value` in types that `torch.load(weights_only=True)` accepts."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Tensor) or type(value) in _PLAIN:
        return value
    if isinstance(value, dict):
        keeps_type = isinstance(value, collections.Counter | collections.OrderedDict)
        result: Any = type(value)() if keeps_type else {}
        for key, item in value.items():
            result[storable(key, path)] = storable(item, f"{path}[{key!r}]")
        if hasattr(value, "_metadata"):  # The modules' own format versions.
            result._metadata = value._metadata
        return result
    if isinstance(value, list | tuple | set):
        kind = next(kind for kind in (list, tuple, set) if isinstance(value, kind))
        return kind(storable(item, path) for item in value)
    raise TypeError(
        f"Cannot checkpoint `{path}`: a {type(value).__name__} could only be loaded by running "
        "pickled code. Let that `state_dict()` return tensors and plain Python values."
    )


def write(path: Path, state: dict[str, Any], strategy: Strategy) -> None:
    """Every rank calls it. The file appears whole or not at all, and names its shards, if any."""
    state, sharded = shards.take_out(storable(state))
    folder = path.with_name(strategy.gather(f"{path.stem}.{uuid.uuid4().hex[:8]}.shards")[0])
    partial = path.with_name(f"{path.name}.partial")
    try:
        if sharded:
            shards.save(sharded, folder)
            strategy.vote()
        if strategy.rank == 0:
            header = {"version": FORMAT_VERSION, "shards": folder.name if sharded else None}
            _write_through(partial, header | state)
            partial.replace(path)
            _sync(path.parent)
            _remove_shards(path, but=folder)
    except (OSError, RuntimeError) as error:
        if getattr(error, "known_to_all_ranks", False):
            raise
        partial.unlink(missing_ok=True)
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(
            f"Could not write the checkpoint {path}: {cause}. Earlier checkpoints are intact. "
            f"{_cure_for(cause)}, then use `fit(resume=True)`."
        ) from error


def _cure_for(error: BaseException) -> str:
    text = str(error)  # Another rank's error arrives as text.
    if re.search("out of memory|Failed to CUDA calloc", text) or recognise(error):
        return "Memory ran out, not the disk: leave some free with `memory_limit=0.9`"
    if type(error).__name__.startswith("Dist") or re.search("NCCL|/gloo/", text):
        return "The ranks could not communicate: NCCL_DEBUG=WARN shows why. Put that right"
    return "Make room on the disk"


def read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        _verify(file)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{path} holds pickled code, so it is no autoaccum checkpoint.") from None
    except RuntimeError as error:
        if recognise(error):  # The machine's fault, not the file's.
            raise
        raise Damaged(str(error)) from None
    _require_ours(state, path)
    if state["shards"]:
        state["shards"] = path.with_name(state["shards"])
        if problem := shards.find_damage(state["shards"]):
            raise Damaged(problem)
    return state


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    _remove_shards(path)


def _require_ours(state: Any, path: Path) -> None:
    """Other programs write a `version` too."""
    version = state.get("version") if isinstance(state, dict) else None
    if is_count(version) and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade autoaccum, or if another program wrote the file, use another folder."
        )
    if not is_count(version) or not state.keys() >= _KEYS:
        raise ValueError(
            f"{path} is not an autoaccum checkpoint. Use another folder. To start from its "
            "weights, load them into the model before `fit`."
        )


def _write_through(path: Path, state: dict[str, Any]) -> None:
    checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with path.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
    finally:
        torch.serialization.set_crc32_options(checksums)


def _verify(file: IO[bytes]) -> None:
    """torch.load itself ignores the checksums."""
    try:
        with zipfile.ZipFile(file) as archive:
            # torch would skip an entry marked as a folder, and return uninitialised memory.
            marked = (entry.filename for entry in archive.infolist() if entry.external_attr & 0x10)
            corrupt = archive.testzip() or next(marked, None)
    except Exception as error:  # zipfile raises a dozen kinds, depending on the byte that is wrong.
        raise Damaged(str(error) or type(error).__name__) from None
    if corrupt:
        raise Damaged(f"its entry {corrupt!r} is corrupt")


def _remove_shards(path: Path, but: Path | None = None) -> None:
    for folder in path.parent.glob(f"{path.stem}.*.shards"):
        if folder != but:
            shutil.rmtree(folder, ignore_errors=True)


def _sync(folder: Path) -> None:
    """Makes the new name durable before older checkpoints are deleted."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # Not every file system can.
                os.fsync(descriptor)
        finally:
            os.close(descriptor)

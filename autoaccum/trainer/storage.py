"""Writes and reads one checkpoint: atomically, and without running pickled code.

Sharded tensors go into a `torch.distributed.checkpoint` folder beside the file.
"""

import collections
import contextlib
import io
import os
import pickle
import re
import shutil
import uuid
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from autoaccum.batch.containers import map_leaves, map_tensors
from autoaccum.distributed.strategy import Strategy
from autoaccum.memory.oom import recognise
from autoaccum.memory.tracker import local_part
from autoaccum.types import is_count

FORMAT_VERSION = 3

_KEYS = {  # Of every version so far.
    *("shards", "model", "outside_model", "optimizers", "kinds", "schedulers", "scaler"),
    *("position", "history", "ranks"),
}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_SHARD_PREFIX = "autoaccum-shard:"
_METADATA_CLASSES = {
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata"),
    *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
}
_OTHER_GLOBALS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
}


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
    state, sharded = _take_out_shards(storable(state))
    folder = path.with_name(strategy.gather(f"{path.stem}.{uuid.uuid4().hex[:8]}.shards")[0])
    partial = path.with_name(f"{path.name}.partial")
    try:
        if sharded:
            _save_shards(sharded, folder)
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
        if problem := _damage_in_shards(state["shards"]):
            raise Damaged(problem)
    return state


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    _remove_shards(path)


def _require_ours(state: Any, path: Path) -> None:
    """Checks the keys as well, since other programs write a `version` too."""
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


def _take_out_shards(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The state with a name in place of each sharded tensor, and those tensors by name."""
    sharded: dict[str, Tensor] = {}

    def replace(tensor: Tensor) -> Any:
        if local_part(tensor) is tensor:
            return tensor
        name = f"{_SHARD_PREFIX}{len(sharded)}"
        sharded[name] = tensor
        return name

    return state | {
        part: map_tensors(replace, state[part]) for part in ("model", "optimizers")
    }, sharded


def _save_shards(sharded: dict[str, Tensor], folder: Path) -> None:
    from torch.distributed import checkpoint

    try:
        checkpoint.save(sharded, checkpoint_id=folder)
    except checkpoint.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
    else:
        return
    raise OSError(f"on rank {rank}, {cause}")


def load_shards(pairs: list[tuple[Any, Any]], folder: Path | None) -> list[Any]:
    """For pairs of (saved value, live tensor), gives each value sharded as its live tensor is.

    The checkpoint may come from another number of ranks, or from an unsharded model.
    """
    sizes = _metadata(folder).state_dict_metadata if folder else {}
    wanted: dict[str, Tensor] = {}

    def load(saved: Any, like: Any) -> Any:
        is_name = isinstance(saved, str) and saved in sizes
        if not is_name and not isinstance(saved, Tensor):
            return saved
        shape = sizes[saved].size if is_name else saved.shape
        spread = isinstance(like, Tensor) and local_part(like) is not like and like.shape == shape
        if is_name:
            dtype = sizes[saved].properties.dtype
            empty = (
                torch.empty_like(like, dtype=dtype) if spread else torch.empty(shape, dtype=dtype)
            )
            return wanted.setdefault(saved, empty)
        if spread:
            from torch.distributed.tensor import distribute_tensor

            return distribute_tensor(saved, like.device_mesh, like.placements, src_data_rank=None)
        return saved

    values = [map_leaves(lambda leaf: load(leaf, like), saved) for saved, like in pairs]  # noqa: B023
    if wanted:
        from torch.distributed import checkpoint

        assert folder is not None
        reader = checkpoint.FileSystemReader(folder)
        vars(reader)["read_metadata"] = lambda *args, **kwargs: _metadata(folder)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            checkpoint.load(wanted, storage_reader=reader, no_dist=True)
    return values


def _damage_in_shards(folder: Path) -> str | None:
    try:
        for place in _metadata(folder).storage_data.values():
            with (folder / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                piece = io.BytesIO(file.read(place.length))
            if zipfile.ZipFile(piece).testzip():  # torch itself ignores the checksums.
                return f"wrong checksum in {place.relative_path}"
    except Exception as error:  # Damaged pickles and archives raise all kinds.
        return str(error)
    return None


class _MetadataReader(pickle.Unpickler):
    """torch reads this file with plain pickle, which would run whatever it holds."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = (
            (module == "torch.distributed.checkpoint.metadata" and name in _METADATA_CLASSES)
            or (module, name) in _OTHER_GLOBALS
            or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype))
            or (module.partition(".")[0] == "pathlib" and name in ("PosixPath", "WindowsPath"))
        )
        if not allowed:
            raise pickle.UnpicklingError(f"its metadata asks for {module}.{name}")
        return super().find_class(module, name)


def _metadata(folder: Path) -> Any:
    with (folder / ".metadata").open("rb") as file:
        return _MetadataReader(file).load()

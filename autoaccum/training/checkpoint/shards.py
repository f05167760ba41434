"""Keeps a checkpoint's sharded tensors in a `torch.distributed.checkpoint` folder beside it."""

import io
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.containers import map_leaves, map_tensors
from autoaccum.memory.tracker import local_part

_MARK = "autoaccum-shard:"
_METADATA_CLASSES = {
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata"),
    *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
}
_OTHER_GLOBALS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
}


def take_out(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The state with a name in place of each sharded tensor, and those tensors by name."""
    sharded: dict[str, Tensor] = {}

    def replace(tensor: Tensor) -> Any:
        if local_part(tensor) is tensor:
            return tensor
        name = f"{_MARK}{len(sharded)}"
        sharded[name] = tensor
        return name

    return state | {
        part: map_tensors(replace, state[part]) for part in ("model", "optimizers")
    }, sharded


def save(sharded: dict[str, Tensor], folder: Path) -> None:
    from torch.distributed import checkpoint

    try:
        checkpoint.save(sharded, checkpoint_id=folder)
    except checkpoint.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
    else:
        return
    raise OSError(f"on rank {rank}, {cause}")


def put_back(pairs: list[tuple[Any, Any]], folder: Path | None) -> list[Any]:
    """Loads the tensors named in each saved value, spread over the ranks as its partner is.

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


def find_damage(folder: Path) -> str | None:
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

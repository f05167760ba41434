"""Keeps a stream's batches on the host, within a bound, so that they can be run again."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoaccum.batch.batch import Batch
from autoaccum.batch.containers import map_leaves
from autoaccum.batch.reader import BatchReader
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import bytes_of, uncounted
from autoaccum.planning.policy import Split
from autoaccum.rollback.rng import RNGState

MOST_BYTES = 2**30

_IMMUTABLE = (str, bytes, int, float, np.generic, type(None))
_PER_BATCH = 2**15  # Mostly its RNG state.


class _Parked:
    """A copy of a tensor, since a loader may fill the same memory with its next batch."""

    def __init__(self, tensor: Tensor) -> None:
        self._device = tensor.device
        with uncounted():
            self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)

    def restored(self) -> Tensor:
        with uncounted():
            return self._copy.to(self._device, non_blocking=self._device.type == "cuda", copy=True)


@dataclass
class Entry:
    data: Any
    is_absent: bool  # Only other ranks had a batch.
    borrowed: bool
    # With the same split and RNG state, it draws the same dropout and fits as it did.
    split: Split
    rng: RNGState

    def batch(self, reader: BatchReader) -> Batch | None:
        if self.is_absent:
            return None
        batch = reader.read(outlasting_oom(lambda: map_leaves(_restored, self.data)))
        batch.borrowed = self.borrowed
        return batch


class Backlog:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._bytes = 0
        self._latest: tuple[Any, bool, bool] = (None, True, False)

    def copy(self, batch: Batch | None) -> bool:
        """Copies a batch that is about to run. False if it is too large, or cannot be copied."""
        data, sizes = batch and batch.data, [float(_PER_BATCH)]
        map_leaves(lambda leaf: sizes.append(_bytes_to_keep(leaf)), data)
        if self._bytes + sum(sizes) > MOST_BYTES:
            return False
        data = outlasting_oom(lambda: map_leaves(_parked, data))
        self._bytes += int(sum(sizes))
        self._latest = data, batch is None, batch is not None and batch.borrowed
        return True

    def commit(self, split: Split, rng: RNGState) -> None:
        """The batch that was copied last has run."""
        self.entries.append(Entry(*self._latest, split, rng))


def _bytes_to_keep(leaf: Any) -> float:
    """Endless where a copy would not do, as for an input that needs a gradient of its own."""
    if type(leaf) is Tensor:
        is_plain = leaf.layout is torch.strided and not (leaf.requires_grad or leaf.is_nested)
        return bytes_of([leaf]) if is_plain else np.inf
    if isinstance(leaf, np.ndarray):
        return np.inf if leaf.dtype.hasobject else leaf.nbytes
    return sys.getsizeof(leaf) if isinstance(leaf, _IMMUTABLE) else np.inf


def _parked(leaf: Any) -> Any:
    return _Parked(leaf) if isinstance(leaf, Tensor) else _restored(leaf)


def _restored(leaf: Any) -> Any:
    if isinstance(leaf, _Parked):
        return leaf.restored()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

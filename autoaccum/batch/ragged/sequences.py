"""Cuts and joins `PackedSequence`s. Their samples count in the order from before packing."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence


def cutter(packed: PackedSequence) -> Callable[[slice], PackedSequence]:
    """Sequences of one length keep their order, so that packed labels stay beside their inputs."""

    @functools.cache
    def owners() -> np.ndarray:  # Only once, since on a GPU the host waits for it.
        return _owners(packed)

    def take(rows: slice) -> PackedSequence:
        widths = packed.batch_sizes.numpy()
        columns = np.flatnonzero((rows.start <= owners()) & (owners() < rows.stop))
        is_there = columns < widths[:, None]
        tokens = ((widths.cumsum() - widths)[:, None] + columns)[is_there]
        sizes = is_there.sum(1)
        return _packed(
            packed.data[_beside(packed.data, tokens)],
            torch.from_numpy(sizes[sizes > 0]),
            None if packed.sorted_indices is None else owners()[columns] - rows.start,
        )

    return take


def join(parts: Sequence[PackedSequence]) -> PackedSequence:
    """Sorted parts must stay so, or it raises: their loss may ignore `sorted_indices`."""
    columns: list[Tensor] = []
    owners: list[int] = []
    for part in parts:
        owners += (_owners(part) + len(columns)).tolist()
        columns += unpack_sequence(PackedSequence(part.data, part.batch_sizes))
    if any(part.sorted_indices is None for part in parts):
        return pack_sequence(columns)
    order = np.argsort([-len(column) for column in columns], kind="stable")
    joined = pack_sequence([columns[index] for index in order])
    return _packed(joined.data, joined.batch_sizes, np.array(owners)[order])


def with_tensors(function: Callable[[Tensor], Tensor], packed: PackedSequence) -> PackedSequence:
    """`batch_sizes` must stay on the host."""
    indices = (None if tensor is None else function(tensor) for tensor in packed[2:])
    return type(packed)(function(packed.data), packed.batch_sizes, *indices)


def _owners(packed: PackedSequence) -> np.ndarray:
    """The sample in each place of a time step."""
    if packed.sorted_indices is None:
        return np.arange(int(packed.batch_sizes[0]))
    return packed.sorted_indices.cpu().numpy()


def _packed(data: Tensor, sizes: Tensor, owners: np.ndarray | None) -> PackedSequence:
    if owners is None:
        return PackedSequence(data, sizes)
    return PackedSequence(data, sizes, _beside(data, owners), _beside(data, owners.argsort()))


def _beside(tensor: Tensor, array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).to(tensor.device, non_blocking=tensor.is_cuda)

"""Cuts and joins values that hold samples of different sizes in one tensor: PyTorch Geometric's
batches, and `PackedSequence`s. For one that is on a GPU, the host waits."""

import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

Take = Callable[[slice], Any]

_CURE = "Do that to each graph, or in `compute_loss`"


class Uncuttable(Exception):
    pass


def is_ragged(value: Any) -> bool:
    graph_batch = getattr(sys.modules.get("torch_geometric.data"), "Batch", ())
    return isinstance(value, (PackedSequence, graph_batch))


def join_graphs(parts: Sequence[Any]) -> Any:
    names = {name for store in parts[0].stores for name in store}
    followed = [name for name in names if f"{name}_ptr" in names]
    graphs = [graph for part in parts for graph in part.to_data_list()]
    return sys.modules["torch_geometric.data"].Batch.from_data_list(graphs, followed)


def graph_cutter(batch: Any, path: str) -> Take:
    """Raises `Uncuttable` if the records no longer fit the batch."""
    takers = [_Store(batch, store, path).takers() for store in batch.stores]

    def take(rows: slice) -> Any:
        part = copy.copy(batch)
        for store, own in zip(part.stores, takers, strict=True):
            for name, take_field in own.items():
                store[name] = take_field(rows)
            if "num_nodes" in own:
                store._num_nodes = store._num_nodes[rows]
        part._num_graphs = rows.stop - rows.start
        part._slice_dict = _rebased(batch._slice_dict, slice(rows.start, rows.stop + 1))
        part._inc_dict = _rebased(batch._inc_dict, rows)
        return part

    return take


class _Store:
    """The fields of one type of node or edge, or of the graphs as wholes."""

    def __init__(self, batch: Any, store: Any, path: str) -> None:
        self._batch, self._store, self._graphs = batch, store, batch.num_graphs
        self._bounds, self._offsets, self._path = batch._slice_dict, batch._inc_dict, path
        if (key := store._key) is not None:
            self._bounds, self._offsets = self._bounds.get(key, {}), self._offsets.get(key, {})
            self._path = f"{path}[{key!r}]"

    def takers(self) -> dict[str, Take]:
        takers: dict[str, Take] = {}
        for name, value in self._store.items():
            path = f"{self._path}.{name}"
            if name in self._bounds:
                takers[name] = self._field(name, value, self._bounds[name], self._offsets[name])
            elif name == "num_nodes":
                takers[name] = self._node_count(value)
            elif name in ("batch", "ptr") or name.endswith(("_batch", "_ptr")):
                takers[name] = self._membership(name, value)
            elif not (isinstance(value, str | int | float) or getattr(value, "ndim", 1) == 0):
                raise Uncuttable(f"`{path}` was added after the graphs were batched. {_CURE}")
        return takers

    def _field(self, name: str, value: Any, bounds: Any, offsets: Any) -> Take:
        if isinstance(value, Mapping) and isinstance(bounds, Mapping):
            if value.keys() != bounds.keys():
                raise self._changed(name)
            inner = {k: self._field(str(k), v, bounds[k], offsets[k]) for k, v in value.items()}
            return lambda rows: {key: take(rows) for key, take in inner.items()}
        if isinstance(value, list) and isinstance(bounds, list) and len(value) == len(bounds):
            each = [self._field(name, *three) for three in zip(value, bounds, offsets, strict=True)]
            return lambda rows: [take(rows) for take in each]
        is_dense = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
        if not (is_dense or isinstance(value, list)):
            kind = "sparse or nested tensor" if type(value) is Tensor else type(value).__name__
            raise Uncuttable(f"`{self._path}.{name}` is a {kind}, whose layout is unknown")
        if getattr(bounds, "shape", None) != (self._graphs + 1,):
            raise Uncuttable(f"not every graph has its own `{self._path}.{name}`")
        if is_dense:
            return self._tensor(name, value, bounds, offsets)
        if len(value) != self._graphs or bounds[-1] != self._graphs:
            raise self._changed(name)
        return lambda rows: value[rows]

    def _tensor(self, name: str, value: Tensor, bounds: Tensor, offsets: Tensor | None) -> Take:
        axis = self._batch.__cat_dim__(name, value, self._store) or 0
        if not -value.ndim <= axis < value.ndim or value.shape[axis] != bounds[-1]:
            raise self._changed(name)
        if offsets is None or not offsets.any():
            return lambda rows: _stretch(value, axis, bounds, rows)
        offsets = offsets.to(value.device)
        if not _stays_inside(value, axis, bounds, offsets):
            raise Uncuttable(f"`{self._path}.{name}` points from one graph into another")
        return lambda rows: (
            _stretch(value, axis, bounds, rows) - offsets[rows.start].to(value.dtype)
        )

    def _node_count(self, total: int) -> Take:
        counts = getattr(self._store, "_num_nodes", [])
        if len(counts) != self._graphs or sum(counts) != total:
            raise self._changed("num_nodes")
        return lambda rows: sum(counts[rows])

    def _membership(self, name: str, value: Any) -> Take:
        """For `batch` and `ptr`, and those that `follow_batch` adds."""
        prefix = name.removesuffix("ptr" if name.endswith("ptr") else "batch")
        bounds = self._store.get(f"{prefix}ptr")
        if type(value) is not Tensor or getattr(bounds, "shape", None) != (self._graphs + 1,):
            raise self._changed(name)
        if value is bounds:
            return lambda rows: _rebased(value, slice(rows.start, rows.stop + 1))
        bounds = bounds.cpu()
        if not torch.equal(value, _owners(bounds, value.device)):
            raise self._changed(name)
        return lambda rows: _stretch(value, 0, bounds, rows) - rows.start

    def _changed(self, name: str) -> Uncuttable:
        return Uncuttable(
            f"`{self._path}.{name}` was changed after the graphs were batched. {_CURE}"
        )


def _stretch(value: Tensor, axis: int, bounds: Tensor, rows: slice) -> Tensor:
    """Contiguous, as PyG's kernels expect."""
    start, stop = int(bounds[rows.start]), int(bounds[rows.stop])
    return value.narrow(axis, start, stop - start).contiguous()


def _owners(bounds: Tensor, device: torch.device) -> Tensor:
    return torch.repeat_interleave(bounds.diff().to(device), output_size=int(bounds[-1]))


def _stays_inside(indices: Tensor, axis: int, bounds: Tensor, offsets: Tensor) -> bool:
    """Whether each graph's indices lie between its own offset and the next graph's."""
    owners, last = _owners(bounds, indices.device), len(offsets) - 1
    # An offset is a number, or has one for each end of an edge.
    offsets = offsets.view(
        len(offsets), *[1] * (indices.ndim - offsets.ndim + 1), *offsets.shape[1:]
    )
    offsets = offsets.transpose(0, axis % indices.ndim + 1)[0]
    low, high = (offsets.index_select(axis, at) for at in (owners, (owners + 1).clamp(max=last)))
    is_last = (owners == last).view(-1, *[1] * (indices.ndim - 1 - axis % indices.ndim))
    return bool(((low <= indices) & ((indices < high) | is_last)).all())


def _rebased(records: Any, rows: slice) -> Any:
    """Some of a running total, from zero."""
    if isinstance(records, Mapping):
        return {key: _rebased(value, rows) for key, value in records.items()}
    if isinstance(records, list):
        return [_rebased(value, rows) for value in records]
    return None if records is None else records[rows] - records[rows.start]


def sequence_cutter(packed: PackedSequence) -> Callable[[slice], PackedSequence]:
    """Sequences of one length keep their order, so that packed labels stay beside their inputs."""

    @functools.cache
    def owners() -> np.ndarray:  # Only once, since on a GPU the host waits for it.
        return _sequence_owners(packed)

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


def join_sequences(parts: Sequence[PackedSequence]) -> PackedSequence:
    """Sorted parts must stay so, or it raises: their loss may ignore `sorted_indices`."""
    columns: list[Tensor] = []
    owners: list[int] = []
    for part in parts:
        owners += (_sequence_owners(part) + len(columns)).tolist()
        columns += unpack_sequence(PackedSequence(part.data, part.batch_sizes))
    if any(part.sorted_indices is None for part in parts):
        return pack_sequence(columns)
    order = np.argsort([-len(column) for column in columns], kind="stable")
    joined = pack_sequence([columns[index] for index in order])
    return _packed(joined.data, joined.batch_sizes, np.array(owners)[order])


def _sequence_owners(packed: PackedSequence) -> np.ndarray:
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

"""Cuts and joins values that hold samples of different sizes in one tensor: PyTorch Geometric's
batches, and `PackedSequence`s. For one that is on a GPU, the host waits."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from autoaccum.batch.containers import children, leaves_in, same

Take = Callable[[Any], Any]  # Of a slice, or a list of indices.

_AFTER_COLLATION = "after the graphs were batched. Do that to each graph, or in `compute_loss`"


class Uncuttable(Exception):
    pass


def is_ragged(value: Any) -> bool:
    graph_batch = getattr(sys.modules.get("torch_geometric.data"), "Batch", ())
    return isinstance(value, (PackedSequence, graph_batch))


def graph_cutter(batch: Any, path: str) -> Take:
    """Raises `Uncuttable` unless collating the batch's graphs again gives the batch back.

    PyG finds the graphs by what it noted at collation. After a change such as dropping edges, it
    hands out wrong ones without an error.
    """
    for label, store in _stores(batch, path):
        for name, value in store.items():
            if not all(map(_is_dense, leaves_in(value))):
                raise Uncuttable(f"`{label}.{name}` is a sparse or other special tensor")
    try:
        graphs = batch.to_data_list()
        again = _collated(graphs, batch)
    except (RuntimeError, LookupError, TypeError) as error:
        if isinstance(error, torch.cuda.OutOfMemoryError):
            raise
        raise Uncuttable(f"`{path}` was changed {_AFTER_COLLATION}") from error
    for index, (label, store) in enumerate(_stores(batch, path)):
        collated, owners = again.stores[index], [(graph, graph.stores[index]) for graph in graphs]
        for name, value in store.items():
            if name not in collated:
                if not _is_scalar(value):
                    raise Uncuttable(f"`{label}.{name}` was added {_AFTER_COLLATION}")
            elif not same(value, collated[name]):
                raise Uncuttable(f"`{label}.{name}` was changed {_AFTER_COLLATION}")
            elif not all(_stays_inside(g, s, name, s[name]) for g, s in owners if name in s):
                raise Uncuttable(f"`{label}.{name}` points from one graph into another")
    return lambda rows: _collated(batch[rows], batch)


def join_graphs(parts: Sequence[Any]) -> Any:
    return _collated([graph for part in parts for graph in part.to_data_list()], parts[0])


def _collated(graphs: list[Any], like: Any) -> Any:
    """With the `follow_batch` of the batch `like`, and the scalars that were added to it."""
    names = {name for store in like.stores for name in store}
    followed = [name for name in names if f"{name}_ptr" in names]
    batch = sys.modules["torch_geometric.data"].Batch.from_data_list(graphs, followed)
    for store, original in zip(batch.stores, like.stores, strict=True):
        for name, value in original.items():
            if name not in store and _is_scalar(value):
                store[name] = value
    return batch


def _stores(batch: Any, path: str) -> list[tuple[str, Any]]:
    """The fields of each type of node or edge, and of the graphs as wholes, with their paths."""
    typed = [*batch.node_items(), *batch.edge_items()] if hasattr(batch, "node_items") else []
    paths = {id(store): f"{path}[{key!r}]" for key, store in typed}
    return [(paths.get(id(store), path), store) for store in batch.stores]


def _is_dense(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    return type(value).__name__ != "SparseTensor"


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float) or getattr(value, "ndim", 1) == 0


def _stays_inside(graph: Any, store: Any, name: str, value: Any) -> bool:
    """Whether indices, such as `edge_index`, name only the graph's own nodes."""
    if not isinstance(value, Tensor):
        return all(
            _stays_inside(graph, store, key if isinstance(value, Mapping) else name, child)
            for key, child in children(value) or ()
        )
    # Collation shifts the next graph's indices by this much. It is 0 for any other field.
    limit = torch.as_tensor(graph.__inc__(str(name), value, store), device="cpu")
    if value.is_meta or not limit.any():
        return True
    value = value.cpu()
    return bool(((value >= 0) & (value < limit)).all())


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

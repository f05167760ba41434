"""Cuts and joins values that hold samples of different sizes in one tensor: PyTorch Geometric's
batches, and `PackedSequence`s. For one that is on a GPU, the host waits."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
    unpack_sequence,
)

from autoaccum.batch.containers import children, leaves_in, same

Take = Callable[[Any], Any]  # Of a slice, or a list of indices.

_AFTER_COLLATION = "after the graphs were batched. Do that to each graph, or in `compute_loss`"


class Uncuttable(Exception):
    pass


def is_ragged(value: Any) -> bool:
    graph_batch = getattr(sys.modules.get("torch_geometric.data"), "Batch", ())
    return isinstance(value, (PackedSequence, graph_batch))


def take_sequences(packed: PackedSequence, rows: slice | list[int]) -> PackedSequence:
    """`rows` count in the order from before packing. A sorted pack stays sorted if they allow."""
    padded, lengths = pad_packed_sequence(packed)
    lengths = lengths[rows]
    is_sorted = packed.sorted_indices is None and bool((lengths.diff() <= 0).all())
    return pack_padded_sequence(padded[:, rows], lengths, enforce_sorted=is_sorted)


def join_sequences(parts: Sequence[PackedSequence]) -> PackedSequence:
    """Sorted parts must stay so, or it raises: their loss may ignore `sorted_indices`."""
    is_sorted = any(part.sorted_indices is None for part in parts)
    return pack_sequence([item for part in parts for item in unpack_sequence(part)], is_sorted)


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

"""Takes nested containers apart and puts them together again, keeping their types."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from autoaccum.batch.ragged import graphs, sequences
from autoaccum.errors import SplitWarning
from autoaccum.memory.tracker import uncounted


def children(value: Any) -> Sequence[tuple[Any, Any]] | None:
    """The keys and values in a container, or None for anything else."""
    if isinstance(value, (list, tuple)):
        return None if isinstance(value, (PackedSequence, torch.Size)) else list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def is_sequence(value: Any) -> bool:
    """Whether `value` is a list or tuple whose places have no names."""
    return isinstance(value, (list, tuple)) and not hasattr(value, "_fields")


def path_to(container: Any, path: str, key: Any) -> str:
    if isinstance(container, Mapping):
        return f'{path}["{key}"]' if isinstance(key, str) else f"{path}[{key!r}]"
    if hasattr(container, "_fields"):
        return f"{path}.{container._fields[key]}"
    return f"{path}[{key}]" if isinstance(key, int) else f"{path}.{key}"


def rebuilt(container: Any, values: Sequence[Any]) -> Any:
    """A new container like `container` that holds `values`."""
    kind = type(container)
    if kind is tuple or kind is list:
        return kind(values)
    if isinstance(container, (list, tuple)):
        return kind(*values) if hasattr(container, "_fields") else kind(values)
    if isinstance(container, Mapping):
        items = dict(zip(container, values, strict=True))
        if kind is dict or not isinstance(container, MutableMapping):
            return kind(items)
        mapping = copy.copy(container)
        for key, value in items.items():
            mapping[key] = value
        return mapping
    instance = copy.copy(container)
    for field, value in zip(dataclasses.fields(container), values, strict=True):
        object.__setattr__(instance, field.name, value)  # Works on frozen ones too.
    return instance


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Tensor) or (items := children(value)) is None:
        return function(value)
    return rebuilt(value, [map_leaves(function, child) for _, child in items])


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, PackedSequence):
        yield value.data
    else:
        for _, child in children(value) or ():
            yield from tensors_in(child)


def is_ragged(value: Any) -> bool:
    return isinstance(value, PackedSequence) or graphs.is_batch(value)


def leaves_in(value: Any) -> Iterator[Any]:
    """Also what graphs and packed sequences hold, after each of them."""
    if isinstance(value, Tensor) or (items := children(value)) is None:
        yield value
        if isinstance(value, PackedSequence):
            yield value.data
        elif not isinstance(value, Tensor) and graphs.is_graph(value):
            yield from leaves_in(graphs.fields(value))
    else:
        for _, child in items:
            yield from leaves_in(child)


def tensor_on(tensor: Tensor, device: torch.device, duplicate: bool) -> Tensor:
    copied = duplicate or tensor.is_inference()  # Autograd cannot save an inference tensor.
    if not copied and tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=device.type == "cuda", copy=copied)


def moved(value: Any, device: torch.device, duplicate: bool = False) -> Any:
    """`value` on `device`, in new containers, so that `batch.pop(...)` harms no retry."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return tensor_on(leaf, device, duplicate)
        if isinstance(leaf, np.ndarray):
            return leaf.copy()  # Unlike a tensor, it would not show a change in place.
        if isinstance(leaf, PackedSequence):
            return sequences.with_tensors(move, leaf)
        if graphs.is_graph(leaf):
            return graphs.with_fields(move, leaf)
        if hasattr(leaf, "to") and not isinstance(leaf, nn.Module):
            return leaf.to(device)
        return leaf

    return map_leaves(move, value)


def detached(value: Any) -> Any:
    return map_tensors(Tensor.detach, value)


def on_host(value: Any) -> Any:
    """A copy that holds no memory on the device, and none under a limit on the CPU."""

    def to_host(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to("cpu", copy=True)
        if isinstance(leaf, PackedSequence):
            return sequences.with_tensors(to_host, leaf)
        return graphs.with_fields(to_host, leaf) if graphs.is_graph(leaf) else leaf

    with uncounted():
        return map_leaves(to_host, value)


def joined(parts: Sequence[Any], sizes: Sequence[int] | None) -> Any:
    """Joins the outputs of micro-batches with `sizes` samples into the output of their batch.

    Tensors are joined along their samples, lists with an item per sample end to end, and other
    containers field by field. Tensors whose other dimensions differ come as a list of rows, and
    any other value as a list with an entry per part. Without `sizes`, lists hold fields, and
    samples lie along the first dimension.
    """
    first = parts[0]
    if isinstance(first, Tensor | np.ndarray):
        shapes = [tuple(part.shape) for part in parts]
        axis = _sample_axis(shapes, sizes) if sizes and len(parts) > 1 else 0
        if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
            return [row for x in parts for row in (_moved_first(x, axis) if axis else x)]
        if isinstance(first, np.ndarray):
            return np.concatenate([np.atleast_1d(part) for part in parts], axis)
        return torch.cat([torch.atleast_1d(part) for part in parts], axis)
    if children(first) is None:
        return None if first is None else list(parts)
    if isinstance(first, list) and not _are_fields(parts, sizes):
        return [item for part in parts for item in part]
    columns = zip(*([value for _, value in children(part) or ()] for part in parts), strict=True)
    return rebuilt(first, [joined(column, sizes) for column in columns])


def _moved_first(array: Any, axis: int) -> Any:
    return (np if isinstance(array, np.ndarray) else torch).moveaxis(array, axis, 0)


def _sample_axis(shapes: list[tuple[int, ...]], sizes: Sequence[int]) -> int:
    """Where the samples lie in tensors of these shapes. It warns if that is only a guess."""
    ndim = min(map(len, shapes))
    if ndim < 2:
        return 0
    extents = [[shape[axis] for shape in shapes] for axis in range(ndim)]
    matches = [axis for axis, extent in enumerate(extents) if extent == list(sizes)]
    has_whole_rows = all(rows % size == 0 for rows, size in zip(extents[0], sizes, strict=True))
    first_varies = len(set(extents[0])) > 1
    if matches and len(set(sizes)) > 1:  # Only the samples follow an uneven split.
        axis, sure = matches[0], len(matches) == 1 or matches[0] == 0
    elif 0 in matches:
        axis, sure = 0, True
    elif not matches:  # Rows of tokens or boxes, unless there are as many whatever the samples.
        axis, sure = 0, ndim == 2 or has_whole_rows or first_varies
    elif ndim == 2 or first_varies:  # Such rows may have as many columns as there are samples.
        axis, sure = 0, ndim == 2 and first_varies
    else:
        axis, sure = matches[0], len(matches) == 1 and not has_whole_rows
    if not sure:
        warnings.warn(
            f"An output has the shape {shapes[0]} for {sizes[0]} samples, which does not show "
            f"where they lie. It was joined along dimension {axis}. If that is wrong, return it "
            "with a row per sample: `output.movedim(dimension, 0).flatten(1)`.",
            SplitWarning,
            stacklevel=2,
        )
    return axis


def _are_fields(lists: Sequence[list[Any]], sizes: Sequence[int] | None) -> bool:
    """Whether each list holds tensors with a row per sample, such as feature maps."""
    if len(set(map(len, lists))) > 1 or not all(isinstance(i, Tensor) for x in lists for i in x):
        return False
    return sizes is None or all(
        (item.shape[:1] == (size,) and not (item.ndim == 3 and len(items) == size in (1, 3)))
        or (item.ndim > 2 and item.shape[1] == size != len(items))
        for items, size in zip(lists, sizes, strict=True)
        for item in items
    )

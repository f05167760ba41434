"""Takes nested containers apart and puts them together again, keeping their types."""

import copy
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from autoaccum.memory.tracker import uncounted


def children(value: Any) -> Sequence[tuple[Any, Any]] | None:
    """The keys and values in a container, or None for anything else."""
    if isinstance(value, (list, tuple)):
        return None if isinstance(value, (PackedSequence, torch.Size)) else list(enumerate(value))
    if isinstance(value, Mapping):
        # A TensorDict's `items` gives its strings in wrappers, and indexing gives them plain.
        if type(value) is not dict and _is_tensordict(value):
            return [(key, value[key]) for key, _ in value.items()]
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def _is_tensordict(value: Any) -> bool:
    """Or a tensorclass. Whoever has one has imported `tensordict`."""
    return "tensordict" in sys.modules and sys.modules["tensordict"].is_tensor_collection(value)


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
    if kind is not dict and _is_tensordict(container):
        return _rebuilt_tensordict(container, values)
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


def _rebuilt_tensordict(container: Any, values: Sequence[Any]) -> Any:
    """It has a batch size and a device of its own, which have to follow its new values."""
    from tensordict import NonTensorData, NonTensorStack, TensorDict

    shapes = [value.shape for value in values if hasattr(value, "shape")]
    extents = itertools.islice(zip(*shapes, strict=False), container.ndim)
    size = [own[0] for own in itertools.takewhile(lambda own: len(set(own)) == 1, extents)]
    devices = {tensor.device for tensor in tensors_in(values)}
    device = devices.pop() if container.device and len(devices) == 1 else None
    items = {}
    for (key, _), value in zip(children(container) or (), values, strict=True):
        if isinstance(value, list):  # It would be turned into a tensor.
            is_by_sample = [len(value)] == size[:1]
            value = (
                NonTensorStack.from_list(value)
                if is_by_sample
                else NonTensorData(value, batch_size=size)
            )
        items[key] = value
    if isinstance(container, Mapping):
        result = TensorDict(items, batch_size=size, device=device)
    else:
        result = type(container)(**items, batch_size=size, device=device)
    if any(container.names):
        result.names = container.names[: result.ndim]
    return result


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


def is_graph(value: Any) -> bool:
    """Whether it is a PyTorch Geometric graph or batch. Whoever has one has imported PyG."""
    return isinstance(value, getattr(sys.modules.get("torch_geometric.data.data"), "BaseData", ()))


def map_all_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Like `map_tensors`, but also inside graphs and packed sequences."""

    def apply(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        is_holder = isinstance(leaf, PackedSequence) or is_graph(leaf)
        return _map_inside(apply, leaf) if is_holder else leaf

    return map_leaves(apply, value)


def _map_inside(function: Callable[[Any], Any], holder: Any) -> Any:
    if not isinstance(holder, PackedSequence):
        return copy.copy(holder).apply(function)  # PyG's `apply` works in place.
    data, batch_sizes, *indices = holder  # `batch_sizes` must stay on the host.
    return type(holder)(function(data), batch_sizes, *map(function, indices))


def leaves_in(value: Any) -> Iterator[Any]:
    """Also what graphs and packed sequences hold, after each of them."""
    if isinstance(value, Tensor) or (items := children(value)) is None:
        yield value
        if isinstance(value, PackedSequence):
            yield value.data
        elif not isinstance(value, Tensor) and is_graph(value):
            yield from leaves_in([s[name] for s in value.stores for name in sorted(s.keys())])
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
        if isinstance(leaf, PackedSequence) or is_graph(leaf):
            return _map_inside(move, leaf)
        if hasattr(leaf, "to") and not isinstance(leaf, nn.Module):
            return leaf.to(device)
        return leaf

    return map_leaves(move, value)


def detached(value: Any) -> Any:
    return map_tensors(Tensor.detach, value)


def on_host(value: Any) -> Any:
    """A copy that holds no memory on the device, and none under a limit on the CPU."""
    with uncounted():
        return map_all_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), value)


def same(first: Any, second: Any, values: bool = True) -> bool:
    """Whether the leaves are equal. Without `values`, only the shapes of arrays are compared."""
    ours, theirs = list(leaves_in(first)), list(leaves_in(second))
    return len(ours) == len(theirs) and all(
        a is b or _same_leaf(a, b, values) for a, b in zip(ours, theirs, strict=True)
    )


def _same_leaf(first: Any, second: Any, values: bool) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        alike = (first.shape, first.dtype) == (second.shape, second.dtype)
        if not (alike and values) or first.is_meta:
            return alike
        second = second.to(first.device)
        return bool(((first == second) | (first.isnan() & second.isnan())).all())
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray):
        if not values:
            return first.shape == second.shape
        return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
    if isinstance(first, PackedSequence):
        return same(tuple(first)[1:], tuple(second)[1:], values)
    return is_graph(first) or bool(first == second)  # `leaves_in` gives a graph's fields next.

"""Where the chunks of a tensor lie. One rule, from sizes and strides, serves every kind of view."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Spec(NamedTuple):
    """All that is known of a tensor without its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "Spec":
        stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return cls(tuple(shape), stride, 0, dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The elements of storage from its first to its last."""
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return 0 if 0 in self.shape else reach + 1

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


class Cut(NamedTuple):
    """Chunk i is `edges[i]:edges[i + 1]` along `dim`. It may be empty."""

    dim: int
    edges: tuple[int, ...]

    @property
    def active(self) -> frozenset[int]:
        """The chunks that are not empty."""
        return _active(self.edges)

    @property
    def home(self) -> int | None:
        """The chunk that holds the whole tensor, if one does, as for `logits[3]`."""
        active = _active(self.edges)
        return min(active) if len(active) == 1 else None

    def size(self, chunk: int) -> int:
        return self.edges[chunk + 1] - self.edges[chunk]

    def at_home(self, shape: tuple[int, ...]) -> "Cut":
        """The cut of another tensor that lies whole in the same chunk."""
        return Cut(0, tuple(shape[0] * bool(edge) for edge in self.edges))


Windows = Mapping[int, Spec]  # How to take each chunk from the tensor that holds it.


@functools.lru_cache(maxsize=4096)
def _active(edges: tuple[int, ...]) -> frozenset[int]:
    return frozenset(i for i in range(len(edges) - 1) if edges[i] < edges[i + 1])


@functools.lru_cache(maxsize=4096)
def locate(base: Spec, cut: Cut, view: Spec) -> tuple[Cut, Windows] | None:
    """The cut of `view`, and where each of its chunks lies in that of the dense `base`.

    None if they are not slices of one dimension, as when `flatten` joins the cut dimension to an
    outer one. A chunk is laid out as its base is, with the strides outside the cut shrunk.
    """
    if not view.shape or 0 in view.shape:
        return None
    if cut.home is not None:
        return cut.at_home(view.shape), {cut.home: view}
    # The element at `offset` belongs to row `offset % period // row` of the cut dimension.
    row = base.stride[cut.dim]
    period = row * base.shape[cut.dim]
    laps, start = divmod(view.offset, period)
    moving = [d for d, size in enumerate(view.shape) if size > 1 and view.stride[d] % period]
    dim = max(moving, key=view.stride.__getitem__, default=0)
    size, step = view.shape[dim], view.stride[dim] if moving else 0
    reach = sum((view.shape[d] - 1) * view.stride[d] for d in moving if d != dim)
    found = Cut(dim, tuple(_entries_before(edge * row - start, step, size) for edge in cut.edges))
    if found.edges[-1] < size:
        return None
    windows = {}
    for chunk in found.active:
        first, last = (start + step * n for n in (found.edges[chunk], found.edges[chunk + 1] - 1))
        if last + reach >= cut.edges[chunk + 1] * row:
            return None  # One entry lies in two chunks.
        lap = cut.size(chunk) * row
        windows[chunk] = Spec(
            _resized(view.shape, dim, found.size(chunk)),
            tuple(s if s % period else s // period * lap for s in view.stride),
            laps * lap + first - cut.edges[chunk] * row,
            view.dtype,
        )
    return found if found.home is None else found.at_home(view.shape), windows


def _entries_before(distance: int, step: int, size: int) -> int:
    if distance <= 0:
        return 0
    return min(-(-distance // step), size) if step else size


def _resized(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def layout_of(spec: Spec, cut: Cut) -> Windows:
    """The shapes and strides of a dense tensor's own chunks."""
    located = locate(spec, cut, spec)
    assert located is not None
    return located[1]


@functools.lru_cache(maxsize=4096)
def slices_of(spec: Spec, cut: Cut) -> Windows:
    """Where the chunks lie in a tensor that exists whole."""
    return {
        chunk: spec._replace(
            shape=_resized(spec.shape, cut.dim, cut.size(chunk)),
            offset=cut.edges[chunk] * spec.stride[cut.dim],
        )
        for chunk in cut.active
    }


@functools.lru_cache(maxsize=4096)
def compacted(view: Spec) -> tuple[Spec, Spec]:
    """The elements of `view`, each once and in the order of the storage; and the view that gives
    `view` back from a contiguous copy of those."""
    dims = [d for d, size in enumerate(view.shape) if size > 1 and view.stride[d]]
    dims.sort(key=view.stride.__getitem__, reverse=True)
    shape = tuple(view.shape[d] for d in dims) or (1,)
    elements = view._replace(shape=shape, stride=tuple(view.stride[d] for d in dims) or (1,))
    steps = dict(zip(dims, Spec.contiguous(shape, view.dtype).stride, strict=False))
    stride = tuple(steps.get(d, int(size == 1)) for d, size in enumerate(view.shape))
    return elements, view._replace(stride=stride, offset=0)


def is_dense(spec: Spec) -> bool:
    """Whether it covers its storage, and no element twice."""
    elements = compacted(spec)[0]
    return (
        elements == Spec.contiguous(elements.shape, spec.dtype) and elements.nbytes == spec.nbytes
    )


def window(tensor: Tensor, where: Spec) -> Tensor:
    return tensor.as_strided(where.shape, where.stride, tensor.storage_offset() + where.offset)


def conform(tensor: Tensor, spec: Spec) -> Tensor:
    """With the strides of `spec`. A kernel may choose others than its meta function did."""
    stride = tensor.stride()
    if stride == spec.stride or all(
        size == 1 or own == wanted
        for size, own, wanted in zip(spec.shape, stride, spec.stride, strict=True)
    ):
        return tensor
    return spec._replace(dtype=tensor.dtype).empty(tensor.device).copy_(tensor)

"""Operators that no signature can cut, written with others that can be.

A rewrite runs inside the mode. It gives NotImplemented where it does not apply, and the operator
then runs whole.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoaccum.lazy.layout import Cut, Spec, is_dense, layout_of
from autoaccum.lazy.store import Store
from autoaccum.lazy.tensor import cut_of, has_rows

_aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # Reductions.

REWRITES: dict[str, Callable[..., Any]] = {}


def _rewrite(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        REWRITES.update(dict.fromkeys(names.split(), function))
        return function

    return register


# Reductions across the cut.


@_rewrite("_log_softmax")
def _log_softmax(store: Store, self: Tensor, dim: int, half_to_float: bool) -> Any:
    if not has_rows(self):
        return NotImplemented
    wide = _widened(self)
    return (wide - wide.logsumexp(dim, True)).to(wide.dtype if half_to_float else self.dtype)


@_rewrite("_softmax")
def _softmax(store: Store, self: Tensor, dim: int, half_to_float: bool) -> Any:
    if not has_rows(self):
        return NotImplemented
    shares = _log_softmax(store, self, dim, True).exp()
    return shares if half_to_float else shares.to(self.dtype)


@_rewrite("_log_softmax_backward_data")
def _log_softmax_backward(
    store: Store, grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Any:
    if not has_rows(output):
        return NotImplemented
    grad = _widened(grad_output)
    return torch.addcmul(grad, _widened(output).exp(), grad.sum(dim, True), value=-1).to(
        input_dtype
    )


@_rewrite("_softmax_backward_data")
def _softmax_backward(
    store: Store, grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Any:
    if not has_rows(output):
        return NotImplemented
    product = _widened(grad_output) * output
    return torch.addcmul(product, output, product.sum(dim, True), value=-1).to(input_dtype)


@_rewrite("var")
def _variance(store: Store, self: Tensor, dim: Any, correction: Any, keepdim: bool) -> Any:
    return _spread(self, dim, correction, keepdim, root=False)


@_rewrite("std")
def _deviation(store: Store, self: Tensor, dim: Any, correction: Any, keepdim: bool) -> Any:
    return _spread(self, dim, correction, keepdim, root=True)


def _spread(tensor: Tensor, dim: Any, correction: Any, keepdim: bool, root: bool) -> Any:
    if not has_rows(tensor) or tensor.is_complex():
        return NotImplemented
    wide = _widened(tensor)
    squares = (wide - wide.mean(dim, True)).square().sum(dim, keepdim)
    count = tensor.numel() // squares.numel() - (1 if correction is None else correction)
    variance = squares / max(count, 0)
    return (variance.sqrt() if root else variance).to(tensor.dtype)


@_rewrite("linalg_vector_norm")
def _norm(store: Store, self: Tensor, ord: float, dim: Any, keepdim: bool, dtype: Any) -> Any:
    if not has_rows(self) or self.is_complex() or not 1 <= ord < torch.inf:
        return NotImplemented
    powers = _widened(self.to(dtype or self.dtype)).abs().pow(ord)
    return powers.sum(dim, keepdim).pow(1 / ord).to(dtype or self.dtype)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


# The negative log-likelihood. In CLIP's `scores.T`, the classes are what is cut.


@_rewrite("nll_loss_forward nll_loss2d_forward")
def _nll_loss(
    store: Store, self: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int
) -> Any:
    cut = cut_of(self)
    if cut is None or cut.home is not None or self.ndim < 2:
        return NotImplemented
    func = (_aten.nll_loss_forward if self.ndim == 2 else _aten.nll_loss2d_forward).default
    if cut.dim == 1:

        def of_classes(chunk: int, scores: Tensor, target: Tensor, *weight: Any) -> Tensor:
            own = _own_classes(target, cut, chunk, ignore_index)
            return func(scores, own, *(weight or [None]), _NONE, -1)[0]

        reads = [store.read(self, cut), store.read(target), *_class_weights(store, weight, cut)]
        result = Spec.contiguous(target.shape, self.dtype), None
        (each,) = store.record(of_classes, reads, cut.active, [result])
    elif reduction == _NONE:
        return NotImplemented
    else:
        each = func(self, target, weight, _NONE, ignore_index)[0]
    # From the labels alone, so that backward can start without a sweep for the loss.
    counted = target != ignore_index
    weights = (
        counted
        if weight is None
        else torch.embedding(weight[:, None], target * counted)[..., 0] * counted
    )
    count = weights.sum(dtype=torch.promote_types(self.dtype, torch.float32))
    if reduction != _NONE:
        each = each.sum(dtype=count.dtype) / (count if reduction == _MEAN else 1)
    return each.to(self.dtype), count.to(self.dtype)


@_rewrite("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    store: Store, self: Tensor, ignore_index: int, reduction: int, **rest: Any
) -> Any:
    cut = cut_of(self)
    if cut is None or cut.home is not None or cut.dim != 1:
        return NotImplemented
    func = (_aten.nll_loss_backward if self.ndim == 2 else _aten.nll_loss2d_backward).default

    def of_classes(chunk: int, scores: Tensor, *operands: Any) -> Tensor:
        grad, target, count, *weight = operands
        own = _own_classes(target, cut, chunk, ignore_index)
        return func(grad, scores.contiguous(), own, *(weight or [None]), reduction, -1, count)

    reads = [store.read(self, cut)]
    reads += [store.read(rest[name]) for name in ("grad_output", "target", "total_weight")]
    reads += _class_weights(store, rest["weight"], cut)
    result = Spec.contiguous(self.shape, self.dtype), cut
    return store.record(of_classes, reads, cut.active, [result])[0]


def _own_classes(target: Tensor, cut: Cut, chunk: int, ignore_index: int) -> Tensor:
    """The labels as a chunk of the classes counts them, and -1 for those outside it.

    A label beyond the last class stays out of range, so that the kernel still complains.
    """
    start, stop = cut.edges[chunk : chunk + 2]
    is_outside = (target == ignore_index) | ((target >= 0) & (target < start))
    return (target - start).masked_fill(
        is_outside | ((stop <= target) & (target < cut.edges[-1])), -1
    )


def _class_weights(store: Store, weight: Tensor | None, cut: Cut) -> list[Any]:
    return [] if weight is None else [store.read(weight, Cut(0, cut.edges))]


# Joining and picking rows.


@_rewrite("stack")
def _stack(store: Store, tensors: list[Tensor], dim: int) -> Any:
    if not any(map(has_rows, tensors)):
        return NotImplemented
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@_rewrite("cat")
def _cat(store: Store, tensors: list[Tensor], dim: int) -> Any:
    """Along the cut, if the chunks stay in order, as they do after a loop over the rows."""
    cuts, first = [], tensors[0]
    for tensor in tensors:
        cut = cut_of(tensor)
        if cut is None or (tensor.dtype, tensor.ndim) != (first.dtype, first.ndim):
            return NotImplemented
        if cut.home is None and cut.dim != dim % first.ndim:
            return NotImplemented
        cuts.append(cut)
    if any(max(one.active) > min(other.active) for one, other in itertools.pairwise(cuts)):
        return NotImplemented
    pairs = list(zip(tensors, cuts, strict=True))
    edges = [c.edges if c.home is None else c.at_home((t.shape[dim],)).edges for t, c in pairs]
    cut = Cut(dim % first.ndim, tuple(map(sum, zip(*edges, strict=True))))
    shape = list(first.shape)
    shape[dim] = cut.edges[-1]

    def join(_: int, *chunks: Tensor | None) -> Tensor:
        return torch.cat([chunk for chunk in chunks if chunk is not None], dim)

    result = Spec.contiguous(tuple(shape), first.dtype), cut
    return store.record(join, [store.read(*pair) for pair in pairs], cut.active, [result])[0]


@_rewrite("index")
def _masked_rows(store: Store, self: Tensor, indices: list[Any]) -> Any:
    if (found := _selection(store, self, indices)) is None:
        return NotImplemented
    reads, picked, shape = found
    result = Spec.contiguous(shape, self.dtype), picked
    return store.record(lambda _, chunk, mask: chunk[mask], reads, picked.active, [result])[0]


@_rewrite("index_put")
def _into_masked_rows(
    store: Store, self: Tensor, indices: list[Any], values: Tensor, accumulate: bool
) -> Any:
    found, cut = _selection(store, self, indices), cut_of(self)
    if found is None or cut is None or values.ndim > len(found[2]):
        return NotImplemented
    values = values.to(self.device).expand(found[2])

    def put(_: int, chunk: Tensor, mask: Tensor, own: Tensor | None) -> Tensor:
        return chunk.clone() if own is None else chunk.index_put((mask,), own, accumulate)

    reads = [*found[0], store.read(values, found[1])]
    return store.record(put, reads, cut.active, [(Spec.contiguous(self.shape, self.dtype), cut)])[0]


@_rewrite("index_put_ _index_put_impl_")
def _put_in_place(store: Store, self: Tensor, unsafe: bool = False, **rest: Any) -> Any:
    result = _into_masked_rows(store, self, **rest)
    return result if result is NotImplemented else self.copy_(result)


def _selection(store: Store, tensor: Tensor, indices: list[Any]) -> Any:
    """For `tensor[mask]`: the reads of both, and the cut and the shape of what is picked."""
    cut, mask = cut_of(tensor), indices[0]
    if cut is None or cut.home is not None or len(indices) > 1 or mask.dtype is not torch.bool:
        return None
    # What is picked stays in the order of the chunks only if no dimension lies outside the cut.
    is_outermost = cut.dim < mask.ndim and mask.shape[: cut.dim].numel() == 1
    if not is_outermost or mask.shape != tensor.shape[: mask.ndim]:
        return None
    before = [0, *itertools.accumulate(mask.reshape(cut.edges[-1], -1).sum(1).tolist())]
    if not before[-1]:
        return None
    picked = Cut(0, tuple(before[edge] for edge in cut.edges))
    reads = [store.read(tensor, cut), store.read(mask, cut)]
    return reads, picked, (before[-1], *tensor.shape[mask.ndim :])


# Results that are zero outside a view.


def _through(view: Any) -> Callable[..., Tensor]:
    def rewrite(store: Store, grad_output: Tensor, input_sizes: Any, **where: Any) -> Tensor:
        grad = grad_output.new_zeros(input_sizes)
        view(grad, **where).copy_(grad_output)
        return grad

    return rewrite


_rewrite("slice_backward")(_through(_aten.slice.Tensor))
_rewrite("select_backward")(_through(_aten.select.int))
_rewrite("diagonal_backward")(_through(_aten.diagonal.default))


@_rewrite("new_empty_strided")
def _empty_strided(store: Store, self: Tensor, size: Any, stride: Any, **options: Any) -> Any:
    """The backward pass of a write through a view starts with one."""
    cut, spec = cut_of(self), Spec(tuple(size), tuple(stride), 0, options["dtype"] or self.dtype)
    is_here = options["device"] in (None, self.device)
    if cut is None or spec.shape != self.shape or not (is_here and is_dense(spec)):
        return NotImplemented
    layout, device = layout_of(spec, cut), self.device
    return store.record(lambda chunk: layout[chunk].empty(device), [], cut.active, [(spec, cut)])[0]


@_rewrite("eye")
def _eye(store: Store, n: int, m: int | None = None, **options: Any) -> Tensor:
    matrix = _aten.zeros.default([n, n if m is None else m], **options)
    matrix.diagonal().fill_(1)
    return matrix

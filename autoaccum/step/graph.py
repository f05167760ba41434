"""Reads from a loss's autograd graph which means and sums it is made of.

This is the only file that touches the half-public attributes of autograd nodes.
"""

import copy
import enum
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from autoaccum.step.numbers import Number, as_number, beside, ratio, times


class Kind(enum.Enum):
    MEAN = enum.auto()
    SUM = enum.auto()
    PENALTY = enum.auto()  # Of the parameters alone.
    UNKNOWN = enum.auto()


@dataclass(slots=True)
class Reduction:
    """One term of a loss, which adds `factor * node's output / divisor` to it."""

    name: str
    edge: GradientEdge
    factor: Number
    divisor: Number | None
    value: Number | None  # What it adds, if that was recorded.
    kind: Kind = Kind.UNKNOWN
    size: int = 0  # How many elements were reduced.
    count: Number = 0.0  # What a mean divided by.
    divisor_is_tensor: bool = False
    factor_is_tensor: bool = False
    one_class: bool = False
    is_weighted: bool = False
    division: Any = None  # The last node that divides it.

    @property
    def is_builtin(self) -> bool:
        return not isinstance(self.edge.node, torch.autograd.function.BackwardCFunction)


_PASS = {"ToCopy", "Clone", "Alias", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
_OF_WEIGHTS = _PASS | {
    *("AccumulateGrad", "Add", "Sub", "Mul", "Div", "Neg", "Pow", "Abs", "Sqrt", "Exp", "Log"),
    *("Sum", "Mean", "Norm", "LinalgVectorNorm", "Stack", "Cat", "T", "Permute", "Mm", "Dot"),
}
_NLL = {"NllLoss", "NllLoss2D"}
_SELECTIONS = _NLL | {"Index", "IndexSelect", "MaskedSelect"}
_READ = {"Div": ["other"], "Mul": ["self", "other"]} | {name: ["total_weight"] for name in _NLL}
_SELECTION_DEPTH = 8
_names: dict[type, str] = {}


def _name(node: Any) -> str:
    kind = type(node)
    if kind not in _names:
        builtin = not isinstance(node, torch.autograd.function.BackwardCFunction)
        _names[kind] = re.sub(r"Backward\d*$", "", kind.__name__) if builtin else kind.__name__
    return _names[kind]


def _shape(edge: Any) -> tuple[int, ...]:
    return tuple(edge[0]._input_metadata[edge[1]].shape)


def seed_for(root: GradientEdge | Tensor, value: Number) -> Tensor:
    """The gradient `value`, in the form that a backward pass from `root` needs."""
    like = root if isinstance(root, Tensor) else root.node._input_metadata[root.output_nr]
    if type(value) is not float and isinstance(value, Tensor):
        # The engine casts it to the root's type.
        seed = value if value.device == like.device else value.to(like.device)
        return seed.reshape(like.shape) if like.shape else seed
    dtype = torch.float64 if like.dtype is torch.float64 else torch.float32
    return torch.full(like.shape, value, dtype=dtype, device=like.device)


def backward(roots: list[Any], grads: list[Tensor], retain_graph: bool = False) -> None:
    """`torch.autograd.backward` without its checks, which cost as much as a small layer."""
    if any(type(root) not in (Tensor, GradientEdge) for root in roots):
        torch.autograd.backward(roots, grads, retain_graph)
    else:
        torch.autograd.graph._engine_run_backward(
            *(tuple(roots), tuple(grads), retain_graph, False, ()),
            allow_unreachable=True,
            accumulate_grad=True,
        )


def reductions(
    loss: Tensor,
    values: Mapping[Any, Number],
    samples: int,
    open_stacks: bool | None,
    number: Callable[[Number], Number] = as_number,
) -> list[Reduction]:
    """Follows `loss` down through sums and constant factors to its terms, left to right."""

    def constant(saved: Number) -> Number:
        return number(beside(saved, loss.device)) if _is_real_tensor(saved) else float(saved)

    found = []
    todo = [Reduction("", GradientEdge(loss.grad_fn, loss.output_nr), 1.0, None, None)]  # type: ignore[arg-type]
    while todo:
        term = todo.pop()
        node: Any = term.edge.node
        name, below = _name(node), node.next_functions
        if term.value is None and node in values:
            own = number(values[node])
            term.value = times(
                term.factor, own if term.divisor is None else ratio(own, term.divisor)
            )
        if name == "Div" and below[0][0] and (len(below) == 1 or not below[1][0]):
            other = node._saved_other
            term.edge, term.division = GradientEdge(*below[0]), node
            term.divisor = times(constant(other), 1.0 if term.divisor is None else term.divisor)
            term.divisor_is_tensor |= _is_real_tensor(other)
            todo.append(term)
        elif branches := _branches(node, name, below, samples, open_stacks):
            for edge, weight in reversed(branches):
                branch = copy.copy(term)
                branch.edge, branch.factor = (
                    GradientEdge(*edge),
                    times(term.factor, constant(weight)),
                )
                branch.factor_is_tensor |= _is_real_tensor(weight)
                branch.value = term.value if len(branches) == 1 else None
                todo.append(branch)
        else:
            term.name = name
            _classify(term, node, below, number)
            found.append(term)
    return found


def plain_entropy(loss: Tensor) -> tuple[Tensor, int] | None:
    """The counted and the total number of targets, if `loss` is an unweighted mean cross-entropy.

    `reductions` finds the same, but for the commonest loss this takes a fraction of the time.
    """
    node: Any = loss.grad_fn
    if node is None or _name(node) != "NllLoss" or node._saved_reduction != 1:
        return None
    if getattr(node._raw_saved_total_weight, "unpack_hook", None) or node._saved_weight is not None:
        return None
    shape = _shape(node.next_functions[0])
    return (node._saved_total_weight, shape[0]) if len(shape) == 2 and shape[1] > 1 else None


def recomputes_when_read(loss: Tensor) -> bool:
    """Whether the loss's scalars were saved through hooks, as under `checkpoint`."""
    todo: list[Any] = [loss.grad_fn]
    while todo:
        node = todo.pop()
        name = _name(node)
        for saved in _READ.get(name, ()):
            if getattr(getattr(node, f"_raw_saved_{saved}", None), "unpack_hook", None):
                return True
        if name not in _NLL:
            todo += [edge[0] for edge in node.next_functions if edge[0] and not _shape(edge)]
    return False


def _branches(
    node: Any, name: str, below: Any, samples: int, open_stacks: bool | None
) -> list[tuple[Any, Number]]:
    """The scalars of which `node` is a weighted sum, with their weights."""
    weights: tuple[Number, ...] = ()
    if name in _PASS:
        weights = (1.0,)
    elif name == "Neg":
        weights = (-1.0,)
    elif name == "Rsub" and len(below) == 1:
        weights = (-node._saved_alpha,)
    elif name == "Sub" or (name == "Add" and not _smoothing(node)):
        weights = (1.0, getattr(node, "_saved_alpha", 1.0) * (1 if name == "Add" else -1))
    elif name == "Mul" and (len(below) == 1 or not below[1][0]):
        weights = (node._saved_other,)
    elif name == "Mul" and not below[0][0]:
        weights = (0.0, node._saved_self)
    elif name in ("Sum", "Mean"):
        shape, inner = _shape(below[0]), below[0][0]
        if not shape:
            weights = (1.0,)
        elif _name(inner) == "Stack" and math.prod(shape) == len(inner.next_functions):
            below = inner.next_functions
            # A stack of different losses is opened; one with a loss per sample is not.
            if len(below) != samples if open_stacks is None else open_stacks:
                weights = (1.0 if name == "Sum" else 1 / len(below),) * len(below)
    return [(edge, weight) for edge, weight in zip(below, weights, strict=False) if edge[0]]


def _smoothing(add: Any) -> tuple[Any, Any] | None:
    """The NLL node and its smoothing sum, if `add` is torch's label-smoothed cross-entropy."""
    left, right = (add.next_functions[side][0] for side in (0, -1))
    if not left or not right or _name(left) != "Mul" or _name(right) != "Mul":
        return None
    nll, node = left.next_functions[0][0], right.next_functions[0][0]
    if not nll or _name(nll) not in _NLL or not node:
        return None
    if _name(node) == "Div":
        node = node.next_functions[0][0]
    # One call made both, so nothing lies between them but its own few nodes.
    together = node and 0 < add._sequence_nr() - nll._sequence_nr() < 12
    if together and _name(node) == "Sum" and _name(node.next_functions[0][0]) == "MaskedFill":
        return nll, node
    return None


def _classify(term: Reduction, node: Any, below: Any, number: Callable[[Number], Number]) -> None:
    smoothing = _smoothing(node) if term.name == "Add" else None
    if smoothing:
        node, below, term.name = smoothing[0], smoothing[0].next_functions, _name(smoothing[0])
    reduction = {"Mean": 1, "Sum": 2}.get(term.name) or getattr(node, "_saved_reduction", None)
    if term.name in _OF_WEIGHTS and _of_weights_alone(node):
        term.kind = Kind.PENALTY
    elif reduction in (1, 2):
        term.kind = Kind.MEAN if reduction == 1 else Kind.SUM
        shape = _shape(below[0] if below[0][0] else below[1])
        if term.name in _NLL:
            term.one_class = shape[1:2] == (1,)
            shape = shape[:1] + shape[2:] if len(shape) > 1 else ()
        term.size = math.prod(shape)
        term.count = float(term.size)
        if term.name in _NLL:
            term.count = number(node._saved_total_weight)
            term.is_weighted = node._saved_weight is not None
            if reduction == 1 and term.is_weighted:
                _silence_when_empty(smoothing or (node,), term.count)


def _silence_when_empty(nodes: tuple[Any, ...], count: Number) -> None:
    # Targets whose classes all weigh nothing get a gradient of 0/0.
    if isinstance(count, Tensor) or count == 0:
        empty = torch.as_tensor(count == 0)
        for node in nodes:
            node.register_hook(lambda grads, _: (grads[0].masked_fill(empty, 0),))


def _is_real_tensor(other: Any) -> bool:
    """False for a Python number, which autograd saves as a tensor that gives way in promotion."""
    if not isinstance(other, Tensor):
        return False
    weak = torch.float16 if other.is_floating_point() else torch.int8
    return other.dtype == torch.result_type(other, torch.empty((), dtype=weak, device="meta"))


def _of_weights_alone(top: Any) -> bool:
    todo, seen = [top], {top}
    while todo:
        node = todo.pop()
        name = _name(node)
        if name not in _OF_WEIGHTS:
            return False
        if name == "AccumulateGrad" and not isinstance(node.variable, torch.nn.Parameter):
            return False
        for child, _ in node.next_functions:
            if child is None and _shape((node, 0)):
                return False  # A tensor without a gradient, which may be data.
            if child is not None and child not in seen:
                seen.add(child)
                todo.append(child)
    return True


def selected(term: Reduction) -> Number:
    """How many elements a sum's mask lets through; all of them if no mask shows."""
    node: Any = term.edge.node
    if term.size == 0 or term.name in _NLL:
        return term.count
    while _name(node) in _PASS or _name(node) in ("Sum", "Neg"):
        node = node.next_functions[0][0]
    name, mask = _name(node), None
    if name in _NLL:
        ignored = node._saved_ignore_index
        mask = node._saved_target != (ignored - 2**64 if ignored >= 2**63 else ignored)
    elif name == "MaskedFill":
        mask = ~node._saved_mask
    elif name in ("Where", "Mul") and len(node.next_functions) == 2:
        left, right = (child is not None for child, _ in node.next_functions)
        if left != right and name == "Mul":
            mask = node._saved_other if left else node._saved_self
        elif left != right:
            mask = node._saved_condition if left else ~node._saved_condition
    return term.size if mask is None else as_number(mask.count_nonzero())


def reduces_a_reduction(term: Reduction) -> bool:
    return _name(term.edge.node.next_functions[0][0]) in ("Mean", "Sum")


def follows_a_selection(term: Reduction) -> bool:
    """Whether the elements were picked out, as in `x[mask]`, shortly before they were reduced."""
    nodes: list[Any] = [term.edge.node]
    for _ in range(_SELECTION_DEPTH):
        if any(_name(node) in _SELECTIONS for node in nodes):
            return True
        nodes = list({child for node in nodes for child, _ in node.next_functions if child})
    return False


def nodes_of(roots: list[Tensor | GradientEdge]) -> Iterator[Any]:
    """Every node that a backward pass from `roots` would run."""
    todo: list[Any] = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    seen: set[Any] = {None}
    while todo:
        if (node := todo.pop()) not in seen:
            seen.add(node)
            yield node
            todo += [child for child, _ in node.next_functions]


def leaves_of(root: Tensor) -> Iterator[Tensor]:
    """Every tensor whose `.grad` a backward pass from `root` would add to."""
    if root.is_leaf:
        yield root
    for node in nodes_of([root]):
        if not node.next_functions and hasattr(node, "variable"):
            yield node.variable


nodes_made = torch._C._autograd._get_sequence_nr  # So far, by this thread.

"""Reads from a loss's autograd graph which means and sums it is made of.

This is the only file that reads what autograd nodes have saved.
"""

import copy
import enum
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from autoaccum.counts import Number, as_number, beside, is_one, ratio, times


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
    scale: float = 1.0  # The part of `factor` that is made of Python numbers.
    inner: float = 1.0  # What a sum's elements were divided by, as in `x.mean(0).sum()`.
    divisors: tuple[Tensor, ...] = ()  # The tensors in `divisor`.
    factors: tuple[Tensor, ...] = ()  # Those in `factor` that take no gradient.
    learned: tuple["LearnedWeight", ...] = ()
    one_class: bool = False
    is_weighted: bool = False
    division: Any = None  # The last node that divides it.
    numbers: tuple[float | None, ...] = ()  # What each such node divides by, or None for a tensor.

    @property
    def slope(self) -> Number:
        return self.factor if self.divisor is None else ratio(self.factor, self.divisor)


class LearnedWeight(NamedTuple):
    edge: GradientEdge
    slope: Number  # d(loss) / d(weight)
    product: Any  # The node that applies it.


_PASS = {"ToCopy", "Clone", "Alias", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
_OF_WEIGHTS = _PASS | {
    *("AccumulateGrad", "Add", "Sub", "Mul", "Div", "Neg", "Pow", "Abs", "Sqrt", "Exp", "Log"),
    *("Sum", "Mean", "Norm", "LinalgVectorNorm", "Stack", "Cat", "T", "Permute", "Mm", "Dot"),
    *("Select", "Unbind", "Reciprocal", "Softplus", "Rsub", "Sigmoid"),
}
_SUMS = ("Add", "Sub", "Rsub")
_NLL = {"NllLoss", "NllLoss2D"}
_SELECTIONS = _NLL | {"Index", "IndexSelect", "MaskedSelect"}
_READ = {"Div": ["other"], "Mul": ["self", "other"]} | {name: ["total_weight"] for name in _NLL}
_SELECTION_DEPTH = 8
_WEAK_FLOAT, _WEAK_INT = (torch.empty((), dtype=t, device="meta") for t in (torch.half, torch.int8))
_names: dict[type, str] = {}


def _name(node: Any) -> str:
    kind = type(node)
    if kind not in _names:
        builtin = not isinstance(node, torch.autograd.function.BackwardCFunction)
        _names[kind] = re.sub(r"Backward\d*$", "", kind.__name__) if builtin else kind.__name__
    return _names[kind]


def _shape(edge: Any) -> tuple[int, ...]:
    return tuple(edge[0]._input_metadata[edge[1]].shape)


def reductions(
    loss: Tensor,
    values: Mapping[Any, Number],
    samples: int,
    opened: bool | None,
    number: Callable[[Number], Number] = as_number,
    constants: list[float | None] | None = None,
) -> list[Reduction]:
    """Follows `loss` down through sums and constant factors to its terms, left to right.

    A stack or scaled sum of scalars holds different terms if `opened`, and else one per sample.
    The numbers that are added on the way are put in `constants`, as None unless `values` has them.
    """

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
            is_tensor = _is_real_tensor(other)
            term.divisors += (other,) * is_tensor
            term.numbers += (None if is_tensor else float(other),)
            todo.append(term)
        elif name in ("Mul", "Div") and _open_learned_weight(term, node, name, number):
            todo.append(term)
        elif branches := _branches(term, name, samples, opened):
            if constants is not None and name in _SUMS and len(branches) == 1:
                added: Any = (
                    None if isinstance(term.slope, Tensor) else values.get((node, "constant"))
                )
                constants.append(added and added * term.slope)
                term.value = None if added else term.value
            for edge, weight in reversed(branches):
                branch = copy.copy(term)
                branch.edge, branch.factor = (
                    GradientEdge(*edge),
                    times(term.factor, constant(weight)),
                )
                if isinstance(weight, Tensor) and _is_real_tensor(weight):
                    branch.factors += (weight,)
                else:
                    branch.scale *= float(weight)
                branch.value = term.value if len(branches) == 1 else None
                todo.append(branch)
        else:
            term.name = name
            _classify(term, node, below, number)
            if name == "Add" and term.kind is Kind.UNKNOWN and opened is False:
                term.kind, term.size, term.count = Kind.SUM, samples, float(samples)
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


def _open_learned_weight(
    term: Reduction, node: Any, name: str, number: Callable[[Number], Number]
) -> bool:
    """Moves `term` below a product with a function of parameters, as in `exp(-s) * loss`."""
    edges = node.next_functions
    if len(edges) < 2 or not all(edge[0] for edge in edges):
        return False
    sides = [_of_weights_alone(edge[0]) for edge in edges]
    if sides[0] == sides[1] or (name == "Div" and sides[0]):
        return False
    side = sides.index(True)
    saved = number(node._saved_self), number(node._saved_other)
    weight, slope = saved[side], times(term.slope, saved[1 - side])
    if name == "Div":
        weight = ratio(1.0, weight)
        slope = -slope * weight**2
    term.learned += (LearnedWeight(GradientEdge(*edges[side]), slope, node),)
    term.edge, term.factor = GradientEdge(*edges[1 - side]), times(term.factor, weight)
    return True


def _branches(
    term: Reduction, name: str, samples: int, opened: bool | None
) -> list[tuple[Any, Number]]:
    """The scalars of which a term is a weighted sum, with their weights."""
    node: Any = term.edge.node
    below = node.next_functions
    weights: tuple[Number, ...] = ()
    if name in _PASS:
        weights = (1.0,)
    elif name == "Neg":
        weights = (-1.0,)
    elif name == "Rsub" and len(below) == 1:
        weights = (-node._saved_alpha,)
    elif name == "Sub" or (name == "Add" and not _smoothing(node)):
        is_scaled = term.divisor is not None or not is_one(term.factor)
        if opened is not False or name == "Sub" or not is_scaled:
            weights = (1.0, getattr(node, "_saved_alpha", 1.0) * (1 if name == "Add" else -1))
    elif name == "Mul" and (len(below) == 1 or not below[1][0]):
        weights = (node._saved_other,)
    elif name == "Mul" and not below[0][0]:
        weights = (0.0, node._saved_self)
    elif name in ("Sum", "Mean"):
        shape, inner, scales = _shape(below[0]), below[0][0], None
        if shape and _name(inner) == "Mul" and len(inner.next_functions) == 2:
            (left, _), (right, _) = inner.next_functions
            if not (left and right) and _name(left or right) == "Stack":
                scales, inner = inner._saved_other if left else inner._saved_self, left or right
        are_terms = len(inner.next_functions) != samples if opened is None else opened
        if not shape:
            weights = (1.0,)
        elif (
            _name(inner) == "Stack" and math.prod(shape) == len(inner.next_functions) and are_terms
        ):
            below = inner.next_functions
            share = 1.0 if name == "Sum" else 1 / len(below)
            if isinstance(scales, Tensor) and (scales.ndim or _is_real_tensor(scales)):
                weights = (scales.expand(shape).flatten() * share).unbind()
            else:
                weights = (share * (1.0 if scales is None else float(scales)),) * len(below)
    branches = [(edge, weight) for edge, weight in zip(below, weights, strict=False) if edge[0]]
    return [] if term.learned and len(branches) > 1 else branches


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
    elif term.name == "Pow" and _is_squared_norm(node):
        term.kind, term.size = Kind.SUM, math.prod(_shape(below[0][0].next_functions[0]))
        term.count = float(term.size)
    elif reduction in (1, 2):
        term.kind = Kind.MEAN if reduction == 1 else Kind.SUM
        shape = _shape(below[0] if below[0][0] else below[1])
        if term.name in _NLL:
            term.one_class = shape[1:2] == (1,)
            shape = shape[:1] + shape[2:] if len(shape) > 1 else ()
        term.size = math.prod(shape)
        term.count = float(term.size)
        if term.name == "Sum" and term.size and _name(below[0][0]) == "Mean":
            term.inner = math.prod(_shape(below[0][0].next_functions[0])) / term.size
        if term.name in _NLL:
            term.count = number(node._saved_total_weight)
            term.is_weighted = node._saved_weight is not None
            if reduction == 1 and term.is_weighted:
                _silence_when_empty(smoothing or (node,), term.count)


def _is_squared_norm(power: Any) -> bool:
    norm = power.next_functions[0][0]
    is_norm = len(power.next_functions) == 1 and _name(norm) == "LinalgVectorNorm"
    return is_norm and norm._saved_ord == getattr(power, "_saved_exponent", None) == 2


def _silence_when_empty(nodes: tuple[Any, ...], count: Number) -> None:
    # Targets whose classes all weigh nothing get a gradient of 0/0.
    def silence(grads: Any, _: Any) -> tuple[Tensor]:
        is_known = not isinstance(count, Tensor)
        return (torch.zeros_like(grads[0]) if is_known else grads[0].masked_fill(count == 0, 0),)

    if isinstance(count, Tensor) or count == 0:
        for node in nodes:
            node.register_hook(silence)


def is_custom(term: Reduction) -> bool:
    return isinstance(term.edge.node, torch.autograd.function.BackwardCFunction)


def silence(loss: Tensor) -> None:
    """Makes its terms pass zeros down. A fused kernel may have divided by a count of 0 already."""
    for term in reductions(loss, {}, 0, None):
        term.edge.node.register_hook(
            lambda grads, _: tuple(g if g is None else torch.zeros_like(g) for g in grads)
        )


def _is_real_tensor(other: Any) -> bool:
    """False for a Python number, which autograd saves as a tensor that gives way in promotion."""
    if not isinstance(other, Tensor):
        return False
    if other.dtype not in (torch.float64, torch.int64, torch.bool):
        return True
    weak = _WEAK_FLOAT if other.is_floating_point() else _WEAK_INT
    return other.dtype == torch.result_type(other, weak)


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


def mask_of(term: Reduction) -> Tensor | None:
    """What lets some of a sum's elements through, if that shows."""
    node: Any = term.edge.node
    while term.size and term.name not in _NLL:
        name, sides = _name(node), [child is not None for child, _ in node.next_functions]
        if name in _NLL:
            ignored = node._saved_ignore_index
            return node._saved_target != (ignored - 2**64 if ignored >= 2**63 else ignored)
        if name == "MaskedFill":
            return ~node._saved_mask
        if name == "Where" and sum(sides) == 1:
            return node._saved_condition if sides[0] else ~node._saved_condition
        if name == "Mul" and sum(sides) == 1:
            other = node._saved_other if sides[0] else node._saved_self
            if getattr(other, "ndim", 0):
                return other
        elif name not in _PASS and name not in ("Sum", "Mean", "Neg"):
            break
        node = node.next_functions[sides.index(True)][0]
    return None


def selected(term: Reduction) -> Number:
    """How many elements a sum's mask lets through; all of them if no mask shows."""
    mask = mask_of(term)
    return term.count if mask is None else as_number(mask.count_nonzero())


def follows_a_selection(term: Reduction) -> bool:
    """Whether the elements were picked out, as in `x[mask]`, shortly before they were reduced."""
    nodes: list[Any] = [term.edge.node]
    for _ in range(_SELECTION_DEPTH):
        if any(_name(node) in _SELECTIONS for node in nodes):
            return True
        nodes = list({child for node in nodes for child, _ in node.next_functions if child})
    return False

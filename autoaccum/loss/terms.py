"""Turns what `compute_loss` returned into terms that can be added up over micro-batches."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge

from autoaccum.batch.split import MicroBatch
from autoaccum.counts import (
    Number,
    as_number,
    beside,
    finite_or_zero,
    is_zero,
    times,
    unless_zero,
    where,
)
from autoaccum.loss import graph
from autoaccum.loss.graph import Kind, Reduction
from autoaccum.loss.labels import READINGS, count_labels
from autoaccum.reports import Loss

Key = tuple[str, int]  # A kind of node, and which of that kind it is.
Returned = Tensor | list[Loss]
NamedTerms = dict[tuple[str, str | Key], list["Term"]]  # By name and reading. See `named`.

PENALTY: Key = ("penalty", 0)
WHOLE: Key = ("whole", 0)

_NEGLIGIBLE = 1e-4  # A count that is clamped at less is as good as 0.
# How many elements a mask may let through for a count at its clamp to be known, by `Role.mask`.
_SURE_UP_TO = {"binary": 1, "soft": 0, None: -1}


@dataclass(slots=True)
class Term:
    """One micro-batch's share of `sum of totals / sum of counts`, or of a plain sum."""

    key: Key
    total: Number
    count: Number | None  # None for a plain sum.
    roots: list[tuple[GradientEdge | Tensor, Number]]  # Each with d(total) / d(root).
    capacity: float = 0.0  # The most that an unweighted count could have been.
    is_bounded: bool = False  # Whether the count is known to be within the capacity.
    divided: bool = False  # Whether the user's own division by the count may have been by zero.
    weight: Number | None = None  # A factor that is taken to be the same in every micro-batch.
    offset: float = 0.0  # What each count has beyond what it counts, and the whole batch's once.
    constant: float = 0.0  # Added to the loss beside all terms. The first of them carries it.
    divisors: int = 0  # How many tensors it is divided by.
    is_opaque: bool = False  # Whether it ends in a compiled or custom node.
    is_penalty: bool = False  # Of the parameters alone, so that any weights that add up to 1 do.
    outer: float | None = None  # What it is divided by after its count, such as `len(terms)`.
    doubt: str | None = None
    by_length: bool = False  # Whether the count is `len(batch)`.
    whole_rows: Reduction | None = None  # If the count could be of every element of every sample.
    unsure: Number = 0.0  # Above 0 if the count may be wrong. It can be on the device.
    untested: Number = 0.0  # Above 0 if its mask is empty, which no check could vouch for.
    named: NamedTerms | None = None  # Of the named losses. The first term carries them.


class Role(NamedTuple):
    """How a term's divisor adds up over micro-batches, which one graph cannot show."""

    kind: str  # "count", "length", "constant", "penalty", "samples" or an unchecked "guess".
    inverted: bool = False  # Whether its factor is part of the divisor, as in `total * (1 / n)`.
    offset: float = 0.0  # As in `mask.sum() + 1e-8`.
    floor: float = 0.0  # Up to here, it may stand for 0, as in `mask.sum().clamp(min=1)`.
    mask: str | None = None  # "binary" or "soft" if it counts the mask that the sum shows.
    untested: bool = False  # Whether that mask has only been seen full.
    unit: float = 1.0  # What each sample adds to a length.


@dataclass
class Rule:
    """How to read a loss: declared by the user, or proposed by a check."""

    reduction: str | None = (
        None  # "mean", "sum" or one of `labels.READINGS`, in place of the graph.
    )
    opened: bool | None = None  # As for `graph.reductions`.
    roles: dict[Key, Role] = field(default_factory=dict)
    constant: float = 0.0  # The numbers that it adds, as in `1 - similarity.mean()`.
    named: dict[str, str | Key] = field(default_factory=dict)  # How each named loss is read.

    def counts_its_mask(self, key: Key) -> bool:
        """Whether the term is known to count nothing where its mask is empty."""
        role = self.roles.get(key)
        return role is not None and role.floor == math.inf and not role.untested

    def reads_otherwise(self, other: "Rule", keys: Iterable[Key]) -> bool:
        """Whether a graph that `other` was right for may now be read wrongly."""

        def gist(rule: Rule) -> Any:
            roles = [rule.roles.get(key, Role("none"))[:3] for key in keys]
            return rule.reduction, rule.opened, rule.constant, roles

        return gist(self) != gist(other)


def unpack(result: Any) -> tuple[Returned, Any]:
    """Checks the result of `compute_loss`, and parts the loss from the extra outputs."""
    outputs = None
    if isinstance(result, tuple) and len(result) == 2 and not isinstance(result[1], Loss):
        result, outputs = result
        if isinstance(outputs, Tensor) and outputs.ndim == 0 and outputs.requires_grad:
            raise TypeError(
                "`compute_loss` returned two losses, but a pair means (loss, extra outputs). "
                "Add them up, name them in a dict, or detach the second."
            )
    if isinstance(result, Tensor):
        _require_scalar(result, "The loss")
        return result, outputs
    losses = list(result) if isinstance(result, list | tuple) else [result]
    if not losses or not all(isinstance(loss, Loss) for loss in losses):
        raise TypeError(
            f"`compute_loss` returned {type(result).__name__}. It must return a scalar tensor, a "
            "dict of scalars, a `Loss` or a list of `Loss`, alone or as `(loss, extra outputs)`. "
            "A weight penalty in such a list is `Loss(penalty, 1)`."
        )
    for loss in losses:
        _require_scalar(loss.total, "`Loss.total`")
        if isinstance(loss.count, Tensor):
            _require_scalar(loss.count, "`Loss.count`")
        if getattr(loss.count, "requires_grad", False):
            raise ValueError(
                "`Loss.count` needs a gradient, so this loss couples the samples. Return "
                "`total / count` instead, use `TwoStage`, or detach the count."
            )
    return losses, outputs


def plain_values(loss: Returned) -> list[Tensor]:
    """The terms of an unsplit batch's loss, as plain PyTorch would compute them."""
    return [loss] if isinstance(loss, Tensor) else [term.total / term.count for term in loss]


def _require_scalar(value: Any, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}. It must be a scalar tensor.")
    if value.numel() != 1:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but must be a scalar. Reduce it with "
            "`.mean()` or `.sum()`."
        )


def keyed(reductions: list[Reduction]) -> list[tuple[Key, Reduction]]:
    """Names each term so that it keeps its name when other kinds of term come and go."""
    seen: dict[str, int] = {}
    pairs = []
    for reduction in reductions:
        name = reduction.name
        # `outputs.sum() * 0` stands in for an empty micro-batch, and is no other sum's twin.
        if name == "Sum" and reduction.divisor is None and _has_no_weight(reduction):
            name = "zero"
        elif reduction.kind is Kind.SUM and name.startswith("NllLoss"):
            name = f"summed {name}"  # No twin of a mean cross-entropy that an `if` leaves out.
        if reduction.kind is Kind.PENALTY:
            pairs.append((PENALTY, reduction))
        else:
            seen[name] = seen.get(name, -1) + 1
            pairs.append(((name, seen[name]), reduction))
    return pairs


def _has_no_weight(reduction: Reduction) -> bool:
    return reduction.scale == 0 or is_zero(reduction.factor)


def read(
    loss: Returned, micro_batch: MicroBatch, rule: Rule, values: Mapping[Any, Number]
) -> list[Term]:
    """The terms of `loss`. Without recorded `values`, the first term gets the whole value."""
    samples = micro_batch.samples
    if not isinstance(loss, Tensor):
        return [_declared(index, term) for index, term in enumerate(loss)]
    if not (rule.reduction or rule.roles) and (entropy := graph.plain_entropy(loss)):
        count = as_number(entropy[0])
        total = unless_zero(count, loss.detach() * count)
        return [Term(("NllLoss", 0), total, count, [(loss, count)], entropy[1], is_bounded=True)]
    value = as_number(loss)
    if rule.reduction in READINGS:
        return [_over_labels(loss, value, micro_batch, rule)]
    if rule.reduction or loss.grad_fn is None:
        return [_opaque(loss, value, samples, rule.reduction)]
    constants: list[Any] = []
    pairs = keyed(graph.reductions(loss, values, samples, rule.opened, constants=constants))
    constant = rule.constant if None in constants else sum(constants)
    pairs.sort(key=lambda pair: _is_penalty(pair[0], rule))
    _share_out(value - constant if constant else value, [reduction for _, reduction in pairs])
    terms: dict[Key, Term] = {}
    for key, reduction in pairs:
        term = _term(key, reduction, samples, rule)
        term.divisors, term.is_opaque = len(reduction.divisors), graph.is_custom(reduction)
        if outer := [number for number in reduction.numbers[:-1] if number is not None]:
            term.outer = math.prod(outer)
        # A custom node shows no selection, and on torch 2.9 it dies with the loss.
        is_special = term.is_penalty or term.by_length or term.is_opaque
        if isinstance(term.count, float) and not is_special:
            term.whole_rows = None if term.count % samples else reduction
        if key in terms:  # Only the penalty has several reductions.
            terms[key].total = terms[key].total + term.total
            terms[key].roots += term.roots
        else:
            terms[key] = term
    found = list(terms.values())
    found[0].constant = constant
    return found


def _declared(index: int, loss: Loss) -> Term:
    roots: Any = [(loss.total, 1.0)] if loss.total.requires_grad else []
    count = as_number(beside(loss.count, loss.total.device))
    return Term(("Loss", index), as_number(loss.total), count, roots)


def _opaque(loss: Tensor, value: Number, samples: int, reduction: str | None) -> Term:
    weight = 1.0 if reduction == "sum" else float(samples)
    roots: Any = [(loss, weight)] if loss.requires_grad else []
    term = Term(WHOLE, value * weight, None if reduction == "sum" else weight, roots)
    # A plain 0 stands in for an empty micro-batch. Whoever chose it has waited for the device.
    if reduction is None and value != 0:
        term.doubt = "it has no autograd graph to show what it is a mean of"
    return term


def _over_labels(loss: Tensor, value: Number, micro_batch: MicroBatch, rule: Rule) -> Term:
    if (labels := count_labels(micro_batch, rule.reduction)) is None:
        term = _opaque(loss, value, micro_batch.samples, "mean")
        term.doubt = "it hides its count in one node, and its batch has no labels to count"
        return term
    count = labels.counted
    if not count and loss.grad_fn is not None:
        graph.silence(loss)
    roots: Any = [(loss, count)] if loss.requires_grad else []
    term = Term(WHOLE, unless_zero(count, value * count), count, roots)
    term.untested = float(labels.has_ignored and WHOLE not in rule.roles)
    return term


def _share_out(value: Number, reductions: list[Reduction]) -> None:
    """Gives what no recorded value accounts for to one term, so that the shares add up."""
    unrecorded = [reduction for reduction in reductions if reduction.value is None]
    heir = (unrecorded or reductions)[0]
    others = sum(finite_or_zero(r.value) for r in reductions if r.value is not None)
    for reduction in unrecorded:
        reduction.value = 0.0
    rest = value if is_zero(others) else value - others
    heir.value = rest if unrecorded else heir.value + finite_or_zero(rest)  # type: ignore[operator]


def _is_penalty(key: Key, rule: Rule) -> bool:
    return key == PENALTY or (key in rule.roles and rule.roles[key].kind == "penalty")


def _term(key: Key, reduction: Reduction, samples: int, rule: Rule) -> Term:
    role, is_unknown = rule.roles.get(key), reduction.kind is Kind.UNKNOWN
    is_penalty = _is_penalty(key, rule)
    if is_penalty or is_unknown or (role and role.kind == "samples"):
        term = _times(key, reduction, float(samples), reduction.slope * samples)
        term.is_penalty = is_penalty
        if is_unknown and not is_penalty:
            term.doubt = f"it ends in `{reduction.name}`, which is no mean or sum over samples"
        return term
    if role is None and reduction.kind is Kind.MEAN:
        return _mean(key, reduction)
    if role is None and reduction.divisor is not None:
        role = _guess_role(reduction, samples)
    if role is None or role.kind in ("constant", "guess"):
        term = _times(key, reduction, None, reduction.slope)
        term.weight = _known(reduction.slope, inner_count(reduction) if role else 1.0)
        term.weight = reduction.divisor if reduction.divisors else term.weight
        if role and role.kind == "guess":
            term.doubt = "it divides a sum by a number that may or may not count something"
        return term
    return _divided(key, reduction, samples, role)


def _times(key: Key, reduction: Reduction, count: Number | None, slope: Number) -> Term:
    """The term whose total is `count` times what the reduction adds to the loss."""

    def scaled(value: Any) -> Number:
        return value if count is None else unless_zero(count, value * count)

    learned = [(weight.edge, scaled(weight.slope)) for weight in reduction.learned]
    roots: Any = [(reduction.edge, slope), *learned]
    return Term(key, scaled(reduction.value), count, roots, divided=bool(learned))


def _known(factor: Any, divisor: Any = 1.0) -> float | None:
    on_device = isinstance(factor, Tensor) or isinstance(divisor, Tensor)
    return None if on_device or not divisor else factor / divisor


def inner_count(reduction: Reduction) -> Number:
    """What the reduction's own node has divided by."""
    return reduction.count if reduction.kind is Kind.MEAN else reduction.inner


def _both(inner: Number, divisor: Number) -> Number:
    """A divisor made from a mean of nothing, as in `loss / loss.detach()`, is NaN."""
    count = times(inner, divisor)
    return count if count is inner else unless_zero(inner, count)


def _mean(key: Key, reduction: Reduction) -> Term:
    count, slope = reduction.count, reduction.factor if reduction.divisors else reduction.slope
    if reduction.divisor is not None and reduction.divisors:  # `(x * mask).mean() / mask.mean()`
        term = _times(key, reduction, _both(count, reduction.divisor), times(slope, count))
        term.divided = True
    else:
        term = _times(key, reduction, count, times(slope, count))
    term.capacity, term.weight = reduction.size, _known(slope)
    term.is_bounded = not (reduction.is_weighted or reduction.divisors)
    if reduction.one_class:
        term.doubt = "a cross-entropy has one class, as if the batch's samples were its classes"
    return term


def _divided(key: Key, reduction: Reduction, samples: int, role: Role) -> Term:
    factor, inner = reduction.factor, inner_count(reduction)
    divisor = 1.0 if reduction.divisor is None else reduction.divisor
    if role.inverted and reduction.scale:
        factor, divisor = factor / abs(reduction.scale), divisor / abs(reduction.scale)
    count = _both(inner, divisor)
    term = _times(key, reduction, count, times(factor, inner))
    term.divided, term.weight, term.offset = True, _known(factor), role.offset
    on_host = not isinstance(divisor, Tensor)
    if role.kind == "length" and role.untested and not _is_close(count, role.unit * samples):
        role = Role("count", floor=math.inf, mask="binary", untested=True)
    if role.kind == "length":
        term.by_length = _is_close(count, samples)
        term.untested = where(graph.selected(reduction) == 0, 1.0, 0.0) if role.untested else 0.0
        return term
    floor = max(role.floor, 1.0) if on_host else role.floor  # Python's `max(count, 1)`.
    if role.offset or not floor or (on_host and divisor > floor and not role.untested):
        return term
    if floor == math.inf and not role.untested:
        term.count = unless_zero(graph.selected(reduction), count)
        return term
    at_floor = divisor <= floor * (1 + 1e-6)
    if not role.mask and floor < _NEGLIGIBLE:
        term.count = where(at_floor, 0.0, count)
        return term
    selected = graph.selected(reduction)
    term.count = where((selected == 0) & at_floor, 0.0, count)
    if role.untested:
        term.untested = where(selected == 0, 1.0, 0.0)
    if _NEGLIGIBLE <= floor < math.inf:
        term.unsure = where(at_floor & (selected > _SURE_UP_TO[role.mask]), 1.0, 0.0)
    return term


def _is_close(count: Number, expected: float) -> bool:
    return isinstance(count, float) and math.isclose(count, expected)


def _guess_role(reduction: Reduction, samples: int) -> Role:
    """For batches that no check can cut."""
    if reduction.divisors:
        return Role("count", floor=1.0, mask="binary")
    return Role("length" if reduction.divisor in (samples, reduction.size) else "guess")

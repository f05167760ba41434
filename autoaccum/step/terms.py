"""Turns what `compute_loss` returned into terms that can be added up over micro-batches."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from autoaccum.reports import Loss
from autoaccum.step import graph
from autoaccum.step.graph import Kind, Reduction
from autoaccum.step.numbers import (
    Number,
    as_number,
    beside,
    finite_or_zero,
    is_zero,
    ratio,
    times,
    unless_zero,
    where,
)

Key = tuple[str, int]  # A kind of node, and which of that kind it is.
Returned = Tensor | list[Loss]

PENALTY: Key = ("penalty", 0)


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
    constant: Number | None = None  # A divisor that is taken to be the same in every micro-batch.
    doubt: str | None = None
    by_length: bool = False  # Whether the count is `len(batch)`.
    covers_all: bool = False  # Whether the count takes in every element of every sample.
    unsure: Number = 0.0  # Above 0 if the count may be wrong. It can be on the device.


@dataclass
class Rule:
    """What one graph cannot show: declared by the user, or found by a trial."""

    reduction: str | None = None  # "mean" or "sum" over the samples, whatever the graph says.
    open_stacks: bool | None = None
    divisors: dict[Key, str] = field(default_factory=dict)  # "count", "length", "constant", "guess"
    epsilons: dict[Key, float] = field(default_factory=dict)  # As in `mask.sum() + 1e-8`.
    penalties: list[Key] = field(default_factory=list)
    by_samples: list[Key] = field(default_factory=list)
    doubt: str | None = None
    settled: bool = False
    tried: list[Key] = field(default_factory=list)  # The terms for which a trial has been run.

    def inherit(self, earlier: "Rule") -> None:
        """Keeps what an earlier trial found about terms that the latest one did not meet."""
        self.divisors = earlier.divisors | self.divisors
        self.epsilons = earlier.epsilons | self.epsilons
        self.penalties += [key for key in earlier.penalties if key not in self.tried]
        self.by_samples += [key for key in earlier.by_samples if key not in self.tried]
        self.tried = list(dict.fromkeys(earlier.tried + self.tried))
        self.doubt = self.doubt or earlier.doubt


def unpack(result: Any) -> tuple[Returned, Any]:
    """Checks the result of `compute_loss`, and parts the loss from the extra outputs."""
    outputs = None
    if isinstance(result, tuple) and len(result) == 2 and not isinstance(result[1], Loss):
        result, outputs = result
        if isinstance(outputs, Tensor) and outputs.ndim == 0 and outputs.requires_grad:
            raise TypeError(
                "`compute_loss` returned two losses, but a pair means (loss, extra outputs). "
                "Add them up, or detach the second."
            )
    if isinstance(result, Tensor):
        _require_scalar(result, "The loss")
        return result, outputs
    losses = list(result) if isinstance(result, list | tuple) else [result]
    if not losses or not all(isinstance(loss, Loss) for loss in losses):
        raise TypeError(
            f"`compute_loss` returned {type(result).__name__}. It must return a scalar tensor, a "
            "`Loss` or a list of `Loss`, alone or as `(loss, extra outputs)`. A weight penalty in "
            "such a list is `Loss(penalty, 1)`."
        )
    for loss in losses:
        _require_scalar(loss.total, "`Loss.total`")
        if isinstance(loss.count, Tensor):
            _require_scalar(loss.count, "`Loss.count`")
        if getattr(loss.count, "requires_grad", False):
            raise ValueError(
                "`Loss.count` needs a gradient, so this loss couples the samples. Use `TwoStage`, "
                "or detach the count."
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
        if name == "Sum" and reduction.divisor is None and is_zero(reduction.factor):
            name = "zero"
        if reduction.kind is Kind.PENALTY:
            pairs.append((PENALTY, reduction))
        else:
            seen[name] = seen.get(name, -1) + 1
            pairs.append(((name, seen[name]), reduction))
    return pairs


def read(loss: Returned, samples: int, rule: Rule, values: Mapping[Any, Number]) -> list[Term]:
    """The terms of `loss`. Without recorded `values`, the first term gets the whole value."""
    if not isinstance(loss, Tensor):
        return [_declared(index, term) for index, term in enumerate(loss)]
    is_plain = not (rule.reduction or rule.penalties or rule.by_samples)
    if is_plain and (entropy := graph.plain_entropy(loss)):
        count = as_number(entropy[0])
        total = unless_zero(count, loss.detach() * count)
        return [Term(("NllLoss", 0), total, count, [(loss, count)], entropy[1], is_bounded=True)]
    value = as_number(loss)
    if rule.reduction or loss.grad_fn is None:
        return [_opaque(loss, value, samples, rule.reduction)]
    pairs = keyed(graph.reductions(loss, values, samples, rule.open_stacks))
    if rule.penalties:
        pairs = [(PENALTY if key in rule.penalties else key, term) for key, term in pairs]
    pairs.sort(key=lambda pair: pair[0] == PENALTY)
    _share_out(value, [reduction for _, reduction in pairs])
    terms: dict[Key, Term] = {}
    for key, reduction in pairs:
        term = _term(key, reduction, samples, rule)
        if len(pairs) > 1 and isinstance(term.count, float) and not reduction.divisor_is_tensor:
            whole_rows = key != PENALTY and not term.by_length and term.count % samples == 0
            term.covers_all = whole_rows and not graph.follows_a_selection(reduction)
        if key in terms:  # Only the penalty has several reductions.
            terms[key].total = terms[key].total + term.total
            terms[key].roots += term.roots
        else:
            terms[key] = term
    return list(terms.values())


def _declared(index: int, loss: Loss) -> Term:
    roots: Any = [(loss.total, 1.0)] if loss.total.requires_grad else []
    count = as_number(beside(loss.count, loss.total.device))
    return Term(("Loss", index), as_number(loss.total), count, roots)


def _opaque(loss: Tensor, value: Number, samples: int, reduction: str | None) -> Term:
    weight = 1.0 if reduction == "sum" else float(samples)
    roots: Any = [(loss, weight)] if loss.requires_grad else []
    term = Term(("whole", 0), value * weight, None if reduction == "sum" else weight, roots)
    # A plain 0 stands in for an empty micro-batch. Whoever chose it has waited for the device.
    if reduction is None and value != 0:
        term.doubt = "it has no autograd graph to show what it is a mean of"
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


def _term(key: Key, reduction: Reduction, samples: int, rule: Rule) -> Term:
    edge, divisor, value = reduction.edge, reduction.divisor, reduction.value
    assert value is not None
    slope = reduction.factor if divisor is None else ratio(reduction.factor, divisor)
    if key == PENALTY or key in rule.by_samples or reduction.kind is Kind.UNKNOWN:
        term = Term(key, value * samples, float(samples), [(edge, slope * samples)])
        if key != PENALTY and reduction.kind is Kind.UNKNOWN:
            term.doubt = f"it ends in `{reduction.name}`, which is no mean or sum over samples"
        return term
    if reduction.kind is Kind.MEAN:
        return _mean(key, reduction, value, slope)
    if divisor is None:
        return Term(key, value, None, [(edge, slope)])
    role = rule.divisors.get(key) or rule.divisors.setdefault(key, _guess_role(reduction, samples))
    if role in ("constant", "guess"):
        term = Term(key, value, None, [(edge, slope)], constant=divisor)
        if role == "guess":
            term.doubt = "it divides a sum by a number that may or may not count something"
        return term
    by_length = role == "length" and not reduction.divisor_is_tensor and bool(divisor == samples)
    count = divisor if by_length else counted(reduction)
    total = unless_zero(divisor, value * divisor)
    unsure = _may_be_clamped(reduction, count) if role == "count" else 0.0
    return Term(
        key,
        total,
        count,
        [(edge, reduction.factor)],
        divided=True,
        unsure=unsure,
        by_length=by_length,
    )


def _mean(key: Key, reduction: Reduction, value: Number, slope: Number) -> Term:
    count = reduction.count
    term = Term(key, 0.0, count, [(reduction.edge, times(slope, count))], reduction.size)
    term.is_bounded = not (reduction.is_weighted or reduction.divisor_is_tensor)
    if reduction.divisor_is_tensor:  # As in `(x * mask).mean() / mask.mean()`.
        term.roots, term.divided = [(reduction.edge, times(reduction.factor, count))], True
        term.count = count = count * reduction.divisor  # type: ignore[operator]
    term.total = unless_zero(count, value * count)
    if reduction.one_class:
        term.doubt = "a cross-entropy has one class, as if the batch's samples were its classes"
    return term


def counted(reduction: Reduction) -> Number:
    """A sum's divisor as a count: the 1 of `mask.sum().clamp(min=1)` may stand for 0."""
    divisor = reduction.divisor
    assert divisor is not None
    if not isinstance(divisor, Tensor) and divisor > 1:
        return divisor
    return where((graph.selected(reduction) == 0) & (divisor <= 1), 0.0, divisor)


def _may_be_clamped(reduction: Reduction, count: Number) -> Number:
    """1 if a count of 1 may stand for 0, with no mask to tell."""
    if not isinstance(count, Tensor) and count != 1:
        return 0.0
    return where((count == 1) & (graph.selected(reduction) > 1), 1.0, 0.0)


def _guess_role(reduction: Reduction, samples: int) -> str:
    if reduction.divisor_is_tensor:
        return "count"
    if reduction.divisor in (samples, reduction.size):
        return "length"
    return "guess"

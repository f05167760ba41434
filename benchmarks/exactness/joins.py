"""Ways to make one loss of several terms, and ways for a term's weight to change."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.exactness.scope import Scope


class Weighted(NamedTuple):
    place: int
    weight: float
    value: Tensor

    @property
    def product(self) -> Tensor:
        return self.value if self.weight == 1 else self.weight * self.value


Join = Callable[[Scope, list[Weighted]], Tensor]


def _added(s: Scope, terms: list[Weighted]) -> Tensor:
    loss = terms[0].product
    for term in terms[1:]:
        loss = loss + term.product
    return loss


def _in_place(s: Scope, terms: list[Weighted]) -> Tensor:
    loss = s.floats([0.0]).sum()
    for term in terms:
        loss += term.product
    return loss


def _stack(s: Scope, values: list[Tensor]) -> Tensor:
    return torch.stack([value.to(s.target.dtype) for value in values])


def _uncertainty(s: Scope, terms: list[Weighted]) -> Tensor:
    logs = s.network.log_variances
    return sum((-logs[term.place]).exp() * term.product + logs[term.place] for term in terms)


def _softmax(s: Scope, terms: list[Weighted]) -> Tensor:
    shares = s.network.log_variances.softmax(0)
    return sum(shares[term.place] * term.product for term in terms)


DOCUMENTED: dict[str, Join] = {
    "a + b": _added,
    "sum()": lambda s, terms: sum(term.value * term.weight for term in terms),
    "+=": _in_place,
    "average": lambda s, terms: _added(s, terms) / len(terms),
    "scaled and shifted": lambda s, terms: 1 + 0.5 * _added(s, terms),
    "tensor weights": lambda s, terms: sum(s.floats([t.weight])[0] * t.value for t in terms),
}

GENERAL: dict[str, Join] = {
    "stack.sum()": lambda s, terms: _stack(s, [term.product for term in terms]).sum(),
    "stack.mean()": lambda s, terms: _stack(s, [term.product for term in terms]).mean(),
    "(stack * weights).sum()": lambda s, terms: (
        _stack(s, [term.value for term in terms]) * s.floats([term.weight for term in terms])
    ).sum(),
    "uncertainty weights": _uncertainty,
    "softmax of learned weights": _softmax,
    "each over its own size": lambda s, terms: sum(
        term.weight * term.value / (term.value.detach().abs() + 0.1) for term in terms
    ),
    "flooding": lambda s, terms: (_added(s, terms) - 1.05).abs() + 1.05,
}

# The factor on a term's weight, from the step and the step of the change. None leaves it out.
SCHEDULES: dict[str, Callable[[int, int], float | None]] = {
    "steady": lambda step, change: 1.0,
    "joins": lambda step, change: 1.0 if step >= change else None,
    "leaves": lambda step, change: 1.0 if step < change else None,
    "every other step": lambda step, change: 1.0 if step % 2 else None,
    "leaves zero": lambda step, change: max(0.0, min(1.0, (step - change + 1) / 2)),
    "decays": lambda step, change: 0.7**step,
}

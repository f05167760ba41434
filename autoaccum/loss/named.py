"""Named losses: which of them is trained, and how each adds up over micro-batches.

Nothing here touches the gradient. It comes from the one loss that `unpack` gives.
"""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoaccum.batch.split import MicroBatch
from autoaccum.counts import Number, as_number, beside, times, unless_zero
from autoaccum.loss import terms
from autoaccum.loss.terms import WHOLE, Key, Returned, Rule, Term
from autoaccum.loss.unsplit import GuardedLoss
from autoaccum.reports import Loss

Named = dict[str, Tensor | Loss | float]
# How a name's values add up: as its own graph shows, the same with its scalars recorded, as a mean
# over samples, as a sum, or with the count of the trained loss's term that has this key.
Reading = str | Key
GRAPH, RECORDED, MEAN, SUM = "graph", "recorded", "mean", "sum"
TRAINED = "loss"


def unpack(result: Any) -> tuple[Returned, Any, Named]:
    """The loss to train, the extra outputs and the named losses in a result of `compute_loss`."""
    is_pair = isinstance(result, tuple) and len(result) == 2
    if not isinstance(given := result[0] if is_pair else result, Mapping):
        return *terms.unpack(result), {}
    named = {_checked_name(name): _checked(name, value) for name, value in given.items()}
    return *terms.unpack((_trained(named), result[1] if is_pair else None)), named


def _checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"`compute_loss` named a loss {name!r}. Give each a string for a name.")
    return name


def _checked(name: str, value: Any) -> Tensor | Loss | float:
    if isinstance(value, int | float | np.number):
        return float(value)
    if isinstance(value, Loss):
        terms.unpack(value)
    elif not isinstance(value, Tensor) or value.numel() != 1:
        shape = getattr(value, "shape", None)
        what = f"a {type(value).__name__}" + (f" of shape {tuple(shape)}" if shape else "")
        raise TypeError(
            f"`compute_loss` returned a dict whose {name!r} is {what}, but named losses must be "
            "scalars. Reduce it, or return it among the extra outputs: `(losses, outputs)`. Of a "
            "model's output, return its `.loss`."
        )
    return value


def _trained(named: Named) -> Any:
    parts: list[Any] = [named[TRAINED]] if TRAINED in named else list(named.values())
    if all(isinstance(part, float) for part in parts):
        raise TypeError(
            '`compute_loss` returned a dict with no tensor to train. Its "loss" is trained, or '
            "else the sum of its values, so leave out `.item()` there."
        )
    if all(isinstance(part, Loss) for part in parts):
        return parts
    return functools.reduce(operator.add, map(_plain, parts))


def _plain(value: Tensor | Loss | float) -> Any:
    return value.total / value.count if isinstance(value, Loss) else value


def has_graph(value: Tensor | Loss | float) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


def attach(
    named: Named, found: list[Term], micro_batch: MicroBatch, rule: Rule, values: Mapping[Any, Any]
) -> None:
    """Lets the first of the trained loss's terms, `found`, carry those of each name."""
    declared = rule.reduction if rule.reduction in (MEAN, SUM) and TRAINED not in named else None
    found[0].named = carried = {}
    for name, value in named.items():
        reading = rule.named.get(name) or declared or GRAPH
        # The step's own loss takes the place of the trained one.
        own = [] if name == TRAINED else read(value, reading, found, micro_batch, values)
        carried[name, reading] = own


def read(
    value: Tensor | Loss | float,
    reading: Reading,
    found: list[Term],
    micro_batch: MicroBatch,
    values: Mapping[Any, Any],
) -> list[Term]:
    if isinstance(value, Loss) or (reading in (GRAPH, RECORDED) and has_graph(value)):
        loss: Any = [value] if isinstance(value, Loss) else value
        return [_like(own, own.total) for own in terms.read(loss, micro_batch, Rule(), values)]
    number, samples = as_number(value), float(micro_batch.samples)
    if isinstance(reading, str):
        if reading == SUM:
            return [Term(WHOLE, number, None, [])]
        return [Term(WHOLE, number * samples, samples, [])]
    return [_like(term, _weighted(number, term), 0.0) for term in found if term.key == reading]


def _weighted(number: Number, term: Term) -> Number:
    if term.count is None:
        return number
    if isinstance(term.count, Tensor):
        number = beside(number, term.count.device)
    return unless_zero(term.count, times(number, term.count))


def _like(term: Term, total: Number, constant: float | None = None) -> Term:
    """Counted as `term` is, without what only a gradient needs."""
    return Term(
        term.key,
        total,
        term.count,
        [],
        divided=term.divided,
        offset=term.offset,
        constant=term.constant if constant is None else constant,
        by_length=term.by_length,
    )


def whole_values(named: Named, samples: int, values: Mapping[Any, Any]) -> dict[str, Number]:
    """Of a call that saw the whole batch. As in the trained loss, an empty term adds 0."""

    def whole(value: Any) -> Number:
        if isinstance(value, Loss):
            count = as_number(beside(value.count, value.total.device))
            return unless_zero(count, torch.div(as_number(value.total), count))
        return GuardedLoss(value, samples, Rule(), values).value() if has_graph(value) else value

    return {
        name: 0.0 if name == TRAINED else as_number(whole(value)) for name, value in named.items()
    }


def as_whole(
    named: Named, samples: int, values: Mapping[Any, Any], averaged: bool = False
) -> terms.NamedTerms:
    """The terms of `whole_values`, which have to be `averaged` if other batches follow."""
    found = whole_values(named, samples, values)
    if averaged:
        return over_samples(found, samples)
    return {(name, SUM): [Term(WHOLE, value, None, [])] for name, value in found.items()}


def over_samples(values: Mapping[str, Number], samples: int) -> terms.NamedTerms:
    """Whole batches' values, to be averaged by their samples."""
    return {
        (name, MEAN): [Term(WHOLE, value * samples, float(samples), [])]
        for name, value in values.items()
    }

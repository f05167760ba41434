"""Finds how each named loss adds up, from its values on some samples whole and in parts.

A detached value has no graph to read, but is usually a mean over what a trained term counts.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from autoaccum.batch.split import MicroBatch
from autoaccum.loss import named
from autoaccum.loss.named import Named, Reading
from autoaccum.loss.objective import Objective
from autoaccum.loss.terms import Rule, Term
from autoaccum.loss.totals import Totals
from autoaccum.reports import Loss

_CLEARLY = 4  # How much closer a reading must come to replace one that is preferred.
_ROUNDING = 1e-2  # Of the objective's tolerance. Readings that are this close are as good.


class Part(NamedTuple):
    named: Named
    found: list[Term]
    micro_batch: MicroBatch
    values: Mapping[Any, Any]


def readings(
    objective: Objective, whole: Mapping[str, float], parts: Sequence[Part], rule: Rule
) -> tuple[dict[str, Reading], set[str]]:
    """The reading of each name, and the names that none fits."""
    chosen, unfit = dict(rule.named), set()
    found = [term for part in parts for term in part.found if not term.is_penalty]
    means = [term.key for term in found if term.count is not None]
    for name, expected in whole.items():
        given = [part.named[name] for part in parts if name in part.named]
        if name == named.TRAINED or any(isinstance(value, Loss) for value in given):
            continue
        if not (given and expected and math.isfinite(expected)):  # Such samples show nothing.
            if means and given and not any(map(named.has_graph, given)):
                chosen.setdefault(name, means[0])  # As for an accuracy that is still 0.
            continue
        preferred: list[Reading] = [rule.named[name]] if name in rule.named else []
        preferred += [named.GRAPH, named.RECORDED] * any(map(named.has_graph, given))
        preferred += means
        gaps = {
            reading: _gap(name, reading, parts, expected)
            for reading in dict.fromkeys([*preferred, named.MEAN, named.SUM])
        }
        size = max(abs(expected), *(_size(value) for value in given))
        least, tolerance = min(gaps.values()), objective.tolerance()
        if least <= tolerance * (size + 1e-2):
            enough = _CLEARLY * least + min(tolerance, 1e-4) * _ROUNDING * size
            chosen[name] = next(reading for reading, gap in gaps.items() if gap <= enough)
        else:
            unfit.add(name)
    return chosen, unfit


def _gap(name: str, reading: Reading, parts: Sequence[Part], expected: float) -> float:
    totals = Totals()
    for part in parts:
        if name in part.named:
            values = part.values if reading == named.RECORDED else {}
            own = named.read(part.named[name], reading, part.found, part.micro_batch, values)
            totals.add(own, part.micro_batch.samples)
    gap = abs(float(totals.loss()) - expected)
    return math.inf if math.isnan(gap) else gap


def _size(value: Any) -> float:
    size = abs(value if isinstance(value, float) else value.item())
    return size if math.isfinite(size) else 0.0

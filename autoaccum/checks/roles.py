"""Proposes each term's role from the numbers in a whole run's graph and in its parts'."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from autoaccum.checks.watcher import Watcher
from autoaccum.counts import Number
from autoaccum.loss import graph, terms
from autoaccum.loss.graph import Kind, Reduction
from autoaccum.loss.terms import PENALTY, Key, Role


class Figures(NamedTuple):
    """One term in one run."""

    kind: Kind
    samples: int
    size: int = 0
    value: float = math.nan  # Of the reduction itself.
    factor: float = 1.0  # As far as it is made of Python numbers.
    inner: float = 1.0
    divisor: float = 1.0
    is_divided: bool = False
    if_counting: list[float] | None = None  # A tensor divisor's values for counts of 0, 1 and 2.
    selected: float = 0.0  # The sum of its mask.
    is_binary: bool = True
    counts_in_python: bool = False
    # The sources of the tensors in its factor and its divisor.
    pools: tuple[list[int], ...] = ([], [])

    @property
    def is_active(self) -> bool:
        return self.kind not in (Kind.MEAN, Kind.SUM) or bool(self.selected and self.inner)


def figures_of(
    loss: Tensor, samples: int, opened: bool | None, watcher: Watcher
) -> dict[Key, Figures]:
    def if_counting(value: Number) -> Number:
        found = watcher.pooled(value)
        return (
            _float(value)
            if not found or found.if_counting is None
            else found.if_counting.cpu().double()
        )

    pairs = terms.keyed(graph.reductions(loss, {}, samples, opened, _float))
    twins = graph.reductions(loss, {}, samples, opened, if_counting)
    return {
        key: _figures(term, twin.divisor, samples, watcher)
        for (key, term), twin in zip(pairs, twins, strict=True)
    }


def _float(value: Number) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)


def _figures(
    term: Reduction, if_counting: Number | None, samples: int, watcher: Watcher
) -> Figures:
    def sources(tensors: Iterable[Tensor]) -> list[int]:
        return [
            found.source
            for tensor in tensors
            if (found := watcher.pooled(tensor)) and not found.is_flag
        ]

    selected = nonzero = float(term.count)
    if term.kind in (Kind.MEAN, Kind.SUM) and (mask := graph.mask_of(term)) is not None:
        nonzero = float(mask.count_nonzero())
        wide = torch.promote_types(mask.dtype, torch.float32)
        selected = nonzero if mask.dtype is torch.bool else float(mask.abs().sum(dtype=wide))
    return Figures(
        kind=term.kind,
        samples=samples,
        size=term.size,
        value=float(watcher.values.get(term.edge.node, math.nan)),
        factor=term.scale,
        inner=float(terms.inner_count(term)),
        divisor=1.0 if term.divisor is None else float(term.divisor),
        is_divided=term.divisor is not None,
        if_counting=if_counting.tolist() if isinstance(if_counting, Tensor) else None,
        selected=selected,
        is_binary=selected == nonzero,
        counts_in_python=watcher.counts_in_python,
        pools=(sources(term.factors), sources(term.divisors)),
    )


def propose(
    whole: dict[Key, Figures], parts: list[dict[Key, Figures]], earlier: dict[Key, Role]
) -> dict[Key, Role]:
    roles = dict(earlier)
    for key, figures in whole.items():
        present = [part[key] for part in parts if key in part]
        if key != PENALTY and present and (figures.is_active or key not in roles):
            runs, before = [figures, *present], roles.pop(key, None)
            if len(whole) > 1 and len(present) == len(parts) and _is_steady(runs):
                roles[key] = Role("penalty")
            elif figures.kind is not Kind.UNKNOWN and (role := _role(runs, before)):
                roles[key] = role
    return roles


def is_scaled_by_batch(whole: Figures, parts: list[Figures], role: Role | None) -> bool:
    """Whether a tensor that is taken for a constant was drawn from the batch."""
    constants = 2 if role and role.kind == "constant" else 1
    return bool(parts) and all(part.pools[:constants] != whole.pools[:constants] for part in parts)


def _is_steady(runs: list[Figures]) -> bool:
    same = len({run.size for run in runs}) == 1 and _equal(run.value for run in runs)
    return same and bool(runs[0].size or runs[0].value)


def _role(runs: list[Figures], before: Role | None) -> Role | None:
    whole = runs[0]
    inverted = not _equal(run.factor for run in runs) and all(run.factor for run in runs)
    outers = [run.divisor / abs(run.factor) if inverted else run.divisor for run in runs]
    counts = [run.inner * outer for run, outer in zip(runs, outers, strict=True)]
    is_tensor = any(run.if_counting for run in runs)
    is_pooled = any(run.pools[1] != whole.pools[1] for run in runs)
    adds_up = math.isclose(counts[0], sum(counts[1:]), rel_tol=1e-6)
    if whole.kind is Kind.MEAN and adds_up and _equal(outers) and not (inverted or is_pooled):
        return None
    if _equal(counts):
        # One thing to count, or only one part with anything, looks like a constant.
        may_count = is_pooled or (whole.counts_in_python and (adds_up or whole.selected <= 1))
        if not (may_count or (adds_up and before and before.kind == "count")):
            is_plain = counts[0] == 1 and not (inverted or whole.is_divided)
            return None if is_plain else Role("constant", inverted)
    is_ragged = not _equal(run.selected / run.samples for run in runs)
    if not is_tensor and _equal(n / run.samples for n, run in zip(counts, runs, strict=True)):
        if before and before.kind == "count" and adds_up and not is_ragged:
            return before
        may_count = whole.counts_in_python or whole.selected == whole.size == counts[0]
        if before and before.kind == "length" and not before.untested:
            may_count = False
        untested = may_count and whole.is_binary and not is_ragged
        return Role("length", inverted, untested=untested, unit=counts[0] / whole.samples)
    role = _count(runs, counts, is_ragged)._replace(inverted=inverted)
    return before if role.untested and before and before.floor == math.inf else role


def _count(runs: list[Figures], counts: list[float], is_ragged: bool) -> Role:
    whole = runs[0]
    if counting := next((run.if_counting for run in runs if run.if_counting), None):
        floor, one, two = counting
        if floor and math.isclose(2 * one - two, floor, rel_tol=0.3) and two > one:
            return Role("count", offset=floor) if whole.kind is Kind.SUM else Role("count")
    else:
        floor, excess = 1.0, (sum(counts[1:]) - counts[0]) / max(len(counts) - 2, 1)
        if 1e-13 * counts[0] < excess < 1e-2:
            return Role("count", offset=excess)
    units = [n / run.selected for n, run in zip(counts, runs, strict=True) if run.selected]
    unclamped = [
        n / r.selected
        for n, r in zip(counts, runs, strict=True)
        if r.selected and r.divisor > floor
    ]
    if not _equal(unclamped, 1e-2 if not whole.is_binary else 1e-6):
        return Role("count", floor=floor)
    if (
        not whole.is_binary
        or not _equal(units, 1e-6)
        or (counting and units and floor > units[0] * 1.001)
    ):
        return Role("count", floor=floor, mask="soft")
    if is_ragged:  # It is known to count this mask, so an empty one means 0 whatever the clamp.
        return Role("count", floor=math.inf, mask="binary")
    return Role("count", floor=floor, mask="binary", untested=bool(floor))


def _equal(values: Iterable[float], tolerance: float = 1e-9) -> bool:
    values = list(values)
    return all(math.isclose(value, values[0], rel_tol=tolerance) for value in values)

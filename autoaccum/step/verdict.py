"""Judges a trial: finds the reading of a loss under which its parts add up to the whole."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from autoaccum.step import graph, terms
from autoaccum.step.graph import Kind, Reduction
from autoaccum.step.ledger import Ledger, same_terms
from autoaccum.step.numbers import Number
from autoaccum.step.terms import PENALTY, Key, Rule

_COUPLED = "a few samples gave another loss in two parts than whole, so it seems to couple them"
_NOT_OVER_SAMPLES = "one of its terms is not a mean or sum over samples"
_RESCALED = "it is scaled by a tensor that depends on the batch"


class Run(NamedTuple):
    loss: Tensor
    samples: int
    values: Mapping[Any, Number]


class Verdict(NamedTuple):
    rule: Rule
    vacuous: bool = False  # A term had nothing to count, so other samples would tell more.


def judge(runs: Sequence[Run], random: bool, tolerance: float) -> Verdict:
    """`runs` are some samples whole and then in parts. With `random`, values prove nothing."""
    if runs[0].loss.grad_fn is None:
        return Verdict(Rule(), vacuous=True)
    for open_stacks in (True, False):
        readings = [_reading(run, open_stacks) for run in runs]
        if same_terms({tuple(reading) for reading in readings}):
            comparison = _Comparison(runs, readings, tolerance)
            return Verdict(comparison.rule(open_stacks, random), comparison.is_vacuous())
    # A term per sample: the loss as a whole may still be a mean or a sum.
    rule = None if random else _as_a_whole(runs, tolerance)
    doubt = "its number of terms depends on the batch" if random else _COUPLED
    return Verdict(rule or Rule(reduction="mean", doubt=doubt))


def _reading(run: Run, open_stacks: bool) -> dict[Key, Reduction]:
    if run.loss.grad_fn is None:
        return {}
    return dict(terms.keyed(graph.reductions(run.loss, run.values, run.samples, open_stacks)))


class _Comparison:
    def __init__(
        self, runs: Sequence[Run], readings: list[dict[Key, Reduction]], tolerance: float
    ) -> None:
        self._runs, self._tolerance = runs, tolerance
        # Each term of the whole, followed by the same term in the parts that have it.
        self._terms = {
            key: [reading[key] for reading in readings if key in reading]
            for key in readings[0]
            if key != PENALTY
        }

    def is_vacuous(self) -> bool:
        wholes = (self._own_value(found[0]) for found in self._terms.values())
        return any(value == 0 or not math.isfinite(value) for value in wholes if value is not None)

    def rule(self, open_stacks: bool, random: bool) -> Rule:
        rule = Rule(open_stacks=open_stacks, tried=[PENALTY, *self._terms])
        for key, found in self._terms.items():
            self._classify(rule, key, found)
        pooled = [self._terms[key][0] for key in rule.by_samples]
        read = {key: found for key, found in self._terms.items() if key not in rule.penalties}
        refuted = [k for k, f in read.items() if k not in rule.by_samples and not self._adds_up(f)]
        # `x.mean(0).sum()` is fine, but a mean of per-class Dice scores only looks so.
        unproven = pooled and (random or any(float(term.factor) == 0 for term in pooled))
        if unproven or not all(map(graph.reduces_a_reduction, pooled)):
            rule.doubt = _NOT_OVER_SAMPLES
        elif refuted and not random:
            rule.doubt = _COUPLED
            rule.by_samples += refuted
        elif not random:
            return self._checked_in_total(rule, list(filter(_is_rescaled, read.values())))
        return rule

    def _checked_in_total(self, rule: Rule, rescaled: list[list[Reduction]]) -> Rule:
        # At the start of training all tokens' losses are alike, so equal values prove little.
        if any(found[0].factor_is_tensor for found in rescaled):
            rule.doubt = _RESCALED
        elif rescaled or not _matches(self._runs, rule, self._tolerance):
            explained = rescaled or rule.by_samples
            if explained and (whole := _as_a_whole(self._runs, self._tolerance)):
                return whole
            rule.doubt = _COUPLED
        return rule

    def _classify(self, rule: Rule, key: Key, found: list[Reduction]) -> None:
        whole = found[0]
        one_size = len(found) == len(self._runs) and len({term.size for term in found}) == 1
        values = [value for term in found if (value := self._own_value(term)) is not None]
        steady = len(values) == len(found) and all(_agree(v, values[0], 1e-9) for v in values)
        if one_size and steady and len(self._terms) > 1 and (whole.size or values[0]):
            rule.penalties.append(key)
        elif one_size and whole.size:
            rule.by_samples.append(key)
        elif whole.kind is Kind.SUM and all(term.divisor is not None for term in found):
            _judge_divisor(rule, key, found, [run.samples for run in self._runs])

    def _adds_up(self, found: list[Reduction]) -> bool:
        """Compares a term by itself, so that a small or zero weight cannot hide it."""
        totals = []
        for term in found:
            if (value := self._own_value(term)) is None or term.kind is Kind.UNKNOWN:
                return True
            count = float(term.count) if term.kind is Kind.MEAN else 1.0
            totals.append(value * count if count else 0.0)
        scale = sum(map(abs, totals))
        return _agree(scale + totals[0], scale + sum(totals[1:]), self._tolerance / 3)

    def _own_value(self, term: Reduction) -> float | None:
        values = (run.values.get(term.edge.node) for run in self._runs)
        return next((float(value) for value in values if value is not None), None)


def _is_rescaled(found: list[Reduction]) -> bool:
    return not all(_agree(float(term.factor), float(found[0].factor), 1e-9) for term in found)


def _judge_divisor(rule: Rule, key: Key, found: list[Reduction], samples: list[int]) -> None:
    whole, *parts = divisors = [float(term.divisor or 0.0) for term in found]
    counts = [float(terms.counted(term)) for term in found]
    additive = math.isclose(counts[0], sum(counts[1:]), abs_tol=1e-2)
    clamped = whole == 1 and found[0].divisor_is_tensor
    if divisors == samples:
        rule.divisors[key] = "length"
    elif len(set(divisors)) == 1 and not additive and not clamped:
        rule.divisors[key] = "constant"
    else:
        rule.divisors[key] = "count"
        # Each part adds the epsilon once. Anything that is no whole number could be rounding.
        excess = sum(parts) - whole
        if 0 < excess < 1e-2 and all(abs(d - excess - round(d)) < 1e-12 for d in divisors):
            rule.epsilons[key] = excess


def _as_a_whole(runs: Sequence[Run], tolerance: float) -> Rule | None:
    rules = (Rule(reduction="mean"), Rule(reduction="sum"))
    return next((rule for rule in rules if _matches(runs, rule, tolerance)), None)


def _matches(runs: Sequence[Run], rule: Rule, tolerance: float) -> bool:
    whole, parts = Ledger(rule.epsilons), Ledger(rule.epsilons)
    for run in runs:
        ledger = whole if run is runs[0] else parts
        ledger.add(terms.read(run.loss, run.samples, rule, run.values), run.samples)
    return _agree(float(whole.loss()), float(parts.loss()), tolerance)


def _agree(first: float, second: float, tolerance: float) -> bool:
    if not math.isfinite(first):
        return not math.isfinite(second)
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=tolerance * 1e-2)

"""Compares a few samples whole and in two parts, to learn what one graph cannot show.

In a single micro-batch `sum / 128` looks like `sum / len(x)`, and a contrastive loss like plain
cross-entropy.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from autoaccum.step import graph, terms
from autoaccum.step.graph import Kind, Reduction
from autoaccum.step.ledger import Ledger, same_terms
from autoaccum.step.numbers import Number
from autoaccum.step.terms import PENALTY, Key, Rule

COUPLED = "a few samples gave another loss in two parts than whole, so it seems to couple them"


class Run(NamedTuple):
    loss: Tensor
    samples: int
    values: Mapping[Any, Number]


class Verdict(NamedTuple):
    rule: Rule
    vacuous: bool = False  # The samples had nothing to count, so others would tell more.


def judge(whole: Run, parts: Sequence[Run], random: bool, tolerance: float) -> Verdict:
    rule = _find_rule(whole, parts, random, tolerance)
    loss = _loss([whole], rule)
    return Verdict(rule, vacuous=loss == 0 or not math.isfinite(loss))


def _find_rule(whole: Run, parts: Sequence[Run], random: bool, tolerance: float) -> Rule:
    """The reading under which `parts` add up to `whole`. With `random`, values prove nothing."""
    if whole.loss.grad_fn is None:
        return Rule()
    runs = [whole, *parts]
    rule = _from_graphs(runs, True, tolerance) or _from_graphs(runs, False, tolerance)
    if rule and random:
        if rule.by_samples:
            rule.doubt = "one of its terms is not a mean or sum over samples"
        return rule
    candidates = [] if random else [rule, Rule(reduction="mean"), Rule(reduction="sum")]
    for candidate in filter(None, candidates):
        if _agree(_loss([whole], candidate), _loss(parts, candidate), tolerance):
            return candidate
    rule = rule or Rule(reduction="mean")
    rule.doubt = "its number of terms depends on the batch" if random else COUPLED
    return rule


def _from_graphs(runs: list[Run], open_stacks: bool, tolerance: float) -> Rule | None:
    readings = [
        dict(terms.keyed(graph.reductions(run.loss, run.values, run.samples, open_stacks)))
        if run.loss.grad_fn
        else {}
        for run in runs
    ]
    if not same_terms({tuple(reading) for reading in readings}):
        return None
    rule = Rule(open_stacks=open_stacks)
    for key, whole in readings[0].items():
        found = [reading[key] for reading in readings if key in reading]
        everywhere = len(found) == len(runs)
        values = [float(term.value) for term in found if term.value is not None]
        steady = len(values) == len(runs) and all(_agree(v, values[0], 1e-9) for v in values)
        one_size = everywhere and all(term.size == whole.size for term in found)
        if key == PENALTY:
            continue
        if one_size and steady and len(readings[0]) > 1 and (whole.size or values[0]):
            rule.penalties.append(key)
        elif one_size and whole.size:
            rule.by_samples.append(key)
        elif whole.kind is Kind.SUM and all(term.divisor is not None for term in found):
            _judge_divisor(rule, key, found, [run.samples for run in runs])
    return rule


def _judge_divisor(rule: Rule, key: Key, found: list[Reduction], samples: list[int]) -> None:
    whole, *parts = divisors = [float(term.divisor or 0.0) for term in found]
    counts = [float(terms.counted(term)) for term in found]
    excess = sum(parts) - whole
    if divisors == samples:
        rule.divisors[key] = "length"
    elif len(set(divisors)) == 1 and not math.isclose(counts[0], sum(counts[1:]), abs_tol=1e-2):
        rule.divisors[key] = "constant"
    else:
        rule.divisors[key] = "count"
        # Each part adds the epsilon once. Anything that is no whole number could be rounding.
        if 0 < excess < 1e-2 and all(abs(d - excess - round(d)) < 1e-12 for d in divisors):
            rule.epsilons[key] = excess


def _loss(runs: Sequence[Run], rule: Rule) -> float:
    ledger = Ledger(rule.epsilons)
    for run in runs:
        ledger.add(terms.read(run.loss, run.samples, rule, run.values), run.samples)
    return float(ledger.loss())


def _agree(first: float, second: float, tolerance: float) -> bool:
    if not math.isfinite(first):
        return not math.isfinite(second)
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=tolerance * 1e-2)

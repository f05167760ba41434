"""Turns outcomes into the three figures, and groups the cases that fall short by their cause."""

import dataclasses
import re
from collections import Counter, defaultdict

import torch

from benchmarks.exactness.cases import Summand
from benchmarks.exactness.training import Outcome, train
from benchmarks.reporting import Row, verdict

SHARE = 0.99


def shortfall(outcome: Outcome) -> str | None:
    """The worst way in which a case misses a target. A stream may warn, unless it is documented."""
    case = outcome.case
    if outcome.silently_wrong:
        return "silently wrong"
    if outcome.crash is not None:
        return "crashed"
    if outcome.warnings and (case.documented or not case.stream):
        return "warned, though exact" if outcome.exact else "wrong, with a warning"
    if outcome.whole_loss and case.documented:
        return "not in one pass"
    return None


def cause(outcome: Outcome, device: torch.device) -> str:
    """What the library said. If it said nothing, the first term that is wrong by itself."""
    case = outcome.case
    if not outcome.silently_wrong:
        if outcome.crash is not None:
            return _gist(f"{type(outcome.crash).__name__}: {outcome.crash}")
        said = outcome.warnings or [line for line in outcome.log if "whole" in line]
        return _gist(said[0]) if said else "no reason given"
    for summand in case.summands:
        alone = dataclasses.replace(case, summands=(Summand(summand.term),), join="a + b")
        if train(alone, device).silently_wrong:
            return summand.term
    if not train(dataclasses.replace(case, join="a + b"), device).silently_wrong:
        return f"joined by {case.join}"
    return " with ".join(summand.term for summand in case.summands)


def _gist(message: str) -> str:
    return re.sub(r"(?<![a-z])\d[\d.e+-]*", "N", message.partition("\n")[0])[:150]


class Tally:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.counts: Counter[str] = Counter()
        self.undecided: list[int] = []
        self.shortfalls: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))

    def add(self, outcome: Outcome) -> None:
        case, kind = outcome.case, shortfall(outcome)
        self.counts.update(cases=1, failed=int(kind in ("silently wrong", "crashed")))
        if kind:
            self.shortfalls[kind][cause(outcome, self._device)].append(case.number)
        elif outcome.undecided:  # It counts neither way.
            self.undecided.append(case.number)
            return
        quiet = outcome.exact and not outcome.warnings
        if not case.stream:
            self.counts.update(single=1, single_exact=int(quiet))
        if case.documented:
            self.counts.update(documented=1, one_pass=int(quiet and not outcome.whole_loss))

    def rows(self) -> list[Row]:
        counts = self.counts
        figures = [
            ("Silently wrong or crashed", "failed", "cases"),
            ("Single batches: exact, with no warning", "single_exact", "single"),
            ("Documented forms: exact and silent in one pass", "one_pass", "documented"),
        ]
        return [
            {
                "measure": measure,
                "cases": counts[part],
                "of": counts[whole],
                "share": f"{counts[part] / max(counts[whole], 1):.2%}",
                "wanted": "0" if part == "failed" else f"≥ {SHARE:.0%}",
                "target": verdict(
                    not counts[part] if part == "failed" else counts[part] >= SHARE * counts[whole]
                ),
            }
            for measure, part, whole in figures
        ]

"""Turns outcomes into the three figures, and groups the cases that fall short by their cause."""

import dataclasses
import re
from collections import Counter, defaultdict

import torch

from benchmarks.exactness.cases import Summand
from benchmarks.exactness.training import Outcome, train
from benchmarks.reporting import Row, verdict

EXACT_SHARE, ONE_PASS_SHARE = 0.99, 0.94


def shortfall(outcome: Outcome) -> str | None:
    """The worst way in which a case misses a target.

    A stream may be refused or may warn, unless it is made of documented forms.
    """
    case = outcome.case
    if outcome.silently_wrong:
        return "silently wrong"
    if outcome.crash is not None:
        return "crashed"
    if outcome.refusal is not None and case.documented:
        return "refused"
    if outcome.warnings and (case.documented or not case.streamed):
        return "warned, though exact" if outcome.exact else "wrong, with a warning"
    if outcome.whole_loss and case.documented:
        return "not in one pass"
    return None


def cause(outcome: Outcome, device: torch.device, search: bool = True) -> str:
    """What the library said. If nothing, `search` finds the first term that is wrong alone."""
    case = outcome.case
    if not outcome.silently_wrong:
        if outcome.crash is not None:
            return _gist(f"{type(outcome.crash).__name__}: {outcome.crash}")
        if outcome.refusal is not None:
            return _gist(outcome.refusal)
        said = outcome.warnings or [line for line in outcome.log if "whole" in line]
        return _gist(said[0]) if said else "no reason given"
    if not search:
        return "cause not searched for"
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
    def __init__(self, device: torch.device, search_causes: bool = True) -> None:
        self._device, self._search_causes = device, search_causes
        self.counts: Counter[str] = Counter()
        self.undecided: list[int] = []
        self.shortfalls: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))

    def add(self, outcome: Outcome) -> None:
        case, kind = outcome.case, shortfall(outcome)
        self.counts.update(cases=1, failed=int(kind in ("silently wrong", "crashed")))
        self.counts.update(streams=int(case.streamed), refused=int(outcome.refusal is not None))
        if kind:
            self.shortfalls[kind][cause(outcome, self._device, self._search_causes)].append(
                case.number
            )
        elif outcome.undecided:  # It counts neither way.
            self.undecided.append(case.number)
            return
        quiet = outcome.exact and not outcome.warnings
        if not case.streamed:
            self.counts.update(in_hand=1, in_hand_exact=int(quiet))
        if case.documented:
            self.counts.update(documented=1, one_pass=int(quiet and not outcome.whole_loss))

    def rows(self) -> list[Row]:
        counts = self.counts
        figures = [
            ("Silently wrong or crashed", "failed", "cases", None),
            ("Single batches and lists: exact and silent", "in_hand_exact", "in_hand", EXACT_SHARE),
            (
                "Documented forms: exact and silent in one pass",
                "one_pass",
                "documented",
                ONE_PASS_SHARE,
            ),
        ]
        return [
            {
                "measure": measure,
                "cases": counts[part],
                "of": counts[whole],
                "share": f"{counts[part] / max(counts[whole], 1):.2%}",
                "wanted": "0" if least is None else f"≥ {least:.0%}",
                "target": verdict(
                    not counts[part] if least is None else counts[part] >= least * counts[whole]
                ),
            }
            for measure, part, whole, least in figures
        ]

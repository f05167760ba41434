"""One call's dealings with the check: before an attempt if it is due, and after one that is new."""

import logging
from dataclasses import replace
from functools import partial

from autoaccum.batch.merge import copy_on_host
from autoaccum.batch.split import Batch
from autoaccum.checks.checker import Checker
from autoaccum.checks.comparison import Finding
from autoaccum.loss.labels import READINGS
from autoaccum.loss.terms import Key, Rule
from autoaccum.loss.totals import Totals, same_terms
from autoaccum.loss.trust import Trust, is_due
from autoaccum.planning.plan import Replan
from autoaccum.rollback.snapshot import Snapshot

logger = logging.getLogger("autoaccum")

_ENOUGH = 8  # Samples.


def _constants(rule: Rule, trust: Trust) -> set[Key]:
    return {key for key, role in rule.roles.items() if role.kind == "constant"} & trust.confirmed


class CheckSchedule:
    def __init__(self, checker: Checker) -> None:
        objective = self._objective = checker.objective
        self._checker = checker
        self._earlier = objective.rule, objective.trust, objective.steps
        self._is_due = self._is_scheduled = self._is_for_news = self._is_opaque = False
        self._parts = 0  # At the latest check.
        self._wanted: set[Key] = set()
        self._samples = self._checked = 0  # Of the call so far, and of those at the latest check.
        self._small: list[Batch] = []  # The first batches of a stream, while they are too few.
        self.finding: Finding | None = None  # About the current batch.

    def count_step(self) -> None:
        """The call splits something."""
        objective = self._objective
        if objective.steps == self._earlier[2]:
            objective.steps += 1
            if is_due(objective.steps):
                self._is_due = self._is_scheduled = True
                if objective.wants_whole:  # A check of a few samples sees to the modules otherwise.
                    self._checker.recipes.forget()

    def check_if_due(self, batch: Batch | None, parts: int, before: Snapshot) -> bool:
        objective, trust = self._objective, self._objective.trust
        if self.finding:  # Finer parts may show more.
            self._is_due |= self._checker.strategy.any(parts > self._parts)
        if not self._is_due or objective.is_declared or trust.doubt:
            return False
        self._is_due, self._parts = False, parts
        rule, find = objective.rule, partial(self._find, batch, parts, before)
        finding = find(rule)
        is_unproved = finding.doubt or finding.suspicion or finding.is_declared
        if is_unproved and self._checker.strategy.any(batch and batch.lengths is not None):
            logger.info("A packed row is no longer cut: no check shows its documents to be apart.")
            self._checker.reader.cuts_documents = False
            for packed in filter(None, (batch, *self._small)):
                packed.merge_documents()
            finding = find(rule)
        # A term is named by its place among its kind, so one that comes or goes renames others.
        is_renamed = not same_terms({tuple(objective.errors), tuple(finding.errors)})
        if is_renamed and (stale := rule.roles.keys() & finding.errors.keys() - finding.seen):
            roles = {key: role for key, role in rule.roles.items() if key not in stale}
            finding = find(replace(rule, roles=roles))
        self.finding = finding
        logger.debug("The check at split step %d found: %s", objective.steps, finding)
        if self._is_for_news or is_renamed:  # These names may have confirmed other terms.
            trust = replace(trust, confirmed=trust.confirmed.difference(finding.errors))
        elif self._wanted and _constants(rule, trust) - _constants(finding.rule, trust):
            # It could turn back just as quietly, and a constant looks like a count.
            finding.suspicion = "one of its divisors is a constant at some steps only"
        if finding.rule.reads_otherwise(rule, {*objective.trust.confirmed, *objective.errors}):
            trust = replace(trust, graphs=frozenset(), structures=frozenset())
        objective.rule, objective.errors = finding.rule, finding.errors
        if finding.doubt and objective.steps > 1:
            self._checker.recipes.forget()
        objective.trust = replace(
            trust,
            doubt=finding.doubt,
            suspicion=trust.suspicion or finding.suspicion,
            confirmed=trust.confirmed | finding.confirmed,
            rechecks=trust.rechecks if finding.confirmed <= objective.trust.confirmed else 0,
        )
        return True

    def review(self, totals: Totals) -> None:
        """Calls for another attempt unless the pass in `totals`, of all ranks, can be trusted."""
        objective, trust, finding = self._objective, self._objective.trust, self.finding
        if objective.is_declared or trust.doubt or objective.model.device.type == "meta":
            return
        is_new, unconfirmed = trust.is_new(totals, objective.steps), trust.unconfirmed(totals)
        if finding is None and (is_new or unconfirmed):
            self._is_for_news = is_new
            self._ask_for_check(unconfirmed)
        if doubt := totals.find_doubt():
            if totals.is_opaque and not self._is_opaque:  # A check runs uncompiled, and sees none.
                self._is_opaque = True
                self._ask_for_check(set())
            objective.trust = replace(trust, doubt=doubt)
            raise Replan(doubt)
        if finding is None:
            return
        unmet = unconfirmed - finding.seen - trust.confirmed if finding.errors else set()
        unseen = set(filter(totals.has_counted, unmet))
        if not unseen <= self._wanted:
            self._ask_for_check(unseen)
        trust = trust.having_met(totals)
        trust = replace(trust, rechecks=trust.rechecks + bool(unconfirmed))
        if (unseen or (trust.is_exhausted and unconfirmed and finding.errors)) and not trust.reason:
            objective.trust = replace(trust, suspicion="no check could confirm one of its terms")
            raise Replan(objective.trust.reason)
        objective.trust = trust

    def next_batch(self, batch: Batch | None, samples: int) -> None:
        """Follows a stream's batch, of so many `samples` on all ranks. Small ones show little
        alone, so they are checked again together, each time that their number has doubled."""
        self._samples += samples
        self._checked = self._samples if self.finding else self._checked
        if self._is_scheduled and self._checked < _ENOUGH:
            self._is_due = self._samples + samples >= 2 * self._checked
            if batch and not (batch.refusal or batch.borrowed):
                self._small.append(copy_on_host(self._checker.reader, batch))
        else:
            self._small = []
        self.finding, self._wanted, self._is_for_news = None, set(), False

    def roll_back(self) -> None:
        """A batch that raises proves nothing about the loss."""
        self._objective.rule, self._objective.trust, self._objective.steps = self._earlier

    def _find(self, batch: Batch | None, parts: int, before: Snapshot, rule: Rule) -> Finding:
        check = partial(self._checker.check, batch, parts, before, self._wanted, self._small)
        finding = check(rule)
        if (finding.is_opaque or self._is_opaque) and rule.reduction not in READINGS:
            by_labels, self._is_opaque = check(Rule(READINGS[0])), True
            if by_labels.confirmed and not (by_labels.doubt or by_labels.suspicion):
                return by_labels
        return finding

    def _ask_for_check(self, wanted: set[Key]) -> None:
        self._is_due = True
        self._wanted |= wanted
        raise Replan("the loss needs a check")

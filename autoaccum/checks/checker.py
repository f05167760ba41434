"""The check that one pass has to pass: chooses what to compare, and leaves no trace.

First come a few samples, through the model's real backward pass. Then comes the real batch in its
real parts, through stand-ins, or as much of it as takes no more memory than the step will.
"""

import dataclasses
import logging
import math

from autoaccum.batch.merge import copy_on_host, join_batches
from autoaccum.batch.split import Batch, BatchReader, cut_rows
from autoaccum.checks import opaque
from autoaccum.checks.comparison import Comparison, Finding
from autoaccum.checks.stand_ins import StandIns
from autoaccum.loss.labels import READINGS
from autoaccum.loss.objective import Objective
from autoaccum.loss.terms import WHOLE, Key, Role, Rule
from autoaccum.memory.oom import recognise
from autoaccum.memory.tracker import Tracker, bytes_of
from autoaccum.parallel.strategy import Failure, Strategy
from autoaccum.planning.plan import Replan
from autoaccum.planning.policy import ceil_div
from autoaccum.rollback.snapshot import Snapshot, parameters_in
from autoaccum.whole_loss.recipes import Recipes

logger = logging.getLogger("autoaccum")

_RAISES = "it raises {} on a part of the batch"
_FEW = 6  # As three and three: an odd part shows up code that pairs its samples.
_LEVELS = (0.5, 0.05, 0.95)  # For draws, so that `rand(...) < p` picks something in one of them.
_MOST_WINDOWS = 8
_LEAST_ROOM = 2**20


@dataclasses.dataclass
class Checker:
    objective: Objective
    recipes: Recipes
    strategy: Strategy
    reader: BatchReader
    # Measuring is slow, so these are remembered. Sizes are in elements of the batch.
    per_element: float = 0.0  # The bytes of a forward pass.
    fitted: float = 0.0  # The most that has been compared whole within a step's memory.

    def check(
        self,
        batch: Batch | None,
        parts: int,
        before: Snapshot,
        wanted: set[Key],
        earlier: list[Batch],
        rule: Rule,
    ) -> Finding:
        """The same finding on every rank, about `batch` and if possible the `earlier` ones too.

        It looks further for `wanted` terms than for others.
        """
        reader, size = self.reader, ceil_div(batch.samples, parts) if batch else 0
        if batch and (
            batch.refusal or batch.borrowed or self.objective.model.device.type == "meta"
        ):
            batch = None
        if batch and earlier:
            batch = join_batches(reader, [*earlier, copy_on_host(reader, batch)]) or batch
        batch, size = self.strategy.samples_to_check(batch, size, reader)
        is_single = batch is not None and batch.samples == 1
        if batch and is_single:  # Twice over, it shows how the counts add up, though not coupling.
            batch = join_batches(reader, [batch, batch])
        finding = self._check_own(batch, size, before, wanted, rule) if batch else Finding(rule)
        if is_single:
            finding.errors.clear()
        return _merged(self.strategy.gather(finding))

    def _check_own(
        self, batch: Batch, size: int, before: Snapshot, wanted: set[Key], rule: Rule
    ) -> Finding:
        before.buffers.watch_frozen()
        modules = self.objective.model.modules
        bare = [p for p in parameters_in(modules) if p.is_leaf and p.grad is None]
        try:
            if rule.reduction in READINGS:
                finding = self._check_by_labels(batch, size, before, rule)
            else:
                finding = _Check(self, batch, size, before, rule).run(wanted)
            if any(parameter.grad is not None for parameter in bare):
                finding.doubt = "it calls `backward` itself"
            return finding
        finally:
            for parameter in bare:
                parameter.grad = None
            self.strategy.reset()
            before.restore()

    def _check_by_labels(self, batch: Batch, size: int, before: Snapshot, rule: Rule) -> Finding:
        strategy = self.strategy.lockstep
        reading = strategy.attempt(lambda: opaque.likeliest_reading(self.objective, batch, before))
        strategy.reset()
        # Only where the loss is known to take an ignored label is it safe to give it more.
        if ignores_some := opaque.ignores_some(batch):
            batch = opaque.thinned(batch, self.reader)
        start = Rule(rule.reduction if isinstance(reading, Failure) else reading)
        finding = _Check(self, batch, size, before, start).run({WHOLE})
        if WHOLE in rule.roles or (ignores_some and finding.confirmed):
            finding.rule.roles[WHOLE] = Role("count")
        return finding


def _merged(findings: list[Finding]) -> Finding:
    # The last rank's roles prevail, so the best informed come last.
    findings = sorted(findings, key=lambda f: (bool(f.doubt), len(f.confirmed)))
    roles: dict[Key, Role] = {}
    for found in findings:
        roles |= {
            k: role for k, role in found.rule.roles.items() if k in found.seen or k not in roles
        }
    total = Finding(dataclasses.replace(findings[-1].rule, roles=roles))
    for found in findings:
        total.absorb(found)
    return total


class _Check:
    def __init__(
        self, checker: Checker, batch: Batch, size: int, before: Snapshot, rule: Rule
    ) -> None:
        self._checker, self._objective = checker, checker.objective
        self._batch, self._size, self._before = batch, size, before
        self._model, self._strategy = self._objective.model, checker.strategy.lockstep
        self._finding = Finding(rule)
        self._elements = batch.unit_size / batch.group  # Per sample.
        self._error: str | None = None  # Of the latest comparison, unless it was an OOM.

    def run(self, wanted: set[Key]) -> Finding:
        finding, few = self._finding, self._first_few()
        if finding.is_declared:
            return finding
        error = None if few else self._error
        if not finding.doubt and (real_parts := self._strategy.alone(self._real_parts)):
            if real_parts(few) and error:
                finding.suspicion, error = finding.suspicion or _RAISES.format(error), None
            elif self._error and self._always_raises(self._model.running):
                error = self._error
        if error:
            finding.doubt = finding.doubt or _RAISES.format(error)
        if few:
            self._other_samples(few, wanted)
        return finding

    def _first_few(self) -> Comparison | None:
        samples = self._batch.samples
        few, errors = min(samples, _FEW, max(2, self._size)), list[str]()
        # An error may have had another cause, and a part of one sample trips up sound code too.
        counts = [few, few, *[min(4, samples)] * (few < 4 and self._size > 1), 2]
        # Where even two samples do not fit with their activations, a wrong value is still a proof.
        for by_value in dict.fromkeys((not self._objective.trains, True)):
            too_many = math.inf
            for index, count in enumerate(counts):
                if count >= too_many or (len(errors) > 1 and count <= few):
                    continue
                meter = None if self._checker.per_element else Tracker(self._model.device)
                if comparison := self._compare(self._window(count, index), by_value, meter=meter):
                    if meter and by_value != self._objective.trains:
                        self._checker.per_element = meter.peak / count / self._elements
                    return comparison
                errors += [self._error] if self._error else []
                too_many = too_many if self._error else count
        self._error = next(iter(errors), None)
        return None

    def _real_parts(self, few: Comparison | None) -> bool:
        """Compares the batch, or half of it and so on. False if no more than `few` fit."""
        batch, by_value = self._batch, not self._objective.trains
        room, least, samples = math.inf, 1, batch.samples
        if few and few.by_value == by_value:
            weights = bytes_of(p for p in self._model.parameters if p.requires_grad)
            room = max(
                1.25 * self._checker.per_element * self._elements * self._size + weights,
                _LEAST_ROOM,
            )
            least = few.samples
        self._error = None
        while samples > least and not self._error:
            if 2 * bytes_of(batch.tensors) * samples / batch.samples <= room:
                start = self._window(samples, 0)[0].start
                cuts = cut_rows(samples, max(2, ceil_div(samples, self._size)), 1)
                cuts = tuple(slice(start + cut.start, start + cut.stop) for cut in cuts)
                load = samples * self._elements
                meter = Tracker(self._model.device, room) if load > self._checker.fitted else None
                if self._compare(cuts, by_value, standing_in=True, meter=meter):
                    self._checker.fitted = max(self._checker.fitted, load)
                    return True
            samples = ceil_div(samples, 2)
        return False

    def _always_raises(self, size: int) -> bool:
        """Whether other parts of this size raise too. If not, the step is left to raise the error,
        as it is for a single sample."""
        if size == 1 or 2 * size > self._batch.samples:
            return size > 1
        cuts = slice(0, size), slice(size, 2 * size)
        return not self._compare(cuts, by_value=True, standing_in=True) and bool(self._error)

    def _other_samples(self, few: Comparison, wanted: set[Key]) -> None:
        """Looks for terms that have had nothing to count, and tries other random draws."""
        finding = self._finding
        for index in range(1, _MOST_WINDOWS):
            is_missing = bool((wanted | finding.errors.keys()) - finding.seen)
            if index < len(_LEVELS):
                goes_on = is_missing or few.draws
            else:
                goes_on = is_missing and index * few.samples < self._batch.samples
            if not self._strategy.any(goes_on and not finding.doubt):
                return
            level = _LEVELS[index % len(_LEVELS)]
            self._compare(self._window(few.samples, index), few.by_value, level)

    def _window(self, count: int, index: int) -> tuple[slice, ...]:
        """Two halves of some samples, other ones at each step and each try."""
        places = ceil_div(self._batch.samples, count)
        place = (self._objective.steps + index * ceil_div(places, _MOST_WINDOWS)) % places
        start = min(place * count, self._batch.samples - count)
        middle = start + (count + 1) // 2
        return slice(start, middle), slice(middle, start + count)

    def _compare(
        self,
        cuts: tuple[slice, ...],
        by_value: bool,
        level: float = 0.5,
        standing_in: bool = False,
        meter: Tracker | None = None,
    ) -> Comparison | None:
        """None if it fails."""
        objective, self._error = self._objective, None
        stand_ins = StandIns(self._model, self._checker.recipes, level) if standing_in else None
        comparison = Comparison(
            objective,
            self._batch,
            cuts,
            self._before,
            self._strategy,
            level,
            stand_ins,
            by_value,
            meter,
        )
        findings: list[Finding | None] = []

        def work() -> None:
            try:
                findings.append(comparison.run(self._finding.rule))
            except Replan:
                raise
            except Exception as error:
                logger.debug("A check of %s failed: %s", cuts, str(error))
                self._error = None if recognise(error) else type(error).__name__
                findings.append(None)
                raise Replan("a comparison failed") from None

        while not self._strategy.any(findings):
            failed = isinstance(self._strategy.attempt(work), Failure)
            self._strategy.reset()
        comparison.release()
        self._error = next(filter(None, self._strategy.gather(self._error)), None)
        if failed or findings[0] is None:
            return None
        self._finding.absorb(findings[0])
        self._finding.rule = findings[0].rule
        return comparison

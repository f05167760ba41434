"""The check that one pass has to pass: chooses what to compare, and leaves no trace.

First come a few samples, through the model's real backward pass. Then comes the real batch in its
real parts, through stand-ins, or as much of it as takes no more memory than the step will.
"""

import dataclasses
import logging
import math

from autoaccum.batch.batch import Batch, cut_rows
from autoaccum.batch.containers import on_host
from autoaccum.batch.joining import copy_on_host, join_batches
from autoaccum.checks.comparison import Comparison, Finding
from autoaccum.checks.stand_ins import StandIns
from autoaccum.loss.objective import Objective
from autoaccum.loss.terms import Key, Role
from autoaccum.memory.oom import recognise
from autoaccum.memory.tracker import Tracker, bytes_of
from autoaccum.parallel.consensus import Strategy
from autoaccum.planning.policy import Split, ceil_div
from autoaccum.rollback.snapshot import Snapshot, parameters_in
from autoaccum.step.search import Replan, attempt

logger = logging.getLogger("autoaccum")

_RAISES = "it raises {} on a part of the batch"
_FEW = 6  # As three and three: an odd part shows up code that pairs its samples.
_LEVELS = (0.5, 0.05, 0.95)  # For draws, so that `rand(...) < p` picks something in one of them.
_MOST_WINDOWS = 8
_LEAST_ROOM = 2**20
_MOST_SHARED = 2**26  # Bytes of batches, from all ranks together.
_ENOUGH_JOINED = 256  # Samples.


def check(
    objective: Objective,
    batch: Batch | None,
    plan: Split,
    before: Snapshot,
    wanted: set[Key],
    earlier: list[Batch],
) -> Finding:
    """The same finding on every rank, about `batch` and if possible the `earlier` ones too.

    It looks further for `wanted` terms than for others.
    """
    space = objective.space
    size = ceil_div(batch.samples, plan.parts) if batch else 0
    if batch and (batch.refusal or batch.borrowed or space.device.type == "meta"):
        batch = None
    if batch and earlier:
        batch = join_batches(space, [*earlier, copy_on_host(space, batch)]) or batch
    if space.peers.size > 1:
        batch, size = _with_other_ranks(objective, batch, size)
    finding = Finding(objective.rule)
    is_single = batch is not None and batch.samples == 1
    if batch and is_single:  # Twice over, it shows how the counts add up, though not coupling.
        batch = join_batches(space, [batch, batch])
    if batch:
        before.buffers.watch_frozen()
        bare = [p for p in parameters_in(space.modules) if p.is_leaf and p.grad is None]
        try:
            finding = _Check(objective, batch, size, before).run(wanted)
            if any(parameter.grad is not None for parameter in bare):
                finding.doubt = "it calls `backward` itself"
        finally:
            for parameter in bare:
                parameter.grad = None
            space.ranks.reset()
            before.restore()
    if is_single:
        finding.errors.clear()
    # The last rank's roles prevail, so the best informed come last.
    findings = sorted(space.peers.gather(finding), key=lambda f: (bool(f.doubt), len(f.confirmed)))
    roles: dict[Key, Role] = {}
    for found in findings:
        roles |= {
            k: role for k, role in found.rule.roles.items() if k in found.seen or k not in roles
        }
    total = Finding(dataclasses.replace(findings[-1].rule, roles=roles))
    for found in findings:
        total.absorb(found)
    return total


def _with_other_ranks(
    objective: Objective, batch: Batch | None, size: int
) -> tuple[Batch | None, int]:
    """Under FSDP2 the same samples for all. Otherwise the rank's own, and then its neighbours'."""
    space, offer, is_whole = objective.space, [], False
    if batch is not None:
        share = _MOST_SHARED / space.peers.size / (bytes_of(batch.tensors) or 1)
        rows = min(batch.samples, max(_FEW, int(batch.samples * share)))
        offer, is_whole = [(on_host(batch.take(slice(0, rows))), rows, size)], rows == batch.samples
    offers = space.peers.gather(offer)
    if not space.ranks.sharded:
        if not is_whole:
            return batch, size
        offers = offers[space.peers.rank :] + offers[: space.peers.rank]
    chosen: list[Batch] = []
    for data, _, _ in (offer for share in offers for offer in share):
        if len(chosen) < 2 or sum(other.samples for other in chosen) < _ENOUGH_JOINED:
            chosen.append(space.batch(data))
    if not chosen:
        return None, 0
    if space.ranks.sharded:
        size = min(size for share in offers for _, _, size in share)
        batch = max(chosen, key=lambda other: other.samples)
    return join_batches(space, chosen) or batch, size


class _Check:
    def __init__(self, objective: Objective, batch: Batch, size: int, before: Snapshot) -> None:
        self._objective, self._space = objective, objective.space
        self._batch, self._size, self._before = batch, size, before
        self._peers = self._space.peers if self._space.ranks.sharded else Strategy()
        self._finding, self._memory = Finding(objective.rule), objective.check_memory
        self._elements = batch.shape.size / batch.group  # Per sample.
        self._error: str | None = None  # Of the latest comparison, unless it was an OOM.

    def run(self, wanted: set[Key]) -> Finding:
        finding, few = self._finding, self._first_few()
        if few and few.is_declared:
            return finding
        error = None if few else self._error
        if not (finding.doubt or self._space.ranks.sharded):
            if self._real_parts(few) and error:
                finding.suspicion, error = finding.suspicion or _RAISES.format(error), None
            elif self._error and self._always_raises(self._space.running):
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
                meter = None if self._memory.per_element else Tracker(self._space.device)
                if comparison := self._compare(self._window(count, index), by_value, meter=meter):
                    if meter and by_value != self._objective.trains:
                        self._memory.per_element = meter.peak / count / self._elements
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
            weights = bytes_of(p for p in self._space.parameters if p.requires_grad)
            room = max(
                1.25 * self._memory.per_element * self._elements * self._size + weights, _LEAST_ROOM
            )
            least = few.samples
        self._error = None
        while samples > least and not self._error:
            if 2 * bytes_of(batch.tensors) * samples / batch.samples <= room:
                start = self._window(samples, 0)[0].start
                cuts = cut_rows(samples, max(2, ceil_div(samples, self._size)), 1)
                cuts = tuple(slice(start + cut.start, start + cut.stop) for cut in cuts)
                load = samples * self._elements
                meter = Tracker(self._space.device, room) if load > self._memory.fitted else None
                if self._compare(cuts, by_value, taps=True, meter=meter):
                    self._memory.fitted = max(self._memory.fitted, load)
                    return True
            samples = ceil_div(samples, 2)
        return False

    def _always_raises(self, size: int) -> bool:
        """Whether other parts of this size raise too. If not, the step is left to raise the error,
        as it is for a single sample."""
        if size == 1 or 2 * size > self._batch.samples:
            return size > 1
        cuts = slice(0, size), slice(size, 2 * size)
        return not self._compare(cuts, by_value=True, taps=True) and bool(self._error)

    def _other_samples(self, few: Comparison, wanted: set[Key]) -> None:
        """Looks for terms that have had nothing to count, and tries other random draws."""
        finding = self._finding
        for index in range(1, _MOST_WINDOWS):
            is_missing = bool((wanted | finding.errors.keys()) - finding.seen)
            if index < len(_LEVELS):
                goes_on = is_missing or few.draws
            else:
                goes_on = is_missing and index * few.samples < self._batch.samples
            if not self._peers.vote(goes_on and not finding.doubt)[0]:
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
        taps: bool = False,
        meter: Tracker | None = None,
    ) -> Comparison | None:
        """None if it fails."""
        space, objective, self._error = self._space, self._objective, None
        stand_ins = StandIns(space, objective.recipes, level) if taps else None
        comparison = Comparison(
            objective,
            self._batch,
            cuts,
            self._before,
            self._peers,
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
                raise Replan from None

        while not self._peers.vote(bool(findings))[0]:
            failure = attempt(work, self._peers)
            space.ranks.reset()
        comparison.release()
        self._error = next(filter(None, self._peers.gather(self._error)), None)
        if failure is not None or findings[0] is None:
            return None
        self._finding.absorb(findings[0])
        self._finding.rule = findings[0].rule
        return comparison

"""Runs some samples whole and in parts, and compares their gradients term by term."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoaccum.batch.containers import tensors_in
from autoaccum.batch.split import Batch, MicroBatch
from autoaccum.checks import names, roles
from autoaccum.checks.roles import Figures
from autoaccum.checks.stand_ins import StandIns
from autoaccum.checks.watcher import Watcher
from autoaccum.counts import Number, ratio, times
from autoaccum.internals import engine
from autoaccum.internals.deterministic import Deterministic
from autoaccum.internals.modes import uncompiled
from autoaccum.loss import graph, named, terms
from autoaccum.loss.labels import READINGS, count_labels
from autoaccum.loss.objective import Objective
from autoaccum.loss.sketch import (
    Agreement,
    Jitter,
    Sketch,
    added,
    sketch_gradient,
    squared_distance,
)
from autoaccum.loss.terms import Key, Role, Rule, Term
from autoaccum.loss.totals import Totals, same_terms
from autoaccum.memory.tracker import Tracker
from autoaccum.parallel.strategy import Strategy
from autoaccum.rollback.rng import RNGState
from autoaccum.rollback.snapshot import Snapshot
from autoaccum.rollback.spectral import rewinder

_NOTHING = contextlib.nullcontext()
_MOST_PASSES = 6  # More terms share them.
_SLIGHT = 1e-6  # As from a float32 count in a float64 loss: worth a better way, but no warning.


@dataclass
class Finding:
    rule: Rule
    doubt: str | None = None  # Why one pass is wrong.
    suspicion: str | None = None  # Why it may be.
    seen: set[Key] = field(default_factory=set)  # The terms that had something to count.
    confirmed: set[Key] = field(default_factory=set)
    errors: dict[Key, float] = field(default_factory=dict)  # Relative to each term's own gradient.
    is_declared: bool = False
    is_opaque: bool = False  # Whether a term ends in a custom node.

    def absorb(self, other: "Finding") -> None:
        self.doubt, self.suspicion = self.doubt or other.doubt, self.suspicion or other.suspicion
        self.is_declared |= other.is_declared
        self.is_opaque |= other.is_opaque
        self.seen |= other.seen
        self.confirmed |= other.confirmed
        for key, error in other.errors.items():
            self.errors[key] = max(error, self.errors.get(key, 0.0))


class _Run(NamedTuple):
    cuts: Sequence[slice]
    micro_batch: MicroBatch
    loss: Tensor
    watcher: Watcher
    shapes: list[torch.Size]  # Of its extra outputs.
    named: named.Named

    @property
    def samples(self) -> int:
        return self.micro_batch.samples


def _constant(run: _Run, rule: Rule) -> float:
    """What the loss adds beside its terms."""
    found: list[float | None] = []
    if run.loss.grad_fn is not None and not rule.reduction:
        graph.reductions(run.loss, run.watcher.values, run.samples, rule.opened, constants=found)
    return sum(filter(None, found), 0.0)


class _Declared(Exception):
    pass


class _TermsDiffer(Exception):
    pass


@dataclass
class Comparison:
    """With `stand_ins`, the modules are not differentiated. With `by_value`, nothing is."""

    objective: Objective
    batch: Batch
    cuts: Sequence[slice]
    before: Snapshot
    strategy: Strategy  # Those that hold the other shards of the gradient.
    level: float = 0.5
    stand_ins: StandIns | None = None
    by_value: bool = False
    meter: Tracker | None = None  # For the whole run's forward pass.
    draws: bool = False  # Whether the loss uses random numbers that are not switched off.

    @property
    def samples(self) -> int:
        return self.cuts[-1].stop - self.cuts[0].start

    def run(self, rule: Rule) -> Finding:
        self._rng = RNGState(self.objective.model.devices)
        self._leaves: dict[int, tuple[Tensor, int]] = {}  # And the number of runs that they are in.
        readings = [
            *(dataclasses.replace(rule, reduction=None, opened=way) for way in (True, False)),
            *(Rule(reduction, named=rule.named) for reduction in ("sum", "mean")),
        ]
        if rule.opened is False:
            readings[:2] = readings[1::-1]
        if rule.reduction in READINGS:
            ways = sorted(READINGS, key=rule.reduction.__ne__)
            readings = [Rule(way, named=rule.named) for way in ways]
        for reading in readings:
            try:
                # Reading a graph can run a `checkpoint` again, which needs its activations.
                with (
                    uncompiled(),
                    self.objective.without_activations() if self.by_value else _NOTHING,
                ):
                    finding = self._compare(reading)
            except _Declared:
                return Finding(rule, is_declared=True)
            except _TermsDiffer:
                continue
            if reading.reduction not in ("sum", *READINGS) or not finding.doubt:
                break
        if reading.reduction == "mean":
            finding.suspicion = "its number of terms depends on the batch"
        return finding

    def release(self) -> None:
        """Frees its tensors now, and not when the garbage is next collected."""
        self._leaves.clear()
        if self.stand_ins:
            self.stand_ins.release()

    def _compare(self, rule: Rule) -> Finding:
        self._revive = True
        with self.meter or _NOTHING:
            whole = self._forward(self.cuts, restore=True)
        if self.meter and 2 * self.meter.live > self.meter.limit:
            raise torch.OutOfMemoryError("Out of memory: backward would take as much again.")
        self.draws = self._rng.has_moved()
        self._revive, figures = whole.watcher.has_revived, self._figures(whole, rule)
        rule = dataclasses.replace(rule, constant=(constant := _constant(whole, rule)))
        groups = {key: index % _MOST_PASSES for index, key in enumerate(figures)}
        by_name = named.whole_values(whole.named, whole.samples, whole.watcher.values)
        expected = self._measure_whole(whole, rule, groups)
        value, watcher, dtypes = whole.loss.item(), whole.watcher, set(whole.watcher.dtypes)
        calls = set(self.stand_ins.calls) if self.stand_ins else set()
        watcher.keep_spreads_into(whole.loss)
        shapes = whole.shapes
        del whole
        if constant and self._revive:  # A step does not add what a weight of 0 hides.
            self._revive = False
            rule.constant = _constant(self._forward(self.cuts, restore=True), rule)
            self._revive = True

        parts = [self._forward([cut], restore=cut is self.cuts[0]) for cut in self.cuts]
        # A packed row's outputs have one row, and are joined along its tokens.
        pairs = zip(shapes if self.batch.lengths is None else [], parts[0].shapes, strict=False)
        self.objective.sideways_rows |= {a[0] for a, b in pairs if a != b and a[:1] == b[:1]}
        in_parts = [self._figures(part, rule) for part in parts]
        if not same_terms({tuple(found) for found in (figures, *in_parts)}):
            raise _TermsDiffer
        earlier = rule
        rule = dataclasses.replace(rule, roles=roles.propose(figures, in_parts, rule.roles))
        totals, found = self._add_up(parts, rule)
        rule.named, unfit = self._read_names(by_name, parts, found, earlier)
        finding = Finding(rule, seen={key for key in figures if figures[key].is_active})
        finding.is_opaque = totals.is_opaque
        if self.batch.lengths is not None and not all(map(self._can_be_repacked, shapes)):
            finding.suspicion = "an output is neither by token nor by document"
        scaled = _scaled_by_batch(figures, in_parts, rule)
        spreads = watcher.spreads_beyond([part.watcher for part in parts])
        shares = [
            self._measure(part, own, totals, groups) for part, own in zip(parts, found, strict=True)
        ]
        total = float(totals.loss())
        scale = sum(abs(float(ratio(t.total, totals.divisor(t.key)))) for own in found for t in own)
        scale += abs(constant) * len(parts)  # Each part rounds its sum with it.
        del parts, found

        self.objective.dtypes_seen |= dtypes
        noisy = functools.cache(lambda: self._measure_whole(None, rule, groups))
        for group in sorted({*groups.values(), *(group for share in shares for group in share)}):
            own = [share.get(group, {}) for share in shares]
            agreement = self._agreement(expected, group, own, dtypes, noisy)
            keys = [key for key in totals.sums if groups.get(key, _MOST_PASSES) == group]
            self._judge(finding, agreement, keys, in_parts)
            # A step weighs a penalty as it likes, but an equal value may be a degenerate start.
            steady = [key for key in keys if rule.roles.get(key) == Role("penalty")]
            if steady and self._differs_per_sample(own):
                rule.roles.update(dict.fromkeys(steady, Role("samples")))
        finding.doubt = finding.doubt or scaled
        if spreads:
            pooled = "it ranks or scales its samples by a figure of the whole batch"
            finding.suspicion = pooled
            # Equal data hide such a figure. One with a gradient shows in any comparison.
            if not all(spread.has_gradient for spread in spreads):
                finding.doubt = finding.doubt or pooled
        if not finding.doubt and finding.seen - finding.confirmed and self._is_random(value):
            finding.doubt = "it draws random numbers that a check cannot switch off"
        if math.isfinite(value) and not abs(value - total) <= self._value_noise(scale):
            wrong = "its value in parts does not add up to the whole's"
            finding.doubt = finding.doubt or wrong
        if not finding.doubt:
            self.objective.unfit_names |= unfit
        # Stand-ins cannot compare rows of different shapes, as where each part trims its padding.
        return (
            Finding(earlier)
            if finding.doubt and self.stand_ins and self.stand_ins.calls != calls
            else finding
        )

    def _read_names(
        self, whole: dict[str, Number], runs: list[_Run], found: list[list[Term]], rule: Rule
    ) -> tuple[dict[str, named.Reading], set[str]]:
        parts = [
            names.Part(run.named, own, run.micro_batch, run.watcher.values)
            for run, own in zip(runs, found, strict=True)
        ]
        return names.readings(self.objective, {n: float(v) for n, v in whole.items()}, parts, rule)

    def _can_be_repacked(self, shape: torch.Size) -> bool:
        assert self.batch.lengths is not None
        tokens = self.batch.lengths[self.cuts[0].start : self.cuts[-1].stop].sum()
        return not shape or shape[:2] == (1, tokens) or shape[0] in (tokens, self.samples)

    def _judge(
        self,
        finding: Finding,
        agreement: Agreement,
        keys: list[Key],
        in_parts: list[dict[Key, Figures]],
    ) -> None:
        finding.errors |= dict.fromkeys(keys, agreement.error)
        if agreement.confirms:
            active = [key for part in in_parts for key in part if part[key].is_active]
            finding.confirmed |= {key for key in keys if active.count(key) > 1}
        elif agreement.differs:
            what = "value" if self.by_value else "gradient"
            error = agreement.error
            gap = f"{error:.0e}" if error < 0.01 else f"{error:.0%}" if error < 100 else "far"
            text = f"the {what} of one of its terms is {gap} off when it is computed in parts"
            if agreement.error < _SLIGHT:
                finding.suspicion = text
                return
            cause = "couple the samples" + " or to draw random numbers for them" * self.draws
            finding.doubt = finding.doubt or f"{text}, so it seems to {cause}"
            if not (finding.rule.reduction or self.draws):
                finding.rule.roles.update(dict.fromkeys(keys, Role("samples")))

    def _differs_per_sample(self, shares: list[Sketch]) -> bool:
        first, last = (
            {key: values / (cut.stop - cut.start) for key, values in share.items()}
            for share, cut in ((shares[0], self.cuts[0]), (shares[-1], self.cuts[-1]))
        )
        return self._distance(first, last) > self.objective.tolerance() * self._distance(first, {})

    @contextlib.contextmanager
    def _controlled(
        self, cuts: Sequence[slice], jitter: bool, is_forward: bool
    ) -> Iterator[Watcher]:
        """Surrounds backward passes too, in which a `checkpoint` runs its forward pass again."""
        noise = Jitter(coarse=not self.stand_ins) if jitter else None
        with contextlib.ExitStack() as stack:
            if self.stand_ins:
                self.stand_ins.cover(cuts, noise, is_forward)
            stack.enter_context(self.stand_ins.active() if self.stand_ins else _NOTHING)
            watcher = stack.enter_context(Watcher(self._revive))
            if noise:
                stack.enter_context(noise)
            stack.enter_context(Deterministic(level=self.level))
            yield watcher

    def _forward(self, cuts: Sequence[slice], restore: bool, jitter: bool = False) -> _Run:
        """Every run draws the same numbers. Buffers carry over between parts, as they would."""
        if restore:
            self.before.restore()
            self._rewind = rewinder(self.objective.model.modules)
        self._rewind()
        self._rng.restore()
        micro_batch = self.objective.model.copy_of(self.batch, slice(cuts[0].start, cuts[-1].stop))
        with self._controlled(cuts, jitter, is_forward=True) as watcher:
            loss, outputs, given = self.objective.call(micro_batch)
        torch.clear_autocast_cache()
        if not isinstance(loss, Tensor):
            raise _Declared
        if self.stand_ins:
            self.stand_ins.require_no_leaks([loss])
        micro_batch.data = None
        shapes = [tensor.shape for tensor in tensors_in(outputs)]
        return _Run(cuts, micro_batch, loss, watcher, shapes, given)

    def _figures(self, run: _Run, rule: Rule) -> dict[Key, Figures]:
        if run.loss.grad_fn is None:
            return {}
        if labels := count_labels(run.micro_batch, rule.reduction):
            return {terms.WHOLE: Figures(graph.Kind.MEAN, run.samples, selected=labels.counted)}
        if rule.reduction:
            return {terms.WHOLE: Figures(graph.Kind.UNKNOWN, run.samples)}
        return roles.figures_of(run.loss, run.samples, rule.opened, run.watcher)

    def _add_up(self, runs: list[_Run], rule: Rule) -> tuple[Totals, list[list[Term]]]:
        """Just as a real step would."""
        totals = Totals()
        found = [terms.read(run.loss, run.micro_batch, rule, run.watcher.values) for run in runs]
        for run, own in zip(runs, found, strict=True):
            totals.add(own, run.samples)
        return totals, found

    def _measure_whole(
        self, run: _Run | None, rule: Rule, groups: dict[Key, int]
    ) -> dict[int, Sketch]:
        """Without a run, it makes one with jitter."""
        jitter, run = run is None, run or self._forward(self.cuts, restore=True, jitter=True)
        if self.by_value or rule.reduction or run.loss.grad_fn is None:
            totals, (found,) = self._add_up([run], rule)
            return self._measure(run, found, totals, groups, jitter)
        # From the graph alone, so that no role can have a part in it.
        seeds: dict[int, list[tuple[Any, Number]]] = {}
        for key, term in terms.keyed(graph.reductions(run.loss, {}, run.samples, rule.opened)):
            learned = [(weight.edge, torch.nan_to_num(weight.slope)) for weight in term.learned]  # type: ignore[arg-type]
            own = seeds.setdefault(groups.get(key, _MOST_PASSES), [])
            own += [(term.edge, term.slope), *learned]
        return self._gradients(run, seeds, jitter)

    def _measure(
        self,
        run: _Run,
        found: list[Term],
        totals: Totals,
        groups: dict[Key, int],
        jitter: bool = False,
    ) -> dict[int, Sketch]:
        seeds: dict[int, list[tuple[Any, Number]]] = {}
        values: dict[int, Sketch] = {}
        for term in found:
            group, unit = groups.get(term.key, _MOST_PASSES), ratio(1.0, totals.divisor(term.key))
            seeds.setdefault(group, []).extend((root, times(s, unit)) for root, s in term.roots)
            share = torch.as_tensor(times(term.total, unit), dtype=torch.float64).cpu()
            values[group] = added([values.get(group, {}), {0: share}])
        return values if self.by_value else self._gradients(run, seeds, jitter)

    def _gradients(
        self, run: _Run, seeds: dict[int, list[tuple[Any, Number]]], jitter: bool
    ) -> dict[int, Sketch]:
        leaves = engine.leaves_of(run.loss) if run.loss.requires_grad else []
        for leaf in leaves:
            self._leaves[id(leaf)] = leaf, self._leaves.get(id(leaf), (leaf, 0))[1] + 1
        # Under FSDP2, and with a re-entrant `checkpoint`, gradients go where the graph does not.
        leaves += self.objective.model.trained_weights()
        with self._controlled(run.cuts, jitter, is_forward=False):
            return {
                group: sketch_gradient(own, leaves, retain_graph=index < len(seeds))
                for index, (group, own) in enumerate(seeds.items(), 1)
            }

    def _agreement(
        self,
        expected: dict[int, Sketch],
        group: int,
        shares: list[Sketch],
        dtypes: set[torch.dtype],
        noisy: Callable[[], dict[int, Sketch]],
    ) -> Agreement:
        own = expected.get(group, {})
        size, gap = self._distance(own, {}), self._distance(own, added(shares))
        parts = sum(self._distance(share, {}) for share in shares)
        if self.by_value:
            return Agreement(size, gap, self._value_noise(max(size, parts)) / 3)
        if not size:  # Whatever the parts add must at least be small beside the rest.
            parts += self._distance(added(expected.values()), {})
        return Agreement.of(
            size, gap, dtypes, lambda: self._distance(own, noisy().get(group, {})), parts
        )

    def _distance(self, first: Sketch, second: Sketch) -> float:
        # A leaf that only one run has, such as a copy of its inputs, is no one's parameter.
        passing = {
            key
            for key, (leaf, runs) in self._leaves.items()
            if runs == 1 and not isinstance(leaf, nn.Parameter)
        }
        first, second = ({k: s[k] for k in s.keys() - passing} for s in (first, second))
        return math.sqrt(sum(self.strategy.gather(squared_distance(first, second))))

    def _value_noise(self, size: float) -> float:
        return self.objective.tolerance() * (size + 1e-2)

    def _is_random(self, value: float) -> bool:
        if not math.isfinite(value):
            return False
        again = self._forward(self.cuts, restore=True).loss.item()
        return self.strategy.any(abs(again - value) > self._value_noise(abs(value)))


def _scaled_by_batch(
    whole: dict[Key, Figures], in_parts: list[dict[Key, Figures]], rule: Rule
) -> str | None:
    for key, figures in whole.items():
        present = [part[key] for part in in_parts if key in part]
        if roles.is_scaled_by_batch(figures, present, rule.roles.get(key)):
            return "one of its terms is scaled by a figure of the whole batch"
    return None

"""Training on several batches as if they were one."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.batch import Batch
from autoaccum.counts import Number, as_floats, ratio, times
from autoaccum.loss.objective import Objective
from autoaccum.loss.terms import Key, Term
from autoaccum.loss.totals import Totals
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import bytes_of
from autoaccum.model.tracked import MicroBatch
from autoaccum.passes.backlog import Backlog, Entry
from autoaccum.planning.planner import Planner
from autoaccum.planning.policy import Split
from autoaccum.rollback.snapshot import RNGState, Snapshot
from autoaccum.step.backward import Training

_FEW_MEANS = 4  # So many get a pass each, which needs no copy of the batches.
_SUMS, _MEANS = "sums", "means"  # The groups of terms that share a pass and a set of gradients.


class Stream(Training):
    """Batches that are read once, so that each term's divisor is known only at the end.

    A few means get a backward pass and gradients each. Many share one, with guessed divisors. No
    batch can vouch for the counts of the next, so they are kept, and run again if the guesses
    turn out not to be in proportion to the divisors.
    """

    def __init__(self, objective: Objective, planner: Planner, scaler: Any, stream: bool) -> None:
        super().__init__(objective, planner, scaler, stream)
        self._guesses: dict[Key, Number] = {}
        self._groups: dict[Key, Hashable] = {}
        self._shares: bool | None = False  # None until the first micro-batch has shown its terms.
        self._shared_factor = 0.0
        self._backlog = Backlog()
        self._replayed: Entry | None = None
        self._split_changed = False
        self._first: Snapshot | None = None

    def schedule(self, batches: Iterator[Batch | None]) -> Iterator[Batch | None]:
        """The batches to run: each one once, and those of the backlog again if need be."""
        self._shares = None
        for batch in batches:
            if self._shares and self._on_any_rank(not self._backlog.copy(batch)):
                yield from self._start_over(shares=False)
                self._backlog = Backlog()
            yield batch
        if self._shares and self._guessed_wrong():
            yield from self._start_over(shares=True)

    def first_plan(self, batch: Batch | None, before: Snapshot) -> Split:
        self._first, self._random = self._first or before, before.random
        if self._replayed is None:
            return super().first_plan(batch, before)
        if self._shares:
            return self._replayed.plan
        return max(self._replayed.plan, super().first_plan(batch, before))

    def run(self, batch: Batch | None, plan: Split) -> None:
        ledger, self._plan = self.objective.ledger(), plan
        self._new_guesses, self._new_groups = dict(self._guesses), dict(self._groups)
        if batch is None and self._shares is None:
            self._choose_sharing(None, [])
        if self.runs_whole:
            with self.whole.running(batch, plan, self.backward_pass) as whole:
                if whole and batch:
                    self._push_groups(whole, batch, ledger)
        else:
            with self.unless_it_breaks(plan):
                for piece in self.space.pieces(batch, plan, ahead=self.ahead):
                    assert batch is not None
                    self._push_groups(piece, batch, ledger)
        self.pending = self.over_ranks(ledger)

    def _push_groups(self, piece: MicroBatch, batch: Batch, ledger: Totals) -> None:
        loss, found, outputs = self.objective.valued_terms(piece)
        self.explore(loss)
        if self.runs_whole:
            self.whole.require_no_leaks(loss)
        if piece.real:
            ledger.add(found, piece.samples)
            self.deliver(outputs, piece)
        if self._shares is None:
            self._choose_sharing(batch, found)
        guesses = self._new_guesses
        groups: dict[Hashable, list[Term]] = {}
        for term in found:
            if term.key not in guesses:
                guesses[term.key] = self.guess_divisor(term, piece, batch)
            wanted = _SUMS if term.count is None else _MEANS if self._shares else term.key
            groups.setdefault(self._new_groups.setdefault(term.key, wanted), []).append(term)
        for number, (group, members) in enumerate(groups.items(), 1):
            self.gradients.select(group)
            self.push_terms(
                members,
                lambda key: ratio(float(piece.real), guesses[key]),
                retain_graph=number < len(groups),
            )

    def _choose_sharing(self, batch: Batch | None, found: list[Term]) -> None:
        many = sum(term.count is not None for term in found) > _FEW_MEANS
        self._shares = self._on_any_rank(many) and not self._on_any_rank(
            bool(batch and batch.was_changed()) or not self._backlog.copy(batch)
        )

    def keep(self) -> None:
        super().keep()
        self._guesses, self._groups = self._new_guesses, self._new_groups
        self.gradients.keep_batch()
        if self._replayed is not None:
            self._split_changed |= self._plan != self._replayed.plan
            self._replayed.plan = self._plan
        elif self._shares:
            self._backlog.keep(self._plan, self._random)

    def _guessed_wrong(self) -> bool:
        """Whether the shared gradients would need another factor for one term than for the next."""
        keys = [key for key, group in self._groups.items() if group == _MEANS]
        guesses, divisors = outlasting_oom(
            lambda: (_floats([self._guesses[key] for key in keys]), self._divisors(keys))
        )
        pairs = list(zip(guesses, divisors, strict=True))
        self._shared_factor = next((guess / divisor for guess, divisor in pairs if divisor), 0.0)
        expected = ((guess, divisor * self._shared_factor) for guess, divisor in pairs)
        return self._on_any_rank(not all(self._agree(*pair) for pair in expected))

    def _start_over(self, shares: bool) -> Iterator[Batch | None]:
        """Runs the backlog again, and a third time if it does not give what it gave at first."""
        first = self._loss_so_far()
        yield from self._replay(shares)
        second = self._loss_so_far()
        differs = self._on_any_rank(not self._agree(first, second))
        if not (differs or (shares and self._guessed_wrong())):
            return
        yield from self._replay(shares=False)
        # Noise of the loss's own does no harm, and would have moved it again.
        is_steady = abs(self._loss_so_far() - second) < abs(second - first) / 1000
        if differs and is_steady and not self._on_any_rank(self._split_changed):
            self.ledger.doubt = (
                "its many terms make the batches run twice, and it depends on something that "
                "changes while they are read"
            )

    def _replay(self, shares: bool) -> Iterator[Batch | None]:
        assert self._first is not None
        keys = list(self.ledger.totals) if shares else []
        self._guesses = dict(zip(keys, outlasting_oom(lambda: self._divisors(keys)), strict=True))
        self._shares, self._groups, self.ledger = shares, {}, self.objective.ledger()
        self.gradients.discard_held()
        self._outputs.clear()
        now = RNGState(self.space.devices)  # The loader may have drawn from it.
        self._first.restore()
        for entry in self._backlog.entries:
            self._replayed = entry
            entry.random.restore()
            yield entry.batch(self.space)
        self._replayed = None
        now.restore()

    def _divisors(self, keys: list[Key]) -> list[float]:
        return _floats([self.ledger.divisor(key) for key in keys])

    def _loss_so_far(self) -> float:
        return outlasting_oom(lambda: float(self.ledger.loss()))

    def _agree(self, first: float, second: float) -> bool:
        tolerance = 1e-12 if self.objective.dtype is torch.float64 else 1e-6
        both_nan = math.isnan(first) and math.isnan(second)
        return both_nan or math.isclose(first, second, rel_tol=tolerance)

    def _on_any_rank(self, condition: bool) -> bool:
        return bool(self.space.peers.vote(condition)[0])

    def reserve(self, device: torch.device) -> int:
        leaves = (leaf for leaf in self.gradients.leaves.values() if leaf.device == device)
        return super().reserve(device) + (0 if self.gradients.held else bytes_of(leaves))

    def finish(self) -> Any:
        self.gradients.merge(outlasting_oom(self._factors))
        return super().finish()

    def _factors(self) -> dict[Hashable, Number]:
        size, divisor = float(self.space.peers.size), self.ledger.divisor  # Ranks are averaged.
        factors: dict[Hashable, Number] = {_SUMS: size, _MEANS: size * self._shared_factor}
        for key, group in self._groups.items():
            if group == key:
                factors[key] = ratio(times(self._guesses[key], size), divisor(key))
        return factors


def _floats(numbers: list[Number]) -> list[float]:
    read = iter(as_floats([number for number in numbers if isinstance(number, Tensor)]))
    return [next(read) if isinstance(number, Tensor) else number for number in numbers]

"""Adds up the terms of a loss over micro-batches, batches and ranks."""

import math
from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from autoaccum.counts import Number, as_floats, at_least, is_zero, ratio, times, where
from autoaccum.loss.graph import follows_a_selection
from autoaccum.loss.terms import Key, NamedTerms, Rule, Term


@dataclass
class Totals:
    samples: int = 0
    parts: int = 0  # Micro-batches.
    differentiable: bool = False
    is_opaque: bool = False  # Whether a term is.
    doubt: str | None = None
    unsure: Number = 0.0
    untested: Number = 0.0
    constant: float = 0.0  # Once for each sample.
    offsets: dict[Key, float] = field(default_factory=dict)
    penalties: set[Key] = field(default_factory=set)
    divisors: set[tuple[Key, int]] = field(default_factory=set)  # The tensors among each term's.
    graphs: set[int] = field(default_factory=set)  # The micro-batches' fingerprints.
    sums: dict[Key, Number] = field(default_factory=dict)
    counts: dict[Key, Number | None] = field(default_factory=dict)
    # The counts of each micro-batch with several terms, for `is_proportional`.
    rows: list[dict[Key, Number | None]] = field(default_factory=list)
    signatures: set[tuple[Key, ...]] = field(default_factory=set)
    weights: dict[Key, Number] = field(default_factory=dict)
    # Terms that count all samples, which matters if an `if` leaves them out of some micro-batches.
    lengths: dict[Key, float] = field(default_factory=dict)  # Endless if it ever counted otherwise.
    covers_all: dict[Key, bool] = field(default_factory=dict)
    # Each `Term.outer`, as it is and per sample. One of the two has to hold when terms come and go.
    outers: set[tuple[Key, float, float]] = field(default_factory=set)
    # The part of each count that came with an empty mask, before a check knew what it counts.
    idle: dict[Key, Number] = field(default_factory=dict)
    readings: set[tuple[str | None, bool]] = field(default_factory=set)  # Of a stream's batches.
    named: dict[tuple[str, str | Key], "Totals"] = field(default_factory=dict)  # See `NamedTerms`.

    def add(self, terms: list[Term], samples: int) -> None:
        self.samples += samples
        self.parts += 1
        self.signatures.add(tuple(term.key for term in terms))
        if len(terms) > 1:
            self.rows.append({term.key: term.count for term in terms})
        for term in terms:
            count = term.count
            if count is not None and term.offset:
                self.offsets[term.key], count = term.offset, at_least(count - term.offset, 0.0)
            self._post(term.key, term.total, count)
            self.differentiable |= bool(term.roots)
            self.is_opaque |= term.is_opaque
            self.doubt = self.doubt or term.doubt
            self.unsure, self.untested = self.unsure + term.unsure, self.untested + term.untested
            self.constant += term.constant * samples
            self.divisors.add((term.key, term.divisors))
            if term.is_penalty:
                self.penalties.add(term.key)
            if term.divided:
                length = samples if term.by_length else math.inf
                self.lengths[term.key] = self.lengths.get(term.key, 0) + length
                outer = (term.outer, term.outer / max(samples, 1)) if term.outer else (1.0, 0.0)
                self.outers.add((term.key, *outer))
            if term.whole_rows is None:
                self.covers_all[term.key] = False
            elif term.key not in self.covers_all:  # Looking takes time, so once has to do.
                self.covers_all[term.key] = not follows_a_selection(term.whole_rows)
            if count is not None and not is_zero(term.untested):
                self.idle[term.key] = self.idle.get(term.key, 0.0) + times(term.untested, count)
            if term.weight is not None:
                self._expect_weight(term.key, term.weight)
            if term.named:
                self.add_named(term.named, samples)

    def add_named(self, named: NamedTerms, samples: int) -> None:
        for label, terms in named.items():
            own = self.named.setdefault(label, Totals())
            own.add(terms, samples)
            own.rows.clear()

    def absorb(self, other: "Totals") -> None:
        self.samples += other.samples
        self.parts += other.parts
        self.differentiable |= other.differentiable
        self.is_opaque |= other.is_opaque
        self.doubt = self.doubt or other.doubt
        self.unsure, self.untested = self.unsure + other.unsure, self.untested + other.untested
        self.constant += other.constant
        self.offsets |= other.offsets
        self.penalties |= other.penalties
        self.divisors |= other.divisors
        self.outers |= other.outers
        self.graphs |= other.graphs
        self.readings |= other.readings
        self.signatures |= other.signatures
        self.rows += other.rows
        for key, total in other.sums.items():
            # A sum with nothing in it may have been taken for a mean, so it has no say.
            if self._is_empty(key):
                del self.sums[key]
            if not (other._is_empty(key) and key in self.sums):
                self._post(key, total, other.counts[key])
        for key, covers_all in other.covers_all.items():
            self.covers_all[key] = covers_all and self.covers_all.get(key, True)
        for key, count in other.idle.items():
            self.idle[key] = self.idle.get(key, 0.0) + count
        for key, length in other.lengths.items():
            self.lengths[key] = self.lengths.get(key, 0) + length
        for key, weight in other.weights.items():
            self._expect_weight(key, weight)
        for label, totals in other.named.items():
            self.named.setdefault(label, Totals()).absorb(totals)

    def note_reading(self, rule: Rule) -> None:
        if not all(map(is_zero, self.sums.values())):
            self.readings.add((rule.reduction, rule.opened is False))

    def settle(self, rule: Rule) -> None:
        """Applies to a stream's earlier batches what a check has learned from a later one."""
        for key in [key for key in self.idle if rule.counts_its_mask(key)]:
            idle, count = self.idle.pop(key), self.counts[key]
            self.counts[key] = count if count is None else count - idle

    def read_from_device(self) -> None:
        """Turns every figure into a float. The host waits for the device here."""
        tables: list[dict] = [vars(self), self.sums, self.counts, self.weights, self.idle]
        tables += self.rows
        for own in self.named.values():
            tables += [own.sums, own.counts]
        places = [
            (t, key) for t in tables for key, figure in t.items() if isinstance(figure, Tensor)
        ]
        for (table, key), figure in zip(places, as_floats([t[k] for t, k in places]), strict=True):
            table[key] = figure

    def divisor(self, key: Key) -> Number:
        """What the whole batch divides this term's total by."""
        count = self.counts.get(key)
        if count is None:
            return 1.0
        if self.lengths.get(key, math.inf) < math.inf:
            return float(self.samples)
        return where(count == 0, 0.0, count + self.offsets[key]) if key in self.offsets else count

    def has_counted(self, key: Key) -> bool:
        return bool(self.sums[key] and self.counts[key] != 0)

    def loss(self) -> Number:
        shares = [ratio(total, self.divisor(key)) for key, total in self.sums.items()]
        if self.constant:
            shares.append(self.constant / self.samples)
        return sum(shares[1:], shares[0]) if shares else 0.0

    def losses(self) -> dict[str, Number]:
        """Of each name. Batches between which a check has changed its reading go by samples."""
        found: dict[str, tuple[Number, int]] = {}
        for (name, _), own in self.named.items():
            value, samples = own.loss(), own.samples
            if name in found:
                earlier, before = found[name]
                samples += before
                value = (earlier * before + value * own.samples) / max(samples, 1)
            found[name] = value, samples
        return {name: value for name, (value, _) in found.items()}

    def is_proportional(self) -> bool:
        """Whether one weight per micro-batch is right for all of the terms."""
        if len(self.signatures) > 1:
            return False
        if not self.rows:
            return True
        if self.offsets and self.penalties:  # Counts with an offset give weights that exceed 1.
            return False
        if all(count is None for count in self.counts.values()):
            return True
        if any(isinstance(count, Tensor) for count in self.counts.values()):
            self.read_from_device()
        if not all(count for row in self.rows for count in row.values()):
            return False
        if self.parts == 1:
            return True
        for row in self.rows:
            keys = row.keys() - self.penalties
            shares = [ratio(row[key] or 0.0, self.divisor(key)) for key in keys]
            if not all(math.isclose(share, shares[0], rel_tol=1e-12) for share in shares):
                return False
        return True

    def find_doubt(self) -> str | None:
        if isinstance(self.unsure, Tensor) and not self.unsure.is_meta:
            self.unsure = float(self.unsure)
        if isinstance(self.unsure, float) and self.unsure:
            return self.doubt or "it divides a sum by a number that may be a clamped count of 0"
        if len(self.readings) > 1 and any(count is not None for count in self.counts.values()):
            return self.doubt or "its number of terms differs between batches"
        if self.doubt or len(self.signatures) == 1:
            return self.doubt
        if not same_terms(self.signatures):
            return "its number of terms differs between micro-batches"
        covered = (key for key, covers_all in self.covers_all.items() if covers_all)
        if any(key not in keys for key in covered for keys in self.signatures):
            return "a mean over all samples is left out of some micro-batches"
        if any(map(self._has_unsteady_outer, self.sums)):
            return "it is divided by a number that changes as its terms come and go"
        return None

    def _has_unsteady_outer(self, key: Key) -> bool:
        pairs = [pair for own, *pair in self.outers if own == key]
        return bool(pairs) and all(len(set(column)) > 1 for column in zip(*pairs, strict=True))

    def _is_empty(self, key: Key) -> bool:
        count = self.counts.get(key)
        return count is not None and is_zero(count) and is_zero(self.sums[key])

    def _post(self, key: Key, total: Number, count: Number | None) -> None:
        if key not in self.sums:
            self.sums[key], self.counts[key] = total, count
            return
        self.sums[key] = self.sums[key] + total
        before = self.counts[key]
        if before is not None and count is not None:
            self.counts[key] = before + count
        elif before is not count:
            self.doubt = "it is a mean in some micro-batches and a sum in others"

    def _expect_weight(self, key: Key, weight: Number) -> None:
        first = self.weights.setdefault(key, weight)
        if isinstance(first, Tensor) or isinstance(weight, Tensor):
            self.untested = self.untested + (first != weight)
        elif not math.isclose(first, weight, rel_tol=1e-12):
            self.doubt = "a term is scaled by a number that is neither constant nor a count"


def same_terms(signatures: set[tuple[Key, ...]]) -> bool:
    """Whether terms can be matched: each kind of node comes equally often, or not at all."""
    tallies = {pair for keys in signatures for pair in Counter(name for name, _ in keys).items()}
    return len(tallies) == len({name for name, _ in tallies})

"""Keeps a step's gradients apart from the earlier ones until the step has succeeded."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autoaccum.counts import Number, as_floats, is_one
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import local_part
from autoaccum.rollback.placement import Placement
from autoaccum.rollback.sums import FOLD_EVERY, Grads, Sums


class Gradients:
    """A stream of batches keeps one set of gradients per loss term, or group of terms, since
    each is divided by a count that is known only at the end."""

    def __init__(self, leaves: Iterable[Tensor], placement: Placement | None = None) -> None:
        self.leaves: dict[int, Tensor] = {}
        self._earlier: Grads = {}
        self._term: Hashable = None  # Whose gradients are in `.grad`.
        self._open: dict[Hashable, Grads] = {}  # The other terms of the current batch.
        self.held: dict[Hashable, Grads] = {}  # The finished batches.
        self._placed: dict[int, tuple[Tensor, int]] = {}  # Zeros, and their untouched version.
        self._placement = placement
        self._passes: Counter[Hashable] = Counter()  # Of the current batch, by term.
        self._open_sums: dict[Hashable, Sums] = {}
        self._held_sums: dict[Hashable, Sums] = {}
        self.adopt(leaves)

    @property
    def has_sums(self) -> bool:
        return any(self._open_sums.values())

    def adopt(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self.leaves:
                self.leaves[id(leaf)] = leaf
                if leaf.grad is not None:
                    self._earlier[id(leaf)], leaf.grad = leaf.grad, None

    def disown(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            self.leaves.pop(id(leaf), None)

    def place(self, keys: list[int]) -> None:
        """Allocates gradients side by side. Born in backward, they would lie among activations,
        and keep the memory around them from being used for anything larger."""
        leaves = {key: self.leaves[key] for key in keys if key in self.leaves}
        zeros = {
            key: torch.empty_like(leaf, dtype=getattr(leaf, "grad_dtype", None))
            for key, leaf in leaves.items()
        }
        if zeros:
            torch._foreach_zero_(list(zeros.values()))
        self._placed = {key: (grad, grad._version) for key, grad in zeros.items()}
        self._put(zeros)

    def drop_unused(self) -> None:
        """Puts None back where no backward pass has added to what `place` put."""
        if not self._placed:
            return
        idle, self._placed = self._untouched(), {}
        # A fused kernel may have added to one without moving its version.
        for key, written in zip(idle, as_floats([z.any() for z in idle.values()]), strict=True):
            if not written:
                self.leaves[key].grad = None

    def select(self, term: Hashable) -> None:
        """Makes the next backward pass add to the gradients of `term`."""
        if self._placed and self._term is None:
            self._term = term  # The first term gets what was placed.
        elif term != self._term:
            if grads := self._take():
                self._open[self._term] = grads
            self._put(self._open.pop(term, {}))
            self._term = term

    def count_pass(self, expected: int) -> None:
        """Follows a backward pass, of which a term is `expected` to get so many in this batch."""
        sums = self._sums_in(self._open_sums, self._term)
        sums.additions += 1
        self._passes[self._term] += 1
        if sums.additions >= FOLD_EVERY and self._passes[self._term] != expected:
            untouched = self._untouched()  # Zeroing these would make them look used.
            sums.fold({key: grad for key, grad in self._current().items() if key not in untouched})

    def complete(self) -> None:
        """Ends a batch's passes: its gradients are whole again, and in their own type."""
        self.scale(1.0)
        while self._open_sums:
            term, sums = self._open_sums.popitem()
            sums.unfold(self._open.get(term, {}))

    def fold_held(self) -> None:
        """Comes before a batch, while the memory for its gradients is free."""
        on_device = [sums for sums in self._held_sums.values() if sums.is_on_device]
        if on_device and (placement := self._placement):
            placement.took_device = placement.fits_on_device(0, placement.rise)
            for sums in () if placement.took_device else on_device:
                sums.offload()
        for term, sums in self._held_sums.items():
            if sums.additions >= FOLD_EVERY:
                sums.fold(self.held[term])

    def commit_batch(self) -> None:
        """Puts the current batch's gradients where a later retry cannot touch them."""
        self.select(None)
        while self._open:
            term, grads = self._open.popitem()
            _add(self.held.setdefault(term, {}), grads)
            # A batch brings its own rounding along, but folding it alone would gain nothing.
            additions = min(self._passes[term], FOLD_EVERY // 2)
            self._sums_in(self._held_sums, term).additions += additions
        self._passes.clear()

    def drop_batch(self) -> None:
        self._placed.clear()
        self._take()
        self._open.clear()
        self._open_sums.clear()
        self._passes.clear()
        self._term = None

    def drop_held(self) -> None:
        self.held.clear()
        self._held_sums.clear()

    def scale(self, factor: Number) -> None:
        self.drop_unused()
        if not is_one(factor):
            _multiply(list(self._current().values()), factor)
        if sums := self._open_sums.pop(self._term, None):
            grads = self._current()
            sums.unfold(grads, factor)
            self._put(grads)

    @contextlib.contextmanager
    def copying_new(self) -> Iterator[None]:
        """Copies the gradients that are born inside, which a CUDA graph's next run overwrites."""
        unborn = [leaf for leaf in self.leaves.values() if leaf.grad is None]
        yield
        for leaf in unborn:
            if leaf.grad is not None:
                leaf.grad = leaf.grad.clone()

    def merge(self, factors: Mapping[Hashable, Number]) -> None:
        """Puts the weighted sum of the kept terms in `.grad`."""
        total: Grads = {}
        total_sums = self._sums_in({}, None)
        while self.held:
            term, grads = self.held.popitem()
            _multiply(list(grads.values()), factors.get(term, 0.0))
            self._held_sums.pop(term).unfold(grads, factors.get(term, 0.0))
            _add(total, grads)
            del grads  # Its memory is the fold's scratch space.
            total_sums.additions += 1
            if total_sums.additions >= FOLD_EVERY and self.held:
                total_sums.fold(total)
        total_sums.unfold(total)
        self._put(total)

    def commit(self) -> None:
        if self._earlier:
            _add(self._earlier, self._take())
            self._put(self._earlier)

    def roll_back(self) -> None:
        self.drop_batch()
        self.drop_held()
        self._put(self._earlier)

    def _sums_in(self, table: dict[Hashable, Sums], term: Hashable) -> Sums:
        if term not in table:
            table[term] = Sums(self._placement)
        return table[term]

    def _current(self) -> Grads:
        return {key: grad for key, leaf in self.leaves.items() if (grad := leaf.grad) is not None}

    def _untouched(self) -> Grads:
        return {
            key: zeros
            for key, (zeros, version) in self._placed.items()
            if self.leaves[key].grad is zeros and zeros._version == version
        }

    def _take(self) -> Grads:
        self.drop_unused()
        grads = {}
        for key, leaf in self.leaves.items():
            if leaf.grad is not None:
                grads[key], leaf.grad = leaf.grad, None
        return grads

    def _put(self, grads: Grads) -> None:
        for key, grad in grads.items():
            self.leaves[key].grad = grad


def _add(total: Grads, grads: Grads) -> None:
    """All or nothing: whatever allocates is done before anything is changed."""
    # Only sums of two dense tensors are made in place without allocating.
    sparse = [
        k for k, grad in grads.items() if k in total and (grad.is_sparse or total[k].is_sparse)
    ]
    sums = outlasting_oom(lambda: {key: _sum(total[key], grads[key]) for key in sparse})
    for key, grad in grads.items():
        if key in sums or key not in total:
            total[key] = sums.get(key, grad)
        else:
            total[key].add_(grad)


def _sum(first: Tensor, second: Tensor) -> Tensor:
    return second + first if first.is_sparse else first + second


def _multiply(grads: list[Tensor], factor: Number) -> None:
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for grad in grads:
        dense = grad._values() if grad.is_sparse else local_part(grad)
        groups.setdefault((dense.device, dense.dtype), []).append(dense)
    for (device, dtype), group in groups.items():
        own = outlasting_oom(partial(_factor_for, factor, device, dtype))
        if isinstance(own, Tensor) and own.dtype is not dtype:
            for dense in group:  # A card would round a factor without dimensions to half.
                dense.mul_(own.expand_as(dense))
        else:
            torch._foreach_mul_(group, own)


def _factor_for(factor: Number, device: torch.device, dtype: torch.dtype) -> Any:
    # The fused kernel wants the gradients' dtype, but half would round the factor.
    wide = torch.promote_types(dtype, torch.float32)
    if isinstance(factor, Tensor):
        return factor.to(device, wide)
    return factor if wide is dtype else torch.full((), factor, dtype=wide, device=device)

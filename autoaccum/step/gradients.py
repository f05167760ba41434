"""Keeps a step's gradients apart from the earlier ones until the step has succeeded."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import local_part
from autoaccum.step.numbers import Number, as_floats, is_one

_Grads = dict[int, Tensor]  # By the id of the leaf.


class Gradients:
    """A stream of batches keeps one set of gradients per loss term, since each is divided by a
    count that is known only at the end."""

    def __init__(self, leaves: Iterable[Tensor]) -> None:
        self.leaves: dict[int, Tensor] = {}
        self._earlier: _Grads = {}
        self._term: Hashable = None  # Whose gradients are in `.grad`.
        self._open: dict[Hashable, _Grads] = {}  # The other terms of the current batch.
        self.held: dict[Hashable, _Grads] = {}  # The finished batches.
        self._placed: dict[int, tuple[Tensor, int]] = {}  # Zeros, and their untouched version.
        self.adopt(leaves)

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
        placed, self._placed = self._placed, {}
        idle = {
            key: zeros
            for key, (zeros, version) in placed.items()
            if self.leaves[key].grad is zeros and zeros._version == version
        }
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

    def keep_batch(self) -> None:
        """Puts the current batch's gradients where a later retry cannot touch them."""
        self.select(None)
        while self._open:
            term, grads = self._open.popitem()
            _add(self.held.setdefault(term, {}), grads)

    def discard_batch(self) -> None:
        self._placed.clear()
        self._take()
        self._open.clear()
        self._term = None

    def scale(self, factor: Number) -> None:
        self.drop_unused()
        if not is_one(factor):
            _multiply([g for leaf in self.leaves.values() if (g := leaf.grad) is not None], factor)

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
        total: _Grads = {}
        while self.held:
            term, grads = self.held.popitem()
            _multiply(list(grads.values()), factors.get(term, 0.0))
            _add(total, grads)
        self._put(total)

    def commit(self) -> None:
        if self._earlier:
            _add(self._earlier, self._take())
            self._put(self._earlier)

    def roll_back(self) -> None:
        self.discard_batch()
        self.held.clear()
        self._put(self._earlier)

    def _take(self) -> _Grads:
        self.drop_unused()
        grads = {}
        for key, leaf in self.leaves.items():
            if leaf.grad is not None:
                grads[key], leaf.grad = leaf.grad, None
        return grads

    def _put(self, grads: _Grads) -> None:
        for key, grad in grads.items():
            self.leaves[key].grad = grad


def _add(total: _Grads, grads: _Grads) -> None:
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
        torch._foreach_mul_(group, outlasting_oom(partial(_factor_for, factor, device, dtype)))


def _factor_for(factor: Number, device: torch.device, dtype: torch.dtype) -> Any:
    if not isinstance(factor, Tensor):
        return factor
    # The fused kernel wants the gradients' dtype, but half would round the factor.
    return factor.to(device, torch.promote_types(dtype, torch.float32))

"""Keeps a step's gradients apart from the earlier ones until the step has succeeded."""

from collections.abc import Hashable, Iterable, Mapping

import torch
from torch import Tensor

from autoaccum.memory.tracker import local_part
from autoaccum.step.numbers import Number, is_one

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

    def select(self, term: Hashable) -> None:
        """Makes the next backward pass add to the gradients of `term`."""
        if term != self._term:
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
        self._take()
        self._open.clear()

    def scale(self, factor: Number) -> None:
        if not is_one(factor):
            _multiply((g for leaf in self.leaves.values() if (g := leaf.grad) is not None), factor)

    def merge(self, factors: Mapping[Hashable, Number]) -> None:
        """Puts the weighted sum of the kept terms in `.grad`."""
        total: _Grads = {}
        while self.held:
            term, grads = self.held.popitem()
            _multiply(grads.values(), factors.get(term, 0.0))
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
        grads = {}
        for key, leaf in self.leaves.items():
            if leaf.grad is not None:
                grads[key], leaf.grad = leaf.grad, None
        return grads

    def _put(self, grads: _Grads) -> None:
        for key, grad in grads.items():
            self.leaves[key].grad = grad


def _add(total: _Grads, grads: _Grads) -> None:
    """In place, so that it cannot run out of memory halfway."""
    for key, grad in grads.items():
        if key not in total:
            total[key] = grad
        elif total[key].is_sparse and not grad.is_sparse:
            total[key] = grad.add_(total[key])
        else:
            total[key].add_(grad)


def _multiply(grads: Iterable[Tensor], factor: Number) -> None:
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for grad in grads:
        dense = grad._values() if grad.is_sparse else local_part(grad)
        groups.setdefault((dense.device, dense.dtype), []).append(dense)
    for (device, dtype), group in groups.items():
        if isinstance(factor, Tensor):
            # The fused kernel wants the gradients' dtype, but half would round the factor.
            exact = torch.promote_types(dtype, torch.float32)
            torch._foreach_mul_(group, factor.to(device, exact))
        else:
            torch._foreach_mul_(group, factor)

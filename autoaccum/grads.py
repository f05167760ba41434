"""Keeps a step's gradients apart from the earlier ones until the step has succeeded, and keeps
float32 sums beside bf16 and fp16 gradients, in which many small additions would be lost."""

import itertools
import logging
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autoaccum.loss.means import Number, read_at_once
from autoaccum.memory.budget import Budget
from autoaccum.memory.devices import available_ram
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import bytes_of, local_part, uncounted
from autoaccum.types import format_size

logger = logging.getLogger("autoaccum")

HOST = torch.device("cpu")  # Told by identity from the device of a model on the CPU.

_MARGIN = 2


class Placement:
    """Chooses where the sums live: on the device only if there is clearly room, since a fixed
    split is never retried."""

    def __init__(self, budget: Budget, ranks: int) -> None:
        self._budget, self._ranks, self._has_warned = budget, ranks, False
        self.rise: float | None = None  # What the running batch is expected to take.
        self.ran_out = False
        self.took_device = False  # Whether this attempt has run beside sums.

    def fits_on_device(self, size: int, rise: float | None) -> bool:
        if rise is None or self.ran_out:
            return False
        budget = self._budget
        return _MARGIN * (size + rise) <= (budget.memory.usable() or 0) - budget.for_optimizers(
            budget.device
        )

    def choose(self, size: int) -> torch.device | None:
        """The place for `size` bytes, after a backward pass. None if there is none."""
        budget, rise = self._budget, self.rise
        peak, allocated = budget.memory.usage()
        if rise is None and peak is not None and allocated is not None:
            rise = peak - allocated  # No pass so far has taken more.
        if self.fits_on_device(size, rise):
            self.took_device = True
            return budget.device
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", self._ranks))
        if _MARGIN * size * neighbours <= available_ram():
            return HOST
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Neither the device nor the host has %s to spare for float32 sums, so gradients "
                "add up in half precision. Use fewer micro-batches, or free some memory.",
                format_size(size),
            )
        return None


Grads = dict[int, Tensor]  # By the id of the leaf.

# The same on the device and on the host, so that no bit of the result depends on the free memory.
FOLD_EVERY = 8

_HALF = (torch.bfloat16, torch.float16)
_LARGEST_BLOCK = 2**22  # Elements. Pinned memory comes in powers of two.


class Sums:
    """What has been moved out of one set of gradients. The set's value is the two together.

    Sums on the host are still added up on the device, a block at a time, so nobody waits.
    """

    def __init__(self, placement: Placement | None) -> None:
        self.additions = 0  # To the gradients, since the last fold.
        self._placement = placement
        self._dense: dict[tuple[int, int], Tensor] = {}  # By leaf and block.
        self._sparse: Grads = {}
        self._home: torch.device | None = None
        self._block = 0

    def __bool__(self) -> bool:
        return bool(self._dense or self._sparse)

    @property
    def is_on_device(self) -> bool:
        return self._home is not None and self._home is not HOST

    def fold(self, grads: Grads) -> None:
        """Moves the half-precision `grads` into the sums. If it raises, nothing is lost."""
        halves = {key: local_part(grad) for key, grad in grads.items() if grad.dtype in _HALF}
        dense = {key: grad for key, grad in halves.items() if grad.layout is torch.strided}
        for key in (key for key, grad in halves.items() if grad.is_sparse):
            self._fold_sparse(key, halves[key])
        if dense and self._home is None and self._placement:
            self._home = self._placement.choose(2 * bytes_of(dense.values()))
            # In float32, no more bytes than a backward pass needs for one new gradient.
            largest = max(grad.numel() for grad in dense.values())
            self._block = min(max(largest // 2, 1), _LARGEST_BLOCK)
        if dense and self._home is not None:
            for place, block, staging in self._blocks(dense):
                self._fold_block(place, block, staging)
        self.additions = 0

    def unfold(self, grads: Grads, factor: Number = 1.0) -> None:
        """Adds the sums, times `factor`, back to `grads`, and ends them."""
        folded = {key for key, _ in self._dense} & grads.keys()
        for place, block, staging in self._blocks({key: local_part(grads[key]) for key in folded}):
            if (total := self._dense.pop(place, None)) is not None:
                total = total if self._is_beside(total, block) else _copy(total, staging)
                if isinstance(factor, Tensor) or factor != 1:
                    total.mul_(outlasting_oom(partial(_on, block.device, factor)))
                block.add_(total)
        for key in self._sparse.keys() & grads.keys():
            grads[key] = outlasting_oom(partial(_rejoined, self._sparse[key], factor, grads[key]))
        self._dense, self._sparse, self._home = {}, {}, None

    def offload(self) -> None:
        for place, total in self._dense.items():
            self._dense[place] = _copy(total, _empty_on_host(total))
        self._home = HOST

    def _is_beside(self, total: Tensor, block: Tensor) -> bool:
        return self.is_on_device and total.device == block.device

    def _blocks(self, grads: Grads) -> Iterator[tuple[tuple[int, int], Tensor, Tensor]]:
        """Views that cover `grads`, each with float32 scratch space of its shape beside it."""
        scratch = {
            device: outlasting_oom(partial(_empty, (self._block,), device))
            for device in {grad.device for grad in grads.values()}
        }
        for key, grad in grads.items():
            for index, block in enumerate(_cut(grad.detach(), self._block)):
                yield (key, index), block, scratch[grad.device][: block.numel()].view(block.shape)

    def _fold_block(self, place: tuple[int, int], block: Tensor, staging: Tensor) -> None:
        total = self._dense.get(place)
        if total is None:
            self._dense[place] = _copy(staging.copy_(block), self._allocate(block))
        elif self._is_beside(total, block):
            total.add_(block)
        else:
            _copy(_copy(total, staging).add_(block), total)
        block.zero_()  # Not None: a new gradient would be born among the activations.

    def _allocate(self, block: Tensor) -> Tensor:
        on_host = partial(_empty_on_host, block)
        if self.is_on_device and block.device == self._home:
            return outlasting_oom(partial(_empty, block.shape, block.device), on_host)
        return on_host()

    def _fold_sparse(self, key: int, grad: Tensor) -> None:
        def added() -> Tensor:
            with uncounted():
                rows = grad.detach().cpu().float()
                return (self._sparse[key] + rows if key in self._sparse else rows).coalesce()

        self._sparse[key] = outlasting_oom(added)
        grad.zero_()


def _cut(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """Views of at most `most` elements, which depend on the shape alone and not on the strides."""
    if tensor.numel() <= most:
        return iter([tensor])
    if rows := most // (tensor.numel() // len(tensor)):
        return iter(tensor.split(rows))
    return itertools.chain.from_iterable(_cut(row, most) for row in tensor.unbind())


def _copy(source: Tensor, target: Tensor) -> Tensor:
    return target.copy_(source, non_blocking=source.is_cuda or target.is_cuda)


def _on(device: torch.device, factor: Number) -> Number:
    return factor.to(device) if isinstance(factor, Tensor) else factor


def _empty(shape: tuple[int, ...], device: torch.device, pinned: bool = False) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=device, pin_memory=pinned)


def _empty_on_host(like: Tensor) -> Tensor:
    pageable = partial(_empty, like.shape, HOST)
    with uncounted():
        return outlasting_oom(partial(pageable, pinned=like.is_cuda), pageable)


def _rejoined(total: Tensor, factor: Number, grad: Tensor) -> Tensor:
    with uncounted():
        total = total * float(factor)
        if grad.is_sparse:
            total = (total + grad.cpu().float()).coalesce()
        total = total.to(grad.dtype)
    total = total.to(grad.device)
    return total if grad.is_sparse else grad.add_(total)


class GradStash:
    """Sets the leaves' earlier gradients aside, so that `.grad` holds those of the attempt alone.

    A stream has a set of gradients for each sum of its loss, since their slopes are known only at
    its end. `set_aside` files the attempt's gradients, and `hold` keeps them from later retries.
    """

    def __init__(self, leaves: Iterable[Tensor], placement: Placement | None = None) -> None:
        self.leaves: dict[int, Tensor] = {}
        self.held: dict[Hashable, tuple[Grads, Sums]] = {}
        self._earlier: Grads = {}
        self._aside: dict[Hashable, tuple[Grads, int]] = {}  # Each with its backward passes.
        self._placed: dict[int, tuple[Tensor, int]] = {}  # Zeros, and their untouched version.
        self._placement = placement
        self._sums: Sums | None = None
        self._passes = 0
        self.adopt(leaves)

    def adopt(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if leaf.requires_grad and id(leaf) not in self.leaves:
                self.leaves[id(leaf)] = leaf
                if leaf.grad is not None:
                    self._earlier[id(leaf)], leaf.grad = leaf.grad, None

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

    def after_pass(self, to_copy: list[Tensor], more_follow: bool) -> None:
        """Comes after each backward pass, with the leaves whose gradients have to be copied."""
        for leaf in to_copy:
            if leaf.grad is not None:
                leaf.grad = leaf.grad.clone()
        self._passes += 1
        if more_follow and self._passes % FOLD_EVERY == 0:
            if self._sums is None:
                self._sums = Sums(self._placement)
            untouched = self._untouched()  # Zeroing these would make them look used.
            self._sums.fold({k: grad for k, grad in self._current().items() if k not in untouched})

    def scale(self, factor: Number) -> None:
        """Afterwards `.grad` holds all of the attempt's gradients, with none in the sums."""
        if self._placed:
            self._drop_unused()
        if isinstance(factor, Tensor) or factor != 1:
            _multiply(list(self._current().values()), factor)
        if self._sums:
            grads = self._current()
            self._sums.unfold(grads, factor)
            self._put(grads)

    def complete(self) -> None:
        """Ends an attempt's passes."""
        if self._placed or self._sums is not None:
            self.scale(1.0)

    def drop_attempt(self) -> None:
        self._placed, self._aside, self._sums, self._passes = {}, {}, None, 0
        self._take()

    def commit(self) -> None:
        """Adds the earlier gradients back, and lets go of the leaves."""
        if self._earlier:
            _add(self._earlier, self._take())
            self._put(self._earlier)
        self.leaves, self._earlier = {}, {}

    def roll_back(self) -> None:
        self.drop_attempt()
        self.held.clear()
        self._put(self._earlier)
        self.leaves, self._earlier = {}, {}

    # For a stream.

    def set_aside(self, name: Hashable) -> None:
        self.complete()
        self._aside[name], self._passes = (self._take(), self._passes), 0

    def hold(self) -> None:
        while self._aside:
            name, (grads, passes) = self._aside.popitem()
            total, sums = self.held.setdefault(name, ({}, Sums(self._placement)))
            _add(total, grads)
            # A batch brings its own rounding along, but folding it alone would gain nothing.
            sums.additions += min(passes, FOLD_EVERY // 2)

    def fold_held(self) -> None:
        """Comes before a batch, while the memory for its gradients is free."""
        on_device = [sums for _, sums in self.held.values() if sums.is_on_device]
        if on_device and (placement := self._placement):
            placement.took_device = placement.fits_on_device(0, placement.rise)
            for sums in () if placement.took_device else on_device:
                sums.offload()
        for grads, sums in self.held.values():
            if sums.additions >= FOLD_EVERY:
                sums.fold(grads)

    def merge(self, factors: Mapping[Any, Number]) -> None:
        """Puts the weighted sum of the held sets in `.grad`."""
        total: Grads = {}
        total_sums = Sums(self._placement)
        while self.held:
            name, (grads, sums) = self.held.popitem()
            _multiply(list(grads.values()), factors[name])
            sums.unfold(grads, factors[name])
            _add(total, grads)
            del grads  # Its memory is the fold's scratch space.
            total_sums.additions += 1
            if total_sums.additions >= FOLD_EVERY and self.held:
                total_sums.fold(total)
        total_sums.unfold(total)
        self._put(total)

    def _drop_unused(self) -> None:
        """Puts None back where no backward pass has added to what `place` put."""
        idle, self._placed = self._untouched(), {}
        if idle:  # A fused kernel may have added to one without moving its version.
            written = read_at_once([zeros.any() for zeros in idle.values()]).tolist()
            for key, is_written in zip(idle, written, strict=True):
                if not is_written:
                    self.leaves[key].grad = None

    def _current(self) -> Grads:
        return {key: grad for key, leaf in self.leaves.items() if (grad := leaf.grad) is not None}

    def _untouched(self) -> Grads:
        return {
            key: zeros
            for key, (zeros, version) in self._placed.items()
            if self.leaves[key].grad is zeros and zeros._version == version
        }

    def _take(self) -> Grads:
        grads = self._current()
        for key in grads:
            self.leaves[key].grad = None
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

"""Float32 sums beside bf16 and fp16 gradients, in which many small additions would be lost."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from autoaccum.counts import Number, is_one
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import bytes_of, local_part, uncounted
from autoaccum.rollback.placement import HOST, Placement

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
                if not is_one(factor):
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

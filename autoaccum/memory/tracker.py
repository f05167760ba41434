"""Counts the bytes of live tensors: the probe's meter, and the memory limit on the CPU."""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _python_dispatch

from autoaccum._torch import DispatchMode, dispatch_modes
from autoaccum.types import format_size

_CPU = torch.device("cpu")
_ITEM = torch.ops.aten._local_scalar_dense.default


class Moment(NamedTuple):
    operator: Any
    in_forward: bool
    live: int


class _Block(weakref.ref):
    __slots__ = ("key", "nbytes")
    key: int
    nbytes: int


def local_part(tensor: Tensor) -> Tensor:
    """The part of a sharded tensor that this rank holds; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(local_part(tensor).numel() * tensor.element_size() for tensor in tensors)


@functools.cache
def _allocates(operator: Any) -> bool:
    # A view may be of a data set on the host, which is no part of the step's memory.
    return not operator.namespace.startswith("c10d") and any(
        result.alias_info is None for result in operator._schema.returns
    )


class Tracker(DispatchMode):
    """While active, counts each new storage until it dies, and raises past `limit`.

    It sees the results of operators, not the scratch space inside a kernel.
    """

    def __init__(self, device: torch.device = _CPU, limit: float = math.inf) -> None:
        super().__init__()
        self.limit = limit
        self.live = 0
        self.peak = 0
        self.timeline: list[Moment] | None = None
        self._device = device
        self._blocks: dict[int, _Block] = {}

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Counts tensors that were made elsewhere, such as weights."""
        for tensor in tensors:
            self._count(local_part(tensor))
        self.peak = max(self.peak, self.live)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(
            kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types
        ):
            return NotImplemented  # The subclass comes back here with plain tensors.
        if func is _ITEM and not isinstance(args[0], Tensor):
            return args[0]  # A Python number that autograd saved arrives here as itself.
        result = func(*args, **kwargs) if kwargs else func(*args)
        if isinstance(func, torch._ops.OpOverload) and _allocates(func):
            before = self.live
            for item in result if isinstance(result, (tuple, list)) else (result,):
                if type(item) is Tensor:
                    self._count(item)
            if self.live > self.limit and self.live > before:
                raise torch.OutOfMemoryError(
                    f"CPU out of memory. Tried to allocate {format_size(self.live - before)} with "
                    f"{format_size(before)} in use and a memory limit of {format_size(self.limit)}."
                )
            if self.live > self.peak:
                self.peak = self.live
            if self.timeline is not None:
                self.timeline.append(Moment(func, torch.is_grad_enabled(), self.live))
        return result

    def _count(self, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided or tensor.device != self._device:
            return
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._blocks:
            block = self._blocks[key] = _Block(storage, self._release)
            block.key, block.nbytes = key, storage.nbytes()
            self.live += block.nbytes

    def _release(self, block: _Block) -> None:
        self.live -= self._blocks.pop(block.key).nbytes


def active_trackers() -> list[Tracker]:
    return [mode for mode in dispatch_modes() if isinstance(mode, Tracker)]


def uncounted() -> contextlib.AbstractContextManager[Any]:
    """Hides from the trackers what would live on the host if the device were a GPU.

    Lazy rows do not see it either, so it is real.
    """
    if any(isinstance(mode, DispatchMode) for mode in dispatch_modes()):
        return _python_dispatch._disable_current_modes()
    return contextlib.nullcontext()

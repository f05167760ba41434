"""Moves the activations that backward will need from a GPU to pinned memory on the host."""

import contextlib
import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

from autoaccum.layers.recompute import on_device

_SMALLEST = 2**14  # Bytes. A loss's counts are read from its graph, and stay.


class Offload:
    """Up to `room` bytes at a time. The rest stays on the device."""

    def __init__(self, room: float) -> None:
        self._room = room
        self._copies = WeakIdKeyDictionary()  # Two layers often save one tensor.

    def saving(self) -> contextlib.AbstractContextManager[None]:
        return saved_tensors_hooks(self.keep, lambda give_back: give_back())

    def keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        is_plain = (
            type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        )
        is_weight = isinstance(tensor._base, nn.Parameter)
        if not (is_plain and tensor.is_cuda) or is_weight or 0 in tensor.stride():
            return on_device(tensor)
        version, known = self._copies.get(tensor, (None, None))
        if (copy := known() if version == tensor._version else None) is None:
            pinned = 1 << (tensor.nbytes - 1).bit_length()  # It comes in powers of two.
            if not _SMALLEST <= pinned <= self._room:
                return on_device(tensor)
            copy = torch.empty_like(tensor, device="cpu", pin_memory=True)
            copy.copy_(tensor.detach(), non_blocking=True)
            self._room -= pinned
            weakref.finalize(copy, self._release, pinned)
            self._copies[tensor] = tensor._version, weakref.ref(copy)
        return partial(copy.to, tensor.device, non_blocking=True)

    def _release(self, size: int) -> None:
        self._room += size

"""Saves and restores module buffers, copying on the device only those that may change.

Small buffers and running statistics are always copied. A large one may be a quantised weight, so
it is copied only once it has been seen to change: by its version, or, since a write through `.data`
leaves that alone, by a comparison with a copy on the host, made now and then.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from autoaccum.errors import SplitWarning
from autoaccum.memory import host
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import bytes_of, uncounted
from autoaccum.step.containers import on_host

_SMALL = 4096  # Elements.
_SHARE_OF_HOST = 1 / 8  # Of its free RAM, for a comparison. Every rank takes its own.
_THINNING = 8  # Comparisons are made in batch 1, 8, 64 and so on.
_LONGEST_ASSUMED = 64  # Batches, where passes are rolled back as a matter of course.


class _Key(NamedTuple):
    module: nn.Module
    name: str
    training: bool


class Changes:
    """What is known about the large buffers of one model."""

    def __init__(self) -> None:
        self.changing: set[_Key] = set()
        self.compared: set[_Key] = set()  # Found constant in the latest round of comparisons.
        self.assumed: set[_Key] = set()  # Taken to be constant in a rollback since then.
        self.lost: list[_Key] = []  # Changed by a pass that could not be rolled back.
        self._batches, self._next_round = 0, _THINNING

    def count_batch(self) -> None:
        self._batches += 1
        if self._batches == self._next_round:
            self._next_round *= _THINNING
            self.compared.clear()
        elif self._batches % _LONGEST_ASSUMED == 0:
            self.compared -= self.assumed

    def warn_of_losses(self) -> None:
        lost, self.lost = dict.fromkeys(self.lost), []
        for module, name, _ in lost:
            warnings.warn(
                f"The buffer `{name}` of {type(module).__name__} had been constant, so it was not "
                "saved, and a pass that was run again may have changed it twice. From now on it is "
                "rolled back. To have that from the start, assign a new tensor to it instead of "
                "writing in place.",
                SplitWarning,
                stacklevel=2,
            )


class _Uncopied:
    """A large buffer that has not been seen to change."""

    def __init__(self, key: _Key, buffer: Tensor) -> None:
        self.key, self.buffer = key, buffer
        self.original = buffer.detach()  # Outlives `buffer.data = other`.
        self.version = buffer._version
        self.copy: Tensor | None = None

    @property
    def was_written(self) -> bool:
        return self.buffer._version != self.version

    @property
    def was_repointed(self) -> bool:
        return self.buffer.data_ptr() != self.original.data_ptr()

    def has_changed(self) -> bool:
        if self.was_written or self.was_repointed:
            return True
        if self.copy is None:
            return False
        with uncounted():
            return not torch.equal(_as_bytes(self.original), _as_bytes(self.copy))


def _as_bytes(tensor: Tensor) -> Tensor:
    """For comparing, since NaN differs from itself."""
    return tensor.cpu().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


class _Slots:
    """Which tensors a module's buffers are, since it may replace one instead of writing to it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.buffers, self._attributes = dict(module._buffers), dict(vars(module))

    def restore(self) -> None:
        buffers, attributes = self.module._buffers, vars(self.module)
        if list(map(id, buffers.values())) == list(map(id, self.buffers.values())):
            return
        buffers.clear()
        buffers.update(self.buffers)
        # A replaced buffer is often a cache, and an attribute beside it says how long it is.
        for name in (attributes.keys() | self._attributes.keys()) - {"forward"}:
            if name in self._attributes:
                attributes[name] = self._attributes[name]
            else:
                del attributes[name]


class SavedBuffers:
    def __init__(self, modules: list[nn.Module], changes: Changes) -> None:
        self._changes = changes
        self._slots = [_Slots(module) for module in modules if module._buffers]
        self._copied: list[Tensor] = []
        self._uncopied: list[_Uncopied] = []
        self._copies: list[Tensor] = []
        if not self._slots:
            return
        for slots in self._slots:
            module = slots.module
            for name, buffer in slots.buffers.items():
                if buffer is None:
                    continue
                always = buffer.numel() <= _SMALL or isinstance(module, _NormBase)
                key = None if always else _Key(module, name, module.training)
                if key is None or key in changes.changing:
                    self._copied.append(buffer)
                elif _is_writable(buffer):
                    self._uncopied.append(_Uncopied(key, buffer))
        self._copies = outlasting_oom(lambda: _copies(self._copied), lambda: on_host(self._copied))
        self._copy_to_host([b for b in self._uncopied if b.key not in changes.compared])

    def watch(self) -> None:
        """Makes sure of the large buffers, since more rollbacks are likely to follow."""
        self._copy_to_host([large for large in self._uncopied if large.copy is None])

    def review(self) -> None:
        """Learns from a complete pass which large buffers change."""
        changes = self._changes
        for large in self._uncopied:
            key = large.key
            if large.has_changed():
                self._note_change(large)
            elif large.copy is not None:
                changes.compared.add(key)
                changes.assumed.discard(key)
                large.copy = None

    def restore(self) -> None:
        for slots in self._slots:
            slots.restore()
        for large in self._uncopied:
            if large.has_changed():
                self._note_change(large)
                if large.copy is None:
                    self._changes.lost.append(large.key)
                large.version = large.buffer._version
            elif large.copy is None:
                self._changes.assumed.add(large.key)
            if large.was_repointed:
                large.buffer.data = large.original
        for buffer, copy in self._saved():
            if buffer.shape != copy.shape:
                buffer.data = copy.to(buffer.device, copy=True)
            elif _is_writable(buffer):
                buffer.data.copy_(copy)  # Through `.data`, to keep other graphs valid.

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Inside, the modules work on copies of what was saved."""
        now = [_Slots(slots.module) for slots in self._slots]
        copies = {id(buffer): copy.to(buffer.device, copy=True) for buffer, copy in self._saved()}
        try:
            for slots in self._slots:
                slots.restore()
                slots.module._buffers.update(
                    {name: copies.get(id(buffer), buffer) for name, buffer in slots.buffers.items()}
                )
            yield
        finally:
            for slots in now:
                slots.restore()

    def _saved(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield from zip(self._copied, self._copies, strict=True)
        for large in self._uncopied:
            if large.copy is not None and large.key in self._changes.changing:
                yield large.buffer, large.copy

    def _note_change(self, large: _Uncopied) -> None:
        changes, key = self._changes, large.key
        changes.changing.add(key)
        if large.copy is None and not large.was_written:
            large.copy = large.original
        elif key in changes.assumed and not (large.was_written or large.was_repointed):
            changes.assumed.remove(key)
            changes.lost.append(key)

    def _copy_to_host(self, wanted: list[_Uncopied]) -> None:
        room = host.available_ram() * _SHARE_OF_HOST if wanted else 0
        for large in sorted(wanted, key=lambda large: large.buffer.numel()):
            buffer = large.buffer
            room -= bytes_of([buffer])
            if room >= 0 and type(buffer) is Tensor and not (buffer.is_meta or buffer.is_quantized):
                large.copy = on_host(buffer)
            else:
                self._changes.compared.add(large.key)  # Its version will have to do.


@torch.no_grad()
def _copies(tensors: list[Tensor]) -> list[Tensor]:
    """Copies with one call, and on a GPU one kernel, per dtype."""
    groups: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        batchable = type(tensor) is Tensor and tensor.layout is torch.strided
        groups.setdefault(tensor.dtype if batchable else None, []).append(tensor)
    copies: dict[int, Tensor] = {}
    for dtype, group in groups.items():
        if dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64):
            copies.update(zip(map(id, group), torch._foreach_mul(group, 1), strict=True))
        else:
            copies.update((id(tensor), tensor.clone()) for tensor in group)
    return [copies[id(tensor)] for tensor in tensors]


def _is_writable(buffer: Tensor) -> bool:
    if buffer.is_inference() or buffer.layout is not torch.strided:
        return False
    return 0 not in buffer.stride() or buffer.numel() == 1  # An expanded one is not.

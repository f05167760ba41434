"""Saves and restores the values of the tensors that a forward pass may change in place.

Small buffers and running statistics are always copied. A large buffer may be a quantised weight, so
it is copied only once it has been seen to change: by its version, or, since a write through `.data`
leaves that alone, by a comparison with a copy on the host, made now and then. Tensors in plain
attributes count as large buffers. So do frozen parameters, but since a backbone has hundreds, they
are passed over between comparisons.
"""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from autoaccum._torch import is_torchs_own, replays_cuda_graphs
from autoaccum.batch.containers import on_host
from autoaccum.memory.devices import available_ram
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import bytes_of, uncounted
from autoaccum.rollback.attributes import SavedAttributes, is_sharded
from autoaccum.types import SplitWarning

_SMALL = 4096  # Elements.
_SHARE_OF_HOST = 1 / 8  # Of its free RAM, for a comparison. Every rank takes its own.
_THINNING = 8  # Comparisons are made in batch 1, 8, 64 and so on.
_LONGEST_ASSUMED = 64  # Batches, where passes are rolled back as a matter of course.
_MOST_FROZEN = 2**28  # Bytes of frozen parameters in a comparison.
_FROZEN = ""  # In place of a name: all the frozen parameters in and below a module.

_Key = tuple[weakref.ref[nn.Module], str, bool]  # A module, a name, and whether it is training.


def _key(module: nn.Module, name: str) -> _Key:
    return weakref.ref(module), name, module.training


class Changes:
    """What is known about the large buffers of one model."""

    def __init__(self) -> None:
        self.changing: set[_Key] = set()
        self.compared: set[_Key] = set()  # Found constant in the latest round of comparisons.
        self.assumed: set[_Key] = set()  # Taken to be constant in a rollback since then.
        self.lost: list[_Key] = []  # Changed by a pass that could not be rolled back.
        self.room_for_frozen = _MOST_FROZEN  # What is left of it in this batch.
        self._batches, self._next_round = 0, _THINNING

    def count_batch(self) -> None:
        self._batches += 1
        self.room_for_frozen = _MOST_FROZEN
        if self._batches == self._next_round:
            self._next_round *= _THINNING
            self.compared.clear()
        elif self._batches % _LONGEST_ASSUMED == 0:
            self.compared -= self.assumed
            for keys in (self.changing, self.compared, self.assumed):
                keys -= {key for key in keys if key[0]() is None}

    def warn_of_losses(self) -> None:
        lost, self.lost = dict.fromkeys(self.lost), []
        for module, name, _ in lost:
            warnings.warn(
                f"The buffer `{name}` of {type(module()).__name__} had been constant, so it was "
                "not saved, and a pass that was run again may have changed it twice. From now on "
                "it is rolled back. To have that from the start, assign a new tensor to it instead "
                "of writing in place.",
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

    def rank(self) -> tuple[bool, int]:
        """The likeliest to change come first: a codebook before the layers of a backbone."""
        module: Any = self.key[0]()
        is_layer = is_torchs_own(module) and not isinstance(module, nn.Embedding)
        return is_layer and type(self.buffer) is nn.Parameter, self.buffer.numel()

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


class SavedBuffers:
    def __init__(self, modules: list[nn.Module], changes: Changes) -> None:
        self._changes = changes
        self.attributes = SavedAttributes(modules)
        self._copied: list[Tensor] = []
        self._uncopied: list[_Uncopied] = []
        self._copies: list[Tensor] = []
        self._root = _key(modules[0], _FROZEN)
        self._has_frozen = self._root not in changes.compared
        self.was_restored = False
        self._later: weakref.WeakKeyDictionary[nn.Module, SavedBuffers] | None = None
        for module in modules:
            for name, buffer in module._buffers.items():
                if buffer is None:
                    continue
                if buffer.numel() <= _SMALL or isinstance(module, _NormBase):
                    self._copied.append(buffer)
                else:
                    self._add(_key(module, name), buffer)
        for ref, name, tensor in self.attributes.tensors:
            if _may_be_state(tensor):
                self._add((ref, name, self._root[2]), tensor)
        if self._has_frozen or changes.changing:
            holders = {key[0] for key in changes.changing}
            due = [m for m in modules if self._has_frozen or weakref.ref(m) in holders]
            for key, tensor in _frozen(due):
                self._add(key, tensor)
        if self._uncopied:
            self._copy_to_host([b for b in self._uncopied if b.key not in changes.compared])
        if copied := self._copied:
            self._copies = outlasting_oom(lambda: _copies(copied), lambda: on_host(copied))

    def include(self, modules: list[nn.Module], saved: "SavedBuffers") -> None:
        """Adds modules that were met later, for as long as any of them lives."""
        self._later = self._later or weakref.WeakKeyDictionary()
        self._later.update(dict.fromkeys(modules, saved))

    def watch(self) -> None:
        """Makes sure of the large buffers, since more rollbacks are likely to follow."""
        waiting = (large for large in self._uncopied if large.copy is None)
        self._copy_to_host([large for large in waiting if type(large.buffer) is Tensor])
        self.watch_frozen()
        for later in self._included():
            later.watch()

    def watch_frozen(self) -> None:
        """Makes sure of the frozen parameters. Nothing may have run since they were restored."""
        if self._has_frozen:
            return
        self._has_frozen, held = True, {id(large.buffer) for large in self._uncopied}
        held.update(map(id, self._copied))
        added = [
            _Uncopied(key, p) for key, p in _frozen(self.attributes.modules) if id(p) not in held
        ]
        self._uncopied += added
        if self.was_restored:
            self._changes.assumed.update(large.key for large in added)
        self._copy_to_host(added)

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
        changes.compared.add(self._root)
        for later in self._included():
            later.review()

    def restore(self) -> None:
        for later in self._included():
            later.restore()
        self.was_restored = True
        self.attributes.restore()
        self._find_changes()
        for large in self._uncopied:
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
        self._find_changes()
        copies = {id(buffer): copy.to(buffer.device, copy=True) for buffer, copy in self._saved()}
        with self.attributes.revisited(copies), contextlib.ExitStack() as stack:
            for later in self._included():
                stack.enter_context(later.revisited())
            yield

    def _included(self) -> list["SavedBuffers"]:
        return list(dict.fromkeys(self._later.values()))[::-1] if self._later else []

    def _add(self, key: _Key, tensor: Tensor) -> None:
        if key in self._changes.changing:
            self._copied.append(tensor)
        elif _is_writable(tensor):
            self._uncopied.append(_Uncopied(key, tensor))

    def _find_changes(self) -> None:
        for large in self._uncopied:
            if large.has_changed():
                self._note_change(large)
                if large.copy is None:
                    self._changes.lost.append(large.key)
                large.version = large.buffer._version
            elif large.copy is None and type(large.buffer) is Tensor:
                self._changes.assumed.add(large.key)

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
        room = available_ram() * _SHARE_OF_HOST if wanted else 0
        for large in sorted(wanted, key=_Uncopied.rank):
            buffer = large.buffer
            room -= (size := bytes_of([buffer]))
            fits = room >= 0 and type(buffer) is Tensor
            if type(buffer) is nn.Parameter:
                self._changes.room_for_frozen -= size
                fits = min(room, self._changes.room_for_frozen) >= 0
            if fits and not (buffer.is_meta or buffer.is_quantized):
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


def _frozen(modules: list[nn.Module]) -> Iterator[tuple[_Key, Tensor]]:
    for module in modules:
        for name, tensor in () if is_sharded(module) else module._parameters.items():
            if type(tensor) is nn.Parameter and _may_be_state(tensor) and _is_writable(tensor):
                yield _key(module, name), tensor


def _may_be_state(tensor: Tensor) -> bool:
    """Not an activation that was put aside, whose memory a CUDA graph or `vmap` may have taken."""
    if tensor.requires_grad or tensor.is_nested or not torch._C._has_storage(tensor):
        return False
    return type(tensor) is nn.Parameter or not replays_cuda_graphs(tensor.device)


def _is_writable(buffer: Tensor) -> bool:
    if buffer.is_inference() or buffer.layout is not torch.strided:
        return False
    return 0 not in buffer.stride() or buffer.numel() == 1  # An expanded one is not.

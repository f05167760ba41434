"""Saves and restores the values of the tensors that a forward pass may change in place.

Small buffers and running statistics are always copied. A large buffer may be a quantised weight, so
it is copied only once it has been seen to change: by its version, or, since a write through `.data`
leaves that alone, by a comparison with a copy on the host, made now and then. Tensors in plain
attributes and NumPy arrays count as large buffers. So do frozen parameters, but since a backbone
has hundreds, they are passed over between comparisons. A write that a function mode sees coming is
always undone, also to a weight that is trained.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from autoaccum._torch import is_torchs_own, replays_cuda_graphs, storage_id
from autoaccum.batch.containers import on_host
from autoaccum.memory.devices import available_ram
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import bytes_of, uncounted
from autoaccum.rollback.attributes import SavedAttributes, is_sharded
from autoaccum.rollback.variables import Change, may_write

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
        self.has_long_state = False  # Whether an item of a long list or dict has been replaced.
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

    def require_no_losses(self) -> None:
        if self.lost:
            (module, name, _), self.lost = self.lost[0], []
            raise RuntimeError(
                f"`{name}` of {type(module()).__name__} had been constant, so it was not saved, "
                "and a pass that has to be run again has changed it in place. Assign a new tensor "
                "to it instead, or write to it outside the module's `forward`."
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
        return not _is_equal(self.original, self.copy)


def _as_bytes(tensor: Tensor) -> Tensor:
    """For comparing, since NaN differs from itself."""
    return tensor.cpu().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


def _is_equal(tensor: Tensor, copy: Tensor) -> bool:
    with uncounted():
        return torch.equal(_as_bytes(tensor.detach()), _as_bytes(copy))


class _Watched(NamedTuple):
    key: _Key
    tensor: Tensor
    version: int


class SavedBuffers:
    def __init__(
        self, modules: list[nn.Module], changes: Changes, roots: Mapping[str, Any] | None = None
    ) -> None:
        self._changes, modules = changes, list(modules)
        self._root = _key(modules[0], _FROZEN)
        self._has_frozen = self._root not in changes.compared
        copies_all = self._has_frozen or changes.has_long_state
        self.attributes = SavedAttributes(modules, roots, copies_all)
        self._watched: list[_Watched] = []  # Those whose changes are state.
        self._owners: dict[int, list[tuple[_Key, Tensor]]] | None = None  # By storage.
        self._written: dict[int, tuple[_Key, Tensor]] = {}
        self._copied: list[Tensor] = []
        self._uncopied: list[_Uncopied] = []
        self._copies: list[Tensor] = []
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
                if not isinstance(module, _NormBase) and name not in vectors_of(module):
                    self._watch(_key(module, name), buffer)
        for name, tensor, is_state in self.attributes.tensors:
            if _may_be_state(tensor):
                key = self._key_of(name)
                self._copied.append(tensor) if tensor.numel() <= _SMALL else self._add(key, tensor)
                if is_state:
                    self._watch(key, tensor)
        if self._has_frozen or changes.changing:
            holders = {key[0] for key in changes.changing}
            due = [m for m in modules if self._has_frozen or weakref.ref(m) in holders]
            for key, tensor in _parameters(due):
                if key in changes.changing or (self._has_frozen and _may_be_state(tensor)):
                    self._add(key, tensor)
                    self._watch(key, tensor)
        if self._uncopied:
            self._copy_to_host([b for b in self._uncopied if b.key not in changes.compared])
        if copied := self._copied:
            self._copies = outlasting_oom(lambda: _copies(copied), lambda: on_host(copied))

    def before_write(self, storage: int) -> None:
        """Saves what lies in that storage, if it has not been yet."""
        if self._owners is None:
            self._owners = {}
            variables = self.attributes.variables
            named = [*variables.tensors, *variables.tensors_in_long_containers()]
            pairs = [*_parameters(self.attributes.modules), *(own[:2] for own in self._watched)]
            pairs += [(self._key_of(name), t) for name, t in named if _is_lasting(t)]
            for key, tensor in pairs:
                self._owners.setdefault(storage_id(tensor), []).append((key, tensor))
        for key, tensor in self._owners.get(storage, ()):
            if id(tensor) in self._written:
                continue
            self._written[id(tensor)] = key, tensor
            self._changes.changing.add(key)
            if not any(tensor is own for own in self._copied):
                large = next((own for own in self._uncopied if own.buffer is tensor), None)
                if large is None:
                    self._uncopied.append(large := _Uncopied(key, tensor))
                if large.copy is None and not large.has_changed():
                    large.copy = on_host(tensor)
        for later in self._included():
            later.before_write(storage)

    @property
    def has_unsaved_state(self) -> bool:
        """Whether a module may write to a buffer in a way that only `before_write` would save or
        notice: at all to a large one, or through `.data` to any."""
        kinds: set[Any] = {
            (type(own.key[0]()), True) for own in self._watched if type(own.tensor) is Tensor
        }
        kinds |= {
            (type(own.key[0]()), False) for own in self._uncopied if type(own.buffer) is Tensor
        }
        return any(may_write(*kind) for kind in kinds)

    def changes(self) -> dict[str, Change]:
        """The variables that have changed since they were saved or restored, by their names."""
        written = list(self._written.values())
        written += [own[:2] for own in self._watched if own.tensor._version != own.version]
        if not written:  # A write through `.data`, inside a module, shows only in the values.
            known = {
                id(own.tensor): own for own in self._watched if own.key in self._changes.changing
            }
            saved = ((t, copy) for t, copy in self._saved() if id(t) in known)
            written = [known[id(t)][:2] for t, copy in saved if not _is_equal(t, copy)]
        changes = self.attributes.changes()
        for (ref, name, _), tensor in written:
            is_variable = ref is self._root[0] and not hasattr(ref(), name)
            label = name if is_variable else f"{type(ref()).__name__}.{name}"
            changes[label] = Change(None, tensor, is_in_place=True)
        for later in self._included():
            changes |= later.changes()
        return changes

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
            _Uncopied(key, p)
            for key, p in _parameters(self.attributes.modules)
            if id(p) not in held and _may_be_state(p)
        ]
        self._uncopied += added
        for large in added:
            self._watch(large.key, large.buffer)
        if self.was_restored:
            self._changes.assumed.update(large.key for large in added)
        self._copy_to_host(added)

    def review(self) -> None:
        """Learns from a complete pass which large buffers change."""
        changes = self._changes
        changes.has_long_state |= self.attributes.variables.has_rewritten_long_container()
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
        self._written = {}
        self._watched = [own._replace(version=own.tensor._version) for own in self._watched]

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

    def _key_of(self, variable: str) -> _Key:
        return self._root[0], variable, self._root[2]

    def _add(self, key: _Key, tensor: Tensor) -> None:
        if key in self._changes.changing:
            self._copied.append(tensor)
        elif _is_writable(tensor):
            self._uncopied.append(_Uncopied(key, tensor))

    def _watch(self, key: _Key, tensor: Tensor) -> None:
        if not tensor.is_inference():
            self._watched.append(_Watched(key, tensor, tensor._version))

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


def _parameters(modules: list[nn.Module]) -> Iterator[tuple[_Key, Tensor]]:
    for module in modules:
        for name, tensor in () if is_sharded(module) else module._parameters.items():
            if type(tensor) is nn.Parameter and _is_writable(tensor):
                yield _key(module, name), tensor


def _is_lasting(tensor: Tensor) -> bool:
    """Whether it is state, or a trained weight outside any module."""
    return _is_writable(tensor) and (type(tensor) is nn.Parameter or _may_be_state(tensor))


def _may_be_state(tensor: Tensor) -> bool:
    """Not an activation that was put aside, whose memory a CUDA graph or `vmap` may have taken."""
    if tensor.requires_grad or tensor.is_nested or not torch._C._has_storage(tensor):
        return False
    return type(tensor) is nn.Parameter or not replays_cuda_graphs(tensor.device)


def vectors_of(module: nn.Module) -> list[str]:
    """The buffers of spectral norm's power iteration, which a split step puts right by itself."""
    if isinstance(module, _SpectralNorm):
        return ["_u", "_v"]
    hooks = (hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm))
    return [f"{hook.name}_{side}" for hook in hooks for side in "uv"]


def _is_writable(buffer: Tensor) -> bool:
    if buffer.is_inference() or buffer.layout is not torch.strided:
        return False
    return 0 not in buffer.stride() or buffer.numel() == 1  # An expanded one is not.

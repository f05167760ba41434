"""Saves and restores what a forward pass changes: random state, buffers and attributes.

Small buffers and running statistics are always copied. A large buffer may be a quantised weight, so
it is copied only once it has been seen to change: by its version, or, since a write through `.data`
leaves that alone, by a comparison with a copy on the host, made now and then. Tensors in plain
attributes count as large buffers. So do frozen parameters, but since a backbone has hundreds, they
are passed over between comparisons.
"""

import contextlib
import operator
import pickle
import random
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils.hooks import RemovableHandle

from autoaccum._torch import is_torchs_own, replays_cuda_graphs
from autoaccum.batch.containers import map_tensors, on_host
from autoaccum.memory.devices import available_ram
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import bytes_of, uncounted
from autoaccum.types import SplitWarning

_WITHOUT_OWN_GENERATOR = ("cpu", "meta")


def _repeatable_state(device: torch.device) -> torch.Tensor:
    backend = torch.get_device_module(device)
    state = backend.get_rng_state(device)
    # cuDNN's RNNs keep their own dropout state, and seed it afresh only after the state is set.
    backend.set_rng_state(state, device)
    return state


class RNGState:
    """The global generators of torch, Python and NumPy, and those of `devices`."""

    def __init__(self, devices: Sequence[torch.device] = ()) -> None:
        self._devices, states = [], []
        for device in devices:
            if device.type not in _WITHOUT_OWN_GENERATOR:
                self._devices.append(device)
                states.append(_repeatable_state(device))
        self.state: dict[str, Any] = {
            "torch": torch.default_generator.get_state(),
            "devices": states,
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
        }

    @classmethod
    def of(cls, state: dict[str, Any], devices: Sequence[torch.device] = ()) -> "RNGState":
        stored = cls(devices)
        stored.state = state
        return stored

    def restore(self) -> None:
        torch.set_rng_state(self.state["torch"])
        for device, state in zip(self._devices, self.state["devices"], strict=False):
            torch.get_device_module(device).set_rng_state(state, device)
        random.setstate(self.state["python"])
        np.random.set_state(self.state["numpy"])

    def has_moved(self) -> bool:
        before, now = self.state, RNGState(self._devices).state
        tensors = ([state["torch"], *state["devices"]] for state in (before, now))
        return (
            not all(map(torch.equal, *tensors))
            or before["python"] != now["python"]
            or pickle.dumps(before["numpy"]) != pickle.dumps(now["numpy"])
        )


def draw_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))


@contextlib.contextmanager
def seeded(seed: int, devices: Sequence[torch.device]) -> Iterator[None]:
    """Inside, the global generators start from `seed`. Afterwards they are as they were."""
    before = RNGState(devices)
    try:
        torch.default_generator.manual_seed(seed)
        for device in devices:
            if device.type != "cpu":
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
        random.seed(seed)
        np.random.seed(seed)
        yield
    finally:
        before.restore()


_STANDARD = set(vars(nn.Module()))
_CONTAINERS = {tuple, list, dict, deque}
# Most modules are of these kinds. They keep no state, and a step saves time by passing over them.
_STATELESS = {
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GroupNorm, nn.Identity),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
}
_LONGEST = 64  # A longer container is a table or a log, and too slow to read at every step.
_AS_IT_IS: Any = object()  # In place of a saved value.


def is_sharded(module: nn.Module) -> bool:
    """FSDP swaps the parameters of such a module, and frees their storage."""
    return "_is_fsdp_managed_module" in vars(module)


def _tensors_of(value: Any) -> Iterator[Tensor]:
    if type(value) is Tensor:
        yield value
    elif type(value) in _CONTAINERS and len(value) <= _LONGEST:
        for item in value.values() if type(value) is dict else value:
            yield from _tensors_of(item)


class SavedAttributes:
    """It holds the modules weakly, so that one built for a single call can die."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.tensors: list[tuple[weakref.ref[nn.Module], str, Tensor]] = []  # In plain attributes.
        self._first_new_hook = RemovableHandle.next_id
        self._containers: list[tuple[Any, Any]] = []
        self._saved: list[tuple[weakref.ref[nn.Module], Any, Any, Any, int]] = []
        self._refs = list(map(weakref.ref, modules))
        for ref, m in zip(self._refs, modules, strict=True):
            if type(m) in _STATELESS and not m._buffers and m is not modules[0]:
                continue
            own = m.__dict__.copy()
            self._saved.append((ref, own, {**m._buffers}, {**m._parameters}, len(m._modules)))
            for name in () if is_torchs_own(m) else own.keys() - _STANDARD:
                kind = type(value := own[name])
                if kind is Tensor or (kind in _CONTAINERS and len(value) <= _LONGEST):
                    self.tensors += [(ref, name, tensor) for tensor in _tensors_of(value)]
                    if kind is not Tensor and kind is not tuple:
                        self._containers.append((value, value.copy()))

    @property
    def modules(self) -> list[nn.Module]:
        return [module for ref in self._refs if (module := ref()) is not None]

    def keep_only_changes(self) -> None:
        """For what was saved in the middle of a loss, which may have set something for one call
        and will put it back itself: `eval()`, an adapter's switch, `functional_call`."""
        for ref, *dictionaries, _ in self._saved:
            if (module := ref()) is None:
                continue
            live: list[Any] = [vars(module), module._buffers, module._parameters]
            for saved, now in zip(dictionaries, live, strict=True):
                saved.update({k: _AS_IT_IS for k, v in now.items() if saved.get(k, now) is v})

    def restore(self, stand_ins: Mapping[int, Tensor] | None = None) -> None:
        """`stand_ins` take the places of tensors, by their ids."""
        # Hooks stay, so whatever says that they are there has to stay too.
        staying = (bool, RemovableHandle) if self._has_new_hooks() else ()
        for ref, attributes, buffers, parameters, children in self._saved:
            if (module := ref()) is None or isinstance(module, DistributedDataParallel):
                continue
            if len(module._modules) != children or len(module._parameters) != len(parameters):
                continue  # It has built its layers, which is done once.
            _put_back(module._buffers, buffers, stand_ins)
            if not is_sharded(module):
                _put_back(module._parameters, parameters, stand_ins)
            # `forward` is wrapped and unwrapped by the step itself.
            if not _is_same(now := vars(module), attributes) or stand_ins:
                kept = {k: v for k, v in now.items() if k == "forward" or isinstance(v, staying)}
                earlier = {k: v for k, v in attributes.items() if k != "forward"}
                _put_back(now, earlier | kept, stand_ins)
        for container, saved in self._containers:
            # One without tensors is a log or a registry rather than a state.
            if any(True for value in (saved, container) for _ in _tensors_of(value)):
                _put_back(container, saved, stand_ins)

    @contextlib.contextmanager
    def revisited(self, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
        now = SavedAttributes(self.modules)
        now._containers += [(container, container.copy()) for container, _ in self._containers]
        try:
            self.restore(stand_ins)
            yield
        finally:
            now.restore()

    def _has_new_hooks(self) -> bool:
        return RemovableHandle.next_id != self._first_new_hook and any(
            key >= self._first_new_hook
            for module in self.modules
            for key in (*module._forward_hooks, *module._forward_pre_hooks)
        )


def _is_same(now: Any, saved: dict[Any, Any]) -> bool:
    return len(now) == len(saved) and all(map(operator.is_, now.values(), saved.values()))


def _placed(stand_ins: Mapping[int, Tensor] | None, value: Any) -> Any:
    if stand_ins and type(value) is tuple and any(id(t) in stand_ins for t in _tensors_of(value)):
        return map_tensors(partial(_placed, stand_ins), value)
    return stand_ins.get(id(value), value) if stand_ins else value


def _put_back(container: Any, saved: Any, stand_ins: Mapping[int, Tensor] | None) -> None:
    placed = partial(_placed, stand_ins)  # A recursive closure would keep them in a cycle.
    if isinstance(container, list | deque):
        container.clear()
        container.extend(map(placed, saved))
    elif isinstance(container, dict) and (stand_ins or not _is_same(container, saved)):
        for key in container.keys() - saved.keys():  # Never empty: other threads may be reading.
            del container[key]
        container.update({k: placed(v) for k, v in saved.items() if v is not _AS_IT_IS})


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


class Snapshot:
    def __init__(
        self, modules: list[nn.Module], devices: Sequence[torch.device], changes: Changes
    ) -> None:
        self.devices = devices
        self.rng = RNGState(devices)
        self.buffers = SavedBuffers(modules, changes)

    def restore(self) -> None:
        self.rng.restore()
        self.buffers.restore()
        # Weights that an outer autocast cached without a graph would get no gradient.
        torch.clear_autocast_cache()

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Inside, the modules work on copies of the saved buffers, with the saved RNG state."""
        rng_now = RNGState(self.devices)
        try:
            self.rng.restore()
            with self.buffers.revisited():
                yield
        finally:
            rng_now.restore()


def rewinder(modules: list[nn.Module]) -> Callable[[], None]:
    """A function that puts spectral norm's power iterations back to where they are now.

    Each forward pass takes one step of them. All micro-batches have to take that same step, so
    that they use the weight that the whole batch would.
    """
    saved = [
        (module, name, getattr(module, name).clone())
        for module in modules
        if module._buffers and module.training
        for name in _vectors_of(module)
    ]

    def rewind() -> None:
        for module, name, vector in saved:
            getattr(module, name).data.copy_(vector)

    return rewind


def _vectors_of(module: nn.Module) -> list[str]:
    if isinstance(module, _SpectralNorm):
        return ["_u", "_v"]
    hooks = (hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm))
    return [f"{hook.name}_{side}" for hook in hooks for side in "uv"]

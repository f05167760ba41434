"""Saves and restores what the attributes of modules are bound to."""

import contextlib
import operator
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from autoaccum._torch import is_torchs_own
from autoaccum.batch.containers import map_tensors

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

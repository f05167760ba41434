"""Saves and restores what the attributes of modules, and the variables of a loss, are bound to."""

import contextlib
import operator
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from autoaccum._torch import is_torchs_own, modules_of
from autoaccum.rollback.variables import (
    CONSTANTS,
    Change,
    SavedVariables,
    changed_items,
    with_stand_ins,
)

_STANDARD = set(vars(nn.Module()))
# Most modules are of these kinds. They keep no state, and a step saves time by passing over them.
_STATELESS = {
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GroupNorm, nn.Identity),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
}
_NO_STATE = {"forward", "training"}  # The step wraps the one, and a loss may set the other.
_AS_IT_IS: Any = object()  # In place of a saved value.


def is_sharded(module: nn.Module) -> bool:
    """FSDP swaps the parameters of such a module, and frees their storage."""
    return "_is_fsdp_managed_module" in vars(module)


def keeps_own_books(module: nn.Module) -> bool:
    """Whether what it changes ends right however the batch is cut. torch's layers only cache their
    weights, running statistics get the whole batch, and a torchmetrics object adds its rows up."""
    return is_torchs_own(module) or "_reductions" in vars(module)


class SavedAttributes:
    """Of `modules`, and of what `roots` can reach. Modules that those reach are added to the list.

    It holds the modules weakly, so that one built for a single call can die.
    """

    def __init__(
        self,
        modules: list[nn.Module],
        roots: Mapping[str, Any] | None = None,
        copies_all: bool = False,
    ) -> None:
        self.variables = variables = SavedVariables(copies_all)
        self._books = SavedVariables()  # Restored like the others, but no reason for a mode.
        self._first_new_hook = RemovableHandle.next_id
        self._saved: list[tuple[weakref.ref[nn.Module], Any, Any, Any, int]] = []
        known = set(map(id, modules)) if roots else set()
        variables.add((roots or {}).items(), are_own=True)
        for m in modules:
            if type(m) not in _STATELESS or m._buffers or m is modules[0]:
                own = m.__dict__.copy()
                self._saved.append(
                    (weakref.ref(m), own, {**m._buffers}, {**m._parameters}, len(m._modules))
                )
                if not is_torchs_own(m):
                    self._enter(m, with_methods=bool(roots))
            while roots and variables.modules:
                if id(found := variables.modules.pop()) not in known:
                    modules += (new := [n for n in modules_of(found) if id(n) not in known])
                    known.update(map(id, new))
        self._refs = list(map(weakref.ref, modules))
        variables.modules.clear()
        self._books.modules.clear()

    def _enter(self, module: nn.Module, with_methods: bool) -> None:
        own, label = vars(module), type(module).__name__
        names = [name for name in own.keys() - _STANDARD if type(own[name]) not in CONSTANTS]
        named = [(f"{label}.{name}", own[name]) for name in sorted(names)]
        saved = self._books if "_reductions" in own else self.variables
        saved.add([*named, (label, type(module))] if with_methods else named)

    @property
    def tensors(self) -> list[tuple[str, Tensor, bool]]:
        """Those in plain attributes and variables, each with whether a change to it is state."""
        both = (self.variables, True), (self._books, False)
        return [(name, tensor, counts) for saved, counts in both for name, tensor in saved.tensors]

    def changes(self) -> dict[str, Change]:
        changes = self.variables.changes()
        for ref, *dictionaries, children in self._saved:
            module: Any = ref()
            if module is None or keeps_own_books(module) or len(module._modules) != children:
                continue
            live = [module.__dict__, module._buffers]
            live += [] if is_sharded(module) else [module._parameters]
            for saved, now in zip(dictionaries, live, strict=False):
                if _is_same(now, saved):
                    continue
                for name, change in changed_items(saved, now):
                    if change.before is not _AS_IT_IS and name not in _NO_STATE:
                        changes[f"{type(module).__name__}.{name}"] = change
        return changes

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
        self.variables.restore(stand_ins)
        self._books.restore(stand_ins)

    @contextlib.contextmanager
    def revisited(self, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
        now = SavedAttributes(self.modules)
        now.variables, now._books = self.variables.again(), self._books.again()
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


def _put_back(now: dict[str, Any], saved: Any, stand_ins: Mapping[int, Tensor] | None) -> None:
    if stand_ins or not _is_same(now, saved):
        for key in now.keys() - saved.keys():  # Never empty: other threads may be reading.
            del now[key]
        for key, value in saved.items():
            if value is not _AS_IT_IS:
                now[key] = with_stand_ins(stand_ins, value) if stand_ins else value

"""Finds the variables that a loss can reach, and saves what they are bound to.

From a function that is its closure, its defaults and the globals that it names, and from an object
its attributes and its methods. The objects and functions of installed libraries are not entered.
"""

import argparse
import contextlib
import dataclasses
import dis
import functools
import itertools
import numbers
import operator
import random
import sys
import sysconfig
import types
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from autoaccum.batch.containers import leaves_in, map_tensors
from autoaccum.memory.tracker import uncounted

MISSING: Any = object()  # In place of the value of a variable that does not exist.
CONSTANTS = frozenset((type(None), bool, int, float, str, bytes, torch.dtype, torch.device))

# Limits for what is read at every step. A longer container holds data rather than state.
_MOST_ENTERED = 64  # Items of one container.
_MOST_COPIED = 4096  # A longer list, dict or array is copied only now and then.
_MOST_HOLDERS = 2000

_CHOOSER = "_users_attributes"  # A method by which an adapter's class keeps the others to itself.
_PLAIN_OBJECTS = (types.SimpleNamespace, argparse.Namespace, LRScheduler)
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        operator.attrgetter("bit_generator.state"),
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
}


class Change(NamedTuple):
    before: Any
    now: Any
    is_in_place: bool = False  # Whether the values in a tensor or an array were overwritten.
    is_appended: bool = False  # Whether it is a list that has only grown.


def is_same(first: Any, second: Any) -> bool:
    is_number = type(first) is type(second) and isinstance(first, numbers.Number | str)
    return first is second or (is_number and bool(first == second))


def are_rows(entries: Any, samples: int) -> bool:
    """Whether they hold only tensors with a row for each sample, and so can be joined."""
    return all(
        isinstance(leaf, Tensor) and not leaf.requires_grad and leaf.shape[:1] == (samples,)
        for leaf in leaves_in(entries)
    )


def changed_items(saved: dict[Any, Any], items: dict[Any, Any]) -> list[tuple[Any, Change]]:
    pairs = ((k, saved.get(k, MISSING), items.get(k, MISSING)) for k in {**saved, **items})
    return [(key, Change(before, now)) for key, before, now in pairs if not is_same(before, now)]


class _Variables:
    """Some named variables: an object's attributes, a function's globals or one closure cell."""

    def __init__(self, label: str, owner: Any, names: Iterable[str]) -> None:
        self._label, self._owner = label, owner
        self.saved = {name: self._get(name) for name in names}

    def _get(self, name: str) -> Any:
        if type(self._owner) is dict:
            return self._owner.get(name, MISSING)
        try:
            return getattr(self._owner, name, MISSING)
        except ValueError:  # An empty cell.
            return MISSING

    def name_of(self, name: str) -> str:
        return self._label if name == "cell_contents" else self._label + name

    def changes(self) -> Iterator[tuple[str, Change]]:
        for name, before in self.saved.items():
            if not is_same(now := self._get(name), before):
                yield self.name_of(name), Change(before, now)

    def restore(self, placed: Callable[[Any], Any]) -> None:
        owner = self._owner
        for name, before in self.saved.items():
            if self._get(name) is (before := placed(before)):
                continue
            if type(owner) is dict:
                owner.pop(name) if before is MISSING else owner.update({name: before})
            else:
                delattr(owner, name) if before is MISSING else setattr(owner, name, before)

    def again(self) -> "_Variables":
        return _Variables(self._label, self._owner, self.saved)


class _Container:
    """A list, deque, set or dict. The dict may be an object's attributes. Without a copy, only
    additions are noticed and undone."""

    def __init__(
        self, name: str, items: Any, are_attributes: bool = False, is_copied: bool = True
    ) -> None:
        self.name, self.items, self.length = name, items, len(items)
        self._are_attributes = are_attributes
        self.saved = (dict if isinstance(items, dict) else list)(items) if is_copied else None

    def is_unchanged(self, but_for_more: bool = False) -> bool:
        items, saved = self.items, self.saved
        if len(items) != self.length and not (but_for_more and len(items) > self.length):
            return False
        if isinstance(items, dict) and isinstance(saved, dict):
            is_identical = all(map(operator.is_, items.values(), saved.values()))
            return is_identical and all(map(operator.is_, items, saved))
        return saved is None or all(map(operator.is_, items, saved))

    def changes(self) -> Iterator[tuple[str, Change]]:
        if self.is_unchanged() or self._is_registry():
            return
        items, saved = self.items, self.saved
        if isinstance(saved, dict):
            changed = changed_items(saved, items)
            if self._are_attributes:
                yield from ((f"{self.name}.{key}", change) for key, change in changed)
            elif changed:  # Under one name, since a cache's keys come and go.
                yield self.name, Change([change.before for _, change in changed], items)
        else:
            is_appended = isinstance(items, list) and self.is_unchanged(but_for_more=True)
            yield self.name, Change(saved or [None] * self.length, items, is_appended=is_appended)

    def restore(self, placed: Callable[[Any], Any]) -> None:
        items, saved = self.items, self.saved
        if (placed is _itself and self.is_unchanged()) or self._is_registry():
            return
        if saved is None:
            for _ in range(len(items) - self.length):
                items.popitem() if isinstance(items, dict) else items.pop()
        elif isinstance(saved, dict):
            for key in items.keys() - saved.keys():  # Never empty: other threads may be reading.
                del items[key]
            if list(items) != list(saved):  # An order of use is state too, as in an LRU cache.
                items.clear()
            for key, value in saved.items():
                items[key] = placed(value)
        else:
            items.clear()
            items.update(saved) if isinstance(items, set) else items.extend(map(placed, saved))

    def again(self) -> "_Container":
        return _Container(self.name, self.items, self._are_attributes, self.saved is not None)

    def _is_registry(self) -> bool:
        """Hooks stay through a rollback, so the handles that will remove them have to stay too."""
        values = self.items.values() if isinstance(self.items, dict) else self.items
        is_short = len(self.items) <= _MOST_COPIED and not self._are_attributes
        return is_short and RemovableHandle in map(type, values)


class _Array:
    def __init__(self, name: str, array: np.ndarray) -> None:
        self._name, self._array, self._saved = name, array, array.copy()

    def changes(self) -> Iterator[tuple[str, Change]]:
        if self._array.tobytes() != self._saved.tobytes():
            yield self._name, Change(self._saved, self._array, is_in_place=True)

    def restore(self, _: Any) -> None:
        self._array[...] = self._saved

    def again(self) -> "_Array":
        return _Array(self._name, self._array)


class _Generator:
    """Its draws are noise, and no state that a split would get wrong."""

    def __init__(self, generator: Any) -> None:
        self._generator, self._saved = generator, _GENERATORS[type(generator)][0](generator)

    def changes(self) -> Iterator[tuple[str, Change]]:
        return iter(())

    def restore(self, _: Any) -> None:
        _GENERATORS[type(self._generator)][1](self._generator, self._saved)

    def again(self) -> "_Generator":
        return _Generator(self._generator)


class SavedVariables:
    """The `tensors` and `modules` that it comes upon are for its owner to save."""

    def __init__(self, copies_all: bool = False) -> None:
        self._copies_all = copies_all
        self.tensors: list[tuple[str, Tensor]] = []
        self.modules: list[nn.Module] = []
        self._long: list[tuple[str, Any]] = []  # Containers that were not entered.
        self._holders: list[Any] = []
        self._seen: set[int] = set()
        self._waiting: deque[tuple[str, Any]] = deque()

    def add(self, named: Iterable[tuple[str, Any]], are_own: bool = False) -> None:
        """With `are_own` they are entered even if a library defines them, as the loss may be."""
        for name, value in named:
            self._enter(name, value, are_own)
        while self._waiting and len(self._holders) < _MOST_HOLDERS:
            self._enter(*self._waiting.popleft())

    def changes(self) -> dict[str, Change]:
        return dict(change for holder in self._holders for change in holder.changes())

    def restore(self, stand_ins: Mapping[int, Tensor] | None = None) -> None:
        """`stand_ins` take the places of tensors, by their ids."""
        placed = functools.partial(with_stand_ins, stand_ins) if stand_ins else _itself
        for holder in self._holders:
            holder.restore(placed)

    def again(self) -> "SavedVariables":
        """The same variables, as they are now."""
        now = SavedVariables()
        now._holders = [holder.again() for holder in self._holders]
        return now

    def tensors_in_long_containers(self) -> Iterator[tuple[str, Tensor]]:
        """Such as the averaged weights of a large model. They are too many to save at each step."""
        for name, items in self._long:
            values = items.values() if isinstance(items, dict) else items
            yield from ((name, value) for value in values if isinstance(value, Tensor))

    def has_rewritten_long_container(self) -> bool:
        return self._copies_all and any(
            type(own) is _Container
            and own.length > _MOST_COPIED
            and not own.is_unchanged(but_for_more=True)
            for own in self._holders
        )

    def lists(self, names: Container[str]) -> Iterator[tuple[str, list[Any], int]]:
        """Those with these names, and how long each was."""
        for holder in self._holders:
            if type(holder) is _Container and holder.name in names:
                yield holder.name, holder.items, holder.length

    def _enter(self, name: str, value: Any, is_own: bool = False) -> None:
        kind = type(value)
        if kind in CONSTANTS or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self.tensors.append((name, value))
        elif isinstance(value, nn.Module):
            self.modules.append(value)
        elif isinstance(value, (list, dict, deque, set, tuple)):
            self._enter_container(name, value)
        elif kind is types.FunctionType:
            if is_own or not _is_library(value.__module__):
                self._enter_function(value)
        elif kind is types.MethodType:
            self._enter(name if is_own else "self", value.__self__, is_own)
            self._enter(name, value.__func__, is_own)
        elif kind is functools.partial:
            self._enter(name, value.func, is_own)
            self._waiting += [*((name, own) for own in value.args), *value.keywords.items()]
        elif kind in _GENERATORS:
            self._holders.append(_Generator(value))
        elif kind is np.ndarray:
            self._enter_array(name, value)
        elif isinstance(value, Optimizer):
            self._waiting.append((f"{name}.param_groups", value.param_groups))
        elif isinstance(value, type):
            self._enter_class(value)
        elif kind is not types.ModuleType and _is_enterable(kind, is_own):
            self._enter_object(name, value)

    def _enter_array(self, name: str, array: np.ndarray) -> None:
        if not array.flags.writeable:
            return
        if array.size <= _MOST_COPIED:
            self._holders.append(_Array(name, array))
        else:
            with contextlib.suppress(TypeError, ValueError), uncounted():  # Strings are no tensor.
                self.tensors.append((name, torch.from_numpy(array)))

    def _enter_container(self, name: str, items: Any) -> None:
        if not isinstance(items, tuple):
            is_long = len(items) > _MOST_COPIED and isinstance(items, list | dict)
            self._holders.append(_Container(name, items, is_copied=self._copies_all or not is_long))
        if len(items) <= _MOST_ENTERED and not isinstance(items, set):
            pairs = dict.items(items) if isinstance(items, dict) else enumerate(items)
            self._waiting += [(f"{name}[{k!r}]", v) for k, v in pairs if type(v) not in CONSTANTS]
        elif len(items) <= _MOST_COPIED:
            self._long.append((name, items))

    def _enter_object(self, name: str, value: Any) -> None:
        if hasattr(type(value), _CHOOSER):
            self._note(_Variables(f"{name}.", vars(value), getattr(value, _CHOOSER)()))
        elif type(attributes := getattr(value, "__dict__", None)) is dict:
            self._holders.append(_Container(name, attributes, are_attributes=True))
            self._waiting += [(f"{name}.{key}", own) for key, own in attributes.items()]
        if slots := getattr(type(value), "__slots__", ()):
            self._note(_Variables(f"{name}.", value, set(slots) - {"__dict__", "__weakref__"}))
        self._waiting.append((name, type(value)))

    def _enter_class(self, kind: type) -> None:
        for owner, names, functions in _contents_of(kind):
            if names:
                self._note(_Variables(f"{owner.__name__}.", owner, names))
            self._waiting += [("", function) for function in functions]

    def _enter_function(self, function: types.FunctionType) -> None:
        code, known = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._note(_Variables(name, cell, ["cell_contents"]))
        self._waiting += [(f"a default of {code.co_name}", v) for v in function.__defaults__ or ()]
        if function.__dict__:
            self._enter_object(code.co_name, function)
        used, assigned, attributes = _names_in(code)
        if assigned:
            self._holders.append(_Variables("", known, assigned))
        for name in used:
            if type(value := known.get(name)) is not types.ModuleType:
                self._waiting.append((name, value))
            elif not _is_library(value.__name__):  # As in `config.temperature *= 0.9`.
                self._note(_Variables(f"{name}.", vars(value), attributes & vars(value).keys()))

    def _note(self, variables: _Variables) -> None:
        self._holders.append(variables)
        self._waiting += [(variables.name_of(name), v) for name, v in variables.saved.items()]


def _itself(value: Any) -> Any:
    return value


def with_stand_ins(stand_ins: Mapping[int, Tensor], value: Any) -> Any:
    if type(value) is tuple and any(id(item) in stand_ins for item in value):
        return map_tensors(lambda tensor: stand_ins.get(id(tensor), tensor), value)
    return stand_ins.get(id(value), value)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """The globals that it uses, those that it assigns to, and all names that may be attributes."""
    calls = [(i.opname, i.argval) for i in dis.get_instructions(code) if "GLOBAL" in i.opname]
    used, assigned = {name for _, name in calls}, {n for op, n in calls if op != "LOAD_GLOBAL"}
    found = frozenset(used), frozenset(assigned), frozenset(code.co_names)
    for inner in (own for own in code.co_consts if isinstance(own, types.CodeType)):
        found = tuple(map(operator.or_, found, _names_in(inner)))
    return found


_contents: weakref.WeakKeyDictionary[type, list[tuple[int, list[str], list[str]]]]
_contents = weakref.WeakKeyDictionary()


def _contents_of(kind: type) -> Iterator[tuple[type, list[str], list[Any]]]:
    """For each of its bases that is the user's: the names of its variables, and its methods."""
    if kind not in _contents:
        _contents[kind] = []
        for place, base in enumerate(kind.__mro__):
            own = {} if _is_library(base.__module__) else vars(base)
            names = [n for n, v in own.items() if n[:2] != "__" and not hasattr(v, "__get__")]
            methods = [n for n, v in own.items() if _function_of(v) and n != "__init__"]
            _contents[kind] += [(place, names, methods)] * bool(own)
    for place, names, methods in _contents[kind]:
        base = kind.__mro__[place]
        yield base, names, [_function_of(vars(base).get(name)) for name in methods]


def _function_of(member: Any) -> types.FunctionType | None:
    member = member.fget if type(member) is property else getattr(member, "__func__", member)
    member = getattr(member, "__wrapped__", member)  # Such as inside `torch.no_grad()`.
    return member if type(member) is types.FunctionType else None


@functools.lru_cache(maxsize=16)
def assigned_attributes(kind: Any) -> tuple[frozenset[str], frozenset[str]]:
    """What its methods assign to `self`: those of libraries, and the user's."""
    found: dict[bool, set[str]] = {True: set(), False: set()}
    for base in kind.__mro__:
        for function in filter(None, map(_function_of, vars(base).values())):
            steps = itertools.pairwise(dis.get_instructions(function))
            stores = (
                (load.argval, own.argval) for load, own in steps if own.opname == "STORE_ATTR"
            )
            # From Python 3.13 on, one instruction may load two variables.
            names = (n for o, n in stores if (o[-1] if type(o) is tuple and o else o) == "self")
            found[_is_library(base.__module__)].update(names)
    return frozenset(found[True]), frozenset(found[False])


@functools.lru_cache(maxsize=256)
def may_write(kind: Any, is_through_data: bool) -> bool:
    """Whether the user's methods of a class have anything like `x.add_(y)`, `x[i] = y` or `x += y`,
    or, if only writes that leave no trace in a tensor's version are asked for, `x.data`."""
    methods = (function for _, _, own in _contents_of(kind) for function in own if function)
    steps = [step for function in methods for step in dis.get_instructions(function)]
    names = {step.argval for step in steps if step.opcode in dis.hasname}
    if is_through_data or "data" in names:
        return "data" in names
    return any(name.endswith("_") for name in names) or any(
        step.opname.startswith(("STORE_SUBSCR", "STORE_SLICE", "INPLACE_"))
        or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in steps
    )


def _is_enterable(kind: type, is_own: bool) -> bool:
    if kind.__module__.startswith("autoaccum."):
        # Such as a `TwoStage` or a trainer, which hold the user's code.
        return dataclasses.is_dataclass(kind) or hasattr(kind, _CHOOSER)
    return is_own or not _is_library(kind.__module__) or issubclass(kind, _PLAIN_OBJECTS)


@functools.cache
def _is_library(name: str | None) -> bool:
    if name == "__main__" or (module := sys.modules.get(name or "")) is None:
        return False
    path = getattr(module, "__file__", None) or sysconfig.get_path("stdlib")
    is_installed = "site-packages" in path or "dist-packages" in path
    is_ours = module.__name__.partition(".")[0] == "autoaccum"
    return is_ours or is_installed or path.startswith(sysconfig.get_path("stdlib"))

"""Intercepts the outermost module calls that a loss makes, and takes their arguments apart."""

import contextlib
import enum
import numbers
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autoaccum.batch.containers import children, is_sequence, rebuilt
from autoaccum.internals import call_hook
from autoaccum.internals.engine import is_in_backward
from autoaccum.internals.modes import uncompiled
from autoaccum.rollback.snapshot import modules_of

_PLAIN = (type(None), str, bytes, numbers.Number, enum.Enum, torch.dtype, torch.device, torch.Size)
_INDEX_TYPES = (torch.int64, torch.int32)
_UNCHANGING = (Tensor, np.ndarray, nn.Module, type, slice, types.FunctionType, types.MethodType)


def is_plain(value: Any) -> bool:
    """Whether `value` is a constant, or a list of them."""
    return isinstance(value, _PLAIN) or (
        is_sequence(value) and all(isinstance(item, _PLAIN) for item in value)
    )


def flatten(value: Any) -> list[Any]:
    if isinstance(value, Tensor) or is_plain(value) or (items := children(value)) is None:
        return [value]
    return [leaf for _, child in items for leaf in flatten(child)]


def unflatten(like: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(like, Tensor) or is_plain(like) or (items := children(like)) is None:
        return next(leaves)
    return rebuilt(like, [unflatten(child, leaves) for _, child in items])


def rows_of(leaf: Any) -> int:
    if isinstance(leaf, Tensor):
        return len(leaf) if leaf.ndim and leaf.layout is torch.strided and not leaf.is_nested else 0
    return (
        len(leaf) if isinstance(leaf, list) or (isinstance(leaf, np.ndarray) and leaf.ndim) else 0
    )


def _may_be_indices(table: Tensor) -> bool:
    is_mask = table.dtype is torch.bool or table.shape[1:2] == table.shape[:1]
    return not (table.requires_grad or (is_mask and table.dtype is not torch.int64))


def _has_items(value: Any, rows: int) -> bool:
    """Whether it holds a list of tensors with one for each row."""
    items = [] if isinstance(value, Tensor) or is_plain(value) else children(value) or []
    if is_sequence(value) and len(items) == rows and any(map(rows_of, flatten(value))):
        return rows > 1 and any(rows_of(leaf) != rows for leaf in flatten(value))
    return any(_has_items(child, rows) for _, child in items)


class BoundsChecked(TorchFunctionMode):
    """Raises for a row that is not there, where a GPU would lose its context."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        index: Any = None
        if name == "__getitem__":
            index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        elif name.startswith(("index_select", "index_add", "gather", "scatter")) and args[2:]:
            index = args[2] if isinstance(args[1], int) and args[1] == 0 else None
        is_index = isinstance(index, Tensor) and index.dtype in _INDEX_TYPES
        can_be_read = is_index and not torch._C._are_functorch_transforms_active()
        if can_be_read and args[0].ndim and (index >= len(args[0])).any():
            raise IndexError("An argument points at a row outside these.")
        return func(*args, **(kwargs or {}))


class Call:
    """A module and its arguments, whose rows are the samples' or a multiple of them, if any are."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any, samples: int) -> None:
        self.module, self.given = module, (args, kwargs)
        named = dict(enumerate(args)) | kwargs
        self.leaves = flatten(named)
        # A copy, since the module or the loss may change the containers.
        self._arguments = unflatten(named, iter(self.leaves))
        lengths = [rows for leaf in self.leaves if (rows := rows_of(leaf))]
        self.rows = next((n for n in lengths if n % samples == 0), next(iter(lengths), 0))

    @property
    def is_repeatable(self) -> bool:
        """False with an unknown object, such as a cache, which each run might change."""
        return all(is_plain(leaf) or isinstance(leaf, _UNCHANGING) for leaf in self.leaves)

    @property
    def may_point_at_rows(self) -> bool:
        """Whether an argument that would stay whole might index the rows, as edges or boxes do.
        An index out of range can crash the process, so such a call is never tried in parts."""
        tables = (x for x in self.leaves if isinstance(x, Tensor) and 1 < rows_of(x) != self.rows)
        return any(map(_may_be_indices, tables)) or _has_items(self._arguments, self.rows)

    @property
    def has_integers(self) -> bool:
        tensors = (leaf for leaf in self.leaves if isinstance(leaf, Tensor) and leaf.ndim)
        return any(tensor.dtype in _INDEX_TYPES for tensor in tensors)

    def groups_rows(self, samples: int) -> bool:
        """Whether an argument says which sample each row belongs to, as for a cloud's points."""
        for leaf in self.leaves if self.rows > samples > 1 else ():
            is_vector = isinstance(leaf, Tensor) and rows_of(leaf) == self.rows and leaf.ndim == 1
            if is_vector and leaf.dtype in _INDEX_TYPES and not leaf.is_meta:
                owners = leaf.cpu().numpy()
                if (owners[0], owners[-1]) == (0, samples - 1) and (np.diff(owners) >= 0).all():
                    return True
        return False

    def with_rows(self) -> tuple[int, ...]:
        return tuple(i for i, leaf in enumerate(self.leaves) if rows_of(leaf) == self.rows)

    def kind(self) -> Hashable:
        """What may decide the form of the outputs, whatever the number of rows."""
        return (
            torch.is_grad_enabled(),
            self.module.training,
            tuple(self.given[1]),
            call_hook.kinds_of_hooks(modules_of(self.module)),
            *(
                leaf if isinstance(leaf, bool | str | None) else getattr(leaf, "ndim", -1)
                for leaf in self.leaves
            ),
        )

    def run(self, leaves: Iterable[Any]) -> tuple[Any, list[Any]]:
        """The module's outputs for other leaves, and the arguments as it has left them."""
        named = unflatten(self._arguments, iter(leaves))
        arguments = list(named.values())
        args = [named.pop(index) for index in range(len(self.given[0]))]
        return self.module(*args, **named), arguments


class Interceptor:
    """While active, module calls go to `answer`, outside of which the modules run as usual.

    If it gives NotImplemented, the module runs whole and its own calls are intercepted.
    """

    def __init__(self, answer: Callable[[nn.Module, Any, Any], Any]) -> None:
        self._answer = weakref.WeakMethod(answer)  # Its owner holds this.
        self._thread = threading.get_ident()
        self._stance = contextlib.ExitStack()

    def __enter__(self) -> None:
        self._stance.enter_context(uncompiled())  # Compiled code calls no module that we can see.
        call_hook.interceptors.append(self)

    def __exit__(self, *_: object) -> None:
        call_hook.interceptors.remove(self)
        self._stance.close()

    def is_listening(self) -> bool:
        # A `checkpoint` in the loss runs again in backward, on a GPU in another thread.
        return threading.get_ident() == self._thread or is_in_backward()

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        answer: Any = self._answer()
        with self.paused():
            outputs = answer(module, args, kwargs)
        return (
            call_hook.call_as_usual(module, args, kwargs) if outputs is NotImplemented else outputs
        )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, compiled modules are compiled again."""
        if self not in call_hook.interceptors:
            yield
            return
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

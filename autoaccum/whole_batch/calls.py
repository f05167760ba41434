"""Intercepts the outermost module calls that a loss makes, and takes their arguments apart."""

import contextlib
import enum
import numbers
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autoaccum import _torch
from autoaccum._torch import hook_tables, modules_of, uncompiled
from autoaccum.batch.containers import children, is_sequence, rebuilt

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
        can_be_read = is_index and not _torch.is_transforming()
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
            _kinds_of_hooks(modules_of(self.module)),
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


def _kinds_of_hooks(modules: list[nn.Module]) -> tuple[Any, ...]:
    """The same for forward hooks that a loss makes anew at each call."""
    return tuple(
        (place, getattr(hook, "__code__", type(hook)))
        for place, module in enumerate(modules)
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    )


class Interceptor:
    """While active, module calls go to `answer`.

    If it gives NotImplemented, the module runs whole and its own calls are intercepted.
    """

    def __init__(self, answer: Callable[[nn.Module, Any, Any], Any]) -> None:
        self._answer = weakref.WeakMethod(answer)  # Its owner holds this.
        self._active = contextlib.ExitStack()

    def __enter__(self) -> None:
        self._active.enter_context(uncompiled())  # Compiled code calls no module that we can see.
        # A `checkpoint` in the loss runs again in backward, on a GPU in another thread.
        self._active.enter_context(_torch.handed_down(_torch.INTERCEPTOR, self))
        _torch.interceptors.append(self)

    def __exit__(self, *_: object) -> None:
        _torch.interceptors.remove(self)
        self._active.close()

    def call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        answer: Any = self._answer()
        return answer(module, args, kwargs)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, compiled modules are compiled again."""
        if self not in _torch.interceptors:
            yield
            return
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


_cuda = torch.backends.cuda
# A gradient penalty needs kernels that can be differentiated twice, and chooses them with these.
_KERNEL_FLAGS: list[tuple[Callable[[], bool], Callable[[bool], Any]]] = [
    (_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    (_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    (_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    (_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
]


class _ModuleState(NamedTuple):
    training: bool
    parameters: list[tuple[str, Any, bool]]  # Each with its name and `requires_grad`.
    hooks: list[dict[int, Any]] | None

    @classmethod
    def of(cls, module: nn.Module) -> "_ModuleState":
        tables = hook_tables(module)
        return cls(
            module.training,
            [(k, p, p is not None and p.requires_grad) for k, p in module._parameters.items()],
            [dict(table) for table in tables] if any(tables) else None,
        )

    def holds_for(self, module: nn.Module) -> bool:
        """False also where that would take time to tell."""
        if self.hooks or module.training != self.training or any(hook_tables(module)):
            return False
        for name, parameter, is_trained in self.parameters:
            is_same = module._parameters.get(name) is parameter
            if not is_same or (parameter is not None and parameter.requires_grad != is_trained):
                return False
        return True

    def write_to(self, module: nn.Module) -> None:
        vars(module)["training"] = self.training
        for index, table in enumerate(hook_tables(module)):
            table.clear()
            table.update(self.hooks[index] if self.hooks else ())
        for name, parameter, is_trained in self.parameters:
            module._parameters[name] = parameter
            if parameter is not None and parameter.requires_grad != is_trained:
                parameter.requires_grad_(is_trained)


class ModuleFlags:
    """What a loss may switch around one module call, and has switched back by backward."""

    def __init__(self, modules: list[nn.Module], device: torch.device) -> None:
        self._states = [(module, _ModuleState.of(module)) for module in modules]
        self._kernels, kind = _read_kernels(), device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        is_off = not (self._autocast[2] or torch.is_autocast_enabled(self._autocast[0]))
        return contextlib.nullcontext() if is_off else torch.autocast(*self._autocast)

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        changed = [pair for pair in self._states if not pair[1].holds_for(pair[0])]
        now, kernels = [(module, _ModuleState.of(module)) for module, _ in changed], _read_kernels()
        try:
            _write(changed, self._kernels)
            yield
        finally:
            _write(now, kernels)


def _read_kernels() -> list[bool]:
    return [read() for read, _ in _KERNEL_FLAGS]


def _write(states: list[tuple[nn.Module, _ModuleState]], kernels: list[bool]) -> None:
    for module, state in states:
        state.write_to(module)
    for (_, write), value in zip(_KERNEL_FLAGS, kernels, strict=True):
        write(value)

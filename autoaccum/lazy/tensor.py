"""The tensors that the user's code holds in place of real ones, and the storage behind them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from autoaccum import _torch
from autoaccum.lazy.graph import Value
from autoaccum.lazy.layout import Cut, Spec, Windows, locate

# These read memory without asking the dispatcher. `torch.tensor([a, b])` uses the last four so.
RAW_ACCESS = (
    *("numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "_typed_storage"),
    *("tolist", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"),
    *("__float__", "__int__", "__index__", "__bool__"),
)


class Term(NamedTuple):
    """A value whose chunks each have the shape of a sum, and add up to their part of it."""

    value: Value
    shares: tuple[float, ...] | None = None  # The weight of each chunk, in a mean.
    views: tuple[tuple[Spec, Spec], ...] = ()  # Each a layout to give a chunk, and a view of that.

    def viewed(self, layout: Spec, view: Spec) -> "Term":
        return self if view == layout else self._replace(views=(*self.views, (layout, view)))


@dataclass(eq=False)
class Cell:
    """A storage. It has a `cut` and a `value`, or waits for the next sweep, or is just `real`."""

    store: Any
    spec: Spec
    cut: Cut | None = None
    value: Value | None = None
    real: Tensor | None = None
    terms: list[Term] = field(default_factory=list)  # To be added to `real`, or else to nothing.
    combine: Callable[..., Tensor] | None = None  # In place of adding them, as for a maximum.
    is_queued: bool = False  # Whether an operator that waits for a sum will read or write it.
    host: Tensor | None = None  # The field of the batch that it stands for, until it is changed.
    parts: dict[Spec, "Cell"] = field(default_factory=dict)  # Real copies of small views.

    @property
    def waits(self) -> bool:
        return self.is_queued or bool(self.terms)


class Lazy(Tensor):
    """Autograd works above it as on any tensor. Views are only sizes and strides over one cell."""

    cell: Cell
    spec: Spec

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, spec: Spec, cell: Cell) -> "Lazy":
        self = _torch.without_memory(cls, spec, cell.store.device, cell.spec.nbytes)
        self.cell, self.spec = cell, spec
        cell.store.note(self)
        return self

    def __init__(self, spec: Spec, cell: Cell) -> None:
        pass

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """It comes here only outside its mode: in another thread, or after a failed attempt."""
        given = args, kwargs or {}
        written = _torch.written_by(func, *given)
        args, kwargs = _torch.map_only(
            Lazy, lambda t: t.exposed(any(t is w for w in written)), given
        )
        return func(*args, **kwargs)

    def located(self) -> tuple[Cut, Windows] | None:
        cell = self.cell
        return None if cell.cut is None else locate(cell.spec, cell.cut, self.spec)

    def exposed(self, may_write: bool, reason: str = "a use outside the step") -> Tensor:
        """The real tensor, for code that does not come through the mode."""
        return self.cell.store.expose(self, may_write, reason)

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, other: Tensor) -> None:
        self.point_at(other.exposed(True, "`.data =`") if type(other) is Lazy else other)

    def point_at(self, real: Tensor) -> None:
        """Takes on the storage and the layout of `real`."""
        with _torch.without_modes(), _torch.without_dispatch():
            Tensor.data.__set__(self, real)  # type: ignore[attr-defined]
            self.spec = Spec.of(real)
            storage = Spec.contiguous((self.spec.offset + self.spec.span,), real.dtype)
            start = real.detach().as_strided(storage.shape, storage.stride, 0)
        self.cell = Cell(self.cell.store, storage, real=start)


def _raw(name: str) -> Callable[..., Any]:
    may_write = RAW_ACCESS.index(name) < RAW_ACCESS.index("tolist")

    def method(self: Lazy, *args: Any, **kwargs: Any) -> Any:
        if has_torch_function_unary(self):  # The loss's record has to see which tensor it is.
            return handle_torch_function(method, (self,), self, *args, **kwargs)
        return getattr(self.exposed(may_write, f"`{name}`"), name)(*args, **kwargs)

    method.__name__ = name
    return method


for _name in RAW_ACCESS:
    setattr(Lazy, _name, _raw(_name))


def has_rows(tensor: Any) -> bool:
    """Whether it exists only as a recipe for its chunks."""
    return type(tensor) is Lazy and tensor.cell.cut is not None


def cut_of(tensor: Any) -> Cut | None:
    located = tensor.located() if type(tensor) is Lazy else None
    return None if located is None else located[0]


def spec_of(tensor: Tensor) -> Spec:
    return tensor.spec if type(tensor) is Lazy else Spec.of(tensor)


def real_copy(tensor: Tensor) -> Tensor:
    """The values of a lazy tensor, which its cell does not hold on to if it is a small view."""
    if type(tensor) is not Lazy:
        return tensor
    real = tensor.exposed(False, "the input of a module")
    tensor.cell.parts = {}
    return real


def turn_real(lazy: Lazy, real: Tensor) -> None:
    """Makes the very object that the user's code holds an ordinary tensor."""
    if lazy.requires_grad:
        grad = lazy.grad if lazy.is_leaf or lazy.retains_grad else None
        real = real.requires_grad_() if lazy.is_leaf else _InPlaceOf.apply([real], lazy)
        real.grad = grad.exposed(False) if type(grad) is Lazy else grad
    _torch.swap(lazy, real, ("cell", "spec"))


class _InPlaceOf(torch.autograd.Function):
    """Keeps a real tensor in the graph of the lazy one that it replaces."""

    @staticmethod
    def forward(ctx: Any, real: list[Tensor], lazy: Tensor) -> Tensor:
        return real.pop().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad

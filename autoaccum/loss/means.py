"""Knows which torch calls add up or average, and makes a mean of nothing 0 instead of NaN."""

import enum
import re
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from autoaccum import _torch
from autoaccum.batch.containers import tensors_in

# A float where shapes tell it. One that depends on the data stays a tensor on every device, since
# reading it would make the host wait for a GPU.
Number = float | Tensor


class Kind(enum.Enum):
    """What a torch function is to a loss."""

    SUM = enum.auto()
    MEAN = enum.auto()
    CRITERION = enum.auto()  # It has a `reduction`, as `cross_entropy` does.
    DIVISION = enum.auto()
    ESCAPE = enum.auto()  # It takes a value into Python, as `item` does.
    SIZE = enum.auto()
    QUERY = enum.auto()  # It tells nothing of the values, as `dtype` does.
    OTHER = enum.auto()


_NAMES = {
    Kind.SUM: "sum nansum count_nonzero bincount histc scatter_add scatter_add_ index_add "
    "index_add_",
    Kind.MEAN: "mean",
    Kind.CRITERION: "cross_entropy kl_div binary_cross_entropy binary_cross_entropy_with_logits",
    Kind.DIVISION: "div div_ divide true_divide __truediv__ __itruediv__",
    Kind.ESCAPE: "item tolist numpy equal allclose is_nonzero __array__ __bool__ __int__ __float__ "
    "__index__ __contains__",
    Kind.SIZE: "shape size numel nelement __len__",
    Kind.QUERY: "dim is_floating_point is_contiguous stride __format__ __repr__ __hash__",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_VIEW_ATTRIBUTES = {"T", "mT", "H", "mH", "data", "real", "imag"}
_WRITES = re.compile(r"__(i(add|sub|mul|\w*div|mod|pow|and|or|xor|[lr]shift)|setitem)__|(?!__)\w+_")
_SET_DATA = "set_data"
_LEAVE_VALUES = ("requires_grad_", "detach_", "share_memory_")
_BY_LABEL = ("cross_entropy", "nll_loss")


class Function(NamedTuple):
    name: str
    kind: Kind
    writes: bool  # Whether it changes its first argument.


class _Functions(dict[Any, Function]):
    def __missing__(self, func: Any) -> Function:
        name = getattr(func, "__name__", type(func).__name__)
        default = Kind.CRITERION if name.endswith("_loss") else Kind.OTHER
        if name == "__get__":  # An attribute, such as `x.shape`.
            name = getattr(func.__self__, "__name__", name)
            default = Kind.OTHER if name in _VIEW_ATTRIBUTES else Kind.QUERY
        if name == "__set__" and func.__self__.__name__ == "data":
            name = _SET_DATA
        self[func] = Function(name, _KINDS.get(name, default), bool(_WRITES.fullmatch(name)))
        return self[func]


FUNCTIONS = _Functions()


@dataclass(slots=True)
class Reduced:
    """What a call has added up."""

    elements: int
    count: Number | None  # What it has divided their sum by, if it is a mean.


def guarded_call(
    func: Any, args: Any, kwargs: Any, counts: bool = False
) -> tuple[Any, Reduced | None]:
    """Makes a torch call, in which 0/0 is 0. Of a sum or a mean, it also tells what was added up,
    for a caller that `counts`."""
    name, kind, writes = FUNCTIONS[func]
    if writes or kwargs or name == _SET_DATA:
        _announce_write(func, args, kwargs)
    if kind is Kind.DIVISION and len(args) == 2:
        return func(args[0], _nonzero_divisor(*args), **kwargs), None
    if not (args and isinstance(args[0], Tensor)):
        return func(*args, **kwargs), None
    if kind is Kind.CRITERION:
        return _criterion(func, name, args, kwargs, counts)
    result = func(*args, **kwargs)
    if kind is not Kind.SUM and kind is not Kind.MEAN:
        return result, None
    elements = args[0].numel() // (result.numel() or 1)
    if kind is Kind.MEAN and not elements:
        result.detach().zero_()
    return result, Reduced(elements, float(elements) if kind is Kind.MEAN else None)


def _announce_write(func: Any, args: Any, kwargs: Any) -> None:
    """Lets the step save a teacher's weights or a queue before the loss changes them."""
    name, _, writes = FUNCTIONS[func]
    target = kwargs.get("out")
    if (writes and name not in _LEAVE_VALUES) or name == _SET_DATA:
        target = args[0] if args else kwargs.get("tensor")  # As `nn.init` passes it.
    if target is not None and (model := _torch.thread.model):
        model.before_write(target)


class AnnouncedWrites(TorchFunctionMode):
    """Does that inside the modules too, where `EmptyMeans` is lifted."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_compiling():
            _announce_write(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _nonzero_divisor(total: Any, count: Any) -> Any:
    """For `(x * mask).sum() / mask.sum()`. Any other total than 0 still becomes infinite."""
    if not isinstance(total, Tensor) or total.ndim:
        return count
    if not isinstance(count, Tensor):
        return (total == 0).to(total.dtype) if count == 0 else count
    if count.ndim or count.requires_grad:
        return count
    return torch.where(torch.logical_or(total.detach(), count), count, 1)


def _criterion(
    func: Any, name: str, args: Any, kwargs: Any, counts: bool
) -> tuple[Any, Reduced | None]:
    reduction, weight = kwargs.get("reduction"), kwargs.get("weight")
    is_legacy = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
    has_own_mean = weight is not None and name in ("mse_loss", "l1_loss")
    if reduction not in ("mean", "sum", "batchmean") or is_legacy or has_own_mean:
        return func(*args, **kwargs), None
    inputs, target = args[:2]
    if name not in _BY_LABEL or target.is_floating_point():
        # Only the ratio between micro-batches matters, so features may count as elements too.
        elements = inputs.shape[1] if name == "ctc_loss" else max(inputs.numel(), target.numel())
        size = float(len(inputs) if reduction == "batchmean" else elements)
        result = func(*args, **kwargs)
        if not size:
            result.detach().zero_()
        return result, Reduced(elements, None if reduction == "sum" else size)
    if reduction == "sum":
        return func(*args, **kwargs), Reduced(target.numel(), None)
    if counts or weight is not None:
        is_counted = target != kwargs["ignore_index"]
        weights = is_counted if weight is None else weight[target * is_counted] * is_counted
        count = weights.sum(dtype=widest(target))
        is_empty, reduced = count.logical_not(), Reduced(target.numel(), count)
    else:  # This takes fewer kernels.
        is_empty, reduced = (target == kwargs["ignore_index"]).all(), None
    if inputs.requires_grad and (weight is not None or kwargs.get("label_smoothing")):
        # These two divide by the count in backward too.
        inputs = inputs.view_as(inputs)
        inputs.register_hook(lambda grad: grad if grad is None else grad.masked_fill(is_empty, 0))
    result = func(inputs, *args[1:], **kwargs)
    result.detach().masked_fill_(is_empty, 0)
    return result, reduced


def ratio(total: Number, count: Number) -> Number:
    """The quotient, or 0 where there is nothing to divide by."""
    if not isinstance(count, Tensor):
        return total / count if count else total * 0.0
    count = count if count.is_floating_point() else count * 1.0
    return total / count.masked_fill(count.logical_not(), torch.inf)


def widest(tensor: Tensor) -> torch.dtype:
    """The type in which numbers are added up on this tensor's device."""
    return torch.float32 if tensor.is_mps else torch.float64


def read_at_once(tensors: list[Any]) -> Tensor:
    """All of their numbers in one float64 vector on the host, which waits for the device once."""
    flat = [tensor.detach().flatten() for tensor in tensors]
    on_device = [tensor for tensor in flat if not tensor.is_cpu]
    if on_device:
        first = on_device[0]
        joined = torch.cat([tensor.to(first.device, widest(first)) for tensor in on_device])
        parts = iter(joined.cpu().split(list(map(len, on_device))))
        flat = [tensor if tensor.is_cpu else next(parts) for tensor in flat]
    return torch.cat([tensor.double() for tensor in flat]) if flat else torch.empty(0, device="cpu")


class OpaqueModules:
    """Remembers which classes of module have parameters and return no scalar. A mode is lifted
    inside those, so a network's layers run at full speed and only its loss is watched."""

    def __init__(self) -> None:
        self.known: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()

    def learn(self, kind: type, module: nn.Module, outputs: Any) -> None:
        has_scalar = any(not t.ndim and t.is_floating_point() for t in tensors_in(outputs))
        has_parameters = any(True for _ in module.parameters())
        self.known[kind] = has_parameters and not has_scalar


class EmptyMeans(TorchFunctionMode):
    """Surrounds a loss, so that a term with nothing to count adds 0 to its value and gradient."""

    is_deep = False  # Whether compiled modules are running uncompiled, and can be watched.

    def __init__(self, opaque: OpaqueModules) -> None:
        self._opaque = opaque

    def __enter__(self) -> Any:
        self._outer, _torch.thread.mode = _torch.thread.mode, self
        _torch.push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _torch.pop_mode()
        _torch.thread.mode, self._outer = self._outer, None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_compiling():
            return func(*args, **(kwargs or {}))
        return guarded_call(func, args, kwargs or {})[0]

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        compiled = _torch.compiled_part(module)
        kind = type(module if compiled is None else compiled)
        is_opaque = self._opaque.known.get(kind)
        is_lifted = is_opaque or (compiled is not None and not self.is_deep)
        if not is_lifted or _torch.current_mode() is not self:
            outputs = _torch.call_as_usual(module, args, kwargs)
            if is_opaque is None:
                self._opaque.learn(kind, module, outputs)
            return outputs
        _torch.thread.mode = None
        _torch.pop_mode()
        try:
            return self._call_opaque(kind, module, args, kwargs)
        finally:
            _torch.push_mode(self)
            _torch.thread.mode = self

    def _call_opaque(self, kind: type, module: nn.Module, args: Any, kwargs: Any) -> Any:
        outputs = _torch.call_as_usual(module, args, kwargs)
        if type(outputs) is not Tensor or not outputs.ndim:  # Given labels, it may return a loss.
            self._opaque.learn(kind, module, outputs)
        return outputs


_torch.hide_from_compiler(OpaqueModules.learn)
_torch.hide_from_compiler(AnnouncedWrites.__torch_function__)
_torch.hide_from_compiler(_torch.compiled_part)
_torch.hide_from_compiler(EmptyMeans.__torch_function__)
_torch.hide_from_compiler(EmptyMeans.call_module, with_callees=False)
_torch.hide_from_compiler(EmptyMeans._call_opaque, with_callees=False)

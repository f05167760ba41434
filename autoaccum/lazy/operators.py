"""Reads a call of an operator: what it writes to, and the shapes of what it will return."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoaccum import _torch
from autoaccum.lazy.graph import mispredicted
from autoaccum.lazy.layout import Spec, is_dense
from autoaccum.lazy.signatures import Signature, signature_of
from autoaccum.lazy.tensor import spec_of

_MOST_REMEMBERED = 2**14  # Shapes. Padded text brings new ones with every batch.
_IGNORE_VALUES = ("new_empty", "new_zeros", "new_ones", "new_full", "is_pinned")


class Operator(NamedTuple):
    name: str
    parameters: list[str]
    defaults: dict[str, Any]
    may_write: bool
    is_view: bool
    changes_view: bool  # As `unsqueeze_` does.
    is_composite: bool
    is_random: bool
    reads_no_values: bool  # It uses only the shape of its first argument, as `zeros_like` does.


@functools.cache
def operator_of(func: Any) -> Operator:
    name, parameters = func.overloadpacket.__name__, func._schema.arguments
    return Operator(
        name if func.namespace == "aten" else str(func.overloadpacket),
        [parameter.name for parameter in parameters],
        {p.name: p.default_value for p in parameters if p.has_default_value()},
        func._schema.is_mutable or name.endswith("_batch_norm"),
        func.is_view or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),
        torch.Tag.inplace_view in func.tags and name not in ("resize_", "resize_as_", "set_"),
        _torch.is_composite(func),
        torch.Tag.nondeterministic_seeded in func.tags,
        func.namespace == "aten" and (name.endswith("_like") or name in _IGNORE_VALUES),
    )


@functools.cache
def _with_generator(func: Any) -> Any:
    def others(overload: Any) -> list[tuple[str, Any]]:
        return [(p.name, p.type) for p in overload._schema.arguments if p.name != "generator"]

    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    takers = (own for own in overloads if "generator" in operator_of(own).parameters)
    return next((own for own in takers if others(own) == others(func)), None)


class Call:
    """Holds its tensors apart from the other arguments, so that a recipe need not keep them."""

    __slots__ = ("_keywords", "_places", "_values", "func", "operator", "tensors")

    def __init__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.func, self.operator = func, operator_of(func)
        self._values, self._keywords = [*args, *kwargs.values()], tuple(kwargs)
        self.tensors: list[Any] = []
        self._places: list[tuple[int, int | None]] = []
        for place, value in enumerate(self._values):
            if isinstance(value, Tensor):
                self._take(value, place, None)
                self._values[place] = None
            elif isinstance(value, (list, tuple)):
                for item, own in enumerate(value):
                    if isinstance(own, Tensor):
                        self._take(own, place, item)
                self._values[place] = [None if isinstance(v, Tensor) else v for v in value]

    def _take(self, tensor: Tensor, place: int, item: int | None) -> None:
        self.tensors.append(tensor)
        self._places.append((place, item))

    @property
    def names(self) -> list[str]:
        """The names of the arguments that were given."""
        positional = len(self._values) - len(self._keywords)
        return [*self.operator.parameters[:positional], *self._keywords]

    def named(self, tensors: Sequence[Any] | None = None) -> dict[str, Any]:
        """All arguments by name, with the defaults."""
        values = _filled(self._values, self._places, self.tensors if tensors is None else tensors)
        return self.operator.defaults | dict(zip(self.names, values, strict=True))

    def function(self, **changes: Any) -> Callable[..., Any]:
        """The operator as a function of its tensors, with `changes` to the other arguments."""
        func, places, keywords = self.func._op, self._places, self._keywords
        values = self._values
        if changes:
            values = [changes.get(*pair) for pair in zip(self.names, values, strict=True)]
        positional = len(values) - len(keywords)

        def run(*tensors: Tensor) -> Any:
            given = _filled(values, places, tensors)
            if not keywords:
                return func(*given)
            return func(*given[:positional], **dict(zip(keywords, given[positional:], strict=True)))

        return run

    def drawing_from(self, generator: torch.Generator) -> "Call | None":
        """The same call with that generator. None if no overload of the operator takes one."""
        if (func := _with_generator(self.func)) is None:
            return None
        given = zip(self.names, _filled(self._values, self._places, self.tensors), strict=True)
        return Call(func, (), dict(given) | {"generator": generator})

    def written(self) -> list[Tensor]:
        if not self.operator.may_write:
            return []
        return _torch.written_by(self.func, (), self.named())

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers. Attention is tagged as random even without dropout."""
        return self.operator.is_random and self.named().get("dropout_p") != 0

    def key(self) -> Hashable:
        """Equal for calls whose results have the same shapes. Only whether a float is 0 matters."""
        tensors = [(spec_of(tensor), tensor.device) for tensor in self.tensors]
        return self.func, self._keywords, *self._places, *tensors, *map(_frozen, self._values)

    def letters(self, signature: Signature) -> list[str]:
        """The letters that `signature` gives each of the tensors."""
        names, found = self.names, list[str]()
        lists = {name: iter(own) for name, own in signature.inputs.items() if isinstance(own, list)}
        for place, _ in self._places:
            own = signature.inputs.get(names[place], "")
            found.append(own if isinstance(own, str) else next(lists[names[place]]))
        return found


def _filled(values: list[Any], places: Any, tensors: Sequence[Any]) -> list[Any]:
    filled = values.copy()
    for (place, item), tensor in zip(places, tensors, strict=True):
        if item is None:
            filled[place] = tensor
        else:
            if filled[place] is values[place]:
                filled[place] = values[place].copy()
            filled[place][item] = tensor
    return filled


def _frozen(value: Any) -> Any:
    kind = type(value)
    if kind is list:
        return tuple(map(_frozen, value))
    return (kind, bool(value)) if kind is float else (kind, value) if kind is bool else value


class Shapes(NamedTuple):
    """What a call will return."""

    specs: list[Spec | None]  # None for a result that is no tensor.
    constants: list[Any]  # Those results.
    is_single: bool
    is_here: bool  # Whether all of its tensors are on the device that is cut.
    signature: Signature | None
    letters: list[str]  # Of its tensors, if it has a signature.
    flops: float

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs if spec)


_known: dict[Hashable, Shapes | None] = {}


def shapes_of(call: Call, device: torch.device) -> Shapes | None:
    """None if they depend on values, as those of `nonzero` do, or cannot be known."""
    if call.func.namespace != "aten" or call.func in mispredicted:
        return None
    key = call.key(), device, torch.get_default_dtype()
    try:
        return _known[key]  # In one look, since another thread may clear it.
    except KeyError:
        if len(_known) > _MOST_REMEMBERED:
            _known.clear()
            _torch.forget_fake_shapes()
    return _known.setdefault(key, _infer(call, device))


def _infer(call: Call, device: torch.device) -> Shapes | None:
    # Not on the meta device, which has the dtypes and strides of CUDA's kernels.
    with _torch.fake_tensors():
        tensors = [spec_of(tensor).empty(tensor.device) for tensor in call.tensors]
        try:
            result = call.function()(*tensors)
        except Exception:  # If the call is at fault, the real operator will say so.
            return None
    results = list(result) if isinstance(result, tuple | list) else [result]
    arguments = call.named(tensors)
    wanted = (
        arguments.get("output_mask") or arguments.get("grad_input_mask") or [True] * len(results)
    )
    results = [own if is_wanted else None for own, is_wanted in zip(results, wanted, strict=True)]
    made = [own if isinstance(own, Tensor) else None for own in results]
    if not any(own is not None for own in made):
        return None
    if any(own.layout is not torch.strided for own in made if own is not None):
        return None
    specs = [None if own is None else Spec.of(own) for own in made]
    if call.operator.name == "native_layer_norm" and arguments["weight"] is not None:
        _correct_statistics(specs, arguments["weight"])
    if not call.written() and not all(is_dense(s) for s in specs if s and s.nbytes):
        return None
    here = [own for own in (*tensors, *made[1:]) if own is not None and own.ndim > 1]
    is_here = all(own.device == device for own in (*here, next(t for t in made if t is not None)))
    signature = signature_of(call.func, arguments, made)
    return Shapes(
        specs,
        [None if isinstance(own, Tensor) else own for own in results],
        not isinstance(result, tuple | list),
        is_here and all(tensor.device == device for tensor in tensors if tensor.ndim),
        signature,
        call.letters(signature) if signature else [],
        _flops(call.operator.name, arguments, specs),
    )


def _correct_statistics(specs: list[Any], weight: Tensor) -> None:
    """With half-precision inputs and float32 weights, the CPU's kernel keeps them in float32."""
    wide = torch.promote_types(specs[1].dtype, weight.dtype)
    specs[1:] = [spec._replace(dtype=wide) for spec in specs[1:]]


def _flops(name: str, arguments: dict[str, Any], specs: list[Any]) -> float:
    """Roughly, and only where they outweigh the bytes."""
    if name.startswith("convolution"):
        sides = [arguments["input"].shape, arguments.get("grad_output", specs[0]).shape]
        return (
            2
            * math.prod(sides[not arguments["transposed"]])
            * math.prod(arguments["weight"].shape[1:])
        )
    if name in ("mm", "addmm", "bmm", "baddbmm"):
        second = arguments["mat2" if "mat2" in arguments else "batch2"]
        return 2 * math.prod(specs[0].shape) * second.shape[-2]
    if name.startswith("_scaled_dot_product"):
        return 4 * arguments["query"].numel() * arguments["key"].shape[-2]
    return 0

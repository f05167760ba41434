"""Records the torch calls that a loss makes on one micro-batch.

The record is cheap, since it is taken in every micro-batch. It holds no activations, and does not
know where the samples lie. `inspection.py` finds that out, once for each kind of record.
"""

import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from autoaccum import _torch
from autoaccum.batch.containers import tensors_in
from autoaccum.loss.means import (
    FUNCTIONS,
    EmptyMeans,
    Kind,
    Number,
    OpaqueModules,
    Reduced,
    guarded_call,
)

LOSS = "<loss>"  # The output that is trained, beside the named losses.

# The names of nodes that are no torch calls.
INPUT = "an input"  # A field of the batch, a parameter, or any other tensor from outside.
MODULE = "a module"
UNSEEN = "a compiled or custom function"
DECLARED = "a declared term"
NUMBER = "a Python number"
HOOK = "register_hook"  # As an escape: one pass would show it gradients of another scale.

_SMALL = 4096  # Elements. Larger results are not held, since they may be activations.
_SELECTIONS = {"masked_select", "nonzero", "argwhere", "unique", "unique_consecutive"}
_MAY_SELECT = {*_SELECTIONS, "where", "__getitem__"}
_NUMBERS = (int, float, np.integer, np.floating)


class Node:
    """One tensor that the loss has made or used. In `args`, nodes stand for tensors."""

    func: Any = None
    args: Any = ()
    kwargs: Mapping[str, Any] = {}
    output = -1  # Which of the call's results it is, if there are several.
    site: Hashable = None  # Where the call is made, if it has Python numbers among its arguments.
    value: Any = None  # The tensor itself, if it is small or a sum.
    reduced: Reduced | None = None
    is_total = False  # Whether `value` has yet to be divided by its count, as in `Loss`.
    is_selection = False  # Whether its shape depends on the data, as that of `x[mask]` does.
    inner: "Record | None" = None  # The calls inside a module, if they were recorded.
    unused: Sequence["Node"] = ()  # The parents which those calls have passed over.
    place = 0  # In the record.
    ref: Any = None

    def __init__(self, name: str, parents: list["Node"], tensor: Tensor) -> None:
        self.name, self.parents = name, parents
        self.shape, self.dtype, self.has_grad = tensor.shape, tensor.dtype, tensor.requires_grad

    @property
    def is_plain_sum(self) -> bool:
        return self.reduced is not None and self.reduced.count is None


class Escape(NamedTuple):
    """A value that the loss has taken into Python, as with `.item()` or an `if`."""

    node: Node
    function: str
    answer: Any
    nodes_before: int

    @property
    def may_choose(self) -> bool:
        """Whether it can still change a loss that exists already. Numbers are then for a log."""
        return self.function == HOOK or type(self.answer) is bool


class Record(NamedTuple):
    """The calls that the outputs depend on, in order. Records with one `key` have one form."""

    nodes: list[Node]
    outputs: dict[str, Node]
    escapes: list[Escape]  # Those that may have shaped the loss.
    key: Hashable
    passed_over: int  # The losses that were made before this one, and that it does not use.

    def answers(self) -> list[Any]:
        return [escape.answer for escape in self.escapes]


def numbers_in(value: Any) -> Iterator[Any]:
    """The Python numbers among a call's arguments."""
    if isinstance(value, _NUMBERS):
        if not isinstance(value, bool):
            yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from numbers_in(item)
    elif isinstance(value, Mapping):
        yield from numbers_in(list(value.values()))


class Recorder(EmptyMeans):
    """`answers` are given to the loss's escapes, in order, in place of its tensors' own values.
    That sends other samples down the same branches. If it is `deep`, each opaque module gets a
    record of its own."""

    _HIDES_FUNCTIONS = True

    def __init__(self, opaque: OpaqueModules, answers: Any = (), deep: bool = False) -> None:
        self._opaque, self._answers, self.is_deep = opaque, answers, deep
        self.nodes: list[Node] = []
        self.escapes: list[Escape] = []
        self._by_id: dict[int, Node] = {}
        self._held: list[Node] = []
        self._answered = 0
        self._in_function: dict[Node, bool] | None = None  # Whether each is from outside of it.
        # If it is deep, all its calls, and the shapes of the tensors whose sizes it has asked for.
        self.calls: list[tuple[Any, Any, Any]] = []
        self.shapes: list[torch.Size] = []
        self._has_numbers = self._has_zero = False  # Among the arguments of the latest call.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        name, kind, writes = FUNCTIONS[func]
        if kind is Kind.QUERY:
            return func(*args, **kwargs)
        if not torch.is_grad_enabled() and self._HIDES_FUNCTIONS and _torch.is_in_custom_function():
            return self._hidden_call(func, name, args, kwargs)
        self._in_function = None
        if kind is Kind.SIZE:
            return self._size(func, args, kwargs)
        if kind is Kind.ESCAPE:
            return self._escape(self.node_of(args[0]), name, func(*args, **kwargs))
        if name == HOOK:
            return self._hook(func, *args)
        parents: list[Node] = []
        self._has_numbers = self._has_zero = False
        has_likeness = name in ("to", "type_as") or name.startswith("new_")
        template = self._template(_without_likeness(name, args) if has_likeness else args, parents)
        keywords = kwargs and dict(
            zip(kwargs, self._template(kwargs.values(), parents), strict=True)
        )
        if self.is_deep:
            args, kwargs = self._note_call(func, args, kwargs, template, keywords)
        if writes and args:
            self._protect(args[0])
        result, reduced = guarded_call(func, args, kwargs, counts=True)
        made = args[0] if name == "__setitem__" else result
        if name == "linear_cross_entropy" and not result.ndim:
            name = UNSEEN  # It is fused, and hides its count.
        is_selection = name in _MAY_SELECT and _selects(name, args)
        for parent in parents:
            is_selection |= parent.is_selection
        site = (_call_site(), self._has_zero) if self._has_numbers else None
        for output, tensor in _results(made):
            node = self._add(name, parents, tensor, holds=reduced is not None)
            node.func, node.args, node.kwargs, node.output = func, template, keywords, output
            node.site, node.reduced, node.is_selection = site, reduced, is_selection
            if writes and (base := tensor._base) is not None and (whole := self._known(base)):
                self._add("a write to a view", [whole, node], base)
        return result

    def _call_opaque(self, kind: type, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.is_deep:
            call = partial(super()._call_opaque, kind, module, args, kwargs)
            self._add_module(args, kwargs, *(found := record_inside(call)))
            return found[0]
        outputs = super()._call_opaque(kind, module, args, kwargs)
        self._add_module(args, kwargs, outputs, None, ())
        return outputs

    def _add_module(
        self, args: Any, kwargs: Any, outputs: Any, inner: Record | None, used: Any
    ) -> None:
        parents, is_selection = [], False
        for given in (*args, *kwargs.values()):
            for tensor in (given,) if type(given) is Tensor else tensors_in(given):
                if parent := self._known(tensor):
                    parents.append(parent)
                    is_selection |= parent.is_selection
        for output, tensor in enumerate(
            (outputs,) if type(outputs) is Tensor else tensors_in(outputs)
        ):
            is_loss = not tensor.ndim and tensor.is_floating_point()
            node = self._add(UNSEEN if is_loss else MODULE, parents, tensor)
            node.output, node.is_selection, node.inner = output, is_selection, inner
            if inner:
                node.args = list(numbers_in([args, kwargs]))
                node.unused = [parent for parent in parents if id(parent.ref()) not in used]

    # After the loss has returned.

    def node_of(self, tensor: Tensor) -> Node:
        node = self._known(tensor)
        if node is None:
            # Fields of a batch may be one tensor in one call and two in the next, so each use of
            # an input is a node of its own.
            node = Node(INPUT if tensor.grad_fn is None else UNSEEN, [], tensor)
            return self._append(node, tensor, holds=isinstance(tensor, nn.Parameter))
        if tensor.requires_grad and not node.has_grad:
            # Only the forward of a custom Function is seen, and that runs without gradients.
            return self._add(UNSEEN, [node], tensor)
        return node

    def declare(self, value: Tensor, count: Number | None, is_total: bool, elements: int) -> Node:
        """A node for a term that is known, or taken, to be a mean with this count or a sum."""
        node = Node(DECLARED, [], value)
        node.reduced, node.is_total = Reduced(elements, count), is_total
        return self._append(node, value, holds=True)

    def add_up(self, nodes: list[Node]) -> Node:
        total = nodes[0]
        for other in nodes[1:]:
            parents, total = [total, other], Node("add", [], torch.empty((), device="meta"))
            total.func, total.args, total.parents = torch.add, parents, parents
            total.has_grad = any(parent.has_grad for parent in parents)
            self.nodes.append(total)
        return total

    def number(self, value: Any, taken: Any) -> Node:
        """A node for a Python number that the loss has returned under a name. Equal small ints are
        one object, so it passes over the nodes that other names have `taken`."""
        nodes = [escape.node for escape in self.escapes if escape.answer is value]
        if nodes:
            return next((node for node in nodes if node not in taken), nodes[0])
        # After an escape, it may have been computed from the batch's values in any way.
        node = Node(UNSEEN if self.escapes else NUMBER, [], torch.empty((), device="meta"))
        node.func, node.args = _as_tensor, [value]
        self.nodes.append(node)
        return node

    def record(self, outputs: dict[str, Node], trained: list[Node]) -> Record:
        """Leaves out what is only for a log: the calls that no output depends on, and values that
        escaped after the `trained` terms were made."""
        escapes, end = self.escapes, -1
        if escapes:
            end = max((self.nodes.index(n) for n in trained if n.name != DECLARED), default=-1)
            escapes = [e for e in escapes if e.nodes_before <= end or (end >= 0 and e.may_choose)]
        needed, nodes = {*outputs.values(), *(escape.node for escape in escapes)}, []
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(node.parents)
                nodes.append(node)
        nodes.reverse()
        # In `a if a.item() < b.item() else b`, this is all that tells the two branches apart.
        passed_over = sum(
            node.has_grad and not node.shape and node not in needed
            for node in self.nodes[: end + 1]
        )
        key: list[Hashable] = [passed_over]
        for place, node in enumerate(nodes):
            node.place, is_sum = place, node.reduced and node.reduced.count is None
            key += node.name, node.output, node.site, node.has_grad, is_sum, node.is_total
            for parent in node.parents:
                key.append(parent.place)
        for name, node in outputs.items():
            key += name, node.place
        for escape in escapes:
            key += escape.function, escape.node.place
        return Record(nodes, outputs, escapes, tuple(key), passed_over)

    def release(self) -> None:
        """Lets go of all tensors, and so of the graphs of those that no backward pass has freed."""
        for node in self._held:
            node.value = None
        self._held = []

    # While it runs.

    def _hidden_call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """A custom Function may loop over chunks, so its results only show what went into it."""
        met = self._in_function = self._in_function or {}
        for node in filter(None, map(self._known, tensors_in([args, kwargs]))):
            met.setdefault(node, True)
        result = guarded_call(func, args, kwargs)[0]
        for _, tensor in _results(args[0] if name == "__setitem__" else result):
            inputs = [node for node, is_input in met.items() if is_input]
            met[self._add(UNSEEN, inputs, tensor)] = False
        return result

    def _escape(self, node: Node, name: str, answer: Any) -> Any:
        given = self._answers[self._answered : self._answered + 1]
        if given and type(given[0]) is type(answer):  # Or it is one that the record left out.
            self._answered += 1
            answer = given[0] if type(answer) in (bool, int, float) else answer
        self.escapes.append(Escape(node, name, answer, len(self.nodes)))
        return answer

    def _size(self, func: Any, args: Any, kwargs: Any) -> Any:
        shape, node = args[0].shape, self._known(args[0])
        if node is not None and node.is_selection and shape:
            # The length of `x[mask]` is `mask.sum().item()` by another name.
            count = self._add("sum", [node], torch.tensor(shape[0], device="cpu"))
            count.reduced = Reduced(shape[0], None)
            shape = (self._escape(count, "len", shape[0]), *shape[1:])
        elif self.is_deep:
            shape = self._note_shape(shape)
        else:
            return func(*args, **kwargs)
        return func(torch.empty(shape, device="meta"), *args[1:], **kwargs)

    def _hook(self, func: Any, tensor: Tensor, hook: Any) -> Any:
        owner = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if not owner.startswith(("torch.", "autoaccum.")):
            self._escape(self.node_of(tensor), HOOK, None)
        return func(tensor, hook)

    def _note_shape(self, shape: torch.Size) -> Any:
        self.shapes.append(shape)
        return shape

    def _note_call(self, func: Any, args: Any, kwargs: Any, *templates: Any) -> tuple[Any, Any]:
        self.calls.append((func, *templates))
        return args, kwargs

    def _template(self, values: Any, parents: list[Node]) -> list[Any]:
        """`values` with nodes in place of tensors. Those nodes are added to `parents`."""
        template = []
        for value in values:
            kind = type(value)
            if kind is float or kind is int:
                self._has_numbers = True
                self._has_zero |= not value
            elif kind is tuple or kind is list:
                value = kind(self._template(value, parents))
            elif kind is slice:
                ends = value.start, value.stop
                parents += [self.node_of(end) for end in ends if isinstance(end, Tensor)]
            elif isinstance(value, Tensor):
                parents.append(value := self.node_of(value))
            elif isinstance(value, np.number):
                self._template([value.item()], parents)
            template.append(value)
        return template

    def _known(self, tensor: Tensor) -> Node | None:
        node = self._by_id.get(id(tensor))
        return node if node is not None and node.ref() is tensor else None

    def _add(self, name: str, parents: list[Node], tensor: Tensor, holds: bool = False) -> Node:
        node = self._by_id[id(tensor)] = Node(name, parents, tensor)
        return self._append(node, tensor, holds)

    def _append(self, node: Node, tensor: Tensor, holds: bool) -> Node:
        node.ref = weakref.ref(tensor)
        self.nodes.append(node)
        if holds or node.shape.numel() <= _SMALL:
            node.value = tensor
            self._held.append(node)
        return node

    def _protect(self, tensor: Any) -> None:
        """Before `loss += other`, the nodes that hold `loss` get a copy of it."""
        if type(tensor) is not Tensor:
            return
        base = tensor if tensor._base is None else tensor._base
        for node in self._held:
            if type(node.value) is Tensor and (node.value is base or node.value._base is base):
                with torch.enable_grad():
                    node.value = node.value.clone()


class Pretender(Recorder):
    """Tells the loss that its tensors have other `shapes`, as they would in a large batch. That
    shows what `max(len(x), 8)` or `if len(x) > 8` would do there, without the memory.

    The calls still have to work, so each runs with the numbers that it had in an `honest` run.
    """

    def __init__(self, honest: Recorder, shapes: list[Any]) -> None:
        super().__init__(honest._opaque, honest._answers, deep=True)
        self._script, self._told = iter(honest.calls), iter(shapes)
        self.has_strayed = False  # Whether its calls are others than the honest run's.

    def _note_shape(self, shape: torch.Size) -> Any:
        return shape if self.has_strayed else next(self._told, shape)

    def _note_call(self, func: Any, args: Any, kwargs: Any, *templates: Any) -> tuple[Any, Any]:
        expected, honest_args, honest_kwargs = next(self._script, (None, (), {}))
        self.has_strayed |= expected != func or honest_kwargs.keys() != kwargs.keys()
        if self.has_strayed:
            return args, kwargs
        keywords = {key: _with_numbers_of(honest_kwargs[key], own) for key, own in kwargs.items()}
        return tuple(map(_with_numbers_of, honest_args, args)), keywords


def _with_numbers_of(honest: Any, own: Any) -> Any:
    if not any(True for _ in tensors_in(own)):
        return honest
    return type(own)(map(_with_numbers_of, honest, own)) if type(own) in (tuple, list) else own


def record_inside(call: Callable[[], Any]) -> tuple[Any, Record, set[int]]:
    """A module call's outputs, the record of each, and the ids of the tensors that it has used."""
    with _InnerRecorder(OpaqueModules()) as recorder:
        outputs = call()
    with _torch.without_modes():
        ends = {str(place): recorder.node_of(end) for place, end in enumerate(tensors_in(outputs))}
    used = {id(node.ref()) for node in recorder.nodes if not node.parents}
    return outputs, recorder.record(ends, []), used


class _InnerRecorder(Recorder):
    """Records all that happens inside one opaque module, where only shapes are of interest."""

    _HIDES_FUNCTIONS = False  # A re-entrant `checkpoint` is one, and may hold whole blocks.

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _torch.call_as_usual(module, args, kwargs)

    def _size(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def _append(self, node: Node, tensor: Tensor, holds: bool) -> Node:
        node.ref = weakref.ref(tensor)
        self.nodes.append(node)
        return node


class Like(NamedTuple):
    """In place of an argument that gives only its type and device, as in `x.new_zeros(())`."""

    dtype: torch.dtype
    device: torch.device


def _without_likeness(name: str, args: Any) -> Any:
    place = 0 if name.startswith("new_") else 1
    if place >= len(args) or not isinstance(like := args[place], Tensor):
        return args
    return [*args[:place], Like(like.dtype, like.device), *args[place + 1 :]]


def _results(made: Any) -> list[tuple[int, Tensor]]:
    if isinstance(made, Tensor):
        return [(-1, made)]
    items = enumerate(made) if isinstance(made, tuple | list) else ()
    return [(place, item) for place, item in items if isinstance(item, Tensor)]


def _selects(name: str, args: Any) -> bool:
    if name != "__getitem__":
        return name in _SELECTIONS or (name == "where" and len(args) == 1)
    indices = args[1] if isinstance(args[1], tuple) else args[1:]
    return any(getattr(index, "dtype", None) is torch.bool for index in indices)


def _call_site() -> tuple[int, int]:
    """`total / 8` and `total / len(x)` make the same call, so only their lines tell them apart."""
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    return frame.f_code.co_firstlineno, frame.f_lineno


def _as_tensor(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64, device="cpu")


_torch.hide_from_compiler(Recorder.__torch_function__)
_torch.hide_from_compiler(Recorder._add_module)
_torch.hide_from_compiler(Recorder._call_opaque, with_callees=False)

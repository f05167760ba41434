"""Finds the sums in a record, and any call by which one sample affects another.

It is given the records of one sample, repeated a different number of times. The axes that differ
between them hold the samples. No call may pool, pair, sort, scan or pick along those, except for a
sum or a mean. This goes by structure alone, so it holds whatever the data are.
"""

import enum
import math
import zlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import nn

from autoaccum.facts import Doubt, Form, Severity
from autoaccum.loss.record import (
    DECLARED,
    HOOK,
    INPUT,
    LOSS,
    MODULE,
    NUMBER,
    UNSEEN,
    Node,
    Record,
    numbers_in,
)

# Calls that work along a dimension: its place among the arguments, and its default. None is all.
_SCANS = {
    **dict.fromkeys(("softmax", "log_softmax", "softmin"), (1, -1)),
    **dict.fromkeys(("cumsum", "cumsum_", "cumprod", "cummax", "cummin", "logcumsumexp"), (1, 0)),
    "normalize": (2, 1),
}
_REORDERS = {
    **dict.fromkeys(("sort", "argsort"), (1, -1)),
    **dict.fromkeys(("topk", "diff"), (2, -1)),
    "roll": (2, None),
    "flip": (1, None),
    **dict.fromkeys(("flipud", "msort", "batch_norm"), (math.inf, 0)),
    **dict.fromkeys(("unique", "unique_consecutive", "searchsorted", "take"), (math.inf, None)),
}
_PICKS = {
    **dict.fromkeys(("gather", "index_select", "index_add", "index_add_", "index_copy"), (1, 0)),
    **dict.fromkeys(("scatter", "scatter_", "scatter_add", "scatter_add_"), (1, 0)),
    **dict.fromkeys(("scatter_reduce", "scatter_reduce_"), (1, 0)),
    "take_along_dim": (2, None),
}
_CUTS = {
    **dict.fromkeys(("chunk", "split", "split_with_sizes", "tensor_split"), (2, 0)),
    **dict.fromkeys(("unbind", "narrow", "select"), (1, 0)),
}
_ALONG = _SCANS | _REORDERS | _PICKS | _CUTS
_INDEXING = ("__getitem__", "__setitem__")
# Calls that only rearrange a tensor. They may be told the number of samples.
_SHAPING = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("contiguous", "to", "long"),
    *("expand", "broadcast_to", "repeat", "repeat_interleave", "tile", *_CUTS, *_INDEXING),
}
# Indices from these take each sample once, in its order.
_OWN_INDICES = ("nonzero", "argwhere", "where")
_EXTREMES = ("any", "all", "_is_any_true", "_is_all_true", "max", "min", "amax", "amin")
_PRODUCTS = ("matmul", "__matmul__", "mm", "einsum", "linear", "cdist", "outer", "tensordot")


class _Role(enum.Enum):
    ROWS = enum.auto()  # It has an axis of samples.
    SUM = enum.auto()
    TAPE = enum.auto()  # A figure of the whole batch, made from sums.
    SHARED = enum.auto()  # It does not depend on the samples.


_FIGURES = (_Role.SUM, _Role.TAPE)
_declared_forms: dict[Hashable, Form] = {}


class Larger(NamedTuple):
    record: Record
    growth: float  # How many times the small record's samples it has.


class Inspection:
    """All records have one key. In the `pretended` one, only the Python numbers are larger.

    Where no second size can be run, the samples are taken to lie along the first axis. Where they
    lie `end_to_end`, as packed tokens and a graph's nodes do, sound code indexes along them too, so
    that is left to a comparison.
    """

    def __init__(
        self,
        small: Record,
        large: Larger | None,
        pretended: Larger | None = None,
        samples: int = 0,
        end_to_end: bool = False,
        is_inner: bool = False,
    ) -> None:
        self._small, self._samples = small, samples
        self._end_to_end, self._is_inner, self._is_blind = end_to_end, is_inner, large is None
        self._larger = list(filter(None, (large, pretended)))
        self._places = {node: place for place, node in enumerate(small.nodes)}
        self._asked = small  # Or a record that was given other answers.
        self._axes: dict[Node, set[int]] = {}
        self._roles: dict[Node, _Role] = {}
        self._doubts: dict[Node, Doubt | None] = {}
        self._walk()

    def read(
        self, ask: Callable[[list[Any]], Record | None] | None = None
    ) -> tuple[Form, dict[str, Doubt]]:
        """The form, and the doubts about each output, which leave the form unfit for that one.

        `ask(answers)` records the small size again, with other answers for its escapes.
        """
        small, general = self._small, None
        replayed = [self._is_replayed(escape.node, escape.answer) for escape in small.escapes]
        numbers = [
            is_replayed and not isinstance(escape.answer, bool)
            for escape, is_replayed in zip(small.escapes, replayed, strict=True)
        ]
        if any(numbers):
            # As in `total / max(mask.sum().item(), 4)`. Large answers show what is made of them.
            pairs = zip(small.answers(), numbers, strict=True)
            other = ask and ask([enlarged(own) if is_sum else own for own, is_sum in pairs])
            if other is None:
                general = Doubt("it makes a shape from a figure of the batch", Severity.UNREADABLE)
            elif other.key != small.key:
                general = Doubt("it branches on a figure of the batch")
            else:
                self._asked = other
                self._walk()
        for escape, is_replayed in zip(small.escapes, replayed, strict=True):
            is_own = self._roles[escape.node] is _Role.SHARED
            if escape.function == HOOK:
                general = Doubt("it has a hook on a gradient")
            elif is_replayed or is_own:
                general = _worst([general, self._doubts[escape.node] if is_replayed else None])
            elif isinstance(escape.answer, bool):
                general = _worst([general, self._branch_doubt(escape.node)])
            else:
                reason = f"it takes data of the batch into Python, with `{escape.function}`"
                general = _worst([general, Doubt(reason, Severity.UNREADABLE)])
        ends = [e.node for e, is_on in zip(small.escapes, replayed, strict=True) if is_on]
        form = self._form([*small.outputs.values(), *ends], replayed, any(numbers))
        unreduced = Doubt("it is not reduced over the samples", Severity.UNREADABLE)
        found = {
            name: self._doubts[node] or (unreduced if self._axes[node] else None)
            for name, node in small.outputs.items()
        }
        found[LOSS] = _worst([found[LOSS], general, self._blind_doubt(form)])
        return form, {name: doubt for name, doubt in found.items() if doubt}

    def _branch_doubt(self, node: Node) -> Doubt | None:
        """If all micro-batches take one branch on `x.any()` or `x.max()`, so does the whole batch,
        whose figure is one of theirs. That holds for no other figure, nor for two together."""
        sources = [node]
        if self._roles[node] is not _Role.ROWS:
            figures = [
                own
                for own in self._ancestors([node], lambda own: True)
                if any(self._roles[parent] is _Role.ROWS for parent in own.parents)
                and self._roles[own] in _FIGURES
            ]
            is_extreme = len(figures) == 1 and figures[0].name in _EXTREMES
            sources = figures[0].parents if is_extreme else []
        is_sound = sources and not any(_is_grave(self._doubts[source]) for source in sources)
        return None if is_sound else Doubt("it branches on a figure of the batch")

    def _is_replayed(self, node: Node, answer: Any) -> bool:
        is_scalar = isinstance(answer, int | float) and node.shape.numel() == 1
        return is_scalar and self._roles[node] in _FIGURES and not _is_grave(self._doubts[node])

    # Each node's role, and the first call on its way that couples samples.

    def _walk(self) -> None:
        for node in self._small.nodes:
            self._axes[node] = self._guess_axes(node) if self._is_blind else self._find_axes(node)
            role, own = self._judge(node)
            inherited = [self._doubts[parent] for parent in self._carriers(node)]
            self._roles[node], self._doubts[node] = role, _worst([*inherited, own])

    def _find_axes(self, node: Node) -> set[int]:
        twin = self._larger[0].record.nodes[self._places[node]]
        sizes = enumerate(zip(node.shape, twin.shape, strict=False))
        # A selection from this sample may be empty at both sizes.
        return {axis for axis, (few, many) in sizes if few != many or not few}

    def _guess_axes(self, node: Node) -> set[int]:
        rows = [parent for parent in node.parents if self._axes[parent]]
        if not node.shape or node.name == DECLARED:
            has_rows = False
        elif node.name in (INPUT, MODULE, UNSEEN):
            has_rows = not isinstance(node.value, nn.Parameter)
        elif node.reduced and rows:
            has_rows = node.shape[0] == rows[0].shape[0]
        else:
            has_rows = bool(rows) or (not node.parents and node.shape[0] == self._samples)
        return {0} if has_rows else set()

    def _carriers(self, node: Node) -> list[Node]:
        """The parents whose doubts a node takes over."""
        if self._is_inner and node.name == "__getitem__":
            return node.parents[:1]  # Experts are looked up by which of them the batch uses.
        if self._is_inner and "grouped_mm" in node.name:
            return node.parents[:2]
        return [parent for parent in node.parents if parent not in node.unused]

    def _twins(self, node: Node) -> list[Node]:
        """The same node in the larger records."""
        return [larger.record.nodes[self._places[node]] for larger in self._larger]

    def _judge(self, node: Node) -> tuple[_Role, Doubt | None]:
        name, used = node.name, [parent for parent in node.parents if parent not in node.unused]
        if name == "grad":  # That of a plain sum is each sample's own, as in a gradient penalty.
            used = [parent for parent in used if not parent.is_plain_sum]
        roles = {self._roles[parent] for parent in used}
        has_rows, has_figures = _Role.ROWS in roles, not roles.isdisjoint(_FIGURES)
        if name == DECLARED:
            return _Role.SUM, None
        if self._is_inner:
            if self._axes[node]:
                return _Role.ROWS, self._pairs(node) or (
                    self._along(node) if name in _SCANS else None
                )
            pools = Doubt(f"`{name}` inside a module pools the samples") if has_rows else None
            return _Role.SHARED, pools
        if self._axes[node] or (node.reduced and has_rows):
            role = _Role.ROWS if self._axes[node] else _Role.SUM
            may_be_told = not node.parents or name in _SHAPING or name == MODULE
            is_told_size = not may_be_told and self._varies(node, deep=False)
            asked = self._asked.nodes[self._places[node]]
            if has_figures or is_told_size or _constants(asked) != _constants(node):
                return role, Doubt(f"`{name}` applies a figure of the whole batch to its samples")
            if role is _Role.SUM and node.dtype.is_complex:
                return role, Doubt("it adds up complex numbers", Severity.UNREADABLE)
            found = self._pairs(node), self._along(node), self._by_place(node), self._inside(node)
            return role, _worst(list(found))
        if name == UNSEEN:
            return _Role.TAPE, Doubt(f"it passes through {UNSEEN}", Severity.FUSED)
        if has_rows and name != MODULE:
            along = self._along(node)
            if along and along.severity is Severity.CUTS:  # Such as `x[0]`, or `for row in x`.
                return _Role.TAPE, Doubt(along.reason, Severity.UNREADABLE)
            return _Role.TAPE, Doubt(f"`{name}` reduces the samples, and is no sum or mean")
        if not (has_figures or name == NUMBER or self._varies(node, deep=True)):
            return _Role.SHARED, self._inside(node)
        is_repeatable = node.func and all(
            self._roles[parent] is not _Role.SHARED or parent.value is not None
            for parent in node.parents
        )
        if not is_repeatable:
            return _Role.TAPE, Doubt(f"its sums pass through {name}", Severity.UNREADABLE)
        if any(math.isnan(power or 0) for power in self._powers(node)):
            return _Role.TAPE, Doubt(f"`{name}` is given a number that is no constant or count")
        return _Role.TAPE, None

    def _varies(self, node: Node, deep: bool) -> bool:
        """Whether its Python numbers follow the number of samples, or an escape."""

        def numbers(own: Node) -> list[Any]:
            given = [*own.args, *own.kwargs.values()]
            return list(numbers_in([x for x in given if deep or not isinstance(x, list | tuple)]))

        twins = *self._twins(node), self._asked.nodes[self._places[node]]
        return any(repr(numbers(twin)) != repr(numbers(node)) for twin in twins)

    def _pairs(self, node: Node) -> Doubt | None:
        if self._is_blind:
            rows = [parent for parent in node.parents if self._axes[parent]]
            is_broadcast = not node.reduced and node.name in ("add", "sub", "mul", "eq", "gt", "lt")
            is_uneven = len({len(parent.shape) for parent in rows}) > 1
            pairs = len(rows) > 1 and (node.name in _PRODUCTS or (is_broadcast and is_uneven))
            pairs = pairs and not self._end_to_end
        else:
            counts = [
                sum(own.is_selection or own.shape[a] > 0 for a in self._axes[own])
                for own in (node, *node.parents)
            ]
            pairs = counts[0] > max([1, *counts[1:]])
        return Doubt(f"`{node.name}` compares the samples with each other") if pairs else None

    def _by_place(self, node: Node) -> Doubt | None:
        """`arange(len(x))` may index the samples, but as a value it starts anew in each part."""
        if node.name in _SHAPING or self._end_to_end:
            return None
        places = (_origin(parent) for parent in node.parents)
        is_used = any(own.name == "arange" and self._axes[own] for own in places)
        return Doubt(f"`{node.name}` uses the samples' places in the batch") if is_used else None

    def _along(self, node: Node) -> Doubt | None:
        name = node.name
        if not (name in _ALONG or name in _INDEXING) or not node.args:
            return None
        source = node.args[0]
        if not isinstance(source, Node) or not self._axes[source]:
            return None
        if name in _INDEXING:
            moves = self._moves_by_index(source, node.args[1])
            picks, cuts = "pick" in moves, "cut" in moves
            if "range" in moves and not self._takes_all(node):
                twins = self._twins(node)  # `x[: len(x) // 2]` is a cut, and `x[:8]` picks.
                cuts = not twins or any(_slices_of(own) != _slices_of(node) for own in twins)
                picks |= not cuts
        elif _dimensions(node, len(source.shape)).isdisjoint(self._axes[source]):
            return None
        else:
            picks, cuts = name in _PICKS, name in _CUTS
            if not (picks or cuts):
                return Doubt(f"`{name}` runs along the samples")
            picks &= not (name in ("gather", "index_select") and _is_own_index(node.parents[-1]))
        if not (picks or cuts):
            return None
        severity = Severity.COUPLES if picks and not self._end_to_end else Severity.CUTS
        return Doubt(f"`{name}` takes samples by their places in the batch", severity)

    def _takes_all(self, node: Node) -> bool:
        """Whether it is `x[0 : len(x)]` at every size."""
        sizes = [1.0, *(larger.growth for larger in self._larger)]
        rows = node.args[0].shape[0]
        pairs = zip([node, *self._twins(node)], sizes, strict=True)
        return bool(self._larger) and all(
            _slices_of(own) in ([(0, rows * size)], [(None, rows * size)]) for own, size in pairs
        )

    def _moves_by_index(self, source: Node, index: Any) -> set[str]:
        """What `source[index]` does along the samples: "pick" by a table, take a "range", or "cut"
        out one or every other."""
        items = list(index) if isinstance(index, tuple) else [index]
        spans = [len(item.shape) if _is_mask(item) else int(item is not None) for item in items]
        moves, axis = set(), 0
        for item, span in zip(items, spans, strict=True):
            if item is ...:
                span = len(source.shape) - (sum(spans) - 1)
            elif span and not _is_mask(item) and axis in self._axes[source]:
                if isinstance(item, Node):
                    moves |= set() if _is_own_index(item) else {"pick"}
                elif isinstance(item, slice | int):
                    is_range = isinstance(item, slice) and item.step is None
                    moves |= set() if item == slice(None) else {"range" if is_range else "cut"}
                elif list(item) != list(range(source.shape[axis])):
                    moves.add("pick")
            axis += span
        return moves

    def _inside(self, node: Node) -> Doubt | None:
        if node.inner is None or self._end_to_end:
            return None
        if self._is_blind:  # A criterion's `loss.unsqueeze(0)` would pass for one sample's row.
            pools = any(n.reduced and n.has_grad and not n.shape for n in node.inner.nodes)
            return Doubt("a module reduces its samples to one number") if pools else None
        return doubts_inside(node.inner, self._twins(node)[0].inner).get(str(node.output))

    # The tape.

    def _powers(self, node: Node) -> list[Any]:
        """How each Python number in a step adds up, as in `Form.powers`. NaN if it does not."""
        few, asked, *many = (
            list(numbers_in([own.args, own.kwargs]))
            for own in (node, self._asked.nodes[self._places[node]], *self._twins(node))
        )
        if any(len(numbers) != len(few) for numbers in (asked, *many)):
            return [math.nan] * len(few)
        powers: list[Any] = []
        for own, other, *grown in zip(few, asked, *many, strict=True):
            pairs = list(zip(self._larger, grown, strict=True))
            fitting = (
                p
                for p in (0, 1, -1)
                if all(
                    math.isclose(own * larger.growth**p, n, rel_tol=1e-12) for larger, n in pairs
                )
            )
            power = next(fitting, math.nan)
            if own != other:  # It is made from an escape, and so must not follow the size too.
                powers.append(None if power == 0 else math.nan)
            else:
                powers.append(power)
        return powers

    def _blind_doubt(self, form: Form) -> Doubt | None:
        """At one size, `total / 512` and `total / len(x.flatten())` may look alike."""
        nodes = self._small.nodes
        has_plain_sum = any(nodes[form.sums[index]].is_plain_sum for index in form.trained)
        for node in (nodes[place] for place in form.steps if self._is_blind and has_plain_sum):
            if ("mul" in node.name or "div" in node.name) and 0 in self._powers(node):
                reason = "it scales a sum by a Python number, and only one size could be tried"
                return Doubt(reason, Severity.UNREADABLE)
        return None

    def _form(self, ends: list[Node], replayed: list[bool], asks: bool) -> Form:
        small, roles = self._small, self._roles
        on_tape = self._ancestors(ends, lambda node: True)
        trained = self._ancestors([small.outputs[LOSS]], lambda node: node.has_grad)
        tape = [node for node in small.nodes if node in on_tape]
        sums, shared, steps = (
            [node for node in tape if roles[node] is role]
            for role in (_Role.SUM, _Role.SHARED, _Role.TAPE)
        )
        places = self._places
        slots = {node: slot for slot, node in enumerate([*sums, *shared, *steps])}
        powers = tuple(power for node in steps for power in self._powers(node))
        gist = (
            [(node.is_plain_sum, node in trained) for node in sums],
            [node in trained for node in shared],
            [(node.name, node.output, [slots.get(p) for p in node.parents]) for node in steps],
            [(name, slots.get(node)) for name, node in small.outputs.items()],
            *(powers, replayed, small.passed_over),
        )
        return Form(
            sums=tuple(places[node] for node in sums),
            shared=tuple(places[node] for node in shared),
            steps=tuple(places[node] for node in steps),
            powers=powers,
            trained=tuple(index for index, node in enumerate(sums) if node in trained),
            trained_shared=tuple(index for index, node in enumerate(shared) if node in trained),
            replayed=tuple(replayed),
            asks=asks,
            signature=zlib.crc32(repr(gist).encode()),
        )

    def _ancestors(self, ends: list[Node], counts: Callable[[Node], bool]) -> set[Node]:
        """Back through the tape, as far as its sums and shared tensors."""
        found = set(filter(counts, ends))
        for node in reversed(self._small.nodes):
            if node in found and self._roles[node] is _Role.TAPE:
                found.update(filter(counts, node.parents))
        return found


def enlarged(count: Any) -> Any:
    """What a count might be in a large batch."""
    return 2 * count + 1009


def doubts_inside(small: Record, large: Record | None) -> dict[str, Doubt]:
    """Inside a module only pools, pairs and scans count, since sound layers sort and pick."""
    if large is None or small.key != large.key:
        return {}
    doubts = Inspection(small, Larger(large, 1.0), is_inner=True)._doubts
    return {name: doubt for name, end in small.outputs.items() if (doubt := doubts[end])}


def is_declared(record: Record, name: str | None = None) -> bool:
    """Whether an output, or else each, is made of declared terms, which need no inspection."""
    nodes = record.nodes[:] if name is None else [record.outputs[name]]
    for node in nodes:
        if node.name == "add" and node.ref is None:  # We have added up the terms ourselves.
            nodes += node.parents
        elif node.name != DECLARED:
            return False
    return True


def declared_form(record: Record) -> Form | None:
    """The form of a record that needs no inspection."""
    if record.key not in _declared_forms:
        if not is_declared(record):
            return None
        _declared_forms[record.key] = Inspection(record, Larger(record, 1.0)).read()[0]
    return _declared_forms[record.key]


def pairs_by_position(record: Record, samples: int, if_odd_fails: bool) -> bool:
    """Whether the loss takes the batch apart as `chosen, rejected = scores.chunk(2)` does."""
    for node in record.nodes:
        if not node.parents or node.parents[0].shape[:1] != (samples,):
            continue
        is_cut = node.name in _CUTS or (node.name == "__getitem__" and _slices_of(node))
        is_part = len(node.shape) == len(node.parents[0].shape) and node.shape[0] != samples
        # Only its failure on an odd number tells `x.view(2, -1)` from `x.view(len(x), -1)`.
        is_halved = if_odd_fails and node.name in _SHAPING and node.shape[:2] == (2, 1)
        if (is_cut and is_part) or is_halved:
            return True
    return False


def _is_grave(doubt: Doubt | None) -> bool:
    """A cut may yet be vouched for, by an adapter or a comparison."""
    return doubt is not None and doubt.severity > Severity.CUTS


def _worst(doubts: list[Doubt | None]) -> Doubt | None:
    """The first of the most severe."""
    return max(filter(None, doubts), key=lambda doubt: doubt.severity, default=None)


def _dimensions(node: Node, ndim: int) -> set[int]:
    place, default = _ALONG[node.name]
    given = node.args[int(place) :] if place < len(node.args) else [default]
    along = node.kwargs.get(
        "dim", node.kwargs.get("dims", given if node.name == "flip" else given[0])
    )
    return {dim % ndim for dim in numbers_in(along)} or set(range(ndim))


def _is_mask(item: Any) -> bool:
    return isinstance(item, Node) and str(item.dtype) == "torch.bool"


def _slices_of(node: Node) -> list[tuple[Any, Any]]:
    index = node.args[1]
    items = index if isinstance(index, tuple) else [index]
    return [(i.start, i.stop) for i in items if isinstance(i, slice) and i != slice(None)]


def _constants(node: Node) -> str:
    slices = _slices_of(node) if node.name in _INDEXING else ()
    return repr(list(numbers_in([node.args, node.kwargs, slices])))


def _origin(node: Node) -> Node:
    while node.name in _SHAPING and node.parents:
        node = node.parents[0]
    return node


def _is_own_index(node: Node) -> bool:
    origin = _origin(node)
    if origin.name == "arange":
        size = origin.shape[0]
        return list(numbers_in([origin.args, origin.kwargs])) in ([size], [0, size], [0, size, 1])
    return origin.name in _OWN_INDICES and len(origin.parents) < 2

"""The graph of recipes, and the sweep that runs a part of it, one chunk after another."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from autoaccum._torch import without_dispatch
from autoaccum.facts import Learned, Restart
from autoaccum.interrupts import safe_point
from autoaccum.lazy.layout import Spec, Windows, conform, window


class Box:
    """A real tensor that recipes read. It is copied before anything writes to it."""

    __slots__ = ("__weakref__", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Read(NamedTuple):
    source: "Value | Box"
    windows: Windows | None  # None for all of the box, or all of the value's chunk.
    active: frozenset[int]  # In other chunks, the operator is given None.


@dataclass(slots=True, eq=False)
class Op:
    """`compute(i, *what it reads)` gives chunk i of its result, or of each of several."""

    compute: Callable[..., Any]
    reads: Sequence[Read]
    active: frozenset[int]
    index: int  # In the order of recording.
    cost: float = 0.0  # Of all chunks, in FLOPs.
    chunk_bytes: int = 0  # What one call allocates.
    writes: bool = False  # Whether it changes its first argument, and returns it.
    has_run: bool = False
    func: Any = None  # The operator whose meta function has promised the results' shapes.


@dataclass(slots=True, eq=False)
class Value:
    """One result of an `Op`. It never changes: a write in place makes a new one."""

    op: Op
    place: int | None  # Among several results.
    layout: Windows
    nbytes: int  # Of all chunks. It is 0 if they are views of a real tensor.
    kept: dict[int, Tensor] | None = None


# Operators whose kernels have contradicted their meta functions. From then on they run whole.
mispredicted: set[Any] = set()


def checked(result: Tensor, spec: Spec, func: Any) -> Tensor:
    """A kernel's result, laid out as promised."""
    if result.shape != spec.shape or result.dtype is not spec.dtype:
        mispredicted.add(func)
        assert func is not None, f"A rewrite promised {spec}, and gave {Spec.of(result)}."
        raise Restart(Learned(is_shared=False))
    return conform(result, spec)


def values_read(op: Op) -> list[Value]:
    return [read.source for read in op.reads if type(read.source) is Value]


def in_order(roots: Iterable[Value]) -> list[Op]:
    """The operators that `roots` need, from the kept values on.

    Each comes as late as it can. So with two calls of a model, the activations of one are made,
    used by its backward pass and freed before those of the other exist.
    """
    order: list[Op] = []
    seen: set[Op] = set()
    stack = [(root, False) for root in sorted(roots, key=_index, reverse=True)]
    while stack:
        value, is_ready = stack.pop()
        if is_ready:
            order.append(value.op)
        elif value.kept is None and value.op not in seen:
            seen.add(value.op)
            stack.append((value, True))
            stack += [(own, False) for own in sorted(values_read(value.op), key=_index)]
    return order


def _index(value: Value) -> int:
    return value.op.index


def working_set(order: list[Op]) -> int:
    """The most bytes that one chunk's run of `order` holds, beside the kept values."""
    most = live = 0
    needed: dict[Op, set[Value]] = {}
    for op in reversed(order):
        live -= sum(map(_chunk_bytes, needed.pop(op, ())))
        for value in values_read(op):
            if value.kept is None and value not in needed.setdefault(value.op, set()):
                needed[value.op].add(value)
                live += _chunk_bytes(value)
        most = max(most, live + op.chunk_bytes)
    return most


def _chunk_bytes(value: Value) -> int:
    return -(-value.nbytes // len(value.layout))


Sink = tuple[Value, Callable[[int, Tensor], None]]  # The function is given each chunk.


class _Step(NamedTuple):
    op: Op
    reads: list[tuple[Any, Windows | None]]
    frees: list[Value]  # Those that it is the last to read.
    copies: bool  # Whether the chunk that it would overwrite is still needed.
    results: list[tuple[Value, bool, list[Any]]]  # Each with whether a later step reads it.


class Sweep:
    """Gives each sink its chunks. On the way it fills the values to `keep`, and empties those to
    `drop`."""

    def __init__(
        self, order: list[Op], sinks: list[Sink], keep: Collection[Value], drop: Collection[Value]
    ) -> None:
        self._order, self._drop = order, drop
        self._filling: dict[Value, dict[int, Tensor]] = {value: {} for value in keep}
        self._sinks: dict[Value, list[Any]] = {}
        for value, sink in [*sinks, *((v, own.__setitem__) for v, own in self._filling.items())]:
            self._sinks.setdefault(value, []).append(sink)

    def run(self, chunks: int, after_each: Callable[[int], None]) -> None:
        # Chunks in which the same operators are active share a schedule. Mostly all of them do.
        ranges = {read.active for op in self._order for read in op.reads}
        ranges.update(value.op.active for value in self._sinks)
        schedules: dict[tuple[bool, ...], tuple[list[_Step], list[Any]]] = {}
        for chunk in range(chunks):
            safe_point()
            kind = tuple(chunk in active for active in ranges)
            if kind not in schedules:
                schedules[kind] = self._schedule(chunk)
            self._run(chunk, *schedules[kind])
            after_each(chunk)
        for value in self._drop:
            value.kept = None
        for value, filled in self._filling.items():
            value.kept = filled

    def _schedule(self, chunk: int) -> tuple[list[_Step], list[Any]]:
        """The steps, and the boxes and kept values that they start from. It works backwards."""
        wanted: dict[Op, dict[Value, bool]] = {}
        for value in self._sinks:
            if value.kept is None and chunk in value.op.active:
                wanted.setdefault(value.op, {})[value] = False
        steps: list[_Step] = []
        read_later: dict[Any, None] = {}
        for op in reversed(self._order):
            if op not in wanted:
                continue
            reads = [(r.source, r.windows) if chunk in r.active else (None, None) for r in op.reads]
            values = [source for source, _ in reads if type(source) is Value]
            frees = [value for value in dict.fromkeys(values) if value not in read_later]
            copies = op.writes and not (values[0] in frees and self._is_spare(values))
            results = [(v, is_read, self._sinks.get(v, [])) for v, is_read in wanted[op].items()]
            steps.append(_Step(op, reads, frees, copies, results))
            read_later.update((source, None) for source, _ in reads if source is not None)
            for value in values:
                if value.kept is None:
                    wanted.setdefault(value.op, {})[value] = True
        given = [source for source in read_later if type(source) is Box or source.kept is not None]
        return steps[::-1], given

    def _is_spare(self, values: list[Value]) -> bool:
        """Whether the first of an operator's arguments may be overwritten after its last use."""
        first = values[0]
        stays = first in self._filling or (first.kept is not None and first not in self._drop)
        return first.nbytes > 0 and not stays and first not in values[1:]

    def _run(self, chunk: int, steps: list[_Step], given: list[Any]) -> None:
        for value, sinks in self._sinks.items():
            for sink in sinks if value.kept and chunk in value.kept else ():
                sink(chunk, value.kept[chunk])  # type: ignore[index]
        held: dict[Any, Any] = {s: s.tensor if type(s) is Box else s.kept[chunk] for s in given}
        held[None] = None
        for value in self._drop:
            value.kept.pop(chunk, None)  # type: ignore[union-attr]
        for op, reads, frees, copies, results in steps:
            with without_dispatch():  # Views allocate nothing, so no meter has to see them.
                args = [held[s] if at is None else window(held[s], at[chunk]) for s, at in reads]
            for value in frees:
                del held[value]
            if copies:
                args[0] = conform(args[0].clone(), reads[0][0].layout[chunk])
            result = op.compute(chunk, *args)
            del args
            for value, is_read, sinks in results:
                made = result if value.place is None else result[value.place]
                made = checked(made, value.layout[chunk], op.func)
                for sink in sinks:
                    sink(chunk, made)
                if is_read:
                    held[value] = made
            del result, made

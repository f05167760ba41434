"""Makes lazy tensors from recipes, and real ones from them by sweeps over the chunks."""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoaccum import _torch
from autoaccum.grads import FOLD_EVERY, Placement, Sums
from autoaccum.lazy.graph import Box, Op, Read, Sink, Sweep, Value, in_order, working_set
from autoaccum.lazy.keep import Keeper
from autoaccum.lazy.layout import (
    Cut,
    Spec,
    compacted,
    conform,
    is_dense,
    layout_of,
    slices_of,
    window,
)
from autoaccum.lazy.tensor import Cell, Lazy, Term, cut_of
from autoaccum.memory.devices import Memory

_FLOPS_PER_BYTE = 30  # Writing one byte takes a simple operator as long as so many FLOPs take.
_SMALL, _ENDLESS = 2**16, 2**62
_ROLLED_BACK = (
    "This tensor was made by an attempt at a step that was rolled back, and has no value. Empty "
    "the list or the cache that holds it at the start of the loss."
)


@dataclass
class Room:
    """The memory that a run may use, beyond what is in use at its start."""

    free: float
    share: float  # Of what the chunks leave free, for kept values.
    small: int  # Bytes. A smaller tensor is not worth a recipe.
    allocated: Callable[[], int | None]
    placement: Placement | None = None  # For float32 sums of half-precision gradients.

    @classmethod
    def of(cls, memory: Memory, share: float, placement: Placement | None = None) -> "Room":
        # Not from the free memory, since which tensors are lazy decides how numbers are drawn.
        small = min(_SMALL, (memory.capacity() or _ENDLESS) // 1024)
        free = memory.usable()
        free = _ENDLESS if free is None else free
        return cls(free, share, small, lambda: memory.usage().allocated, placement)


class Store:
    """Its methods run below autograd: inside `__torch_dispatch__`, or inside `below`."""

    def __init__(self, device: torch.device, chunks: int, room: Room, keeper: Keeper) -> None:
        self.device, self.chunks, self.room, self._keeper = device, chunks, room, keeper
        self.everywhere = frozenset(range(chunks))
        self.on_whole: Callable[[str, int], None] = lambda reason, nbytes: None
        self.generator: torch.Generator | None = None  # Once a recipe draws from it.
        self.kept: list[Value] = []
        self.queue: deque[Callable[[], None]] = deque()  # Operators that wait for sums.
        self.has_kept = False
        self.work_recorded = self.work_done = 0.0  # They differ by what was computed again.
        self.is_sweeping = False  # Still true after an error there.
        self.peak = self._start = room.allocated() or 0
        self._outer_modes = _torch.dispatch_modes()
        self._tensors: list[weakref.ref[Lazy]] = []
        self._waiting: list[weakref.ref[Cell]] = []
        self._cells: list[weakref.ref[Cell]] = []
        self._boxes: dict[int, list[weakref.ref[Box]]] = {}
        self._shares: dict[Any, Tensor] = {}
        self._numbers = itertools.count()
        self._failure: BaseException | None = None

    # Recipes.

    def read(self, tensor: Tensor, cut: Cut | None = None) -> Read:
        """What gives an operator each chunk of `tensor`, or without a `cut` all of it."""
        if cut is not None and type(tensor) is Lazy and cut_of(tensor) == cut:
            cell, located = tensor.cell, tensor.located()
            assert cell.value is not None and located is not None
            return Read(cell.value, None if tensor.spec == cell.spec else located[1], cut.active)
        if _torch.dispatch_modes() != self._outer_modes:  # A rewrite calls from inside the mode.
            with self.below():
                return self.read(tensor, cut)
        (real,) = self.reals([tensor], "an operand that is cut otherwise")
        if cut is None:
            return Read(self.box(real), None, self.everywhere)
        spec = Spec.of(real)._replace(offset=0)
        # Slices along an inner dimension have gaps that the whole lacks. A kernel may not expect
        # them: LayerNorm's backward reads the statistics that its forward has saved as contiguous.
        is_inner = spec.stride[cut.dim] * spec.shape[cut.dim] < spec.span
        if is_inner and cut.home is None and is_dense(spec):
            return self.read(self.cut_copy(real, cut), cut)
        return Read(self.box(real), slices_of(spec, cut), cut.active)

    def cut_copy(self, real: Tensor, cut: Cut) -> Lazy:
        """A lazy tensor with the values that `real` has now."""
        read = Read(self.box(real), slices_of(Spec.of(real), cut), cut.active)
        result = Spec.of(torch.empty_like(real, device="meta")), cut
        return self.record(lambda _, chunk: chunk.clone(), [read], cut.active, [result])[0]

    def record(
        self,
        compute: Callable[..., Any],
        reads: Sequence[Read],
        active: frozenset[int],
        results: Sequence[tuple[Spec, Cut | None] | None],
        flops: float = 0.0,
        is_single: bool = True,
    ) -> list[Any]:
        """The lazy results of `compute(i, *chunks)`. One without a cut is the sum of its chunks."""
        op, made = Op(compute, reads, active, next(self._numbers), flops), list[Lazy | None]()
        for place, result in enumerate(results):
            if result is None:
                made.append(None)
                continue
            spec, cut = result
            layout = dict.fromkeys(active, spec) if cut is None else layout_of(spec, cut)
            nbytes = spec.nbytes * (len(active) if cut is None else 1)
            op.cost += _FLOPS_PER_BYTE * nbytes
            op.chunk_bytes += -(-nbytes // len(active))
            value = Value(op, None if is_single else place, layout, nbytes)
            if cut is None:
                made.append(self.sum_of(spec, [Term(value)]))
            else:
                self._cells.append(weakref.ref(cell := Cell(self, spec, cut, value)))
                made.append(Lazy(spec, cell))
        return made

    def record_write(self, cell: Cell, compute: Callable[..., Any], reads: Sequence[Read]) -> None:
        """`compute(i, the cell's chunk, *chunks)` changes that chunk, and returns it."""
        old = cell.value
        assert old is not None and cell.cut is not None
        active, nbytes = cell.cut.active, cell.spec.nbytes
        op = Op(
            compute, [Read(old, None, active), *reads], active, next(self._numbers), writes=True
        )
        op.cost, op.chunk_bytes = _FLOPS_PER_BYTE * nbytes, -(-nbytes // len(active))
        cell.value, cell.host, cell.parts = Value(op, None, old.layout, nbytes), None, {}

    def from_host(self, tensor: Tensor, cut: Cut) -> Lazy:
        """A field of the batch, whose chunks come to the device when they are needed."""
        device, spec = self.device, Spec.of(torch.empty_like(tensor, device="meta"))

        def move(_: int, chunk: Tensor) -> Tensor:
            return chunk.to(device, non_blocking=device.type == "cuda")

        read = Read(self.box(tensor, is_private=True), slices_of(Spec.of(tensor), cut), cut.active)
        (lazy,) = self.record(move, [read], cut.active, [(spec, cut)])
        lazy.cell.host = tensor
        lazy.cell.value.nbytes *= tensor.device != device
        return lazy

    def sum_of(self, spec: Spec, terms: list[Term]) -> Lazy:
        cell = Cell(self, spec)
        self.add_terms(cell, terms)
        return Lazy(spec, cell)

    def add_terms(self, cell: Cell, terms: list[Term]) -> None:
        self._waiting.append(weakref.ref(cell))
        cell.terms += terms

    def cast(self, tensor: Lazy, spec: Spec) -> Tensor:
        """A new result of `record` in another dtype. A sum stays one, and is not computed yet."""
        if tensor.cell.terms:
            return self.sum_of(spec, tensor.cell.terms)
        return self.reals([tensor], "a cast")[0].to(spec.dtype)

    def weight_chunks(self, cell: Cell, cut: Cut) -> None:
        """Multiplies each chunk of a new result by its share of `cut`, as a mean needs."""
        shares = tuple(cut.size(chunk) / cut.edges[-1] for chunk in range(self.chunks))
        if cell.terms:
            cell.terms = [cell.terms[0]._replace(shares=shares)]
        else:
            self.record_write(cell, lambda chunk, own: own.mul_(shares[chunk]), [])

    def shares_of(self, cut: Cut, dtype: torch.dtype) -> Tensor:
        """Each chunk's share of `cut`, as a column. It is cached, since a copy to a GPU waits."""
        if (cut.edges, dtype) not in self._shares:
            shares = [[cut.size(chunk) / cut.edges[-1]] for chunk in sorted(cut.active)]
            self._shares[cut.edges, dtype] = torch.tensor(shares, dtype=dtype, device=self.device)
        return self._shares[cut.edges, dtype]

    def hold_for_queue(self, cell: Cell) -> None:
        self._waiting.append(weakref.ref(cell))
        cell.is_queued = True

    def note(self, lazy: Lazy) -> None:
        self._tensors.append(weakref.ref(lazy))

    def living(self) -> list[Lazy]:
        return [t for ref in self._tensors if type(t := _torch.revived(ref)) is Lazy]

    # Real tensors that recipes read.

    def box(self, tensor: Tensor, is_private: bool = False) -> Box:
        with _torch.without_dispatch():
            box = Box(tensor.detach())  # This outlives `tensor.data = other`.
        if not is_private and _torch.may_have_numpy_alias(tensor):
            _copy_contents(box)  # A write through the NumPy array would go unseen.
        else:
            self._boxes.setdefault(_torch.storage_id(tensor), []).append(weakref.ref(box))
        return box

    def before_write(self, tensor: Tensor) -> None:
        for ref in self._boxes.pop(_torch.storage_id(tensor), ()):
            if box := ref():
                _copy_contents(box)

    # Making them real.

    @contextlib.contextmanager
    def below(self) -> Iterator[None]:
        with _torch.below_autograd(self._outer_modes):
            yield

    def expose(self, tensor: Tensor, may_write: bool, reason: str) -> Tensor:
        with self.below():
            (real,) = self.reals([tensor], reason, [tensor] * may_write)
            return real

    def reals(
        self, tensors: Sequence[Tensor], reason: str | None, written: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Real tensors in their places, from at most one sweep. Without a `reason`, it is the
        last, and keeps nothing."""
        changed = [t.cell for t in written if type(t) is Lazy]
        places = [self._place_of(t, changed) if type(t) is Lazy else None for t in tensors]
        cells = dict.fromkeys(place[0] for place in places if place)
        cut = [cell for cell in cells if cell.cut is not None]
        if reason and (nbytes := sum(cell.spec.nbytes for cell in cut)) > self.room.small:
            self.on_whole(reason, nbytes)
        for cell in cut:
            if cell.host is not None:
                self.make_room(cell.spec.nbytes)
                self._replace_recipe(cell, conform(cell.host.to(self.device), cell.spec))
        if any(cell.real is None or cell.waits for cell in cells):
            self.sweep([cell for cell in cut if cell.real is None], is_last=reason is None)
        if any(cell.real is None for cell in cells):
            raise RuntimeError(_ROLLED_BACK)
        reals = [window(p[0].real, p[1]) if p else t for p, t in zip(places, tensors, strict=True)]
        for tensor in written:
            self.before_write(tensor.cell.real if type(tensor) is Lazy else tensor)  # type: ignore[arg-type]
        return reals

    def _place_of(self, lazy: Lazy, changed: list[Cell]) -> tuple[Any, Spec]:
        """A small view, such as `hidden[:, 0]`, is copied, so that its base can stay lazy."""
        cell = lazy.cell
        if cell.cut is None or cell in changed:
            return cell, lazy.spec
        if not lazy.spec.nbytes:
            empty = lazy.spec._replace(offset=0)
            return Cell(self, empty, real=empty.empty(self.device)), empty
        elements, view = compacted(lazy.spec)
        if elements not in cell.parts:
            part = Lazy(elements, cell)
            if 2 * elements.nbytes > cell.spec.nbytes or (cut := cut_of(part)) is None:
                return cell, lazy.spec
            result = Spec.contiguous(elements.shape, elements.dtype), cut
            (copy,) = self.record(_cloned, [self.read(part, cut)], cut.active, [result])
            cell.parts[elements] = copy.cell
        return cell.parts[elements], view

    def _replace_recipe(self, cell: Cell, real: Tensor) -> None:
        """Recipes that read the cell start from its real tensor from now on."""
        value, cut = cell.value, cell.cut
        assert value is not None and cut is not None
        read = Read(self.box(real, is_private=True), slices_of(Spec.of(real), cut), cut.active)
        value.op = Op(lambda _, chunk: chunk, [read], cut.active, value.op.index)
        value.place, value.nbytes, value.kept = None, 0, None
        self.kept = [own for own in self.kept if own is not value]
        cell.real, cell.cut, cell.value, cell.host, cell.parts = real, None, None, None, {}

    @contextlib.contextmanager
    def noting_whole(self, reason: str | None) -> Iterator[Callable[[int], None]]:
        """Surrounds an operator that runs whole, which reports the bytes of its results."""
        sizes: list[int] = []
        try:
            yield sizes.append
        finally:
            if reason and (not sizes or sizes[0] > self.room.small):
                self.on_whole(reason, sum(sizes))

    # Sweeps.

    def sweep(self, wanted: Sequence[Cell] = (), is_last: bool = False) -> None:
        """Computes the `wanted` cells and all sums, and then runs the operators in the queue.

        Sums that nobody has asked for come along, since they may need the same activations.
        """
        if self._failure:  # The user's code has caught it, but the sums are half made.
            raise self._failure
        waiting = list(dict.fromkeys(cell for ref in self._waiting if (cell := ref())))
        sums, generator = [cell for cell in waiting if cell.terms], self.generator
        state: Any = generator and generator.get_state()
        try:
            self._compute(wanted, sums, is_last)
            self._waiting.clear()
            for cell in waiting:
                cell.terms, cell.combine, cell.is_queued = [], None, False
            del waiting, sums
            while self.queue:
                self.queue.popleft()()
        except BaseException as error:
            self._failure = error
            raise
        finally:
            if generator:
                generator.set_state(state)

    def _compute(self, wanted: Sequence[Cell], sums: list[Cell], is_last: bool) -> None:
        roots: list[Any] = [cell.value for cell in wanted]
        roots += [term.value for cell in sums for term in cell.terms]
        new = sum(cell.spec.nbytes for cell in (*wanted, *sums) if cell.real is None)
        order, room = self._fit(roots, new)
        reals = [cell.spec.empty(self.device) for cell in wanted]
        sinks = list(map(_filler, wanted, reals))
        totals = _Totals(self, sums)
        keep = [] if is_last else self._choose(order, room, roots[: len(wanted)])
        drop = set(self.kept).difference(keep)
        added = [value for value in keep if value.kept is None]
        self.peak = max(self.peak, self._start + int(self.room.free - room) + _bytes_of(keep))
        self.work_done += sum(op.cost for op in order)
        self.work_recorded += sum(op.cost for op in order if not op.has_run)
        for op in order:
            op.has_run = True
        self.is_sweeping, self.has_kept = True, self.has_kept or bool(keep)
        Sweep(order, sinks + totals.sinks, added, drop).run(self.chunks, totals.after_chunk)
        self.is_sweeping, self.kept = False, keep
        totals.finish()
        for cell, real in zip(wanted, reals, strict=True):
            self._replace_recipe(cell, real)

    def make_room(self, nbytes: float) -> None:
        """Drops kept values until so much more can be allocated."""
        if self.kept:
            self._fit([], nbytes)

    def _fit(self, roots: list[Value], nbytes: float) -> tuple[list[Op], float]:
        """The order of a sweep that fits beside what is kept, and the bytes that it leaves free."""
        allocated, share = self.room.allocated(), self.room.share
        in_use = allocated - self._start - _bytes_of(self.kept) if allocated else 0
        while True:
            order = in_order(roots)
            room = self.room.free - in_use - nbytes - working_set(order)
            # The limit is above `share`, so that a small change in `room` drops nothing.
            if not self.kept or _bytes_of(self.kept) <= room * (1 + share) / 2:
                return order, room
            keep = self._keeper.choose(self.kept, [*self._live(), *roots], room * share)
            for value in set(self.kept).difference(keep):
                value.kept = None
            self.kept = keep

    def _choose(self, order: list[Op], room: float, made_real: list[Value]) -> list[Value]:
        live, ops = [value for value in self._live() if value not in made_real], set(order)
        new = [value for value in live if value.op in ops and value.nbytes and value.kept is None]
        return self._keeper.choose(self.kept + new, live, room * self.room.share)

    def _live(self) -> list[Value]:
        cells = [cell for ref in self._cells if (cell := ref()) and cell.value]
        self._cells = list(map(weakref.ref, cells))
        return [cell.value for cell in cells if cell.value]

    def close(self) -> None:
        """A tensor that a failed attempt has left somewhere keeps its recipe, but not its sum."""
        for value in self.kept:
            value.kept = None
        for ref in self._waiting:
            if cell := ref():
                cell.terms, cell.is_queued, cell.real = [], False, None
        self.kept, self._waiting, self._failure, self._outer_modes = [], [], None, []
        self.queue.clear()
        self.on_whole = lambda reason, nbytes: None


def _bytes_of(values: Iterable[Value]) -> int:
    return sum(value.nbytes for value in values)


def _cloned(_: int, chunk: Tensor) -> Tensor:
    return chunk.clone(memory_format=torch.contiguous_format)


def _copy_contents(box: Box) -> None:
    """With the same strides, since the recipes' windows count on them."""
    spec = Spec.of(box.tensor)._replace(offset=0)
    box.tensor = window(window(box.tensor, Spec.contiguous((spec.span,), spec.dtype)).clone(), spec)


def _filler(cell: Cell, real: Tensor) -> Sink:
    assert cell.value is not None and cell.cut is not None
    slices = slices_of(cell.spec, cell.cut)

    def fill(chunk: int, part: Tensor) -> None:
        window(real, slices[chunk]).copy_(part)

    return cell.value, fill


class _Totals:
    """Adds up the sums of one sweep. In half precision, many small additions would be lost."""

    def __init__(self, store: Store, cells: list[Cell]) -> None:
        self.sinks: list[Sink] = []
        self._totals: dict[Cell, Tensor] = {}
        self._chunks, self._wide = store.chunks, Sums(store.room.placement)
        for cell in cells:
            spec, total = cell.spec, cell.real
            is_gradient = store.room.placement and spec.nbytes > store.room.small
            if total is not None:
                store.before_write(total)
            else:
                if spec.dtype.is_floating_point and not is_gradient:
                    spec = spec._replace(dtype=torch.promote_types(spec.dtype, torch.float32))
                total = spec.empty(store.device).zero_()
            self._totals[cell] = total
            self.sinks += [(term.value, _adder(total, term, cell.combine)) for term in cell.terms]
        self._halves = {id(c): t for c, t in self._totals.items() if c.combine is None}

    def after_chunk(self, chunk: int) -> None:
        if (chunk + 1) % FOLD_EVERY == 0 and chunk + 1 < self._chunks:
            self._wide.fold(self._halves)

    def finish(self) -> None:
        if self._wide:
            self._wide.unfold(self._halves)
        for cell, total in self._totals.items():
            cell.real = total if total.dtype is cell.spec.dtype else total.to(cell.spec.dtype)


def _adder(total: Tensor, term: Term, combine: Any) -> Callable[[int, Tensor], None]:
    first = min(term.value.op.active)

    def add(chunk: int, part: Tensor) -> None:
        for layout, view in term.views:
            part = window(conform(part, layout), view)
        if combine is None:
            total.add_(part, alpha=term.shares[chunk] if term.shares else 1)
        else:
            total.copy_(part if chunk == first else combine(total, part))

    return add

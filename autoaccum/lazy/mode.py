"""The dispatch mode in which large tensors are recipes. Each operator takes one of these ways:

- A view gives new sizes and strides over the same cell.
- One with a signature or a rewrite is recorded. A result without the cut dimension is a sum.
- One that reads such a sum waits in a queue, until a sweep is needed for another reason.
- Any other runs whole, on real tensors. That is always right, and costs only memory.
"""

import contextlib
import gc
import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autoaccum import _torch
from autoaccum.lazy import batchnorm
from autoaccum.lazy.cuts import Cuts, Found, with_result_cut
from autoaccum.lazy.graph import checked
from autoaccum.lazy.keep import Keeper
from autoaccum.lazy.layout import Cut, Spec, conform, is_dense, window
from autoaccum.lazy.operators import Call, Shapes, shapes_of
from autoaccum.lazy.rewrites import REWRITES
from autoaccum.lazy.signatures import UNUSED
from autoaccum.lazy.store import Room, Store
from autoaccum.lazy.tensor import Cell, Lazy, Term, cut_of, has_rows, turn_real

_PLAIN = (Tensor, nn.Parameter, Lazy)
_BATCHNORM = {
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm"), batchnorm.forward),
    **dict.fromkeys(
        ("native_batch_norm_backward", "cudnn_batch_norm_backward"), batchnorm.backward
    ),
}
_SIZES = ("size", "input_size", "input_sizes")  # Arguments that give the shape of the result.


@contextlib.contextmanager
def lazy_rows(
    modules: list[nn.Module],
    device: torch.device,
    edges: tuple[int, ...],
    room: Room,
    keeper: Keeper,
) -> Iterator["LazyRows"]:
    """Inside, tensors are cut as `edges` cut the samples. At its end, a last sweep computes the
    gradients, and whatever else somebody still holds."""
    store = Store(torch.empty(0, device=device).device, len(edges) - 1, room, keeper)
    parameters = _torch.parameters_in(modules)
    buffers = [b for module in modules for b in module._buffers.values() if b is not None]
    rows = LazyRows(store, Cuts(edges, room.small, parameters + buffers), parameters)
    # Gradients that exist already become cells, so that sums can be added to them in a sweep.
    earlier = {id(p): p.grad for p in parameters if p.grad is not None and _is_plain(p.grad)}
    try:
        for leaf in parameters:
            grad = earlier.get(id(leaf))
            if grad is None or grad is not leaf.grad or leaf.device != store.device:
                continue  # A tied weight comes twice.
            if is_dense(spec := Spec.of(grad)._replace(offset=0)):
                leaf.grad = Lazy(spec, Cell(store, spec, real=grad))
        with _RawAccess(store), rows:
            yield rows
        _finish(store, rows.leaves())
    finally:
        store.close()
        for leaf in rows.leaves():
            if type(leaf.grad) is Lazy:
                leaf.grad = earlier.get(id(leaf))


def _finish(store: Store, leaves: list[Tensor]) -> None:
    if sum(t.spec.nbytes for t in store.living() if has_rows(t)) > store.room.free / 4:
        gc.collect()  # Only a cycle may be holding them.
    with _torch.without_modes():
        # The base of a small view may be alive only for that view, and die once it is real.
        bases = {id(lazy._base) for lazy in store.living()}
        _turn_real(store, [lazy for lazy in store.living() if id(lazy) not in bases], leaves)
        _turn_real(store, store.living(), leaves)


def _turn_real(store: Store, lazies: list[Lazy], leaves: Iterable[Tensor]) -> None:
    with store.below():
        reals = dict(zip(map(id, lazies), store.reals(lazies, None), strict=True))
    for leaf in leaves:
        if id(leaf.grad) in reals:
            leaf.grad = reals[id(leaf.grad)]
    with torch.enable_grad():
        for lazy in lazies:
            turn_real(lazy, reals[id(lazy)])


class LazyRows(_torch.DispatchMode):
    def __init__(self, store: Store, cuts: Cuts, leaves: Iterable[Tensor]) -> None:
        super().__init__()
        self.store, self.cuts = store, cuts
        self.is_on = True  # While it is not, every operator runs whole.
        self.cuts_draws = True  # Whether random numbers may be drawn chunk by chunk.
        # Held weakly, since `checkpoint` and opaque nodes make leaves of their activations.
        self._leaves = {id(leaf): weakref.ref(leaf) for leaf in leaves if leaf.is_leaf}
        self._drawn: dict[Hashable, Cut | None] = {}  # How each random result was first cut.

    def leaves(self) -> list[Tensor]:
        """The real tensors whose `.grad` may be lazy."""
        return [leaf for leaf in map(_torch.revived, self._leaves.values()) if leaf is not None]

    @contextlib.contextmanager
    def switched(self, is_on: bool) -> Iterator[None]:
        before = self.is_on, self.cuts_draws
        self.is_on = self.cuts_draws = is_on
        try:
            yield
        finally:
            self.is_on, self.cuts_draws = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.without_modes():
            if not _torch.is_operator(func) or func.namespace == "c10d":
                return self._without_schema(func, args, kwargs or {})
            call = Call(func, args, kwargs or {})
            is_ordinary, has_lazies = True, False
            for tensor in call.tensors:
                if type(tensor) is Lazy:
                    has_lazies = True
                    is_ordinary &= tensor.cell.store is self.store
                    continue
                is_ordinary &= _is_plain(tensor)
                if tensor.requires_grad and tensor.is_leaf:
                    self._leaves[id(tensor)] = weakref.ref(tensor)
            operator = call.operator
            if operator.is_composite and (has_lazies or self.is_on):
                with self:  # `to` and `reshape` are declared as views, and may copy.
                    return func.decompose(*args, **(kwargs or {}))
            if operator.is_view or operator.changes_view:
                return self._view(call)
            if is_ordinary and (result := self._lazily(call, has_lazies)) is not NotImplemented:
                return result
            return self._whole(call)

    def _lazily(self, call: Call, has_lazies: bool) -> Any:
        store, operator, tensors = self.store, call.operator, call.tensors
        may_cut = self.is_on and (has_lazies or not self.cuts.are_weights(tensors))
        if call.draws and not self.cuts_draws:
            may_cut = False
        if not (may_cut or has_lazies or (call.draws and self.cuts_draws)):
            return NotImplemented
        shapes = shapes_of(call, store.device)
        if needs_no_values := operator.reads_no_values and type(tensors[0]) is Lazy:
            like = tensors[0]
            tensors[0] = torch.empty((), dtype=like.dtype, device=store.device).expand(like.shape)
        if shapes is None or not shapes.is_here:
            return self._rewritten(call) if shapes is None else NotImplemented
        if operator.name in _BATCHNORM:
            return _BATCHNORM[operator.name](store, call, shapes.specs)
        found = self.cuts.of(call, shapes) if may_cut else None
        if call.draws and self.cuts_draws:
            found = self._as_first_drawn(call, shapes, found)
        if found:
            return self._record(call, shapes, *found)
        if (result := self._rewritten(call)) is not NotImplemented:
            return result
        if any(map(has_rows, tensors)) or not any(map(_waits, tensors)) or call.draws:
            if self.is_on:
                store.make_room(2 * shapes.nbytes * (shapes.nbytes > store.room.small))
            if needs_no_values and shapes.specs[0]:  # The stand-in has lost the strides.
                return conform(self._whole(call), shapes.specs[0])
            return NotImplemented
        result = self._into_sum(call, shapes)
        return self._enqueue(call, shapes) if result is None else result

    def _as_first_drawn(self, call: Call, shapes: Shapes, found: Found | None) -> Found | None:
        """The numbers depend on the cut. So when `checkpoint` repeats a draw, it is cut as it was
        the first time, even if its input has become real since."""
        key = self._seed(), call.func, shapes.specs[0]
        first = self._drawn.setdefault(key, found and found[2][0])
        if first is None or (found and found[2][0] == first):
            return first and found
        return with_result_cut(call, shapes, first)

    def _rewritten(self, call: Call) -> Any:
        if not self.is_on or (rewrite := REWRITES.get(call.operator.name)) is None:
            return NotImplemented
        arguments = call.named()
        if "out" in arguments:
            return NotImplemented
        with self:
            return rewrite(self.store, **arguments)

    # Views.

    def _view(self, call: Call) -> Any:
        base = call.tensors[0]
        if type(base) is not Lazy:
            self.cuts.are_weights(call.tensors)
            return call.function()(*call.tensors)
        with _torch.without_dispatch():  # Its own kernel reads no values.
            result = call.function()(*call.tensors)
        if call.operator.changes_view:
            base.spec = Spec.of(base)
            return base
        views = result if isinstance(result, list | tuple) else [result]
        if any(view.dtype != base.dtype or not _is_plain(view) for view in views):
            return call.function()(base.exposed(True, f"`{call.operator.name}`"))
        # A view has its base's version counter, so it is an inference tensor only if that is one.
        with _torch.inference_like(base):
            lazies = [Lazy(Spec.of(view), base.cell) for view in views]
        return lazies if views is result else lazies[0]

    # Recipes.

    def _record(
        self, call: Call, shapes: Shapes, lead: Cut, inputs: list[Cut | None], outputs: list[Any]
    ) -> Any:
        store, name = self.store, call.operator.name
        pairs = list(zip(call.tensors, inputs, strict=True))
        misfits = [
            t for t, cut in pairs if _waits(t) or (has_rows(t) and not (cut and cut == cut_of(t)))
        ]
        if misfits:
            store.reals(misfits, f"`{name}`")
        if call.written():
            compute = self._chunk_function(call, shapes, lead, outputs)
            return self._record_write(call, compute, pairs)
        reads = [store.read(tensor, cut) for tensor, cut in pairs]
        # A convolution's gradients are recorded as two operators. Otherwise, recomputing the
        # input's gradient would recompute those of the weights too.
        groups: list[Any] = [range(len(outputs))]
        if name == "convolution_backward":
            groups = [g for g in ([0], [1, 2]) if any(shapes.specs[place] for place in g)]
        made = list(shapes.constants)
        for group in groups:
            results: list[Any] = [None] * len(outputs)
            for place in group:
                spec = shapes.specs[place]
                if spec and (not spec.nbytes or outputs[place] is UNUSED):
                    made[place] = spec.empty(store.device).zero_()
                elif spec:
                    results[place] = spec, outputs[place]
            changes = {"output_mask": list(map(bool, results))} if len(groups) > 1 else {}
            compute = self._chunk_function(call, shapes, lead, outputs, **changes)
            lazies = store.record(
                compute, reads, lead.active, results, shapes.flops, shapes.is_single
            )
            for place, lazy in enumerate(lazies):
                if lazy is not None:
                    made[place] = self._described(lazy, call, shapes, lead, inputs)
        return made[0] if shapes.is_single else tuple(made)

    def _described(
        self, lazy: Lazy, call: Call, shapes: Shapes, lead: Cut, inputs: list[Cut | None]
    ) -> Lazy:
        """Gives a new cell its operator, and says how its chunks are combined or weighted."""
        cell, signature = lazy.cell, shapes.signature
        if cell.value:
            cell.value.op.func = call.func
            self.cuts.note(lazy.spec, cell.cut)
        else:
            cell.terms[0].value.op.func = call.func
            cell.combine = signature.combine if signature and lead.home is None else None
        if signature and lead.home is None and signature.averages:
            letter = next(
                own[cut.dim] for own, cut in zip(shapes.letters, inputs, strict=True) if cut
            )
            if letter in signature.averages:
                self.store.weight_chunks(cell, lead)
        return lazy

    def _record_write(self, call: Call, compute: Callable[..., Any], pairs: list[Any]) -> Any:
        target, cut = pairs[0]
        if cut_of(target) != cut:  # It is real, as when it shares its cell with a real operand.
            copy = self.store.cut_copy(self.store.reals([target], "a write")[0], cut)
            with self:
                return target.copy_(self._record_write(call, compute, [(copy, cut), *pairs[1:]]))
        windows = target.located()[1]

        def write(chunk: int, base: Tensor, *others: Tensor) -> Tensor:
            if chunk in windows:
                compute(chunk, window(base, windows[chunk]), *others)
            return base

        self.store.record_write(target.cell, write, [self.store.read(*pair) for pair in pairs[1:]])
        return target

    def _chunk_function(
        self, call: Call, shapes: Shapes, lead: Cut, outputs: list[Any], **changes: Any
    ) -> Callable[..., Any]:
        """`compute(i, *chunks)`. Some operators are also told the size of the chunk."""
        call, generator, seed = self._seeded(call) if call.draws else (call, None, 0)
        sizes, names = {chunk: lead.size(chunk) for chunk in lead.active}, call.names
        sized = [name for name in (*_SIZES, "N") if name in names and lead.home is None]
        by_size = {}
        for size in set(sizes.values()) if sized else ():
            shape = list(shapes.specs[0].shape) if shapes.specs[0] else []
            if shape:
                shape[outputs[0].dim] = size
            by_size[size] = call.function(
                **{name: size if name == "N" else shape for name in sized}
            )
        function = call.function(**changes)
        if not sized and not call.draws:
            return lambda _, *chunks: function(*chunks)

        def compute(chunk: int, *chunks: Tensor) -> Any:
            if generator:
                generator.manual_seed(seed + chunk)
            return by_size.get(sizes[chunk], function)(*chunks)

        return compute

    def _seeded(self, call: Call) -> tuple[Call, torch.Generator, int]:
        """The call with a generator to seed for each chunk. The seed comes from the generator that
        the operator would have used, so `checkpoint` can repeat it."""
        seed = self._seed()
        torch.rand((), device=self.store.device)  # Or the next draw would get the same seed.
        # Other threads may draw from the default one, but CUDA's fused dropout takes no other.
        if not (own := call.drawing_from(generator := torch.Generator(self.store.device))):
            generator = self.store.generator = _torch.default_generator(self.store.device)
        return own or call, generator, seed

    def _seed(self) -> int:
        state = _torch.default_generator(self.store.device).get_state()
        return int.from_bytes(hashlib.blake2b(state.numpy().data, digest_size=7).digest(), "little")

    # Operators on sums.

    def _into_sum(self, call: Call, shapes: Shapes) -> Lazy | None:
        """Adding sums only joins their terms. So a weight that is used twice, or has a gradient
        already, still needs only one tensor for it."""
        name, tensors, spec = call.operator.name, call.tensors, shapes.specs[0]
        if name not in ("add", "add_", "_to_copy") or not (spec and spec.dtype.is_floating_point):
            return None
        if len(tensors) != 1 + (name != "_to_copy") or call.named().get("alpha", 1) != 1:
            return None
        terms: list[Term] = []
        for tensor in tensors[name == "add_" :]:
            if not (
                _is_whole_sum(tensor) and tensor.cell.real is None and tensor.shape == spec.shape
            ):
                return None
            view = tensor.cell.spec, tensor.spec
            terms += [term.viewed(*view) for term in tensor.cell.terms]
        if name != "add_":
            return self.store.sum_of(spec, terms)
        if not _is_whole_sum(target := tensors[0]) or target.spec != target.cell.spec:
            return None
        self.store.add_terms(target.cell, terms)
        return target

    def _enqueue(self, call: Call, shapes: Shapes) -> Any:
        store, function = self.store, call.function()
        written: list[Any] = call.written()
        is_in_place = len(written) == 1 and type(written[0]) is Lazy and shapes.is_single
        if written and not (is_in_place and shapes.specs[0] == written[0].spec._replace(offset=0)):
            return NotImplemented
        operands: list[Any] = []
        for tensor in call.tensors:
            if _waits(tensor) or any(tensor is own for own in written):
                store.hold_for_queue(tensor.cell)
                operands.append((tensor.cell, tensor.spec))
            else:
                operands.append(store.read(tensor).source)
        changed = [tensor.cell for tensor in written]
        cells = [spec and Cell(store, spec) for spec in ([] if written else shapes.specs)]

        def run() -> None:
            for cell in changed:
                store.before_write(cell.real)
            result = function(
                *(window(o[0].real, o[1]) if type(o) is tuple else o.tensor for o in operands)
            )
            for cell, made in zip(cells, [result] if shapes.is_single else result, strict=False):
                if cell:
                    cell.real = checked(made, cell.spec, func)

        func = call.func
        store.queue.append(run)
        for cell in filter(None, cells):
            store.hold_for_queue(cell)
        if written:
            return written[0]
        made = [
            Lazy(c.spec, c) if c else own for c, own in zip(cells, shapes.constants, strict=True)
        ]
        return made[0] if shapes.is_single else tuple(made)

    # Whole operators.

    def _without_schema(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For `flex_attention`, which takes functions, and for collectives, whose schemas do not
        say which tensors they write to."""

        def real(tensor: Tensor) -> Tensor:
            store = tensor.cell.store if type(tensor) is Lazy else self.store
            return store.expose(tensor, _torch.is_operator(func), f"`{func.name()}`")

        args, kwargs = _torch.map_only(Tensor, real, (args, kwargs))
        return func(*args, **kwargs)

    def _whole(self, call: Call) -> Any:
        store, tensors, written = self.store, call.tensors, call.written()
        reason, reals = f"`{call.operator.name}`", tensors
        if Lazy in map(type, tensors):
            own = [
                t.exposed(any(t is w for w in written)) if _is_foreign(t, store) else t
                for t in tensors
            ]
            reals = store.reals(own, reason, [t for t in written if not _is_foreign(t, store)])
        else:
            for tensor in written:
                store.before_write(tensor)
        if not self.is_on:
            result = call.function()(*reals)
        else:
            is_weight = self.cuts.are_weights(tensors)
            with store.noting_whole(None if is_weight else reason) as note:
                result = call.function()(*reals)
                results = result if isinstance(result, list | tuple) else [result]
                made = [own for own in results if isinstance(own, Tensor) and _is_plain(own)]
                note(0 if written else sum(own.nbytes for own in made))
            self.cuts.note_results(made, is_weight)
        if reals is tensors or not written:
            return result
        # An operator that works in place returns its argument, whose size it may have changed.
        given = {
            id(real): lazy for real, lazy in zip(reals, tensors, strict=True) if type(lazy) is Lazy
        }
        for real in reals:
            lazy = given.get(id(real))
            if lazy is not None and any(lazy is own for own in written) and _has_moved(real, lazy):
                lazy.point_at(real)
        if isinstance(result, tuple):
            return tuple(given.get(id(own), own) for own in result)
        return given.get(id(result), result)


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def _waits(tensor: Tensor) -> bool:
    return type(tensor) is Lazy and tensor.cell.waits


def _is_foreign(tensor: Tensor, store: Store) -> bool:
    return type(tensor) is Lazy and tensor.cell.store is not store


def _is_whole_sum(tensor: Any) -> bool:
    """Whether it is all of a cell whose value is its terms, added to what it holds already."""
    if type(tensor) is not Lazy or has_rows(tensor):
        return False
    cell = tensor.cell
    return (
        not (cell.is_queued or cell.combine)
        and tensor.spec.nbytes == cell.spec.nbytes
        and is_dense(tensor.spec)
    )


def _has_moved(real: Tensor, lazy: Lazy) -> bool:
    held: Any = lazy.cell.real
    is_same = _torch.storage_id(real) == _torch.storage_id(held)
    return not is_same or Spec.of(real) != Spec.of(window(held, lazy.spec))


class _RawAccess(TorchFunctionMode):
    """Sees a real tensor's memory being handed to code that may write to it unseen."""

    _POINTERS = frozenset((Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr))
    _SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]

    def __init__(self, store: Store) -> None:
        self._store = store

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            if func in self._POINTERS and not isinstance(args[0], nn.Parameter):
                self._store.expose(args[0], True, "a pointer")
            elif func == self._SET_DATA and type(args[1]) is Lazy:
                args = args[0], args[1].exposed(True, "`.data =`")
        return func(*args, **(kwargs or {}))


def current_rows() -> LazyRows | None:
    """The mode that this thread is in, if any."""
    return next((mode for mode in _torch.dispatch_modes() if type(mode) is LazyRows), None)

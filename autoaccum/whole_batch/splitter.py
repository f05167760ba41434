"""Cuts the module calls of a loss that runs on the whole batch."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum import _torch
from autoaccum._torch import NOTHING, Context, modules_of, parameters_in
from autoaccum.batch.split import cut_rows
from autoaccum.distributed.strategy import Strategy
from autoaccum.lazy.mode import LazyRows
from autoaccum.loss.compare import checksum
from autoaccum.memory.oom import recognise
from autoaccum.memory.planner import ceil_div
from autoaccum.model import TrackedModel
from autoaccum.rollback.buffers import SavedBuffers
from autoaccum.rollback.rng import draw_seed, seeded
from autoaccum.rollback.snapshot import rewinder
from autoaccum.whole_batch.calls import Call, Interceptor, ModuleFlags, flatten, is_plain, unflatten
from autoaccum.whole_batch.replay import Chunked, Cut, Replays, Tensors
from autoaccum.whole_batch.trial import ChunkSpec, ChunkSpecs

_LONGEST_MARK = 2**14  # Elements. Folding fewer takes longer than keeping them.


class Withheld:
    """In place of an output that cannot be joined, such as a cache. Most losses never touch it."""

    def __init__(self, kind: type, refuse: Callable[[], Exception]) -> None:
        self._kind, self._refuse = kind, refuse

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` sends the loss down the same branch."""
        return self._kind

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Withheld.{name}") if name.startswith("_") else self._refuse()


class Splitter:
    """Of `samples` in all, this rank runs those in `cuts`, and the other `ranks` the rest.

    The calls of modules that are opaque run in those micro-batches. With other ranks, every call
    that can be is cut: if it is not opaque, this rank's rows are one chunk, and stay `lazy`.
    """

    def __init__(
        self,
        model: TrackedModel,
        specs: ChunkSpecs,
        samples: int,
        cuts: Sequence[slice],
        is_opaque: Callable[[nn.Module], bool],
        ranks: Strategy | None,
        lazy: LazyRows | None,
    ) -> None:
        self.model, self.specs, self.samples, self.cuts = model, specs, samples, cuts
        self.strategy, self._is_opaque, self._lazy = ranks or Strategy(), is_opaque, lazy
        self.backward_pass: Callable[[list[Tensor]], Context] = contextlib.nullcontext
        self.keeps_last = False  # The graph of each call's last chunk.
        self.most_bytes = math.inf  # Of a call's outputs. With more, the calls inside it are cut.
        self.calls_begun, self.has_replays, self.replays = 0, False, Replays()
        self.interceptor = Interceptor(self.answer)
        self.is_in_chunk = False  # Still true after an error there.
        self.on_outputs: Callable[..., None] = lambda *_: None  # As a forward hook.
        self.withholding: dict[str, nn.Module] = {}  # By the names that an error may mention.
        self._nodes: list[tuple[range, Callable[[], Exception]]] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self.model.splitter = self
        try:
            with self.interceptor:
                yield
        except Exception as error:
            if recognise(error):
                raise
            for name, module in self.withholding.items():
                if name in str(error):
                    raise self.specs.refuse(module) from None
            self.specs.require_no_traces()
            raise
        finally:  # Or they would be in cycles.
            self.model.splitter = None
            self.replays.release()
            self.backward_pass, self.on_outputs = contextlib.nullcontext, lambda *_: None
        self.specs.require_no_traces()

    @contextlib.contextmanager
    def in_chunk(self, is_lazy: bool = False) -> Iterator[None]:
        """Inside, modules run as they would without whole-batch mode, compiled ones too."""
        self.is_in_chunk = not is_lazy
        with (
            self.interceptor.paused(),
            _torch.outside_our_modes(),
            self._lazy.switched(is_lazy) if self._lazy else NOTHING,
        ):
            yield
        self.is_in_chunk, self.model.running = False, self.samples

    def require_no_leaks(self, roots: list[Any]) -> None:
        """A chunk's own graph must not be reached, as by a loss that a layer has stored."""
        for node in _torch.nodes_of(roots):
            for numbers, refuse in self._nodes:
                if _torch.number_of(node) in numbers:
                    raise refuse()

    @property
    def chunk(self) -> int:
        return self.cuts[0].stop - self.cuts[0].start if self.cuts else 1

    def rows_for(self, rows: int, as_one: bool) -> list[slice]:
        """This rank's chunks of a call with so many rows."""
        cuts, samples = self.cuts, self.samples
        if as_one and cuts:
            own = self.rows_for(rows, False)
            return [slice(own[0].start, own[-1].stop)] if own else []
        if rows % samples == 0 or not cuts:
            return [slice(c.start * rows // samples, c.stop * rows // samples) for c in cuts]
        start, stop = cuts[0].start * rows // samples, cuts[-1].stop * rows // samples
        size = self.chunk * ceil_div(rows, samples)
        even = cut_rows(stop - start, ceil_div(stop - start, size), 1) if stop > start else ()
        return [slice(start + cut.start, start + cut.stop) for cut in even]

    def answer(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        for leaf in flatten([*args, *kwargs.values()]) if self.withholding else ():
            if isinstance(leaf, Withheld):
                raise leaf._refuse()
        is_opaque = self._is_opaque(module)
        # Under `torch.func`, a chunk's detached rows would lose their tangents.
        if not (is_opaque or self.strategy.size > 1) or _torch.is_transforming():
            return NotImplemented
        with self.in_chunk():
            call = Call(module, args, kwargs, self.samples)
            spec = self.specs.of(call, self.samples, self.chunk)
        is_too_large = spec and module._modules and spec.bytes_per_row * call.rows > self.most_bytes
        # Ranks cannot leave BatchNorm to the calls inside, which may not be cut.
        is_too_large = is_too_large and not self.model.needs_whole_batch(modules_of(module))
        if self.strategy.any(spec is None or is_too_large) or spec is None:
            return NotImplemented
        refuse = partial(self.specs.refuse, module)
        outputs = self.split(call, spec, refuse, bool(self._lazy) and not is_opaque)
        self.on_outputs(module, args, outputs)
        return outputs

    def split(
        self, call: Call, spec: ChunkSpec, refuse: Callable[[], Exception], is_lazy: bool = False
    ) -> Any:
        """Makes the call in chunks. `refuse` gives the error for what only they can show."""

        def require_whole() -> None:  # The graph keeps this, so it must not hold the call.
            raise refuse()

        first = _torch.nodes_made()
        self.calls_begun += torch.is_grad_enabled()
        self.has_replays |= not is_lazy
        with (
            self.in_chunk(is_lazy),
            self._drawing_alone(),
            self.specs.learning_about(call.module) as differentiates,
        ):
            split = SplitCall(self, call, spec, refuse, differentiates, is_lazy)
            tensors = split.chunked()(split.inputs)
            for index in split.intermediates:  # What comes through other outputs would be missing.
                if tensors[index].requires_grad:
                    _torch.when_gradient_is_read(tensors[index], require_whole)
            outputs = split.outputs(tensors)
        self._nodes.append((range(first, max(first, split.last_node)), refuse))
        return outputs

    @contextlib.contextmanager
    def _drawing_alone(self) -> Iterator[None]:
        """By a seed from the loss's generator, so that a `checkpoint` repeats the draws."""
        if self.strategy.size == 1:
            yield
            return
        with seeded(draw_seed() + self.strategy.rank, self.model.devices):
            yield


class SplitCall:
    """One call as a chunked function of its tensors."""

    def __init__(
        self,
        splitter: Splitter,
        call: Call,
        spec: ChunkSpec,
        refuse: Callable[[], Exception],
        differentiates: bool,
        is_lazy: bool,
    ) -> None:
        self._splitter, self.call, self.spec, self._refuse = splitter, call, spec, refuse
        self._chunks, self._is_lazy = splitter.rows_for(call.rows, as_one=is_lazy), is_lazy
        self._places = [i for i, leaf in enumerate(call.leaves) if isinstance(leaf, Tensor)]
        self.inputs = [call.leaves[place] for place in self._places]
        self.last_node = 0
        self.intermediates: list[int] = []  # The outputs from which others are made.
        self._example: Any = None  # The first chunk's outputs, without their rows.
        self._marks: dict[int, Tensor] = {}  # Of the first run's outputs, to know them again.
        self._is_replaying = False
        self._modules = modules = modules_of(call.module)
        model = splitter.model
        self._before = model.snapshot(modules) if torch.is_grad_enabled() else None
        self._flags, self._rewind = ModuleFlags(modules, model.device), rewinder(modules)
        self._leaves = list({id(p): p for p in parameters_in(modules) if p.requires_grad}.values())
        self._differentiates = differentiates
        # Under a `checkpoint`, the loss has asked for no activations to be kept.
        can_keep = bool(self._chunks) and not _torch.has_saved_tensor_hooks()
        self._keeps_last = splitter.keeps_last and can_keep
        self._after: tuple[SavedBuffers, ModuleFlags] | None = None

    def chunked(self) -> Chunked:
        splitter, cut = self._splitter, self.spec.cut
        return Chunked(
            run=self._run,
            chunks=len(self._chunks),
            cuts=[Cut(0, self._chunks) if place in cut else None for place in self._places],
            axes=self.spec.axes,
            strategy=splitter.strategy,
            device=splitter.model.device,
            replaying=self._replaying,
            resuming=self._resuming,
            backward_pass=self._backward_pass,
            refuse=self._refuse,
            replays=splitter.replays,
            differentiates=self._differentiates,
            leaves=self._leaves,
            keeps_last=self._keeps_last,
        )

    def outputs(self, tensors: Tensors) -> Any:
        example = self.spec.example if self._example is None else self._example
        # A tensor that is missing must not pass for one.
        kinds = [Withheld if issubclass(kind, Tensor) else kind for kind in self.spec.types]
        leaves = [
            tensor if tensor is not None else leaf if is_plain(leaf) else self._withheld(kind)
            for tensor, leaf, kind in zip(tensors, flatten(example), kinds, strict=True)
        ]
        outputs = unflatten(example, iter(leaves))
        if self._before is not None:
            self._before.buffers.review()
            if self._keeps_last:
                model, modules = self._splitter.model, self._modules
                self._after = (
                    SavedBuffers(modules, model.buffer_changes),
                    ModuleFlags(modules, model.device),
                )
        if (index := self.spec.returns_argument) is None:
            return outputs
        argument = [*self.call.given[0], *self.call.given[1].values()][index]
        argument.clear()
        argument.update(outputs)
        return argument

    def _withheld(self, kind: type) -> Withheld:
        for name in (Withheld.__name__, kind.__name__):
            self._splitter.withholding[name] = self.call.module
        return Withheld(kind, self._refuse)

    def _samples_in(self, chunk: int) -> int:
        rows, (per_sample, rest) = (
            self._chunks[chunk],
            divmod(self.call.rows, self._splitter.samples),
        )
        return (rows.stop - rows.start) // (1 if rest else per_sample)

    def _backward_pass(self, chunk: int, roots: list[Tensor]) -> Context:
        # BatchNorm's groups read this in backward too, if they are compiled or checkpointed.
        self._splitter.model.running = self._samples_in(chunk)
        return self._splitter.backward_pass(roots)

    def _run(self, chunk: int, tensors: Tensors) -> Tensors:
        splitter, call, rows = self._splitter, self.call, self._chunks[chunk]
        inputs = [
            leaf[rows] if place in self.spec.cut and not isinstance(leaf, Tensor) else leaf
            for place, leaf in enumerate(call.leaves)
        ]
        for place, tensor in zip(self._places, tensors, strict=True):
            inputs[place] = tensor
        splitter.model.running = self._samples_in(chunk)
        first_node = _torch.nodes_made()
        self._rewind()
        torch.clear_autocast_cache()  # Or chunks would share the graph of the weights' casts.
        with self._flags.autocast(), _torch.uncompiled() if self._is_lazy else NOTHING:
            outputs = call.run(inputs)[0]
        torch.clear_autocast_cache()
        leaves = flatten(outputs)
        if len(leaves) != len(self.spec.axes):
            raise self._refuse()
        if not self._is_replaying:
            self._note(outputs, leaves, tensors, first_node)
        if chunk in (0, len(self._chunks) - 1 - self._keeps_last):
            self._require_same_as_first_run(chunk, leaves)
        return [
            leaf if isinstance(leaf, Tensor) and (axis is not None or rows.start == 0) else None
            for leaf, axis in zip(leaves, self.spec.axes, strict=True)
        ]

    def _note(self, outputs: Any, leaves: list[Any], inputs: Tensors, first_node: int) -> None:
        self.last_node = _torch.nodes_made()
        shared = [
            leaf.detach() if isinstance(leaf, Tensor) else leaf if is_plain(leaf) else ...
            for leaf in (
                ... if a is not None else x for x, a in zip(leaves, self.spec.axes, strict=True)
            )
        ]
        if self._example is not None:
            if not all(map(_equal, shared, flatten(self._example))):
                raise self._refuse()
            return
        self._example = unflatten(outputs, iter(shared))
        roots = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        known = set(map(id, itertools.chain(inputs, self._leaves)))
        nodes = _torch.nodes_of(roots)
        for node in nodes:
            if not hasattr(node, "variable"):
                if _torch.number_of(node) < first_node:  # A result from outside, by a back door.
                    raise self._refuse()
            elif id(node.variable) not in known:
                if self._splitter.strategy.size > 1:  # A rank without rows would not know of it.
                    raise self._refuse()
                self._leaves.append(node.variable)
        edges = {edge for node in nodes for edge in node.next_functions if edge[0] is not None}
        self.intermediates = [
            index
            for index, leaf in enumerate(leaves)
            if isinstance(leaf, Tensor) and (leaf.grad_fn, leaf.output_nr) in edges
            if self.spec.axes[index] is not None
        ]

    def _require_same_as_first_run(self, chunk: int, leaves: list[Any]) -> None:
        root = next((x for x in leaves if isinstance(x, Tensor) and x.requires_grad), None)
        if root is None:
            return
        is_short = root.numel() <= _LONGEST_MARK and not root.is_sparse
        mark = root.detach().clone() if is_short else checksum(root.detach())
        first = self._marks.setdefault(chunk, mark)
        if first is not mark and not torch.equal(first, mark):
            rounding = 1e-3 if root.dtype in (torch.float32, torch.float64) else 3e-2
            if mark.shape != first.shape or (mark - first).norm() > rounding * first.norm():
                raise self._refuse()

    @contextlib.contextmanager
    def _replaying(self) -> Iterator[None]:
        assert self._before is not None
        self._is_replaying = True
        with (
            self._splitter.in_chunk(self._is_lazy),
            self._before.revisited(),
            self._flags.revisited(),
            _torch.own_saved_tensors(),
        ):
            yield

    @contextlib.contextmanager
    def _resuming(self) -> Iterator[None]:
        """A forward pass may have set what a `checkpoint` in it reads, or thawed a weight."""
        assert self._after is not None
        buffers, flags = self._after
        with buffers.revisited(), flags.revisited():
            yield


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    return type(first) is type(second) and bool(first == second)

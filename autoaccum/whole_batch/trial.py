"""Finds out whether a module call treats each row by itself, by running a few whole and halved."""

import contextlib
import gc
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from autoaccum import _torch
from autoaccum._torch import (
    graph_without_activations,
    is_torchs_own,
    lacks_activations,
    modules_of,
    outside_our_modes,
    uncompiled,
)
from autoaccum.facts import Learned, Restart
from autoaccum.lazy.tensor import real_copy
from autoaccum.loss.compare import (
    Observation,
    Status,
    checksum,
    compare,
    gradient_checksums,
    uses_tf32,
)
from autoaccum.loss.deterministic import Deterministic
from autoaccum.loss.inspection import doubts_inside
from autoaccum.loss.record import record_inside
from autoaccum.memory.oom import recognise, release_frames
from autoaccum.memory.tracker import Tracker, bytes_of
from autoaccum.model import TrackedModel
from autoaccum.rollback.attributes import SavedAttributes
from autoaccum.rollback.snapshot import rewinder
from autoaccum.whole_batch.calls import BoundsChecked, Call, flatten, is_plain, rows_of, unflatten


@dataclass(frozen=True)
class ChunkSpec:
    """How to cut a call and join its results."""

    cut: tuple[int, ...]  # Which of the arguments' leaves have rows.
    axes: tuple[int | None, ...]  # Where each of the outputs' leaves has them, if it does.
    example: Any  # Outputs of the right form.
    types: tuple[type, ...]  # Of their leaves.
    returns_argument: int | None  # A container that the module fills in and hands back.
    bytes_per_row: float  # Of the outputs.

    @classmethod
    def of(
        cls,
        outputs: Any,
        cut: tuple[int, ...],
        axes: tuple[int | None, ...],
        types: tuple[type, ...] | None = None,
        returns_argument: int | None = None,
        bytes_per_row: float = 0.0,
    ) -> "ChunkSpec":
        leaves = flatten(outputs)
        example = unflatten(outputs, (leaf if is_plain(leaf) else ... for leaf in leaves))
        types = types or tuple(map(type, leaves))
        return cls(cut, axes, example, types, returns_argument, bytes_per_row)


class _Run(NamedTuple):
    outputs: Any
    leaves: list[Any]
    gradient: dict[int, Tensor]
    kept: int  # The bytes that the module has held on to.
    stored: list[Tensor]  # Checksums of the modules' buffers and new attributes.


class _NotRowwise(Exception):
    pass


class Trial:
    def __init__(
        self, model: TrackedModel, call: Call, cut: tuple[int, ...], samples: int, most: int
    ) -> None:
        self._model, self._call, self._cut = model, call, cut
        self._unit = call.rows // samples if call.rows % samples == 0 and samples > 1 else 1
        self._unit = self._unit if self._unit <= 16 else 1  # More are tokens, not views.
        items = call.rows // self._unit
        self._items = min(most, items)
        firsts = [index * items // self._items * self._unit for index in range(self._items)]
        self._rows = [first + row for first in firsts for row in range(self._unit)]
        self._dtypes: set[torch.dtype] = set()
        self._types: tuple[type, ...] = ()
        self._returns_argument: int | None = None
        self.spec: ChunkSpec | None = None
        self.couples = self.raised = self.leaves_traces = False
        self._modules, self._kept = modules_of(call.module), Tracker(model.device)

    def run(self, gradients: bool, differentiates: bool) -> None:
        model, self._differentiates = self._model, differentiates
        self._before, running = model.snapshot(self._modules), model.running
        # A snapshot passes over these, but a hook may assign to them, as weight norm does.
        layers = {module: _own_tensors(module) for module in self._modules if is_torchs_own(module)}
        self._earlier = {id(value): value for value in _stored_in(self._modules)}
        self._with_gradients = gradients and torch.is_grad_enabled()
        try:
            with uncompiled(), outside_our_modes():
                self._inputs = self._sampled(self._rows)
                self.spec = self._compare()
                if self.spec and self._items > 1 and self._inspect():
                    self.spec, self.couples = None, True
        except Exception as error:
            if recognise(error) or lacks_activations(error):
                raise
            self.raised = not isinstance(error, _NotRowwise)
        finally:
            self._before.restore()
            model.running = running
            for layer, tensors in layers.items():
                for name in _own_tensors(layer):
                    del vars(layer)[name]
                vars(layer).update(tensors)
        if self._kept.live:
            gc.collect(1)
        if self._kept.live:  # Outside the modules, where the loss may read it.
            self.spec, self.leaves_traces = None, True

    def _sampled(self, rows: list[int]) -> list[Any]:
        return [self._sample(index, leaf, rows) for index, leaf in enumerate(self._call.leaves)]

    def _sample(self, index: int, leaf: Any, rows: list[int]) -> Any:
        if index in self._cut and isinstance(leaf, list):
            return [leaf[row] for row in rows]
        if not isinstance(leaf, Tensor):
            return leaf[rows] if index in self._cut else leaf
        own = leaf.detach()
        own = (
            torch.cat([real_copy(own[r : r + 1]) for r in rows])
            if index in self._cut
            else real_copy(own)
        )
        return own.requires_grad_(leaf.requires_grad)

    def _inspect(self) -> bool:
        """Whether its calls couple the rows in a way that a few cannot show, as a capacity does."""
        records, most = [], min(self._items, 3)
        for items in (most - 1, most):
            self._model.running, inputs = items, self._sampled(self._rows[: self._unit] * items)
            self._before.restore()
            with torch.set_grad_enabled(self._differentiates), Deterministic(randomness=False):
                records.append(record_inside(partial(self._outputs_of, inputs))[1])
        torch.clear_autocast_cache()
        return bool(doubts_inside(*records))

    def _outputs_of(self, inputs: list[Any]) -> list[Any]:
        return flatten(self._call.run(inputs)[0])

    def _compare(self) -> ChunkSpec | None:
        items, middle = self._items, (self._items + 1) // 2
        whole = self._run(slice(0, items))
        if items == 1:
            tensors = [leaf for leaf in whole.leaves if isinstance(leaf, Tensor)]
            has_rows = tensors and all(t.ndim and len(t) == self._unit for t in tensors)
            axes = tuple(0 if isinstance(leaf, Tensor) else None for leaf in whole.leaves)
            return self._spec(whole, axes) if has_rows else None
        self._before.restore()
        rewind = rewinder(self._modules)
        first = self._run(slice(0, middle), whole.leaves)
        rewind()
        self._before.rng.restore()
        second = self._run(slice(middle, items), whole.leaves)
        runs = whole, first, second
        axes = tuple(map(_axis, *(run.leaves for run in runs)))
        if len({len(run.leaves) for run in runs}) > 1 or all(axis is None for axis in axes):
            return None
        keeps_rows = whole.kept > first.kept >= second.kept > 0
        if keeps_rows or not _are_equal(first.stored, second.stored):
            return None  # The loss would find there what the last chunk has left.
        joined = list(map(_joined, first.leaves, second.leaves, axes))
        keys = {*first.gradient, *second.gradient}
        added = {k: first.gradient.get(k, 0) + second.gradient.get(k, 0) for k in keys}
        seen = [self._observation(whole)]  # A second look at it has to run again.
        verdict = compare(
            lambda: seen.pop() if seen else self._observation(self._run(slice(0, items))),
            lambda: self._observation(_Run(None, joined, added, 0, [])),  # type: ignore[arg-type]
            self._before,
            uses_tf32(self._model.device),
        )
        self.couples = verdict.status is Status.FAILED or verdict.is_noisy
        return None if self.couples else self._spec(whole, axes)

    def _observation(self, run: _Run) -> Observation:
        tensors = (leaf for leaf in run.leaves if isinstance(leaf, Tensor))
        values = (checksum(t.nan_to_num() if t.is_floating_point() else t) for t in tensors)
        dtypes = {*self._dtypes, *(p.dtype for p in _torch.parameters_in(self._modules))}
        if torch.is_autocast_enabled(kind := self._model.device.type):
            dtypes.add(torch.get_autocast_dtype(kind))
        return Observation(dict(enumerate(values)), run.gradient, frozenset(dtypes))

    def _spec(self, run: _Run, axes: tuple[int | None, ...]) -> ChunkSpec:
        size = bytes_of(leaf for leaf in run.leaves if isinstance(leaf, Tensor)) / len(self._rows)
        return ChunkSpec.of(run.outputs, self._cut, axes, self._types, self._returns_argument, size)

    def _run(self, items: slice, whole: list[Any] | None = None) -> _Run:
        self._model.running = items.stop - items.start
        self._kept = Tracker(self._model.device)
        first_node = _torch.nodes_made()
        outputs = self._forward(items, self._kept)
        leaves = flatten(outputs)
        self._types = tuple(map(type, leaves))
        seeds = _seeds(leaves, whole or leaves, items.start > 0) if self._with_gradients else []
        if any(
            _torch.number_of(node) < first_node for node in _torch.nodes_of([r for r, _ in seeds])
        ):
            # A computed or cached weight, whose graph one backward pass would use up.
            self.leaves_traces = True
            raise _NotRowwise
        inputs = [leaf for leaf in self._inputs if isinstance(leaf, Tensor)]
        with Deterministic():
            weights = self._model.trained_weights() + inputs if seeds else []
            gradient = gradient_checksums(lambda backward: backward(seeds), weights)
        torch.clear_autocast_cache()
        leaves = [
            x.detach().clone() if isinstance(x, Tensor) else x if is_plain(x) else ...
            for x in leaves
        ]
        self._dtypes |= {leaf.dtype for leaf in leaves if isinstance(leaf, Tensor)}
        outputs = unflatten(outputs, iter(leaves))
        new = (value for value in _stored_in(self._modules) if id(value) not in self._earlier)
        values = (torch.as_tensor(value) for value in (*new, *_statistics_in(self._modules)))
        stored = [checksum(value.detach()) for value in values if value.numel()]
        seeds.clear()
        if self._kept.live:
            gc.collect(1)
        return _Run(outputs, leaves, gradient, self._kept.live, stored)

    def _forward(self, items: slice, kept: Tracker) -> Any:
        rows = slice(items.start * self._unit, items.stop * self._unit)
        inputs = [leaf[rows] if i in self._cut else leaf for i, leaf in enumerate(self._inputs)]
        keeps_activations = self._with_gradients or self._differentiates
        with _torch.own_saved_tensors() if keeps_activations else graph_without_activations(), kept:
            inputs = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in inputs]
            with BoundsChecked(), Deterministic():
                outputs, arguments = self._call.run(inputs)
        self._note_changes(outputs, arguments, inputs)
        if any(leaf._version for leaf in inputs if isinstance(leaf, Tensor)):
            raise _NotRowwise
        return outputs

    def _note_changes(self, outputs: Any, arguments: list[Any], inputs: list[Any]) -> None:
        for index, argument in enumerate(arguments):
            if argument is outputs and hasattr(argument, "update"):
                self._returns_argument = index
                return
        if list(map(id, flatten(dict(enumerate(arguments))))) != list(map(id, inputs)):
            raise _NotRowwise


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}


def _stored_in(modules: list[nn.Module]) -> list[Tensor | float]:
    values = (value for module in modules for value in vars(module).values())
    nested = (tensor for _, tensor, _ in SavedAttributes(modules).tensors)
    return [*(value for value in values if type(value) in (Tensor, int, float)), *nested]


def _statistics_in(modules: list[nn.Module]) -> list[Tensor]:
    """The buffers that may follow the data. A normalisation layer's have rules of their own."""
    buffers = (b for m in modules if not isinstance(m, _NormBase) for b in m._buffers.values())
    dense = (b for b in buffers if type(b) is Tensor and b.layout is torch.strided)
    return [b for b in dense if b.element_size() > 1 and (b.is_floating_point() or b.numel() == 1)]


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        a.dtype is b.dtype and torch.allclose(a, b, 0, 0, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


def _axis(whole: Any, first: Any, second: Any) -> int | None:
    if not all(isinstance(leaf, Tensor) for leaf in (whole, first, second)):
        if isinstance(whole, Tensor) or not whole == first == second:
            raise _NotRowwise
        return None
    if whole.shape == first.shape == second.shape:
        return None
    if whole.ndim == first.ndim == second.ndim and rows_of(whole):
        sizes = list(zip(whole.shape, first.shape, second.shape, strict=True))
        differing = [axis for axis, three in enumerate(sizes) if len(set(three)) > 1]
        if len(differing) == 1 and sizes[differing[0]][0] == sum(sizes[differing[0]][1:]):
            return differing[0]
    raise _NotRowwise


def _seeds(leaves: list[Any], whole: list[Any], is_second: bool) -> list[tuple[Any, Any]]:
    """Arbitrary gradients for the whole's outputs, or a half's share of them."""
    seeds = []
    for leaf, like in zip(leaves, whole, strict=True):
        if not (isinstance(leaf, Tensor) and leaf.requires_grad):
            continue
        if leaf.ndim != like.ndim or leaf.numel() > like.numel():
            raise _NotRowwise
        if is_second and leaf.shape == like.shape:
            continue  # An output without rows is taken from the first.
        seed = torch.arange(like.numel(), device=like.device).mul_(7919).remainder_(101) - 50
        seed = (seed / 64).view(like.shape)
        for axis, size in enumerate(leaf.shape):
            seed = seed.narrow(axis, like.shape[axis] - size if is_second else 0, size)
        seeds.append((leaf, seed.to(leaf.dtype)))
    return seeds


def _joined(first: Any, second: Any, axis: int | None) -> Any:
    return first if axis is None else torch.cat([first, second], axis)


_ITEMS = 5  # As three and two: an odd part shows up code that pairs its rows.
_MOST_LEFT_WHOLE = 3  # Arguments that are suspected of having as many rows by chance.
_MOST_RESTARTS = 4  # A module that the loss builds anew needs a trial in every run.


_AGAIN = Learned(is_shared=False)  # `ChunkSpecs` has learned something.


class ChunkSpecs:
    def __init__(self, model: TrackedModel, gradients: bool) -> None:
        self._model, self._gradients = model, gradients
        self._known: weakref.WeakKeyDictionary[
            nn.Module, dict[tuple[Hashable, ...], ChunkSpec | None]
        ]
        self._known = weakref.WeakKeyDictionary()
        self._refused: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._refusals: dict[type, int] = {}
        self._differentiating: set[type] = set()  # Modules whose forward needs its activations.
        self._has_traces, self._restarts = False, 0

    def forget(self) -> None:
        self._known.clear()

    def require_no_traces(self) -> None:
        """Ends a run of the loss, which is void if a hook has handed it a trial's tensors.

        Not sooner, since the loss may empty its list of them only at the end.
        """
        has_traces, self._has_traces = self._has_traces, False
        self._restarts = self._restarts + 1 if has_traces else 0
        if has_traces:
            raise Restart(_AGAIN) from None

    @contextlib.contextmanager
    def learning_about(self, module: nn.Module) -> Iterator[bool]:
        """Yields whether a forward pass of `module` needs its activations, as far as is known."""
        try:
            yield type(module) in self._differentiating
        except RuntimeError as error:
            if not lacks_activations(error) or type(module) in self._differentiating:
                raise
            self._differentiating.add(type(module))
            raise Restart(_AGAIN) from None

    def refuse(self, module: nn.Module) -> Restart:
        """For what only a real batch shows."""
        self._refused.add(module)
        self._refusals[type(module)] = self._refusals.get(type(module), 0) + 1
        return Restart(_AGAIN)

    def of(self, call: Call, samples: int, chunk: int) -> ChunkSpec | None:
        """For a call on so many `samples`, of which a `chunk` is thought to fit."""
        module = call.module
        is_bare = not (module._modules or module._parameters or module._buffers)
        # A module that the loss builds anew at each call would be refused for ever.
        is_refused = module in self._refused or self._refusals.get(type(module), 0) > 64
        if is_bare or is_refused or not call.rows:
            return None
        # They may group the nodes or edges, and a trial's few would each be alone in their group.
        if self._model.has_graphs and call.has_integers:
            return None
        known, kind = self._known.setdefault(module, {}), call.kind()
        with_rows = call.with_rows()
        if call.rows == 1:  # Nothing can be tried, but a larger call may have been.
            fitting = (r for (k, _), r in known.items() if k == kind and r)
            return next((spec for spec in fitting if {*spec.cut} <= {*with_rows}), None)
        if (kind, with_rows) not in known:
            if self._restarts >= _MOST_RESTARTS:
                return None
            is_safe = call.is_repeatable and not call.may_point_at_rows
            is_safe = is_safe and not call.groups_rows(samples)
            known[kind, with_rows] = self._find(call, samples, chunk) if is_safe else None
        return known[kind, with_rows]

    def _find(self, call: Call, samples: int, chunk: int) -> ChunkSpec | None:
        with_rows = call.with_rows()
        suspects = [i for i in with_rows if np.shape(call.leaves[i])[1:] in ((), (call.rows,))]
        left_out = [(i,) for i in suspects[:_MOST_LEFT_WHOLE]] if len(with_rows) > 1 else []
        for whole in ((), *left_out):
            cut = tuple(i for i in with_rows if i not in whole)
            items = min(max(chunk, 2), _ITEMS)
            trial = self._try(call, cut, samples, items)
            if not (trial.spec or trial.couples) and 1 < chunk < 4:
                trial = self._try(call, cut, samples, 4)  # One row trips up sound code too.
            if trial.spec or not trial.raised:
                return trial.spec
        return None

    def _try(self, call: Call, cut: tuple[int, ...], samples: int, items: int) -> Trial:
        """The most thorough trial that fits. With room for one item, only the form can be seen."""
        tries = (items, self._gradients), (2, self._gradients), (2, False), (1, False)
        for count, gradients in dict.fromkeys(tries):
            trial = Trial(self._model, call, cut, samples, count)
            try:
                with self.learning_about(call.module) as differentiates:
                    trial.run(gradients, differentiates)
                break
            except Exception as error:
                if count == 1 or not recognise(error):
                    raise
                release_frames(error)
        self._has_traces |= trial.leaves_traces
        return trial

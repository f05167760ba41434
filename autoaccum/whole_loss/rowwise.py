"""Finds out whether a module call treats each row by itself, by running a few whole and halved."""

import contextlib
import functools
import gc
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from autoaccum.internals import engine
from autoaccum.internals.deterministic import Deterministic
from autoaccum.internals.modes import outside_our_modes, uncompiled
from autoaccum.internals.recording import graph_without_activations, lacks_activations
from autoaccum.loss.sketch import (
    Agreement,
    Jitter,
    Sketch,
    added,
    fold,
    sketch_gradient,
    squared_distance,
)
from autoaccum.memory.oom import recognise
from autoaccum.memory.tracker import Tracker
from autoaccum.model.tracked import TrackedModel
from autoaccum.rollback.attributes import SavedAttributes, is_torchs_own
from autoaccum.rollback.snapshot import modules_of
from autoaccum.rollback.spectral import rewinder
from autoaccum.whole_loss.calls import BoundsChecked, Call, flatten, is_plain, rows_of, unflatten


@dataclass(frozen=True)
class Recipe:
    """How to cut a call and join its results."""

    cut: tuple[int, ...]  # Which of the arguments' leaves have rows.
    axes: tuple[int | None, ...]  # Where each of the outputs' leaves has them, if it does.
    example: Any  # Outputs of the right form.
    types: tuple[type, ...]  # Of their leaves.
    returns_argument: int | None  # A container that the module fills in and hands back.


class _Run(NamedTuple):
    outputs: Any
    leaves: list[Any]
    gradient: Sketch
    kept: int  # The bytes that the module has held on to.
    stored: list[Tensor]  # Sketches of the modules' buffers and new attributes.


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
        self.recipe: Recipe | None = None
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
                self._inputs = [self._sample(i, leaf) for i, leaf in enumerate(self._call.leaves)]
                self.recipe = self._compare()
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
            self.recipe, self.leaves_traces = None, True

    def _sample(self, index: int, leaf: Any) -> Any:
        if index in self._cut and isinstance(leaf, list):
            return [leaf[row] for row in self._rows]
        if not isinstance(leaf, Tensor):
            return leaf[self._rows] if index in self._cut else leaf
        rows = leaf.detach()[self._rows] if index in self._cut else leaf.detach()
        return rows.requires_grad_(leaf.requires_grad)

    def _compare(self) -> Recipe | None:
        items, middle = self._items, (self._items + 1) // 2
        whole = self._run(slice(0, items))
        if items == 1:
            tensors = [leaf for leaf in whole.leaves if isinstance(leaf, Tensor)]
            has_rows = tensors and all(t.ndim and len(t) == self._unit for t in tensors)
            axes = tuple(0 if isinstance(leaf, Tensor) else None for leaf in whole.leaves)
            return self._recipe(whole, axes) if has_rows else None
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
        results = _results(whole)

        @functools.cache
        def noisy() -> list[Sketch]:
            self._before.restore()
            return _results(self._run(slice(0, items), jitter=True))

        def noise(index: int) -> float:
            return _distance(results[index], noisy()[index])

        joined = map(_joined, first.leaves, second.leaves, axes)
        parts = _Run(None, list(joined), added([first.gradient, second.gradient]), 0, [])
        for index, (expected, found) in enumerate(zip(results, _results(parts), strict=True)):
            size, gap = _distance(expected, {}), _distance(expected, found)
            agreement = Agreement.of(size, gap, self._dtypes, functools.partial(noise, index))
            if agreement.differs or (agreement.gap and not agreement.confirms and size < math.inf):
                self.couples = True
                return None
        return self._recipe(whole, axes)

    def _recipe(self, run: _Run, axes: tuple[int | None, ...]) -> Recipe:
        example = unflatten(run.outputs, (leaf if is_plain(leaf) else ... for leaf in run.leaves))
        return Recipe(self._cut, axes, example, self._types, self._returns_argument)

    def _run(self, items: slice, whole: list[Any] | None = None, jitter: bool = False) -> _Run:
        self._model.running = items.stop - items.start
        self._kept = Tracker(self._model.device)
        with Jitter(coarse=True) if jitter else contextlib.nullcontext():
            first_node = engine.nodes_made()
            outputs = self._forward(items, self._kept)
            leaves = flatten(outputs)
            self._types = tuple(map(type, leaves))
            seeds = _seeds(leaves, whole or leaves, items.start > 0) if self._with_gradients else []
            reached = self._leaves_below([root for root, _ in seeds], first_node)
            with Deterministic():
                gradient = sketch_gradient(seeds, reached)
        torch.clear_autocast_cache()
        lasting = {id(leaf) for leaf in reached if isinstance(leaf, nn.Parameter)}
        lasting |= set(map(id, self._inputs))
        leaves = [
            x.detach().clone() if isinstance(x, Tensor) else x if is_plain(x) else ...
            for x in leaves
        ]
        self._dtypes |= {leaf.dtype for leaf in leaves if isinstance(leaf, Tensor)}
        gradient = {key: gradient[key] for key in gradient.keys() & lasting}
        outputs = unflatten(outputs, iter(leaves))
        new = (value for value in _stored_in(self._modules) if id(value) not in self._earlier)
        values = (torch.as_tensor(value) for value in (*new, *_statistics_in(self._modules)))
        stored = [fold(value.detach()) for value in values if value.numel()]
        del seeds, reached
        if self._kept.live:
            gc.collect(1)
        return _Run(outputs, leaves, gradient, self._kept.live, stored)

    def _leaves_below(self, roots: list[Tensor], first_node: int) -> list[Tensor]:
        nodes = engine.nodes_of(roots)
        if any(engine.number_of(node) < first_node for node in nodes):
            # A computed or cached weight, whose graph one backward pass would use up.
            self.leaves_traces = True
            raise _NotRowwise
        # A re-entrant `checkpoint` gives gradients to weights that the graph does not show.
        return engine.leaves_in(nodes) + self._model.trained_weights() if roots else []

    def _forward(self, items: slice, kept: Tracker) -> Any:
        rows = slice(items.start * self._unit, items.stop * self._unit)
        inputs = [leaf[rows] if i in self._cut else leaf for i, leaf in enumerate(self._inputs)]
        keeps_activations = self._with_gradients or self._differentiates
        with engine.own_saved_tensors() if keeps_activations else graph_without_activations(), kept:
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
    nested = (tensor for _, _, tensor in SavedAttributes(modules).tensors)
    return [*(value for value in values if isinstance(value, Tensor | float)), *nested]


def _statistics_in(modules: list[nn.Module]) -> list[Tensor]:
    """The buffers that may follow the data. A normalisation layer's have rules of their own."""
    buffers = (b for m in modules if not isinstance(m, _NormBase) for b in m._buffers.values())
    dense = (b for b in buffers if type(b) is Tensor and b.layout is torch.strided)
    return [b for b in dense if b.is_floating_point() and b.element_size() > 1]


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


def _results(run: _Run) -> list[Sketch]:
    """Each output and the gradient, which are compared one by one."""
    tensors = (leaf for leaf in run.leaves if isinstance(leaf, Tensor))
    return [
        *({0: fold(t.nan_to_num() if t.is_floating_point() else t)} for t in tensors),
        run.gradient,
    ]


def _distance(first: Sketch, second: Sketch) -> float:
    return math.sqrt(squared_distance(first, second))

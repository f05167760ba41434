"""Stands a tiny layer in for each module's backward pass, so that a check costs forward passes.

The loss gets the module's real outputs. Their gradient goes to the stand-in, which is fed the same
inputs, so its own gradient changes with the inputs of a row as well as with its weight.
"""

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum.internals.deterministic import Deterministic
from autoaccum.internals.modes import outside_our_modes
from autoaccum.loss.sketch import WIDTH, Jitter, fold
from autoaccum.model.tracked import TrackedModel
from autoaccum.whole_loss.calls import is_plain
from autoaccum.whole_loss.recipes import Recipes
from autoaccum.whole_loss.replay import Cut, Joined, Tensors, chunk_of
from autoaccum.whole_loss.splitter import SplitCall, Splitter


class _Answer:
    def __init__(self, split: SplitCall, cuts: list[Cut | None], joined: Joined) -> None:
        self._module, self._kind = weakref.ref(split.call.module), _kind_of(split)
        self._inputs, self._cuts = [tensor.detach() for tensor in split.inputs], cuts
        outputs = [None if output is None else output.detach() for output in joined.tensors]
        self._joined, self._versions = joined._replace(tensors=outputs), _versions(outputs)

    def for_chunk(self, chunk: int, split: SplitCall) -> Joined | None:
        outputs, cuts, differentiable = self._joined
        if (
            self._module() is not split.call.module
            or self._kind != _kind_of(split)
            or self._versions != _versions(outputs)
            or any(cut and chunk >= len(cut.chunks) for cut in self._cuts)
            or not all(map(torch.equal, chunk_of(self._inputs, self._cuts, chunk), split.inputs))
        ):
            return None
        rows = chunk_of(outputs, cuts, chunk)
        return Joined([None if t is None else t.clone() for t in rows], cuts, differentiable)


def _kind_of(split: SplitCall) -> Any:
    leaves = split.call.leaves
    others = [
        leaf if is_plain(leaf) else object() for leaf in leaves if not isinstance(leaf, Tensor)
    ]
    return split.call.kind(), others, [(t.device, t.dtype, t.layout) for t in split.inputs]


def _versions(tensors: Tensors) -> list[int]:
    return [tensor._version for tensor in tensors if tensor is not None]


class StandIns(Splitter):
    def __init__(self, model: TrackedModel, recipes: Recipes, level: float) -> None:
        super().__init__(model, recipes, 1, ())
        self._level = level
        self._jitter: Jitter | None = None
        self._weights: dict[tuple[type, int], nn.Parameter] = {}
        self._generator = torch.Generator().manual_seed(0)
        self._whole: Sequence[slice] = ()
        self._part: int | None = None  # Which of the whole run's chunks this run is.
        self._answers: list[_Answer] = []  # Of the whole run, in order.
        self._answered = 0
        self.calls: set[Hashable] = set()  # The modules of all runs so far, and their rows' shapes.

    def cover(self, cuts: Sequence[slice], jitter: Jitter | None, is_forward: bool) -> None:
        """Prepares for a run on these samples."""
        start, self._jitter = cuts[0].start, jitter
        self._whole, self._answered = self._whole or cuts, 0
        self._part = self._whole.index(cuts[0]) if len(cuts) == 1 else None
        if len(cuts) > 1 and is_forward:
            self._answers.clear()
        self.samples = cuts[-1].stop - start
        self.cuts = [slice(cut.start - start, cut.stop - start) for cut in cuts]

    def release(self) -> None:
        self._weights.clear()
        self._answers.clear()

    def answer(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        with outside_our_modes():  # The module has had a trial, and each mode slows it down.
            return super().answer(module, args, kwargs)

    @contextlib.contextmanager
    def around_chunk(self) -> Iterator[None]:
        with self._jitter or contextlib.nullcontext(), Deterministic(level=self._level):
            yield

    def apply(self, split: SplitCall) -> Tensors:
        call, joined = split.call, self._from_whole_run(split) or self._forward(split)
        inputs = [leaf for i in split.recipe.cut if isinstance(leaf := call.leaves[i], Tensor)]
        self.calls.add((type(call.module), *(leaf.shape[1:] for leaf in inputs)))
        if not any(joined.differentiable):
            return joined.tensors
        device = self.model.device
        with torch.autocast(device.type, enabled=False):
            folds = (fold(x, call.rows).to(device).roll(i, 1) for i, x in enumerate(inputs))
            features = sum(
                map(_bounded, folds), torch.full((call.rows, WIDTH), 0.02, device=device)
            )
            return [
                self._tapped(output, split.recipe.axes[index], features, (type(call.module), index))
                if joined.differentiable[index]
                else output
                for index, output in enumerate(joined.tensors)
            ]

    def _forward(self, split: SplitCall) -> Joined:
        function = split.chunked()
        joined = function.forward(split.inputs)
        if self._part is None:
            self._answers.append(_Answer(split, function.cuts, joined))
        return joined

    def _from_whole_run(self, split: SplitCall) -> Joined | None:
        """A part's call is usually one of the whole's chunks, which need not be run again."""
        index, self._answered = self._answered, self._answered + 1
        if self._part is None or index >= len(self._answers):
            return None
        return self._answers[index].for_chunk(self._part, split)

    def _tapped(self, output: Tensor, axis: int | None, features: Tensor, key: Any) -> Tensor:
        dtype = torch.float64 if output.dtype is torch.float64 else torch.float32
        if key not in self._weights:
            weight = torch.randn(WIDTH, WIDTH, generator=self._generator, device="cpu") / 2
            self._weights[key] = nn.Parameter(weight.to(features.device, dtype))
        weight = self._weights[key]
        if axis is None:
            return _Tap.apply([output], weight[:1], None)
        if output.shape[axis] % len(features):  # Some of each row's elements were picked out.
            return _Tap.apply([output], weight[:1].expand(output.shape[axis], -1), axis)
        return _Tap.apply([output], features.to(dtype).mm(weight).tanh(), axis)


def _bounded(rows: Tensor) -> Tensor:
    rows = rows.nan_to_num(0.0, 0.0, 0.0).clamp(-1e15, 1e15)
    return rows / (rows.square().sum(1, keepdim=True) + 1).sqrt()


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: list[Tensor], stand_in: Tensor, axis: int | None) -> Tensor:
        ctx.rows, ctx.axis, ctx.device = len(stand_in), axis, stand_in.device
        return output.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            grad = grad.movedim(ctx.axis, 0) if ctx.axis else grad
            return None, fold(grad, ctx.rows).to(ctx.device), None

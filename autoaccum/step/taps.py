"""Stands a tiny layer in for each module's backward pass, so that a check costs forward passes.

The loss gets the module's real outputs. Their gradient goes to the stand-in, which is fed the same
inputs, so its own gradient changes with the inputs of a row as well as with its weight.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum.step.calm import Calm
from autoaccum.step.modes import outside_our_modes
from autoaccum.step.replay import Tensors
from autoaccum.step.rowwise import Recipes
from autoaccum.step.sketch import WIDTH, Jitter, fold
from autoaccum.step.splitter import SplitCall, Splitter
from autoaccum.step.workspace import Workspace


class Taps(Splitter):
    def __init__(self, space: Workspace, recipes: Recipes, level: float) -> None:
        super().__init__(space, recipes, 1, ())
        self._level = level
        self._jitter: Jitter | None = None
        self._weights: dict[tuple[type, int], nn.Parameter] = {}
        self._generator = torch.Generator().manual_seed(0)
        self.calls: set[Hashable] = set()  # The modules of the latest run, and their rows' shapes.

    def cover(self, cuts: Sequence[slice], jitter: Jitter | None) -> None:
        """Prepares for a run on these samples."""
        start, self._jitter = cuts[0].start, jitter
        self.samples = cuts[-1].stop - start
        self.cuts = [slice(cut.start - start, cut.stop - start) for cut in cuts]

    def release(self) -> None:
        self._weights.clear()

    def answer(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        with outside_our_modes():  # The module has had a trial, and each mode slows it down.
            return super().answer(module, args, kwargs)

    @contextlib.contextmanager
    def around_chunk(self) -> Iterator[None]:
        with self._jitter or contextlib.nullcontext(), Calm(level=self._level):
            yield

    def apply(self, split: SplitCall) -> Tensors:
        call, joined = split.call, split.chunked().forward(split.inputs)
        inputs = [leaf for i in split.recipe.cut if isinstance(leaf := call.leaves[i], Tensor)]
        self.calls.add((type(call.module), *(leaf.shape[1:] for leaf in inputs)))
        if not any(joined.differentiable):
            return joined.tensors
        device = self.space.device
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

"""Runs a function of rows in chunks without keeping their graphs, and again in backward.

The last chunk's graph may stay. Backward starts with it, so a call never holds two at a time.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoaccum import _torch
from autoaccum._torch import Context, graph_without_activations, replays_cuda_graphs
from autoaccum.batch.containers import moved, on_host
from autoaccum.batch.merge import owning_its_memory
from autoaccum.distributed.strategy import Strategy
from autoaccum.lazy.mode import current_rows
from autoaccum.lazy.tensor import real_copy

Tensors = list[Any]  # Each a tensor or None.


class Cut(NamedTuple):
    """Where this rank's chunks lie in a tensor."""

    axis: int
    chunks: Sequence[slice]


class _Graph(NamedTuple):
    inputs: Tensors
    outputs: Tensors


class Joined(NamedTuple):
    tensors: Tensors
    cuts: list[Cut | None]
    differentiable: list[bool]


class Replays:
    """The autograd nodes of one loss's calls. Each holds its inputs and its module's state, from
    which a path may lead back to the graph. The garbage collector cannot see such a cycle."""

    def __init__(self) -> None:
        self.nodes: weakref.WeakSet[Any] = weakref.WeakSet()

    def release(self) -> None:
        for node in list(self.nodes):
            node.function = None


@dataclass
class Chunked:
    """A function whose results for chunks are joined along an axis, or added up if it is None."""

    run: Callable[[int, Tensors], Tensors]
    chunks: int  # Of this rank. The others run the rest.
    cuts: list[Cut | None]  # Of the inputs. None for one that every chunk gets whole.
    axes: Sequence[int | None]
    strategy: Strategy
    device: torch.device
    replaying: Callable[[], Context]  # Surrounds every run of the chunks but the first.
    resuming: Callable[[], Context]  # Inside that, the state in which the first run ended.
    backward_pass: Callable[[int, list[Tensor]], Context]  # Of a chunk, from its roots.
    refuse: Callable[[], Exception]
    replays: Replays
    differentiates: bool = False
    leaves: list[Tensor] = field(default_factory=list)  # What it uses beside its inputs.
    keeps_last: bool = False
    kept: list[_Graph] = field(default_factory=list, init=False)

    def __call__(self, inputs: Tensors) -> Tensors:
        joined = self.forward(inputs)
        if not any(joined.differentiable):
            return joined.tensors
        return list(_Replay.apply(self, [joined], *inputs, *self.leaves))

    def forward(self, inputs: Tensors) -> Joined:
        # With a graph, so that kernels and random draws are those of the replay.
        results, replayed = _Results(self.axes), self.chunks - self.keeps_last
        with _torch.own_saved_tensors() if self.differentiates else graph_without_activations():
            for chunk in range(replayed):
                results.add(self._graph(chunk, inputs).outputs)
        if self.keeps_last:
            self.kept.append(self._graph(replayed, inputs))
            results.add(self.kept[0].outputs)
            if replays_cuda_graphs(self.device):  # The next run would overwrite it.
                self.kept.clear()
        return results.joined(self)

    def accumulate(self, inputs: Tensors, grads: Tensors, cuts: list[Cut | None]) -> Tensors:
        """Adds to the leaves' `.grad` chunk by chunk, and gives the inputs' gradients."""
        results = _Results([cut and cut.axis for cut in self.cuts])
        replayed, last = self.chunks - len(self.kept), None
        with self.replaying():
            if self.kept:
                with self.resuming():
                    last = self._backward(replayed, inputs, grads, cuts)
            for chunk in range(replayed):
                results.add(self._backward(chunk, inputs, grads, cuts))
        if last is not None:
            results.add(last)
        if not any(tensor is not None and tensor.requires_grad for tensor in inputs):
            return [None] * len(inputs)
        return results.joined(self).tensors

    def gradient(self, cuts: list[Cut | None], wanted: list[bool]) -> "Chunked":
        """The function from the inputs and the outputs' gradients to the `wanted` gradients of the
        inputs and leaves. It can be differentiated in turn, and stays in chunks."""
        count = len(self.cuts)

        def run(chunk: int, tensors: Tensors) -> Tensors:
            inputs, is_recorded = tensors[:count], torch.is_grad_enabled()
            with torch.enable_grad():
                roots, seeds = _pairs(self.run(chunk, inputs), tensors[count:])
            sources = [t for t, want in zip([*inputs, *self.leaves], wanted, strict=True) if want]
            found: Any = [None] * len(sources)
            if roots and sources:
                found = torch.autograd.grad(
                    roots, sources, seeds, create_graph=is_recorded, allow_unused=True
                )
            found = iter(found)
            grads = [next(found) if want else None for want in wanted]
            return [*map(_or_zeros, grads[:count], inputs, wanted), *grads[count:]]

        axes = [cut and cut.axis for cut in self.cuts] + [None] * len(self.leaves)
        return replace(
            self, run=run, cuts=self.cuts + cuts, axes=axes, differentiates=True, keeps_last=False
        )

    def _graph(self, chunk: int, inputs: Tensors) -> _Graph:
        own = [
            None if rows is None else rows.requires_grad_(whole.requires_grad)
            for rows, whole in zip(chunk_of(inputs, self.cuts, chunk), inputs, strict=True)
        ]
        return _Graph(own, self.run(chunk, own))

    def _backward(
        self, chunk: int, inputs: Tensors, grads: Tensors, cuts: list[Cut | None]
    ) -> Tensors:
        ranks = self.strategy.size  # Their gradients will be averaged, but are shares of a sum.
        with torch.enable_grad():
            inputs, outputs = self.kept.pop() if self.kept else self._graph(chunk, inputs)
        roots, seeds = _pairs(outputs, chunk_of(grads, cuts, chunk))
        del outputs
        if roots:
            with self.backward_pass(chunk, roots):
                _torch.backward(roots, [seed * ranks for seed in seeds] if ranks > 1 else seeds)
        grads = [None if t is None else _or_zeros(t.grad, t, t.requires_grad) for t in inputs]
        return [grad if grad is None or ranks == 1 else grad / ranks for grad in grads]


def chunk_of(tensors: Tensors, cuts: list[Cut | None], chunk: int) -> Tensors:
    def take(tensor: Tensor, cut: Cut | None) -> Tensor:
        rows = tensor if cut is None else tensor[(slice(None),) * cut.axis + (cut.chunks[chunk],)]
        return rows if (lazy := current_rows()) and lazy.is_on else real_copy(rows)

    pairs = zip(tensors, cuts, strict=True)
    return [None if tensor is None else take(tensor.detach(), cut) for tensor, cut in pairs]


def _pairs(outputs: Tensors, grads: Tensors) -> tuple[Tensors, Tensors]:
    pairs = zip(outputs, grads, strict=True)
    live = [(t, g) for t, g in pairs if t is not None and g is not None and t.requires_grad]
    return [output for output, _ in live], [grad for _, grad in live]


def _or_zeros(grad: Tensor | None, like: Tensor, is_wanted: bool) -> Tensor | None:
    return torch.zeros_like(like) if grad is None and is_wanted else grad


def _widened(total: Tensor) -> Tensor:
    """In half precision, many small additions would be lost."""
    return total.float() if total.dtype in (torch.bfloat16, torch.float16) else total


class _Results:
    def __init__(self, axes: Sequence[int | None]) -> None:
        self._axes = axes
        self._columns: list[list[Tensor]] = [[] for _ in axes]
        self._differentiable = [False] * len(axes)
        self._dtypes: dict[int, torch.dtype] = {}

    def add(self, tensors: Tensors) -> None:
        for index, (tensor, column) in enumerate(zip(tensors, self._columns, strict=True)):
            if tensor is None:
                continue
            self._differentiable[index] |= tensor.requires_grad
            self._dtypes[index] = tensor.dtype
            if column and self._axes[index] is None:
                column[0] = _widened(column[0]) + tensor.detach()
            else:
                column.append(owning_its_memory(tensor.detach()))

    def joined(self, function: Chunked) -> Joined:
        for index, dtype in self._dtypes.items():
            self._columns[index][0] = self._columns[index][0].to(dtype)
        strategy, own = function.strategy, (self._columns, self._differentiable)
        shares = [own]
        if strategy.size > 1:
            shares = moved(strategy.gather(on_host(own)), function.device)
            shares[strategy.rank] = own
        joined = Joined([], [], [any(flags) for flags in zip(*(f for _, f in shares), strict=True)])
        for index, axis in enumerate(self._axes):
            columns = [share[index] for share, _ in shares]
            parts, cut = [part for column in columns for part in column], None
            if not parts or axis is None:
                joined.tensors.append(sum(parts[1:], parts[0].clone()) if parts else None)
            elif len({(p.ndim, p.shape[:axis], p.shape[axis + 1 :]) for p in parts}) > 1 or (
                parts[0].ndim <= axis
            ):
                raise function.refuse()
            else:
                start = sum(p.shape[axis] for column in columns[: strategy.rank] for p in column)
                sizes = [part.shape[axis] for part in columns[strategy.rank]]
                cut = Cut(axis, [slice(start, start := start + size) for size in sizes])
                joined.tensors.append(torch.cat(parts, axis))
            joined.cuts.append(cut)
            for column in columns:
                column.clear()
        return joined


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Chunked, result: list[Joined], *tensors: Any) -> Any:
        joined = result.pop()
        ctx.function, ctx.cuts = function, joined.cuts
        function.replays.nodes.add(ctx)
        ctx.save_for_backward(*tensors[: len(function.cuts)])
        ctx.set_materialize_grads(False)
        pairs = zip(joined.tensors, joined.differentiable, strict=True)
        ctx.mark_non_differentiable(*(t for t, needs in pairs if t is not None and not needs))
        return tuple(joined.tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        function: Chunked | None = ctx.function
        if function is None:
            raise RuntimeError(
                "A gradient has reached a module's output from an earlier step or attempt. "
                "Detach what the loss keeps for later."
            )
        try:
            inputs = list(ctx.saved_tensors)
        except RuntimeError as error:
            if "inplace operation" not in str(error):
                raise
            raise function.refuse() from None
        if _torch.is_accumulating() and not torch.is_grad_enabled():
            # A tensor's hook is called even where there is no gradient to give it.
            zeros = (_or_zeros(None, p, bool(p._backward_hooks)) for p in function.leaves)
            return None, None, *function.accumulate(inputs, list(grads), ctx.cuts), *zeros
        # The loss differentiates this call itself, as a gradient penalty does.
        function.kept.clear()
        needed = iter(_torch.needed_inputs(ctx))
        wanted = [tensor is not None and next(needed) for tensor in [*inputs, *function.leaves]]
        with function.replaying():
            return None, None, *function.gradient(ctx.cuts, wanted)([*inputs, *grads])

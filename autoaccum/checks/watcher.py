"""Follows the scalars that a loss draws from its batch, which its graph does not show.

Equal data can hide their effect from a comparison: `w / w.mean()` does nothing to a full mask.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from autoaccum.batch.containers import tensors_in
from autoaccum.internals import engine
from autoaccum.internals.recording import Recorder

_PRODUCTS = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}
_TO_PYTHON = {"item", "__int__", "__float__", "tolist"}
_RANKINGS = {"topk", "sort", "argsort"}
_CRITERIA = ("_loss", "cross_entropy", "_with_logits", "kl_div")
_GUARDS = ("clamp", "where", "masked_fill", "__getitem__", "stack", "cat")  # They scale nothing.


class Pooled(NamedTuple):
    scalar: Tensor  # Kept, so that its address is not used again.
    source: int  # How many elements it was drawn from.
    if_counting: Tensor | None  # What it would be if they added up to 0, 1 and 2.
    has_gradient: bool  # Or had one, before it was detached.

    @property
    def is_flag(self) -> bool:
        """Whether it only tells if there is anything to count."""
        return self.if_counting is not None and bool(
            self.if_counting[1] == self.if_counting[2] == 1
        )


class Spread(NamedTuple):
    """A pooled scalar has met a larger tensor."""

    source: int
    size: int
    has_gradient: bool = False


class Watcher(Recorder):
    """With `revive`, a weight of 0 acts as 1, so that what it hides is compared too."""

    def __init__(self, revive: bool) -> None:
        super().__init__()
        self._revive = revive
        self._pooled: dict[int, Pooled] = {}
        self.has_revived = self.counts_in_python = False
        self._spreads: set[Spread] = set()
        # What the spreads have reached: tensors without a gradient, and from those, the graph.
        self._touched: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._entries: dict[Any, set[Spread]] = {}

    def keep_spreads_into(self, loss: Tensor) -> None:
        """Forgets those that only reach a logged figure, and lets go of the graph."""
        nodes = engine.nodes_of([loss]) if self._entries else []
        self._spreads = {spread for node in nodes for spread in self._entries.get(node, ())}
        self._entries.clear()
        self.values.clear()

    def spreads_beyond(self, parts: list["Watcher"]) -> list[Spread]:
        """Those whose source and reach are both larger than in any part: they span the samples."""
        others = [spread for part in parts for spread in part._spreads]
        sources, sizes = {other.source for other in others}, {other.size for other in others}
        sources.add(1)  # Such as a row's first position, which only looks like a scalar.
        return [s for s in self._spreads if s.source not in sources and s.size not in sizes]

    def pooled(self, value: Any) -> Pooled | None:
        return self._pooled.get(value.data_ptr()) if _is_scalar(value) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return func(*args, **kwargs)
        if self._revive and name in _PRODUCTS and len(args) == 2:
            args = self._revived(*args)
        result = super().__torch_function__(func, types, args, kwargs)
        if not (self._pooled or self._spreads or name in _RANKINGS or _is_scalar(result)):
            return result
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        pooled = [found for tensor in tensors if (found := self.pooled(tensor))]
        spreads = {spread for t in tensors for spread in self._touched.get(t, ())}
        changed = args[0] if name == "__setitem__" else result
        if (
            name in _RANKINGS
            and tensors
            and tensors[0].ndim == 1
            and tensors[0].is_floating_point()
        ):
            spreads.add(Spread(len(tensors[0]), len(tensors[0])))
        if name in _TO_PYTHON:
            self.counts_in_python |= any(found.if_counting is not None for found in pooled)
        elif _is_scalar(result) and name not in ("__getitem__", "new_ones"):
            self._note(func, args, kwargs, result, tensors, pooled)
            if name.endswith(_CRITERIA) and tensors:  # It spreads a `pos_weight` before it reduces.
                spreads.update(Spread(p.source, tensors[0].numel(), p.has_gradient) for p in pooled)
        elif isinstance(changed, Tensor) and not name.startswith(_GUARDS):
            spreads.update(Spread(p.source, changed.numel(), p.has_gradient) for p in pooled)
        self._spreads |= spreads
        for tensor in tensors_in(changed) if spreads else ():
            if tensor.grad_fn is None:
                self._touched[tensor] = spreads
            else:
                self._entries.setdefault(tensor.grad_fn, set()).update(spreads)
        return result

    def _note(
        self,
        func: Any,
        args: Any,
        kwargs: dict[str, Any],
        result: Tensor,
        tensors: list[Tensor],
        pooled: list[Pooled],
    ) -> None:
        sizes = [tensor.numel() for tensor in tensors if tensor.ndim and not self.pooled(tensor)]
        if not (sizes or pooled):
            return
        counting = None
        if not (result.requires_grad or pooled) and result.dtype is not torch.bool:
            counting = torch.arange(3, device=result.device).to(result.dtype)
        elif not (result.requires_grad or sizes):
            with contextlib.suppress(Exception):  # Not every function of a scalar takes a vector.
                counting = func(*(self._if_counting(arg) for arg in args), **kwargs)
        has_gradient = result.requires_grad or any(found.has_gradient for found in pooled)
        is_known = isinstance(counting, Tensor) and counting.shape == (3,)
        source = max([*sizes, *(found.source for found in pooled)])
        self._pooled[result.data_ptr()] = Pooled(
            result.detach(), source, counting if is_known else None, has_gradient
        )

    def _if_counting(self, value: Any) -> Any:
        found = self.pooled(value)
        if found and found.if_counting is not None:
            return found.if_counting.clone()
        return value.clone() if isinstance(value, Tensor) else value  # The function may write.

    def _revived(self, first: Any, second: Any) -> tuple[Any, Any]:
        for weight, other in ((second, first), (first, second)):
            is_number = isinstance(weight, int | float) or (
                _is_scalar(weight)
                and not (weight.ndim or weight.requires_grad)
                and not self.pooled(weight)
            )
            if is_number and getattr(other, "requires_grad", False) and weight == 0:
                if other.numel() == 1 and type(other.grad_fn).__name__.startswith("Sum"):
                    break  # `outputs.sum() * 0` stands in for an empty micro-batch.
                self.has_revived = True
                return (first, weight + 1) if other is first else (weight + 1, second)
        return first, second


def _is_scalar(value: Any) -> bool:
    return (
        type(value) is Tensor
        and value.numel() == 1
        and value.layout is torch.strided
        and not torch._C._are_functorch_transforms_active()
    )

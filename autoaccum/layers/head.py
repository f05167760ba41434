"""Takes a language model's head and its cross-entropy in chunks of positions.

The head returns a placeholder that remembers what is done to it. A cross-entropy then runs head and
all on one chunk at a time, and again in backward. Any other use ends the attempt.
"""

import contextlib
import gc
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from autoaccum._torch import autocast_as_now, hook_tables, wrapped_forward

_FEWEST_CLASSES, _LEAST_WIDENING = 256, 2
_CHUNKS, _LARGEST_CHUNK = 16, 2**26  # The second is in elements.

_FACTS = {"shape", "dtype", "device", "ndim", "requires_grad", "grad_fn", "is_cuda", "layout"}
_FACTS |= {"size", "dim", "numel", "__len__", "is_floating_point", "is_nested"}
_POINTWISE = {"mul", "div", "add", "sub", "tanh", "clamp", "float", "double", "to", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}
_TRANSPOSES = {"transpose", "permute", "movedim", "mT"}
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)


def head_of(model: nn.Module) -> nn.Linear | None:
    """The last of the widest plain layers, if its outputs are many more than its inputs."""
    layers = [m for m in model.modules() if isinstance(m, nn.Linear)]
    head = max(reversed(layers), key=lambda layer: layer.out_features, default=None)
    if (
        type(head) is not nn.Linear
        or "forward" in vars(head)
        or type(head.weight) is not nn.Parameter
    ):
        return None
    is_large = head.out_features >= max(_FEWEST_CLASSES, _LEAST_WIDENING * head.in_features)
    is_last = head is layers[-1] or head.out_features > 8 * head.in_features  # Not an MLP's.
    return head if is_large and is_last and not any(hook_tables(head)[4:]) else None


@contextlib.contextmanager
def in_chunks(head: nn.Linear, escaped: Callable[[], Exception]) -> Iterator[None]:
    """`escaped()` is raised if the logits are used in a way that a placeholder cannot follow."""
    watch = _Watch(escaped)

    def deferring(layer: nn.Linear, _: Any, input: Tensor) -> Tensor:
        sources = [t for t in (input, layer.weight, layer.bias) if t is not None]
        state = partial(_state_of, sources)
        autocast = autocast_as_now(input.device)
        return _Recipe(
            input, layer.weight, layer.bias, autocast, state, state(), watch
        ).placeholder()

    with wrapped_forward([head], deferring):
        yield
    if watch.placeholders:
        gc.collect()
    if watch.has_escaped or watch.placeholders:  # The loss has caught the error, or kept one.
        raise watch.escape()


class _Watch:
    def __init__(self, escaped: Callable[[], Exception]) -> None:
        self._escaped, self.has_escaped = escaped, False
        self.placeholders = WeakIdKeyDictionary()

    def escape(self) -> Exception:
        self.has_escaped = True
        return self._escaped()


def _state_of(tensors: list[Tensor]) -> tuple[object, ...]:
    return torch.is_grad_enabled(), *(tensor._version for tensor in tensors)


@dataclass(frozen=True)
class _Recipe:
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    autocast: Callable[[], contextlib.AbstractContextManager[Any]]
    state: Callable[[], object]  # Whatever would make a later call of the head differ.
    state_at_call: object
    watch: _Watch
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()  # Such as a scale or a cap.
    classes_second: bool = False  # In place of last.

    def apply(self, hidden: Tensor, weight: Tensor) -> Tensor:
        with self.autocast():
            logits = functional.linear(hidden, weight.to(self.weight.dtype), self.bias)
        for step in self.steps:
            logits = step(logits)
        return logits

    def placeholder(self) -> Tensor:
        with torch.no_grad():
            like = self.apply(self.hidden.new_empty(0, self.hidden.shape[-1]), self.weight)
        nans = like.new_full((), torch.nan).expand(*self.hidden.shape[:-1], like.shape[1])
        nans = nans.movedim(-1, 1) if self.classes_second else nans
        logits = _Trap.apply([nans], self.watch, self.hidden, self.weight, self.bias)
        logits = logits.as_subclass(_Logits)
        logits.recipe, self.watch.placeholders[logits] = self, None
        return logits

    def after(self, name: str, step: Callable[[Tensor], Tensor], others: Any) -> "_Recipe | None":
        """With one more operation, if that leaves each position's classes together."""
        if name in _POINTWISE:
            return replace(self, steps=(*self.steps, step))
        if self.classes_second:
            return None
        hidden, classes = self.hidden, len(self.weight)
        if name == "__getitem__":
            (index,) = others
            return replace(self, hidden=hidden[index]) if _spares_last(index, hidden.ndim) else None
        if name not in _RESHAPES | _TRANSPOSES:
            return None
        before = torch.empty(*hidden.shape[:-1], classes, device="meta")
        after = step(before)
        if name in _RESHAPES and after.shape[-1:] == (classes,) and after.dtype is before.dtype:
            return replace(self, hidden=hidden.reshape(*after.shape[:-1], hidden.shape[-1]))
        is_turned = before.ndim > 2 and after.stride() == before.movedim(-1, 1).stride()
        return replace(self, classes_second=True) if name in _TRANSPOSES and is_turned else None

    def cross_entropy(self, *args: Any, **kwargs: Any) -> Tensor | None:
        (given := _CROSS_ENTROPY.bind(*args, **kwargs)).apply_defaults()
        _, target, weight, average, ignored, reduce, reduction, smoothing = given.args
        is_plain = weight is average is reduce is None and not smoothing
        fits = target.shape == self.hidden.shape[:-1] and (self.classes_second or target.ndim == 1)
        if not (is_plain and fits and target.numel()) or target.is_floating_point():
            return None
        autocast = autocast_as_now(target.device)

        def of_chunk(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
            logits = self.apply(hidden, weight)
            with autocast():
                return functional.cross_entropy(
                    logits, target, ignore_index=ignored, reduction="none"
                )

        hidden, labels, weight = self.hidden.flatten(0, -2), target.flatten(), self.weight
        if weight.requires_grad:  # The chunks' gradients would be lost in half precision.
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
        rows = max(1, min(-(-len(labels) // _CHUNKS), _LARGEST_CHUNK // len(weight)))
        losses = torch.cat(
            [
                checkpoint(
                    of_chunk, part, weight, own, use_reentrant=False, preserve_rng_state=False
                )
                for part, own in zip(hidden.split(rows), labels.split(rows), strict=True)
            ]
        )
        # It ends in the node that the plain loss would, so that its count can be read as usual.
        losses = losses.view(len(target), 1, *target.shape[1:]).neg()
        losses = torch.cat([losses, losses.detach()], 1)
        chosen = torch.where(target == ignored, -100, 0)
        return functional.nll_loss(losses, chosen, reduction=reduction)


class _Logits(Tensor):
    recipe: _Recipe

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _FACTS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Logits))
        recipe, others, result = first.recipe, args[1:], None
        if args and args[0] is first and recipe.state() == recipe.state_at_call:
            has_tensors = any(map(torch.is_tensor, tree_leaves((others, kwargs))))
            if func is functional.cross_entropy:
                result = recipe.cross_entropy(*args, **kwargs)
            elif name == "__getitem__" or not has_tensors:
                following = recipe.after(name, lambda t: func(t, *others, **kwargs), others)
                result = following.placeholder() if following else None
        if result is None:
            raise recipe.watch.escape()
        return result


class _Trap(torch.autograd.Function):
    """A gradient arrives here only from code that has gone around the placeholder."""

    @staticmethod
    def forward(ctx: Any, nans: list[Tensor], watch: _Watch, *_: Tensor | None) -> Tensor:
        ctx.watch = watch
        return nans.pop()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise ctx.watch.escape()


def _spares_last(index: Any, ndim: int) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    if any(item is None or isinstance(item, _Logits) for item in items):
        return False
    if items and isinstance(items[-1], slice) and items[-1] == slice(None):
        return True
    axes = sum(item.ndim if getattr(item, "dtype", None) is torch.bool else 1 for item in items)
    is_plain = all(isinstance(item, slice | int | Tensor) for item in items)
    return is_plain and axes < ndim

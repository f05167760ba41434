"""Recomputes the activations of the model's repeated blocks in backward."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from autoaccum.internals import engine
from autoaccum.internals.modes import autocast_as_now, wrapped_forward
from autoaccum.rollback.snapshot import Snapshot, modules_of

TakeSnapshot = Callable[[list[nn.Module]], Snapshot]
Keep = Callable[[Tensor], Callable[[], Tensor]]  # Puts a tensor somewhere, and gives it back.


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost composite modules that have a sibling of the same class in a list."""
    if getattr(module, "gradient_checkpointing", False) is True:
        return []  # Transformers is doing it already.
    in_list = isinstance(module, nn.Sequential | nn.ModuleList)
    kinds = Counter(type(child) for child in module.children())
    blocks = []
    for child in module.children():
        inner = repeated_blocks(child)
        is_stage = isinstance(child, nn.ModuleList) or (isinstance(child, nn.Sequential) and inner)
        is_block = in_list and kinds[type(child)] > 1 and any(True for _ in child.children())
        already = getattr(child, "gradient_checkpointing", False) is True
        blocks += [child] if is_block and not is_stage and not already else inner
    return list(dict.fromkeys(blocks))


def on_device(tensor: Tensor) -> Callable[[], Tensor]:
    return tensor.detach().detach


@contextlib.contextmanager
def recomputing(
    model: nn.Module, blocks: list[nn.Module], group: int, snapshot: TakeSnapshot, keep: Keep
) -> Iterator[None]:
    """Each block keeps only its input. Of a `group` that feed each other, only the first does."""
    # A key-value cache would be appended to twice.
    configs = [getattr(module, "config", None) for module in modules_of(model)]
    cached: list[Any] = [c for c in configs if getattr(c, "use_cache", False) is True]
    try:
        for config in cached:
            config.use_cache = False
        with wrapped_forward(blocks, _Chain(group, snapshot, keep).call):
            yield
    finally:
        for config in cached:
            config.use_cache = True


class _Call:
    """One call of a block, which can be repeated from its first input."""

    def __init__(self, source: Callable[[], Tensor], repeat: Callable[[Tensor], Any], place: int):
        self._source, self._repeat, self.place = source, repeat, place
        self._input: Tensor | None = None

    def input(self) -> Tensor:
        known, self._input = self._input, None
        return self._source() if known is None else known

    def output(self) -> Tensor:
        """The input stays, since this block's own turn in backward is near."""
        self._input = self.input()
        return _first(self._repeat(self._input)).detach()


class _Chain:
    def __init__(self, group: int, snapshot: TakeSnapshot, keep: Keep) -> None:
        self._group, self._snapshot, self._keep = group, snapshot, keep
        self._last: tuple[weakref.ref[_Call], weakref.ref[Tensor], int] | None = None

    def call(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        before, is_first_run = self._snapshot(modules_of(block)), True

        def run(*inputs: Any) -> Any:
            nonlocal is_first_run
            if is_first_run:
                is_first_run = False
                outputs = forward(*inputs, **kw)
                before.buffers.review()
                return outputs
            # A later run must find what the first found, and change nothing.
            with before.revisited():
                return forward(*inputs, **kw)

        checkpointed = partial(
            checkpoint, run, *args, use_reentrant=False, preserve_rng_state=False
        )
        if self._group == 1 or not (
            args and isinstance(args[0], Tensor) and torch.is_grad_enabled()
        ):
            return checkpointed()
        call, first, keep = self._link(run, *args), id(args[0]), self._keep
        with saved_tensors_hooks(lambda t: call.input if id(t) == first else keep(t), _called):
            outputs = checkpointed()
        if isinstance(output := _first(outputs), Tensor):
            self._last = weakref.ref(call), weakref.ref(output), output._version
        return outputs

    def _link(self, run: Callable[..., Any], first: Tensor, *others: Any) -> _Call:
        autocast, needs_gradient = autocast_as_now(first.device), first.requires_grad

        def repeat(first: Tensor) -> Any:  # With a graph, so that the kernels are the same.
            with torch.enable_grad(), autocast(), engine.own_saved_tensors():
                return run(first.detach().requires_grad_(needs_gradient), *others)

        is_fed = self._last and self._last[1]() is first and self._last[2] == first._version
        last = self._last[0]() if self._last and is_fed else None
        if last and last.place + 1 < self._group:
            return _Call(last.output, repeat, last.place + 1)
        return _Call(self._keep(first), repeat, 0)


def _first(outputs: Any) -> Any:
    return outputs[0] if isinstance(outputs, tuple) and outputs else outputs


def _called(give_back: Callable[[], Tensor]) -> Tensor:
    return give_back()

"""Activation checkpointing of the model's repeated blocks, and offloading to the host."""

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
from torch.utils.weak import WeakIdKeyDictionary

from autoaccum import _torch
from autoaccum._torch import autocast_as_now, modules_of, wrapped_forward
from autoaccum.batch.containers import map_tensors, tensors_in
from autoaccum.snapshot import Snapshot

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


class CannotSave(Exception):
    """What a head or a block takes or gives is used in a way that rules out saving on it."""

    def __init__(self, module: nn.Module) -> None:
        self.kind = type(module)


class ChangedInPlace(RuntimeError):
    pass


def on_device(tensor: Tensor) -> Callable[[], Tensor]:
    """Autograd does not check what a hook has saved, so this does."""
    alias, version = tensor.detach(), tensor._version

    def give_back() -> Tensor:
        if alias._version != version:
            raise ChangedInPlace(
                "A tensor needed for backward was modified by an inplace operation."
            )
        return alias

    return give_back


@contextlib.contextmanager
def recomputing(
    model: nn.Module,
    blocks: list[nn.Module],
    group: int,
    snapshot: TakeSnapshot,
    keep: Keep,
) -> Iterator[None]:
    """Each block keeps only its input. Of a `group` that feed each other, only the first does.

    `CannotSave` is raised for one whose inputs are changed in place.
    """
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
        if not torch.is_grad_enabled():
            return forward(*args, **kw)
        has_first = bool(args) and isinstance(args[0], Tensor)
        first, others = args[:has_first], args[has_first:]
        run, refuse = self._repeatable(block, forward, others, kw), partial(CannotSave, block)
        call, version = (self._link(run, *first), first[0]._version) if first else (None, 0)

        def unpack(give_back: Callable[[], Tensor]) -> Tensor:
            try:
                return give_back()
            except ChangedInPlace:
                raise refuse() from None

        with saved_tensors_hooks(
            lambda t: call.input if call and t.numel() else on_device(t), unpack
        ):
            outputs = checkpoint(run, *first, use_reentrant=False, preserve_rng_state=False)
        if first and first[0]._version != version:
            raise refuse()
        if call and isinstance(output := _first(outputs), Tensor):
            self._last = weakref.ref(call), weakref.ref(output), output._version
        return outputs

    def _repeatable(
        self, block: nn.Module, forward: Callable[..., Any], others: Any, keywords: Any
    ) -> Callable[..., Any]:
        """A function of the first input. Its later runs find what the first found."""
        before, given = self._snapshot(modules_of(block)), [(others, keywords)]
        as_they_were = map_tensors(lambda tensor: tensor, given[0])  # A block may fill a list.
        versions = [(tensor, tensor._version) for tensor in tensors_in(as_they_were)]

        def run(*first: Tensor) -> Any:
            if given:
                others, keywords = given.pop()
                outputs = forward(*first, *others, **keywords)
                before.buffers.review()
                return outputs
            if any(tensor._version != version for tensor, version in versions):
                raise CannotSave(block)
            others, keywords = map_tensors(lambda tensor: tensor, as_they_were)
            with before.revisited():
                return forward(*first, *others, **keywords)

        return run

    def _link(self, run: Callable[..., Any], first: Tensor) -> _Call:
        autocast, needs_gradient = autocast_as_now(first.device), first.requires_grad

        def repeat(first: Tensor) -> Any:  # With a graph, so that the kernels are the same.
            with torch.enable_grad(), autocast(), _torch.own_saved_tensors():
                return run(first.detach().requires_grad_(needs_gradient))

        is_fed = self._last and self._last[1]() is first and self._last[2] == first._version
        last = self._last[0]() if self._last and is_fed else None
        if last and last.place + 1 < self._group:
            return _Call(last.output, repeat, last.place + 1)
        return _Call(self._keep(first), repeat, 0)


def _first(outputs: Any) -> Any:
    return outputs[0] if isinstance(outputs, tuple) and outputs else outputs


_SMALLEST = 2**14  # Bytes. A loss's counts are read from its graph, and stay.


class Offload:
    """Up to `room` bytes at a time. The rest stays on the device."""

    def __init__(self, room: float) -> None:
        self._room = room
        self._copies = WeakIdKeyDictionary()  # Two layers often save one tensor.

    def saving(self) -> contextlib.AbstractContextManager[None]:
        return saved_tensors_hooks(self.keep, lambda give_back: give_back())

    def keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        is_plain = (
            type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        )
        is_weight = isinstance(tensor._base, nn.Parameter)
        if not (is_plain and tensor.is_cuda) or is_weight or 0 in tensor.stride():
            return on_device(tensor)
        version, known = self._copies.get(tensor, (None, None))
        if (copy := known() if version == tensor._version else None) is None:
            pinned = 1 << (tensor.nbytes - 1).bit_length()  # It comes in powers of two.
            if not _SMALLEST <= pinned <= self._room:
                return on_device(tensor)
            copy = torch.empty_like(tensor, device="cpu", pin_memory=True)
            copy.copy_(tensor.detach(), non_blocking=True)
            self._room -= pinned
            weakref.finalize(copy, self._release, pinned)
            self._copies[tensor] = tensor._version, weakref.ref(copy)
        return partial(copy.to, tensor.device, non_blocking=True)

    def _release(self, size: int) -> None:
        self._room += size

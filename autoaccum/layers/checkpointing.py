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

from autoaccum._torch import NOTHING, modules_of, wrapped_forward
from autoaccum.batch.containers import map_tensors, tensors_in
from autoaccum.lazy.layout import Spec, window
from autoaccum.lazy.mode import current_rows
from autoaccum.rollback.snapshot import Snapshot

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
    """What a block takes or gives is used in a way that rules out saving on it."""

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
    model: nn.Module, blocks: list[nn.Module], snapshot: TakeSnapshot, keep: Keep
) -> Iterator[None]:
    """Each block keeps only its input. `CannotSave` is raised if that is changed in place."""
    # A key-value cache would be appended to twice.
    configs = [getattr(module, "config", None) for module in modules_of(model)]
    cached: list[Any] = [c for c in configs if getattr(c, "use_cache", False) is True]
    try:
        for config in cached:
            config.use_cache = False
        with wrapped_forward(blocks, partial(_checkpointed, snapshot, keep)):
            yield
    finally:
        for config in cached:
            config.use_cache = True


def _checkpointed(
    snapshot: TakeSnapshot, keep: Keep, block: nn.Module, forward: Any, /, *args: Any, **kw: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kw)
    has_first = bool(args) and isinstance(args[0], Tensor)
    first, others = args[:has_first], args[has_first:]
    run, version = _repeatable(snapshot, block, forward, others, kw), first and first[0]._version

    def unpack(give_back: Callable[[], Tensor]) -> Tensor:
        try:
            return give_back()
        except ChangedInPlace:
            raise CannotSave(block) from None

    # A recipe would hold on to the block's activations. So lazy rows serve only what comes after
    # the blocks, and end for good when backward reaches them.
    lazy = current_rows()
    with lazy.switched(False) if lazy else NOTHING, saved_tensors_hooks(keep, unpack):
        outputs = checkpoint(run, *first, use_reentrant=False, preserve_rng_state=False)
    if first and first[0]._version != version:
        raise CannotSave(block)
    for output in tensors_in(outputs) if lazy and lazy.is_on else ():
        if output.requires_grad:
            output.register_hook(partial(_switch_off, weakref.ref(lazy)))
    return outputs


def _switch_off(lazy: Callable[[], Any], _: Tensor) -> None:
    if rows := lazy():
        rows.is_on = False


def _repeatable(
    snapshot: TakeSnapshot, block: nn.Module, forward: Any, others: Any, keywords: Any
) -> Callable[..., Any]:
    """A function of the first input. Its later runs find what the first found."""
    before, given = snapshot(modules_of(block)), [(others, keywords)]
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
        # With its gaps, since attention's kernels need the strides of a padded bias.
        spec = Spec.of(tensor)._replace(offset=0)
        version, known = self._copies.get(tensor, (None, None))
        if (copy := known() if version == tensor._version else None) is None:
            nbytes = spec.span * tensor.element_size()
            pinned = 1 << (nbytes - 1).bit_length()  # It comes in powers of two.
            if not _SMALLEST <= pinned <= self._room:
                return on_device(tensor)
            copy = torch.empty(spec.span, dtype=tensor.dtype, device="cpu", pin_memory=True)
            copy.copy_(window(tensor.detach(), Spec.of(copy)), non_blocking=True)
            self._room -= pinned
            weakref.finalize(copy, self._release, pinned)
            self._copies[tensor] = tensor._version, weakref.ref(copy)
        device = tensor.device
        return lambda: window(copy.to(device, non_blocking=True), spec)

    def _release(self, size: int) -> None:
        self._room += size

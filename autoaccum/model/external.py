"""Notices the modules outside the model that a loss calls: a discriminator, teacher, criterion."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from autoaccum.internals import call_hook
from autoaccum.layers.batchnorm import GroupedBatchNorm
from autoaccum.rollback.attributes import SavedAttributes, is_torchs_own
from autoaccum.rollback.buffers import Changes, SavedBuffers
from autoaccum.rollback.snapshot import Snapshot, modules_of


class ExternalModules:
    """Inside `with`, it meets those that this thread calls. It remembers them, weakly, since a
    compiled loss shows them only in the passes that run uncompiled."""

    def __init__(self, changes: Changes) -> None:
        self.inside: set[int] = set()  # The ids of the model's own modules.
        self.in_loss = False  # A loader's transforms and the metrics are modules too.
        self._changes = changes
        self._met: dict[int, weakref.ref[nn.Module]] = {}
        self._snapshots: list[weakref.ref[Snapshot]] = []
        self._grouping: tuple[GroupedBatchNorm, contextlib.ExitStack] | None = None

    def __enter__(self) -> None:
        call_hook.install()
        self._outer, call_hook.thread.listener = call_hook.thread.listener, self

    def __exit__(self, *_: object) -> None:
        call_hook.thread.listener, self._outer, self.in_loss = self._outer, None, False
        call_hook.uninstall()

    @contextlib.contextmanager
    def grouping(self, batchnorm: GroupedBatchNorm, own: list[nn.Module]) -> Iterator[None]:
        """Like `with self`, and BatchNorm works in groups, in the model and outside it."""
        with self, batchnorm.applied(own), contextlib.ExitStack() as stack:
            stack.enter_context(batchnorm.applied(self.modules(), lasting=False))
            self._grouping = batchnorm, stack
            stack.callback(setattr, self, "_grouping", None)
            yield

    def modules(self) -> list[nn.Module]:
        if not self._met:
            return []
        alive = {key: module for key, ref in self._met.items() if (module := ref()) is not None}
        self._met = {key: self._met[key] for key in alive if key not in self.inside}
        return [alive[key] for key in self._met]

    def follow(self, snapshot: Snapshot) -> None:
        """Makes it cover the modules that have yet to be met."""
        self._snapshots = [*filter(weakref.ref.__call__, self._snapshots), weakref.ref(snapshot)]

    def wants(self, module: nn.Module) -> bool:
        return self.in_loss and self._is_new(module) and not _is_plain(module)

    def first_call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        saved = self._meet(module)
        try:
            return module._wrapped_call_impl(*args, **kwargs)
        finally:
            saved.attributes.keep_only_changes()

    def _meet(self, module: nn.Module) -> SavedBuffers:
        new = list(filter(self._is_new, modules_of(module)))
        saved = SavedBuffers(new, self._changes)
        for ref in self._snapshots:
            if snapshot := ref():
                snapshot.buffers.include(new, saved)
        if self._grouping:
            batchnorm, stack = self._grouping
            stack.enter_context(batchnorm.applied(new, lasting=False))
        self._met.update({id(m): weakref.ref(m) for m in new})
        return saved

    def _is_new(self, module: nn.Module) -> bool:
        ref = self._met.get(id(module))
        if (ref and ref() is module) or id(module) in self.inside or type(module).__hash__ is None:
            return False
        return "_initialize_hook" not in vars(module)  # A lazy layer's first run cannot be undone.


def _is_plain(module: nn.Module) -> bool:
    """Such as `nn.MSELoss()`: there is nothing to roll back."""
    has_parts = module._modules or module._parameters or isinstance(module, _NormBase)
    return not has_parts and is_torchs_own(module)


call_hook.hide_from_compiler(ExternalModules._meet)
call_hook.hide_from_compiler(SavedAttributes.keep_only_changes)
call_hook.hide_from_compiler(ExternalModules.first_call, with_callees=False)

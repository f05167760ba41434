"""Notices the modules outside the model that a loss calls: a discriminator, a teacher, a criterion.

A global hook would slow every module down and make torch.compile warn. But each call of a module
first reads its `_compiled_call_impl`, where compiled code does not look, so a descriptor listens
there. It stays for as long as an Accumulator does, since changing a class empties Python's caches.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.batchnorm import _NormBase

from autoaccum.step.attributes import SavedAttributes, is_torchs_own
from autoaccum.step.batchnorm import GroupedBatchNorm
from autoaccum.step.buffers import Changes, SavedBuffers
from autoaccum.step.snapshot import Snapshot, modules_of

_NAME = "_compiled_call_impl"


class _Thread(threading.local):
    listener: "Outsiders | None" = None


class _Tap:
    def __get__(self, module: Any, kind: Any = None) -> Any:
        if module is None:
            return None
        if not is_dynamo_compiling():
            listener = _thread.listener
            if listener and id(module) not in listener.inside and listener.wants(module):
                return functools.partial(listener.first_call, module)
        return module.__dict__.get(_NAME)

    def __set__(self, module: Any, value: Any) -> None:
        module.__dict__[_NAME] = value


_thread, _tap = _Thread(), _Tap()
_users: set[int] = set()


def _release(user: int) -> None:
    _users.discard(user)
    if not _users:
        setattr(nn.Module, _NAME, None)


class Outsiders:
    """Inside `with`, it meets those that this thread calls. It remembers them, weakly, since a
    compiled loss shows them only in the passes that run uncompiled."""

    def __init__(self, changes: Changes) -> None:
        self.inside: set[int] = set()  # The ids of the model's own modules.
        self.in_loss = False  # A loader's transforms and the metrics are modules too.
        self._changes = changes
        self._met: dict[int, weakref.ref[nn.Module]] = {}
        self._snapshots: list[weakref.ref[Snapshot]] = []
        self._grouping: tuple[GroupedBatchNorm, contextlib.ExitStack] | None = None
        _users.add(id(self))
        weakref.finalize(self, _release, id(self))

    def __enter__(self) -> None:
        if nn.Module.__dict__[_NAME] is not _tap:
            setattr(nn.Module, _NAME, _tap)
        self._outer, _thread.listener = _thread.listener, self

    def __exit__(self, *_: object) -> None:
        _thread.listener, self._outer, self.in_loss = self._outer, None, False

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


def _hide_from_compiler(function: Any, with_callees: bool = True) -> None:
    """Or it would be taken for the user's code. `compiler.disable` would be a graph break."""
    action = eval_frame._FrameAction
    callees = action.SKIP if with_callees else action.DEFAULT
    strategy = eval_frame._FrameExecStrategy(action.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


for _function in (_Tap.__get__, Outsiders._meet, SavedAttributes.keep_only_changes):
    _hide_from_compiler(_function)
_hide_from_compiler(Outsiders.first_call, with_callees=False)

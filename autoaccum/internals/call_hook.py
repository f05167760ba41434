"""Lets this package hear and answer the calls of any module.

A global hook would slow every module down, make torch.compile warn, and could not replace a call.
But each call first reads the module's `_compiled_call_impl`, where compiled code does not look, so
a descriptor listens there. It is on `nn.Module` only while an Accumulator's call runs.
"""

import functools
import operator
import threading
from typing import Any

from torch import nn
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling

_NAME = "_compiled_call_impl"
UNHEARD = "_autoaccum_unheard"  # An attribute of modules whose calls are not to be answered.
hook_tables = operator.attrgetter(
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
    *("_forward_hooks", "_forward_hooks_with_kwargs"),
    *("_backward_pre_hooks", "_backward_hooks"),
)


class _Thread(threading.local):
    listener: Any = None  # An `ExternalModules`.


class _Hook:
    def __get__(self, module: Any, kind: Any = None) -> Any:
        if module is None:
            return None
        if not is_dynamo_compiling():
            listener = thread.listener
            if listener and id(module) not in listener.inside and listener.wants(module):
                return functools.partial(listener.first_call, module)
            if interceptors and UNHEARD not in module.__dict__:
                for interceptor in interceptors[::-1]:
                    if interceptor.is_listening():
                        return functools.partial(interceptor.call, module)
        return module.__dict__.get(_NAME)

    def __set__(self, module: Any, value: Any) -> None:
        module.__dict__[_NAME] = value


thread, _hook = _Thread(), _Hook()
interceptors: list[Any] = []  # Of all threads, since a GPU's backward pass has one of its own.
_lock = threading.Lock()
_running = 0  # Calls that need the descriptor. They may nest, or run in several threads.


def install() -> None:
    global _running
    with _lock:
        _running += 1
        setattr(nn.Module, _NAME, _hook)


def uninstall() -> None:
    global _running
    with _lock:
        _running -= 1
        if not _running:
            setattr(nn.Module, _NAME, None)


def is_compiled(module: nn.Module) -> bool:
    """Whether `module.compile()` was called."""
    return vars(module).get(_NAME) is not None


def call_as_usual(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return (vars(module).get(_NAME) or module._call_impl)(*args, **kwargs)


def kinds_of_hooks(modules: list[nn.Module]) -> tuple[Any, ...]:
    """The same for forward hooks that a loss makes anew at each call."""
    return tuple(
        (place, getattr(hook, "__code__", type(hook)))
        for place, module in enumerate(modules)
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    )


def hide_from_compiler(function: Any, with_callees: bool = True) -> None:
    """Or it would be taken for the user's code. `compiler.disable` would be a graph break."""
    action = eval_frame._FrameAction
    callees = action.SKIP if with_callees else action.DEFAULT
    strategy = eval_frame._FrameExecStrategy(action.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


hide_from_compiler(_Hook.__get__)

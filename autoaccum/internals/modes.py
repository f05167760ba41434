"""Switches that a call turns and always turns back."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    # Module by module, since `model.train()` would thaw a frozen BatchNorm.
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


def with_gradients() -> contextlib.AbstractContextManager[Any]:
    """Undoes a caller's `no_grad` or `inference_mode`: a loss's counts are read from its graph."""
    return contextlib.nullcontext() if torch.is_grad_enabled() else torch.inference_mode(False)


def autocast_as_now(device: torch.device) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    kind = device.type
    state = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return functools.partial(torch.autocast, *state, cache_enabled=False)


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Keeps the odd shapes of trials from being compiled."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()


@contextlib.contextmanager
def outside_our_modes() -> Iterator[None]:
    """Lifts the function modes that this package has entered."""
    current = torch.overrides._get_current_function_mode
    with contextlib.ExitStack() as stack:
        while type(current()).__module__.startswith("autoaccum."):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def replays_cuda_graphs(device: torch.device) -> bool:
    """Whether torch.compile has CUDA graphs there. Each run overwrites the last's results."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or device.type != "cuda":
        return False
    # Not `get_manager`, which in some versions raises in a thread that has compiled nothing.
    container = getattr(trees.local, "tree_manager_containers", {}).get(device.index)
    return container is not None and container.tree_manager is not None


@contextlib.contextmanager
def wrapped_forward(
    modules: Iterable[nn.Module],
    wrapper: Callable[..., Any],
    bind: Callable[..., Callable[..., Any]] = functools.partial,
) -> Iterator[None]:
    """Inside, each module's forward is `wrapper(module, its own forward, ...)`.

    Compiled code knows a forward by its identity. For one that it traces, keep and pass the same
    `bind=functools.cache(functools.partial)` at every step.
    """
    own = [(module, vars(module).get("forward")) for module in modules]
    try:
        for module, _ in own:
            vars(module)["forward"] = bind(wrapper, module, module.forward)
        yield
    finally:
        for module, forward in own:
            vars(module).pop("forward", None)
            if forward is not None:
                vars(module)["forward"] = forward

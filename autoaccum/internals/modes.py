"""Switches that a call turns and always turns back."""

import contextlib
import sys
from collections.abc import Iterator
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

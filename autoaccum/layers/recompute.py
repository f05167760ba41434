"""The last resort: recompute the activations of the model's repeated blocks in backward."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from autoaccum.internals.modes import uncompiled, wrapped_forward
from autoaccum.rollback.snapshot import Snapshot, modules_of

TakeSnapshot = Callable[[list[nn.Module]], Snapshot]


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


@contextlib.contextmanager
def recomputing(model: nn.Module, snapshot: TakeSnapshot) -> Iterator[None]:
    # A key-value cache would be appended to twice.
    configs = [getattr(module, "config", None) for module in modules_of(model)]
    cached: list[Any] = [c for c in configs if getattr(c, "use_cache", False) is True]
    try:
        for config in cached:
            config.use_cache = False
        blocks, wrapper = repeated_blocks(model), functools.partial(_checkpointed, snapshot)
        with uncompiled(), wrapped_forward(blocks, wrapper):  # Snapshots cannot be traced.
            yield
    finally:
        for config in cached:
            config.use_cache = True


def _checkpointed(
    snapshot: TakeSnapshot,
    block: nn.Module,
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    before = snapshot(modules_of(block))
    first = True

    def run(*inputs: Any) -> Any:
        nonlocal first
        if first:
            first = False
            outputs = forward(*inputs, **kwargs)
            before.buffers.review()
            return outputs
        # The second run must find what the first found, and change nothing.
        with before.revisited():
            return forward(*inputs, **kwargs)

    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)

"""Finds BatchNorm layers that a split would affect, and makes them normalise fixed groups."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from autoaccum.step.batches import count_groups


def uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)


@contextlib.contextmanager
def wrapped_forward(modules: Iterable[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside, each module's forward is `wrapper(module, its own forward, ...)`."""
    own = [(module, vars(module).get("forward")) for module in modules]
    try:
        for module, _ in own:
            vars(module)["forward"] = functools.partial(wrapper, module, module.forward)
        yield
    finally:
        for module, forward in own:
            vars(module).pop("forward", None)
            if forward is not None:
                vars(module)["forward"] = forward


class GroupedBatchNorm:
    """Normalises each `group` samples on their own, in order, wherever the batch is cut."""

    def __init__(self, group: int, running_samples: Callable[[], int]) -> None:
        self._group, self._running_samples = group, running_samples

    def applied(self, modules: list[nn.Module]) -> contextlib.AbstractContextManager[None]:
        return wrapped_forward(filter(uses_batch_statistics, modules), self._forward)

    def _forward(self, layer: nn.Module, forward: Callable[..., Tensor], inputs: Tensor) -> Tensor:
        samples = self._running_samples()
        groups = count_groups(samples, self._group)
        if groups == 1:
            return forward(inputs)
        rows_per_sample, left = divmod(len(inputs), samples)
        if left:
            raise ValueError(
                f"`batchnorm_group` cannot tell which of the {len(inputs)} rows that reach {layer} "
                f"belong to which of {samples} samples. Leave it out, or freeze that layer."
            )
        sizes = [self._group * rows_per_sample] * (groups - 1)
        # Not slices, each of which would make a gradient as large as the whole input.
        parts = inputs.split([*sizes, len(inputs) - sum(sizes)])
        return torch.cat([forward(part) for part in parts])

"""What an optimizer's step allocates. Unknown optimizers' state is seen once it exists."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from autoaccum.memory.tracker import bytes_of

_STATE_COPIES: dict[type, int] = {
    **dict.fromkeys((optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax), 2),
    **dict.fromkeys((optim.SparseAdam, optim.Adadelta, optim.Rprop), 2),
    **dict.fromkeys((optim.ASGD, optim.Adagrad, optim.RMSprop), 1),
    **dict.fromkeys((optim.SGD, optim.Adafactor), 0),
}


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside Accelerate's or Lightning's wrapper."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_known(optimizer: Optimizer) -> bool:
    return isinstance(unwrapped(optimizer), tuple(_STATE_COPIES))


def missing_state_bytes(optimizers: Iterable[Optimizer], device: torch.device | None = None) -> int:
    """The state that the first step of the known optimizers will create."""
    return sum(_missing_state(optimizers, device))


def step_temporary_bytes(optimizers: Iterable[Optimizer]) -> int:
    """What `optimizer.step()` allocates and frees again, after the activations are gone."""
    return sum(_temporaries(optimizers, None))


def step_blocks(optimizers: list[Optimizer], device: torch.device) -> list[int]:
    """The size of each tensor that the next step allocates."""
    return [*_missing_state(optimizers, device), *_temporaries(optimizers, device)]


def _groups(
    optimizers: Iterable[Optimizer], device: torch.device | None
) -> Iterator[tuple[Optimizer, dict[str, Any], list[Tensor]]]:
    for optimizer in map(unwrapped, optimizers):
        for group in optimizer.param_groups:
            trained = [p for p in group["params"] if p.requires_grad and device in (None, p.device)]
            if trained:
                yield optimizer, group, trained


def _missing_state(optimizers: Iterable[Optimizer], device: torch.device | None) -> Iterator[int]:
    for optimizer, group, trained in _groups(optimizers, device):
        # After a step, a parameter without state is one that gets no gradient.
        if not any(optimizer.state.values()):
            copies = _state_copies(optimizer, group)
            yield from (bytes_of([parameter]) for parameter in trained for _ in range(copies))


def _temporaries(optimizers: Iterable[Optimizer], device: torch.device | None) -> list[int]:
    needs: list[list[int]] = [[]]
    for optimizer, group, trained in _groups(optimizers, device):
        plain_sgd = isinstance(optimizer, optim.SGD) and not group["weight_decay"]
        if not group.get("fused") and not plain_sgd:
            foreach = group.get("foreach")
            if foreach is None:
                by_default = is_known(optimizer) and not isinstance(optimizer, optim.Adafactor)
                foreach = by_default and trained[0].is_cuda
            sizes = [bytes_of([parameter]) for parameter in trained]
            needs.append(sizes if foreach else [max(sizes)] * 2)
    return max(needs, key=sum)


def _state_copies(optimizer: Optimizer, group: dict[str, Any]) -> int:
    for kind, copies in _STATE_COPIES.items():
        if isinstance(optimizer, kind):
            return copies + sum(bool(group.get(k)) for k in ("momentum", "centered", "amsgrad"))
    return 0

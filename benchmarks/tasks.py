"""A model with a loss of its own, and one optimizer step on it: by hand, or by an Accumulator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoaccum import Accumulator, StepReport
from benchmarks.models import Batch


@dataclass(frozen=True)
class Task:
    """`model` is on the device, and `batch` on the host."""

    name: str
    model: nn.Module
    batch: Batch
    compute_loss: Callable[[Any, Batch], Tensor]

    @property
    def samples(self) -> int:
        return len(next(iter(self.batch.values())))

    def optimizer(self) -> Optimizer:
        # So slow that the work stays the same for hundreds of steps on one batch.
        return torch.optim.SGD(self.model.parameters(), lr=1e-5, momentum=0.9)

    def hand_step(self, optimizer: Optimizer, parts: int) -> None:
        """Weighted by samples: the cheapest loop, whether or not it is exact for this loss."""
        device = next(self.model.parameters()).device
        optimizer.zero_grad()
        for tensors in zip(*(v.tensor_split(parts) for v in self.batch.values()), strict=True):
            moved = (tensor.to(device, non_blocking=True) for tensor in tensors)
            loss = self.compute_loss(self.model, dict(zip(self.batch, moved, strict=True)))
            (loss * (len(tensors[0]) / self.samples)).backward()
        optimizer.step()

    def step(self, optimizer: Optimizer, accumulator: Accumulator) -> StepReport:
        optimizer.zero_grad()
        report = accumulator.backward(self.batch)
        optimizer.step()
        return report

"""One epoch of training, described once so that every library is given the same."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from autoaccum import Auto, History, Trainer
from benchmarks.by_hand import hand_step
from benchmarks.models import Batch, compute_loss


@dataclass(frozen=True)
class Job:
    model: nn.Module
    optimizer: Optimizer
    samples: list[Batch]
    batch_size: int  # Samples per optimizer step.
    parts: int
    device: torch.device

    @property
    def micro_batch_size(self) -> int:
        return self.batch_size // self.parts

    def loader(self, size: int) -> Iterable[Batch]:
        return DataLoader(self.samples, size)  # type: ignore[arg-type]


def samples_of(batch: Batch) -> list[Batch]:
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def moved(batch: Batch, device: torch.device) -> Batch:
    return {key: tensor.to(device, non_blocking=True) for key, tensor in batch.items()}


def plain_joining(job: Job) -> None:
    """Plain PyTorch that joins small loader batches into a step, as the peers do."""
    for count, batch in enumerate(job.loader(job.micro_batch_size), start=1):
        (compute_loss(job.model, moved(batch, job.device)) / job.parts).backward()
        if count % job.parts == 0:
            job.optimizer.step()
            job.optimizer.zero_grad()


def plain_cutting(job: Job) -> None:
    """Plain PyTorch that cuts each loader batch into micro-batches, as autoaccum does."""
    if job.parts == 1:
        return plain_joining(job)
    for batch in job.loader(job.batch_size):
        hand_step(job.model, job.optimizer, batch, job.parts, job.device)
    return None


def with_autoaccum(job: Job) -> History:
    return Trainer(
        job.model,
        job.loader(job.batch_size),
        optimizers=job.optimizer,
        compute_loss=compute_loss,
        grad_accum=Auto(max_microbatch_size=job.micro_batch_size),
        device=job.device,
        progress=False,
    ).fit()

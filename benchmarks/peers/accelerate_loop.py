"""A job in Accelerate's gradient accumulation loop."""

import dataclasses

from accelerate import Accelerator
from accelerate.utils import find_executable_batch_size

from benchmarks.models import compute_loss
from benchmarks.peers.job import Job


def with_accelerate(job: Job) -> None:
    accelerator = Accelerator(gradient_accumulation_steps=job.parts, cpu=job.device.type == "cpu")
    model, optimizer = accelerator.prepare(job.model, job.optimizer)
    for batch in accelerator.prepare(job.loader(job.micro_batch_size)):
        with accelerator.accumulate(model):
            accelerator.backward(compute_loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()


def with_accelerate_retrying(job: Job) -> None:
    """Its remedy for an OOM: call the training function again, with a smaller batch."""

    @find_executable_batch_size(starting_batch_size=job.batch_size)
    def train(batch_size: int) -> None:
        job.optimizer.zero_grad()
        with_accelerate(dataclasses.replace(job, batch_size=batch_size))

    train()


def with_accelerate_resuming(job: Job) -> None:
    """The same remedy, with code of the user's own that keeps the batch and the place."""
    size, updates = job.batch_size, []

    def halve() -> int:
        nonlocal size
        size //= 2
        return size

    def train(micro_batch_size: int) -> None:
        job.optimizer.zero_grad()
        rest = job.samples[len(updates) * job.batch_size :]
        parts = job.batch_size // micro_batch_size
        with_accelerate(dataclasses.replace(job, samples=rest, parts=parts))

    with job.optimizer.register_step_post_hook(lambda *_: updates.append(None)):
        find_executable_batch_size(train, job.batch_size, reduce_batch_size_fn=halve)()

"""Run by two processes: each library's own DDP, with a memory limit on one rank only."""

import sys
import warnings

import accelerate
import torch
import torch.distributed as dist

from autoaccum import SplitWarning
from autoaccum.integrations.transformers import AutoAccumTrainer
from tests.integrations import loops
from tests.integrations.support import (
    batches_of,
    build,
    samples_of,
    spy_on_sizes,
    text,
    tight_limit,
    trained,
)
from tests.support import NO_PROBE, relative_error, weights


def with_accelerate(model, samples, folder, **options):
    return loops.with_accelerate(accelerate.Accelerator(cpu=True), model, samples, 12, **options)


def with_transformers(model, samples, folder, **options):
    args = loops.training_arguments(folder, 6, gradient_accumulation_steps=2, ddp_backend="gloo")
    trainer = AutoAccumTrainer(model, args, train_dataset=samples, accumulator_kwargs=options)
    return loops.logged_losses(trainer)


def with_lightning(model, samples, folder, **options):
    # Its own sampler would shuffle.
    settings = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    share = samples[dist.get_rank() :: 2]
    return loops.with_lightning(model, share, 12, settings=settings, **options)


def run(loop, folder, rank):
    torch.manual_seed(0)
    model, data = build("BertForMaskedLM"), text(72)
    batches, before = batches_of(data, 24), weights(model)
    update, losses = trained(model, batches)
    limit = tight_limit(model, batches_of(data, 6)[0]) if rank else None
    sizes = spy_on_sizes(model)
    logged = loop(model, samples_of(data), folder, grad_accum=NO_PROBE, memory_limit=limit)
    return {
        "update": relative_error(weights(model) - before, update),
        "loss": relative_error(logged, losses),
        "split": max(sizes) < 6,
    }


if __name__ == "__main__":
    warnings.simplefilter("error", SplitWarning)
    folder, rank = sys.argv[1], accelerate.PartialState(cpu=True).process_index
    everything = with_accelerate, with_transformers, with_lightning
    results = {loop.__name__: run(loop, folder, rank) for loop in everything}
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()

"""The least memory in which a job runs, over what the stock Trainer needs at batch 1."""

import bisect
import contextlib
import dataclasses
import io
from typing import Any

import torch

from autoaccum import BatchDoesNotFitError, memory_limit
from benchmarks.finetuning.jobs import Job
from benchmarks.reporting import MIB, Row, Run, verdict

TARGET = 1.0
_SHARES = [share / 100 for share in range(50, 151)]


def least_memory(run: Run, job: Job) -> Row:
    """Both get the same rows, and the limit covers all of `train()`, the optimizer's steps too."""
    alone = dataclasses.replace(job, batch_size=1, accumulation=job.batch_size * job.accumulation)
    stock = _peak(run, alone, None, 1.0)

    def fits(share: float) -> bool:
        try:
            _peak(run, job, {}, int(share * stock))
        except (torch.OutOfMemoryError, BatchDoesNotFitError):
            return False
        return True

    shares = [TARGET] if run.quick else _SHARES
    place = bisect.bisect_left(shares, True, key=fits)
    least = shares[place] if place < len(shares) else None
    return {
        "job": str(job),
        "stock at batch 1, MiB": stock / MIB,
        "ours ÷ stock": least or f"over {shares[-1]}",
        "target": verdict(least is not None and least <= TARGET),
    }


def _peak(run: Run, job: Job, options: dict[str, Any] | None, limit: float) -> int:
    trainer = job.trainer(run, str(run.folder / "trainer"), options)
    if run.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with memory_limit(limit, trainer.model) as memory, contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    # A limit on a card counts the blocks that are reserved.
    return torch.cuda.max_memory_reserved() if run.device.type == "cuda" else memory.peak or 0

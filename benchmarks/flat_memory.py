"""Memory after ten times the steps, and after 1,000 real out-of-memory errors."""

import contextlib
import copy
import gc
import logging
import mmap
import tracemalloc
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from autoaccum import Accumulator, Auto, StepReport
from benchmarks.by_hand import hand_peak, metered
from benchmarks.models import GPT, Supervised, compute_loss
from benchmarks.reporting import Row, Run, benchmark, verdict
from benchmarks.workloads import Workload

# Python's and torch's caches move the heap by a few KiB. One small object per step is more.
HEAP_NOISE = 32 * 1024


class Reading(NamedTuple):
    device: int
    heap: int
    resident: int | None


def read(meter: Any, device: torch.device) -> Reading:
    """The bytes held now: in tensors on the device, in Python objects, and by the process."""
    gc.collect()
    if device.type == "cuda":
        tensors = torch.cuda.memory_allocated(device)
    else:
        # A ballast as large as the old peak makes a new one: itself plus all that is alive.
        ballast = torch.empty(meter.peak, dtype=torch.uint8).nbytes
        tensors = meter.peak - ballast
    statm = Path("/proc/self/statm")
    resident = int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else None
    return Reading(tensors, tracemalloc.get_traced_memory()[0], resident)


def over_steps(work: Workload, limit: int, steps: int) -> list[Row]:
    model, optimizer = work.build()
    readings = []

    def on_step(_: StepReport) -> None:
        if trainer.step in (steps, 10 * steps):
            readings.append(read(meter, work.device))
        if trainer.step == 10 * steps:
            del trainer.history.steps[steps:]
            readings.append(read(meter, work.device))

    batches = [work.batch] * (10 * steps)
    trainer = work.trainer(model, optimizer, batches, memory_limit=limit, callbacks=on_step)
    with metered(model, work.device) as meter:
        trainer.fit()
    early, late, without_history = readings
    span = f"step {steps:,} to {10 * steps:,}"
    return [
        growth(span, early, late) | {"target": None},
        growth(f"{span}, less the history", early, without_history),
    ]


def over_ooms(work: Workload, limit: int, ooms: int) -> Row:
    model, optimizer = work.build()
    accumulator = Accumulator(model, compute_loss, grad_accum=Auto(probe=False), memory_limit=limit)
    ignorant = accumulator.state_dict()

    def suffer(wanted: int) -> int:
        suffered = 0
        while suffered < wanted:
            # Or it would learn its lesson after the first step.
            accumulator.load_state_dict(copy.deepcopy(ignorant))
            optimizer.zero_grad()
            if not (retries := accumulator.backward(work.batch).retries):
                raise RuntimeError("The whole batch fits, so there are no OOMs to count.")
            optimizer.step()
            suffered += retries
        return suffered

    with metered(model, work.device) as meter:
        suffer(ooms // 10)
        before = read(meter, work.device)
        suffered = suffer(ooms)
        return growth(f"{suffered:,} OOMs", before, read(meter, work.device))


def growth(span: str, before: Reading, after: Reading) -> Row:
    device, heap = after.device - before.device, after.heap - before.heap
    resident = after.resident and before.resident and (after.resident - before.resident) / 1024
    return {
        "over": span,
        "device before, B": before.device,
        "device growth, B": device,
        "Python heap growth, KiB": heap / 1024,
        "resident set growth, KiB": resident,
        "target": verdict(device <= 0 and heap <= HEAP_NOISE),
    }


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    logger = logging.getLogger("autoaccum")
    level = logger.level
    logger.setLevel(logging.ERROR)  # Each retry would print a line.
    gc.freeze()  # Spares the collection after each OOM a walk through all imported modules.
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()
        gc.unfreeze()
        logger.setLevel(level)


def tiny_gpt(run: Run) -> Workload:
    # On CUDA, the batch has to outweigh the libraries' own workspaces.
    tokens = torch.randint(256, (32 * run.scale**2, 32))
    model = Supervised(GPT(256, 32, width=32, depth=1))
    return Workload("GPT", model, {"inputs": tokens, "labels": tokens.flip(1)}, "AdamW", run.device)


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("flat_memory", __doc__, arguments) as run:
        work = tiny_gpt(run)
        whole = hand_peak(work, parts=1)
        steps, ooms = (2, 20) if run.quick else (100, 1000)
        with tracing():
            rows = over_steps(work, int(0.7 * whole), steps)
            rows.append(over_ooms(work, int(0.45 * whole), ooms))
        run.show("Growth of memory (target: flat, but for the history)", rows)
        run.save(rows=rows)


if __name__ == "__main__":
    main()

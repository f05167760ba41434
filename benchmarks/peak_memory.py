"""The Trainer's peak memory over a hand-written loop's, at the same split."""

import copy
import dataclasses
import gc
from collections.abc import Sequence

import torch

from autoaccum import Auto
from benchmarks.by_hand import hand_peak, metered
from benchmarks.reporting import MIB, Row, Run, benchmark
from benchmarks.timing import Estimate
from benchmarks.workloads import Workload, resnet_and_gpt2

TARGET = 1.02
PARTS = 4


def trainer_peak(work: Workload) -> int:
    """Over the first two steps, so the probe and the check of the loss are included."""
    model, optimizer = work.build()
    same_split = Auto(max_microbatch_size=work.samples // PARTS)
    with metered(model, work.device) as memory:
        history = work.trainer(model, optimizer, [work.batch] * 2, grad_accum=same_split).fit()
    if {step.grad_accum for step in history.steps} != {PARTS}:
        raise RuntimeError("The Trainer chose another split. Free some memory and run this again.")
    return memory.peak


def measure(run: Run, work: Workload) -> Row:
    pairs = []
    for _ in range(1 if run.quick else 3):
        gc.collect()  # On CUDA, the last Trainer's model would count towards the next peak.
        pairs.append((hand_peak(work, PARTS), trainer_peak(work)))
    ratio = Estimate.of(ours / by_hand for by_hand, ours in pairs)
    return {
        "model": work.name,
        "by hand, MiB": pairs[-1][0] / MIB,
        "autoaccum, MiB": pairs[-1][1] / MIB,
        "ratio": ratio,
        "target": ratio.against(TARGET),
    }


def with_constant_buffers(run: Run, work: Workload) -> Workload:
    """As a quantised model has."""
    model, mib = copy.deepcopy(work.model), 1 if run.quick else 1024
    for index in range(16):
        model.register_buffer(f"constant{index}", torch.zeros(mib * MIB // 16, dtype=torch.uint8))
    return dataclasses.replace(work, name=f"{work.name}, {mib} MiB of buffers", model=model)


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("peak_memory", __doc__, arguments) as run:
        works = resnet_and_gpt2(run)
        rows = [measure(run, work) for work in (*works, with_constant_buffers(run, works[0]))]
        run.show(f"Peak memory in {PARTS} micro-batches (target: at most {TARGET})", rows)
        run.save(rows=rows)


if __name__ == "__main__":
    main()

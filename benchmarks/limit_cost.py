"""Step time with a `memory_limit` on the CPU, over step time without one."""

import dataclasses
from collections.abc import Sequence

import torch

from benchmarks.reporting import benchmark
from benchmarks.timing import Race
from benchmarks.workloads import resnet

PARTS = 2


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("limit_cost", __doc__, arguments, seconds=40) as run:
        # A GPU's allocator enforces the limit itself, so there is nothing to measure there.
        run = dataclasses.replace(run, device=torch.device("cpu"))
        micro_batch = 4 if run.quick else 64
        work = resnet(run, PARTS * micro_batch)
        model, optimizer = work.build()
        trainers = {
            name: work.trainer(model, optimizer, [work.batch], grad_accum=PARTS, memory_limit=limit)
            for name, limit in {"no limit": None, "limit": "1GiB", "control": None}.items()
        }
        race = Race(run, trainers)
        for name in race.turns():
            trainers[name].fit()
        ratio = race.ratio("limit", "no limit")
        row = {
            "model": work.name,
            "rounds": race.rounds,
            "no limit, ms": race.milliseconds("no limit"),
            "control ÷ no limit": race.ratio("control", "no limit"),
            "limit ÷ no limit": ratio,
        }
        run.show(f"A CPU limit at micro-batch {micro_batch}", [row])
        run.save(rows=[row], seconds=race.times)


if __name__ == "__main__":
    main()

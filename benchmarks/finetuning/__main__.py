"""Time, memory and shapes of fine-tuning under AutoAccumTrainer, beside the stock trainers'."""

import dataclasses
from collections.abc import Sequence

from benchmarks.finetuning import memory, shapes
from benchmarks.finetuning.jobs import Job
from benchmarks.finetuning.turns import step_seconds
from benchmarks.reporting import Row, Run, benchmark, require, verdict

# For each job, the most time that its first so many steps may take, if there is a target.
TIMED: dict[Job, dict[int, float | None]] = {
    Job("Trainer", steps=200): {10: 0.8, 200: 0.65},
    Job("Trainer", steps=200, sigma=0.0): {200: 1.02},
    Job("SFT"): {10: 0.9},
    Job("SFT", batch_size=4): {10: 0.9},
    Job("SFT", batch_size=1, accumulation=16): {10: None},
    Job("DPO"): {10: 1.0},
    Job("GRPO"): {10: None},
}


def total_times(run: Run, job: Job) -> list[Row]:
    """Totals from the start of training, with the probe and all checks."""
    stock, ours = step_seconds(run, _sized(run, job))
    rows = []
    for steps, target in TIMED[job].items():
        ratio = sum(ours[:steps]) / sum(stock[:steps])
        rows.append(
            {
                "job": str(job),
                "steps": len(ours[:steps]),
                "stock, s": sum(stock[:steps]),
                "ours, s": sum(ours[:steps]),
                "ours ÷ stock": ratio,
                "the first step alone": ours[0] / stock[0],
                "at most": target,
                "target": target and verdict(ratio <= target),
            }
        )
    return rows


def _sized(run: Run, job: Job) -> Job:
    return dataclasses.replace(job, batch_size=2, accumulation=2, steps=1) if run.quick else job


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("finetuning", __doc__, arguments) as run:
        require("transformers", "accelerate", "datasets", "peft", "trl")
        jobs = {job.method: job for job in TIMED}.values() if run.quick else TIMED
        times = [row for job in jobs for row in total_times(run, job)]
        run.show("Total time, checks included", times)
        least = [memory.least_memory(run, _sized(run, Job("Trainer", steps=2)))]
        run.show(f"Least memory (target: at most {memory.TARGET})", least)
        counts = [shapes.count_shapes(run, is_full_width) for is_full_width in (True, False)]
        run.show(f"Shapes of {shapes.ROWS} rows (target: at most {shapes.TARGET})", counts)
        run.save(times=times, memory=least, shapes=counts)


if __name__ == "__main__":
    main()

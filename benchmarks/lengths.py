"""Micro-batches run over the fewest possible, on batches whose lengths have a long tail."""

import dataclasses
import gc
import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.by_hand import fewest_parts, hand_peak
from benchmarks.models import GPT, IGNORED, Batch, Supervised
from benchmarks.reporting import MIB, Row, Run, benchmark, new_figure, require, verdict
from benchmarks.workloads import Workload

TARGET = 1.25
MOST_RETRIED = 0.02
VOCABULARY = 256
LONGEST = 256
LIMITS = (1.25, 0.5)  # Times what the median batch needs whole.


def padded_batch(samples: int, scale: int) -> Batch:
    """Log-normal lengths, padded to the longest. `scale` repeats them and so keeps the tail."""
    lengths = (12 * (0.8 * torch.randn(samples)).exp()).clamp(2, LONGEST).long().repeat(scale)
    tokens = torch.randint(VOCABULARY, (len(lengths), int(lengths.max()) + 1))
    padding = torch.arange(tokens.shape[1] - 1) >= lengths[:, None]
    return {
        "inputs": tokens[:, :-1].masked_fill(padding, 0),
        "labels": tokens[:, 1:].masked_fill(padding, IGNORED),
    }


def length_of(batch: Batch) -> int:
    return batch["inputs"].shape[1]


def fewest_by_length(work: Workload, batches: list[Batch], limit: int) -> dict[int, int]:
    fewest, parts = {}, 1
    for length, batch in sorted({length_of(batch): batch for batch in batches}.items()):
        # A split that failed on a shorter batch fails on this one too.
        parts = fewest[length] = fewest_parts(dataclasses.replace(work, batch=batch), limit, parts)
    return fewest


def measure(work: Workload, batches: list[Batch], limit: int) -> tuple[Row, list[Row]]:
    gc.collect()  # On CUDA, the last Trainer's model would count towards this limit.
    fewest = fewest_by_length(work, batches, limit)
    model, optimizer = work.build()
    passes: list[None] = []  # Failed attempts and the probe's trials are passes too.
    model.register_forward_pre_hook(lambda *_: passes.append(None))
    history = work.trainer(model, optimizer, batches, memory_limit=limit).fit()
    steps = [
        {"length": n, "fewest": fewest[n], "split": step.grad_accum, "retries": step.retries}
        for n, step in zip(map(length_of, batches), history.steps, strict=True)
    ]
    possible = sum(step["fewest"] for step in steps)
    retried = sum(step["retries"] > 0 for step in steps)
    row = {
        "attention": work.name,
        "limit, MiB": limit / MIB,
        "fewest possible": possible,
        "in finished steps": sum(step["split"] for step in steps),
        "run in all": len(passes),
        "ratio": len(passes) / possible,
        "steps retried": retried,
        "best fixed split's ratio": max(fewest.values()) * len(steps) / possible,
        "target": verdict(len(passes) <= TARGET * possible and retried < MOST_RETRIED * len(steps)),
    }
    return row, steps


def draw(axes: Any, row: Row, steps: list[Row]) -> None:
    def points(key: str, chosen: list[Row]) -> tuple[list[int], list[int]]:
        return [step["length"] for step in chosen], [step[key] for step in chosen]

    steps = sorted(steps, key=lambda step: step["length"])
    axes.step(*points("fewest", steps), where="mid", color="0.5", label="fewest possible")
    axes.plot(*points("split", steps), ".", markersize=4, label="autoaccum")
    axes.plot(*points("split", [s for s in steps if s["retries"]]), "rx", label="retried")
    title = f"{row['attention']} attention, {row['limit, MiB']:.0f} MiB"
    axes.set(title=title, xlabel="padded length", xlim=0, ylim=0)
    axes.locator_params(integer=True, nbins=5)


def plot(run: Run, results: list[tuple[Row, list[Row]]]) -> None:
    figure, panels = new_figure(len(results))
    for axes, result in zip(panels, results, strict=True):
        draw(axes, *result)
    panels[0].set_ylabel("micro-batches")
    panels[0].legend()
    run.save_plot(figure)


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("lengths", __doc__, arguments) as run:
        require("matplotlib")
        batches = [padded_batch(32, run.scale) for _ in range(5 if run.quick else 300)]
        median = statistics.median_low(map(length_of, batches))
        typical = next(batch for batch in batches if length_of(batch) == median)
        results = []
        for name, share in itertools.product(("fused", "plain"), LIMITS[run.quick :]):
            size = (16, 1) if run.quick else (64, 2)
            model = Supervised(GPT(VOCABULARY, LONGEST, *size, fused=name == "fused"))
            work = Workload(name, model, typical, "AdamW", run.device)
            results.append(measure(work, batches, int(share * hand_peak(work, parts=1))))
        rows = [row for row, _ in results]
        run.show(
            f"{len(batches)} batches, median length {median}, longest "
            f"{max(map(length_of, batches))} (target: at most {TARGET}, under 2% of steps retried)",
            rows,
        )
        run.save(rows=rows, steps=[steps for _, steps in results])
        plot(run, results)


if __name__ == "__main__":
    main()

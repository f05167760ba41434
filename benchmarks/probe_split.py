"""The split that the probe starts at, over the smallest that fits, found by brute force."""

import gc
import itertools
import statistics
from collections.abc import Iterator, Sequence

from benchmarks.by_hand import fewest_parts, hand_peak
from benchmarks.reporting import MIB, Row, Run, benchmark, new_figure, require, verdict
from benchmarks.workloads import OPTIMIZERS, Workload, gpt, resnet, vit

TARGET = 1.25
# Where each limit lies between what two samples at a time need and what the whole batch needs.
SHARES = (0.7, 0.35, 0.17, 0.08, 0.04)
STEPS = 3


def trained(work: Workload, limit: int) -> Row:
    steps = work.trainer(*work.build(), [work.batch] * STEPS, memory_limit=limit).fit().steps
    return {"probe": steps[0].grad_accum, "OOMs": sum(step.retries for step in steps)}


def cases(run: Run, work: Workload) -> Iterator[Row]:
    least, most = hand_peak(work.first(4), parts=2), hand_peak(work, parts=1)
    fewest = 1
    for share in SHARES[1:2] if run.quick else SHARES:
        limit = int(least + share * (most - least))
        fewest = fewest_parts(work, limit, start=fewest)  # What failed with more fails with less.
        ours = trained(work, limit)
        gc.collect()  # On CUDA, this Trainer's model would count towards the next limit.
        yield {
            "model": work.name,
            "optimizer": work.optimizer,
            "limit, MiB": limit / MIB,
            "brute force": fewest,
            **ours,
            "ratio": ours["probe"] / fewest,
            "target": verdict(ours["probe"] <= max(TARGET * fewest, fewest + 1)),
        }


def summarise(rows: list[Row]) -> Row:
    close = sum(row["target"] == "met" for row in rows)
    without_oom = sum(not row["OOMs"] for row in rows)
    return {
        "cases": len(rows),
        f"within {TARGET} or one more": close,
        "the smallest itself": sum(row["ratio"] == 1 for row in rows),
        "median ratio": float(statistics.median(row["ratio"] for row in rows)),
        "worst ratio": max(row["ratio"] for row in rows),
        "without an OOM": without_oom,
        "target": verdict(close == len(rows) and 30 * without_oom >= 29 * len(rows)),
    }


def plot(run: Run, rows: list[Row]) -> None:
    figure, panels = new_figure(3)
    by_model = itertools.groupby(rows, lambda row: row["model"])
    for axes, (name, group) in zip(panels, by_model, strict=True):
        own = list(group)
        splits = range(1, max(row["brute force"] for row in own) + 3)
        allowed = [max(TARGET * parts, parts + 1) for parts in splits]
        axes.fill_between(splits, splits, allowed, color="0.88", label="target")
        for optimizer, marker in zip(OPTIMIZERS, "ox", strict=True):
            points = [(r["brute force"], r["probe"]) for r in own if r["optimizer"] == optimizer]
            axes.plot(*zip(*points, strict=True), marker, markersize=7, label=optimizer)
        axes.set(title=name, xlabel="smallest split that fits", xlim=0, ylim=0)
        axes.locator_params(integer=True)
    panels[0].set_ylabel("the probe's split")
    panels[0].legend()
    run.save_plot(figure)


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("probe_split", __doc__, arguments) as run:
        require("matplotlib")
        samples = (16 if run.quick else 128) * run.scale
        rows = [
            row
            for workload, optimizer in itertools.product((resnet, vit, gpt), OPTIMIZERS)
            for row in cases(run, workload(run, samples, optimizer))
        ]
        summary = summarise(rows)
        run.show(f"The probe's split of a batch of {samples}", rows)
        run.show(f"Target: at most {TARGET} or one more; no OOM in 29 of 30", [summary])
        run.save(rows=rows, summary=summary)
        plot(run, rows)


if __name__ == "__main__":
    main()

"""Step time and tokens computed on padded rows, over ordinary gradient accumulation's."""

from collections.abc import Sequence

from benchmarks.language.llama import OURS, measure
from benchmarks.reporting import Row, Run, benchmark, new_figure, require

# The median length, the spread of its logarithm, and the most time.
CASES = ((50, 0.7, 0.6), (200, 0.7, 0.8), (64, 0.0, 1.02))


def typical_time(row: Row) -> float:
    """The sampler's steps have other rows, so only their total compares."""
    median = row["median step ÷ ordinary"]
    return row["all steps ÷ ordinary"] if median is None else median.median


def plot(run: Run, cases: list[list[Row]]) -> None:
    figure, panels = new_figure(len(cases))
    for axes, rows in zip(panels, cases, strict=True):
        rows = [row for row in reversed(rows) if row["loop"] != "control"]
        colours = ["C0" if row["loop"] == OURS else "0.7" for row in rows]
        times = list(map(typical_time, rows))
        bars = axes.barh([row["loop"] for row in rows], times, color=colours)
        labels = (
            f"{time:.2f} ({row['tokens ÷ real']:.2f})"
            for time, row in zip(times, rows, strict=True)
        )
        axes.bar_label(bars, list(labels), padding=3)
        axes.set(title=f"Lengths of {rows[0]['lengths']}", xlim=(0, 1.3 * max(times)))
        axes.set_xlabel("time ÷ batches of 8 (tokens computed ÷ real)")
    run.save_plot(figure)


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("language", __doc__, arguments, seconds=60) as run:
        require("transformers", "matplotlib")
        cases = []
        for median, sigma, target in CASES:
            cases.append(rows := measure(run, median // 12 if run.quick else median, sigma))
            for row in rows:
                is_ours = row["loop"] == OURS
                row["target"] = row["median step ÷ ordinary"].against(target) if is_ours else None
            run.show(f"Llama at batch 32 (target: at most {target})", rows)
            run.save(rows=[row for own in cases for row in own])  # Time may run out in the next.
        plot(run, cases[:2])


if __name__ == "__main__":
    main()

"""The Trainer's step time over a hand-written loop's, at the same split and with no limit."""

from collections.abc import Iterator, Sequence

from autoaccum import Auto
from benchmarks.by_hand import hand_step
from benchmarks.models import Batch
from benchmarks.reporting import Run, benchmark
from benchmarks.timing import Race
from benchmarks.workloads import Workload, resnet_and_gpt2

TARGET = 1.02
PARTS = 4


def race_on(run: Run, work: Workload) -> Race:
    # One model for all, so that nobody gains from where their weights happen to lie in memory.
    model, optimizer = work.build()
    race = Race(run, ["by hand", "autoaccum", "control"])

    def loader() -> Iterator[Batch]:
        """Runs the others' steps between the Trainer's, all within one `fit()`."""
        for name in race.turns():
            if name == "autoaccum":
                yield work.batch
            else:
                hand_step(model, optimizer, work.batch, PARTS, work.device)

    same_split = Auto(max_microbatch_size=work.samples // PARTS)
    history = work.trainer(model, optimizer, loader(), grad_accum=same_split).fit()
    if {step.grad_accum for step in history.steps} != {PARTS}:
        raise RuntimeError("The Trainer chose another split. Free some memory and run this again.")
    return race


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("step_time", __doc__, arguments, seconds=65) as run:
        races = {work.name: race_on(run, work) for work in resnet_and_gpt2(run)}
        rows = [
            {
                "model": name,
                "rounds": race.rounds,
                "by hand, ms": race.milliseconds("by hand"),
                "control ÷ by hand": race.ratio("control", "by hand"),
                "autoaccum ÷ by hand": race.ratio("autoaccum", "by hand"),
                "target": race.ratio("autoaccum", "by hand").against(TARGET),
            }
            for name, race in races.items()
        ]
        run.show(f"Step time in {PARTS} micro-batches (target: at most {TARGET})", rows)
        run.save(rows=rows, seconds={name: race.times for name, race in races.items()})


if __name__ == "__main__":
    main()

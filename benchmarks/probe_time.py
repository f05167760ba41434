"""The probe's time over one step's: a first step with the probe, minus one without it."""

from collections.abc import Sequence

from autoaccum import Auto, Trainer
from benchmarks.by_hand import hand_peak
from benchmarks.reporting import Row, Run, benchmark
from benchmarks.timing import Race
from benchmarks.workloads import Workload, gpt, resnet, vit

TARGET = 1
PARTS = 4


def race_on(run: Run, work: Workload) -> Race:
    # Too little for the whole batch, so that the probe has to run all of its trials.
    limit = int(1.5 * hand_peak(work.first(2 * work.samples // PARTS), parts=2))
    model, optimizer = work.build()

    def new_trainer(probe: bool) -> Trainer:
        setting = Auto(probe=probe, max_microbatch_size=work.samples // PARTS)
        return work.trainer(model, optimizer, [work.batch], grad_accum=setting, memory_limit=limit)

    warm = new_trainer(probe=True)
    race = Race(run, ["probe", "no probe", "later step", "control"])
    for name in race.turns():
        trainer = warm if name == "later step" else new_trainer(probe=name == "probe")
        (step,) = trainer.fit().steps
        if step.grad_accum != PARTS or step.retries:
            raise RuntimeError(f"The steps differ in more than the probe: {name} gave {step}.")
    return race


def row_of(name: str, race: Race) -> Row:
    probe = race.estimate(lambda t: (t["probe"] - t["no probe"]) / t["later step"])
    return {
        "model": name,
        "rounds": race.rounds,
        "step, ms": race.milliseconds("later step"),
        "control ÷ step": race.estimate(lambda t: (t["control"] - t["no probe"]) / t["later step"]),
        "probe ÷ step": probe,
        "whole first step ÷ step": race.ratio("probe", "later step"),
        "target": probe.against(TARGET),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("probe_time", __doc__, arguments, seconds=8) as run:
        samples = 16 if run.quick else 256
        workloads = [workload(run, samples) for workload in (resnet, vit, gpt)]
        races = {work.name: race_on(run, work) for work in workloads}
        rows = [row_of(name, race) for name, race in races.items()]
        run.show(f"The probe's time at batch {samples} (target: at most {TARGET} step)", rows)
        run.save(rows=rows, seconds={name: race.times for name, race in races.items()})


if __name__ == "__main__":
    main()

"""The time that the Trainer adds to a step, over what Accelerate adds."""

import itertools
from collections.abc import Sequence

from benchmarks.peers.job import plain_cutting, plain_joining, with_autoaccum
from benchmarks.peers.stopwatch import Loop, added_microseconds, race_loops
from benchmarks.reporting import Row, benchmark, require
from benchmarks.timing import Race

TARGETS = {1: 0.75, 4: 1.0}  # By the number of micro-batches.
SOURCES = {"DataLoader": False, "list": True}


def row_of(source: str, parts: int, race: Race) -> Row:
    # Each is charged for what it adds to the plain loop that reads the same loader batches.
    ours = added_microseconds(race, "autoaccum", "cutting")
    theirs = added_microseconds(race, "Accelerate", "joining")
    ratio = race.estimate(
        lambda t: (t["autoaccum"] - t["cutting"]) / max(t["Accelerate"] - t["joining"], 1e-9)
    )
    return {
        "batches from": source,
        "micro-batches": parts,
        "rounds": race.rounds,
        "plain, µs": 1e3 * race.milliseconds("joining"),
        "control adds, µs": added_microseconds(race, "control", "joining"),
        "autoaccum adds, µs": ours,
        "Accelerate adds, µs": theirs,
        "ratio": ratio,
        "at most": TARGETS[parts],
        "target": ratio.against(TARGETS[parts]),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("overhead", __doc__, arguments, seconds=12) as run:
        require("accelerate")
        from benchmarks.peers.accelerate_loop import with_accelerate

        loops: dict[str, Loop] = {
            "joining": plain_joining,
            "Accelerate": with_accelerate,
            "cutting": plain_cutting,
            "autoaccum": with_autoaccum,
            "control": plain_joining,
        }
        races = {
            (source, parts): race_loops(run, loops, parts, collated=SOURCES[source])
            for source, parts in itertools.product(SOURCES, TARGETS)
        }
        rows = [row_of(*case, race) for case, race in races.items()]
        run.show("Time added per step of an MLP 16-32-4", rows)
        run.save(rows=rows, seconds=[race.times for race in races.values()])


if __name__ == "__main__":
    main()

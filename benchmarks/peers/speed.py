"""The time that each library adds to a step."""

from benchmarks.peers.accelerate_loop import with_accelerate
from benchmarks.peers.job import plain_cutting, plain_joining, with_autoaccum
from benchmarks.peers.lightning_loop import with_lightning
from benchmarks.peers.stopwatch import Loop, added_microseconds, race_loops
from benchmarks.peers.transformers_loop import with_transformers
from benchmarks.reporting import Row, Run

LOOPS: dict[str, Loop] = {
    "joining": plain_joining,
    "Accelerate": with_accelerate,
    "Lightning": with_lightning,
    "Transformers": with_transformers,
    "cutting": plain_cutting,
    "autoaccum": with_autoaccum,
    "control": plain_joining,
}


def compare(run: Run) -> list[Row]:
    rows = []
    for parts in (1, 4):
        race = race_loops(run, LOOPS, parts)
        row: Row = {"micro-batches": parts, "rounds": race.rounds}
        row["plain step"] = 1e3 * race.milliseconds("joining")
        row["autoaccum"] = added_microseconds(race, "autoaccum", "cutting")
        for name in ("Accelerate", "Lightning", "Transformers", "control"):
            row[name] = added_microseconds(race, name, "joining")
        rows.append(row)
    return rows

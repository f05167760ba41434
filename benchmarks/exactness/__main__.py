"""How often a generated loss gets the unsplit gradient. `--cases N` runs N cases (default: 10000),
`--first N` starts at case N, and `--case N` shows one case step by step. `--skip-causes` does
not train a silently wrong case again, term by term, to find its cause."""

import argparse
import dataclasses
import gc
import pprint
import time
import traceback
from collections.abc import Sequence

import torch

from benchmarks.exactness.cases import draw
from benchmarks.exactness.tally import Tally, shortfall
from benchmarks.exactness.training import Outcome, train
from benchmarks.reporting import Run, benchmark

MOST_SHOWN = 12


def explain(outcome: Outcome) -> None:
    pprint.pp(outcome.case, width=100)
    print(f"Made of documented forms: {outcome.case.documented}")
    if outcome.case.stream:
        print(f"Its batches come as a {'list' if outcome.case.listed else 'stream'}.")
    for number, step in enumerate(outcome.steps):
        way = "whole loss" if step.whole_loss else "one pass"
        result = ("exact" if step.verdict.exact else "WRONG") + ", warned" * step.warned
        print(f"Step {number}: {step.parts} parts, {way}, {result}: {step.verdict}")
    for line in outcome.log:
        print(f"Logged: {line}")
    for line in outcome.warnings:
        print(f"Warned: {line}")
    if outcome.refusal is not None:
        print(f"Refused: {outcome.refusal}")
    if outcome.crash is not None:
        print("".join(traceback.format_exception(outcome.crash)))
    print(f"Result: {shortfall(outcome) or ('undecided' if outcome.undecided else 'as promised')}")


def measure(run: Run, numbers: range, search_causes: bool) -> None:
    tally, start = Tally(run.device, search_causes), time.perf_counter()
    for done, number in enumerate(numbers, 1):
        tally.add(train(draw(number), run.device))
        if done % 10 == 0:
            # Each OOM collects garbage, and would spend its time on imports and cached shapes.
            gc.collect()
            gc.freeze()
        if done % 500 == 0:
            print(f"{done} cases, {tally.counts['failed']} silently wrong or crashed", flush=True)
    seconds = time.perf_counter() - start
    for kind, causes in sorted(tally.shortfalls.items()):
        print(f"{kind.capitalize()}: {sum(map(len, causes.values()))}")
        for cause, cases in sorted(causes.items(), key=lambda item: -len(item[1])):
            shown = " ".join(map(str, cases[:MOST_SHOWN])) + " ..." * (len(cases) > MOST_SHOWN)
            print(f"  {len(cases):4}  {cause}  [{shown}]")
    print(f"Streams refused: {tally.counts['refused']} of {tally.counts['streams']}")
    print(f"Undecided, for want of a split step with a clear gradient: {len(tally.undecided)}")
    run.show(f"Cases {numbers[0]} to {numbers[-1]}, in {seconds:.0f} s", tally.rows())
    run.save(
        rows=tally.rows(),
        first=numbers[0],
        shortfalls=tally.shortfalls,
        undecided=tally.undecided,
        refused=tally.counts["refused"],
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.exactness", add_help=False)
    parser.add_argument("--cases", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--case", type=int)
    parser.add_argument("--skip-causes", action="store_true")
    options, shared = parser.parse_known_args(arguments)
    if options.cases is not None and options.cases < 1:
        parser.error("--cases must be at least 1.")
    with benchmark("exactness", __doc__, shared) as run:
        if options.case is not None:
            explain(train(draw(options.case), run.device))
            return
        if options.first:  # Shards must not overwrite each other.
            run = dataclasses.replace(run, name=f"{run.name}-from-{options.first}")
        count = options.cases or (10 if run.quick else 10_000)
        measure(run, range(options.first, options.first + count), not options.skip_causes)


if __name__ == "__main__":
    torch.set_num_threads(1)  # The tensors are tiny.
    main()

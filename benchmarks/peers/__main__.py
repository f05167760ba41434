"""autoaccum beside Accelerate, Lightning and the Transformers Trainer."""

from collections.abc import Sequence

from benchmarks.reporting import benchmark, require


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("peers", __doc__, arguments, seconds=15) as run:
        require("accelerate", "lightning", "transformers", "matplotlib")
        from benchmarks.peers import shortage, speed, update_error

        overhead = speed.compare(run)
        run.show("Microseconds added per step of an MLP 16-32-4", overhead)
        errors = update_error.compare(run)
        run.show(
            "Relative error of one update: as written → with the library's remedy",
            update_error.side_by_side(errors),
        )
        outcomes, traces = shortage.compare(run)
        run.show("One epoch with a passing shortage of memory", outcomes)
        run.save(overhead=overhead, update_error=errors, shortage=outcomes, traces=traces)


if __name__ == "__main__":
    main()

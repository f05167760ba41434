"""A small Llama's first ten split steps, with the probe and the checks, over its next ten."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from autoaccum import Accumulator, Auto
from benchmarks.language import data
from benchmarks.language.data import BATCH_SIZE, LOADER_SIZE
from benchmarks.language.llama import llama
from benchmarks.models import Batch
from benchmarks.reporting import Run, benchmark, require
from benchmarks.timing import Estimate, now
from benchmarks.workloads import Workload

TARGET = 1.2
STEPS, ROUNDS, MEDIAN_LENGTH = 10, 7, 64


def time_twice(
    run: Run, model: nn.Module, optimizer: Optimizer, batches: list[Batch]
) -> tuple[float, float]:
    """The seconds that a fresh Accumulator takes for `batches`, and then for the same again."""
    start = now(run.device)
    setting = Auto(max_microbatch_size=LOADER_SIZE)
    accumulator = Accumulator(model, grad_accum=setting, optimizers=optimizer)

    def train() -> float:
        for batch in batches:
            optimizer.zero_grad()
            report = accumulator.backward(batch)
            optimizer.step()
            if report.retries or report.whole_loss:
                raise RuntimeError(f"A step did not run in one pass at its first try: {report}")
        return now(run.device)

    middle, end = train(), train()
    return middle - start, end - middle


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("first_steps", __doc__, arguments) as run:
        require("transformers")
        steps, rounds, length = (2, 1, 8) if run.quick else (STEPS, ROUNDS, MEDIAN_LENGTH)
        template: Any = llama(run)
        model, optimizer = Workload("Llama", template, {}, "AdamW", run.device).build()
        documents = data.documents(steps * BATCH_SIZE, length, template.config.vocab_size)
        batches = [data.padded(rows) for rows in data.in_groups(documents, BATCH_SIZE)]

        time_twice(run, model, optimizer, batches)  # This round pays for torch's own start.
        times = [time_twice(run, model, optimizer, batches) for _ in range(rounds)]
        ratio = Estimate.of(first / later for first, later in times)
        row = {
            "Accumulators": rounds,
            f"first {steps} steps, ms": Estimate.of(1e3 * first for first, _ in times).median,
            f"next {steps} steps, ms": Estimate.of(1e3 * later for _, later in times).median,
            "ratio": ratio,
            "target": ratio.against(TARGET),
        }
        run.show(f"First steps ÷ the next, on the same batches (target: at most {TARGET})", [row])
        run.save(rows=[row], seconds=times)


if __name__ == "__main__":
    main()

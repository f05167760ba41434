"""The tokens that a step computes over its real ones. It uses no clock, so an emulator will do."""

import statistics
from collections.abc import Sequence
from typing import Any

from autoaccum import Accumulator
from benchmarks.language import data
from benchmarks.language.data import BATCH_SIZE, LOADER_SIZE
from benchmarks.language.llama import llama
from benchmarks.reporting import Row, Run, benchmark, require

STEPS = 12


def measure(run: Run, median: int) -> Row:
    model: Any = llama(run).to(run.device)
    sizes: list[int] = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: sizes.append(x[0].numel()))
    accumulator, ours, ordinary, parts = Accumulator(model), [], [], []
    rows = data.documents(STEPS * BATCH_SIZE, median, model.config.vocab_size)
    for step in data.in_groups(rows, BATCH_SIZE):
        parts.append(accumulator.backward(data.padded(step)).grad_accum)
        real, batches = sum(map(len, step)), map(data.padded, data.in_groups(step, LOADER_SIZE))
        ours.append(sum(sizes[-parts[-1] :]) / real)
        ordinary.append(sum(batch["labels"].numel() for batch in batches) / real)
    return {
        "median length": median,
        "micro-batches": statistics.median(parts),
        "tokens ÷ real": statistics.median(ours),
        f"in batches of {LOADER_SIZE}": statistics.median(ordinary),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("language.tokens", __doc__, arguments) as run:
        require("transformers")
        rows = [measure(run, median) for median in ((8,) if run.quick else (50, 200))]
        run.show(f"Medians of {STEPS} steps", rows)
        run.save(rows=rows)


if __name__ == "__main__":
    main()

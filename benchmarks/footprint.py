"""How much of the package there is, and how much of it a steady step runs. Nothing is timed."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

import autoaccum
from autoaccum import Accumulator, Auto
from benchmarks.reporting import Row, Run, benchmark, verdict

TARGET_FILES, TARGET_CALLS = 16, 60
PACKAGE = Path(autoaccum.__file__).parent
SAMPLES, PARTS = 32, 4
WARM_UP_STEPS = 20


def calls_by_file(run: Run, parts: int) -> Counter[str]:
    """The calls of the package's Python functions in one step. Resuming a generator is one too."""
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).to(run.device)
    batch = torch.randn(SAMPLES, 16), torch.randint(4, (SAMPLES,))
    setting = Auto(max_microbatch_size=SAMPLES // parts if parts > 1 else None)
    accumulator = Accumulator(model, grad_accum=setting)
    for _ in range(WARM_UP_STEPS):
        accumulator.backward(batch)
        model.zero_grad()

    calls: Counter[str] = Counter()

    def count(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and (path := Path(frame.f_code.co_filename)).is_relative_to(PACKAGE):
            calls[path.relative_to(PACKAGE).as_posix()] += 1

    earlier = sys.getprofile()
    sys.setprofile(count)
    try:
        report = accumulator.backward(batch)
    finally:
        sys.setprofile(earlier)
    if report.grad_accum != parts or report.whole_loss:
        raise RuntimeError(f"The step did not run in one pass of {parts} micro-batches: {report}")
    return calls


def row_of(measure: str, count: int, target: int | None = None) -> Row:
    met = None if target is None else verdict(count <= target)
    return {"measure": measure, "count": count, "at most": target, "target": met}


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("footprint", __doc__, arguments) as run:
        sources = [path.read_bytes() for path in PACKAGE.rglob("*.py")]
        split, unsplit = calls_by_file(run, PARTS), calls_by_file(run, 1)
        rows = [
            row_of("Lines", sum(len(source.splitlines()) for source in sources)),
            row_of("Files", len(sources)),
            row_of(f"Files that a step of {PARTS} micro-batches runs", len(split), TARGET_FILES),
            row_of("Python calls in an unsplit step", unsplit.total(), TARGET_CALLS),
        ]
        run.show("The package, and a steady step of an MLP 16-32-4", rows)
        run.save(rows=rows, calls={"split": split, "unsplit": unsplit})


if __name__ == "__main__":
    main()

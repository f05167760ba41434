"""The full recipe on one card, or on several under torchrun: its split, retries and peak."""

import os
import time
from collections.abc import Sequence

import torch

from autoaccum import Auto, BatchDoesNotFitError, Trainer
from autoaccum.demo.resnet import ResNet
from benchmarks.reporting import MIB, Row, Run, benchmark
from tests import emulator

STEPS = 4


def measure(run: Run, probe: bool, group: int | str) -> Row:
    depth, size, samples = (8, 8, 64) if run.quick else (56, 96, 2048)
    torch.manual_seed(0)
    model, times = ResNet(depth), [time.perf_counter()]
    batch = torch.randn(samples, 3, size, size), torch.randint(10, (samples,))

    def note_time(report: object) -> None:
        float(trainer.history.steps[-1].loss)  # Waits for the device.
        times.append(time.perf_counter())

    trainer = Trainer(
        model,
        [batch] * STEPS,
        optimizers=torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4),
        grad_accum=Auto(probe=probe),
        device=run.device.type,
        batchnorm_group=group,
        reduction="mean",  # A card that computes no values could not check the loss.
        callbacks=note_time,
        progress=False,
    )
    case = {"rank": trainer.rank, "BatchNorm group": group, "probe": probe}
    try:
        steps = trainer.fit().steps
    except BatchDoesNotFitError:
        return case | {"samples": samples, "splits": "does not fit"}
    timed = not emulator.is_active()
    return case | {
        "samples": steps[-1].samples,
        "splits": " ".join(str(step.grad_accum) for step in steps),
        "retries": sum(step.retries for step in steps),
        "last step's peak, MiB": (steps[-1].peak_memory or 0) / MIB,
        "last step, s": times[-1] - times[-2] if timed else None,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("recipe", __doc__, arguments) as run:
        rows = [measure(run, *case) for case in ((True, 32), (False, 32), (True, "batch"))]
        run.show("ResNet-56 at 96x96, batch 2,048", rows)
        if os.environ.get("RANK", "0") == "0":
            run.save(rows=rows)


if __name__ == "__main__":
    main()

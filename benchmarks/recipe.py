"""The full recipe on one card, or on several under torchrun: its split, peak and cost."""

import contextlib
import itertools
import os
import time
from collections.abc import Sequence

import torch

from autoaccum import BatchDoesNotFitError, Trainer
from autoaccum.demo.resnet import ResNet
from benchmarks.by_hand import Flops
from benchmarks.reporting import MIB, Row, Run, benchmark
from tests import emulator

STEPS = 4
# A large card holds almost the whole batch, so the recipe also runs in a fifth of it.
LIMITS, GROUPS = (None, 0.2), (None, 32)


def measure(run: Run, limit: float | None, group: int | None) -> Row:
    depth, size, samples = (8, 8, 64) if run.quick else (56, 96, 2048)
    torch.manual_seed(0)
    # An emulated card that computes no values leaves the host's own time.
    clock = time.process_time if emulator.is_active() else time.perf_counter
    model, times, flops, counting = ResNet(depth), [clock()], Flops(), contextlib.ExitStack()
    batch = torch.randn(samples, 3, size, size), torch.randint(10, (samples,))

    def note_time(report: object) -> None:
        float(trainer.history.steps[-1].loss)  # Waits for the device.
        times.append(clock())
        if trainer.step == STEPS - 1:  # Only the last is counted, since counting takes time.
            counting.enter_context(flops)

    trainer = Trainer(
        model,
        [batch] * STEPS,
        optimizers=torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4),
        memory_limit=limit,
        device=run.device.type,
        batchnorm_group=group,
        reduction="mean",  # A card that computes no values could not check the loss.
        callbacks=note_time,
        progress=False,
    )
    case = {
        "rank": trainer.rank,
        "BatchNorm group": group or "batch",
        "share of the card": limit or 1.0,
    }
    try:
        with counting:
            steps = trainer.fit().steps
    except BatchDoesNotFitError:
        return case | {"samples": samples, "splits": "does not fit"}
    with Flops() as unsplit:
        ResNet(depth)(batch[0][:2]).sum().backward()
    own = samples / int(os.environ.get("WORLD_SIZE", 1))
    return case | {
        "samples": steps[-1].samples,
        "splits": " ".join(str(step.grad_accum) for step in steps),
        "retries": sum(step.retries for step in steps),
        "last step's peak, MiB": (steps[-1].peak_memory or 0) / MIB,
        "FLOPs ÷ unsplit": flops.total / (unsplit.total * own / 2),
        "host's time, s" if emulator.is_active() else "step, s": times[-2] - times[-3],
    }


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("recipe", __doc__, arguments) as run:
        rows = [measure(run, *case) for case in itertools.product(LIMITS, GROUPS)]
        run.show("ResNet-56 at 96x96, batch 2,048", rows)
        if os.environ.get("RANK", "0") == "0":
            run.save(rows=rows)


if __name__ == "__main__":
    main()

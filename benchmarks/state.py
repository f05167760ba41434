"""The time that watching a loss's state adds to a steady split step of 200 modules."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from unittest import mock

import torch
from torch import Tensor, nn

from autoaccum import Accumulator
from autoaccum.side_effects import StateRule
from benchmarks.models import Batch, Block, ViT, cross_entropy
from benchmarks.reporting import Row, Run, benchmark
from benchmarks.timing import Race, now

TARGET = 1.01
PARTS = 4
DEPTH, QUICK_DEPTH = 20, 1  # A block has ten modules.


class ProcessorRace(Race):
    """On the CPU it counts only this process's time, since 1% is less than other programs take."""

    def turns(self) -> Iterator[str]:
        device = self._run.device
        clock = time.process_time if device.type == "cpu" else lambda: now(device)
        for name, counts in self.schedule():
            start = clock()
            yield name
            if counts:
                self.times[name].append(clock() - start)


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return cross_entropy(model(batch["inputs"]), batch["labels"])


# Without the rule and its roots, a step only saves the model's buffers and attributes for a retry.
UNWATCHED = mock.patch.multiple(
    StateRule,
    reason=lambda *_: None,
    watching_writes=lambda *_: contextlib.nullcontext(),
    review=lambda _, attempt, facts: (facts, None),
)
UNCHANGED = mock.patch.multiple(  # So that patching costs all the same.
    StateRule, **{name: vars(StateRule)[name] for name in ("reason", "watching_writes", "review")}
)


def row_of(run: Run, has_masks: bool) -> tuple[Row, Race]:
    model = ViT(32, 8, 64, QUICK_DEPTH if run.quick else DEPTH)
    for block in model.modules() if has_masks else ():
        if isinstance(block, Block):  # Large and constant, as nanoGPT's causal masks are.
            block.register_buffer("mask", torch.ones(128, 128).tril())
    model.to(run.device)
    batch = {"inputs": torch.randn(16, 3, 32, 32), "labels": torch.randint(10, (16,))}
    race = ProcessorRace(run, ["unwatched", "watched", "control"])
    accumulators = {name: Accumulator(model, loss, grad_accum=PARTS) for name in race.times}
    for name in "unwatched", "control":
        accumulators[name].roots.clear()
    for name in race.turns():
        with UNCHANGED if name == "watched" else UNWATCHED:
            model.zero_grad()
            if accumulators[name].backward(batch).whole_loss:
                raise RuntimeError("This loss has no state, and should have run in one pass.")
    ratio = race.ratio("watched", "unwatched")
    row = {
        "large buffers": DEPTH * has_masks,
        "modules": len(list(model.modules())),
        "rounds": race.rounds,
        "unwatched, ms": race.milliseconds("unwatched"),
        "control ÷ unwatched": race.ratio("control", "unwatched"),
        "watched ÷ unwatched": ratio,
        "target": ratio.against(TARGET),
    }
    return row, race


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("state", __doc__, arguments, seconds=60) as run:
        rows, races = zip(*(row_of(run, has_masks) for has_masks in (False, True)), strict=True)
        run.show(f"A small ViT in {PARTS} micro-batches (target: at most {TARGET})", rows)
        run.save(rows=rows, seconds=[race.times for race in races])


if __name__ == "__main__":
    main()

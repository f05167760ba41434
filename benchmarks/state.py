"""The time that watching a loss's state adds to a steady split step of 200 modules."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from autoaccum import Accumulator
from autoaccum.model import TrackedModel
from autoaccum.side_effects import StateRule
from benchmarks.models import Batch, Block, ViT, cross_entropy
from benchmarks.reporting import Row, Run, benchmark
from benchmarks.timing import Estimate, Race, now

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


RULE = "reason", "watching_writes", "review"
# Without the rule and its roots, a step only saves the model's buffers and attributes for a retry.
UNWATCHED = mock.patch.multiple(
    StateRule,
    reason=lambda *_: None,
    watching_writes=lambda *_: contextlib.nullcontext(),
    review=lambda _, attempt, facts: (facts, None),
)


def own_share(accumulator: Accumulator, batch: Batch, steps: int) -> Estimate:
    """The part of a step that the snapshot and the rule take on the host. It is far less noisy than
    a race, and includes saving the model's buffers, but not the cost of a function mode."""
    spent: list[float] = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.process_time()
            result = method(*args)
            spent.append(time.process_time() - start)
            return result

        return call

    shares = []
    with (
        mock.patch.multiple(StateRule, **{name: timed(vars(StateRule)[name]) for name in RULE}),
        mock.patch.object(TrackedModel, "snapshot", timed(TrackedModel.snapshot)),
    ):
        for _ in range(steps):
            spent.clear()
            start = time.process_time()
            accumulator.backward(batch)
            shares.append(100 * sum(spent) / (time.process_time() - start))
    return Estimate.of(shares)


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
        with contextlib.nullcontext() if name == "watched" else UNWATCHED:
            model.zero_grad()
            if accumulators[name].backward(batch).whole_loss:
                raise RuntimeError("This loss has no state, and should have run in one pass.")
    ratio = race.ratio("watched", "unwatched")
    share = own_share(accumulators["watched"], batch, 2 if run.quick else 30)
    verdict = ratio.against(TARGET)
    row = {
        "large buffers": DEPTH * has_masks,
        "modules": len(list(model.modules())),
        "rounds": race.rounds,
        "unwatched, ms": race.milliseconds("unwatched"),
        "control ÷ unwatched": race.ratio("control", "unwatched"),
        "watched ÷ unwatched": ratio,
        "own share, %": share,
        # The race has the last word where it resolves the target.
        "target": verdict if verdict != "unresolved" else share.against(100 * (TARGET - 1)),
    }
    return row, race


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("state", __doc__, arguments, seconds=60) as run:
        rows, races = zip(*(row_of(run, has_masks) for has_masks in (False, True)), strict=True)
        run.show(f"A small ViT in {PARTS} micro-batches (target: at most {TARGET})", rows)
        run.save(rows=rows, seconds=[race.times for race in races])


if __name__ == "__main__":
    main()

"""What a loss that couples samples costs when nothing is declared: its step time over a
hand-written loop's at the same split, and its peak memory over a hand-written TwoStage's."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from autoaccum import Accumulator, TwoStage
from benchmarks.by_hand import metered
from benchmarks.models import Batch, ViT
from benchmarks.reporting import MIB, Row, Run, benchmark, verdict
from benchmarks.tasks import Task
from benchmarks.timing import Race

TIME_TARGET, MEMORY_TARGET = 1.4, 1.1
PARTS = 4
METERED_STEPS = 3  # The first steps, in which the way is chosen, have to fit as well.

Pair = tuple[Tensor, Tensor]


def both_views(model: nn.Module, batch: Batch) -> Pair:
    return model(batch["inputs"]), model(batch["views"])


def with_targets(model: nn.Module, batch: Batch) -> Pair:
    return model(batch["inputs"]), batch["targets"]


def contrastive(model: nn.Module, encoded: Pair) -> Tensor:
    queries, keys = map(F.normalize, encoded)
    return F.cross_entropy(10 * queries @ keys.T, torch.arange(len(keys), device=keys.device))


def dice(model: nn.Module, encoded: Pair) -> Tensor:
    predicted, targets = encoded[0].sigmoid(), encoded[1]
    return 1 - (2 * (predicted * targets).sum() + 1) / (predicted.sum() + targets.sum() + 1)


def hardest_quarter(model: nn.Module, encoded: Pair) -> Tensor:
    losses = F.cross_entropy(*encoded, reduction="none")
    return losses.topk(max(len(losses) // 4, 1)).values.mean()


def segmenter(width: int) -> nn.Module:
    def block(inputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU()]

    return nn.Sequential(*block(3), *block(width), *block(width), nn.Conv2d(width, 1, 1))


def tasks(run: Run) -> Iterator[tuple[Task, TwoStage]]:
    samples = 16 if run.quick else 32 * run.scale
    width, depth = (16, 1) if run.quick else (128, 2)
    images, views = torch.randn(2, samples, 3, 32, 32)

    def written_twice(
        name: str, model: nn.Module, batch: Batch, encode: Any, loss: Any
    ) -> tuple[Task, TwoStage]:
        task = Task(name, model.to(run.device), batch, lambda m, b: loss(m, encode(m, b)))
        return task, TwoStage(encode, loss)

    batch = {"inputs": images, "views": views}
    yield written_twice("contrastive", ViT(32, 8, width, depth), batch, both_views, contrastive)
    batch = {"inputs": images, "targets": (views[:, :1] > 1).float()}
    yield written_twice("Dice", segmenter(width // 4), batch, with_targets, dice)
    batch = {"inputs": images, "targets": torch.randint(10, (samples,))}
    yield written_twice("mining", ViT(32, 8, width, depth), batch, with_targets, hardest_quarter)


def peak(run: Run, task: Task, compute_loss: Any) -> int:
    task.model.zero_grad()
    optimizer, accumulator = (
        task.optimizer(),
        Accumulator(task.model, compute_loss, grad_accum=PARTS),
    )
    with metered(task.model, run.device) as memory:
        for _ in range(METERED_STEPS):
            task.step(optimizer, accumulator)
        return memory.peak


def measure(run: Run, task: Task, two_stage: TwoStage) -> Row:
    optimizer, race = task.optimizer(), Race(run, ["by hand", "TwoStage", "autoaccum"])
    declared = Accumulator(task.model, two_stage, grad_accum=PARTS)
    undeclared, modes = Accumulator(task.model, task.compute_loss, grad_accum=PARTS), set()
    for name in race.turns():
        if name == "by hand":
            task.hand_step(optimizer, PARTS)
        elif name == "TwoStage":
            task.step(optimizer, declared)
        else:
            modes.add(task.step(optimizer, undeclared).whole_loss)
    time = race.ratio("autoaccum", "by hand")
    theirs, ours = peak(run, task, two_stage), peak(run, task, task.compute_loss)
    # One pass would be quick, and wrong.
    whole_loss = modes == {True}
    return {
        "loss": task.name,
        "ran whole": whole_loss,
        "by hand, ms": race.milliseconds("by hand"),
        "TwoStage ÷ by hand": race.ratio("TwoStage", "by hand"),
        "time ÷ by hand": time,
        "target": time.against(TIME_TARGET),
        "TwoStage, MiB": theirs / MIB,
        "peak ÷ TwoStage": ours / theirs,
        "memory target": verdict(ours <= MEMORY_TARGET * theirs),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("whole_loss", __doc__, arguments, seconds=30) as run:
        rows = [measure(run, *written) for written in tasks(run)]
        targets = f"targets: at most {TIME_TARGET} in time and {MEMORY_TARGET} in memory"
        run.show(f"Losses that couple samples, in {PARTS} micro-batches ({targets})", rows)
        run.save(rows=rows)


if __name__ == "__main__":
    main()

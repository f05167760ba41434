"""What the checks of a loss's weights cost: a run's first steps over a hand-written loop's."""

import itertools
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from autoaccum import Accumulator, Auto
from benchmarks.models import GPT, Batch, ViT
from benchmarks.reporting import Row, Run, benchmark, verdict
from benchmarks.tasks import Task
from benchmarks.timing import Race, orders
from benchmarks.workloads import gpt2_model
from examples.flow_matching import Flow, flow_loss

# By the batch's relative size. The bookkeeping costs the same at each.
TARGETS = {1: 1.05, 4: 1.02}
PARTS = 4
STEPS, QUICK_STEPS = 400, 6


class FirstSteps(Race):
    """A set number of rounds with no warm-up, which would hide the first checks."""

    def __init__(self, run: Run, names: Sequence[str], steps: int) -> None:
        super().__init__(run, names)
        self._steps = steps

    def schedule(self) -> Iterator[tuple[str, bool]]:
        for order in itertools.islice(itertools.cycle(orders(list(self.times))), self._steps):
            yield from ((name, True) for name in order)


def cross_entropy(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch["inputs"]), batch["labels"])


def mse(model: nn.Module, batch: Batch) -> Tensor:
    return F.mse_loss(model(batch["inputs"]), batch["targets"])


def masked_mean(model: nn.Module, batch: Batch) -> Tensor:
    logits, mask = model(batch["inputs"]), batch["mask"].flatten()
    losses = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="none")
    return (losses * mask).sum() / mask.sum().clamp(min=1)


def tasks(run: Run, size: int) -> Iterator[Task]:
    samples = 8 if run.quick else 16 * size * run.scale
    vocabulary, length, width, depth = (64, 8, 16, 1) if run.quick else (512, 32, 160, 2)

    images = torch.randn(2 * samples, 3, 32, 32)
    batch = {"inputs": images, "labels": torch.randint(10, (len(images),))}
    yield Task("cross-entropy", ViT(32, 8, width, depth).to(run.device), batch, cross_entropy)
    batch = {"inputs": images, "targets": torch.randn(len(images), 10)}
    yield Task("MSE", ViT(32, 8, width, depth).to(run.device), batch, mse)

    tokens, labels = torch.randint(vocabulary, (2, samples, length))
    mask = torch.arange(length) < torch.randint(2, length + 1, (samples, 1))
    model = GPT(vocabulary, length, width, depth).to(run.device)
    batch = {"inputs": tokens, "labels": labels, "mask": mask}
    yield Task("masked mean", model, batch, masked_mean)

    if find_spec("transformers") is None:
        print("GPT-2 was not run: it needs `pip install transformers`.")
    else:
        model = gpt2_model(vocabulary, length, width, depth=1).to(run.device)
        batch = {"input_ids": tokens, "labels": tokens.masked_fill(~mask, -100)}
        yield Task("GPT-2's own loss", model, batch, lambda model, batch: model(**batch).loss)

    model, batch = (
        Flow(width // 10 * 4).to(run.device),
        {"images": torch.randn(3 * samples, 1, 8, 8)},
    )
    yield Task("flow matching", model, batch, lambda model, b: flow_loss(model, b["images"]))


def measure(run: Run, task: Task, target: float) -> tuple[Row, dict[str, list[float]]]:
    steps = QUICK_STEPS if run.quick else STEPS
    optimizer = task.optimizer()
    for _ in range(2):  # Whoever came first would pay for torch's own start.
        task.hand_step(optimizer, PARTS)
    same_split = Auto(max_microbatch_size=task.samples // PARTS)
    accumulator = Accumulator(task.model, task.compute_loss, grad_accum=same_split)
    race, ways = FirstSteps(run, ["by hand", "autoaccum"], steps), set()
    for name in race.turns():
        if name == "by hand":
            task.hand_step(optimizer, PARTS)
        else:
            report = task.step(optimizer, accumulator)
            ways.add((report.grad_accum, report.whole_loss))
    if {parts for parts, _ in ways} != {PARTS}:
        raise RuntimeError("The Accumulator chose another split. Free some memory and run again.")

    overall = sum(race.times["autoaccum"]) / sum(race.times["by hand"])
    row = {
        "loss": task.name,
        "batch": task.samples,
        "one pass": not any(whole_loss for _, whole_loss in ways),
        "by hand, ms": race.milliseconds("by hand"),
        f"all {steps} steps": overall,
        "at most": target,
        "target": verdict(overall <= target),
    }
    return row, race.times


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("checks", __doc__, arguments) as run:
        sizes = [min(TARGETS)] if run.quick else list(TARGETS)
        results = [measure(run, task, TARGETS[size]) for size in sizes for task in tasks(run, size)]
        rows = [row for row, _ in results]
        run.show(f"autoaccum ÷ by hand, in {PARTS} micro-batches", rows)
        run.save(rows=rows, seconds=[times for _, times in results])


if __name__ == "__main__":
    main()

"""The kernels that a step launches beside a plain loop's. Needs a CUDA device, real or emulated."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.profiler import ProfilerActivity, profile

from autoaccum import Accumulator
from autoaccum.demo.resnet import ResNet
from benchmarks.reporting import Row, Run, benchmark, verdict
from tests import emulator

GROUP, MOST_WITH_GROUPS = 32, 3


def _emulated(work: Callable[[], object], *counters: str) -> int:
    before = emulator.counts()
    work()
    return sum(emulator.counts()[name] - before[name] for name in counters)


def launches_in(work: Callable[[], object]) -> int:
    """Copies and fills count too."""
    if emulator.is_active():
        return _emulated(work, "launches", "copies")
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        work()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in trace.events())


def entropy(model: nn.Module, batch: Any) -> torch.Tensor:
    return cross_entropy(model(batch[0]), batch[1])


def entropy_and_sum(model: nn.Module, batch: Any) -> torch.Tensor:
    logits = model(batch[0])
    return cross_entropy(logits, batch[1]) + 0.1 * logits.pow(2).sum()


def steady(model: nn.Module, step: Callable[[], object]) -> Callable[[], object]:
    for _ in range(2):
        step()
        model.zero_grad()
    return step


def added(run: Run, name: str, loss: Callable[..., torch.Tensor], most: int) -> Row:
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).to(run.device)
    batch = torch.randn(32, 16, device=run.device), torch.randint(4, (32,), device=run.device)
    accumulator = Accumulator(model, loss)
    plain = launches_in(steady(model, lambda: loss(model, batch).backward()))
    ours = launches_in(steady(model, lambda: accumulator.backward(batch)))
    return {
        "measure": f"launches added to an unsplit step: {name}",
        "baseline": plain,
        "autoaccum": ours,
        "figure": ours - plain,
        "at most": most,
        "target": verdict(ours - plain <= most),
    }


def grouped(run: Run) -> Row:
    """A real card does not count operators, so there it is launches."""
    samples, size = (128, 8) if run.quick else (2048, 32)
    model = ResNet(8 if run.quick else 20).to(run.device)
    batch = torch.randn(samples, 3, size, size), torch.randint(10, (samples,))
    counts = []
    for group in (None, GROUP):
        accumulator = Accumulator(model, grad_accum=1, batchnorm_group=group)
        step = steady(model, lambda accumulator=accumulator: accumulator.backward(batch))
        counts.append(_emulated(step, "operators") if emulator.is_active() else launches_in(step))
    unit = "operators" if emulator.is_active() else "launches"
    return {
        "measure": f"{unit} with batchnorm_group={GROUP} ÷ without",
        "baseline": counts[0],
        "autoaccum": counts[1],
        "figure": counts[1] / counts[0],
        "at most": MOST_WITH_GROUPS,
        "target": verdict(counts[1] <= MOST_WITH_GROUPS * counts[0]),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("launches", __doc__, arguments) as run:
        if run.device.type == "cuda":
            rows = [
                added(run, "cross-entropy", entropy, 4),
                added(run, "cross-entropy plus a sum", entropy_and_sum, 8),
                grouped(run),
            ]
        else:
            rows = [{"target": "not run", "reason": "it needs a CUDA device"}]
        run.show("Launches", rows)
        run.save(rows=rows)


if __name__ == "__main__":
    main()

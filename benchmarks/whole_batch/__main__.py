"""What whole-batch mode costs in FLOPs and time, for the memory that it saves."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from autoaccum import Accumulator
from benchmarks.by_hand import Flops, metered
from benchmarks.reporting import MIB, Row, Run, benchmark, new_figure, require
from benchmarks.timing import now
from benchmarks.whole_batch.cases import CASES, Case

_ROUNDS = 3


def results_of(model: nn.Module) -> list[Tensor]:
    """The gradients, and the running statistics."""
    grads = [p.grad for p in model.parameters() if p.requires_grad]
    buffers = [b for b in model.buffers() if b.is_floating_point()]
    return [torch.cat([t.cpu().double().flatten() for t in own]) for own in (grads, buffers) if own]


def error_of(model: nn.Module, exact: list[Tensor]) -> float:
    pairs = zip(results_of(model), exact, strict=True)
    return max(float((own - right).norm() / right.norm()) for own, right in pairs)


def seconds_of(run: Run, model: nn.Module, step: Callable[[], Any]) -> float:
    """On the CPU that is the process's own time, which other programs disturb less."""
    clock = time.process_time if run.device.type == "cpu" else lambda: now(run.device)
    model.zero_grad()
    start = clock()
    step()
    return clock() - start


def flops_of(model: nn.Module, step: Callable[[], Any]) -> int:
    model.zero_grad()
    with Flops() as counter:
        step()
    return counter.total


def measure(run: Run, case: Case) -> Iterator[Row]:
    torch.manual_seed(0)
    start, batch, loss = case.build(case.size // 8 if run.quick else case.size)
    on_device = tree_map_only(Tensor, lambda tensor: tensor.to(run.device), batch)
    # The errors of both float32 steps are taken against this one.
    wide = copy.deepcopy(start).to(run.device, torch.float64)
    doubled = tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, on_device)
    loss(wide, doubled).backward()
    exact, plain = results_of(wide), copy.deepcopy(start).to(run.device)
    del wide, doubled

    def plain_step() -> int:
        with metered(plain, run.device) as memory:
            loss(plain, on_device).backward()
            return memory.peak

    peak, rounding, flops = plain_step(), error_of(plain, exact), flops_of(plain, plain_step)
    for share in case.shares[:1] if run.quick else case.shares:
        model = copy.deepcopy(start).to(run.device)
        accumulator = Accumulator(model, loss, memory_limit=int(share * peak))
        reports = []

        def step(accumulator: Accumulator = accumulator, reports: Any = reports) -> None:
            reports.append(accumulator.backward(batch))

        first, error = seconds_of(run, model, step), error_of(model, exact)
        rounds = [
            (seconds_of(run, model, step), seconds_of(run, plain, plain_step))
            for _ in range(1 if run.quick else _ROUNDS)
        ]
        unsplit = statistics.median(other for _, other in rounds)
        yield {
            "case": case.title,
            "unsplit, MiB": peak / MIB,
            "unsplit, s": unsplit,
            "memory": share,
            "split": reports[-1].grad_accum,
            "retries": sum(report.retries for report in reports),
            "FLOPs": flops_of(model, step) / flops,
            "time": statistics.median(own / other for own, other in rounds),
            "first step's time": first / unsplit,
            "error": f"{error:.0e}",
            "unsplit error": f"{rounding:.0e}",
        }


def plot(results: list[Row]) -> Any:
    figure, panels = new_figure(2)
    for title in dict.fromkeys(row["case"] for row in results):
        rows = [row for row in results if row["case"] == title]
        for axes, column in zip(panels, ("time", "FLOPs"), strict=True):
            points = [(1, 1), *((row["memory"], row[column]) for row in rows)]
            axes.plot(*zip(*points, strict=True), "o-", label=title.partition(", ")[0])
            axes.set(xlabel="memory ÷ unsplit", ylabel=f"{column} ÷ unsplit", xlim=(0, 1.05))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    with benchmark("whole_batch", __doc__, arguments, cases=CASES) as run:
        require("transformers", "matplotlib", *["timm"] * ("efficientnet" in run.cases))
        results = [row for name in run.cases for row in measure(run, CASES[name])]
        run.show("Whole-batch mode ÷ the unsplit step", results)
        run.save(rows=results)
        run.save_plot(plot(results))


if __name__ == "__main__":
    main()

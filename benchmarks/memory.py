"""Which batch sizes train under which memory limits, and at what speed.

Run it as `python -m benchmarks.memory`. It trains ResNet-20 with GroupNorm on random images.
"""

import argparse
import dataclasses
import gc
import itertools
import json
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from autoaccum import Accumulator, Auto, memory_limit
from benchmarks.models import group_norm_resnet

MIB = 2**20
Batch = tuple[Tensor, Tensor]
Backward = Callable[[Batch], tuple[int, int]]  # Gives the split and the retries.


@dataclass(frozen=True)
class Sweep:
    depth: int
    image_size: int
    batch_sizes: tuple[int, ...]
    limits_mib: tuple[int, ...]
    timed_steps: int


CPU_SWEEP = Sweep(20, 16, (64, 256, 1024), (32, 128, 512), timed_steps=3)
GPU_SWEEP = Sweep(20, 32, (512, 2048, 8192), (1024, 4096, 16384), timed_steps=8)
QUICK_CPU_SWEEP = Sweep(8, 16, (8, 128), (4,), timed_steps=1)
QUICK_GPU_SWEEP = Sweep(20, 32, (64, 4096), (512,), timed_steps=1)


@dataclass(frozen=True)
class Result:
    method: str
    limit_mib: int
    batch_size: int
    survived: bool
    grad_accum: int | None = None
    retries: int | None = None
    peak_mib: float | None = None
    first_step_seconds: float | None = None
    samples_per_second: float | None = None


def by_hand(parts: int, model: nn.Module, optimizer: Optimizer) -> Backward:
    device = next(model.parameters()).device

    def backward(batch: Batch) -> tuple[int, int]:
        for images, labels in zip(*(tensor.chunk(parts) for tensor in batch), strict=True):
            (cross_entropy(model(images.to(device)), labels.to(device)) / parts).backward()
        return parts, 0

    return backward


def automatic(setting: Auto, model: nn.Module, optimizer: Optimizer) -> Backward:
    accumulator = Accumulator(model, grad_accum=setting, optimizers=optimizer)

    def backward(batch: Batch) -> tuple[int, int]:
        report = accumulator.backward(batch)
        return report.grad_accum, report.retries

    return backward


METHODS: dict[str, Callable[[nn.Module, Optimizer], Backward]] = {
    "plain loop": partial(by_hand, 1),
    "fixed split": partial(by_hand, 4),
    "auto": partial(automatic, Auto()),
    "auto, no probe": partial(automatic, Auto(probe=False)),
}


def measure(method: str, limit_mib: int, size: int, sweep: Sweep, device: torch.device) -> Result:
    """One short run. The peak covers all of it; the speed leaves out the first step."""
    torch.manual_seed(0)
    batch = torch.randn(size, 3, sweep.image_size, sweep.image_size), torch.randint(10, (size,))
    model = group_norm_resnet(sweep.depth).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    backward = METHODS[method](model, optimizer)
    _forget_earlier_runs(device)
    retries, clock = 0, [_now(device)]
    try:
        with memory_limit(limit_mib * MIB, model) as memory:
            for _ in range(1 + sweep.timed_steps):
                optimizer.zero_grad()
                split, retried = backward(batch)
                optimizer.step()
                retries += retried
                clock.append(_now(device))
            peak = (memory.peak or 0) / MIB
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
            raise
        return Result(method, limit_mib, size, survived=False)
    speed = size * sweep.timed_steps / (clock[-1] - clock[1])
    return Result(method, limit_mib, size, True, split, retries, peak, clock[1] - clock[0], speed)


def _forget_earlier_runs(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def table(results: list[Result], title: str) -> Table:
    rows = Table(title=title, box=box.HORIZONTALS)
    for name in ("Limit MiB", "Batch", "Method", "Split", "Retries", "Peak MiB", "Samples/s"):
        rows.add_column(name, justify="left" if name == "Method" else "right")
    for (limit, size), group in itertools.groupby(results, lambda r: (r.limit_mib, r.batch_size)):
        place = [f"{limit}", f"{size}"]
        for r in group:
            figures = ["[red]OOM[/]"]
            if r.survived:
                figures = [f"{r.grad_accum}", f"{r.retries}", f"{r.peak_mib:.1f}"]
                figures.append(f"{r.samples_per_second:,.0f}")
            rows.add_row(*place, r.method, *figures)
            place = ["", ""]
        rows.add_section()
    return rows


def plot(results: list[Result], title: str) -> Figure:
    """A column per limit: peak memory above, with each bar's split, and speed below."""
    limits = sorted({r.limit_mib for r in results})
    sizes = sorted({r.batch_size for r in results})
    colours = dict(zip(METHODS, ("#b0b0b0", "#e69f00", "#3d9bd6", "#b3dcef"), strict=True))
    fastest = max(r.samples_per_second or 1 for r in results)
    width = 0.85 / len(METHODS)
    figure = Figure(figsize=(max(7, 3.8 * len(limits)), 6), layout="constrained")
    grid = figure.subplots(2, len(limits), squeeze=False, sharex=True)
    bars = {}
    for limit, (memory, speed) in zip(limits, grid.T, strict=True):
        for r in (r for r in results if r.limit_mib == limit):
            offset = list(METHODS).index(r.method) - (len(METHODS) - 1) / 2
            x = sizes.index(r.batch_size) + offset * width
            colour = colours[r.method]
            bars[r.method] = memory.bar(x, r.peak_mib or 0, width, color=colour)
            speed.bar(x, r.samples_per_second or 0, width, color=colour)
            if r.survived:
                memory.bar_label(bars[r.method], [f"{r.grad_accum}"], fontsize=9)
            else:
                for axes, top in ((memory, limit), (speed, fastest)):
                    axes.text(x, top * 0.02, "OOM", color="#c00000", rotation=90, ha="center")
        memory.axhline(limit, color="#bbbbbb", linestyle="--", linewidth=0.8, zorder=0)
        memory.set(title=f"Limit {limit} MiB", ylim=(0, limit * 1.12))
        speed.set(xlabel="Batch size", ylim=(0, fastest * 1.08))
        speed.set_xticks(range(len(sizes)), [str(size) for size in sizes])
    grid[0, 0].set_ylabel("Peak memory (MiB)\nwith the split on each bar")
    grid[1, 0].set_ylabel("Samples per second")
    figure.legend(bars.values(), bars, loc="outside lower center", ncols=len(bars), frameon=False)
    figure.suptitle(title)
    return figure


def sweep_for(device: torch.device, quick: bool) -> Sweep:
    if device.type == "cpu":
        return QUICK_CPU_SWEEP if quick else CPU_SWEEP
    sweep = QUICK_GPU_SWEEP if quick else GPU_SWEEP
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
    else:
        free = torch.mps.recommended_max_memory()
    # A limit above what the card has would be no limit.
    limits = {min(limit, int(free * 0.9) // MIB) for limit in sweep.limits_mib}
    return dataclasses.replace(sweep, limits_mib=tuple(sorted(limits)))


def hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU, {torch.get_num_threads()} thread(s)"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "MPS"


def main(arguments: Sequence[str] | None = None) -> None:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    devices = [name for name, found in present.items() if found]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--device", choices=devices, default=devices[0])
    parser.add_argument("--quick", action="store_true", help="a few seconds, to check that it runs")
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    options = parser.parse_args(arguments)
    options.output.mkdir(parents=True, exist_ok=True)
    device = torch.device("cuda:0" if options.device == "cuda" else options.device)
    sweep, console, results = sweep_for(device, options.quick), Console(), []

    runs = list(itertools.product(sweep.limits_mib, sweep.batch_sizes, METHODS))
    for number, (limit, size, method) in enumerate(runs, start=1):
        with console.status(f"Run {number} of {len(runs)}", refresh_per_second=1):
            results.append(measure(method, limit, size, sweep, device))

    side = sweep.image_size
    title = f"ResNet-{sweep.depth} at {side}x{side}; {hardware(device)}; torch {torch.__version__}"
    console.print(table(results, title))
    record = {
        "hardware": hardware(device),
        "torch": torch.__version__,
        "sweep": dataclasses.asdict(sweep),
        "results": [dataclasses.asdict(result) for result in results],
    }
    (options.output / "memory.json").write_text(json.dumps(record, indent=2) + "\n")
    plot(results, title).savefig(options.output / "memory.png", dpi=110)
    print(f"Wrote memory.json and memory.png to {options.output}")


if __name__ == "__main__":
    logging.getLogger("autoaccum").setLevel(logging.ERROR)  # The table counts the retries.
    main()

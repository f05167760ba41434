"""What a passing shortage of memory in mid-run does to the batch size and to progress."""

import functools
import gc
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.by_hand import hand_peak, metered
from benchmarks.models import Supervised
from benchmarks.peers.accelerate_loop import with_accelerate_resuming, with_accelerate_retrying
from benchmarks.peers.job import Job, samples_of, with_autoaccum
from benchmarks.peers.lightning_loop import with_lightning
from benchmarks.peers.stopwatch import Loop
from benchmarks.peers.transformers_loop import with_transformers
from benchmarks.reporting import Row, Run, new_figure
from benchmarks.workloads import Workload

LOOPS: dict[str, Loop] = {
    "autoaccum": with_autoaccum,
    "Accelerate": with_accelerate_retrying,
    "Accelerate, resumed by hand": with_accelerate_resuming,
    "Lightning": with_lightning,
    "Transformers": functools.partial(with_transformers, auto_find_batch_size=True),
}


class Witness:
    """Records which samples are in each update, and holds memory during some of the updates."""

    def __init__(self, job: Job, during: range, nbytes: int) -> None:
        self.updates: list[Row] = []
        self.seen: set[int] = set()
        self._job, self._during, self._nbytes = job, during, nbytes
        self._ballast: Tensor | None = None
        self._micro_batch = 0
        self._table = next(m for m in job.model.modules() if isinstance(m, nn.Embedding))
        self._table.register_forward_pre_hook(self._on_forward)
        job.optimizer.register_step_post_hook(self._on_update)

    def _on_forward(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self._micro_batch = len(inputs[0])

    def _on_update(self, *_: Any) -> None:
        # Each sample has a row of its own in the table, so the gradient shows who took part.
        samples = self._table.weight.grad.any(dim=1).nonzero().flatten().tolist()
        self.seen.update(samples)
        self.updates.append(
            {"batch": len(samples), "micro-batch": self._micro_batch, "seen": len(self.seen)}
        )
        if len(self.updates) not in self._during:
            self._ballast = None
        elif self._ballast is None:
            self._ballast = torch.empty(self._nbytes, dtype=torch.uint8, device=self._job.device)


def survive(name: str, work: Workload, size: int, during: range) -> tuple[Row, list[Row]]:
    gc.collect()  # On CUDA, the last library's model would count towards this limit.
    whole, half = (hand_peak(work.first(size), parts) for parts in (1, 2))
    limit = int(1.3 * whole)
    model, optimizer = work.build()
    job = Job(model, optimizer, samples_of(work.batch), size, 1, work.device)
    # What is left is midway between the needs of the whole batch and of its halves.
    witness = Witness(job, during, nbytes=limit - (whole + half) // 2)
    outcome = "finished"
    try:
        with metered(model, work.device, limit):
            LOOPS[name](job)
    except torch.OutOfMemoryError:
        outcome = "stopped by the OOM"
    updates = witness.updates
    row = {
        "library": name,
        "outcome": outcome,
        "updates": len(updates),
        "batch at the end": updates[-2]["batch"],  # The very last may be a remainder.
        "micro-batch at the end": updates[-2]["micro-batch"],
        "samples repeated": sum(update["batch"] for update in updates) - len(witness.seen),
        "samples never seen": work.samples - len(witness.seen),
    }
    return row, updates


def compare(run: Run) -> tuple[list[Row], dict[str, list[Row]]]:
    steps, during = (6, range(2, 4)) if run.quick else (300, range(60, 90))
    size, width = 64 * run.scale, 4096
    layers: list[nn.Module] = [nn.Embedding(steps * size, 8)]
    for _ in range(2):
        layers += [nn.Linear(8, width), nn.GELU(), nn.Linear(width, 8), nn.LayerNorm(8)]
    data = {"inputs": torch.arange(steps * size), "labels": torch.randint(8, (steps * size,))}
    work = Workload("MLP", Supervised(nn.Sequential(*layers)), data, "SGD", run.device)
    results = {name: survive(name, work, size, during) for name in LOOPS}
    traces = {name: updates for name, (_, updates) in results.items()}
    plot(run, traces, during)
    return [row for row, _ in results.values()], traces


def plot(run: Run, traces: dict[str, list[Row]], during: range) -> None:
    titles = {
        "batch": "Samples in an update",
        "micro-batch": "Samples in a micro-batch",
        "seen": "Different samples trained on",
    }
    styles = (("-", 4), ("-", 3), ("--", 1.5), ("-", 2), (":", 2))  # The lines overlap.
    figure, panels = new_figure(len(titles))
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        axes.axvspan(during.start, during.stop, color="0.9", label="shortage")
        for (name, updates), (style, width) in zip(traces.items(), styles, strict=True):
            values = [update[key] for update in updates[:-1]]
            axes.plot(range(1, len(updates)), values, style, linewidth=width, label=name)
        axes.set(title=title, xlabel="update", ylim=(0, 1.05 * axes.get_ylim()[1]))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    run.save_plot(figure)

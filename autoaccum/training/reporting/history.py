"""What a run did, step by step."""

import dataclasses
from typing import Any

import torch

from autoaccum.memory.tracker import uncounted
from autoaccum.reports import StepReport

_MOST_ON_DEVICE = 64


class Record:
    """The side of a History that the Trainer writes to."""

    def __init__(self) -> None:
        self.evaluations: dict[int, dict[str, Any]] = {}
        self._steps: list[StepReport] = []
        self._on_device: list[StepReport] = []

    def steps(self) -> list[StepReport]:
        self._fetch()
        return self._steps

    def add(self, report: StepReport) -> None:
        if self._on_device and self._on_device[0].loss.device != report.loss.device:
            self._fetch()
        if report.outputs is not None:
            report = dataclasses.replace(report, outputs=None)
        # Losses leave the device many at a time, since the host has to wait for each transfer.
        self._on_device.append(report)
        if len(self._on_device) >= _MOST_ON_DEVICE:
            self._fetch()

    def mean_loss(self, latest: int) -> float:
        steps = self.steps()[-latest:]
        return sum(float(s.loss) * s.samples for s in steps) / sum(s.samples for s in steps)

    def _fetch(self) -> None:
        if reports := self._on_device:
            with uncounted():
                losses = torch.stack([report.loss for report in reports]).cpu()
            self._steps += [
                dataclasses.replace(report, loss=loss)
                for report, loss in zip(reports, losses, strict=True)
            ]
            self._on_device = []

    def state_dict(self) -> dict[str, Any]:
        steps = self.steps()
        return {
            "losses": torch.stack([step.loss for step in steps]) if steps else torch.empty(0),
            "counts": torch.tensor(
                [(s.samples, s.grad_accum, s.retries, s.peak_memory or 0) for s in steps]
            ),
            "whole": [index for index, step in enumerate(steps) if step.whole_loss],
            "evaluations": self.evaluations,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evaluations = state["evaluations"]
        whole = set(state.get("whole", ()))
        rows = enumerate(zip(state["losses"], state["counts"].tolist(), strict=True))
        self._steps = [
            StepReport(loss, samples, grad_accum, retries, peak or None, whole_loss=index in whole)
            for index, (loss, (samples, grad_accum, retries, peak)) in rows
        ]


class History:
    """`steps` has a StepReport per optimizer step; `evaluations` the results by step number."""

    def __init__(self, _record: Record | None = None) -> None:
        self._record = _record or Record()

    @property
    def steps(self) -> list[StepReport]:
        return self._record.steps()

    @property
    def evaluations(self) -> dict[int, dict[str, Any]]:
        return self._record.evaluations

    def __repr__(self) -> str:
        return f"History({len(self.steps)} steps, {len(self.evaluations)} evaluations)"

    def plot(self) -> Any:
        """A matplotlib figure of the loss, the split and the memory at each step."""
        try:
            from matplotlib import pyplot
            from matplotlib.ticker import MaxNLocator
        except ImportError:
            raise ImportError("Plots need matplotlib: `pip install matplotlib`.") from None
        steps, numbers = self.steps, range(1, len(self.steps) + 1)
        figure, (loss, split, memory) = pyplot.subplots(
            1, 3, figsize=(12, 3.2), layout="constrained"
        )
        style: dict[str, Any] = {"marker": "." if len(steps) < 50 else None}
        loss.plot(numbers, [float(step.loss) for step in steps], label="training", **style)
        if self.evaluations:
            losses = [results["loss"] for results in self.evaluations.values()]
            loss.plot(list(self.evaluations), losses, "o", markersize=4, label="evaluation")
            loss.legend()
        split.plot(numbers, [step.grad_accum for step in steps], drawstyle="steps-mid", **style)
        if retried := [(n, s.grad_accum) for n, s in enumerate(steps, start=1) if s.retries]:
            split.plot(*zip(*retried, strict=True), "rx", label="ran out of memory, retried")
            split.legend()
        split.yaxis.set_major_locator(MaxNLocator(integer=True))
        memory.plot(numbers, [(step.peak_memory or 0) / 2**20 for step in steps], **style)
        titles = ("Loss", "Micro-batches (grad_accum)", "Peak memory (MiB)")
        for axes, title in zip((loss, split, memory), titles, strict=True):
            axes.set(title=title, xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for axes in (split, memory):
            axes.set_ylim(0, axes.get_ylim()[1] * 1.15)
        pyplot.close(figure)  # Or a notebook would show it twice.
        return figure

"""What a run did, step by step."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from autoaccum.memory.tracker import uncounted
from autoaccum.reports import StepReport
from autoaccum.training.reporting.plot import plot

_MOST_ON_DEVICE = 64


class Record:
    """The side of a History that the Trainer writes to."""

    def __init__(self) -> None:
        self.evaluations: dict[int, dict[str, Any]] = {}
        self.fetched: list[StepReport] = []  # The steps that can be read without a wait.
        self._on_device: list[StepReport] = []

    def steps(self) -> list[StepReport]:
        self._fetch()
        return self.fetched

    def add(self, report: StepReport) -> None:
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
            figures = [t for r in reports for t in (r.loss, *r.losses.values(), r.grad_norm)]
            copies = iter(_on_host(figures))
            self.fetched += [
                dataclasses.replace(
                    report,
                    loss=next(copies),
                    losses={name: next(copies) for name in report.losses},
                    grad_norm=next(copies),
                )
                for report in reports
            ]
            self._on_device = []

    def state_dict(self) -> dict[str, Any]:
        steps = self.steps()
        names = dict.fromkeys(name for step in steps for name in step.losses)
        return {
            "losses": torch.stack([step.loss for step in steps]) if steps else torch.empty(0),
            "counts": torch.tensor(
                [(s.samples, s.grad_accum, s.retries, s.peak_memory or 0) for s in steps]
            ),
            "whole": [index for index, step in enumerate(steps) if step.whole_loss],
            "named": {name: _packed([step.losses.get(name) for step in steps]) for name in names},
            "grad_norms": _packed([step.grad_norm for step in steps]),
            "evaluations": self.evaluations,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evaluations = state["evaluations"]
        whole, norms = set(state.get("whole", ())), _unpacked(state.get("grad_norms"))
        named = {name: _unpacked(column) for name, column in state.get("named", {}).items()}
        rows = enumerate(zip(state["losses"], state["counts"].tolist(), strict=True))
        self.fetched = [
            StepReport(
                loss,
                samples,
                grad_accum,
                retries,
                peak or None,
                whole_loss=index in whole,
                losses={name: column[index] for name, column in named.items() if index in column},
                grad_norm=norms.get(index),
            )
            for index, (loss, (samples, grad_accum, retries, peak)) in rows
        ]


def _on_host(figures: list[Tensor | None]) -> list[Any]:
    """With one transfer for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    for index, figure in enumerate(figures):
        if figure is not None:
            groups.setdefault((figure.device, figure.dtype), {})[index] = figure
    copies: dict[int, Tensor] = {}
    with uncounted():
        for group in groups.values():
            copies.update(zip(group, torch.stack(list(group.values())).cpu(), strict=True))
    return [copies.get(index) for index in range(len(figures))]


def _packed(column: list[Tensor | None]) -> dict[str, Tensor] | None:
    """A figure that some steps lack."""
    given = {index: value for index, value in enumerate(column) if value is not None}
    if not given:
        return None
    return {"indices": torch.tensor(list(given)), "values": torch.stack(list(given.values()))}


def _unpacked(column: dict[str, Tensor] | None) -> dict[int, Tensor]:
    return dict(zip(column["indices"].tolist(), column["values"], strict=True)) if column else {}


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
        """A matplotlib figure of the losses, the split and the memory at each step."""
        return plot(self.steps, self.evaluations)

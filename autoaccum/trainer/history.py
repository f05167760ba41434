"""What a run did, step by step, and its plot."""

import contextlib
import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from autoaccum.memory.tracker import uncounted
from autoaccum.trainer.callbacks import printable
from autoaccum.trainer.evaluation import CLASHING
from autoaccum.types import StepReport

logger = logging.getLogger("autoaccum")

Evaluations = Mapping[int, Mapping[str, Any]]

_FETCH_EVERY = 64  # Steps. The host waits for each transfer, so many losses share one.
_MARKERS = "os^Dv<>"


class History:
    """`steps` has a StepReport per optimizer step; `evaluations` the results by step number."""

    def __init__(self, warns: bool = False) -> None:
        self.evaluations: dict[int, dict[str, Any]] = {}
        self._fetched: list[StepReport] = []
        self._on_device: list[StepReport] = []
        self._warns = warns  # Of the first loss that is not finite.
        self.has_bad_loss = False  # Whether one has been fetched since the Trainer last looked.

    @property
    def steps(self) -> list[StepReport]:
        self.fetch()
        return self._fetched

    def __repr__(self) -> str:
        return f"History({len(self.steps)} steps, {len(self.evaluations)} evaluations)"

    def plot(self) -> Any:
        """A matplotlib figure of the losses, the split and the memory at each step."""
        return _plot(self.steps, self.evaluations)

    # For the Trainer.

    def add(self, report: StepReport) -> None:
        if report.outputs is not None:
            report = dataclasses.replace(report, outputs=None)
        self._on_device.append(report)
        loss = report.loss
        if len(self._on_device) >= _FETCH_EVERY or (loss.is_cpu and not math.isfinite(loss)):
            self.fetch()

    def fetch(self) -> None:
        """Copies the latest steps' figures to the host."""
        reports = self._on_device
        figures = [t for r in reports for t in (r.loss, *r.losses.values(), r.grad_norm)]
        copies = _on_host([figure for figure in figures if figure is not None])
        self._on_device = []
        for report in reports:
            step = StepReport(  # `dataclasses.replace` takes twice as long.
                loss=next(copies),
                samples=report.samples,
                grad_accum=report.grad_accum,
                retries=report.retries,
                peak_memory=report.peak_memory,
                whole_loss=report.whole_loss,
                losses={name: next(copies) for name in report.losses} if report.losses else {},
                grad_norm=None if report.grad_norm is None else next(copies),
            )
            self._fetched.append(step)
            if not math.isfinite(step.loss):
                self.has_bad_loss = True
                if self._warns:
                    self._warns = False
                    _warn_of_divergence(step, len(self._fetched))

    def fetch_if_possible(self) -> None:
        with contextlib.suppress(RuntimeError):  # A broken device must not hide the first error.
            self.fetch()

    def diverged_at(self) -> int:
        """The step from which no loss or gradient norm has been finite, or else the latest."""
        bad = itertools.takewhile(
            lambda step: not (math.isfinite(step.loss) and math.isfinite(step.grad_norm or 0)),
            reversed(self.steps),
        )
        return len(self.steps) + 1 - max(len(list(bad)), 1)

    def mean_loss(self, latest: int) -> float:
        steps = self.steps[-latest:]
        return sum(float(s.loss) * s.samples for s in steps) / sum(s.samples for s in steps)

    def state_dict(self) -> dict[str, Any]:
        steps = self.steps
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
        self._fetched = [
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


def _on_host(figures: list[Tensor]) -> Iterator[Tensor]:
    """Copies of scalars, with one transfer for each device and dtype."""
    kinds = [(figure.device, figure.dtype) for figure in figures]
    copies = {}
    with uncounted():
        for kind in set(kinds):
            alike = [figure for figure, own in zip(figures, kinds, strict=True) if own == kind]
            copies[kind] = iter(torch.stack(alike).cpu())
    return iter([next(copies[kind]) for kind in kinds])


def _warn_of_divergence(report: StepReport, step: int) -> None:
    names = [repr(n) for n, v in report.losses.items() if n != "loss" and not math.isfinite(v)]
    logger.warning(
        "The loss turned %s at step %d%s. Check that step's data, lower the learning rate, or "
        "pass `clip_grad_norm=`.",
        "NaN" if math.isnan(report.loss) else "infinite",
        step,
        f" (in {', '.join(names)})" if names else "",
    )


def _packed(column: list[Tensor | None]) -> dict[str, Tensor] | None:
    """The stored form of a figure that some steps lack."""
    given = {index: value for index, value in enumerate(column) if value is not None}
    if not given:
        return None
    return {"indices": torch.tensor(list(given)), "values": torch.stack(list(given.values()))}


def _unpacked(column: dict[str, Tensor] | None) -> dict[int, Tensor]:
    return dict(zip(column["indices"].tolist(), column["values"], strict=True)) if column else {}


def _plot(steps: list[StepReport], evaluations: Evaluations) -> Any:
    try:
        from matplotlib import pyplot
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise ImportError("Plots need matplotlib: `pip install matplotlib`.") from None
    numbers = range(1, len(steps) + 1)
    figure, (loss, split, memory) = pyplot.subplots(1, 3, figsize=(12, 3.2), layout="constrained")
    style: dict[str, Any] = {"marker": "." if len(steps) < 50 else None}
    _draw_losses(loss, steps, evaluations, style)
    split.plot(numbers, [step.grad_accum for step in steps], drawstyle="steps-mid", **style)
    if retried := [(n, s.grad_accum) for n, s in enumerate(steps, start=1) if s.retries]:
        split.plot(*zip(*retried, strict=True), "rx", label="ran out of memory, retried")
        split.legend(loc="lower right")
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


def _draw_losses(
    axes: Any, steps: list[StepReport], evaluations: Evaluations, style: dict[str, Any]
) -> None:
    curves: dict[str, dict[int, float]] = {"loss": {}}
    for number, step in enumerate(steps, start=1):
        for name, value in (step.losses | {"loss": step.loss}).items():
            curves.setdefault(name, {})[number] = float(value)
    prefixes, listed = _loader_prefixes(evaluations), []
    for name, curve in curves.items():
        label = "training" if name == "loss" else printable(name)
        (line,) = axes.plot(list(curve), list(curve.values()), label=label, **style)
        listed.append(line)
        for index, prefix in enumerate(prefixes):
            if not (points := _evaluated(evaluations, prefix, name)):
                continue
            marks = list(points), list(points.values()), _MARKERS[index % len(_MARKERS)]
            if name == "loss":
                label = printable(f"{prefix}loss") if prefix else "evaluation"
                listed += axes.plot(*marks, markersize=4, label=label)
            else:  # Its colour and its marker are in the legend already.
                axes.plot(*marks, markersize=4, color=line.get_color())
    if len(listed) > 1:
        # matplotlib would drop a label that starts with "_", and read "$...$" as a formula.
        legend = axes.legend(listed, [""] * len(listed))
        for text, line in zip(legend.get_texts(), listed, strict=True):
            text.set(text=line.get_label(), parse_math=False, usetex=False)


def _loader_prefixes(evaluations: Evaluations) -> list[str]:
    names = (
        name
        for results in evaluations.values()
        for name in (["loss"] if "loss" in results else results)
    )
    return list(dict.fromkeys(n.removesuffix("loss") for n in names if f"/{n}".endswith("/loss")))


def _evaluated(evaluations: Evaluations, prefix: str, name: str) -> dict[int, float]:
    values = {
        step: results.get(prefix + CLASHING + name, results.get(prefix + name))
        for step, results in evaluations.items()
    }
    return {step: value for step, value in values.items() if isinstance(value, float)}

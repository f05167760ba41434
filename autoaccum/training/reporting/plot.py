"""Draws a run's history with matplotlib."""

from collections.abc import Mapping
from typing import Any

from autoaccum.reports import StepReport
from autoaccum.training.reporting.figures import printable
from autoaccum.training.reporting.metrics import CLASHING

Evaluations = Mapping[int, Mapping[str, Any]]

_MARKERS = "os^Dv<>"


def plot(steps: list[StepReport], evaluations: Evaluations) -> Any:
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

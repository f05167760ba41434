"""What the display, the loggers and the plot share: a step's figures, and users' names as text."""

from typing import Any

from torch import Tensor

from autoaccum.counts import as_floats
from autoaccum.memory.tracker import uncounted
from autoaccum.reports import StepReport
from autoaccum.training.reporting.callbacks import Callback


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def figures_of(report: StepReport, rate: Tensor | float | None) -> dict[str, Any]:
    """As plain numbers. The host waits for the device here."""
    values: list[Any] = [report.loss, rate, report.grad_norm, *report.losses.values()]
    with uncounted():
        read = iter(as_floats([v for v in values if isinstance(v, Tensor) and not v.is_cpu]))
    loss, lr, grad_norm, *losses = (
        None if v is None else float(v) if getattr(v, "is_cpu", True) else next(read)
        for v in values
    )
    return {
        "loss": loss,
        "samples": report.samples,
        "grad_accum": report.grad_accum,
        "retries": report.retries,
        "peak_memory": report.peak_memory,
        "lr": lr,
        "grad_norm": grad_norm,
        "losses": dict(zip(report.losses, losses, strict=True)),
    }


class Reporter(Callback):
    """Notes the learning rate ahead of each step, since by `on_step` a scheduler has moved it."""

    _next_rate: Tensor | float | None

    def on_epoch_end(self, trainer: Any) -> None:
        self._note_rate(trainer)

    def _note_rate(self, trainer: Any) -> None:
        rate = trainer.optimizers[0].param_groups[0].get("lr")
        # Schedulers change a tensor in place, and reading it now would make the host wait.
        self._next_rate = rate.detach().clone().reshape(()) if isinstance(rate, Tensor) else rate

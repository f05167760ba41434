"""Shows a run's progress: a live bar in a terminal or notebook, plain lines in a log file."""

import datetime
import math
import sys
import time
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.jupyter import JupyterMixin
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from autoaccum.memory.sizes import format_size
from autoaccum.reports import StepReport
from autoaccum.training.duration import Clock
from autoaccum.training.reporting.figures import Reporter, figures_of, printable

_REDRAW_SECONDS = 0.25
_LOG_SECONDS = 10.0


def _hours(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _listed(figures: dict[str, Any]) -> list[str]:
    return [printable(f"{name} {v:.4g}") for name, v in figures.items() if isinstance(v, float)]


class _View(JupyterMixin):
    def __init__(self, renderable: RenderableType) -> None:
        self._renderable = renderable

    def __rich__(self) -> RenderableType:
        return self._renderable


class Progress(Reporter):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def on_fit_start(self, trainer: Any) -> None:
        # What the user prints under a live display goes through this console too.
        console = Console(highlight=False, markup=False, emoji=False)
        self._started, self._first_step = time.monotonic(), self._clock.step
        self._samples = self._retries = 0
        self._report: StepReport | None = None
        self._history = trainer.history
        self._note_rate(trainer)
        self._results = ""
        self._due = 0.0
        self._logged = ""
        self._live: Live | None = None
        self._notebook: Any = None
        if console.is_jupyter:  # rich's own live display would need ipywidgets.
            from IPython.display import display

            self._notebook = display(self._view(), display_id=True)
        elif sys.stdout.isatty() and console.is_terminal and not console.is_dumb_terminal:
            self._live = Live(
                self._view(),
                console=console,
                auto_refresh=False,
                redirect_stderr=sys.stderr.isatty(),
            )
            self._live.start(refresh=True)

    def on_step(self, trainer: Any, report: StepReport) -> None:
        self._report, self._rate = report, self._next_rate
        self._note_rate(trainer)
        self._samples += report.samples
        self._retries += report.retries
        # The last step is drawn when the run ends, at 100%.
        if time.monotonic() >= self._due and self._clock.step != self._clock.total_steps:
            self._draw()

    def on_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
        self._note_rate(trainer)
        self._results = f"evaluation at step {self._clock.step}: {', '.join(_listed(results))}"
        if self._live or self._notebook:
            self._draw()
        else:
            print(self._results, flush=True)

    def on_fit_end(self, trainer: Any) -> None:
        try:
            self._draw()
        finally:
            if self._live:
                self._live.stop()

    def _draw(self) -> None:
        pause = _REDRAW_SECONDS
        if self._live:
            self._live.update(self._view(), refresh=True)
        elif self._notebook:
            self._notebook.update(self._view())
        else:
            pause = _LOG_SECONDS
            if (where := self._where()) != self._logged:
                self._logged = where
                print(*filter(None, (where, *self._figures(), self._time())), sep="  ", flush=True)
        self._due = time.monotonic() + pause

    def _view(self) -> _View:
        done = self._clock.fraction_done()
        bar = ProgressBar(None if done is None else 1.0, done or 0.0, width=24)
        top = Table.grid(padding=(0, 2))
        top.add_row(bar, Text(self._where(), "bold"), Text(self._time(), "cyan"))
        lines = (Text(line) for line in (*self._figures(), self._results) if line)
        return _View(Group(top, *lines))

    def _where(self) -> str:
        done, total = self._clock.fraction_done(), self._clock.total_steps
        if done == 1 and total != self._clock.step:  # It stopped early.
            total = None
        percent = "" if done is None else f"{math.floor(done * 100)}%  "
        return f"{percent}step {self._clock.step}" + (f"/{total}" if total else "")

    def _time(self) -> str:
        elapsed, steps = time.monotonic() - self._started, self._clock.step - self._first_step
        done = self._clock.fraction_done()
        if not done or not steps or done == 1:
            return f"{_hours(elapsed)} elapsed"
        return f"{_hours(elapsed / steps * self._clock.step * (1 - done) / done)} left"

    def _figures(self) -> list[str]:
        if (report := self._report) is None:
            return []
        _ = self._history.steps  # Fetched while the host waits anyway, so that a NaN is seen soon.
        figures = figures_of(report, self._rate)
        retries = f" ({self._retries} retried)" if self._retries else ""
        memory = f"  memory {format_size(report.peak_memory)}" if report.peak_memory else ""
        speed = self._samples / max(time.monotonic() - self._started, 1e-9)
        named = {name: value for name, value in figures["losses"].items() if name != "loss"}
        return [
            f"loss {figures['loss']:.4g}  grad_accum {report.grad_accum}{retries}{memory}  "
            f"{speed:,.{0 if speed >= 100 else 1}f} samples/s",
            "  ".join(_listed({n: figures[n] for n in ("lr", "grad_norm")}) + _listed(named)),
        ]

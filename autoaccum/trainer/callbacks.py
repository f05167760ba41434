"""The callback interface, and our own callbacks: early stopping, loggers and the display."""

import datetime
import json
import logging
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.jupyter import JupyterMixin
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text
from torch import Tensor

from autoaccum.loss.means import read_at_once
from autoaccum.memory.tracker import uncounted
from autoaccum.trainer.clock import Clock
from autoaccum.trainer.evaluation import Watch
from autoaccum.types import StepReport, as_python, format_size, is_count

logger = logging.getLogger("autoaccum")

LOG_VERSION = 1
_REDRAW_SECONDS = 0.25
_LOG_SECONDS = 10.0


class Callback:
    """Override what you need. Every rank calls it; `trainer.rank` tells which this is."""

    def on_fit_start(self, trainer: Any) -> None:
        """Before the first step, and after a checkpoint has been loaded."""

    def on_step(self, trainer: Any, report: StepReport) -> None:
        """After each optimizer step, with the gradients still in place."""

    def on_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
        """After each evaluation during `fit`."""

    def on_epoch_end(self, trainer: Any) -> None:
        """After the last step of an epoch, and after its evaluation."""

    def on_fit_end(self, trainer: Any) -> None:
        """However the run ends."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep for `load_state_dict`."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _OnStep(Callback):
    def __init__(self, function: Callable[[StepReport], Any]) -> None:
        self._function = function

    def on_step(self, trainer: Any, report: StepReport) -> None:
        self._function(report)


def as_callback(value: Any) -> Callback:
    if isinstance(value, Callback):
        return value
    if callable(value) and not isinstance(value, type):
        return _OnStep(value)
    raise TypeError(
        f"{value!r} is not a callback. Give a `Callback` object, or a function of a StepReport."
    )


def may_stop(callback: Callback) -> bool:
    """Whether its `on_step` runs the user's code, which may call `trainer.stop()`."""
    is_ours = getattr(callback.on_step, "__module__", "").startswith("autoaccum.")
    return isinstance(callback, _OnStep) or not is_ours


class EarlyStopping(Callback):
    """Ends the run after `patience` evaluations in a row that improve by `min_delta` or less."""

    def __init__(self, watch: str = "loss", patience: int = 3, min_delta: float = 0.0) -> None:
        patience, min_delta = as_python(patience), as_python(min_delta)
        if not is_count(patience) or not isinstance(min_delta, int | float) or min_delta < 0:
            raise ValueError(
                f"patience={patience!r} must be an int of 1 or more, and min_delta={min_delta!r} "
                "must not be negative."
            )
        self.watch, self._patience, self._min_delta = Watch(watch), patience, min_delta
        self._best, self._misses = math.inf, 0

    def on_fit_start(self, trainer: Any) -> None:
        if trainer.step == 0:
            self._best, self._misses = math.inf, 0
        elif self._misses >= self._patience:
            trainer.stop()

    def on_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
        score = self.watch.score(results)
        if score < self._best - self._min_delta:
            self._best, self._misses = score, 0
            return
        self._misses += 1
        if self._misses >= self._patience:
            logger.info(
                "Stopping: %s has not improved for %d evaluations", self.watch.name, self._misses
            )
            trainer.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "misses": self._misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._misses = state["best"], state["misses"]


class JsonLinesLogger(Callback):
    """Appends one JSON object per start, step and evaluation to `path`. Only rank 0 writes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser()

    def on_fit_start(self, trainer: Any) -> None:
        if trainer.rank == 0:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = file = self._path.open("a+b", buffering=0)
            if file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # A killed run left its last line unfinished.
                    file.write(b"\n")
            self._write(trainer, "start", {})

    def on_step(self, trainer: Any, report: StepReport) -> None:
        if trainer.rank == 0:
            self._write(trainer, "step", _figures_of(trainer, report))

    def on_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
        if trainer.rank == 0:
            self._write(trainer, "evaluation", {"results": results})

    def on_fit_end(self, trainer: Any) -> None:
        if trainer.rank == 0:
            self._file.close()

    def _write(self, trainer: Any, event: str, figures: dict[str, Any]) -> None:
        line = {"version": LOG_VERSION, "event": event, "step": trainer.step}
        line |= {"epoch": trainer.epoch, **figures}
        self._file.write(json.dumps(_json_safe(line), default=str).encode() + b"\n")


def _json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class TensorBoardLogger(Callback):
    """Writes `train/...` and `eval/...` scalars to the event folder `folder`, on rank 0."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise ImportError("This logger needs TensorBoard: `pip install tensorboard`.") from None
        self._writer_class, self._folder = SummaryWriter, os.path.expanduser(folder)

    def on_fit_start(self, trainer: Any) -> None:
        if trainer.rank == 0:
            # On resuming, hides the steps that came after the checkpoint.
            purge_step = trainer.step + 1 if trainer.step else None
            self._writer = self._writer_class(self._folder, purge_step=purge_step)

    def on_step(self, trainer: Any, report: StepReport) -> None:
        if trainer.rank == 0:
            figures = _figures_of(trainer, report)
            self._write("train", figures, trainer.step)
            figures["losses"].pop("loss", None)
            self._write("train/losses", figures["losses"], trainer.step)

    def on_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
        if trainer.rank == 0:
            self._write("eval", results, trainer.step)

    def on_fit_end(self, trainer: Any) -> None:
        if trainer.rank == 0:
            self._writer.close()

    def _write(self, group: str, figures: dict[str, Any], step: int) -> None:
        for name, value in figures.items():
            if isinstance(value, int | float):
                self._writer.add_scalar(printable(f"{group}/{name}"), value, step)


class _Displayable(Group, JupyterMixin):
    """A group of lines that a notebook can show too."""


class Progress(Callback):
    """A live bar in a terminal or a notebook, and plain lines in a log file."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def on_fit_start(self, trainer: Any) -> None:
        # What the user prints under a live display goes through this console too.
        console = Console(highlight=False, markup=False, emoji=False)
        self._started, self._first_step = time.monotonic(), self._clock.step
        self._samples = self._retries = 0
        self._report: StepReport | None = None
        self._trainer = trainer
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
        self._report = report
        self._samples += report.samples
        self._retries += report.retries
        # The last step is drawn when the run ends, at 100%.
        if time.monotonic() >= self._due and self._clock.step != self._clock.total_steps:
            self._draw()

    def on_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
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

    def _view(self) -> Group:
        done = self._clock.fraction_done()
        bar = ProgressBar(None if done is None else 1.0, done or 0.0, width=24)
        top = Table.grid(padding=(0, 2))
        top.add_row(bar, Text(self._where(), "bold"), Text(self._time(), "cyan"))
        lines = (Text(line) for line in (*self._figures(), self._results) if line)
        return _Displayable(top, *lines)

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
        self._trainer.history.fetch()  # The host waits here anyway, and a NaN is seen sooner.
        figures = _figures_of(self._trainer, report)
        retries = f" ({self._retries} retried)" if self._retries else ""
        memory = f"  memory {format_size(report.peak_memory)}" if report.peak_memory else ""
        speed = self._samples / max(time.monotonic() - self._started, 1e-9)
        named = {name: value for name, value in figures["losses"].items() if name != "loss"}
        return [
            f"loss {figures['loss']:.4g}  grad_accum {report.grad_accum}{retries}{memory}  "
            f"{speed:,.{0 if speed >= 100 else 1}f} samples/s",
            "  ".join(_listed({n: figures[n] for n in ("lr", "grad_norm")}) + _listed(named)),
        ]


def _hours(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _listed(figures: dict[str, Any]) -> list[str]:
    return [printable(f"{name} {v:.4g}") for name, v in figures.items() if isinstance(v, float)]


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _figures_of(trainer: Any, report: StepReport) -> dict[str, Any]:
    """The latest step's figures as plain numbers. The host waits for the device here."""
    values: list[Any] = [
        report.loss,
        trainer._update.rate,
        report.grad_norm,
        *report.losses.values(),
    ]
    with uncounted():
        read = iter(
            read_at_once([v for v in values if isinstance(v, Tensor) and not v.is_cpu]).tolist()
        )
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

"""What the demo prints around the Trainer's own progress display."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping

from rich.console import Console
from rich.text import Text

from autoaccum import History
from autoaccum.memory.sizes import format_size

_NAME_WIDTH = 15


def one_line(text: object) -> str:
    """For text with file names, which may hold any control character."""
    return "".join(c if c.isprintable() else "?" for c in str(text))


def _plain(text: str, style: str = "") -> Text:
    """Without markup."""
    return Text("\n".join(map(one_line, text.split("\n"))), style)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else "green"
        console = Console()
        with console.capture() as line:
            console.print(_plain(record.getMessage(), style), soft_wrap=True)
        # A second console would write across the live bar, which makes room only for `print`.
        print(line.get(), end="", flush=True)


@contextlib.contextmanager
def library_messages(shown: bool) -> Iterator[None]:
    """Inside, the probe's result, retries and warnings are plain lines, or else hidden."""
    logger, handler = logging.getLogger("autoaccum"), _LogLines()
    level = logger.level
    logger.setLevel(logging.INFO if shown else logging.CRITICAL)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: logger.warning("Warning: %s", message)
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def show_error(message: str) -> None:
    Console(stderr=True).print(_plain(message, "red"), soft_wrap=True)


def show_rows(rows: Mapping[str, str]) -> None:
    console = Console()
    for name, value in rows.items():
        indented = value.replace("\n", "\n" + " " * _NAME_WIDTH)
        line = Text.assemble((name.ljust(_NAME_WIDTH), "bold"), _plain(indented))
        console.print(line, soft_wrap=True)


def summary(history: History, seconds: float) -> dict[str, str]:
    steps = history.steps
    full = [step.grad_accum for step in steps if step.samples == steps[0].samples]
    split = f"{min(full)}" if min(full) == max(full) else f"{min(full)} to {max(full)}"
    peak = max(step.peak_memory or 0 for step in steps)
    rows = {
        "Steps": f"{len(steps)} in {seconds:.0f} s",
        "Split": f"grad_accum {split} for a batch of {steps[0].samples}",
        "Retries": f"{sum(step.retries for step in steps)}",
        "Peak memory": format_size(peak) if peak else "unknown",
        "Loss": f"{float(steps[0].loss):.4f} at the first step, "
        f"{float(steps[-1].loss):.4f} at the last",
    }
    if results := history.evaluations.get(len(steps)):
        rows["Test accuracy"] = f"{results['accuracy']:.1%}"
    return rows

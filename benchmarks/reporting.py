"""What every benchmark shares: its arguments, its table, and the files that it writes."""

import argparse
import contextlib
import dataclasses
import json
import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from autoaccum.trainer.update import Update
from tests import emulator

Row = dict[str, Any]

MIB = 2**20
_PACKAGES = ("torch", "accelerate", "lightning", "transformers")


@dataclass(frozen=True)
class Run:
    name: str
    device: torch.device
    quick: bool
    folder: Path
    seconds: float  # For each comparison of times.
    cases: Sequence[str] = ()  # Those to run, where a benchmark names its cases.

    @property
    def scale(self) -> int:
        """CUDA reserves memory in blocks of megabytes, so a limit there needs larger batches."""
        return 16 if self.device.type == "cuda" else 1

    def show(self, title: str, rows: Sequence[Row]) -> None:
        table = Table(title=Text(title), box=box.SIMPLE_HEAD, collapse_padding=True)
        for column in rows[0]:
            table.add_column(Text(column), overflow="fold")
        for row in rows:
            table.add_row(*(Text(format_cell(value)) for value in row.values()))
        console = Console()
        if not console.is_terminal:
            console.width = 160
        console.print(table)

    def save(self, **results: Any) -> None:
        setup = describe_setup(self.device)
        document = {"setup": setup, "quick": self.quick, **results}
        path = self._path("json")
        path.write_text(json.dumps(document, indent=1, default=dataclasses.asdict) + "\n")
        print(", ".join(f"{key} {value}" for key, value in setup.items()))
        if self.quick:
            print("This was a smoke test: its figures mean nothing.")
        print(f"Wrote {path}")

    def save_plot(self, figure: Any) -> None:
        figure.savefig(path := self._path("png"), dpi=110)
        print(f"Wrote {path}")

    def _path(self, suffix: str) -> Path:
        return self.folder / f"{self.name}{'-quick' * self.quick}.{suffix}"


@contextlib.contextmanager
def benchmark(
    name: str,
    description: str | None,
    arguments: Sequence[str] | None,
    seconds: float = 0.0,
    cases: Iterable[str] = (),
) -> Iterator[Run]:
    """Reads the command line. A benchmark that uses a clock gives its default `seconds`."""
    parser = argparse.ArgumentParser(f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--quick", action="store_true", help="a smoke test on tiny work")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    parser.add_argument("--out", type=Path, default=Path("results"), help="default: results")
    if seconds:
        parser.add_argument(
            "--seconds", type=float, help=f"for each comparison of times (default: {seconds:g})"
        )
    if cases := list(cases):
        parser.add_argument("--cases", nargs="+", choices=cases, help="default: all")
    parser.set_defaults(seconds=seconds, cases=cases)
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device. Use --device cpu.")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to --out: {error}")
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    torch.manual_seed(0)
    seconds = 0 if options.quick else options.seconds
    # An emulated card that computes no values would stop `fit` with weights that are NaN.
    ignoring_values = mock.patch.object(Update, "ruined", return_value=None)
    with ignoring_values if emulator.is_memory_only() else contextlib.nullcontext():
        yield Run(name, device, options.quick, options.out, seconds, options.cases)


def require(*packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise SystemExit(f"This benchmark needs more packages: `pip install {' '.join(missing)}`.")


def new_figure(columns: int) -> tuple[Any, Any]:
    """A row of axes that needs no display."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    return figure, figure.subplots(1, columns)


def verdict(met: bool) -> str:
    return "met" if met else "missed"


def describe_setup(device: torch.device) -> dict[str, Any]:
    setup: dict[str, Any] = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
    }
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            setup[package] = metadata.version(package)
    return setup


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 10 else f"{value:,.1f}"
    return "" if value is None else str(value)

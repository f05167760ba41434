"""Times, exactness and the tests on a real GPU, in ten minutes and the most telling first.

It installs nothing. Each result is added to gpu-check.md as soon as it is known.
"""

import argparse
import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.reporting import Row, describe_setup, format_cell

ROOT = Path(__file__).parents[1]
_GRACE = 10  # Seconds in which a process that is out of time may write what it has.
_WORKERS = 8  # For the tests. Each has a CUDA context of its own.


class Stage(NamedTuple):
    title: str
    benchmark: str
    arguments: tuple[str, ...]
    seconds: int  # The most that it may take.


STAGES = [
    Stage("A step beside a hand-written loop", "step_time", ("--seconds", "10"), 60),
    Stage("Padded text beside ordinary accumulation", "language", ("--seconds", "10"), 90),
    Stage("The full CIFAR recipe, with exact and with grouped BatchNorm", "recipe", (), 90),
    Stage("Exactness under TF32 and bf16", "precision", (), 60),
]


class Job:
    """A Python process, whose output goes to `log`. None that it has started outlives it."""

    def __init__(self, arguments: Sequence[str], log: Path) -> None:
        self.log, self.ran_out = log, False
        with log.open("w") as file:
            command = [sys.executable, "-u", "-m", *arguments]
            self._process = subprocess.Popen(
                command, stdout=file, stderr=file, cwd=ROOT, start_new_session=True
            )
        atexit.register(self._kill)

    def wait(self, deadline: float) -> int:
        try:
            self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self.ran_out = True
            self._process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(max(deadline + _GRACE - time.monotonic(), 0))
        self._kill()
        return self._process.wait()

    def _kill(self) -> None:
        atexit.unregister(self._kill)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def lines(self) -> list[str]:
        return self.log.read_text(errors="replace").strip().splitlines() or ["No output."]


def table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row if name != "target"))
    lines = [columns, ["---"] * len(columns), *([_cell(r.get(c)) for c in columns] for r in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, dict):  # A median with its interval.
        return "{} ({} to {})".format(*map(format_cell, value.values()))
    return format_cell(value).replace("|", "\\|")


def measure(stage: Stage, folder: Path, is_quick: bool, deadline: float) -> tuple[bool, str]:
    name, flags = stage.benchmark, ["--quick"] if is_quick else stage.arguments
    arguments = [f"benchmarks.{name}", *flags, "--device", "cuda", "--out", str(folder)]
    (results := folder / f"{name}{'-quick' * is_quick}.json").unlink(missing_ok=True)
    job, paragraphs = Job(arguments, folder / f"{name}.log"), []
    status = job.wait(min(deadline, time.monotonic() + stage.seconds * (1 + 9 * is_quick)))
    if results.exists():  # A stage that fails may have written some rows.
        rows = json.loads(results.read_text())["rows"]
        paragraphs += f"`python -m {' '.join(arguments[:-2])}`", table(rows)
    if status:
        cause = "It ran out of time" if job.ran_out else f"It failed with `{job.lines()[-1]}`"
        paragraphs.append(f"{cause}. See {job.log.name}.")
    return not status, "\n\n".join(paragraphs)


def groups_of(paths: Sequence[str]) -> Iterator[list[list[str]]]:
    """Sets of files that can run side by side. Those in tests/gpu fill the card, and come first."""
    files = [ROOT / path for path in paths]
    files = [file for own in files for file in (sorted(own.rglob("test_*.py")) or [own])]
    alone = [str(file) for file in files if file.parent.name == "gpu"]
    others = [str(file) for file in files if str(file) not in alone]
    workers = min(_WORKERS, os.cpu_count() or 1, len(others))
    yield [alone] if alone else []
    yield [others[worker::workers] for worker in range(workers)]


def run_tests(paths: Sequence[str], folder: Path, deadline: float) -> Iterator[tuple[bool, str]]:
    for turn, groups in enumerate(groups_of(paths)):
        command = ["pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
        logs = (folder / f"tests-{turn + 1}-{number + 1}.log" for number in range(len(groups)))
        jobs = [Job([*command, *files], log) for files, log in zip(groups, logs, strict=True)]
        # The first turn leaves half of the time for the second.
        end = deadline - (deadline - time.monotonic()) / 2 * (turn == 0)
        for job in jobs:
            status, lines = job.wait(end), job.lines()
            failures = [f"  - `{line}`" for line in lines if line.startswith(("FAILED", "ERROR"))]
            summary = (
                f"- {job.log.name}: {lines[-1].strip('= ')}" + ", and ran out of time" * job.ran_out
            )
            has_passed = status in (0, 5)  # The second means that its files have no such test.
            yield has_passed, "\n".join([summary, *failures])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5, help="default: 9.5")
    parser.add_argument("--out", type=Path, default=Path("results"), help="default: results")
    parser.add_argument("--quick", action="store_true", help="a smoke test on tiny work")
    parser.add_argument("--tests", nargs="+", default=["tests"], help="default: tests")
    options = parser.parse_args(arguments)
    deadline = time.monotonic() + 60 * options.minutes - _GRACE
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device. `make test` runs the tests on an emulated one.")
    (folder := options.out.resolve()).mkdir(parents=True, exist_ok=True)
    setup, verdicts = describe_setup(torch.device("cuda")), []
    with (folder / "gpu-check.md").open("w", encoding="utf-8") as report:

        def write(text: str) -> None:
            print(text, flush=True)
            print(text, file=report, flush=True)

        write(f"## On {setup.pop('device')}\n\n{', '.join(f'{k} {v}' for k, v in setup.items())}")
        for stage in STAGES:
            has_passed, text = measure(stage, folder, options.quick, deadline)
            verdicts.append(has_passed)
            write(f"\n### {stage.title}\n\n{text}")
        write("\n### The `gpu` tests\n")
        for has_passed, text in run_tests(options.tests, folder, deadline):
            verdicts.append(has_passed)
            write(text)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())

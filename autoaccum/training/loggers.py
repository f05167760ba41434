"""Callbacks that write a run's figures to files. Only rank 0 writes."""

import json
import math
import os
from pathlib import Path
from typing import IO, Any

from autoaccum.reports import StepReport
from autoaccum.training.callbacks import Callback

LOG_VERSION = 1


def _figures(trainer: Any, report: StepReport) -> dict[str, Any]:
    return {
        "loss": float(report.loss),
        "samples": report.samples,
        "grad_accum": report.grad_accum,
        "retries": report.retries,
        "peak_memory": report.peak_memory,
        "lr": float(trainer.optimizers[0].param_groups[0]["lr"]),
    }


def _json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class JsonLinesLogger(Callback):
    """Appends one JSON object per start, step and evaluation to `path`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._file: IO[bytes] | None = None

    def on_fit_start(self, trainer: Any) -> None:
        if trainer.rank != 0:
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = file = self._path.open("a+b", buffering=0)
        if file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # A killed run's last line.
                file.write(b"\n")
        self._write(trainer, "start", {})

    def on_step(self, trainer: Any, report: StepReport) -> None:
        if self._file:
            self._write(trainer, "step", _figures(trainer, report))

    def on_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
        self._write(trainer, "evaluation", {"results": results})

    def on_fit_end(self, trainer: Any) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _write(self, trainer: Any, event: str, figures: dict[str, Any]) -> None:
        if self._file:
            head = {
                "version": LOG_VERSION,
                "event": event,
                "step": trainer.step,
                "epoch": trainer.epoch,
            }
            self._file.write(json.dumps(_json_safe(head | figures), default=str).encode() + b"\n")


class TensorBoardLogger(Callback):
    """Writes `train/...` and `eval/...` scalars to the event folder `folder`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise ImportError("This logger needs TensorBoard: `pip install tensorboard`.") from None
        self._open = lambda purge_step: SummaryWriter(os.fspath(folder), purge_step=purge_step)
        self._writer: Any = None

    def on_fit_start(self, trainer: Any) -> None:
        if trainer.rank == 0:  # On resuming, hides the steps that came after the checkpoint.
            self._writer = self._open(trainer.step + 1 if trainer.step else None)

    def on_step(self, trainer: Any, report: StepReport) -> None:
        if self._writer:
            self._write("train", _figures(trainer, report), trainer.step)

    def on_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
        if self._writer:
            self._write("eval", results, trainer.step)

    def on_fit_end(self, trainer: Any) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    def _write(self, group: str, figures: dict[str, Any], step: int) -> None:
        for name, value in figures.items():
            if isinstance(value, int | float):
                self._writer.add_scalar(f"{group}/{name}", value, step)

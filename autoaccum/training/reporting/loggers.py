"""Callbacks that write a run's figures to files. Only rank 0 writes."""

import json
import math
import os
from pathlib import Path
from typing import Any

from autoaccum.reports import StepReport
from autoaccum.training.reporting.figures import Reporter, figures_of, printable

LOG_VERSION = 1


class _Logger(Reporter):
    _output: Any

    def on_fit_start(self, trainer: Any) -> None:
        self._note_rate(trainer)
        if trainer.rank == 0:
            self._open(trainer)

    def on_step(self, trainer: Any, report: StepReport) -> None:
        if trainer.rank == 0:
            self._write_step(trainer, figures_of(report, self._next_rate))
            self._note_rate(trainer)

    def on_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
        if trainer.rank == 0:
            self._write_evaluation(trainer, results)
            self._note_rate(trainer)

    def on_fit_end(self, trainer: Any) -> None:
        if trainer.rank == 0:
            self._output.close()

    def _open(self, trainer: Any) -> None:
        raise NotImplementedError

    def _write_step(self, trainer: Any, figures: dict[str, Any]) -> None:
        raise NotImplementedError

    def _write_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
        raise NotImplementedError


def _json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class JsonLinesLogger(_Logger):
    """Appends one JSON object per start, step and evaluation to `path`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser()

    def _open(self, trainer: Any) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._output = file = self._path.open("a+b", buffering=0)
        if file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # A killed run's last line.
                file.write(b"\n")
        self._write(trainer, "start", {})

    def _write_step(self, trainer: Any, figures: dict[str, Any]) -> None:
        self._write(trainer, "step", figures)

    def _write_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
        self._write(trainer, "evaluation", {"results": results})

    def _write(self, trainer: Any, event: str, figures: dict[str, Any]) -> None:
        head = {
            "version": LOG_VERSION,
            "event": event,
            "step": trainer.step,
            "epoch": trainer.epoch,
        }
        self._output.write(json.dumps(_json_safe(head | figures), default=str).encode() + b"\n")


class TensorBoardLogger(_Logger):
    """Writes `train/...` and `eval/...` scalars to the event folder `folder`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise ImportError("This logger needs TensorBoard: `pip install tensorboard`.") from None
        self._writer_class, self._folder = SummaryWriter, os.path.expanduser(folder)

    def _open(self, trainer: Any) -> None:
        # On resuming, hides the steps that came after the checkpoint.
        purge_step = trainer.step + 1 if trainer.step else None
        self._output = self._writer_class(self._folder, purge_step=purge_step)

    def _write_step(self, trainer: Any, figures: dict[str, Any]) -> None:
        self._write("train", figures, trainer.step)
        named = {name: value for name, value in figures["losses"].items() if name != "loss"}
        self._write("train/losses", named, trainer.step)

    def _write_evaluation(self, trainer: Any, results: dict[str, Any]) -> None:
        self._write("eval", results, trainer.step)

    def _write(self, group: str, figures: dict[str, Any], step: int) -> None:
        for name, value in figures.items():
            if isinstance(value, int | float):
                self._output.add_scalar(printable(f"{group}/{name}"), value, step)

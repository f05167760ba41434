"""`autoaccum demo`: its flags, an ordinary training script, and what it prints."""

import argparse
import contextlib
import dataclasses
import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.text import Text
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from autoaccum import Auto, History, Trainer
from autoaccum.demo.data import Data, DemoError, load_data
from autoaccum.demo.resnet import ResNet
from autoaccum.trainer.clock import Duration
from autoaccum.types import format_size

_WARM_UP = 0.2  # The share of the run in which the learning rate rises.
_WAIT_FOR_RANK_0 = 10  # Seconds.
_LARGEST_FLOAT32 = 3.4e38
_NAME_WIDTH = 15


@dataclass(frozen=True)
class Settings:
    data: str = "digits"
    download_to: str = "data"
    test_images: int | None = None
    depth: int = 20
    image_size: int = 32
    batch_size: int = 2048
    batchnorm_group: int | None = None
    duration: str | int = "1ep"
    learning_rate: float = 0.1
    seed: int = 42
    device: str = "auto"
    memory_limit: str | float | None = None
    probe: bool = True


DIGITS = Settings(image_size=16, batch_size=256, duration="8ep")
DIGITS_LIMIT = "24MiB"

# The limit suits this one job, and on a GPU the libraries' workspaces alone would exceed it.
_LIMITED = dataclasses.replace(DIGITS, device="cpu", memory_limit=DIGITS_LIMIT)
_DECIDE_THE_MEMORY = ("data", "depth", "image_size", "batch_size", "device")


def settings_for(**given: Any) -> Settings:
    """The recipe for the data, with what the user has given on top."""
    if all(given[name] == getattr(_LIMITED, name) for name in _DECIDE_THE_MEMORY if name in given):
        recipe = _LIMITED
    else:
        recipe = DIGITS if given.get("data", "digits") == "digits" else Settings()
    return dataclasses.replace(recipe, **given)


def main(arguments: Sequence[str] | None = None) -> int:
    """Trains and reports, and gives the exit status."""
    given = vars(_parser().parse_args(arguments))
    del given["command"]
    rank = int(os.environ.get("RANK", 0))
    try:
        with library_messages(shown=rank == 0):
            _train(settings_for(**given), speaks=rank == 0)
    except KeyboardInterrupt:
        if rank == 0:
            _show_error("Interrupted.")
        return 130
    except (DemoError, OSError, FloatingPointError, torch.OutOfMemoryError) as error:
        if rank:  # If rank 0 has the same error, it reports it and torchrun ends this process.
            time.sleep(_WAIT_FOR_RANK_0)
        cause = _one_line(error) if isinstance(error, DemoError) else error
        _show_error(f"Error{f' on rank {rank}' if rank else ''}: {cause}")
        return 1
    return 0


def _train(settings: Settings, speaks: bool) -> None:
    try:
        duration = Duration.parse(settings.duration, "--duration")
        if speaks and settings.data != "digits":
            print("Reading the images...", flush=True)
        data = load_data(
            settings.data, settings.image_size, settings.test_images, settings.download_to
        )
        trainer = _trainer(settings, data, duration)
    except ValueError as error:  # Before training, this is how a wrong argument is refused.
        raise DemoError(error) from error
    if speaks:
        _show_rows(_describe(settings, data, trainer))
        print(flush=True)
    started = time.monotonic()
    history = trainer.fit()
    if speaks:
        print()
        _show_rows(_summary(history, time.monotonic() - started))


def _trainer(settings: Settings, data: Data, duration: Duration) -> Trainer:
    torch.manual_seed(settings.seed)
    model = ResNet(settings.depth, data.classes, channels=len(data.train[0][0]))
    loader = DataLoader(data.train, settings.batch_size, shuffle=True)
    optimizer = torch.optim.SGD(
        model.parameters(), settings.learning_rate, momentum=0.9, weight_decay=5e-4
    )
    steps = math.ceil(duration.steps(len(loader)) or 1)
    return Trainer(
        model=model,
        train_dataloader=loader,
        eval_dataloader=DataLoader(data.test, settings.batch_size) if len(data.test) else None,
        optimizers=optimizer,
        schedulers=LambdaLR(optimizer, lambda step: _rise_and_fall((step + 0.5) / steps)),
        max_duration=settings.duration,
        eval_interval=settings.duration,
        metrics={"accuracy": _accuracy},
        grad_accum=Auto(probe=settings.probe),
        device=settings.device,
        memory_limit=settings.memory_limit,
        batchnorm_group=settings.batchnorm_group,
    )


def _rise_and_fall(done: float) -> float:
    return max(0.0, min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP)))


def _accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float().mean()


def _describe(settings: Settings, data: Data, trainer: Trainer) -> dict[str, str]:
    size, group, limit = settings.image_size, settings.batchnorm_group, settings.memory_limit
    images = f"{len(data.train):,} to train on, {len(data.test):,} to test"
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    return {
        "Data": "\n".join(map(_one_line, [f"{data.name}: {images}", *data.notes])),
        "Model": f"ResNet-{settings.depth}, {data.classes} classes, {size}x{size} pixels",
        "Batch": f"{settings.batch_size}" + (f", BatchNorm in groups of {group}" if group else ""),
        "Device": f"{trainer.device}"
        + (f", {ranks} ranks" if ranks > 1 else "")
        + (f", memory limit {limit}" if limit else ", no memory limit"),
    }


# What it prints around the Trainer's own display.


def _one_line(text: object) -> str:
    """For text with file names, which may hold any control character."""
    return "".join(c if c.isprintable() else "?" for c in str(text))


def _plain(text: str, style: str = "") -> Text:
    """Without markup."""
    return Text("\n".join(map(_one_line, text.split("\n"))), style)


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


def _show_error(message: str) -> None:
    Console(stderr=True).print(_plain(message, "red"), soft_wrap=True)


def _show_rows(rows: Mapping[str, str]) -> None:
    console = Console()
    for name, value in rows.items():
        indented = value.replace("\n", "\n" + " " * _NAME_WIDTH)
        line = Text.assemble((name.ljust(_NAME_WIDTH), "bold"), _plain(indented))
        console.print(line, soft_wrap=True)


def _summary(history: History, seconds: float) -> dict[str, str]:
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


# Flags.


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        if int(text) >= 2**63:
            raise argparse.ArgumentTypeError(f"{text} is too large")
        return int(text)

    return parse


def _group(text: str) -> int | None:
    return None if text == "batch" else _at_least(0)(text) or None


def _learning_rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = 0.0
    if rate > _LARGEST_FLOAT32:
        raise argparse.ArgumentTypeError(
            f"{text!r} is too large for float32 weights; give a rate such as 0.05"
        )
    if rate > 0:
        return rate
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number, such as 0.05")


def _duration(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _memory_limit(text: str) -> float | str | None:
    if text.lower() == "none":
        return None
    try:
        number = float(text)
    except ValueError:
        return text
    # A bare 512 is hardly meant as bytes. As text, it is refused with a list of the forms.
    return number if number <= 1 or number >= 2**20 else text


def _default(name: str) -> str:
    usual, digits = getattr(Settings(), name), getattr(DIGITS, name)
    return f"(default: {usual})" if usual == digits else f"(default: {usual}; digits: {digits})"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="autoaccum", description="PyTorch training that fits in whatever memory there is."
    )
    demo = parser.add_subparsers(dest="command", required=True).add_parser(
        "demo",
        help="train a ResNet on a batch that does not fit in memory",
        description="Trains a ResNet in as many micro-batches as the memory needs. With no flags "
        f"it learns handwritten digits on the CPU under a limit of {DIGITS_LIMIT}. Other data, or "
        "another depth, image size, batch size or device, has no limit unless you give one.",
        argument_default=argparse.SUPPRESS,
    )
    flags: list[tuple[str, str, Callable[[str], object], str]] = [
        ("data", "DATA", str, '"digits", "cifar10", or a folder with a folder of images per class'),
        ("download_to", "FOLDER", str, "where CIFAR-10 is kept"),
        ("depth", "N", _at_least(8), "the ResNet's layers: 20, 32, 44, 56 or another 6n + 2"),
        ("image_size", "PIXELS", _at_least(8), "the side that images are resized to"),
        ("batch_size", "N", _at_least(1), "images per optimizer step, on all devices together"),
        ("duration", "LENGTH", _duration, 'epochs, as "3ep", or optimizer steps, as "50ba"'),
        ("learning_rate", "RATE", _learning_rate, "the highest rate of the schedule"),
        ("seed", "N", _at_least(0), "for the weights and the order of the images"),
        ("device", "DEVICE", str, '"auto", "gpu", "cpu", "mps" or "cuda:1"'),
    ]
    for name, metavar, kind, text in flags:
        flag = f"--{name.replace('_', '-')}"
        demo.add_argument(flag, metavar=metavar, type=kind, help=f"{text} {_default(name)}")
    demo.add_argument(
        "--batchnorm-group",
        metavar="N",
        type=_group,
        help='images normalised together, which is faster to split (default: "batch", all of them)',
    )
    demo.add_argument(
        "--memory-limit",
        metavar="SIZE",
        type=_memory_limit,
        help='such as "512MiB" or "6GB", a fraction of the device such as 0.5, or "none"',
    )
    demo.add_argument(
        "--no-probe",
        dest="probe",
        action="store_false",
        help="start with the whole batch, and double the split each time memory runs out",
    )
    demo.add_argument(
        "--test-images",
        metavar="N",
        type=_at_least(0),
        help="evaluate on at most this many test images; 0 skips evaluation (default: all)",
    )
    return parser

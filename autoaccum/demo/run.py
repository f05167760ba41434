"""The demo run: an ordinary training script that never mentions micro-batches."""

import math
import os
import time

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from autoaccum import Auto, Trainer
from autoaccum.demo import screen
from autoaccum.demo.data import Data, load_data
from autoaccum.demo.resnet import ResNet
from autoaccum.demo.settings import DemoError, Settings
from autoaccum.trainer.clock import Duration

_WARM_UP = 0.2  # The share of the run in which the learning rate rises.
_WAIT_FOR_RANK_0 = 10  # Seconds.


def run(settings: Settings) -> int:
    """Trains and reports, and gives the exit status."""
    rank = int(os.environ.get("RANK", 0))
    try:
        with screen.library_messages(shown=rank == 0):
            _train(settings, speaks=rank == 0)
    except KeyboardInterrupt:
        if rank == 0:
            screen.show_error("Interrupted.")
        return 130
    except (DemoError, OSError, torch.OutOfMemoryError) as error:
        if rank:  # If rank 0 has the same error, it reports it and torchrun ends this process.
            time.sleep(_WAIT_FOR_RANK_0)
        cause = screen.one_line(error) if isinstance(error, DemoError) else error
        screen.show_error(f"Error{f' on rank {rank}' if rank else ''}: {cause}")
        return 1
    return 0


def _train(settings: Settings, speaks: bool) -> None:
    try:
        duration = Duration.parse(settings.duration, "--duration")
        if speaks and settings.data != "digits":
            print("Reading the images...", flush=True)
        data = load_data(settings)
        trainer = _trainer(settings, data, duration)
    except ValueError as error:  # Before training, this is how a wrong argument is refused.
        raise DemoError(error) from error
    if speaks:
        screen.show_rows(_describe(settings, data, trainer))
        print(flush=True)
    started = time.monotonic()
    history = trainer.fit()
    if speaks:
        print()
        screen.show_rows(screen.summary(history, time.monotonic() - started))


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
        # Without groups, BatchNorm would make the result depend on the split.
        batchnorm_group=settings.batchnorm_group or None,
    )


def _rise_and_fall(done: float) -> float:
    return max(0.0, min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP)))


def _accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float().mean()


def _describe(settings: Settings, data: Data, trainer: Trainer) -> dict[str, str]:
    size, group, limit = settings.image_size, settings.batchnorm_group, settings.memory_limit
    images = f"{len(data.train):,} to train on, {len(data.test):,} to test"
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    grouping = "over all of it" if group == "batch" else f"in groups of {group}"
    return {
        "Data": "\n".join(map(screen.one_line, [f"{data.name}: {images}", *data.notes])),
        "Model": f"ResNet-{settings.depth}, {data.classes} classes, {size}x{size} pixels",
        "Batch": f"{settings.batch_size}" + (f", BatchNorm {grouping}" if group else ""),
        "Device": f"{trainer.device}"
        + (f", {ranks} ranks" if ranks > 1 else "")
        + (f", memory limit {limit}" if limit else ", no memory limit"),
    }

"""The Trainer: checks its arguments and puts a run's parts together. The loop is in loop.py."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autoaccum.accumulator import Accumulator
from autoaccum.arguments import as_list
from autoaccum.model.default_loss import ComputeLoss
from autoaccum.planning.setting import Auto
from autoaccum.training import arguments, launch
from autoaccum.training.checkpoint.checkpoints import Checkpoints
from autoaccum.training.data.feed import Feed
from autoaccum.training.duration import Clock, Duration
from autoaccum.training.evaluator import Evaluator, Loaders
from autoaccum.training.loop import Loop
from autoaccum.training.reporting.callbacks import Callback, as_callback, reads_steps
from autoaccum.training.reporting.divergence import DivergenceAlarm
from autoaccum.training.reporting.history import History
from autoaccum.training.reporting.progress import Progress
from autoaccum.training.reporting.schedules import alarms_for
from autoaccum.training.run import Run
from autoaccum.training.saver import Saver
from autoaccum.training.update import Update


class Trainer:
    """Trains any module with one optimizer step per batch, whatever the memory.

    Args:
        eval_dataloader: A loader, or a dict of them, which gives results such as "near/loss".
        max_duration: "3ep", "500ba" (optimizer steps), or an int of epochs.
        grad_accum: "auto", `Auto(...)`, or a fixed number of micro-batches per batch.
        device: "auto", "gpu", "cpu", "mps", "cuda:1" or a `torch.device`.
        precision: "fp32", "bf16" or "fp16".
        batches_per_step: How many loader batches make one optimizer step, or "all".
        scheduler_interval: Whether schedulers advance per "step" or per "epoch". By default per
            step, with a warning for one that seems to count epochs.
        eval_interval: A duration such as "1ep", "0.1ep" or "200ba".
        metrics: Names for torchmetrics objects, or for functions of (outputs, targets).
        callbacks: `Callback` objects, or functions of each finished step's StepReport.
        share_batches: Under `torchrun`, whether every rank's loader gives the same batches, which
            are then shared out. By default the ranks compare their first batches.
        options: The Accumulator's: `criterion`, `memory_limit`, `reduction`, `split_batch`,
            `batchnorm_group` and `scaler`.
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataloader: Iterable[Any],
        *,
        optimizers: Optimizer | Iterable[Optimizer],
        eval_dataloader: Loaders | None = None,
        schedulers: Any = None,
        max_duration: str | int = "1ep",
        compute_loss: ComputeLoss | None = None,
        grad_accum: int | str | Auto = "auto",
        device: str | torch.device = "auto",
        precision: str = "fp32",
        clip_grad_norm: float | None = None,
        batches_per_step: int | str = 1,
        scheduler_interval: str | None = None,
        eval_interval: str | int = "1ep",
        metrics: Any = None,
        callbacks: Any = None,
        checkpoints: Checkpoints | None = None,
        progress: bool = True,
        share_batches: bool | None = None,
        **options: Any,
    ) -> None:
        duration = Duration.parse(max_duration, "max_duration")
        eval_every = Duration.parse(eval_interval, "eval_interval")
        callbacks = [as_callback(callback) for callback in as_list(callbacks)]
        arguments.check_options(options, Trainer, Accumulator)
        self.model = model
        self.optimizers = arguments.checked_optimizers(as_list(optimizers), model)
        self.device = launch.choose_device(device, model)
        if precision == "fp16" and options.get("scaler") is None:
            options["scaler"] = torch.amp.GradScaler(self.device.type)
        update = Update(
            self.optimizers,
            arguments.checked_schedulers(as_list(schedulers), self.optimizers),
            "step" if scheduler_interval is None else scheduler_interval,
            clip_grad_norm,
            options.get("scaler"),
        )
        if isinstance(options.get("criterion"), nn.Module):
            options["criterion"].to(self.device)
        accumulator = Accumulator(
            launch.place(model, self.device, self.optimizers),
            compute_loss,
            grad_accum=grad_accum,
            precision=precision,
            optimizers=self.optimizers,
            **options,
        )
        self.rank = accumulator.strategy.rank
        with accumulator.strategy.sharing_errors():
            feed = Feed(
                train_dataloader, "train_dataloader", accumulator, share_batches, batches_per_step
            )
            evaluator = Evaluator(accumulator, eval_dataloader, metrics, share_batches)
        clock = Clock(duration, feed.epoch_steps)
        run = Run(model, accumulator, update, feed, clock, callbacks)
        saver = None if checkpoints is None else Saver(checkpoints, run)
        arguments.check_rereading(feed, duration, evaluator, eval_every)
        may_be_named = arguments.may_name_losses(compute_loss, options.get("criterion"))
        watches = arguments.checked_watches(run, evaluator, saver, may_be_named)
        listeners: list[Callback] = list(callbacks)
        if progress and self.rank == 0:
            listeners.append(Progress(clock))
        # On all ranks or none, since a sharded gradient's norm takes them all.
        update.measures = accumulator.strategy.any(any(map(reads_steps, listeners)))
        if self.rank == 0:
            listeners.append(DivergenceAlarm(lambda: run.record))
        if scheduler_interval is None:
            listeners += alarms_for(update.schedulers, clock, feed.epoch_steps)
        self._run, self._evaluator = run, evaluator
        self._loop = Loop(run, evaluator, eval_every, saver, listeners, watches)

    @property
    def step(self) -> int:
        """How many optimizer steps have finished."""
        return self._run.clock.step

    @property
    def epoch(self) -> int:
        """How many epochs have finished."""
        return self._run.clock.epoch

    @property
    def history(self) -> History:
        """The steps and evaluations so far, also while `fit` runs or after it has raised."""
        return History(self._run.record)

    def fit(self, resume: bool = False) -> History:
        """Trains for `max_duration`; with `resume`, for what the newest checkpoint has left."""
        self._loop.fit(self, resume)
        return self.history

    def stop(self) -> None:
        """Ends `fit` after the current step, on every rank."""
        self._loop.stopping = True

    def evaluate(self, dataloader: Loaders | None = None) -> dict[str, Any]:
        """The losses and the metrics over all of `dataloader`, or else of `eval_dataloader`."""
        return self._evaluator.evaluate(dataloader)

    def predict(self, dataloader: Iterable[Any], function: Callable[..., Any] | None = None) -> Any:
        """The model's outputs, or `function(model, batch)`'s, joined in order on the CPU."""
        return self._run.accumulator.predict_all(dataloader, function)

"""The Trainer: epochs, evaluation, checkpoints and callbacks around an Accumulator."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autoaccum.accumulator import Accumulator
from autoaccum.memory.planner import Auto
from autoaccum.step.objective import ComputeLoss
from autoaccum.step.snapshot import RandomState
from autoaccum.step.workspace import as_list
from autoaccum.training import launch, state
from autoaccum.training.callbacks import as_callback
from autoaccum.training.checkpoints import Checkpoints
from autoaccum.training.duration import Duration, Position
from autoaccum.training.feed import Feed, require_batches
from autoaccum.training.history import History
from autoaccum.training.interrupts import Interrupts
from autoaccum.training.metrics import Metrics
from autoaccum.training.progress import Progress
from autoaccum.training.storage import storable
from autoaccum.training.update import Update, checked_optimizers

logger = logging.getLogger("autoaccum")


class Trainer:
    """Trains any module with one optimizer step per batch, whatever the memory.

    Args:
        max_duration: "3ep", "500ba" (optimizer steps), or an int of epochs.
        grad_accum: "auto", `Auto(...)`, or a fixed number of micro-batches per batch.
        device: "auto", "gpu", "cpu", "mps", "cuda:1" or a `torch.device`.
        precision: "fp32", "bf16" or "fp16".
        batches_per_step: How many loader batches make one optimizer step, or "all".
        scheduler_interval: Whether schedulers advance per "step" or per "epoch".
        eval_interval: A duration such as "1ep", "0.1ep" or "200ba".
        metrics: Names for torchmetrics objects, or for functions of (outputs, targets).
        callbacks: `Callback` objects, or functions of each finished step's StepReport.
        share_batches: Under `torchrun`, whether every rank's loader gives the same batches, which
            are then shared out. By default the ranks compare their first batches.
        options: The Accumulator's: `criterion`, `memory_limit`, `reduction`, `split_batch`,
            `batchnorm_group` and `scaler`.
    """

    _best_score: float

    def __init__(
        self,
        model: nn.Module,
        train_dataloader: Iterable[Any],
        *,
        optimizers: Optimizer | Iterable[Optimizer],
        eval_dataloader: Iterable[Any] | None = None,
        schedulers: Any = None,
        max_duration: str | int = "1ep",
        compute_loss: ComputeLoss | None = None,
        grad_accum: int | str | Auto = "auto",
        device: str | torch.device = "auto",
        precision: str = "fp32",
        clip_grad_norm: float | None = None,
        batches_per_step: int | str = 1,
        scheduler_interval: str = "step",
        eval_interval: str | int = "1ep",
        metrics: Any = None,
        callbacks: Any = None,
        checkpoints: Checkpoints | None = None,
        progress: bool = True,
        share_batches: bool | None = None,
        **options: Any,
    ) -> None:
        self._max_duration = Duration.parse(max_duration, "max_duration")
        self._eval_interval = Duration.parse(eval_interval, "eval_interval")
        self._callbacks = [as_callback(callback) for callback in as_list(callbacks)]
        self._checkpoints = checkpoints
        self.model = model
        self.optimizers = checked_optimizers(as_list(optimizers), model)
        self.device = launch.choose_device(device, model)
        if precision == "fp16" and options.get("scaler") is None:
            options["scaler"] = torch.amp.GradScaler(self.device.type)
        self._update = Update(
            self.optimizers,
            as_list(schedulers),
            scheduler_interval,
            clip_grad_norm,
            options.get("scaler"),
        )
        if isinstance(options.get("criterion"), nn.Module):
            options["criterion"].to(self.device)
        self._accumulator = Accumulator(
            launch.place(model, self.device, self.optimizers),
            compute_loss,
            grad_accum=grad_accum,
            precision=precision,
            optimizers=self.optimizers,
            **options,
        )
        self._space = self._accumulator._space
        self._peers = self._space.peers
        self.rank = self._peers.rank
        self._share_batches = share_batches
        with self._peers.sharing_errors():
            self._feed = self._feed_of(train_dataloader, "train_dataloader", batches_per_step)
            self._eval_feed = None
            if eval_dataloader is not None:
                self._eval_feed = self._feed_of(eval_dataloader, "eval_dataloader")
        self._metrics = Metrics(metrics, self.device, self._peers)
        self._check_together(eval_dataloader)
        self._total_steps = self._max_duration.steps(self._feed.epoch_steps)
        self._displays = [Progress()] if progress and self.rank == 0 else []
        self._start_afresh()

    @property
    def step(self) -> int:
        """How many optimizer steps have finished."""
        return self._position.step

    @property
    def epoch(self) -> int:
        """How many epochs have finished."""
        return self._position.epoch

    def fit(self, resume: bool = False) -> History:
        """Trains for `max_duration`; with `resume`, for what the newest checkpoint has left."""
        self._interrupts = Interrupts()
        with self._peers.sharing_errors(), contextlib.ExitStack() as cleanup:
            self._begin(resume)
            cleanup.enter_context(self._interrupts)
            for callback in (*self._callbacks, *self._displays):
                callback.on_fit_start(self)
                cleanup.callback(callback.on_fit_end, self)
            while not self._is_over():
                self._train_epoch()
            if not self._interrupts.signal:
                self._finished = True
                self._evaluate_in_fit(scheduled=False)
            self._save()
            self._peers.vote()  # So that a failure in the last step reaches every rank.
        if self._interrupts.signal:
            self._interrupts.leave()
        return self.history

    def stop(self) -> None:
        """Ends `fit` after the current step, on every rank."""
        self._stopping = True

    def evaluate(self, dataloader: Iterable[Any] | None = None) -> dict[str, Any]:
        """The loss and the metrics over all of `dataloader`, or else of `eval_dataloader`."""
        with self._peers.sharing_errors():
            feed = (
                self._eval_feed if dataloader is None else self._feed_of(dataloader, "dataloader")
            )
            if feed is None:
                raise ValueError(
                    "There is nothing to evaluate. Pass a loader, or `eval_dataloader=`."
                )
            chance = RandomState(self._space.devices)  # Evaluating must not change the training.
            try:
                self._metrics.reset()
                on_outputs = self._metrics.update if self._metrics.by_name else None
                report = self._accumulator.evaluate(feed.batches(), on_outputs)
                return {"loss": float(report.loss)} | self._metrics.compute()
            finally:
                chance.restore()

    def predict(self, dataloader: Iterable[Any], function: Callable[..., Any] | None = None) -> Any:
        """The model's outputs, or `function(model, batch)`'s, joined in order on the CPU."""
        return self._accumulator.predict(dataloader, function)

    def _train_epoch(self) -> None:
        position, epoch_steps = self._position, self._feed.epoch_steps
        for batches in self._feed.steps(position.epoch, skip=position.epoch_step):
            self._train_step(batches)
            if self._eval_interval.due_after_step(position.step, epoch_steps):
                self._evaluate_in_fit()
            if self._checkpoints and self._checkpoints._every.due_after_step(
                position.step, epoch_steps
            ):
                self._save()
            # After an epoch's last step, the epoch is finished off first.
            if self._is_over() and (position.epoch_step != epoch_steps or self._interrupts.signal):
                return
        if not position.epoch_step:
            raise ValueError(
                f"`train_dataloader` gave no batches in epoch {position.epoch + 1}. If it is a "
                "generator, which can be read only once, use a list or a DataLoader."
            )
        self._end_epoch()

    def _train_step(self, batches: Iterable[Any]) -> None:
        self._update.zero_grad(self._space.parameters)
        report = self._accumulator.backward_all(batches)
        with self._space.limited():
            self._update.apply()
        self._position.step += 1
        self._position.epoch_step += 1
        self.history._add(report)
        for callback in self._callbacks:
            callback.on_step(self, report)
        for display in self._displays:
            display.on_step(self, report)

    def _end_epoch(self) -> None:
        position = self._position
        self._update.end_epoch()
        if self._update.plateaus and self._eval_feed is None:
            steps = self.history.steps[-position.epoch_step :]
            total = sum(float(step.loss) * step.samples for step in steps)
            self._update.observe({"loss": total / sum(step.samples for step in steps)})
        position.epoch += 1
        position.epoch_step = 0
        if self._eval_interval.due_after_epoch(position.epoch):
            self._evaluate_in_fit()
        for callback in self._callbacks:
            callback.on_epoch_end(self)
        if self._checkpoints and self._checkpoints._every.due_after_epoch(position.epoch):
            self._save()

    def _evaluate_in_fit(self, scheduled: bool = True) -> None:
        if self._eval_feed is None or (not scheduled and self.step in self.history.evaluations):
            return
        self._update.zero_grad(self._space.parameters)  # Leaves their memory to the evaluation.
        results = self.history.evaluations[self.step] = self.evaluate()
        if scheduled:
            self._update.observe(results)
        for callback in (*self._callbacks, *self._displays):
            callback.on_evaluation(self, results)
        if self._checkpoints and self._checkpoints._watch:
            score = self._checkpoints._watch.score(results, self._metrics)
            if self._peers.vote(score < self._best_score)[0]:
                self._best_score = score
                self._checkpoints._save_best(self._state_dict(), self._peers)

    def _is_over(self) -> bool:
        stopping, signal = self._peers.vote(self._stopping, self._interrupts.signal)
        if signal:
            self._interrupts.signal = signal
        return bool(stopping or signal) or self._fraction_done() == 1

    def _fraction_done(self) -> float | None:
        duration, total = self._max_duration, self._total_steps
        if self._finished or (duration.whole_epochs and self.epoch >= duration.amount):
            return 1.0
        if total is None:
            return self.epoch / int(duration.amount) or None
        # A loader's length is only a promise: whole epochs end when it does.
        return min(self.step / total, 0.999 if duration.whole_epochs else 1.0)

    def _feed_of(self, loader: Any, argument: str, batches_per_step: int | str = 1) -> Feed:
        require_batches(loader, argument, alone=self._peers.size == 1)
        return Feed(loader, self._space, self._share_batches, batches_per_step)

    def _check_together(self, eval_dataloader: Any) -> None:
        """Checks the arguments that depend on each other."""
        checkpoints, evaluates = self._checkpoints, eval_dataloader is not None
        if checkpoints is not None and not isinstance(checkpoints, Checkpoints):
            raise TypeError(f"`checkpoints` must be `Checkpoints(folder)`, not {checkpoints!r}.")
        for duration in (
            self._max_duration,
            self._eval_interval,
            checkpoints and checkpoints._every,
        ):
            if duration:
                duration.require_length(self._feed.epoch_steps)
        if checkpoints and checkpoints._watch:
            self._metrics.require(checkpoints._watch, evaluates, "`Checkpoints(best=...)`")
        maximising = any(scheduler.mode == "max" for scheduler in self._update.plateaus)
        if maximising and not (evaluates and self._metrics.by_name):
            raise ValueError(
                'ReduceLROnPlateau(mode="max") follows the first metric. Pass `eval_dataloader=` '
                'and `metrics=`, or use mode="min" to follow the loss.'
            )

    def _start_afresh(self) -> None:
        self.history = History()
        self._position = Position()
        self._best_score = math.inf
        self._stopping = self._finished = False
        self._saved: tuple[int, ...] | None = None

    def _begin(self, resume: bool) -> None:
        if resume and self._checkpoints is None:
            raise ValueError(
                "`resume=True` needs `checkpoints=Checkpoints(folder)` on the Trainer."
            )
        saved = self._checkpoints._open(resume, self._peers) if self._checkpoints else None
        if self._update.torn and saved is None:
            raise RuntimeError(
                "An optimizer step failed halfway, so the model may be half updated. Resume from a "
                "checkpoint, or build the model and its optimizers again."
            )
        self._start_afresh()
        self._update.torn = False
        if not self.model.training:  # Otherwise layers that the user has frozen stay frozen.
            self.model.train()
        if self.rank:  # With one seed, every rank would draw the same dropout masks and noise.
            torch.manual_seed(int(torch.randint(2**62, ())) + self.rank)
        if saved:
            self._load_state_dict(saved)
            logger.info("Resuming at step %d", self.step)
        elif self._checkpoints:  # What cannot be saved should fail now.
            storable(state.collect(self.model, self._update))

    def _save(self) -> None:
        moment = (self.step, self.epoch, len(self.history.evaluations))
        if self._checkpoints and moment != self._saved:
            self._checkpoints._save(self._state_dict(), self.step, self._peers)
            self._saved = moment

    def _state_dict(self) -> dict[str, Any]:
        own = {
            "random": RandomState(self._space.devices).state,
            "device": self.device.type,
            "feed": self._feed.state_dict(),
            "accumulator": self._accumulator.state_dict(),
            "callbacks": [(type(c).__name__, c.state_dict()) for c in self._callbacks],
        }
        return state.collect(self.model, self._update) | {
            "position": dataclasses.asdict(self._position),
            "history": self.history._state_dict(),
            "best_score": self._best_score,
            "ranks": self._peers.gather(storable(own)),
        }

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        state.restore(self.model, self._update, saved)
        self._position = Position(**saved["position"])
        self.history._load_state_dict(saved["history"])
        self._best_score = saved["best_score"]
        self._saved = (self.step, self.epoch, len(self.history.evaluations))
        own = saved["ranks"][self.rank % len(saved["ranks"])]
        self._accumulator.load_state_dict(own["accumulator"])
        self._feed.load_state_dict(own["feed"])
        devices = self._space.devices if own["device"] == self.device.type else ()
        RandomState.of(own["random"], devices).restore()
        unclaimed = list(own["callbacks"])
        for callback in self._callbacks:
            for entry in [entry for entry in unclaimed if entry[0] == type(callback).__name__][:1]:
                callback.load_state_dict(entry[1])
                unclaimed = [other for other in unclaimed if other is not entry]

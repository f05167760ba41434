"""The Trainer: its arguments, its loop, and the state that a checkpoint holds."""

import contextlib
import dataclasses
import difflib
import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autoaccum._torch import eval_mode
from autoaccum.accumulator import Accumulator
from autoaccum.batch.containers import on_host
from autoaccum.loss.objective import ComputeLoss
from autoaccum.rollback.rng import RNGState
from autoaccum.trainer import checkpoints as saving
from autoaccum.trainer.callbacks import Callback, EarlyStopping, Progress, as_callback, may_stop
from autoaccum.trainer.checkpoints import Checkpoints, Saver
from autoaccum.trainer.clock import Clock, Duration, Interrupts, Interval, was_interrupted
from autoaccum.trainer.data import DataIterator
from autoaccum.trainer.evaluation import Evaluator, Loaders, MetricNeedsTensors
from autoaccum.trainer.history import History
from autoaccum.trainer.sharding import choose_device, place
from autoaccum.trainer.storage import storable
from autoaccum.trainer.update import Update, check_schedulers
from autoaccum.types import Auto, StepReport, as_list

logger = logging.getLogger("autoaccum")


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
            step, and one whose settings seem to count epochs is refused.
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
        self._callbacks = [as_callback(callback) for callback in as_list(callbacks)]
        _require_known(options)
        self.model, self.optimizers = model, as_list(optimizers)
        self._update = update = Update(
            model, self.optimizers, as_list(schedulers), scheduler_interval, clip_grad_norm
        )
        self.device = choose_device(device, model)
        if precision == "fp16" and options.get("scaler") is None:
            options["scaler"] = torch.amp.GradScaler(self.device.type)
        update.scaler, criterion = options.get("scaler"), options.get("criterion")
        if isinstance(criterion, nn.Module):
            criterion.to(self.device)
        self._accumulator = accumulator = Accumulator(
            place(model, self.device, self.optimizers),
            compute_loss,
            grad_accum=grad_accum,
            precision=precision,
            optimizers=self.optimizers,
            **options,
        )
        self._strategy = strategy = accumulator.strategy
        self.rank = strategy.rank
        with strategy.sharing_errors():
            self._data = data = DataIterator(
                train_dataloader, "train_dataloader", accumulator, share_batches, batches_per_step
            )
            self._evaluator = Evaluator(accumulator, eval_dataloader, metrics, share_batches)
        self._clock = Clock(duration, data.epoch_steps)
        self._eval_interval = Interval(eval_every, data.epoch_steps)
        self._saver = None
        if checkpoints is not None:
            self._saver = Saver(checkpoints, strategy, data.epoch_steps)
            data.keep_place()
        self._require_rereading(duration, eval_every)
        is_torchs = criterion is None or getattr(criterion, "__module__", "").startswith("torch.nn")
        self._resolve_watches(may_be_named=compute_loss is not None or not is_torchs)

        # The user's callbacks, whose states are saved, and then our own.
        self._listeners = list(self._callbacks)
        if progress and self.rank == 0:
            self._listeners.append(Progress(self._clock))
        # On all ranks or none, since the norm of a sharded gradient is a collective.
        update.measures = strategy.any(any(map(_has_on_step, self._listeners)))
        if scheduler_interval is None:
            self._listeners += check_schedulers(update.schedulers, self._clock, data.epoch_steps)
        self._step_listeners = list(filter(_has_on_step, self._listeners))
        # Only a user's `on_step` can call `stop()`, which the ranks must then vote on at once.
        self._votes_each_step = strategy.any(any(map(may_stop, self._callbacks)))
        self._interrupts = Interrupts()
        self._stopping = False
        self._signal = 0  # As of the latest vote, since all ranks must take the same path.
        self.history = History()

    @property
    def step(self) -> int:
        """How many optimizer steps have finished."""
        return self._clock.step

    @property
    def epoch(self) -> int:
        """How many epochs have finished."""
        return self._clock.epoch

    def fit(self, resume: bool = False) -> History:
        """Trains for `max_duration`; with `resume`, for what the newest checkpoint has left."""
        strategy, interrupts = self._strategy, self._interrupts
        with strategy.sharing_errors(), contextlib.ExitStack() as cleanup:
            saved = None
            if self._saver:
                cleanup.enter_context(self._saver.claim())
                saved = self._saver.read(resume)
            elif resume:
                raise ValueError(
                    "`resume=True` needs `checkpoints=Checkpoints(folder)` on the Trainer."
                )
            rng_states = strategy.gather(torch.get_rng_state().numpy().tobytes())
            self._begin(saved)
            cleanup.enter_context(interrupts)
            strategy.notices = lambda: (self._stopping, interrupts.signal)
            cleanup.callback(setattr, strategy, "notices", None)
            cleanup.callback(lambda: self._accumulator.budget.memory.restore_settings())
            cleanup.callback(self.history.fetch_if_possible)
            self._start_listeners(cleanup, saved)
            try:
                with strategy.sharing_errors():
                    self._train()
            except Exception as error:
                if not was_interrupted(error):
                    raise
                self._data.roll_back(self.epoch, self._clock.epoch_step)
            self._require_finite()
            self._save()
            # Ranks that came with one seed leave with one, for the rest of the user's script.
            if len(rng_states) > 1 and len(set(rng_states)) == 1:
                torch.manual_seed(strategy.gather(int(torch.randint(2**62, ())))[0])
            self._is_over()  # A failure or a signal in the last step must reach every rank too.
        if signal := self._signal or interrupts.signal:
            interrupts.deliver(signal)
        return self.history

    def stop(self) -> None:
        """Ends `fit` after the current step, on every rank."""
        self._stopping = True

    def evaluate(self, dataloader: Loaders | None = None) -> dict[str, Any]:
        """The losses and the metrics over all of `dataloader`, or else of `eval_dataloader`."""
        return self._evaluator.evaluate(dataloader)

    def predict(self, dataloader: Iterable[Any], function: Callable[..., Any] | None = None) -> Any:
        """The model's outputs, or `function(model, batch)`'s, joined in order on the CPU."""
        return self._accumulator.predict_all(dataloader, function)

    # Mistakes that would otherwise show only after hours of training.

    def _require_rereading(self, duration: Duration, eval_every: Duration) -> None:
        if duration.in_epochs and duration.amount > 1:
            self._data.require_rereading()
        # An epoch of unknown length counts as one step, which compares with other epochs only.
        epoch_steps = self._data.epoch_steps
        comparable = epoch_steps or duration.in_epochs == eval_every.in_epochs
        total, interval = (d.steps(epoch_steps or 1) or 0 for d in (duration, eval_every))
        if comparable and total > interval:
            for data in self._evaluator.data.values():
                data.require_rereading()

    def _resolve_watches(self, may_be_named: bool) -> None:
        """Whatever follows an evaluation result must be able to find it."""
        metrics, prefixes = self._evaluator.metrics.by_name, list(self._evaluator.data)
        users = {c.watch: "EarlyStopping" for c in self._callbacks if isinstance(c, EarlyStopping)}
        if self._saver and self._saver.watch:
            users[self._saver.watch] = "`Checkpoints(best=...)`"
        for watch, user in users.items():
            watch.resolve(metrics, prefixes, may_be_named, user)
        self._unconfirmed = [watch for watch in users if watch.named_loss is not None]
        if any(s.mode == "max" for s in self._update.plateaus) and not (prefixes and metrics):
            raise ValueError(
                'ReduceLROnPlateau(mode="max") follows the first metric. Pass `eval_dataloader=` '
                'and `metrics=`, or use mode="min" to follow the loss.'
            )

    def _confirm_watches(self, report: StepReport) -> None:
        """After the first step, raises if a watched name is none of the named losses."""
        missing = [watch for watch in self._unconfirmed if watch.named_loss not in report.losses]
        # The loss may give that name in eval mode only, so an evaluation decides.
        if self._strategy.any(missing) and not self._strategy.any(self._evaluator.is_one_shot):
            results = self._evaluate()
            for watch in missing:
                watch.score(results)
        self._unconfirmed = []

    # The loop.

    def _begin(self, saved: dict[str, Any] | None) -> None:
        """Goes on from a checkpoint, or else counts from zero with the weights as they are."""
        self._update.begin(resuming=saved is not None)
        self._stopping, self.history = False, History(warns=self.rank == 0)
        self._clock.reset()
        if saved:
            self._load_state_dict(saved)
            logger.info("Resuming at step %d", self.step)
        self._update.half_done = False
        self._saved_at = self._position()
        # With one seed, every rank would draw the same dropout masks and noise.
        if self.rank >= (len(saved["ranks"]) if saved else 1):
            torch.manual_seed(int(torch.randint(2**62, ())) + self.rank)

    def _start_listeners(self, cleanup: contextlib.ExitStack, saved: dict[str, Any] | None) -> None:
        rng = RNGState(self._accumulator.budget.devices)
        if not self.model.training:  # Otherwise layers that the user has frozen stay frozen.
            cleanup.enter_context(eval_mode(self.model))  # Puts each layer's mode back at the end.
            self.model.train()
        for listener in self._listeners:
            listener.on_fit_start(self)
            cleanup.callback(listener.on_fit_end, self)
        if saved:  # Only now, since an `on_fit_start` may freeze what a later step has unfrozen.
            saving.load_flags(self.model, self._update, saved)
        if self.step:  # In an unbroken run, `on_fit_start` would draw no random numbers here.
            rng.restore()
        if self._saver:  # Raises now, not after an epoch, if some state cannot be saved.
            storable(self._state_dict())

    def _train(self) -> None:
        if self._clock.epoch_step and self._eval_interval.ends_with_step(self.step):
            self._publish(self._evaluate_once())  # In case a signal cut that evaluation short.
        while not self._must_leave(over := self._is_over()):
            self._train_epoch(over)
        if not self._signal:
            self._publish(self._evaluate_once(), scheduled=False)
            self._clock.finished = True

    def _train_epoch(self, over: bool) -> None:
        clock, data, saver = self._clock, self._data, self._saver
        for batches in data.steps(clock.epoch, clock.epoch_step, self._interrupts):
            # If the run is over, any batches are from a loader that is longer than it claims.
            if over or self._has_ended(batches):
                break
            if not self._train_step(data.no_batches() if batches is None else batches):
                break
            evaluates = self._evaluator.data and self._eval_interval.ends_with_step(clock.step)
            if evaluates:
                self._publish(self._evaluate())
            if saver and saver.interval.ends_with_step(clock.step):
                self._save()
            over = self._is_over(vote=evaluates or self._votes_each_step)
            if over and self._must_leave(over):
                return
        self._end_epoch()

    def _has_ended(self, batches: object) -> bool:
        """Whether no rank has any more. Within the length that loaders claim, nobody is asked."""
        strategy = self._strategy
        if strategy.size > 1 and self._clock.epoch_step >= (self._data.epoch_steps or 0):
            return not strategy.any(batches is not None)
        return batches is None and strategy.size == 1

    def _train_step(self, batches: Iterable[Any]) -> bool:
        """A rank whose data has ended takes part until all have. False once they have."""
        self._update.zero_grad()
        report = self._accumulator.backward_all(batches)
        if not report.samples:
            return False
        norm = self._update.apply(self._accumulator.budget, self._strategy)
        if norm is not None:
            report = dataclasses.replace(report, grad_norm=norm.to(report.loss.dtype))
        self._clock.step += 1
        self._clock.epoch_step += 1
        self.history.add(report)
        for listener in self._step_listeners:
            listener.on_step(self, report)
        if self.history.has_bad_loss:
            self._require_finite()
        if self._unconfirmed:
            self._confirm_watches(report)
        return True

    def _require_finite(self) -> None:
        """It waits for the device, so it runs only where the host does anyway. A loss that is not
        finite may do no harm, as in a step that a GradScaler skips, so the weights decide."""
        self.history.fetch()
        self.history.has_bad_loss = False
        if name := self._update.ruined():
            kept = " Earlier checkpoints are kept." * bool(self._saver)
            raise FloatingPointError(
                f"Training diverged at step {self.history.diverged_at()}, and `{name}` is NaN or "
                f"infinite.{kept} Check the data of that step and the one before, lower the "
                "learning rate, or pass `clip_grad_norm=`."
            )

    def _end_epoch(self) -> None:
        clock = self._clock
        if not clock.epoch_step:
            raise ValueError(
                f"`train_dataloader` gave no batches in epoch {clock.epoch + 1}. If it is an "
                "iterator, which can be read only once, use a list or a DataLoader."
            )
        # First, so that the epoch is still open if a signal cuts the evaluation short.
        results = self._evaluate() if self._eval_interval.ends_with_epoch(clock.epoch + 1) else {}
        for scheduler in self._update.per_epoch:
            scheduler.step()
        if self._update.plateaus and not self._evaluator.data:
            self._update.step_plateaus({"loss": self.history.mean_loss(clock.epoch_step)})
        clock.epoch += 1
        clock.epoch_step = 0
        self._publish(results)
        for listener in self._listeners:
            listener.on_epoch_end(self)
        if self._saver and self._saver.interval.ends_with_epoch(clock.epoch):
            self._save()

    def _evaluate(self) -> dict[str, Any]:
        if not self._evaluator.data:
            return {}
        self._update.zero_grad()  # So that the evaluation can use the gradients' memory.
        self._require_finite()  # An accuracy is finite whatever the weights, and may be the best.
        try:
            return self._evaluator.evaluate(interrupts=self._interrupts)
        except MetricNeedsTensors:
            self._save()
            raise

    def _evaluate_once(self) -> dict[str, Any]:
        return {} if self.step in self.history.evaluations else self._evaluate()

    def _publish(self, results: dict[str, Any], scheduled: bool = True) -> None:
        """Hands an evaluation's results, if there are any, to all that follow them."""
        if not results:
            return
        self.history.evaluations[self.step] = results
        self.history.fetch()  # The host has just waited for the device anyway.
        if scheduled:
            self._update.step_plateaus(results)
        if self._saver:  # Before any callback can change the weights that were evaluated.
            self._saver.save_if_best(results, self._state_dict)
        for listener in self._listeners:
            listener.on_evaluation(self, results)

    def _is_over(self, vote: object = True) -> bool:
        """Without a `vote` of its own, it goes by what the ranks said in the step's last one."""
        if vote:
            self._strategy.vote()
        stopping, self._signal = self._strategy.noticed()
        return bool(stopping or self._signal) or self._clock.is_up()

    def _must_leave(self, over: bool) -> bool:
        """After an epoch's last step the epoch is finished off first, unless a signal came."""
        at_epoch_end = self._clock.epoch_step == self._data.epoch_steps
        return over and (not at_epoch_end or bool(self._signal))

    # Checkpoints.

    def _position(self) -> tuple[int, int, int]:
        return self.step, self.epoch, len(self.history.evaluations)

    def _save(self) -> None:
        if self._saver and self._position() != self._saved_at:
            self._require_finite()
            self._saver.save(self._state_dict, self.step)
            self._saved_at = self._position()

    def _state_dict(self) -> dict[str, Any]:
        budget = self._accumulator.budget
        own = {
            "random": RNGState(budget.devices).state,
            "device": budget.device.type,
            "feed": self._data.state_dict(),
            "accumulator": self._accumulator.state_dict(),
            "callbacks": saving.callback_states(self._callbacks),
        }
        return saving.training_state(self.model, self._update) | {
            "position": self._clock.state_dict(),
            "history": self.history.state_dict(),
            "ranks": self._strategy.gather(on_host(storable(own))),
        }

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        own = saved["ranks"][self.rank % len(saved["ranks"])]
        if saved["position"]["epoch_step"]:
            self._data.require_same_epoch(own["feed"])
        saving.load_training_state(self.model, self._update, saved)
        self._clock.load_state_dict(saved["position"])
        self.history.load_state_dict(saved["history"])
        self._accumulator.load_state_dict(own["accumulator"])
        saving.load_callback_states(self._callbacks, own["callbacks"], saved["version"])
        budget = self._accumulator.budget
        devices = budget.devices if own["device"] == budget.device.type else ()
        RNGState.of(own["random"], devices).restore()
        self._data.load_state_dict(own["feed"])


def _require_known(options: dict[str, Any]) -> None:
    known = {*inspect.signature(Trainer).parameters, *inspect.signature(Accumulator).parameters}
    known.remove("options")
    if unknown := sorted(options.keys() - known):
        close = difflib.get_close_matches(unknown[0], known, n=1)
        cure = f"Did you mean `{close[0]}`?" if close else f"It has {', '.join(sorted(known))}."
        raise TypeError(f"The Trainer has no argument `{unknown[0]}`. {cure}")


def _has_on_step(callback: Callback) -> bool:
    return getattr(callback.on_step, "__func__", None) is not Callback.on_step

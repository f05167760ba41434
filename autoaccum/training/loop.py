"""What `Trainer.fit` does, from the whole run down to one step."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any

from autoaccum.internals.modes import eval_mode
from autoaccum.reports import StepReport
from autoaccum.rollback.rng import RNGState
from autoaccum.training.data.interrupts import Interrupts, cut_short
from autoaccum.training.duration import Duration, Interval
from autoaccum.training.evaluator import Evaluator
from autoaccum.training.reporting.callbacks import Callback, may_stop_after_step
from autoaccum.training.reporting.metrics import Watch
from autoaccum.training.run import Run
from autoaccum.training.saver import Saver


class Loop:
    def __init__(
        self,
        run: Run,
        evaluator: Evaluator,
        eval_every: Duration,
        saver: Saver | None,
        listeners: list[Callback],
        watches: list[Watch],
    ) -> None:
        self.stopping = False
        self._run, self._clock, self._strategy = run, run.clock, run.strategy
        self._evaluator, self._saver, self._listeners = evaluator, saver, listeners
        self._eval_interval = Interval(eval_every, run.feed.epoch_steps)
        self._unconfirmed = [watch for watch in watches if watch.presumed_loss is not None]
        self._interrupts = Interrupts()
        self._asks_each_step = True  # Whether to stop, since a callback may have said so.
        self._signal = 0  # As of the latest vote, since all ranks must take the same path.

    def fit(self, trainer: Any, resume: bool) -> None:
        with self._strategy.sharing_errors(), contextlib.ExitStack() as cleanup:
            if self._saver:
                cleanup.enter_context(self._saver.claim())
            self._begin(resume)
            cleanup.enter_context(self._interrupts)
            self._strategy.notices = lambda: (self.stopping, self._interrupts.signal)
            cleanup.callback(setattr, self._strategy, "notices", None)
            self._asks_each_step = self._strategy.any(
                any(map(may_stop_after_step, self._listeners))
            )
            cleanup.callback(lambda: self._run.accumulator.budget.memory.restore_settings())
            self._start_listeners(trainer, cleanup)
            try:
                with self._strategy.sharing_errors():
                    self._train(trainer)
            except Exception as error:
                if not cut_short(error):
                    raise
                self._run.feed.take_back(self._clock.epoch, self._clock.epoch_step)
            if self._saver:
                self._saver.save()
            self._run.end()
            self._is_over()  # A failure or a signal in the last step must reach every rank too.
        if signal := self._signal or self._interrupts.signal:
            self._interrupts.leave(signal)

    def _begin(self, resume: bool) -> None:
        self.stopping = False
        if self._saver:
            self._saver.begin(resume)
        elif resume:
            raise ValueError(
                "`resume=True` needs `checkpoints=Checkpoints(folder)` on the Trainer."
            )
        else:
            self._run.begin(None)

    def _start_listeners(self, trainer: Any, cleanup: contextlib.ExitStack) -> None:
        model, rng = self._run.model, RNGState(self._run.accumulator.budget.devices)
        if not model.training:  # Otherwise layers that the user has frozen stay frozen.
            cleanup.enter_context(eval_mode(model))  # Puts every layer's mode back at the end.
            model.train()
        for listener in self._listeners:
            listener.on_fit_start(trainer)
            cleanup.callback(listener.on_fit_end, trainer)
        if self._clock.step:  # An unbroken run would not have started them here.
            rng.restore()
        if self._saver:
            self._saver.require_storable()

    def _train(self, trainer: Any) -> None:
        clock = self._clock
        if clock.epoch_step and self._eval_interval.ends_with_step(clock.step):
            self._announce(trainer, self._evaluate_once())  # In case a signal cut it short.
        while not self._must_leave(over := self._is_over()):
            self._train_epoch(trainer, over)
        if not self._signal:
            self._announce(trainer, self._evaluate_once(), scheduled=False)
            clock.finished = True

    def _train_epoch(self, trainer: Any, over: bool) -> None:
        clock, saver = self._clock, self._saver
        for batches in self._run.feed.steps(clock.epoch, clock.epoch_step, self._interrupts):
            # If it is over, any batches are from a loader that is longer than it claims.
            if over or (batches is None and not self._strategy.others_go_on()):
                break
            self._train_step(trainer, () if batches is None else batches)
            if evaluates := self._eval_interval.ends_with_step(clock.step):
                self._announce(trainer, self._evaluate())
            if saver and saver.interval.ends_with_step(clock.step):
                saver.save()
            if (over := self._is_over(evaluates or self._asks_each_step)) and self._must_leave(
                over
            ):
                return
        self._end_epoch(trainer)

    def _train_step(self, trainer: Any, batches: Iterable[Any]) -> None:
        run = self._run
        run.update.zero_grad(run.model)
        report = run.accumulator.backward_all(batches)
        with run.accumulator.budget.limited():
            norm = run.update.apply(run.accumulator.budget, self._strategy)
        if norm is not None:
            report = dataclasses.replace(report, grad_norm=norm.to(report.loss.dtype))
        run.clock.step += 1
        run.clock.epoch_step += 1
        run.record.add(report)
        for listener in self._listeners:
            listener.on_step(trainer, report)
        if self._unconfirmed:
            self._confirm_watches(report)

    def _confirm_watches(self, report: StepReport) -> None:
        """Raises now, not after an epoch, if what is watched is none of the named losses."""
        in_doubt = [w for w in self._unconfirmed if w.presumed_loss not in report.losses]
        # The loss may give a name in eval mode only.
        if self._strategy.any(in_doubt) and not self._strategy.any(not self._evaluator.can_repeat):
            results = self._evaluate() or {}
            for watch in in_doubt:
                watch.score(results)
        self._unconfirmed = []

    def _end_epoch(self, trainer: Any) -> None:
        run, clock = self._run, self._clock
        if not clock.epoch_step:
            raise ValueError(
                f"`train_dataloader` gave no batches in epoch {clock.epoch + 1}. If it is an "
                "iterator, which can be read only once, use a list or a DataLoader."
            )
        # First, so that the epoch is still open if a signal cuts the evaluation short.
        results = self._evaluate() if self._eval_interval.ends_with_epoch(clock.epoch + 1) else None
        run.update.end_epoch()
        if run.update.plateaus and not self._evaluator.feeds:
            run.update.observe({"loss": run.record.mean_loss(clock.epoch_step)})
        clock.epoch += 1
        clock.epoch_step = 0
        self._announce(trainer, results)
        for listener in self._listeners:
            listener.on_epoch_end(trainer)
        if self._saver and self._saver.interval.ends_with_epoch(clock.epoch):
            self._saver.save()

    def _evaluate(self) -> dict[str, Any] | None:
        if not self._evaluator.feeds:
            return None
        self._run.update.zero_grad(self._run.model)  # Leaves it their memory.
        return self._evaluator.evaluate(interrupts=self._interrupts)

    def _evaluate_once(self) -> dict[str, Any] | None:
        return None if self._clock.step in self._run.record.evaluations else self._evaluate()

    def _announce(
        self, trainer: Any, results: dict[str, Any] | None, scheduled: bool = True
    ) -> None:
        if results is None:
            return
        self._run.record.evaluations[self._clock.step] = results
        if scheduled:
            self._run.update.observe(results)
        if self._saver:  # Before any callback can change the weights that were evaluated.
            self._saver.save_if_best(results)
        for listener in self._listeners:
            listener.on_evaluation(trainer, results)

    def _is_over(self, ask: bool = True) -> bool:
        """Without asking, the ranks go by what they said in the step's own vote."""
        if ask:
            self._strategy.vote()
        stopping, self._signal = self._strategy.noticed()
        return bool(stopping or self._signal) or self._clock.is_up()

    def _must_leave(self, over: bool) -> bool:
        """After an epoch's last step the epoch is finished off first, unless a signal came."""
        at_epoch_end = self._clock.epoch_step == self._run.feed.epoch_steps
        return over and (not at_epoch_end or bool(self._signal))

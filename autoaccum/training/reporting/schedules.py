"""Warns of a scheduler that was written for epochs but advances at each step, by default.

torch's own are judged by their settings before the run, and any other by the rates that it gives.
"""

import math
import warnings
from typing import Any

from torch.optim import lr_scheduler as lr

from autoaccum.reports import StepReport
from autoaccum.training.duration import Clock
from autoaccum.training.reporting.callbacks import Callback

_SPENT = 1e-3  # Of the highest rate.
_CURE = (
    'Pass `scheduler_interval="epoch"` if it counts epochs, or `scheduler_interval="step"` to keep '
    "this."
)


def alarms_for(schedulers: list[Any], clock: Clock, epoch_steps: int | None) -> list[Callback]:
    """Warns of those that can be judged now, and gives an alarm for each of the others."""
    if epoch_steps == 1:
        return []
    alarms: list[Callback] = []
    lowered = [s.optimizer for s in schedulers if isinstance(s, lr.ReduceLROnPlateau)]
    for scheduler in schedulers:
        if symptom := _symptom(scheduler, clock, epoch_steps):
            _warn(scheduler, symptom, stacklevel=4)
        elif hasattr(scheduler, "optimizer") and scheduler.optimizer not in lowered:
            alarms.append(_SpentAlarm(scheduler))
    return alarms


def _warn(scheduler: Any, symptom: str, stacklevel: int) -> None:
    name = type(scheduler).__name__
    warnings.warn(f"{name} advances at every step, so {symptom}. {_CURE}", stacklevel=stacklevel)


def _symptom(scheduler: Any, clock: Clock, epoch_steps: int | None) -> str | None:
    """What goes wrong with a scheduler whose settings fit the run's epochs and not its steps."""
    epochs, steps = clock.total_epochs, clock.total_steps
    if not epochs and steps and epoch_steps:
        epochs = math.ceil(steps / epoch_steps)
    if isinstance(scheduler, lr.SequentialLR | lr.ChainedScheduler):
        if max(getattr(scheduler, "_milestones", ()), default=0) > epochs:
            return None
        symptoms = (_symptom(part, clock, epoch_steps) for part in scheduler._schedulers)
        return next(filter(None, symptoms), None)
    if isinstance(scheduler, lr.StepLR | lr.ExponentialLR):
        period = getattr(scheduler, "step_size", 1)
        if steps and 0 < period <= epochs and 0 <= scheduler.gamma <= 0.99:
            left = scheduler.gamma ** (steps // period)
            # Spent long before the end, or in a short run, losing nine tenths in each epoch.
            if left < _SPENT / 10 or (scheduler.gamma <= 0.9 and left < 0.1**epochs):
                return f"it multiplies the learning rate by {left:.1g} over the run's {steps} steps"
    elif isinstance(scheduler, lr.CosineAnnealingWarmRestarts):
        if min(epochs + 1, epoch_steps or 0) > scheduler.T_0:
            return f"it restarts at step {scheduler.T_0}, inside the first epoch"
    elif 0 < (end := _end_of_decay(scheduler)) <= epochs and (not steps or 2 * end <= steps):
        return f"its decay ends at step {end}, in a run of {epochs} epochs"
    return None


def _end_of_decay(scheduler: Any) -> int:
    if isinstance(scheduler, lr.CosineAnnealingLR):
        return scheduler.T_max
    if isinstance(scheduler, lr.MultiStepLR) and scheduler.gamma < 1:
        return max(scheduler.milestones, default=0)
    if isinstance(scheduler, lr.OneCycleLR):
        return scheduler.total_steps
    falls = isinstance(scheduler, lr.LinearLR) and scheduler.end_factor < scheduler.start_factor
    return scheduler.total_iters if falls or isinstance(scheduler, lr.PolynomialLR) else 0


class _SpentAlarm(Callback):
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._has_warned = False

    def on_fit_start(self, trainer: Any) -> None:
        self._highest, self._alive_at = self._rate(), trainer.step

    def on_step(self, trainer: Any, report: StepReport) -> None:
        rate = self._rate()
        self._highest = max(self._highest, rate)
        if rate >= _SPENT * self._highest:
            self._alive_at = trainer.step
        # As long again as it lasted, since a cycle or a schedule's end also comes close to zero.
        elif trainer.step > 2 * self._alive_at + 2 and not self._has_warned:
            self._has_warned = True
            symptom = (
                f"the learning rate has fallen from {self._highest:.2g} to {rate:.2g} by step "
                f"{trainer.step}"
            )
            _warn(self._scheduler, symptom, stacklevel=2)

    def _rate(self) -> float:
        rates = (group.get("lr") for group in self._scheduler.optimizer.param_groups)
        # Reading a GPU's tensor would make the host wait.
        return max((float(r or 0) for r in rates if getattr(r, "is_cpu", True)), default=0.0)

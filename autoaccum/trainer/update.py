"""Turns a finished gradient into one update: unscale, clip, step and schedule."""

import inspect
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import lr_scheduler as lr

from autoaccum.distributed.strategy import Strategy
from autoaccum.loss.means import read_at_once
from autoaccum.memory.budget import Budget, missing_state_bytes, parameters_of, step_temporary_bytes
from autoaccum.memory.oom import recognise, release_frames
from autoaccum.memory.tracker import bytes_of, local_part, uncounted
from autoaccum.trainer.callbacks import Callback
from autoaccum.trainer.clock import Clock
from autoaccum.types import StepReport, as_python, format_size

# For other optimizers, the size of the state is only a guess.
_KNOWN = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
_CURE = "Use `fused=True`, an optimizer with less state, fewer trained parameters or more memory"
_VANISHED = 1e-3  # A learning rate under this share of its peak no longer trains.


class Update:
    def __init__(
        self,
        model: nn.Module,
        optimizers: list[Optimizer],
        schedulers: list[Any],
        scheduler_interval: str | None,
        clip_grad_norm: float | None,
    ) -> None:
        _require_optimizers(optimizers, model)
        _require_schedulers(schedulers, optimizers)
        if scheduler_interval not in (None, "step", "epoch"):
            raise ValueError(
                f'scheduler_interval={scheduler_interval!r} is unknown. Give "step" or "epoch".'
            )
        clip_grad_norm = as_python(clip_grad_norm)
        if clip_grad_norm is not None and not (
            isinstance(clip_grad_norm, int | float) and clip_grad_norm > 0
        ):
            raise ValueError(
                f"clip_grad_norm={clip_grad_norm!r} is not a norm. Give a positive number, or None."
            )
        self._model, self.optimizers, self.schedulers = model, optimizers, schedulers
        self.plateaus = [s for s in schedulers if isinstance(s, lr.ReduceLROnPlateau)]
        timed = [s for s in schedulers if s not in self.plateaus]
        self.per_epoch = timed if scheduler_interval == "epoch" else []
        self._per_step = [] if self.per_epoch else timed
        self._clip_grad_norm = clip_grad_norm
        self.scaler: torch.amp.GradScaler | None = None
        self.measures = False  # Whether anything reads the gradient's norm and `rate`.
        self.rate: Tensor | float | None = None  # The learning rate that the latest step used.
        self.half_done = False  # True while some parameters may be updated and others not.
        self._memory_checked = False
        self._never_finite = set(self._not_finite())  # Such as a mask of -inf.

    def begin(self, resuming: bool) -> None:
        if self.half_done and not resuming:
            raise RuntimeError(
                "An optimizer step failed halfway, so the model may be half updated. Resume from a "
                "checkpoint, or build the model and its optimizers again."
            )
        trained = set(map(id, self.parameters()))
        self._untrained = [p for p in self._model.parameters() if id(p) not in trained]

    def zero_grad(self) -> None:
        """Clears what the optimizers train and, so that nothing piles up, the model's others."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:  # A callback may have added one.
                for parameter in group["params"]:
                    parameter.grad = None
        for parameter in self._untrained:
            parameter.grad = None

    def apply(self, budget: Budget, strategy: Strategy) -> Tensor | None:
        """Gives the norm of the unscaled gradient before clipping, if it was measured."""
        if not self._memory_checked:
            with budget.limited():
                self._require_memory(budget)
            strategy.vote()  # A sharded norm is a collective, so no rank may go on alone.
            self._memory_checked = True
        if self.measures:
            rate = self.optimizers[0].param_groups[0].get("lr")
            # Schedulers change a tensor in place, and reading it now would make the host wait.
            self.rate = rate.detach().clone().reshape(()) if isinstance(rate, Tensor) else rate
        self.half_done = True
        try:
            with budget.limited():
                stepped, norm = self._step()
        except Exception as error:
            if not recognise(error):
                raise
            release_frames(error)
            needed = format_size(step_temporary_bytes(self.optimizers))
            raise RuntimeError(
                "The optimizer step ran out of memory, which no split can cure. Some parameters "
                "may be updated and others not, so the step is neither repeated nor checkpointed. "
                f"Beside its state it needs about {needed}. {_CURE}, and resume from a checkpoint."
            ) from error
        self.half_done = False
        if stepped:
            for scheduler in self._per_step:
                scheduler.step()
        return norm

    def ruined(self) -> str | None:
        """The name of a weight or buffer that has turned NaN. The host waits for the device."""
        return next((name for name in self._not_finite() if name not in self._never_finite), None)

    def _not_finite(self) -> list[str]:
        """A buffer may turn infinite, as a mask that is built on first use does, but not NaN."""
        names = {id(p): name for name, p in self._model.named_parameters()}
        weights = {
            names.get(id(p), f"parameter {index} of the optimizers"): p
            for index, p in enumerate(self.parameters())
        }
        extremes = {}
        with uncounted():  # Unlike `isfinite`, `aminmax` needs no memory beside its input.
            for name, tensor in (weights | dict(self._model.named_buffers())).items():
                if _holds_floats(tensor) and (own := local_part(tensor.detach())).numel():
                    own = torch.view_as_real(own) if own.is_complex() else own
                    extremes[name] = torch.stack(torch.aminmax(own))
            pairs = read_at_once(list(extremes.values())).view(-1, 2).tolist() if extremes else []
        return [
            name
            for name, (least, most) in zip(extremes, pairs, strict=True)
            if math.isnan(most) or (name in weights and math.inf in (-least, most))
        ]

    def step_plateaus(self, results: Mapping[str, Any]) -> None:
        """A plateau scheduler watches the first loss, or with `mode="max"` the first metric."""
        for scheduler in self.plateaus:
            scheduler.step(list(results.values())[0 if scheduler.mode == "min" else 1])

    def _require_memory(self, budget: Budget) -> None:
        """Raises if the state that the first step creates clearly cannot fit."""
        known = [
            optimizer
            for optimizer in self.optimizers
            if type(optimizer) in _KNOWN
            and all(p.grad is not None for p in parameters_of(optimizer) if p.requires_grad)
        ]
        state = missing_state_bytes(known)
        if not state or len(budget.devices) > 1:
            return
        free = budget.memory.available()
        if budget.device.type == "cpu":  # There `available` errs on the low side.
            resident = bytes_of(budget.residents())
            free = (budget.memory.capacity() or 0) - resident
        needed = state + step_temporary_bytes(known) // 2  # The temporaries are an upper bound.
        if free is not None and needed > free:
            raise RuntimeError(
                "The optimizer step would run out of memory: it needs at least "
                f"{format_size(needed)}, and {format_size(max(free, 0))} is free beside the "
                "weights and gradients. No split can cure that, and no weight has changed. "
                f"{_CURE}."
            )

    def _step(self) -> tuple[bool, Tensor | None]:
        """Whether the step was taken, if a scheduler needs to know, and the gradient's norm."""
        if self.scaler is not None and self.scaler.is_enabled():
            return self._scaled_step(self.scaler)
        wanted = self.measures or self._clip_grad_norm is not None
        norm = self._clip(self.measures) if wanted else None
        for optimizer in self.optimizers:
            optimizer.step()
        return True, norm

    def _scaled_step(self, scaler: torch.amp.GradScaler) -> tuple[bool, Tensor | None]:
        # GradScaler refuses an optimizer without gradients.
        active = [o for o in self.optimizers if any(p.grad is not None for p in parameters_of(o))]
        if not active:
            return False, None
        # GradScaler refuses to unscale fp16 gradients, with which a fused optimizer can still step.
        measures = len(active) > 1 or (
            self.measures and all(g.dtype is not torch.float16 for g in self._gradients())
        )
        if measures or self._clip_grad_norm is not None:
            for optimizer in active:
                scaler.unscale_(optimizer)
        norm = self._clip(measures)
        # All optimizers step or none does, since clipping spreads an overflow to all gradients.
        if len(active) > 1 and norm is not None and not norm.isfinite():
            scaler.update()
            return False, norm
        one = torch.ones((), device=parameters_of(active[0])[0].device) if self._per_step else None
        before = 0.0 if one is None else scaler.scale(one)
        for optimizer in active:
            scaler.step(optimizer)
        scaler.update()
        # The scale shrinks exactly when a step is skipped. Reading that makes the host wait.
        return one is None or bool(scaler.scale(one) >= before), norm

    def _clip(self, measures: bool) -> Tensor | None:
        """The norm before clipping, if it clips or `measures`."""
        if self._clip_grad_norm is not None:
            parameters = list(dict.fromkeys(self.parameters()))
            norm = torch.nn.utils.clip_grad_norm_(parameters, self._clip_grad_norm)
        elif measures:
            with uncounted():
                norm = torch.nn.utils.get_total_norm(map(_stored_values, self._gradients()))
        else:
            return None
        if hasattr(norm, "full_tensor"):  # Sharded. All ranks must gather it, or none.
            return norm.full_tensor() if measures else None
        return norm

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in dict.fromkeys(self.parameters()) if p.grad is not None]

    def parameters(self) -> list[torch.Tensor]:
        return [p for optimizer in self.optimizers for p in parameters_of(optimizer)]


def _holds_floats(tensor: Tensor) -> bool:
    """Lazy and meta tensors have no values yet, and quantised ones none that torch can reduce."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout is not torch.strided:
        return False
    is_float = tensor.is_floating_point() or tensor.is_complex()
    is_plain = tensor.requires_grad or type(tensor) in (Tensor, nn.Parameter)
    return is_float and is_plain and tensor.element_size() > 1


def _stored_values(gradient: Tensor) -> Tensor:
    """torch has no norm of a sparse tensor."""
    if gradient.layout is torch.strided:
        return gradient
    return gradient.to_sparse_coo().coalesce().values()


def _require_optimizers(optimizers: list[Any], model: nn.Module) -> None:
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise TypeError(
            "`optimizers` must be a torch optimizer or a list of them, such as "
            "`torch.optim.AdamW(model.parameters())`."
        )
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
        raise ValueError(
            "LBFGS runs its own closure. Call `Accumulator.backward` from that closure instead of "
            "using the Trainer."
        )
    trained = {id(p) for optimizer in optimizers for p in parameters_of(optimizer)}
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
    own = set(map(id, model.parameters()))
    if own and not own & trained:
        raise ValueError(
            "`optimizers` holds none of the model's parameters. Build it from "
            "`model.parameters()`, after any `fully_shard`."
        )


def _require_schedulers(schedulers: list[Any], optimizers: list[Optimizer]) -> None:
    for scheduler in schedulers:
        name, owner = type(scheduler).__name__, getattr(scheduler, "optimizer", optimizers[0])
        if (
            not hasattr(scheduler, "step")
            or isinstance(scheduler, Optimizer | type)
            or owner not in optimizers
        ):
            raise ValueError(
                f"{name} is not a scheduler of any of `optimizers`. Build it from an optimizer "
                "that the Trainer is given."
            )
        if not isinstance(scheduler, lr.ReduceLROnPlateau):
            try:
                inspect.signature(scheduler.step).bind()
            except TypeError:
                raise ValueError(
                    f"{name}.step needs arguments, which the Trainer cannot know. Call it from a "
                    "`Callback` instead."
                ) from None


def check_schedulers(
    schedulers: list[Any], clock: Clock, epoch_steps: int | None
) -> list[Callback]:
    """Refuses a scheduler that was written for epochs but advances at each step.

    torch's own are judged now, by their settings. Others get a callback that watches their rates
    and warns, since a rate that falls early may be meant.
    """
    if epoch_steps == 1:
        return []
    alarms: list[Callback] = []
    lowered = [s.optimizer for s in schedulers if isinstance(s, lr.ReduceLROnPlateau)]
    for scheduler in schedulers:
        if symptom := _symptom(scheduler, clock, epoch_steps):
            raise ValueError(_counts_epochs(scheduler, symptom))
        if hasattr(scheduler, "optimizer") and scheduler.optimizer not in lowered:
            alarms.append(_VanishedRateAlarm(scheduler))
    return alarms


def _counts_epochs(scheduler: Any, symptom: str) -> str:
    return (
        f"{type(scheduler).__name__} advances at every step, so {symptom}. Pass "
        '`scheduler_interval="epoch"` if it counts epochs, or `scheduler_interval="step"` to keep '
        "this."
    )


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
            # The rate vanishes long before the end, or a short run loses 90% of it each epoch.
            if left < _VANISHED / 10 or (scheduler.gamma <= 0.9 and left < 0.1**epochs):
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


class _VanishedRateAlarm(Callback):
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._has_warned = False

    def on_fit_start(self, trainer: Any) -> None:
        self._highest, self._alive_at = self._rate(), trainer.step

    def on_step(self, trainer: Any, report: StepReport) -> None:
        rate = self._rate()
        self._highest = max(self._highest, rate)
        if rate >= _VANISHED * self._highest:
            self._alive_at = trainer.step
        # A cycle also comes close to zero, so wait for as many steps again as the rate lasted.
        elif trainer.step > 2 * self._alive_at + 2 and not self._has_warned:
            self._has_warned = True
            symptom = (
                f"the learning rate has fallen from {self._highest:.2g} to {rate:.2g} by step "
                f"{trainer.step}"
            )
            warnings.warn(_counts_epochs(self._scheduler, symptom), stacklevel=1)

    def _rate(self) -> float:
        rates = (group.get("lr") for group in self._scheduler.optimizer.param_groups)
        # Reading a GPU's tensor would make the host wait.
        return max((float(r or 0) for r in rates if getattr(r, "is_cpu", True)), default=0.0)

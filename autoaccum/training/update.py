"""Turns a finished gradient into one update: unscale, clip, step and schedule."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autoaccum.arguments import as_python
from autoaccum.memory.oom import recognise, release_frames
from autoaccum.memory.sizes import format_size
from autoaccum.memory.tracker import bytes_of, uncounted
from autoaccum.parallel.strategy import Strategy
from autoaccum.planning.budget import Budget
from autoaccum.planning.optimizers import missing_state_bytes, parameters_of, step_temporary_bytes
from autoaccum.rollback.snapshot import modules_of, parameters_in

# For others, the size of the state is only a guess.
_KNOWN = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
_CURE = "Use `fused=True`, an optimizer with less state, fewer trained parameters or more memory"


class Update:
    def __init__(
        self,
        optimizers: list[Optimizer],
        schedulers: list[Any],
        scheduler_interval: str,
        clip_grad_norm: float | None,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        if scheduler_interval not in ("step", "epoch"):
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
        self.optimizers, self.schedulers, self.scaler = optimizers, schedulers, scaler
        self.plateaus = [s for s in schedulers if isinstance(s, ReduceLROnPlateau)]
        timed = [s for s in schedulers if s not in self.plateaus]
        self._per_step, self._per_epoch = (
            (timed, []) if scheduler_interval == "step" else ([], timed)
        )
        self._clip_grad_norm = clip_grad_norm
        self.torn = False  # True while some parameters may be updated and others not.
        self._room_checked = False
        self.measures = False  # Whether the gradient's norm is wanted even without clipping.

    def zero_grad(self, model: torch.nn.Module) -> None:
        """Clears what the optimizers train and, so that nothing piles up, the model's others."""
        for parameter in (*parameters_in(modules_of(model)), *self.parameters()):
            parameter.grad = None

    def apply(self, budget: Budget, strategy: Strategy) -> Tensor | None:
        """Gives the norm of the unscaled gradient before clipping, if it was measured."""
        if not self._room_checked:
            self._require_room(budget)
            strategy.vote()  # A sharded norm communicates, so no rank may go on alone.
            self._room_checked = True
        self.torn = True
        try:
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
        self.torn = False
        if stepped:
            for scheduler in self._per_step:
                scheduler.step()
        return norm

    def end_epoch(self) -> None:
        for scheduler in self._per_epoch:
            scheduler.step()

    def observe(self, results: Mapping[str, Any]) -> None:
        """A plateau scheduler watches the first loss, or with `mode="max"` the first metric."""
        for scheduler in self.plateaus:
            scheduler.step(list(results.values())[0 if scheduler.mode == "min" else 1])

    def _require_room(self, budget: Budget) -> None:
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
        if budget.device.type == "cpu":  # Whose `available` errs on the low side.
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
        norm = self._clip(self.measures)
        for optimizer in self.optimizers:
            optimizer.step()
        return True, norm

    def _scaled_step(self, scaler: torch.amp.GradScaler) -> tuple[bool, Tensor | None]:
        # The scaler refuses an optimizer without gradients.
        active = [o for o in self.optimizers if any(p.grad is not None for p in parameters_of(o))]
        if not active:
            return False, None
        # It also refuses to unscale fp16 gradients, with which a fused optimizer can still step.
        measures = len(active) > 1 or (
            self.measures and all(g.dtype is not torch.float16 for g in self._gradients())
        )
        if measures or self._clip_grad_norm is not None:
            for optimizer in active:
                scaler.unscale_(optimizer)
        norm = self._clip(measures)
        # All step or none does: clipping spreads one's overflow to the others.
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
        if hasattr(norm, "full_tensor"):  # A collective, so not for the one rank that reads it.
            return norm.full_tensor() if measures else None
        return norm

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in dict.fromkeys(self.parameters()) if p.grad is not None]

    def parameters(self) -> list[torch.Tensor]:
        return [p for optimizer in self.optimizers for p in parameters_of(optimizer)]


def _stored_values(gradient: Tensor) -> Tensor:
    """torch has no norm of a sparse tensor."""
    if gradient.layout is torch.strided:
        return gradient
    return gradient.to_sparse_coo().coalesce().values()

"""Turns a finished gradient into one update: unscale, clip, step and schedule."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autoaccum.memory.oom import recognise, release_frames
from autoaccum.memory.probe import step_temporary_bytes
from autoaccum.memory.sizes import format_size


def checked_optimizers(optimizers: list[Any], model: torch.nn.Module) -> list[Optimizer]:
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
    trained = {id(p) for optimizer in optimizers for p in _parameters_of(optimizer)}
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
    own = set(map(id, model.parameters()))
    if own and not own & trained:
        raise ValueError(
            "`optimizers` holds none of the model's parameters. Build it from "
            "`model.parameters()`, after any `fully_shard`."
        )
    return optimizers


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
        if clip_grad_norm is not None and not (
            isinstance(clip_grad_norm, int | float) and clip_grad_norm > 0
        ):
            raise ValueError(
                f"clip_grad_norm={clip_grad_norm!r} is not a norm. Give a positive number, or None."
            )
        for scheduler in schedulers:
            owner = getattr(scheduler, "optimizer", optimizers[0])
            if not hasattr(scheduler, "step") or owner not in optimizers:
                raise ValueError(
                    f"{type(scheduler).__name__} is not a scheduler of any of `optimizers`. Build "
                    "it from an optimizer that the Trainer is given."
                )
        self.optimizers, self.schedulers, self.scaler = optimizers, schedulers, scaler
        self.plateaus = [s for s in schedulers if isinstance(s, ReduceLROnPlateau)]
        timed = [s for s in schedulers if s not in self.plateaus]
        self._per_step, self._per_epoch = (
            (timed, []) if scheduler_interval == "step" else ([], timed)
        )
        self._clip_grad_norm = clip_grad_norm
        self.torn = False  # True while some parameters may be updated and others not.

    def zero_grad(self, parameters: list[torch.Tensor]) -> None:
        """Clears what the optimizers train and, so that nothing piles up, the model's others."""
        for parameter in (*parameters, *self.parameters()):
            parameter.grad = None

    def apply(self) -> None:
        self.torn = True
        try:
            stepped = self._step()
        except Exception as error:
            if not recognise(error):
                raise
            release_frames(error)
            needed = format_size(step_temporary_bytes(self.optimizers))
            raise RuntimeError(
                "The optimizer step ran out of memory, which no split can cure. Some parameters "
                "may be updated and others not, so the step is neither repeated nor checkpointed. "
                f"Beside its state it needs about {needed}. Use `fused=True`, an optimizer with "
                "less state, or more memory, and resume from a checkpoint."
            ) from error
        if stepped:
            for scheduler in self._per_step:
                scheduler.step()
        self.torn = False

    def end_epoch(self) -> None:
        for scheduler in self._per_epoch:
            scheduler.step()

    def observe(self, results: Mapping[str, Any]) -> None:
        """A plateau scheduler watches the loss, or with `mode="max"` the first metric."""
        for scheduler in self.plateaus:
            watched = "loss" if scheduler.mode == "min" else list(results)[1]
            scheduler.step(results[watched])

    def _step(self) -> bool:
        scaler = self.scaler
        active = self.optimizers
        if scaler is not None:  # It refuses an optimizer without gradients.
            active = [o for o in active if any(p.grad is not None for p in _parameters_of(o))]
        if self._clip_grad_norm is not None:
            for optimizer in active if scaler else ():
                scaler.unscale_(optimizer)  # type: ignore[union-attr]
            torch.nn.utils.clip_grad_norm_(
                list(dict.fromkeys(self.parameters())), self._clip_grad_norm
            )
        if scaler is None:
            for optimizer in active:
                optimizer.step()
            return True
        scale = scaler.get_scale()
        for optimizer in active:
            scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale() >= scale  # It shrinks exactly when a step is skipped.

    def parameters(self) -> list[torch.Tensor]:
        return [p for optimizer in self.optimizers for p in _parameters_of(optimizer)]


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]

"""Lightning zeroes the gradients between a step and its backward pass. So a split step's wait, and
a stand-in for its loss delivers them, scaled by whatever Lightning has done to that."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from autoaccum.rollback.snapshot import modules_of, parameters_in


class WaitingGradients:
    def __init__(self, trainer: Any, scaler: Any) -> None:
        self._trainer, self._scaler = trainer, scaler
        self._waiting: list[tuple[Tensor, Tensor]] | None = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """What is added to `.grad` inside waits here instead."""
        trainer = self._trainer
        trained = [p for o in trainer.optimizers for g in o.param_groups for p in g["params"]]
        if self._are_stale():  # Or they would take as much memory again.
            for parameter in trained:
                parameter.grad = None
        own = parameters_in(modules_of(trainer.lightning_module))
        leaves = {id(p): p for p in (*own, *trained) if p.is_leaf}.values()
        earlier = [(leaf, leaf.grad) for leaf in leaves]
        if getattr(trainer.strategy.model, "gradient_as_bucket_view", False):
            earlier = [(p, grad if grad is None else grad.clone()) for p, grad in earlier]
        try:
            for leaf in leaves:
                leaf.grad = None
            yield
            self._waiting = [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None]
        finally:
            for leaf, grad in earlier:
                leaf.grad = grad

    def stand_in(self, loss: Tensor) -> Tensor:
        leaf = loss.detach().clone().requires_grad_()
        leaf.register_hook(self._deliver)
        return leaf

    @torch.no_grad()
    def _deliver(self, factor: Tensor) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            raise RuntimeError(
                "AutoAccumCallback has one gradient for each `training_step`, but `backward` has "
                "run twice. Use manual optimization and `Accumulator.backward` instead."
            )
        if self._scaler is not None:  # The gradients have been scaled already.
            factor = factor / self._scaler.scale(torch.ones_like(factor))
        by_device: dict[torch.device, list[Tensor]] = {}
        for _, grad in waiting:
            by_device.setdefault(grad.device, []).append(grad)
        for device, grads in by_device.items():
            torch._foreach_mul_(grads, factor.to(device))
        for leaf, grad in waiting:
            leaf.grad = grad if leaf.grad is None else leaf.grad.add_(grad)

    def _are_stale(self) -> bool:
        """Whether Lightning is about to drop the gradients, and nothing will look at them first."""
        trainer, hook = self._trainer, "on_before_zero_grad"
        module = trainer.lightning_module
        return not (
            trainer.fit_loop.batch_idx % trainer.accumulate_grad_batches
            or is_overridden(hook, module, LightningModule)
            or is_overridden("optimizer_zero_grad", module, LightningModule)
            or any(is_overridden(hook, callback, Callback) for callback in trainer.callbacks)
        )

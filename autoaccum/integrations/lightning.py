"""A Lightning callback that runs a module's unchanged steps through an Accumulator.

While Lightning runs, the strategy's `training_step`, `validation_step` and `test_step` are replaced
by those below. `lightning_effects.py` makes their logs and metrics count once for each batch.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from autoaccum._torch import modules_of, outside_our_modes, parameters_in
from autoaccum.accumulator import Accumulator
from autoaccum.integrations.common import replaced, unique
from autoaccum.integrations.lightning_effects import Call, SideEffects
from autoaccum.types import StepReport

__all__ = ["AutoAccumCallback"]

_CONTEXTS = {"training_step": "train", "validation_step": "val", "test_step": "test"}
_COLLECTIVES = ("all_gather", "reduce", "broadcast", "barrier", "reduce_boolean_decision")
_SET_ELSEWHERE = {
    "compute_loss": "The module's `training_step` gives the loss",
    "criterion": "The module's `training_step` gives the loss",
    "optimizers": "Those of `configure_optimizers` are used",
    "precision": "Set `precision` on Lightning's Trainer",
    "scaler": 'Set `precision="16-mixed"` on Lightning\'s Trainer',
}
_BY_HAND = "Call `Accumulator.backward` in `training_step` instead."


class AutoAccumCallback(Callback):
    """Splits `training_step`, `validation_step` and `test_step` to fit in memory.

    Args:
        **accumulator_keywords: The Accumulator's, such as `memory_limit` or `grad_accum`.
    """

    def __init__(self, **accumulator_keywords: Any) -> None:
        known = inspect.signature(Accumulator).parameters.keys() - {"model", *_SET_ELSEWHERE}
        for name in accumulator_keywords:
            if cure := _SET_ELSEWHERE.get(name):
                raise ValueError(f"AutoAccumCallback cannot set `{name}`. {cure}.")
            if name not in known:
                names = ", ".join(sorted(known))
                raise TypeError(f"AutoAccumCallback has no keyword `{name}`. It takes {names}.")
        self._options = accumulator_keywords
        self._replacing = contextlib.ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "predict":
            return
        if problem := _unsupported(trainer, pl_module, trains=stage == "fit"):
            raise ValueError(f"AutoAccumCallback cannot be used with {problem}")
        steps: dict[tuple[str, Any], Callable[..., Any]] = {}

        def run(name: str, batch: Any, *args: Any) -> Any:
            # Made on first use, since only then are the module and the optimizer wrapped.
            if (key := (name, args[1:])) not in steps:  # Each loader may have a loss of its own.
                kind = _TrainingStep if name == "training_step" else _EvaluationStep
                steps[key] = kind(trainer, name, self._options)
            return steps[key](batch, *args)

        self.teardown(trainer, pl_module, stage)
        stand_ins = {name: partial(run, name) for name in _CONTEXTS}
        self._replacing.enter_context(replaced(trainer.strategy, **stand_ins))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._replacing.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")


def _unsupported(trainer: Any, module: Any, trains: bool) -> str | None:
    strategy, kind = trainer.strategy, type(trainer.strategy).__name__
    is_known = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
    if not is_known or strategy.handles_gradient_accumulation or "XLA" in kind:
        return f"{kind}. Use one device or DDP, or autoaccum's own Trainer for FSDP2."
    if trains and not module.automatic_optimization:
        return f"manual optimization, where it cannot find the backward pass. {_BY_HAND}"
    for step in module.training_step, module.validation_step, module.test_step:
        if "dataloader_iter" in inspect.signature(step).parameters:
            return "a step that takes `dataloader_iter`, whose batch it cannot cut. Take `batch`."
    return None


class _Communicates(ValueError):
    """A step has called one of the strategy's collectives."""


class _Accumulator(Accumulator):
    _HAS_LOGS = True
    _HOW_TO_DECLARE = (
        'If it is only a mean over samples, pass `reduction="mean"` to AutoAccumCallback. If they '
        "do not lie along the first dimension, pass `split_batch=`."
    )


class _Step:
    """One of the module's steps, run as if once on the whole batch."""

    def __init__(self, trainer: Any, name: str, model: nn.Module, options: Mapping[str, Any]):
        self._trainer, self._module, self._name = trainer, trainer.lightning_module, name
        self._accumulator = _Accumulator(model, self._loss, **options)
        self._effects = SideEffects(self._module, self._accumulator.budget.memory)
        # The step reaches these through the Trainer, whose own variables are not followed.
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        for kind, owners in ("optimizer", trainer.optimizers), ("scheduler", schedulers):
            self._accumulator.roots |= {f"{kind} {i}": own for i, own in enumerate(owners)}
        self._args: tuple[Any, ...] = ()
        plugin = trainer.precision_plugin
        self._precision = getattr(plugin, f"{_CONTEXTS[name]}_step_context")
        # Autocast is for forward passes alone. Other precisions set the default dtype throughout.
        is_mixed = isinstance(plugin, MixedPrecision)
        self._around_forward = self._precision if is_mixed else contextlib.nullcontext
        self._around_batch = contextlib.nullcontext if is_mixed else self._precision

    def _loss(self, _: nn.Module, batch: Any) -> tuple[Any, list[Call]]:
        with outside_our_modes():
            call = Call(self._accumulator.reader.read(batch).samples)
        loss = self._run(batch, call)
        return loss, [call] * call.samples

    def _run(self, batch: Any, call: Call) -> Any:
        """Runs the step on a micro-batch, and returns what the Accumulator is to add up."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _splitting(self, batch: Any, args: tuple[Any, ...]) -> Iterator[None]:
        def refuse(*_: Any, **__: Any) -> None:
            raise _Communicates(
                f"`{self._name}` talks to the other ranks, which would hang where their splits "
                "differ. Leave that out: a loss that couples samples sees those of all ranks."
            )

        self._args, trainer = args, self._trainer
        refused = dict.fromkeys(_COLLECTIVES if trainer.world_size > 1 else (), refuse)
        with (
            replaced(trainer.strategy, **refused),
            self._effects.listening(self._accumulator.reader.read(batch).samples),
            self._around_batch(),
        ):
            yield

    def _commit(self, outputs: list[Call], report: StepReport, loss: Tensor | None) -> Any:
        calls, strategy = unique(outputs), self._accumulator.strategy
        if strategy.size > 1 and report.whole_loss and calls[0].samples == report.samples:
            start = sum(strategy.gather(len(outputs))[: strategy.rank])
            calls[0].keep_rows(slice(start, start + len(outputs)))
        with self._precision():
            return self._effects.commit(calls, {**report.losses, "loss": report.loss}, loss)


class _TrainingStep(_Step):
    def __init__(self, trainer: Any, name: str, options: Mapping[str, Any]) -> None:
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        options = {**options, "scaler": self._scaler, "optimizers": trainer.optimizers}
        super().__init__(trainer, name, trainer.strategy.model, options)

    def __call__(self, batch: Any, *args: Any) -> Any:
        gradients = _PendingGradients(self._trainer, self._scaler)
        with self._splitting(batch, args), gradients.collecting():
            report = self._accumulator.backward(batch)
        return self._commit(report.outputs, report, gradients.stand_in(report.loss))

    def _run(self, batch: Any, call: Call) -> dict[str, Any]:
        def step() -> tuple[Any, Tensor | None]:
            with self._around_forward():
                result = self._module.training_step(batch, *self._args)
            loss = result.get("loss") if isinstance(result, Mapping) else result
            if result is not None and not isinstance(loss, Tensor):
                raise TypeError(
                    f"`training_step` returned a {type(result).__name__} without a loss. It must "
                    'return a tensor, a dict with a "loss", or None to skip the batch.'
                )
            return result, loss

        loss, named = self._effects.deferred(call, step)
        if loss is not None:
            return named | {"loss": loss}
        # This loss adds no gradient. By the other name, the Accumulator notices if only some
        # micro-batches are skipped, and then lets the step decide for the whole batch.
        nothing = torch.zeros((), device=self._module.device, requires_grad=True)
        return named | {"loss": nothing, "skipped": nothing.detach()}


class _EvaluationStep(_Step):
    """Each rank evaluates by itself, as it does in Lightning."""

    def __init__(self, trainer: Any, name: str, options: Mapping[str, Any]) -> None:
        super().__init__(trainer, name, trainer.lightning_module, options)
        self._is_split = True
        self._in_training: list[nn.Module] = []

    def __call__(self, batch: Any, *args: Any) -> Any:
        if not self._is_split:
            strategy = self._trainer.strategy
            return getattr(type(strategy), self._name)(strategy, batch, *args)
        self._in_training = [module for module in modules_of(self._module) if module.training]
        outputs: list[Call] = []
        try:
            with self._splitting(batch, args):
                report = self._accumulator.evaluate([batch], lambda got, _: outputs.extend(got))
        except _Communicates:
            self._is_split = False
            text = f"`{self._name}` is not split, since it talks to the other ranks."
            warnings.warn(text, stacklevel=2)
            return self(batch, *args)
        return self._commit(outputs, report, None)

    def _run(self, batch: Any, call: Call) -> dict[str, Any]:
        for module in self._in_training:  # `evaluate` would switch off Monte Carlo dropout.
            module.training = True
        # Made first, since each `.item()` before the "loss" exists would cost another call.
        no_loss = torch.zeros((), device=self._module.device)
        step = getattr(self._module, self._name)
        with self._around_forward():
            _, named = self._effects.deferred(call, lambda: (step(batch, *self._args), None))
        return named | {"loss": no_loss}


class _PendingGradients:
    """Holds a split step's gradients, since Lightning zeroes `.grad` after `training_step`.

    Lightning then calls `backward` on a stand-in for the loss, whose hook puts the gradients in
    place. They are scaled as the stand-in was, for example by `accumulate_grad_batches`.
    """

    def __init__(self, trainer: Any, scaler: Any) -> None:
        self._trainer, self._scaler = trainer, scaler
        self._pending: list[tuple[Tensor, Tensor]] | None = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Takes the gradients that are computed inside, and leaves `.grad` as it was."""
        trainer = self._trainer
        trained = [p for o in trainer.optimizers for g in o.param_groups for p in g["params"]]
        if self._are_stale():  # Freed now, so that two sets of gradients need not fit.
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
            self._pending = [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None]
        finally:
            for leaf, grad in earlier:
                leaf.grad = grad

    def stand_in(self, loss: Tensor) -> Tensor:
        leaf = loss.detach().clone().requires_grad_()
        leaf.register_hook(self._deliver)
        return leaf

    @torch.no_grad()
    def _deliver(self, factor: Tensor) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            raise RuntimeError(
                "AutoAccumCallback has one gradient for each `training_step`, but `backward` has "
                "run twice. Use manual optimization and `Accumulator.backward` instead."
            )
        if self._scaler is not None:  # The gradients have been scaled already.
            factor = factor / self._scaler.scale(torch.ones_like(factor))
        by_device: dict[torch.device, list[Tensor]] = {}
        for _, grad in pending:
            by_device.setdefault(grad.device, []).append(grad)
        for device, grads in by_device.items():
            torch._foreach_mul_(grads, factor.to(device))
        for leaf, grad in pending:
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

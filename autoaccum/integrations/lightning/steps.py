"""Runs one of a module's steps through an Accumulator, as if once on the whole batch."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn

from autoaccum.accumulator import Accumulator
from autoaccum.errors import SplitWarning
from autoaccum.integrations.attributes import replaced
from autoaccum.integrations.lightning.call import Call
from autoaccum.integrations.lightning.effects import Effects
from autoaccum.integrations.lightning.gradients import WaitingGradients
from autoaccum.reports import StepReport
from autoaccum.rollback.snapshot import modules_of

_NOTHING = contextlib.nullcontext()
_CONTEXTS = {"training_step": "train", "validation_step": "val", "test_step": "test"}
_COLLECTIVES = ("all_gather", "reduce", "broadcast", "barrier", "reduce_boolean_decision")
_SKIPS = (
    "This loss cannot be split exactly: `training_step` returned None for some micro-batches "
    'only, and they added nothing. Pass `reduction="whole"` to let it decide for the whole batch.'
)


_RATES = (
    "`training_step` changes the learning rate each time that it is called, which is now several "
    "times a batch. Return the scheduler from `configure_optimizers`, or step it in "
    "`on_train_batch_start`."
)


class _Communicates(ValueError):
    pass


class _Accumulator(Accumulator):
    _HOW_TO_DECLARE = (
        'If it is only a mean over samples, pass `reduction="mean"` to AutoAccumCallback. If they '
        "do not lie along the first dimension, pass `split_batch=`."
    )


class _Step:
    def __init__(self, trainer: Any, name: str, model: nn.Module, options: Mapping[str, Any]):
        self._trainer, self._module, self._name = trainer, trainer.lightning_module, name
        self._model, self._options = model, options
        self._accumulator = _Accumulator(model, self._loss, **options)
        self._effects = Effects(self._module, self._accumulator.budget.memory)
        self._args: tuple[Any, ...] = ()
        plugin = trainer.precision_plugin
        self._precision = getattr(plugin, f"{_CONTEXTS[name]}_step_context")
        self._is_mixed = isinstance(plugin, MixedPrecision)

    def _loss(self, _: nn.Module, batch: Any) -> tuple[Any, list[Call]]:
        call = Call(self._accumulator.reader.read(batch).samples)
        with self._effects.held_back(call), self._precision() if self._is_mixed else _NOTHING:
            result = self._run(batch)
            self._effects.note_result(call, result, returned := self._loss_in(result, call))
        loss = self._to_add_up(call, returned)
        call.scalars = {}
        if loss is None:  # Nothing counts, and the Accumulator still finds a gradient.
            loss = torch.zeros((), device=self._module.device, requires_grad=True)
        return loss, [call] * call.samples

    def _run(self, batch: Any) -> Any:
        return getattr(self._module, self._name)(batch, *self._args)

    def _loss_in(self, result: Any, call: Call) -> Any:
        """What stands for the loss in a result, if it is to be replaced."""
        raise NotImplementedError

    def _to_add_up(self, call: Call, returned: Any) -> Any:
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
            # Autocast is for forward passes alone. Other precisions set the default dtype.
            _NOTHING if self._is_mixed else self._precision(),
        ):
            yield

    def _commit(self, outputs: list[Call], report: StepReport, loss: Tensor | None) -> Any:
        calls, strategy = list({id(c): c for c in outputs}.values()), self._accumulator.strategy
        if strategy.size > 1 and report.whole_loss and calls[0].samples == report.samples:
            start = sum(strategy.gather(len(outputs))[: strategy.rank])
            calls[0].keep_rows(slice(start, start + len(outputs)))
        with self._precision():
            return self._effects.commit(calls, report.losses or {"loss": report.loss}, loss)


class TrainingStep(_Step):
    def __init__(self, trainer: Any, name: str, options: Mapping[str, Any]) -> None:
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        options = {**options, "scaler": self._scaler, "optimizers": trainer.optimizers}
        super().__init__(trainer, name, trainer.strategy.model, options)

    def __call__(self, batch: Any, *args: Any) -> Any:
        gradients = WaitingGradients(self._trainer, self._scaler)
        self._rates: list[list[float]] = []  # After each call.
        with self._splitting(batch, args), gradients.collecting():
            report = self._accumulator.backward(batch)
        if len({bool(call.losses) for call in report.outputs}) > 1:
            warnings.warn(_SKIPS, SplitWarning, stacklevel=2)
        if any(rates != self._rates[0] for rates in self._rates):
            warnings.warn(_RATES, SplitWarning, stacklevel=2)
        return self._commit(report.outputs, report, gradients.stand_in(report.loss))

    def _run(self, batch: Any) -> Any:
        result = super()._run(batch)
        rates = (group.get("lr") for o in self._trainer.optimizers for group in o.param_groups)
        self._rates.append([rate for rate in rates if isinstance(rate, float)])
        return result

    def _to_add_up(self, call: Call, returned: Any) -> Any:
        if returned is not None:
            call.losses = {"loss": returned.detach().flatten()[0].clone()}
        return returned

    def _loss_in(self, result: Any, call: Call) -> Any:
        loss = result.get("loss") if isinstance(result, Mapping) else result
        if result is not None and not isinstance(loss, Tensor):
            raise TypeError(
                f"`training_step` returned a {type(result).__name__} without a loss. It must "
                'return a tensor, a dict with a "loss", or None to skip the batch.'
            )
        return loss


class EvaluationStep(_Step):
    """Each rank evaluates by itself, as it does in Lightning."""

    def __init__(self, trainer: Any, name: str, options: Mapping[str, Any]) -> None:
        super().__init__(trainer, name, trainer.lightning_module, options)
        self._has_graph = self._is_split = True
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
        except RuntimeError as error:
            if not self._has_graph or "requires grad" not in str(error):
                raise
            self._has_graph = False  # It exports tensors, and has never had to detach them.
            self._accumulator = _Accumulator(self._model, self._loss, **self._options)
        else:
            return self._commit(outputs, report, None)
        return self(batch, *args)

    def _run(self, batch: Any) -> Any:
        for module in self._in_training:  # As for Monte Carlo dropout.
            module.training = True
        with _NOTHING if self._has_graph else torch.no_grad():
            return super()._run(batch)

    def _loss_in(self, result: Any, call: Call) -> None:
        for name, value in result.items() if isinstance(result, Mapping) else [("loss", result)]:
            if "loss" in str(name).lower():
                call.note_scalar(value)

    def _to_add_up(self, call: Call, returned: Any) -> Any:
        """Any of its scalars may be the one that is monitored, so all are named losses: if one
        couples the samples, so does their sum."""
        named = {
            name: value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
            for name, value in call.scalars.items()
        }
        call.losses = {name: value.detach().clone() for name, value in named.items()}
        return named or None

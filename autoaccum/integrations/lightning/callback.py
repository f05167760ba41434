"""Puts split steps in the place of the strategy's own, for as long as Lightning runs."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from autoaccum.accumulator import Accumulator
from autoaccum.integrations.attributes import replaced
from autoaccum.integrations.lightning.steps import EvaluationStep, TrainingStep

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
        self._replacing: contextlib.ExitStack | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "predict":
            return
        if problem := _problem(trainer, pl_module, trains=stage == "fit"):
            raise ValueError(f"AutoAccumCallback cannot be used with {problem}")
        steps: dict[tuple[str, Any], Callable[..., Any]] = {}

        def run(name: str, batch: Any, *args: Any) -> Any:
            # Made on first use, since only then are the module and the optimizer wrapped.
            if (key := (name, args[1:])) not in steps:  # Each loader may have a loss of its own.
                kind = TrainingStep if name == "training_step" else EvaluationStep
                steps[key] = kind(trainer, name, self._options)
            return steps[key](batch, *args)

        names = ("training_step", "validation_step", "test_step")
        self.teardown(trainer, pl_module, stage)
        self._replacing = contextlib.ExitStack()
        self._replacing.enter_context(
            replaced(trainer.strategy, **{name: partial(run, name) for name in names})
        )

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._replacing:
            self._replacing.close()
        self._replacing = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")


def _problem(trainer: Any, module: Any, trains: bool) -> str | None:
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

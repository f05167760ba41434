"""The Accumulator: puts a step together for each call. The retry loop is in step/retry.py."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autoaccum import state as saved
from autoaccum.arguments import as_list
from autoaccum.batch.containers import map_tensors
from autoaccum.batch.merge import DeviceOutputs, Outputs
from autoaccum.batch.split import BatchReader, SplitBatch
from autoaccum.checks.caveats import Caveats
from autoaccum.checks.way import KnownLoss, MayBeOneBatch, Way
from autoaccum.internals.modes import eval_mode, with_gradients
from autoaccum.loss.objective import Objective
from autoaccum.memory.sizes import Size
from autoaccum.memory.tracker import uncounted
from autoaccum.model.default_loss import ComputeLoss, DefaultLoss, choose_loss
from autoaccum.model.tracked import TrackedModel
from autoaccum.parallel.detect import strategy_for
from autoaccum.parallel.strategy import Recalled, Strategy
from autoaccum.passes.evaluate import Evaluate, OnOutputs, hand_over
from autoaccum.passes.predict import Function, Predict, default_prediction
from autoaccum.passes.stream import Stream
from autoaccum.passes.train import Train
from autoaccum.passes.two_stage import EvaluateInStages, TrainInStages, TwoStage
from autoaccum.planning.budget import Budget
from autoaccum.planning.planner import Planner, required_parts
from autoaccum.planning.probe import Cost
from autoaccum.planning.setting import Auto, parse_grad_accum
from autoaccum.reports import StepReport
from autoaccum.rollback.placement import Placement
from autoaccum.step.backward import Backward
from autoaccum.step.ladder import Ladder
from autoaccum.step.retry import Step
from autoaccum.step.transaction import Pass, Transaction


class Accumulator:
    """Computes a batch's gradient in as many micro-batches as the memory needs.

    Args:
        model: Any module, also one wrapped in DDP or sharded with `fully_shard`.
        compute_loss: `compute_loss(model, batch)` gives a scalar, a dict of named scalars, a
            `Loss` or a list of `Loss`, alone or as `(loss, extra outputs)`. Without it, an
            `(inputs, targets)` batch gets `criterion(model(inputs), targets)` and a mapping gets
            `model(**batch).loss`.
        criterion: The loss for `(inputs, targets)` batches; cross-entropy by default.
        grad_accum: "auto", `Auto(...)`, or a fixed number of micro-batches that is never retried.
        memory_limit: Bytes, a size such as "6GB", or a fraction of the device.
        reduction: "mean" or "sum" over the samples, in place of what the loss's graph shows.
            "whole" runs the loss once on the whole batch, and splits the module calls inside it.
        split_batch: `split_batch(batch)` gives the number of samples and a function that takes a
            slice of them.
        batchnorm_group: Makes BatchNorm normalise fixed groups of this many samples. "batch"
            keeps each batch whole, and saves memory in other ways.
        precision: "bf16" or "fp16" runs forward passes under autocast.
        scaler: A `GradScaler`. Unscaling and stepping stay with the caller.
        optimizers: Only so that a step can leave room for their state and their own step.
    """

    # The end of a warning. A subclass for another trainer may know a better cure.
    _HOW_TO_DECLARE = (
        "If it is only a mean or sum over samples, return `Loss(total, count)` or pass "
        "`reduction=`. If they do not lie along the first dimension, pass `split_batch=`."
    )
    _ANNOUNCES = True  # The first step that is split.

    def __init__(
        self,
        model: nn.Module,
        compute_loss: ComputeLoss | None = None,
        *,
        criterion: Callable[..., Any] | None = None,
        grad_accum: int | str | Auto = "auto",
        memory_limit: Size | None = None,
        reduction: str | None = None,
        split_batch: SplitBatch | None = None,
        batchnorm_group: int | str | None = None,
        precision: str = "fp32",
        scaler: torch.amp.GradScaler | None = None,
        optimizers: Optimizer | Iterable[Optimizer] | None = None,
    ) -> None:
        self._setting = parse_grad_accum(grad_accum)
        loss = choose_loss(compute_loss, criterion)
        if scaler is not None and (isinstance(scaler, type) or not hasattr(scaler, "scale")):
            raise TypeError(
                f"`scaler` must be a GradScaler, not {scaler!r}. Pass `torch.amp.GradScaler()`, "
                "or leave it out."
            )
        self.strategy = strategy = strategy_for(model)
        self._model = TrackedModel(strategy.unwrap(model), batchnorm_group, precision)
        group = None if isinstance(batchnorm_group, str) else batchnorm_group or 1
        if group is None and required_parts(self._setting, 2**62, 1) > 1:
            raise ValueError(
                '`batchnorm_group="batch"` never cuts a batch. Leave out `max_microbatch_size` or '
                "the number for `grad_accum`, or give a size for the groups."
            )
        self.reader = BatchReader(split_batch, group, _config_of(model))
        self._optimizers, self._limit, self._scaler = as_list(optimizers), memory_limit, scaler
        self._start_planning()
        self._in_stages = isinstance(loss, TwoStage)
        self._whole_by = (
            "`TwoStage`" if self._in_stages else '`reduction="whole"`' * (reduction == "whole")
        )
        if self._whole_by and strategy.why_not_whole:
            raise ValueError(
                f"{self._whole_by} cannot be retried safely. {strategy.why_not_whole}."
            )
        self.reader.cuts_documents = not (reduction or self._in_stages)  # No check would run.
        caveats = Caveats(self._HOW_TO_DECLARE)
        known = partial(KnownLoss.new, strategy=strategy, reader=self.reader, caveats=caveats)
        self._losses = {"training": known(Objective(self._model, loss, reduction, trains=True))}
        if isinstance(loss, DefaultLoss):
            loss = dataclasses.replace(loss, evaluating=True)
        self._losses["evaluation"] = known(Objective(self._model, loss, reduction, trains=False))

    def backward(self, batch: Any) -> StepReport:
        """Adds to each `.grad` what `compute_loss(model, batch).backward()` would.

        If it raises, gradients, buffers and random state are as they were before the call.
        """
        return self.backward_all((batch,))

    def backward_all(self, batches: Iterable[Any]) -> StepReport:
        """Like `backward`, for any iterable of batches as if they were one. It is read once."""
        with self.strategy.sharing_errors(), with_gradients():
            return self._report(self._train, self._losses["training"].objective, batches)

    def evaluate(self, batches: Iterable[Any], on_outputs: OnOutputs | None = None) -> StepReport:
        """The loss of all `batches` as one, in eval mode, with an automatic split of its own.

        `on_outputs(outputs, targets)` is called once for each finished batch.
        """
        with self.strategy.sharing_errors(), with_gradients(), eval_mode(self._model.module):
            objective = self._losses["evaluation"].objective
            return self._report(partial(self._evaluate, on_outputs), objective, batches)

    def predict(self, batch: Any, function: Function | None = None) -> Any:
        """`function(model, micro_batch)` over a batch, in eval mode and without gradients.

        The outputs come joined, in order, on the CPU. The default function is the model itself.
        """
        return self.predict_all((batch,), function)

    def predict_all(self, batches: Iterable[Any], function: Function | None = None) -> Any:
        """Like `predict`, for any iterable of batches."""
        model, strategy, outputs = self._model, self.strategy.lockstep, Outputs()
        with strategy.sharing_errors(), eval_mode(model.module):
            several = self._begin(batches, strategy, trains=False)
            transaction = Transaction(model, strategy, outputs, several)
            step = Step(transaction, self._planners["prediction"], self.reader)
            work = Predict(model, function or default_prediction, outputs)
            with transaction:
                with step.reading(batches) as own:
                    for batch in own:
                        step.run(work, batch)
                model.buffer_changes.warn_of_losses()
                return outputs.joined()

    def state_dict(self) -> dict[str, Any]:
        """What has been learned about the memory and the loss, as plain values."""
        return saved.save(self._planners, self._losses, self.reader)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved.load(state, self._planners, self._losses, self.reader)

    def costs(self, batch: Any) -> Iterator[tuple[Cost, str]]:
        """The memory of training's micro-batches, by samples: as they are, and then with each
        saving and its name. The trials are rolled back."""
        sample, level = self.reader.read(batch, grouped=False), 0
        while True:
            step, way, backward = self._training_step(several=False)
            work = self._pass_for_one_batch(step.transaction, way, backward)
            ladder = Ladder(work, step.transaction, step.planner, sample, self._model.snapshot())
            if (cost := ladder.cost_at(level)) is not None:
                yield cost, str(ladder.at(level))
            if not (higher := ladder.above(level)):
                return
            level = higher[0]

    def findings(self) -> str:
        """In words, how training runs its loss and what the latest check found."""
        return self._losses["training"].objective.findings()

    def _start_planning(self) -> None:
        model, setting = self._model, self._setting
        self.budget = budget = Budget(model.module, model.devices, self._optimizers, self._limit)
        self.strategy.memory = budget.memory
        self._placement = Placement(budget, self.strategy.size)
        automatic = setting if isinstance(setting, Auto) else Auto(trim_padding=False)
        self._planners = {
            "training": Planner(setting, budget, self.reader.group or 1, "grad_accum"),
            "evaluation": Planner(automatic, budget, 1, "evaluation split"),
            "prediction": Planner(automatic, budget, 1, "prediction split"),
        }

    def _begin(self, batches: Iterable[Any], strategy: Strategy, trains: bool) -> bool:
        """Whether any rank may have more than one batch."""
        if not isinstance(batches, tuple) and isinstance(batches, torch.Tensor | Mapping):
            raise TypeError("This is one batch where batches are expected. Put it in a list.")
        strategy.reset()  # After a forward pass alone, FSDP2 shows other parameters.
        if self._model.refresh():
            self._start_planning()
        count = len(batches) if isinstance(batches, list | tuple) else None
        return strategy.roll_call(count, trains, not self._planners["training"].changes_batch)

    def _report(
        self,
        run: Callable[[Iterable[Any], bool], StepReport],
        objective: Objective,
        batches: Iterable[Any],
    ) -> StepReport:
        if objective.wants_whole or (self._in_stages and objective.trains):
            batches = _listed_if_one(batches)
        several = self._begin(batches, self.strategy, objective.trains)
        remaining = itertools.chain(batches)
        try:
            return run(remaining, several)
        except Recalled:
            pass
        except MayBeOneBatch as start:
            start.rng.restore()
            batches = itertools.chain(start.read, remaining)
        return self._report(run, objective, batches)

    def _train(self, batches: Iterable[Any], several: bool) -> StepReport:
        if several and self._whole_by:
            raise ValueError(
                f"{self._whole_by} needs all of a step's samples at once. Put them in one loader "
                "batch instead of using `backward_all` or `batches_per_step`."
            )
        step, way, backward = self._training_step(several)
        with step.transaction:
            with step.reading(batches) as own:
                if several:
                    Stream(step, way, backward).run_all(own)
                else:
                    for batch in own:
                        step.run(self._pass_for_one_batch(step.transaction, way, backward), batch)
            return step.finish()

    def _training_step(self, several: bool) -> tuple[Step, Way, Backward]:
        strategy, planner = self.strategy, self._planners["training"]
        way = Way(self._losses["training"], several, planner.retries, self._in_stages)
        backward = Backward(
            way.objective, strategy, planner, self._placement, self._scaler, several
        )
        outputs = DeviceOutputs(self.budget.memory, planner.offloads_outputs)
        transaction = Transaction(self._model, strategy, outputs, several, way, backward)
        return Step(transaction, planner, self.reader, self._ANNOUNCES), way, backward

    def _pass_for_one_batch(self, transaction: Transaction, way: Way, backward: Backward) -> Pass:
        if self._in_stages:
            return TrainInStages(way.objective, backward, self.strategy)
        return Train(way, backward, transaction.outputs, self.strategy)

    def _evaluate(
        self, on_outputs: OnOutputs | None, batches: Iterable[Any], several: bool
    ) -> StepReport:
        strategy, planner, outputs = self.strategy, self._planners["evaluation"], Outputs()
        way = Way(self._losses["evaluation"], several, planner.retries, self._in_stages)
        step = Step(Transaction(self._model, strategy, outputs, several, way), planner, self.reader)
        wanted = outputs if on_outputs else None
        work: Pass = Evaluate(way, wanted, strategy)
        if self._in_stages:
            work = EvaluateInStages(way.objective, wanted, strategy)
        with step.transaction:
            with step.reading(batches) as own:
                for batch in own:
                    step.run(work, batch)
                    if on_outputs:
                        hand_over(outputs, batch, on_outputs)
            return step.finish()


def _listed_if_one(batches: Iterable[Any]) -> Iterable[Any]:
    """Reads ahead, to tell one batch from a stream."""
    if isinstance(batches, list | tuple | torch.Tensor | Mapping):
        return batches
    iterator = iter(batches)
    with uncounted():  # A copy, since a loader may use the same memory for its next batch.
        read = [map_tensors(_copy_of_data, batch) for batch in itertools.islice(iterator, 1)]
        read += itertools.islice(iterator, 1)
    return read if len(read) < 2 else itertools.chain(read, iterator)


def _copy_of_data(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.requires_grad else tensor.clone()


def _config_of(model: nn.Module) -> Any:
    """That of the outermost Transformers model, inside any wrappers."""
    return next((m.config for m in model.modules() if "config" in vars(m)), None)

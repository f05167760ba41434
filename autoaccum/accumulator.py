"""The Accumulator: puts a step together for each call. The retry loop is in `step.py`."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoaccum import state as saved
from autoaccum._torch import NOTHING, eval_mode, with_gradients
from autoaccum.accumulate import Stream, Train
from autoaccum.attempt import Backward, Mode, Pass, Result
from autoaccum.batch.layout import SplitBatch
from autoaccum.batch.merge import DeviceOutputs, Outputs
from autoaccum.batch.split import BatchReader
from autoaccum.distributed import strategy_for
from autoaccum.distributed.samplers import without_padding
from autoaccum.evaluate import Evaluate, OnOutputs, hand_over
from autoaccum.interrupts import HeldInterrupts
from autoaccum.layers.checkpointing import CannotSave
from autoaccum.loss.means import AnnouncedWrites
from autoaccum.loss.objective import ComputeLoss, Objective, choose_loss
from autoaccum.loss.record import LOSS
from autoaccum.memory.budget import Budget
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.planner import Planner
from autoaccum.memory.probe import Cost
from autoaccum.messages import Messages
from autoaccum.model import TrackedModel
from autoaccum.predict import Function, Predict
from autoaccum.step import NeedsItsBatch, Step, Task
from autoaccum.types import Auto, Size, StepReport, TwoStage, as_list, parse_grad_accum
from autoaccum.unsupported import SetUp
from autoaccum.whole_batch.two_stage import Staged

_NO_BATCHES = "There are no batches. Is the loader empty, or an iterator used up?"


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
        reduction: "mean" or "sum" over the samples, in place of a check of the loss.
            "whole" runs the loss once on the whole batch, and computes its tensors in chunks.
        split_batch: `split_batch(batch)` gives the number of samples and a function that takes a
            slice of them.
        batchnorm_group: Makes BatchNorm normalise fixed groups of this many samples, which is
            faster to split. By default, and with "batch", it normalises the whole batch.
        precision: "bf16" or "fp16" runs forward passes under autocast.
        scaler: A `GradScaler`. Unscaling and stepping stay with the caller.
        optimizers: Only so that a step can leave room for their state and their own step.
    """

    # The end of a warning or a refusal. A subclass for another trainer may know a better cure.
    _HOW_TO_DECLARE = (
        "If it is only a mean or sum over samples, return `Loss(total, count)` or pass "
        "`reduction=`. If they do not lie along the first dimension, pass `split_batch=`."
    )
    _IS_QUIET = False  # Whether the first split step goes unannounced.
    _HAS_PAIRS = False  # Whether each sample is a pair, whose halves the loss takes apart itself.
    _HAS_LOGS = False  # Whether the named losses of training are values for a log.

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
        self._optimizers, self._limit, self._scaler = as_list(optimizers), memory_limit, scaler
        whole = '`reduction="whole"`' if reduction == "whole" else None
        whole = "`TwoStage`" if isinstance(loss, TwoStage) else whole
        self._setup = SetUp(model, self._optimizers, whole)
        self.strategy = strategy = strategy_for(model)
        self._model = TrackedModel(strategy.unwrap(model), batchnorm_group, precision)
        group = self._model.batchnorm.group if self._model.batchnorm else 1
        # The variables that these can reach are rolled back. An adapter adds its user's code.
        self.roots = self._model.roots = {"self": loss}
        self.reader = BatchReader(split_batch, group, _config_of(model))
        self._objectives = [
            Objective(self._model, Staged(loss, trains), "whole", trains)
            if isinstance(loss, TwoStage)
            else Objective(self._model, loss, reduction, trains)
            for trains in (True, False)
        ]
        for objective in self._objectives:
            objective.has_pairs = self._HAS_PAIRS
        self._objectives[0].has_logs = self._HAS_LOGS and strategy.size > 1
        self._settle_on_device()

    def backward(self, batch: Any) -> StepReport:
        """Adds to each `.grad` what `compute_loss(model, batch).backward()` would.

        If it raises, gradients, buffers and random state are as they were before the call.
        """
        return self.backward_all((batch,))

    def backward_all(self, batches: Iterable[Any]) -> StepReport:
        """Like `backward`, for several batches as if they were one.

        A list or tuple is in hand, and is joined if it can be. Any other iterable is read once.
        """
        with HeldInterrupts() as ctrl_c, self.strategy.sharing_errors(), with_gradients():
            self._begin(batches, trains=True)
            if isinstance(batches, list | tuple):
                return self._train_in_hand(batches)
            return self._train_on_stream(ctrl_c.interruptible(batches))

    def evaluate(self, batches: Iterable[Any], on_outputs: OnOutputs | None = None) -> StepReport:
        """The loss of all `batches` as one, in eval mode, with an automatic split of its own.

        `on_outputs(outputs, targets)` is called once for each finished batch.
        """
        with (
            HeldInterrupts() as ctrl_c,
            self.strategy.sharing_errors(),
            with_gradients(),
            eval_mode(self._model.module),
        ):
            self._begin(batches)
            task, outputs = self._tasks["evaluation"], Outputs()
            is_one = isinstance(batches, list | tuple) and len(batches) == 1
            work = Evaluate(self._objectives[1], on_outputs is not None, is_stream=not is_one)
            parts = task, self._model, self.strategy, self.reader, outputs
            with Step(*parts, is_stream=not is_one, hands_over_outputs=work.wants_outputs) as step:
                batches = ctrl_c.interruptible(without_padding(batches, self.strategy))
                for own in step.each_batch(batches):
                    work.take_in(step.run(work, own))
                    if on_outputs:
                        hand_over(outputs, next(iter(own), None), on_outputs)
                return self._report(step, step.close(work))

    def predict(self, batch: Any, function: Function | None = None) -> Any:
        """`function(model, micro_batch)` over a batch, in eval mode and without gradients.

        The outputs come joined, in order, on the CPU. The default function is the model itself.
        """
        return self.predict_all((batch,), function)

    def predict_all(self, batches: Iterable[Any], function: Function | None = None) -> Any:
        """Like `predict`, for any iterable of batches."""
        model, strategy, outputs = self._model, self.strategy.lockstep, Outputs()
        with HeldInterrupts() as ctrl_c, strategy.sharing_errors(), eval_mode(model.module):
            self._begin(batches)
            task, work = self._tasks["prediction"], Predict(model, function)
            with Step(task, model, strategy, self.reader, outputs, is_stream=True) as step:
                for own in step.each_batch(ctrl_c.interruptible(batches)):
                    step.run(work, own)
                if not step.batches_done and strategy.size == 1:
                    raise ValueError(_NO_BATCHES)
                return outputs.joined()

    def state_dict(self) -> dict[str, Any]:
        """The learned splits, and the mode that the loss runs in, as plain values."""
        return saved.save(self._tasks)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved.load(state, self._tasks)

    def costs(self, batch: Any) -> Iterator[tuple[Cost, str]]:
        """The memory of training's micro-batches, by samples: as they are, and then with each
        saving and its name. The probes are rolled back."""
        self._begin((batch,), trains=True)
        sample, level, unsaveable = self.reader.read(batch, grouped=False), 0, frozenset[type]()
        while True:
            with (
                HeldInterrupts(),
                with_gradients(),
                self._training_step(Outputs(), is_stream=False) as step,
            ):
                search = step.begin(self._training_pass(), [sample])
                search.facts = step.facts._replace(unsaveable=unsaveable)
                try:
                    found = [(search.cost(sample, level), str(search.saving(level)))]
                except CannotSave as refusal:
                    unsaveable, found = unsaveable | {refusal.kind}, []
                finally:
                    self._backward.grads.roll_back()
            yield from found
            if not (higher := search.levels_above(level)):
                return
            level = higher[0]

    @contextlib.contextmanager
    def rolled_back(self) -> Iterator[None]:
        """Surrounds an adapter's own call of the loss, which is to leave no trace."""
        is_stateful = any(task.facts.stateful for task in self._tasks.values())
        with self._model:
            before = self._model.snapshot()
            try:
                with AnnouncedWrites() if is_stateful else NOTHING:
                    yield
            finally:
                before.restore()

    def findings(self) -> str:
        """In words, how training runs its loss."""
        facts = self._tasks["training"].facts
        if facts.whole_batch:
            return f"The loss runs in whole-batch mode, because {facts.whole_batch}."
        if facts.stateful:
            return f"The loss runs in whole-batch mode, since each call changes `{facts.stateful}`."
        if self._model.needs_whole_batch():
            return "The loss runs in whole-batch mode, for the statistics of the whole batch."
        if facts.sums_first:
            return "The loss is a function of sums, which are taken in a pass of their own."
        return "It runs in one pass, as a function of sums." if facts.forms else ""

    def _settle_on_device(self) -> None:
        model, setting, strategy = self._model, self._setting, self.strategy
        self.budget = budget = Budget(model.module, model.devices, self._optimizers, self._limit)
        strategy.memory = budget.memory
        automatic = setting if isinstance(setting, Auto) else Auto(trim_padding=False)
        planners = {
            "training": Planner(setting, budget, self.reader.group, "grad_accum"),
            "evaluation": Planner(automatic, budget, 1, "evaluation split"),
            "prediction": Planner(automatic, budget, 1, "prediction split"),
        }
        self._tasks = {
            name: Task(
                model,
                planner,
                objective,
                Messages(self._HOW_TO_DECLARE, strategy.where, self._IS_QUIET),
            )
            for (name, planner), objective in itertools.zip_longest(
                planners.items(), self._objectives
            )
        }
        self._backward = Backward(model, strategy, planners["training"], self._scaler)

    def _begin(self, batches: Iterable[Any], trains: bool = False) -> None:
        if type(batches) is not tuple and isinstance(batches, Tensor | Mapping):
            raise TypeError("This is one batch where batches are expected. Put it in a list.")
        if self.strategy.is_sharded:
            self.strategy.reset()  # After a forward pass alone, FSDP2 shows other parameters.
        if self._model.refresh():
            self._settle_on_device()
        self._setup.check_step(self._model.parameters if trains else None)

    def _training_step(self, outputs: Outputs, is_stream: bool) -> Step:
        task = self._tasks["training"]
        return Step(
            task, self._model, self.strategy, self.reader, outputs, self._backward, is_stream
        )

    def _training_pass(self) -> Pass:
        return Train(self._objectives[0], self._backward)

    def _train_in_hand(self, batches: Any) -> StepReport:
        if not batches and self.strategy.size == 1:
            raise ValueError(_NO_BATCHES)
        outputs = DeviceOutputs(self.budget.memory, self._tasks["training"].facts.offloads_outputs)
        with self._training_step(outputs, is_stream=False) as step:
            result = step.run(self._training_pass(), list(map(step.read, batches)))
            return self._commit(step, result, outputs)

    def _train_on_stream(self, batches: Iterator[Any]) -> StepReport:
        outputs = DeviceOutputs(self.budget.memory, self._tasks["training"].facts.offloads_outputs)
        work, own = Stream(self._objectives[0], self._backward), list[Any]()
        try:
            with self._training_step(outputs, is_stream=True) as step:
                for own in step.each_batch(batches):
                    work.take_in(step.run(work, own))
                result = step.close(work)
                with self.budget.limited():
                    self._backward.grads.hold()
                    self._backward.grads.merge(result.carried)
                    result = step.prepare_to_commit(result)
                self.strategy.attempt(lambda: None)  # The reduction needs a vote before it.
                return self._commit(step, result, outputs)
        except NeedsItsBatch as refusal:
            if self.strategy.any(list(itertools.islice(batches, 1))):
                assert step.rng is not None
                step.rng.restore()
                raise ValueError(*refusal.args) from None
        return self._train_in_hand([batch.data for batch in own])

    def _commit(self, step: Step, result: Result, outputs: Outputs) -> StepReport:
        report = self._report(step, result)
        if outputs.offloading != step.facts.offloads_outputs:
            step.facts = step.facts._replace(offloads_outputs=outputs.offloading)
        with self.budget.limited():
            if result.samples:
                self.strategy.reduce()
            self._backward.grads.commit()
        return report

    def _report(self, step: Step, result: Result) -> StepReport:
        if not result.samples and self.strategy.size == 1:
            raise ValueError(_NO_BATCHES)
        losses, device = {}, self._model.device
        # Not in bf16, which would hide slow progress.
        is_double = result.values and result.values[LOSS].dtype is torch.float64
        dtype = torch.float64 if is_double else torch.float32
        for name, value in result.values.items():
            if value.ndim or value.dtype is not dtype or value.device != device:
                move = functools.partial(value.reshape(()).to, non_blocking=value.is_cpu)
                value = outlasting_oom(functools.partial(move, device, dtype))
            losses[name] = value
        loss = losses.pop(LOSS) if losses else torch.zeros((), device=device)
        effort = step.most_parts, step.retries, step.peak
        is_whole = step.mode is Mode.WHOLE_BATCH
        return StepReport(loss, result.samples, *effort, result.outputs, is_whole, losses)


def _config_of(model: nn.Module) -> Any:
    """That of the outermost Transformers model, inside any wrappers."""
    return next((m.config for m in model.modules() if "config" in vars(m)), None)

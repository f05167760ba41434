"""The Accumulator, and the one retry loop behind training, evaluation and prediction."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from autoaccum.batch.batch import Batch, SplitBatch
from autoaccum.batch.containers import map_tensors
from autoaccum.checks.way import MayBeOneBatch, Scoring
from autoaccum.internals.modes import eval_mode, with_gradients
from autoaccum.loss.objective import ComputeLoss, DefaultLoss, Objective, choose_loss
from autoaccum.memory.sizes import Size
from autoaccum.memory.tracker import uncounted
from autoaccum.model.tracked import TrackedModel, as_list
from autoaccum.parallel.detect import ranks_of
from autoaccum.passes.evaluate import Evaluation, OnOutputs
from autoaccum.passes.predict import Function, Inference, default_prediction
from autoaccum.passes.stream import Stream
from autoaccum.passes.train import OneBatch
from autoaccum.passes.two_stage import TwoStage, TwoStageEvaluation, TwoStageTraining
from autoaccum.planning.planner import Planner
from autoaccum.planning.setting import Auto, parse_grad_accum
from autoaccum.reports import StepReport
from autoaccum.rollback.snapshot import RNGState, Snapshot
from autoaccum.step.backward import Training
from autoaccum.step.retry import Job
from autoaccum.step.search import Search, attempt


class _Effort(NamedTuple):
    grad_accum: int = 0
    retries: int = 0
    peak_memory: int | None = None


class _Planners(NamedTuple):
    training: Planner
    evaluation: Planner
    prediction: Planner


def _run_batch(job: Job, batch: Batch | None, before: Snapshot) -> _Effort:
    """Choose a split, try, roll back, double, try again."""
    space, failure = job.space, None
    job.planner.gauge.start()
    plan = job.first_plan(batch, before)
    search = Search(space, job.planner, batch, job.trains, job.make_room)
    while True:
        plan = space.ranks.agree_on(plan)
        job.prepare(batch, plan, before)
        work = partial(job.try_plan, batch, plan, is_first=failure is None)
        if (failure := attempt(work, space.peers, job.planner.retries)) is None:
            break
        space.ranks.reset()
        job.discard()
        before.restore()
        if failure.out_of_memory:
            space.memory.free()
            before.buffers.watch()
        plan = search.after(plan, failure)
    job.keep()
    before.buffers.review()
    return _Effort(plan.parts, search.retries, search.succeeded(plan))


def _run(job: Job, batches: Iterable[Any], several: bool) -> tuple[_Effort, Any]:
    """Runs a job on each batch, and leaves no trace if it raises."""
    space, total, start = job.space, _Effort(), None
    random = RNGState(space.devices) if several else None  # A loader may draw from it.
    try:
        job.begin()
        with space.ranks.stepping(), space.grouping():
            for batch in job.schedule(space.in_step(batches, job.trains, several)):
                space.buffer_changes.count_batch()
                with space.limited():
                    before = space.snapshot()
                    start = start or before
                    parts, retries, peak = _run_batch(job, batch, before)
                peak = max(filter(None, (peak, total.peak_memory)), default=None)
                total = _Effort(max(parts, total.grad_accum), retries + total.retries, peak)
        if not total.grad_accum and space.peers.size == 1:
            raise ValueError("There are no batches. Is the loader empty, or an iterator used up?")
        space.buffer_changes.warn_of_losses()
        with space.limited():
            return total, job.finish()
    except BaseException:
        space.ranks.reset()
        job.roll_back()
        if start is not None:
            start.restore()
        if random is not None:
            random.restore()
        raise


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


class Accumulator:
    """Computes a batch's gradient in as many micro-batches as the memory needs.

    Args:
        model: Any module, also one wrapped in DDP or sharded with `fully_shard`.
        compute_loss: `compute_loss(model, batch)` gives a scalar, a `Loss` or a list of `Loss`,
            alone or as `(loss, extra outputs)`. Without it, an `(inputs, targets)` batch gets
            `criterion(model(inputs), targets)` and a mapping gets `model(**batch).loss`.
        criterion: The loss for `(inputs, targets)` batches; cross-entropy by default.
        grad_accum: "auto", `Auto(...)`, or a fixed number of micro-batches that is never retried.
        memory_limit: Bytes, a size such as "6GB", or a fraction of the device.
        reduction: "mean" or "sum" over the samples, in place of what the loss's graph shows.
            "whole" runs the loss once on the whole batch, and splits the module calls inside it.
        split_batch: `split_batch(batch)` gives the number of samples and a function that takes a
            slice of them.
        batchnorm_group: Makes BatchNorm normalise fixed groups of this many samples.
        precision: "bf16" or "fp16" runs forward passes under autocast.
        scaler: A `GradScaler`. Unscaling and stepping stay with the caller.
        optimizers: Only so that a step can leave room for their state and their own step.
    """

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
        batchnorm_group: int | None = None,
        precision: str = "fp32",
        scaler: torch.amp.GradScaler | None = None,
        optimizers: Optimizer | Iterable[Optimizer] | None = None,
    ) -> None:
        self._setting = parse_grad_accum(grad_accum)
        loss = choose_loss(compute_loss, criterion)
        self._space = space = TrackedModel(
            ranks_of(model),
            as_list(optimizers),
            memory_limit,
            split_batch,
            batchnorm_group,
            precision,
        )
        self._two_stage = isinstance(loss, TwoStage)
        self._whole_by = (
            "`TwoStage`" if self._two_stage else '`reduction="whole"`' * (reduction == "whole")
        )
        if self._whole_by and space.ranks.sharded:
            raise ValueError(f"{self._whole_by} cannot be retried safely under FSDP2. Use DDP.")
        self._training = Objective(space, loss, reduction, trains=True)
        if isinstance(loss, DefaultLoss):
            loss = dataclasses.replace(loss, evaluating=True)
        self._evaluation = Objective(space, loss, reduction, trains=False)
        self._scaler = scaler
        self._start_planning()

    def backward(self, batch: Any) -> StepReport:
        """Adds to each `.grad` what `compute_loss(model, batch).backward()` would.

        If it raises, gradients, buffers and random state are as they were before the call.
        """
        return self.backward_all((batch,))

    def backward_all(self, batches: Iterable[Any]) -> StepReport:
        """Like `backward`, for any iterable of batches as if they were one. It is read once."""
        with self._space.peers.sharing_errors(), with_gradients():
            return self._report(self._training_job, self._training, batches)

    def evaluate(self, batches: Iterable[Any], on_outputs: OnOutputs | None = None) -> StepReport:
        """The loss of all `batches` as one, in eval mode, with an automatic split of its own.

        `on_outputs(outputs, targets)` is called once for each finished batch.
        """
        with self._space.peers.sharing_errors(), with_gradients(), eval_mode(self._space.model):
            kind = TwoStageEvaluation if self._two_stage else Evaluation
            return self._report(
                lambda several: kind(
                    self._evaluation, self._planners.evaluation, several, on_outputs
                ),
                self._evaluation,
                batches,
            )

    def predict(self, batch: Any, function: Function | None = None) -> Any:
        """`function(model, micro_batch)` over a batch, in eval mode and without gradients.

        The outputs come joined, in order, on the CPU. The default function is the model itself.
        """
        return self.predict_all((batch,), function)

    def predict_all(self, batches: Iterable[Any], function: Function | None = None) -> Any:
        """Like `predict`, for any iterable of batches."""
        with self._space.alone() as space, space.peers.sharing_errors(), eval_mode(space.model):
            several = self._begin(batches)
            job = Inference(space, self._planners.prediction, function or default_prediction)
            return _run(job, batches, several)[1]

    def state_dict(self) -> dict[str, Any]:
        """What has been learned about the memory and the loss, as plain values."""
        return {"version": 1, "parts": [part.state_dict() for part in self._learners()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != 1:
            raise ValueError("This is not an Accumulator's state, or a newer release wrote it.")
        for part, saved in zip(self._learners(), state["parts"], strict=True):
            part.load_state_dict(saved)

    def _learners(self) -> list[Planner | Objective]:
        return [*self._planners, self._training, self._evaluation]

    def _start_planning(self) -> None:
        memory, setting = self._space.memory, self._setting
        automatic = setting if isinstance(setting, Auto) else Auto()
        self._planners = _Planners(
            Planner(setting, memory, self._space.group, "grad_accum"),
            Planner(automatic, memory, 1, "evaluation split"),
            Planner(automatic, memory, 1, "prediction split"),
        )

    def _begin(self, batches: Iterable[Any]) -> bool:
        """Whether any rank may have more than one batch."""
        if not isinstance(batches, tuple) and isinstance(batches, torch.Tensor | Mapping):
            raise TypeError("This is one batch where batches are expected. Put it in a list.")
        if self._space.refresh():
            self._start_planning()
        single = isinstance(batches, list | tuple) and len(batches) <= 1
        return bool(self._space.peers.vote(not single)[0])

    def _training_job(self, several: bool) -> Training:
        if several and self._whole_by:
            raise ValueError(
                f"{self._whole_by} needs all of a step's samples at once. Put them in one loader "
                "batch instead of using `backward_all` or `batches_per_step`."
            )
        kind = TwoStageTraining if self._two_stage else Stream if several else OneBatch
        return kind(self._training, self._planners.training, self._scaler, several)

    def _report(
        self, job_for: Callable[[bool], Scoring], objective: Objective, batches: Iterable[Any]
    ) -> StepReport:
        if objective.wants_whole or (self._two_stage and objective.trains):
            batches = _listed_if_one(batches)
        several = self._begin(batches)
        job, remaining = job_for(several), itertools.chain(batches)
        try:
            effort, outputs = _run(job, remaining, several)
        except MayBeOneBatch as start:
            start.random.restore()
            return self._report(job_for, objective, itertools.chain(start.read, remaining))
        return StepReport(job.loss, job.ledger.samples, *effort, outputs, job.runs_whole)

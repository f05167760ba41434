"""One call of the Accumulator, and the retry loop behind training, evaluation and prediction."""

import math
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from autoaccum import _torch
from autoaccum.attempt import MOST_COMPILATIONS, Attempt, Backward, Cut, Mode, Pass, Plan, Result
from autoaccum.batch.merge import Outputs, join_batches
from autoaccum.batch.split import Batch, BatchReader, can_prefetch, count_rows
from autoaccum.batch.text import Padding, has_mask
from autoaccum.distributed.strategy import Failure, Strategy
from autoaccum.facts import Doubt, Facts, Learned, Lesson, Restart, Unchecked
from autoaccum.layers.checkpointing import CannotSave
from autoaccum.loss.accumulation import StateCheck
from autoaccum.loss.check import Check
from autoaccum.loss.objective import Objective
from autoaccum.memory.grouping import group_by_length
from autoaccum.memory.oom import recognise
from autoaccum.memory.planner import Planner, Split, load_of
from autoaccum.memory.tracker import bytes_of
from autoaccum.messages import CLOSED, Messages, logger
from autoaccum.model import TrackedModel
from autoaccum.rollback.rng import RNGState
from autoaccum.rollback.snapshot import Snapshot, rewinder
from autoaccum.rollback.threads import Draws
from autoaccum.search import Search
from autoaccum.side_effects import StateRule
from autoaccum.types import Auto, BatchDoesNotFitError
from autoaccum.whole_batch.ranks import JoinedRanks
from autoaccum.whole_batch.runner import Runner
from autoaccum.whole_batch.two_stage import InStages, Staged

_END = object()
_TRAINS_NORM = Doubt("it switches BatchNorm to training")
_OTHER_CALLS = Doubt("it makes other calls on two samples")


def is_check_due(step: int) -> bool:
    """A start can hide coupling, as a gate of zeros does, and a module can change in mid-run."""
    return step in (16, 256) or step % 4096 == 0


class Task:
    """What lasts from call to call for one kind of work. Prediction has no `objective`."""

    def __init__(
        self, model: TrackedModel, planner: Planner, objective: Objective | None, messages: Messages
    ) -> None:
        self.planner, self.objective, self.messages = planner, objective, messages
        self.facts = Facts()
        self.split_steps = 0
        self.draws = Draws()
        self.runner = Runner(model, planner, bool(objective and objective.trains))


class NeedsItsBatch(Exception):
    """A stream's first batch has shown that the loss needs it whole. It may be the only one."""


class Step:
    """If an error leaves its `with`, gradients, buffers and random state are as they were before,
    and nothing has been learned about the loss."""

    def __init__(
        self,
        task: Task,
        model: TrackedModel,
        strategy: Strategy,
        reader: BatchReader,
        outputs: Outputs,
        backward: Backward | None = None,
        is_stream: bool = False,
        hands_over_outputs: bool = False,
    ) -> None:
        self._task, self._planner, self._objective = task, task.planner, task.objective
        self._model, self._strategy, self._reader = model, strategy, reader
        self._outputs, self._backward, self._is_stream = outputs, backward, is_stream
        self.facts, self._hands_over_outputs = task.facts, hands_over_outputs
        self.most_parts = self.retries = self.batches_done = 0
        self.peak: int | None = None
        self.mode = Mode.UNSPLIT  # Of the latest attempt.
        self._before_step: Snapshot | None = None  # `_start` is from before the latest batch.
        self._rewind: Any = None
        self._is_split_step = False
        self._state = StateRule(task.objective, strategy, is_stream)

    def __enter__(self) -> "Step":
        # A stream's loader may draw random numbers before the first snapshot.
        self.rng = RNGState(self._model.devices) if self._is_stream else None
        self._stepping = self._strategy.stepping()
        self._stepping.__enter__()
        try:
            if self._backward:
                self._backward.begin(self._is_stream)
            self._model.__enter__()
        except BaseException:
            if self._backward:
                self._backward.grads.roll_back()
            self._stepping.__exit__(None, None, None)
            raise
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._model.__exit__()
        self._stepping.__exit__(None, None, None)
        if kind is None:
            self._task.facts = self.facts
            self._task.split_steps += self._is_split_step
            return
        self._outputs.clear()
        if self._backward:
            self._backward.grads.roll_back()
        if self._before_step:
            self._before_step.restore()
        if self.rng and kind is not NeedsItsBatch:  # Then the loader's draws are going to count.
            self.rng.restore()

    def each_batch(self, batches: Iterator[Any]) -> Iterator[list[Batch]]:
        """This rank's batches one by one, and then none for as long as another rank has more."""
        while True:
            data = next(batches, _END)
            if not self._strategy.any(data is not _END):
                return
            yield [] if data is _END else [self.read(data)]

    def read(self, data: Any) -> Batch:
        # A packed row is cut into its documents only where a check will show that this is sound.
        objective = self._objective
        is_checked = objective is not None and not (objective.reduction or objective.is_whole)
        return self._reader.read(data, self._backward is not None, is_checked)

    def run(self, work: Pass, own: list[Batch]) -> Result:
        """Chooses a split, tries it, and after an OOM or a lesson rolls back and tries again."""
        strategy, planner = self._strategy, self._planner
        with self._task.draws.among_threads(self._model.device), planner.budget.limited():
            began, search = time.perf_counter(), self.begin(work, own)
            given = strategy.borrow(own, self.read) if strategy.is_sharded else own
            self._request: Unchecked | None = None
            # Each lesson makes the split finer or the mode more general, or adds a form.
            while True:
                batches = self._arranged(given) if len(given) > 1 else given
                if batches != search.batches:
                    search.begin(batches, self.facts)
                plan = self._plan(work, search, len(given))
                attempt = partial(self._attempt, work, plan, search)
                tried = time.perf_counter()
                # A fixed split is never doubled, but lazy rows have other ways to make room.
                outcome = strategy.attempt(attempt, planner.may_retry or bool(plan.runner))
                if not isinstance(outcome, Lesson):
                    break
                self._drop(outcome)
                self._learn(outcome, plan, search)
            self._keep(plan, search)
        self._task.messages.explain_delay(tried - began, time.perf_counter() - tried)
        return outcome

    def close(self, work: Any) -> Result:
        """After a stream's last batch, `work.close` finds its result. That is retried too."""
        plan, second_try = Plan(Mode.ONE_PASS, []), False
        with self._task.draws.among_threads(self._model.device), self._planner.budget.limited():
            self.begin(work, [])
            while True:
                attempt = Attempt(
                    plan, self.facts, self._model, self._strategy, self._start, self._outputs, None
                )
                outcome = self._strategy.attempt(partial(work.close, attempt), not second_try)
                if not isinstance(outcome, Lesson):
                    return outcome
                self._drop(outcome)
                second_try |= isinstance(outcome, Failure) and outcome.out_of_memory
                for lesson in _of_all_ranks(outcome, self._strategy, self.read):
                    if isinstance(lesson, Doubt | Unchecked):
                        doubt = lesson if isinstance(lesson, Doubt) else _OTHER_CALLS
                        raise ValueError(self._task.messages.refusal(doubt, CLOSED["stream"]))

    def begin(self, work: Pass, batches: list[Batch]) -> Search:
        """Takes the snapshot that the probe and each attempt start from."""
        model, backward = self._model, self._backward
        model.buffer_changes.count_batch()
        self._start = model.snapshot()
        if self.facts.excused:
            self.facts = self.facts._replace(excused=frozenset())
        self._before_step = self._before_step or self._start
        self._planner.gauge.start()
        self._is_first_attempt = True
        self._task.runner.begin_batch()
        self._obstacle: str | None = None  # Why the ranks cannot use whole-batch mode.
        self._shortage: str | None = None  # What it could not fit.
        if self.facts.keep_share < 1 and self._planner.has_grown_back:
            self.facts = self.facts._replace(keep_share=1.0, cuts_all_calls=False)
        self._running: Attempt | None = None
        self._joined: dict[bool, Batch | None] = {}
        self._paddings: dict[Batch, Padding | None] = {}
        for batch in batches:
            if backward and batch.leaves:
                backward.grads.adopt(batch.leaves)
        return Search(work, self._planner, model, self._strategy, backward, self._start, self._drop)

    # The plan.

    def _arranged(self, given: list[Batch]) -> list[Batch]:
        """Several batches in hand are joined into one, where that changes nothing but the cuts."""
        facts, is_declared = self.facts, self._objective and self._objective.reduction
        if self._has_batchnorm() or facts.forbids_joining or is_declared:
            return given
        needs_whole = (
            bool(facts.whole_batch or self._state.reason(facts)) or self._is_declared_whole()
        )
        needs_whole &= not self._strategy.is_sharded
        if not (needs_whole or self._planner.may_retry):  # A fixed split applies to each batch.
            return given
        for pad in (False, True):
            if pad not in self._joined:
                self._joined[pad] = _unless_out_of_memory(join_batches, self._reader, given, pad)
            if joined := self._joined[pad]:
                # The padding must not count, which is what a check of trimming shows.
                is_sound = not pad or needs_whole or self._padding_to_trim(joined)
                return [joined] if is_sound else given
        return given

    def _plan(self, work: Pass, search: Search, given: int) -> Plan:
        strategy, search.facts = self._strategy, self.facts
        splits, saving, parts = search.splits, 0, 0
        if given > len(splits) and isinstance(setting := self._planner.setting, int):
            splits = [Split(setting * given)]
        if strategy.is_sharded:
            agreed = Split(*strategy.vote(*map(max, zip(Split(1), *splits, strict=True))))
            splits = [agreed] if given == 1 else [s._replace(saving=agreed.saving) for s in splits]
        cuts = []
        for batch, split in zip(search.batches, splits, strict=True):
            cut = self._cut(work, search, batch, split)
            if len(cut.rows) > 1 and (self._model.needs_whole_batch() or self._runs_once()):
                cut = self._uncut(cut)
            cuts.append(cut)
            saving, parts = max(saving, split.saving), parts + len(cut.rows)
        idle = strategy.vote(parts)[0] - parts if strategy.is_sharded else 0
        is_one = parts == 1 and strategy.size == 1 and not self._is_stream
        plan = Plan(Mode.UNSPLIT, cuts, saving, idle)
        if any(cut.chunks > 1 for cut in cuts):
            plan = plan._replace(runner=self._task.runner)
        elif is_one and given == 1 and not cuts[0].padding:
            return plan
        if self._objective is None:
            return plan
        if (closed := self._state.why_closed(plan)) and (reason := self._state.reason(self.facts)):
            self._refuse(self._task.messages.state_refusal(reason, closed))
        if not self._is_split_step:
            self._is_split_step = True
            if is_check_due(self._task.split_steps + 1):
                self._forget_checks()
        return self._with_mode(plan, is_one)

    def _runs_once(self) -> bool:
        """Under FSDP2 a batch would then run whole whatever its split, so it is refused."""
        return not self._strategy.is_sharded and bool(self._state.reason(self.facts))

    def _uncut(self, cut: Cut) -> Cut:
        """The batch as one micro-batch, whose large tensors come in chunks instead."""
        chunks = 1 if self._strategy.is_sharded else cut.parts
        return Cut(cut.batch, cut.split, [slice(0, cut.batch.samples)], chunks=chunks)

    def _cut(self, work: Pass, search: Search, batch: Batch, split: Split) -> Cut:
        planner = self._planner
        if batch.borrowed:
            return Cut(batch, split, ())
        may_trim = planner.trims and work.outputs_of and not self.facts.whole_batch
        may_trim = may_trim and not (self.facts.stateful or self.facts.collected)
        has_names = not batch.is_flat or type(batch.data) is dict  # A mask is known by its name.
        if may_trim and has_names and (cut := self._grouped(search, batch, split)):
            return cut
        rows = batch.cut(1 if batch.refusal else split.parts)
        prefetch = (
            self._is_first_attempt  # After a failure, no memory is risked on it.
            and 1 < len(rows) < batch.units
            and can_prefetch(batch, self._model.device)
            and planner.has_room_for(
                bytes_of(batch.tensors) / len(rows), batch, split, search.reserve
            )
        )
        return Cut(batch, split, rows, None, prefetch)

    def _grouped(self, search: Search, batch: Batch, split: Split) -> Cut | None:
        if (padding := self._padding_to_trim(batch)) is None:
            return None
        kind, setting = self._kind_of(padding), self._planner.setting
        assert isinstance(setting, Auto)
        if kind in self.facts.widest and split.parts < batch.samples:  # Or there is no room.
            padding = padding.up_to(self.facts.widest[kind])
        group = partial(group_by_length, batch, padding, split, setting.max_microbatch_size)
        if kind not in self.facts.overheads:
            if not group(overhead=0.0):  # There is too little padding to be worth a count.
                return None
            counted = Learned({"overheads": {kind: search.overhead(batch, padding)}})
            self.facts = counted.applied_to(self.facts)
        groups = group(overhead=self.facts.overheads[kind])
        return groups and Cut(batch, groups.split, groups.rows, groups.padding)

    def _padding_to_trim(self, batch: Batch) -> Padding | None:
        if batch not in self._paddings:
            is_open = self._planner.trims and has_mask(batch.data) and self._may_trim(batch)
            self._paddings[batch] = Padding.of(batch.data, batch.samples) if is_open else None
        if (padding := self._paddings[batch]) is None:
            return None
        facts, kind = self.facts, self._kind_of(padding)
        is_unproven = facts.trimmed_widths.get(kind, ()) is None
        is_closed = kind in facts.untrimmable or facts.compilations >= MOST_COMPILATIONS
        return None if is_closed or is_unproven else padding

    def _may_trim(self, batch: Batch) -> bool:
        model = self._model
        if batch.refusal or batch.leaves or not batch.takes_indices or self._is_declared_whole():
            return False
        is_ragged = batch.has_graphs or batch.lengths is not None
        # BatchNorm would see other samples, and each width would be a CUDA graph of its own.
        is_fixed = self._strategy.is_sharded or _torch.replays_cuda_graphs(model.device)
        return not (self._has_batchnorm() or is_ragged or is_fixed)

    def _has_batchnorm(self) -> bool:
        return self._reader.group != 1 or self._model.needs_whole_batch()

    def _kind_of(self, padding: Padding) -> int:
        """An evaluation that hands over the model's outputs may see padding that others do not."""
        return 2 * padding.kind + self._hands_over_outputs

    def _is_declared_whole(self) -> bool:
        return bool(self._objective and self._objective.is_whole)

    def _with_mode(self, plan: Plan, is_one: bool) -> Plan:
        objective, facts = self._objective, self.facts
        assert objective is not None
        if is_one and not plan.runner:
            return plan
        if objective.is_whole and (closed := self._why_closed(plan)):
            name = (
                "`TwoStage`"
                if isinstance(objective.compute_loss, Staged)
                else '`reduction="whole"`'
            )
            self._refuse(f"{name} needs all of a step's samples at once. {closed}.")
        is_wanted = (
            is_one or objective.is_whole or (facts.whole_batch and not self._why_closed(plan))
        )
        if is_wanted and (whole := self._in_whole_batch_mode(plan, is_one)):
            return whole
        may_go_first = facts.sums_first and not self._is_stream
        if may_go_first and plan.idle + sum(len(cut.rows) for cut in plan.cuts) > 1:
            return plan._replace(mode=Mode.SUMS_FIRST, is_careful=facts is not self._task.facts)
        return plan._replace(mode=Mode.ONE_PASS)

    def _in_whole_batch_mode(self, plan: Plan, is_one: bool) -> Plan | None:
        """None if it has not fitted, or the ranks cannot use it. A last check comes then."""
        objective, facts, strategy = self._objective, self.facts, self._strategy
        assert objective is not None
        if not is_one and strategy.any(
            plan.cuts and load_of(plan.cuts[0].batch, 1) >= facts.too_large
        ):
            return None
        cuts = [self._uncut(cut) for cut in plan.cuts]
        plan = plan._replace(mode=Mode.WHOLE_BATCH, cuts=cuts, runner=self._task.runner)
        if isinstance(loss := objective.compute_loss, Staged):
            return plan._replace(joined=InStages(loss.stages, self._model, strategy))
        if strategy.size == 1:
            return plan
        ranks = JoinedRanks(self._model, strategy, self._reader, plan, facts)
        if ranks.obstacle and objective.is_whole:
            raise ValueError(f'`reduction="whole"` needs all samples at once. {ranks.obstacle}.')
        self._obstacle = ranks.obstacle
        return None if ranks.obstacle else plan._replace(joined=ranks)

    def _why_closed(self, plan: Plan) -> str | None:
        """What keeps whole-batch mode from being used at all, and the cure."""
        if self._strategy.is_sharded:
            return CLOSED["FSDP2"]
        if self._is_stream and self._backward:
            return CLOSED["stream"]
        return CLOSED["batches"] if self._strategy.any(len(plan.cuts) > 1) else None

    def _refuse(self, text: str) -> None:
        if self._is_stream and self._backward and not self.batches_done:
            raise NeedsItsBatch(text)
        raise ValueError(text)

    def _forget_checks(self) -> None:
        """Memory may have been short for a while, too, so whole-batch mode gets another try."""
        self.facts = self.facts._replace(
            forms={}, counts={}, trimmed_widths={}, overwritten=frozenset(), too_large=math.inf
        )
        if not self._planner.may_retry:
            self.facts = self.facts._replace(keep_share=1.0, cuts_all_calls=False)
        self._task.runner.specs.forget()

    # One attempt.

    def _attempt(self, work: Pass, plan: Plan, search: Search) -> Result | Lesson:
        objective, facts, self.mode = self._objective, self.facts, plan.mode
        load, is_split = 0.0, False
        for cut in plan.cuts:
            load = max(load, load_of(cut.batch, cut.split.parts))
            is_split |= len(cut.rows) > 1
            if facts.changes_batch is not False or not self._is_first_attempt or self._is_stream:
                cut.batch.keep_original(self._model.device)
        # Lazy rows fill whatever memory there is, so their peak tells nothing of other steps'.
        kind = "lazy" if plan.runner else (is_split, plan.saving)
        if objective:
            objective.skips_logs = facts.logs_need_batch
        rise = self._planner.gauge.attempt(load or 1.0, kind)
        if plan.runner:
            plan.runner.begin_attempt()
        if self._backward and plan.mode is not Mode.UNSPLIT and self._rewind is None:
            self._rewind = rewinder(self._model.modules())
        attempt = self._running = Attempt(
            plan,
            facts,
            self._model,
            self._strategy,
            self._start,
            self._outputs,
            self._rewind,
            self._backward,
        )
        # A flag that each call flips would be back at its start after an even number of calls.
        attempt.notes_first_call = plan.calls > 1 and facts.forms is not self._task.facts.forms
        self._model.running, self._model.has_pooled = 0, False
        self._outputs.trials.update(facts.output_shapes)
        try:
            with search.saved(plan.saving), self._state.watching_writes(plan, self._start), attempt:
                if self._is_split_step and (lesson := self._check(work, plan)):
                    return lesson
                if self._backward:
                    self._backward.begin_attempt(plan, rise)
                result = work.run(attempt)
        except Restart as restart:
            return restart.lesson
        except CannotSave as refusal:
            note = f"No memory is saved on `{refusal.kind.__name__}`: the loss uses it otherwise."
            return Learned({"unsaveable": facts.unsaveable | {refusal.kind}}, False, note)
        except Exception as error:
            if objective and objective.needs_graph(error, facts):
                return Learned({"differentiates": True})
            if not recognise(error) and attempt.cut and attempt.cut.padding:
                return self._untrimmable(attempt.cut.padding, error)
            if not recognise(error) and attempt.cut:
                self._task.messages.explain(error, self._model.running, attempt.cut.batch)
            raise
        finally:
            self._model.in_loss = False
        if attempt.compilations != facts.compilations:
            self.facts = facts._replace(compilations=attempt.compilations)
        if is_split and (self._model.has_pooled or self._model.needs_whole_batch()):
            self._start.restore()  # This undoes a `train()`, but keeps a module that is new.
            return Learned(is_shared=False) if self._model.needs_whole_batch() else _TRAINS_NORM
        if isinstance(result, Lesson):
            return result
        self.facts, lesson = self._state.review(attempt, self.facts)
        return lesson or self._end_attempt(plan, result)

    def _check(self, work: Pass, plan: Plan) -> Lesson | None:
        """Runs the check that is wanted, if any is. That is an attempt by itself."""
        objective, facts, request = self._objective, self.facts, self._request
        assert objective is not None
        check = partial(Check, objective, facts, self._reader, self._strategy.lockstep, self._start)
        if request and request.changed:
            self._request, is_closed = None, bool(self._state.why_closed(plan))
            return StateCheck(*check.args).state(request, is_last_resort=is_closed)
        if request:
            self._request = None
            padding = next((cut.padding for cut in plan.cuts if cut.batch is request.batch), None)
            lesson = check().loss(request, facts.whole_batch is not None, padding)
            if request.error and not isinstance(lesson, Doubt):
                self._task.messages.explain(request.error, count_rows(request.rows), request.batch)
                raise request.error
            return lesson
        is_recorded = plan.mode in (Mode.UNSPLIT, Mode.ONE_PASS, Mode.SUMS_FIRST)
        if not is_recorded or (plan.mode is Mode.UNSPLIT and facts.whole_batch):
            return None
        for batch, _, rows, padding, *_ in plan.cuts:
            is_new = not facts.forms or (not batch.is_flat and _has_new_sizes(batch, facts))
            if rows and is_new and not objective.reduction:
                return Unchecked(batch, rows[0])
            if batch is self._joined.get(True) and not facts.whole_batch:
                padding = padding or self._paddings[batch]  # We have added some, trimmed or not.
            if padding and _is_wider(padding, facts.trimmed_widths.get(self._kind_of(padding))):
                return check().trimming(batch, padding, self._kind_of(padding), work.outputs_of)
        return None

    def _untrimmable(self, padding: Padding, error: Exception) -> Learned:
        """If the plain cut raises too, the step fails, and this is forgotten."""
        note = (
            f"Padding is not trimmed, because a trimmed micro-batch raised {type(error).__name__}."
        )
        return Learned(
            {"untrimmable": self.facts.untrimmable | {self._kind_of(padding)}}, False, note
        )

    def _end_attempt(self, plan: Plan, result: Result) -> Result:
        """Does all that can still fail on one rank, before the ranks agree that it has not."""
        was_changed = False
        for cut in plan.cuts:
            if cut.batch.was_changed():
                was_changed = True
                if len(cut.rows) > 1:
                    cut.batch.require_unchanged(shared_only=True)
        if plan.cuts and self.facts.changes_batch not in (True, was_changed):
            self.facts = self.facts._replace(changes_batch=was_changed)
        self._start.buffers.review()
        self._model.buffer_changes.require_no_losses()
        if self._backward:
            self._backward.end_attempt()
            if not self._is_stream:
                result = self.prepare_to_commit(result)
        return result

    def prepare_to_commit(self, result: Result) -> Result:
        assert self._backward is not None
        if not result.has_gradient:
            raise ValueError(
                "The loss has no gradient. Check that some parameter has `requires_grad=True`, "
                "and that `compute_loss` uses no `.detach()`, `.item()` or `torch.no_grad()`."
            )
        if result.samples:
            self._strategy.prepare_reduction(list(self._backward.grads.leaves.values()))
        if result.outputs is None and self._outputs:
            return result._replace(outputs=self._outputs.joined())
        return result

    # After it.

    def _drop(self, outcome: Lesson | None = None) -> None:
        """The attempt has failed on some rank, or was only a probe."""
        self._strategy.reset()
        self._outputs.drop()
        if self._backward:
            self._backward.grads.drop_attempt()
        self._start.restore()
        if isinstance(outcome, Failure) and outcome.out_of_memory:
            self._planner.budget.memory.free()
            self._start.buffers.watch()

    def _learn(self, outcome: Lesson, plan: Plan, search: Search) -> None:
        for batch in search.batches:
            batch.require_unchanged()
        if isinstance(outcome, Failure):
            self._is_first_attempt &= not outcome.out_of_memory
            self.retries += outcome.out_of_memory if self._strategy.is_sharded else outcome.is_own
        if isinstance(outcome, Failure) and outcome.is_own:
            outcome = self._after_oom(outcome, plan, search)
        if isinstance(outcome, Unchecked):
            self._request = outcome
        lessons = _of_all_ranks(outcome, self._strategy, self.read)
        if doubt := next((lesson for lesson in lessons if isinstance(lesson, Doubt)), None):
            lessons = [self._after_doubt(doubt, plan, search)]
        for lesson in lessons:
            if isinstance(lesson, Unchecked):
                self._request = lesson
            elif isinstance(lesson, Learned):
                self.facts = lesson.applied_to(self.facts)
                if lesson.note:
                    logger.info(lesson.note)

    def _after_oom(self, failure: Failure, plan: Plan, search: Search) -> Lesson:
        """Makes room in a way that may let the same split fit, or else asks for a finer one."""
        backward, running = self._backward, self._running
        cut = (running.cut if running else None) or next(iter(plan.cuts), None)
        is_finest = cut is None or cut.split.parts >= cut.batch.units
        lesson: Lesson = failure
        if backward:
            backward.placement.ran_out = True
        if self._outputs.make_room(last_resort=is_finest):
            change = "keeping the extra outputs on the host"
        elif is_finest and backward and backward.placement.took_device:
            change = "keeping the float32 sums on the host"
        elif plan.runner and (way := plan.runner.give_way(self.facts, is_finest)) is None:
            change, lesson = "checking whether one pass would do", self._too_large(plan, failure)
            search.start_over()
        elif plan.runner and way[0]:
            change, lesson = way
        elif cut is None or not self._planner.may_retry:
            raise torch.OutOfMemoryError(failure.text)  # There is nothing to split.
        else:
            change = search.after(cut.batch, cut.split, failure)
            lesson = way[1] if plan.runner else failure
        name, where = self._planner.budget.memory.name, self._strategy.where
        logger.warning("%s out of memory%s: %s, retrying the batch", name, where, change)
        return lesson

    def _too_large(self, plan: Plan, failure: Failure) -> Learned:
        """Whole-batch mode does not fit. A loss that was only doubted may still run in one pass."""
        self._shortage = plan.runner.shortage(failure)
        is_needed = self._is_declared_whole() or self._model.needs_whole_batch()
        if (state := self._state.reason(self.facts)) or is_needed or not plan.cuts:
            declared = "it is declared as one that needs the whole batch"
            raise self._does_not_fit(Doubt(state or self.facts.whole_batch or declared))
        return Learned({"too_large": load_of(plan.cuts[0].batch, 1)}, False)

    def _does_not_fit(self, doubt: Doubt) -> BatchDoesNotFitError:
        shortage = self._shortage or "Whole-batch mode has not fitted for a batch of this size"
        memory, has_batchnorm = self._planner.budget.memory, self._model.needs_whole_batch()
        return BatchDoesNotFitError(
            self._task.messages.too_large(doubt, shortage, memory, has_batchnorm)
        )

    def _after_doubt(self, doubt: Doubt, plan: Plan, search: Search) -> Learned:
        """Whole-batch mode answers it. Where that cannot be had, a last check gets its turn."""
        self._request, facts = None, self.facts
        if self._strategy.any(any(batch.lengths is not None for batch in search.batches)):
            self._reader.cuts_documents = False
            for batch in search.batches:
                batch.merge_documents()
            search.begin(search.batches, facts)
            return Learned(note=f"A packed row is not cut into documents, because {doubt.reason}.")
        objective = self._objective
        if objective and objective.has_logs and not (facts.logs_need_batch or objective.reduction):
            # The doubt may be about a log alone, for which no rank needs another's samples.
            return Learned({"logs_need_batch": True})
        if facts.whole_batch is None:
            changes = {"whole_batch": doubt.reason, "unsummed": doubt.only}
            return Learned(changes | {"forbids_joining": doubt.pairs_by_position})
        if plan.mode is Mode.WHOLE_BATCH:  # Evaluation took the other losses' sums beside it.
            return Learned({"unsummed": frozenset()})
        if closed := self._why_closed(plan) or self._obstacle:
            self._refuse(self._task.messages.refusal(doubt, closed))
        raise self._does_not_fit(doubt)

    def _keep(self, plan: Plan, search: Search) -> None:
        """The attempt has succeeded on every rank."""
        planner, self.batches_done = self._planner, self.batches_done + 1
        self._outputs.commit()
        peak = planner.gauge.peak(self._is_first_attempt, partial(_probed_bytes, planner, plan))
        self.peak = max(peak or 0, self.peak or 0) or None
        for cut in plan.cuts:
            batch, failed = cut.batch, search.failed.get(cut.batch)
            idle = plan.idle if len(plan.cuts) == 1 else 0
            self.most_parts = max(self.most_parts, cut.parts + idle)
            if not (batch.refusal or batch.borrowed):
                planner.learned.note(batch, cut.split, failed[-1] if failed else None)
            if cut.parts > 1 and self._backward:
                state = self._state.reason(self.facts) if cut.chunks > 1 else None
                self._task.messages.announce(planner, plan, cut, self.facts, bool(failed), state)
        if plan.mode is Mode.WHOLE_BATCH:
            self._task.messages.announce_whole_batch(self.facts)


def _probed_bytes(planner: Planner, plan: Plan) -> float | None:
    return max((planner.probed_bytes(c.batch, c.split.parts) or 0 for c in plan.cuts), default=0)


def _of_all_ranks(lesson: Lesson, strategy: Strategy, read: Any) -> Iterable[Lesson]:
    """The lessons that this rank has to learn: its own, and those that hold for every rank."""
    if strategy.size == 1:
        return [lesson]
    is_shared = isinstance(lesson, Doubt) or (isinstance(lesson, Learned) and lesson.is_shared)
    offer = lesson if is_shared else None
    if isinstance(lesson, Unchecked) and strategy.is_sharded:  # All have to check the same samples.
        offer = lesson.portable()
    lessons = list(filter(None, strategy.gather(offer)))
    requests = [own.at_home(read) for own in lessons if isinstance(own, Unchecked)]
    own = [lesson] if offer is None else []
    return own + [other for other in lessons if not isinstance(other, Unchecked)] + requests[:1]


def _has_new_sizes(batch: Batch, facts: Facts) -> bool:
    """A model may pad its samples to the largest, which shows only between unlike ones."""
    sizes, (smallest, largest) = batch.sample_sizes(), facts.sample_sizes
    return sizes is not None and (sizes.min() < smallest or sizes.max() > largest)


def _is_wider(padding: Padding, tried: list[int] | None) -> bool:
    """Some positional encodings change with the width."""
    return tried is None or any(g.widest > w for g, w in zip(padding.groups, tried, strict=True))


def _unless_out_of_memory(work: Any, *args: Any) -> Any:
    try:
        return work(*args)
    except Exception as error:
        if not recognise(error):
            raise
        return None

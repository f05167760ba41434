"""One pass: records the loss in each micro-batch, adds up its sums, and runs backward from them.

The slope of a sum depends on the whole batch, as 1 / count does for a mean. Until that is known,
micro-batches use a guess. If the real slopes are the guessed ones times one factor, scaling the
gradients corrects them. Otherwise the sums have to be taken first.
"""

from collections.abc import Callable
from typing import Any

import torch

from autoaccum.attempt import MOST_COMPILATIONS, Attempt, Backward, Mode, Result
from autoaccum.batch.containers import moved, on_host
from autoaccum.batch.split import Batch, MicroBatch
from autoaccum.facts import Doubt, Facts, Form, Learned, Lesson, Unchecked
from autoaccum.loss.inspection import declared_form
from autoaccum.loss.means import Number
from autoaccum.loss.objective import Objective, Recording
from autoaccum.loss.record import INPUT, LOSS, UNSEEN, Record
from autoaccum.loss.tape import (
    BRANCHES,
    Slopes,
    Solution,
    Totals,
    common_factor,
    over_ranks,
    replay,
    seeds_for,
    unit_slopes,
)
from autoaccum.memory.oom import recognise

Call = Callable[[Callable[[], Any]], tuple[Any, Any]]  # Makes a call, and gives its outputs too.

_OTHER_BRANCH = Doubt("it takes another branch for the whole batch than for its parts")


class Sums:
    """What one attempt's micro-batches have added up so far, and the latest one's record."""

    def __init__(self, attempt: Attempt, objective: Objective) -> None:
        self._attempt, self._objective, self._strategy = attempt, objective, attempt.strategy
        self.totals: Totals | None = None
        self.record: Record | None = None
        self.form: Form | None = None
        self.batch: Batch | None = None  # The latest micro-batch's.
        self.share = 1.0  # Of this rank, in the samples of all.

    def continue_from(self, earlier: "Sums") -> None:
        self.totals, self.record = earlier.totals, earlier.record
        self.form, self.batch = earlier.form, earlier.batch

    def accumulate(
        self,
        then: Callable[[MicroBatch], Lesson | None] | None = None,
        outputs_of: Call | None = None,
    ) -> Lesson | None:
        """The one loop over micro-batches. After each is recorded, `then` may run backward.

        Without `outputs_of` the pass is one of several, so it hands back no extra outputs and
        leaves the batch as it was.
        """
        attempt = self._attempt
        for micro_batch in attempt.micro_batches(duplicate=outputs_of is None):
            if attempt.compilations >= MOST_COMPILATIONS > attempt.facts.compilations:
                note = "Padding is no longer trimmed, because new widths are compiled anew."
                return Learned({"compilations": attempt.compilations}, False, note)
            recording, lesson = self._read(micro_batch, (), outputs_of)
            if not lesson and micro_batch.real:
                assert self.record and self.form
                own = Totals.of(self.record, self.form, micro_batch.samples)
                added = own if self.totals is None else self.totals.plus(own)
                lesson, self.totals = (added, None) if isinstance(added, Doubt) else (None, added)
            lesson = lesson or (then(micro_batch) if then else None)
            if recording:
                recording.recorder.release()
            if lesson:
                return lesson
            del recording
        return None

    def solve(self, slopes: bool, have_added_up: bool = False) -> Solution | Lesson | None:
        """The loss of all ranks' samples, or None if there are none.

        The ranks add their totals up first, unless they `have_added_up` already.
        """
        strategy, own, logs = self._strategy, self.totals, {}
        if strategy.size > 1 and not have_added_up:
            if self._objective.has_logs and self._attempt.plan.calls > 1:
                if isinstance(of_rank := self._replay(slopes=False), Lesson):
                    return of_rank
                logs = {k: v for k, v in of_rank.values.items() if k not in (LOSS, "loss")}
            totals = over_ranks(own, strategy)
            if isinstance(totals, Doubt):
                return totals
            self.totals = totals
            self.share = own.samples / totals.samples if own and totals else 0.0
        if self.totals is None:
            return None
        solution = self.totals.find_drift() or (self._replay(slopes) if self.record else None)
        if self.totals.was_gathered and not isinstance(solution, Lesson):
            # A rank that has run nothing has no tape to replay.
            offers = strategy.gather(solution and on_host(solution.values))
            values = moved(next(filter(None, offers)), self._attempt.model.device)
            solution = solution or Solution(values, {}, {}, [])
        if isinstance(solution, Solution):
            solution.values.update(logs)
        return solution

    def call_again(
        self, answers: list[Any], then: Callable[[], None] | None = None
    ) -> Lesson | None:
        """Records the loss on two samples with the whole batch's `answers`, and rolls it back."""
        assert self.batch and self.totals
        model, batch, facts = self._attempt.model, self.batch, self._attempt.facts
        few = min(model.running or 2, batch.samples, 2)
        rows = slice(0, batch.samples if batch.refusal else few)
        now = model.snapshot()
        forward_only = self._objective.forward_only(facts.differentiates)
        with model.saving():
            with torch.enable_grad() if then else forward_only:
                recording, lesson = self._read(model.copy_of(batch, rows), answers)
            if not lesson and self.form and self.form.signature != self.totals.form.signature:
                lesson = _OTHER_BRANCH
            if not lesson and then:
                then()
            if recording:
                recording.recorder.release()
            del recording
        self._strategy.reset()
        now.restore()
        return lesson

    def _replay(self, slopes: bool) -> Solution | Lesson:
        assert self.record and self.form and self.totals
        if self.form.signature != self.totals.form.signature:
            return Doubt("it takes different branches on different ranks")
        solution = replay(self.record, self.form, self.totals, slopes=slopes)
        # A count that went into Python, as in `total / max(mask.sum().item(), 1)`, comes back as a
        # number in the tape. Only the loss can say which number the whole batch's count gives.
        for _ in solution.answers if self.form.asks else ():
            answers = solution.answers
            if lesson := self.call_again(answers):
                return lesson
            solution = replay(self.record, self.form, self.totals, slopes=slopes)
            if solution.answers == answers:
                break
        if self.totals.branches != [a for a in solution.answers if isinstance(a, bool)]:
            return _OTHER_BRANCH
        return solution

    def _read(
        self, micro_batch: MicroBatch, answers: Any, outputs_of: Call | None = None
    ) -> tuple[Recording | None, Lesson | None]:
        """Calls the loss, and looks up the form of its record."""
        attempt, objective, facts = self._attempt, self._objective, self._attempt.facts
        batch, rows, outputs = micro_batch.batch, micro_batch.rows, None
        try:
            if outputs_of is None:
                recording = objective.record(micro_batch, answers)
            else:
                recording, outputs = outputs_of(lambda: objective.record(micro_batch, answers))
        except (RuntimeError, ValueError, IndexError) as error:
            # A term that pairs samples may have joined the loss, and fail on half a pair.
            may_be_cut = micro_batch.samples < batch.samples and not facts.whole_batch
            is_plain = not (recognise(error) or isinstance(error, torch.AcceleratorError))
            if not (may_be_cut and is_plain and facts.forms) or objective.reduction:
                raise
            if self._strategy.is_sharded or objective.needs_graph(error, facts):
                raise
            return None, Unchecked(batch, rows, error=error)
        without = frozenset() if objective.trains else facts.unsummed
        record = recording.read({}, without)
        if (form := facts.forms.get(record.key) or declared_form(record)) is None:
            outline, seen = recording.outline(), record
            if outline in facts.counts:
                record = recording.read(facts.counts[outline], without)
                form = facts.forms.get(record.key)
            if form is None:
                is_hidden = any(node.name == UNSEEN for node in seen.nodes)
                is_hidden |= seen.outputs[LOSS].name == INPUT
                given = tuple(seen.answers())
                return recording, Unchecked(batch, rows, seen.key, outline, given, is_hidden)
        self.record, self.form, self.batch = record, form, batch
        if outputs is not None and micro_batch.real:
            attempt.outputs.add(outputs, micro_batch.samples)
        return recording, None


def run_once(
    attempt: Attempt, run: Callable[[MicroBatch], Result], backward: Backward | None
) -> Result | Lesson:
    """For a step whose loss sees all of its samples in one call, which `run` makes."""
    if attempt.plan.joined:
        return attempt.plan.joined.run(attempt, run, backward)
    for batch in attempt.micro_batches():
        result = run(batch)
        attempt.end(batch)
        if result.outputs is not None:
            attempt.outputs.add(result.outputs, batch.samples)
    return result._replace(outputs=None)


def own_outputs(call: Callable[[], Any]) -> tuple[Any, Any]:
    recording = call()
    return recording, recording.returned.outputs


class _Training:
    """What training on batches in hand and on a stream have in common."""

    outputs_of = staticmethod(own_outputs)

    def __init__(self, objective: Objective, backward: Backward) -> None:
        self._objective, self._backward = objective, backward

    def probe(self, micro_batch: MicroBatch, facts: Facts) -> None:
        self.run_whole(micro_batch)

    def run_whole(self, batch: MicroBatch) -> Result:
        """Plain forward and backward."""
        returned = self._objective.call(batch)
        loss, outputs = returned.loss(), returned.outputs
        values = returned.values(loss)
        del returned  # A named loss's graph may hold activations that backward would not free.
        if loss.requires_grad:
            self._backward.adopt_leaves([loss])
            self._backward.run([(loss, 1.0)])
        return Result(batch.samples, values, loss.requires_grad, outputs)

    def _push(
        self, sums: Sums, attempt: Attempt, real: bool, slopes: Slopes, shared: Slopes
    ) -> None:
        """Runs backward from the latest record's sums."""
        assert sums.record and sums.form
        if not real:
            slopes = dict.fromkeys(slopes, 0.0)
        seeds = seeds_for(sums.record, sums.form, slopes, shared, attempt.strategy.is_sharded)
        kind = self._objective.graph_size, tuple(slopes), tuple(shared), len(seeds)
        self._backward.adopt_leaves([root for root, _ in seeds], kind)
        self._backward.run(seeds, more_follow=attempt.left > 1)

    def _push_shared(self, sums: Sums, attempt: Attempt, solution: Solution) -> Lesson | None:
        """Adds the gradient of a weight penalty and the like, in a call of its own."""
        if not solution.shared_slopes:
            return None
        shared = _times(solution.shared_slopes, sums.share * attempt.strategy.size)
        idle = solution.slopes if attempt.strategy.is_sharded else {}
        return sums.call_again(
            solution.answers, lambda: self._push(sums, attempt, False, idle, shared)
        )


class Train(_Training):
    """Training on batches in hand, which are the micro-batches of one attempt."""

    def run(self, attempt: Attempt) -> Result | Lesson:
        mode = attempt.plan.mode
        if mode is Mode.UNSPLIT or mode is Mode.WHOLE_BATCH:
            return run_once(attempt, self.run_whole, self._backward)
        sums = Sums(attempt, self._objective)
        self._guess: Slopes = {}
        self._solution: Solution | None = None
        passes = self._sums_first if mode is Mode.SUMS_FIRST else self._one_pass
        if lesson := passes(sums, attempt):
            return lesson
        if self._solution is None or sums.totals is None:
            return Result()
        form = sums.totals.form
        has_gradient = bool(form.trained or form.trained_shared)
        return Result(sums.totals.samples, self._solution.values, has_gradient)

    def _one_pass(self, sums: Sums, attempt: Attempt) -> Lesson | None:
        def then(micro_batch: MicroBatch) -> Lesson | None:
            assert sums.form
            if attempt.left or sums.form.asks:
                self._guess = self._guess or _first_guess(sums, attempt, micro_batch)
                self._push(sums, attempt, micro_batch.real, self._guess, {})
                return None
            # After the last forward pass the totals are known, so this one needs no guess.
            if not (lesson := self._settle(sums, attempt)):
                self._push_solved(sums, attempt, micro_batch)
            return lesson

        if (lesson := sums.accumulate(then, own_outputs)) or self._solution:
            return lesson
        lesson = self._settle(sums, attempt)
        return lesson or (self._solution and self._push_shared(sums, attempt, self._solution))

    def _sums_first(self, sums: Sums, attempt: Attempt) -> Lesson | None:
        with self._objective.forward_only(attempt.facts.differentiates):
            lesson = sums.accumulate()
        attempt.strategy.reset()
        attempt.start.restore()
        first = sums.totals  # Of this rank alone.
        if lesson := lesson or self._settle(sums, attempt):
            return lesson
        again = Sums(attempt, self._objective)
        again.share = sums.share

        def then(micro_batch: MicroBatch) -> Lesson | None:
            assert again.form and sums.totals
            if again.form.signature != sums.totals.form.signature:
                return Doubt("it makes other calls when a micro-batch is run again")
            self._push_solved(again, attempt, micro_batch)
            return None

        lesson = again.accumulate(then, own_outputs)
        is_compared = attempt.plan.is_careful and attempt.model.device.type != "meta"
        second = again.totals
        if not lesson and is_compared and first and second and not first.is_like(second):
            return Doubt("it gives other sums when a micro-batch is run again")
        return lesson

    def _settle(self, sums: Sums, attempt: Attempt) -> Lesson | None:
        """Finds the real slopes, and corrects the gradients that were made with guessed ones."""
        solution = sums.solve(slopes=True)
        if solution is None or isinstance(solution, Lesson):
            return solution
        ranks = attempt.strategy.size  # Their gradients will be averaged, but are shares of a sum.
        self._solution = solution._replace(slopes=_times(solution.slopes, ranks))
        if self._guess:
            if (factor := common_factor(self._guess, self._solution.slopes)) is None:
                return Learned({"sums_first": True})
            self._backward.grads.scale(factor)
        return None

    def _push_solved(self, sums: Sums, attempt: Attempt, micro_batch: MicroBatch) -> None:
        assert self._solution
        shared = {} if attempt.left else self._solution.shared_slopes
        shared = _times(shared, sums.share * attempt.strategy.size)
        self._push(sums, attempt, micro_batch.real, self._solution.slopes, shared)


def _first_guess(
    sums: Sums, attempt: Attempt, micro_batch: MicroBatch, in_proportion: bool = True
) -> Slopes:
    """Slopes for a batch that is like its first micro-batch throughout."""
    assert sums.record and sums.form
    record, form, strategy, scale = sums.record, sums.form, attempt.strategy, 0.0
    for cut in attempt.plan.cuts:
        scale += cut.batch.samples / micro_batch.samples
    guess = unit_slopes(record, form, scale)
    is_one_number = len(guess) < 2 and not _has_vectors(record, form)
    if in_proportion and not is_one_number and sums.totals:
        guess = replay(record, form, sums.totals, scale * strategy.size).slopes
        guess = _times(guess, strategy.size)
    if strategy.is_sharded:  # Each backward pass adds the ranks' gradients together.
        offers = strategy.gather(on_host(guess) if micro_batch.real else None)
        guess = moved(next(offer for offer in offers if offer is not None), attempt.model.device)
    return guess


def _has_vectors(record: Record, form: Form) -> bool:
    return any(record.nodes[form.sums[index]].shape.numel() > 1 for index in form.trained)


def _times(slopes: Slopes, factor: float) -> Slopes:
    return slopes if factor == 1 else {index: slope * factor for index, slope in slopes.items()}


class Stream(_Training):
    """Training on batches that are read once, so that the slopes are known only after the last.

    Each sum therefore gets a set of gradients. Each set comes from a forward pass of its own,
    since a fused kernel's backward may overwrite what it has saved.
    """

    _SHARED = "shared"  # The set for a weight penalty and the like.

    def __init__(self, objective: Objective, backward: Backward) -> None:
        super().__init__(objective, backward)
        self.sums: Sums | None = None  # Of the batches that are done.
        self._units: Slopes = {}

    def run(self, attempt: Attempt) -> Result | Lesson:
        sums, units = Sums(attempt, self._objective), dict(self._units)
        sums.totals = self.sums.totals if self.sums else None

        def backward_of(own: Sums, turn: int) -> Callable[[MicroBatch], Lesson | None]:
            def then(micro_batch: MicroBatch) -> Lesson | None:
                assert own.record and own.form
                if _has_vectors(own.record, own.form):
                    return Doubt("it has a vector of sums, each of which would need its gradients")
                if not units:
                    units.update(_first_guess(own, attempt, micro_batch, in_proportion=False))
                if tuple(units) != own.form.trained:
                    return BRANCHES
                slope = dict(list(units.items())[turn : turn + 1])
                self._push(own, attempt, micro_batch.real, slope, {})
                return None

            return then

        lesson = sums.accumulate(backward_of(sums, 0), own_outputs)
        for turn, index in enumerate(units if attempt.plan.cuts else ()):
            if turn and not lesson:
                attempt.start.restore()
                for cut in attempt.plan.cuts:
                    cut.batch.require_unchanged()
                again = Sums(attempt, self._objective)
                lesson = again.accumulate(backward_of(again, turn))
            self._backward.grads.set_aside(index)
        return lesson or Result(carried=(sums, units) if attempt.plan.cuts else None)

    def take_in(self, result: Result) -> None:
        """A batch has succeeded on every rank."""
        self._backward.grads.hold()
        if result.carried:
            self.sums, self._units = result.carried

    def close(self, attempt: Attempt) -> Result | Lesson:
        sums = Sums(attempt, self._objective)
        if self.sums:
            sums.continue_from(self.sums)
        solution = sums.solve(slopes=True)
        if isinstance(solution, Lesson):
            return solution
        if solution is None or sums.totals is None:
            return Result(carried={})
        if lesson := self._push_shared(sums, attempt, solution):
            return lesson
        self._backward.grads.set_aside(self._SHARED)
        ranks, form = attempt.strategy.size, sums.totals.form
        factors: dict[Any, Number] = {self._SHARED: 1.0}
        for index, slope in solution.slopes.items():
            factors[index] = slope * (ranks / self._units[index])
        has_gradient = bool(form.trained or form.trained_shared)
        return Result(sums.totals.samples, solution.values, has_gradient, carried=factors)

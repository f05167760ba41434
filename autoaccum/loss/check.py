"""Decides whether a loss may run in one pass, and whether its padding may be trimmed.

The record is inspected, and a comparison of gradients on a few samples backs that up. All of it is
rolled back.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from autoaccum import _torch
from autoaccum.batch.containers import leaves_in, on_host, tensors_in
from autoaccum.batch.layout import Rows
from autoaccum.batch.merge import own_rows, shapes_in
from autoaccum.batch.split import Batch, BatchReader, count_rows
from autoaccum.batch.text import Padding, Trim
from autoaccum.distributed.strategy import CalledOff, Failure, Strategy
from autoaccum.facts import Doubt, Facts, Form, Learned, Severity, Unchecked
from autoaccum.loss import labels
from autoaccum.loss.compare import (
    GRADIENT,
    Observation,
    Status,
    Verdict,
    checksum,
    compare,
    gradient_checksums,
    uses_tf32,
)
from autoaccum.loss.deterministic import Deterministic
from autoaccum.loss.inspection import (
    Inspection,
    Larger,
    declared_form,
    enlarged,
    is_declared,
    pairs_by_position,
)
from autoaccum.loss.objective import SAMPLES, SUM, Objective, Recording
from autoaccum.loss.record import LOSS, Pretender, Record
from autoaccum.loss.tape import Slopes, Totals, replay, seeds_for, unit_slopes
from autoaccum.memory.oom import recognise
from autoaccum.memory.tracker import uncounted
from autoaccum.rollback.rng import RNGState
from autoaccum.rollback.snapshot import Snapshot
from autoaccum.types import Loss

logger = logging.getLogger("autoaccum")

T = TypeVar("T")

# Two sizes to inspect, and smaller ones if those do not fit. A single sample trips up sound code
# such as `x.squeeze()`, and an odd number trips up code that pairs neighbours.
_SIZES = ((2, 3), (1, 2))
_FEWEST_PRETENDED = 256  # Samples. A stream, or a later batch, may be larger than this one.
_MOST_COMPARED = 4  # Samples.
_MOST_TRIMMED = 2


class _Part(NamedTuple):
    batch: Batch
    rows: Rows
    trim: Trim | None = None


class Raised(Exception):
    """The loss has raised an error of its own."""


class Check:
    """Runs from the state `start`, together with the ranks of `strategy`."""

    def __init__(
        self,
        objective: Objective,
        facts: Facts,
        reader: BatchReader,
        strategy: Strategy,
        start: Snapshot,
    ) -> None:
        self._objective, self._model, self._facts = objective, objective.model, facts
        self._reader, self._strategy, self._start = reader, strategy, start
        self._without = frozenset() if objective.trains else facts.unsummed
        self._answers: Sequence[Any] = ()
        self._pairs_by_position = False
        self._pretended: tuple[Recording, float] | None = None  # And its growth.
        self._samples = 0  # In the batch that has asked for the check.
        self._shortage = ""  # The text of the latest OOM.

    def loss(
        self, request: Unchecked, is_last_resort: bool, padding: Padding | None = None
    ) -> Learned | Doubt:
        """`is_last_resort` if whole-batch mode, the answer to any doubt, cannot be had. `padding`
        is the batch's, if its micro-batches are trimmed."""
        self._samples = request.batch.samples
        if padding and not is_last_resort and (short := self._on_short_rows(request, padding)):
            # A doubt may come from the trimming alone. And a hidden count has only the comparison
            # to vouch for it, which then needs the longest row too.
            lesson = self._loss(short, is_last_resort, finds_counts=False)
            if not isinstance(lesson, Doubt):
                return lesson
        return self._loss(request, is_last_resort, finds_counts=True)

    def _on_short_rows(self, request: Unchecked, padding: Padding) -> Unchecked | None:
        """The same request for the shorter half of the batch, whose rows cost a fraction of the
        padded ones and still differ in their counts."""
        batch = request.batch
        if request.error or batch.sample_sizes() is not None:
            return None
        count = max(batch.samples // 2, _MOST_COMPARED)
        rows = np.argsort(padding.lengths(), kind="stable")[:count].tolist()
        with uncounted():
            short = self._reader.read(padding.trim(rows).applied_to(batch.take(rows)), False)
        if short.refusal or short.samples != len(rows):
            return None
        return dataclasses.replace(request, batch=short, rows=slice(0, short.samples))

    def _loss(
        self, request: Unchecked, is_last_resort: bool, finds_counts: bool
    ) -> Learned | Doubt:
        self._start.buffers.watch_frozen()
        self._answers, self._pairs_by_position, self._pretended = request.answers, False, None
        try:
            with _torch.uncompiled():
                return self._judge(request, is_last_resort, finds_counts)
        except Raised as raised:
            reason = f"it raises {raised} when it is checked on a few samples"
        if is_last_resort:  # If the real micro-batch raises too, that error is the one to show.
            with self._objective.forward_only(self._facts.differentiates):
                self._objective.call(self._model.copy_of(request.batch, request.rows))
        return Doubt(reason, pairs_by_position=self._pairs_by_position)

    def _judge(
        self, request: Unchecked, is_last_resort: bool, finds_counts: bool
    ) -> Learned | Doubt:
        batch, objective = request.batch, self._objective
        runs = self._two_sizes(request)
        record = runs[0].read({}, self._without)
        if is_declared(record) and batch.lengths is not None:
            return Doubt("no check shows that it keeps packed documents apart")
        is_alike = len({run.read({}, self._without).key for run in runs}) == 1
        if is_alike and not is_declared(record) and not self._pretend(runs, self._samples):
            return Doubt("it takes another branch for more samples")
        if not is_declared(record) and self._branches_on_a_late_count(runs[0], record):
            return Doubt("it branches on a figure of the batch")
        form, doubts = self._inspect(runs, {})
        if form is not None and request.key not in (None, record.key):
            hidden = Doubt("it makes other calls from one micro-batch to the next")
            if request.is_hidden:  # A compiled loss runs uncompiled here, and shows more calls.
                hidden = Doubt("it is compiled, which hides its sums", Severity.FUSED)
            names = [name for name in record.outputs if not is_declared(record, name)]
            doubts = {name: max(doubts.get(name, hidden), hidden, key=_severity) for name in names}
        if objective.has_pairs or batch.is_end_to_end or batch.refusal or is_last_resort:
            doubts = {name: d for name, d in doubts.items() if d.severity is not Severity.CUTS}
        if objective.reduction and doubts:  # The declaration vouches for the named losses too.
            return self._learned(request, runs, dict.fromkeys(doubts, SAMPLES))
        if not doubts:
            assert form is not None
            verdict = Verdict(Status.PASSED)
            if not is_declared(record, LOSS):
                verdict = self._compare(request, {record.key: form}, {})
            if verdict.status is not Status.FAILED:
                return self._learned(request, runs, {}, form, verdict)
            return self._doubt(Doubt(_describe(verdict)), [LOSS])
        worst = max(doubts.values(), key=_severity)
        if finds_counts and (
            Severity.CUTS
            < worst.severity
            <= (Severity.UNREADABLE if is_last_resort else Severity.FUSED)
        ):
            kinds = [*labels.COUNTS] * (labels.labels_in(batch.data) is not None)
            kinds += [SAMPLES, SUM] * is_last_resort
            if counts := self._find_counts(request, runs, list(doubts), kinds):
                return self._learned(request, runs, counts)
        return self._doubt(worst, list(doubts))

    def _doubt(self, doubt: Doubt, names: list[str]) -> Doubt:
        only = frozenset() if LOSS in names else frozenset(names)
        reason = (
            f"the named loss {names[0]!r} is no function of sums: {doubt.reason}"
            if only
            else doubt.reason
        )
        return Doubt(reason, doubt.severity, only, self._pairs_by_position)

    def _learned(
        self,
        request: Unchecked,
        runs: list[Recording],
        counts: Mapping[str, str],
        form: Form | None = None,
        verdict: Verdict | None = None,
    ) -> Learned:
        record = runs[0].read(counts, self._without)
        changes: dict[str, Any] = {"forms": {record.key: form or self._inspect(runs, counts)[0]}}
        if isinstance(runs[0].returned.terms[0], Loss):
            changes["forbids_joining"] = True
        if counts:
            changes["counts"] = {request.outline or runs[0].outline(): counts}
        if (sizes := request.batch.sample_sizes()) is not None:
            smallest, largest = self._facts.sample_sizes
            changes["sample_sizes"] = min(smallest, sizes.min()), max(largest, sizes.max())
        if request.batch.lengths is None:
            outputs = {run.micro_batch.samples: run.returned.outputs for run in runs}
            changes["output_shapes"] = {n: shapes_in(own, n) for n, own in outputs.items()}
        found = f"a mean or sum as follows: {dict(counts)}" if counts else "a function of sums"
        logger.debug("Check: the loss is %s. Errors: %s", found, verdict and dict(verdict.errors))
        return Learned(changes)

    # The inspection.

    def _two_sizes(self, request: Unchecked) -> list[Recording]:
        """Calls on one sample, repeated. Where no two sizes can be run, there is only one call."""
        batch, rows = request.batch, request.rows
        row = rows.start if isinstance(rows, slice) else rows[0]
        for few, many in _SIZES:
            first, second = batch.repeated(row, few), batch.repeated(row, many)
            if first is None or second is None:
                break
            if (small := self._settled(_Part(first, slice(0, few)))) is None:
                continue
            record = small.read({}, self._without)
            self._answers = self._answers or record.answers()
            if is_declared(record):
                return [small]
            self._pairs_by_position = pairs_by_position(record, few, if_odd_fails=True)
            large = self._try(partial(self._record, _Part(second, slice(0, many))))
            is_loop = large is not None and large.read({}, self._without).key != record.key
            self._pairs_by_position = not is_loop and pairs_by_position(record, few, False)
            if large:
                return [small, large]
        part = _Part(batch, slice(0, batch.samples) if batch.refusal else slice(row, row + 1))
        if (only := self._settled(part)) is None:
            raise torch.OutOfMemoryError(self._shortage)
        return [only]

    def _settled(self, part: _Part) -> Recording | None:
        """A call that has met no new kind of module, and so has the record that later ones will."""
        while True:
            known = self._objective.modules_met()
            recording = self._try(partial(self._record, part))
            if recording is None or not self._strategy.any(self._objective.modules_met() != known):
                return recording

    def _pretend(self, runs: list[Recording], samples: int) -> bool:
        """Runs a loss that asks for the number of samples once more, and tells it a large one.

        False if it then makes other calls.
        """
        honest, few = runs[-1].micro_batch, runs[0].micro_batch.samples
        many, shapes = (
            max(_FEWEST_PRETENDED, samples * self._strategy.size),
            runs[-1].recorder.shapes,
        )
        if len(runs) == 1:
            told = [(many, *shape[1:]) if shape[:1] == (few,) else shape for shape in shapes]
        else:  # The second has one sample more.
            told = [
                tuple(
                    own + max(more - own, 0) * (many - few) for own, more in zip(a, b, strict=False)
                )
                for a, b in zip(runs[0].recorder.shapes, shapes, strict=False)
            ]
        if not self._strategy.any(told != shapes):
            return True
        pretender = Pretender(runs[-1].recorder, told)
        try:
            run = self._try(partial(self._record, _Part(honest.batch, honest.rows), (), pretender))
        except Raised:  # It may have passed the number to something else than torch.
            return not pretender.has_strayed
        self._pretended = run and (run, many / few)
        return not run or run.read({}, self._without).key == runs[-1].read({}, self._without).key

    def _branches_on_a_late_count(self, run: Recording, record: Record) -> bool:
        """A count that escapes after the loss exists is taken to be for a log. This tries that."""
        kept, escapes = set(map(id, record.escapes)), run.recorder.escapes
        is_late = [id(escape) not in kept and type(escape.answer) is int for escape in escapes]
        if not self._strategy.any(any(is_late)):
            return False
        pairs = zip(escapes, is_late, strict=True)
        other = self._ask(run, [enlarged(e.answer) if late else e.answer for e, late in pairs])
        return other is not None and other.read({}, self._without).key != record.key

    def _ask(self, run: Recording, answers: list[Any]) -> Recording | None:
        """The same call with other answers to its escapes, unless they make it raise."""
        with contextlib.suppress(Raised):
            part = _Part(run.micro_batch.batch, run.micro_batch.rows)
            return self._try(partial(self._record, part, answers))
        return None

    def _record(
        self, part: _Part, answers: Sequence[Any] = (), recorder: Pretender | None = None
    ) -> Recording:
        objective, micro_batch = self._objective, self._model.copy_of(*part)
        with objective.forward_only(self._facts.differentiates), Deterministic(randomness=False):
            if recorder:
                recording = objective.record_with(recorder, micro_batch)
            else:
                recording = objective.record(micro_batch, answers or self._answers, deep=True)
        micro_batch.data = None
        return recording

    def _inspect(
        self, runs: list[Recording], counts: Mapping[str, str]
    ) -> tuple[Form | None, dict[str, Doubt]]:
        small, *others = (run.read(counts, self._without) for run in runs)
        first, last = runs[0].micro_batch, runs[-1].micro_batch
        if others and others[0].key != small.key:
            loops = Doubt("its calls depend on the number of samples")
            return None, {name: loops for name in small.outputs if not is_declared(small, name)}

        def ask(answers: list[Any]) -> Record | None:
            recording = self._ask(runs[0], answers)
            return recording and recording.read(counts, self._without)

        is_opaque = first.batch.is_end_to_end or first.batch.refusal is not None
        large = Larger(others[0], last.samples / first.samples) if others else None
        run, growth = self._pretended or (None, 0.0)
        pretended = Larger(run.read(counts, self._without), growth) if run else None
        form, doubts = Inspection(small, large, pretended, first.samples, is_opaque).read(ask)
        if first.batch.lengths is not None and not _are_by_token_or_document(runs):
            doubts[LOSS] = Doubt("an extra output is neither by token nor by document")
        return form, doubts

    # The comparison.

    def _find_counts(
        self, request: Unchecked, runs: list[Recording], names: list[str], kinds: list[str]
    ) -> dict[str, str] | None:
        """For outputs that show no count, the one with which they add up best, if all have one."""
        best: dict[str, tuple[float, str]] = {}
        for kind in kinds:
            counts = dict.fromkeys(names, kind)
            form, doubts = self._inspect(runs, counts)
            if form is None or doubts:
                return None
            forms = {runs[0].read(counts, self._without).key: form}
            verdicts = [self._compare(request, forms, counts)]
            if labels.labels_in(request.batch.data) is not None:
                verdicts.append(self._compare(request, forms, counts, thins_labels=True))
            for name in names:
                own = {name, GRADIENT} if name == LOSS else {name}
                confirms = any(own <= v.passed for v in verdicts)
                if confirms and all(own <= v.passed or not v.errors for v in verdicts):
                    error = sum(v.errors.get(label, 0.0) for v in verdicts for label in own)
                    best[name] = min(best.get(name, (error, kind)), (error, kind))
        return {name: best[name][1] for name in names} if len(best) == len(names) else None

    def _compare(
        self,
        request: Unchecked,
        forms: Mapping[Hashable, Form],
        counts: Mapping[str, str],
        thins_labels: bool = False,
    ) -> Verdict:
        """A few samples whole and in two parts, or fewer if those do not fit."""
        if self._model.device.type == "meta":
            return Verdict(Status.INCONCLUSIVE)
        # Where the comparison is the only evidence, it is as strict as the device allows.
        is_loose = not counts or uses_tf32(self._model.device)
        for size in dict.fromkeys((min(_MOST_COMPARED, max(2, count_rows(request.rows))), 2)):
            batch = request.batch.select(_extremes(request.batch, size))
            if batch and thins_labels:
                batch = (data := labels.thinned(batch)) and self._reader.read(data, grouped=False)
            if not batch:
                break
            middle, observer = (size + 1) // 2, _Observer(self, forms, counts)
            whole = [_Part(batch, slice(0, size))]
            parts = [_Part(batch, slice(0, middle)), _Part(batch, slice(middle, size))]
            verdict = observer.compare(whole, parts, is_loose)
            if not observer.ran_out:
                return verdict
        return Verdict(Status.INCONCLUSIVE)

    def trimming(self, batch: Batch, padding: Padding, kind: int, outputs_of: Any) -> Learned:
        """Runs a few rows with their padding, and without it in reverse, as grouping may."""
        observer = _Observer(self, self._facts.forms, None)  # There may be no rows to try.
        self._start.buffers.watch_frozen()
        is_loose, verdict = uses_tf32(self._model.device), Verdict(Status.INCONCLUSIVE)
        # After a first check only the width is new, and one row shows what that changes.
        tried = self._facts.trimmed_widths.get(kind)
        for rows in _rows_to_trim(padding, 1 if tried else _MOST_TRIMMED):
            observer = _Observer(self, self._facts.forms, None, outputs_of)
            padded = _Part(batch, rows, padding.trim_to(rows, lambda group, _: group.widest))
            trimmed = _Part(batch, rows[::-1], padding.tightest(rows))
            with _torch.uncompiled():
                verdict = observer.compare([padded], [trimmed], is_loose)
                if (
                    verdict.status is Status.PASSED
                    and observer.is_declared
                    and batch.samples > 1
                    and not tried
                ):
                    # Nothing else has checked a declared loss, which may hold for one order only.
                    order = np.argsort(padding.lengths(), kind="stable").tolist()
                    short, long = (
                        order[:1],
                        sorted({order[len(order) // 2], order[-1]} - {order[0]}),
                    )
                    groups = [_Part(batch, own, padding.tightest(own)) for own in (short, long)]
                    observer = _Observer(self, self._facts.forms, None)
                    verdict = observer.compare(
                        [_Part(batch, sorted(short + long))], groups, is_loose
                    )
            if not observer.ran_out:
                break
        if verdict.status is Status.FAILED or observer.error:
            changed = min(map(str, verdict.failed), default="").replace(LOSS, "the loss")
            reason = (
                f"a trial raised {observer.error}" if observer.error else f"that changes {changed}"
            )
            changes: Any = {"untrimmable": self._facts.untrimmable | {kind}}
            return Learned(changes, False, f"Padding is not trimmed, because {reason}.")
        if verdict.status is not Status.PASSED:
            return Learned({"trimmed_widths": {kind: None}}, False)
        own = [group.widest for group in padding.groups]
        widths = list(map(max, own, tried or own))
        widest = list(map(max, own, self._facts.widest.get(kind, own)))
        return Learned({"trimmed_widths": {kind: widths}, "widest": {kind: widest}}, False)

    def _try(self, work: Callable[[], T]) -> T | None:
        """None if it runs out of memory on any rank. It leaves no trace."""

        def guarded() -> T:
            try:
                with self._model.saving():
                    return work()
            except Exception as error:
                is_ours = type(error).__module__.startswith("autoaccum.")
                if is_ours or recognise(error) or self._objective.needs_graph(error, self._facts):
                    raise
                raise Raised(type(error).__name__) from None

        try:
            result = self._strategy.attempt(guarded)
        finally:
            self._strategy.reset()
            self._start.restore()
        if not isinstance(result, Failure):
            return result
        if not result.out_of_memory:  # Another rank has left the check with a lesson of its own.
            raise CalledOff(out_of_memory=False)
        self._shortage = result.text or "Another rank is out of memory."
        self._strategy.memory.free()
        return None


class _Observer:
    """Runs micro-batches as one pass would, without randomness, and adds them up.

    Each sum gets a slope of about 1 over its size, so that a term hides neither behind a larger
    one nor behind a weight that is still 0.
    """

    def __init__(
        self,
        check: Check,
        forms: Mapping[Hashable, Form],
        counts: Mapping[str, str] | None,
        outputs_of: Callable[[Callable[[], Recording]], tuple[Recording, Any]] | None = None,
    ) -> None:
        self._check, self._forms, self._counts, self._outputs_of = check, forms, counts, outputs_of
        self._objective, self._model = check._objective, check._model
        self._slopes: Slopes | None = None
        self._outputs: list[Any] | None = None  # The reference's, in the order of their samples.
        self.ran_out = self.is_declared = False
        self.error: str | None = None

    def compare(self, reference: list[_Part], candidate: list[_Part], is_loose: bool) -> Verdict:
        # One pass scales its gradients afterwards, which a backward that clips them would spoil.
        runs = partial(self._observe, reference, 1), partial(self._observe, candidate, 4)
        return compare(*runs, self._check._start, is_loose, self._check._strategy)

    def _observe(self, parts: list[_Part], scale: int) -> Observation | None:
        found: list[Any] = []

        def run() -> Observation | None:
            weights = self._model.trained_weights() if self._objective.trains else []

            def add_up(backward: Callable[[Any], None]) -> None:
                found.extend(
                    self._add_up(parts, lambda seeds: backward([(r, s * scale) for r, s in seeds]))
                )

            gradient = {k: g / scale for k, g in gradient_checksums(add_up, weights).items()}
            return Observation(found[0], gradient, found[1]) if found else None

        try:
            # In a tuple, since None means that it ran out of memory.
            result = self._check._try(lambda: (run(),))
        except Raised as raised:
            self.error = str(raised)
            return None
        self.ran_out |= result is None
        return result and result[0]

    def _add_up(self, parts: list[_Part], backward: Callable[[Any], None]) -> tuple[Any, ...]:
        objective, check = self._objective, self._check
        totals: Any = None
        values: dict[Hashable, Tensor] = {}
        dtypes = {parameter.dtype for parameter in self._model.parameters}
        rng = RNGState(self._model.devices)
        for part in parts:
            rng.restore()  # A number that is drawn once a call is then the same in all.
            if part is not parts[0]:  # Or state would pass for coupling. It has a check of its own.
                check._start.buffers.restore()
            micro_batch = self._model.copy_of(*part)
            call = partial(objective.record, micro_batch, check._answers, deep=True)
            is_forward_only = not objective.trains
            with (
                objective.forward_only(check._facts.differentiates)
                if is_forward_only
                else _torch.NOTHING,
                Deterministic(),
            ):
                recording, outputs = self._outputs_of(call) if self._outputs_of else (call(), None)
            record, form = self._read(recording)
            if form is None:
                return ()
            self.is_declared = is_declared(record, LOSS)
            dtypes.update(_dtypes_in(recording.recorder.nodes))
            own = Totals.of(record, form, micro_batch.samples)
            totals = own if totals is None else totals.plus(own)
            if isinstance(totals, Doubt):
                return ()
            if objective.trains:
                self._slopes = self._slopes or _uneven(record, form)
                with Deterministic():  # For what a `checkpoint` runs again.
                    backward(seeds_for(record, form, self._slopes, {}, check._strategy.size > 1))
            if self._outputs_of:
                with uncounted():
                    values |= self._read_outputs(on_host(outputs), part.rows)
            recording.recorder.release()
            torch.clear_autocast_cache()
        assert form is not None
        counts = [totals.counts[index] for index in form.trained or range(len(form.sums))]
        if not any(count is None or count for count in counts):
            return ()  # Means of nothing show nothing.
        values.update(replay(record, form, totals, slopes=False).values.items())
        if not self._counts:
            for index, (total, count) in enumerate(zip(totals.sums, totals.counts, strict=True)):
                values[f"sum {index} of {LOSS}"] = checksum(
                    total / totals.samples if total.is_floating_point() else total
                )
                values[f"count {index} of {LOSS}"] = torch.as_tensor(
                    0.0 if count is None else count, device="cpu"
                )
        return values, frozenset(dtypes)

    def _read(self, recording: Recording) -> tuple[Record, Form | None]:
        without, facts = self._check._without, self._check._facts
        record = recording.read(self._counts or {}, without)
        if self._counts is None and record.key not in self._forms and facts.counts:
            counts = next(reversed(facts.counts.values()))  # type: ignore[call-overload]
            record = recording.read(counts, without)
        return record, self._forms.get(record.key) or declared_form(record)

    def _read_outputs(self, outputs: Any, rows: Any) -> dict[Hashable, Tensor]:
        """Tensors by their checksums and shapes, and other values by whether they are the same."""
        leaves = list(leaves_in(own_rows(outputs, np.argsort(rows).tolist(), len(rows))))
        first = self._outputs = leaves if self._outputs is None else self._outputs
        values: dict[Hashable, Tensor] = {"an output": torch.tensor(len(leaves))}
        for index, (leaf, before) in enumerate(zip(leaves, first, strict=False)):
            if isinstance(leaf, float) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"):
                leaf = torch.as_tensor(leaf)
            if isinstance(leaf, Tensor):
                values[f"an output ({index})"] = (
                    leaf.nan_to_num() if leaf.is_floating_point() else leaf
                )
            else:
                values[f"an output ({index})"] = torch.tensor(bool(np.all(leaf == before)))
        return values


def _severity(doubt: Doubt) -> Severity:
    return doubt.severity


def _describe(verdict: Verdict) -> str:
    label = GRADIENT if GRADIENT in verdict.failed else max(verdict.failed, key=verdict.errors.get)  # type: ignore[arg-type]
    what, error = "its gradient" if label == GRADIENT else "its value", verdict.errors[label]
    return f"{what} is {error:.2%} off when a few samples are split, so it couples them"


def _uneven(record: Record, form: Form) -> Slopes:
    """Within a vector of sums they differ, or the shares of a softmax would cancel."""
    slopes = unit_slopes(record, form, 1.0)
    for index, slope in slopes.items():
        node = record.nodes[form.sums[index]]
        places = torch.arange(node.shape.numel(), device=node.value.device).view(node.shape)
        size = 1 / max(node.reduced.elements, 1) if node.reduced and node.is_plain_sum else slope
        slopes[index] = size * (places + index).to(torch.float32).cos().add(1.5)
    return slopes


def _dtypes_in(nodes: list[Any]) -> Iterator[torch.dtype]:
    for node in nodes:
        if node.ref is not None and node.dtype.is_floating_point:
            yield node.dtype
        if node.inner and node.output == 0:
            yield from _dtypes_in(node.inner.nodes)


def _extremes(batch: Batch, size: int) -> list[int]:
    """So many samples, with the extremes in shape or in labels first and last."""
    sizes = batch.sample_sizes()
    ends = labels.extremes(batch) if sizes is None else [int(sizes.argmin()), int(sizes.argmax())]
    first, last = ends if len(set(ends)) == 2 else (0, batch.samples - 1)
    between = [row for row in range(min(batch.samples, size + 2)) if row not in (first, last)]
    return [first, *[*between, first, last][: size - 2], last]


def _rows_to_trim(padding: Padding, most: int) -> Iterator[list[int]]:
    """The shortest rows that lose something on every padded side: so many, and then fewer."""
    reads_padding = np.logical_or.reduce([group.reads_padding for group in padding.groups])
    order = np.lexsort((padding.lengths(), ~reads_padding)).tolist()
    for count in range(min(most, len(order)), 0, -1):
        for start in range(len(order) - count + 1):
            rows = order[start : start + count]
            pairs = zip(padding.groups, padding.tightest(rows), strict=True)
            if all(group.sides == (bool(own.left), bool(own.right)) for group, own in pairs):
                yield rows
                break


def _are_by_token_or_document(runs: list[Recording]) -> bool:
    """Whether the extra outputs of a packed row can be joined into those of the whole row."""
    return all(
        not tensor.ndim
        or len(tensor) == run.micro_batch.samples
        or int(run.micro_batch.batch.lengths.sum()) in tensor.shape[:2]  # type: ignore[union-attr]
        for run in runs
        for tensor in tensors_in(run.returned.outputs)
    )

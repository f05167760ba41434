"""Trains a case with an Accumulator, and notes what each step did."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from typing import Any

import torch
from torch import Tensor, nn

from autoaccum import Accumulator, Auto, SplitWarning
from benchmarks.exactness.batches import as_stream, make_batch
from benchmarks.exactness.cases import Case, Split
from benchmarks.exactness.judge import Judge, Verdict
from benchmarks.exactness.learner import Learner

REFUSAL = "This loss cannot be split exactly"


@dataclass(frozen=True)
class Step:
    verdict: Verdict
    parts: int
    whole_loss: bool
    warned: bool  # In this step or an earlier one.


@dataclass
class Outcome:
    case: Case
    steps: list[Step] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    crash: Exception | None = None
    refusal: str | None = None  # Of a stream whose loss needs its whole batch.

    @property
    def exact(self) -> bool:
        has_finished = self.crash is None and self.refusal is None
        return has_finished and all(step.verdict.exact for step in self.steps)

    @property
    def silently_wrong(self) -> bool:
        return any(not step.verdict.exact and not step.warned for step in self.steps)

    @property
    def whole_loss(self) -> bool:
        return any(step.whole_loss for step in self.steps)

    @property
    def undecided(self) -> bool:
        """Nothing failed, but no step that was split could have shown much."""
        split = (step for step in self.steps if step.parts > 1 or self.case.stream)
        return self.exact and not any(step.verdict.decisive for step in split)


def train(case: Case, device: torch.device, reduction: str | None = None) -> Outcome:
    torch.manual_seed(case.number)
    learner, outcome = Learner(case, device), Outcome(case)
    judge = Judge(learner)
    # Drawn first, so that they do not depend on how much noise the library draws.
    batches = [
        make_batch(samples, pattern, learner.dtype)
        for samples, pattern in zip(case.samples, case.masks, strict=True)
    ]
    if case.optimizer == "SGD":
        optimizer: torch.optim.Optimizer = torch.optim.SGD(learner.trained, 0.2, momentum=0.5)
    else:
        optimizer = torch.optim.Adam(learner.trained, 0.03)
    accumulator = Accumulator(
        learner.model,
        learner.compute_loss,
        grad_accum=_grad_accum(case.split),
        reduction=reduction,
        precision="bf16" if learner.autocast else "fp32",
    )
    if case.split.kind.startswith("oom"):
        _limit_rows(learner, case.split)

    for step, batch in enumerate(batches):
        learner.begin(step)
        optimizer.zero_grad()
        try:
            with _listening(outcome):
                if case.stream:
                    loader = as_stream(batch, case.stream, case.paired)
                    report = accumulator.backward_all(loader if case.listed else iter(loader))
                else:
                    report = accumulator.backward(dict(batch))
        except Exception as error:
            is_refusal = isinstance(error, ValueError) and str(error).startswith(REFUSAL)
            if is_refusal and case.streamed and all(p.grad is None for p in learner.weights):
                outcome.refusal = str(error)
            else:
                outcome.crash = error
            break
        verdict = judge.verdict(batch, learner.answer(report.loss))
        outcome.steps.append(
            Step(verdict, report.grad_accum, report.whole_loss, bool(outcome.warnings))
        )
        if not verdict.exact:  # It may be NaN, and later steps should still be tried.
            for own, plain in zip(learner.trained, judge.plain.trained, strict=True):
                own.grad = plain.grad
        nn.utils.clip_grad_norm_(learner.trained, 1.0)
        optimizer.step()
    return outcome


def _grad_accum(split: Split) -> int | Auto:
    if split.kind == "fixed":
        return split.size
    most = split.size if split.kind == "max_microbatch_size" else None
    return Auto(probe=split.probe, max_microbatch_size=most)


def _limit_rows(learner: Learner, split: Split) -> None:
    """Makes each network run out of memory on more than `split.size` rows at a time."""

    def check(rows: Tensor) -> None:
        if len(rows) > split.size and learner.step >= split.start:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    def hook(module: nn.Module, inputs: Any, output: Tensor) -> None:
        if split.kind == "oom in forward":
            check(output)
        elif output.requires_grad:
            output.register_hook(check)

    for network in (learner.network, learner.outside.teacher, learner.outside.reference):
        network.body[0].register_forward_hook(hook)


@contextlib.contextmanager
def _listening(outcome: Outcome) -> Iterator[None]:
    logger, handler = logging.getLogger("autoaccum"), BufferingHandler(capacity=10_000)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
            outcome.log += [record.getMessage() for record in handler.buffer]
            outcome.warnings += [
                str(w.message) for w in caught if issubclass(w.category, SplitWarning)
            ]

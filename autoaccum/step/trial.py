"""Runs a few samples whole and in two parts, to learn what one graph cannot show.

In a single micro-batch `sum / 128` looks like `sum / len(x)`, and a contrastive loss like plain
cross-entropy.
"""

import functools
import logging

import torch
from torch import Tensor

from autoaccum.memory.oom import recognise
from autoaccum.step.attempts import Again, attempt
from autoaccum.step.batches import Batch
from autoaccum.step.calm import Calm
from autoaccum.step.modes import uncompiled
from autoaccum.step.objective import Objective
from autoaccum.step.recording import Recorder
from autoaccum.step.snapshot import RandomState, Snapshot
from autoaccum.step.terms import Rule
from autoaccum.step.verdict import Run, Verdict, judge

logger = logging.getLogger("autoaccum")

# How many samples to try, and where in the batch. Five make parts that differ in size and are not
# single samples. The rest are for when those have nothing to count, are too few, or do not fit.
_TRIALS = ((5, 0.0), (5, 1.0), (16, 0.0), (3, 0.5), (2, 0.0))
_REPEATS = 3  # Of the whole, to see whether chance changes the loss.


def settle(objective: Objective, batch: Batch | None, before: Snapshot) -> None:
    """Gives `objective` its rule, the same on every rank, and leaves no trace."""
    space = objective.space
    usable = batch is not None and batch.samples > 1 and not batch.refusal
    if not space.peers.vote(usable)[0]:
        return
    verdicts: list[Verdict] = []
    errors: list[str] = []

    def try_out(samples: int, place: float) -> None:
        if batch is None or not (usable or space.ranks.sharded):
            return
        passes = _passes(batch, samples, place, usable)
        try:
            verdict = _compare(objective, batch, passes, before)
        except Exception as error:  # If it matters, the real attempt will meet it again.
            logger.debug("The trial of %d samples failed: %s", samples, str(error))
            single = passes[-1].stop - passes[-1].start == 1  # Which trips up sound code too.
            if not (single or recognise(error) or isinstance(error, Again)):
                errors.append(type(error).__name__)
            raise Again from None
        if usable:
            verdicts.append(verdict)
            if verdict.vacuous:
                raise Again

    for samples, place in _TRIALS:
        failure = attempt(functools.partial(try_out, samples, place), space.peers)
        space.ranks.reset()
        before.restore()
        if failure is None:
            break
    shares = space.peers.gather((verdicts, errors))
    if verdicts := [verdict for share, _ in shares for verdict in share]:
        rule = min(verdicts, key=lambda v: (v.vacuous, v.rule.doubt is None)).rule
        rule.inherit(objective.rule)
        objective.rule = rule
    elif errors := [error for _, share in shares for error in share]:
        objective.rule.doubt = f"it could not be checked, since a few samples raise {errors[0]}"
    objective.rule.settled = True


def _passes(batch: Batch, samples: int, place: float, usable: bool) -> list[slice]:
    if not usable:  # A sharded rank must still make as many passes as the others.
        return [slice(0, batch.samples)] * (_REPEATS + 2)
    samples = min(samples, batch.samples)
    start = int((batch.samples - samples) * place)
    second = samples // 2 if samples < 6 else samples // 4 * 2  # Even, for samples in pairs.
    middle, stop = start + samples - second, start + samples
    return [slice(start, stop)] * _REPEATS + [slice(start, middle), slice(middle, stop)]


def _compare(objective: Objective, batch: Batch, passes: list[slice], before: Snapshot) -> Verdict:
    space, runs = objective.space, []
    with uncompiled(), objective.without_activations():
        for index, rows in enumerate(passes):
            # The repeats draw afresh. The parts draw what the first whole drew, and their buffers
            # carry over as in a real split.
            chance = RandomState(space.devices) if index < _REPEATS else before.random
            if index <= _REPEATS:
                before.restore()
            chance.restore()
            piece = space.piece(batch, rows)
            with Calm(), Recorder() as recorder:
                loss, _ = objective.call(piece)
            if not isinstance(loss, Tensor):
                return Verdict(Rule())
            objective.dtypes_seen |= recorder.dtypes
            runs.append(Run(loss, piece.samples, recorder.values))
        whole, repeats, parts = runs[0], runs[1:_REPEATS], runs[_REPEATS:]
        same = all(torch.allclose(run.loss, whole.loss, 1e-6, 0, equal_nan=True) for run in repeats)
        return judge([whole, *parts], not same, objective.tolerance())

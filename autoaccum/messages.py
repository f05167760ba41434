"""What a step tells the user: that it is split, at what cost, and where it is not exact."""

import logging
import sys
import warnings
from collections.abc import Hashable
from typing import Any

from autoaccum.attempt import Cut, Mode, Plan
from autoaccum.batch.split import Batch
from autoaccum.facts import Doubt, Facts
from autoaccum.memory.planner import Planner, required_parts
from autoaccum.model import TrackedModel
from autoaccum.types import Auto, SplitWarning, format_size

logger = logging.getLogger("autoaccum")

# Where whole-batch mode cannot be used, and the cure.
CLOSED = {
    "FSDP2": "Under FSDP2 a loss cannot run on its whole batch. Use DDP",
    "stream": "A stream is read once, so its samples are never there together. Pass a list of "
    'batches, or a number in place of `batches_per_step="all"`, or put them in one loader batch',
    "batches": "These batches cannot be joined: their shapes or fields differ, BatchNorm has to "
    "take each by itself, or the loss pairs a batch's samples by their places. Put the step's "
    "samples in one loader batch, which is split as needed, and leave `batches_per_step` or "
    "`gradient_accumulation_steps` at 1",
}

_NOTICEABLE = 1.0  # Seconds.
_INEXACT = "This loss cannot be split exactly"
_ONE_MORE = "which costs one more forward pass"
_BATCHNORM = (
    "BatchNorm now takes its statistics from each micro-batch, so the update depends on the split. "
    'Pass `batchnorm_group="batch"` for the statistics of the whole batch, or `batchnorm_group=32` '
    "(or another size), which is faster and also the same for every split. Or put those layers in "
    "eval mode."
)
_LAYOUT = (
    "This happened in a micro-batch. If the whole batch works, and not all of its fields have a "
    "row per sample, pass `split_batch=` to say how its samples are laid out."
)


class Messages:
    """Most are given once. `where` names the rank, and a quiet one logs no split."""

    def __init__(self, how_to_declare: str, where: str, is_quiet: bool = False) -> None:
        self._how_to_declare, self._where, self._is_quiet = how_to_declare, where, is_quiet
        self._said: set[Hashable] = set()

    def announce(self, planner: Planner, plan: Plan, cut: Cut, facts: Facts, ran_out: bool) -> None:
        """After the first split step, it speaks again only when steps take an extra pass."""
        if plan.mode in self._said or self._is_quiet:
            return
        cost = _extra_pass(plan.mode, facts)
        if cost or "split" not in self._said:
            logger.warning(
                "A batch of %d%s runs as %d micro-batches, because %s. %s.",
                *(cut.batch.samples, self._where, len(cut.rows), _why_split(planner, cut, ran_out)),
                cost or "That takes no extra pass",
            )
        self._said |= {"split", plan.mode}

    def announce_whole_batch(self, facts: Facts) -> None:
        """For evaluation, and for ranks whose own batches are not split."""
        if facts.whole_batch and Mode.WHOLE_BATCH not in self._said:
            self._said.add(Mode.WHOLE_BATCH)
            logger.info(
                "The loss now runs once on the whole batch, and only its module calls are split, "
                "because %s. That keeps their inputs and outputs on the device.",
                facts.whole_batch,
            )

    def explain_delay(self, before: float, attempt: float) -> None:
        """Given the seconds before the attempt that succeeded, and those of that attempt."""
        if before > max(attempt, _NOTICEABLE) and not self._is_quiet:
            logger.warning(
                "Probes, checks and retries took %.1f s%s, before a batch that took %.1f s. They "
                "are rare after the first steps.",
                *(before, self._where, attempt),
            )

    def warn(self, plan: Plan, facts: Facts, model: TrackedModel, whole: Any) -> None:
        if whole and whole.obstacle and plan.mode in (Mode.APPROXIMATE, Mode.WHOLE_BATCH):
            declare = f" {self._how_to_declare}" * (plan.mode is Mode.APPROXIMATE)
            reason = facts.whole_batch or "it runs whole"
            self._warn_once("loss", f"{_INEXACT}: {reason}. {whole.obstacle}.{declare}")
        if "batchnorm" in self._said or model.batchnorm or model.keeps_batches_whole:
            return
        if any(len(cut.rows) > 1 for cut in plan.cuts) and model.has_batch_statistics():
            self._warn_once("batchnorm", _BATCHNORM)

    def refusal(self, doubt: Doubt, closed: str) -> str:
        cure = self._how_to_declare
        if doubt.only:
            cure = "Or return that value as `Loss(total, count)`, or among the extra outputs."
        return f"{_INEXACT}: {doubt.reason}. {closed}. {cure}"

    def explain(self, error: BaseException, running: int, batch: Batch) -> None:
        """Code such as `x.squeeze()` can fail on a micro-batch and never on the whole batch."""
        if not 0 < running < batch.samples:
            return
        logger.error(
            "%s in a micro-batch of size %d, cut from a batch of %d",
            *(type(error).__name__, running, batch.samples),
        )
        if "split_batch" in (text := str(error)) or _LAYOUT in getattr(error, "__notes__", ()):
            return
        if len(error.args) == 1 and error.args[0] is text:
            error.args = (f"{text}\n{_LAYOUT}",)
        elif hasattr(error, "add_note"):
            error.add_note(_LAYOUT)
        else:
            logger.error(_LAYOUT)

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            warnings.warn(text, SplitWarning, stacklevel=_depth_of_user_code())
            self._said.add(topic)


def _why_split(planner: Planner, cut: Cut, ran_out: bool) -> str:
    setting, batch, free = planner.setting, cut.batch, planner.learned.free
    if not isinstance(setting, Auto):
        return f"grad_accum is {setting}"
    if ran_out:
        return "larger ones ran out of memory"
    if required_parts(setting, batch.units, batch.group) >= len(cut.rows):
        return f"max_microbatch_size is {setting.max_microbatch_size}"
    needed, padding = planner.probed_bytes(batch, 1), "rows of like length need less padding"
    if needed and free and needed > free * (1 - setting.headroom) > 0:
        sizes = f"it would take about {format_size(needed)} whole, and {format_size(free)} is free"
        return f"{padding}, and because {sizes}" if cut.padding else sizes
    return padding if cut.padding else "memory is short"


def _extra_pass(mode: Mode, facts: Facts) -> str | None:
    if mode is Mode.SUMS_FIRST:
        return f"The loss's slopes depend on its sums, so those come first, {_ONE_MORE}"
    if mode is Mode.TWO_STAGE:
        return f"`TwoStage` encodes them twice, {_ONE_MORE}"
    if mode is Mode.WHOLE_BATCH:
        reason = f", since {facts.whole_batch}" if facts.whole_batch else ""
        return f"The loss runs on the whole batch{reason}. Its module calls are split, {_ONE_MORE}"
    return None


def _depth_of_user_code() -> int:
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("autoaccum."):
        depth, frame = depth + 1, frame.f_back
    return depth

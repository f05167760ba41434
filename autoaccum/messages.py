"""What a step tells the user: that it is split and at what cost, or why it cannot be."""

import logging
from collections.abc import Hashable

from autoaccum.attempt import Cut, Mode, Plan
from autoaccum.batch.split import Batch
from autoaccum.facts import Doubt, Facts
from autoaccum.memory.devices import Memory
from autoaccum.memory.planner import Planner, required_parts
from autoaccum.types import Auto, format_size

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
_ONE_PASS = "To get one pass back, do that outside the loss"
_LAYOUT = (
    "This happened in a micro-batch. If the whole batch works, and not all of its fields have a "
    "row per sample, pass `split_batch=` to say how its samples are laid out."
)


class Messages:
    """Most are given once. `where` names the rank, and a quiet one logs no split."""

    def __init__(self, how_to_declare: str, where: str, is_quiet: bool = False) -> None:
        self._how_to_declare, self._where, self._is_quiet = how_to_declare, where, is_quiet
        self._said: set[Hashable] = set()

    def announce(
        self,
        planner: Planner,
        plan: Plan,
        cut: Cut,
        facts: Facts,
        ran_out: bool,
        state: str | None,
    ) -> None:
        """After the first split step, it speaks again only when steps take an extra pass."""
        topic = plan.mode, cut.chunks > 1
        if topic in self._said or self._is_quiet:
            return
        cost = _extra_pass(plan, cut, facts)
        if state and not facts.whole_batch:
            cost = f"{cost}. It runs once because {state}. {_ONE_PASS}"
        if cost or "split" not in self._said:
            logger.warning(
                "A batch of %d%s runs as %d micro-batches, because %s. %s.",
                *(cut.batch.samples, self._where, cut.parts, _why_split(planner, cut, ran_out)),
                cost or "Each sample is computed once",
            )
        self._said |= {"split", topic, plan.mode}

    def announce_whole_batch(self, facts: Facts) -> None:
        """For evaluation, and for ranks whose own batches are not split."""
        if facts.whole_batch and Mode.WHOLE_BATCH not in self._said:
            self._said.add(Mode.WHOLE_BATCH)
            logger.info("The loss now runs once on the whole batch, because %s.", facts.whole_batch)

    def explain_delay(self, before: float, attempt: float) -> None:
        """Given the seconds before the attempt that succeeded, and those of that attempt."""
        if before > max(attempt, _NOTICEABLE) and not self._is_quiet:
            logger.warning(
                "Probes, checks and retries took %.1f s%s, before a batch that took %.1f s. They "
                "are rare after the first steps.",
                *(before, self._where, attempt),
            )

    def refusal(self, doubt: Doubt, closed: str) -> str:
        cure = self._how_to_declare
        if doubt.only:
            cure = "Or return that value as `Loss(total, count)`, or among the extra outputs."
        return f"{_INEXACT}: {doubt.reason}. {closed}. {cure}"

    def state_refusal(self, reason: str, closed: str) -> str:
        return (
            f"{_INEXACT}: it has to run once in a step, because {reason}. {closed}. Or do that "
            'outside the loss, or accept it in each micro-batch with `reduction="mean"`.'
        )

    def too_large(self, doubt: Doubt, shortage: str, memory: Memory, has_batchnorm: bool) -> str:
        cure = "Use a smaller batch or more memory"
        if has_batchnorm:
            return (
                f"This batch does not fit, and BatchNorm needs all of it. {shortage}. "
                f"{memory.describe()} {cure}, or `batchnorm_group=N`, which normalises each N "
                "samples by themselves."
            )
        return f"{_INEXACT}: {doubt.reason}. {shortage}. {memory.describe()} {cure}."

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


def _why_split(planner: Planner, cut: Cut, ran_out: bool) -> str:
    setting, batch, free = planner.setting, cut.batch, planner.learned.free
    if not isinstance(setting, Auto):
        return f"grad_accum is {setting}"
    if ran_out:
        return "larger ones ran out of memory"
    if required_parts(setting, batch.units, batch.group) >= cut.parts:
        return f"max_microbatch_size is {setting.max_microbatch_size}"
    needed, padding = planner.probed_bytes(batch, 1), "rows of like length need less padding"
    if needed and free and needed > free * (1 - setting.headroom) > 0:
        sizes = f"it would take about {format_size(needed)} whole, and {format_size(free)} is free"
        return f"{padding}, and because {sizes}" if cut.padding else sizes
    return padding if cut.padding else "memory is short"


def _extra_pass(plan: Plan, cut: Cut, facts: Facts) -> str | None:
    if plan.mode is Mode.SUMS_FIRST:
        return (
            "Each sample's gradient depends on totals of the whole batch, which costs one more "
            "forward pass"
        )
    return plan.runner.describe(facts) if cut.chunks > 1 else None

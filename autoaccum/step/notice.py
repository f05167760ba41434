"""Tells the user, once, that training steps are split: how finely, why, and at what cost."""

import logging

from autoaccum.batch.split import Batch
from autoaccum.loss.objective import Objective
from autoaccum.memory.sizes import format_size
from autoaccum.planning.plan import Plan, Weighting
from autoaccum.planning.planner import Planner, required_parts
from autoaccum.planning.setting import Auto

logger = logging.getLogger("autoaccum")

_ONE_MORE = "which costs one more forward pass"


def announce(
    planner: Planner, objective: Objective, batch: Batch, plan: Plan, ran_out: bool, where: str
) -> None:
    """It speaks again only when steps begin to take an extra pass."""
    extra = _extra_pass(objective, plan.weighting)
    topics = {None, extra and plan.weighting}
    if topics <= planner.announced:
        return
    planner.announced |= topics
    logger.warning(
        "A batch of %d%s runs as %d micro-batches, because %s. %s.",
        *(batch.samples, where, len(plan.rows), _why(planner, batch, plan, ran_out)),
        extra or "That takes no extra pass",
    )


def _why(planner: Planner, batch: Batch, plan: Plan, ran_out: bool) -> str:
    setting, known = planner.setting, planner.known
    if not isinstance(setting, Auto):
        return f"grad_accum is {setting}"
    if ran_out:
        return "larger ones ran out of memory"
    if required_parts(setting, batch.units, batch.group) >= len(plan.rows):
        return f"max_microbatch_size is {setting.max_microbatch_size}"
    if plan.trims and not planner.is_short_of_memory:
        return "rows of like length need less padding"
    needed, room = known.costs.bytes_for(batch.unit_size, batch.units), known.room
    if needed and room and needed > room * (1 - setting.headroom) > 0:
        return f"it would take about {format_size(needed)} whole, and {format_size(room)} is free"
    return "memory is short"


def _extra_pass(objective: Objective, weighting: Weighting) -> str | None:
    if weighting is Weighting.COUNTS_FIRST:
        return f"The loss's terms have different counts, so they are counted first, {_ONE_MORE}"
    if weighting is Weighting.TWO_STAGE:
        return f"`TwoStage` encodes them twice, {_ONE_MORE}"
    if weighting is Weighting.WHOLE_LOSS:
        reason = "" if objective.is_whole else f", since {objective.trust.reason}"
        return f"The loss runs on the whole batch{reason}. Its module calls are split, {_ONE_MORE}"
    return None

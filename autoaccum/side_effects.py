"""The state rule: a loss that changes state does so once a step.

After an attempt that has called the loss several times, the snapshot tells which variables have
changed. Unless they were only overwritten or collected (`loss/accumulation.py`), the attempt is
made again with one call on the whole batch. Steps go on so until that variable stays as it is.
"""

from autoaccum import _torch
from autoaccum.attempt import Attempt, Mode, Plan
from autoaccum.distributed.strategy import Strategy
from autoaccum.facts import Facts, Learned, Lesson, Unchecked
from autoaccum.loss.means import AnnouncedWrites
from autoaccum.loss.objective import Objective
from autoaccum.messages import CLOSED
from autoaccum.rollback.snapshot import Snapshot


class StateRule:
    """For one step. State is each rank's own, so nothing here asks the other ranks."""

    def __init__(self, objective: Objective | None, strategy: Strategy, is_stream: bool) -> None:
        # A declared reduction accepts that side effects happen in each micro-batch.
        self._objective = objective if objective and not objective.reduction else None
        self._strategy = strategy
        # Evaluation calls the loss once for each batch of a stream, as a plain loop does.
        self._is_stream = is_stream and bool(objective and objective.trains)

    def reason(self, facts: Facts) -> str | None:
        """Why the loss has to be called once and have one backward pass, if it does."""
        if (objective := self._objective) is None:
            return None
        if facts.stateful:
            return f"each call changes `{facts.stateful}`"
        if facts.logs_need_batch:
            return "a value that it logs or returns is no function of sums"
        hook = objective.trains and objective.model.gradient_hook()
        return f"{hook} has to see the whole gradient" if hook else None

    def why_closed(self, plan: Plan) -> str | None:
        """What keeps this plan from calling the loss only once, and the cure."""
        if self._is_stream:
            return CLOSED["stream"]
        if self._strategy.is_sharded:
            return CLOSED["FSDP2"] if plan.calls > 1 else None
        return CLOSED["batches"] if len(plan.cuts) > 1 else None

    def watching_writes(self, plan: Plan, start: Snapshot) -> _torch.Context:
        """Surrounds an attempt. It slows every torch call down, so few models get it."""
        is_worth_it = plan.mode is not Mode.UNSPLIT and start.buffers.has_unsaved_state
        return AnnouncedWrites() if is_worth_it else _torch.NOTHING

    def review(self, attempt: Attempt, facts: Facts) -> tuple[Facts, Lesson | None]:
        """Asks whether what the loss has changed is as one call of it would have left it."""
        plan = attempt.plan
        is_repeated = plan.calls > 1 or self._is_stream
        if self._objective is None or not plan.cuts or not (is_repeated or facts.stateful):
            return facts, None
        changes = attempt.first_changes | attempt.start.changes()
        names = {n for n, own in changes.items() if own.is_in_place or n not in facts.overwritten}
        names -= facts.excused
        if not is_repeated:  # A change may have been a single one, as when a layer initialises.
            return facts if facts.stateful in names else facts._replace(stateful=None), None
        if plan.calls == 1:  # A stream's batches each add their own entries.
            names -= {name for name in facts.collected & names if changes[name].is_appended}
        written = sorted(name for name in names if changes[name].is_in_place)
        if written and not self.why_closed(plan):
            return facts, Learned({"stateful": written[0]}, is_shared=False)
        if names:
            cut = plan.cuts[0]
            return facts, Unchecked(cut.batch, cut.rows[0], changed=frozenset(names))
        attempt.append_collected()
        return facts, None

"""Warns, once for each topic, of the ways in which a step may differ from the unsplit one."""

import sys
import warnings
from collections.abc import Iterator

from autoaccum.errors import SplitWarning
from autoaccum.layers.batchnorm import uses_batch_statistics
from autoaccum.loss.objective import Objective
from autoaccum.loss.totals import Totals
from autoaccum.memory.oom import outlasting_oom


class Caveats:
    def __init__(self, how_to_declare: str) -> None:
        self._how_to_declare = how_to_declare
        self._warned: set[str] = set()

    def warn(
        self, objective: Objective, totals: Totals, obstacle: str | None, ran_whole: bool
    ) -> None:
        """`obstacle` is what has kept the loss from running on all of the step's samples."""
        found = outlasting_oom(lambda: list(self._find(objective, totals, obstacle, ran_whole)))
        for topic, text in found:
            if topic not in self._warned:
                warnings.warn(text, SplitWarning, stacklevel=_depth_of_user_code())
                self._warned.add(topic)

    def may_warn(self, objective: Objective) -> bool:
        """Of a topic that need not be the same on all ranks."""
        if any(f"name {name}" not in self._warned for name in objective.unfit_names):
            return True
        return bool(objective.sideways_rows and "outputs" not in self._warned) or (
            "batchnorm" not in self._warned and _has_ungrouped_batchnorm(objective)
        )

    def _find(
        self, objective: Objective, totals: Totals, obstacle: str | None, ran_whole: bool
    ) -> Iterator[tuple[str, str]]:
        doubt = objective.trust.doubt or ("it runs whole" if objective.is_whole else None)
        if obstacle and (doubt := doubt or totals.find_doubt()):
            declare = "" if ran_whole else f" {self._how_to_declare}"
            # A warning about a reported value must not use up the one about gradients.
            topic = "loss" if objective.trains or "loss" in self._warned else "evaluation"
            yield topic, f"This loss cannot be split exactly: {doubt}. {obstacle}.{declare}"
        for name in () if ran_whole else sorted(objective.unfit_names):
            yield (
                f"name {name}",
                f"The reported value of {name!r} is only approximate, since it is no mean or sum "
                "that adds up over micro-batches. The update is not affected. Return it as "
                "`Loss(total, count)`, or compute it from the extra outputs.",
            )
        rows = totals.samples / totals.parts
        if rows in objective.sideways_rows and not ran_whole:
            yield (
                "outputs",
                f"An output has {rows:.0f} rows whatever the number of samples, which does not "
                "show where they lie. Return it with a row per sample: `output.movedim(1, 0)`.",
            )
        if _has_ungrouped_batchnorm(objective):
            yield (
                "batchnorm",
                "BatchNorm now takes its statistics from each micro-batch, so the update depends "
                'on the split. Pass `batchnorm_group="batch"` for the statistics of the whole '
                "batch, or `batchnorm_group=32` (or another size), which is faster and also the "
                "same for every split. Or put those layers in eval mode.",
            )


def _has_ungrouped_batchnorm(objective: Objective) -> bool:
    model = objective.model
    is_chosen = model.batchnorm or model.keeps_batches_whole
    return not is_chosen and any(map(uses_batch_statistics, model.modules))


def _depth_of_user_code() -> int:
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("autoaccum."):
        depth, frame = depth + 1, frame.f_back
    return depth

"""A pytest plugin that decides which tests run on which card, and what a skip means."""

import os
from dataclasses import dataclass
from typing import Literal

import pytest
import torch

from tests.emulator import is_active, why_unavailable


@dataclass(frozen=True)
class Selection:
    card: Literal["real", "emulated"] | None
    why_no_card: str = ""
    in_ci: bool = False
    part: Literal["cpu", "gpu"] | None = None

    @classmethod
    def for_this_process(cls, part=None):
        in_ci = bool(os.environ.get("CI"))
        if torch.cuda.is_available():
            return cls("emulated" if is_active() else "real", in_ci=in_ci, part=part)
        if is_active():
            reason = "CUDA_VISIBLE_DEVICES hides the emulated ones"
        else:
            reason = why_unavailable() or "only `make test` or `-m tests.emulator` emulates one"
        return cls(None, f"needs a CUDA device, and {reason}", in_ci, part)

    @pytest.hookimpl(tryfirst=True)  # Before `-m gpu` is applied.
    def pytest_collection_modifyitems(self, config, items):
        selected, deselected = [], []
        for item in items:
            if _is_marked(item, "real_card") or _is_marked(item, "emulated"):
                item.add_marker(pytest.mark.gpu)
            if _is_marked(item, "gpu") and self.card is None:
                item.add_marker(pytest.mark.skip(reason=self.why_no_card))
            (selected if self._wants(item) else deselected).append(item)
        items[:] = selected
        config.hook.pytest_deselected(items=deselected)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        # A real machine may lack a second card. On the emulator, a skip hides an untested path.
        must_run = self.in_ci and self.card != "real" and _is_marked(item, "gpu")
        if must_run and report.skipped and not hasattr(report, "wasxfail"):
            report.outcome = "failed"
            report.longrepr = f"No `gpu` test may skip when CI is set. {report.longrepr[-1]}"
        return report

    def _wants(self, item):
        if self.part and _is_marked(item, "gpu") != (self.part == "gpu"):
            return False
        needs_the_other_card = {"real": "emulated", "emulated": "real_card"}.get(self.card)
        return not (needs_the_other_card and _is_marked(item, needs_the_other_card))


def _is_marked(item, name):
    return item.get_closest_marker(name) is not None

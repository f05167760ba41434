"""Plans a call's batches of padded text in groups by length, where a check allows it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol, runtime_checkable

from autoaccum.batch.containers import tensors_in
from autoaccum.batch.split import Batch, MicroBatch
from autoaccum.batch.text import Padding
from autoaccum.checks.way import Way
from autoaccum.internals.modes import replays_cuda_graphs
from autoaccum.layers.batchnorm import uses_batch_statistics
from autoaccum.loss.terms import Term
from autoaccum.memory.oom import recognise
from autoaccum.planning.plan import Plan, Replan
from autoaccum.planning.planner import Planner
from autoaccum.planning.policy import Split
from autoaccum.rollback.snapshot import Snapshot
from autoaccum.trimming.verdicts import Trimming


@runtime_checkable
class Trimmable(Protocol):
    """A pass that a check can run with padding and without."""

    hears_model: bool  # Whether the model's own outputs go to the user.

    def read(self, micro_batch: MicroBatch) -> tuple[list[Term], Any]:
        """The terms of its loss, and the outputs that the user would get."""


class Trimmer:
    """For one batch."""

    def __init__(self, work: Trimmable, way: Way, batch: Batch, padding: Padding) -> None:
        self._work, self._way, self._batch, self._padding = work, way, batch, padding
        self._known: Trimming = way.known.trimming
        self._kind = 2 * padding.kind + work.hears_model
        self._is_allowed: bool | None = None
        self._error: str | None = None

    @classmethod
    def of(cls, work: object, way: Way, batch: Batch) -> "Trimmer | None":
        model = way.objective.model
        can_be_cut = batch.takes_indices and not (
            batch.refusal or batch.leaves or model.batchnorm or model.keeps_batches_whole
        )
        if not (can_be_cut and isinstance(work, Trimmable)) or way.objective.wants_whole:
            return None
        # BatchNorm would see other samples, and each width would be a CUDA graph of its own.
        if any(map(uses_batch_statistics, model.modules)) or replays_cuda_graphs(model.device):
            return None
        padding = Padding.of(batch.data, batch.samples)
        return padding and cls(work, way, batch, padding)

    def plan(
        self, planner: Planner, split: Split, before: Snapshot, plain: Callable[..., Plan]
    ) -> Plan:
        """`plain(weighting)` is the plan without trimming."""
        way, batch, known = self._way, self._batch, self._known
        is_open = known.is_open_to(self._kind) and not (self._error or way.objective.wants_whole)
        groups = planner.group(batch, self._padding, split) if is_open else None
        weighting = way.choose(batch, max(split.parts, len(groups.rows) if groups else 0), before)
        if groups and not way.objective.wants_whole:
            if self._is_allowed is None:
                read = self._work.read
                self._is_allowed = known.allows(batch, self._padding, self._kind, read, before)
            if self._is_allowed:
                parts = len(groups.rows)
                return planner.grouped_plan(batch, groups, way.without_more_parts(weighting, parts))
        return plain(way.without_more_parts(weighting, split.parts))

    @contextlib.contextmanager
    def guarding(self, before_each: list[Callable[[], None]]) -> Iterator[None]:
        """Surrounds a trimmed attempt. If it raises, the plain cut gets its turn."""
        before_each.append(self._known.compilation_guard())
        try:
            yield
        except Exception as error:
            if isinstance(error, Replan) or recognise(error):
                raise
            self._error = type(error).__name__
            raise Replan("a trimmed micro-batch failed") from None

    def check_outputs(self, outputs: Any, rows: int) -> None:
        tensors = list(tensors_in(outputs))
        has_other_rows = any(tensor.ndim and len(tensor) != rows for tensor in tensors)
        if len(tensors) != self._known.allowed[self._kind] or has_other_rows:
            raise ValueError("The outputs are not those that were checked.")

    def commit(self) -> None:
        """Only now is it clear that trimming was at fault, and not the batch."""
        if self._error:
            self._known.refuse(self._kind, f"a trimmed micro-batch raised {self._error}")

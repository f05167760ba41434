"""Keeps torchmetrics objects as they are while a step's calls run, and updates them afterwards."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torchmetrics import (
    CatMetric,
    MaxMetric,
    MeanMetric,
    Metric,
    MetricCollection,
    MinMetric,
    SumMetric,
)

from autoaccum.batch.containers import moved
from autoaccum.integrations.attributes import replaced
from autoaccum.integrations.lightning.call import Answer, Call, is_scalar, leaves_of
from autoaccum.integrations.lightning.merging import Exact, reduced
from autoaccum.internals.call_hook import UNHEARD

_OF_SCALARS = {
    MeanMetric: "mean",
    CatMetric: "mean",
    SumMetric: "sum",
    MaxMetric: "max",
    MinMetric: "min",
}


class _Use(NamedTuple):
    metric: int  # Its id, since metrics compare by building new ones.
    method: str
    turn: int


class Metrics:
    """Those among `modules`. `hold` makes a value fit to be kept."""

    def __init__(self, modules: list[nn.Module], hold: Callable[[Any], Any]) -> None:
        self._by_id: dict[int, Any] = {
            id(module): module
            for module in modules
            if isinstance(module, Metric | MetricCollection)
        }
        self._hold = hold
        self.call: Call | None = None
        self._is_inside = False  # A metric's own work, in which it may call itself or others.

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for metric in self._by_id.values():
                # A collection compares its members' states when it updates them.
                is_single = isinstance(metric, Metric)
                names = ("forward", "update", "compute", "reset") if is_single else ("update",)
                methods = {n: partial(self._use, metric, n, getattr(metric, n)) for n in names}
                stack.enter_context(replaced(metric, **methods, **{UNHEARD: True}))
            yield

    @torch.compiler.disable
    def _use(self, metric: Any, method: str, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return real(*args, **kwargs)
        call = self.call or Call(0)  # Without one, a part of the model is being run again.
        use = _Use(id(metric), method, sum(u[:2] == (id(metric), method) for u in call.uses))  # type: ignore[index]
        earlier, call.uses[use] = dict(call.uses), self._hold((args, kwargs))
        if method in ("update", "reset"):
            return None
        with self._afresh(metric):
            if method == "compute":
                self._catch_up(metric, earlier)
            answer = real(*args, **kwargs)
        for place, leaf in enumerate(leaves_of(answer)):
            call.answers[id(leaf)] = leaf, Answer(use, place)
        return answer

    def _catch_up(self, metric: Any, uses: dict[Any, Any]) -> None:
        for use, arguments in uses.items():
            user = self._by_id[use.metric]
            if use.method in ("update", "forward") and any(m is metric for m in user.modules()):
                args, kwargs = moved(arguments, metric.device)
                metric.update(*args, **metric._filter_kwargs(**kwargs))

    @contextlib.contextmanager
    def _afresh(self, metric: Metric) -> Iterator[None]:
        """Inside, it has seen nothing and talks to no other rank."""
        parts = [part for part in metric.modules() if isinstance(part, Metric)]
        saved = [(vars(part), dict(vars(part))) for part in parts]
        self._is_inside = True
        try:
            for part in parts:
                lists: Any = {n: [] for n, s in part.metric_state.items() if isinstance(s, list)}
                vars(part).update(lists, _to_sync=False, dist_sync_on_step=False)
            metric.reset()
            yield
        finally:
            self._is_inside = False
            for now, before in saved:
                now.update(before)

    def commit(self, calls: Sequence[Call], exact: Exact) -> dict[Hashable, list[Any]]:
        """Repeats each use for real, and gives the leaves of what it answers."""
        answers = {}
        for use in dict.fromkeys(use for call in calls for use in call.uses):
            assert isinstance(use, _Use)
            metric, users = self._by_id[use.metric], [c for c in calls if use in c.uses]
            parts = _merged(metric, [call.uses[use] for call in users], users, exact)
            answers[use] = leaves_of(self._repeat(metric, use.method, parts, exact.device))
        return answers  # type: ignore[return-value]

    def _repeat(self, metric: Any, method: str, parts: list[Any], device: torch.device) -> Any:
        def update_with_all() -> None:
            for part in parts:  # One at a time, since together they may not fit.
                args, kwargs = moved(part, device)
                metric.update(*args, **kwargs)

        if len(parts) == 1 or method in ("compute", "reset"):
            args, kwargs = moved(parts[0], device)
            return (metric if method == "forward" else getattr(metric, method))(*args, **kwargs)
        update_with_all()
        if method == "update":
            return None
        with self._afresh(metric):
            update_with_all()
            answer = metric.compute()
        metric._forward_cache = answer  # What Lightning logs for the step.
        return answer


def _merged(metric: Any, parts: list[Any], calls: Sequence[Call], exact: Exact) -> list[Any]:
    """A metric that is given one scalar for each batch still gets one."""
    args, kwargs = parts[0]
    reduction = _OF_SCALARS.get(type(metric))
    if not reduction or kwargs or len(args) != 1 or not is_scalar(args[0]):
        return parts
    values, weights = [part[0][0] for part in parts], [call.samples for call in calls]
    return [((reduced(values, weights, reduction, calls, exact),), {})]

"""Makes the logs, metrics and lists of a Lightning step count once for each batch.

A step runs for each micro-batch, and again in probes, checks and retries. So what it logs, feeds to
torchmetrics and appends to the module's lists is only recorded, in a `Call`. When the batch has
succeeded, the records of its micro-batches are merged and carried out. Any other state follows the
Accumulator's own rule.
"""

import contextlib
import inspect
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection, SumMetric

from autoaccum._torch import UNHEARD, modules_of, outside_our_modes
from autoaccum.batch.containers import map_leaves, moved
from autoaccum.batch.merge import own_rows
from autoaccum.integrations.common import is_scalar, replaced
from autoaccum.integrations.lightning_values import (
    Answer,
    Growths,
    Holder,
    Merger,
    Scalar,
    as_in_its_call,
)
from autoaccum.memory.devices import Memory
from autoaccum.memory.oom import outlasting_oom

LogKey = tuple[int, str]  # The id of the module that logs, and the name that it logs.

_LOSS = object()  # Marks the place of the loss in a step's result.
_LOG_ARGUMENTS = list(inspect.signature(LightningModule.log).parameters)[1:]
_TORCH_ATTRIBUTES = set(vars(nn.Module()))
_MOST_ITEMS = 64  # A longer dict or list holds data, and is not searched for lists.
_LARGE = 0.01  # The share of the memory from which a batch's recorded tensors go to the host.
_PADDING_TOLERANCE = 1e-3  # Between a logged value with its batch's padding and without.


class _Use(NamedTuple):
    """One call of a metric's method within a step."""

    metric: int  # Its id, since `==` on metrics builds a new metric.
    method: str
    turn: int  # How often the step has called this method before.


class Call:
    """What one call of a step has done beside computing its loss."""

    def __init__(self, samples: int) -> None:
        self.samples = samples
        self.share = 1.0  # This rank's part of the samples, if the call saw those of all ranks.
        self.result: Any = None
        self.logs: dict[LogKey, dict[str, Any]] = {}  # The arguments of `self.log`.
        self.uses: dict[_Use, Any] = {}  # The arguments given to metrics, in order.
        self.lists: dict[int, list[Any]] = {}  # The module's lists that it appended to, by id.
        self.appended: dict[int, list[Any]] = {}

    def __eq__(self, other: object) -> bool:
        """Padding is trimmed only if the extra outputs, such as this, are equal without it."""
        if not isinstance(other, Call):
            return False
        ours, theirs = self._recorded(), other._recorded()
        return len(ours) == len(theirs) and all(map(_is_alike, ours, theirs))

    def keep_rows(self, rows: slice) -> None:
        """Keeps this rank's rows of a call that every rank made on the samples of all ranks."""
        self.result = own_rows(self.result, rows, self.samples)
        self.appended = {k: own_rows(v, rows, self.samples) for k, v in self.appended.items()}
        self.uses = {k: own_rows(v, rows, self.samples) for k, v in self.uses.items()}
        self.share = (rows.stop - rows.start) / self.samples

    def _recorded(self) -> list[Any]:
        values = [log["value"] for log in self.logs.values()]
        return _leaves([values, self.result, self.uses, self.appended])


class SideEffects:
    def __init__(self, module: Any, memory: Memory) -> None:
        self._module, self._memory = module, memory
        self._call: Call | None = None
        self._holder: Any = None  # Of the running call.
        self._growths = Growths()
        self._samples = 0  # In the whole batch.
        self._large = _LARGE * (memory.capacity() or np.inf)
        self._loggers: dict[int, Any] = {}

    @contextlib.contextmanager
    def listening(self, samples: int) -> Iterator[None]:
        """Surrounds all of a batch's calls."""
        modules, self._samples, self._growths.in_batch = modules_of(self._module), samples, {}
        self._loggers = {id(m): m for m in modules if isinstance(m, LightningModule)}
        self._metrics = _Metrics(modules)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._metrics.listening())
            for logger in self._loggers.values():
                stack.enter_context(replaced(logger, log=partial(self._log, id(logger))))
            yield

    def deferred(self, call: Call, step: Callable[[], tuple[Any, Tensor | None]]) -> Any:
        """Runs `step`, which gives its result and the loss in it. What it logs, measures and
        appends is noted in `call` and not done. Gives the loss, and the scalars to make exact."""
        parts = self._samples / call.samples
        holder = Holder(call.samples, self._growths, self._large / parts if parts > 1 else np.inf)
        lists = {site: (items, len(items), items[-1:]) for site, items in _lists_of(self._module)}
        self._call, self._holder = self._metrics.running = call, holder
        try:
            result, loss = step()
            marked = map_leaves(lambda x: _LOSS if x is loss is not None else x, result)
            call.result = holder.hold(marked, "result")
            self._take_back_appends(call, lists)
            return loss, holder.named(loss)
        finally:
            self._call = self._holder = self._metrics.running = None

    @torch.compiler.disable
    def _log(self, logger: int, /, *args: Any, **keywords: Any) -> None:
        if (call := self._call) is None:  # A module is being recomputed, and has logged already.
            return
        keywords |= zip(_LOG_ARGUMENTS, args, strict=False)
        name, value = keywords["name"], keywords["value"]
        if isinstance(value, Tensor) and value.ndim:
            value = value.squeeze()
        keywords["value"] = self._holder.hold(value, name)
        keywords["batch_size"] = self._holder.hold(keywords.get("batch_size"), f"{name}/batch_size")
        call.logs[logger, name] = keywords

    def _take_back_appends(self, call: Call, before: dict[str, Any]) -> None:
        """Entries that cannot be merged stay, and the Accumulator then takes the list for state."""
        entered: set[int] = set()  # A list may itself be the entry of another.
        for site, items in _lists_of(self._module):
            # A list under a new key of a dict counts as empty before. A new attribute stays.
            earlier, length, last = before.get(site, (items if "/" in site else None, 0, []))
            is_same = earlier is items and all(map(operator.is_, last, items[length - 1 : length]))
            if is_same and len(items) > length and id(items) not in entered:
                entered.update(map(id, items[length:]))
                unjoinable = self._holder.unjoinable
                entries = self._holder.hold(items[length:], f"self.{site}")
                if self._holder.unjoinable == unjoinable:
                    call.lists[id(items)], call.appended[id(items)] = items, entries
                    del items[length:]

    def commit(self, calls: Sequence[Call], losses: Mapping[str, Tensor], returned: Any) -> Any:
        """Gives the batch's result, which has `returned` for its loss."""
        merger, share = Merger(losses), calls[0].share
        with torch.no_grad():
            self._metrics.commit(calls, merger, self._module.device)
            for key, (logs, sizes) in _by_key(calls, [call.logs for call in calls]).items():
                log = dict(logs[0])
                for name in "value", "batch_size":
                    log[name] = merger.merge([own[name] for own in logs], sizes)
                if share != 1 and _is_sum(log) and is_scalar(log["value"]):
                    log["value"] = log["value"] * share  # Lightning adds the ranks' values up.
                self._loggers[key[0]].log(**log)
            lists = {key: items for call in calls for key, items in call.lists.items()}
            for key, added in _by_key(calls, [call.appended for call in calls]).items():
                lists[key].extend(self._on_device(merger.merge(*added)))
            results = [call.result for call in calls], [call.samples for call in calls]
            result = self._on_device(merger.merge(*results))
        return map_leaves(lambda leaf: returned if leaf is _LOSS else leaf, result)

    def _on_device(self, value: Any) -> Any:
        return outlasting_oom(lambda: moved(value, self._memory.device), lambda: value)


def _lists_of(module: nn.Module) -> list[tuple[str, list[Any]]]:
    """Those among its attributes or one level below, with their names."""
    found = []
    for name, value in vars(module).items():
        if type(value) is list:
            found.append((name, value))
        is_container = type(value) in (dict, defaultdict, list) and name not in _TORCH_ATTRIBUTES
        if is_container and len(value) <= _MOST_ITEMS:
            items = enumerate(value) if type(value) is list else value.items()
            found += [(f"{name}/{key}", item) for key, item in items if type(item) is list]
    return found


class _Metrics:
    """Keeps torchmetrics objects as they are while a batch runs, and updates them afterwards."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._by_id: dict[int, Any] = {
            id(module): module
            for module in modules
            if isinstance(module, Metric | MetricCollection)
        }
        self.running: tuple[Call, Holder] | None = None
        self._is_inside = False  # Whether a metric is running. It may call itself or others.

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for metric in self._by_id.values():
                # A collection's `update` is deferred whole, since it reads its members' states.
                is_single = isinstance(metric, Metric)
                names = ("forward", "update", "compute", "reset") if is_single else ("update",)
                methods = {n: partial(self._use, metric, n, getattr(metric, n)) for n in names}
                stack.enter_context(replaced(metric, **methods, **{UNHEARD: True}))
            yield

    @torch.compiler.disable
    @outside_our_modes()  # A metric checks its inputs in Python, which is no part of the loss.
    def _use(self, metric: Any, method: str, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return real(*args, **kwargs)
        # There is none while a module is being recomputed.
        call, holder = self.running or (Call(1), Holder(1, Growths(), np.inf))
        use = _Use(id(metric), method, sum(u[:2] == (id(metric), method) for u in call.uses))
        site = f"{type(metric).__name__} {len(call.uses)}"
        earlier, call.uses[use] = dict(call.uses), holder.hold((args, kwargs), site)
        if method in ("update", "reset"):
            return None
        with self._lent(metric, is_emptied=method != "compute"):
            if method == "compute":
                self._catch_up(metric, earlier)
            answer = real(*args, **kwargs)
        for place, leaf in enumerate(_leaves(answer)):
            holder.answers[id(leaf)] = leaf, Answer(use, place, leaf)
        return answer

    def _catch_up(self, metric: Any, uses: dict[_Use, Any]) -> None:
        """Feeds it what this call has given it so far, directly or through a collection."""
        for use, arguments in uses.items():
            user = self._by_id[use.metric]
            if use.method == "reset" and user is metric:
                metric.reset()
            elif use.method != "compute" and any(m is metric for m in user.modules()):
                args, kwargs = moved(as_in_its_call(arguments), metric.device)
                metric.update(*args, **metric._filter_kwargs(**kwargs))

    @contextlib.contextmanager
    def _lent(self, metric: Metric, is_emptied: bool = True) -> Iterator[None]:
        """Inside, the metric has a copy of its state or none, and talks to no other rank."""
        parts = [part for part in metric.modules() if isinstance(part, Metric)]
        saved = [(vars(part), dict(vars(part))) for part in parts]
        self._is_inside = True
        try:
            for part in parts:
                for name, state in part.metric_state.items():
                    vars(part)[name] = state.clone() if isinstance(state, Tensor) else list(state)
                vars(part).update(_to_sync=False, dist_sync_on_step=False)
            if is_emptied:
                metric.reset()
            yield
        finally:
            self._is_inside = False
            for now, before in saved:
                now.update(before)

    def commit(self, calls: Sequence[Call], merger: Merger, device: torch.device) -> None:
        """Carries out each use, and tells `merger` what it returns."""
        for use, (parts, sizes) in _by_key(calls, [call.uses for call in calls]).items():
            metric = self._by_id[use.metric]
            if all(isinstance(leaf, Scalar | Answer) for leaf in _leaves(parts)):
                # As in `self.mean_loss(loss)`: it expects one scalar for each batch.
                parts = [merger.merge(parts, sizes)]
                if isinstance(metric, SumMetric) and (share := calls[0].share) != 1:
                    parts = map_leaves(partial(operator.mul, share), parts)
            else:
                parts = list(map(as_in_its_call, parts))
            merger.answers[use] = _leaves(self._repeat(metric, use.method, parts, device))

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
        with self._lent(metric):
            update_with_all()
            answer = metric.compute()
        metric._forward_cache = answer  # What Lightning logs for the step.
        return answer


def _by_key(
    calls: Sequence[Call], tables: Sequence[Mapping[Any, Any]]
) -> dict[Any, tuple[list[Any], list[int]]]:
    """Given a table of each call, the values under each key and the samples of their calls."""
    groups: dict[Any, tuple[list[Any], list[int]]] = defaultdict(lambda: ([], []))
    for call, table in zip(calls, tables, strict=True):
        for key, value in table.items():
            groups[key][0].append(value)
            groups[key][1].append(call.samples)
    return groups


def _leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves


def _is_alike(first: Any, second: Any) -> bool:
    if isinstance(first, Scalar) and isinstance(second, Scalar):
        return math.isclose(first.value, second.value, rel_tol=_PADDING_TOLERANCE)
    return first is second or isinstance(first, Answer)


def _is_sum(log: Mapping[str, Any]) -> bool:
    reduction = log.get("reduce_fx", "mean")
    return getattr(reduction, "__name__", reduction).lower() == "sum"

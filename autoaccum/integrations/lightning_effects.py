"""Makes the side effects of a Lightning step happen once for each batch.

A step runs for each micro-batch, and again in probes, checks and retries. So what it logs, feeds to
torchmetrics, appends to the module's lists and adds to its counters is only recorded, in a `Call`.
When the batch has succeeded, the records of its micro-batches are merged and carried out.
"""

import contextlib
import inspect
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torchmetrics
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from autoaccum._torch import UNHEARD, modules_of, outside_our_modes
from autoaccum.batch.containers import (
    children,
    map_leaves,
    map_tensors,
    moved,
    on_host,
    rebuilt,
)
from autoaccum.batch.merge import joined, own_rows, owning_its_memory
from autoaccum.integrations.common import is_integer, is_scalar, replaced, weighted_mean
from autoaccum.memory.devices import Memory
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import bytes_of

Path = tuple[Any, ...]  # The name of a module's attribute, and perhaps a key in it.
LogKey = tuple[int, str]  # The id of the module that logs, and the name that it logs.

_LOSS = object()  # Marks the place of the loss in a step's result.
_LOG_ARGUMENTS = list(inspect.signature(LightningModule.log).parameters)[1:]
_TORCH_ATTRIBUTES = set(vars(nn.Module()))
_MOST_ITEMS = 64  # A longer dict or list holds data, and is not searched for counters or lists.
_LARGE = 0.01  # The share of the memory from which a batch's recorded tensors go to the host.
_PADDING_TOLERANCE = 1e-3  # Between a logged value with its batch's padding and without.
_REDUCTIONS: dict[str, Any] = {"sum": sum, "max": max, "min": min}
_AGGREGATORS = {
    torchmetrics.MeanMetric: "mean",
    torchmetrics.CatMetric: "mean",
    torchmetrics.SumMetric: "sum",
    torchmetrics.MaxMetric: "max",
    torchmetrics.MinMetric: "min",
}


class _Use(NamedTuple):
    """One call of a metric's method within a step."""

    metric: int  # Its id, since `==` on metrics builds a new metric.
    method: str
    turn: int  # How often the step has called this method before.


class _Placeholder:
    """Stands in a log for what a metric returned, until the metric has seen the whole batch."""

    def __init__(self, use: _Use, leaf: int) -> None:
        self.use, self.leaf = use, leaf


class Call:
    """What one call of a step has done beside computing its loss."""

    def __init__(self, samples: int) -> None:
        self.samples = samples
        self.share = 1.0  # This rank's part of the samples, if the call saw those of all ranks.
        self.losses: dict[str, Tensor] = {}  # The values that the Accumulator adds up exactly.
        self.result: Any = None
        self.logs: dict[LogKey, dict[str, Any]] = {}  # The arguments of `self.log`.
        self.uses: dict[_Use, Any] = {}  # The arguments given to metrics, in order.
        self.lists: dict[int, list[Any]] = {}  # The module's lists that it appended to, by id.
        self.appended: dict[int, list[Any]] = {}
        self.counted: dict[Path, int] = {}  # What it added to the module's step counters.
        # Only while it runs: its scalars, as the step made them, and what metrics returned, by id.
        self.scalars: dict[str, Tensor | float] = {}
        self.answers: dict[int, tuple[Tensor, _Placeholder]] = {}

    def __eq__(self, other: object) -> bool:
        """Padding is trimmed only if the extra outputs, such as this, are equal without it."""
        if not isinstance(other, Call):
            return False
        ours, theirs = self._recorded(), other._recorded()
        return len(ours) == len(theirs) and all(map(_is_alike, ours, theirs))

    def note_scalar(self, value: Any, name: str | None = None) -> None:
        is_float = isinstance(value, Tensor) and not value.ndim and value.is_floating_point()
        is_noted = id(value) in self.answers or any(value is x for x in self.scalars.values())
        if (is_float or isinstance(value, float)) and not is_noted:
            self.scalars[f"step/{name or len(self.scalars)}"] = value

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
        self._attributes = _Attributes(module)
        self._samples = 0  # In the whole batch.
        self._large = _LARGE * (memory.capacity() or np.inf)
        self._loggers: dict[int, Any] = {}
        self._batch_sizes: dict[LogKey, set[int]] = {}  # Two are kept, to tell whether it varies.

    @contextlib.contextmanager
    def listening(self, samples: int) -> Iterator[None]:
        """Surrounds all of a batch's calls."""
        modules, self._samples = modules_of(self._module), samples
        self._loggers = {id(m): m for m in modules if isinstance(m, LightningModule)}
        self._metrics = _Metrics(modules, self._hold)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._metrics.listening())
            for logger in self._loggers.values():
                stack.enter_context(replaced(logger, log=partial(self._log, id(logger))))
            yield

    @contextlib.contextmanager
    def deferred(self, call: Call) -> Iterator[None]:
        """Notes in `call` what the code inside logs, measures and appends, in place of doing it."""
        self._call = self._metrics.call = call
        try:
            with self._attributes.taken_back(call):
                yield
            call.appended = {key: self._hold(items) for key, items in call.appended.items()}
        finally:
            self._call = self._metrics.call = None
            call.answers = {}

    def note_result(self, call: Call, result: Any, loss: Tensor | None) -> None:
        call.result = self._hold(
            map_leaves(lambda x: _LOSS if x is loss is not None else x, result)
        )

    @torch.compiler.disable
    @outside_our_modes()
    def _log(self, logger: int, /, *args: Any, **keywords: Any) -> None:
        if (call := self._call) is None:  # A module is being recomputed, and has logged already.
            return
        keywords |= zip(_LOG_ARGUMENTS, args, strict=False)
        key, value = (logger, keywords["name"]), keywords["value"]
        is_mean = isinstance(value, Tensor) and _reduction(keywords) == "mean"
        if is_mean or "loss" in keywords["name"].lower():
            call.note_scalar(value, keywords["name"])
        if isinstance(value, Tensor):
            answer = call.answers.get(id(value))
            value = answer[1] if answer else value.detach().squeeze().clone()
        call.logs[key] = keywords | {"value": value}
        sizes = self._batch_sizes.setdefault(key, set())
        if keywords.get("batch_size") is not None and len(sizes) < 2:
            sizes.add(int(keywords["batch_size"]))

    @outside_our_modes()
    def _hold(self, value: Any) -> Any:
        """A copy to keep until the batch ends: without a graph, and on the host if large."""
        parts = self._samples / self._call.samples if self._call else 1

        def held(tensor: Tensor) -> Tensor:
            if self._call:
                self._call.note_scalar(tensor)
            tensor = tensor.detach()
            if parts > 1 and parts * bytes_of([tensor]) > self._large:
                return on_host(tensor)
            return owning_its_memory(tensor) if tensor.ndim else tensor.clone()

        return map_tensors(held, value)

    def commit(self, calls: Sequence[Call], losses: Mapping[str, Tensor], returned: Any) -> Any:
        """Gives the batch's result, which has `returned` for its loss."""
        merger = _Merger(losses, self._module.device)
        self._attributes.commit_counts(calls)
        with torch.no_grad():
            answers = self._metrics.commit(calls, merger)
            for key, (logs, own) in _by_key(calls, [call.logs for call in calls]).items():
                self._loggers[key[0]].log(**self._merged_log(key, logs, own, answers, merger))
            for key, (added, own) in _by_key(calls, [call.appended for call in calls]).items():
                items = [item for part in added for item in part]
                # An item such as `{"loss": loss}` describes a batch, so the list expects only one.
                if len(items) == len(own) > 1 and merger.holds_loss(items, own):
                    items = [merger.merge(items, own)]
                own[0].lists[key].extend(self._on_device(items))
            calls = [call for call in calls if call.result is not None]
            result = self._on_device(merger.merge([call.result for call in calls], calls))
        return map_leaves(lambda leaf: returned if leaf is _LOSS else leaf, result)

    def _merged_log(
        self, key: LogKey, logs: list[Any], calls: list[Call], answers: Any, merger: "_Merger"
    ) -> dict[str, Any]:
        values, log = [log["value"] for log in logs], dict(logs[0])
        weights = [call.samples for call in calls]
        # `batch_size=mask.sum()` is a count to weight by, but a constant `batch_size=32` is not.
        sizes = [int(own.get("batch_size") or 0) for own in logs]
        is_count = len(self._batch_sizes[key]) > 1 or sizes == weights
        if log.get("batch_size") is not None and is_count:
            weights = sizes
            log["batch_size"] = round(sum(weights) * calls[0].share)
        if answer := next((value for value in values if isinstance(value, _Placeholder)), None):
            log["value"] = answers[answer.use][answer.leaf]
        elif all(map(is_scalar, values)):
            log["value"] = merger.reduce(values, weights, _reduction(log), calls)
        return log

    def _on_device(self, value: Any) -> Any:
        return outlasting_oom(lambda: moved(value, self._memory.device), lambda: value)


class _Attributes:
    """Takes back what a call adds to the module's lists and step counters.

    A step counter, as in `self.seen += 1`, is an int that rises by 1 in a call of several samples,
    and never by more. Any other number is left to add up over the calls.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._counts_steps: dict[Path, bool] = {}

    @contextlib.contextmanager
    def taken_back(self, call: Call) -> Iterator[None]:
        ints = {path: value for path, _, value in self._find(int)}
        lists = {path: (items, len(items), items[-1:]) for path, _, items in self._find(list)}
        try:
            yield
        finally:
            self._take_back_appends(call, lists)
            self._take_back_counts(call, ints)

    def commit_counts(self, calls: Sequence[Call]) -> None:
        if any(call.counted for call in calls):
            for path, holder, _ in self._find(int):
                rises = [call.counted.get(path, 0) for call in calls]
                holder[path[-1]] += rises[0] if len(set(rises)) == 1 else sum(rises)

    def _take_back_appends(self, call: Call, before: dict[Path, Any]) -> None:
        for path, _, items in self._find(list):
            if any(items is item for added in call.appended.values() for item in added):
                continue  # This list is itself an appended item.
            # A list under a new key of a dict counts as empty before. A new attribute stays.
            earlier, length, last = before.get(path, (items if path[1:] else None, 0, []))
            is_same = earlier is items and all(map(operator.is_, last, items[length - 1 : length]))
            if is_same and len(items) > length:
                call.lists[id(items)], call.appended[id(items)] = items, items[length:]
                del items[length:]

    def _take_back_counts(self, call: Call, before: dict[Path, int]) -> None:
        for path, holder, value in self._find(int):
            # An int under a new key of a dict counts as 0 before. A new attribute stays.
            earlier = before.get(path, 0 if path[1:] else value)
            if (rise := value - earlier) > 1:
                self._counts_steps[path] = False
            elif rise == 1 and call.samples > 1:
                self._counts_steps.setdefault(path, True)
            if rise and self._counts_steps.get(path):
                holder[path[-1]], call.counted[path] = earlier, rise

    def _find(self, kind: type) -> list[tuple[Path, Any, Any]]:
        """The path, container and value of each `kind` among the attributes or one level below."""
        attributes = vars(self._module)
        containers = (dict, defaultdict, list if kind is list else Counter)
        found: list[tuple[Path, Any, Any]] = []
        for name, value in attributes.items():
            if name in _TORCH_ATTRIBUTES:
                continue
            if type(value) is kind:
                found.append(((name,), attributes, value))
            if type(value) in containers and len(value) <= _MOST_ITEMS:
                items = enumerate(value) if type(value) is list else value.items()
                found += [((name, key), value, item) for key, item in items if type(item) is kind]
        return found


class _Metrics:
    """Keeps torchmetrics objects as they are while a batch runs, and updates them afterwards."""

    def __init__(self, modules: list[nn.Module], hold: Callable[[Any], Any]) -> None:
        self._by_id: dict[int, Any] = {
            id(module): module
            for module in modules
            if isinstance(module, Metric | MetricCollection)
        }
        self._hold = hold
        self.call: Call | None = None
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
        call = self.call or Call(0)  # There is none while a module is being recomputed.
        use = _Use(id(metric), method, sum(u[:2] == (id(metric), method) for u in call.uses))
        earlier, call.uses[use] = dict(call.uses), self._hold((args, kwargs))
        if method in ("update", "reset"):
            return None
        with self._emptied(metric):
            if method == "compute":
                self._catch_up(metric, earlier)
            answer = real(*args, **kwargs)
        for place, leaf in enumerate(_leaves(answer)):
            call.answers[id(leaf)] = leaf, _Placeholder(use, place)
        return answer

    def _catch_up(self, metric: Any, uses: dict[_Use, Any]) -> None:
        """Feeds it what this call has given it so far, directly or through a collection."""
        for use, arguments in uses.items():
            user = self._by_id[use.metric]
            if use.method in ("update", "forward") and any(m is metric for m in user.modules()):
                args, kwargs = moved(arguments, metric.device)
                metric.update(*args, **metric._filter_kwargs(**kwargs))

    @contextlib.contextmanager
    def _emptied(self, metric: Metric) -> Iterator[None]:
        """Inside, the metric is reset and does not sync with other ranks."""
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

    def commit(self, calls: Sequence[Call], merger: "_Merger") -> dict[_Use, list[Any]]:
        """Carries out each use, and gives the leaves of what it returns."""
        answers = {}
        for use, (parts, own) in _by_key(calls, [call.uses for call in calls]).items():
            metric, (args, kwargs) = self._by_id[use.metric], parts[0]
            reduction = _AGGREGATORS.get(type(metric))
            if reduction and not kwargs and len(args) == 1 and is_scalar(args[0]):
                # As in `self.mean_loss(loss)`: it expects one scalar for each batch.
                values, weights = [part[0][0] for part in parts], [call.samples for call in own]
                parts = [((merger.reduce(values, weights, reduction, own),), {})]
            answers[use] = _leaves(self._repeat(metric, use.method, parts, merger.device))
        return answers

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
        with self._emptied(metric):
            update_with_all()
            answer = metric.compute()
        metric._forward_cache = answer  # What Lightning logs for the step.
        return answer


@dataclass
class _Merger:
    """Makes one value for a batch from the `values` that its `calls` gave, one each."""

    losses: Mapping[str, Tensor]  # The whole batch's exact values of the calls' `losses`.
    device: torch.device

    def merge(self, values: Sequence[Any], calls: Sequence[Call]) -> Any:
        """Integers are added up, other scalars averaged, and rows joined."""
        if not values or (first := values[0]) is _LOSS or len(values) == 1:
            return values[0] if values else None
        sizes = [call.samples for call in calls]
        if all(map(is_scalar, values)):
            if not is_integer(first):
                return self.reduce(values, sizes, "mean", calls)
            # A Python int that is the same in every call, such as the epoch, counts nothing.
            is_constant = not isinstance(first, Tensor) and len(set(values)) == 1
            return first if is_constant and list(values) != sizes else sum(values)
        if all(isinstance(value, str) and value == first for value in values):
            return first
        if isinstance(first, Mapping):
            groups = _by_key(calls, values)
            return {key: self.merge(items, own) for key, (items, own) in groups.items()}
        if isinstance(first, tuple) and children(first) is not None:
            fields = zip(*values, strict=True)
            return rebuilt(first, [self.merge(field, calls) for field in fields])
        if len({getattr(value, "device", None) for value in values}) > 1:
            values = on_host(list(values))
        return outlasting_oom(lambda: joined(values, sizes), lambda: joined(on_host(values), sizes))

    def reduce(
        self, values: Sequence[Any], weights: list[int], reduction: str, calls: Sequence[Call]
    ) -> Any:
        """Reduces scalars. If they are one of the calls' losses, its exact value is used."""
        if reduction not in _REDUCTIONS:
            result = weighted_mean(values, weights)
        elif not any(isinstance(value, Tensor) for value in values):
            result = _REDUCTIONS[reduction](values)
        else:
            tensors = [torch.as_tensor(value).to(self.device) for value in values]
            result = getattr(torch, reduction)(torch.stack(tensors))
        for name, exact in self.losses.items():
            matches = _are_loss(name, values, calls)
            if isinstance(matches, Tensor) and values[0].is_floating_point():
                result = torch.where(matches, exact.to(values[0]), result)
            elif matches is True:
                result = exact.clone() if isinstance(values[0], Tensor) else exact.item()
                break
        share = calls[0].share if reduction == "sum" else 1.0
        return result if share == 1 else result * share

    def holds_loss(self, values: Sequence[Any], calls: Sequence[Call]) -> bool:
        scalars = [[leaf for leaf in _leaves(value) if is_scalar(leaf)] for value in values]
        fields = zip(*scalars, strict=False)
        return any(_are_loss(name, field, calls) for field in fields for name in self.losses)


def _are_loss(name: str, values: Sequence[Any], calls: Sequence[Call]) -> Tensor | bool:
    """Whether `values` equal the calls' loss `name`. For tensors, it is a tensor, with no sync."""
    if any(name not in call.losses for call in calls):
        return False
    losses = [call.losses[name] for call in calls]
    if all(isinstance(value, Tensor) and value.device == losses[0].device for value in values):
        ours, theirs = torch.stack(list(values)), torch.stack(losses)
        return ((ours == theirs) | (ours.isnan() & theirs.isnan())).all()  # An empty mean is NaN.
    if len(values) > 1 and all(value == values[0] for value in values):
        return False  # A constant, such as a learning rate, is not worth a wait for the device.
    return np.array_equal(list(map(float, values)), torch.stack(losses).tolist(), equal_nan=True)


def _by_key(
    calls: Sequence[Call], tables: Sequence[Mapping[Any, Any]]
) -> dict[Any, tuple[list[Any], list[Call]]]:
    """Given a table of each call, the values under each key and the calls that have that key."""
    groups: dict[Any, tuple[list[Any], list[Call]]] = defaultdict(lambda: ([], []))
    for call, table in zip(calls, tables, strict=True):
        for key, value in table.items():
            groups[key][0].append(value)
            groups[key][1].append(call)
    return groups


def _leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves


def _is_alike(first: Any, second: Any) -> bool:
    if is_scalar(first) and is_scalar(second):
        return math.isclose(first, second, rel_tol=_PADDING_TOLERANCE)
    return first is second or isinstance(first, _Placeholder)


def _reduction(log: Mapping[str, Any]) -> str:
    reduction = log.get("reduce_fx", "mean")
    return getattr(reduction, "__name__", reduction).lower()

"""Makes a step's many calls count as one: in the log, in metrics, and in the module's lists
and counters."""

import contextlib
import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from autoaccum.batch.containers import (
    map_leaves,
    map_tensors,
    moved,
    on_host,
)
from autoaccum.batch.merge import owning_its_memory
from autoaccum.integrations.attributes import replaced
from autoaccum.integrations.lightning.call import Answer, Call, is_scalar, leaves_of
from autoaccum.integrations.lightning.counters import Counters
from autoaccum.integrations.lightning.lists import appends_taken_back
from autoaccum.integrations.lightning.merging import LOSS, Exact, merged, reduced
from autoaccum.integrations.lightning.metrics import Metrics
from autoaccum.memory.base import Memory
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import bytes_of
from autoaccum.rollback.snapshot import modules_of

_LOG_ARGUMENTS = list(inspect.signature(LightningModule.log).parameters)[1:]
_LARGE = 0.01  # The share of the memory from which a batch's kept tensors go to the host.


class Effects:
    def __init__(self, module: Any, memory: Memory) -> None:
        self._module, self._memory = module, memory
        self._call: Call | None = None
        self._counters = Counters(module)
        self._samples = 0  # In the whole batch.
        self._large = _LARGE * (memory.capacity() or np.inf)
        self._loggers: dict[int, Any] = {}
        self._batch_sizes: dict[Hashable, set[int]] = {}  # Up to two that a log has been given.

    @contextlib.contextmanager
    def listening(self, samples: int) -> Iterator[None]:
        """Surrounds all of a batch's calls."""
        modules, self._samples = modules_of(self._module), samples
        self._loggers = {id(m): m for m in modules if isinstance(m, LightningModule)}
        self._metrics = Metrics(modules, self._hold)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._metrics.listening())
            for logger in self._loggers.values():
                stack.enter_context(replaced(logger, log=partial(self._log, id(logger))))
            yield

    @contextlib.contextmanager
    def held_back(self, call: Call) -> Iterator[None]:
        """Notes in `call` what the code inside logs, measures and appends, in place of doing it."""
        self._call = self._metrics.call = call
        try:
            with appends_taken_back(self._module) as grown, self._counters.taken_back(call):
                yield
            call.lists = {id(items): items for items, _ in grown}
            call.appended = {id(items): self._hold(added) for items, added in grown}
        finally:
            self._call = self._metrics.call = None
            call.answers = {}

    def note_result(self, call: Call, result: Any, loss: Tensor | None) -> None:
        call.result = self._hold(map_leaves(lambda x: LOSS if x is loss is not None else x, result))

    @torch.compiler.disable
    def _log(self, logger: int, /, *args: Any, **keywords: Any) -> None:
        if (call := self._call) is None:  # A part of the model is being run again.
            return
        keywords |= zip(_LOG_ARGUMENTS, args, strict=False)
        key, value = (logger, keywords["name"]), keywords["value"]
        is_loss = "loss" in keywords["name"].lower() and id(value) not in call.answers
        if is_loss or (_has_graph(value) and _reduction(keywords) == "mean"):
            call.note_scalar(value, keywords["name"])
        if isinstance(value, Tensor):
            answer = call.answers.get(id(value))
            value = answer[1] if answer else value.detach().squeeze().clone()
        call.logs[key] = keywords | {"value": value}
        sizes = self._batch_sizes.setdefault(key, set())
        if keywords.get("batch_size") is not None and len(sizes) < 2:
            sizes.add(int(keywords["batch_size"]))

    def _hold(self, value: Any) -> Any:
        parts = self._samples / self._call.samples if self._call else 1

        def held(tensor: Tensor) -> Tensor:
            if self._call and _has_graph(tensor):
                self._call.note_scalar(tensor)
            tensor = tensor.detach()
            if parts > 1 and parts * bytes_of([tensor]) > self._large:
                return on_host(tensor)
            return owning_its_memory(tensor) if tensor.ndim else tensor.clone()

        return map_tensors(held, value)

    def commit(self, calls: Sequence[Call], losses: Mapping[str, Tensor], returned: Any) -> Any:
        """Gives the batch's result, which has `returned` for its loss."""
        exact = Exact(losses, self._module.device)
        self._counters.commit(calls)
        with torch.no_grad():
            answers = self._metrics.commit(calls, exact)
            for key in dict.fromkeys(key for call in calls for key in call.logs):
                self._commit_log(key, [c for c in calls if key in c.logs], answers, exact)
            for key in dict.fromkeys(key for call in calls for key in call.appended):
                self._commit_list(key, [c for c in calls if key in c.appended], exact)
            calls = [call for call in calls if call.result is not None]
            result = self._on_device(merged([c.result for c in calls], calls, exact))
        return map_leaves(lambda leaf: returned if leaf is LOSS else leaf, result)

    def _commit_log(
        self, key: Any, calls: Sequence[Call], answers: Mapping[Hashable, list[Any]], exact: Exact
    ) -> None:
        logs = [call.logs[key] for call in calls]
        values, log = [log["value"] for log in logs], dict(logs[0])
        weights = [call.samples for call in calls]
        # A `batch_size` that never changes is a setting, and not a count of this call's.
        sizes = [int(own.get("batch_size") or 0) for own in logs]
        if log.get("batch_size") is not None and (
            len(self._batch_sizes[key]) > 1 or sizes == weights
        ):
            weights = sizes
            log["batch_size"] = round(sum(weights) * calls[0].share)
        if answer := next((value for value in values if isinstance(value, Answer)), None):
            log["value"] = answers[answer.use][answer.place]
        elif all(map(is_scalar, values)):
            log["value"] = reduced(values, weights, _reduction(log), calls, exact)
        self._loggers[key[0]].log(**log)

    def _commit_list(self, key: Any, calls: Sequence[Call], exact: Exact) -> None:
        """Each call's items come once. One with a loss in it is known to stand for the batch."""
        items = [item for call in calls for item in call.appended[key]]
        if len(items) == len(calls) > 1:
            leaves = [[x for x in leaves_of(item) if is_scalar(x)] for item in items]
            if any(exact.covers(values, calls) for values in zip(*leaves, strict=False)):
                items = [merged(items, calls, exact)]
        calls[0].lists[key].extend(self._on_device(items))

    def _on_device(self, value: Any) -> Any:
        return outlasting_oom(lambda: moved(value, self._memory.device), lambda: value)


def _reduction(log: Mapping[str, Any]) -> str:
    reduction = log.get("reduce_fx", "mean")
    return getattr(reduction, "__name__", reduction).lower()


def _has_graph(value: Any) -> bool:
    return getattr(value, "grad_fn", None) is not None

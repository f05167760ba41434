"""Makes a step's many calls of `compute_loss` count as one.

A trainer that works on several ranks gathers what its metrics are made of. So micro-batches are
treated as ranks: each call only notes what it would send. Then the loss runs once more, on one
sample, and receives what all of them have noted. The trainer's own code then logs the whole step.
"""

import contextlib
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from autoaccum.batch.containers import detached, map_tensors, moved, on_host
from autoaccum.batch.merge import joined
from autoaccum.errors import SplitWarning
from autoaccum.integrations import attributes
from autoaccum.integrations.attributes import Changes, Path

Site = tuple[str, int, int]  # A function, its line, and how often that has been reached before.
Received = dict[Site, list[tuple[Any, int]]]  # What each call sent, and its samples.

_GATHERS = (
    "This loss cannot be split exactly: it depends on a value that `compute_loss` gathers from all "
    'samples. Pass `accumulator_kwargs={"reduction": "whole"}`.'
)
_APPROXIMATE = (
    "What `compute_loss` logs or counts is only merged over micro-batches, since it raised {} when "
    "it was run on one sample without gradients."
)


class Call:
    """What one call of the loss has done. It travels among the extra outputs, so only those that
    count arrive."""

    def __init__(self, samples: int = 1) -> None:
        self.samples = samples
        self.sent: dict[Site, Any] = {}
        self.changes: Changes = {}
        self.outputs: Any = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call)  # Padding is trimmed only where that changes no output.


class _SilentAccelerator:
    """Never communicates, since the ranks make different numbers of calls."""

    def __init__(self, accelerator: Any, call: Call, received: Received) -> None:
        self._real, self._call, self._received = accelerator, call, received
        self._visits: Counter[tuple[str, int]] = Counter()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def gather(self, tensor: Any, use_gather_object: bool = False) -> Any:
        values, shares = self._exchange(tensor)
        if len(values) == 1 and self._real.num_processes == 1:
            return values[0]
        result = joined(values, None)
        if len(values) > 1 and isinstance(tensor, Tensor) and not tensor.ndim:
            # A mean of means is right for ranks, which have equal shares, but not here.
            result.mean = lambda *_, **__: _weighted(values, shares)
        return result

    gather_for_metrics = gather

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        values, shares = self._exchange(tensor)
        if len(values) == 1:
            return values[0]
        return _weighted(values, shares if reduction == "mean" else [1] * len(values))

    def pad_across_processes(self, tensor: Any, *_: Any, **__: Any) -> Any:
        return tensor

    def wait_for_everyone(self) -> None:
        pass

    def _exchange(self, value: Any) -> tuple[list[Any], list[float]]:
        # By place rather than by turn, since a micro-batch may skip a metric.
        caller = sys._getframe(2)
        line = caller.f_code.co_name, caller.f_lineno
        site = *line, self._visits[line]
        self._visits[line] += 1
        self._call.sent[site] = detached(value)
        parts = self._received.get(site, [(value, 1)])
        total = sum(samples for _, samples in parts)
        return [part for part, _ in parts], [samples / total for _, samples in parts]


class SideEffects:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_gathered: dict[Path, bool] = {}  # Whether an attribute follows what is received.

    @contextlib.contextmanager
    def held_back(self, call: Call, received: Received | None = None) -> Iterator[Any]:
        """Notes in `call` what the code inside sends and changes, in place of doing it."""
        trainer = self._trainer
        silent = _SilentAccelerator(trainer.accelerator, call, received or {})
        with (
            attributes.replaced(trainer, accelerator=silent),
            attributes.taken_back(trainer) as call.changes,
        ):
            yield silent

    def commit(
        self, calls: Sequence[Call], is_whole: bool, again: Callable[[Call, Received], Any]
    ) -> None:
        """`again` runs the loss on one sample. A whole loss has seen all ranks' samples."""
        everyones = [(call.sent, call.samples) for call in calls]
        if (
            self._trainer.accelerator.num_processes > 1
            and not is_whole
            and any(c.sent for c in calls)
        ):
            everyones = moved(gather_object(on_host(everyones)), self._trainer.args.device)
        if len(everyones) == 1 or not any(call.sent or call.changes for call in calls):
            attributes.apply(self._trainer, calls[0].changes)
            return
        received: Received = {}
        for sent, samples in everyones:
            for site, value in sent.items():
                received.setdefault(site, []).append((value, samples))
        try:
            loss = again(last := Call(), received)
            if received and not last.changes.keys() <= self._is_gathered.keys():
                self._find_gathered(last.changes, loss, received, again)
        except SplitWarning:
            raise
        except Exception as error:  # The gradient is complete, and a log is not worth the run.
            last = Call()
            warnings.warn(_APPROXIMATE.format(type(error).__name__), stacklevel=2)
        paths = dict.fromkeys(path for call in (last, *calls) for path in call.changes)
        attributes.apply(self._trainer, {p: self._value(p, calls, last.changes) for p in paths})

    def _value(self, path: Path, calls: Sequence[Call], last: Changes) -> Any:
        calls = [call for call in calls if path in call.changes]
        values, total = [call.changes[path] for call in calls], sum(c.samples for c in calls)
        # What one sample changes just as any number of them do is a count of steps, or a setting.
        if path in last and (
            self._is_gathered.get(path) or all(attributes.is_same(v, last[path]) for v in values)
        ):
            return last[path]
        shares = [call.samples / total for call in calls]
        return attributes.merged(attributes.current(self._trainer, path), values, shares)

    def _find_gathered(
        self, changes: Changes, loss: Any, received: Received, again: Callable[..., Any]
    ) -> None:
        """Sends nonsense, of two kinds so that one of them crosses any threshold."""
        self._is_gathered |= dict.fromkeys(changes.keys() - self._is_gathered.keys(), False)
        for spoil in (_raised, lambda tensor: -1000 - 7 * tensor):
            other = again(call := Call(), map_tensors(spoil, received))
            for path, value in changes.items():
                self._is_gathered[path] |= not attributes.is_same(value, call.changes.get(path))
            if isinstance(loss, Tensor) and not torch.allclose(loss, other, 1e-2, equal_nan=True):
                warnings.warn(_GATHERS, SplitWarning, stacklevel=2)
                loss = None


def _raised(tensor: Tensor) -> Tensor:
    return tensor + (torch.nan if tensor.is_floating_point() else 1000)


def _weighted(values: Sequence[Any], weights: Sequence[float]) -> Any:
    return sum(value * weight for value, weight in zip(values, weights, strict=True))

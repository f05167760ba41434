"""Gives what a Lightning step logs, returns or appends the value that it has for the whole batch.

Each scalar tensor goes to the Accumulator as a named loss, which makes it exact or has the step
run once. Rows are joined. A Python number shows in the calls themselves what it is.
"""

import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoaccum._torch import outside_our_modes, storage_id, thread
from autoaccum.batch.containers import children, map_leaves, map_tensors, on_host, rebuilt
from autoaccum.batch.merge import joined, owning_its_memory
from autoaccum.integrations.common import is_integer, is_scalar
from autoaccum.loss.record import INPUT, MODULE, Node, Pretender, Recorder
from autoaccum.memory.oom import outlasting_oom
from autoaccum.memory.tracker import bytes_of

_EXTREMES = {"max": torch.amax, "amax": torch.amax, "min": torch.amin, "amin": torch.amin}


class Growth(enum.Flag):
    """How a number follows the samples of a call."""

    CONSTANT = enum.auto()  # As the epoch does.
    PROPORTIONAL = enum.auto()  # As `len(x)` does.


class Growths:
    """Compares the calls for one batch. A check makes calls of two sizes, which tell the two kinds
    apart, and what has been ruled out once stays so."""

    def __init__(self) -> None:
        self._possible: dict[str, Growth] = {}
        self.in_batch: dict[str, tuple[float, int]] = {}  # Each first number, and its samples.

    def note(self, site: str, number: float, samples: int) -> Growth:
        possible = self._possible.get(site, Growth.CONSTANT | Growth.PROPORTIONAL)
        first, first_samples = self.in_batch.setdefault(site, (number, samples))
        if not isinstance(thread.mode, Pretender):  # That gives the step a false `len(x)`.
            if number != first:
                possible &= ~Growth.CONSTANT
            if not math.isclose(number * first_samples, first * samples):
                possible &= ~Growth.PROPORTIONAL
        self._possible[site] = possible
        return possible


class Scalar:
    def __init__(self, value: Any) -> None:
        self.value = value  # In its own call.
        self.rule: Any = None  # The name of its named loss, its `Growth`, or one of `_EXTREMES`.


class Answer:
    """Stands for what a metric has returned, until that has seen the whole batch."""

    def __init__(self, use: Any, leaf: int, value: Any) -> None:
        self.use, self.leaf, self.value = use, leaf, value


class _Fields(list[Any]):
    """A list whose length does not follow the samples, so it is merged place by place."""


class Holder:
    """Copies the values of one call, to be kept until its batch ends."""

    def __init__(self, samples: int, growths: Growths, most_bytes: float) -> None:
        self._samples, self._growths, self._most_bytes = samples, growths, most_bytes
        # Without one, this is the batch's only call, or it does not count.
        self._recorder = thread.mode if isinstance(thread.mode, Recorder) else None
        self._named: dict[str, tuple[Any, Scalar, Any]] = {}
        self.answers: dict[int, tuple[Tensor, Answer]] = {}  # By id.
        self.unjoinable = 0  # How many lists and arrays it has met that have no part per sample.

    @outside_our_modes()
    def hold(self, value: Any, site: str) -> Any:
        """`site` names the place where each call has this value."""
        if id(value) in self.answers:
            return self.answers[id(value)][1]
        if is_scalar(value):
            return self._scalar(value, site)
        if isinstance(value, Tensor | np.ndarray) and value.ndim:
            self.unjoinable += Growth.PROPORTIONAL not in self._note(site, len(value))
            return map_tensors(self._copy, value)
        if (items := children(value)) is None:
            return value
        if type(value) is list:
            growth = self._note(site, len(value))
            is_by_sample = Growth.PROPORTIONAL in growth and len(value) == self._samples > 1
            if is_by_sample or Growth.CONSTANT not in growth:
                self.unjoinable += not growth
                return map_tensors(self._copy, value)
            value = _Fields()
        return rebuilt(value, [self.hold(item, f"{site}/{key}") for key, item in items])

    @outside_our_modes()
    def named(self, loss: Tensor | None) -> dict[str, Any]:
        """The named losses. What is the trained `loss` itself needs none."""
        named, place = {}, None if loss is None else _place_of(loss)
        for name, (value, scalar, source) in self._named.items():
            if place and source == place:
                scalar.rule = "loss"
            else:
                named[name] = value
        return named

    def _note(self, site: str, number: float) -> Growth:
        return self._growths.note(site, number, self._samples)

    def _scalar(self, value: Any, site: str) -> Scalar:
        recorder, source = self._recorder, value
        scalar = Scalar(value.detach().clone() if isinstance(value, Tensor) else value)
        if recorder is None:
            return scalar
        if isinstance(value, Tensor):
            if extreme := _extreme_of(recorder.node_of(value)):
                scalar.rule = extreme
                return scalar
            # A recorded copy, since `loss += penalty` may follow.
            value = recorder.__torch_function__(torch.clone, (), (value,))
        elif type(value) is float and (node := _escaped_from(recorder, value)):
            source = node.value
        elif growth := self._note(site, value):
            may_be_size = value == self._samples or Growth.CONSTANT not in growth
            is_size = may_be_size and Growth.PROPORTIONAL in growth
            scalar.rule = Growth.PROPORTIONAL if is_size else Growth.CONSTANT
            return scalar
        scalar.rule = name = f"step/{site}"
        self._named[name] = value, scalar, isinstance(source, Tensor) and _place_of(source)
        return scalar

    def _copy(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if bytes_of([tensor]) > self._most_bytes:
            return on_host(tensor)
        return owning_its_memory(tensor) if tensor.ndim else tensor.clone()


def _escaped_from(recorder: Recorder, number: float) -> Node | None:
    return next((escape.node for escape in recorder.escapes if escape.answer is number), None)


def _place_of(tensor: Tensor) -> tuple[int, int, int]:
    """The same for `loss` and `loss.detach()`, until either is changed."""
    return storage_id(tensor), int(tensor.storage_offset()), tensor._version


def _extreme_of(node: Node) -> Any:
    """For `logits.abs().max()`, but not `logits.mean(0).max()`, the micro-batches' values do."""
    if node.name not in _EXTREMES or len(node.parents) != 1:
        return None
    waiting, shape = [*node.parents], node.parents[0].shape
    for earlier in waiting:
        if not shape or earlier.shape != shape:
            return None
        if earlier.name not in (INPUT, MODULE):
            waiting += [parent for parent in earlier.parents if parent not in waiting]
    return _EXTREMES[node.name]


def as_in_its_call(held: Any) -> Any:
    return map_leaves(lambda leaf: leaf.value if isinstance(leaf, Scalar | Answer) else leaf, held)


class Merger:
    """Makes the batch's value from those that its calls have held."""

    def __init__(self, losses: Mapping[str, Tensor]) -> None:
        self._losses = losses
        self.answers: dict[Any, list[Any]] = {}  # The leaves of what each use of a metric gave.

    def merge(self, values: Sequence[Any], sizes: Sequence[int]) -> Any:
        first = values[0]
        if isinstance(first, Answer):
            return self.answers[first.use][first.leaf]
        if isinstance(first, Scalar):
            return self._scalar(first, [own.value for own in values])
        if type(first) is not list and children(first) is not None:
            columns = zip(
                *([item for _, item in children(own) or ()] for own in values), strict=True
            )
            merged = [self.merge(column, sizes) for column in columns]
            return merged if type(first) is _Fields else rebuilt(first, merged)
        if len(values) == 1 or not isinstance(first, Tensor | np.ndarray | list):
            return first
        if len({getattr(value, "device", None) for value in values}) > 1:
            values = on_host(list(values))
        return outlasting_oom(lambda: joined(values, sizes), lambda: joined(on_host(values), sizes))

    def _scalar(self, first: Scalar, values: list[Any]) -> Any:
        own, rule = first.value, first.rule
        # Even a single call's loss gives way to that of all ranks.
        if rule is Growth.CONSTANT or (len(values) == 1 and rule != "loss"):
            return own
        if rule is Growth.PROPORTIONAL:
            return sum(values)
        if not isinstance(rule, str):
            return rule(torch.stack(values))
        exact = self._losses[rule].round() if is_integer(own) else self._losses[rule]
        return exact.to(own, copy=True) if isinstance(own, Tensor) else type(own)(exact.item())

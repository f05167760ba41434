"""The pass that gives predictions, and its check that they may be made in micro-batches."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from autoaccum import _torch
from autoaccum.attempt import Attempt, Result
from autoaccum.batch.containers import on_host, same
from autoaccum.batch.merge import Path, Shape, arrays_in, shapes_in
from autoaccum.batch.split import Batch, MicroBatch
from autoaccum.facts import Facts, Lesson
from autoaccum.memory.oom import recognise
from autoaccum.model import TrackedModel
from autoaccum.rollback.rng import RNGState

Function = Callable[[Any, Any], Any]

_TOLERANCE = 0.02  # Of an output's spread. Routing to experts changes kernels, and so the rounding.
_NOT_BY_SAMPLE = (
    "This prediction cannot be split exactly: an output {}. If the samples do not lie along the "
    "first dimension, as in an RNN without `batch_first=True`, pass `split_batch=`. Otherwise "
    "return each sample's own values, and combine them afterwards."
)


class Predict:
    """Runs any function over a batch in micro-batches."""

    outputs_of = None

    def __init__(self, model: TrackedModel, function: Function | None) -> None:
        self._model, self._function = model, function or _default_prediction
        self._is_checked = False

    def probe(self, micro_batch: MicroBatch, facts: Facts) -> None:
        self._predict(micro_batch)

    def run(self, attempt: Attempt) -> Result:
        shapes = []
        for micro_batch in attempt.micro_batches():
            output = on_host(self._predict(micro_batch))
            if micro_batch.real:
                attempt.outputs.add(output, micro_batch.samples)
                if not self._is_checked:
                    shapes.append((micro_batch.samples, shapes_in(output, micro_batch.samples)))
        has_joined_arrays = len(shapes) > 1 and bool(shapes[0][1])
        if not self._is_checked and attempt.strategy.any(has_joined_arrays):
            self._check(attempt, shapes)
            self._is_checked = True
        return Result()

    def _predict(self, micro_batch: MicroBatch) -> Any:
        with torch.no_grad(), self._model.autocast():
            return self._function(self._model.module, micro_batch.data)

    def _check(self, attempt: Attempt, shapes: list[tuple[int, dict[Path, Shape]]]) -> None:
        """Raises if a sample's prediction depends on the samples beside it, as it does when the
        rows that were cut are the time steps of an RNN.

        A sample runs among others and then among copies of itself. Both runs have one shape, and
        so the same kernels. It is not the micro-batches' shape, which shows the axis of samples.
        """
        batch, strategy = attempt.plan.cuts[0].batch, attempt.strategy
        size = min(2 if shapes and shapes[0][0] in (1, 3) else 3, batch.samples)
        rows = [0, batch.samples // 2, batch.samples - 1][:size]
        mixed = alike = None
        # A list of unlike images has its samples in plain view, and a detector pads them.
        if len(shapes) > 1 and batch.sample_sizes() is None:
            mixed, alike = batch.select(rows), batch.select([rows[1]] * size)
        # Under FSDP2 a rank that has nothing to compare makes the same runs, to keep step.
        first, is_random = self._trial(attempt, mixed or batch, size)
        second = self._trial(attempt, alike or batch, size)[0] if strategy.any(alike) else {}
        differs = False
        for path, array in first.items() if len(shapes) > 1 else ():
            seen = [(size, array.shape), *((n, own[path]) for n, own in shapes if path in own)]
            axis = _axis_of_samples(seen)
            attempt.outputs.trials.setdefault(size, {})[path] = tuple(array.shape)
            if mixed and alike and axis is not None and not is_random and path in second:
                differs |= _depends_on_others(array, second[path], axis, size)
        if strategy.any(differs):
            # The function may draw from a generator of its own, and then never repeats itself.
            again = self._trial(attempt, mixed or batch, size)[0]
            if differs and same(again, first):
                raise ValueError(_NOT_BY_SAMPLE.format("changes with the samples beside it"))

    def _trial(self, attempt: Attempt, batch: Batch, size: int) -> tuple[dict[Path, Any], bool]:
        """The arrays that a batch's first samples give, and whether that has drawn random numbers.

        The run is rolled back. If it fails, it gives no arrays: the real micro-batches have run.
        """
        model, strategy = self._model, attempt.strategy
        before, rng = model.snapshot(), RNGState(model.devices)

        def predict() -> dict[Path, Any]:
            try:
                with _torch.uncompiled():  # Or this size would be compiled too.
                    output = self._predict(model.copy_of(batch, slice(0, size)))
                return dict(arrays_in(on_host(output), size))
            except Exception as error:
                if recognise(error):  # The ranks have to hear of it.
                    raise
                return {}

        arrays, is_random = strategy.attempt(predict), rng.has_moved()
        strategy.reset()
        before.restore()
        model.running = 0
        return {} if isinstance(arrays, Lesson) else arrays, is_random


def _axis_of_samples(seen: list[tuple[int, Shape]]) -> int | None:
    """For an output's shapes by numbers of samples. None for a scalar, or rows such as boxes."""
    (samples, first), shapes = seen[0], {tuple(shape) for _, shape in seen}
    if len(shapes) == 1 and math.prod(first) > 1:
        raise ValueError(
            _NOT_BY_SAMPLE.format(f"has the shape {tuple(first)} for any number of samples")
        )
    axes = [
        axis
        for axis in range(min(map(len, shapes)))
        if first[axis] and all(shape[axis] * samples == first[axis] * n for n, shape in seen)
    ]
    if len(axes) > 1:
        raise ValueError(_NOT_BY_SAMPLE.format("has a value for each pair of samples"))
    return axes[0] if axes and first[axes[0]] % samples == 0 else None


def _depends_on_others(mixed: Any, alike: Any, axis: int, samples: int) -> bool:
    """Whether the second sample of `mixed` differs from any of its copies in `alike`."""
    is_numeric = not isinstance(mixed, np.ndarray) or mixed.dtype.kind in "biuf"
    if mixed.shape != alike.shape or not is_numeric:  # Generated text may end sooner.
        return False
    mixed, alike = (torch.as_tensor(array).to_dense() for array in (mixed, alike))
    rounding = torch.finfo(mixed.dtype).eps ** 0.5 if mixed.is_floating_point() else 0.0
    mixed, alike = (
        array.movedim(axis, 0).reshape(samples, -1).real.double().nan_to_num(0, 0, 0)
        for array in (mixed, alike)
    )
    allowed = _TOLERANCE * (mixed - mixed.mean()).norm() + rounding * mixed.norm()
    return bool((alike - mixed[1]).norm() > allowed)


def _default_prediction(model: nn.Module, batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        return model(batch[0] if isinstance(batch, list | tuple) else batch)
    output = model(**batch)
    if isinstance(output, Mapping) and "past_key_values" in output:
        # A cache can be neither joined nor moved off the device.
        return type(output)(**{k: v for k, v in output.items() if k != "past_key_values"})
    return output

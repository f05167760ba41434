"""What the adapters share. It imports none of their libraries."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

T = TypeVar("T")


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Inside, `owner` has these attributes. They may hide methods of its class."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


def unique(calls: Iterable[T]) -> list[T]:
    """The record of each micro-batch's call, given the Accumulator's extra outputs.

    An adapter returns its record as an extra output, once for each sample. The Accumulator drops
    the outputs of probes, checks and failed attempts, so only the calls that count arrive.
    """
    return list({id(call): call for call in calls}.values())


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | np.number) or (
        isinstance(value, Tensor) and not value.ndim
    )


def is_integer(scalar: Any) -> bool:
    if isinstance(scalar, Tensor):
        return not (scalar.is_floating_point() or scalar.is_complex())
    return isinstance(scalar, int | np.integer)


def weighted_mean(values: Sequence[Any], weights: Sequence[int]) -> Any:
    has_tensors = any(isinstance(value, Tensor) for value in values)
    if len(values) == 1 or (not has_tensors and len(set(values)) == 1):
        return values[0]
    # In half precision the sum would round more than its terms have.
    wide = [v.float() if isinstance(v, Tensor) and v.itemsize < 4 else v for v in values]
    terms = (value * weight for value, weight in zip(wide, weights, strict=True) if weight)
    return sum(terms) / (sum(weights) or 1)

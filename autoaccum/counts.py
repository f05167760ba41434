"""Arithmetic on counts, which are floats where shapes tell them and tensors otherwise.

Reading a GPU's tensor as a float would make the host wait for it at every micro-batch.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

Number = float | Tensor

# One kernel, where comparing with 0 and choosing would be three.
_unless_zero = torch.ops.aten.hardshrink_backward.default


class Packed(NamedTuple):
    """Numbers in a form that ranks can exchange without pickling or waiting for the device."""

    layout: int  # Equal where each place means the same.
    floats: list[float]
    tensors: list[Tensor]


def _widest(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_mps else torch.float64


def as_number(value: Number) -> Number:
    """A copy that is precise enough to add up."""
    if not isinstance(value, Tensor):
        return float(value)
    return as_is(value).to(_widest(value), copy=True)  # type: ignore[union-attr]


def as_is(value: Number) -> Number:
    """Costs no kernel, for a number that is used at once."""
    if not isinstance(value, Tensor):
        return float(value)
    value = value.detach() if value.requires_grad else value
    return value.reshape(()) if value.ndim else value


def beside(value: Number, device: torch.device) -> Number:
    """A float in place of a tensor on the host, which a GPU would have to wait for."""
    on_host = isinstance(value, Tensor) and value.is_cpu and device.type != "cpu"
    return float(value) if on_host else value


def as_floats(tensors: list[Tensor]) -> list[float]:
    """Makes the host wait for the device once, however many there are."""
    if not tensors:
        return []
    device, dtype = tensors[0].device, _widest(tensors[0])
    return torch.stack([tensor.to(device, dtype) for tensor in tensors]).tolist()


def times(first: Number, second: Number) -> Number:
    return second if _is_exactly(first, 1) else first if _is_exactly(second, 1) else first * second


def where(condition: bool | Tensor, value: Number, otherwise: Number) -> Number:
    if type(condition) is bool or not isinstance(condition, Tensor):
        return value if condition else otherwise
    if not isinstance(value, Tensor) and not isinstance(otherwise, Tensor):
        value = torch.full_like(condition, value, dtype=_widest(condition))
    return torch.where(condition, value, otherwise)


def unless_zero(count: Number, value: Number) -> Number:
    """`value`, or 0 where `count` is, even if `value` is then NaN."""
    if not isinstance(count, Tensor):
        return value if count else 0.0
    if isinstance(value, Tensor) and value.dtype is count.dtype and count.is_floating_point():
        return _unless_zero(value, count, 0)
    return where(count == 0, 0.0, value)


def ratio(numerator: Number, denominator: Number) -> Number:
    """The quotient, or 0 where there is nothing to divide by."""
    return 0.0 if is_zero(denominator) else unless_zero(denominator, numerator / denominator)


def at_least(value: Number, floor: float) -> Number:
    return value.clamp(min=floor) if isinstance(value, Tensor) else max(value, floor)


def finite_or_zero(value: Number) -> Number:
    if isinstance(value, Tensor):
        return value.nan_to_num(0.0, 0.0, 0.0)
    return value if math.isfinite(value) else 0.0


def is_zero(value: Number) -> bool:
    """True only where that is known without waiting for the device."""
    return _is_exactly(value, 0)


def is_one(value: Number) -> bool:
    """True only where that is known without waiting for the device."""
    return not isinstance(value, Tensor) and abs(value - 1) < 1e-15


def _is_exactly(value: Number, expected: int) -> bool:
    return not isinstance(value, Tensor) and value == expected

"""Arithmetic on counts that are floats on the CPU and tensors elsewhere.

Reading a GPU's tensor as a float would make the host wait for it at every micro-batch.
"""

import math

import torch
from torch import Tensor

Number = float | Tensor


def _widest(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_mps else torch.float64


def as_number(value: Number) -> Number:
    if not isinstance(value, Tensor):
        return float(value)
    if value.is_cpu:
        return float(value.item())
    return value.detach().reshape(()).to(_widest(value), copy=True)


def where(condition: bool | Tensor, value: Number, otherwise: Number) -> Number:
    if type(condition) is bool or not isinstance(condition, Tensor):
        return value if condition else otherwise
    if not isinstance(value, Tensor) and not isinstance(otherwise, Tensor):
        value = torch.full_like(condition, value, dtype=_widest(condition))
    return torch.where(condition, value, otherwise)


def ratio(numerator: Number, denominator: Number) -> Number:
    """The quotient, or 0 where there is nothing to divide by."""
    if isinstance(denominator, Tensor):
        return torch.where(denominator == 0, 0.0, numerator / denominator)
    return numerator / denominator if denominator else 0.0


def at_least(value: Number, floor: float) -> Number:
    return value.clamp(min=floor) if isinstance(value, Tensor) else max(value, floor)


def finite_or_zero(value: Number) -> Number:
    if isinstance(value, Tensor):
        return value.nan_to_num(0.0, 0.0, 0.0)
    return value if math.isfinite(value) else 0.0


def is_zero(value: Number) -> bool:
    """True only where that is known without waiting for the device."""
    return not isinstance(value, Tensor) and value == 0


def is_one(value: Number) -> bool:
    """True only where that is known without waiting for the device."""
    return not isinstance(value, Tensor) and abs(value - 1) < 1e-15

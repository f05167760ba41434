"""Tells whether trimming has left a micro-batch's outputs as they were."""

from typing import Any

import torch
from torch import Tensor

from autoaccum.batch.containers import children, tensors_in


def are_unchanged(padded: Any, trimmed: Any, rows: int, tolerance: float) -> bool:
    """The rows of `trimmed` are in reverse. An output whose shape follows the width has changed."""
    if isinstance(padded, Tensor):
        return isinstance(trimmed, Tensor) and _is_same_tensor(padded, trimmed, rows, tolerance)
    items, others = children(padded), children(trimmed)
    if items is None or others is None:
        is_plain = isinstance(padded, str | int | float | None) and type(padded) is type(trimmed)
        return is_plain and (padded == trimmed or _is_close(padded, trimmed, tolerance))
    if isinstance(padded, list) and not any(True for _ in tensors_in(padded)):
        return len(padded) == rows and padded == trimmed[::-1]
    pairs = zip(items, others, strict=False)
    return len(items) == len(others) and all(
        are_unchanged(item, other, rows, tolerance) for (_, item), (_, other) in pairs
    )


def _is_same_tensor(padded: Tensor, trimmed: Tensor, rows: int, tolerance: float) -> bool:
    if padded.shape != trimmed.shape or (padded.ndim and len(padded) != rows):
        return False
    trimmed = trimmed.flip(0) if trimmed.ndim else trimmed
    if not padded.is_floating_point():
        return torch.equal(trimmed, padded)
    gap = (trimmed.double() - padded.double()).nan_to_num(torch.inf)[trimmed != padded].norm()
    return bool(gap <= tolerance * padded.double().nan_to_num(0, 0, 0).norm())


def _is_close(first: Any, second: Any, tolerance: float) -> bool:
    return isinstance(first, float) and abs(first - second) <= tolerance * abs(first)

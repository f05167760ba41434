"""Gives a trimmed micro-batch's outputs back the columns that it lost."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autoaccum.batch.containers import children, map_tensors, tensors_in
from autoaccum.batch.padding import Trim

# For each tensor among the outputs: its axes of positions, each with its group of the batch's
# fields, and the value in its padding.
Widening = list[tuple[list[tuple[int, int]], float]]


def widened(outputs: Any, widening: Widening, trim: Trim, rows: int) -> Any:
    tensors, recipes = list(tensors_in(outputs)), iter(widening)
    if len(tensors) != len(widening) or any(t.ndim and len(t) != rows for t in tensors):
        raise ValueError("The outputs are not those that were checked.")
    return map_tensors(lambda tensor: _padded(tensor, *next(recipes), trim), outputs)


def find_widening(
    padded: Any, trimmed: Any, trim: Trim, rows: int, tolerance: float
) -> Widening | None:
    """How to make the `padded` outputs from the `trimmed` ones, whose rows are in reverse."""
    widening: Widening = []

    def matches(full: Any, short: Any) -> bool:
        if isinstance(full, Tensor):
            recipe = isinstance(short, Tensor) and _recipe(full, short, trim, rows, tolerance)
            widening.extend([recipe] if recipe else [])
            return bool(recipe)
        items, others = children(full), children(short)
        if items is None or others is None:
            is_plain = isinstance(full, str | int | float | None) and type(full) is type(short)
            return is_plain and (full == short or _is_close(full, short, tolerance))
        if isinstance(full, list) and not any(True for _ in tensors_in(full)):
            return len(full) == rows and full == short[::-1]
        pairs = zip(items, others, strict=False)
        return len(items) == len(others) and all(matches(a, b) for (_, a), (_, b) in pairs)

    return widening if matches(padded, trimmed) else None


def _recipe(
    full: Tensor, short: Tensor, trim: Trim, rows: int, tolerance: float
) -> tuple[list[tuple[int, int]], float] | None:
    if full.ndim != short.ndim or (full.ndim and not len(full) == len(short) == rows):
        return None
    lost, axes, corner = [columns.left + columns.right for columns in trim], [], [0] * full.ndim
    for axis, gap in enumerate(np.subtract(full.shape, short.shape).tolist()):
        if gap and lost.count(gap) != 1:
            return None
        if gap:
            axes.append((axis, lost.index(gap)))
            corner[axis] = -1 if trim[lost.index(gap)].right else 0
    filler = full[tuple(corner)].item() if axes and full.numel() else 0
    made = _padded(short.flip(0) if short.ndim else short, axes, filler, trim)
    if not full.is_floating_point():
        return (axes, filler) if torch.equal(made, full) else None
    # The padding has to be the filler exactly, however little it adds to the norm.
    is_kept = _padded(torch.ones_like(short, dtype=torch.bool), axes, False, trim)
    gap = (made.double() - full.double()).nan_to_num(torch.inf)[made != full].norm()
    is_same = gap <= tolerance * full.double().nan_to_num(0, 0, 0).norm()
    return (axes, filler) if is_same and bool((full == filler)[~is_kept].all()) else None


def _padded(tensor: Tensor, axes: list[tuple[int, int]], filler: float, trim: Trim) -> Tensor:
    sides = [0] * 2 * tensor.ndim
    for axis, group in axes:
        place = 2 * (tensor.ndim - 1 - axis)
        sides[place : place + 2] = trim[group].left, trim[group].right
    return functional.pad(tensor, sides, value=filler) if any(sides) else tensor


def _is_close(first: Any, second: Any, tolerance: float) -> bool:
    return isinstance(first, float) and abs(first - second) <= tolerance * abs(first)

"""Reads the kinds of argument that several public classes share."""

from collections.abc import Iterable
from typing import Any, TypeGuard

import numpy as np


def as_python(value: Any) -> Any:
    """A NumPy scalar would spread into reports and stored state, which hold plain values."""
    return value.item() if isinstance(value, np.generic) else value


def is_count(value: object) -> TypeGuard[int]:
    value = as_python(value)
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


def as_list(value: Any) -> list[Any]:
    """For arguments that take one, several or none."""
    return [] if value is None else list(value) if isinstance(value, Iterable) else [value]

"""Makes one value for a batch from those of its calls."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoaccum.batch.containers import children, on_host, rebuilt
from autoaccum.batch.merge import joined
from autoaccum.integrations.lightning.call import Call, is_scalar
from autoaccum.memory.oom import outlasting_oom

LOSS = object()  # Its place in a result.
_REDUCTIONS = {"sum": torch.sum, "max": torch.max, "min": torch.min}


class Exact(NamedTuple):
    """The whole batch's values of the calls' `losses`."""

    losses: Mapping[str, Tensor]
    device: torch.device

    def covers(self, values: Sequence[Any], calls: Sequence[Call]) -> bool:
        return all(map(is_scalar, values)) and any(_are(n, values, calls) for n in self.losses)

    def of(self, values: Sequence[Any], calls: Sequence[Call], otherwise: Any) -> Any:
        """The batch's value, if `values` are one of the calls' losses."""
        for name, whole in self.losses.items():
            are = _are(name, values, calls)
            if isinstance(are, Tensor) and values[0].is_floating_point():
                otherwise = torch.where(are, whole.to(values[0]), otherwise)
            elif are is True:
                return whole.clone() if isinstance(values[0], Tensor) else whole.item()
        return otherwise


def _are(name: str, values: Sequence[Any], calls: Sequence[Call]) -> Tensor | bool:
    """By value, since they may have been copied. The answer for tensors stays on the device."""
    if any(name not in call.losses for call in calls):
        return False
    losses = [call.losses[name] for call in calls]
    if all(isinstance(value, Tensor) and value.device == losses[0].device for value in values):
        ours, theirs = torch.stack(list(values)), torch.stack(losses)
        return ((ours == theirs) | (ours.isnan() & theirs.isnan())).all()  # A part may be empty.
    if len(values) > 1 and all(value == values[0] for value in values):
        return False  # A rate, say, which is not worth a wait.
    return np.array_equal(list(map(float, values)), torch.stack(losses).tolist(), equal_nan=True)


def _mean(values: Sequence[Any], weights: Sequence[Any]) -> Any:
    has_tensors = any(isinstance(value, Tensor) for value in values)
    if len(values) == 1 or (not has_tensors and len(set(values)) == 1):
        return values[0]
    # In half precision the sum would round more than its terms have.
    wide = [v.float() if isinstance(v, Tensor) and v.itemsize < 4 else v for v in values]
    shares = (value * weight for value, weight in zip(wide, weights, strict=True) if weight)
    return sum(shares) / (sum(weights) or 1)


def reduced(
    values: Sequence[Any], weights: list[int], reduction: str, calls: Sequence[Call], exact: Exact
) -> Any:
    if reduction not in _REDUCTIONS:
        result = _mean(values, weights)
    elif not any(isinstance(value, Tensor) for value in values):
        result = {"sum": sum, "max": max, "min": min}[reduction](values)  # type: ignore[operator]
    else:
        tensors = [torch.as_tensor(value).to(exact.device) for value in values]
        result = _REDUCTIONS[reduction](torch.stack(tensors))  # type: ignore[operator]
    result = exact.of(values, calls, result)
    share = calls[0].share if reduction == "sum" else 1.0
    return result if share == 1 else result * share


def _is_integer(scalar: Any) -> bool:
    if isinstance(scalar, Tensor):
        return not (scalar.is_floating_point() or scalar.is_complex())
    return isinstance(scalar, int | np.integer)


def merged(values: Sequence[Any], calls: Sequence[Call], exact: Exact) -> Any:
    """Integers as counts, other scalars as means, and the rest sample after sample."""
    if not values or (first := values[0]) is LOSS or len(values) == 1:
        return values[0] if values else None
    sizes = [call.samples for call in calls]
    if all(map(is_scalar, values)):
        if not _is_integer(first):
            return reduced(values, sizes, "mean", calls, exact)
        is_setting = not isinstance(first, Tensor) and len(set(values)) == 1 and [*values] != sizes
        return first if is_setting else sum(values)
    if all(isinstance(value, str) and value == first for value in values):
        return first
    if isinstance(first, Mapping):
        keys = dict.fromkeys(key for value in values for key in value)
        pairs = list(zip(values, calls, strict=True))
        return {
            key: merged(
                [v[key] for v in values if key in v], [c for v, c in pairs if key in v], exact
            )
            for key in keys
        }
    if isinstance(first, tuple) and children(first) is not None:
        fields = zip(*values, strict=True)
        return rebuilt(first, [merged(field, calls, exact) for field in fields])
    if len({getattr(value, "device", None) for value in values}) > 1:
        values = on_host(list(values))
    return outlasting_oom(lambda: joined(values, sizes), lambda: joined(on_host(values), sizes))

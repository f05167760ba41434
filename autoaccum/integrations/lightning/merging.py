"""Makes one value for a batch from those of its calls."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoaccum.batch.containers import children, joined, on_host, rebuilt
from autoaccum.integrations.lightning.call import Call, is_scalar
from autoaccum.memory.oom import outlasting_oom

LOSS = object()  # Its place in a result.
_REDUCTIONS = {"sum": torch.sum, "max": torch.max, "min": torch.min}


def is_the_loss(values: Sequence[Any], calls: Sequence[Call]) -> Tensor | bool:
    """By value, since it may have been copied. The answer for tensors stays on the device."""
    losses: list[Any] = [call.loss for call in calls]
    if any(loss is None for loss in losses):
        return False
    if all(isinstance(value, Tensor) and value.device == losses[0].device for value in values):
        return (torch.stack(list(values)) == torch.stack(losses)).all()
    if len(values) > 1 and all(value == values[0] for value in values):
        return False  # A rate, say, which is not worth a wait.
    return list(map(float, values)) == torch.stack(losses).tolist()


def mean(values: Sequence[Any], weights: Sequence[Any], calls: Sequence[Call], loss: Tensor) -> Any:
    """The batch's `loss`, if the values are the calls' losses."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(values) == 1 or (not tensors and len(set(values)) == 1):
        average = values[0]
    else:
        total = sum(weights) or 1
        # In half precision the sum would round more than its terms have.
        wide = [v.float() if isinstance(v, Tensor) and v.itemsize < 4 else v for v in values]
        pairs = zip(wide, weights, strict=True)
        average = sum(value * weight for value, weight in pairs if weight) / total
    is_loss = is_the_loss(values, calls)
    if isinstance(is_loss, Tensor):
        return torch.where(is_loss, loss, average) if tensors[0].is_floating_point() else average
    return (loss if tensors else loss.item()) if is_loss else average


def reduced(
    values: Sequence[Any], weights: list[int], reduction: str, calls: Sequence[Call], loss: Tensor
) -> Any:
    if reduction not in _REDUCTIONS:
        return mean(values, weights, calls, loss)
    if not any(isinstance(value, Tensor) for value in values):
        result = {"sum": sum, "max": max, "min": min}[reduction](values)  # type: ignore[operator]
    else:
        tensors = [torch.as_tensor(value).to(loss.device) for value in values]
        result = _REDUCTIONS[reduction](torch.stack(tensors))  # type: ignore[operator]
    share = calls[0].share if reduction == "sum" else 1.0
    return result if share == 1 else result * share


def _is_integer(scalar: Any) -> bool:
    if isinstance(scalar, Tensor):
        return not (scalar.is_floating_point() or scalar.is_complex())
    return isinstance(scalar, int | np.integer)


def merged(values: Sequence[Any], calls: Sequence[Call], loss: Tensor) -> Any:
    """Integers as counts, other scalars as means, and the rest sample after sample."""
    if not values or (first := values[0]) is LOSS or len(values) == 1:
        return values[0] if values else None
    sizes = [call.samples for call in calls]
    if all(map(is_scalar, values)):
        if not _is_integer(first):
            return mean(values, sizes, calls, loss)
        is_setting = not isinstance(first, Tensor) and len(set(values)) == 1 and [*values] != sizes
        return first if is_setting else sum(values)
    if all(isinstance(value, str) and value == first for value in values):
        return first
    if isinstance(first, Mapping):
        keys = dict.fromkeys(key for value in values for key in value)
        pairs = list(zip(values, calls, strict=True))
        return {
            key: merged(
                [v[key] for v in values if key in v], [c for v, c in pairs if key in v], loss
            )
            for key in keys
        }
    if isinstance(first, tuple) and children(first) is not None:
        fields = zip(*values, strict=True)
        return rebuilt(first, [merged(field, calls, loss) for field in fields])
    if len({getattr(value, "device", None) for value in values}) > 1:
        values = on_host(list(values))
    return outlasting_oom(lambda: joined(values, sizes), lambda: joined(on_host(values), sizes))

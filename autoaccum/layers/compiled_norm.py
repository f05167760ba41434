"""Ghost BatchNorm as an operator that `torch.compile` does not look into.

Traced, it would be compiled again for each number of samples. As an operator it asks for the groups
when it runs, so one graph serves every split.
"""

import itertools
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from autoaccum.layers import ghost_norm


class Grouping(Protocol):
    group: int

    def blocks(self, rows: int) -> list[tuple[int, int]]: ...


# An operator takes numbers but no objects.
_groupings: weakref.WeakValueDictionary[int, Grouping] = weakref.WeakValueDictionary()
_keys = itertools.count()
_TAGS = (torch.Tag.cudagraph_unsafe,)  # A replay would not ask for the groups.


def register(grouping: Grouping) -> int:
    """The `key` by which the operator finds `grouping`."""
    key = next(_keys)
    _groupings[key] = grouping
    return key


@torch.library.custom_op("autoaccum::ghost_norm", mutates_args=(), tags=_TAGS)
def normalise(
    inputs: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    buffers: list[Tensor],
    momentum: float | None,
    eps: float,
    key: int,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The outputs, what backward needs, and new buffers: autograd lets it change no argument."""
    updated, saved = [buffer.clone() for buffer in buffers], _room_for_statistics(inputs, key)
    outputs = []
    for groups, statistics, part in _blocks(key, saved, inputs):
        output, *found = ghost_norm.normalise(part, weight, bias, updated, momentum, eps, groups)
        statistics.copy_(torch.stack(found))
        outputs.append(output)
    return _joined(outputs, inputs), saved, updated


@torch.library.custom_op("autoaccum::ghost_norm_backward", mutates_args=(), tags=_TAGS)
def _gradients(
    grad: Tensor, inputs: Tensor, weight: Tensor | None, saved: Tensor, key: int
) -> tuple[Tensor, Tensor]:
    found = [
        ghost_norm.gradients(own_grad, part, weight, mean, invstd, groups)
        for groups, (mean, invstd), own_grad, part in _blocks(key, saved, grad, inputs)
    ]
    grad_inputs, grad_affine = zip(*found, strict=True)
    return _joined(list(grad_inputs), inputs), sum(grad_affine[1:], grad_affine[0])


def _room_for_statistics(inputs: Tensor, key: int) -> Tensor:
    # Its shape must follow from the inputs' alone, and a size that can be 1 is compiled apart.
    most_groups = inputs.shape[0] // _groupings[key].group + 2
    dtype = ghost_norm.statistics_dtype(inputs)
    return inputs.new_zeros(2, most_groups * inputs.shape[1], dtype=dtype)


def _blocks(key: int, saved: Tensor, *tensors: Tensor) -> list[tuple[Any, ...]]:
    """For each block of equal groups: their number, and its part of `saved` and of `tensors`."""
    groups, rows = zip(*_groupings[key].blocks(len(tensors[0])), strict=True)
    widths = [count * tensors[0].shape[1] for count in groups]
    statistics = saved[:, : sum(widths)].split(widths, 1)
    return list(zip(groups, statistics, *(t.split(rows) for t in tensors), strict=True))


def _joined(parts: list[Tensor], like: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, out=ghost_norm.empty_like(like))


@normalise.register_fake
def _normalise_shapes(*arguments: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    inputs, _, _, buffers, _, _, key = arguments
    updated = [torch.empty_like(buffer) for buffer in buffers]
    return ghost_norm.empty_like(inputs), _room_for_statistics(inputs, key), updated


@_gradients.register_fake
def _gradients_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    _, inputs, _, saved, _ = arguments
    return ghost_norm.empty_like(inputs), saved.new_empty(2, inputs.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    (x, weight, bias, _, _, _, ctx.key), (_, saved, updated) = inputs, output
    ctx.save_for_backward(x, weight, saved)
    ctx.mark_non_differentiable(saved, *updated)
    ctx.has_bias, ctx.buffers = bias is not None, len(updated)


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
    inputs, weight, saved = ctx.saved_tensors
    grad_inputs, (grad_weight, grad_bias) = _gradients(grad, inputs, weight, saved, ctx.key)
    affine = None if weight is None else grad_weight, grad_bias if ctx.has_bias else None
    return grad_inputs, *affine, [None] * ctx.buffers, None, None, None


normalise.register_autograd(_backward, setup_context=_save)

"""BatchNorm over equal groups of rows, in a number of operators that does not grow with them.

Forward folds the groups into channels, which takes a copy. Autograd would keep that copy beside
an input that another layer may keep too, so backward is written out and works on the input itself.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class GhostNorm(torch.autograd.Function):
    """`normalise` under autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        buffers: list[Tensor],
        momentum: float | None,
        eps: float,
        groups: int,
    ) -> Tensor:
        outputs, mean, invstd = normalise(inputs, weight, bias, buffers, momentum, eps, groups)
        ctx.save_for_backward(inputs, weight, bias, mean, invstd)
        ctx.eps, ctx.groups = eps, groups
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, bias, mean, invstd = ctx.saved_tensors
        if torch.is_grad_enabled():  # For `create_graph`, the slow way that autograd can follow.
            outputs = [
                functional.batch_norm(part, None, None, weight, bias, training=True, eps=ctx.eps)
                for part in inputs.chunk(ctx.groups)
            ]
            wanted = list(itertools.compress((inputs, weight, bias), ctx.needs_input_grad))
            found = iter(torch.autograd.grad(torch.cat(outputs), wanted, grad, create_graph=True))
        else:
            grad_inputs, grad_affine = gradients(grad, inputs, weight, mean, invstd, ctx.groups)
            found = itertools.compress((grad_inputs, *grad_affine), ctx.needs_input_grad)
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def normalise(
    inputs: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    buffers: list[Tensor],
    momentum: float | None,
    eps: float,
    groups: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, and the mean and inverse deviation of each channel of each group.

    `buffers` is empty, or the running mean, running variance and count of batches to update.
    """
    channels = inputs.shape[1]
    if inputs.numel() == groups * channels:
        raise ValueError(
            "Expected more than 1 value per channel when training, but BatchNorm got a group of "
            "one row. Use a larger batch or `batchnorm_group`."
        )
    outputs = empty_like(inputs)
    if outputs.is_contiguous():
        source, target = inputs, outputs
        rows, inner = len(inputs) // groups, inputs.shape[2:].numel()
    else:  # In channels_last each pixel is a row, so that no copy has to transpose an image.
        source, target = inputs.movedim(1, -1), outputs.movedim(1, -1)
        rows, inner = inputs.numel() // (groups * channels), 1
    grouped = (groups, rows, channels, inner)
    # The outputs' memory holds the folded inputs until the result is copied over them.
    folded = target.view(rows, groups * channels, inner)
    source = source.reshape(grouped).transpose(0, 1)
    folded.view(source.shape).copy_(source)
    weights, biases, means, variances = _tiled(
        [weight, bias, *(buffers[:2] or (None, None))], groups, channels
    )
    # A momentum of 1 leaves each group's own statistics in the tiled buffers.
    result, mean, invstd = torch.native_batch_norm(
        folded, weights, biases, means, variances, True, 1.0, eps
    )
    target.view(grouped).copy_(result.view(source.shape).transpose(0, 1))
    if means is not None and variances is not None:
        _track(buffers, [means, variances], momentum, groups)
    return outputs, mean, invstd


def gradients(
    grad: Tensor, inputs: Tensor, weight: Tensor | None, mean: Tensor, invstd: Tensor, groups: int
) -> tuple[Tensor, Tensor]:
    """The gradient of the inputs, and those of weight and bias stacked.

    Like torch's own kernel it makes one large tensor, which first serves as scratch space.
    """
    grad_inputs, channels, wide = empty_like(inputs), inputs.shape[1], statistics_dtype(inputs)
    g, x, out = (t.unflatten(0, (groups, -1)) for t in (grad, inputs, grad_inputs))
    per_channel = (channels, *[1] * (inputs.ndim - 2))
    mean, invstd = (t.view(groups, 1, *per_channel).to(wide) for t in (mean, invstd))
    scale = invstd if weight is None else invstd * weight.view(per_channel)
    # Normalised before it meets the gradient, or the product could leave float16's range.
    sums = _group_sums([torch.sub(x, mean, out=out).mul_(invstd).mul_(g), g], wide)
    # The gradient is scale * (g - mean(g) - y * mean(g * y)), where y = (x - mean) * invstd.
    share = groups * channels / inputs.numel()
    slope, offset = torch.addcmul(_zero(wide, inputs.device), sums, scale, value=-share)
    offset.addcmul_(slope.mul_(invstd), mean, value=-1)
    # The small terms come first, so that half precision does not round them away.
    torch.addcmul(offset, x, slope, out=out).addcmul_(g, scale)
    return grad_inputs, sums.sum([1, 2, *range(4, sums.ndim)])


def empty_like(inputs: Tensor) -> Tensor:
    """In the layout that torch's BatchNorm gives its outputs."""
    layout = torch.contiguous_format
    if inputs.ndim in (4, 5) and not inputs.is_contiguous() and inputs.stride(1) == 1:
        layout = torch.channels_last if inputs.ndim == 4 else torch.channels_last_3d
    return torch.empty_like(inputs, memory_format=layout)


def statistics_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _tiled(vectors: Sequence[Tensor | None], groups: int, channels: int) -> list[Tensor | None]:
    """Each vector repeated for each group, all in one operator."""
    present = [vector.expand(groups, -1) for vector in vectors if vector is not None]
    rows = iter(torch.cat(present).view(len(present), groups * channels) if present else ())
    return [None if vector is None else next(rows) for vector in vectors]


def _track(
    buffers: list[Tensor], statistics: list[Tensor], momentum: float | None, groups: int
) -> None:
    """Updates the buffers as one call for each group, in order, would."""
    *averages, count = buffers
    count.add_(groups)
    wide = statistics_dtype(averages[0])
    if momentum is None:
        share = count.to(wide).reciprocal_().mul_(groups)
    else:
        decay = _decay(groups, momentum, wide, count.device)
    for average, values in zip(averages, statistics, strict=True):
        # Through `.data`, since the graph of an earlier call may hold the buffer.
        updated, values = average.data.to(wide), values.view(groups, -1).to(wide)
        if momentum is None:
            updated.lerp_(values.mean(0), share)
        else:
            updated.addmv_(values.T, decay, beta=(1 - momentum) ** groups, alpha=momentum)
        if average.dtype != wide:
            average.data.copy_(updated)


@functools.lru_cache(maxsize=8)  # All layers of a pass ask for the same.
def _decay(groups: int, momentum: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """How much of each group's contribution outlasts the groups after it."""
    return torch.logspace(groups - 1, 0, groups, 1 - momentum, dtype=dtype, device=device)


@functools.cache  # Lets a product and its constant factor be one kernel.
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def _group_sums(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Stacks the sums over all but group and channel, of tensors (groups, rows, channels, ...)."""
    first = tensors[0]
    # One long sum across the channels of channels_last takes tens of MiB of scratch on CUDA.
    by_row = not first.is_contiguous()
    dims = [*([] if by_row else [1]), *range(3, first.ndim)]
    shape = [1 if dim in dims else size for dim, size in enumerate(first.shape)]
    sums = first.new_empty(len(tensors), *shape, dtype=dtype)
    for tensor, total in zip(tensors, sums, strict=True):
        torch.sum(tensor, dims, keepdim=True, dtype=dtype, out=total)
    return sums.sum(2, keepdim=True) if by_row else sums

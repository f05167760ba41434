"""BatchNorm on lazy rows: one sweep takes its sums, and what is left is done chunk by chunk."""

import math
from typing import Any

import torch
from torch import Tensor

from autoaccum.lazy.layout import Cut, Spec
from autoaccum.lazy.operators import Call
from autoaccum.lazy.store import Store
from autoaccum.lazy.tensor import cut_of

_aten = torch.ops.aten
_REASON = "BatchNorm"


def forward(store: Store, call: Call, specs: list[Any]) -> Any:
    """`native_batch_norm` and `cudnn_batch_norm`, whose arguments differ only in their names."""
    arguments = call.named()
    inputs, *vectors, training, momentum, eps = (arguments[n] for n in call.operator.parameters)
    if (cut := cut_of(inputs)) is None or cut.home is not None:
        return NotImplemented
    wide = torch.promote_types(inputs.dtype, torch.float32)
    if training:
        mean, variance = _statistics(store, inputs, cut, wide)
        count = inputs.numel() // inputs.shape[1]
        for running, new in zip(vectors[2:], (mean, variance * (count / (count - 1))), strict=True):
            if running is not None:
                (running,) = store.reals([running], _REASON, written=[running])
                running.copy_(running.to(wide).lerp(new, momentum))
    else:
        mean, variance = (_real(store, vector, wide) for vector in vectors[2:])
    affine = [
        torch.full_like(mean, default) if vector is None else _real(store, vector, wide)
        for vector, default in zip(vectors[:2], (1, 0), strict=True)
    ]

    def normalise(_: int, chunk: Tensor, *vectors: Tensor) -> Tensor:
        return _aten.native_batch_norm.default(chunk, *vectors, False, 0.0, eps)[0]

    reads = [store.read(inputs, cut), *_by_channel(store, cut, *affine, mean, variance)]
    outputs = store.record(normalise, reads, cut.active, [(specs[0], cut)])
    # What backward is given. Some kernels save nothing in eval mode, and only cuDNN has a reserve.
    saved = [mean, (variance + eps).rsqrt(), mean[:0]]
    for spec, vector in zip(specs[1:], saved, strict=False):
        outputs.append(vector[: math.prod(spec.shape)].to(spec.dtype, copy=True))
    return tuple(outputs)


def _statistics(store: Store, inputs: Tensor, cut: Cut, wide: torch.dtype) -> list[Tensor]:
    """The mean and the biased variance of each channel."""

    def of_chunk(_: int, chunk: Tensor) -> list[Tensor]:
        # Running statistics make the kernel give its own in that precision.
        scratch = chunk.new_empty(chunk.shape[1], dtype=wide)
        found = torch.batch_norm_update_stats(chunk, scratch, scratch, 0.0)
        return list(found) if cut.dim == 1 else [vector[None] for vector in found]

    channels, reads = inputs.shape[1], [store.read(inputs, cut)]
    if cut.dim == 1:  # InstanceNorm, which makes each sample's channels those of one sample.
        result = Spec.contiguous((channels,), wide), Cut(0, cut.edges)
    else:  # A row for each chunk.
        rows = tuple(sum(i < edge for i in cut.active) for edge in range(len(cut.edges)))
        result = Spec.contiguous((len(cut.active), channels), wide), Cut(0, rows)
    found = store.record(of_chunk, reads, cut.active, [result] * 2, is_single=False)
    means, variances = store.reals(found, _REASON)
    if cut.dim == 1:
        return [means, variances]
    shares = store.shares_of(cut, wide)
    mean = (means * shares).sum(0)
    # Not from sums of squares, which cancel where the mean is far larger than the deviation.
    return [mean, (means.sub_(mean).square_().add_(variances).mul_(shares)).sum(0)]


def backward(store: Store, call: Call, specs: list[Any]) -> Any:
    arguments: Any = call.named()
    inputs, weight = arguments["input"], arguments["weight"]
    grad = arguments.get("grad_out", arguments.get("grad_output"))
    training, eps = arguments.get("train", True), arguments.get("eps", arguments.get("epsilon"))
    # cuDNN's `save_var` is the inverse deviation too.
    saved = [arguments["save_mean"], arguments.get("save_invstd", arguments.get("save_var"))]
    cut = cut_of(inputs) or cut_of(grad)
    if cut is None or cut.home is not None:
        if "reserveSpace" not in arguments or arguments["reserveSpace"].numel():
            return NotImplemented
        # The forward pass may have been ours, and then cuDNN has not filled its reserve.
        grad, inputs, weight, *saved = store.reals([grad, inputs, weight, *saved], _REASON)
        return _gradients(grad, inputs, weight, *saved, wanted=[True] * 3)
    wide = torch.promote_types(inputs.dtype, torch.float32)
    if training:
        mean, invstd = (_real(store, vector, wide) for vector in saved)
    else:
        mean = _real(store, arguments["running_mean"], wide)
        invstd = (_real(store, arguments["running_var"], wide) + eps).rsqrt()
    scale = invstd if weight is None else invstd * _real(store, weight, wide)
    reads = [store.read(grad, cut), store.read(inputs, cut)]

    def sums_of(_: int, *operands: Tensor) -> Any:
        return _gradients(*operands, wanted=[False, True, True])[1:]

    result = Spec.contiguous(mean.shape, wide), Cut(0, cut.edges) if cut.dim == 1 else None
    vectors = _by_channel(store, cut, scale, mean, invstd)
    sums = store.record(sums_of, reads + vectors, cut.active, [result] * 2, is_single=False)
    grad_inputs = None
    if specs[0] is not None:
        slope = offset = torch.zeros_like(mean)
        if training:
            # The gradient is scale * (g - mean(g) - y * mean(g * y)), for the normalised y.
            share = scale * -(inputs.shape[1] / inputs.numel())
            slope, offset = (total * share for total in store.reals(sums, _REASON))
        vectors = _by_channel(
            store, cut, slope * invstd, offset, mean, torch.ones_like(mean), scale
        )
        results = [(specs[0], cut)]
        (grad_inputs,) = store.record(_input_gradient, reads + vectors, cut.active, results)
    pairs = zip(sums, specs[1:], strict=True)
    return grad_inputs, *(spec and store.cast(total, spec) for total, spec in pairs)


def _gradients(grad: Tensor, inputs: Tensor, weight: Tensor, *saved: Tensor, wanted: Any) -> Any:
    return _aten.native_batch_norm_backward(
        grad, inputs, weight, None, None, *saved, True, 0, wanted
    )


def _input_gradient(_: int, grad: Tensor, inputs: Tensor, *vectors: Tensor) -> Tensor:
    *line, scale = vectors
    # The small terms come first, so that half precision does not round them away.
    through_statistics = _aten.native_batch_norm.default(inputs, *line, False, 0.0, 1e-30)[0]
    return through_statistics.addcmul_(grad, scale.view(-1, *[1] * (grad.ndim - 2)))


def _real(store: Store, vector: Tensor, dtype: torch.dtype) -> Tensor:
    return store.reals([vector], _REASON)[0].to(dtype)


def _by_channel(store: Store, cut: Cut, *vectors: Tensor) -> list[Any]:
    return [store.read(v, Cut(0, cut.edges) if cut.dim == 1 else None) for v in vectors]
